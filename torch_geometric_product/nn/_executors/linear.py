"""Runs the PyG convs that are sparse products and linear layers, without product edges.

Only unmodified instances of the exact types qualify. All others run in
``_generic_convs``, with the same results.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric import nn as pyg

from torch_geometric_product import ops
from torch_geometric_product._compat import (
    has_hooks,
    has_overridden_methods,
    initialize_lazy_linear,
)
from torch_geometric_product.nn._base import check_input
from torch_geometric_product.product.dilation import build_shift_matrix
from torch_geometric_product.product.domains.edge_index import AnyFactor, SignalLayout
from torch_geometric_product.product.normalization import (
    Normalization,
    compute_aggregation,
    compute_gcn,
    compute_scaled_laplacian,
)

FILTER_CONVS = (pyg.GCNConv, pyg.SAGEConv, pyg.GraphConv, pyg.ChebConv)
LINEAR_TYPES = (pyg.Linear, torch.nn.Linear)
_AGGREGATIONS = {
    "add": pyg.SumAggregation,
    "sum": pyg.SumAggregation,
    "mean": pyg.MeanAggregation,
}


class LinearFilter(NamedTuple):
    """The conv ``Σₖ linears[k](Tₖ(S) x) + bias``, for a normalized adjacency S."""

    normalization: Normalization
    linears: dict[int, Any]
    bias: Tensor | None = None


def is_fusable(conv: Any) -> bool:
    """Return whether the conv's aggregated messages are a sparse product."""
    if type(conv) not in FILTER_CONVS and type(conv) is not pyg.GINConv:
        return False
    aggregation = conv.aggr_module
    return (
        isinstance(conv.aggr, str)
        and type(aggregation) is _AGGREGATIONS.get(conv.aggr)
        and conv.flow == "source_to_target"
        and not conv.explain
        and is_unmodified(conv)
        and is_unmodified(aggregation)
    )


def is_unmodified(module: Module) -> bool:
    return not has_hooks(module) and not has_overridden_methods(module)


def read_filter(
    conv: Any, axis: int, layout: SignalLayout, x: Tensor
) -> LinearFilter | None:
    """Return a fusable conv as a filter, if it is one. Initializes lazy layers."""
    kind, mean = type(conv), conv.aggr == "mean"
    aggregation = Normalization(compute_aggregation, (kind is not pyg.SAGEConv, mean))
    if kind is pyg.SAGEConv and not conv.project:
        root = {0: conv.lin_r} if conv.root_weight else {}
        result = LinearFilter(aggregation, {**root, 1: conv.lin_l})
    elif kind is pyg.GraphConv:
        result = LinearFilter(aggregation, {0: conv.lin_root, 1: conv.lin_rel})
    elif kind is pyg.ChebConv and not mean:
        laplacian = _describe_laplacian(conv, axis, layout)
        result = LinearFilter(laplacian, dict(enumerate(conv.lins)), conv.bias)
    elif kind is not pyg.GCNConv or getattr(conv.lin, "bias", None) is not None:
        return None  # GCNConv would propagate a bias of its linear layer
    elif not conv.normalize:
        result = LinearFilter(aggregation, {1: conv.lin}, conv.bias)
    elif not mean:
        gcn = Normalization(compute_gcn, (conv.improved, conv.add_self_loops))
        result = LinearFilter(gcn, {1: conv.lin}, conv.bias)
    else:
        return None
    for linear in result.linears.values():
        if type(linear) not in LINEAR_TYPES:
            return None
        initialize_lazy_linear(linear, x)
        if not is_unmodified(linear):
            return None
    return result


def _describe_laplacian(
    conv: pyg.ChebConv, axis: int, layout: SignalLayout
) -> Normalization:
    factor, fiber = layout.factors[axis], None
    # Without a normalization, λmax differs between fibers.
    if layout.has_single_axis and conv.normalization is None:
        fiber = factor.remember("fiber", lambda: layout.number_fibers(axis, conv))
    options = conv.normalization, get_lambda_max(factor), fiber
    return Normalization(compute_scaled_laplacian, options)


def get_lambda_max(factor: AnyFactor) -> Tensor | None:
    lambda_max = factor.lambda_max
    if lambda_max is not None and lambda_max.numel() != 1:
        raise ValueError(
            "ChebConv needs one lambda_max for a factor, but it has "
            f"{lambda_max.numel()}; apply LaplacianLambdaMax to the whole graph of "
            "that factor"
        )
    return lambda_max


def apply_filters(
    filters: dict[int, LinearFilter], layout: SignalLayout, x: Tensor
) -> Tensor:
    """Return the sum of the filters, each along its factor, in one pass."""
    thetas: dict[tuple[int, ...], Tensor] = {}
    biases, matrices, out_channels = [], [], []
    for axis, (normalization, linears, conv_bias) in filters.items():
        for k, linear in linears.items():
            weight = linear.weight
            check_input(x, weight.size(1), weight)
            out_channels.append(weight.size(0))
            if weight.size(0) != out_channels[0]:
                check_same_channels(out_channels)
            power = tuple([k if other == axis else 0 for other in filters])
            thetas[power] = weight + thetas[power] if power in thetas else weight
            biases.append(linear.bias)
        biases.append(conv_bias)
        matrices.append(build_shift_matrix(layout.factors[axis], x, normalization))
    biases = [bias for bias in biases if bias is not None]
    return ops.polynomial_filter(
        ops.Polynomial(
            tuple(thetas),
            tuple(filters),
            (True,) * len(filters),
            layout.has_single_axis,
        ),
        matrices,
        x,
        torch.stack(list(thetas.values())).mT,
        sum(biases[1:], biases[0]) if biases else None,
    )


def apply_gin(conv: pyg.GINConv, axis: int, layout: SignalLayout, x: Tensor) -> Tensor:
    matrix = build_shift_matrix(
        layout.factors[axis],
        x,
        Normalization(compute_aggregation, (False, conv.aggr == "mean")),
    )
    y = ops.spmm(matrix, x, layout.get_dim(axis)).addcmul((1 + conv.eps).to(x.dtype), x)
    # On more than two dimensions, a BatchNorm would normalize the wrong one.
    rows = conv.nn(y.flatten(0, -2))
    return rows.reshape(*x.shape[:-1], rows.size(-1))


def check_same_channels(out_channels: list[int]) -> None:
    if any(count != out_channels[0] for count in out_channels):
        raise ValueError(
            f"order='sum' adds the outputs of convs, but they have {out_channels} "
            "channels; give them all the same out_channels"
        )
