"""Loads the kernels, and with them numba, on first use."""

from torch_geometric.lazy_loader import LazyLoader

kernels = LazyLoader("kernels", globals(), f"{__package__}._kernels")
