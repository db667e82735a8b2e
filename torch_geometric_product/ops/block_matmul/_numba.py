"""The numba kernel that applies a sequence of dense blocks to a signal in place."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product._jit import simd
from torch_geometric_product._jit.arrays import to_array
from torch_geometric_product._jit.compile import helper, kernel
from torch_geometric_product._jit.parallel import allocate, count_tasks, run_tasks

type Range = tuple[int, int]

_MAX_LANES = 32
_MAX_RUN = 256  # a power of 4
_MIN_COLUMNS = 16  # of one task; narrower tasks would share cache lines
_BUFFER_ROW_BYTES = 128  # in a contiguous copy of some columns
_BUFFER_VISITS = 16  # blocks on each row, from which such a copy saves time


class _BlockArrays(NamedTuple):
    weight: ndarray
    weight_ptr: ndarray
    node: ndarray
    node_ptr: ndarray


def block_matmul(operands: tuple[Tensor, ...], x: Tensor, transpose: bool) -> Tensor:
    """Samples and columns are independent, so each task takes a block of them."""
    outer_size, size, width = x.shape
    arrays = _BlockArrays(*map(to_array, operands[:4]))
    source = to_array(x).reshape(-1)
    out = allocate(source.size, source.dtype)
    scratch_size = _MAX_LANES * math.isqrt(len(arrays.weight))  # for the largest block
    task_count = count_tasks(outer_size * math.ceil(width / 16) * len(arrays.weight))
    sample_blocks = min(task_count, outer_size)
    column_blocks = max(min(task_count, torch.get_num_threads()) // sample_blocks, 1)
    block_width = math.ceil(width / column_blocks / _MIN_COLUMNS) * _MIN_COLUMNS

    # A buffer keeps wide rows in the cache, and pads narrow ones, which avoids masks.
    padded_width = min(block_width, math.ceil(width / 8) * 8)
    buffer_width = min(_BUFFER_ROW_BYTES // out.itemsize, padded_width)
    is_reused = len(arrays.node) > _BUFFER_VISITS * size
    uses_buffer = width != buffer_width and (is_reused or width < _MIN_COLUMNS)

    def run_block(index: int) -> None:
        j, i = divmod(index, sample_blocks)
        samples = i * outer_size // sample_blocks, (i + 1) * outer_size // sample_blocks
        columns = j * block_width, min((j + 1) * block_width, width)
        scratch = np.empty(scratch_size, out.dtype)
        buffer = allocate(uses_buffer * size * buffer_width, out.dtype)
        buffer.fill(0)
        signals = source, out, buffer, scratch
        _multiply_blocks(arrays, transpose, *signals, size, width, samples, columns)

    run_tasks(run_block, sample_blocks * math.ceil(width / block_width))
    return torch.from_numpy(out.reshape(x.shape))


@kernel
def _multiply_blocks(
    blocks: _BlockArrays,
    transpose: bool,
    x: ndarray,
    out: ndarray,
    buffer: ndarray,
    scratch: ndarray,
    size: int,
    width: int,
    samples: Range,
    columns: Range,
) -> None:
    """Compute a block of ``W x`` or ``Wᵀ x``, for ``x [samples, size, width]``.

    The blocks act on a copy of some columns in ``buffer``, or on ``out`` itself if
    ``buffer`` is empty.
    """
    narrow, wide = simd.zeros(x, 1), simd.zeros(x, 2)
    z, stride = (buffer, len(buffer) // size) if len(buffer) else (out, width)
    for sample in range(samples[0], samples[1]):
        for column in range(columns[0], columns[1], stride):
            origin = sample * size * width + column
            count = min(columns[1] - column, stride)
            start, padded = (0, (count + 7) & -8) if len(buffer) else (origin, count)
            _copy_rows(x, origin, width, z, start, stride, size, count)
            arguments = blocks, transpose, z, scratch, start, stride, padded
            if padded <= simd.lanes(narrow):
                _apply_blocks(narrow, *arguments)
            else:
                _apply_blocks(wide, *arguments)
            if len(buffer):
                _copy_rows(z, start, stride, out, origin, width, size, count)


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
        i, k = source_offset + row * source_stride, target_offset + row * target_stride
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
    block_count, lanes = node_ptr.size - 1, simd.lanes(zero)
    zero_tile = simd.load_tile(zero, z, origin, 0, 0, count)
    step = 0
    while step < block_count:
        block = step if transpose else block_count - 1 - step
        first, first_entry = simd.at(node_ptr, block), simd.at(weight_ptr, block)
        m = simd.at(node_ptr, block + 1) - first
        if m == 2:  # a Givens rotation, like most blocks of the default basis
            run = _count_pairs(blocks, block, transpose)
            _apply_pairs(zero, blocks, block, run, transpose, z, origin, width, count)
            step += run
            continue
        step += 1
        row_stride, column_stride = (1, m) if transpose else (m, 1)
        for j in range(0, count, lanes):
            start, remaining = origin + j, count - j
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
    run = _MAX_RUN
    while run > 1:
        start = block if forward else block + 1 - run
        if 0 <= start < len(blocks.node_ptr) - run and (
            blocks.node_ptr[start + run] - blocks.node_ptr[start] == 2 * run
            and blocks.weight_ptr[start + run] - blocks.weight_ptr[start] == 4 * run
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
    weight, node, lanes = blocks.weight, blocks.node, simd.lanes(zero)
    first, entry = simd.at(blocks.node_ptr, block), simd.at(blocks.weight_ptr, block)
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
        first, entry = first + 2 * direction, entry + 4 * direction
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
    a, b = rows[0] + column, rows[1] + column
    x, y = simd.load(zero, z, a, count), simd.load(zero, z, b, count)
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
