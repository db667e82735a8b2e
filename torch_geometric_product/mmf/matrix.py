"""Validates and normalizes the matrix to factorize."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch_geometric.lazy_loader import LazyLoader

from torch_geometric_product._array_graph.arcs import to_float_array
from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._compat import to_array
from torch_geometric_product._graph_io import is_sparse, read_matrix
from torch_geometric_product._validation import to_tensor, validate_edge_weight

if TYPE_CHECKING:
    from scipy import sparse
else:
    sparse = LazyLoader("sparse", globals(), "scipy.sparse")

type NumpyMatrix = ndarray | sparse.csr_array

MAX_ROWS = 10_000_000  # also the number of nodes of a wavelet basis
MAX_DENSE_ROWS = 2**15  # 8 GiB in float64
DENSE_SIZE = 512  # up to this size, a dense matrix is faster than any sparse one


EMPTY_CSR = CSR(np.empty(0, np.int64), np.empty(0, np.uint32), np.empty(0))


class NormalizedMatrix(NamedTuple):
    """The input is ``scale * (matrix + shift * I)``, plus a negligible skew part.

    Neither number changes the optimal rotations. Without them, A² could overflow or
    lose the off-diagonal entries to rounding.
    """

    matrix: NumpyMatrix  # symmetric, float64
    scale: float
    shift: float
    skew_norm: float  # Frobenius norm of the skew part, in the units of the input
    dtype: torch.dtype  # of the result


def normalize_matrix(value: object) -> NormalizedMatrix:
    matrix, dtype = _read_square_matrix(value)
    size = matrix.shape[0]
    magnitude = _get_magnitude(matrix)
    result_dtype = torch.promote_types(dtype, torch.float32)
    if magnitude * size > torch.finfo(result_dtype).max:
        raise ValueError(
            f"matrix has entries up to {magnitude:.3g}, so its factors could overflow "
            f"{result_dtype}; scale it down"
        )
    matrix = matrix / magnitude
    matrix *= 0.5
    skew_norm = _validate_skew_part(matrix - matrix.T, magnitude, dtype)
    matrix = matrix + matrix.T
    shift = float(matrix.trace()) / max(size, 1)
    if isinstance(matrix, ndarray):
        matrix.flat[:: size + 1] -= shift
    else:
        matrix -= shift * sparse.eye_array(size, format="csr")
    scale = _get_magnitude(matrix)
    matrix /= scale
    return NormalizedMatrix(
        matrix=matrix,
        scale=magnitude * scale,
        shift=shift / scale,
        skew_norm=skew_norm,
        dtype=result_dtype,
    )


def prefers_dense(size: int, nnz: int) -> bool:
    """Return whether a dense array suits a matrix with ``nnz`` entries best."""
    return size <= DENSE_SIZE or size * size <= (16 if size <= 4096 else 4) * nnz


def count_entries(matrix: NumpyMatrix) -> int:
    return int(np.count_nonzero(_get_values(matrix)))


def to_csr(matrix: NumpyMatrix) -> CSR:
    """Return the matrix with the index dtypes that the kernels are compiled for."""
    if not isinstance(matrix, ndarray):
        columns = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
        return CSR(matrix.indptr.astype(np.int64), columns, matrix.data)
    rows, columns = matrix.nonzero()
    row_ptr = rows.searchsorted(np.arange(len(matrix) + 1))
    return CSR(row_ptr, columns.astype(np.uint32), matrix[rows, columns])


def _read_square_matrix(matrix: object) -> tuple[NumpyMatrix, torch.dtype]:
    """Return a float64 matrix, dense or sparse by its entries, and the input dtype."""
    shape = tuple(getattr(matrix, "shape", ()))
    _validate_row_count(max(shape, default=0))
    is_array = isinstance(matrix, torch.Tensor | ndarray) and not is_sparse(matrix)
    if is_array and len(shape) == 2 and shape[0] == shape[1]:  # needs no edge list
        return _read_array(matrix, shape[0])
    edge_index, weight, n, _ = read_matrix(matrix, "matrix")
    _validate_row_count(n)
    if weight is None:
        weight = torch.ones(edge_index.size(1))
    values = to_float_array(weight).astype(float)
    row, col = to_array(edge_index.cpu())
    if prefers_dense(n, count_entries(values)):
        return np.bincount(row * n + col, values, n * n).reshape(n, n), weight.dtype
    return sparse.csr_array((values, (row, col)), shape=(n, n)), weight.dtype


def _read_array(array: object, n: int) -> tuple[NumpyMatrix, torch.dtype]:
    if n > MAX_DENSE_ROWS:
        raise ValueError(
            f"a dense matrix may have at most {MAX_DENSE_ROWS:,} rows, but matrix has "
            f"{n:,}; pass its large entries as a sparse matrix"
        )
    entries = to_tensor(array, "matrix").flatten()
    weight = validate_edge_weight(entries, n * n, "matrix")
    assert weight is not None
    result = to_float_array(weight).astype(float, copy=False).reshape(n, n)
    if not prefers_dense(n, count_entries(result)):
        result = sparse.csr_array(result)
    return result, weight.dtype


def _get_values(matrix: NumpyMatrix) -> ndarray:
    return matrix.ravel() if isinstance(matrix, ndarray) else matrix.data


def _get_magnitude(matrix: NumpyMatrix) -> float:
    return float(np.abs(_get_values(matrix)).max(initial=0.0)) or 1.0


def _validate_row_count(size: int) -> None:
    if size > MAX_ROWS:
        raise ValueError(
            f"matrix may have at most {MAX_ROWS:,} rows, but has {size:,}; "
            "factorize its components, or the factors of a product, separately"
        )


def _validate_skew_part(
    skew: NumpyMatrix, magnitude: float, dtype: torch.dtype
) -> float:
    """Return the norm of ``skew``, which must be rounding error of float32 at most."""
    difference = 2 * np.abs(_get_values(skew)).max(initial=0.0)
    if difference > max(1e-5, 2 * torch.finfo(dtype).eps):
        i, j = divmod(int(abs(skew).argmax()), skew.shape[0])
        raise ValueError(
            f"matrix must be symmetric, but its entries [{i}, {j}] and [{j}, {i}] "
            f"differ by {difference * magnitude:.3g}; pass (matrix + matrix.T) / 2"
        )
    return magnitude * float(np.linalg.norm(_get_values(skew)))
