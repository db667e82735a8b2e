"""Numbers the nodes of each factor along its edges and its direction in ``pos``."""

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import NO_VALUES, Arcs
from torch_geometric_product._array_graph.chains import rank_chain
from torch_geometric_product._array_graph.projection import (
    Coordinatization,
    Factorization,
)
from torch_geometric_product.factorization._lazy import kernels


def renumber_axes(
    result: Factorization, positions: dict[int, ndarray | None]
) -> Factorization:
    """Renumber the axes that are keys of ``positions``, which holds ``pos`` for each.

    The edges decide first, then a row-major numbering, then ``pos``, and then the
    current numbering. ``result.coord`` is overwritten.
    """
    factors = list(result.factors)
    for axis, pos in positions.items():
        factor = factors[axis]
        column = result.coord[:, axis]
        new_index = _rank_by_edges(factor)
        if pos is not None and (new_index is not None or not is_row_major(column)):
            coords = Coordinatization.from_coord(column[:, None])
            by_position = rank_by_position(coords, pos)
            factor = factor.renumber_nodes(by_position)
            column[:] = by_position[column]
            new_index = _rank_by_edges(factor)
        if new_index is not None:
            factor = factor.renumber_nodes(new_index)
            column[:] = new_index[column]
        factors[axis] = factor
    return Factorization(result.coord, factors)


def _rank_by_edges(factor: Arcs) -> ndarray | None:
    """Return a topological order, else that of a chain, if it is a new numbering."""
    size = factor.num_nodes
    rank: ndarray | None = np.full(size, kernels.ordering.UNVISITED, np.int32)
    stack = np.empty((size, 2), np.int32)
    if not kernels.ordering.sort_topologically(factor.to_csr(NO_VALUES), stack, rank):
        rank = rank_chain(factor)
    if rank is None or not np.count_nonzero(rank[:-1] > rank[1:]):
        return None
    return rank


def is_row_major(column: ndarray) -> bool:
    """Return whether ``column`` is a coordinate of the nodes of a row-major array."""
    if np.diff(column[:256]).max(initial=0) > 1:  # an early exit for shuffled nodes
        return False
    size = column.max() - column[0] + 1
    stride = (column != column[0]).argmax() or 1
    if len(column) % (size * stride):
        return False
    expected = column[0] + np.arange(size)[:, None]
    return bool((column.reshape(-1, size, stride) == expected).all())


def rank_by_position(coords: Coordinatization, pos: ndarray) -> ndarray:
    """Return new factor nodes, which follow each factor's direction in ``pos``."""
    node_pos, direction = locate_factor_nodes(coords, pos)
    key = node_pos[np.arange(len(node_pos)), coords.repeat_per_node(direction)]
    return np.lexsort((key, coords.factor_index)).argsort().astype(np.int32)


def locate_factor_nodes(
    coords: Coordinatization, pos: ndarray
) -> tuple[ndarray, ndarray]:
    """Return each factor node's minimum ``pos``, and each factor's direction.

    The direction is the column of ``pos`` that varies most along the factor.
    """
    node_pos = np.full((len(coords.factor_index), pos.shape[1]), np.inf)
    kernels.ordering.scatter_min_positions(coords.factor_node, pos, node_pos)
    start = coords.factor_ptr[:-1]
    extent = np.maximum.reduceat(node_pos, start) - np.minimum.reduceat(node_pos, start)
    return node_pos, extent.argmax(axis=1)
