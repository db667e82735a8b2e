"""Kernels of ``fit_mmf``."""

from torch_geometric_product.mmf._kernels import gradient, linalg, search, workspace

__all__ = ["gradient", "linalg", "search", "workspace"]
