"""Reads adjacency matrices. Each format is one entry of ``_MATRIX_FORMATS``."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from torch_geometric_product._compat import get_uncoalesced_indices
from torch_geometric_product._graph_io.edges import Edges, is_from_package
from torch_geometric_product._validation import (
    to_tensor,
    validate_edge_index,
    validate_edge_weight,
)

if TYPE_CHECKING:
    import scipy.sparse

type Matrix = (
    Tensor | np.ndarray | SparseTensor | scipy.sparse.sparray | scipy.sparse.spmatrix
)
type MatrixEntries = tuple[Tensor, Any]
"""Indices ``[2, E]`` in row-major order, and values ``[E, ...]`` or ``None``."""

_BLOCK_LAYOUTS = torch.sparse_bsr, torch.sparse_bsc


def get_tensor(value: object) -> Tensor | None:
    return value if isinstance(value, Tensor) else None


class MatrixFormat(NamedTuple):
    matches: Callable[[Any], bool]
    read_entries: Callable[[Any, str], MatrixEntries]  # from the matrix and its name
    # The order that edge attributes follow, if the format has one.
    get_stored_index: Callable[[Any], Tensor] | None = None
    get_shape: Callable[[Any], Sequence[int]] = np.shape
    get_value_tensor: Callable[[Any], Tensor | None] = get_tensor


def read_matrix(matrix: Matrix, name: str = "matrix") -> Edges:
    """Read ``matrix[source, target]`` in row-major order.

    A sparse matrix gives its stored entries, and a dense one its non-zero entries.
    """
    index, values, size = read_entries(matrix, name)
    return Edges(index, validate_edge_weight(values, index.size(1), name), size)


def read_entries(
    matrix: Matrix, name: str, allow_features: bool = False
) -> tuple[Tensor, Tensor | None, int]:
    """Return the :data:`MatrixEntries` of a square matrix, and its number of rows."""
    matrix_format = get_matrix_format(matrix, name)
    shape = list(matrix_format.get_shape(matrix))
    if len(shape) < 2 or shape[0] != shape[1] or (shape[2:] and not allow_features):
        raise ValueError(
            f"{name} must be a square matrix, but has shape {shape}; if it is an "
            "edge_index, wrap it as Data(edge_index=..., num_nodes=...)"
        )
    index, values = matrix_format.read_entries(matrix, name)
    return validate_edge_index(index, shape[0])[0], values, shape[0]


def get_matrix_format(matrix: object, name: str) -> MatrixFormat:
    for matrix_format in _MATRIX_FORMATS:
        if matrix_format.matches(matrix):
            return matrix_format
    raise TypeError(
        f"{name} must be a tensor, a NumPy or SciPy matrix or a SparseTensor, but is a "
        f"{type(matrix).__name__}"
    )


def is_matrix(value: object) -> bool:
    return any(matrix_format.matches(value) for matrix_format in _MATRIX_FORMATS)


def is_sparse(value: object) -> bool:
    """Return whether PyG would treat ``value`` as a transposed adjacency matrix."""
    if isinstance(value, Tensor):
        return value.layout != torch.strided
    return isinstance(value, SparseTensor)


def _read_dense(matrix: Tensor | np.ndarray, name: str) -> MatrixEntries:
    tensor = to_tensor(matrix, name)
    mask = tensor.ne(0)
    if mask.dim() > 2:
        mask = mask.flatten(2).any(2)
    return mask.nonzero().t(), tensor[mask]


def _read_torch_sparse(matrix: Tensor, name: str = "") -> MatrixEntries:
    entries = matrix.to_sparse_coo().coalesce()
    if matrix.layout in _BLOCK_LAYOUTS:
        return _drop_padding(entries.indices(), entries.values())
    return entries.indices(), entries.values()


def _read_sparse_tensor(matrix: SparseTensor, name: str = "") -> MatrixEntries:
    *index, values = matrix.coo()
    return torch.stack(index), values


def _read_scipy(matrix: Any, name: str) -> MatrixEntries:
    rows = matrix.tocsr(copy=True)
    rows.sum_duplicates()
    index = torch.from_numpy(np.stack(rows.tocoo(copy=False).coords))
    values = to_tensor(rows.data, name)
    if matrix.format == "bsr":
        return _drop_padding(index, values)
    return index, values


def _drop_padding(index: Tensor, values: Tensor) -> MatrixEntries:
    """Remove the zeros of a block format, which only fill its blocks."""
    return index[:, values != 0], values[values != 0]


# The first format that matches is used.
_MATRIX_FORMATS = [
    MatrixFormat(
        matches=lambda matrix: isinstance(matrix, SparseTensor),
        read_entries=_read_sparse_tensor,
        get_stored_index=lambda matrix: _read_sparse_tensor(matrix)[0],
        get_shape=lambda matrix: matrix.sizes(),
        get_value_tensor=lambda matrix: matrix.storage.value(),
    ),
    MatrixFormat(
        matches=lambda matrix: is_sparse(matrix) and matrix.layout in _BLOCK_LAYOUTS,
        read_entries=_read_torch_sparse,
        get_stored_index=lambda matrix: _read_torch_sparse(matrix)[0],
    ),
    MatrixFormat(is_sparse, _read_torch_sparse, get_uncoalesced_indices),
    MatrixFormat(lambda matrix: isinstance(matrix, Tensor | np.ndarray), _read_dense),
    MatrixFormat(lambda matrix: is_from_package(matrix, "scipy.sparse"), _read_scipy),
]
