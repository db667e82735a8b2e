"""The numba kernel that scales rows by a :class:`KnotGain`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product._compat import to_array
from torch_geometric_product._jit import simd
from torch_geometric_product._jit.compile import kernel
from torch_geometric_product._jit.parallel import allocate_tensor, run_tasks

_TASK_ROWS = 8192  # each task has its own sums, which also limits their rounding errors


def scale_rows(
    gain: Sequence[Tensor], x: Tensor, other: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return ``gain * x``, and the gradient of ``<other, gain * x>`` for the table."""
    table, position, scale = (to_array(tensor.contiguous()) for tensor in gain)
    batch_size, size, width = x.shape
    if (size, size, width) != (len(position), len(scale), table.shape[1]):
        raise ValueError(f"x has shape {list(x.shape)}, which does not fit the gain")
    source = to_array(x.contiguous()).reshape(-1)
    factor = source[:0]
    if other is not None:
        factor = to_array(other.contiguous()).reshape(-1)
    y = allocate_tensor(x, x.shape)
    out = to_array(y).reshape(-1)
    row_count = batch_size * size
    sums = np.zeros((math.ceil(row_count / _TASK_ROWS), *table.shape), table.dtype)

    def run_task(index: int) -> None:
        _scale_rows(
            gain=(table, position, scale),
            signals=(source, factor, out),
            sums=sums[index],
            rows=(index * _TASK_ROWS, min((index + 1) * _TASK_ROWS, row_count)),
        )

    run_tasks(run_task, len(sums))
    return y, torch.from_numpy(sums).sum(0)


@kernel
def _scale_rows(
    gain: tuple[ndarray, ndarray, ndarray],
    signals: tuple[ndarray, ndarray, ndarray],
    sums: ndarray,
    rows: tuple[int, int],
) -> None:
    """Take flat signals ``(x, other, out)``. ``sums`` is unused if other is empty."""
    table, position, scale = gain
    x, other, out = signals
    knot_count, width = table.shape
    zero = simd.zeros(x, 1)
    i = rows[0] % len(position)
    for row in range(rows[0], rows[1]):
        coordinate = simd.at(position, i) * (knot_count - 1)
        knot = int(min(coordinate, knot_count - 2)) if coordinate > 0 else 0
        upper = table.dtype.type((coordinate - knot) * simd.at(scale, i))
        lower = simd.at(scale, i) - upper
        for j in range(0, width, simd.lanes(zero)):
            count = width - j
            offset = row * width + j
            left = knot * width + j
            right = left + width
            value = simd.load(zero, x, offset, count)
            total = simd.add_scaled(zero, lower, simd.load(zero, table, left, count))
            total = simd.add_scaled(total, upper, simd.load(zero, table, right, count))
            simd.store(total * value, out, offset, count)
            if len(other):
                value = value * simd.load(zero, other, offset, count)
                for weight, start in ((lower, left), (upper, right)):
                    total = simd.load(zero, sums, start, count)
                    total = simd.add_scaled(total, weight, value)
                    simd.store(total, sums, start, count)
        i = i + 1 if i + 1 < len(position) else 0
