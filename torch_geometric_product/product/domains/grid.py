"""The domain of a complete product, on which factor i acts on dimension 1 + i."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product.product.adjacency import (
    Adjacency,
    Cache,
    EdgePattern,
    SparseAdjacency,
)
from torch_geometric_product.product.domains.base import Domain, FiberFunction
from torch_geometric_product.product.domains.isotropic import (
    build_kronecker_shift,
    build_small_product,
)
from torch_geometric_product.product.node_order import NodeOrder
from torch_geometric_product.product.normalization import Normalization, compute_sum


class GridDomain(Domain):
    """The canonical form of a signal is ``[batch, n₁, …, nₚ, C]``.

    Args:
        adjacencies: One for each factor.
        order: The order of the nodes in flat signals.
        names: Each factor's name, or ``None``.
        cache: The cache of the graph, if its shape is fixed.
    """

    order: NodeOrder
    whole_graph_feature = None

    def __init__(
        self,
        adjacencies: Sequence[Adjacency],
        order: NodeOrder,
        *,
        names: Sequence[str | None] | None = None,
        cache: Cache | None = None,
    ) -> None:
        self.adjacencies = adjacencies
        self.num_factors = len(adjacencies)
        self.order = order
        self.names = names
        self.cache = cache

    def get_adjacency(self, axis: int) -> Adjacency:
        if axis < self.num_factors:
            return self.adjacencies[axis]
        # Without edges, every shift is diagonal, so it may act along the last axis.
        return self._build_edgeless_adjacency(self.order.shape[-1])

    def to_shift(self, matrix: ops.Matrix, axis: int) -> ops.Shift:
        if axis == self.num_factors:
            return ops.Shift(matrix, axis)
        varies_by_step = len(self.adjacencies[axis].batch_shape) == 2
        return ops.Shift(matrix, 1 + axis, commutes=not varies_by_step)

    def get_isotropic_shift(
        self, normalization: Normalization, x: Tensor, *, dilation: int = 1
    ) -> ops.Shift:
        product = None
        # The built product has no self loops, which compute_sum would keep.
        if self.cache is not None and normalization.function is not compute_sum:
            product = build_small_product(self.adjacencies, self.cache)
        if product is None:
            return build_kronecker_shift(self, normalization, x).repeat(dilation)
        domain = GridDomain([product], NodeOrder((product.num_nodes,)))
        return domain.get_shift(0, normalization, x, dilation=dilation)

    def map_fibers(self, function: FiberFunction, x: Tensor, axis: int) -> Tensor:
        if axis < self.num_factors:
            return function(x, self.adjacencies[axis], 1 + axis)
        rows = x.flatten(1, -2)  # the off-axis fiber is a whole sample
        y = function(rows, self._build_edgeless_adjacency(rows.size(1)), 1)
        return y.unflatten(1, x.shape[1:-1])

    def _build_edgeless_adjacency(self, num_nodes: int) -> SparseAdjacency:
        index = torch.empty(2, 0, dtype=torch.long, device=self.adjacencies[0].device)
        return SparseAdjacency(EdgePattern(index, num_nodes))
