"""Converts a signal on some cells of a grid between its flat form and its grid form."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_geometric_product.product.node_order import ravel_coordinates


class SubsetOrder(NamedTuple):
    """Like ``NodeOrder``, for some cells of a grid. The canonical form is flat."""

    shape: tuple[int, ...]
    position: Tensor  # the row-major index of each node's cell
    node: None = None  # NodeOrder's permutation, which the canonical form lacks

    @staticmethod
    def from_coord(coord: Tensor, shape: tuple[int, ...]) -> SubsetOrder:
        """Validate the nodes' cells ``coord [N, p]``."""
        if not shape or math.prod(shape) >= 2**63:
            raise ValueError(
                "a subgraph needs a product with at least one factor and fewer than "
                f"2⁶³ cells, but its shape is {shape}; use other factors"
            )
        expectation = (
            f"coord must have shape [num_nodes, {len(shape)}] and hold distinct cells "
            f"of the product of shape {shape}"
        )
        if coord.shape[1:] != (len(shape),) or len(coord) == 0:
            raise ValueError(f"{expectation}, but has shape {list(coord.shape)}")
        position = ravel_coordinates(coord, shape, expectation)
        nodes = torch.arange(len(coord), device=coord.device)
        if not find_indices(position, position).equal(nodes):
            raise ValueError(f"{expectation}, but repeats one")
        return SubsetOrder(shape, position)

    def convert(self, function: Callable[[Tensor], Tensor]) -> SubsetOrder:
        return SubsetOrder(self.shape, function(self.position))

    def count_node_dims(self, x: Tensor) -> int:
        if self.is_flat(x):
            return 1
        return len(self.shape)

    def is_flat(self, x: Tensor) -> bool:
        """Return whether ``x`` is flat, and raise an error unless it has one form."""
        size = self.position.size(0)
        is_flat = x.dim() >= 2 and x.size(-2) == size
        is_grid = tuple(x.shape[-1 - len(self.shape) : -1]) == self.shape
        if is_flat != is_grid or (is_flat and size == math.prod(self.shape)):
            return is_flat
        hint = " (x fits both: pass it flat, and unsqueeze(-3) it)" if is_flat else ""
        raise ValueError(
            f"x has shape {list(x.shape)}, but the graph has {size:,} nodes in a grid "
            f"of shape {self.shape}; pass x as either [..., {size}, channels] or [..., "
            f"{', '.join(map(str, self.shape))}, channels]{hint}"
        )

    def to_grid(self, x: Tensor) -> Tensor:
        return self.unflatten_nodes(self._gather(x))

    def unflatten_nodes(self, x: Tensor) -> Tensor:
        return self._scatter(x).unflatten(-2, self.shape)

    def from_grid(self, y: Tensor, like: Tensor) -> Tensor:
        if tuple(y.shape[-1 - len(self.shape) : -1]) != self.shape:
            raise ValueError(
                f"y has shape {list(y.shape)}, but must be in grid form, [..., "
                f"{', '.join(map(str, self.shape))}, channels]"
            )
        if self.is_flat(like):
            return self._gather_cells(y)
        return y

    def to_canonical(self, x: Tensor) -> Tensor:
        x = self._gather(x)
        return x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])

    def from_canonical(self, y: Tensor, like: Tensor) -> Tensor:
        if not self.is_flat(like):
            y = self._scatter(y)
        return y.reshape(*like.shape[:-1], y.size(-1))

    def _gather(self, x: Tensor) -> Tensor:
        if self.is_flat(x):
            return x
        return self._gather_cells(x)

    def _gather_cells(self, x: Tensor) -> Tensor:
        return x.flatten(-1 - len(self.shape), -2).index_select(-2, self.position)

    def _scatter(self, y: Tensor) -> Tensor:
        cells = y.new_zeros(*y.shape[:-2], math.prod(self.shape), y.size(-1))
        return cells.index_copy_(-2, self.position, y)


def find_indices(values: Tensor, query: Tensor) -> Tensor:
    """Return the index in ``values`` of each entry of ``query``, or -1.

    All entries are non-negative. A lookup table serves if its size is linear in theirs.
    """
    if len(values) == 0:
        return torch.full_like(query, -1)
    bound = int(values.max()) + 1
    if bound <= 4 * (len(values) + query.numel()):
        table = values.new_full((bound + 1,), -1)
        table.scatter_(0, values, torch.arange(len(values), device=values.device))
        return table.index_select(0, query.clamp(max=bound).view(-1)).view_as(query)
    values, order = values.sort()
    index = torch.searchsorted(values, query).clamp_(max=len(values) - 1)
    return order[index].masked_fill_(values[index] != query, -1)
