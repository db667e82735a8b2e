"""Fits factors to coordinates with which a graph is only nearly a product.

A row of coordinates is -1 for an *unassigned* node, which has none yet.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import Arcs
from torch_geometric_product._array_graph.sorting import group_pairs

# The fit stores a few bytes for each cell.
MAX_CELLS_PER_NODE = 16
MAX_LATTICE_CELLS = 2**24  # an alternative limit, for a masked grid


class Fit(NamedTuple):
    """Coordinates, and the factors that explain the most arcs with them."""

    coord: ndarray
    factors: Sequence[Arcs]
    axis: ndarray  # of each arc; -1 for an extra arc, which is no copy of a factor arc
    missing_count: int  # of copies between two nodes that the graph lacks

    @property
    def cost(self) -> float:
        """The length of the graph's description, relative to its list of arcs."""
        count = sum(len(factor.source) for factor in self.factors) + self.missing_count
        return (count + int((self.axis < 0).sum())) / len(self.axis)


def fit_factors(arcs: Arcs, coord: ndarray, is_undirected: bool = False) -> Fit:
    """Keep each factor arc that has over a third of its copies, at their mean weight.

    With ``is_undirected``, the graph and the factors list each edge once.
    """
    columns = coord.T.astype(np.int32, "C")
    shape = (columns.max(axis=1) + 1).tolist()
    source = columns.take(arcs.source, 1)
    target = columns.take(arcs.target, 1)
    if is_undirected:
        low = np.minimum(source, target)
        target = np.maximum(source, target)
        source = low
    differs = source != target
    is_aligned = (differs.sum(axis=0) == 1) & (source[0] >= 0)
    is_occupied = np.zeros(shape, bool)
    is_occupied[tuple(columns[:, columns[0] >= 0])] = True
    factors = []
    arc_axis = np.full(len(is_aligned), -1, np.int8)
    missing_count = 0
    for axis, size in enumerate(shape):
        ids = np.flatnonzero(is_aligned & differs[axis])
        copies = group_pairs(
            source[axis, ids], target[axis, ids], size, with_members=True
        )
        ids = ids[copies.member]
        count = copies.count_members()
        weight = None
        fibers = np.packbits(np.moveaxis(is_occupied, axis, 0).reshape(size, -1), 1)
        shared_fibers = fibers[copies.first] & fibers[copies.second]
        expected = np.bitwise_count(shared_fibers).sum(axis=1, dtype=np.int64)
        is_kept = 3 * count > expected
        arc_axis[ids[is_kept.repeat(count)]] = axis
        missing_count += int((expected - count)[is_kept].sum())
        if arcs.weight is not None:
            weight = np.add.reduceat(arcs.weight[ids], copies.ptr[:-1], dtype=float)
            weight /= count
        factors.append(Arcs(size, copies.first, copies.second, weight).select(is_kept))
    return Fit(coord, factors, arc_axis, missing_count)


def count_cells(coord: ndarray) -> int:
    return math.prod((coord.max(axis=0) + 1).tolist())


def is_within_cell_limit(coord: ndarray) -> bool:
    return count_cells(coord) <= max(MAX_LATTICE_CELLS, MAX_CELLS_PER_NODE * len(coord))


def count_degrees(factor: Arcs) -> ndarray:
    return np.bincount(np.r_[factor.source, factor.target], minlength=factor.num_nodes)


def close_gaps(ids: ndarray) -> ndarray:
    """Close the gaps between the non-negative IDs."""
    return np.append((np.bincount(ids + 1)[1:] > 0).cumsum() - 1, -1)[ids]
