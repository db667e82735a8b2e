"""The base class of the orthogonal bases that are separable on a product."""

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, Self

import torch
from torch import Tensor

from torch_geometric_product._compat import ConstantsModule, to_array
from torch_geometric_product._validation import to_tensor
from torch_geometric_product.product.node_order import NodeOrder, validate_signal

MAX_BASIS_ENTRIES = 500_000_000  # of explicit basis vectors, sparse or dense


class AxisBasis(Protocol):
    """An immutable orthogonal matrix W of size n, for one axis of a signal."""

    @property
    def frequency(self) -> Tensor:
        """``diag(Wᵀ L W)``, of shape ``[n]``, on the device of the basis."""

    @property
    def relative_frequency(self) -> Tensor:
        """``frequency``, scaled down for each graph to at most 2."""

    @property
    def checksum(self) -> int:
        """A non-negative integer that identifies W, in any dtype and on any device."""

    def transform(self, x: Tensor, dim: int, transpose: bool) -> Tensor:
        """Return ``W x`` or ``Wᵀ x`` along ``dim``, in the dtype of ``x``."""

    def compute_relative_level(self) -> Tensor:
        """Return ``[n]``, from 0 for the finest vectors to 1 for the coarsest."""

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """Follow ``Module.to``, but not to half precision, which is not orthogonal."""


class SpectralBasis[Axis: AxisBasis](ConstantsModule):
    r"""The Kronecker product :math:`W_1 \otimes \dots \otimes W_p` of orthogonal bases.

    Args:
        axes: The basis of each factor. A graph or a batch is one factor.
        order: The order of the nodes in flat signals. The default is row-major.
    """

    def __init__(self, axes: Sequence[Axis], order: NodeOrder | None = None) -> None:
        super().__init__()
        self._set_axes(axes, order)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of nodes of each factor. A graph or a batch is one factor."""
        return tuple(axis.frequency.size(0) for axis in self.axes)

    @property
    def num_nodes(self) -> int:
        return math.prod(self.shape)

    @property
    def checksum(self) -> int:
        """A positive integer that identifies W, in any dtype and on any device."""
        checksum = self._order_checksum
        for axis in self.axes:
            checksum = (checksum * 1_000_003 + axis.checksum) % (2**24 - 3)
        return checksum + 1  # exact in float32, in case a state dict is converted

    @property
    def frequency(self) -> Tensor:
        """``diag(Wᵀ L W)``. On a product, it is the sum of the factors' frequencies."""
        return self._combine_factors(torch.add, [axis.frequency for axis in self.axes])

    def analyze(self, x: Tensor) -> Tensor:
        """Return the coefficients ``Wᵀ x``."""
        return self._apply_on_grid(x, self._analyze_grid)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        """Return the signal ``W c`` that has these coefficients."""
        return self._apply_on_grid(coefficients, self._synthesize_grid)

    def get_node_order(self, x: Tensor) -> NodeOrder:
        """Return the map from ``x`` to ``[batch, *shape, C]``, if x fits the basis.

        :meta private:
        """
        frequency = self.axes[0].frequency
        if x.device != frequency.device:
            raise ValueError(
                f"x is on {x.device}, but the basis is on {frequency.device}; move it "
                "with basis.to(x.device)"
            )
        size = frequency.size(0)
        if len(self.axes) == 1 and x.size(-2) != size:
            raise ValueError(
                f"x has {x.size(-2):,} nodes, but the basis has {size:,}; pass x as "
                f"[..., {size}, channels], with the basis of its own graph or batch"
            )
        return self._order

    def _set_axes(self, axes: Sequence[Axis], order: NodeOrder | None) -> None:
        self.axes = tuple(axes)
        self._order = order or NodeOrder(self.shape)
        self._order_checksum = _compute_order_checksum(self._order)

    def _analyze_grid(self, z: Tensor) -> Tensor:
        """Return ``Wᵀ z``, for z of shape ``[batch, *shape, C]``."""
        for dim, axis in enumerate(self.axes, start=1):
            z = axis.transform(z, dim, transpose=True)
        return z

    def _synthesize_grid(self, z: Tensor) -> Tensor:
        """Return ``W z``, for z of shape ``[batch, *shape, C]``."""
        for dim, axis in enumerate(self.axes, start=1):
            z = axis.transform(z, dim, transpose=False)
        return z

    def _apply_on_grid(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a function of ``[batch, *shape, C]`` to a signal of any form."""
        if isinstance(x, Tensor) and x.dim() == 1:
            return self._apply_on_grid(x[:, None], function)[:, 0]
        x = validate_signal(x)
        order = self.get_node_order(x)
        return order.from_canonical(function(order.to_canonical(x)), x)

    def _scale_coefficients(self, x: Tensor, gain: Tensor) -> Tensor:
        """Return ``W (gain * Wᵀ x)``, for ``[N]`` or ``[N, C]`` gains in node order."""
        if gain.dim() == 1:
            gain = gain[:, None]
        gain = self._order.to_canonical(gain)
        return self._apply_on_grid(
            x, lambda z: self._synthesize_grid(self._analyze_grid(z) * gain.to(z))
        )

    def _combine_factors(
        self, combine: Callable[[Tensor, Tensor], Tensor], values: Iterable[Tensor]
    ) -> Tensor:
        """Combine the factors' ``values`` into one for each vector, in node order."""
        validate_entry_count(self.num_nodes)
        grid = functools.reduce(lambda a, b: combine(a[..., None], b), values)
        return self._order.from_grid(grid[..., None], grid.view(-1, 1))[:, 0].clone()

    def _convert_constants(self, convert: Callable[[Tensor], Tensor]) -> None:
        self.axes = tuple(axis.convert_tensors(convert) for axis in self.axes)
        self._order = self._order.convert(convert)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape})"


def evaluate_response(
    response: Callable[..., Tensor], frequencies: Sequence[Tensor], channels: int
) -> Tensor:
    """Return ``response(*frequencies)`` as ``[M, 1 or channels]``, for M of each."""
    if not callable(response):
        raise TypeError(f"response must be a function, but is {response!r:.60}")
    gain = to_tensor(response(*frequencies), "the result of response")
    count = len(frequencies[0])
    is_real_and_dense = gain.layout == torch.strided and not gain.is_complex()
    shapes = (count,), (count, 1), (count, channels)
    if gain.shape not in shapes or not is_real_and_dense:
        raise ValueError(
            f"response must return real gains of shape [{count}] or [{count}, "
            f"{channels}] in a dense tensor, but returned {gain.dtype} {gain.layout} "
            f"of shape {list(gain.shape)}; to give each basis vector its own gain, use "
            "synthesize(gain * analyze(x))"
        )
    if gain.dim() == 1:
        return gain[:, None]
    return gain


def validate_entry_count(
    count: int, fix: str = "use analyze and synthesize, or select fewer"
) -> None:
    if count > MAX_BASIS_ENTRIES:
        raise ValueError(
            f"these basis vectors have up to {count:,} entries, above the limit of "
            f"{MAX_BASIS_ENTRIES:,}; {fix}"
        )


def _compute_order_checksum(order: NodeOrder) -> int:
    if order.position is None or order.position.diff().gt(0).all():
        return 0
    return zlib.crc32(to_array(order.position.cpu()).astype("<i8"))
