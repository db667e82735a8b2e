"""Triton kernels for the channel projection of :class:`BasisTerms`.

The kernels view the terms as one matrix ``[row_count, terms * channels]`` without
copying them. float64 is left to torch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_geometric_product.ops.polynomial_filter import _torch
from torch_geometric_product.ops.polynomial_filter.schedule import BasisTerms
from torch_geometric_product.ops.spmm._triton import cdiv, next_power_of_2

_PROJECT_ROWS = 128
_GRAM_ROWS = 32
_GRAM_PROGRAMS = 512  # a few for each multiprocessor


def _get_precision() -> str:
    """Follow torch's setting. Three TF32 products make one of float32 accuracy."""
    if torch.version.hip:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def pack_terms(terms: BasisTerms) -> BasisTerms:
    return _torch.pack_terms(terms) if terms.first.dtype == torch.float64 else terms


def project_channels(
    terms: BasisTerms, weight: Tensor, bias: Tensor | None, out: BasisTerms
) -> None:
    if weight.dtype == torch.float64:
        _torch.project_channels(terms, weight, bias, out)
        return
    sources, targets, in_channels, out_channels = weight.shape
    row_count = terms.first.numel() // in_channels
    columns = next_power_of_2(targets * out_channels, 16, 64)
    grid = (cdiv(row_count, _PROJECT_ROWS) * cdiv(targets * out_channels, columns),)
    with torch.cuda.device_of(weight):
        project_kernel[grid](
            first=terms.first,
            rest=terms.rest,
            weight=weight.transpose(1, 2).contiguous(),
            bias=bias if bias is None else bias.contiguous(),
            out_first=out.first,
            out_rest=out.rest,
            row_count=row_count,
            SOURCES=sources,
            TARGETS=targets,
            IN=in_channels,
            OUT=out_channels,
            ROWS=_PROJECT_ROWS,
            INNER=next_power_of_2(sources * in_channels, 16, 32),
            COLUMNS=columns,
            PRECISION=_get_precision(),
        )


@triton.jit(do_not_specialize=["row_count"])
def project_kernel(
    first: tl.tensor,
    rest: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out_first: tl.tensor,
    out_rest: tl.tensor,
    row_count: tl.tensor,
    SOURCES: tl.constexpr,
    TARGETS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    ROWS: tl.constexpr,
    INNER: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Multiply the terms by ``weight [SOURCES * IN, TARGETS * OUT]``."""
    program = tl.program_id(0).to(tl.int64)
    column_blocks = tl.cdiv(TARGETS * OUT, COLUMNS)
    row = program // column_blocks * ROWS + tl.arange(0, ROWS)
    j = program % column_blocks * COLUMNS + tl.arange(0, COLUMNS)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, SOURCES * IN, INNER):
        i = start + tl.arange(0, INNER).to(tl.int64)
        pointers, mask = _locate_block(first, rest, row, i, row_count, SOURCES, IN)
        weight_mask = (i[:, None] < SOURCES * IN) & (j[None, :] < TARGETS * OUT)
        block = tl.load(weight + i[:, None] * (TARGETS * OUT) + j, weight_mask, 0)
        total = tl.dot(tl.load(pointers, mask, 0), block, total, PRECISION)

    if bias is not None:
        total += tl.load(bias + j, j < OUT, 0).to(tl.float32)[None, :]
    pointers, mask = _locate_block(out_first, out_rest, row, j, row_count, TARGETS, OUT)
    tl.store(pointers, total.to(out_first.dtype.element_ty), mask)


def gram(left: BasisTerms, right: BasisTerms) -> Tensor:
    if left.first.dtype == torch.float64:
        return _torch.gram(left, right)
    in_channels = left.first.size(-1)
    out_channels = right.first.size(-1)
    sources = len(left.rest) + 1
    targets = len(right.rest) + 1
    height = sources * in_channels
    width = targets * out_channels
    block_height, block_width = (next_power_of_2(n, 16, 64) for n in (height, width))
    block_count = cdiv(height, block_height) * cdiv(width, block_width)
    row_count = left.first.numel() // in_channels
    step_count = max(cdiv(row_count, _GRAM_ROWS * cdiv(_GRAM_PROGRAMS, block_count)), 1)
    # Partial sums, unlike atomic additions, give the same result in every run.
    shape = cdiv(row_count, _GRAM_ROWS * step_count), height, width
    partial_sums = left.first.new_empty(shape, dtype=torch.float32)
    with torch.cuda.device_of(partial_sums):
        gram_kernel[(block_count, len(partial_sums))](
            left_first=left.first,
            left_rest=left.rest,
            right_first=right.first,
            right_rest=right.rest,
            partial_sums=partial_sums,
            row_count=row_count,
            step_count=step_count,
            SOURCES=sources,
            TARGETS=targets,
            IN=in_channels,
            OUT=out_channels,
            ROWS=_GRAM_ROWS,
            HEIGHT=block_height,
            WIDTH=block_width,
            PRECISION=_get_precision(),
        )
    return partial_sums.sum(0)


@triton.jit(do_not_specialize=["row_count", "step_count"])
def gram_kernel(
    left_first: tl.tensor,
    left_rest: tl.tensor,
    right_first: tl.tensor,
    right_rest: tl.tensor,
    partial_sums: tl.tensor,
    row_count: tl.tensor,
    step_count: tl.tensor,
    SOURCES: tl.constexpr,
    TARGETS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Compute a block of ``leftᵀ @ right`` over ``step_count * ROWS`` rows."""
    program = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1).to(tl.int64)
    column_blocks = tl.cdiv(TARGETS * OUT, WIDTH)
    i = program // column_blocks * HEIGHT + tl.arange(0, HEIGHT)
    j = program % column_blocks * WIDTH + tl.arange(0, WIDTH)

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(step_count):
        row = (part * step_count + step) * ROWS + tl.arange(0, ROWS)
        u, u_mask = _locate_block(left_first, left_rest, row, i, row_count, SOURCES, IN)
        v, v_mask = _locate_block(
            right_first, right_rest, row, j, row_count, TARGETS, OUT
        )
        transposed = tl.trans(tl.load(u, u_mask, 0))
        total = tl.dot(transposed, tl.load(v, v_mask, 0), total, PRECISION)

    offset = (part * SOURCES * IN + i[:, None]) * (TARGETS * OUT) + j[None, :]
    mask = (i[:, None] < SOURCES * IN) & (j[None, :] < TARGETS * OUT)
    tl.store(partial_sums + offset, total, mask)


@triton.jit
def _locate_block(
    first: tl.tensor,
    rest: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    row_count: tl.tensor,
    TERMS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers and the mask of a block of the terms."""
    term = column // CHANNELS
    offset = row[:, None] * CHANNELS + (column % CHANNELS)[None, :]
    mask = (row[:, None] < row_count) & (term < TERMS)[None, :]
    # Selecting between the two pointers would hide their alignment from the compiler.
    itemsize: tl.constexpr = first.dtype.element_ty.primitive_bitwidth // 8
    gap = (rest.to(tl.int64) - first.to(tl.int64)) // itemsize
    gap = tl.multiple_of(gap, 16 // itemsize)
    start = (term > 0) * (gap + (term - 1) * row_count * CHANNELS)
    return first + start[None, :] + offset, mask
