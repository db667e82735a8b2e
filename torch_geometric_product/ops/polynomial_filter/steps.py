"""A polynomial filter in differentiable steps, for any linear maps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_geometric_product.ops.backend import get_output_dtype
from torch_geometric_product.ops.matrix import Matrix
from torch_geometric_product.ops.polynomial_filter.schedule import (
    Polynomial,
    Step,
    build_schedule,
)
from torch_geometric_product.ops.spmm import spmm


class Shift(NamedTuple):
    """A linear map along one dimension of a signal.

    Attributes:
        operator: A matrix, or a function of the whole signal.
        dim: The dimension that it acts on.
        commutes: Whether it is the same on all fibers of a dimension of its own.
    """

    operator: Matrix | Callable[[Tensor], Tensor]
    dim: int
    commutes: bool = True

    def multiply(self, x: Tensor) -> Tensor:
        if isinstance(self.operator, tuple):
            return spmm(self.operator, x, self.dim)
        return self.operator(x)

    def repeat(self, count: int) -> Shift:
        """Return the map that applies this one ``count`` times."""
        if count == 1:
            return self

        def multiply_repeatedly(x: Tensor) -> Tensor:
            for _ in range(count):
                x = self.multiply(x)
            return x

        return self._replace(operator=multiply_repeatedly)


def evaluate_in_steps(
    polynomial: Polynomial,
    shifts: Sequence[Shift],
    x: Tensor,
    *,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    schedule = build_schedule(polynomial)
    sources = {0: x.to(get_output_dtype(x))}
    run_steps(schedule.expand, shifts, sources)
    targets: dict[int, Tensor] = {}
    packed: dict[tuple[int, ...], Tensor] = {}
    for target in sorted({target for _, target in schedule.terms}):
        terms = {s: weight[t] for t, (s, j) in enumerate(schedule.terms) if j == target}
        key = tuple(terms)
        if key not in packed:
            packed[key] = _concatenate([sources[s] for s in key], -1)
        targets[target] = packed[key] @ _concatenate(list(terms.values()), 0)
    run_steps(schedule.clenshaw, shifts, targets)
    if bias is None:
        return targets[0]
    return targets[0] + bias.to(targets[0].dtype)


def run_steps(
    steps: Sequence[Step], shifts: Sequence[Shift], signals: dict[int, Tensor]
) -> None:
    for step in steps:
        z = shifts[step.variable].multiply(signals[step.source])
        if step.scale != 1:
            z = step.scale * z
        if step.accumulate:
            z = z + signals[step.target]
        if step.sub >= 0:
            z = z - signals[step.sub]
        signals[step.target] = z


def _concatenate(tensors: list[Tensor], dim: int) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat(tensors, dim)
