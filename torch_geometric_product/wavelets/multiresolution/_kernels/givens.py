"""Kernels that apply and learn a sequence of Givens rotations.

A probe matrix is a contiguous array ``[n, PROBE_COUNT]``, whose rows are SIMD vectors.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._jit import simd
from torch_geometric_product._jit.compile import fast_helper, fast_kernel
from torch_geometric_product._array_graph.csr import CSR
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
        i, j = pairs[r, 0], pairs[r, 1]
        a, b = null[i], null[j]
        if is_constraint[r] and a * a + b * b > 1e-290:
            norm = math.copysign(math.sqrt(a * a + b * b), b)
            cosine[r], sine[r] = b / norm, a / norm
        null[i], null[j] = cosine[r] * a - sine[r] * b, sine[r] * a + cosine[r] * b


@fast_kernel
def multiply_probes(
    matrix: CSR, givens: GivensSequence, x: ndarray, image: ndarray
) -> None:
    """Replace ``x`` with W x, and write Wᵀ L W x to ``image``."""
    _rotate_probes(givens, x, np.bool_(True))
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
    probes, x, image = state.signals[0], state.signals[1], state.signals[2]
    gradient, mean, variance = state.moments[0], state.moments[1], state.moments[2]
    for step in range(len(rates)):
        for i in range(len(x)):
            state.null[1, i], state.null[2, i] = state.null[0, i], 0.0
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
            givens.cosine[r], givens.sine[r], gradient[r] = cos / norm, sin / norm, 0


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
    for i in range(len(x)):
        total = simd.full(x.dtype.type(0), PROBE_COUNT)
        for p in range(np.uint64(matrix.row_ptr[i]), np.uint64(matrix.row_ptr[i + 1])):
            row = _load_row(x, matrix.col[p])
            total = simd.add_scaled(total, matrix.value[p], row)
        _store_row(out, i, total)


@fast_helper
def _rotate_probes(givens: GivensSequence, x: ndarray, inverse: bool) -> None:
    """Replace ``x`` with Wᵀ x, or with W x if ``inverse``."""
    for step in range(len(givens.pairs)):
        r = np.uint64(len(givens.pairs) - 1 - step if inverse else step)
        _prefetch_rows(x, givens.pairs, r, inverse)
        i = givens.pairs[r, np.uint8(inverse)]
        j = givens.pairs[r, np.uint8(not inverse)]
        cos = simd.full(givens.cosine[r], PROBE_COUNT)
        sin = simd.full(givens.sine[r], PROBE_COUNT)
        a, b = _load_row(x, i), _load_row(x, j)
        _store_row(x, i, cos * a - sin * b)
        _store_row(x, j, sin * a + cos * b)


@fast_helper
def _rotate_with_gradient(
    givens: GivensSequence, x: ndarray, y: ndarray, inverse: bool, gradient: ndarray
) -> None:
    """Rotate ``x`` and ``y``, and add the derivative of xᵀ Wᵀ y by each angle."""
    for step in range(len(givens.pairs)):
        r = np.uint64(len(givens.pairs) - 1 - step if inverse else step)
        _prefetch_rows(x, givens.pairs, r, inverse)
        _prefetch_rows(y, givens.pairs, r, inverse)
        i, j = givens.pairs[r, 0], givens.pairs[r, 1]
        cos = simd.full(givens.cosine[r], PROBE_COUNT)
        sin = simd.full(-givens.sine[r] if inverse else givens.sine[r], PROBE_COUNT)
        a, b, p, q = _load_row(x, i), _load_row(x, j), _load_row(y, i), _load_row(y, j)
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
        i, column = state.core_index[0, p], _load_row(probes, state.core_index[1, p])
        _store_row(x, i, simd.add_scaled(_load_row(x, i), state.core_values[p], column))


@fast_helper
def _compute_residual(state: LearningState, probes: ndarray, image: ndarray) -> None:
    """Replace ``probes`` with the residual, and update the frequencies from it."""
    for i in range(len(probes)):
        probe, square = _load_row(probes, i), probes[i, 0] * probes[i, 0]
        residual = simd.add_scaled(_load_row(image, i), -state.frequency[i], probe)
        if state.is_mother[i]:
            error = simd.reduce_sum(residual * probe) / (PROBE_COUNT * square)
            state.frequency[i] += 0.2 * max(error, -state.frequency[i])
        weight = square if state.is_mother[i] else np.float32(0)
        _store_row(probes, i, simd.full(weight, PROBE_COUNT) * residual)


@fast_helper
def _project_gradient(
    givens: GivensSequence, null: ndarray, dual: ndarray, gradient: ndarray
) -> None:
    """Add the Lagrange multiplier terms of the constraints to ``gradient``."""
    for step in range(len(gradient)):
        r = np.uint64(len(gradient) - 1 - step)
        i, j = givens.pairs[r, 0], givens.pairs[r, 1]
        cos, sin, a, b = givens.cosine[r], givens.sine[r], null[i], null[j]
        p, q = dual[i], dual[j]
        if givens.is_constraint[r] and abs(b) > 1e-100:
            p = gradient[r] / b
        gradient[r] = min(max(gradient[r] + q * a - p * b, -1e15), 1e15)
        null[i], null[j] = cos * a + sin * b, cos * b - sin * a
        dual[i], dual[j] = cos * p + sin * q, cos * q - sin * p
