"""Reads a graph of any format. Each format is one entry of ``_GRAPH_READERS``."""

from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

from torch_geometric_product._graph_io.data import read_data
from torch_geometric_product._graph_io.edges import (
    Edges,
    WeightKey,
    WeightSource,
    is_float_vector,
    is_from_package,
    read_edges,
    select_weight_key,
)
from torch_geometric_product._graph_io.matrices import (
    Matrix,
    get_matrix_format,
    is_matrix,
    read_matrix,
)

if TYPE_CHECKING:
    import networkx

type Graph = Data | EdgeIndex | networkx.Graph | Matrix


def read_graph(
    graph: Graph,
    weight: WeightKey = None,
    name: str = "graph",
    *,
    with_edge_attr: bool = True,
) -> Edges:
    """Read a ``Data``, a networkx graph, an ``EdgeIndex`` or any adjacency matrix.

    Args:
        graph: The graph. A bare matrix is indexed as ``[source, target]``.
        weight: The attribute that holds the weights; see :func:`get_weight_key`.
        name: The argument's name, for error messages.
        with_edge_attr: If ``False``, edge features are neither validated nor returned.
    """
    return read_graph_and_weight_source(
        graph, weight, name, with_edge_attr=with_edge_attr
    )[0]


def read_graph_and_weight_source(
    graph: Graph,
    weight: WeightKey = None,
    name: str = "graph",
    with_edge_attr: bool = True,
) -> tuple[Edges, WeightSource]:
    """Like :func:`read_graph`, but also return the tensor that holds the weights."""
    for matches, read in _GRAPH_READERS:
        if matches(graph):
            return read(graph, weight, name, with_edge_attr=with_edge_attr)
    raise TypeError(
        f"{name} must be a Data, a networkx graph or an adjacency matrix (NumPy, "
        f"SciPy, tensor or SparseTensor), but is a {type(graph).__name__}"
    )


def _read_edge_index(
    index: EdgeIndex, *_: Any, **__: Any
) -> tuple[Edges, WeightSource]:
    return read_edges(index), WeightSource()


def _read_bare_matrix(
    matrix: Matrix, weight: WeightKey, name: str, **_: Any
) -> tuple[Edges, WeightSource]:
    edges = read_matrix(matrix, name)
    if weight is False:
        return edges._replace(edge_weight=None), WeightSource()
    return edges, WeightSource(get_matrix_format(matrix, name).get_value_tensor(matrix))


def _read_networkx(
    graph: networkx.Graph, weight: WeightKey, name: str, with_edge_attr: bool
) -> tuple[Edges, WeightSource]:
    node_index = {node: i for i, node in enumerate(_list_nodes(graph, name))}
    # Flat lists: a tuple for each edge would trigger frequent garbage collection.
    endpoints: list[int] = []
    edge_data = []
    is_undirected = not graph.is_directed()
    for u, v, attrs in graph.edges(data=True):
        endpoints += node_index[u], node_index[v]
        edge_data.append(attrs)
        if is_undirected and u != v:
            endpoints += node_index[v], node_index[u]
            edge_data.append(attrs)
    keys = set(chain.from_iterable(edge_data))
    key = bool(edge_data) and select_weight_key(keys, weight, name)
    edge_weight = attr = None
    if "edge_attr" in keys:
        attr = [attrs.get("edge_attr") for attrs in edge_data]
    if weight is None and not key and is_float_vector(attr):
        key = "edge_attr"
    if key is not False:
        edge_weight = [attrs.get(key, 1.0) for attrs in edge_data]
    edges = read_edges(
        edge_index=np.array(endpoints, np.int64).reshape(-1, 2).T,
        edge_weight=edge_weight,
        num_nodes=len(node_index),
        edge_attr=attr if with_edge_attr else None,
    )
    return edges, WeightSource()


def _list_nodes(graph: networkx.Graph, name: str) -> list:
    """Nodes labeled 0 to n - 1 keep their labels; others are numbered as they occur."""
    nodes = list(graph)
    labels = list(range(len(nodes)))
    if nodes == labels or not all(label in graph for label in labels):
        return nodes
    if any(attrs for _, attrs in graph.nodes(data=True)):
        raise ValueError(
            f"the node order of {name} is ambiguous: its integer labels are not "
            "sorted, and from_networkx lists its node attributes in insertion order; "
            "pass from_networkx(graph) for that order, or "
            "nx.adjacency_matrix(graph, nodelist=sorted(graph)) for label order"
        )
    return labels


# A test of the graph, and its reader. The first test that passes is used.
_GRAPH_READERS: list[tuple[Callable[[object], bool], Callable]] = [
    (lambda graph: isinstance(graph, Data), read_data),
    (lambda graph: isinstance(graph, EdgeIndex), _read_edge_index),
    (lambda graph: is_from_package(graph, "networkx"), _read_networkx),
    (is_matrix, _read_bare_matrix),
]
