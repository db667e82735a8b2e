"""Validates and prepares the arguments of ``ProductForecaster``."""

import itertools
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_geometric_product._compat import check_tensor
from torch_geometric_product._validation import to_tensor, validate_integer
from torch_geometric_product.product import Factor, ProductGraph

type Sizes = dict[str, list[int]]  # the name of each dimension, and its allowed sizes


def fill_forward(x: Tensor, is_observed: Tensor) -> Tensor:
    """Replace a missing value by the previous observed one, else the next, else 0.

    Time is dimension 1. ``cummax`` of the indices would do, but ONNX lacks it.
    """
    count = is_observed.cumsum(1)
    # Row k of the table is the k-th observed value, and row 0 receives the others.
    table = torch.zeros_like(torch.cat([x[:, :1], x], 1))
    table = table.scatter(1, count.where(is_observed, 0), x.where(is_observed, 0))
    return table.gather(1, count.clamp(min=1))


def read_node_factor(
    graph: Any, shape: tuple[int, int, int], patch_size: int
) -> Factor:
    """Return the factor of ``graph``, for an x of ``shape``: batch, steps and nodes."""
    batch_size, steps, num_nodes = shape
    if isinstance(graph, Factor) and graph.batch_size is not None:
        adjacency: Any = graph._get_adjacency()
        graph = adjacency.get_matrix().mT
        if graph.dim() == 3:  # a Factor's first dimension is always the batch
            graph = graph[:, None]
    if getattr(graph, "ndim", 0) > 2:
        matrices = to_tensor(graph, "graph")
        sizes = {
            "batch": [batch_size, 1],
            "steps": [steps, 1],
            "sources": [num_nodes],
            "targets": [num_nodes],
        }
        validate_tensor(matrices, "graph", sizes)
        return Factor(_sum_patches(matrices, patch_size))
    factor = ProductGraph(graph)[0]
    if factor.num_nodes != num_nodes:
        raise ValueError(
            f"graph has {factor.num_nodes} nodes, but num_nodes is {num_nodes}; give "
            "the graph or its Factor that num_nodes, if some nodes are isolated"
        )
    return factor


def _sum_patches(matrices: Tensor, patch_size: int) -> Tensor:
    """Sum the steps of each patch, which the normalization turns into their mean."""
    steps = matrices.size(1)
    if steps == 1:
        return matrices[:, 0]
    if patch_size == 1:
        return matrices
    padded = F.pad(matrices, (0, 0, 0, 0, -steps % patch_size, 0))
    return padded.unflatten(1, (-1, patch_size)).sum(2)


def validate_calendar(calendar: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(calendar, Sequence):
        raise TypeError(f"calendar must be a sequence of sizes, but is {calendar!r}")
    return tuple(validate_integer(size, "calendar", 1) for size in calendar)


def validate_quantiles(quantiles: Sequence[float] | None) -> tuple[float, ...] | None:
    if quantiles is None:
        return None
    is_numeric = isinstance(quantiles, Sequence) and all(
        isinstance(level, Real) for level in quantiles
    )
    if not is_numeric:
        raise TypeError(
            f"quantiles must be a list or a tuple of numbers, but is {quantiles!r}"
        )
    pairs = itertools.pairwise([0, *quantiles, 1])
    if not quantiles or not all(lower < upper for lower, upper in pairs):
        raise ValueError(
            "quantiles must increase and lie strictly between 0 and 1, such as "
            f"(0.1, 0.5, 0.9), but is {quantiles!r}"
        )
    return tuple(map(float, quantiles))


def validate_time(time: Tensor, x: Tensor) -> None:
    validate_tensor(time, "time", {"batch": [x.size(0)]}, device=x.device)
    if time.dtype not in (torch.int64, torch.int32):
        raise TypeError(
            f"time must hold step indices, but is {time.dtype}; use time.long()"
        )


def validate_mask(mask: Tensor, x: Tensor) -> None:
    batch_size, steps, num_nodes, channels = x.shape
    sizes = {
        "batch": [batch_size, 1],
        "steps": [steps],
        "nodes": [num_nodes, 1],
        "channels": [channels, 1],
    }
    validate_tensor(mask, "mask", sizes, device=x.device)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be torch.bool, but is {mask.dtype}")


def validate_covariates(
    covariates: Tensor, x: Tensor, *, horizon: int, channels: int
) -> None:
    batch_size, steps, num_nodes, _ = x.shape
    sizes = {
        "batch": [batch_size, 1],
        "steps": [steps + horizon, steps],
        "nodes": [num_nodes, 1],
        "channels": [channels],
    }
    validate_tensor(covariates, "covariates", sizes, device=x.device)
    if covariates.is_complex():
        raise TypeError(f"covariates must be real, but is {covariates.dtype}")
    check_tensor(
        covariates.to(x.dtype).isfinite().all(),
        "covariates holds NaN or infinite values; replace them with 0, and add a "
        "channel that flags them",
        may_synchronize=True,
    )


def validate_tensor(
    value: object, name: str, sizes: Sizes, *, device: torch.device | None = None
) -> None:
    """Raise an error unless each dimension of ``value`` has one of its ``sizes``."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(value).__name__}")
    device = device or value.device
    if value.device != device or value.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor on {device}, but is {value.layout} on "
            f"{value.device}; convert it with to_dense() or to()"
        )
    if value.dim() != len(sizes) or not all(
        any(actual == size for size in options)
        for actual, options in zip(value.shape, sizes.values(), strict=True)
    ):
        expected = (
            " or ".join(dict.fromkeys(map(str, options))) for options in sizes.values()
        )
        raise ValueError(
            f"{name} must have shape [{', '.join(expected)}], but has "
            f"{list(value.shape)}; the dimensions are {', '.join(sizes)}"
        )
