"""Reads the arguments of a ``Factor``, as an edge list or as a dense matrix."""

from typing import Any, TypedDict

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch_geometric import EdgeIndex

from torch_geometric_product._compat import is_func_transform_active, is_tracing
from torch_geometric_product._graph_io import (
    Edges,
    Graph,
    WeightKey,
    is_learnable,
    is_sparse,
    read_edges,
    read_graph_and_weight_source,
)
from torch_geometric_product._validation import (
    to_tensor,
    validate_edge_weight,
    validate_graph_size,
    validate_integer,
)

_MIN_DENSE_SIZE = 64  # of a well-filled matrix that is not learnable, but stays dense


class FactorArguments(TypedDict):
    """The validated arguments, which are also a factor's pickled form."""

    edge_index: Tensor | None  # None if weight is a dense matrix
    weight: Tensor | None  # if it is learnable, the caller's own tensor
    num_nodes: int
    edge_attr: Tensor | None
    is_transposed: bool  # whether that matrix is [target, source]
    lambda_max: tuple[float, ...]


def read_factor_arguments(
    graph: ArrayLike | Graph,
    *,
    edge_weight: Tensor | None,
    num_nodes: int | None,
    edge_attr: Tensor | None,
    weight_key: WeightKey,
) -> FactorArguments:
    if is_edge_index(graph, edge_weight):
        edges = read_edges(graph, edge_weight, num_nodes=num_nodes, edge_attr=edge_attr)
        return _read_edge_list(edges, edge_weight)
    uses_own_weights = edge_weight is None and weight_key is not False
    if getattr(graph, "ndim", 0) > 2:
        if is_sparse(graph) or not uses_own_weights:
            raise ValueError(
                "a factor with one matrix for each sample must be a dense tensor that "
                "holds its weights; call to_dense(), and omit edge_weight and weight"
            )
        return _read_dense(to_tensor(graph, "the factor"), num_nodes, edge_attr)
    if uses_own_weights and _is_kept_dense(graph, edge_attr):
        return _read_dense(graph, num_nodes, edge_attr)  # type: ignore[arg-type]

    edges, source = read_graph_and_weight_source(graph, weight_key, "the factor")
    if edge_weight is None and _is_learnable_matrix(source.tensor, edges.num_nodes):
        arguments = _read_dense(source.tensor, num_nodes, edge_attr)  # type: ignore[arg-type]
        arguments["is_transposed"] = source.transposed
        return arguments
    given = {"edge_weight": edge_weight, "num_nodes": num_nodes, "edge_attr": edge_attr}
    overrides: Any = {name: value for name, value in given.items() if value is not None}
    if overrides:
        edges = read_edges(**(edges._asdict() | overrides))
    return _read_edge_list(edges, overrides.get("edge_weight", source.tensor))


def is_edge_index(value: object, edge_weight: Tensor | None) -> bool:
    if isinstance(value, list | tuple | EdgeIndex):
        return True
    if not hasattr(value, "__array__") or is_sparse(value):
        return False
    array = to_tensor(value, "edge_index")
    if array.dim() > 2:
        return False
    if array.shape == (2, 2):  # either two edges or a matrix
        is_integer = not array.is_floating_point() and array.dtype != torch.bool
        return is_integer or edge_weight is not None
    return array.dim() < 2 or array.size(0) != array.size(1)


def _is_learnable_matrix(tensor: Tensor | None, size: int) -> bool:
    if tensor is None or is_sparse(tensor):
        return False
    return is_learnable(tensor) and tensor.shape == (size, size)


def _read_edge_list(edges: Edges, weight_source: object) -> FactorArguments:
    weight = edges.edge_weight
    if isinstance(weight_source, Tensor) and is_learnable(weight_source):
        weight = weight_source
    return FactorArguments(
        edge_index=edges.edge_index,
        weight=weight,
        num_nodes=validate_integer(edges.num_nodes, "a factor's num_nodes", 1),
        edge_attr=edges.edge_attr,
        is_transposed=False,
        lambda_max=(),
    )


def _read_dense(
    matrix: Tensor, num_nodes: int | None, edge_attr: Tensor | None
) -> FactorArguments:
    size = matrix.size(-1)
    if matrix.size(-2) != size or matrix.numel() == 0 or matrix.dim() > 4:
        raise ValueError(
            "a factor's matrix must have shape [n, n], [batch_size, n, n] or "
            "[batch_size, steps, n, n], with at least one entry, but has "
            f"{list(matrix.shape)}"
        )
    if not is_tracing() and not is_func_transform_active():
        validate_edge_weight(matrix.detach().reshape(-1), matrix.numel(), "the factor")
    if num_nodes is not None:
        size = validate_integer(num_nodes, "a factor's num_nodes", size)
    if size > matrix.size(-1):
        entry_count = matrix[..., 0, 0].numel() * size**2
        validate_graph_size(entry_count, "padding the factor's matrix to num_nodes")
    if not matrix.is_floating_point():
        matrix = matrix.to(torch.get_default_dtype())
    if edge_attr is not None:
        edge_attr = to_tensor(edge_attr, "edge_attr")
    return FactorArguments(
        edge_index=None,
        weight=matrix,
        num_nodes=size,
        edge_attr=edge_attr,
        is_transposed=False,
        lambda_max=(),
    )


def _is_kept_dense(graph: object, edge_attr: Tensor | None) -> bool:
    """Return whether to store a graph as a matrix instead of an edge list."""
    if not isinstance(graph, Tensor) or is_sparse(graph):
        return False
    if is_learnable(graph) or is_tracing() or is_func_transform_active():
        return True
    if edge_attr is not None:
        return to_tensor(edge_attr, "edge_attr").shape[:1] == (graph.numel(),)
    # Without gradients, a learned matrix looks like a constant one.
    return (
        not torch.is_grad_enabled()
        and len(graph) >= _MIN_DENSE_SIZE
        and 4 * int(graph.count_nonzero()) >= graph.numel()
    )
