"""The shift of a whole product, whose degrees are the sums of its factors' degrees."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._compat import is_func_transform_active, is_tracing
from torch_geometric_product.product.adjacency import (
    Adjacency,
    Cache,
    EdgePattern,
    End,
    Entries,
    SparseAdjacency,
)
from torch_geometric_product.product.domains.base import Domain
from torch_geometric_product.product.edges import (
    build_product_edges,
    count_nodes_and_edges,
    remove_loops,
)
from torch_geometric_product.product.normalization import (
    Normalization,
    detach_tiny_degrees,
    divide_by_degrees,
    replace_zeros,
)

_MAX_CACHED_SIZE = 2**20  # nodes and edges: such a product takes about 70 MB


def build_small_product(
    adjacencies: Sequence[Adjacency], cache: Cache
) -> SparseAdjacency | None:
    """Return the product as one adjacency, if it is constant and cheap to cache.

    One matrix can use the fused filter, which is several times faster than
    :func:`build_kronecker_shift`.
    """

    def build_product() -> SparseAdjacency | None:
        parts = [adjacency.get_edges() for adjacency in adjacencies]
        if count_nodes_and_edges(parts) > _MAX_CACHED_SIZE:
            return None
        parts = [remove_loops(part._replace(edge_attr=None)) for part in parts]
        index, weight, num_nodes, _ = build_product_edges(parts)
        pattern = EdgePattern.analyze(index, num_nodes)
        return SparseAdjacency(pattern, weight, is_persistent=True)

    device = adjacencies[0].device
    if is_tracing() or is_func_transform_active() or device.type == "meta":
        return None
    for adjacency in adjacencies:
        if type(adjacency) is not SparseAdjacency or not adjacency.cache.is_persistent:
            return None
    # A factor that several graphs share may have been converted through another one.
    dtypes = [getattr(adjacency.weight, "dtype", None) for adjacency in adjacencies]
    return cache.get_or_compute(("product", device, *dtypes), build_product)


def build_kronecker_shift(
    domain: Domain,
    normalization: Normalization,
    x: Tensor,
    *,
    local_nodes: Sequence[slice] = (),
    align: Callable[[Tensor, Tensor, int], Tensor] | None = None,
) -> ops.Shift:
    """Return the shift as a sum of products along the factors, between two scalings.

    ``local_nodes`` gives the nodes of each factor that x holds, if it is a shard.
    ``align`` replaces ``_align_with_signal``, if x is not a grid.
    """
    axes = range(domain.num_factors)
    grid_shape = x.shape[1:-1]
    align = align or _align_with_signal

    def sum_products(shifts: list[ops.Shift], z: Tensor) -> Tensor:
        grid = z.unflatten(1, grid_shape)
        parts = [shift.multiply(grid) for shift in shifts]
        return sum(parts[1:], parts[0]).flatten(1, -2)

    if normalization.function is not divide_by_degrees:  # it is additive
        shifts = [domain.get_shift(axis, normalization, x) for axis in axes]
        return ops.Shift(functools.partial(sum_products, shifts), 1)

    ends: tuple[End, ...] = normalization.options  # type: ignore[assignment]
    adjacencies = [domain.get_adjacency(axis) for axis in axes]
    weights = _rescale_weights(adjacencies, ends, ops.get_accumulator_dtype(x.dtype))
    shifts = []
    for axis in axes:
        matrix = adjacencies[axis].build_matrix(Entries(-weights[axis]))
        if normalization.is_transposed:
            matrix = matrix.t()
        shifts.append(domain.to_shift(matrix, axis))

    def compute_divisor(end: End) -> Tensor:
        total = weights[0].new_zeros(())
        for axis in axes:
            degree = adjacencies[axis].sum_at(end, weights[axis].abs())
            if local_nodes:
                degree = degree[..., local_nodes[axis]]
            total = total + align(degree, x, axis)
        return replace_zeros(total).flatten(1, -2) ** (1 / len(ends))

    divisors = [compute_divisor(end) for end in ends]
    if normalization.is_transposed:
        divisors.reverse()
    output_divisor, *input_divisors = divisors

    def apply_shift(z: Tensor) -> Tensor:
        with ops.disable_autocast(z):
            scaled = z.to(output_divisor.dtype)
            for divisor in input_divisors:
                scaled = scaled / divisor
            return (sum_products(shifts, scaled) / output_divisor).to(z.dtype)

    return ops.Shift(apply_shift, 1)


def _align_with_signal(node_values: Tensor, x: Tensor, axis: int) -> Tensor:
    """Reshape ``[n]``, ``[batch, n]`` or ``[batch, steps, n]`` to broadcast with x."""
    shape = [1] * x.dim()
    shape[1 + axis] = node_values.size(-1)
    if node_values.dim() == 3:
        shape[axis] = node_values.size(1)
    if node_values.dim() > 1 and len(node_values) > 1:
        node_values = node_values.repeat_interleave(x.size(0) // len(node_values), 0)
        shape[0] = -1
    return node_values.view(shape)


def _rescale_weights(
    adjacencies: list[Adjacency], ends: Sequence[End], dtype: torch.dtype
) -> list[Tensor]:
    """Scale the largest weight to 2⁴⁰, so that products with x stay normal numbers."""
    weights = []
    for adjacency in adjacencies:
        weight = adjacency.get_weight(dtype)
        weights.append(detach_tiny_degrees(adjacency, weight, {e: e for e in ends})[0])
    magnitudes = [weight.detach().abs().flatten() for weight in weights]
    largest = torch.cat([weights[0].new_zeros(1), *magnitudes]).max()
    root = replace_zeros(largest).sqrt() * 2.0**-20
    return [weight.to(root.dtype) / root / root for weight in weights]
