"""Extends coordinates to further nodes; ``_kernels.embedding`` describes the moves."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import Arcs
from torch_geometric_product.factorization._lazy import kernels
from torch_geometric_product.factorization.squares import Squares


def grow_embedding(
    squares: Squares,
    label: ndarray,
    coord: ndarray,
    *,
    factors: Sequence[Arcs],
    is_induced: bool,
    resolves_ties: bool,
    min_certain_count: int = 0,
) -> tuple[ndarray, ndarray] | None:
    """Return the extended ``coord``, and which nodes may depend on a tie.

    The result is ``None`` only if the kernel does not reach ``min_certain_count``.
    """
    module = kernels.embedding
    size = len(coord)
    offset = np.cumsum([0, *(factor.num_nodes for factor in factors)])
    factor_edges = np.concatenate(
        [np.c_[f.source, f.target] + offset[k] for k, f in enumerate(factors)],
        dtype=np.int32,
    )
    factor_nodes = np.zeros(offset[-1] + size + 1, module.FACTOR_NODE_DTYPE)
    factor_nodes["hash"] = np.random.PCG64(0).random_raw(len(factor_nodes)) >> 1
    capacity = len(label) + len(factor_edges)
    move_count = 4 * len(factors) * (module.MAX_DEGREE + module.MAX_SOURCES)
    state = module.Embedding(
        cell=np.where(coord < 0, -1, coord + offset[:-1]).astype(np.int32, "C"),
        nodes=np.zeros(size, module.NODE_DTYPE),
        factor_nodes=factor_nodes,
        factor_arcs=np.empty(2 * capacity + 1, module.FACTOR_ARC_DTYPE),
        counts=np.array([offset[-1], 0], np.int32),
        cell_table=np.zeros(2 << size.bit_length(), np.int64),
        edge_table=np.zeros(2 << capacity.bit_length(), np.int64),
        queue=kernels.priority_queue.create_queue(size),
        sources=np.zeros(module.MAX_SOURCES, module.SOURCE_DTYPE),
        candidates=np.zeros(move_count, module.MOVE_DTYPE),
        stack=np.zeros(module.MAX_SEARCH_NODES, module.FRAME_DTYPE),
    )
    is_tied = np.zeros(size, bool)
    is_complete = module.grow_embedding(
        squares.graph,
        label,
        state,
        factor_edges,
        is_induced=is_induced,
        resolves_ties=resolves_ties,
        min_certain_count=min_certain_count,
        is_tied=is_tied,
    )
    if not is_complete:
        return None
    return np.where(state.cell[:, :1] < 0, -1, state.cell), is_tied
