"""Pooling along the factors of a product."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._compat import ConstantsModule
from torch_geometric_product._migrations.layers import migrate_product_pool
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._validation import (
    MAX_MATRIX_ENTRIES,
    validate_choice,
    validate_graph_size,
    validate_indices,
    validate_integer,
)
from torch_geometric_product.nn._clustering import (
    Clustering,
    apply_current_edges,
    cluster_any_length,
    cluster_factor,
    cluster_subgraph,
)
from torch_geometric_product.product import Factor, NearProductGraph, ProductGraph
from torch_geometric_product.product._constants import convert_constant, copy_constant
from torch_geometric_product.product.coarse import coarsen_factor
from torch_geometric_product.product.domains.base import check_device
from torch_geometric_product.product.node_order import NodeOrder, validate_signal


class ProductPool(Serializable, ConstantsModule):
    r"""Merges nodes along some factors, such as time steps, or sensors into districts.

    ``pool(x)`` is a signal on ``pool.graph``, the product of the coarsened factors.
    The edges between two clusters become one edge, with the sum of their weights and of
    their features. The edges inside a cluster are removed. A directed path remains a
    directed path. On a subgraph, a cluster holds only the kept cells, and
    ``pool.graph`` keeps the clusters that are not empty.

    Args:
        graph: The product, or the subgraph, that x is defined on.
        clusters: For each factor to pool, by name or axis: a stride, which merges that
            many consecutive nodes (along a path or a cycle, in the order of its edges),
            or a vector with each node's cluster ID. The last window of a stride may be
            shorter, and clusters are sorted by ID. A list has one entry for each
            factor, where ``None`` leaves it unchanged.
        reduce: ``"mean"``, ``"sum"`` or ``"max"``.

    Shapes:
        x is ``[..., n₁, …, nₚ, channels]`` or ``[..., N, channels]``. The output has
        the same form.

    Example:
        >>> graph = ProductGraph(time=Factor.path(12, True), road=Factor.cycle(4))
        >>> pool = ProductPool(graph, {"time": 2, "road": torch.tensor([0, 0, 1, 2])})
        >>> y = pool(torch.randn(8, 12, 4, 16))
        >>> pool.graph.shape, y.shape[1:], pool.unpool(y).shape[1:]
        ((6, 3), torch.Size([6, 3, 16]), torch.Size([12, 4, 16]))
    """

    _graph: ProductGraph
    _derived_names = ("_clusterings", "_graph")
    _migrate_state = staticmethod(migrate_product_pool)

    def __init__(
        self,
        graph: ProductGraph,
        clusters: Mapping[int | str, ArrayLike] | Sequence[ArrayLike | None],
        reduce: str = "mean",
    ) -> None:
        super().__init__()
        if not isinstance(graph, ProductGraph):
            raise TypeError(
                f"graph must be a ProductGraph, but is a {type(graph).__name__}; pass "
                "ProductGraph(*factors) or ProductGraph.from_data(data)"
            )
        self.reduce = validate_choice(reduce, "reduce", ("mean", "sum", "max"))
        self.input_graph = graph
        self.clusters = {
            axis: _read_clusters(value, graph[axis], axis)
            for axis, value in sorted(_resolve_axes(graph, clusters).items())
        }
        for axis in self.clusters:
            graph._reject_step_axis(axis, "ProductPool")
        self._derive_attributes()

    @torch.inference_mode(False)
    def _derive_attributes(self) -> None:
        graph = self.input_graph
        factors = list(graph.factors)
        coarse: ProductGraph
        clusterings = {}
        for axis, value in self.clusters.items():
            if graph.shape[axis] is not None:  # a path of any length is unchanged
                validate_graph_size(graph.shape[axis], f"pooling factor {axis}")
                clusterings[axis] = cluster_factor(graph[axis], value)
                factors[axis] = coarsen_factor(graph[axis], clusterings[axis].cluster)
        if isinstance(graph, NearProductGraph):  # its canonical form has one axis
            coarse, clustering = cluster_subgraph(graph, factors, clusterings)
            clusterings = {0: clustering}
        else:
            coarse = graph._replace_factors(factors, graph.names, None)
        self._clusterings = clusterings
        object.__setattr__(self, "_graph", coarse)  # its parameters are input_graph's

    @property
    def graph(self) -> ProductGraph:
        """The coarse product. It follows the current weights of learnable factors."""
        return self._graph

    def forward(self, x: Tensor) -> Tensor:
        """Return the signal on the coarse product."""
        x = validate_signal(x)
        order, coarse_order, clusterings = self._bind_signal(x)
        y = order.to_canonical(x).to(ops.get_accumulator_dtype(x.dtype))
        count = y.new_ones(())
        for axis, clustering in clusterings.items():
            if self.reduce == "mean":
                shape = [1] * y.dim()
                shape[1 + axis] = y.size(1 + axis)
                count = count * clustering.reduce(y.new_ones(shape), 1 + axis, False)
            y = clustering.reduce(y, 1 + axis, self.reduce == "max")
        if self.reduce == "mean":
            y = y / count
        rows = y.to(x.dtype).flatten(1, -2)
        rows = rows.reshape(*_get_batch_shape(x, order), *rows.shape[1:])
        if order.is_flat(x):
            return rows
        return coarse_order.unflatten_nodes(rows)

    def unpool(
        self, y: Tensor, like: Tensor | None = None, *, causal: bool = True
    ) -> Tensor:
        """Copy each cluster's value to its nodes.

        Args:
            y: A signal on the coarse product.
            like: The input of the pooling, which sets the form of the result, and the
                length of a ``Factor.path(None)``. By default, the result has the form
                of y, and that length is a multiple of the stride.
            causal: Along a factor whose edges all run forward, such as a directed path,
                each step receives the latest cluster that ends at or before it, or
                zero, so that no step reads a later one.
        """
        y = validate_signal(y, "y")
        if like is None:
            like = self._infer_input(y)
        like = validate_signal(like, "like")
        order, coarse_order, clusterings = self._bind_signal(like)
        z = coarse_order.to_canonical(y)
        if z.size(0) != math.prod(batch_shape := _get_batch_shape(like, order)):
            raise ValueError(
                f"y has shape {list(y.shape)}, but like has the batch shape "
                f"{list(batch_shape)}; pass the input of the pooling as like"
            )
        for axis, clustering in reversed(clusterings.items()):
            if causal and isinstance(order, NodeOrder):
                clustering = apply_current_edges(clustering, self.input_graph[axis])
            z = clustering.expand(z, 1 + axis, causal)
        return order.from_canonical(z, like)

    def _bind_signal(self, x: Tensor) -> tuple[Any, Any, dict[int, Clustering]]:
        """Return the orders of both graphs and the clusterings, at the length of x."""
        graph = self.input_graph
        order = graph._read_order(x)
        check_device(x, graph._get_device() or x.device, "graph")
        if None not in graph.shape:
            return order, self._graph.node_order, self._clusterings
        shape = list(order.shape)
        clusterings = {}
        for axis, value in self.clusters.items():
            factor: Any = graph[axis]
            clusterings[axis] = self._clusterings.get(axis) or cluster_any_length(
                shape[axis], int(value), directed=factor.directed, device=x.device
            )
            shape[axis] = clusterings[axis].cluster_count
        return order, NodeOrder(tuple(shape)), clusterings

    def _infer_input(self, y: Tensor) -> Tensor:
        """Return a tensor without storage that has the shape of a pooled input."""
        shape = self.input_graph.shape
        axes = y.shape[-1 - len(shape) : -1]
        if None in shape:
            if len(axes) < len(shape):
                raise ValueError(
                    f"y has shape {list(y.shape)}, but a graph with Factor.path(None) "
                    "needs the grid form; pass y with one dimension for each factor"
                )
            shape = tuple(
                size or length * int(self.clusters.get(axis, 1))
                for axis, (size, length) in enumerate(zip(shape, axes, strict=True))
            )
        elif axes != self._graph.shape:
            return y.new_empty(*y.shape[:-2], self.input_graph.num_nodes, 0)
        elif y.dim() == len(shape) + 1 > 2 and y.size(-2) == self._graph.num_nodes:
            raise ValueError(
                f"y has shape {list(y.shape)}, which is both the grid form and a flat "
                "batch of one sample; pass the input of the pooling as like"
            )
        return y.new_empty(*y.shape[: -1 - len(shape)], *shape, 0)

    def _convert_constants(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._graph._apply(convert)
        for axis, clustering in self._clusterings.items():
            self._clusterings[axis] = clustering.convert(
                lambda index: convert_constant(index, convert)
            )

    def __repr__(self) -> str:
        shape = self.input_graph.shape
        return f"{type(self).__name__}({shape}, reduce={self.reduce!r})"


def _get_batch_shape(x: Tensor, order: NodeOrder) -> tuple[int, ...]:
    if order.is_flat(x):
        return tuple(x.shape[:-2])
    return tuple(x.shape[: -1 - len(order.shape)])


def _resolve_axes(graph: ProductGraph, clusters: object) -> dict[int, ArrayLike]:
    """Return the entries of ``clusters`` by axis, without those that are ``None``."""
    count = graph.num_factors
    if isinstance(clusters, list | tuple) and len(clusters) == count:
        clusters = dict(enumerate(clusters))
    if not isinstance(clusters, Mapping):
        raise TypeError(
            "clusters must be a dict by factor, or a list with one entry for each of "
            f"the {count} factors, but is {clusters!r}"
        )
    entries = dict(zip(graph._resolve_axes(clusters), clusters.values(), strict=True))
    if len(entries) < len(clusters):
        raise ValueError(
            f"clusters has two keys for one factor in {list(clusters)}; remove one"
        )
    return {axis: value for axis, value in entries.items() if value is not None}


def _read_clusters(value: ArrayLike, factor: Factor, axis: int) -> int | Tensor:
    """Return a stride, or a copy of a vector of cluster IDs."""
    if isinstance(value, Integral) or getattr(value, "ndim", None) == 0:
        return validate_integer(value, "a stride", 1, MAX_MATRIX_ENTRIES)
    name = f"the cluster vector of factor {axis}"
    if factor.num_nodes is None:
        raise ValueError(
            f"factor {axis} is a Factor.path(None), so it cannot have a cluster "
            "vector; give it a stride"
        )
    cluster = validate_indices(value, name)
    if cluster.shape != (factor.num_nodes,):
        raise ValueError(
            f"{name} has shape {list(cluster.shape)}, but the factor has "
            f"num_nodes={factor.num_nodes}; give one ID for each node, or a stride"
        )
    is_path = not factor.is_dense and factor._get_adjacency().offsets == (-1,)
    if is_path and (cluster.diff() < 0).any():
        raise ValueError(
            f"{name} decreases along a directed path, so the coarse axis would not be "
            "causal; number the clusters in the order of the steps"
        )
    return copy_constant(cluster)
