"""Builds factors from arrays, and from a graph that has product coordinates."""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch_geometric.data import Data

from torch_geometric_product._array_graph.arcs import (
    Arcs,
    DuplicateEdgeError,
    concatenate_arcs,
    read_arcs,
    to_float_array,
)
from torch_geometric_product._array_graph.projection import (
    Coordinatization,
    merge_columns,
    project_onto_factors,
    validate_rtol,
)
from torch_geometric_product._compat import to_array
from torch_geometric_product._graph_io import Edges, WeightKey, read_graph
from torch_geometric_product._validation import validate_indices
from torch_geometric_product.product.factor import Factor

_HINT = (
    "apply CartesianFactorize to this graph, or pass edge_index and node_coord to the "
    "layer"
)


def build_factor(arcs: Arcs, edges: Edges) -> Factor:
    """Return a factor with the dtype, device and features of the graph ``edges``."""
    index = torch.from_numpy(np.stack([arcs.source, arcs.target], dtype=np.int64))
    weight = attr = None
    if arcs.weight is not None:
        weight = torch.from_numpy(arcs.weight).to(edges.edge_weight)
    if arcs.edge_id is not None and edges.edge_attr is not None:
        attr = edges.edge_attr.detach()[arcs.edge_id]
    index = index.to(edges.edge_index.device)
    return Factor(index, weight, num_nodes=arcs.num_nodes, edge_attr=attr)


def read_product(
    data: Data, rtol: float, weight: WeightKey
) -> tuple[list[Factor], Tensor]:
    """Return the factors and coordinates of ``data``, checked against every edge."""
    if not isinstance(data, Data):
        raise TypeError(f"data must be a Data, but is a {type(data).__name__}")
    if "node_coord" not in data:
        raise ValueError("data has no node_coord; add it with CartesianFactorize")
    rtol = validate_rtol(rtol)
    edges = read_graph(data, weight, "data")
    try:
        subgraphs = [read_arcs(edges, with_edge_ids=edges.edge_attr is not None)]
    except DuplicateEdgeError:
        subgraphs = _split_multigraph(edges)
    coord = _read_node_coord(data.node_coord, edges.num_nodes)
    factors = []
    if coord.size:
        coords = Coordinatization.from_coord(coord)
        parts = [_project(a, coords, edges.edge_attr, rtol=rtol) for a in subgraphs]
        union = concatenate_arcs(parts)
        if len(parts) > 1:
            union = union.select(np.lexsort((union.target, union.source)))
        factors = [
            build_factor(f, edges) for f in coords.to_factorization(union).factors
        ]
    return factors, torch.from_numpy(coord).to(edges.edge_index.device)


def _split_multigraph(edges: Edges) -> list[Arcs]:
    """Return graphs without duplicates; the k-th has the k-th duplicate of each edge.

    Duplicates are sorted by weight and features, so the edge order does not matter.
    """
    source, target = to_array(edges.edge_index.cpu())
    keys = [target, source]
    if edges.edge_weight is not None:
        keys.insert(0, to_float_array(edges.edge_weight))
    if edges.edge_attr is not None:
        keys[:0] = to_array(edges.edge_attr.cpu().double()).reshape(len(source), -1).T
    order = np.lexsort(keys)
    pair = source[order] * edges.num_nodes + target[order]
    occurrence = np.arange(len(pair)) - pair.searchsorted(pair)
    occurrence[source[order] == target[order]] = 0  # read_arcs drops self loops
    graphs = []
    for k in range(occurrence.max() + 1):
        edge_id = order[occurrence == k]
        subgraph = edges.select(torch.from_numpy(edge_id).to(edges.edge_index))
        arcs = read_arcs(subgraph, with_edge_ids=True)
        graphs.append(arcs._replace(edge_id=edge_id[arcs.edge_id]))
    return graphs


def _read_node_coord(node_coord: Tensor, num_nodes: int) -> ndarray:
    """Check that the coordinates fill a grid, and close gaps left by ``subgraph``."""
    raw_coord = to_array(validate_indices(node_coord, "node_coord").cpu())
    if raw_coord.ndim != 2 or len(raw_coord) != num_nodes:
        raise ValueError(
            f"node_coord must have shape [{num_nodes}, num_factors], but has "
            f"{list(raw_coord.shape)}; {_HINT}"
        )
    coord = raw_coord.copy()
    shape = []
    for axis, column in enumerate(raw_coord.T):
        values = np.unique(column)
        if values[0] != 0 or values[-1] != len(values) - 1:
            coord[:, axis] = values.searchsorted(column)
        shape.append(len(values))
    if math.prod(shape) == num_nodes:
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        if np.bincount(merge_columns(coord, shape, [axes])[:, 0]).max() == 1:
            return coord
    raise ValueError(
        f"node_coord must hold each point of its grid of shape {tuple(shape)} once, "
        f"but its {num_nodes:,} rows do not, as in a batch or a sampled subgraph; take "
        f"one whole graph and {_HINT}"
    )


def _project(
    arcs: Arcs, coords: Coordinatization, edge_attr: Tensor | None, rtol: float
) -> Arcs:
    """Return the union of the factors, if copies have equal weights and features."""
    union = project_onto_factors(arcs, coords, rtol)
    if union is None:
        raise ValueError(
            "data is not the product that node_coord describes: an edge changes two "
            "coordinates, or its copies are missing or differ in weight by more than "
            f"rtol={rtol:g}; {_HINT}"
        )
    if edge_attr is None:
        return union
    copies = coords.group_projected_arcs(arcs, with_members=True)
    assert copies is not None
    assert arcs.edge_id is not None
    edge_id = arcs.edge_id[copies.member]
    expected = edge_attr[edge_id[copies.ptr[:-1]].repeat(copies.count_members())]
    if not edge_attr.is_floating_point():
        rtol = 0
    if not torch.allclose(edge_attr[edge_id], expected, rtol, atol=0, equal_nan=True):
        raise ValueError(
            "edge_attr differs between copies of an edge, so no factor can hold it; "
            "delete data.edge_attr, or pass edge_index, node_coord and edge_attr to "
            "the layer"
        )
    return union
