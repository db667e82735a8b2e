"""Chebyshev series of the Laplacian of a graph, or of a product of graphs."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product.mmf.matrix import sparse
from torch_geometric_product.wavelets.laplacian import Laplacian

MAX_DEGREE = 4096
NODE_COUNT = 2 * MAX_DEGREE + 1
# Above this degree, a polynomial resolves the rounding errors of a float32 Laplacian.
_MAX_FLOAT32_DEGREE = 512


class ChebyshevOperator:
    """Applies ``Σₖ cₖ Tₖ(I - 2 L / bound)``, where L is the sum of the factors' L.

    Attributes:
        bound: An upper bound of the eigenvalues of L.
    """

    def __init__(self, laplacians: Sequence[Laplacian]) -> None:
        self.bound = sum(laplacian.spectral_bound for laplacian in laplacians)
        self._entries = {
            dim: _list_shift_entries(laplacian, self.bound)
            for dim, laplacian in enumerate(laplacians, start=1)
            if laplacian.spectral_bound > 0
        }

    def compute_nodes(self) -> Tensor:
        """Return the ``NODE_COUNT`` Chebyshev nodes from 0 to ``bound``, in float64."""
        angle = torch.linspace(0, math.pi / 2, NODE_COUNT, dtype=torch.float64)
        return self.bound * angle.sin().square()

    def find_nearest_nodes(self, frequency: Tensor) -> Tensor:
        """Return the index of the Chebyshev node that is nearest to each frequency."""
        angle = (frequency / self.bound).clamp(0, 1).sqrt().asin()
        return (angle * (NODE_COUNT - 1) / (math.pi / 2)).round().long()

    def apply_series(self, coefficients: Tensor, z: Tensor) -> Tensor:
        """Take ``z [batch, *shape, C]``, and coefficients that broadcast against it."""
        device = z.device
        dtype = z.dtype
        if len(coefficients) > _MAX_FLOAT32_DEGREE:
            if z.is_mps:  # which has no float64
                z = z.cpu()
            z = z.double()
        z = z.to(ops.get_accumulator_dtype(z.dtype))
        first, *others = coefficients.to(z.device).to(z.dtype)
        with ops.disable_autocast(z):
            apply_shift = self._build_shift(z)
            total = first * z
            previous = None
            for coefficient in others:
                if previous is None:
                    following = apply_shift(z) / 2
                else:
                    following = apply_shift(z) - previous
                previous, z = z, following
                total = total.addcmul(coefficient, z)
        return total.to(dtype).to(device)

    def _build_shift(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the product with ``2 I - 4 L / bound``."""
        matrices = {}
        for dim, (index, value) in self._entries.items():
            row, col = index.to(like.device)
            build_matrix = ops.plan_matrix(row, col, like.size(dim))
            matrices[dim] = build_matrix(value.to(like.dtype).to(like.device))

        def apply_shift(z: Tensor) -> Tensor:
            terms = [ops.spmm(matrix, z, dim) for dim, matrix in matrices.items()]
            return functools.reduce(torch.add, terms)

        return apply_shift


def compute_coefficients(values: Tensor) -> Tensor:
    """Return the series that interpolates ``values [NODE_COUNT, C]`` at the nodes."""
    coefficients = _compute_dct(values) / (NODE_COUNT - 1)
    return torch.cat([coefficients[:1] / 2, coefficients[1:]])


def compute_truncation_error(values: Tensor, degree: int) -> Tensor:
    """Return ``values [NODE_COUNT, C]`` minus their series up to ``degree``."""
    tail = F.pad(_compute_dct(values)[degree + 1 :], (0, 0, degree + 1, 0))
    return _compute_dct(tail) / (2 * (NODE_COUNT - 1))


def _compute_dct(values: Tensor) -> Tensor:
    """Return the DCT-I of each column, which is its own inverse up to a factor."""
    periodic = torch.cat([values, values[1:-1].flip(0)])
    return torch.fft.rfft(periodic, dim=0).real


def _list_shift_entries(laplacian: Laplacian, bound: float) -> tuple[Tensor, Tensor]:
    """Return the index and the values of one factor's term of ``2 I - 4 L / bound``."""
    matrix = sparse.csr_array(laplacian.to_matrix()) * (laplacian.scale / bound)
    center = laplacian.spectral_bound / bound / 2
    shift = (4 * (center * sparse.eye_array(matrix.shape[0]) - matrix)).tocoo()
    index = np.array(shift.coords, np.int64)
    return torch.from_numpy(index), torch.from_numpy(shift.data)
