"""Finds the nodes that a fit may have assigned wrongly, and rejects a poor fit."""

import math

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import Arcs
from torch_geometric_product.factorization.fit import Fit, count_degrees
from torch_geometric_product.factorization.squares import Labels, Squares

MAX_COST = 0.5  # (factor edges + missing edges + extra edges) / edges
MAX_EXTRA_EDGES = 0.08  # as a fraction of the edges
MAX_UNCERTAIN_NODES = 0.08  # as a fraction of the nodes


def is_reliable(squares: Squares, labels: Labels, fit: Fit, is_tied: ndarray) -> bool:
    """Return whether the cost, the extra edges and the uncertain nodes are low."""
    # Outliers and conflicts are only the visible part of a wrong region.
    uncertain_fraction = (
        np.mean(is_tied | (fit.coord[:, 0] < 0))
        + 2 * find_outliers(squares, fit).mean()
        + 3 * find_conflicts(squares, labels, fit).mean()
    )
    max_uncertain_fraction = MAX_UNCERTAIN_NODES
    if any(map(_is_nearly_complete, fit.factors)):
        max_uncertain_fraction = 0
    return bool(
        fit.cost < MAX_COST
        and np.mean(fit.axis < 0) <= MAX_EXTRA_EDGES
        and uncertain_fraction <= max_uncertain_fraction
    )


def _is_nearly_complete(factor: Arcs) -> bool:
    """The nodes of a clique are interchangeable, so any tie can change the shape."""
    pair_count = math.comb(factor.num_nodes, 2)
    return factor.num_nodes > 3 and len(factor.source) > 0.75 * pair_count


def find_assigned_edges(squares: Squares, coord: ndarray) -> ndarray:
    """Mark the edges between two assigned nodes."""
    is_assigned = coord[:, 0] >= 0
    return is_assigned[squares.edges.source] & is_assigned[squares.edges.target]


def unassign_inconsistent_nodes(squares: Squares, fit: Fit) -> ndarray:
    """Drop each node whose edges to assigned nodes are at least half extra edges."""
    is_compared = find_assigned_edges(squares, fit.coord)
    copy_degree = squares.count_degrees(fit.axis >= 0)
    is_consistent = 2 * copy_degree > squares.count_degrees(is_compared)
    return np.where(is_consistent[:, None], fit.coord, -1)


def find_conflicts(squares: Squares, labels: Labels, fit: Fit) -> ndarray:
    """Mark the nodes of which a quarter of the edges are extra, yet in many squares."""
    is_extra = find_assigned_edges(squares, fit.coord) & (fit.axis < 0)
    count = squares.count_degrees(is_extra & (labels.class_size > 3))
    return 4 * count >= np.diff(squares.graph.row_ptr).clip(min=1)


def find_outliers(squares: Squares, fit: Fit) -> ndarray:
    """Mark the nodes that lack improbably many edges, or whose layer is very small."""
    from scipy.sparse import csr_array  # slow to import

    is_assigned = fit.coord[:, 0] >= 0
    cells = tuple(fit.coord[is_assigned].T)
    is_occupied = np.zeros([factor.num_nodes for factor in fit.factors], np.float32)
    is_occupied[cells] = 1
    is_outlier = np.zeros(len(cells[0]), bool)
    expected = np.zeros(len(cells[0]))
    for axis, factor in enumerate(fit.factors):
        layers = is_occupied.swapaxes(0, axis)
        size = factor.num_nodes
        ones = np.ones(len(factor.source), np.float32)
        matrix = csr_array((ones, (factor.source, factor.target)), (size, size))
        counts = (matrix + matrix.T) @ layers.reshape(size, -1)
        expected += counts.reshape(layers.shape).swapaxes(0, axis)[cells]
        # A mask can shorten the layers of a path, but a short branch suggests an error.
        ratio = 2 if np.sum(count_degrees(factor) > 2) > 1 else 5
        layer_size = np.bincount(cells[axis])[cells[axis]]
        is_outlier |= ratio * layer_size < layer_size.mean()
    missing = expected - squares.count_degrees(fit.axis >= 0)[is_assigned]
    mean = expected * (missing.sum() / max(expected.sum(), 1))
    result = np.zeros_like(is_assigned)
    result[is_assigned] = is_outlier | (missing > 0.5 + mean + 3 * mean**0.5)
    return result
