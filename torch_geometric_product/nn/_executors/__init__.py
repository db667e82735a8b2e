"""One step of a ``ProductConv``: chooses how each conv runs, and adds their outputs."""

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric import nn as pyg

from torch_geometric_product.nn._executors.generic import apply_generic_conv
from torch_geometric_product.nn._executors.linear import (
    apply_filters,
    apply_gin,
    check_same_channels,
    is_fusable,
    read_filter,
)
from torch_geometric_product.nn._executors.signature import (
    infer_channels,
    read_signature,
)
from torch_geometric_product.nn.axis_module import AxisModule
from torch_geometric_product.product.domains.edge_index import SignalLayout
from torch_geometric_product.product.domains.sharded import Sharding

type Step = list[tuple[int, Module]]
"""Each conv with its axis. One more axis stands for the off-axis edges."""


def apply_factor_convs(step: Step, layout: SignalLayout, x: Tensor) -> Tensor:
    """Return the sum of the convs along their factors. Linear ones share one pass."""
    filters, outputs = {}, []
    for axis, conv in step:
        if layout.sharding.splits and layout.sharding.is_split(1 + axis):
            outputs.append(_apply_on_whole_fibers(conv, axis, layout, x))
            continue
        if axis == len(layout.factors) and not isinstance(conv, AxisModule):
            rows, off_axis = x.flatten(1, -2), layout.select_off_axis(x)
            y = apply_factor_convs([(0, conv)], off_axis, rows)
            outputs.append(y.unflatten(1, x.shape[1:-1]))
            continue
        if isinstance(conv, AxisModule):
            if layout.has_single_axis or axis == len(layout.factors):
                raise ValueError(
                    "AxisModule needs fibers of equal length, which the edge_index "
                    "call, a subgraph and off-axis edges do not have; use it for a "
                    "factor of a complete ProductGraph"
                )
            outputs.append(conv(x, layout.get_dim(axis)))
            continue
        can_fuse = is_fusable(conv)
        linear_filter = read_filter(conv, axis, layout, x) if can_fuse else None
        if linear_filter is None:
            signature = read_signature(conv)
            if can_fuse and type(conv) is pyg.GINConv and not signature.mixes_graphs:
                outputs.append(apply_gin(conv, axis, layout, x))
            else:
                outputs.append(apply_generic_conv(conv, signature, axis, layout, x))
        elif type(conv) is pyg.SAGEConv and conv.normalize:
            y = apply_filters({axis: linear_filter}, layout, x)
            outputs.append(torch.nn.functional.normalize(y, dim=-1))
        else:
            filters[axis] = linear_filter
    if filters:
        outputs.append(apply_filters(filters, layout, x))
    if len(outputs) > 1:
        check_same_channels([y.size(-1) for y in outputs])
    return sum(outputs[1:], outputs[0])


def _apply_on_whole_fibers(
    conv: Module, axis: int, layout: SignalLayout, x: Tensor
) -> Tensor:
    def apply_conv(z: Tensor, sharding: Sharding) -> Tensor:
        return apply_factor_convs([(axis, conv)], layout._replace(sharding=sharding), z)

    return layout.sharding.map_fibers(apply_conv, x, 1 + axis)


def check_channels(step: Step, count: int, seen_channels: dict[int, int]) -> None:
    """Check that each conv gets the channels that it declares, or got before."""
    for axis, conv in step:
        expected = infer_channels(conv)[0] or seen_channels.setdefault(id(conv), count)
        if count != expected:
            raise ValueError(
                f"the {type(conv).__name__} of factor {axis} takes {expected} "
                f"channels, but gets {count}; a conv that is reused must keep its "
                "number of channels, so match them or give a conv for each step"
            )
