"""The polynomial filter ``Σₜ (Πᵥ P_{tᵥ}(Sᵥ)) x Θₜ + b``, with a matrix Sᵥ for each v.

:func:`polynomial_filter` chooses the executor. A ``FilterKernel`` computes the filter
and its first derivatives as one autograd node. Higher derivatives, ``torch.func`` and
exported programs use ``steps.py``, which consists of differentiable operators.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_geometric_product._compat import (
    is_func_transform_active,
    is_tracing,
    needs_differentiable_backward,
)
from torch_geometric_product.ops.backend import Backend, get_backend, get_output_dtype
from torch_geometric_product.ops.library import register_operator
from torch_geometric_product.ops.matrix import (
    CSRMatrix,
    CSRPattern,
    LowRankMatrix,
    Matrix,
    get_accumulator_dtype,
)
from torch_geometric_product.ops.polynomial_filter.expansion import ExpansionFilter
from torch_geometric_product.ops.polynomial_filter.schedule import (
    FilterKernel,
    Polynomial,
    build_schedule,
)
from torch_geometric_product.ops.polynomial_filter.steps import (
    Shift,
    evaluate_in_steps,
    run_steps,
)


def polynomial_filter(
    polynomial: Polynomial,
    shifts: Sequence[Shift],
    x: Tensor,
    *,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """Filter ``x [batch, n₁, …, nₚ, in]`` with ``weight [terms, in, out]``.

    ``shifts`` has one entry for each variable, and sets the polynomial's ``dims`` and
    ``is_ordered``.
    """
    polynomial = polynomial._replace(
        dims=tuple([shift.dim for shift in shifts]),
        is_ordered=not all([shift.commutes for shift in shifts]),  # noqa: C419
    )
    matrices: list[Any] = [shift.operator for shift in shifts if _is_fusable(shift)]
    is_fusable = len(matrices) == len(shifts)
    if not is_fusable and not polynomial.is_ordered:
        return _combine_fused_filters(polynomial, shifts, x, weight=weight, bias=bias)
    if not is_fusable or is_func_transform_active() or not _has_kernel(matrices, x):
        return evaluate_in_steps(polynomial, shifts, x, weight=weight, bias=bias)
    return _run_kernel(polynomial, matrices, x, weight=weight, bias=bias)


def _run_kernel(
    polynomial: Polynomial,
    matrices: Sequence[Matrix],
    x: Tensor,
    *,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    backend = get_backend(x)
    dtype = get_output_dtype(x)
    if bias is not None and bias.numel() != weight.size(2):  # kernels do not check it
        bias = bias.expand(weight.size(2))
    compute_dtype = dtype
    if x.is_cpu and backend.name != "triton":  # it has no fast half-precision products
        compute_dtype = get_accumulator_dtype(dtype)
    if not x.dtype == weight.dtype == compute_dtype:
        x = x.to(compute_dtype)
        weight = weight.to(compute_dtype)
        if bias is not None:
            bias = bias.to(compute_dtype)
    if is_tracing():
        y = _TracedFilter.apply(x, weight, bias, polynomial, tuple(matrices))
    else:
        values = [matrix.value for matrix in matrices]
        y = _Filter.apply(backend, polynomial, matrices, x, weight, bias, *values)
    if dtype == compute_dtype:
        return y
    return y.to(dtype)


def _is_fusable(shift: Shift) -> bool:
    """Kernels take every matrix but one for each step, and a corrected low rank."""
    matrix = shift.operator
    if isinstance(matrix, LowRankMatrix):
        return matrix.has_diagonal
    return isinstance(matrix, tuple) and matrix.value.dim() < 4


def _combine_fused_filters(
    polynomial: Polynomial,
    shifts: Sequence[Shift],
    x: Tensor,
    *,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """Compute a filter of commuting variables, only some of which have a matrix.

    The others run in steps. Their coefficients are fused filters in the matrices, so
    the backward pass saves no more than those do.
    """
    fused = [v for v, shift in enumerate(shifts) if _is_fusable(shift)]
    unfused = [v for v in range(len(shifts)) if v not in fused]
    schedule = build_schedule(polynomial.select_variables(unfused), 0)
    target_terms: dict[int, list[int]] = {}
    for term, (_, target) in enumerate(schedule.terms):
        target_terms.setdefault(target, []).append(term)
    targets = {}
    for target, terms in target_terms.items():
        powers = tuple(polynomial.powers[t] for t in terms)
        targets[target] = polynomial_filter(
            polynomial._replace(powers=powers).select_variables(fused),
            [shifts[v] for v in fused],
            x,
            weight=torch.stack([weight[t] for t in terms]),
            bias=bias if target == 0 else None,
        )
    run_steps(schedule.clenshaw, [shifts[v] for v in unfused], targets)
    if bias is None or 0 in target_terms:
        return targets[0]
    return targets[0] + bias.to(targets[0].dtype)


def _plan_kernel(
    backend: Backend,
    polynomial: Polynomial,
    matrices: Sequence[Matrix],
    *,
    x: Tensor,
    weight: Tensor,
) -> FilterKernel:
    fused = backend.plan_filter and backend.plan_filter(polynomial, matrices, x, weight)
    return fused or ExpansionFilter(backend, polynomial, matrices, weight)


class _Filter(torch.autograd.Function):
    """Takes each matrix's ``value`` again at the end, so that autograd sees it."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        polynomial: Polynomial,
        matrices: Sequence[Matrix],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *values: Tensor,
    ) -> Tensor:
        ctx.polynomial = polynomial
        ctx.matrices = matrices
        ctx.kernel = _plan_kernel(backend, polynomial, matrices, x=x, weight=weight)
        y, saved = ctx.kernel.forward(x, weight, bias)
        ctx.save_for_backward(x, weight, *values, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *saved = ctx.saved_tensors
        values = saved[: len(ctx.matrices)]
        saved = saved[len(ctx.matrices) :]
        bias_grad: Tensor | None
        _, _, _, needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        if needs_differentiable_backward(grad):
            x_grad, weight_grad, *value_grads = _compute_differentiable_grads(
                ctx.polynomial, ctx.matrices, grad, x, weight, *values
            )
            bias_grad = grad.reshape(-1, grad.size(-1)).sum(0)
        else:
            x_grad, weight_grad, bias_grad, value_grads = ctx.kernel.backward(
                grad, x, weight, saved, needs_x, needs_weight or needs_bias
            )
        if not needs_bias:
            bias_grad = None
        value_grads = value_grads or [None] * len(values)
        return None, None, None, x_grad, weight_grad, bias_grad, *value_grads


def _compute_differentiable_grads(
    polynomial: Polynomial,
    matrices: Sequence[Matrix],
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    *values: Tensor,
) -> list[Tensor | None]:
    """Return differentiable gradients for ``x``, ``weight`` and each of ``values``."""
    learned = {v: value for v, value in enumerate(values) if value.requires_grad}

    def evaluate(x: Tensor, weight: Tensor, learned: dict[int, Tensor]) -> Tensor:
        shifts = [
            Shift(
                matrix._replace(value=learned.get(v, matrix.value)), polynomial.dims[v]
            )
            for v, matrix in enumerate(matrices)
        ]
        return evaluate_in_steps(polynomial, shifts, x, weight=weight)

    with torch.autocast(grad.device.type, enabled=False):
        _, pullback, *_ = torch.func.vjp(evaluate, x, weight, learned)
        x_grad, weight_grad, value_grads = pullback(grad)
    return [x_grad, weight_grad, *map(value_grads.get, range(len(values)))]


def _has_kernel(matrices: Sequence[Matrix], x: Tensor) -> bool:
    """A traced program calls a kernel only for constant CSR matrices."""
    if not is_tracing():
        return True
    return get_backend(x).name != "torch" and all(
        isinstance(matrix, CSRMatrix) and not matrix.value.requires_grad
        for matrix in matrices
    )


class _TracedFilter(torch.autograd.Function):
    """Calls the kernel through torch operators, and saves only its inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        polynomial: Polynomial,
        matrices: tuple[CSRMatrix, ...],
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.polynomial = polynomial
        ctx.matrices = matrices
        return _polynomial_filter(x, weight, bias, *_serialize(polynomial, matrices))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needed = ctx.needs_input_grad[:3]
        grads = _polynomial_filter_backward(
            grad,
            x,
            weight,
            needed[0],
            *_serialize(ctx.polynomial, ctx.matrices),
        )
        return *(grads[i] if needed[i] else None for i in range(3)), None, None


def _serialize(
    polynomial: Polynomial, matrices: Sequence[CSRMatrix]
) -> tuple[list[int], list[Tensor]]:
    """Return both as flat lists, the only containers that operators take."""
    powers, factors, is_chebyshev, dims, is_ordered = polynomial
    rows = factors, is_chebyshev, dims, *powers
    form = [int(is_ordered), *(int(value) for row in rows for value in row)]
    return form, [tensor for matrix in matrices for tensor in matrix.flatten()]


def _deserialize(
    form: list[int], tensors: list[Tensor], *, x: Tensor, weight: Tensor
) -> FilterKernel:
    groups = itertools.batched(tensors, 1 + 2 * len(CSRPattern._fields), strict=True)
    matrices = [CSRMatrix.unflatten(*group) for group in groups]
    is_ordered, *values = form
    count = len(matrices)
    factors, is_chebyshev, dims, *powers = (
        tuple(values[i * count : (i + 1) * count]) for i in range(3 + len(weight))
    )
    polynomial = Polynomial(
        powers=tuple(powers),
        factors=factors,
        is_chebyshev=tuple(map(bool, is_chebyshev)),
        dims=dims,
        is_ordered=bool(is_ordered),
    )
    return _plan_kernel(get_backend(x), polynomial, matrices, x=x, weight=weight)


@register_operator(lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.size(2)))
def _polynomial_filter(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    form: list[int],
    tensors: list[Tensor],
) -> Tensor:
    return _deserialize(form, tensors, x=x, weight=weight).forward(x, weight, bias)[0]


def _allocate_gradients(
    _: Tensor, x: Tensor, weight: Tensor, needs_input_grad: bool, *__: object
) -> tuple[Tensor, ...]:
    shapes = x.shape if needs_input_grad else (0,), weight.shape, weight.shape[2:]
    return tuple(x.new_empty(shape) for shape in shapes)


@register_operator(_allocate_gradients)
def _polynomial_filter_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    needs_input_grad: bool,
    form: list[int],
    tensors: list[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = _deserialize(form, tensors, x=x, weight=weight)
    grads = kernel.backward(grad, x, weight, (), needs_input_grad, True)
    assert grads.weight is not None
    assert grads.bias is not None
    x_grad = x.new_empty(0) if grads.x is None else grads.x
    return x_grad, grads.weight.contiguous(), grads.bias
