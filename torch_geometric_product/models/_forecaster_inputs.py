"""Validates and prepares the inputs of ``ProductForecaster``."""

import torch
from torch import Tensor

_DIMENSIONS = "batch", "steps", "nodes", "channels"


def fill_forward(x: Tensor, mask: Tensor) -> Tensor:
    """Replace a missing value by the previous observed one, else the next, else 0."""
    steps = torch.arange(x.size(1), device=x.device).view(-1, 1, 1)
    first = steps.where(mask, x.size(1) - 1).amin(1, keepdim=True)
    return x.where(mask, 0).gather(1, steps.where(mask, first).cummax(1).values)


def validate_tensor(
    value: object, name: str, device: torch.device, *sizes: list[int]
) -> None:
    """Raise an error unless each dimension of ``value`` has one of its ``sizes``."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(value).__name__}")
    if value.device != device or value.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor on {device}, but is {value.layout} on "
            f"{value.device}; convert it with to_dense() or to(x.device)"
        )
    if value.dim() != len(sizes) or not all(
        any(actual == size for size in options)
        for actual, options in zip(value.shape, sizes, strict=True)
    ):
        expected = ", ".join(" or ".join(map(str, options)) for options in sizes)
        raise ValueError(
            f"{name} must have shape [{expected}], but has {list(value.shape)}; the "
            f"dimensions are {', '.join(_DIMENSIONS[: len(sizes)])}"
        )
