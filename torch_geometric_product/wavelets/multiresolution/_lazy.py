"""Imports the kernels on first use, since importing numba is slow."""

from typing import TYPE_CHECKING

from torch_geometric.lazy_loader import LazyLoader

if TYPE_CHECKING:
    from torch_geometric_product.wavelets.multiresolution import _kernels as kernels
else:
    kernels = LazyLoader("kernels", globals(), f"{__package__}._kernels")
