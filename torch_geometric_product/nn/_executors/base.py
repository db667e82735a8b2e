"""The interface of an executor."""

import abc
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from torch_geometric_product import ops
from torch_geometric_product.nn._executors.signature import infer_channels
from torch_geometric_product.product.domains.base import Domain


class LinearFilter(NamedTuple):
    """The conv ``Σₖ linears[k](Tₖ(shift) x) + bias``, which is not evaluated yet."""

    shift: ops.Shift
    linears: dict[int, Any]
    bias: Tensor | None = None


class Executor(abc.ABC):
    """Runs one conv. It is chosen when the layer is created, and holds no state.

    Attributes:
        in_channels: The conv's input channels, or ``None`` if lazy or unknown.
        out_channels: Its output channels, likewise.
    """

    def __init__(self, conv: Any) -> None:
        self.conv = conv
        self.in_channels, self.out_channels = infer_channels(conv)

    @staticmethod
    @abc.abstractmethod
    def supports(conv: Module) -> bool:
        """Return whether this executor is the one for the conv."""

    @abc.abstractmethod
    def run(self, domain: Domain, x: Tensor, axis: int) -> Tensor | LinearFilter:
        """Return the conv along an axis of the canonical signal ``x``."""
