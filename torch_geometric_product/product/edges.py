"""Builds and splits edge lists: chains, and the edges of a product."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from torch_geometric_product._graph_io import Edges
from torch_geometric_product._validation import validate_graph_size


class AxisEdges(NamedTuple):
    """The indices of an axis's edges, and ``EdgePattern``'s ``split_ids`` of those."""

    edge_ids: Tensor
    split_ids: tuple[Tensor, Tensor] | None = None


def build_chain(
    num_nodes: int,
    directed: bool,
    *,
    closed: bool = False,
    device: torch.device | None = None,
) -> Tensor:
    """Return the ``edge_index`` of a path, or of a cycle if ``closed``."""
    nodes = torch.arange(num_nodes, device=device)
    if closed:
        index = torch.stack([nodes, nodes.roll(-1)])
    else:
        index = torch.stack([nodes[:-1], nodes[1:]])
    if directed:
        return index
    return torch.cat([index, index.flip(0)], dim=1)


def select_columns(matrix: Tensor, column_ids: Tensor) -> Tensor:
    """Return ``matrix[:, column_ids]``, faster than ``index_select`` does on a CPU."""
    if not torch.compiler.is_compiling() and column_ids.numel() == 0:
        return matrix[:, :0]  # a view needs no launch
    return matrix.gather(1, column_ids.expand(matrix.size(0), -1))


def remove_loops(edges: Edges) -> Edges:
    source, target = edges.edge_index
    return edges.select((source != target).nonzero()[:, 0])


def copy_edges(edges: Edges, outer_size: int, inner_size: int) -> Edges:
    """Return a factor's edges in the product ``(outer_size, n, inner_size)``."""
    index, weight, size, attr = edges
    outer = torch.arange(outer_size, device=index.device).view(-1, 1, 1)
    offsets = outer * size * inner_size + torch.arange(inner_size, device=index.device)

    def repeat(values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        shape = (outer_size, values.size(0), inner_size, *values.shape[1:])
        return values[None, :, None].expand(shape).flatten(0, 2)

    copies = (index[:, None, :, None] * inner_size + offsets).flatten(1)
    return Edges(copies, repeat(weight), outer_size * size * inner_size, repeat(attr))


def count_nodes_and_edges(factors: Sequence[Edges]) -> int:
    nodes = math.prod(factor.num_nodes for factor in factors)
    return nodes + sum(f.edge_index.size(1) * (nodes // f.num_nodes) for f in factors)


def build_product_edges(factors: Sequence[Edges]) -> Edges:
    """Return all edges of the row-major product, factor by factor."""
    shape = [factor.num_nodes for factor in factors]
    validate_graph_size(
        count_nodes_and_edges(factors),
        f"the product of shape {tuple(shape)}",
        "pass the ProductGraph itself to the layers, which never build it",
    )
    return concatenate_edges(
        [
            copy_edges(factor, math.prod(shape[:axis]), math.prod(shape[axis + 1 :]))
            for axis, factor in enumerate(factors)
        ]
    )


def concatenate_edges(parts: Sequence[Edges]) -> Edges:
    """Join graphs on the same nodes. Missing weights are 1, and missing features 0."""
    weights = _concatenate_values(parts, "edge_weight", fill=1)
    attrs = _concatenate_values(parts, "edge_attr", fill=0)
    index = torch.cat([part.edge_index for part in parts], dim=1)
    return Edges(index, weights, parts[0].num_nodes, attrs)


def split_by_axis(edge_index: Tensor, coord: Tensor) -> list[AxisEdges]:
    """Return the edges of each factor, self loops included, and the off-axis edges.

    It waits for the device once.
    """
    source, target = edge_index.unbind()
    end_coord = select_columns(coord.t(), edge_index.flatten())
    is_changed = torch.ne(*end_coord.unflatten(1, edge_index.shape).unbind(1))
    change_count = is_changed.view(torch.uint8).sum(0, True, dtype=torch.uint8)
    is_loop = source == target
    classes = torch.cat(
        [is_changed & (change_count == 1), change_count > 1, is_loop[None]]
    )
    *sizes, off_axis_size, loop_count = classes.count_nonzero(1).tolist()
    if sum(sizes) + off_axis_size + loop_count < source.numel():
        raise_off_axis_error(edge_index[:, ~classes.any(0)], coord)
    parts = []
    for is_member, size in zip(classes, sizes, strict=False):
        if not loop_count:
            parts.append(AxisEdges(_find_true(is_member, size)))
            continue
        edge_ids = _find_true(is_member | is_loop, size + loop_count)
        is_own_loop = is_loop[edge_ids]
        split_ids = _find_true(~is_own_loop, size), _find_true(is_own_loop, loop_count)
        parts.append(AxisEdges(edge_ids, split_ids))
    return [*parts, AxisEdges(_find_true(classes[-2], off_axis_size))]


def raise_off_axis_error(edge_index: Tensor, coord: Tensor) -> NoReturn:
    source, target = edge_index[:, 0].tolist()
    raise ValueError(
        f"the graph has the edge {source} → {target}, from node_coord "
        f"{coord[source].tolist()} to {coord[target].tolist()}, but an edge of a "
        "product changes exactly one coordinate; remove such edges, correct "
        "node_coord, or if they change several, create the layer with off_axis=True "
        "(ProductConv: off_axis_conv)"
    )


def _find_true(flags: Tensor, count: int) -> Tensor:
    """Return the indices of the ``count`` true flags, without waiting for a device."""
    if count == 0:
        return flags.new_empty(0, dtype=torch.long)
    if flags.is_cpu:
        return flags.nonzero()[:, 0]
    return flags.view(torch.uint8).argsort(stable=True)[-count:]


def _concatenate_values(parts: Sequence[Edges], name: str, fill: int) -> Tensor | None:
    """Concatenate edge values, if there are any, with ``fill`` where there are none."""
    values = [getattr(part, name) for part in parts]
    given = [value for value in values if value is not None]
    if not given:
        return None
    shapes = [list(value.shape[1:]) for value in given]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(
            f"the factors' {name} have different shapes for each edge, {shapes}, so "
            "one Data cannot hold them; pad them to one shape"
        )
    dtype = functools.reduce(torch.promote_types, (value.dtype for value in given))
    for i, part in enumerate(parts):
        if values[i] is None:
            shape = part.edge_index.size(1), *shapes[0]
            values[i] = given[0].new_full(shape, fill, dtype=dtype)
    return torch.cat(values)
