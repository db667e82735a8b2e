"""Reads graphs and matrices, in every supported format, as validated edge lists.

Results may share memory with the input. Self loops are kept. Duplicate edges are kept
too, except in a matrix, which sums them.
"""

from torch_geometric_product._graph_io.data import get_weight_key
from torch_geometric_product._graph_io.edges import (
    Edges,
    WeightKey,
    WeightSource,
    is_float_vector,
    is_learnable,
    read_edges,
)
from torch_geometric_product._graph_io.graphs import (
    Graph,
    read_graph,
    read_graph_and_weight_source,
)
from torch_geometric_product._graph_io.matrices import Matrix, is_sparse, read_matrix

__all__ = [
    "Edges",
    "Graph",
    "Matrix",
    "WeightKey",
    "WeightSource",
    "get_weight_key",
    "is_float_vector",
    "is_learnable",
    "is_sparse",
    "read_edges",
    "read_graph",
    "read_graph_and_weight_source",
    "read_matrix",
]
