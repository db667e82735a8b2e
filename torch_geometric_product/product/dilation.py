"""Raises a shift to a power, where that is cheaper than repeated products."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._compat import (
    is_exporting,
    is_func_transform_active,
    is_tracing,
)
from torch_geometric_product.product.adjacency import (
    Adjacency,
    DenseAdjacency,
    SparseAdjacency,
)
from torch_geometric_product.product.normalization import Normalization

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_FILL_RATIO = 8  # of the entries of a cached power to those of the shift


def get_power(
    adjacency: Adjacency, normalization: Normalization, exponent: int, *, x: Tensor
) -> ops.Matrix | None:
    """Return the power of the shift, or ``None`` if products with x are cheaper."""
    dtype = ops.get_accumulator_dtype(x.dtype)

    def compute_power() -> ops.Matrix | None:
        if not isinstance(adjacency, SparseAdjacency):
            return _compute_dense_power(
                normalization.get_matrix(adjacency, x), exponent
            )
        power = _compute_path_power(adjacency, normalization, exponent, dtype=dtype)
        has_values = not (is_tracing() or is_func_transform_active() or x.is_meta)
        if power is None and adjacency.cache.is_persistent and has_values:
            shift = to_scipy(adjacency, normalization, dtype)
            return _compute_sparse_power(shift, exponent, x.device)
        return power

    if _are_dense_products_cheaper(adjacency, exponent, x):
        return None
    key = normalization, exponent, dtype, ops.get_backend(x).name
    return adjacency.cache.get_or_compute(key, compute_power)


def to_scipy(
    adjacency: SparseAdjacency, normalization: Normalization, dtype: torch.dtype
) -> csr_array:
    """Return the shift ``[target, source]`` of a constant adjacency."""
    from scipy.sparse import csr_array, diags_array  # slow to import

    value, diagonal = normalization.compute_entries(adjacency, dtype)
    index = torch.stack([adjacency.pattern.target, adjacency.pattern.source]).int()
    entries = value.numpy(force=True), index.numpy(force=True)
    shift = csr_array(entries, (adjacency.num_nodes, adjacency.num_nodes))
    if diagonal is not None:
        shift = shift + diags_array(diagonal.numpy(force=True))
    if normalization.is_transposed:
        return shift.T.tocsr()
    return shift


def _are_dense_products_cheaper(adjacency: Adjacency, exponent: int, x: Tensor) -> bool:
    """Compare the columns of both ways, for a matrix that changes in every call."""
    if type(adjacency) is not DenseAdjacency or adjacency.cache.is_persistent:
        return False
    if is_tracing():  # a comparison would restrict the batch size
        return False
    size = adjacency.num_nodes
    signal_columns = x.numel() / size / math.prod(adjacency.batch_shape)
    return (exponent - 1) * signal_columns < size * math.log2(exponent)


def _compute_dense_power(matrix: ops.Matrix, exponent: int) -> ops.Matrix | None:
    with ops.disable_autocast(matrix.value):  # the result may be cached
        if isinstance(matrix, ops.DenseMatrix):
            return ops.DenseMatrix(torch.linalg.matrix_power(matrix.value, exponent))
        assert isinstance(matrix, ops.LowRankMatrix)
        if not matrix.has_diagonal:
            return None
        left, right = matrix.value.unbind()
        core = torch.linalg.matrix_power(right.t() @ left, exponent - 1)
        return matrix._replace(value=torch.stack([left @ core, right]))


def _compute_path_power(
    adjacency: SparseAdjacency,
    normalization: Normalization,
    exponent: int,
    *,
    dtype: torch.dtype,
) -> ops.Matrix | None:
    """Return the power of a shift with a single diagonal, which has one too."""
    if adjacency.offsets is None or len(adjacency.offsets) != 1:
        return None
    value, diagonal = normalization.compute_entries(adjacency, dtype)
    if diagonal is not None:
        return None
    offset = adjacency.offsets[0]
    size = adjacency.num_nodes
    # A diagonal is indexed by each edge's lower node, and is zero past its end.
    base = adjacency.sum_at("source" if offset < 0 else "target", value)

    def multiply(left: Tensor, right: Tensor, left_exponent: int) -> Tensor:
        distance = abs(offset) * left_exponent
        return left * torch.nn.functional.pad(right, (0, distance))[distance:]

    power = base
    reached = 1
    for bit in f"{exponent:b}"[1:]:
        power = multiply(power, power, reached)
        reached *= 2
        if bit == "1":
            power = multiply(power, base, reached)
            reached += 1
    if normalization.is_transposed:
        offset = -offset
    offset *= exponent
    if is_exporting():  # this format holds for every length, however short
        return ops.BandedMatrix(power[None], (offset,))
    offset = max(-size, min(offset, size))
    row = torch.arange(size - abs(offset), device=value.device) + max(-offset, 0)
    fill_matrix = ops.plan_matrix(row, row + offset, size, offsets=(offset,))
    return fill_matrix(power[: row.size(0)])


def _compute_sparse_power(
    shift: csr_array, exponent: int, device: torch.device
) -> ops.Matrix | None:
    """Square repeatedly, unless the power has more entries than products read."""
    size = shift.shape[0]
    max_entry_count = min(exponent, _MAX_FILL_RATIO) * max(shift.nnz, size)
    power = shift
    for bit in f"{exponent:b}"[1:]:
        for right in [power, shift][: 1 + int(bit)]:
            product_count = np.diff(right.indptr)[power.indices].sum(dtype=np.int64)
            if product_count > _MAX_FILL_RATIO * max_entry_count:
                return None
            power = power @ right
            if power.nnz > max_entry_count:
                return None
    entries = power.tocoo()
    row, col = torch.from_numpy(np.stack(entries.coords)).to(device, torch.long)
    return ops.plan_matrix(row, col, size)(torch.from_numpy(entries.data).to(device))
