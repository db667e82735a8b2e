"""Preconditioned L-BFGS on a product of orthogonal groups.

A tangent vector holds the k (k − 1) / 2 angles of each rotation. The retraction is the
Cayley transform, and the vector transport is the identity.
"""

import functools
import math

import numpy as np
from numpy import ndarray

from torch_geometric_product.mmf._lazy import kernels

_MEMORY = 16  # pairs of a step s and its change of the gradient y
# After a call of BLAS its threads spin, and would halve the speed of the objective.
_dot = functools.partial(np.einsum, "...i,i->...")


class LBFGS:
    """The caller evaluates ``trial``, and passes the result to :meth:`update`.

    The inverse Hessian is Vᵀ H₀ V + Zᵀ diag(sᵀy) Z, where V = I − Yᵀ Z. A row of Z is
    s / sᵀy, projected by all later pairs, so the two-loop recursion needs no loop.

    Attributes:
        rotations: The best point so far, ``[L, k, k]``.
        value: The objective at that point.
    """

    def __init__(self, rotations: ndarray, hessian_diagonal: ndarray) -> None:
        self.rotations = self.trial = rotations
        self.value = math.inf
        self._preconditioner = 1 / hessian_diagonal
        self._scale = 0.25  # H₀ is the preconditioner times this
        self._length = 1.0  # of the step to the trial, relative to a full step
        size = len(hessian_diagonal)
        self._gradient = np.zeros(size)
        self._step = np.zeros(size)
        self._y = np.zeros((_MEMORY, size))
        self._z = np.zeros((_MEMORY, size))
        self._curvature = np.zeros(_MEMORY)
        self._index = 0  # of the oldest pair

    def update(self, value: float, gradient: ndarray) -> None:
        """Accept the trial by Armijo's rule or backtrack, and set the next trial."""
        if value <= self.value + 1e-4 * _dot(self._gradient, self._step):
            self._store_pair(self._step, gradient - self._gradient)
            self.rotations = self.trial
            self.value = value
            self._gradient = gradient.copy()
            self._step = self._apply_inverse_hessian(-gradient)
            self._length = 1.0
        else:
            self._step *= 0.3
            self._length *= 0.3
        self.trial = np.empty_like(self.rotations)
        scratch = np.empty(self.trial.shape[1:])
        kernels.linalg.retract_rotations(
            self.rotations, self._step, self.trial, scratch
        )

    def _store_pair(self, s: ndarray, y: ndarray) -> None:
        """Replace the oldest pair. One with negative curvature gets zero weight."""
        curvature = _dot(s, y)
        square = _dot(y, self._preconditioner * y)
        if min(curvature, square) > 1e-100:
            z = s / curvature
            self._scale = curvature / square
        else:
            z = 0 * s
            self._scale *= 2 * self._length
        self._z -= _dot(self._z, y)[:, None] * z
        self._z[self._index] = z
        self._y[self._index] = y
        self._curvature[self._index] = curvature
        self._index = (self._index + 1) % _MEMORY

    def _apply_inverse_hessian(self, x: ndarray) -> ndarray:
        alpha = _dot(self._z, x)
        x = self._scale * self._preconditioner * (x - _dot(self._y.T, alpha))
        return x + _dot(self._z.T, self._curvature * alpha - _dot(self._y, x))
