"""Orthonormal transforms along the last dimension that diagonalize a path or a cycle.

Each multiplies by the matrix W of eigenvectors, or by its transpose, with one real FFT.
"""

import math

import torch
import torch.nn.functional as F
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
    """Apply the eigenvectors of a path's ``D - A``: the DCT-II if ``transpose``.

    The FFT runs on the even entries followed by the reversed odd ones (Makhoul, 1980).
    """
    size = x.size(-1)
    even_count = (size + 1) // 2
    angle = torch.arange(size // 2 + 1, dtype=x.dtype, device=x.device)
    angle *= -math.pi / (2 * size)
    norm = torch.full_like(angle, math.sqrt(2 / size))
    norm[0] = math.sqrt(1 / size)
    if transpose:
        reordered = torch.cat([x[..., ::2], x[..., 1::2].flip(-1)], dim=-1)
        twiddle = torch.complex(angle.cos() * norm, angle.sin() * norm)
        spectrum = torch.fft.rfft(reordered) * twiddle
        upper_half = -spectrum.imag[..., 1:even_count].flip(-1)
        return torch.cat([spectrum.real, upper_half], dim=-1)
    imaginary_part = F.pad(-x[..., even_count:].flip(-1), (1, 0))
    twiddle = torch.complex(angle.cos() / norm, -angle.sin() / norm)
    spectrum = torch.complex(x[..., : len(angle)], imaginary_part) * twiddle
    reordered = torch.fft.irfft(spectrum, size)
    signal = torch.empty_like(reordered)
    signal[..., ::2] = reordered[..., :even_count]
    signal[..., 1::2] = reordered[..., even_count:].flip(-1)
    return signal
