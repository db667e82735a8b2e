"""Kernels that apply and learn a sequence of Givens rotations.

A probe matrix is a contiguous array ``[n, PROBE_COUNT]``, whose rows are SIMD vectors.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._jit import simd
from torch_geometric_product._jit.compile import fast_helper, fast_kernel
from torch_geometric_product.wavelets.multiresolution.givens import (
    CACHED_SIZE,
    FREQUENCY_SHIFT,
    PROBE_COUNT,
    GivensSequence,
)

_EXPONENT = 0.65  # S = (frequency + FREQUENCY_SHIFT) ** -_EXPONENT weighs the errors
_LOOKAHEAD = 24  # rotations between the prefetch of a row and its use


class LearningState(NamedTuple):
    """The variables of :func:`learn_angles`, in float32 unless noted."""

    frequency: ndarray  # [n]: the running estimate of diag(Wᵀ L W)
    is_mother: ndarray  # [n]: false in the core
    core_index: ndarray  # [2, nnz]: the entries of the core's eigenvectors
    core_values: ndarray
    null: ndarray  # [3, n], float64: the null vector; it rotated; its multipliers
    signals: ndarray  # [3, n, PROBE_COUNT]: scratch
    moments: ndarray  # [3, R]: the gradient, and Adam's two averages


@fast_kernel
def solve_constraints(givens: GivensSequence, null: ndarray) -> None:
    """Rotate ``null``, and set each constraint rotation to zero its first entry."""
    pairs, cosine, sine, is_constraint = givens
    for r in range(len(pairs)):
        a = null[pairs[r, 0]]
        b = null[pairs[r, 1]]
        if is_constraint[r] and a * a + b * b > 1e-290:
            norm = math.copysign(math.sqrt(a * a + b * b), b)
            cosine[r] = b / norm
            sine[r] = a / norm
        rotate_pair(null, pairs[r, 0], pairs[r, 1], cosine[r], sine[r])


@fast_kernel
def multiply_probes(
    matrix: CSR, givens: GivensSequence, x: ndarray, image: ndarray
) -> None:
    """Replace ``x`` with W x, and write Wᵀ L W x to ``image``."""
    _rotate_probes(givens, x, np.bool_(True))  # a literal would compile twice
    _multiply_matrix(matrix, x, image)
    _rotate_probes(givens, image, np.bool_(False))


@fast_kernel
def learn_angles(
    matrix: CSR,
    givens: GivensSequence,
    state: LearningState,
    bits: ndarray,
    rates: ndarray,
) -> None:
    """Take one step of Adam on ‖S offdiag(Wᵀ L W) S‖² for each learning rate.

    ``bits [steps, n]`` holds the signs of the probes z. With p = S z and the residual
    r = S² offdiag(Wᵀ L W) p, the gradient is that of rᵀ Wᵀ L W p at constant r and p.
    """
    probes = state.signals[0]
    x = state.signals[1]
    image = state.signals[2]
    gradient = state.moments[0]
    mean = state.moments[1]
    variance = state.moments[2]
    for step in range(len(rates)):
        for i in range(len(x)):
            state.null[1, i] = state.null[0, i]
            state.null[2, i] = 0.0
        solve_constraints(givens, state.null[1])
        _draw_probes(state, bits[step], probes, x)
        multiply_probes(matrix, givens, x, image)
        _compute_residual(state, probes, image)
        _rotate_with_gradient(givens, probes, image, np.bool_(True), gradient)
        _multiply_matrix(matrix, probes, image)
        _rotate_with_gradient(givens, x, image, np.bool_(False), gradient)
        _project_gradient(givens, state.null[1], state.null[2], gradient)
        for r in range(len(gradient)):
            mean[r] += np.float32(0.2) * (gradient[r] - mean[r])
            variance[r] += np.float32(0.05) * (gradient[r] * gradient[r] - variance[r])
            tan = rates[step] * mean[r] / (math.sqrt(variance[r]) + np.float32(1e-12))
            cos = givens.cosine[r] + tan * givens.sine[r]
            sin = givens.sine[r] - tan * givens.cosine[r]
            norm = math.sqrt(cos * cos + sin * sin)
            givens.cosine[r] = cos / norm
            givens.sine[r] = sin / norm
            gradient[r] = 0


@fast_helper(inline="always")
def rotate_pair(x: ndarray, i: int, j: int, cos: float, sin: float) -> None:
    x[i], x[j] = cos * x[i] - sin * x[j], sin * x[i] + cos * x[j]


@fast_helper(forceinline=True)
def _load_row(x: ndarray, row: int) -> simd.Vector:
    like = simd.full(x.dtype.type(0), PROBE_COUNT)
    return simd.load(like, x, np.int64(row) * PROBE_COUNT, PROBE_COUNT)


@fast_helper(forceinline=True)
def _store_row(x: ndarray, row: int, vector: simd.Vector) -> None:
    simd.store(vector, x, np.int64(row) * PROBE_COUNT, PROBE_COUNT)


@fast_helper(forceinline=True)
def _prefetch_rows(x: ndarray, pairs: ndarray, r: int, inverse: bool) -> None:
    """Start loading the rows of a rotation that is applied soon after rotation r."""
    ahead = np.uint64(np.int64(r) + (-_LOOKAHEAD if inverse else _LOOKAHEAD))
    if len(x) > CACHED_SIZE and ahead < len(pairs):
        for row in pairs[ahead, 0], pairs[ahead, 1]:
            for column in range(0, PROBE_COUNT, 64 // x.itemsize):
                simd.prefetch(x, np.int64(row) * PROBE_COUNT + column)


@fast_helper
def _multiply_matrix(matrix: CSR, x: ndarray, out: ndarray) -> None:
    row_ptr, col, value = matrix
    for i in range(len(x)):
        total = simd.full(x.dtype.type(0), PROBE_COUNT)
        for p in range(np.uint64(row_ptr[i]), np.uint64(row_ptr[i + 1])):
            total = simd.add_scaled(total, value[p], _load_row(x, col[p]))
        _store_row(out, i, total)


@fast_helper
def _rotate_probes(givens: GivensSequence, x: ndarray, inverse: bool) -> None:
    """Replace ``x`` with Wᵀ x, or with W x if ``inverse``."""
    pairs, cosine, sine, _ = givens
    for step in range(len(pairs)):
        r = np.uint64(len(pairs) - 1 - step if inverse else step)
        _prefetch_rows(x, pairs, r, inverse)
        i = pairs[r, np.uint8(inverse)]
        j = pairs[r, np.uint8(not inverse)]
        cos = simd.full(cosine[r], PROBE_COUNT)
        sin = simd.full(sine[r], PROBE_COUNT)
        a = _load_row(x, i)
        b = _load_row(x, j)
        _store_row(x, i, cos * a - sin * b)
        _store_row(x, j, sin * a + cos * b)


@fast_helper
def _rotate_with_gradient(
    givens: GivensSequence, x: ndarray, y: ndarray, inverse: bool, gradient: ndarray
) -> None:
    """Rotate ``x`` and ``y``, and add the derivative of xᵀ Wᵀ y by each angle."""
    pairs, cosine, sine, _ = givens
    for step in range(len(pairs)):
        r = np.uint64(len(pairs) - 1 - step if inverse else step)
        _prefetch_rows(x, pairs, r, inverse)
        _prefetch_rows(y, pairs, r, inverse)
        i = pairs[r, 0]
        j = pairs[r, 1]
        cos = simd.full(cosine[r], PROBE_COUNT)
        sin = simd.full(-sine[r] if inverse else sine[r], PROBE_COUNT)
        a = _load_row(x, i)
        b = _load_row(x, j)
        p = _load_row(y, i)
        q = _load_row(y, j)
        gradient[r] += simd.reduce_sum(b * p - a * q)
        _store_row(x, i, cos * a - sin * b)
        _store_row(x, j, sin * a + cos * b)
        _store_row(y, i, cos * p - sin * q)
        _store_row(y, j, sin * p + cos * q)


@fast_helper
def _draw_probes(
    state: LearningState, bits: ndarray, probes: ndarray, x: ndarray
) -> None:
    """Set ``probes`` to S z, and ``x`` to the same with the core's basis applied."""
    for i in range(len(bits)):
        scale = np.float32((state.frequency[i] + FREQUENCY_SHIFT) ** -_EXPONENT)
        for lane in range(PROBE_COUNT):
            probes[i, lane] = scale if bits[i] >> lane & 1 else -scale
        mask = simd.full(np.float32(state.is_mother[i]), PROBE_COUNT)
        _store_row(x, i, mask * _load_row(probes, i))
    for p in range(len(state.core_values)):
        i = state.core_index[0, p]
        column = _load_row(probes, state.core_index[1, p])
        _store_row(x, i, simd.add_scaled(_load_row(x, i), state.core_values[p], column))


@fast_helper
def _compute_residual(state: LearningState, probes: ndarray, image: ndarray) -> None:
    """Replace ``probes`` with the residual, and update the frequencies from it."""
    for i in range(len(probes)):
        probe = _load_row(probes, i)
        residual = simd.add_scaled(_load_row(image, i), -state.frequency[i], probe)
        square = np.float32(0)
        if state.is_mother[i]:
            square = probes[i, 0] * probes[i, 0]
            error = simd.reduce_sum(residual * probe) / (PROBE_COUNT * square)
            state.frequency[i] += 0.2 * max(error, -state.frequency[i])
        _store_row(probes, i, simd.full(square, PROBE_COUNT) * residual)


@fast_helper
def _project_gradient(
    givens: GivensSequence, null: ndarray, dual: ndarray, gradient: ndarray
) -> None:
    """Add the Lagrange multiplier terms of the constraints to ``gradient``."""
    pairs, cosine, sine, is_constraint = givens
    for step in range(len(pairs)):
        r = np.uint64(len(pairs) - 1 - step)
        i = pairs[r, 0]
        j = pairs[r, 1]
        if is_constraint[r] and abs(null[j]) > 1e-100:
            dual[i] = gradient[r] / null[j]
        total = gradient[r] + dual[j] * null[i] - dual[i] * null[j]
        gradient[r] = min(max(total, -1e15), 1e15)
        rotate_pair(null, j, i, cosine[r], sine[r])
        rotate_pair(dual, j, i, cosine[r], sine[r])
