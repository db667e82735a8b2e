"""Applies a factorization, and its inverse, to signals of shape ``[n, columns]``."""

import functools

import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._jit.arrays import to_array


class MMFOperator:
    """Holds copies of the tensors of a validated ``MMF``, and Uᵀ as ``blocks``."""

    @torch.inference_mode(False)
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        arrays = {name: to_array(tensor) for name, tensor in tensors.items()}
        self.blocks = ops.Blocks.from_stacks(
            len(arrays["diagonal"]),
            nodes=[arrays["rotation_index"]],
            values=[arrays["rotations"].mT],
            stage=arrays["stage"],
            dtype=arrays["rotations"].dtype,
        )

    def matches(self, tensors: dict[str, Tensor]) -> bool:
        """Return whether no tensor has been changed in place."""
        return all(tensors[name].equal(copy) for name, copy in self._tensors.items())

    def analyze(self, x: Tensor) -> Tensor:
        return ops.block_matmul(self.blocks, x, dim=0, transpose=True)

    def synthesize(self, x: Tensor) -> Tensor:
        return ops.block_matmul(self.blocks, x, dim=0, transpose=False)

    def multiply(self, x: Tensor) -> Tensor:
        return self._apply_in_basis(x, self._tensors["diagonal"], self._tensors["core"])

    def solve(self, x: Tensor) -> Tensor:
        scale, diagonal, core = self._inverse
        return self._apply_in_basis(x / scale, diagonal, core)

    @functools.cached_property
    @torch.inference_mode(False)
    def _inverse(self) -> tuple[float, Tensor, Tensor]:
        """‖H‖, and the diagonal and core of ‖H‖ H⁻¹, which cannot overflow."""
        core = self._tensors["core"]
        core_eigenvalues, vectors = torch.linalg.eigh(core.double())
        eigenvalues = self._tensors["diagonal"].double()
        eigenvalues = eigenvalues.index_copy(
            0, self._tensors["core_index"], core_eigenvalues
        )
        magnitude = to_array(eigenvalues.abs())
        scale = float(magnitude.max(initial=0))
        if not (magnitude > 8 * torch.finfo(core.dtype).eps * scale).all():
            raise ValueError(
                f"the MMF is singular: |eigenvalue| ranges from {magnitude.min():.3g} "
                f"to {scale:.3g}; factorize matrix + shift * I instead"
            )
        inverse = (vectors / (core_eigenvalues / scale)) @ vectors.T
        return scale, 1 / (eigenvalues / scale), inverse

    def _apply_in_basis(self, x: Tensor, gain: Tensor, core: Tensor) -> Tensor:
        """Multiply the core's coefficients by ``core``, and the others by ``gain``."""
        core_index = self._tensors["core_index"]
        coefficients = self.analyze(x)
        with torch.autocast("cpu", enabled=False):
            core_rows = core.to(x.dtype) @ coefficients.index_select(0, core_index)
        scaled = coefficients * gain[:, None].to(x.dtype)
        return self.synthesize(scaled.index_copy_(0, core_index, core_rows))
