"""numba kernels for a CSR matrix and signals ``[outer_size, n, width]``."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._compat import to_array
from torch_geometric_product._jit import simd
from torch_geometric_product._jit.compile import helper, kernel
from torch_geometric_product._jit.parallel import count_tasks, run_tasks
from torch_geometric_product.ops.matrix import CSRMatrix, CSRPattern

type Range = tuple[int, int]

_COLUMN_BLOCK_BYTES = 2**22  # of all nodes together, so that they stay in the cache
_SMALL_SIGNAL = 2**13  # elements for which planning tasks would outlast the product
_SDDMM_COLUMNS = 1024  # summed at a time: this bounds cache misses and rounding errors


class Operands(NamedTuple):
    """The flat signals of ``out = scale * matrix @ x + add - sub``. Empty means 0."""

    x: ndarray
    add: ndarray
    sub: ndarray
    out: ndarray


def to_csr_arrays(pattern: CSRPattern, value: ndarray) -> CSR:
    ptr, col, value_index = pattern
    return CSR(ptr.numpy(), col.numpy(), value.take(value_index.numpy(), axis=0))


def to_flat_array(tensor: Tensor) -> ndarray:
    """Return a flat view of a contiguous tensor, and a copy of any other."""
    return to_array(tensor.contiguous()).ravel()


def build_csr(row: Tensor, col: Tensor, size: int) -> CSRPattern:
    ptr = np.zeros(size + 2, np.int32)
    sorted_col, value_index = (np.empty(row.numel(), np.int32) for _ in range(2))
    _sort_by_row(to_flat_array(row), to_flat_array(col), ptr, sorted_col, value_index)
    return CSRPattern(*map(torch.from_numpy, (ptr[:-1], sorted_col, value_index)))


@kernel
def _sort_by_row(
    row: ndarray, col: ndarray, ptr: ndarray, sorted_col: ndarray, value_index: ndarray
) -> None:
    """Run a stable counting sort. ``ptr`` has ``n + 2`` zeros; the last is scratch."""
    for k in range(row.size):
        if not (0 <= row[k] < ptr.size - 2 and 0 <= col[k] < ptr.size - 2):
            raise IndexError("an edge is out of range")
        ptr[row[k] + 2] += 1
    for i in range(2, ptr.size):
        ptr[i] += ptr[i - 1]
    for k in range(row.size):
        position = ptr[row[k] + 1]
        sorted_col[position] = col[k]
        value_index[position] = k
        ptr[row[k] + 1] = position + 1


def spmm(
    matrix: CSRMatrix,
    x: Tensor,
    out: Tensor,
    *,
    scale: float = 1,
    accumulate: bool = False,
    sub: Tensor | None = None,
) -> None:
    result = to_flat_array(out)
    operands = Operands(
        x=to_flat_array(x),
        add=result if accumulate else result[:0],
        sub=result[:0] if sub is None else to_flat_array(sub),
        out=result,
    )
    arrays = to_csr_arrays(matrix.pattern, to_flat_array(matrix.value))
    launch_spmm(arrays, scale, operands, x.size(2))


def launch_spmm(matrix: CSR, scale: float, operands: Operands, width: int) -> None:
    """Divide the signal into blocks of rows and columns, and run a task for each."""
    size = len(matrix.row_ptr) - 1
    row_count = operands.x.size // width
    if operands.x.size <= _SMALL_SIGNAL and len(matrix.col) <= _SMALL_SIGNAL:
        spmm_block(matrix, float(scale), operands, width, (0, row_count), (0, width), 0)
        return
    block_width = max(
        _COLUMN_BLOCK_BYTES // (size * operands.x.itemsize) // 64 * 64, 256
    )
    column_blocks = math.ceil(width / block_width)
    work = row_count * math.ceil(width / 16) * (4 + len(matrix.col) / size)
    row_blocks = min(math.ceil(count_tasks(work) / column_blocks), row_count)

    def run_block(index: int) -> None:
        j, i = divmod(index, row_blocks)
        rows = i * row_count // row_blocks, (i + 1) * row_count // row_blocks
        columns = j * block_width, min((j + 1) * block_width, width)
        spmm_block(matrix, float(scale), operands, width, rows, columns, 0)

    run_tasks(run_block, column_blocks * row_blocks)


@kernel
def spmm_block(
    matrix: CSR,
    scale: float,
    operands: Operands,
    width: int,
    rows: Range,
    columns: Range,
    first_row: int,
) -> None:
    """Compute a block of ``[outer_size * n, width]``, stored from ``first_row`` on."""
    one = simd.zeros(operands.x, 1)
    two = simd.zeros(operands.x, 2)
    four = simd.zeros(operands.x, 4)
    if width <= simd.lanes(one):
        _spmm_block(one, matrix, scale, operands, width, rows, columns, first_row)
    elif width < simd.lanes(four):
        _spmm_block(two, matrix, scale, operands, width, rows, columns, first_row)
    else:
        _spmm_block(four, matrix, scale, operands, width, rows, columns, first_row)


@helper
def _spmm_block(
    zero: simd.Vector,
    matrix: CSR,
    scale: float,
    operands: Operands,
    width: int,
    rows: Range,
    columns: Range,
    first_row: int,
) -> None:
    ptr, col, value = matrix
    x, add, sub, out = operands
    size = ptr.size - 1
    node = rows[0] % size
    for row in range(rows[0] - first_row, rows[1] - first_row):
        column = columns[0]
        while column < columns[1]:
            count = columns[1] - column
            source = (row - node) * width + column
            total = zero
            for k in range(simd.at(ptr, node), simd.at(ptr, node + 1)):
                neighbor = simd.load(zero, x, source + simd.at(col, k) * width, count)
                total = simd.add_scaled(total, simd.at(value, k), neighbor)
            target = row * width + column
            addend = simd.load(zero, add, target, count) if add.size else zero
            if sub.size:
                addend = addend - simd.load(zero, sub, target, count)
            simd.store(simd.add_scaled(addend, scale, total), out, target, count)
            column += simd.lanes(zero)
        node = node + 1 if node + 1 < size else 0


def sddmm(pattern: CSRPattern, left: Tensor, right: Tensor) -> Tensor:
    outer_size, size, width = left.shape
    ptr, col, value_index = (index.numpy() for index in pattern)
    signals = to_flat_array(left), to_flat_array(right)
    products = CSR(ptr, col, np.zeros(len(col), signals[0].dtype))
    count = min(count_tasks(outer_size * math.ceil(width / 16) * len(col)), size)

    def run_block(i: int) -> None:
        rows = i * size // count, (i + 1) * size // count
        _sddmm_block(products, *signals, width, rows)

    run_tasks(run_block, count)
    out = left.new_empty(len(col))
    to_array(out)[value_index] = products.value
    return out


@kernel
def _sddmm_block(
    out: CSR, left: ndarray, right: ndarray, width: int, rows: Range
) -> None:
    """Add ``<left[:, i], right[:, j]>`` to each entry (i, j) of ``rows``."""
    ptr, col, value = out
    zero = simd.zeros(left, 1)
    for origin in range(0, left.size, (ptr.size - 1) * width):
        for first in range(0, width, _SDDMM_COLUMNS):
            stop = min(first + _SDDMM_COLUMNS, width)
            for i in range(rows[0], rows[1]):
                for k in range(ptr[i], ptr[i + 1]):
                    u = origin + i * width
                    v = origin + simd.at(col, k) * width
                    total = zero
                    for j in range(first, stop, simd.lanes(zero)):
                        factor = simd.load(zero, left, u + j, stop - j)
                        total = total + factor * simd.load(zero, right, v + j, stop - j)
                    value[k] += simd.reduce_sum(total)
