"""The Triton kernel that applies many stages of dense blocks in one launch."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_geometric_product._compat import to_array
from torch_geometric_product.ops.block_matmul.blocks import Blocks, copy_to_device
from torch_geometric_product.ops.spmm._triton import (
    cdiv,
    get_alignment,
    locate_columns,
    next_power_of_2,
)

_BLOCK_NUMEL = 2048  # sums of one program
_MIN_ROWS = 16  # of one program; smaller blocks share a launch
_MAX_PROGRAMS = 1024  # more would slow each other down while they wait


def prepare_blocks(blocks: Blocks, device: torch.device) -> tuple[Tensor, ...]:
    """Return the tensors of ``blocks``, followed by ``by_stage`` and ``stages``.

    ``by_stage`` lists the blocks in the order of their stages. Each is followed by the
    numbers of blocks in all earlier stages, and in all later ones. ``stages`` has each
    stage's number of blocks and its largest size, and stays on the CPU.
    """
    weight, weight_ptr, node, node_ptr = map(to_array, blocks.flatten())
    order = blocks.stage.argsort(kind="stable")
    counts = np.bincount(blocks.stage)
    counts = counts[counts > 0]
    starts = counts.cumsum() - counts
    earlier = starts.repeat(counts)
    later = (len(order) - counts.cumsum()).repeat(counts)
    by_stage = np.column_stack([order, earlier, later])
    largest = np.maximum.reduceat(np.diff(node_ptr)[order], starts)
    arrays = weight, weight_ptr, node.astype(np.int64), node_ptr, by_stage
    stages = torch.from_numpy(np.column_stack([counts, largest]))
    return *(copy_to_device(array, device) for array in arrays), stages


def block_matmul(operands: tuple[Tensor, ...], x: Tensor, transpose: bool) -> Tensor:
    """Launch once for each run of stages whose blocks have a similar size."""
    weight, weight_ptr, node, node_ptr, by_stage, stages = operands
    outer_size, size, width = x.shape
    counts, largest = to_array(stages)[:: 1 if transpose else -1].T
    heights = 2 ** np.ceil(np.log2(largest.clip(_MIN_ROWS))).astype(int)
    starts = np.flatnonzero(np.diff(heights, prepend=0))
    runs = heights[starts], *(f.reduceat(counts, starts) for f in (np.add, np.maximum))
    z = x.clone()
    alignment = get_alignment(width)
    begin = 0
    with torch.cuda.device_of(z):
        for rows, block_count, max_parallel in np.stack(runs, 1).tolist():
            columns = next_power_of_2(outer_size * width, 1, cdiv(_BLOCK_NUMEL, rows))
            column_blocks = cdiv(outer_size * width, columns)
            block_matmul_kernel[(min(max_parallel * column_blocks, _MAX_PROGRAMS),)](
                z=z,
                weight=weight,
                weight_ptr=weight_ptr,
                node=node,
                node_ptr=node_ptr,
                by_stage=by_stage,
                counters=node.new_zeros(1 + column_blocks),
                count=len(by_stage),
                begin=begin,
                end=begin + block_count,
                outer_size=outer_size,
                size=size,
                width=width // alignment,
                TRANSPOSE=transpose,
                ALIGNMENT=alignment,
                ROWS=rows,
                COLUMNS=columns,
            )
            begin += block_count
    return z


@triton.jit(do_not_specialize=["count", "begin", "end", "outer_size", "size", "width"])
def block_matmul_kernel(
    z: tl.tensor,
    weight: tl.tensor,
    weight_ptr: tl.tensor,
    node: tl.tensor,
    node_ptr: tl.tensor,
    by_stage: tl.tensor,
    counters: tl.tensor,
    count: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    outer_size: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    TRANSPOSE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Apply blocks ``begin:end`` of all ``count`` in place, in the order they act.

    A job is one block on one block of columns. ``counters`` starts as zeros, and counts
    the started jobs, and then each column block's completed jobs. Jobs start in order
    and wait only for earlier ones, which are already running, so they cannot deadlock.
    """
    width = width.to(tl.int64) * ALIGNMENT
    column_blocks = tl.cdiv(outer_size * width, COLUMNS)
    i = tl.arange(0, ROWS)
    job = tl.atomic_add(counters, 1, sem="relaxed")
    while job < (end - begin) * column_blocks:
        step, column_block = begin + job // column_blocks, job % column_blocks
        record = by_stage + 3 * (step if TRANSPOSE else count - 1 - step)
        block, earlier = tl.load(record), tl.load(record + (1 if TRANSPOSE else 2))
        first, first_entry = tl.load(node_ptr + block), tl.load(weight_ptr + block)
        m = tl.load(node_ptr + block + 1) - first
        target = tl.load(node + first + i, i < m, 0)
        origin, column_mask = locate_columns(
            column_block, outer_size, size, width, COLUMNS
        )

        completed = counters + 1 + column_block
        while tl.atomic_add(completed, 0, sem="acquire") < earlier - begin:
            pass
        total = tl.zeros((ROWS, COLUMNS), weight.dtype.element_ty)
        for start in range(0, m, 8):
            for offset in tl.static_range(8):  # so that eight loads wait together
                j = tl.minimum(start + offset, m - 1)
                mask = tl.maximum(i, start + offset) < m
                entry = j * m + i if TRANSPOSE else i * m + j
                factor = tl.load(weight + first_entry + entry, mask, 0)
                source = z + tl.load(node + first + j) * width + origin
                row = tl.load(source, column_mask, 0, cache_modifier=".cg")
                total += factor[:, None] * row

        tl.debug_barrier()  # all threads must have read the rows before any writes one
        tl.store(
            z + target[:, None] * width + origin, total, (i < m)[:, None] & column_mask
        )
        tl.debug_barrier()
        tl.atomic_add(completed, 1, sem="release")
        job = tl.atomic_add(counters, 1, sem="relaxed")
