"""Runs any conv along a factor, on a batch of copies of the factor's edges.

A *fiber* is one copy of a factor: the nodes of one sample that agree in all other
coordinates. The result is that of the conv on each fiber alone, except that a
``BatchNorm`` sees the rows of all fibers.
"""

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_geometric_product._compat import is_exporting, override_edge_mask
from torch_geometric_product._graph_io import Edges
from torch_geometric_product._validation import validate_graph_size
from torch_geometric_product.nn._executors.linear import get_lambda_max, is_unmodified
from torch_geometric_product.nn._executors.signature import (
    ATTENTION_CONVS,
    ConvSignature,
)
from torch_geometric_product.ops import get_accumulator_dtype
from torch_geometric_product.product.domains.edge_index import (
    AnyFactor,
    EdgeSubset,
    SignalLayout,
)
from torch_geometric_product.product.edges import copy_edges

_CHUNK_NUMEL = 2**20  # elements in the messages of one call
_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm)


class _Call(NamedTuple):
    """A conv along one factor."""

    conv: Module
    signature: ConvSignature
    factor: AnyFactor
    axis: int

    def run(
        self,
        rows: Tensor,
        edges: Edges,
        fiber: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        arguments = self._select_arguments(edges, rows)
        if fiber is not None and "batch" in self.signature.accepted:
            arguments["batch"] = fiber
        index = edges.edge_index
        with (
            contextlib.nullcontext()
            if mask is None
            else override_edge_mask(self.conv, mask, index[0] == index[1])
        ):
            y = self.conv(rows, index, **arguments)
        if not isinstance(y, Tensor) or y.dim() != 2 or y.size(0) != rows.size(0):
            actual = list(y.shape) if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise TypeError(
                f"{type(self.conv).__name__} must return one tensor [nodes, channels], "
                f"but returns {actual}; wrap it in a module that selects that tensor"
            )
        return y

    def _select_arguments(self, edges: Edges, x: Tensor) -> dict[str, Tensor | None]:
        accepted, required, edge_channels, _ = self.signature
        _, weight, _, attr = edges
        dtype = x.dtype
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            dtype = get_accumulator_dtype(dtype)  # weights may not fit half precision
        arguments: dict[str, Tensor | None] = dict.fromkeys(required)
        if weight is None and "edge_weight" in required:
            weight = x.new_ones(edges.edge_index.size(1))
        if weight is not None and "edge_weight" in accepted:
            arguments["edge_weight"] = weight.to(dtype)
        if (
            attr is not None
            and "edge_attr" in accepted
            and edge_channels in (None, attr.size(-1))
        ):
            arguments["edge_attr"] = (
                attr.to(x.dtype) if attr.is_floating_point() else attr
            )
        elif "edge_attr" in required:
            raise ValueError(
                f"{type(self.conv).__name__} needs edge_attr, but factor {self.axis} "
                "has none; pass edge_attr to that Factor, or with the edge_index"
            )
        if (
            "lambda_max" in accepted
            and (lambda_max := get_lambda_max(self.factor)) is not None
        ):
            arguments["lambda_max"] = lambda_max
        return arguments


def apply_generic_conv(
    conv: Module, signature: ConvSignature, axis: int, layout: SignalLayout, x: Tensor
) -> Tensor:
    factor, dim = layout.factors[axis], layout.get_dim(axis)
    call, edges = _Call(conv, signature, factor, axis), factor.edges(self_loops=True)
    by_fiber = x.movedim(dim, -2)
    size, copy_count = x.size(dim), math.prod(by_fiber.shape[:-2])
    message_count, can_split = edges.edge_index.size(1) + size, _can_split(conv, x)
    if not is_exporting():  # a limit would restrict its symbolic batch size
        validate_graph_size(
            copy_count * (size if can_split else message_count),
            f"running {type(conv).__name__} on copies of factor {axis}",
            "use a smaller batch, or a GCN, SAGE, GIN, GraphConv or Cheb conv",
        )
    rows = by_fiber.flatten(0, -2)
    message_numel = message_count * x.size(-1)
    if can_split and copy_count * message_numel > 2 * _CHUNK_NUMEL:
        chunks = rows.split(size * max(_CHUNK_NUMEL // message_numel, 1))
        y = torch.cat(
            [call.run(z, copy_edges(edges, len(z) // size, 1)) for z in chunks]
        )
    else:
        is_single = not is_exporting() and copy_count == 1
        copies = edges if is_single else copy_edges(edges, copy_count, 1)
        mask = None
        if isinstance(factor, EdgeSubset) and factor.mask is not None:
            mask = factor.mask[factor.get_ids(self_loops=True)].repeat(copy_count)
        if "batch" in signature.accepted or signature.mixes_graphs:
            y = _run_with_fibers(call, layout, rows, copies, mask)
        else:
            y = call.run(rows, copies, mask=mask)
    return y.reshape(*by_fiber.shape[:-1], y.size(-1)).movedim(-2, dim).contiguous()


def _can_split(conv: Module, x: Tensor) -> bool:
    """Return whether to run a few copies at a time, so that messages stay in cache."""
    return (
        type(conv) in ATTENTION_CONVS  # which keep no statistics across copies
        and x.is_cpu
        and not torch.compiler.is_compiling()
        and not conv.explain
        and is_unmodified(conv)
    )


def _run_with_fibers(
    call: _Call, layout: SignalLayout, rows: Tensor, edges: Edges, mask: Tensor | None
) -> Tensor:
    """Run a conv that treats graphs as units, with each fiber's rows consecutive."""
    size = call.factor.num_nodes
    if size and not rows.size(0):  # PyG's graph-level modules need one graph
        rows = torch.nn.functional.pad(rows, (0, 0, 0, size))
        edges = call.factor.edges(self_loops=True)
        return _run_with_fibers(call, layout, rows, edges, None)[:0]
    fiber = torch.arange(rows.size(0), device=rows.device) // size
    position = None
    if layout.has_single_axis:
        in_sample = layout.number_fibers(call.axis, call.conv)
        keys = fiber * size + in_sample.repeat(rows.size(0) // max(size, 1))
        fiber, order = keys.unique(return_inverse=True)[1].sort(stable=True)
        position = order.argsort()
        rows, edges = rows[order], edges._replace(edge_index=position[edges.edge_index])
    if call.signature.mixes_graphs and rows.size(0):
        y = _run_each_fiber(call, rows, edges, fiber, mask)
    else:
        y = call.run(rows, edges, fiber, mask)
    return y if position is None else y[position]


def _run_each_fiber(
    call: _Call, rows: Tensor, edges: Edges, fiber: Tensor, mask: Tensor | None
) -> Tensor:
    if any(isinstance(module, _BATCH_NORMS) for module in call.conv.modules()):
        raise ValueError(
            f"{type(call.conv).__name__} has a BatchNorm, which must see all fibers, "
            "and a graph-level norm that is given no batch vector, which must see one; "
            "use only one of them, or a conv whose forward takes batch"
        )
    sizes, edge_fiber = fiber.bincount().tolist(), fiber[edges.edge_index[1]]
    edge_ids = edge_fiber.argsort(stable=True).split(
        edge_fiber.bincount(minlength=len(sizes)).tolist()
    )
    outputs, start = [], 0
    for z, ids in zip(rows.split(sizes), edge_ids, strict=True):
        part = edges.select(ids)
        part = part._replace(edge_index=part.edge_index - start)
        outputs.append(
            call.run(
                z, part, fiber.new_zeros(len(z)), None if mask is None else mask[ids]
            )
        )
        start += len(z)
    return torch.cat(outputs)
