"""Orders the factors and their nodes, independently of the input's node numbering."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph import kernels
from torch_geometric_product._array_graph.arcs import Arcs
from torch_geometric_product._array_graph.projection import (
    Coordinatization,
    Factorization,
)
from torch_geometric_product.factorization.isomorphism import (
    IsomorphismMatcher,
    get_weights_or_ones,
    rank_weights,
)


def sort_axes(primes: Factorization, rtol: float, pos: ndarray | None) -> Factorization:
    """Sort by node and arc count, and break ties by increasingly costly invariants.

    Factors that remain tied keep their order if the product is row-major, and are
    otherwise sorted by their direction in ``pos``.
    """
    coord, factors = primes
    keys: list[tuple] = [(f.num_nodes, len(f.source)) for f in factors]
    for compute_invariants in (_sort_degrees, _sort_weight_ranks, _compute_hashes):
        for tie in _find_ties(keys):
            invariants = compute_invariants([factors[axis] for axis in tie], rtol)
            for axis, invariant in zip(tie, invariants, strict=True):
                keys[axis] += tuple(invariant)
    tied_axes = [axis for tie in _find_ties(keys) for axis in tie]
    if pos is not None and not all(is_row_major(coord[:, i]) for i in tied_axes):
        directions = find_directions(Coordinatization.from_coord(coord), pos)
        for axis in tied_axes:
            keys[axis] += (directions[axis],)
    for axis in tied_axes:
        keys[axis] += (coord[:, axis].tobytes(),)
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return Factorization(coord.take(order, axis=1), [factors[axis] for axis in order])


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


def renumber_by_position(
    coords: Coordinatization, pos: ndarray | None
) -> Coordinatization:
    """Number the nodes of each factor along the factor's direction in ``pos``.

    An axis along which the whole input is already row-major keeps its numbering.
    """
    if pos is None:
        return coords
    node_pos, direction = _locate_factor_nodes(coords, pos)
    key = node_pos[np.arange(len(node_pos)), coords.repeat_per_node(direction)]
    if len(coords.shape) == 1:
        is_fixed = np.array([is_row_major(column) for column in coords.factor_node.T])
        key[coords.repeat_per_node(is_fixed)] = 0  # the sort is stable
    new_id = np.lexsort((key, coords.factor_index)).argsort().astype(np.int32)
    coords.factor_node = new_id[coords.factor_node]
    return coords


def find_directions(coords: Coordinatization, pos: ndarray | None) -> ndarray:
    """Return, for each factor, the column of ``pos`` that varies most along it."""
    if pos is None:
        return np.zeros(coords.shape.size, np.int64)
    return _locate_factor_nodes(coords, pos)[1]


def _locate_factor_nodes(
    coords: Coordinatization, pos: ndarray
) -> tuple[ndarray, ndarray]:
    """Return each factor node's minimum ``pos``, and each factor's direction."""
    node_pos = np.full((len(coords.factor_index), pos.shape[1]), np.inf)
    kernels.scatter_min_positions(coords.factor_node, pos, node_pos)
    start = coords.factor_ptr[:-1]
    extent = np.maximum.reduceat(node_pos, start) - np.minimum.reduceat(node_pos, start)
    return node_pos, extent.argmax(axis=1)


def _find_ties(keys: Sequence[tuple]) -> list[list[int]]:
    repeated = [key for key, count in Counter(keys).items() if count > 1]
    return [[i for i, key in enumerate(keys) if key == tie] for tie in repeated]


def _sort_degrees(factors: Sequence[Arcs], rtol: float) -> list[list[int]]:
    return [np.sort(factor.count_out_degrees()).tolist() for factor in factors]


def _sort_weight_ranks(factors: Sequence[Arcs], rtol: float) -> list[list[int]]:
    weights = np.concatenate([get_weights_or_ones(factor) for factor in factors])
    return np.sort(rank_weights(weights, rtol).reshape(len(factors), -1)).tolist()


def _compute_hashes(factors: Sequence[Arcs], rtol: float) -> list[list[int]]:
    matcher = IsomorphismMatcher.from_graphs(factors, rtol)
    return [[matcher.compute_hash(graph)] for graph in range(len(factors))]
