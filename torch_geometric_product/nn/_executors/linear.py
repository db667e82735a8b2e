"""Runs the PyG convs that are sparse products and linear layers, without product edges.

Only unmodified instances of the exact types qualify. All others run as in
``generic.py``, with the same results.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric import nn as pyg

from torch_geometric_product import ops
from torch_geometric_product._compat import initialize_lazy_linear, is_unmodified
from torch_geometric_product.nn._base import check_input
from torch_geometric_product.nn._executors.base import LinearFilter
from torch_geometric_product.nn._executors.generic import GenericExecutor
from torch_geometric_product.nn._executors.signature import (
    FILTER_CONVS,
    LINEAR_TYPES,
    check_same_channels,
)
from torch_geometric_product.product.domains.base import Domain
from torch_geometric_product.product.normalization import (
    Normalization,
    compute_aggregation,
    compute_gcn,
    compute_scaled_laplacian,
)

type _Terms = tuple[Normalization, dict[int, Any]]

_AGGREGATIONS = {
    "add": pyg.SumAggregation,
    "sum": pyg.SumAggregation,
    "mean": pyg.MeanAggregation,
}


class FilterExecutor(GenericExecutor):
    """Describes a conv as a polynomial in one shift."""

    @staticmethod
    def supports(conv: Module) -> bool:
        return type(conv) in FILTER_CONVS

    def run(self, domain: Domain, x: Tensor, axis: int) -> Tensor | LinearFilter:
        conv = self.conv
        terms = _read_terms(conv) if has_linear_aggregation(conv) else None
        if terms is None or not all(is_plain_linear(m, x) for m in terms[1].values()):
            return super().run(domain, x, axis)
        normalization, linears = terms
        shift = domain.get_shift(axis, normalization, x)
        if type(conv) is pyg.SAGEConv and conv.normalize:
            y = apply_filters([LinearFilter(shift, linears)], x)
            return torch.nn.functional.normalize(y, dim=-1)
        if type(conv) in (pyg.GCNConv, pyg.ChebConv):
            return LinearFilter(shift, linears, conv.bias)
        return LinearFilter(shift, linears)


class GINExecutor(GenericExecutor):
    """Aggregates with a shift, and then runs the conv's own network."""

    @staticmethod
    def supports(conv: Module) -> bool:
        return type(conv) is pyg.GINConv

    def run(self, domain: Domain, x: Tensor, axis: int) -> Tensor | LinearFilter:
        conv = self.conv
        if not has_linear_aggregation(conv) or self.get_signature().mixes_graphs:
            return super().run(domain, x, axis)
        normalization = Normalization(compute_aggregation, (False, conv.aggr == "mean"))
        y = domain.get_shift(axis, normalization, x).multiply(x)
        return apply_gin_network(conv, x, y)


def apply_gin_network(conv: Any, x: Tensor, aggregated: Tensor) -> Tensor:
    """Return ``conv.nn((1 + conv.eps) * x + aggregated)``."""
    return apply_to_rows(conv.nn, aggregated.addcmul((1 + conv.eps).to(x.dtype), x))


def apply_to_rows(network: Module, x: Tensor) -> Tensor:
    """On more than two dimensions, a ``BatchNorm`` would normalize the wrong one."""
    rows = network(x.flatten(0, -2))
    return rows.reshape(*x.shape[:-1], rows.size(-1))


def has_linear_aggregation(conv: Any) -> bool:
    """Return whether an unmodified conv takes the sum or the mean of its messages."""
    return (
        isinstance(conv.aggr, str)
        and type(conv.aggr_module) is _AGGREGATIONS.get(conv.aggr)
        and has_standard_propagation(conv)
    )


def has_standard_propagation(conv: Any) -> bool:
    """Return whether nothing observes, changes or reverses the conv's messages."""
    return (
        conv.flow == "source_to_target"
        and not conv.explain
        and is_unmodified(conv)
        and is_unmodified(conv.aggr_module)
    )


def apply_filters(filters: Sequence[LinearFilter], x: Tensor) -> Tensor:
    """Return the sum of the filters, in one pass."""
    variables = range(len(filters))
    weights: dict[tuple[int, ...], Tensor] = {}
    biases = []
    out_channels = []
    for variable, (_, linears, conv_bias) in enumerate(filters):
        for k, linear in linears.items():
            weight = linear.weight
            check_input(x, weight.size(1), weight)
            out_channels.append(weight.size(0))
            check_same_channels(out_channels)
            power = tuple([k * (v == variable) for v in variables])
            if power in weights:
                weight = weight + weights[power]
            weights[power] = weight
            biases.append(linear.bias)
        biases.append(conv_bias)
    biases = [bias for bias in biases if bias is not None]
    return ops.polynomial_filter(
        ops.Polynomial(tuple(weights), tuple(variables), (True,) * len(filters)),
        [linear_filter.shift for linear_filter in filters],
        x,
        weight=torch.stack(list(weights.values())).mT,
        bias=sum(biases[1:], biases[0]) if biases else None,
    )


def _read_terms(conv: Any) -> _Terms | None:
    """Return the conv's shift and the linear layer of each power, if it has them."""
    kind = type(conv)
    is_mean = conv.aggr == "mean"
    is_weighted = kind is not pyg.SAGEConv
    aggregation = Normalization(compute_aggregation, (is_weighted, is_mean))
    if kind is pyg.GraphConv:
        return aggregation, {0: conv.lin_root, 1: conv.lin_rel}
    if kind is pyg.SAGEConv and not conv.project:
        if conv.root_weight:
            return aggregation, {0: conv.lin_r, 1: conv.lin_l}
        return aggregation, {1: conv.lin_l}
    if kind is pyg.ChebConv and not is_mean:
        laplacian = Normalization(compute_scaled_laplacian, (conv.normalization,))
        return laplacian, dict(enumerate(conv.lins))
    # GCNConv would propagate a bias of its linear layer.
    if kind is not pyg.GCNConv or getattr(conv.lin, "bias", None) is not None:
        return None
    if not conv.normalize:
        return aggregation, {1: conv.lin}
    if is_mean:
        return None
    options = conv.improved, conv.add_self_loops
    return Normalization(compute_gcn, options), {1: conv.lin}


def is_plain_linear(module: Module, x: Tensor) -> bool:
    """A lazy layer is initialized here, since that removes its hook."""
    if type(module) not in LINEAR_TYPES:
        return False
    initialize_lazy_linear(module, x)
    return is_unmodified(module)
