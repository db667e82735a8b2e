"""Moves a signal's rows between the nodes of a subgraph and the cells of its grid."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.lazy_loader import LazyLoader

from torch_geometric_product import ops
from torch_geometric_product._compat import (
    is_func_transform_active,
    is_tracing,
    is_vectorized_gradient,
)

_kernels = LazyLoader(
    "_kernels", globals(), "torch_geometric_product._array_graph._kernels"
)
_parallel = LazyLoader("_parallel", globals(), "torch_geometric_product._jit.parallel")

_MIN_KERNEL_NUMEL = 2**16  # below this, torch's operators have less overhead


def gather_rows(x: Tensor, position: Tensor) -> Tensor:
    """Return ``x[..., position, :]``, for distinct positions."""
    if _can_use_kernel(x):
        return _MoveRows.apply(x, position, x.size(-2), False)
    return x.index_select(-2, position)


def scatter_rows(x: Tensor, position: Tensor, cell_count: int) -> Tensor:
    """Return ``[..., cell_count, C]``, which is x at ``position`` and else zero."""
    if _can_use_kernel(x):
        return _MoveRows.apply(x, position, cell_count, True)
    zeros = x.new_zeros(*x.shape[:-2], cell_count, x.size(-1))
    return zeros.index_copy_(-2, position, x)


def _can_use_kernel(x: Tensor) -> bool:
    return (
        not is_tracing()
        and x.numel() >= _MIN_KERNEL_NUMEL
        and type(x) is Tensor
        and x.dtype in (torch.float32, torch.float64)
        and not (is_func_transform_active() or is_vectorized_gradient(x))
        and ops.get_backend(x).name == "numba"
    )


class _MoveRows(torch.autograd.Function):
    """Writes each output row once. torch's CPU scatter is several times slower."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, position: Tensor, cell_count: int, is_scatter: bool
    ) -> Tensor:
        ctx.position, ctx.cell_count, ctx.is_scatter = position, cell_count, is_scatter
        index = position.numpy()
        if is_scatter:
            index = np.full(cell_count, -1)
            index[position.numpy()] = np.arange(len(position))
        source = x.detach().contiguous().view(-1, *x.shape[-2:]).numpy()
        shape = *x.shape[:-2], len(index), x.size(-1)
        out = _parallel.allocate(math.prod(shape), source.dtype)
        row_count, task_count = len(source) * len(index), torch.get_num_threads()

        def run_task(i: int) -> None:
            start, end = (k * row_count // task_count for k in (i, i + 1))
            _kernels.copy_rows(source, index, out.reshape(row_count, -1), start, end)

        _parallel.run_tasks(run_task, task_count)
        return torch.from_numpy(out.reshape(shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_scatter:
            return gather_rows(grad, ctx.position), None, None, None
        return scatter_rows(grad, ctx.position, ctx.cell_count), None, None, None
