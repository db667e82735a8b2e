"""Attention, and other aggregations that are not linear, along one factor.

On a CPU, kernels compute the result and its first derivatives. Higher derivatives,
``torch.func``, exported programs and other devices use ``_torch.evaluate``.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.lazy_loader import LazyLoader

from torch_geometric_product._compat import (
    is_func_transform_active,
    is_tracing,
    needs_differentiable_backward,
)
from torch_geometric_product.ops.aggregate import _torch
from torch_geometric_product.ops.aggregate.aggregation import (
    LANES,
    Aggregation,
    Operands,
)
from torch_geometric_product.ops.backend import get_backend
from torch_geometric_product.ops.library import register_operator
from torch_geometric_product.ops.matrix import (
    CSRPattern,
    _build_csr,
    get_accumulator_dtype,
)

_numba = LazyLoader("_numba", globals(), f"{__package__}._numba")


class EdgePlan(NamedTuple):
    """A factor's edges, and for the kernels their CSR pattern by target node."""

    edge_index: Tensor
    pattern: CSRPattern | None


def plan_edges(edge_index: Tensor, size: int) -> EdgePlan:
    if not _has_kernels(edge_index):
        return EdgePlan(edge_index, None)
    pattern = _build_csr(edge_index[1], edge_index[0], size)
    return EdgePlan(edge_index, CSRPattern(*pattern))


def is_efficient(aggregation: Aggregation, x: Tensor, dim: int) -> bool:
    """Return false if the fibers and heads of ``x`` would not fill one tile.

    A gather and a scatter are then as fast, and need less memory.
    """
    if not _has_kernels(x):
        return True
    fiber_count = math.prod(x.shape[:dim]) * math.prod(x.shape[dim + 1 : -1])
    # Only several fibers amortize the copy of edge features to tiles.
    if aggregation.message == "copy":
        aggregation = aggregation.split_channels()
    return not 0 < fiber_count * aggregation.heads < LANES


def aggregate(
    aggregation: Aggregation,
    plan: EdgePlan,
    x: Tensor,
    *,
    dim: int,
    edge_attr: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """Aggregate along dimension ``dim`` of ``x``, whose last one holds the channels."""
    dtype = get_accumulator_dtype(x.dtype)
    outer_size = math.prod(x.shape[:dim])
    inner_size = math.prod(x.shape[dim + 1 : -1])
    signal = x.reshape(outer_size, x.size(dim), inner_size, x.size(-1)).to(dtype)
    keep = None
    if aggregation.dropout:
        shape = outer_size, inner_size, plan.edge_index.size(1), aggregation.heads
        keep = x.new_empty(shape, dtype=torch.bool).bernoulli_(1 - aggregation.dropout)
    if edge_attr is not None:
        edge_attr = edge_attr.to(dtype)
    if scale is not None:
        scale = scale.to(dtype).reshape(1, -1)
    operands = Operands(signal, edge_attr, scale, keep, plan.edge_index)
    if plan.pattern is not None and _has_kernels(x):
        y = _Aggregate.apply(aggregation, *operands, *plan.pattern)
    else:
        y = _torch.evaluate(aggregation, operands)
    return y.view(*x.shape[:-1], y.size(-1)).to(x.dtype)


def _has_kernels(tensor: Tensor) -> bool:
    return get_backend(tensor).name == "numba" and not is_func_transform_active()


class _Aggregate(torch.autograd.Function):
    """Takes the fields of :class:`Operands`, and then those of the pattern."""

    @staticmethod
    def forward(ctx: Any, aggregation: Aggregation, *tensors: Tensor) -> Tensor:
        ctx.aggregation = aggregation
        ctx.save_for_backward(*tensors)
        return _run_kernel(aggregation, tensors, None, False)[0]

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad[1:]
        if not torch.compiler.is_compiling() and needs_differentiable_backward(y_grad):
            grads = _compute_differentiable_grads(
                ctx.aggregation, Operands(*tensors[:5]), y_grad
            )
        else:
            grads = _run_kernel(ctx.aggregation, tensors, y_grad, needs_grad[1])
        return None, *(grads[i] if x else None for i, x in enumerate(needs_grad))


def _run_kernel(
    aggregation: Aggregation,
    tensors: Sequence[Any],
    y_grad: Tensor | None,
    needs_edge_grad: bool,
) -> list[Tensor]:
    """Only a traced program needs the operator, which takes longer to call."""
    if is_tracing():
        return _operator(tensors, y_grad, needs_edge_grad, *aggregation)
    return _aggregate(tensors, y_grad, needs_edge_grad, *aggregation)


def _compute_differentiable_grads(
    aggregation: Aggregation, operands: Operands, y_grad: Tensor
) -> list[Tensor]:
    """Return differentiable gradients for the first three operands."""
    names = Operands._fields[:3]
    inputs = {name: getattr(operands, name) for name in names}
    inputs = {name: x for name, x in inputs.items() if x is not None}

    def evaluate(inputs: dict[str, Tensor]) -> Tensor:
        return _torch.evaluate(aggregation, operands._replace(**inputs))

    pullback = torch.func.vjp(evaluate, inputs)[1]
    return list(map(pullback(y_grad)[0].get, names))


def _allocate_outputs(
    tensors: Sequence[Tensor],
    y_grad: Tensor | None,
    needs_edge_grad: bool,
    *fields: Any,
) -> list[Tensor]:
    x, edge_attr, scale, *_ = tensors
    aggregation = Aggregation(*fields)
    if y_grad is None:
        channels = aggregation.heads * aggregation.value_channels
        return [x.new_empty(*x.shape[:3], channels)]
    inputs = x, edge_attr if needs_edge_grad else None, scale
    return [x.new_empty((0, 0) if z is None else z.shape) for z in inputs]


def _aggregate(
    tensors: Sequence[Tensor | None],
    y_grad: Tensor | None,
    needs_edge_grad: bool,
    message: str,
    value_channels: int,
    reduce: str,
    heads: int,
    key_channels: int,
    negative_slope: float,
    dropout: float,
) -> list[Tensor]:
    """Return the output, or if there is a ``y_grad``, the gradients."""
    fields = (
        message,
        value_channels,
        reduce,
        heads,
        key_channels,
        negative_slope,
        dropout,
    )
    arguments = Aggregation(*fields), Operands(*tensors[:5]), CSRPattern(*tensors[5:])  # type: ignore[arg-type]
    return _numba.run_aggregation(*arguments, y_grad, needs_edge_grad)


_operator = register_operator(_allocate_outputs)(_aggregate)
