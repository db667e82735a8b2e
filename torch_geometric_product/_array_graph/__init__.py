"""Graphs as NumPy arrays, and the algorithms on them that several packages share."""

from torch_geometric.lazy_loader import LazyLoader

kernels = LazyLoader("kernels", globals(), f"{__name__}._kernels")
