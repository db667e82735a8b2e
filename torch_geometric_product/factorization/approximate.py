"""Finds coordinates that make a graph nearly a product.

Each prime of the graph is embedded separately. ``lattice`` recognizes a masked grid,
and any other prime takes these steps:

1. :class:`Squares` labels the edges with axes.
2. :func:`find_layers` gives coordinates to the nodes that labeled edges connect.
3. :func:`grow_embedding` extends them to other nodes, wherever only one cell fits.
4. Steps 1 to 3 repeat from that result, and a last growth also resolves ties.
5. :func:`is_reliable` rejects a result that fits poorly or depends on many ties.
"""

import math

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import Arcs
from torch_geometric_product._array_graph.projection import (
    Coordinatization,
    Factorization,
)
from torch_geometric_product.factorization.axis_order import order_axes
from torch_geometric_product.factorization.embedding import grow_embedding
from torch_geometric_product.factorization.fit import (
    MAX_CELLS_PER_NODE,
    Fit,
    close_gaps,
    count_degrees,
    fit_factors,
    is_within_cell_limit,
)
from torch_geometric_product.factorization.lattice import embed_in_lattice
from torch_geometric_product.factorization.layers import find_layers
from torch_geometric_product.factorization.reliability import (
    find_assigned_edges,
    find_conflicts,
    find_outliers,
    is_reliable,
    unassign_inconsistent_nodes,
)
from torch_geometric_product.factorization.squares import Labels, Squares

_MAX_ROUNDS = 8


def split_primes(primes: Factorization, num_factors: int | None) -> ndarray:
    """Return ``primes.coord``, with several columns for each nearly composite prime.

    The largest prime is tried first, until there are ``num_factors`` columns, or two.
    An embedding of the whole graph would repeat each tie in every copy of a prime, and
    could resolve it along the axis of another prime.
    """
    blocks = [column[:, None] for column in primes.coord.T]
    coord = primes.coord
    for axis in np.argsort(primes.shape, kind="stable")[::-1]:
        if coord.shape[1] >= (num_factors or 2):
            break
        axis_count = num_factors and num_factors - coord.shape[1] + 1
        prime_coord = _find_near_coordinates(primes.factors[axis], axis_count)
        if prime_coord is None:
            continue
        split_blocks = blocks.copy()
        split_blocks[axis] = prime_coord[primes.coord[:, axis]]
        split_coord = np.hstack(split_blocks)
        if is_within_cell_limit(split_coord):
            blocks = split_blocks
            coord = split_coord
    return np.where((coord < 0).any(axis=1, keepdims=True), -1, coord)


def _find_near_coordinates(arcs: Arcs, num_factors: int | None) -> ndarray | None:
    """Return two or three coordinates for each node, or ``None`` if neither fits.

    ``num_factors`` is tried first. Without it, the result of lower cost is returned.
    """
    if len(arcs.source) < arcs.num_nodes or arcs.num_nodes < 8:
        return None
    squares = Squares(arcs)
    if not squares.is_common:
        return None
    coord = embed_in_lattice(squares, max_axis_count=num_factors or 3)
    if coord is not None:
        return coord[squares.node_index]
    counts = [2, 3]
    if num_factors not in (None, 2):
        counts.reverse()
    fits = filter(None, (_embed_graph(squares, count) for count in counts))
    if num_factors is None:
        fit = min(fits, key=lambda fit: fit.cost, default=None)
    else:
        fit = next(fits, None)
    if fit is None:
        return None
    return fit.coord[squares.node_index]


def build_near_factorization(
    arcs: Arcs, coord: ndarray, rtol: float, pos: ndarray | None
) -> Factorization:
    """Fit and order the factors, and give the unassigned nodes any free cells."""
    is_assigned = coord[:, 0] >= 0
    coords = Coordinatization.from_coord(coord[is_assigned])
    coord[is_assigned] = assigned = coords.renumber_by_first_occurrence().to_coord()
    fit = fit_factors(arcs, coord)
    directions = None
    if pos is not None:
        if len(assigned) < coords.component_size[0]:
            step = np.abs(pos[arcs.target] - pos[arcs.source])
            sums = [(fit.axis == axis) @ step for axis in range(coord.shape[1])]
            directions = np.argmax(sums, axis=1)
        pos = pos[is_assigned]
    result = Factorization(assigned, fit.factors)
    result = order_axes(result, rtol, pos, directions=directions)
    # The last axis is the longest, and grows if there are too few cells.
    *shape, length = result.shape
    length = max(length, math.ceil(len(coord) / math.prod(shape)))
    is_free = np.ones([*shape, length], bool)
    is_free[tuple(result.coord.T)] = False
    cells = np.flatnonzero(is_free)[: len(coord) - len(assigned)]
    coord[is_assigned] = result.coord
    coord[~is_assigned] = np.transpose(np.unravel_index(cells, is_free.shape))
    *factors, last = result.factors
    return Factorization(coord, [*factors, last._replace(num_nodes=length)])


def _embed_graph(squares: Squares, axis_count: int) -> Fit | None:
    labels = best_labels = squares.label_edges(axis_count)
    best: Fit | None = None
    coord = np.full((squares.edges.num_nodes, axis_count), -1)
    for _ in range(_MAX_ROUNDS):
        fit = _fit_if_dense(squares, find_layers(squares, labels, coord))
        if fit is not None:
            fit, _ = _extend_fit(squares, labels, fit, resolves_ties=False)
        if fit is None or (best and best.cost <= fit.cost):
            break
        has_converged = best and best.cost - fit.cost < 0.001
        best = fit
        best_labels = labels
        if has_converged:
            break
        coord = unassign_inconsistent_nodes(squares, fit)
        coord[find_conflicts(squares, labels, fit) | find_outliers(squares, fit)] = -1
        is_assigned = coord[:, 0] >= 0
        axis = int(np.argmax([len(factor.source) for factor in fit.factors]))
        is_branching = np.mean(count_degrees(fit.factors[axis]) > 2) > 0.2
        if np.mean(~is_assigned) < (0.002 if is_branching else 0.02):
            break
        is_known = find_assigned_edges(squares, coord)
        labels = squares.extend_labels(np.where(is_known, fit.axis, -1), axis_count)
        labels.axis[is_known] = fit.axis[is_known]
        if is_branching:  # now that its fibers are known, merge its layers anew
            coord[is_assigned, axis] = np.arange(is_assigned.sum())
    if best is None:
        return None
    return _finish_fit(squares, best_labels, best)


def _finish_fit(squares: Squares, labels: Labels, fit: Fit) -> Fit | None:
    """Resolve the ties, and return the result if it is reliable."""
    result, is_tied = _extend_fit(squares, labels, fit, resolves_ties=True)
    if result and is_reliable(squares, labels, result, is_tied=is_tied):
        return result
    return None


def _fit_if_dense(squares: Squares, coord: ndarray) -> Fit | None:
    """Fit factors, unless one would be trivial or most cells would be empty."""
    columns = [close_gaps(column) for column in coord.T]
    shape = [int(column.max()) + 1 for column in columns]
    if min(shape) < 2 or math.prod(shape) > MAX_CELLS_PER_NODE * len(coord):
        return None
    return fit_factors(squares.edges, np.stack(columns, axis=1), is_undirected=True)


def _extend_fit(
    squares: Squares, labels: Labels, fit: Fit, resolves_ties: bool
) -> tuple[Fit | None, ndarray]:
    """Return the extended fit, and which nodes may depend on a tie."""
    coord = unassign_inconsistent_nodes(squares, fit)
    factors = fit.factors
    copy_count = np.sum(fit.axis >= 0)
    extra_count = np.sum(find_assigned_edges(squares, coord) & (fit.axis < 0))
    # Beyond the end of a path, a spurious edge would find a free cell.
    if not resolves_ties and extra_count < 0.003 * copy_count:
        factors = [_extend_path(factor, math.isqrt(len(coord))) for factor in factors]
    result = grow_embedding(
        squares,
        label=labels.axis,
        coord=coord,
        factors=factors,
        is_induced=bool(fit.missing_count < 0.005 * copy_count),
        resolves_ties=resolves_ties,
    )
    assert result is not None
    coord, is_tied = result
    return _fit_if_dense(squares, coord), is_tied


def _extend_path(factor: Arcs, length: int) -> Arcs:
    """Append ``length`` nodes at both ends, if the factor is a path."""
    size, source, target, *_ = factor
    degree = count_degrees(factor)
    if degree.max() > 2 or np.sum(degree == 1) != 2:
        return factor
    chain = np.r_[np.flatnonzero(degree == 1), size + np.arange(2 * length)]
    return Arcs(size + 2 * length, np.r_[source, chain[:-2]], np.r_[target, chain[2:]])
