"""A product with nodes or edges removed, or with edges added."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import cumsum

from torch_geometric_product._graph_io import Edges
from torch_geometric_product._migrations.graphs import InducedFactor
from torch_geometric_product._validation import to_tensor, validate_graph_size
from torch_geometric_product.product._constants import convert_constant
from torch_geometric_product.product.adjacency import EdgePattern, SparseAdjacency
from torch_geometric_product.product.domains.base import (
    check_device,
    check_factor_count,
)
from torch_geometric_product.product.domains.flat import FlatDomain, FlatNodes
from torch_geometric_product.product.edges import (
    concatenate_edges,
    remove_loops,
    select_columns,
    split_by_axis,
)
from torch_geometric_product.product.factor import Factor
from torch_geometric_product.product.graph import Axis, Defects, ProductGraph
from torch_geometric_product.product.subset_order import SubsetOrder, find_indices

__all__ = ["InducedFactor", "NearProductGraph"]  # stored graphs name both


class _Part(NamedTuple):
    """The edges along one axis. Edge k has the values of edge ``ids[k]`` of source."""

    source: Factor
    pattern: EdgePattern
    ids: Tensor

    def get_adjacency(self, nodes: FlatNodes, axis: int) -> SparseAdjacency:
        adjacency = self.source._get_adjacency()

        def select_values() -> SparseAdjacency:
            return adjacency.select(
                self.pattern, self.ids, lambda: nodes.label_fibers(axis)
            )

        if not adjacency.cache.is_persistent:
            return select_values()
        # The source gets another cache when it is converted to another dtype.
        return self.pattern.cache.get_or_compute(adjacency.cache, select_values)


class NearProductGraph(ProductGraph):
    """A graph whose nodes are some cells of a product, and whose edges may deviate.

    :meth:`ProductGraph.subgraph` and ``factorize(..., approximate=True)`` create one.
    A layer gives the same result on it as in the ``edge_index`` call. A signal is flat,
    with a row for each node, or in grid form. There, the cells that hold no node are
    never read, and are zero in the output.

    Args:
        *factors: The factors of the full product, whose sizes are ``shape``.
        coord: Each node's cell, of shape ``[num_nodes, p]``.
        edges: For ``factorize``. By default, the product's edges between the nodes.

    Example:
        >>> graph = ProductGraph.grid(2, 3).subgraph([[True] * 3, [True, False, False]])
        >>> graph.shape, graph.num_nodes, graph.to_data().num_edges
        ((2, 3), 4, 6)
    """

    _coord: Tensor
    _order: SubsetOrder  # type: ignore[assignment]
    _own_edges: Factor | None = None  # on all nodes; None if the factors induce them
    _derived_names = (*ProductGraph._derived_names, "_parts")

    def __init__(
        self, *factors: Factor | ProductGraph, coord: Tensor, edges: Edges | None = None
    ) -> None:
        if edges is not None and not isinstance(edges, Edges):
            raise TypeError(
                f"edges must be None, but is a {type(edges).__name__}; for a graph "
                "with edges of its own, call factorize(graph, approximate=True)"
            )
        if edges is not None:  # it is no submodule, so it has no state dict
            self._own_edges = Factor(*edges)
        super().__init__(*factors, coord=to_tensor(coord, "coord"))

    def _order_nodes(self, coord: Tensor) -> None:
        self._order = SubsetOrder.from_coord(coord, self.shape)
        if self._own_edges is None:
            no_edges = Factor(coord.new_empty(2, 0), num_nodes=len(coord))
            pattern = EdgePattern.analyze(no_edges.edge_index, len(coord))
            off_axis = _Part(no_edges, pattern, coord.new_empty(0))
            self._parts = [*self._induce_parts(), off_axis]
            return
        index = self._own_edges.edge_index
        self._parts = []
        for ids, _ in split_by_axis(index, coord):
            pattern = EdgePattern.analyze(select_columns(index, ids), len(coord))
            self._parts.append(_Part(self._own_edges, pattern, ids))

    @property
    def num_nodes(self) -> int:
        return self._coord.size(0)

    @property
    def off_axis_edge_index(self) -> Tensor:
        return self._parts[-1].pattern.index.clone()

    def find_defects(self) -> Defects:
        if self._own_edges is None:
            return super().find_defects()
        expected = _list_non_loops(self._induce_parts())
        actual = _list_non_loops(self._parts)
        return Defects(
            expected[:, ~_contains_edges(actual, expected, self.num_nodes)],
            actual[:, ~self._is_factor_copy(actual)],
        )

    def to_data(self) -> Data:
        edges = self._list_edges_and_loops()
        if self._own_edges is None:
            edges = remove_loops(edges)
        return self._build_data(edges)

    def orient(self, *axes: Axis) -> Self:
        graph = super().orient(*axes)
        if self._own_edges is None:
            return graph
        edges = self._list_edges_and_loops()
        was_copy = self._is_factor_copy(edges.edge_index)
        is_copy = graph._is_factor_copy(edges.edge_index)
        edges = edges.select((is_copy | ~was_copy).nonzero()[:, 0])
        return self._rebuild(graph.factors, graph.names, graph._coord, edges=edges)

    def _build_domain(self, x: Tensor, num_factors: int) -> FlatDomain:
        check_factor_count(self.num_factors, num_factors)
        check_device(x, self._coord.device, "graph")
        return FlatDomain(
            self._list_adjacencies(),
            FlatNodes(self._coord),
            self._order,
            shares_loops=self._own_edges is not None,
            names=self.names,
            pattern_cache=self._parts[0].pattern.cache,
        )

    def _list_adjacencies(self) -> list[SparseAdjacency]:
        nodes = FlatNodes(self._coord)
        return [part.get_adjacency(nodes, i) for i, part in enumerate(self._parts)]

    def _list_edges_and_loops(self) -> Edges:
        if self._own_edges is not None:
            return self._own_edges.edges(self_loops=True)
        parts = [adjacency.get_edges() for adjacency in self._list_adjacencies()[:-1]]
        return concatenate_edges(parts)

    def _select_nodes(self, nodes: Tensor) -> Self:
        edges = None
        if self._own_edges is not None:
            edges = self._list_edges_and_loops()
            index = find_indices(nodes, edges.edge_index)
            edges = edges._replace(edge_index=index, num_nodes=len(nodes))
            edges = edges.select((index >= 0).all(0).nonzero()[:, 0])
        return self._rebuild(self.factors, self.names, self._coord[nodes], edges=edges)

    def _replace_factors(
        self,
        factors: Sequence[Factor | ProductGraph],
        names: Sequence[str | None],
        coord: Tensor | None,
    ) -> Self:
        assert coord is not None
        edges = None
        if self._own_edges is not None:
            edges = self._list_edges_and_loops()
        return self._rebuild(factors, names, coord, edges=edges)

    @classmethod
    def _rebuild(
        cls,
        factors: Sequence[Factor | ProductGraph],
        names: Sequence[str | None],
        coord: Tensor,
        *,
        edges: Edges | None = None,
    ) -> Self:
        graph = cls(*factors, coord=coord, edges=edges)
        graph._names = tuple(names)
        return graph

    def _induce_parts(self) -> list[_Part]:
        parts = []
        for axis, column in enumerate(self._coord.t().contiguous()):
            factor = self[axis]
            if factor.is_dense and (factor.learnable or factor.batch_size is not None):
                raise ValueError(
                    f"a subgraph needs fixed edges, but factor {axis} is a dense "
                    "matrix that is learnable or differs between samples; create it "
                    "from edge_index and edge_weight, which may be learnable"
                )
            stride = math.prod(self.shape[axis + 1 :])
            parts.append(_induce_part(factor, column, self._order, stride=stride))
        return parts

    def _is_factor_copy(self, index: Tensor) -> Tensor:
        """Return which of these edges are copies of a factor's edge."""
        is_copy = torch.zeros_like(index[0], dtype=torch.bool)
        for axis, (ids, _) in enumerate(split_by_axis(index, self._coord)[:-1]):
            query = self._coord[:, axis].contiguous()[select_columns(index, ids)]
            factor_index = self[axis].edges().edge_index
            is_copy[ids] = _contains_edges(factor_index, query, self.shape[axis])
        return is_copy

    def _convert_constants(self, convert: Callable[[Tensor], Tensor]) -> None:
        super()._convert_constants(convert)
        self._parts[-1].source._convert_constants(convert)  # the others are submodules
        for axis, (source, pattern, ids) in enumerate(self._parts):
            pattern = pattern.replace_index(convert_constant(pattern.index, convert))
            self._parts[axis] = _Part(source, pattern, convert_constant(ids, convert))

    def __repr__(self) -> str:
        return f"Near{super().__repr__()[:-1]}, num_nodes={self.num_nodes})"


ProductGraph._subgraph_type = NearProductGraph


def _induce_part(
    factor: Factor, coord: Tensor, order: SubsetOrder, *, stride: int
) -> _Part:
    """Return the copies of a factor's edges between the nodes.

    ``coord`` has each node's coordinate, and ``stride`` is that of the factor's axis.
    """
    source, target = factor.edge_index
    degree = source.bincount(minlength=factor.num_nodes)
    count = degree.index_select(0, coord)
    ptr = cumsum(count)
    copy_count = int(ptr[-1])
    validate_graph_size(copy_count, "listing the edges of the subgraph")
    # List the factor's outgoing edges at each node, and keep those that reach one.
    node = torch.repeat_interleave(count, output_size=copy_count)
    offset = cumsum(degree).index_select(0, coord) - ptr[:-1]
    ids = torch.arange(copy_count, device=node.device)
    ids += offset.index_select(0, node)
    ids = source.argsort(stable=True).index_select(0, ids)
    cell = ((target - source) * stride).index_select(0, ids)
    cell += order.position.index_select(0, node)
    neighbor = find_indices(order.position, cell)
    kept = (neighbor >= 0).nonzero()[:, 0]
    index = torch.stack([node.index_select(0, kept), neighbor.index_select(0, kept)])
    pattern = EdgePattern.analyze(index, len(coord))
    return _Part(factor, pattern, ids.index_select(0, kept))


def _list_non_loops(parts: Sequence[_Part]) -> Tensor:
    sources = torch.cat([part.pattern.source for part in parts])
    targets = torch.cat([part.pattern.target for part in parts])
    return torch.stack([sources, targets])


def _contains_edges(index: Tensor, query: Iterable[Tensor], num_nodes: int) -> Tensor:
    """Return which edges of ``query`` are in ``index``."""
    keys = [source * num_nodes + target for source, target in (index, query)]
    return find_indices(*keys) >= 0
