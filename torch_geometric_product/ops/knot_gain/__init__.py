"""Scales each row of a signal by a gain that is interpolated between learned knots."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_geometric_product._compat import (
    is_func_transform_active,
    is_tracing,
    needs_differentiable_backward,
)
from torch_geometric_product.ops.backend import get_backend


class KnotGain(NamedTuple):
    """Row i has ``scale[i]`` times the linear interpolation of ``table [knots, C]``.

    The knots are evenly spaced from 0 to 1, and row i is at ``position[i]``.
    """

    table: Tensor
    position: Tensor
    scale: Tensor

    def compute_weights(self) -> Tensor:
        """Return ``[knots, rows]``. Scaling these costs less than scaling the gains."""
        weights = compute_knot_weights(self.position, self.table.size(0))
        return (weights * self.scale).to(self.table.dtype)

    def to_dense(self) -> Tensor:
        return self.compute_weights().t() @ self.table


def compute_knot_weights(position: Tensor, count: int) -> Tensor:
    """Return ``[count, positions]``: the weights of evenly spaced knots from 0 to 1."""
    knots = torch.arange(count, dtype=position.dtype, device=position.device)
    return (1 - (position * (count - 1) - knots[:, None]).abs()).clamp(min=0)


def apply_knot_gain(gain: KnotGain, x: Tensor) -> Tensor:
    """Return ``x [batch, rows, C]`` times the gain, which a kernel need not build."""
    if (
        is_tracing()
        or is_func_transform_active()
        or get_backend(x).scale_rows is None
        or x.dtype not in (torch.float32, torch.float64)
        or gain.position.requires_grad
        or gain.scale.requires_grad
    ):
        return x * gain.to_dense().to(x.dtype)
    return _ApplyKnotGain.apply(x, *(tensor.to(x.dtype) for tensor in gain))


class _ApplyKnotGain(torch.autograd.Function):
    """Takes the signal and the fields of a :class:`KnotGain`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *gain: Tensor) -> Tensor:
        ctx.scale_rows = get_backend(x).scale_rows
        ctx.save_for_backward(x, *gain)
        return ctx.scale_rows(gain, x, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *tensors = ctx.saved_tensors
        if not needs_differentiable_backward(grad):
            return *ctx.scale_rows(tensors, grad, x), None, None
        gain = KnotGain(*tensors)
        grad_table = gain.compute_weights() @ (grad * x).sum(0)
        return grad * gain.to_dense(), grad_table, None, None
