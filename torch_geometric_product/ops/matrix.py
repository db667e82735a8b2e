"""The storage formats of a square matrix, each a record of tensors, and their choice.

torch's own sparse tensors support neither ``deepcopy`` nor ``fullgraph=True``. In every
format ``value`` is the only floating-point field, and ``t()`` copies nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_geometric_product._compat import is_func_transform_active, is_tracing
from torch_geometric_product._validation import MAX_MATRIX_ENTRIES
from torch_geometric_product.ops.backend import Backend, get_backend
from torch_geometric_product.ops.library import register_operator

MAX_DIAGONALS = 4
"""The most off-diagonals of a banded matrix. An undirected cycle has four."""


class DenseMatrix(NamedTuple):
    """``value`` is ``[n, n]``, ``[batch, n, n]`` or ``[batch, steps, n, n]``.

    The steps are those of the dimension before the one that the matrix acts on.
    """

    value: Tensor

    def t(self) -> DenseMatrix:
        return DenseMatrix(self.value.mT)


class LowRankMatrix(NamedTuple):
    """``value[0] @ value[1].t()``, or its transpose, for ``value [2, n, rank]``.

    Without ``has_diagonal``, its diagonal is zero.
    """

    value: Tensor
    is_transposed: bool = False
    has_diagonal: bool = True

    def t(self) -> LowRankMatrix:
        return self._replace(is_transposed=not self.is_transposed)


class BandedMatrix(NamedTuple):
    """``value[d, :n - abs(offsets[d])]`` is ``torch.diagonal(matrix, offsets[d])``."""

    value: Tensor
    offsets: tuple[int, ...]

    def t(self) -> BandedMatrix:
        return BandedMatrix(self.value, tuple(-offset for offset in self.offsets))


class CSRPattern(NamedTuple):
    """The positions of a sparse matrix's entries, sorted by row, as int32 tensors.

    Row i has the entries ``ptr[i]:ptr[i + 1]``. Entry k is in column ``col[k]``, and
    has the value ``value[value_index[k]]``. Duplicate entries add up.
    """

    ptr: Tensor
    col: Tensor
    value_index: Tensor


class CSRMatrix(NamedTuple):
    """The values in any order, and the patterns of the matrix and of its transpose."""

    value: Tensor
    pattern: CSRPattern
    transposed_pattern: CSRPattern

    def t(self) -> CSRMatrix:
        return CSRMatrix(self.value, self.transposed_pattern, self.pattern)

    def flatten(self) -> tuple[Tensor, ...]:
        """Return the tensors, since a torch operator cannot take a nested record."""
        return self.value, *self.pattern, *self.transposed_pattern

    @staticmethod
    def unflatten(value: Tensor, *indices: Tensor) -> CSRMatrix:
        return CSRMatrix(value, CSRPattern(*indices[:3]), CSRPattern(*indices[3:]))

    def to_coo(self) -> COOMatrix:
        ptr, col, value_index = (index.long() for index in self.pattern)
        # Each entry's row is the number of rows that end at or before it.
        ends = col.new_zeros(col.size(0) + 1).index_add(
            0, ptr[1:], torch.ones_like(ptr[1:])
        )
        row, col = (z.scatter(0, value_index, z) for z in (ends[:-1].cumsum(0), col))
        return COOMatrix(self.value, row, col)


class COOMatrix(NamedTuple):
    """Unsorted entries: the sparse format of traced programs, and of rare devices."""

    value: Tensor
    row: Tensor
    col: Tensor

    def t(self) -> COOMatrix:
        return COOMatrix(self.value, self.col, self.row)


type Matrix = DenseMatrix | LowRankMatrix | BandedMatrix | CSRMatrix | COOMatrix


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of sums, and of a matrix's values, for signals of ``dtype``."""
    if dtype == torch.float64:
        return dtype
    return torch.float32


def plan_matrix(
    row: Tensor,
    col: Tensor,
    size: int,
    *,
    offsets: tuple[int, ...] | None = None,
    allow_dense: bool = False,
    is_temporary: bool = False,
) -> Callable[[Tensor], Matrix]:
    """Choose a format for the entries ``(row, col)``, without reading their values.

    Args:
        row: The row of each entry.
        col: The column of each entry.
        size: The number of rows.
        offsets: The sorted distinct values of ``col - row``, if there are only a few.
        allow_dense: Whether a NaN in one node may reach nodes that are not adjacent.
        is_temporary: Whether the entries serve one call, which would not amortize
            sorting them on a GPU.

    Returns:
        A differentiable function from the entries' values to the matrix.
    """
    if max(size, row.size(0)) > MAX_MATRIX_ENTRIES:
        raise ValueError(
            f"a factor has {size:,} nodes and {row.size(0):,} edges, above the limit "
            f"of {MAX_MATRIX_ENTRIES:,}; use a smaller batch, or a ProductGraph"
        )
    backend = get_backend(row)
    # A directed path stays banded, so that not even a NaN travels backward in time.
    is_one_sided = offsets and (max(offsets) <= 0 or min(offsets) >= 0)
    if allow_dense and not is_one_sided and _is_dense_faster(backend, row, size):
        index = row * size + col
        return lambda value: DenseMatrix(_scatter(value, index, (size, size)))
    if backend.name != "torch":
        return _plan_csr(row, col, size)
    if offsets:
        diagonal = sum((col - row > k for k in offsets), torch.zeros_like(row))
        index = diagonal * size + row.minimum(col)
        shape = len(offsets), size
        return lambda value: BandedMatrix(_scatter(value, index, shape), offsets)
    return _plan_portable(row, col, size, is_temporary=is_temporary)


def _plan_portable(
    row: Tensor, col: Tensor, size: int, *, is_temporary: bool
) -> Callable[[Tensor], Matrix]:
    # torch's CSR tensors exist on few devices, and hold at most size² entries.
    has_csr = row.is_cpu or (row.is_cuda and not is_temporary)
    if is_tracing() or not has_csr or row.size(0) > size**2:
        return lambda value: COOMatrix(value, row, col)
    if row.is_cpu:
        return _plan_csr(row, col, size)
    # cuSPARSE guarantees nothing for duplicate entries.
    keys, entry_ids = (row * size + col).unique(return_inverse=True)
    if keys.size(0) == row.size(0):
        return _plan_csr(row, col, size)
    fill_matrix = _plan_csr(keys // size, keys % size, size)
    return lambda value: fill_matrix(_scatter(value, entry_ids, keys.shape))


def _plan_csr(row: Tensor, col: Tensor, size: int) -> Callable[[Tensor], Matrix]:
    build_csr: Callable[..., tuple[Tensor, ...]] = get_backend(row).build_csr
    if is_tracing() or is_func_transform_active():
        build_csr = _build_csr
    pattern = CSRPattern(*build_csr(row, col, size))
    transposed_pattern = CSRPattern(*build_csr(col, row, size))
    return lambda value: CSRMatrix(value, pattern, transposed_pattern)


def _is_dense_faster(backend: Backend, row: Tensor, size: int) -> bool:
    """Compare the costs of one output: ``size`` dense or ``degree`` sparse products."""
    degree = row.size(0) / size
    if backend.name != "torch":
        return 64 <= size <= 4 * degree
    if row.is_cpu:
        return size <= 16 + 4 * degree
    return size <= 192 + 16 * degree


def _scatter(value: Tensor, index: Tensor, shape: tuple[int, ...]) -> Tensor:
    return value.new_zeros(math.prod(shape)).scatter_add(0, index, value).view(shape)


def _allocate_pattern(row: Tensor, _: Tensor, size: int) -> tuple[Tensor, ...]:
    sizes = size + 1, row.size(0), row.size(0)
    return tuple(row.new_empty(length, dtype=torch.int32) for length in sizes)


@register_operator(_allocate_pattern)
def _build_csr(row: Tensor, col: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    return tuple(get_backend(row).build_csr(row, col, size))  # type: ignore[return-value]
