"""A polynomial filter with one variable for each factor of a product."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, UninitializedParameter
from torch_geometric.typing import Adj

from torch_geometric_product import ops
from torch_geometric_product._compat import get_edge_mask
from torch_geometric_product._validation import (
    MAX_CHANNELS,
    MAX_DILATION,
    MAX_FACTORS,
    MAX_TERMS,
    validate_choice,
    validate_integer,
    validate_signal,
)
from torch_geometric_product.nn._base import Layer, check_input, is_lazy, materialize
from torch_geometric_product.product import ProductGraph
from torch_geometric_product.product.dilation import build_shift_matrix, can_dilate
from torch_geometric_product.product.domains.edge_index import (
    AnyFactor,
    SignalLayout,
    read_layout,
)
from torch_geometric_product.product.domains.isotropic import (
    build_product_shift,
    get_product_factor,
)
from torch_geometric_product.product.domains.sharded import accept_dtensor
from torch_geometric_product.product.normalization import SHIFTS, check_undirected

_DEGREE_ONE = ops.Polynomial(((1,),), (0,), (False,))


class AnisotropicConv(Layer):
    r"""The filter of Vignac and Frossard, *Learning anisotropic filters on product
    graphs*, computed without the product's edges.

    .. math::
        \mathbf{y} = \sum_{t} \left( P_{t_1}(\mathbf{S}_1) \otimes \dots \otimes
        P_{t_p}(\mathbf{S}_p) \right) \mathbf{x} \, \mathbf{\Theta}_t + \mathbf{b}

    ``powers`` lists the tuples :math:`t`, and ``weight[k]``, of shape ``[in, out]``, is
    :math:`\mathbf{\Theta}` for ``powers[k]``. :math:`\mathbf{S}_i` is the *shift* of
    factor :math:`i`: its normalized adjacency matrix. ``degree``, ``basis``,
    ``normalization``, ``dilation`` and ``bidirectional`` take one value, or a list with
    one for each factor. The weights are initialized as those of a ``Conv2d`` with one
    kernel entry for each term.

    Args:
        in_channels: The size of each input row, or -1 to infer it from the first input.
        out_channels: The size of each output row.
        degree: The highest power of a shift.
        num_factors: The number of factors, :math:`p`.
        terms: ``"full"`` takes every :math:`|t_i| \le` ``degree``; ``"total"`` only
            those whose :math:`\sum_i |t_i|` is at most the highest ``degree``.
        basis: :math:`P_k` is Chebyshev's :math:`T_k` (``"chebyshev"``, the default
            for ``"sym"`` and ``"rw"``) or the plain power (``"monomial"``).
        normalization: With :math:`A` as ``[target, source]``, the shift is
            :math:`-D_{in}^{-1/2} A D_{out}^{-1/2}` (``"sym"``), :math:`-D_{in}^{-1} A`
            (``"rw"``) or :math:`D_{in} - A` (``None``). Degrees are the factor's own,
            sum absolute weights, and ignore self loops. With ``"adjacency"`` the shift
            is :math:`A` itself, self loops included.
        dilation: With :math:`d`, the filter is a polynomial in :math:`\mathbf{S}^d`.
        bidirectional: Adds negative powers: :math:`-k` is :math:`P_k` of the shift of
            the reversed factor.
        isotropic: Uses one polynomial of the whole product's shift instead.
        off_axis: Accepts edges that change several coordinates, such as the diagonals
            of a grid, and adds the term :math:`\mathbf{S} \mathbf{x} \mathbf{\Theta}`
            for their shift, with the parameter ``off_axis_weight``. If the factors'
            normalizations differ, that shift uses ``"sym"``.
        bias: Whether to learn :math:`\mathbf{b}`.

    Shapes:
        - ``conv(x, graph)``: x is ``[..., n₁, …, nₚ, in]`` or ``[..., N, in]``.
        - ``conv(x, edge_index, edge_weight, node_coord)``: x is ``[..., N, in]``, and
          ``node_coord`` is ``[N, p]``.
        - The output is like x, with ``out_channels``.
        - x may be a ``DTensor``, sharded along the batch or a factor's axis.

    Example:
        >>> conv = AnisotropicConv(3, 16)
        >>> conv(torch.randn(4, 8, 6, 3), ProductGraph.grid(8, 6)).shape
        torch.Size([4, 8, 6, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        degree: int | Sequence[int] = 2,
        num_factors: int = 2,
        *,
        terms: str = "full",
        basis: str | Sequence[str | None] | None = None,
        normalization: str | Sequence[str | None] | None = "sym",
        dilation: int | Sequence[int] = 1,
        bidirectional: bool | Sequence[bool] = False,
        isotropic: bool = False,
        off_axis: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.out_channels = validate_integer(
            out_channels, "out_channels", 1, MAX_CHANNELS
        )
        self.num_factors = validate_integer(num_factors, "num_factors", 1, MAX_FACTORS)
        self.terms = validate_choice(terms, "terms", ("full", "total"))
        self.isotropic, self.off_axis = isotropic, bool(off_axis)
        self.degree = tuple(
            validate_integer(k, "degree", 0, MAX_TERMS)
            for k in self._broadcast(degree, "degree")
        )
        self.dilation = tuple(
            validate_integer(d, "dilation", 1, MAX_DILATION)
            for d in self._broadcast(dilation, "dilation")
        )
        normalizations = tuple(
            validate_choice(name, "normalization", SHIFTS)
            for name in self._broadcast(normalization, "normalization")
        )
        is_shared = len(set(normalizations)) == 1
        self.normalization = normalizations[0] if is_shared else normalizations
        self.basis = tuple(
            map(
                _read_basis,
                self._broadcast(basis, "basis"),
                normalizations,
                strict=True,
            )
        )
        self.bidirectional = tuple(
            map(bool, self._broadcast(bidirectional, "bidirectional"))
        )
        self.powers = _list_powers(self.degree, self.bidirectional, terms)

        # A factor's reverse is a variable of its own, so that no power is negative.
        self._variables = tuple(
            (i, sign)
            for i, both in enumerate(self.bidirectional)
            for sign in ((1, -1) if both else (1,))
            if self.degree[i] > 0
        )
        self._form = (  # the fields of ops.Polynomial that no call changes
            tuple(
                tuple(max(sign * power[i], 0) for i, sign in self._variables)
                for power in self.powers
            ),
            tuple(i for i, _ in self._variables),
            tuple(self.basis[i] == "chebyshev" for i, _ in self._variables),
        )

        self.weight: Any = UninitializedParameter()
        if off_axis:
            self.off_axis_weight: Any = UninitializedParameter()
        self.bias = Parameter(torch.zeros(self.out_channels)) if bias else None
        if in_channels != -1:
            self._materialize(validate_integer(in_channels, "in_channels", 1))

    @property
    def in_channels(self) -> int:
        return -1 if is_lazy(self.weight) else self.weight.size(1)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_weight()
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def _reset_weight(self) -> None:
        if not is_lazy(self.weight):
            bound = 1 / math.sqrt(len(self.powers) * self.in_channels)
            torch.nn.init.uniform_(self.weight, -bound, bound)
            if self.off_axis:
                torch.nn.init.uniform_(self.off_axis_weight, -bound, bound)

    @accept_dtensor
    def forward(
        self,
        x: Tensor,
        edge_index: ProductGraph | Adj,
        edge_weight: Tensor | None = None,
        node_coord: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> Tensor:
        """Filter x on a shared graph or an ``edge_index``. Ignores ``edge_attr``."""
        x, mask = validate_signal(x, allow_dtensor=True), get_edge_mask(self)
        layout = read_layout(
            x,
            edge_index,
            edge_weight,
            node_coord,
            edge_attr,
            self.num_factors,
            mask,
            self.off_axis,
        )
        signal = layout.order.to_canonical(x)
        self.check_stability(layout.factors)
        if is_lazy(self.weight):
            self._materialize(validate_integer(x.size(-1), "x's number of channels", 1))
        weight = self.weight
        check_input(signal, weight.size(1), weight)
        y = self._apply_filter(signal, layout, weight)
        if self.off_axis:
            y = y + self._apply_off_axis(signal, layout).view(y.shape)
        return layout.order.from_canonical(y, x)

    def _apply_off_axis(self, x: Tensor, layout: SignalLayout) -> Tensor:
        name = "sym" if isinstance(self.normalization, tuple) else self.normalization
        matrix = build_shift_matrix(
            layout.select_off_axis(x).factors[0], x, SHIFTS[name]
        )
        weight = self.off_axis_weight.unsqueeze(0)
        return ops.polynomial_filter(_DEGREE_ONE, [matrix], x.flatten(1, -2), weight)

    def _apply_filter(self, x: Tensor, layout: SignalLayout, weight: Tensor) -> Tensor:
        powers, variable_factors, is_chebyshev = self._form
        polynomial = ops.Polynomial(
            powers, variable_factors, is_chebyshev, layout.has_single_axis
        )
        if not self.isotropic:
            return self._filter_factors(polynomial, layout, x, weight)
        (normalization,) = self._broadcast(self.normalization, "normalization")
        product = get_product_factor(layout, normalization)
        if product is not None:
            product_layout = layout._replace(factors=[product])
            y = self._filter_factors(
                polynomial, product_layout, x.flatten(1, -2), weight
            )
            return y.unflatten(1, x.shape[1:-1])
        shifts = []
        for _, sign in self._variables:
            shift = build_product_shift(layout, x, normalization, reverse=sign < 0)
            shifts.append(_repeat(shift, self.dilation[0]))
        return ops.evaluate_filter(polynomial, shifts, x, weight, self.bias)

    def _filter_factors(
        self,
        polynomial: ops.Polynomial,
        layout: SignalLayout,
        x: Tensor,
        weight: Tensor,
    ) -> Tensor:
        """A dilation is a power of the matrix if possible, else repeated products."""
        names = self._broadcast(self.normalization, "normalization")
        matrices, repeats = [], []
        for i, sign in self._variables:
            factor, dilation = layout.factors[i], self.dilation[i]
            power = dilation if dilation > 1 and can_dilate(factor) else 1
            matrices.append(
                build_shift_matrix(factor, x, SHIFTS[names[i]], sign < 0, power)
            )
            repeats.append(dilation // power)
        if max(repeats, default=1) == 1 and not layout.sharding.splits:
            return ops.polynomial_filter(polynomial, matrices, x, weight, self.bias)
        shifts = {}
        for v, (i, count) in enumerate(zip(polynomial.factors, repeats, strict=True)):
            if count > 1 or layout.has_single_axis or layout.sharding.is_split(1 + i):
                multiply = functools.partial(layout.multiply, matrices[v], factor=i)
                shifts[v] = _repeat(multiply, count)
        if layout.has_single_axis:  # the variables need not commute
            steps = list(shifts.values())
            return ops.evaluate_filter(polynomial, steps, x, weight, self.bias)
        return ops.evaluate_mixed_filter(
            polynomial, matrices, shifts, x, weight, self.bias
        )

    @torch.inference_mode(False)
    def _materialize(self, in_channels: int) -> None:
        shape = len(self.powers), in_channels, self.out_channels
        materialize(self.weight, shape, "use fewer channels or a lower degree")
        if self.off_axis:
            self.off_axis_weight.materialize(shape[1:])
        self._reset_weight()

    def _broadcast(self, value: Any, name: str) -> tuple[Any, ...]:
        """Return an option's value for each factor, or for the isotropic polynomial."""
        count = 1 if self.isotropic else self.num_factors
        if not isinstance(value, list | tuple):
            return (value,) * count
        if len(value) != count:
            expected = "one value" + (
                ", as isotropic=True has one polynomial"
                if self.isotropic
                else f" or {count}, one for each of num_factors"
            )
            raise ValueError(f"{name} must have {expected}, but has {len(value)}")
        return tuple(value)

    def check_stability(self, factors: Iterable[AnyFactor]) -> None:
        """Reject a high Chebyshev degree on a directed factor.

        :meta private:
        """
        for i, factor in enumerate(factors):
            option = 0 if self.isotropic else i
            if self.degree[option] > 2 and self.basis[option] == "chebyshev":
                check_undirected(
                    factor,
                    f"factor {i} is directed or has asymmetric weights, so the "
                    f"Chebyshev basis is unbounded at degree {self.degree[option]}; "
                    "pass basis='monomial' for it, or degree=2",
                )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A layer that version 0.1 pickled has neither of these options.
        options = {"dilation": (1,) * len(state["degree"]), "off_axis": False}
        super().__setstate__(options | state)

    def __repr__(self) -> str:
        degree = self.degree[0] if len(set(self.degree)) == 1 else self.degree
        return (
            f"{type(self).__name__}({self.in_channels}, {self.out_channels}, "
            f"degree={degree}, num_factors={self.num_factors}"
            f"{', isotropic=True' if self.isotropic else ''}"
            f"{', off_axis=True' if self.off_axis else ''})"
        )


def _read_basis(basis: str | None, normalization: str | None) -> str:
    validate_choice(basis, "basis", ("chebyshev", "monomial", None))
    if basis == "chebyshev" and normalization is None:
        raise ValueError(
            "basis='chebyshev' requires eigenvalues in [-1, 1], but normalization=None "
            "does not bound them; use basis='monomial' or normalization='sym'"
        )
    return basis or ("chebyshev" if normalization in ("sym", "rw") else "monomial")


def _repeat(
    shift: Callable[[Tensor], Tensor], count: int
) -> Callable[[Tensor], Tensor]:
    return lambda x: functools.reduce(lambda z, _: shift(z), range(count), x)


def _list_powers(
    degree: Sequence[int], bidirectional: Sequence[bool], terms: str
) -> list[tuple[int, ...]]:
    """Return the tuples t, in lexicographic order."""
    budget = sum(degree) if terms == "full" else max(degree)
    powers: list[tuple[int, ...]] = [()]
    for highest, both in zip(degree, bidirectional, strict=True):
        extended: list[tuple[int, ...]] = []
        for power in powers:
            limit = min(highest, budget - sum(map(abs, power)))
            extended += [(*power, k) for k in range(-limit if both else 0, limit + 1)]
            if len(extended) > MAX_TERMS:
                raise ValueError(
                    f"degree={tuple(degree)} gives more than {MAX_TERMS:,} terms; "
                    "lower it, or use terms='total'"
                )
        powers = extended
    return powers
