"""A factor whose nodes are clusters of another factor's nodes."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_geometric_product._graph_io import Edges
from torch_geometric_product.product._chains import rank_matrix_nodes
from torch_geometric_product.product._constants import convert_constant
from torch_geometric_product.product.adjacency import (
    Adjacency,
    DenseAdjacency,
    LowRankAdjacency,
    SparseAdjacency,
)
from torch_geometric_product.product.edges import select_columns
from torch_geometric_product.product.factor import Factor


class CoarseFactor(Factor):
    """``Pᵀ A P`` without its diagonal, for the assignment matrix P.

    It reads the current values of a learnable ``source``, which is no submodule.

    Args:
        source: The factor whose adjacency is A.
        cluster: The cluster of each of its nodes, numbered from 0 without gaps.
    """

    def __init__(self, source: Factor, cluster: Tensor) -> None:
        index = cluster.new_empty(2, 0)
        indices = {"cluster": cluster}
        if not source.is_dense:
            index, fine_ids, coarse_ids = _merge_edges(source.edge_index, cluster)
            indices = {"fine_ids": fine_ids, "coarse_ids": coarse_ids}
        super().__init__(index, num_nodes=int(cluster.max()) + 1)
        self._indices = indices
        self._source = source
        if source._matrix_rank is not None:
            self._matrix_rank = rank_matrix_nodes(self.weight, self._arguments)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        adjacency = self._get_adjacency()
        if isinstance(adjacency, DenseAdjacency):
            return adjacency.get_matrix().mT
        return adjacency.weight  # type: ignore[return-value]

    @property
    def learnable(self) -> bool:
        return True

    @property
    def is_dense(self) -> bool:
        return self._source.is_dense

    def _list_source_factors(self) -> list[Factor]:
        return [self._source, *self._source._list_source_factors()]

    def _get_adjacency(self) -> Adjacency:
        fine = self._source._get_adjacency()
        if isinstance(fine, DenseAdjacency):
            coarse = _coarsen_matrix(fine, self._indices["cluster"], self.num_nodes)
            if self._matrix_rank is not None:
                coarse.rank = self._matrix_rank.to(coarse.device)
            return coarse
        assert self._pattern is not None
        edges = fine.get_edges().select(self._indices["fine_ids"])
        weight, attr = _sum_edge_values(
            edges, self._indices["coarse_ids"], self._pattern.index.size(1)
        )
        return SparseAdjacency(self._pattern, weight, attr)

    def _convert_constants(self, convert: Callable[[Tensor], Tensor]) -> None:
        super()._convert_constants(convert)
        self._source._apply(convert)
        for name, index in self._indices.items():
            self._indices[name] = convert_constant(index, convert)

    def extra_repr(self) -> str:
        return f"num_nodes={self.num_nodes}"


def coarsen_factor(factor: Factor, cluster: Tensor) -> Factor:
    """Return the factor of the clusters. It is constant if ``factor`` is."""
    if factor.learnable:
        return CoarseFactor(factor, cluster)
    adjacency = factor._get_adjacency()
    if isinstance(adjacency, DenseAdjacency):
        coarse = _coarsen_matrix(adjacency, cluster, int(cluster.max()) + 1)
        return Factor.from_graph(coarse.get_matrix().mT)
    return Factor(*coarsen_edges(adjacency.get_edges(), cluster))


def coarsen_edges(edges: Edges, cluster: Tensor) -> Edges:
    """Merge the edges between two clusters, and remove those inside one."""
    index, fine_ids, coarse_ids = _merge_edges(edges.edge_index, cluster)
    weight, attr = _sum_edge_values(edges.select(fine_ids), coarse_ids, index.size(1))
    return Edges(index, weight, int(cluster.max()) + 1, attr)


def sum_clusters(x: Tensor, cluster: Tensor, count: int, *, dim: int = 0) -> Tensor:
    shape = list(x.shape)
    shape[dim] = count
    return x.new_zeros(shape).index_add(dim, cluster, x)


def _merge_edges(index: Tensor, cluster: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the coarse edges, the fine edges that remain, and their coarse edges."""
    index = cluster[index]
    fine_ids = (index[0] != index[1]).nonzero()[:, 0]
    source, target = select_columns(index, fine_ids)
    size = len(cluster)
    keys, coarse_ids = (source * size + target).unique(return_inverse=True)
    return torch.stack([keys // size, keys % size]), fine_ids, coarse_ids


def _sum_edge_values(
    edges: Edges, coarse_ids: Tensor, count: int
) -> tuple[Tensor, Tensor | None]:
    _, weight, _, attr = edges
    if weight is None:
        weight = torch.ones_like(coarse_ids, dtype=torch.float)
    if attr is not None:
        attr = sum_clusters(attr, coarse_ids, count)
    return sum_clusters(weight, coarse_ids, count), attr


def _coarsen_matrix(
    fine: DenseAdjacency, cluster: Tensor, count: int
) -> DenseAdjacency:
    if isinstance(fine, LowRankAdjacency):
        parts = sum_clusters(fine.weight, cluster, count, dim=1)
        return LowRankAdjacency(parts, has_loops=False)
    rows = sum_clusters(fine.get_matrix(), cluster, count, dim=-2)
    matrix = sum_clusters(rows, cluster, count, dim=-1)
    is_loop = torch.eye(count, dtype=torch.bool, device=matrix.device)
    return DenseAdjacency(matrix.mT.masked_fill(is_loop, 0), count)
