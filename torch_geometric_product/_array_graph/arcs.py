"""Graphs as sorted NumPy arrays of arcs (directed edges), for factorization."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch_geometric.lazy_loader import LazyLoader

from torch_geometric_product._graph_io import Edges
from torch_geometric_product._validation import validate_graph_size

_kernels = LazyLoader("_kernels", globals(), "torch_geometric_product._array_graph._kernels")


class DuplicateEdgeError(ValueError):
    """The graph lists an edge more than once."""


class Arcs(NamedTuple):
    """A directed graph without self loops, sorted by source and then by target."""

    num_nodes: int
    source: ndarray
    target: ndarray
    weight: ndarray | None = None
    edge_id: ndarray | None = None  # each arc's column in the original edge_index

    def compute_row_ptr(self) -> ndarray:
        row_ptr = np.zeros(self.num_nodes + 1, np.int32)
        return _kernels.fill_row_ptr(self.source, row_ptr)

    def select(self, index: ndarray | slice) -> Arcs:
        return Arcs(
            self.num_nodes,
            self.source[index],
            self.target[index],
            None if self.weight is None else self.weight[index],
            None if self.edge_id is None else self.edge_id[index],
        )

    def slice_nodes(self, start: int, end: int) -> Arcs:
        """Return the subgraph on a node range that no arc leaves, numbered from 0."""
        arc_range = self.source.searchsorted(np.array([start, end], np.int32)).tolist()
        _, source, target, weight, edge_id = self.select(slice(*arc_range))
        return Arcs(end - start, source - start, target - start, weight, edge_id)


class PairGroups(NamedTuple):
    """Integer pairs grouped by value. Group i is ``member[ptr[i]:ptr[i + 1]]``."""

    first: ndarray  # the distinct pairs, sorted
    second: ndarray
    ptr: ndarray
    member: ndarray  # indices of the input pairs; empty unless ``with_members``

    def count_members(self) -> ndarray:
        return self.ptr[1:] - self.ptr[:-1]

    def compute_min_max(self, values: ndarray) -> tuple[ndarray, ndarray]:
        """Return the minimum and the maximum of ``values`` in each group."""
        values, start = values[self.member], self.ptr[:-1]
        return np.minimum.reduceat(values, start), np.maximum.reduceat(values, start)


def read_arcs(edges: Edges, with_edge_ids: bool = False) -> Arcs:
    """Sort a graph's edges and drop its self loops. Duplicate edges are an error."""
    num_nodes = edges.num_nodes
    if num_nodes == 0:
        raise ValueError("the graph is empty; pass one that has at least one node")
    validate_graph_size(
        num_nodes + edges.edge_index.size(1), "the graph", "declare its factors"
    )
    source, target = edges.edge_index.numpy(force=True)
    is_arc = source != target
    arc_ids = None if is_arc.all() else np.flatnonzero(is_arc)
    if arc_ids is not None:
        source, target = source[arc_ids], target[arc_ids]
    weight = to_weight_array(edges)
    groups = group_pairs(source, target, num_nodes, with_edge_ids or weight is not None)
    if len(groups.first) < len(source):
        group = groups.count_members().argmax()
        raise DuplicateEdgeError(
            f"edge_index holds duplicate edges, such as {groups.first[group]} → "
            f"{groups.second[group]}; merge them with torch_geometric.utils.coalesce"
        )
    edge_id = groups.member if arc_ids is None else arc_ids[groups.member]
    return Arcs(
        num_nodes,
        groups.first,
        groups.second,
        None if weight is None else weight[edge_id],
        edge_id if with_edge_ids else None,
    )


def split_multigraph(edges: Edges) -> list[Arcs]:
    """Return graphs without duplicates; the k-th has the k-th duplicate of each edge.

    Duplicates are sorted by weight and features, so the edge order does not matter.
    """
    source, target = edges.edge_index.numpy(force=True)
    keys = [target, source]
    if edges.edge_weight is not None:
        keys.insert(0, to_weight_array(edges))
    if edges.edge_attr is not None:
        features = edges.edge_attr.reshape(len(source), -1).double()
        keys[:0] = features.numpy(force=True).T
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


def merge_into_multigraph(graphs: Sequence[Arcs]) -> Arcs:
    """Return the arcs of several graphs on the same nodes, duplicates included."""
    if len(graphs) == 1:
        return graphs[0]
    num_nodes, *fields = zip(*graphs, strict=True)
    arrays = [None if field[0] is None else np.concatenate(field) for field in fields]
    arcs = Arcs(num_nodes[0], *arrays)  # type: ignore[arg-type]
    return arcs.select(np.lexsort((arcs.target, arcs.source)))


def to_weight_array(edges: Edges) -> ndarray | None:
    """Return the weights in float64, or in float32 if their dtype is narrower."""
    weight = edges.edge_weight
    if weight is None:
        return None
    weight = weight if weight.dtype == torch.float64 else weight.float()
    return weight.numpy(force=True)


def group_pairs(
    first: ndarray, second: ndarray, bound: int, with_members: bool
) -> PairGroups:
    """Group equal pairs of integers below ``bound``. ``with_members`` is slower."""
    bits = bound.bit_length()
    key = np.left_shift(first, bits, dtype=np.int64)
    key |= second
    return group_packed_pairs(key, bits, with_members)


def group_packed_pairs(key: ndarray, bits: int, with_members: bool) -> PairGroups:
    """Group pairs that are packed as ``first << bits | second``. Sorts ``key``."""
    if with_members:
        member = sort_with_indices(key, 2 * bits)
    else:
        member = np.empty(0, np.int64)
        key.sort()
    first, second = np.empty(len(key), np.int32), np.empty(len(key), np.int32)
    ptr = np.empty(len(key) + 1, np.int32)
    count = _kernels.split_runs(key, bits, first, second, ptr)
    return PairGroups(first[:count], second[:count], ptr[: count + 1], member)


def sort_with_indices(key: ndarray, bits: int) -> ndarray:
    """Sort keys below ``2**bits`` in place, and return their stable argsort.

    Each key is packed with its index, since NumPy's vectorized ``sort`` is much faster
    than its ``argsort``. High bits that do not fit in int64 select a bucket.
    """
    index_bits = len(key).bit_length()
    low_bits = min(bits, 63 - index_bits)
    bucket_end = np.zeros(2 ** (bits - low_bits) + 1, np.int64)
    packed = np.empty_like(key)
    _kernels.pack_indices(key, low_bits, index_bits, bucket_end, packed)
    for bucket, (start, end) in enumerate(pairwise([0, *bucket_end[:-1].tolist()])):
        packed[start:end].sort()
        np.right_shift(packed[start:end], index_bits, out=key[start:end])
        key[start:end] |= bucket << low_bits
    packed &= (1 << index_bits) - 1
    return packed


def find_components(num_nodes: int, source: ndarray, target: ndarray) -> ndarray:
    """Return the lowest node of each node's component, for int32 edges."""
    parent = np.arange(num_nodes, dtype=np.int32)
    _kernels.merge_set_pairs(parent, source, target)
    return _kernels.find_roots(parent, parent.copy())


def are_close(low: ndarray, high: ndarray, rtol: float) -> ndarray:
    """Return whether all weights from ``low`` to ``high`` are equal within ``rtol``."""
    low, high = low.astype(np.float64), high.astype(np.float64)
    with np.errstate(over="ignore"):
        return high - low <= rtol * np.maximum(-low, high)
