"""The interface through which layers use every kind of graph."""

import abc
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product.product.adjacency import Adjacency
from torch_geometric_product.product.dilation import get_power
from torch_geometric_product.product.normalization import Normalization

type FiberFunction = Callable[[Tensor, Adjacency, int], Tensor]
"""Takes a signal, an adjacency, and the dimension of the signal that it acts on."""

type GINEKernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes x, edge features e and a weight w, and returns ``w xᵢ + Σⱼ relu(xⱼ + e)``."""


class SignalOrder(Protocol):
    """Converts between the user's form of a signal and its canonical form."""

    def count_node_dims(self, x: Tensor) -> int:
        """Return how many dimensions of x, before the channels, index the nodes."""

    def to_canonical(self, x: Tensor) -> Tensor:
        """Validate the shape of x, and return ``[batch, *node dimensions, C]``."""

    def from_canonical(self, y: Tensor, like: Tensor) -> Tensor:
        """Return the canonical signal ``y`` in the form of ``like``."""


class Domain(abc.ABC):
    """A graph as one call of a layer sees it.

    Axes 0 to ``num_factors - 1`` are the factors, and axis ``num_factors`` holds the
    off-axis edges. All methods but ``to_canonical`` take canonical signals.

    Attributes:
        names: Each factor's name or ``None``, or ``None`` if factors cannot have one.
        whole_graph_feature: What keeps a signal from being sharded along its nodes.
    """

    order: SignalOrder
    num_factors: int
    names: Sequence[str | None] | None = None
    whole_graph_feature: str | None = "an edge_index, a subgraph or a batch of products"

    def to_canonical(self, x: Tensor) -> Tensor:
        return self.order.to_canonical(x)

    def from_canonical(self, y: Tensor, like: Tensor) -> Tensor:
        return self.order.from_canonical(y, like)

    @abc.abstractmethod
    def get_adjacency(self, axis: int) -> Adjacency:
        """Return the edges along an axis."""

    @abc.abstractmethod
    def to_shift(self, matrix: ops.Matrix, axis: int) -> ops.Shift:
        """Return how a matrix on the nodes of that axis's adjacency acts on signals."""

    def get_shift(
        self, axis: int, normalization: Normalization, x: Tensor, *, dilation: int = 1
    ) -> ops.Shift:
        """Return the normalized adjacency of an axis, to the power ``dilation``."""
        adjacency = self.get_adjacency(axis)
        if dilation == 1:
            return self.to_shift(normalization.get_matrix(adjacency, x), axis)
        power = get_power(adjacency, normalization, dilation, x=x)
        if power is None:
            return self.get_shift(axis, normalization, x).repeat(dilation)
        return self.to_shift(power, axis)

    @abc.abstractmethod
    def get_isotropic_shift(
        self, normalization: Normalization, x: Tensor, *, dilation: int = 1
    ) -> ops.Shift:
        """Return the shift of the edges of all factors, for ``x.flatten(1, -2)``."""

    @abc.abstractmethod
    def map_fibers(self, function: FiberFunction, x: Tensor, axis: int) -> Tensor:
        """Apply ``function`` to a signal that holds whole fibers of the axis.

        A *fiber* is one copy of a factor in one sample. The function may change only
        the number of channels.
        """

    def get_gine_kernel(self, axis: int) -> GINEKernel | None:
        """Return a kernel on ``get_adjacency(axis)`` that bypasses ``map_fibers``."""
        return None

    def reject_off_axis_edges(self) -> None:  # noqa: B027
        """Raise an error if an edge changes several coordinates."""


class SharedGraph:
    """A graph that layers accept instead of an ``edge_index``."""

    def _build_domain(self, x: Tensor, num_factors: int) -> Domain:
        """Return the domain of the signal ``x``, for a layer with ``num_factors``."""
        raise NotImplementedError


def check_factor_count(count: int, layer_count: int) -> None:
    if count != layer_count:
        raise ValueError(
            f"the layer was made for {layer_count} factors, but the graph has {count}; "
            "set num_factors, or give one conv for each factor"
        )


def check_device(x: Tensor, device: torch.device, name: str) -> None:
    if device != x.device:
        raise ValueError(
            f"x is on {x.device}, but {name} is on {device}; move it with "
            f"{name}.to(x.device)"
        )
