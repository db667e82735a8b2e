"""Finds the order of the nodes along a factor that is a path or a cycle."""

import numpy as np
import torch
from torch import Tensor

from torch_geometric_product._array_graph.arcs import Arcs
from torch_geometric_product._array_graph.chains import rank_chain
from torch_geometric_product._array_graph.sorting import group_pairs
from torch_geometric_product._compat import (
    is_dtensor,
    is_func_transform_active,
    is_tracing,
    leave_inference_mode,
    suspend_tracing,
    to_array,
)
from torch_geometric_product.product._factor_arguments import FactorArguments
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
    with suspend_tracing():
        source, target = (
            to_array(torch.func.debug_unwrap(end).cpu())
            for end in (pattern.source, pattern.target)
        )
    if max(np.bincount(end, minlength=1).max() for end in (source, target)) > 2:
        return None  # most graphs, which then need no numba
    distinct = group_pairs(source, target, size, with_members=False)
    rank = rank_chain(Arcs(size, distinct.first, distinct.second))
    if rank is None or (rank == np.arange(size)).all():
        return None
    return torch.from_numpy(rank).to(pattern.index)


def rank_matrix_nodes(matrix: Tensor, arguments: FactorArguments) -> Tensor | None:
    """Do likewise for the entries that are not zero in some sample or step."""
    if (
        is_tracing()
        or is_func_transform_active()
        or is_dtensor(matrix)
        or matrix.is_meta
    ):
        return None
    size = arguments["num_nodes"]
    is_edge = matrix.detach().ne(0).reshape(-1, *matrix.shape[-2:]).any(0)
    if is_edge.count_nonzero() > 3 * size:
        return None
    index = is_edge.nonzero().t()
    if arguments["is_transposed"]:
        index = index.flip(0)
    with leave_inference_mode():
        return rank_chain_nodes(EdgePattern.analyze(index, size))
