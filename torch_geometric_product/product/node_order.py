"""Validates a signal, and converts it between the user's form and a canonical one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from torch_geometric_product._compat import is_dtensor


def validate_signal(x: object, name: str = "x", allow_dtensor: bool = False) -> Tensor:
    """Return a dense floating-point tensor of shape ``[..., nodes, channels]``."""
    if isinstance(x, SparseTensor) or (
        isinstance(x, Tensor) and x.layout != torch.strided
    ):
        x = x.to_dense()
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dim() < 2:
        actual = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x)
        raise TypeError(
            f"{name} must be a floating-point tensor [..., nodes, channels], but is "
            f"{actual}"
        )
    if not allow_dtensor:
        reject_dtensor(x, name)
    return x


def reject_dtensor(value: object, name: str) -> None:
    if is_dtensor(value):
        raise TypeError(
            f"{name} is a DTensor, which only AnisotropicConv, ProductConv and "
            "WaveletConv accept, and only if their x is one; pass a plain tensor"
        )


class NodeOrder(NamedTuple):
    """The shape of a product, and the order of its nodes in flat signals.

    A signal is in grid form, ``[..., n₁, …, nₚ, C]``, or flat, ``[..., N, C]``. Its
    canonical form is the grid form with exactly one leading dimension.

    Attributes:
        position: Each node's row-major position, or ``None`` for row-major order.
        node: The inverse permutation: the node at each position.
    """

    shape: tuple[int, ...]
    position: Tensor | None = None
    node: Tensor | None = None

    @staticmethod
    def from_coord(coord: Tensor, shape: tuple[int, ...]) -> NodeOrder:
        """Return the order of the nodes whose coordinates are ``coord [N, p]``."""
        num_nodes = math.prod(shape)
        expectation = (
            f"coord must have shape [{num_nodes}, {len(shape)}] and hold every "
            f"coordinate of the product of shape {shape} once"
        )
        if coord.shape != (num_nodes, len(shape)):
            raise ValueError(f"{expectation}, but has shape {list(coord.shape)}")
        position = ravel_coordinates(coord, shape, expectation)
        node = torch.full_like(position, -1)
        node[position] = torch.arange(num_nodes, device=coord.device)
        if node.min() < 0:
            raise ValueError(f"{expectation}, but repeats one")
        return NodeOrder(shape, position, node)

    def convert(self, function: Callable[[Tensor], Tensor]) -> NodeOrder:
        """Return the order with ``function`` applied to its tensors."""
        if self.position is None or self.node is None:
            return self
        return NodeOrder(self.shape, function(self.position), function(self.node))

    def is_flat(self, x: Tensor) -> bool:
        """Return whether ``x`` is flat, and raise an error if it has neither form."""
        num_nodes = math.prod(self.shape)
        if x.dim() >= 2 and x.size(-2) == num_nodes:
            return True
        axes = tuple(x.shape[-1 - len(self.shape) : -1])
        if axes == self.shape:
            return False
        swapped = "its axes are swapped, so " * (sorted(axes) == sorted(self.shape))
        raise ValueError(
            f"x has shape {list(x.shape)}, but the product has shape {self.shape}; "
            f"{swapped}pass x as [..., {', '.join(map(str, self.shape))}, channels] or "
            f"[..., {num_nodes}, channels]"
        )

    def count_node_dims(self, x: Tensor) -> int:
        """Return the number of factors if x fits the grid form, and else 1."""
        is_grid = tuple(x.shape[-1 - len(self.shape) : -1]) == self.shape
        if self.is_flat(x) and not (is_grid and self.position is None):
            return 1
        return len(self.shape)

    def to_grid(self, x: Tensor) -> Tensor:
        if not self.is_flat(x):
            return x
        return self.unflatten_nodes(x)

    def unflatten_nodes(self, x: Tensor) -> Tensor:
        """Return the grid form of a flat signal."""
        if self.node is not None:
            x = x.index_select(-2, self.node)
        return x.unflatten(-2, self.shape)

    def from_grid(self, y: Tensor, like: Tensor) -> Tensor:
        if not self.is_flat(like):
            return y
        y = y.flatten(-1 - len(self.shape), -2)
        if self.position is None:
            return y
        return y.index_select(-2, self.position)

    def to_canonical(self, x: Tensor) -> Tensor:
        is_flat = self.is_flat(x)
        if is_flat and self.node is not None:
            x = x.index_select(-2, self.node)
        node_dims = 1 if is_flat else len(self.shape)
        if x.dim() == node_dims + 2 == len(self.shape) + 2:
            return x
        return x.reshape(math.prod(x.shape[: -1 - node_dims]), *self.shape, x.size(-1))

    def from_canonical(self, y: Tensor, like: Tensor) -> Tensor:
        """Return the canonical signal ``y`` in the form of ``like``."""
        if self.position is not None:
            y = self.from_grid(y, like)
        if y.dim() == like.dim() and y.shape[:-1] == like.shape[:-1]:
            return y
        return y.reshape(*like.shape[:-1], y.size(-1))


def unravel_positions(position: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the coordinates ``[N, p]`` of row-major indices."""
    coord = position.new_empty(len(position), len(shape))
    for axis in reversed(range(len(shape))):
        quotient = position // shape[axis]
        coord[:, axis] = position - quotient * shape[axis]
        position = quotient
    return coord


def ravel_coordinates(
    coord: Tensor, shape: tuple[int, ...], expectation: str
) -> Tensor:
    """Return each row's row-major index. ``expectation`` starts the error message."""
    position = coord.new_zeros(len(coord))
    for column, size in zip(coord.t(), shape, strict=True):
        low, high = map(int, column.aminmax())
        if low < 0 or high >= size:
            raise ValueError(f"{expectation}, but holds one that is out of range")
        position.mul_(size).add_(column)
    return position
