"""A learned filter in a basis of graph wavelets."""

import functools
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter
from torch_geometric.nn.inits import reset
from torch_geometric.typing import Adj

from torch_geometric_product._compat import get_edge_mask, is_dtensor
from torch_geometric_product._migrations import wavelets as migrations
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._spectral_basis import (
    MAX_BASIS_ENTRIES,
    AxisBasis,
    SpectralBasis,
)
from torch_geometric_product._validation import validate_choice, validate_integer
from torch_geometric_product.nn._base import (
    Layer,
    accept_dtensor,
    check_input,
    is_lazy,
    materialize,
)
from torch_geometric_product.ops.knot_gain import (
    KnotGain,
    apply_knot_gain,
    compute_knot_weights,
)
from torch_geometric_product.product.node_order import NodeOrder, validate_signal
from torch_geometric_product.product.sharding import Sharding

_LEVEL_KNOTS = 3
_KNOT_SHIFT = 1e-3  # the knots are evenly spaced in log(frequency + _KNOT_SHIFT)
_MAX_KNOTS = 1024  # the layer builds [N, num_knots] weights
_NO_BASIS = 0  # the basis_checksum before the first call

type _LocalAxis = tuple[AxisBasis, slice]  # with the wavelets of this process's shard


class WaveletConv(Serializable, Layer):
    r"""The wavelet convolution of Hy and Kondor, *Multiresolution matrix factorization
    and wavelet networks on graphs*, and two lighter forms of it.

    .. math::
        \mathbf{y}_j = \mathbf{W} \sum_i \mathbf{g}_{ij} \mathbf{W}^\top \mathbf{x}_i
        + b_j

    Each :math:`\mathbf{g}_{ij}` is diagonal. It starts as the low-pass filter
    :math:`h = 1 / (1 + t \lambda)` of the wavelets' frequencies, and learns a
    correction :math:`a` from zero. With ``weight`` as :math:`\Theta` and
    ``filter_weight`` as :math:`a`, its entry for wavelet n is:

    ============== ============================================ =================
    ``filter``     :math:`g_{ij}[n]`                            shape of a
    ============== ============================================ =================
    ``"spectral"`` :math:`h_n (1 + a_j(\lambda_n)) \Theta_{ij}` ``[*knots, out]``
    ``"diagonal"`` :math:`h_n (1 + a_n) \Theta_{ij}`            ``[N]``
    ``"full"``     :math:`h_n (\Theta_{ij} + a_{nij})`          ``[N, in, out]``
    ============== ============================================ =================

    Only ``"spectral"`` works on batches and unseen graphs. Its :math:`a_j` interpolates
    linearly between learned values at ``num_knots`` frequencies from 0 to 2, which are
    evenly spaced in :math:`\log(\lambda + 0.001)`. The other filters belong to the
    basis of their first call, and raise ``ValueError`` on any other until
    ``reset_parameters`` is called.

    Args:
        in_channels: The size of each input sample, or -1 to infer it from the input.
        out_channels: The size of each output sample.
        filter: ``"spectral"``, ``"diagonal"``, or the paper's ``"full"``.
        num_nodes: The number of nodes, for ``"diagonal"`` and ``"full"``.
        smoothing: :math:`t`. With 0, the layer starts as a linear layer.
        num_knots: The number of frequencies at which ``"spectral"`` learns a value.
        num_factors: The number of factors of a product, to make ``"spectral"`` a
            function of each factor's frequency. With 1, it is a function of their mean.
        use_level: Whether ``"spectral"`` is also a function of the wavelet's level.
        local_conv: A PyG conv from ``in_channels`` to ``out_channels``, which runs on
            ``edge_index`` and ``edge_attr``. Its output is added to that of the filter.
        bias: Whether to learn :math:`b`.

    Shapes:
        - x is ``[..., N, in]``, or on a product also ``[..., n₁, …, nₚ, in]``.
        - The output is like x, with ``out_channels``.
        - x may be a ``DTensor``, sharded along the batch or a factor's axis.

    Example:
        >>> from torch_geometric_product import ProductGraph, WaveletBasis
        >>> basis = WaveletBasis.from_product(ProductGraph.grid(8, 6))
        >>> WaveletConv(3, 16, num_factors=2)(torch.randn(4, 8, 6, 3), basis).shape
        torch.Size([4, 8, 6, 16])
    """

    _migrate_state = staticmethod(migrations.migrate_conv)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        filter: str = "spectral",
        num_nodes: int | None = None,
        *,
        smoothing: float = 2.0,
        num_knots: int = 9,
        num_factors: int = 1,
        use_level: bool = False,
        local_conv: torch.nn.Module | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.out_channels = validate_integer(out_channels, "out_channels", 1)
        self.filter = validate_choice(
            filter, "filter", ("spectral", "diagonal", "full")
        )
        self.num_nodes = _validate_num_nodes(num_nodes, filter)
        if not isinstance(smoothing, Real) or not 0 <= float(smoothing) < 1e30:
            raise ValueError(f"smoothing must be a number ≥ 0, but is {smoothing!r}")
        self.smoothing: float = float(smoothing)
        self.num_knots: int = validate_integer(num_knots, "num_knots", 2, _MAX_KNOTS)
        self.num_factors: int = validate_integer(num_factors, "num_factors", 1, 30)
        self.log_knots: bool = True  # a state dict may have evenly spaced knots
        self.use_level: bool = bool(use_level)
        if use_level and filter != "spectral":
            raise ValueError(
                f"use_level is for filter='spectral', but filter={filter!r} learns "
                "each wavelet's own gain; omit use_level"
            )

        if not isinstance(local_conv, torch.nn.Module | None):
            raise TypeError(
                f"local_conv must be a module, such as GCNConv({in_channels}, "
                f"{out_channels}), but is {local_conv!r:.60}"
            )
        self.local_conv: torch.nn.Module | None = local_conv
        self.basis_checksum: int = _NO_BASIS
        self.weight: Any = UninitializedParameter()
        self.filter_weight: Any = UninitializedParameter()
        self.bias: Any = None
        if bias:
            self.bias = UninitializedParameter()
            materialize(self.bias, (self.out_channels,), "use fewer channels")
            torch.nn.init.zeros_(self.bias)
        if filter != "full":
            self._materialize_filter(1)
        if in_channels != -1:
            self._materialize(validate_integer(in_channels, "in_channels", 1))

    @property
    def in_channels(self) -> int:
        return -1 if is_lazy(self.weight) else self.weight.size(0)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        reset(self.local_conv)
        self.basis_checksum = _NO_BASIS
        if not is_lazy(self.weight):
            torch.nn.init.xavier_uniform_(self.weight)
        for parameter in (self.filter_weight, self.bias):
            if parameter is not None and not is_lazy(parameter):
                torch.nn.init.zeros_(parameter)

    @accept_dtensor
    def forward(
        self,
        x: Tensor,
        edge_index: SpectralBasis | Adj | None = None,
        edge_attr: Tensor | None = None,
        *,
        basis: SpectralBasis | None = None,
    ) -> Tensor:
        """Call as ``conv(x, basis)`` or ``conv(x, edge_index, edge_attr, basis=...)``.

        Only ``local_conv`` reads ``edge_index`` and ``edge_attr``. The second form is
        that of PyG's convs, so that wrappers such as ``GPSConv`` can call the layer.
        """
        if isinstance(edge_index, SpectralBasis) and basis is None:
            basis = edge_index
            edge_index = None
        basis = self._validate_basis(basis)
        if self.local_conv is not None and edge_index is None:
            raise ValueError(
                "local_conv needs the edges, but edge_index is missing; call the layer "
                "as conv(x, edge_index, edge_attr, basis=basis)"
            )
        x = validate_signal(x, allow_dtensor=True)
        node_order = basis.get_node_order(x)
        sharding = Sharding()
        order: Any = node_order
        if is_dtensor(x):
            from torch_geometric_product.product.domains import sharded

            whole_graph_feature = None if self.local_conv is None else "local_conv"
            order = sharded.read_sharded_order(x, node_order, whole_graph_feature)
            sharded.check_same_basis(basis, x)
            sharding = order.sharding
        signal = order.to_canonical(x)
        self._bind_inputs(signal, basis)

        apply_gain = functools.partial(self._apply_gain, basis=basis, order=node_order)
        if self.filter != "full":
            signal = signal @ self.weight
        # With the whole axes first, a split moves to an axis that is transformed.
        axes = sorted(enumerate(basis.axes, 1), key=lambda a: sharding.is_split(a[0]))
        y = _map_coefficients(apply_gain, axes, signal, sharding)
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)
        y = order.from_canonical(y, x)
        if self.local_conv is None:
            return y
        edges = (edge_index,) if edge_attr is None else (edge_index, edge_attr)
        if is_dtensor(x):
            return y + order.map_local(lambda z: self.local_conv(z, *edges), x)
        return y + self.local_conv(x, *edges)

    def response(self, basis: SpectralBasis) -> Tensor:
        """Return the gain of each wavelet, in the order of ``basis.frequency``.

        Its shape is ``[N, out]`` for ``"spectral"`` and ``[N, 1]`` for ``"diagonal"``.
        For ``"full"`` it is all of g, as ``[N, in, out]``.
        """
        self._validate_basis(basis)
        if self.filter == "full" and is_lazy(self.weight):
            raise ValueError("the layer has no weights yet; call it once first")
        like = self.filter_weight.new_empty(basis.num_nodes, 0)
        order = basis.get_node_order(like)
        gain = self._compute_gain(basis, order, Sharding())
        gain = order.from_canonical(gain[None], like)
        if self.filter == "full":
            return gain.unflatten(1, self.weight.shape)
        return gain

    def _bind_inputs(self, signal: Tensor, basis: SpectralBasis) -> None:
        """Validate the signal. A first call sets lazy shapes and records the basis."""
        if is_lazy(self.weight) or is_lazy(self.filter_weight):
            channels = validate_integer(signal.size(-1), "x's number of channels", 1)
            self._materialize(channels)
        check_input(signal, self.weight.size(0), self.weight)
        if self.filter != "spectral" and self.basis_checksum != basis.checksum:
            self.basis_checksum = basis.checksum

    def _apply_gain(
        self, c: Tensor, sharding: Sharding, *, basis: SpectralBasis, order: NodeOrder
    ) -> Tensor:
        """Apply g to the local coefficients ``c [batch, n₁, …, nₚ, C]``."""
        if self.filter == "spectral" and self.filter_weight.dim() == 2:
            factors = _list_local_axes(basis, sharding)
            gain = KnotGain(
                table=1 + self.filter_weight,
                position=self._compute_positions(factors),
                scale=self._compute_low_pass(factors).flatten(),
            )
            return apply_knot_gain(gain, c.flatten(1, -2)).reshape(c.shape)
        dense = self._compute_gain(basis, order, sharding)
        if self.filter != "full":
            return c * dense.to(c.dtype)
        matrices = dense.unflatten(-1, self.weight.shape)
        return torch.einsum("b...i,...io->b...o", c, matrices)

    def _compute_gain(
        self, basis: SpectralBasis, order: NodeOrder, sharding: Sharding
    ) -> Tensor:
        """Return the local part of g, as ``[n₁, …, nₚ, out or 1 or in * out]``."""
        factors = _list_local_axes(basis, sharding)
        low_pass = self._compute_low_pass(factors)[..., None]
        if self.filter == "spectral":
            gain = self._interpolate_knots(factors)
            return low_pass * gain.view(*low_pass.shape[:-1], self.out_channels)
        gain = self.filter_weight + (self.weight if self.filter == "full" else 1)
        gain = order.to_canonical(gain.view(len(gain), -1))[0]
        return low_pass * gain[*(index for _, index in factors)]

    def _compute_low_pass(self, factors: list[_LocalAxis]) -> Tensor:
        """Return h, as ``[n₁, …, nₚ]``."""
        frequency = _compute_outer_sum([axis.frequency[i] for axis, i in factors])
        low_pass = (1 + self.smoothing * frequency).reciprocal()
        return low_pass.to(self.filter_weight.dtype)

    def _interpolate_knots(self, factors: list[_LocalAxis]) -> Tensor:
        """Return ``1 + a`` for each wavelet and channel, in row-major order."""
        groups = [factors]
        if self.num_factors > 1:
            groups = [[factor] for factor in factors]
        gain = 1 + self.filter_weight[None]
        for group in groups:  # one at a time, which never builds [N, all knots]
            weight = compute_knot_weights(
                self._compute_positions(group), self.num_knots
            )
            if self.use_level:
                levels = [axis.compute_relative_level()[i] for axis, i in group]
                level = _compute_outer_mean(levels)
                weight = weight[:, None] * compute_knot_weights(level, _LEVEL_KNOTS)
                weight = weight.flatten(0, 1)
            gain = gain.flatten(1).unflatten(1, (weight.size(0), -1))
            gain = (weight.t().to(self.filter_weight.dtype) @ gain).flatten(0, 1)
        return gain

    def _compute_positions(self, factors: list[_LocalAxis]) -> Tensor:
        """Map the mean frequency of these factors to the knots' range, from 0 to 1."""
        frequency = _compute_outer_mean([a.relative_frequency[i] for a, i in factors])
        if not self.log_knots:
            return frequency / 2
        return (frequency / _KNOT_SHIFT).log1p() / math.log1p(2 / _KNOT_SHIFT)

    def _validate_basis(self, basis: object) -> SpectralBasis:
        if not isinstance(basis, SpectralBasis):
            raise TypeError(
                "basis must be a WaveletBasis or a FourierBasis, but is "
                f"{basis!r:.60}; pass it as conv(x, basis) or as conv(x, edge_index, "
                "basis=basis)"
            )
        if get_edge_mask(self) is not None:
            raise ValueError(
                "an edge mask cannot act on wavelets, which have no edges; explain "
                "with node masks only, or set the layer's explain to False"
            )
        if self.filter != "spectral" and basis.num_nodes != self.num_nodes:
            raise ValueError(
                f"filter={self.filter!r} was created for {self.num_nodes:,} nodes, but "
                f"the basis has {basis.num_nodes:,}; use filter='spectral' on other "
                "graphs, and stack samples of one graph along a leading dimension"
            )
        if self.num_factors not in (1, len(basis.axes)):
            raise ValueError(
                f"the layer was created for {self.num_factors} factors, but the basis "
                f"has {len(basis.axes)}; set num_factors={len(basis.axes)}"
            )
        if self.basis_checksum == migrations.UNRECORDED_BASIS:
            migrations.validate_unrecorded_basis(self.filter, basis.axes)
        elif self.basis_checksum != _NO_BASIS and self.basis_checksum != basis.checksum:
            raise ValueError(
                f"filter={self.filter!r} was trained on another basis; pass that one, "
                "which a model saves in its state dict if it holds it as a submodule, "
                "or call reset_parameters()"
            )
        return basis

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        name = self._get_state_name()
        value = int(getattr(self, name))
        state[prefix + name] = torch.tensor(value, device=self.weight.device)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        value = state.pop(prefix + self._get_state_name(), None)  # state is a copy
        super()._load_from_state_dict(state, prefix, *args)
        if value is None:
            if f"{prefix}filter_weight" in state:
                migrations.migrate_conv_state_dict(self)
        elif self.filter == "spectral":
            self.log_knots = bool(value)
            self.basis_checksum = _NO_BASIS
        else:
            self.basis_checksum = round(float(value))

    def _get_state_name(self) -> str:
        """Return the attribute that the state dict holds beside the parameters."""
        return "log_knots" if self.filter == "spectral" else "basis_checksum"

    @torch.inference_mode(False)
    def _materialize(self, in_channels: int) -> None:
        if is_lazy(self.filter_weight):
            self._materialize_filter(in_channels)
        if is_lazy(self.weight):
            shape = in_channels, self.out_channels
            materialize(self.weight, shape, "use fewer channels")
            torch.nn.init.xavier_uniform_(self.weight)

    def _materialize_filter(self, in_channels: int) -> None:
        knots = (self.num_knots, _LEVEL_KNOTS)[: 1 + self.use_level] * self.num_factors
        shapes: dict[str, tuple[Any, ...]] = {
            "spectral": (*knots, self.out_channels),
            "diagonal": (self.num_nodes,),
            "full": (self.num_nodes, in_channels, self.out_channels),
        }
        hint = "use a lighter filter or fewer channels"
        materialize(self.filter_weight, shapes[self.filter], hint)
        torch.nn.init.zeros_(self.filter_weight)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_channels}, {self.out_channels}, "
            f"filter={self.filter!r})"
        )


def _map_coefficients(
    function: Callable[[Tensor, Sharding], Tensor],
    axes: Sequence[tuple[int, AxisBasis]],
    x: Tensor,
    sharding: Sharding,
) -> Tensor:
    """Return ``W function(Wᵀ x)``, given each dimension of x with its basis."""
    if not axes:
        return function(x, sharding)
    (dim, axis), *others = axes

    def transform_axis(z: Tensor, sharding: Sharding) -> Tensor:
        c = axis.transform(z, dim, transpose=True)
        c = _map_coefficients(function, others, c, sharding)
        return axis.transform(c, dim, transpose=False)

    return sharding.map_fibers(transform_axis, x, dim)


def _validate_num_nodes(num_nodes: int | None, filter: str) -> int | None:
    if num_nodes is None and filter != "spectral":
        raise ValueError(
            f"filter={filter!r} learns a gain for each wavelet of one graph; pass that "
            "graph's num_nodes, or use filter='spectral'"
        )
    if num_nodes is None:
        return None
    return validate_integer(num_nodes, "num_nodes", 1, MAX_BASIS_ENTRIES)


def _compute_outer_sum(values: Sequence[Tensor]) -> Tensor:
    return functools.reduce(lambda a, b: a[..., None] + b, values)


def _compute_outer_mean(values: Sequence[Tensor]) -> Tensor:
    if len(values) == 1:
        return values[0]
    return _compute_outer_sum(values).flatten() / len(values)


def _list_local_axes(basis: SpectralBasis, sharding: Sharding) -> list[_LocalAxis]:
    axes = enumerate(basis.axes, start=1)
    return [(axis, sharding.get_slice(dim)) for dim, axis in axes]
