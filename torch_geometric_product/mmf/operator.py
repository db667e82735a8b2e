"""Applies a factorization, and its inverse, to signals."""

import functools

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._compat import to_array
from torch_geometric_product.mmf._lazy import kernels


class MMFOperator:
    """Holds copies of the tensors of a validated ``MMF``, and Uᵀ as ``blocks``.

    A signal is a matrix ``[n, columns]``, or a vector ``[n]``. A vector gets no
    gradient: it takes a scalar kernel, which is twice as fast for SciPy's solvers.
    """

    @torch.inference_mode(False)
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._arrays = {name: to_array(t).copy() for name, t in tensors.items()}
        self.blocks = ops.Blocks.from_stacks(
            len(self._arrays["diagonal"]),
            nodes=[self._arrays["rotation_index"]],
            values=[self._arrays["rotations"].mT],
            stage=self._arrays["stage"],
            dtype=self._arrays["rotations"].dtype,
        )

    def matches(self, tensors: dict[str, Tensor]) -> bool:
        """Return whether no tensor has been changed in place."""
        copies = self._arrays.items()
        return all(np.array_equal(to_array(tensors[name]), a) for name, a in copies)

    def analyze(self, x: Tensor) -> Tensor:
        return self._rotate(x, inverse=False)

    def synthesize(self, x: Tensor) -> Tensor:
        return self._rotate(x, inverse=True)

    def multiply(self, x: Tensor) -> Tensor:
        return self._apply_in_basis(x, self._arrays["diagonal"], self._arrays["core"])

    def solve(self, x: Tensor) -> Tensor:
        scale, diagonal, core = self._inverse
        return self._apply_in_basis(x / scale, diagonal, core)

    @functools.cached_property
    def _inverse(self) -> tuple[float, ndarray, ndarray]:
        """‖H‖, and the diagonal and core of ‖H‖ H⁻¹, which cannot overflow."""
        core = self._arrays["core"]
        core_eigenvalues, vectors = np.linalg.eigh(core.astype(float))
        eigenvalues = self._arrays["diagonal"].astype(float)
        eigenvalues[self._arrays["core_index"]] = core_eigenvalues
        magnitude = np.abs(eigenvalues)
        scale = float(magnitude.max(initial=0))
        if not (magnitude > 8 * float(np.finfo(core.dtype).eps) * scale).all():
            raise ValueError(
                f"the MMF is singular: |eigenvalue| ranges from {magnitude.min():.3g} "
                f"to {scale:.3g}; factorize matrix + shift * I instead"
            )
        inverse = (vectors * (scale / core_eigenvalues)) @ vectors.T
        return scale, scale / eigenvalues, inverse

    def _rotate(self, x: Tensor, inverse: bool) -> Tensor:
        if x.dim() == 2:
            return ops.block_matmul(self.blocks, x, dim=0, transpose=not inverse)
        y = to_array(x).copy()
        tuples = self._arrays["rotation_index"]
        rotations = self._arrays["rotations"].astype(y.dtype, copy=False)
        scratch = np.empty(tuples.shape[1], y.dtype)
        kernels.linalg.rotate_vector(y, tuples, rotations, inverse, scratch)
        return torch.from_numpy(y)

    def _apply_in_basis(self, x: Tensor, gain: ndarray, core: ndarray) -> Tensor:
        """Multiply the core's coefficients by ``core``, and the others by ``gain``."""
        core_index = torch.from_numpy(self._arrays["core_index"])
        coefficients = self.analyze(x)
        core_rows = coefficients.index_select(0, core_index)
        with torch.autocast("cpu", enabled=False):
            core_rows = torch.from_numpy(core).to(x.dtype) @ core_rows
        coefficients.movedim(0, -1).mul_(torch.from_numpy(gain).to(x.dtype))
        return self.synthesize(coefficients.index_copy_(0, core_index, core_rows))
