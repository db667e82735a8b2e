"""Applies a factorization, and its inverse, to signals of shape ``[n, columns]``."""

import functools

import numpy as np
import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._jit.arrays import to_array


class MMFOperator:
    """Holds copies of the tensors of a validated ``MMF``, and Uᵀ as ``blocks``."""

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
        return all(
            np.array_equal(to_array(tensors[k]), v) for k, v in self._arrays.items()
        )

    def analyze(self, x: Tensor) -> Tensor:
        return ops.block_matmul(self.blocks, x, dim=0, transpose=True)

    def synthesize(self, x: Tensor) -> Tensor:
        return ops.block_matmul(self.blocks, x, dim=0, transpose=False)

    def multiply(self, x: Tensor) -> Tensor:
        return self._apply_in_basis(x, self._arrays["diagonal"], self._arrays["core"])

    def solve(self, x: Tensor) -> Tensor:
        return self._apply_in_basis(x, *self._inverse)

    @functools.cached_property
    def _inverse(self) -> tuple[np.ndarray, np.ndarray]:
        """The diagonal and the core of H⁻¹."""
        core = self._arrays["core"]
        core_eigenvalues, vectors = np.linalg.eigh(core.astype(float))
        eigenvalues = self._arrays["diagonal"].astype(float)
        eigenvalues[self._arrays["core_index"]] = core_eigenvalues
        magnitude = np.abs(eigenvalues)
        tolerance = 8 * np.finfo(core.dtype).eps * magnitude.max(initial=0)
        if not (magnitude > tolerance).all():
            raise ValueError(
                f"the MMF is singular: |eigenvalue| ranges from {magnitude.min():.3g} "
                f"to {magnitude.max():.3g}; factorize matrix + shift * I instead"
            )
        return 1 / eigenvalues, (vectors / core_eigenvalues) @ vectors.T

    def _apply_in_basis(self, x: Tensor, gain: np.ndarray, core: np.ndarray) -> Tensor:
        """Multiply the core's coefficients by ``core``, and the others by ``gain``."""
        core_index = torch.from_numpy(self._arrays["core_index"])
        coefficients = self.analyze(x)
        with torch.autocast("cpu", enabled=False):
            core_rows = torch.from_numpy(core).to(x.dtype) @ coefficients[core_index]
        scaled = coefficients * torch.from_numpy(gain[:, None]).to(x.dtype)
        return self.synthesize(scaled.index_copy_(0, core_index, core_rows))
