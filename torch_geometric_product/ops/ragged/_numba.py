"""The numba kernel. Its backward pass is the same traversal, of the transposed edges.

Each task owns whole samples, and thus their rows, nodes and edges.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product._jit import simd
from torch_geometric_product._jit.compile import helper, kernel
from torch_geometric_product._jit.parallel import count_tasks, run_tasks
from torch_geometric_product._jit.simd_math import where_greater
from torch_geometric_product.ops.spmm._numba import to_flat_array


class Indices(NamedTuple):
    """The fields of a ``RaggedLayout`` and of a ``CSRPattern``."""

    row_ptr: ndarray
    stride: ndarray
    node: ndarray
    ptr: ndarray
    col: ndarray
    value_index: ndarray


class Operands(NamedTuple):
    """The flat inputs and outputs, of which the absent ones are empty."""

    signal: ndarray
    x: ndarray
    value: ndarray
    root: ndarray
    out: ndarray
    value_grad: ndarray
    root_grad: ndarray


def run_aggregation(
    signal: Tensor,
    index_tensors: Sequence[Tensor],
    *,
    x: Tensor | None,
    value: Tensor,
    root: Tensor | None,
) -> list[Tensor]:
    indices = Indices(*map(to_flat_array, index_tensors))
    if signal.size(1) != len(indices.node) or len(value) != len(indices.col):
        raise ValueError(
            f"the batch has {len(indices.node):,} rows and {len(indices.col):,} factor "
            f"edges, but got {signal.size(1):,} rows and {len(value):,} edge values"
        )
    outputs = [signal.new_empty(signal.shape)]
    if x is not None:
        outputs += [z.new_zeros(z.shape) for z in (value, root) if z is not None]
    absent = signal.new_empty(0)
    tensors = [signal, x, value, root, *outputs, None, None][: len(Operands._fields)]
    operands = Operands(*(to_flat_array(absent if z is None else z) for z in tensors))
    task_count = min(count_tasks(2 * signal.numel()), torch.get_num_threads())
    first_rows = np.arange(task_count + 1) * signal.size(1) // task_count
    bounds = indices.row_ptr.searchsorted(first_rows).tolist()

    def run_task(i: int) -> None:
        aggregate_samples(indices, operands, signal.size(2), bounds[i], bounds[i + 1])

    if signal.numel():
        run_tasks(run_task, task_count)
    return outputs


@kernel
def aggregate_samples(
    indices: Indices, operands: Operands, channels: int, start: int, stop: int
) -> None:
    """Visit the rows of the samples from ``start`` to ``stop``, in memory order."""
    row_ptr = indices.row_ptr
    lanes = simd.lanes(simd.zeros(operands.signal, 4))
    for first_row in range(0, operands.signal.size // channels, row_ptr[-1]):
        for row in range(row_ptr[start], row_ptr[stop]):
            node = simd.at(indices.node, row)
            offset = (first_row + row) * channels
            for column in range(0, channels, lanes):
                _aggregate_block(indices, operands, channels, node, offset, column)


@helper(forceinline=True)
def _aggregate_block(
    indices: Indices,
    operands: Operands,
    channels: int,
    node: int,
    offset: int,
    column: int,
) -> None:
    """Compute one vector of the row that starts at ``offset``."""
    signal, x, value, root, out, value_grad, root_grad = operands
    count = channels - column
    target = offset + column
    step = simd.at(indices.stride, node) * channels
    zero = total = own = simd.zeros(signal, 4)
    if x.size:
        own = simd.load(zero, x, target, count)
    if root.size:
        center = simd.load(zero, signal, target, count)
        total = center * simd.load(zero, root, node * channels + column, count)
        if x.size:
            _accumulate(center * own, root_grad, node * channels + column, count)
    for k in range(simd.at(indices.ptr, node), simd.at(indices.ptr, node + 1)):
        source = target + (simd.at(indices.col, k) - node) * step
        edge = simd.at(indices.value_index, k) * channels + column
        neighbor = simd.load(zero, signal, source, count)
        entry = simd.load(zero, value, edge, count)
        if not root.size:
            total += entry * neighbor
            if x.size:
                _accumulate(own * neighbor, value_grad, edge, count)
        elif x.size:
            message_grad = where_greater(own + entry, zero, neighbor, zero)
            total += message_grad
            _accumulate(message_grad, value_grad, edge, count)
        else:
            total += where_greater(zero, neighbor + entry, zero, neighbor + entry)
    simd.store(total, out, target, count)


@helper(forceinline=True)
def _accumulate(vector: simd.Vector, array: ndarray, offset: int, count: int) -> None:
    simd.store(simd.load(vector, array, offset, count) + vector, array, offset, count)
