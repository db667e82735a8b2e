"""The numba kernel of ``_sampled_filter``."""

import numpy as np
from numpy import ndarray
from scipy.sparse import csr_array
from torch import Tensor

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._compat import to_array
from torch_geometric_product._jit.compile import fast_helper, fast_kernel
from torch_geometric_product._jit.parallel import count_tasks, run_tasks
from torch_geometric_product.ops.spmm._numba import build_csr, to_csr_arrays


def sort_signal(index: Tensor, value: ndarray, size: int) -> CSR:
    """Return the matrix X that has two channels ``value [nnz, 2]`` at ``index``."""
    return to_csr_arrays(build_csr(index[0], index[1], size), value)


def sample_terms(
    left: csr_array,
    right: csr_array,
    *,
    signal: CSR,
    query: Tensor,
    counts: list[int],
) -> ndarray:
    """Return ``(L_a X R_bᵀ)[u, i]`` for each query (u, i), as ``[queries, b, a, 2]``.

    Args:
        left: Row ``u * A + a`` is row u of ``L_a``.
        right: Row ``i * B + b`` is row i of ``R_b``.
        signal: X, from :func:`sort_signal`.
        query: The rows of ``left`` and of ``right``, ``[2, queries]``.
        counts: A and B.
    """
    left_count, right_count = counts
    sizes = left.shape[1], right.shape[1]
    value = signal.value
    queries = CSR(*map(to_array, build_csr(query[0], query[1], max(sizes))))
    matrices = [CSR(m.indptr, m.indices, m.data) for m in (left, right)]
    out = np.zeros((query.size(1), right_count, 2 * left_count), value.dtype)
    row_count = left.shape[0] // left_count
    count = min(count_tasks(left.nnz * len(value) / sizes[0]), row_count)

    def run_task(i: int) -> None:
        scratch = np.zeros((sizes[1], 2 * left_count), value.dtype)
        rows = i * row_count // count, (i + 1) * row_count // count
        _sample_rows(*matrices, signal, queries, scratch, out, rows)

    run_tasks(run_task, count)
    return out.reshape(len(out), right_count, left_count, 2)


@fast_kernel
def _sample_rows(
    left: CSR,
    right: CSR,
    signal: CSR,
    queries: CSR,
    scratch: ndarray,
    out: ndarray,
    rows: tuple[int, int],
) -> None:
    """For each row u, expand each ``(L_a X)[u]`` in ``scratch``, and sample it."""
    _, right_count, width = out.shape
    for u in range(*rows):
        visit_count = _expand_row(left, signal, u, scratch, False)
        for q in range(queries.row_ptr[u], queries.row_ptr[u + 1]):
            for b in range(right_count):
                row = queries.col[q] * right_count + b
                total = out[queries.value[q], b]
                for k in range(right.row_ptr[row], right.row_ptr[row + 1]):
                    weight = right.value[k]
                    source = scratch[np.uint32(right.col[k])]
                    for c in range(0, width, 2):
                        total[c] += weight * source[c]
                        total[c + 1] += weight * source[c + 1]
        if 4 * visit_count < len(scratch):
            _expand_row(left, signal, u, scratch, True)
        else:
            scratch[:] = 0


@fast_helper
def _expand_row(left: CSR, signal: CSR, u: int, scratch: ndarray, clear: bool) -> int:
    """Add row u of each ``L_a X``, or ``clear`` its entries. Return their number."""
    count = 0
    left_count = scratch.shape[1] // 2
    for a in range(left_count):
        for k in range(
            left.row_ptr[u * left_count + a], left.row_ptr[u * left_count + a + 1]
        ):
            weight = left.value[k]
            v = left.col[k]
            count += signal.row_ptr[v + 1] - signal.row_ptr[v]
            for e in range(
                np.uint32(signal.row_ptr[v]), np.uint32(signal.row_ptr[v + 1])
            ):
                target = scratch[np.uint32(signal.col[e]), 2 * a :]
                if clear:
                    target[0] = target[1] = 0
                else:
                    target[0] += weight * signal.value[e, 0]
                    target[1] += weight * signal.value[e, 1]
    return count
