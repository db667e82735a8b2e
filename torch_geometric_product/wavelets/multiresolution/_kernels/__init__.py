"""Kernels of the multiresolution fit."""

from torch_geometric_product.wavelets.multiresolution._kernels import coarsening, givens

__all__ = ["coarsening", "givens"]
