"""Orthonormal transforms along the last dimension that diagonalize a path or a cycle.

Each multiplies by the matrix W of eigenvectors, or by its transpose, with one real FFT.
"""

import math

import torch
from torch import Tensor


def apply_hartley(x: Tensor, transpose: bool) -> Tensor:
    """Apply the eigenvectors of a cycle, ``cos + sin``. The matrix is symmetric."""
    spectrum = torch.fft.rfft(x, norm="ortho")
    upper_half = (spectrum.real + spectrum.imag)[..., 1 : (x.size(-1) + 1) // 2]
    return torch.cat([spectrum.real - spectrum.imag, upper_half.flip(-1)], dim=-1)


def apply_dct1(x: Tensor, transpose: bool) -> Tensor:
    """Apply the eigenvectors of a normalized path. The matrix is symmetric."""
    size = x.size(-1)
    weight = x.new_ones(size)
    weight[:: size - 1] = math.sqrt(0.5)
    spectrum = torch.fft.rfft(x * weight, 2 * (size - 1))
    return spectrum.real * (math.sqrt(2 / (size - 1)) * weight)


def apply_dct2(x: Tensor, transpose: bool) -> Tensor:
    """Apply the eigenvectors of a path's ``D - A``: the DCT-II if ``transpose``."""
    size = x.size(-1)
    angle = torch.arange(size, dtype=x.dtype, device=x.device) * (-math.pi / 2 / size)
    norm = torch.full_like(angle, math.sqrt(2 / size))
    norm[0] = math.sqrt(1 / size)
    if transpose:
        spectrum = torch.fft.rfft(x, 2 * size)[..., :size]
        real_part = spectrum.real * (norm * angle.cos())
        return real_part.addcmul(spectrum.imag, norm * angle.sin(), value=-1)
    norm[1:] /= 2  # irfft counts each of these terms twice
    twiddle = torch.complex(norm * angle.cos(), -norm * angle.sin())
    return torch.fft.irfft(x * twiddle, 2 * size, norm="forward")[..., :size]
