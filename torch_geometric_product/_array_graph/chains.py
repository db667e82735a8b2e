"""Orders the nodes of a *chain*: a path or a cycle, with arcs in either direction."""

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph import kernels
from torch_geometric_product._array_graph.arcs import Arcs


def rank_chain(arcs: Arcs) -> ndarray | None:
    """Return each node's index along a chain, or ``None`` for any other graph.

    The chain runs in the direction of most arcs. In a tie, it starts at the lowest
    possible node, toward that node's lowest neighbor.
    """
    size = arcs.num_nodes
    if len(arcs.source) > 2 * size:
        return None
    rank = np.full(size, -1, np.int32)
    neighbors = np.full((size, 2), -1, np.int32)
    if not kernels.walk_chain(arcs.source, arcs.target, neighbors, rank):
        return None
    is_path = int(neighbors[rank.argmin(), 1] < 0)
    arc_count = len(arcs.source)
    if arc_count == 2 * (size - is_path):  # undirected
        return rank
    if 2 * np.count_nonzero(find_forward_arcs(arcs, rank)) >= arc_count:
        return rank
    return (-rank - is_path) % size


def find_forward_arcs(arcs: Arcs, rank: ndarray) -> ndarray:
    """Mark the arcs of a chain that lead to the next node in ``rank``."""
    step = rank.take(arcs.target) - rank.take(arcs.source)
    return (step == 1) | (step < -1)
