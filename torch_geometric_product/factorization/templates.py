"""Assigns the primes of a graph to a list of axes, some of which have known factors."""

import math
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray
from torch_geometric.data import Data

from torch_geometric_product._array_graph.arcs import Arcs, are_close, read_arcs
from torch_geometric_product._array_graph.projection import (
    Coordinatization,
    Factorization,
    merge_columns,
    project_onto_factors,
)
from torch_geometric_product._graph_io import Graph
from torch_geometric_product.factorization.isomorphism import (
    IsomorphismMatcher,
    get_weights_or_ones,
)
from torch_geometric_product.factorization.primes import find_primes, to_single_factor
from torch_geometric_product.factorization.search import (
    build_undirected_csr,
    rank_by_bfs,
)
from torch_geometric_product.product import Factor, ProductGraph

type KnownFactor = Factor | ProductGraph | Graph


class Template:
    """An entry of ``like``: a known factor, with its possible factorizations."""

    def __init__(self, graph: KnownFactor, rtol: float) -> None:
        self.arcs = read_arcs(ProductGraph(graph)[0].edges())
        self.rtol = rtol
        self.is_connected = rank_by_bfs(build_undirected_csr(self.arcs)).is_connected
        self.factorizations = [find_primes(self.arcs, rtol)]
        if self.arcs.weight is None and len(self.factorizations[0].factors) > 1:
            # With the weights of the input graph, this factor may be a single prime.
            self.factorizations.append(to_single_factor(self.arcs))

    def to_data(self) -> Data:
        num_nodes, source, target, weight, _ = self.arcs
        edge_index = torch.from_numpy(np.stack([source, target])).long()
        return Data(edge_index=edge_index, edge_weight=weight, num_nodes=num_nodes)

    def equals(self, factor: Arcs) -> bool:
        """Return whether ``factor`` is this graph, with the same node numbering."""
        if not np.array_equal(
            [self.arcs.source, self.arcs.target], [factor.source, factor.target]
        ):
            return False
        a = get_weights_or_ones(self.arcs)
        b = get_weights_or_ones(factor)
        return bool(are_close(np.minimum(a, b), np.maximum(a, b), self.rtol).all())

    def match_factors(
        self, primes: Factorization, free_axes: list[int]
    ) -> ndarray | None:
        """Return the template's node for each input node, or ``None`` for no match.

        The matched primes are removed from ``free_axes``. An unweighted template
        prefers primes whose weights are 1, but matches any weights.
        """
        variants = [primes.factors]
        if self.arcs.weight is None:
            variants.append([factor._replace(weight=None) for factor in primes.factors])
        for factors in variants:
            for pattern in self.factorizations:
                mappings = _match_primes(pattern.factors, factors, free_axes, self.rtol)
                if mappings is not None:
                    free_axes[:] = [axis for axis in free_axes if axis not in mappings]
                    return _map_to_template(pattern, primes.coord, mappings)
        return None

    def __repr__(self) -> str:
        num_nodes, source, target, weight, _ = self.arcs
        arrays = [array for array in (source, target, weight) if array is not None]
        checksum = zlib.crc32(b"".join(array.tobytes() for array in arrays))
        return (
            f"Factor(num_nodes={num_nodes}, num_edges={len(source)}, "
            f"checksum={checksum:08x})"
        )


class AxisTemplates:
    """The axes that ``like`` specifies: a template, or ``None``, for each."""

    def __init__(self, like: Sequence[Template | None], rtol: float) -> None:
        self.like = like
        self.rtol = rtol
        self.unknown_axes = [axis for axis, t in enumerate(like) if t is None]
        self.known = {axis: t for axis, t in enumerate(like) if t is not None}
        # A graph has one disconnected "prime", which only the product of all the
        # disconnected templates can match.
        disconnected = [axis for axis, t in self.known.items() if not t.is_connected]
        self.groups = [([i], t) for i, t in self.known.items() if i not in disconnected]
        if disconnected:
            product = ProductGraph(*(self.known[i].to_data() for i in disconnected))
            self.groups.append((disconnected, Template(product, rtol)))
        self.groups.sort(key=lambda group: (group[1].arcs.weight is None, group[0]))

    def match_row_major(self, arcs: Arcs) -> Factorization | None:
        """Return the factors if ``arcs`` is the row-major product of the axes."""
        shape = [template.arcs.num_nodes if template else 1 for template in self.like]
        if len(self.unknown_axes) == 1:
            shape[self.unknown_axes[0]] = arcs.num_nodes // math.prod(shape)
        if math.prod(shape) != arcs.num_nodes or len(self.unknown_axes) > 1:
            return None
        sample = arcs.select(slice(None, None, len(arcs.source) // 64 + 1))
        source = np.unravel_index(sample.source, shape)
        target = np.unravel_index(sample.target, shape)
        if (np.not_equal(source, target).sum(axis=0) != 1).any():  # an early exit
            return None
        coord = np.indices(shape).reshape(len(shape), -1).T
        coords = Coordinatization.from_coord(coord)
        factors = project_onto_factors(arcs, coords, self.rtol)
        if factors is None:
            return None
        result = coords.to_factorization(factors)
        is_match = all(t.equals(result.factors[i]) for i, t in self.known.items())
        if not is_match:
            return None
        return result

    def assign_primes(self, primes: Factorization) -> ndarray:
        """Return coordinates with one column for each axis."""
        free_axes = list(range(len(primes.factors)))
        coord = np.empty((len(primes.coord), len(self.like)), np.int64)
        for axes, template in self.groups:
            free_axes.sort(key=lambda i: abs(i - axes[0]))  # keeps equal primes' order
            column = template.match_factors(primes, free_axes)
            if column is None:
                raise ValueError(
                    f"{' × '.join(f'like[{axis}]' for axis in axes)}, with "
                    f"{template.arcs.num_nodes:,} nodes, is not a factor of this "
                    f"graph, whose primes have {primes.shape} nodes; check its size, "
                    "direction and weights, or replace it with None (if one "
                    "disconnected factor is given, all must be)"
                )
            shape = [self.known[axis].arcs.num_nodes for axis in axes]
            coord.T[axes] = np.unravel_index(column, shape) if axes[1:] else column
        if free_axes and not self.unknown_axes:
            sizes = sorted(primes.shape[axis] for axis in free_axes)
            raise ValueError(
                f"like leaves out primes of {sizes} nodes; add None to it, for an axis "
                "that holds the remaining primes"
            )
        count = len(self.unknown_axes)
        coord[:, self.unknown_axes] = merge_primes(primes, sorted(free_axes), count)
        return coord


def merge_primes(primes: Factorization, axes: Sequence[int], count: int) -> ndarray:
    """Return ``count`` columns for ``axes``: merge the first, or pad with zeros."""
    merged_count = max(len(axes) - count, 0) + 1
    groups = [axes[:merged_count], *([axis] for axis in axes[merged_count:])]
    return merge_columns(primes.coord, primes.shape, [*groups, *[[]] * count][:count])


def _match_primes(
    patterns: Sequence[Arcs], factors: Sequence[Arcs], free_axes: list[int], rtol: float
) -> dict[int, ndarray] | None:
    """Return, in pattern order, a distinct isomorphic axis and its node mapping."""
    mappings: dict[int, ndarray] = {}
    for pattern in patterns:
        for axis in free_axes:
            if axis not in mappings and factors[axis].num_nodes == pattern.num_nodes:
                matcher = IsomorphismMatcher.from_graphs([pattern, factors[axis]], rtol)
                matches, mapping = matcher.find_isomorphic(0, np.array([1]))
                if len(matches):
                    mappings[axis] = mapping[pattern.num_nodes :]
                    break
        else:
            return None
    return mappings


def _map_to_template(
    template: Factorization, coord: ndarray, mappings: dict[int, ndarray]
) -> ndarray:
    """Return the template's node for each row of ``coord``."""
    if not mappings:
        return np.zeros(len(coord), np.int64)
    node = np.zeros(template.shape, np.int64)
    node[tuple(template.coord.T)] = np.arange(len(template.coord))
    return node[tuple(mapping[coord[:, axis]] for axis, mapping in mappings.items())]
