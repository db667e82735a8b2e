"""Functions that compute the entries of a shift matrix from an adjacency.

All of them are finite at every scale of weights, and so are their gradients.
``compute_gcn`` and ``compute_scaled_laplacian`` restate PyG's, whose versions change
the number of edges and therefore cannot be compiled. Tests hold them to PyG's results.
"""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_geometric_product._compat import (
    assert_on_device,
    is_func_transform_active,
    is_tracing,
)
from torch_geometric_product.product.adjacency import Adjacency, End, read_adjacency
from torch_geometric_product.product.domains.edge_index import AnyFactor, EdgeSubset

type Ends = dict[End, End]
"""For each end of an edge that is normalized, the end whose weights give its degree."""

SHIFT_ENDS: dict[str, Ends] = {
    "sym": {"target": "target", "source": "source"},
    "rw": {"target": "target"},
}


class Entries(NamedTuple):
    """A value for each edge, and for each node if the diagonal is not zero."""

    off_diagonal: Tensor
    diagonal: Tensor | None = None


class Normalization(NamedTuple):
    """The hashable description of ``function(adjacency, *options)``."""

    function: Callable[..., Entries]
    options: tuple[Hashable, ...]


def compute_shift(adjacency: Adjacency, normalization: str | None) -> Entries:
    """``-D_in^-½ A D_out^-½`` (``"sym"``), ``-D_in⁻¹ A`` (``"rw"``) or ``D_in - A``."""
    weight = adjacency.weight
    if normalization is None:
        return Entries(-weight, adjacency.sum_at("target", weight.abs()))
    ends = SHIFT_ENDS[normalization]

    def sum_magnitudes(weight: Tensor) -> dict[End, Tensor]:
        magnitude = weight if adjacency.epsilon is None else weight.abs()
        return {end: adjacency.sum_at(end, magnitude) for end in ends}

    # A CPU can read the degrees for free, and usually finds the safeguards unnecessary.
    if weight.is_cpu and not is_tracing() and not is_func_transform_active():
        degrees = sum_magnitudes(weight)
        if all(_is_moderate(d, adjacency.epsilon or 0) for d in degrees.values()):
            return Entries(-_divide_by_degrees(adjacency, weight, degrees, False))
    weight, _ = _stabilize(adjacency, ends)
    return Entries(-_divide_by_degrees(adjacency, weight, sum_magnitudes(weight)))


def compute_aggregation(adjacency: Adjacency, weighted: bool, mean: bool) -> Entries:
    """The sum or the mean over each node's sources, self loops included."""
    weight = adjacency.weight if weighted else adjacency.get_indicator()
    loops = adjacency.sum_loops(weighted)
    if not mean:
        return Entries(weight, loops)
    count = adjacency.sum_at("target", adjacency.get_indicator())
    loop_count = adjacency.sum_loops(False)
    count = (count if loop_count is None else count + loop_count).clamp(min=1)
    return Entries(
        weight / adjacency.gather("target", count),
        None if loops is None else loops / count,
    )


def compute_gcn(adjacency: Adjacency, improved: bool, add_self_loops: bool) -> Entries:
    """``GCNConv``'s ``D^-½ (A + I) D^-½``."""
    loops: Tensor | None
    if add_self_loops:  # PyG doubles the added loops only on a weighted graph
        is_doubled = improved and adjacency.epsilon is not None
        loops = adjacency.fill_loops(2.0 if is_doubled else 1.0)
    else:
        loops = adjacency.sum_loops(True)
    ends: Ends = {"target": "target", "source": "target"}
    weight, loops = _stabilize(adjacency, ends, loops)
    degree = adjacency.sum_at("target", weight)
    degree = degree if loops is None else degree + loops
    _check_degree(adjacency, degree, "GCNConv")
    value = _divide_by_degrees(adjacency, weight, dict.fromkeys(ends, degree))
    return Entries(value, None if loops is None else loops / replace_zeros(degree))


def compute_scaled_laplacian(
    adjacency: Adjacency,
    normalization: str | None,
    lambda_max: Tensor | None,
    fiber: Tensor | None,
) -> Entries:
    """``ChebConv``'s ``2 L / λmax - I``. By default λmax is twice L's largest entry.

    If the adjacency holds several graphs, ``fiber`` is the graph of each node.
    """
    ends: Ends = {"source": "source"}
    if normalization == "sym":
        ends["target"] = "source"
    is_scale_invariant = normalization is not None or lambda_max is None
    weight = _stabilize(adjacency, ends)[0] if is_scale_invariant else adjacency.weight
    diagonal = degree = adjacency.sum_at("source", weight)
    if normalization == "sym":
        _check_degree(adjacency, degree, "ChebConv")
    if normalization is not None:
        weight = _divide_by_degrees(adjacency, weight, dict.fromkeys(ends, degree))
        diagonal = torch.ones_like(degree)
    if lambda_max is None and fiber is not None:
        index = torch.cat([adjacency.gather("target", fiber), fiber])
        entries = torch.cat([-weight, diagonal])
        largest = torch.full_like(diagonal, -math.inf).scatter_reduce(
            0, index, entries, "amax"
        )
        radius = replace_zeros(largest)[fiber]
    elif lambda_max is None:
        batch_dims = diagonal.dim() - 1
        entries = torch.cat([-weight.flatten(batch_dims), diagonal], dim=-1)
        radius = replace_zeros(entries.amax(-1, keepdim=True)).expand_as(diagonal)
    else:
        radius = torch.ones_like(diagonal) * (lambda_max / 2)
    return Entries(-weight / adjacency.gather("target", radius), diagonal / radius - 1)


AS_GIVEN = Normalization(compute_aggregation, (True, False))
SHIFTS = {
    name: Normalization(compute_shift, (name,)) for name in ("sym", "rw", None)
} | {"adjacency": AS_GIVEN}
"""The values of ``AnisotropicConv``'s ``normalization``."""


def replace_zeros(degree: Tensor) -> Tensor:
    """Replace 0 by infinity, so that a quotient and its gradient are 0 there."""
    return degree.masked_fill(degree == 0, math.inf)


def detach_tiny_degrees(
    adjacency: Adjacency, ends: Ends, loops: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the weights and ``loops``, without the gradients that would overflow."""
    weight, epsilon = adjacency.weight, adjacency.epsilon
    if not weight.requires_grad or epsilon is None:
        return weight, loops
    magnitude = weight.detach().abs()
    for end, summed_end in ends.items():
        degree = adjacency.sum_at(summed_end, magnitude)
        degree = degree if loops is None else degree + loops.detach().abs()
        is_safe = (degree == 0) | (degree > epsilon)
        weight = weight.where(adjacency.gather(end, is_safe), weight.detach())
        loops = loops if loops is None else loops.where(is_safe, loops.detach())
    return weight, loops


def _stabilize(
    adjacency: Adjacency, ends: Ends, loops: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Detach tiny degrees, and scale huge weights down so that no degree overflows."""
    weight, loops = detach_tiny_degrees(adjacency, ends, loops)
    if adjacency.epsilon is None or weight.numel() == 0:
        return weight, loops
    limit = torch.finfo(weight.dtype).max * 2.0**-32
    scale = (weight.detach().abs().max() / limit).clamp(min=1)
    return weight / scale, loops if loops is None else loops / scale


def _is_moderate(degree: Tensor, epsilon: float) -> bool:
    """Return whether no degree is zero, tiny or infinite."""
    values = degree.numpy(force=True)
    return epsilon < values.min(initial=1) and values.max(initial=1) < math.inf


def _divide_by_degrees(
    adjacency: Adjacency,
    weight: Tensor,
    degrees: dict[End, Tensor],
    has_zeros: bool = True,
) -> Tensor:
    """Divide by one degree, or by the roots of two. A reciprocal could overflow."""
    for end, degree in degrees.items():
        divisor = replace_zeros(degree) if has_zeros else degree
        weight = weight / adjacency.gather(
            end, divisor.sqrt() if len(degrees) == 2 else divisor
        )
    return weight


def _check_degree(adjacency: Adjacency, degree: Tensor, conv_name: str) -> None:
    if adjacency.epsilon is not None:
        _check_tensor(
            (degree >= 0).all(),
            f"{conv_name} takes the square root of each degree, but a factor's weights "
            "give a node a negative degree; use non-negative weights, or GraphConv",
            may_synchronize=not adjacency.is_learnable,
        )


def check_undirected(factor: AnyFactor, message: str) -> None:
    """Raise a ``ValueError`` if the current adjacency differs from its transpose."""

    def check() -> None:
        # Compare A r with Aᵀ r for a generic r, which needs no sorting of the edges.
        is_mps = not isinstance(factor, EdgeSubset) and factor.device.type == "mps"
        adjacency = read_adjacency(factor, torch.float32 if is_mps else torch.float64)
        weight = adjacency.weight.detach()
        nodes = torch.arange(factor.num_nodes, dtype=weight.dtype, device=weight.device)
        probe = 1 + (nodes.square() * 0.6180339887 + nodes * 0.4142135624).frac()
        incoming = weight * adjacency.gather("source", probe)
        outgoing = weight * adjacency.gather("target", probe)
        difference = adjacency.sum_at("target", incoming) - adjacency.sum_at(
            "source", outgoing
        )
        bound = 1e-5 * adjacency.sum_at("target", incoming.abs())
        _check_tensor((difference.abs() <= bound).all(), message, may_synchronize=True)

    if factor.learnable:
        check()
    else:
        factor.remember("undirected", check)


def _check_tensor(condition: Tensor, message: str, may_synchronize: bool) -> None:
    """Raise a ``ValueError`` if a boolean scalar is false.

    Where the host must not read the scalar, the device checks it instead.
    """
    if is_tracing() or condition.is_meta or not (condition.is_cpu or may_synchronize):
        assert_on_device(condition, message)
    elif not torch.func.debug_unwrap(condition).all():  # all samples of a vmap
        raise ValueError(message)
