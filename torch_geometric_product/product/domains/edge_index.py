"""Validates the arguments of a layer's ``edge_index`` call, and builds its domain."""

import functools
import math

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.typing import Adj

from torch_geometric_product._graph_io import Edges, is_sparse, read_graph, read_matrix
from torch_geometric_product._validation import (
    to_edge_index,
    to_edge_weight,
    validate_edge_attr,
    validate_edge_index,
    validate_edge_weight,
    validate_indices,
)
from torch_geometric_product.product.adjacency import (
    WELL_SCALED_RANGE,
    EdgePattern,
    SparseAdjacency,
)
from torch_geometric_product.product.domains.base import check_device
from torch_geometric_product.product.domains.flat import FlatDomain, FlatNodes
from torch_geometric_product.product.edges import select_columns, split_by_axis
from torch_geometric_product.product.node_order import NodeOrder


def read_edge_index_domain(
    x: Tensor,
    edge_index: Adj,
    num_factors: int,
    *,
    edge_weight: Tensor | None,
    node_coord: Tensor | None,
    edge_attr: Tensor | None,
    mask: Tensor | None,
    batch: Tensor | None = None,
) -> FlatDomain:
    """Assign each edge to the factor whose coordinate it changes.

    ``mask`` is an ``Explainer``'s scale for each edge. A valid call on a dense
    ``edge_index`` waits for the device twice.
    """
    num_nodes = x.size(-2)
    if is_sparse(edge_index):
        edge_index, edge_weight, size, edge_attr = _read_adj_t(
            edge_index, edge_weight, edge_attr
        )
        if size != num_nodes:
            raise ValueError(f"adj_t has {size:,} nodes, but x has {num_nodes:,}")
    elif not isinstance(edge_index, Tensor):
        raise TypeError(
            "the layer's second argument must be a ProductGraph, an edge_index or a "
            f"sparse adj_t, but is a {type(edge_index).__name__}"
        )
    index = to_edge_index(edge_index)
    check_device(x, index.device, "edge_index")
    whole = SparseAdjacency(
        EdgePattern(index, num_nodes),
        to_edge_weight(edge_weight, index.size(1)),
        validate_edge_attr(edge_attr, index.size(1)),
    )
    whole.mask = mask
    whole.is_well_scaled = _check_values(index, whole.weight, num_nodes)
    coord = _read_coord(node_coord, num_nodes, num_factors)
    check_device(x, coord.device, "node_coord")
    if batch is not None:
        batch = _read_batch(batch, num_nodes)

    nodes = FlatNodes(coord, batch)
    adjacencies = []
    for axis, (edge_ids, split_ids) in enumerate(split_by_axis(index, coord)):
        part = select_columns(index, edge_ids)
        pattern = EdgePattern(part, num_nodes, split_ids=split_ids)
        label_fibers = functools.partial(nodes.label_fibers, axis)
        adjacencies.append(whole.select(pattern, edge_ids, label_fibers))
    return FlatDomain(adjacencies, nodes, NodeOrder((num_nodes,)))


def _check_values(index: Tensor, weight: Tensor | None, num_nodes: int) -> bool:
    """Validate both tensors, and return whether the weights are well scaled."""
    if index.numel() == 0:
        return True
    extremes = [*index.aminmax()]
    if weight is not None:
        extremes += weight.detach().aminmax()
    low, high, *weight_range = _read_scalars(extremes)
    if low < 0 or high >= num_nodes or not all(map(math.isfinite, weight_range)):
        validate_edge_index(index, num_nodes)  # one of these names the cause
        validate_edge_weight(weight, index.size(1))
    minimum, maximum = WELL_SCALED_RANGE
    is_half = weight is not None and weight.dtype == torch.float16  # it overflows first
    return not is_half and all(minimum <= value <= maximum for value in weight_range)


def _read_scalars(scalars: list[Tensor]) -> list[float]:
    """Return the values of scalars of any dtypes, with one transfer from a device."""
    if scalars[0].is_cpu:
        return [scalar.item() for scalar in scalars]
    data = torch.cat([scalar.view(1).view(torch.uint8) for scalar in scalars]).cpu()
    parts = data.split([scalar.itemsize for scalar in scalars])
    return [z.view(s.dtype).item() for z, s in zip(parts, scalars, strict=True)]


def _read_adj_t(
    adj_t: Adj, edge_weight: Tensor | None, edge_attr: Tensor | None
) -> Edges:
    """Edge values follow the stored entries of the matrix, as they do in a ``Data``."""
    if edge_weight is None and edge_attr is None:
        return read_matrix(adj_t, "adj_t").reverse()
    data = Data(adj_t=adj_t, edge_weight=edge_weight, edge_attr=edge_attr)
    weight_key = "adj_t" if edge_weight is None else "edge_weight"
    return read_graph(data, weight_key, "the call")


def _read_coord(node_coord: Tensor | None, num_nodes: int, num_factors: int) -> Tensor:
    if node_coord is None:
        raise ValueError(
            "an edge_index needs node_coord, each node's coordinates; get it from "
            "ProductGraph.to_data() or CartesianFactorize, or pass a ProductGraph"
        )
    coord = validate_indices(node_coord, "node_coord")
    if coord.shape != (num_nodes, num_factors):
        raise ValueError(
            f"node_coord must have shape [{num_nodes}, {num_factors}], a row for each "
            f"node of x and a column for each of the layer's factors, but has "
            f"{list(coord.shape)}"
        )
    return coord


def _read_batch(batch: Tensor, num_nodes: int) -> Tensor:
    batch = validate_indices(batch, "batch")
    if batch.shape != (num_nodes,):
        raise ValueError(
            f"batch must have one entry for each node, {num_nodes:,} in all, but has "
            f"shape {list(batch.shape)}; pass data.batch, or leave batch out"
        )
    return batch
