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
        return self._apply_in_basis(x, *self._inverse)

    @functools.cached_property
    @torch.inference_mode(False)
    def _inverse(self) -> tuple[Tensor, Tensor]:
        """The diagonal and the core of H⁻¹."""
        core = self._tensors["core"]
        core_eigenvalues, vectors = torch.linalg.eigh(core.double())
        eigenvalues = self._tensors["diagonal"].double()
        eigenvalues = eigenvalues.index_copy(
            0, self._tensors["core_index"], core_eigenvalues
        )
        magnitude = to_array(eigenvalues.abs())
        tolerance = 8 * torch.finfo(core.dtype).eps * magnitude.max(initial=0)
        if not (magnitude > tolerance).all():
            raise ValueError(
                f"the MMF is singular: |eigenvalue| ranges from {magnitude.min():.3g} "
                f"to {magnitude.max():.3g}; factorize matrix + shift * I instead"
            )
        return 1 / eigenvalues, (vectors / core_eigenvalues) @ vectors.T

    def _apply_in_basis(self, x: Tensor, gain: Tensor, core: Tensor) -> Tensor:
        """Multiply the core's coefficients by ``core``, and the others by ``gain``."""
        core_index = self._tensors["core_index"]
        coefficients = self.analyze(x)
        with torch.autocast("cpu", enabled=False):
            core_rows = core.to(x.dtype) @ coefficients.index_select(0, core_index)
        scaled = coefficients * gain[:, None].to(x.dtype)
        return self.synthesize(scaled.index_copy_(0, core_index, core_rows))
