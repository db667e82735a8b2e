"""Validates the arguments of a product layer, and unifies its two call forms."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch_geometric.data import Data
from torch_geometric.typing import Adj

from torch_geometric_product import ops
from torch_geometric_product._compat import is_tracing
from torch_geometric_product._graph_io import (
    Edges,
    is_sparse,
    read_edges,
    read_graph,
    read_matrix,
)
from torch_geometric_product._validation import validate_indices
from torch_geometric_product.product import Factor, NearProductGraph, ProductGraph
from torch_geometric_product.product.domains.sharded import (
    ShardedOrder,
    Sharding,
    read_sharded_order,
)
from torch_geometric_product.product.edges import build_chain, split_by_axis
from torch_geometric_product.product.factor import AnyLengthPath
from torch_geometric_product.product.near import SubsetOrder
from torch_geometric_product.product.node_order import NodeOrder


class EdgeSubset:
    """A factor that exists for one call. Layers read it as they read a :class:`Factor`.

    Args:
        edges: All edges of the call.
        ids: The indices of this factor's edges, which are no self loops, or ``None``
            for all edges.
        loop_ids: The indices of the self loops, or ``None`` if there are none.
        mask: An ``Explainer``'s scale for each of ``edges``.
        offsets: As in :class:`Factor`.
    """

    learnable = False  # its weights cannot change before the call ends
    is_dense = False
    lambda_max = None

    def __init__(
        self,
        edges: Edges,
        ids: Tensor | None = None,
        loop_ids: Tensor | None = None,
        mask: Tensor | None = None,
        offsets: tuple[int, ...] | None = None,
    ) -> None:
        self.num_nodes, self.offsets = edges.num_nodes, offsets
        self.all_edges, self.ids, self.loop_ids, self.mask = edges, ids, loop_ids, mask
        self._edges = edges if ids is None else edges.select(ids)
        self._cache: dict[Hashable, Any] = {}

    def get_matrix(self) -> None:
        return None

    def get_ids(self, self_loops: bool) -> Tensor | None:
        if not self_loops or self.loop_ids is None or self.ids is None:
            return self.ids
        return torch.cat([self.ids, self.loop_ids]).sort().values

    def edges(self, self_loops: bool = False) -> Edges:
        ids = self.get_ids(self_loops)
        return (
            self._edges
            if ids is None or ids is self.ids
            else self.all_edges.select(ids)
        )

    def select_loops(self) -> Edges | None:
        return None if self.loop_ids is None else self.all_edges.select(self.loop_ids)

    def remember[T](self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]


type AnyFactor = Factor | EdgeSubset


class SignalLayout(NamedTuple):
    """The factors that act on a canonical signal ``[batch, *order.shape, channels]``.

    On a shared ``graph``, each factor has its own axis. In the ``edge_index`` call and
    on a ``NearProductGraph`` the layout is flat: all factors act on one node axis, as
    ``node_coord`` and ``batch`` describe, and ``off_axis`` may hold the other edges.
    ``sharding`` describes the part of the signal that this process holds.
    """

    factors: Sequence[AnyFactor]
    order: NodeOrder | SubsetOrder | ShardedOrder
    graph: ProductGraph | None = None
    node_coord: Tensor | None = None
    batch: Tensor | None = None
    off_axis: AnyFactor | None = None
    sharding: Sharding = Sharding()

    @property
    def has_single_axis(self) -> bool:
        """Whether all factors act on one node axis, as in the ``edge_index`` call."""
        return self.node_coord is not None

    def get_dim(self, factor: int) -> int:
        """Return the dimension of the signal that a factor acts on."""
        return 1 + factor if self.node_coord is None else 1

    def multiply(self, matrix: ops.Matrix, x: Tensor, factor: int) -> Tensor:
        """Return the product of a factor's matrix and the signal."""
        dim = self.get_dim(factor)
        return self.sharding.map_fibers(lambda z, _: ops.spmm(matrix, z, dim), x, dim)

    def number_fibers(self, axis: int, conv: torch.nn.Module) -> Tensor:
        """Return the fiber of each node of a flat layout, for a conv that needs it."""
        coord, batch = self.node_coord, self.batch
        assert coord is not None
        if batch is None:
            if len(coord.unique(dim=0)) < len(coord):
                raise ValueError(
                    f"{type(conv).__name__} treats each graph as a unit, and "
                    "node_coord holds several graphs; pass their batch vector to "
                    "ProductConv as batch="
                )
            batch = coord.new_zeros(len(coord))
        if self.factors[axis] is self.off_axis:  # these edges span whole graphs
            return batch.unique(return_inverse=True)[1]
        keys = coord.clone()
        keys[:, axis] = batch
        return keys.unique(dim=0, return_inverse=True)[1]

    def select_off_axis(self, x: Tensor) -> SignalLayout:
        """Return the layout of ``x.flatten(1, -2)``, for the off-axis edges."""
        size, factor = math.prod(self.order.shape), self.off_axis
        if factor is None:
            factor = EdgeSubset(Edges(x.new_empty(2, 0, dtype=torch.long), None, size))
        return self._replace(factors=[factor], order=NodeOrder((size,)))


def read_layout(
    x: Tensor,
    graph: ProductGraph | Adj,
    edge_weight: Tensor | None,
    node_coord: Tensor | None,
    edge_attr: Tensor | None,
    num_factors: int,
    mask: Tensor | None,
    off_axis: bool = False,
) -> SignalLayout:
    """Check the arguments of a layer, which takes off-axis edges if ``off_axis``."""
    if not isinstance(graph, ProductGraph):
        # Only a compiled call pays for the wrapper that excludes this from its graph.
        split = _split_edges_eagerly if torch.compiler.is_compiling() else _split_edges
        layout = split(
            x, graph, edge_weight, node_coord, edge_attr, num_factors, mask, off_axis
        )
    elif not (edge_weight is None and node_coord is None and edge_attr is None):
        raise ValueError(
            "edge_weight, node_coord and edge_attr go with an edge_index, but a "
            "ProductGraph was passed; give weights and features to its factors"
        )
    elif mask is not None:
        raise ValueError(
            "an edge mask needs an edge_index, but a ProductGraph was passed; call "
            "the layer on graph.to_data(), or set its explain to False"
        )
    else:
        layout = read_shared_layout(x, graph, num_factors, off_axis)
    return _add_sharding(layout, x, off_axis) if type(x) is DTensor else layout


def _add_sharding(layout: SignalLayout, x: DTensor, off_axis: bool) -> SignalLayout:
    if any(isinstance(f, Factor) and f.batch_size is not None for f in layout.factors):
        raise ValueError(
            "x is a DTensor, but a factor has a matrix for each sample; call the layer "
            "on x.to_local(), with the matrices of the local samples"
        )
    whole_graph_feature = None
    if layout.has_single_axis:
        whole_graph_feature = "an edge_index" if layout.graph is None else "a subgraph"
    elif off_axis:
        whole_graph_feature = "a layer with off-axis edges"
    assert not isinstance(layout.order, ShardedOrder)
    order = read_sharded_order(x, layout.order, whole_graph_feature)
    return layout._replace(order=order, sharding=order.sharding)


def read_shared_layout(
    x: Tensor, graph: ProductGraph, num_factors: int, off_axis: bool = False
) -> SignalLayout:
    if len(graph.shape) != num_factors:
        raise ValueError(
            f"the layer was made for {num_factors} factors, but the graph of shape "
            f"{graph.shape} has {len(graph.shape)}; set num_factors, or give one conv "
            "for each factor"
        )
    factors = list(graph.factors)
    sizes = tuple([factor.num_nodes for factor in factors])
    if sizes != graph.shape:
        raise ValueError(
            f"graph has shape {graph.shape}, but its factors were changed to the sizes "
            f"{sizes}; create a new ProductGraph of them"
        )
    if isinstance(graph, NearProductGraph):
        *parts, others = graph._parts
        _check_device(x, graph.coord.device, "graph")
        if not off_axis and graph.off_axis_edge_index.size(1):
            _raise_off_axis("graph", graph.off_axis_edge_index, graph.coord)
        return SignalLayout(parts, graph.node_order, graph, graph.coord, None, others)
    order = NodeOrder(_read_grid_shape(x, sizes)) if None in sizes else graph.node_order
    bound: list[AnyFactor] = []
    for factor, size in zip(factors, order.shape, strict=True):
        if isinstance(factor, AnyLengthPath):
            bound.append(_bind_length(factor, size, x.device))
            continue
        _check_device(x, factor.device, "graph")
        if factor.batch_size is not None:
            _check_batch_size(x, order, factor.batch_size)
        bound.append(factor)
    return SignalLayout(bound, order, graph)


def _read_grid_shape(x: Tensor, sizes: tuple[int, ...]) -> tuple[int, ...]:
    shape = tuple(x.shape[-1 - len(sizes) : -1])
    if len(shape) < len(sizes) or any(
        actual != expected if expected is not None else actual == 0
        for actual, expected in zip(shape, sizes, strict=True)
    ):
        axes = ", ".join("length" if size is None else str(size) for size in sizes)
        raise ValueError(
            f"x has shape {list(x.shape)}, but a graph with Factor.path(None) needs "
            f"the grid form [..., {axes}, channels], with a length of at least 1"
        )
    return shape


def _bind_length(path: AnyLengthPath, size: int, device: torch.device) -> AnyFactor:
    if not is_tracing():
        return _get_path(size, path.directed, device)
    return EdgeSubset(
        build_chain(size, path.directed, False, device), offsets=path.offsets
    )


@functools.lru_cache(64)
def _get_path(size: int, directed: bool, device: torch.device) -> Factor:
    with torch.device("cpu"):
        return Factor.path(size, directed).to(device)


def _check_batch_size(x: Tensor, order: NodeOrder, batch_size: int) -> None:
    node_dims = 1 if order.is_flat(x) else len(order.shape)
    if x.dim() < node_dims + 2 or x.size(0) != batch_size:
        raise ValueError(
            f"a factor has a matrix for each of {batch_size} samples, but x has shape "
            f"{list(x.shape)}; pass x with the samples in its first dimension"
        )


def _split_edges(
    x: Tensor,
    adjacency: Adj,
    edge_weight: Tensor | None,
    node_coord: Tensor | None,
    edge_attr: Tensor | None,
    num_factors: int,
    mask: Tensor | None,
    off_axis: bool,
) -> SignalLayout:
    """Assign each edge to the factor whose coordinate it changes."""
    num_nodes = x.size(-2)
    if is_sparse(adjacency):
        adjacency, edge_weight, size, edge_attr = _read_adj_t(
            adjacency, edge_weight, edge_attr
        )
        if size != num_nodes:
            raise ValueError(f"adj_t has {size:,} nodes, but x has {num_nodes:,}")
    elif not isinstance(adjacency, Tensor):
        raise TypeError(
            "the layer's second argument must be a ProductGraph, an edge_index or a "
            f"sparse adj_t, but is a {type(adjacency).__name__}"
        )
    edges = read_edges(adjacency, edge_weight, num_nodes, edge_attr)
    coord = _read_coord(node_coord, num_nodes, num_factors)
    _check_device(x, edges.edge_index.device, "edge_index")
    _check_device(x, coord.device, "node_coord")

    *ids, off_axis_ids, loop_ids = split_by_axis(edges.edge_index, coord)
    used = [*ids, loop_ids, off_axis_ids] if off_axis else [*ids, loop_ids]
    if sum(map(len, used)) < edges.edge_index.size(1):
        is_used = torch.zeros_like(edges.edge_index[0]).index_fill_(
            0, torch.cat(used), 1
        )
        _raise_off_axis("edge_index", edges.edge_index[:, is_used == 0], coord)
    loops = loop_ids if len(loop_ids) else None
    factors = [EdgeSubset(edges, subset, loops, mask) for subset in ids]
    others = EdgeSubset(edges, off_axis_ids, None, mask) if off_axis else None
    return SignalLayout(factors, NodeOrder((num_nodes,)), None, coord, None, others)


def _read_adj_t(
    adj_t: Adj, edge_weight: Tensor | None, edge_attr: Tensor | None
) -> Edges:
    """Edge values follow the stored entries of the matrix, as they do in a ``Data``."""
    if edge_weight is None and edge_attr is None:
        return read_matrix(adj_t, "adj_t").reverse()
    data = Data(adj_t=adj_t, edge_weight=edge_weight, edge_attr=edge_attr)
    return read_graph(
        data, "adj_t" if edge_weight is None else "edge_weight", "the call"
    )


def _raise_off_axis(name: str, edge_index: Tensor, coord: Tensor) -> NoReturn:
    u, v = edge_index[:, 0].tolist()
    raise ValueError(
        f"{name} has the edge {u} → {v}, from node_coord {coord[u].tolist()} to "
        f"{coord[v].tolist()}, but an edge of a product changes exactly one "
        "coordinate; remove such edges, correct node_coord, or if they change several, "
        "create the layer with off_axis=True (ProductConv: off_axis_conv)"
    )


_split_edges_eagerly = torch.compiler.disable(_split_edges)


def _read_coord(node_coord: Tensor | None, num_nodes: int, num_factors: int) -> Tensor:
    if node_coord is None:
        raise ValueError(
            "an edge_index needs node_coord, each node's coordinates; get it from "
            "ProductGraph.to_data() or CartesianFactorize, or pass a ProductGraph"
        )
    coord = validate_indices(node_coord, "node_coord")
    if coord.shape != (num_nodes, num_factors):
        raise ValueError(
            f"node_coord must have shape [{num_nodes}, {num_factors}], a row for each "
            f"node of x and a column for each of the layer's factors, but has "
            f"{list(coord.shape)}"
        )
    return coord


def _check_device(x: Tensor, device: torch.device, name: str) -> None:
    if device != x.device:
        raise ValueError(
            f"x is on {x.device}, but {name} is on {device}; move it with "
            f"{name}.to(x.device)"
        )
