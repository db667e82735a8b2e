"""The public entry point of the factorization, and its validated options."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch_geometric.data import Data

from torch_geometric_product._array_graph.arcs import Arcs, read_arcs
from torch_geometric_product._array_graph.projection import (
    Coordinatization,
    Factorization,
    merge_dependent_axes,
    validate_rtol,
)
from torch_geometric_product._compat import to_array
from torch_geometric_product._graph_io import Edges, Graph, WeightKey, read_graph
from torch_geometric_product._validation import (
    MAX_FACTORS,
    validate_choice,
    validate_integer,
)
from torch_geometric_product.factorization.approximate import (
    build_near_factorization,
    split_primes,
)
from torch_geometric_product.factorization.axis_order import order_axes
from torch_geometric_product.factorization.fit import fit_factors
from torch_geometric_product.factorization.node_order import renumber_axes
from torch_geometric_product.factorization.primes import find_primes
from torch_geometric_product.factorization.templates import (
    AxisTemplates,
    KnownFactor,
    Template,
)
from torch_geometric_product.product import NearProductGraph, ProductGraph
from torch_geometric_product.product._from_arrays import build_factor


def factorize(
    graph: Graph,
    *,
    rtol: float = 1e-5,
    search: str = "bfs",
    like: Sequence[KnownFactor | None] | None = None,
    weight: WeightKey = None,
    num_factors: int | None = None,
    approximate: bool = False,
) -> ProductGraph:
    r"""Write a graph as a Cartesian product :math:`F_1 \square \dots \square F_p`.

    The factors are prime, sorted by node count, and checked against every edge. A prime
    graph has one factor, and a single node has none. A disconnected graph gives the
    primes that all its components share, and one disconnected factor for the remainder.
    Self loops and edge features are ignored.

    A factor whose edges can all run from a lower to a higher node is numbered so that
    they do. Any other path or cycle is numbered along its edges.

    Args:
        graph: A ``Data``, a networkx graph or an adjacency matrix. It may be weighted
            and directed; an undirected ``Data`` lists each edge in both directions. Its
            ``pos``, if any, orders isomorphic factors and the nodes of each factor,
            where neither the edges nor a row-major numbering does.
        rtol: The relative tolerance on weights. Along each other axis, the copies of an
            edge must satisfy ``max - min <= rtol * max(abs)``.
        search: The order in which nodes are labeled: ``"bfs"`` by hop count, or
            ``"dijkstra"`` by weighted distance. The result is the same.
        like: One entry for each axis of the result. An entry is a known factor, whose
            node numbering the axis then uses, or ``None`` for the remaining primes.
        weight: The attribute that holds the weights, or ``False`` to ignore them. The
            default is ``edge_weight``, else ``weight``, else a one-dimensional
            floating-point ``edge_attr``.
        num_factors: The highest number of axes. The smallest primes are merged.
        approximate: If the graph is prime, or has fewer primes than ``num_factors``,
            look for a product that it resembles: one with missing nodes and edges,
            extra edges, or unequal weights. If there is one, return a
            :class:`NearProductGraph` with exactly the input's edges.

    Returns:
        The product. Its ``coord``, of shape ``[N, p]``, holds the coordinates of each
        input node, so flat signals keep the input's node order.

    Example:
        >>> import networkx as nx
        >>> factorize(nx.circulant_graph(15, [3, 5])).shape
        (3, 5)
    """
    factorizer = Factorizer(
        rtol=rtol,
        search=search,
        like=like,
        num_factors=num_factors,
        approximate=approximate,
    )
    edges = read_graph(graph, weight, with_edge_attr=False)
    pos = read_positions(graph, edges.num_nodes)
    result = factorizer.find_factors(read_arcs(edges), pos)
    factors = [build_factor(factor, edges) for factor in result.factors]
    coord = torch.from_numpy(result.coord).to(edges.edge_index.device)
    if isinstance(result, NearFactorization):
        edges = Edges(*map(_detach, read_graph(graph, weight)))
        product: ProductGraph = NearProductGraph(*factors, coord=coord, edges=edges)
    else:
        product = ProductGraph(*factors, coord=coord)
    surplus = len(factors) - (factorizer.num_factors or len(factors))
    if surplus <= 0:
        return product
    return product.regroup(range(surplus + 1), *range(surplus + 1, len(factors)))


class NearFactorization(Factorization):
    """Coordinates with which the graph is only nearly the product of the factors."""


class Factorizer:
    """Runs the steps of :func:`factorize` on arrays, for any number of graphs.

    If both are given, ``like`` is padded with ``None`` to ``num_factors`` entries.
    """

    def __init__(
        self,
        *,
        rtol: float,
        search: str,
        like: Sequence[KnownFactor | None] | None,
        num_factors: int | None,
        approximate: bool,
    ) -> None:
        if num_factors is not None:
            num_factors = validate_integer(num_factors, "num_factors", 1, MAX_FACTORS)
        self.num_factors = num_factors
        validate_choice(approximate, "approximate", (False, True))
        self.approximate = bool(approximate)
        self.rtol = validate_rtol(rtol)
        self.search = validate_choice(search, "search", ("bfs", "dijkstra"))
        self.like: list[Template | None] | None = None
        if like is None:
            return
        if not isinstance(like, list | tuple) or not like:
            raise TypeError(
                "like must be a list with a factor or None for each axis, such as "
                f"[Factor.path(12), None], but is {like!r}"
            )
        if num_factors is not None and len(like) > num_factors:
            raise ValueError(
                f"like lists {len(like)} axes, but num_factors is {num_factors}; pass "
                f"num_factors={len(like)}"
            )
        self.like = [None if f is None else Template(f, self.rtol) for f in like]
        padding = [None] * ((num_factors or 0) - len(like))
        self._axes = AxisTemplates([*self.like, *padding], self.rtol)

    def find_factors(self, arcs: Arcs, pos: ndarray | None) -> Factorization:
        """Return the sorted primes, or one factor for each entry of ``like``."""
        if self.like and (result := self._axes.match_row_major(arcs)):
            return renumber_axes(result, dict.fromkeys(self._axes.unknown_axes, pos))
        use_dijkstra = self.search == "dijkstra"
        primes = find_primes(arcs, self.rtol, use_dijkstra=use_dijkstra, pos=pos)
        if self.approximate and (near := self._approximate(arcs, primes, pos)):
            return near
        primes = order_axes(primes, self.rtol, pos)
        if not self.like:
            return primes
        coords = Coordinatization.from_coord(self._axes.assign_primes(primes))
        result = merge_dependent_axes(arcs, coords, self.rtol)
        if len(result.factors) < len(self._axes.like):
            raise ValueError(
                f"the weights are equal within rtol={self.rtol:g} along each prime, "
                "but not along the axes that like specifies; raise rtol, or give the "
                "factors in like their weights"
            )
        return renumber_axes(result, dict.fromkeys(self._axes.unknown_axes))

    def _approximate(
        self, arcs: Arcs, primes: Factorization, pos: ndarray | None
    ) -> NearFactorization | None:
        """Return a near product with more factors than ``primes``, if it has few."""
        count = self.num_factors or len(self.like or ()) or None
        prime_count = len(primes.factors)
        if prime_count >= (count or 2):
            return None
        if arcs.weight is not None:  # often only the weights prevent an exact product
            primes = find_primes(arcs._replace(weight=None), self.rtol, pos=pos)
        coord = split_primes(primes, count)
        if coord.shape[1] <= prime_count:
            return None
        result = build_near_factorization(arcs, coord, self.rtol, pos=pos)
        if self.like:
            coord = self._axes.assign_primes(result)
            result = Factorization(coord, fit_factors(arcs, coord).factors)
        return NearFactorization(*result)


def _detach(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def read_positions(graph: Graph, num_nodes: int) -> ndarray | None:
    """Return ``graph.pos`` as ``[N, D]``, if each node has a real, finite row."""
    if not isinstance(graph, Data) or not isinstance(pos := graph.pos, Tensor):
        return None
    if pos.is_complex() or pos.shape[:1] != (num_nodes,) or not pos.numel():
        return None
    array = to_array(pos.cpu().double().contiguous()).reshape(num_nodes, -1)
    if not np.isfinite(array).all():
        return None
    return array
