"""Matrix products from standard torch operators, on ``[outer_size, n, width]``."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_geometric_product.ops.matrix import (
    BandedMatrix,
    COOMatrix,
    CSRMatrix,
    CSRPattern,
    DenseMatrix,
    LowRankMatrix,
    Matrix,
    get_accumulator_dtype,
)

type _PlainMatrix = DenseMatrix | LowRankMatrix | BandedMatrix | COOMatrix

_last_replications = WeakIdKeyDictionary()  # by the col of a pattern


def matmul(matrix: _PlainMatrix, x: Tensor) -> Tensor:
    """Return ``matrix @ x`` from out-of-place operators, which tracers can record."""
    if isinstance(matrix, DenseMatrix):
        value = matrix.value.to(x.dtype)
        if value.dim() == 2:
            return torch.einsum("ij,ojw->oiw", value, x)
        if value.dim() == 3:
            value = value.unsqueeze(1)
        by_step = x.unflatten(0, (value.size(0), -1, value.size(1)))
        return torch.einsum("btij,botjw->botiw", value, by_step).flatten(0, 2)
    if isinstance(matrix, LowRankMatrix):
        y = torch.bmm(*_project_low_rank(matrix, x))
        if matrix.has_diagonal:
            return y
        diagonal = (matrix.value[0] * matrix.value[1]).sum(1, keepdim=True)
        return y - diagonal.to(y.dtype) * x.to(y.dtype)
    if isinstance(matrix, BandedMatrix):
        parts = [
            _multiply_diagonal(matrix.value[d, :, None], offset, x)
            for d, offset in enumerate(matrix.offsets)
        ]
        return sum(parts[1:], parts[0]).to(x.dtype)
    messages = matrix.value[:, None] * x.index_select(1, matrix.col)
    index = matrix.row[None, :, None].expand_as(messages)
    return messages.new_zeros(x.shape).scatter_add(1, index, messages).to(x.dtype)


def _multiply_diagonal(value: Tensor, offset: int, x: Tensor) -> Tensor:
    """Pad before slicing, so that a trace holds for lengths below the offset too."""
    if offset >= 0:
        return value * torch.nn.functional.pad(x, (0, 0, 0, offset))[:, offset:]
    return torch.nn.functional.pad(value * x, (0, 0, -offset, 0))[:, :offset]


def spmm(
    matrix: Matrix,
    x: Tensor,
    out: Tensor,
    *,
    scale: float = 1,
    accumulate: bool = False,
    sub: Tensor | None = None,
) -> None:
    """Compute ``out = scale * matrix @ x + beta * addend`` with no temporary signal."""
    update = _Update(out, scale, addend=out, beta=int(accumulate))
    if sub is not None and accumulate:
        out.sub_(sub)
    elif sub is not None:
        update = _Update(out, scale, addend=sub, beta=-1)
    elif not accumulate and out.is_mps:  # its baddbmm reads the addend even at beta=0
        out.zero_()
    if isinstance(matrix, CSRMatrix) and needs_determinism(x):
        matrix = matrix.to_coo()
    _KERNELS[type(matrix)](matrix, x, update)


class _Update(NamedTuple):
    """``out = scale * product + beta * addend``, where ``beta=1`` adds out itself."""

    out: Tensor
    scale: float
    addend: Tensor
    beta: int

    def write_addend(self) -> Tensor:
        """Return ``out``, holding ``beta * addend``."""
        if self.beta == 0:
            self.out.zero_()
        elif self.beta == -1:
            torch.neg(self.addend, out=self.out)
        return self.out

    def multiply_batches(self, left: Tensor, right: Tensor) -> None:
        out, scale, addend, beta = self
        torch.baddbmm(addend, left, right, beta=beta, alpha=scale, out=out)


def needs_determinism(x: Tensor) -> bool:
    """torch calls an algorithm of cuSPARSE that is not deterministic."""
    return x.is_cuda and torch.are_deterministic_algorithms_enabled()


def _multiply_dense(matrix: DenseMatrix, x: Tensor, update: _Update) -> None:
    outer_size, size, _ = x.shape
    if _is_batched_product(matrix, x):
        value = matrix.value.to(x.dtype)
        if value.dim() == 3:  # repeat each sample's matrix for its fibers
            value = value[:, None].expand(-1, outer_size // len(value), -1, -1)
            value = value.flatten(0, 1)
        update.multiply_batches(value.expand(outer_size, size, size), x)
    elif matrix.value.dim() == 2:
        _multiply_transposed(matrix, x, update)
    else:
        update.write_addend().add_(matmul(matrix, x), alpha=update.scale)


def _multiply_low_rank(matrix: LowRankMatrix, x: Tensor, update: _Update) -> None:
    left, coefficients = _project_low_rank(matrix, x)
    update.multiply_batches(left, coefficients.to(x.dtype))  # autocast may lower them


def _multiply_csr(matrix: CSRMatrix, x: Tensor, update: _Update) -> None:
    outer_size, _, width = x.shape
    if not _is_replication_cheap(matrix.pattern, x):
        _multiply_transposed(matrix, x, update)
        return
    pattern = _replicate_pattern(matrix.pattern, outer_size)
    value = matrix.value.to(x.dtype).index_select(0, pattern.value_index)
    out, scale, addend, beta = update
    addend, x, out = (z.view(-1, width) for z in (addend, x, out))
    replicated = _to_torch_csr(pattern, value)
    torch.addmm(addend, replicated, x, beta=beta, alpha=scale, out=out)


def _multiply_coo(matrix: COOMatrix, x: Tensor, update: _Update) -> None:
    if x.dtype != matrix.value.dtype:  # the sum needs the precision of the values
        update.write_addend().add_(matmul(matrix, x), alpha=update.scale)
        return
    messages = x.index_select(1, matrix.col).mul_(matrix.value[:, None])
    update.write_addend().index_add_(1, matrix.row, messages, alpha=update.scale)


def _project_low_rank(matrix: LowRankMatrix, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``U`` and ``Vᵀ x`` for each ``x[i]``, where the matrix is ``U Vᵀ``."""
    u, v = matrix.value.to(x.dtype).unbind()
    if matrix.is_transposed:
        u, v = v, u
    return u.expand(x.size(0), -1, -1), v.t().expand(x.size(0), -1, -1) @ x


def _multiply_banded(matrix: BandedMatrix, x: Tensor, update: _Update) -> None:
    outer_size, _, width = x.shape
    out, scale, _, beta = update
    if beta:
        update.write_addend()
    for d, (value, rows, cols) in enumerate(_list_diagonals(matrix)):
        value = value.to(x.dtype)
        if x.is_cpu and outer_size > 1 and width < 256:  # vectorizes across the nodes
            value = value.expand(-1, width).contiguous()
        if beta or d:
            out[:, rows].addcmul_(value, x[:, cols], value=scale)
            continue
        if scale != 1:
            value = scale * value
        torch.mul(x[:, cols], value, out=out[:, rows])
        other_rows = slice(rows.stop, None) if rows.start == 0 else slice(rows.start)
        out[:, other_rows].zero_()


def _is_batched_product(matrix: DenseMatrix, x: Tensor) -> bool:
    """Return whether to multiply each ``x[i]`` separately, without copying x."""
    outer_size, size, width = x.shape
    if matrix.value.dim() == 3:
        return matrix.value.size(0) == outer_size or size <= width
    # A CPU packs the matrix again for each product, which a narrow one cannot amortize.
    return not (x.is_cpu and outer_size > 1 and size >= 512 and width < 128)


def _is_replication_cheap(pattern: CSRPattern, x: Tensor) -> bool:
    """Return whether a copy of the entries for each ``x[i]`` is cheaper than two
    transposed copies of ``x``."""
    outer_size, size, width = x.shape
    entry_count = pattern.col.size(0)
    fits_int32 = outer_size * max(entry_count, size) < 2**31
    return outer_size == 1 or (entry_count <= 2 * size * width and fits_int32)


def _multiply_transposed(matrix: Matrix, x: Tensor, update: _Update) -> None:
    by_node = x.transpose(0, 1).contiguous()[None]
    product = torch.empty_like(by_node)
    spmm(matrix, by_node.flatten(2), product.flatten(2))
    update.write_addend().add_(product[0].transpose(0, 1), alpha=update.scale)


_KERNELS: dict[type, Callable[[Any, Tensor, _Update], None]] = {
    BandedMatrix: _multiply_banded,
    COOMatrix: _multiply_coo,
    CSRMatrix: _multiply_csr,
    DenseMatrix: _multiply_dense,
    LowRankMatrix: _multiply_low_rank,
}


def sddmm(pattern: CSRPattern, left: Tensor, right: Tensor) -> Tensor:
    dtype = get_accumulator_dtype(left.dtype)
    total = left.new_zeros(pattern.col.size(0), dtype=dtype)
    if _is_replication_cheap(pattern, left):
        pattern = _replicate_pattern(pattern, left.size(0))
        left, right = (z.flatten(0, 1).to(dtype) for z in (left, right))
    else:
        left, right = (z.transpose(0, 1).flatten(1).to(dtype) for z in (left, right))
    mask = _to_torch_csr(pattern, left.new_zeros(pattern.col.size(0)))
    products = torch.sparse.sampled_addmm(mask, left, right.t())
    return total.index_add_(0, pattern.value_index, products.values())


def compute_value_gradient(matrix: _PlainMatrix, left: Tensor, right: Tensor) -> Tensor:
    """Return the gradient of ``<left, matrix @ right>`` for ``matrix.value``."""
    if isinstance(matrix, BandedMatrix):
        gradient = torch.zeros_like(matrix.value)
        for row, (value, rows, cols) in zip(
            gradient, _list_diagonals(matrix), strict=True
        ):
            products = left[:, rows] * right[:, cols]
            row[: len(value)] = products.sum((0, 2), dtype=row.dtype)
        return gradient
    if isinstance(matrix, LowRankMatrix):
        if matrix.is_transposed:
            left, right = right, left
        u, v = matrix.value.to(left.dtype).mT[:, None].expand(-1, len(left), -1, -1)
        pairs = (left, torch.bmm(v, right)), (right, torch.bmm(u, left))
        parts = [(z @ other.mT).sum(0, dtype=matrix.value.dtype) for z, other in pairs]
        return torch.stack(parts)
    if isinstance(matrix, COOMatrix):
        products = left.index_select(1, matrix.row) * right.index_select(1, matrix.col)
        return products.sum((0, 2), dtype=matrix.value.dtype)
    _, size, width = left.shape
    count = matrix.value.numel() // size**2
    if size <= width:  # a matrix for each left[i] is no larger than two copies
        parts = torch.bmm(left, right.mT).unflatten(0, (count, -1))
        return parts.sum(1, dtype=matrix.value.dtype).view_as(matrix.value)
    left, right = (
        z.unflatten(0, (count, -1)).transpose(1, 2).flatten(2) for z in (left, right)
    )
    gradient = left[0] @ right[0].t() if count == 1 else left @ right.mT
    return gradient.to(matrix.value.dtype).view_as(matrix.value)


def build_csr(row: Tensor, col: Tensor, size: int) -> CSRPattern:
    row, order = row.int().sort(stable=True)
    nodes = torch.arange(size + 1, dtype=torch.int32, device=row.device)
    ptr = torch.searchsorted(row, nodes, out_int32=True)
    return CSRPattern(ptr, col.index_select(0, order).int(), order.int())


def _list_diagonals(matrix: BandedMatrix) -> Iterator[tuple[Tensor, slice, slice]]:
    """Yield each diagonal's values ``[length, 1]``, rows and columns."""
    size = matrix.value.size(1)
    for d, offset in enumerate(matrix.offsets):
        length = size - abs(offset)
        first_row = max(-offset, 0)
        first_col = max(offset, 0)
        yield (
            matrix.value[d, :length, None],
            slice(first_row, first_row + length),
            slice(first_col, first_col + length),
        )


def _replicate_pattern(pattern: CSRPattern, count: int) -> CSRPattern:
    """Return the block-diagonal pattern of ``count`` copies, with shared values."""
    ptr, col, value_index = pattern
    size = ptr.size(0) - 1
    if count == 1:
        return pattern
    replicated = _last_replications.get(col)
    if replicated is None or replicated.ptr.size(0) != count * size + 1:
        copies = torch.arange(count + 1, dtype=ptr.dtype, device=ptr.device)[:, None]
        _last_replications[col] = replicated = CSRPattern(
            ptr[:-1].add(copies, alpha=col.size(0)).view(-1)[: count * size + 1],
            col.add(copies[:-1], alpha=size).view(-1),
            value_index.repeat(count),
        )
    return replicated


def _to_torch_csr(pattern: CSRPattern, value: Tensor) -> Tensor:
    """``value`` is in the order of the pattern's entries."""
    ptr, col, _ = pattern
    _consume_beta_warning()
    shape = (ptr.size(0) - 1,) * 2
    return torch.sparse_csr_tensor(ptr, col, value, shape, check_invariants=False)


@functools.cache
def _consume_beta_warning() -> None:
    """torch warns once that CSR tensors are in beta, which users cannot act on."""
    with warnings.catch_warnings(action="ignore"):
        torch.eye(1, device="cpu").to_sparse_csr()
