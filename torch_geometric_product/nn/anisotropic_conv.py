"""A polynomial filter with one variable for each factor of a product."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, UninitializedParameter
from torch_geometric.typing import Adj

from torch_geometric_product import ops
from torch_geometric_product._migrations.layers import migrate_anisotropic_conv
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._validation import (
    MAX_FACTORS,
    MAX_TERMS,
    validate_choice,
    validate_integer,
)
from torch_geometric_product.nn._base import (
    ProductLayer,
    accept_dtensor,
    check_input,
    is_lazy,
    materialize,
    validate_channels,
)
from torch_geometric_product.product.adjacency import Adjacency
from torch_geometric_product.product.domains.base import Domain, SharedGraph
from torch_geometric_product.product.node_order import validate_signal
from torch_geometric_product.product.normalization import (
    SHIFT_NAMES,
    check_undirected,
    describe_shift,
)

MAX_DILATION = 10_000
_DEGREE_ONE = ops.Polynomial(((1,),), (0,), (False,))


class AnisotropicConv(Serializable, ProductLayer):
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
        >>> from torch_geometric_product import ProductGraph
        >>> conv = AnisotropicConv(3, 16)
        >>> conv(torch.randn(4, 8, 6, 3), ProductGraph.grid(8, 6)).shape
        torch.Size([4, 8, 6, 16])
    """

    _derived_names = ("_variables", "_polynomial")
    _migrate_state = staticmethod(migrate_anisotropic_conv)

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
        self.out_channels = validate_channels(out_channels, "out_channels")
        self.num_factors = validate_integer(num_factors, "num_factors", 1, MAX_FACTORS)
        self.terms = validate_choice(terms, "terms", ("full", "total"))
        self.isotropic = bool(isotropic)
        self.off_axis = bool(off_axis)
        self.degree = tuple(
            validate_integer(k, "degree", 0, MAX_TERMS)
            for k in self._broadcast(degree, "degree")
        )
        self.dilation = tuple(
            validate_integer(d, "dilation", 1, MAX_DILATION)
            for d in self._broadcast(dilation, "dilation")
        )
        self.normalization = tuple(
            validate_choice(name, "normalization", SHIFT_NAMES)
            for name in self._broadcast(normalization, "normalization")
        )
        bases = self._broadcast(basis, "basis")
        self.basis = tuple(map(_read_basis, bases, self.normalization, strict=True))
        self.bidirectional = tuple(
            map(bool, self._broadcast(bidirectional, "bidirectional"))
        )
        self.powers = _list_powers(self.degree, self.bidirectional, terms)
        self._derive_attributes()

        self.weight: Any = UninitializedParameter()
        if off_axis:
            self.off_axis_weight: Any = UninitializedParameter()
        self.bias = Parameter(torch.zeros(self.out_channels)) if bias else None
        if in_channels != -1:
            self._materialize(validate_integer(in_channels, "in_channels", 1))

    def _derive_attributes(self) -> None:
        # A factor's reverse is a variable of its own, so that no power is negative.
        signed_axes = [
            (axis, sign)
            for axis, degree in enumerate(self.degree)
            for sign in (1, -1)[: 1 + self.bidirectional[axis]]
            if degree > 0
        ]
        self._variables = [
            (axis, describe_shift(self.normalization[axis], reverse=sign < 0))
            for axis, sign in signed_axes
        ]
        self._polynomial = ops.Polynomial(
            powers=tuple(
                tuple(max(sign * power[axis], 0) for axis, sign in signed_axes)
                for power in self.powers
            ),
            factors=tuple(axis for axis, _ in signed_axes),
            is_chebyshev=tuple(self.basis[i] == "chebyshev" for i, _ in signed_axes),
        )

    @property
    def in_channels(self) -> int:
        if is_lazy(self.weight):
            return -1
        return self.weight.size(1)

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
        edge_index: SharedGraph | Adj,
        edge_weight: Tensor | None = None,
        node_coord: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> Tensor:
        """Filter x on a shared graph or an ``edge_index``. Ignores ``edge_attr``."""
        x = validate_signal(x, allow_dtensor=True)
        domain = self._read_domain(
            x,
            edge_index,
            edge_weight=edge_weight,
            node_coord=node_coord,
            edge_attr=edge_attr,
        )
        signal = domain.to_canonical(x)
        for axis in range(self.num_factors):
            self._check_stability(domain.get_adjacency(axis), axis)
        if is_lazy(self.weight):
            self._materialize(validate_integer(x.size(-1), "x's number of channels", 1))
        check_input(signal, self.weight.size(1), self.weight)
        if self.isotropic:
            y = self._filter_product(domain, signal)
        else:
            y = self._filter_factors(domain, signal)
        if self.off_axis:
            y = y + self._filter_off_axis(domain, signal)
        return domain.from_canonical(y, x)

    def _filter_factors(self, domain: Domain, x: Tensor) -> Tensor:
        shifts = [
            domain.get_shift(axis, normalization, x, dilation=self.dilation[axis])
            for axis, normalization in self._variables
        ]
        return ops.polynomial_filter(
            self._polynomial, shifts, x, weight=self.weight, bias=self.bias
        )

    def _filter_product(self, domain: Domain, x: Tensor) -> Tensor:
        shifts = [
            domain.get_isotropic_shift(normalization, x, dilation=self.dilation[0])
            for _, normalization in self._variables
        ]
        y = ops.polynomial_filter(
            self._polynomial,
            shifts,
            x.flatten(1, -2),
            weight=self.weight,
            bias=self.bias,
        )
        return y.unflatten(1, x.shape[1:-1])

    def _filter_off_axis(self, domain: Domain, x: Tensor) -> Tensor:
        name = self.normalization[0]
        if any(other != name for other in self.normalization):
            name = "sym"
        shift = domain.get_shift(self.num_factors, describe_shift(name), x)
        weight = self.off_axis_weight.unsqueeze(0)
        return ops.polynomial_filter(_DEGREE_ONE, [shift], x, weight=weight)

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
            expected = f"one value or {count}, one for each of num_factors"
            if self.isotropic:
                expected = "one value, as isotropic=True has one polynomial"
            raise ValueError(f"{name} must have {expected}, but has {len(value)}")
        return tuple(value)

    def _check_stability(self, adjacency: Adjacency, axis: int) -> None:
        """Reject a high Chebyshev degree on a directed factor."""
        variable = 0 if self.isotropic else axis
        if self.degree[variable] > 2 and self.basis[variable] == "chebyshev":
            check_undirected(
                adjacency,
                f"factor {axis} is directed or has asymmetric weights, so the "
                f"Chebyshev basis is unbounded at degree {self.degree[variable]}; "
                "pass basis='monomial' for it, or degree=2",
            )

    def __repr__(self) -> str:
        degree = self.degree[0] if len(set(self.degree)) == 1 else self.degree
        options = f"degree={degree}, num_factors={self.num_factors}"
        if self.isotropic:
            options += ", isotropic=True"
        if self.off_axis:
            options += ", off_axis=True"
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{type(self).__name__}({channels}, {options})"


def _read_basis(basis: str | None, normalization: str | None) -> str:
    validate_choice(basis, "basis", ("chebyshev", "monomial", None))
    if basis == "chebyshev" and normalization is None:
        raise ValueError(
            "basis='chebyshev' requires eigenvalues in [-1, 1], but normalization=None "
            "does not bound them; use basis='monomial' or normalization='sym'"
        )
    if normalization in ("sym", "rw"):
        return basis or "chebyshev"
    return basis or "monomial"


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
            extended += [(*power, k) for k in range(-limit * both, limit + 1)]
            if len(extended) > MAX_TERMS:
                raise ValueError(
                    f"degree={tuple(degree)} gives more than {MAX_TERMS:,} terms; "
                    "lower it, or use terms='total'"
                )
        powers = extended
    return powers
