"""Multiplication by constant :class:`Blocks`, differentiable to any order."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torch_geometric_product._compat import is_func_transform_active, suspend_tracing
from torch_geometric_product.ops.backend import get_backend, load_backend
from torch_geometric_product.ops.block_matmul._torch import multiply_merged
from torch_geometric_product.ops.block_matmul.blocks import Blocks
from torch_geometric_product.ops.library import register_operator, vmap_by_reshape
from torch_geometric_product.ops.matrix import get_accumulator_dtype
from torch_geometric_product.ops.spmm import split_shape


def block_matmul(blocks: Blocks, x: Tensor, dim: int, transpose: bool) -> Tensor:
    """Return ``W x`` or ``Wᵀ x``, where W acts on dimension ``dim`` of ``x``."""
    shape = split_shape(x, dim)
    if shape[1] != blocks.size:  # kernels trust their indices
        raise ValueError(f"x has {shape[1]} rows, but W has {blocks.size}")
    if blocks.weight.size(0) == 0 or x.is_meta:
        return x.clone()
    if x.shape != shape:
        return block_matmul(blocks, x.reshape(shape), 1, transpose).view(x.shape)
    name = get_backend(x).name
    if name == "numba":
        return _apply_kernel(x, transpose, name, *blocks.flatten(), blocks.bounds)
    key = f"{name} {x.device}"
    if key != blocks.target:  # a test of blocks.operands would compile twice
        _prepare_once(blocks, name, x.device)
    if name == "torch":
        return multiply_merged(blocks.operands[key], x, transpose)
    return _apply_kernel(x, transpose, name, *blocks.operands[key])


def convert_blocks(blocks: Blocks, like: Tensor) -> Blocks:
    """Return blocks of like's dtype, with which a call on its device need not wait."""
    if blocks.weight.dtype != like.dtype:
        weight = blocks.weight.to(like.dtype)
        blocks = dataclasses.replace(blocks, weight=weight, target=None)
    name = get_backend(like).name
    target = None
    if not (like.is_cpu or like.is_meta) and blocks.weight.size(0):
        target = f"{name} {like.device}"
    if target != blocks.target:
        blocks = dataclasses.replace(blocks, target=target)
        if target is not None:
            _prepare_once(blocks, name, like.device)
    return blocks


@torch.compiler.assume_constant_result  # which recompiles for each new basis
def _prepare_once(blocks: Blocks, backend_name: str, device: torch.device) -> None:
    prepare_blocks: Any = load_backend(backend_name).prepare_blocks
    key = f"{backend_name} {device}"
    if key not in blocks.operands:
        with suspend_tracing(), torch.inference_mode(False):
            blocks.operands[key] = prepare_blocks(blocks, device)


def _apply_kernel(x: Tensor, *arguments: Any) -> Tensor:
    if is_func_transform_active():
        return _TransformedBlockMatmul.apply(x, *arguments)
    return _BlockMatmul.apply(x, *arguments)


@register_operator(lambda x, *_: x.new_empty(x.shape), vmap_by_reshape)
def _block_matmul(
    x: Tensor,
    transpose: bool,
    backend_name: str,
    weight: Tensor,
    weight_ptr: Tensor,
    node: Tensor,
    node_ptr: Tensor,
    schedule: Tensor,
    stages: Tensor | None = None,
) -> Tensor:
    """``schedule`` is ``Blocks.bounds`` for numba, and ``by_stage`` for Triton."""
    if x.numel() == 0:
        return x.new_empty(x.shape)
    dtype = get_accumulator_dtype(x.dtype)  # half precision would round at every stage
    operands = weight.to(dtype), weight_ptr, node, node_ptr, schedule, stages
    kernel: Any = load_backend(backend_name).block_matmul
    return kernel(operands, x.to(dtype).contiguous(), transpose).to(x.dtype)


class _BlockMatmul(torch.autograd.Function):
    """Takes the arguments of the operator."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, transpose: bool, backend_name: str, *operands: Tensor
    ) -> Tensor:
        ctx.transpose = transpose
        ctx.backend_name = backend_name
        ctx.save_for_backward(*operands)
        return _block_matmul(x, transpose, backend_name, *operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = ctx.saved_tensors
        grad_x = _apply_kernel(grad, not ctx.transpose, ctx.backend_name, *operands)
        return grad_x, None, None, *[None] * len(operands)


class _TransformedBlockMatmul(_BlockMatmul):
    """The version for ``torch.func``. It is slower to call, and does not compile."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return _block_matmul(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.transpose, ctx.backend_name, *operands = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        operands = ctx.saved_tensors
        return _apply_kernel(tangent, ctx.transpose, ctx.backend_name, *operands)
