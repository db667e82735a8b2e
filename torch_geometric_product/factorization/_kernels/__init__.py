"""Kernels of the Cartesian prime factorization.

Callers allocate every large array, since NumPy requests huge pages and numba does not.
"""

from torch_geometric_product.factorization._kernels import (
    embedding,
    isomorphism,
    labeling,
    layers,
    ordering,
    priority_queue,
    search,
    squares,
)

__all__ = [
    "embedding",
    "isomorphism",
    "labeling",
    "layers",
    "ordering",
    "priority_queue",
    "search",
    "squares",
]
