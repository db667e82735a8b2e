"""Multiplication by a matrix along one dimension of a signal.

:func:`spmm` is differentiable to any order: its derivatives are products of the same
kind and sampled dense products (SDDMM), and so are those of an SDDMM.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_geometric_product._compat import is_func_transform_active, is_tracing
from torch_geometric_product.ops.backend import Backend, get_backend
from torch_geometric_product.ops.library import (
    register_operator,
    vmap_by_loop,
    vmap_by_reshape,
)
from torch_geometric_product.ops.matrix import (
    CSRMatrix,
    CSRPattern,
    Matrix,
    get_accumulator_dtype,
    plan_matrix,
)
from torch_geometric_product.ops.spmm import _torch


def spmm(matrix: Matrix, x: Tensor, dim: int) -> Tensor:
    """Return ``matrix @ x``, where the matrix acts on dimension ``dim`` of ``x``.

    The matrix's values have the accumulator dtype of ``x``.
    """
    signal = x.reshape(split_shape(x, dim))
    if (
        isinstance(matrix, CSRMatrix)
        and is_tracing()
        and get_backend(x).name == "torch"
    ):
        matrix = matrix.to_coo()
    if not isinstance(matrix, CSRMatrix):
        return _torch.matmul(matrix, signal).reshape(x.shape)
    if is_func_transform_active():
        return _TransformedSpmm.apply(signal, *matrix.flatten()).view(x.shape)
    return _Spmm.apply(signal, *matrix.flatten()).view(x.shape)


def sddmm(row: Tensor, col: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return each ``<left[row[k]], right[col[k]]>``, for matrices ``[n, width]``."""
    if left.shape != right.shape:  # kernels trust their indices
        raise ValueError(f"left is {left.shape}, but right is {right.shape}")
    # A traced SDDMM has no derivative, as it otherwise occurs only in backward passes.
    matrix = None
    if not is_tracing():
        matrix = plan_matrix(row, col, left.size(0), is_temporary=True)(left[:0])
    if not isinstance(matrix, CSRMatrix):
        return (left[row] * right[col]).sum(1)
    return _apply_sddmm(matrix, left[None], right[None]).to(left.dtype)


def split_shape(x: Tensor, dim: int) -> tuple[int, int, int]:
    """Return ``(outer_size, n, width)``: the sizes before, at and after ``dim``."""
    shape = x.shape
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim:][1:])


def run_spmm(
    backend: Backend, matrix: Matrix, x: Tensor, out: Tensor, **options: Any
) -> None:
    """Run ``backend.spmm`` on a matrix of any format."""
    if x.numel():
        kernel = backend.spmm if isinstance(matrix, CSRMatrix) else _torch.spmm
        kernel(matrix, x, out, **options)  # type: ignore[arg-type]


def run_sddmm(backend: Backend, matrix: Matrix, left: Tensor, right: Tensor) -> Tensor:
    """Return the gradient of ``<left, matrix @ right>`` for ``matrix.value``."""
    if left.numel() == 0 or matrix.value.numel() == 0:
        return torch.zeros_like(matrix.value)
    if isinstance(matrix, CSRMatrix):
        if backend.name != "torch" or not _torch.needs_determinism(left):
            return backend.sddmm(matrix.pattern, left, right)
        return _torch.compute_value_gradient(matrix.to_coo(), left, right)
    return _torch.compute_value_gradient(matrix, left, right)


@register_operator(lambda x, *_: x.new_empty(x.shape), vmap_by_reshape)
def _spmm(
    x: Tensor, value: Tensor, ptr: Tensor, col: Tensor, value_index: Tensor
) -> Tensor:
    backend = get_backend(x)
    pattern = CSRPattern(ptr, col, value_index)
    signal = x.detach().to(value.dtype if x.is_cpu else x.dtype).contiguous()
    out = backend.new_empty(signal, signal.shape)
    run_spmm(backend, CSRMatrix(value.detach(), pattern, pattern), signal, out)
    return out.to(x.dtype)


def _allocate_values(
    left: Tensor, _: Tensor, __: Tensor, col: Tensor, *___: Tensor
) -> Tensor:
    return left.new_empty(col.size(0), dtype=get_accumulator_dtype(left.dtype))


@register_operator(_allocate_values, vmap_by_loop)
def _sddmm(
    left: Tensor, right: Tensor, ptr: Tensor, col: Tensor, value_index: Tensor
) -> Tensor:
    value = _allocate_values(left, right, ptr, col)
    pattern = CSRPattern(ptr, col, value_index)
    left, right = (z.detach().to(value.dtype).contiguous() for z in (left, right))
    return run_sddmm(get_backend(left), CSRMatrix(value, pattern, pattern), left, right)


class _Spmm(torch.autograd.Function):
    """Takes the signal and the flattened :class:`CSRMatrix`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, *indices: Tensor) -> Tensor:
        ctx.save_for_backward(x if value.requires_grad else None, value, *indices)
        return _spmm(x, value, *CSRMatrix.unflatten(value, *indices).pattern)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, value, *indices = ctx.saved_tensors
        matrix = CSRMatrix.unflatten(value, *indices)
        needs_input_grad, needs_value_grad, *_ = ctx.needs_input_grad
        return (
            spmm(matrix.t(), grad, 1) if needs_input_grad else None,
            _apply_sddmm(matrix, grad, x) if needs_value_grad else None,
            *[None] * len(indices),
        )


class _TransformedSpmm(_Spmm):
    """The version for ``torch.func``. It is slower to call, and does not compile."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, value: Tensor, *indices: Tensor) -> Tensor:  # type: ignore[override]
        return _spmm(x, value, *CSRMatrix.unflatten(value, *indices).pattern)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx: Any, x_tangent: Tensor, value_tangent: Tensor, *_: None) -> Tensor:
        x, *tensors = ctx.saved_tensors
        matrix = CSRMatrix.unflatten(*tensors)
        tangent_matrix = matrix._replace(value=value_tangent)
        return spmm(matrix, x_tangent, 1) + spmm(tangent_matrix, x, 1)


def _apply_sddmm(matrix: CSRMatrix, left: Tensor, right: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # which supports first derivatives only
        return _sddmm(left, right, *matrix.pattern)
    return _Sddmm.apply(left, right, *matrix.pattern, *matrix.transposed_pattern)


class _Sddmm(torch.autograd.Function):
    """Takes both signals, and both patterns of a :class:`CSRMatrix`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(left: Tensor, right: Tensor, *indices: Tensor) -> Tensor:
        return _sddmm(left, right, *indices[: len(CSRPattern._fields)])

    setup_context = staticmethod(_TransformedSpmm.setup_context)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right, *indices = ctx.saved_tensors
        matrix = CSRMatrix.unflatten(grad, *indices)
        return spmm(matrix, right, 1), spmm(matrix.t(), left, 1), *[None] * len(indices)

    @staticmethod
    def jvp(ctx: Any, left_tangent: Tensor, right_tangent: Tensor, *_: None) -> Tensor:
        left, right, *indices = ctx.saved_tensors
        first = _Sddmm.apply(left_tangent, right, *indices)
        return first + _Sddmm.apply(left, right_tangent, *indices)
