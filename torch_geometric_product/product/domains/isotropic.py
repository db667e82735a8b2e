"""The shift of a whole product, whose degrees are the sums of its factors' degrees."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._compat import is_func_transform_active, is_tracing
from torch_geometric_product.product import Factor, NearProductGraph
from torch_geometric_product.product.adjacency import Adjacency, End, read_adjacency
from torch_geometric_product.product.dilation import (
    assemble_matrix,
    build_shift_matrix,
)
from torch_geometric_product.product.domains.edge_index import (
    AnyFactor,
    EdgeSubset,
    SignalLayout,
)
from torch_geometric_product.product.edges import (
    build_product_edges,
    concatenate_edges,
    count_nodes_and_edges,
)
from torch_geometric_product.product.normalization import (
    SHIFT_ENDS,
    SHIFTS,
    Ends,
    Entries,
    detach_tiny_degrees,
    replace_zeros,
)

_MAX_CACHED_SIZE = 2**20  # nodes and edges: such a product takes about 70 MB


def get_product_factor(
    layout: SignalLayout, normalization: str | None
) -> AnyFactor | None:
    """Return the product as one factor, if its edges exist or are cheap to cache.

    One matrix can use the fused filter, which is several times faster than
    :func:`build_product_shift`.
    """
    graph, first = layout.graph, layout.factors[0]
    if graph is None:
        assert isinstance(first, EdgeSubset)
        ids = torch.cat([factor.ids for factor in layout.factors])  # type: ignore[misc]
        return EdgeSubset(first.all_edges, ids, first.loop_ids, first.mask)
    if isinstance(graph, NearProductGraph):
        return _join_axes(graph, layout.factors)
    if (
        is_tracing()
        or is_func_transform_active()
        or layout.sharding.splits
        or normalization == "adjacency"  # the built product has no self loops
        or any(factor.learnable or factor.is_dense for factor in layout.factors)
    ):
        return None
    # A factor replaces its token when its edges or weights change.
    tokens = [factor.remember("token", object) for factor in layout.factors]
    cache = graph._isotropic_cache
    if cache is None or cache[0] != tokens:
        parts = [factor.edges()._replace(edge_attr=None) for factor in layout.factors]
        if (
            count_nodes_and_edges(parts) > _MAX_CACHED_SIZE
            or parts[0].edge_index.is_meta
        ):
            return None
        cache = graph._isotropic_cache = tokens, Factor(*build_product_edges(parts))
    return cache[1]


def _join_axes(graph: NearProductGraph, factors: Sequence[AnyFactor]) -> AnyFactor:
    def build() -> EdgeSubset:
        parts = [factor.edges() for factor in factors]
        count = sum(part.edge_index.size(1) for part in parts)
        parts = [
            part._replace(edge_attr=None) for part in (*parts, *graph.list_loops())
        ]
        edges = concatenate_edges(parts)
        ids = torch.arange(edges.edge_index.size(1), device=graph.coord.device)
        return EdgeSubset(edges, ids[:count], ids[count:] if len(ids) > count else None)

    if is_tracing() or is_func_transform_active() or any(f.learnable for f in factors):
        return build()
    tokens = [factor.remember("token", object) for factor in factors]
    if graph._isotropic_cache is None or graph._isotropic_cache[0] != tokens:
        with torch.inference_mode(False):
            graph._isotropic_cache = tokens, Factor(*build().all_edges)
    return graph._isotropic_cache[1]


def build_product_shift(
    layout: SignalLayout, x: Tensor, normalization: str | None, reverse: bool
) -> Callable[[Tensor], Tensor]:
    """Return the shift as a sum of products along the factors, between two scalings."""

    def multiply(matrices: list[ops.Matrix], z: Tensor) -> Tensor:
        parts = [layout.multiply(matrix, z, i) for i, matrix in enumerate(matrices)]
        return sum(parts[1:], parts[0])

    if normalization is None or normalization == "adjacency":
        matrices = [
            build_shift_matrix(f, x, SHIFTS[normalization], reverse=reverse)
            for f in layout.factors
        ]
        return functools.partial(multiply, matrices)

    ends = SHIFT_ENDS[normalization]
    dtype = ops.get_accumulator_dtype(x.dtype)
    adjacencies = [read_adjacency(factor, dtype, reverse) for factor in layout.factors]
    weights = _rescale_weights(adjacencies, ends)
    matrices = [
        assemble_matrix(factor, adjacency, Entries(weight), x, reverse)
        for factor, adjacency, weight in zip(
            layout.factors, adjacencies, weights, strict=True
        )
    ]

    def compute_degree(end: End) -> Tensor:
        total = weights[0].new_zeros(())
        for axis, (adjacency, weight) in enumerate(
            zip(adjacencies, weights, strict=True)
        ):
            local = layout.sharding.get_slice(1 + axis)
            degree = adjacency.sum_at(end, weight.abs())[..., local]
            shape = [1] * (len(weights) + 2)
            shape[1 + axis] = degree.size(-1)
            if degree.dim() == 2:  # a row for each sample
                degree = degree.repeat_interleave(x.size(0) // degree.size(0), 0)
                shape[0] = -1
            total = total + degree.view(shape)
        return replace_zeros(total) ** (1 / len(ends))

    left = -compute_degree("target")
    right = compute_degree("source") if normalization == "sym" else None

    def apply_shift(z: Tensor) -> Tensor:
        with torch.autocast("cpu" if z.is_meta else z.device.type, enabled=False):
            scaled = z.to(left.dtype) if right is None else z / right
            return (multiply(matrices, scaled) / left).to(z.dtype)

    return apply_shift


def _rescale_weights(adjacencies: list[Adjacency], ends: Ends) -> list[Tensor]:
    """Scale the largest weight to 2⁴⁰, so that products with x stay normal numbers."""
    dtype = functools.reduce(torch.promote_types, [a.weight.dtype for a in adjacencies])
    weights = [detach_tiny_degrees(a, ends)[0].to(dtype) for a in adjacencies]
    magnitudes = [weight.detach().abs().flatten() for weight in weights]
    largest = torch.cat([weights[0].new_zeros(1), *magnitudes]).max()
    root = replace_zeros(largest).sqrt() * 2.0**-20
    return [weight / root / root for weight in weights]
