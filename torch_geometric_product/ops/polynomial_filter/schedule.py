"""Polynomials in several matrices, and the sequence of products that evaluates them.

A filter ``Σₜ (Πᵥ P_{tᵥ}(Sᵥ)) x Θₜ`` is evaluated in three phases:

1. Expansion computes the *sources*: the basis polynomials of x in the outer variables.
2. Projection multiplies each source by its weights, and sums them into the *targets*:
   one for each basis polynomial of the inner variables, those of the last factor.
3. Clenshaw's recurrence (Horner's for monomials) combines the targets into target 0.

Two factors of degree K therefore take 2K matrix products instead of (K + 1)² − 1.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torch_geometric_product.ops.matrix import Matrix

type Power = tuple[int, ...]


class Polynomial(NamedTuple):
    """The form of ``Σₜ (Πᵥ P_{tᵥ}(Sᵥ)) x Θₜ``, without its matrices and weights.

    Attributes:
        powers: The tuple t of each term, with one entry for each variable v.
        factors: The factor of each variable, in ascending order.
        is_chebyshev: Whether each variable's Pₖ is Chebyshev's Tₖ, or the monomial.
        dims: The dimension of the signal that each variable acts on.
        is_ordered: Whether the first variable must act first. Otherwise all commute.
    """

    powers: tuple[Power, ...]
    factors: tuple[int, ...] = ()
    is_chebyshev: tuple[bool, ...] = ()
    dims: tuple[int, ...] = ()
    is_ordered: bool = False

    def count_outer_variables(self) -> int:
        if not self.factors:
            return 0
        return self.factors.index(self.factors[-1])

    def select_variables(self, variables: Sequence[int]) -> Polynomial:
        """Return the same terms, with only their powers of these variables."""

        def select(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple([values[v] for v in variables])

        return self._replace(
            powers=tuple([select(power) for power in self.powers]),
            factors=select(self.factors),
            is_chebyshev=select(self.is_chebyshev),
            dims=select(self.dims),
        )

    def reverse(self) -> Polynomial:
        """Return the same terms, with the variables in reverse order."""
        reversed_form = self.select_variables(range(len(self.factors))[::-1])
        factors = tuple(self.factors[-1] - factor for factor in reversed_form.factors)
        return reversed_form._replace(factors=factors)


class Step(NamedTuple):
    """``z[target] = scale * S[variable] z[source] + z[target] - z[sub]``.

    The second term is present only if ``accumulate``, and the third if ``sub >= 0``.
    """

    variable: int
    source: int
    target: int
    scale: int
    accumulate: bool
    sub: int


class Schedule(NamedTuple):
    """The three phases. Source 0 is x, and target 0 becomes the result.

    Attributes:
        expand: The steps that compute the sources.
        terms: The source and the target of each term.
        clenshaw: The steps that combine the targets.
        adjoint: The transpose of ``clenshaw``. Its variables are numbered after the
            polynomial's own, and stand for their transposes.
    """

    expand: tuple[Step, ...]
    terms: tuple[tuple[int, int], ...]
    clenshaw: tuple[Step, ...]
    adjoint: tuple[Step, ...]


class BasisTerms(NamedTuple):
    """The sources or the targets: signal 0, and the others as ``[count, *shape]``."""

    first: Tensor
    rest: Tensor


class Gradients(NamedTuple):
    """The gradients of a filter. Those that are not needed may be ``None``."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    values: Sequence[Tensor | None] = ()


class FilterKernel(Protocol):
    """Computes one filter, and its first derivatives."""

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the result, and the tensors that ``backward`` reuses."""

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        saved: Sequence[Tensor],
        needs_input_grad: bool,
        needs_weight_grad: bool,
    ) -> Gradients:
        """Return the gradients. Whatever is missing from ``saved`` is recomputed."""


type FilterPlanner = Callable[
    [Polynomial, Sequence[Matrix], Tensor, Tensor], FilterKernel | None
]
"""Takes the polynomial, its matrices, x and the weight."""


def build_schedule(polynomial: Polynomial, outer_count: int | None = None) -> Schedule:
    """Return the schedule that expands the first ``outer_count`` variables."""
    if outer_count is None:
        outer_count = polynomial.count_outer_variables()
    return _get_constant_schedule(
        polynomial.powers, polynomial.is_chebyshev, outer_count
    )


@functools.lru_cache(256)
def choose_outer_count(
    polynomial: Polynomial, in_channels: int, out_channels: int
) -> int:
    """Return the number of variables to expand that moves the fewest channels.

    If the channels grow or shrink severalfold, more steps on the narrow side are
    cheaper.
    """

    def count_channels(outer_count: int) -> int:
        schedule = build_schedule(polynomial, outer_count)
        return (
            len(schedule.expand) * in_channels + len(schedule.clenshaw) * out_channels
        )

    return min(
        (polynomial.count_outer_variables(), len(polynomial.factors), 0),
        key=count_channels,
    )


@functools.lru_cache(256)
def build_transposed_schedule(polynomial: Polynomial, outer_count: int) -> Schedule:
    """Return the schedule of ``polynomial.reverse()`` whose sources and targets are
    the adjoints of :func:`build_schedule`'s targets and sources."""
    return build_schedule(polynomial.reverse(), len(polynomial.factors) - outer_count)


@torch.compiler.assume_constant_result  # which takes plain tuples only
def _get_constant_schedule(
    powers: tuple[Power, ...], is_chebyshev: tuple[bool, ...], outer_count: int
) -> Schedule:
    return _compute_schedule(powers, is_chebyshev, outer_count)


@functools.lru_cache(256)
def _compute_schedule(
    powers: tuple[Power, ...], is_chebyshev: tuple[bool, ...], outer_count: int
) -> Schedule:
    # Clenshaw's recurrence is an expansion run backward, so its variables are reversed.
    pairs = [(power[:outer_count], power[outer_count:][::-1]) for power in powers]
    sources = _number_powers([outer for outer, _ in pairs])
    targets = _number_powers([inner for _, inner in pairs])
    terms = tuple((sources[outer], targets[inner]) for outer, inner in pairs)

    count = len(is_chebyshev)
    inner_steps = _list_steps(targets, is_chebyshev[outer_count:][::-1])
    subtrahends = {step.source: step.target for step in inner_steps if step.sub >= 0}
    written = {target for _, target in terms}
    clenshaw = []
    for step in reversed(inner_steps):
        clenshaw.append(
            Step(
                variable=count - 1 - step.variable,
                source=step.target,
                target=step.source,
                scale=step.scale,
                accumulate=step.source in written,
                sub=subtrahends.get(step.target, -1),
            )
        )
        written.add(step.source)
    return Schedule(
        expand=_list_steps(sources, is_chebyshev[:outer_count]),
        terms=terms,
        clenshaw=tuple(clenshaw),
        adjoint=tuple(
            s._replace(variable=2 * count - 1 - s.variable) for s in inner_steps
        ),
    )


def _number_powers(powers: list[Power]) -> dict[Power, int]:
    """Number these powers and their predecessors, those of earlier variables first."""
    closure = set()
    for power in powers:
        closure.add(power)
        while any(power):
            power = _get_predecessor(power)[1]
            closure.add(power)
    ordered = sorted(closure, key=lambda power: power[::-1])
    return {power: index for index, power in enumerate(ordered)}


def _get_predecessor(power: Power) -> tuple[int, Power]:
    """Return the variable that is applied last, and the power before that step."""
    v = max(v for v, exponent in enumerate(power) if exponent)
    return v, (*power[:v], power[v] - 1, *power[v + 1 :])


def _list_steps(
    signals: dict[Power, int], is_chebyshev: tuple[bool, ...]
) -> tuple[Step, ...]:
    """Return a step for each non-zero power: Tₖ = 2 S Tₖ₋₁ − Tₖ₋₂, or Sᵏ = S Sᵏ⁻¹."""
    steps = []
    for power, signal in list(signals.items())[1:]:
        v, previous = _get_predecessor(power)
        scale = 1
        sub = -1
        if is_chebyshev[v] and power[v] > 1:
            scale = 2
            sub = signals[_get_predecessor(previous)[1]]
        steps.append(Step(v, signals[previous], signal, scale, False, sub))
    return tuple(steps)
