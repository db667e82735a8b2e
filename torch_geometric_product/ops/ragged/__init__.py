"""Aggregation along one factor of a batch of products, without the products' edges.

A numba kernel computes the result and its first derivatives, for CPU tensors. Only
higher derivatives build the edges.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.lazy_loader import LazyLoader

from torch_geometric_product._compat import needs_differentiable_backward
from torch_geometric_product.ops.library import register_operator
from torch_geometric_product.ops.matrix import CSRMatrix, get_accumulator_dtype
from torch_geometric_product.ops.ragged.layout import RaggedLayout

_numba = LazyLoader("_numba", globals(), f"{__package__}._numba")


def aggregate_ragged(
    matrix: CSRMatrix,
    layout: RaggedLayout,
    x: Tensor,
    root_weight: Tensor | None = None,
) -> Tensor:
    """Return ``Σⱼ aᵢⱼ xⱼ``, or with a ``root_weight`` w, ``w xᵢ + Σⱼ relu(xⱼ + aᵢⱼ)``.

    Args:
        matrix: The factor, whose values aᵢⱼ are scalars or rows of C channels.
        layout: The rows of the factor's nodes.
        x: The signal ``[batch, rows, C]``.
        root_weight: One number, which is ``1 + eps`` in ``GINEConv``.
    """
    dtype = get_accumulator_dtype(x.dtype)
    value, *patterns = matrix.flatten()
    if value.dim() == 1:
        value = value.unsqueeze(1)
    value = value.to(dtype).expand(-1, x.size(2))
    if root_weight is not None:
        root_weight = root_weight.to(dtype).expand(layout.stride.size(0), x.size(2))
    y = _Aggregate.apply(x.to(dtype), value, root_weight, *layout, *patterns)
    return y.to(x.dtype)


class _Aggregate(torch.autograd.Function):
    """``indices`` are the layout, followed by both patterns of the matrix."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, value: Tensor, root: Tensor | None, *indices: Tensor
    ) -> Tensor:
        needs_x = root is not None or value.requires_grad
        ctx.save_for_backward(x if needs_x else None, value, root, *indices)
        layout, matrix = _unflatten(value, indices)
        return _ragged_aggregate(x, None, value, root, [*layout, *matrix.pattern])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, value, root, *indices = ctx.saved_tensors
        layout, matrix = _unflatten(value, indices)
        if not torch.compiler.is_compiling() and needs_differentiable_backward(grad):
            grads = _compute_differentiable_grads(matrix, layout, grad, x=x, root=root)
        else:
            transposed = [*layout, *matrix.transposed_pattern]
            grads = _ragged_aggregate(grad, x, value, root, transposed)
        needs_grad = enumerate(ctx.needs_input_grad)
        return tuple([grads[i] if is_needed else None for i, is_needed in needs_grad])


def _unflatten(
    value: Tensor, indices: Sequence[Tensor]
) -> tuple[RaggedLayout, CSRMatrix]:
    return RaggedLayout(*indices[:3]), CSRMatrix.unflatten(value, *indices[3:])


def _compute_differentiable_grads(
    matrix: CSRMatrix,
    layout: RaggedLayout,
    grad: Tensor,
    *,
    x: Tensor | None,
    root: Tensor | None,
) -> list[Tensor]:
    """Return differentiable gradients for ``x``, the values and ``root``."""
    ptr, col, value_index = matrix.pattern
    (source, target), entry = layout.expand_edges(ptr.long(), col.long())
    edge_ids = value_index[entry].long()
    value = matrix.value.index_select(0, edge_ids)
    upstream = grad.index_select(1, target)
    if x is None:  # a constant matrix
        return [torch.zeros_like(grad).index_add(1, source, upstream * value)]
    if root is None:
        source_grad = upstream * value
        edge_grad = upstream * x.index_select(1, source)
    else:
        source_grad = edge_grad = upstream * (x.index_select(1, source) + value > 0)
    x_grad = torch.zeros_like(x).index_add(1, source, source_grad)
    value_grad = torch.zeros_like(matrix.value).index_add(0, edge_ids, edge_grad.sum(0))
    if root is None:
        return [x_grad, value_grad]
    root_grad = torch.zeros_like(root).index_add(0, layout.node, (grad * x).sum(0))
    return [x_grad + root[layout.node] * grad, value_grad, root_grad]


def _allocate_outputs(
    signal: Tensor, x: Tensor | None, value: Tensor, root: Tensor | None, _: object
) -> list[Tensor]:
    inputs = [signal] if x is None else [signal, value, root]
    return [signal.new_empty(z.shape) for z in inputs if z is not None]


@register_operator(_allocate_outputs)
def _ragged_aggregate(
    signal: Tensor,
    x: Tensor | None,
    value: Tensor,
    root: Tensor | None,
    indices: Sequence[Tensor],
) -> list[Tensor]:
    """Aggregate ``signal``. Given ``x``, it is a gradient: return the three others."""
    return _numba.run_aggregation(signal, indices, x=x, value=value, root=root)
