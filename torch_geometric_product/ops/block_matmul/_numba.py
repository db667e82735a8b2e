"""The numba kernel that applies a sequence of dense blocks to a signal in place."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product._compat import to_array
from torch_geometric_product._jit import simd
from torch_geometric_product._jit.compile import helper, kernel
from torch_geometric_product._jit.parallel import (
    allocate,
    allocate_tensor,
    count_tasks,
    run_tasks,
)

type Range = tuple[int, int]
type _BlockArrays = tuple[ndarray, ndarray, ndarray, ndarray]  # of Blocks.flatten

_MAX_LANES = 32
_MAX_RUN = 256  # a power of 4
_MIN_COLUMNS = 16  # of one task; narrower tasks would share cache lines
_BUFFER_ROW_BYTES = 128  # in a contiguous copy of some columns
_BUFFER_VISITS = 16  # blocks on each row, from which such a copy saves time


class _Task(NamedTuple):
    """Samples, graphs and columns are independent. Graphs have rows and blocks."""

    samples: Range
    rows: Range
    blocks: Range
    columns: Range


def block_matmul(operands: tuple[Tensor, ...], x: Tensor, transpose: bool) -> Tensor:
    weight, weight_ptr, node, node_ptr, bounds = map(to_array, operands[:5])
    _, size, width = x.shape
    source = to_array(x).reshape(-1)
    y = allocate_tensor(x, x.shape)
    out = to_array(y).reshape(-1)
    tasks = _list_tasks(x.shape, bounds, len(weight))

    # A buffer keeps wide rows in the cache, and pads narrow ones, which avoids masks.
    padded_width = math.ceil(tasks[0].columns[1] / 8) * 8
    buffer_width = min(_BUFFER_ROW_BYTES // out.itemsize, padded_width)
    is_reused = len(node) > _BUFFER_VISITS * size
    if width == buffer_width or not (is_reused or width < _MIN_COLUMNS):
        buffer_width = 0

    def run_task(index: int) -> None:
        samples, rows, (first, end), columns = tasks[index]
        span = slice(first, end + 1)
        buffer = allocate((rows[1] - rows[0]) * buffer_width, out.dtype)
        buffer.fill(0)
        scratch = np.empty(_MAX_LANES * math.isqrt(len(weight)), out.dtype)
        _multiply_blocks(
            (weight, weight_ptr[span], node, node_ptr[span]),
            transpose,
            (source, out, buffer, scratch),
            (size, width),
            (samples, rows, columns),
        )

    run_tasks(run_task, len(tasks))
    return y


def _list_tasks(shape: torch.Size, bounds: ndarray, entry_count: int) -> list[_Task]:
    """Split the samples, then the graphs, and the columns only for idle threads."""
    outer_size, size, width = shape
    task_count = count_tasks(outer_size * math.ceil(width / 8) * entry_count)
    if task_count == 1:
        return [_Task((0, outer_size), (0, size), (0, int(bounds[1, -1])), (0, width))]
    samples = _split_evenly(outer_size, task_count)
    graphs = _split_evenly(bounds.shape[1] - 1, task_count // len(samples))
    thread_count = min(task_count, torch.get_num_threads())
    column_groups = _split_evenly(
        math.ceil(width / _MIN_COLUMNS), thread_count // (len(samples) * len(graphs))
    )
    row_ptr, block_ptr = bounds.tolist()
    return [
        _Task(
            samples=sample_range,
            rows=(row_ptr[first], row_ptr[end]),
            blocks=(block_ptr[first], block_ptr[end]),
            columns=(left * _MIN_COLUMNS, min(right * _MIN_COLUMNS, width)),
        )
        for left, right in column_groups
        for sample_range in samples
        for first, end in graphs
    ]


def _split_evenly(size: int, count: int) -> list[Range]:
    count = max(min(count, size), 1)
    return list(itertools.pairwise(i * size // count for i in range(count + 1)))


@kernel
def _multiply_blocks(
    blocks: _BlockArrays,
    transpose: bool,
    signals: tuple[ndarray, ndarray, ndarray, ndarray],
    shape: tuple[int, int],
    ranges: tuple[Range, Range, Range],
) -> None:
    """Compute a part of ``W x`` or ``Wᵀ x``, for a flat ``x [samples, *shape]``.

    The blocks act on a copy of some columns in ``buffer``, or on ``out`` itself if
    ``buffer`` is empty.
    """
    x, out, buffer, scratch = signals
    size, width = shape
    samples, rows, columns = ranges
    row_count = rows[1] - rows[0]
    narrow = simd.zeros(x, 1)
    wide = simd.zeros(x, 2)
    z = buffer if len(buffer) else out
    stride = len(buffer) // row_count if len(buffer) else width
    for sample in range(samples[0], samples[1]):
        for column in range(columns[0], columns[1], stride):
            origin = (sample * size + rows[0]) * width + column
            count = min(columns[1] - column, stride)
            start = origin
            padded = count
            if len(buffer):
                start = 0
                padded = (count + 7) & -8
            _copy_rows(x, origin, width, z, start, stride, row_count, count)
            offset = start - rows[0] * stride  # of row 0, which z may not hold
            arguments = blocks, transpose, z, scratch, offset, stride, padded
            if padded <= simd.lanes(narrow):
                _apply_blocks(narrow, *arguments)
            else:
                _apply_blocks(wide, *arguments)
            if len(buffer):
                _copy_rows(z, start, stride, out, origin, width, row_count, count)


@helper
def _copy_rows(
    source: ndarray,
    source_offset: int,
    source_stride: int,
    target: ndarray,
    target_offset: int,
    target_stride: int,
    row_count: int,
    count: int,
) -> None:
    zero = simd.zeros(source, 1)
    for row in range(row_count):
        i = source_offset + row * source_stride
        k = target_offset + row * target_stride
        simd.prefetch(source, i + 8 * source_stride)
        for j in range(0, count, simd.lanes(zero)):
            vector = simd.load(zero, source, i + j, count - j)
            simd.store(vector, target, k + j, count - j)


@helper
def _apply_blocks(
    zero: simd.Vector,
    blocks: _BlockArrays,
    transpose: bool,
    z: ndarray,
    scratch: ndarray,
    origin: int,
    width: int,
    count: int,
) -> None:
    weight, weight_ptr, node, node_ptr = blocks
    block_count = node_ptr.size - 1
    lanes = simd.lanes(zero)
    zero_tile = simd.load_tile(zero, z, 0, 0, 0, count)
    step = 0
    while step < block_count:
        block = step if transpose else block_count - 1 - step
        first = simd.at(node_ptr, block)
        first_entry = simd.at(weight_ptr, block)
        m = simd.at(node_ptr, block + 1) - first
        if m == 2:  # a Givens rotation, like most blocks of the default basis
            run = _count_pairs(blocks, block, transpose)
            _apply_pairs(zero, blocks, block, run, transpose, z, origin, width, count)
            step += run
            continue
        step += 1
        row_stride, column_stride = (1, m) if transpose else (m, 1)
        for j in range(0, count, lanes):
            start = origin + j
            remaining = count - j
            if m <= simd.TILE_ROWS:  # all sums fit in registers
                tile = zero_tile
                for d in range(m):
                    offset = start + simd.at(node, first + d) * width
                    row = simd.load(zero, z, offset, remaining)
                    entry = first_entry + d * column_stride
                    tile = simd.add_outer(tile, weight, entry, row_stride, m, row)
                _store_rows(tile, m, z, start, node, first, width, remaining)
                continue
            for d in range(m):
                offset = start + simd.at(node, first + d) * width
                row = simd.load(zero, z, offset, remaining)
                simd.store(row, scratch, d * lanes, lanes)
            for i in range(0, m, simd.TILE_ROWS):
                tile = zero_tile
                for d in range(m):
                    row = simd.load(zero, scratch, d * lanes, lanes)
                    entry = first_entry + i * row_stride + d * column_stride
                    tile = simd.add_outer(tile, weight, entry, row_stride, m - i, row)
                _store_rows(tile, m - i, z, start, node, first + i, width, remaining)


@helper(forceinline=True)
def _count_pairs(blocks: _BlockArrays, block: int, forward: bool) -> int:
    """Return the length of a run of 2 × 2 blocks that starts at ``block``.

    Only if all their sizes are 2 can r blocks have 2r rows and 4r entries.
    """
    _, weight_ptr, _, node_ptr = blocks
    run = _MAX_RUN
    while run > 1:
        start = block if forward else block + 1 - run
        if 0 <= start < len(node_ptr) - run and (
            node_ptr[start + run] - node_ptr[start] == 2 * run
            and weight_ptr[start + run] - weight_ptr[start] == 4 * run
        ):
            break
        run //= 4
    return run


@helper(forceinline=True)
def _apply_pairs(
    zero: simd.Vector,
    blocks: _BlockArrays,
    block: int,
    run: int,
    transpose: bool,
    z: ndarray,
    origin: int,
    width: int,
    count: int,
) -> None:
    """Apply a ``run`` of 2 × 2 blocks, without reading their offsets."""
    weight, weight_ptr, node, node_ptr = blocks
    lanes = simd.lanes(zero)
    first = simd.at(node_ptr, block)
    entry = simd.at(weight_ptr, block)
    direction, upper, lower = (1, 2, 1) if transpose else (-1, 1, 2)
    for _ in range(run):
        rows = (
            origin + simd.at(node, first) * width,
            origin + simd.at(node, first + 1) * width,
        )
        entries = (
            simd.at(weight, entry),
            simd.at(weight, entry + upper),
            simd.at(weight, entry + lower),
            simd.at(weight, entry + 3),
        )
        first += 2 * direction
        entry += 4 * direction
        if count == lanes:  # the usual counts are unrolled, and need no masks
            _apply_pair(zero, entries, z, rows, 0, lanes)
        elif count == 2 * lanes:
            _apply_pair(zero, entries, z, rows, 0, lanes)
            _apply_pair(zero, entries, z, rows, lanes, lanes)
        else:
            for j in range(0, count, lanes):
                _apply_pair(zero, entries, z, rows, j, count - j)


@helper(forceinline=True)
def _apply_pair(
    zero: simd.Vector,
    entries: tuple[float, ...],
    z: ndarray,
    rows: tuple[int, int],
    column: int,
    count: int,
) -> None:
    """Multiply one vector of each of two ``rows`` by a row-major 2 × 2 block."""
    a = rows[0] + column
    b = rows[1] + column
    x = simd.load(zero, z, a, count)
    y = simd.load(zero, z, b, count)
    new_x = simd.add_scaled(simd.add_scaled(zero, entries[0], x), entries[1], y)
    new_y = simd.add_scaled(simd.add_scaled(zero, entries[2], x), entries[3], y)
    simd.store(new_x, z, a, count)
    simd.store(new_y, z, b, count)


@helper(inline="always")
def _store_rows(
    tile: tuple[simd.Vector, ...],
    row_count: int,
    z: ndarray,
    start: int,
    node: ndarray,
    first: int,
    width: int,
    count: int,
) -> None:
    for r in range(simd.TILE_ROWS):
        if r < row_count:
            simd.store(tile[r], z, start + simd.at(node, first + r) * width, count)
