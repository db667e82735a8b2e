"""Reads a ``Data``, whose adjacency is an ``edge_index`` or a matrix."""

from typing import Literal

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data

from torch_geometric_product._graph_io.edges import (
    Edges,
    WeightKey,
    WeightSource,
    is_float_vector,
    read_edges,
    select_weight_key,
)
from torch_geometric_product._graph_io.matrices import (
    get_matrix_format,
    get_tensor,
    is_sparse,
    read_entries,
    read_matrix,
)
from torch_geometric_product._validation import validate_edge_attr, validate_edge_weight


def read_data(
    data: Data, weight: WeightKey, name: str, with_edge_attr: bool
) -> tuple[Edges, WeightSource]:
    key = get_weight_key(data, weight, name)
    matrix_key = _get_matrix_key(data)
    if matrix_key is None:
        edges, source = _attach_weight(
            _read_edge_index(data, name), data, key, name=name
        )
        if with_edge_attr:
            attr = validate_edge_attr(data.edge_attr, edges.edge_index.size(1))
            edges = edges._replace(edge_attr=attr)
        return edges, source
    edges = _read_adjacency(data, key, name, with_edge_attr=with_edge_attr)
    if key != matrix_key:
        return _attach_weight(edges, data, key, name=name)
    matrix = data[key]
    tensor = get_matrix_format(matrix, name).get_value_tensor(matrix)
    return edges, WeightSource(tensor, transposed=key != "adj" and tensor is matrix)


def _attach_weight(
    edges: Edges, data: Data, key: WeightKey, name: str
) -> tuple[Edges, WeightSource]:
    if not key:
        return edges, WeightSource()
    try:
        edge_weight = validate_edge_weight(data[key], edges.edge_index.size(1), key)
    except ValueError as error:
        if key != "edge_attr":
            raise
        raise ValueError(
            f"{name}.edge_attr is read as the edge weights, but {error}; to ignore it, "
            "pass weight=False"
        ) from None
    return edges._replace(edge_weight=edge_weight), WeightSource(get_tensor(data[key]))


def get_weight_key(
    data: Data, weight: WeightKey = None, name: str = "data"
) -> str | Literal[False]:
    """Return the attribute of ``data`` that holds its weights, or ``False`` for none.

    The default is the first of: the adjacency matrix (such as ``"adj_t"``) unless all
    its entries are 1; ``edge_weight``; ``weight``; a one-dimensional floating-point
    ``edge_attr``; the adjacency matrix. Passing the result as ``weight`` reads the same
    graph.
    """
    key = select_weight_key(data.stores[0], weight, name)  # `in data` is slow
    if weight is not None:
        return key
    if not key and is_float_vector(data.edge_attr):
        key = "edge_attr"
    matrix_key = _get_matrix_key(data)
    if matrix_key is None:
        return key
    matrix = data[matrix_key]
    label = f"{name}.{matrix_key}"
    if len(get_matrix_format(matrix, label).get_shape(matrix)) != 2:
        return key
    if key and not isinstance(matrix, torch.nn.Parameter):
        values = read_matrix(matrix, label).edge_weight
        if values is None or values.eq(1).all():
            return key
    return matrix_key


def _get_matrix_key(data: Data) -> str | None:
    """Return the attribute that holds the adjacency, if that is a matrix."""
    if data.edge_index is not None:
        return "edge_index" if is_sparse(data.edge_index) else None
    return next((key for key in ("adj_t", "adj") if key in data), None)


def _read_edge_index(data: Data, name: str) -> Edges:
    index = data.edge_index
    num_nodes = data.num_nodes
    if index is None:
        if set(data.keys()) - {"num_nodes", "node_coord", "batch", "ptr"}:
            raise ValueError(
                f"{name} has no edge_index, adj_t or adj among {sorted(data.keys())}; "
                "for a graph without edges, set edge_index=torch.empty(2, 0, "
                "dtype=torch.long)"
            )
        index = []
    if isinstance(index, EdgeIndex) and "num_nodes" not in data and "x" not in data:
        num_nodes = max(num_nodes, read_edges(index).num_nodes)  # PyG counts only rows
    return read_edges(index, num_nodes=num_nodes)


def _read_adjacency(
    data: Data, key: WeightKey, name: str, with_edge_attr: bool
) -> Edges:
    """Read a matrix and the edge features, and its values if ``key`` names it.

    If ``key`` names another attribute, the edges are in the order of that attribute.
    """
    matrix_key = _get_matrix_key(data)
    matrix = data[matrix_key]
    label = f"{name}.{matrix_key}"
    matrix_format = get_matrix_format(matrix, label)
    # In a Batch, a third dimension of a dense matrix is the batch dimension.
    allow_features = is_sparse(matrix) or not isinstance(data, Batch)
    index, values, size = read_entries(matrix, label, allow_features)

    def get_stored_index(attribute: str) -> Tensor:
        # ToDense reorders no attribute, and ToSparseTensor only those of the edges.
        is_node_attr = "edge" not in attribute and index.size(1) == size
        if matrix_format.get_stored_index is None or is_node_attr:
            raise ValueError(
                f"the order of {name}.{attribute} among the entries of {label} is "
                "unknown; pass the graph with its edge_index, or store the values in "
                f"{matrix_key} and delete {attribute}"
            )
        return matrix_format.get_stored_index(matrix)

    weight = attr = None
    if key == matrix_key:
        weight = validate_edge_weight(values, index.size(1), label)
    elif key:
        index = get_stored_index(key)
    if with_edge_attr and data.edge_attr is not None:
        stored = get_stored_index("edge_attr")
        attr = validate_edge_attr(data.edge_attr, index.size(1))
        if attr is not None and not stored.equal(index):
            attr = attr[(stored[0] * size + stored[1]).argsort()]
    elif with_edge_attr and len(matrix_format.get_shape(matrix)) > 2:
        attr = values
    edges = Edges(index, weight, size, attr)
    if matrix_key == "adj":
        return edges
    return edges.reverse()  # PyG's convs treat a sparse edge_index as adj_t
