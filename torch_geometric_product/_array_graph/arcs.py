"""Graphs as sorted NumPy arrays of arcs (directed edges)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product._array_graph import kernels
from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._array_graph.sorting import group_pairs
from torch_geometric_product._compat import to_array
from torch_geometric_product._graph_io import Edges
from torch_geometric_product._validation import validate_graph_size


class DuplicateEdgeError(ValueError):
    """The graph lists an edge more than once."""


class Arcs(NamedTuple):
    """A directed graph without self loops, sorted by source and then by target."""

    num_nodes: int
    source: ndarray
    target: ndarray
    weight: ndarray | None = None
    edge_id: ndarray | None = None  # each arc's column in the original edge_index

    def to_csr(self, value: ndarray) -> CSR:
        row_ptr = np.zeros(self.num_nodes + 1, np.int32)
        kernels.fill_row_ptr(self.source, row_ptr)
        return CSR(row_ptr, self.target, value)

    def select(self, index: ndarray | slice) -> Arcs:
        arrays: Any = [a if a is None else a[index] for a in self[1:]]
        return Arcs(self.num_nodes, *arrays)

    def shift_nodes(self, offset: int, num_nodes: int) -> Arcs:
        """Add ``offset`` to each endpoint, in a graph of ``num_nodes``."""
        return Arcs(num_nodes, self.source + offset, self.target + offset, *self[3:])

    def renumber_nodes(self, new_index: ndarray) -> Arcs:
        """Return the graph in which node v is ``new_index[v]``, without edge IDs."""
        source, target, _, order = group_pairs(
            first=new_index.take(self.source),
            second=new_index.take(self.target),
            bound=self.num_nodes,
            with_members=self.weight is not None,
        )
        if self.weight is None:
            return Arcs(self.num_nodes, source, target)
        return Arcs(self.num_nodes, source, target, self.weight[order])

    def count_out_degrees(self) -> ndarray:
        return np.bincount(self.source, minlength=self.num_nodes)


NO_VALUES = np.empty(0, np.int32)
"""The ``value`` of a :class:`CSR` that has only a sparsity pattern."""


def read_arcs(edges: Edges, with_edge_ids: bool = False) -> Arcs:
    """Sort a graph's edges and drop its self loops. Duplicate edges are an error."""
    num_nodes = edges.num_nodes
    if num_nodes == 0:
        raise ValueError("the graph is empty; pass one that has at least one node")
    source, target = to_array(edges.edge_index.cpu())
    validate_graph_size(num_nodes + len(source), "the graph", "declare its factors")
    is_arc = source != target
    has_loops = np.count_nonzero(is_arc) < len(is_arc)
    if has_loops:
        source = source[is_arc]
        target = target[is_arc]
    with_members = with_edge_ids or edges.edge_weight is not None
    groups = group_pairs(source, target, num_nodes, with_members=with_members)
    if len(groups.first) < len(source):
        group = groups.count_members().argmax()
        raise DuplicateEdgeError(
            f"edge_index holds duplicate edges, such as {groups.first[group]} → "
            f"{groups.second[group]}; merge them with torch_geometric.utils.coalesce"
        )
    edge_id = groups.member
    if has_loops:
        edge_id = np.flatnonzero(is_arc)[edge_id]
    weight = None
    if edges.edge_weight is not None:
        weight = to_float_array(edges.edge_weight)[edge_id]
    return Arcs(num_nodes, *groups[:2], weight, edge_id if with_edge_ids else None)


def to_float_array(tensor: Tensor) -> ndarray:
    """Return the values of a tensor on any device in float32, unless it is float64."""
    tensor = tensor.cpu()
    if tensor.dtype != torch.float64:
        tensor = tensor.float()
    return to_array(tensor)


def concatenate_arcs(graphs: Sequence[Arcs]) -> Arcs:
    """Return the arcs of several graphs on the same nodes, one graph after another."""
    num_nodes, *fields = zip(*graphs, strict=True)
    arrays: Any = [None if f[0] is None else np.concatenate(f) for f in fields]
    return Arcs(num_nodes[0], *arrays)


def symmetrize(
    arcs: Arcs, values: ndarray | None = None, reduce: np.ufunc = np.add
) -> CSR:
    """Return the undirected graph, with sorted rows. ``arcs`` may be in any order.

    Args:
        arcs: The E arcs. Their weights are not read.
        values: ``[2 E, ...]``, the value of each arc, and then of each reversed arc.
        reduce: Combines the values of opposite arcs, and of duplicates.
    """
    groups = group_pairs(
        first=np.concatenate([arcs.source, arcs.target]),
        second=np.concatenate([arcs.target, arcs.source]),
        bound=arcs.num_nodes,
        with_members=values is not None,
    )
    value = NO_VALUES
    if values is not None:
        value = values[groups.member]
        if len(groups.first) < len(value):
            value = reduce.reduceat(value, groups.ptr[:-1], dtype=value.dtype)
    return Arcs(arcs.num_nodes, groups.first, groups.second).to_csr(value)


def find_components(num_nodes: int, source: ndarray, target: ndarray) -> ndarray:
    """Return the lowest node of each node's component, for int32 edges."""
    union_find_parent = np.arange(num_nodes, dtype=np.int32)
    kernels.merge_set_pairs(union_find_parent, source, target)
    return find_roots(union_find_parent, union_find_parent)


def find_roots(union_find_parent: ndarray, members: ndarray) -> ndarray:
    """Return the lowest member of the union-find set of each of ``members``."""
    roots = members.copy()
    kernels.replace_with_roots(union_find_parent, roots.ravel())
    return roots


def are_close(low: ndarray, high: ndarray, rtol: float) -> ndarray:
    """Return whether all weights from ``low`` to ``high`` are equal within ``rtol``."""
    with np.errstate(over="ignore"):
        tolerance = rtol * np.maximum(-low, high, dtype=np.float64)
        return np.subtract(high, low, dtype=np.float64) <= tolerance
