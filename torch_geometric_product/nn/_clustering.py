"""The assignment of the nodes along one dimension of a signal to clusters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_geometric_product._compat import check_tensor, is_tracing
from torch_geometric_product._graph_io import Edges
from torch_geometric_product.product import Factor, NearProductGraph
from torch_geometric_product.product.adjacency import DenseAdjacency
from torch_geometric_product.product.coarse import coarsen_edges, sum_clusters
from torch_geometric_product.product.node_order import unravel_positions
from torch_geometric_product.product.subset_order import find_indices

_NOT_CAUSAL_MESSAGE = (
    "unpool cannot be causal: a factor's edges all run forward, but only in some "
    "samples, or its clusters are not ranges of consecutive nodes; pass causal=False"
)


class Clustering(NamedTuple):
    """Clusters that are numbered from 0 without gaps.

    Attributes:
        cluster: Each node's cluster.
        cluster_count: The number of clusters.
        latest: For each node, the cluster that ends last without ending after it, or
            -1. It is ``cluster`` if the nodes have no causal order.
        stride: The size of all clusters but the last, if they are consecutive nodes.
        is_interleaved: Whether the factor may have a causal order, which the clusters
            do not follow.
    """

    cluster: Tensor
    cluster_count: int
    latest: Tensor
    stride: int | None = None
    is_interleaved: bool = False

    def convert(self, function: Callable[[Tensor], Tensor]) -> Clustering:
        cluster = function(self.cluster)
        if self.latest is self.cluster:
            return self._replace(cluster=cluster, latest=cluster)
        return self._replace(cluster=cluster, latest=function(self.latest))

    def reduce(self, x: Tensor, dim: int, is_max: bool) -> Tensor:
        """Return each cluster's maximum or sum."""
        count = self.cluster_count
        if self.stride is not None and x.size(dim) % self.stride == 0:
            windows = x.unflatten(dim, (count, self.stride))
            if is_max:
                return windows.amax(dim + 1)
            return windows.sum(dim + 1)
        if not is_max:
            return sum_clusters(x, self.cluster, count, dim=dim)
        index = self.cluster.view(-1, *[1] * (x.dim() - dim - 1)).expand_as(x)
        shape = *x.shape[:dim], count, *x.shape[dim + 1 :]
        return x.new_full(shape, -math.inf).scatter_reduce(dim, index, x, "amax")

    def expand(self, y: Tensor, dim: int, causal: bool) -> Tensor:
        """Return, for each node, the value of its own or of its latest cluster."""
        if not causal or self.latest is self.cluster:
            return y.index_select(dim, self.cluster)
        if self.is_interleaved:
            raise ValueError(_NOT_CAUSAL_MESSAGE)
        padded = F.pad(y, (0, 0) * (y.dim() - dim - 1) + (1, 0))
        return padded.index_select(dim, self.latest + 1)


def cluster_any_length(
    length: int, stride: int, *, directed: bool, device: torch.device
) -> Clustering:
    """Return the windows of a path, with no constant that depends on its length."""
    nodes = torch.arange(length, device=device)
    cluster = latest = nodes // stride
    if directed:
        is_end = (nodes % stride == stride - 1) | (nodes == nodes[-1:])
        latest = cluster - 1 + is_end.long()
    count = (length + stride - 1) // stride
    # A trace must not assume that the stride divides every length.
    return Clustering(cluster, count, latest, None if is_tracing() else stride)


def cluster_factor(factor: Factor, clusters: int | Tensor) -> Clustering:
    """Apply a stride or a vector of cluster IDs, in the order of the factor's edges."""
    nodes = torch.arange(factor.num_nodes, device=factor.device)
    rank = factor._get_adjacency().rank
    position = nodes if rank is None else rank
    stride = None
    if isinstance(clusters, Tensor):
        ids = clusters.to(nodes.device)
    elif rank is None:
        ids = nodes // clusters
        stride = clusters
    else:
        ids = rank // clusters
        if (rank.diff() < 0).all():  # a backward path remains one
            ids = -ids
    distinct_ids, cluster = ids.unique(return_inverse=True)
    count = len(distinct_ids)
    if not factor.is_dense and not _runs_forward(factor, position):
        return Clustering(cluster, count, cluster, stride)
    end = position.new_zeros(count).scatter_reduce(0, cluster, position, "amax")
    end, order = end.sort()
    ended_count = torch.searchsorted(end, position, right=True)
    latest = F.pad(order, (1, 0), value=-1)[ended_count]
    range_count = 1 + int(cluster[position.argsort()].diff().count_nonzero())
    return Clustering(cluster, count, latest, stride, range_count > count)


def cluster_subgraph(
    graph: NearProductGraph, factors: list[Factor], clusterings: dict[int, Clustering]
) -> tuple[NearProductGraph, Clustering]:
    """Return the coarse cells that hold a node, and the nodes' assignment to them."""
    coord = graph._list_coordinates()
    latest_coord = coord.clone()
    is_interleaved = False
    for axis, clustering in clusterings.items():
        clustering = apply_current_edges(clustering, graph[axis])
        is_interleaved |= clustering.is_interleaved
        latest_coord[:, axis] = clustering.latest[coord[:, axis]]
        coord[:, axis] = clustering.cluster[coord[:, axis]]
    shape = tuple(factor.num_nodes for factor in factors)
    strides = coord.new_tensor([math.prod(shape[i + 1 :]) for i in range(len(shape))])
    cells, cluster = (coord * strides).sum(1).unique(return_inverse=True)
    latest = find_indices(cells, (latest_coord.clamp(min=0) * strides).sum(1))
    latest = latest.masked_fill((latest_coord < 0).any(1), -1)
    edges = None
    if graph._own_edges is not None:
        edges = _average_copies(graph._own_edges.edges(), graph._coord, cluster)
        edges = coarsen_edges(edges, cluster)
    coord = unravel_positions(cells, shape)
    coarse = graph._rebuild(factors, graph.names, coord, edges=edges)
    return coarse, Clustering(cluster, len(cells), latest, None, is_interleaved)


def _average_copies(edges: Edges, coord: Tensor, cluster: Tensor) -> Edges:
    """Divide the values of the copies of one edge that will merge by their number."""
    index, weight, num_nodes, attr = edges
    source, target = coord[index]
    is_changed = source != target
    keys = torch.cat([cluster[index].t(), source * is_changed, target * is_changed], 1)
    _, key_ids, counts = keys.unique(dim=0, return_inverse=True, return_counts=True)
    copy_count = counts[key_ids]
    if attr is not None and attr.is_floating_point():
        attr = (attr.movedim(0, -1) / copy_count).movedim(-1, 0)
    if weight is None:
        return Edges(index, 1 / copy_count, num_nodes, attr)
    return Edges(index, weight / copy_count, num_nodes, attr)


def apply_current_edges(clustering: Clustering, factor: Factor) -> Clustering:
    """Keep the causal order of a matrix only while all its edges run forward."""
    if not factor.is_dense:
        return clustering
    adjacency = factor._get_adjacency()
    if type(adjacency) is not DenseAdjacency:  # a low-rank matrix has every edge
        return clustering._replace(latest=clustering.cluster, is_interleaved=False)
    is_edge = adjacency.get_matrix().detach() != 0
    if adjacency.rank is not None:
        order = adjacency.rank.argsort()
        is_edge = is_edge[..., order[:, None], order]
    is_edge = is_edge.reshape(*adjacency.batch_shape[:1], -1, *is_edge.shape[-2:])
    has_backward_edge = is_edge.triu(1).flatten(-3).any(-1)
    runs_forward = (is_edge.tril(-1).flatten(-3).any(-1) & ~has_backward_edge).any()
    is_ambiguous = has_backward_edge.any() | clustering.is_interleaved
    check_tensor(~(runs_forward & is_ambiguous), _NOT_CAUSAL_MESSAGE, False)
    latest = clustering.latest.where(runs_forward, clustering.cluster)
    return clustering._replace(latest=latest, is_interleaved=False)


def _runs_forward(factor: Factor, position: Tensor) -> bool:
    source, target = position[factor.edges().edge_index]
    return len(source) > 0 and bool((source < target).all())
