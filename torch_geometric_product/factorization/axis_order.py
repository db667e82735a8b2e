"""Orders the factors, independently of the input's node numbering."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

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
from torch_geometric_product.factorization.node_order import (
    is_row_major,
    locate_factor_nodes,
    renumber_axes,
)


def order_axes(
    primes: Factorization,
    rtol: float,
    pos: ndarray | None,
    directions: ndarray | None = None,
) -> Factorization:
    """Sort the factors, and number the nodes of each.

    Factors with equal invariants keep their order if the product is row-major, and are
    otherwise sorted by direction. ``directions`` holds the column of ``pos`` in which
    each factor extends; it is needed only if the nodes do not fill the product.
    """
    positions: dict[int, ndarray | None] = dict.fromkeys(
        range(len(primes.factors)), pos
    )
    if pos is not None and directions is not None:
        positions = {axis: pos[:, [k]] for axis, k in enumerate(directions)}
    if len(primes.factors) < 2:
        return renumber_axes(primes, positions)
    keys = _compute_invariants(primes.factors, rtol)
    coord = primes.coord
    tied_axes = [axis for tie in _find_ties(keys) for axis in tie]
    if pos is not None and not all(is_row_major(coord[:, i]) for i in tied_axes):
        if directions is None:
            _, directions = locate_factor_nodes(Coordinatization.from_coord(coord), pos)
        for axis in tied_axes:
            keys[axis] += (directions[axis],)
    for axis in tied_axes:
        keys[axis] += (coord[:, axis].tobytes(),)
    order = sorted(range(len(keys)), key=keys.__getitem__)
    coord, factors = renumber_axes(primes, positions)
    return Factorization(coord.take(order, axis=1), [factors[axis] for axis in order])


def _compute_invariants(factors: Sequence[Arcs], rtol: float) -> list[tuple]:
    """Return node and arc counts, followed by increasingly costly keys for ties."""
    keys: list[tuple] = [(f.num_nodes, len(f.source)) for f in factors]
    for compute_invariants in (_sort_degrees, _sort_weight_ranks, _compute_hashes):
        for tie in _find_ties(keys):
            invariants = compute_invariants([factors[axis] for axis in tie], rtol)
            for axis, invariant in zip(tie, invariants, strict=True):
                keys[axis] += tuple(invariant)
    return keys


def _find_ties(keys: Sequence[tuple]) -> list[list[int]]:
    repeated = {key for key in keys if keys.count(key) > 1}
    return [[i for i, key in enumerate(keys) if key == tie] for tie in repeated]


def _sort_degrees(factors: Sequence[Arcs], rtol: float) -> list[list[int]]:
    return [np.sort(factor.count_out_degrees()).tolist() for factor in factors]


def _sort_weight_ranks(factors: Sequence[Arcs], rtol: float) -> list[list[int]]:
    weights = np.concatenate([get_weights_or_ones(factor) for factor in factors])
    return np.sort(rank_weights(weights, rtol).reshape(len(factors), -1)).tolist()


def _compute_hashes(factors: Sequence[Arcs], rtol: float) -> list[list[int]]:
    matcher = IsomorphismMatcher.from_graphs(factors, rtol)
    return [[matcher.compute_hash(graph)] for graph in range(len(factors))]
