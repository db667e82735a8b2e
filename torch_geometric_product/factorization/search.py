"""Finds the shortest paths from one root in each component of a graph."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import NO_VALUES, Arcs, symmetrize
from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._array_graph.sorting import sort_with_indices
from torch_geometric_product.factorization._lazy import kernels


class ShortestPathDAG(NamedTuple):
    """All shortest paths from the roots. Nodes are ranked by component and distance.

    The *parents* of a node are its predecessors on these paths. Those of rank v are
    the ranks ``parent[parent_ptr[v]:parent_ptr[v + 1]]``.
    """

    order: ndarray  # the node of each rank
    rank: ndarray  # the rank of each node
    parent_ptr: ndarray
    parent: ndarray
    component_ptr: ndarray  # the rank of each root, followed by the number of nodes

    @property
    def is_connected(self) -> bool:
        return len(self.component_ptr) == 2


def quantize_weights(weight: ndarray, num_nodes: int, rtol: float) -> ndarray:
    """Return integer lengths nearly proportional to ``weight``, equal within ``rtol``.

    Floating-point sums would round differently along the two paths around a square,
    and plain rounding could separate two copies of an edge.
    """
    if len(weight) == 0:
        return np.empty(0, np.int32)
    if weight.min() <= 0:
        raise ValueError(
            f"search='dijkstra' needs positive weights, but one is {weight.min():g}; "
            "use search='bfs', which gives the same factors"
        )
    # The kernels pack a length and two nodes, or a distance and one node, into int64.
    max_length = 2 ** min(16, 62 - 2 * num_nodes.bit_length())
    # Close weights fall into the same bin or into adjacent bins, which are merged.
    bin_count = 1 / max(1.5 * rtol, 1 / max_length)
    bin_index = (weight / weight.max() * bin_count).astype(np.int32)
    used_bins = np.flatnonzero(np.bincount(bin_index))
    starts_run = np.diff(used_bins, prepend=-2) > 1
    length = np.empty(used_bins[-1] + 1, np.int32)
    length[used_bins] = 1 + used_bins[starts_run][starts_run.cumsum() - 1]
    return length[bin_index]


def build_undirected_csr(arcs: Arcs, length: ndarray | None = None) -> CSR:
    """Symmetrize a graph. Two opposite arcs get the minimum of their lengths."""
    if _is_symmetric(arcs, length):
        return arcs.to_csr(NO_VALUES if length is None else length)
    if length is None:
        return symmetrize(arcs)
    return symmetrize(arcs, np.tile(length, 2), reduce=np.minimum)


def _is_symmetric(arcs: Arcs, length: ndarray | None) -> bool:
    keys = np.empty((2, len(arcs.source) // 2 + 1), np.int64)
    bits = arcs.num_nodes.bit_length()
    if not kernels.search.pack_by_direction(
        arcs.source, arcs.target, length, bits, keys
    ):
        return False
    forward, backward = keys[:, :-1]
    backward.sort()
    return not np.count_nonzero(forward != backward)


def rank_by_bfs(graph: CSR) -> ShortestPathDAG:
    """Search from a node of minimum degree, which minimizes the number of colors."""
    row_ptr, target, _ = graph
    degree = row_ptr[1:] - row_ptr[:-1]
    num_nodes = len(degree)
    order = np.empty(num_nodes, np.int32)
    rank = np.full(num_nodes, -1, np.int32)
    parent_ptr = np.zeros(num_nodes + 1, np.int32)
    outputs = order, rank, parent_ptr, np.empty(len(target) // 2 + 1, np.int32)
    count = kernels.search.run_bfs(
        row_ptr, target, degree.argmin(keepdims=True), 0, *outputs
    )
    if count == num_nodes:
        return ShortestPathDAG(*outputs, np.array([0, num_nodes]))
    roots = sort_with_indices(degree.astype(np.int64), num_nodes.bit_length())
    kernels.search.run_bfs(row_ptr, target, roots, count, *outputs)
    root_ranks = np.flatnonzero(parent_ptr[1:] == parent_ptr[:-1])
    return ShortestPathDAG(*outputs, np.append(root_ranks, num_nodes))


def rerank_by_dijkstra(graph: CSR, dag: ShortestPathDAG) -> None:
    """Overwrite ``dag`` with the weighted shortest paths from the same roots."""
    num_nodes = len(dag.order)
    kernels.search.run_dijkstra(
        *graph,
        roots=dag.order[dag.component_ptr[:-1]],
        bits=num_nodes.bit_length(),
        distance=np.full(num_nodes, np.iinfo(np.int64).max),
        order=dag.order,
        rank=dag.rank,
        parent_ptr=dag.parent_ptr,
        parent=dag.parent,
    )
