"""Finds the order of the nodes along a factor that is a path or a cycle."""

import numpy as np
import torch
from torch import Tensor

from torch_geometric_product._compat import to_array
from torch_geometric_product.product.adjacency import EdgePattern


def rank_chain_nodes(pattern: EdgePattern) -> Tensor | None:
    """Return each node's position along a path or cycle, following directed edges.

    The result is ``None`` for other graphs, and where the positions are the indices.
    """
    size = pattern.num_nodes
    if not size - 1 <= len(pattern.source) <= 2 * size or pattern.index.is_meta:
        return None
    cycle_offsets = [(-1, size - 1), (1 - size, -1, 1, size - 1)]
    if pattern.offsets in [(), (-1,), (-1, 1), *cycle_offsets]:
        return None
    source = to_array(pattern.source.cpu())
    target = to_array(pattern.target.cpu())
    ranks = [np.argsort(order) for order in list_traversals(source, target, size)]
    if not ranks:
        return None
    # The first direction wins, unless more edges run along the second.
    rank = max(ranks, key=lambda r: np.count_nonzero(r[target] == r[source] + 1))
    if (rank == np.arange(size)).all():
        return None
    return torch.from_numpy(rank).to(pattern.index)


def list_traversals(
    source: np.ndarray, target: np.ndarray, size: int
) -> list[np.ndarray]:
    """Return the node order of a path or cycle in both directions, else nothing."""
    if max(np.bincount(end, minlength=1).max() for end in (source, target)) > 2:
        return []
    from scipy.sparse import csgraph, csr_array  # slow to import

    matrix = csr_array((np.ones(len(source)), (source, target)), shape=(size, size))
    matrix = matrix + matrix.T
    degree = np.diff(matrix.indptr)
    if degree.max() > 2:
        return []
    order = csgraph.depth_first_order(
        matrix, degree.argmin(), return_predecessors=False
    )
    if len(order) < size:
        return []
    return [order, np.roll(order[::-1], 1 if degree.min() == 2 else 0)]
