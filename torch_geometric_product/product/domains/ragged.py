"""The domains of a batch of different products, whose rows lie along one dimension."""

import functools
from collections.abc import Sequence

from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product.ops.matrix import CSRMatrix
from torch_geometric_product.ops.ragged import aggregate_ragged
from torch_geometric_product.product._ragged_factor import RaggedAxis
from torch_geometric_product.product.adjacency import Adjacency
from torch_geometric_product.product.domains.base import (
    Domain,
    FiberFunction,
    GINEKernel,
)
from torch_geometric_product.product.domains.isotropic import build_kronecker_shift
from torch_geometric_product.product.node_order import NodeOrder
from torch_geometric_product.product.normalization import Normalization


class ExpandedDomain(Domain):
    """Runs on the products' edges, on any device. Signals are ``[batch, rows, C]``.

    Args:
        axes: One for each factor, followed by the off-axis one.
    """

    def __init__(self, axes: Sequence[RaggedAxis]) -> None:
        self.axes = axes
        self.num_factors = len(axes) - 1
        self.order = NodeOrder((axes[0].layout.node.size(0),))
        self.names = (None,) * self.num_factors

    def get_adjacency(self, axis: int) -> Adjacency:
        return self.axes[axis].get_expanded_adjacency()

    def to_shift(self, matrix: ops.Matrix, axis: int) -> ops.Shift:
        return ops.Shift(matrix, 1, commutes=False)

    def get_shift(
        self, axis: int, normalization: Normalization, x: Tensor, *, dilation: int = 1
    ) -> ops.Shift:
        shift = super().get_shift(axis, normalization, x)
        return shift.repeat(dilation)  # one batch does not amortize a matrix power

    def get_isotropic_shift(
        self, normalization: Normalization, x: Tensor, *, dilation: int = 1
    ) -> ops.Shift:
        shift = build_kronecker_shift(self, normalization, x, align=self._align)
        return shift.repeat(dilation)

    def map_fibers(self, function: FiberFunction, x: Tensor, axis: int) -> Tensor:
        return function(x, self.axes[axis].get_expanded_adjacency(), 1)

    def _align(self, node_values: Tensor, x: Tensor, axis: int) -> Tensor:
        """Return a value for each node of the axis's adjacency as ``[1, rows, 1]``."""
        return node_values.view(1, -1, 1)


class RaggedDomain(ExpandedDomain):
    """Runs on the factors' edges, with numba. Only ``map_fibers`` expands them."""

    def get_adjacency(self, axis: int) -> Adjacency:
        return self.axes[axis].factor.get_adjacency()

    def to_shift(self, matrix: ops.Matrix, axis: int) -> ops.Shift:
        assert isinstance(matrix, CSRMatrix)
        layout = self.axes[axis].layout
        return ops.Shift(functools.partial(aggregate_ragged, matrix, layout), 1)

    def get_gine_kernel(self, axis: int) -> GINEKernel:
        pattern = self.axes[axis].factor.pattern
        source, target = pattern.index.unbind()
        fill_matrix = pattern.cache.get_or_compute(
            "gine", lambda: ops.plan_matrix(target, source, pattern.num_nodes)
        )

        def aggregate(x: Tensor, edge_attr: Tensor, root_weight: Tensor) -> Tensor:
            matrix = fill_matrix(edge_attr)
            assert isinstance(matrix, CSRMatrix)
            return aggregate_ragged(matrix, self.axes[axis].layout, x, root_weight)

        return aggregate

    def _align(self, node_values: Tensor, x: Tensor, axis: int) -> Tensor:
        return node_values.index_select(0, self.axes[axis].layout.node).view(1, -1, 1)
