"""A polynomial filter from a backend's primitives, for matrices of any format.

The backward pass is the transposed filter. It runs the same three phases on the
gradient, and its sources and targets are the adjoints of the forward pass's targets and
sources. The weight's gradient is the Gram matrix of both passes' sources.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_geometric_product.ops.backend import Backend
from torch_geometric_product.ops.matrix import Matrix
from torch_geometric_product.ops.polynomial_filter.schedule import (
    BasisTerms,
    Gradients,
    Polynomial,
    Schedule,
    Step,
    build_schedule,
    build_transposed_schedule,
    choose_outer_count,
)
from torch_geometric_product.ops.spmm import run_sddmm, run_spmm, split_shape


class _Variable(NamedTuple):
    matrix: Matrix
    dim: int  # the dimension of a signal that the matrix acts on


class ExpansionFilter:
    """Implements ``FilterKernel``, and the gradients of learnable matrices.

    For two factors at degree 2, each pass allocates at most seven tensors of the
    signal's size.
    """

    def __init__(
        self,
        backend: Backend,
        polynomial: Polynomial,
        matrices: Sequence[Matrix],
        weight: Tensor,
    ) -> None:
        outer_count = choose_outer_count(polynomial, weight.size(1), weight.size(2))
        self.backend = backend
        self.schedule = build_schedule(polynomial, outer_count)
        self.transposed_schedule = build_transposed_schedule(polynomial, outer_count)
        self.variables = [
            _Variable(*pair) for pair in zip(matrices, polynomial.dims, strict=True)
        ]
        self.is_learnable = [matrix.value.requires_grad for matrix in matrices]
        self.learns_outer = any(self.is_learnable[:outer_count])
        self.learns_inner = any(self.is_learnable[outer_count:])

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        sources = self._expand(self.schedule, self.variables, x)
        packed = self.backend.pack_terms(sources)
        is_reusable = packed is not sources and not self.learns_outer
        scratch = sources.rest if is_reusable else None
        targets = self._project(packed, self._to_grid(weight), bias, scratch)
        self._run_steps(self.schedule.clenshaw, self.variables, targets)
        empty = x.new_empty(0)
        return targets.first, (
            *packed,
            sources.rest if self.learns_outer else empty,
            targets.rest if self.learns_inner else empty,
        )

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        saved: Sequence[Tensor],
        needs_input_grad: bool,
        needs_weight_grad: bool,
    ) -> Gradients:
        backend = self.backend
        schedule = self.transposed_schedule
        transposed = [
            _Variable(matrix.t(), dim) for matrix, dim in self.variables[::-1]
        ]
        if not saved:  # only constant matrices get here
            sources = self._expand(self.schedule, self.variables, x)
            saved = *backend.pack_terms(sources), x.new_empty(0), x.new_empty(0)
        packed_first, packed_rest, later_sources, later_targets = saved
        value_grads: list[Tensor | None] = [None] * len(self.variables)
        x_grad = weight_grad = bias_grad = None

        adjoints = self._expand(schedule, transposed, grad)
        packed = backend.pack_terms(adjoints)
        if self.learns_inner:  # no step reads target 0, so any signal can stand for it
            targets = BasisTerms(adjoints.first, later_targets)
            self._add_value_grads(
                self.schedule.clenshaw, adjoints, targets, value_grads
            )
        if needs_weight_grad:
            gram = backend.gram(BasisTerms(packed_first, packed_rest), packed)
            weight_grad = self._from_grid(gram, weight)
            bias_grad = adjoints.first.flatten(0, -2).sum(0)
        if needs_input_grad or self.learns_outer:
            grid = self._to_grid(weight).permute(1, 0, 3, 2)
            scratch = adjoints.rest if packed is not adjoints else None
            adjoints = self._project(packed, grid, None, scratch)
            self._run_steps(schedule.clenshaw, transposed, adjoints)
            x_grad = adjoints.first
        if self.learns_outer:
            sources = BasisTerms(x.contiguous(), later_sources)
            self._add_value_grads(self.schedule.expand, adjoints, sources, value_grads)
        return Gradients(x_grad, weight_grad, bias_grad, value_grads)

    def _expand(
        self, schedule: Schedule, variables: Sequence[_Variable], x: Tensor
    ) -> BasisTerms:
        rest = self.backend.new_empty(x, (len(schedule.expand), *x.shape))
        sources = BasisTerms(x.contiguous(), rest)
        self._run_steps(schedule.expand, variables, sources)
        return sources

    def _project(
        self,
        packed: BasisTerms,
        grid: Tensor,
        bias: Tensor | None,
        scratch: Tensor | None,
    ) -> BasisTerms:
        """Return the targets. They reuse ``scratch`` if it has the right shape."""
        shape = (grid.size(1) - 1, *packed.first.shape[:-1], grid.size(3))
        if scratch is None or scratch.shape != shape:
            scratch = self.backend.new_empty(grid, shape)
        targets = BasisTerms(self.backend.new_empty(grid, shape[1:]), scratch)
        self.backend.project_channels(packed, grid, bias, targets)
        return targets

    def _run_steps(
        self, steps: Sequence[Step], variables: Sequence[_Variable], terms: BasisTerms
    ) -> None:
        views = _split_terms(terms, steps, variables)
        for step in steps:
            matrix, dim = variables[step.variable]
            signals = views[dim]
            run_spmm(
                self.backend,
                matrix,
                signals[step.source],
                signals[step.target],
                scale=step.scale,
                # The projection writes every target, and the bias to target 0.
                accumulate=step.target < step.source,
                sub=signals[step.sub] if step.sub >= 0 else None,
            )

    def _add_value_grads(
        self,
        steps: Sequence[Step],
        adjoints: BasisTerms,
        terms: BasisTerms,
        value_grads: list[Tensor | None],
    ) -> None:
        steps = [step for step in steps if self.is_learnable[step.variable]]
        lefts, rights = (
            _split_terms(z, steps, self.variables) for z in (adjoints, terms)
        )
        for step in steps:
            matrix, dim = self.variables[step.variable]
            left = lefts[dim][step.target]
            right = rights[dim][step.source]
            gradient = run_sddmm(self.backend, matrix, left, right)
            total = value_grads[step.variable]
            if total is None:
                value_grads[step.variable] = gradient.mul_(step.scale)
            else:
                total.add_(gradient, alpha=step.scale)

    def _list_grid_indices(self) -> list[int]:
        """Return the index of each term in the row-major grid of sources × targets."""
        target_count = len(self.schedule.clenshaw) + 1
        return [
            source * target_count + target for source, target in self.schedule.terms
        ]

    def _to_grid(self, weight: Tensor) -> Tensor:
        """Return ``[sources, targets, in, out]``, with zeros where there is no term."""
        shape = len(self.schedule.expand) + 1, len(self.schedule.clenshaw) + 1
        terms = {index: t for t, index in enumerate(self._list_grid_indices())}
        order = [terms.get(index, -1) for index in range(shape[0] * shape[1])]
        if len(order) > len(terms):
            weight = torch.nn.functional.pad(weight, (0, 0, 0, 0, 0, 1))
        return _select(weight, order).unflatten(0, shape)

    def _from_grid(self, gram: Tensor, weight: Tensor) -> Tensor:
        source_count = len(self.schedule.expand) + 1
        grid = gram.reshape(source_count, weight.size(1), -1, weight.size(2))
        blocks = grid.transpose(1, 2).flatten(0, 1)
        return _select(blocks, self._list_grid_indices()).to(weight.dtype)


def _split_terms(
    terms: BasisTerms, steps: Sequence[Step], variables: Sequence[_Variable]
) -> dict[int, list[Tensor]]:
    """Return the signals in ``split_shape``, for each dimension that a step uses."""
    first, rest = terms
    views = {}
    for dim in {variables[step.variable].dim for step in steps}:
        shape = split_shape(first, dim)
        views[dim] = [first.view(shape), *rest.view(rest.size(0), *shape).unbind()]
    return views


def _select(blocks: Tensor, order: list[int]) -> Tensor:
    """Return ``blocks[order]``, without copying an index to the device."""
    if order == list(range(blocks.size(0))):
        return blocks
    unbound = blocks.unbind()
    return torch.stack([unbound[i] for i in order])
