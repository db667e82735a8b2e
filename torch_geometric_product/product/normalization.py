"""Computes a *shift*, the normalized matrix along one axis, from an adjacency.

All normalizations are finite at every scale of weights, and so are their gradients.
``compute_gcn`` and ``compute_scaled_laplacian`` restate PyG's, whose versions change
the number of edges and therefore cannot be compiled. Tests hold them to PyG's results.
"""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._compat import (
    check_tensor,
    is_func_transform_active,
    is_tracing,
    to_array,
)
from torch_geometric_product.product.adjacency import Adjacency, End, Entries

type Ends = dict[End, End]
"""For each end of an edge that is normalized, the end whose weights give its degree."""


class Normalization(NamedTuple):
    """The hashable description of a shift.

    Attributes:
        function: Takes the adjacency, its weights and ``options``.
        is_transposed: Whether the shift is the transpose of that function's result.
    """

    function: Callable[..., Entries]
    options: tuple[Hashable, ...]
    is_transposed: bool = False

    def compute_entries(self, adjacency: Adjacency, dtype: torch.dtype) -> Entries:
        """Return the entries before the transpose."""
        weight = adjacency.get_weight(dtype)
        value, diagonal = self.function(adjacency, weight, *self.options)
        if diagonal is not None:
            diagonal = diagonal.to(dtype)
        return Entries(value.to(dtype), diagonal)

    def get_matrix(self, adjacency: Adjacency, x: Tensor) -> ops.Matrix:
        """Return the shift, in the best format for the signal ``x``."""
        dtype = ops.get_accumulator_dtype(x.dtype)
        key = self, dtype, ops.get_backend(x).name
        return adjacency.cache.get_or_compute(
            key, lambda: self._build_matrix(adjacency, dtype)
        )

    def _build_matrix(self, adjacency: Adjacency, dtype: torch.dtype) -> ops.Matrix:
        matrix = None
        if self.function is compute_sum:
            matrix = adjacency.get_operator(dtype)
        if matrix is None:
            matrix = adjacency.build_matrix(self.compute_entries(adjacency, dtype))
        if self.is_transposed:
            return matrix.t()
        return matrix


SHIFT_NAMES = "sym", "rw", None, "adjacency"
"""The values of ``AnisotropicConv``'s ``normalization``."""


def describe_shift(name: str | None, reverse: bool = False) -> Normalization:
    """Return the shift with one of ``SHIFT_NAMES``, optionally of reversed edges."""
    if name == "adjacency":
        return Normalization(compute_sum, (), reverse)
    receiver = "source" if reverse else "target"
    if name is None:
        return Normalization(compute_laplacian, (receiver,), reverse)
    if name == "rw":
        return Normalization(divide_by_degrees, (receiver,), reverse)
    return Normalization(divide_by_degrees, ("target", "source"), reverse)


def compute_laplacian(adjacency: Adjacency, weight: Tensor, end: End) -> Entries:
    """``D - A``, with the degrees of that end of the edges."""
    return Entries(-weight, adjacency.sum_at(end, weight.abs()))


def divide_by_degrees(adjacency: Adjacency, weight: Tensor, *ends: End) -> Entries:
    """``-D⁻¹ A`` for the target, or ``-D_in^-½ A D_out^-½`` for both ends."""

    if adjacency.is_well_scaled:  # each end of an edge has a positive degree
        degrees = [adjacency.gather(end, adjacency.sum_at(end, weight)) for end in ends]
        if len(ends) == 1:
            return Entries(-weight / degrees[0])
        return Entries(-weight / (degrees[0] * degrees[1]).sqrt())

    def sum_magnitudes(weight: Tensor) -> dict[End, Tensor]:
        magnitude = weight.abs()
        return {end: adjacency.sum_at(end, magnitude) for end in ends}

    # A CPU reads the degrees without synchronization, and they are usually in range.
    if weight.is_cpu and not is_tracing() and not is_func_transform_active():
        sums = sum_magnitudes(weight)
        if all(_are_degrees_in_range(adjacency, z) for z in sums.values()):
            return Entries(-_divide_weights(adjacency, weight, sums))
    weight, _ = _stabilize(adjacency, weight, {end: end for end in ends})
    sums = sum_magnitudes(weight)
    divisors = {end: torch.threshold(z, 0, math.inf) for end, z in sums.items()}
    return Entries(-_divide_weights(adjacency, weight, divisors))


def compute_sum(adjacency: Adjacency, weight: Tensor) -> Entries:
    """The weighted sum over each node's sources, self loops included: A itself."""
    return Entries(weight, adjacency.sum_loops(weight.dtype, weighted=True))


def compute_aggregation(
    adjacency: Adjacency, weight: Tensor, weighted: bool, mean: bool
) -> Entries:
    """The sum or the mean over each node's sources, self loops included."""
    indicator = adjacency.get_indicator(weight)
    value = weight if weighted else indicator
    loops = adjacency.sum_loops(weight.dtype, weighted)
    if not mean:
        return Entries(value, loops)
    count = adjacency.sum_at("target", indicator)
    loop_count = adjacency.sum_loops(weight.dtype, weighted=False)
    if loop_count is not None:
        count = count + loop_count
    count = count.clamp(min=1)
    if loops is not None:
        loops = loops / count
    return Entries(value / adjacency.gather("target", count), loops)


def compute_gcn(
    adjacency: Adjacency, weight: Tensor, improved: bool, add_self_loops: bool
) -> Entries:
    """``GCNConv``'s ``D^-½ (A + I) D^-½``."""
    loops: Tensor | None
    if not add_self_loops:
        loops = adjacency.sum_loops(weight.dtype, weighted=True)
    elif improved and adjacency.weight is not None:  # PyG ignores it without weights
        loops = adjacency.fill_loops(weight.dtype, 2.0)
    else:
        loops = adjacency.fill_loops(weight.dtype, 1.0)
    ends: Ends = {"target": "target", "source": "target"}
    weight, loops = _stabilize(adjacency, weight, ends, loops=loops)
    degree = adjacency.sum_at("target", weight)
    if loops is not None:
        degree = degree + loops
    _check_degree(adjacency, degree, "GCNConv")
    degree = replace_zeros(degree)
    if loops is not None:
        loops = loops / degree
    value = _divide_weights(adjacency, weight, dict.fromkeys(ends, degree))
    return Entries(value, loops)


def compute_scaled_laplacian(
    adjacency: Adjacency, weight: Tensor, normalization: str | None
) -> Entries:
    """``ChebConv``'s ``2 L / λmax - I``. By default λmax is twice L's largest entry."""
    fiber = adjacency.sample_index  # all fibers of a sample have the same λmax
    lambda_max: Tensor | float | None
    if fiber is not None and adjacency.lambda_max:
        lambda_max = weight.new_tensor(adjacency.lambda_max)[fiber]
    else:
        lambda_max = get_lambda_max(adjacency)
    ends: Ends = {"source": "source"}
    if normalization == "sym":
        ends["target"] = "source"
    if normalization is not None or lambda_max is None:  # the scale has no effect
        weight, _ = _stabilize(adjacency, weight, ends)
    diagonal = adjacency.sum_at("source", weight)
    if normalization == "sym":
        _check_degree(adjacency, diagonal, "ChebConv")
    if normalization is not None:
        degrees = dict.fromkeys(ends, replace_zeros(diagonal))
        weight = _divide_weights(adjacency, weight, degrees)
        diagonal = torch.ones_like(diagonal)
    if lambda_max is not None:
        radius = torch.zeros_like(diagonal) + lambda_max / 2
    elif fiber is not None or (normalization is None and adjacency.label_fibers):
        if fiber is None:
            fiber = adjacency.label_fibers()  # type: ignore[misc]
        index = torch.cat([adjacency.gather("target", fiber), fiber])
        entries = torch.cat([-weight, diagonal])
        largest = torch.full_like(diagonal, -math.inf)
        largest = largest.scatter_reduce(0, index, entries, "amax")
        radius = replace_zeros(largest)[fiber]
    else:
        entries = torch.cat([-weight.flatten(diagonal.dim() - 1), diagonal], dim=-1)
        radius = replace_zeros(entries.amax(-1, keepdim=True)).expand_as(diagonal)
    return Entries(-weight / adjacency.gather("target", radius), diagonal / radius - 1)


def get_lambda_max(adjacency: Adjacency) -> float | None:
    if not adjacency.lambda_max:
        return None
    if len(adjacency.lambda_max) > 1:
        raise ValueError(
            "ChebConv needs one lambda_max for a factor, but it has "
            f"{len(adjacency.lambda_max)}; apply LaplacianLambdaMax to the whole graph "
            "of that factor"
        )
    return adjacency.lambda_max[0]


def replace_zeros(degree: Tensor) -> Tensor:
    """Replace 0 by infinity, so that a quotient and its gradient are 0 there."""
    return degree.masked_fill(degree == 0, math.inf)


def detach_tiny_degrees(
    adjacency: Adjacency, weight: Tensor, ends: Ends, *, loops: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return ``weight`` and ``loops``, without the gradients that would overflow."""
    if not weight.requires_grad:
        return weight, loops
    magnitude = weight.detach().abs()
    for end, summed_end in ends.items():
        degree = adjacency.sum_at(summed_end, magnitude)
        if loops is not None:
            degree = degree + loops.detach().abs()
        is_safe = (degree == 0) | (degree > _get_min_degree(adjacency))
        weight = weight.where(adjacency.gather(end, is_safe), weight.detach())
        if loops is not None:
            loops = loops.where(is_safe, loops.detach())
    return weight, loops


def _stabilize(
    adjacency: Adjacency, weight: Tensor, ends: Ends, *, loops: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Detach tiny degrees, and scale huge weights down so that no degree overflows."""
    if adjacency.is_well_scaled:
        return weight, loops
    weight, loops = detach_tiny_degrees(adjacency, weight, ends, loops=loops)
    if weight.numel() == 0:
        return weight, loops
    limit = torch.finfo(weight.dtype).max * 2.0**-32
    scale = (weight.detach().abs().max() / limit).clamp(min=1)
    if loops is not None:
        loops = loops / scale
    return weight / scale, loops


def _get_min_degree(adjacency: Adjacency) -> float:
    """A gradient grows as 1 / degree, and must fit the dtype of the given weights."""
    if adjacency.weight is None:
        return 0
    return torch.finfo(adjacency.weight.dtype).tiny ** 0.85


def _are_degrees_in_range(adjacency: Adjacency, degree: Tensor) -> bool:
    """Return whether no degree is zero, tiny or infinite."""
    values = to_array(degree)
    is_above_minimum = values.min(initial=1) > _get_min_degree(adjacency)
    return is_above_minimum and values.max(initial=1) < math.inf


def _divide_weights(
    adjacency: Adjacency, weight: Tensor, degrees: dict[End, Tensor]
) -> Tensor:
    """Divide by one degree, or by the roots of two. A reciprocal could overflow."""
    for end, degree in degrees.items():
        divisor = degree.sqrt() if len(degrees) == 2 else degree
        weight = weight / adjacency.gather(end, divisor)
    return weight


def _check_degree(adjacency: Adjacency, degree: Tensor, conv_name: str) -> None:
    if not adjacency.is_well_scaled:
        check_tensor(
            (degree >= 0).all(),
            f"{conv_name} takes the square root of each degree, but a factor's weights "
            "give a node a negative degree; use non-negative weights, or GraphConv",
            may_synchronize=adjacency.cache.is_persistent,
        )


def check_undirected(adjacency: Adjacency, message: str) -> None:
    """Raise a ``ValueError`` if the adjacency differs from its transpose."""

    def compare_products() -> None:
        # Compare A r with Aᵀ r for a generic r, which needs no sorting of the edges.
        dtype = torch.float32 if adjacency.device.type == "mps" else torch.float64
        weight = adjacency.get_weight(dtype).detach()
        nodes = torch.arange(adjacency.num_nodes, dtype=dtype, device=weight.device)
        probe = 1 + (nodes.square() * 0.6180339887 + nodes * 0.4142135624).frac()
        incoming = weight * adjacency.gather("source", probe)
        outgoing = weight * adjacency.gather("target", probe)
        received = adjacency.sum_at("target", incoming)
        sent = adjacency.sum_at("source", outgoing)
        bound = 1e-5 * adjacency.sum_at("target", incoming.abs())
        is_symmetric = ((received - sent).abs() <= bound).all()
        check_tensor(is_symmetric, message, may_synchronize=True)

    adjacency.cache.get_or_compute("undirected", compare_products)
