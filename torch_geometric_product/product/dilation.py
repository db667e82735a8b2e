"""Builds the matrices ``[target, source]`` by which layers multiply along a factor."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product.product.adjacency import (
    Adjacency,
    DenseAdjacency,
    SparseAdjacency,
    read_adjacency,
)
from torch_geometric_product.product.domains.edge_index import AnyFactor, EdgeSubset
from torch_geometric_product.product.normalization import (
    AS_GIVEN,
    Entries,
    Normalization,
)


def build_shift_matrix(
    factor: AnyFactor,
    x: Tensor,
    normalization: Normalization,
    reverse: bool = False,
    dilation: int = 1,
) -> ops.Matrix:
    """Return the normalized adjacency, in the best format for the signal ``x``.

    A constant factor caches the result. ``reverse`` reverses the edges first.
    ``dilation`` is a power of the result, for factors that :func:`can_dilate`.
    """
    dtype = ops.get_accumulator_dtype(x.dtype)

    def build() -> ops.Matrix:
        if factor.is_dense and normalization is AS_GIVEN:
            given = factor.get_matrix()
            assert given is not None
            given = given._replace(value=given.value.to(dtype))
            return _compute_dense_power(given.t() if reverse else given, dilation)
        adjacency = read_adjacency(factor, dtype, reverse)
        value, diagonal = normalization.function(adjacency, *normalization.options)
        if isinstance(factor, EdgeSubset) and factor.mask is not None:
            value = value * factor.mask[factor.ids]
            if (
                normalization is AS_GIVEN
                and (loops := factor.select_loops()) is not None
            ):
                scale = factor.mask[factor.loop_ids].to(value.dtype)
                scale = (
                    scale if loops.edge_weight is None else scale * loops.edge_weight
                )
                diagonal = scale.new_zeros(factor.num_nodes).scatter_add(
                    0, loops.edge_index[0], scale
                )
        entries = Entries(
            value.to(dtype), diagonal if diagonal is None else diagonal.to(dtype)
        )
        if dilation > 1 and isinstance(adjacency, SparseAdjacency):
            return _compute_banded_power(factor, adjacency, entries, reverse, dilation)
        matrix = assemble_matrix(factor, adjacency, entries, x, reverse)
        return _compute_dense_power(matrix, dilation)

    if factor.learnable:
        return build()
    key = normalization, dtype, reverse, dilation
    return factor.remember((*key, ops.get_backend(x).name), build)


def can_dilate(factor: AnyFactor) -> bool:
    """Return whether a power of the factor's shift has a known structure."""
    return bool(factor.offsets) or factor.is_dense


def assemble_matrix(
    factor: AnyFactor, adjacency: Adjacency, entries: Entries, x: Tensor, reverse: bool
) -> ops.Matrix:
    """Put the entries into a matrix. Both directions share one cached pattern."""
    value, diagonal = entries
    if isinstance(adjacency, DenseAdjacency):
        return ops.DenseMatrix(
            value if diagonal is None else value + diagonal.diag_embed()
        )

    def plan() -> Callable[[Tensor], ops.Matrix]:
        row, col, offsets = adjacency.target, adjacency.source, factor.offsets
        row, col = (col, row) if reverse else (row, col)
        if diagonal is not None:
            nodes = torch.arange(adjacency.size, device=row.device)
            row, col = torch.cat([row, nodes]), torch.cat([col, nodes])
            offsets = offsets if offsets is None else tuple(sorted((0, *offsets)))
        # The graphs of a batch must not share a dense matrix, which would spread a NaN.
        allow_dense = not isinstance(factor, EdgeSubset)
        return ops.plan_matrix(row, col, adjacency.size, offsets, allow_dense)

    build = factor.remember(("plan", diagonal is None, ops.get_backend(x).name), plan)
    matrix = build(value if diagonal is None else torch.cat([value, diagonal]))
    return matrix.t() if reverse else matrix


def _compute_dense_power(matrix: ops.Matrix, exponent: int) -> ops.Matrix:
    if exponent == 1:
        return matrix
    device_type = "cpu" if matrix.value.is_meta else matrix.value.device.type
    with torch.autocast(device_type, enabled=False):  # the result may be cached
        if isinstance(matrix, ops.DenseMatrix):
            return ops.DenseMatrix(torch.linalg.matrix_power(matrix.value, exponent))
        u, v = matrix.value.unbind()  # a low-rank matrix
        core = torch.linalg.matrix_power(v.t() @ u, exponent - 1)
        return matrix._replace(value=torch.stack([u @ core, v]))


def _compute_banded_power(
    factor: AnyFactor,
    adjacency: SparseAdjacency,
    entries: Entries,
    reverse: bool,
    exponent: int,
) -> ops.Matrix:
    """Compute the power by repeated squaring, on diagonals that are indexed by row."""
    size, (value, diagonal) = adjacency.size, entries
    differences = adjacency.source - adjacency.target
    offsets = [-offset if reverse else offset for offset in factor.offsets or ()]
    base = {k: adjacency.sum_at("target", value * (differences == k)) for k in offsets}
    base |= {} if diagonal is None else {0: diagonal}

    def multiply(
        left: dict[int, Tensor], right: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        product: dict[int, Tensor] = {}
        for i, u in left.items():
            for j, v in right.items():
                if abs(i + j) < size:  # u is zero in the rows that wrap around
                    term = u * v.roll(-i)
                    product[i + j] = product[i + j] + term if i + j in product else term
        return product

    power = base
    for bit in f"{exponent:b}"[1:]:
        power = multiply(power, power)
        power = multiply(power, base) if bit == "1" else power
    offsets = sorted(power)
    spans = {k: (max(-k, 0), size - max(k, 0)) for k in offsets}
    arange = functools.partial(torch.arange, device=value.device)
    empty = differences[:0]
    row = torch.cat([empty, *(arange(*spans[k]) for k in offsets)])
    col = torch.cat([empty, *(arange(*spans[k]) + k for k in offsets)])
    value = torch.cat([value[:0], *(power[k][slice(*spans[k])] for k in offsets)])
    return ops.plan_matrix(row, col, size, tuple(offsets))(value)
