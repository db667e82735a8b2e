"""Matrix products from standard torch operators, on ``[outer_size, n, width]``."""

import functools
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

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
    addend, beta = (out, int(accumulate)) if accumulate or sub is None else (sub, -1)
    if accumulate and sub is not None:
        out.sub_(sub)
    outer_size, size, width = x.shape
    if isinstance(matrix, BandedMatrix):
        _multiply_banded(matrix, x, out, scale, addend, beta)
    elif isinstance(matrix, DenseMatrix) and _is_batched_product(matrix, x):
        value = matrix.value.to(x.dtype)
        if value.dim() == 3:  # repeat each sample's matrix for its fibers
            value = value[:, None].expand(-1, outer_size // len(value), -1, -1)
            value = value.flatten(0, 1)
        value = value.expand(outer_size, size, size)
        torch.baddbmm(addend, value, x, beta=beta, alpha=scale, out=out)
    elif isinstance(matrix, LowRankMatrix):
        u, coefficients = _project_low_rank(matrix, x)
        coefficients = coefficients.to(x.dtype)  # autocast may have lowered it
        torch.baddbmm(addend, u, coefficients, beta=beta, alpha=scale, out=out)
    elif isinstance(matrix, CSRMatrix) and _is_replication_cheap(matrix, x):
        value = matrix.value.to(x.dtype).index_select(0, matrix.pattern.value_index)
        replicated = _to_torch_csr(matrix.pattern, value, outer_size)
        addend, x, out = (z.view(-1, width) for z in (addend, x, out))
        torch.addmm(addend, replicated, x, beta=beta, alpha=scale, out=out)
    else:
        is_shared = isinstance(matrix, CSRMatrix) or (
            isinstance(matrix, DenseMatrix) and matrix.value.dim() == 2
        )
        product = _multiply_transposed(matrix, x) if is_shared else matmul(matrix, x)  # type: ignore[arg-type]
        if not accumulate:
            out.zero_() if sub is None else torch.neg(sub, out=out)
        out.add_(product, alpha=scale)


def _project_low_rank(matrix: LowRankMatrix, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``U`` and ``Vᵀ x`` for each ``x[i]``, where the matrix is ``U Vᵀ``."""
    u, v = matrix.value.to(x.dtype).unbind()[:: -1 if matrix.is_transposed else 1]
    return u.expand(x.size(0), -1, -1), v.t().expand(x.size(0), -1, -1) @ x


def _multiply_banded(
    matrix: BandedMatrix,
    x: Tensor,
    out: Tensor,
    scale: float,
    addend: Tensor,
    beta: int,
) -> None:
    outer_size, size, width = x.shape
    if beta == -1:
        torch.neg(addend, out=out)
    for d, (value, rows, cols) in enumerate(_list_diagonals(matrix)):
        value = value.to(x.dtype)
        if x.is_cpu and outer_size > 1 and width < 256:  # vectorizes across the nodes
            value = value.expand(-1, width).contiguous()
        if beta or d:
            out[:, rows].addcmul_(value, x[:, cols], value=scale)
        else:
            torch.mul(
                x[:, cols], value if scale == 1 else scale * value, out=out[:, rows]
            )
            others = slice(rows.stop, size) if rows.start == 0 else slice(rows.start)
            out[:, others].zero_()


def _is_batched_product(matrix: DenseMatrix, x: Tensor) -> bool:
    """Return whether to multiply each ``x[i]`` separately, without copying x."""
    outer_size, size, width = x.shape
    if matrix.value.dim() == 3:
        return matrix.value.size(0) == outer_size or size <= width
    # A CPU packs the matrix again for each product, which a narrow one cannot amortize.
    return not (x.is_cpu and outer_size > 1 and size >= 512 and width < 128)


def _is_replication_cheap(matrix: CSRMatrix, x: Tensor) -> bool:
    """Return whether a copy of the entries for each ``x[i]`` is cheaper than two
    transposed copies of ``x``."""
    outer_size, size, width = x.shape
    entry_count = matrix.value.size(0)
    fits_int32 = outer_size * max(entry_count, size) < 2**31
    return outer_size == 1 or (entry_count <= 2 * size * width and fits_int32)


def _multiply_transposed(matrix: Matrix, x: Tensor) -> Tensor:
    by_node = x.transpose(0, 1).contiguous()[None]
    out = torch.empty_like(by_node)
    spmm(matrix, by_node.flatten(2), out.flatten(2))
    return out[0].transpose(0, 1)


def sddmm(pattern: CSRPattern, left: Tensor, right: Tensor) -> Tensor:
    dtype = get_accumulator_dtype(left.dtype)
    left, right = (z.transpose(0, 1).flatten(1).to(dtype) for z in (left, right))
    zeros = left.new_zeros(pattern.col.size(0))
    products = torch.sparse.sampled_addmm(
        _to_torch_csr(pattern, zeros), left, right.t()
    )
    return zeros.index_copy(0, pattern.value_index.long(), products.values())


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
        left, right = (right, left) if matrix.is_transposed else (left, right)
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
        first_row, first_col = max(-offset, 0), max(offset, 0)
        yield (
            matrix.value[d, :length, None],
            slice(first_row, first_row + length),
            slice(first_col, first_col + length),
        )


def _to_torch_csr(pattern: CSRPattern, value: Tensor, count: int = 1) -> Tensor:
    """Return a block-diagonal matrix of ``count`` copies. ``value`` is in CSR order."""
    ptr, col, size = pattern.ptr, pattern.col, pattern.ptr.size(0) - 1
    if count > 1:
        copies = torch.arange(count + 1, dtype=ptr.dtype, device=ptr.device)[:, None]
        ptr = ptr[:-1].add(copies, alpha=col.size(0)).view(-1)[: count * size + 1]
        col, value = col.add(copies[:-1], alpha=size).view(-1), value.repeat(count)
    _consume_beta_warning()
    shape = (count * size,) * 2
    return torch.sparse_csr_tensor(ptr, col, value, shape, check_invariants=False)


@functools.cache
def _consume_beta_warning() -> None:
    """torch warns once that CSR tensors are in beta, which users cannot act on."""
    with warnings.catch_warnings(action="ignore"):
        torch.eye(1, device="cpu").to_sparse_csr()
