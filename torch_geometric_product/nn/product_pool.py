"""Pooling along the factors of a product."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import ModuleDict
from torch_geometric.utils import coalesce

from torch_geometric_product import ops
from torch_geometric_product._compat import ConstantsModule
from torch_geometric_product._validation import (
    MAX_MATRIX_ENTRIES,
    validate_choice,
    validate_graph_size,
    validate_indices,
    validate_integer,
    validate_signal,
)
from torch_geometric_product.product import Factor, NearProductGraph, ProductGraph
from torch_geometric_product.product.domains.edge_index import read_shared_layout
from torch_geometric_product.product.node_order import NodeOrder


class ProductPool(ConstantsModule):
    r"""Merges nodes along some factors, such as time steps, or sensors into districts.

    ``pool(x)`` is a signal on ``pool.graph``, the product of the coarsened factors.
    The edges between two clusters become one edge, with the sum of their weights and of
    their features. The edges inside a cluster are removed. A directed path remains a
    directed path.

    Args:
        graph: The product that x is defined on. A ``NearProductGraph`` is rejected.
        clusters: For each factor to pool, by name or axis: a stride, which merges that
            many consecutive nodes, or a vector with each node's cluster ID. The last
            window of a stride may be shorter, and clusters are sorted by ID. A list has
            one entry for each factor, where ``None`` leaves it unchanged.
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
        if isinstance(graph, NearProductGraph):
            raise ValueError(
                "ProductPool needs an exact product, but graph is a subgraph or an "
                "approximation; pool on ProductGraph(*graph.factors), in grid form"
            )
        self.reduce = validate_choice(reduce, "reduce", ("mean", "sum", "max"))
        self.input_graph = graph
        self._strides: dict[int, int] = {}
        self._clusters: dict[int, Tensor] = {}
        self._cluster_counts: dict[int, int] = {}
        for axis, value in _resolve_axes(graph, clusters).items():
            if isinstance(value, Integral) or getattr(value, "ndim", None) == 0:
                self._strides[axis] = validate_integer(
                    value, "a stride", 1, MAX_MATRIX_ENTRIES
                )
            else:
                self._clusters[axis] = _read_cluster(value, graph[axis], axis)
                self._cluster_counts[axis] = int(self._clusters[axis].max()) + 1
        self._axes = sorted(self._strides) + sorted(self._clusters)
        fixed = {i: factor for i, factor in enumerate(graph.factors) if graph.shape[i]}
        self._constant_factors = ModuleDict(
            {
                str(axis): self._coarsen(axis)
                for axis in self._axes
                if axis in fixed and not fixed[axis].learnable
            }
        )
        # Registering a learnable factor twice would break torch.func.functional_call.
        is_learnable = any(factor.learnable for factor in fixed.values())
        self._graph = None if is_learnable else self._build_graph()

    @property
    def graph(self) -> ProductGraph:
        """The coarse product. Read it in each call if a factor is learnable."""
        return self._build_graph() if self._graph is None else self._graph

    def forward(self, x: Tensor) -> Tensor:
        """Return the signal on the coarse product."""
        order = self._read_order(x := validate_signal(x))
        y = order.to_canonical(x).to(ops.get_accumulator_dtype(x.dtype))
        count = y.new_ones(())
        for axis in self._axes:
            y = self._reduce_axis(y, axis)
            if self.reduce == "mean":
                shape = [1] * y.dim()
                shape[axis + 1] = order.shape[axis]
                count = count * self._reduce_axis(y.new_ones(shape), axis)
        y = (y / count if self.reduce == "mean" else y).to(x.dtype)
        nodes = [math.prod(y.shape[1:-1])] if order.is_flat(x) else y.shape[1:-1]
        return y.reshape(*_get_batch_shape(x, order), *nodes, x.size(-1))

    def unpool(
        self, y: Tensor, like: Tensor | None = None, *, causal: bool = True
    ) -> Tensor:
        """Copy each cluster's value to its nodes.

        Args:
            y: A signal on the coarse product.
            like: The input of the pooling, which sets the form of the result, and the
                length of a ``Factor.path(None)``. By default, the result has the form
                of y, and that length is a multiple of the stride.
            causal: Along a directed path, each step receives the latest cluster that
                ends at or before it, or zero, so that no step reads a later one.
        """
        y = validate_signal(y, "y")
        like = self._infer_input(y) if like is None else validate_signal(like, "like")
        order = self._read_order(like)
        coarse = NodeOrder(self._get_coarse_shape(order.shape))
        z = coarse.to_canonical(y)
        if z.size(0) != math.prod(batch_shape := _get_batch_shape(like, order)):
            raise ValueError(
                f"y has shape {list(y.shape)}, but like has the batch shape "
                f"{list(batch_shape)}; pass the input of the pooling as like"
            )
        for axis in reversed(self._axes):
            index = self._get_cluster(axis, order.shape[axis], z.device)
            if causal and _is_directed_path(self.input_graph[axis]):
                index = F.pad(index[1:], (0, 1), value=z.size(axis + 1))
                z = F.pad(z, (0, 0) * (z.dim() - axis - 2) + (1, 0))
            z = z.index_select(axis + 1, index)
        return order.from_canonical(z, like)

    def _reduce_axis(self, x: Tensor, axis: int) -> Tensor:
        dim, size = axis + 1, x.size(axis + 1)
        if (stride := self._strides.get(axis)) and size % stride == 0:
            windows = x.unflatten(dim, (size // stride, stride))
            reduce = torch.amax if self.reduce == "max" else torch.sum
            return reduce(windows, dim + 1)
        cluster = self._get_cluster(axis, size, x.device)
        shape = [*x.shape[:dim], self._count_clusters(axis, size), *x.shape[dim + 1 :]]
        if self.reduce != "max":
            return x.new_zeros(shape).index_add(dim, cluster, x)
        index = cluster.view(-1, *[1] * (x.dim() - dim - 1)).expand_as(x)
        return x.new_full(shape, -math.inf).scatter_reduce(dim, index, x, "amax")

    def _get_cluster(self, axis: int, size: int, device: torch.device) -> Tensor:
        if axis in self._clusters:
            return self._clusters[axis]
        return torch.arange(size, device=device) // self._strides[axis]

    def _count_clusters(self, axis: int, size: int) -> int:
        stride = self._strides.get(axis, 1)
        return self._cluster_counts.get(axis, (size + stride - 1) // stride)

    def _get_coarse_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple([self._count_clusters(i, size) for i, size in enumerate(shape)])

    def _read_order(self, x: Tensor) -> NodeOrder:
        graph = self.input_graph
        order = read_shared_layout(x, graph, graph.num_factors).order
        assert isinstance(order, NodeOrder)
        return order

    def _infer_input(self, y: Tensor) -> Tensor:
        """Return a tensor without storage that has the shape of a pooled input."""
        shape = self.input_graph.shape
        batch_shape, axes = y.shape[: -1 - len(shape)], y.shape[-1 - len(shape) : -1]
        if None in shape:
            if len(axes) < len(shape):
                raise ValueError(
                    f"y has shape {list(y.shape)}, but a graph with Factor.path(None) "
                    "needs the grid form; pass y with one dimension for each factor"
                )
            sizes = [
                size or length * self._strides.get(axis, 1)
                for axis, (size, length) in enumerate(zip(shape, axes, strict=True))
            ]
        elif axes == self._get_coarse_shape(shape):
            sizes = list(shape)
        else:
            batch_shape, sizes = y.shape[:-2], [math.prod(shape)]
        return y.new_empty(*batch_shape, *sizes, 0)

    def _coarsen(self, axis: int) -> Factor:
        factor = self.input_graph[axis]
        validate_graph_size(factor.num_nodes, f"pooling factor {axis} of graph")
        cluster = self._get_cluster(axis, factor.num_nodes, factor.device)
        count = self._count_clusters(axis, factor.num_nodes)
        return _coarsen_factor(factor, cluster, count)

    def _build_graph(self) -> ProductGraph:
        graph = self.input_graph
        factors = list(graph.factors)
        for axis in self._axes:
            if str(axis) in self._constant_factors:
                factors[axis] = self._constant_factors[str(axis)]  # type: ignore[call-overload]
            elif factors[axis].num_nodes:  # a path of any length is unchanged
                factors[axis] = self._coarsen(axis)
        return graph._replace_factors(factors, graph.names, None)

    def _convert_constants(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._clusters = {axis: convert(c) for axis, c in self._clusters.items()}

    def __repr__(self) -> str:
        shape = self.input_graph.shape
        return f"{type(self).__name__}({shape}, reduce={self.reduce!r})"


def _get_batch_shape(x: Tensor, order: NodeOrder) -> tuple[int, ...]:
    return tuple(x.shape[: -2 if order.is_flat(x) else -1 - len(order.shape)])


def _coarsen_factor(factor: Factor, cluster: Tensor, count: int) -> Factor:
    """Return ``Pᵀ A P`` without its diagonal, for the assignment matrix P."""

    def sum_clusters(value: Tensor, dim: int) -> Tensor:
        shape = list(value.shape)
        shape[dim] = count
        return value.new_zeros(shape).index_add(dim, cluster, value)

    if (matrix := factor.get_matrix()) is not None:  # it is [target, source]
        value = sum_clusters(matrix.value, -2)
        is_low_rank = isinstance(matrix, ops.LowRankMatrix)
        value = value[1] @ value[0].mT if is_low_rank else sum_clusters(value, -1).mT
        is_loop = torch.eye(count, dtype=torch.bool, device=value.device)
        return Factor.from_graph(value.masked_fill(is_loop, 0))
    edges = factor.edges()
    edges = edges._replace(edge_index=cluster[edges.edge_index])
    index, weight, _, attr = edges.select(edges.edge_index.diff(dim=0).nonzero()[:, 1])
    weight = torch.ones_like(index[0], dtype=torch.float) if weight is None else weight
    values = [weight] if attr is None else [weight, attr]
    index, (weight, *attrs) = coalesce(index, values, count)
    return Factor(index, weight, count, *attrs)


def _is_directed_path(factor: Factor) -> bool:
    return factor.offsets == (-1,)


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


@torch.inference_mode(False)
def _read_cluster(value: ArrayLike, factor: Factor, axis: int) -> Tensor:
    """Return each node's cluster, renumbered from 0 without gaps."""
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
    if _is_directed_path(factor) and (cluster.diff() < 0).any():
        raise ValueError(
            f"{name} decreases along a directed path, so the coarse axis would not be "
            "causal; number the clusters in the order of the steps"
        )
    return cluster.unique(return_inverse=True)[1].to(factor.device)
