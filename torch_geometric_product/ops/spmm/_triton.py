"""Triton kernels for a CSR matrix and signals ``[outer_size, n, width]``.

Offsets are int64, and sums have the dtype of the matrix's values. Launch sizes follow
from shapes alone, so no call waits for the device.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_geometric_product.ops.matrix import (
    CSRMatrix,
    CSRPattern,
    get_accumulator_dtype,
)

_BLOCK_NUMEL = 2048  # elements of one program: 16 for each of its threads
_SDDMM_STEPS = 16


def spmm(
    matrix: CSRMatrix,
    x: Tensor,
    out: Tensor,
    *,
    scale: float = 1,
    accumulate: bool = False,
    sub: Tensor | None = None,
) -> None:
    outer_size, size, width = x.shape
    rows, columns = _choose_block_shape(outer_size * width)
    alignment = get_alignment(width)
    with torch.cuda.device_of(x):
        spmm_kernel[(cdiv(size, rows) * cdiv(outer_size * width, columns),)](
            x=x,
            add=out if accumulate else None,
            sub=sub,
            out=out,
            value=matrix.value.contiguous(),
            **matrix.pattern._asdict(),
            outer_size=outer_size,
            size=size,
            width=width // alignment,
            SCALE=float(scale),
            ALIGNMENT=alignment,
            ROWS=rows,
            COLUMNS=columns,
        )


@triton.jit(do_not_specialize=["outer_size", "size", "width"])
def spmm_kernel(
    x: tl.tensor,
    add: tl.tensor,
    sub: tl.tensor,
    out: tl.tensor,
    value: tl.tensor,
    ptr: tl.tensor,
    col: tl.tensor,
    value_index: tl.tensor,
    outer_size: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    SCALE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute ``out = SCALE * matrix @ x + add - sub`` on one block."""
    # Consecutive programs share their columns, so their operands are in the cache.
    program = tl.program_id(0)
    row_blocks = tl.cdiv(size, ROWS)
    node = ((program % row_blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    width = width.to(tl.int64) * ALIGNMENT
    column_block = (program // row_blocks).to(tl.int64)
    origin, column_mask = locate_columns(column_block, outer_size, size, width, COLUMNS)
    entry = tl.load(ptr + node, node < size, 0)
    end = tl.load(ptr + node + 1, node < size, 0)

    offset = node * width + origin
    mask = (node < size) & column_mask
    total = tl.zeros((ROWS, COLUMNS), value.dtype.element_ty)
    if add is not None:
        total += tl.load(add + offset, mask, 0).to(total.dtype)
    if sub is not None:
        total -= tl.load(sub + offset, mask, 0).to(total.dtype)
    for _ in range(tl.max(end - entry)):
        row_mask = entry < end
        source = tl.load(col + entry, row_mask, 0)
        weight = tl.load(value + tl.load(value_index + entry, row_mask, 0), row_mask, 0)
        neighbor = tl.load(x + source * width + origin, row_mask & column_mask, 0)
        total += SCALE * weight * neighbor.to(total.dtype)
        entry += 1
    tl.store(out + offset, total.to(out.dtype.element_ty), mask)


def sddmm(pattern: CSRPattern, left: Tensor, right: Tensor) -> Tensor:
    outer_size, size, width = left.shape
    entry_count = len(pattern.col)
    length = outer_size * width
    entries, columns = _choose_block_shape(length)
    steps = next_power_of_2(cdiv(length, columns), 1, _SDDMM_STEPS)
    # Partial sums, unlike atomic additions, give the same result in every run.
    shape = cdiv(length, columns * steps), entry_count
    partial_sums = left.new_empty(shape, dtype=get_accumulator_dtype(left.dtype))
    with torch.cuda.device_of(left):
        sddmm_kernel[(cdiv(entry_count, entries) * len(partial_sums),)](
            left=left,
            right=right,
            row=torch.repeat_interleave(pattern.ptr.diff(), output_size=entry_count),
            col=pattern.col,
            value_index=pattern.value_index,
            partial_sums=partial_sums,
            entry_count=entry_count,
            length=length,
            size=size,
            width=width,
            ENTRIES=entries,
            COLUMNS=columns,
            STEPS=steps,
        )
    return partial_sums.sum(0)


@triton.jit(do_not_specialize=["entry_count", "size"])
def sddmm_kernel(
    left: tl.tensor,
    right: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    value_index: tl.tensor,
    partial_sums: tl.tensor,
    entry_count: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Compute one partial sum of ``<left[:, i], right[:, j]>`` for a few entries."""
    program = tl.program_id(0).to(tl.int64)
    entry_blocks = tl.cdiv(entry_count, ENTRIES)
    entry = program % entry_blocks * ENTRIES + tl.arange(0, ENTRIES)
    part = program // entry_blocks
    entry_mask = entry < entry_count
    i = tl.load(row + entry, entry_mask, 0).to(tl.int64)[:, None]
    j = tl.load(col + entry, entry_mask, 0).to(tl.int64)[:, None]

    total = tl.zeros((ENTRIES, COLUMNS), partial_sums.dtype.element_ty)
    for step in range(STEPS):
        d = ((part * STEPS + step) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        start = d // width * size * width + d % width
        mask = entry_mask[:, None] & (d < length)
        u = tl.load(left + start + i * width, mask, 0).to(total.dtype)
        total += u * tl.load(right + start + j * width, mask, 0).to(total.dtype)
    offset = part * entry_count + tl.load(value_index + entry, entry_mask, 0)
    tl.store(partial_sums + offset, tl.sum(total, 1), entry_mask)


@triton.jit
def locate_columns(
    block: tl.tensor,
    outer_size: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """View a signal as ``[n, outer_size * width]``, and return the offsets and the
    mask of a block of columns in row 0."""
    column = (block * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return column // width * size * width + column % width, column < outer_size * width


def _choose_block_shape(width: int) -> tuple[int, int]:
    columns = next_power_of_2(width, 1, 512)
    return _BLOCK_NUMEL // columns, columns


def get_alignment(width: int) -> int:
    """Return the unit in which kernels take a width.

    The unit lets them load whole vectors without a compilation for each width.
    """
    return math.gcd(width, 8)


# Triton's own versions of these two functions take as long as a small kernel.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(size: int, minimum: int, maximum: int) -> int:
    return min(max(1 << (size - 1).bit_length(), minimum), maximum)
