"""Runs attention, ``GINEConv``, and max or min aggregation, without product edges.

Only unmodified instances of the exact types qualify. All others run as in
``generic.py``, with the same results.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch_geometric import nn as pyg
from torch_geometric.utils import add_self_loops, remove_self_loops

from torch_geometric_product._graph_io import Edges
from torch_geometric_product.nn._executors.base import LinearFilter
from torch_geometric_product.nn._executors.generic import GenericExecutor
from torch_geometric_product.nn._executors.linear import (
    apply_gin_network,
    apply_to_rows,
    has_standard_propagation,
    is_plain_linear,
)
from torch_geometric_product.nn._executors.signature import ATTENTION_CONVS
from torch_geometric_product.ops import get_backend
from torch_geometric_product.ops.aggregate import (
    Aggregation,
    EdgePlan,
    aggregate,
    is_efficient,
    plan_edges,
)
from torch_geometric_product.product.adjacency import Adjacency, SparseAdjacency
from torch_geometric_product.product.domains.base import Domain

_REDUCTIONS = {
    pyg.SumAggregation: "sum",
    pyg.MaxAggregation: "max",
    pyg.MinAggregation: "min",
}


class _Call(NamedTuple):
    """The aggregation of one conv along one dimension, with the conv's edge values."""

    aggregation: Aggregation
    dim: int
    plan: EdgePlan
    edge_attr: Tensor | None

    def aggregate(
        self, x: Tensor, edge_attr: Tensor | None, scale: Tensor | None = None
    ) -> Tensor:
        return aggregate(
            self.aggregation,
            self.plan,
            x,
            dim=self.dim,
            edge_attr=edge_attr,
            scale=scale,
        )

    def project_edges(self, linear: Module | None) -> Tensor | None:
        if linear is None or self.edge_attr is None:
            return self.edge_attr
        return linear(self.edge_attr)


class AttentionExecutor(GenericExecutor):
    """Runs the conv's linear layers around ``ops.aggregate``."""

    @staticmethod
    def supports(conv: Any) -> bool:
        if type(conv) not in _FUNCTIONS:
            return False
        reduce = _REDUCTIONS.get(type(conv.aggr_module))
        if type(conv) in ATTENTION_CONVS:
            return reduce == "sum"
        if type(conv) is pyg.GINEConv:
            return reduce is not None
        return reduce in ("max", "min")  # a sum is a sparse product

    def run(self, domain: Domain, x: Tensor, axis: int) -> Tensor | LinearFilter:
        conv = self.conv
        kernel = None
        if type(conv) is pyg.GINEConv and type(conv.aggr_module) is pyg.SumAggregation:
            kernel = domain.get_gine_kernel(axis)
        if kernel is None:
            return super().run(domain, x, axis)
        edges = domain.get_adjacency(axis).get_edges()
        attr: Any = _select_features(conv, edges, x).edge_attr
        if not self._can_fuse(x, attr):
            return super().run(domain, x, axis)
        if conv.lin is not None:
            attr = conv.lin(attr)
        return apply_to_rows(conv.nn, kernel(x, attr, 1 + conv.eps))

    def run_fibers(
        self, x: Tensor, adjacency: Adjacency, dim: int, *, axis: int
    ) -> Tensor:
        conv = self.conv
        edges = _select_features(conv, adjacency.get_edges(), x)
        _validate_edge_channels(conv, edges.edge_attr, axis)
        if self._can_fuse(x, edges.edge_attr):
            aggregation = _describe_aggregation(conv, x, edges.edge_attr)
            if is_efficient(aggregation, x, dim):
                call = _Call(aggregation, dim, *_prepare_edges(conv, adjacency, edges))
                return _FUNCTIONS[type(conv)](conv, x, call)
        return super().run_fibers(x, adjacency, dim, axis=axis)

    def _can_fuse(self, x: Tensor, edge_attr: Tensor | None) -> bool:
        conv = self.conv
        if not self.supports(conv) or not has_standard_propagation(conv):
            return False
        if (
            type(conv) in (pyg.GINConv, pyg.GINEConv)
            and self.get_signature().mixes_graphs
        ):
            return False
        if edge_attr is None:
            has_valid_edges = "edge_attr" not in self._signature.required
        else:
            has_valid_edges = edge_attr.dim() == 2 and edge_attr.is_floating_point()
            if type(conv) is pyg.GINEConv and conv.lin is None:
                has_valid_edges &= edge_attr.size(-1) == x.size(-1)
        return has_valid_edges and _has_plain_linears(conv, x, edge_attr)


def _select_features(conv: Any, edges: Edges, x: Tensor) -> Edges:
    """Return the edges with the features that the conv reads, which may be weights."""
    attr = None
    if type(conv) is pyg.GraphConv and edges.edge_weight is not None:
        attr = edges.edge_weight.unsqueeze(1).expand(-1, x.size(-1))
    elif type(conv) is pyg.GINEConv or getattr(conv, "edge_dim", None):
        attr = edges.edge_attr
        if attr is not None and attr.is_floating_point():
            attr = attr.to(x.dtype)
    return edges._replace(edge_attr=attr)


def _validate_edge_channels(conv: Any, edge_attr: Tensor | None, axis: int) -> None:
    edge_dim = getattr(conv, "edge_dim", None) or -1  # which is -1 in a lazy layer
    if edge_attr is None or edge_attr.dim() != 2 or edge_dim < 0:
        return
    if edge_attr.size(1) != edge_dim:
        raise ValueError(
            f"{type(conv).__name__} has edge_dim={edge_dim}, but the edge_attr of "
            f"factor {axis} has {edge_attr.size(1)} channels; pass "
            f"edge_dim={edge_attr.size(1)}"
        )


def _has_plain_linears(conv: Any, x: Tensor, edge_attr: Tensor | None) -> bool:
    """Check the linear layers that the conv would call, and initialize lazy ones."""
    inputs: dict[str, Tensor | None] = {"aggr_module": None, "nn": None}
    inputs["lin" if type(conv) is pyg.GINEConv else "lin_edge"] = edge_attr
    if type(conv) is pyg.TransformerConv and not conv.root_weight:
        inputs["lin_skip"] = None
    for name, linear in conv.named_children():
        z = inputs.get(name, x)
        if z is not None and not is_plain_linear(linear, z):
            return False
        if type(conv) is pyg.GATConv and getattr(linear, "bias", None) is not None:
            return False
    return True


def _describe_aggregation(
    conv: Any, x: Tensor, edge_attr: Tensor | None
) -> Aggregation:
    kind = type(conv)
    if kind in ATTENTION_CONVS:
        return Aggregation(
            message="dot" if kind is pyg.TransformerConv else "additive",
            value_channels=conv.out_channels,
            heads=conv.heads,
            key_channels=1 if kind is pyg.GATConv else conv.out_channels,
            negative_slope=getattr(conv, "negative_slope", 0.0),
            dropout=conv.dropout if conv.training else 0.0,
        )
    message = "copy"
    if edge_attr is not None:
        message = "relu" if kind is pyg.GINEConv else "multiply"
    return Aggregation(message, x.size(-1), _REDUCTIONS[type(conv.aggr_module)])


def _prepare_edges(
    conv: Any, adjacency: Adjacency, edges: Edges
) -> tuple[EdgePlan, Tensor | None]:
    """Return the plan and the features of the edges, with the conv's own self loops."""
    adds_loops = getattr(conv, "add_self_loops", False)

    def list_edges(attr: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if not adds_loops:
            return edges.edge_index, attr
        index, attr = _remove_self_loops(adjacency, edges.edge_index, attr)
        return add_self_loops(index, attr, conv.fill_value, num_nodes=edges.num_nodes)

    cache = adjacency.cache
    if isinstance(adjacency, SparseAdjacency):
        cache = adjacency.pattern.cache
    plan = cache.get_or_compute(
        ("aggregate", adds_loops, get_backend(edges.edge_index).name),
        lambda: plan_edges(list_edges(None)[0], edges.num_nodes),
    )
    if edges.edge_attr is None:
        return plan, None
    return plan, list_edges(edges.edge_attr)[1]


def _remove_self_loops(
    adjacency: Adjacency, index: Tensor, attr: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """An edge list knows its self loops, so no size depends on a tensor's values."""
    if not isinstance(adjacency, SparseAdjacency):
        return remove_self_loops(index, attr)
    if attr is not None:
        attr = adjacency.remove_loops(attr)
    return torch.stack([adjacency.pattern.source, adjacency.pattern.target]), attr


def _run_gat(conv: Any, x: Tensor, call: _Call) -> Tensor:
    """GAT is GATv2 with scalar queries and keys, which are linear in x."""

    def fold(att: Tensor, linear: Any) -> Tensor:
        weight = linear.weight.unflatten(0, att.shape[1:])
        return (att.view(*att.shape[1:], 1) * weight).sum(1)

    source = target = conv.lin
    if conv.lin is None:
        source = conv.lin_src
        target = conv.lin_dst
    weights = [fold(conv.att_dst, target), fold(conv.att_src, source), source.weight]
    edge_attr = call.edge_attr
    if edge_attr is not None:
        edge_attr = functional.linear(edge_attr, fold(conv.att_edge, conv.lin_edge))
    signal = functional.linear(x, torch.cat(weights))
    y = call.aggregate(signal, edge_attr, x.new_ones(conv.heads))
    return _add_residual_and_bias(conv, x, _merge_heads(conv, y))


def _run_gatv2(conv: Any, x: Tensor, call: _Call) -> Tensor:
    target = conv.lin_r
    if conv.share_weights:
        target = conv.lin_l
    signal = _project(x, [target, conv.lin_l])
    y = call.aggregate(signal, call.project_edges(conv.lin_edge), conv.att)
    return _add_residual_and_bias(conv, x, _merge_heads(conv, y))


def _run_transformer(conv: Any, x: Tensor, call: _Call) -> Tensor:
    signal = _project(x, [conv.lin_query, conv.lin_key, conv.lin_value])
    scale = x.new_full((conv.heads, conv.out_channels), conv.out_channels**-0.5)
    y = call.aggregate(signal, call.project_edges(conv.lin_edge), scale)
    y = _merge_heads(conv, y)
    if not conv.root_weight:
        return y
    root = conv.lin_skip(x)
    if conv.lin_beta is None:
        return y + root
    beta = conv.lin_beta(torch.cat([y, root, y - root], dim=-1)).sigmoid()
    return beta * root + (1 - beta) * y


def _run_gin(conv: Any, x: Tensor, call: _Call) -> Tensor:
    y = call.aggregate(x, call.project_edges(getattr(conv, "lin", None)))
    return apply_gin_network(conv, x, y)


def _run_sage(conv: Any, x: Tensor, call: _Call) -> Tensor:
    source = conv.lin(x).relu() if conv.project else x
    y = conv.lin_l(call.aggregate(source, None))
    if conv.root_weight:
        y = y + conv.lin_r(x)
    if conv.normalize:
        y = functional.normalize(y, dim=-1)
    return y


def _run_graph_conv(conv: Any, x: Tensor, call: _Call) -> Tensor:
    return conv.lin_rel(call.aggregate(x, call.edge_attr)) + conv.lin_root(x)


_FUNCTIONS = {
    pyg.GATConv: _run_gat,
    pyg.GATv2Conv: _run_gatv2,
    pyg.TransformerConv: _run_transformer,
    pyg.GINEConv: _run_gin,
    pyg.GINConv: _run_gin,
    pyg.SAGEConv: _run_sage,
    pyg.GraphConv: _run_graph_conv,
}


def _project(x: Tensor, linears: list[Any]) -> Tensor:
    """Return the concatenated outputs of the layers, from one matrix product."""
    weight = torch.cat([linear.weight for linear in linears])
    if all(linear.bias is None for linear in linears):
        return functional.linear(x, weight)
    biases = [
        weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias
        for linear in linears
    ]
    return functional.linear(x, weight, torch.cat(biases))


def _merge_heads(conv: Any, y: Tensor) -> Tensor:
    if conv.concat:
        return y
    return y.unflatten(-1, (conv.heads, conv.out_channels)).mean(-2)


def _add_residual_and_bias(conv: Any, x: Tensor, y: Tensor) -> Tensor:
    if conv.res is not None:
        y = y + conv.res(x)
    if conv.bias is not None:
        y = y + conv.bias
    return y
