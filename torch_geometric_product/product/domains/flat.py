"""The domain of a graph whose nodes lie along one dimension, each with coordinates."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product.product.adjacency import (
    Adjacency,
    Cache,
    EdgePattern,
    SparseAdjacency,
)
from torch_geometric_product.product.domains.base import (
    Domain,
    FiberFunction,
    SignalOrder,
)
from torch_geometric_product.product.edges import (
    concatenate_edges,
    raise_off_axis_error,
)
from torch_geometric_product.product.normalization import Normalization


class FlatNodes(NamedTuple):
    """Each node's coordinates ``[N, p]``, and its graph if there are several."""

    coord: Tensor
    batch: Tensor | None = None

    def label_fibers(self, axis: int) -> Tensor:
        """Return the fiber of each node. An off-axis fiber is a whole graph."""
        keys = self.coord.clone()
        batch = self.batch
        if batch is None:
            if len(keys.unique(dim=0)) < len(keys):
                raise ValueError(
                    "a conv treats each graph as a unit, and node_coord holds several "
                    "graphs; pass their batch vector to ProductConv as batch="
                )
            batch = keys.new_zeros(len(keys))
        if axis == keys.size(1):
            return batch.unique(return_inverse=True)[1]
        keys[:, axis] = batch
        return keys.unique(dim=0, return_inverse=True)[1]


class FlatDomain(Domain):
    """The canonical form of a signal is ``[batch, N, C]``. Its shifts need not commute.

    Args:
        adjacencies: On all N nodes, the edges of each factor and the off-axis edges.
        nodes: The coordinates of the nodes.
        order: The forms of a signal.
        shares_loops: Whether every factor lists the same self loops.
        names: Each factor's name, or ``None``.
        pattern_cache: Holds what follows from the edges alone, if they persist.
    """

    def __init__(
        self,
        adjacencies: Sequence[SparseAdjacency],
        nodes: FlatNodes,
        order: SignalOrder,
        *,
        shares_loops: bool = True,
        names: Sequence[str | None] | None = None,
        pattern_cache: Cache | None = None,
    ) -> None:
        self.adjacencies = adjacencies
        self.num_factors = len(adjacencies) - 1
        self.nodes = nodes
        self.order = order
        self.shares_loops = shares_loops
        self.names = names
        self.pattern_cache = pattern_cache or Cache(is_persistent=False)

    def get_adjacency(self, axis: int) -> Adjacency:
        return self.adjacencies[axis]

    def to_shift(self, matrix: ops.Matrix, axis: int) -> ops.Shift:
        return ops.Shift(matrix, 1, commutes=False)

    def get_isotropic_shift(
        self, normalization: Normalization, x: Tensor, *, dilation: int = 1
    ) -> ops.Shift:
        parts = self.adjacencies[:-1]
        if all(part.cache.is_persistent for part in parts):
            joined = parts[0].cache.get_or_compute("joined", self._join_factors)
        else:
            joined = self._join_factors()
        domain = FlatDomain([joined], self.nodes, self.order)
        return domain.get_shift(0, normalization, x, dilation=dilation)

    def map_fibers(self, function: FiberFunction, x: Tensor, axis: int) -> Tensor:
        return function(x, self.adjacencies[axis], 1)

    def reject_off_axis_edges(self) -> None:
        index = self.adjacencies[-1].pattern.index
        if index.size(1):
            raise_off_axis_error(index, self.nodes.coord)

    def _join_factors(self) -> SparseAdjacency:
        """Return one adjacency with the edges of all factors."""
        parts = self.adjacencies[:-1]
        edges = concatenate_edges(
            [part.get_edges()._replace(edge_attr=None) for part in parts]
        )
        is_persistent = all(part.cache.is_persistent for part in parts)
        pattern = self.pattern_cache.get_or_compute("joined", self._join_patterns)
        joined = SparseAdjacency(
            pattern, edges.edge_weight, is_persistent=is_persistent
        )
        masks = [part.mask for part in parts if part.mask is not None]
        if masks:
            joined.mask = torch.cat(masks)
        return joined

    def _join_patterns(self) -> EdgePattern:
        index = torch.cat([part.pattern.index for part in self.adjacencies[:-1]], dim=1)
        edge_ids = []
        loop_ids: list[Tensor] = []
        start = 0
        for part in self.adjacencies[:-1]:
            stop = start + part.pattern.index.size(1)
            edge_ids.append(
                part.remove_loops(torch.arange(start, stop, device=index.device))
            )
            split_ids = part.pattern.split_ids
            if split_ids is not None and not (self.shares_loops and loop_ids):
                loop_ids.append(start + split_ids[1])
            start = stop
        return EdgePattern(
            index,
            self.adjacencies[0].num_nodes,
            split_ids=(torch.cat(edge_ids), torch.cat(loop_ids)) if loop_ids else None,
            is_persistent=self.pattern_cache.is_persistent,
        )
