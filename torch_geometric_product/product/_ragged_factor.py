"""A factor that has one graph for each sample, and its edges in the products."""

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.utils import cumsum

from torch_geometric_product._graph_io import Edges, WeightKey, is_learnable, read_graph
from torch_geometric_product._validation import validate_graph_size
from torch_geometric_product.ops.ragged.layout import RaggedLayout
from torch_geometric_product.product._constants import copy_constant
from torch_geometric_product.product.adjacency import (
    Cache,
    EdgePattern,
    SparseAdjacency,
)


class RaggedFactor:
    """The validated graphs of a ``Batch``, as one disjoint union.

    Attributes:
        ptr: The first node of each sample, followed by the number of nodes.
        sizes: The number of nodes of each sample, on the CPU.
        edge_counts: Each sample's numbers of edges and of self loops, likewise.
        sample_index: The sample of each node.
        coord: The index of each node in its sample.
    """

    def __init__(
        self,
        edges: Edges,
        ptr: Tensor,
        sizes: Tensor,
        *,
        lambda_max: tuple[float, ...] = (),
    ) -> None:
        index, weight, num_nodes, attr = edges
        self.ptr = ptr
        self.sizes = sizes
        self.lambda_max = lambda_max
        self.sample_index = torch.repeat_interleave(ptr.diff(), output_size=num_nodes)
        first_node = ptr.index_select(0, self.sample_index)
        self.coord = torch.arange(num_nodes, device=ptr.device) - first_node
        self.edge_counts = self._count_edges(index)
        split_ids = _split_loops(index, int(self.edge_counts[1].sum()))
        self.pattern = _create_pattern(copy_constant(index), num_nodes, split_ids)
        self.weight = copy_constant(weight)
        self.attr = copy_constant(attr)
        self.is_constant = not is_learnable(weight) and not is_learnable(attr)
        self._adjacency = self._build_adjacency()

    def get_adjacency(self) -> SparseAdjacency:
        """Return the edges with their current values."""
        if self.is_constant:
            return self._adjacency
        return self._build_adjacency()

    def split_edges(self) -> list[Edges]:
        """Return each sample's own graph."""
        edges = self.get_adjacency().get_edges()
        order = self.sample_index[edges.edge_index[0]].argsort(stable=True)
        edge_ids = order.split(self.edge_counts[0].tolist())
        edges = edges._replace(edge_index=self.coord[edges.edge_index])
        samples = zip(edge_ids, self.sizes.tolist(), strict=True)
        return [edges.select(ids)._replace(num_nodes=size) for ids, size in samples]

    def _build_adjacency(self) -> SparseAdjacency:
        adjacency = SparseAdjacency(
            self.pattern, self.weight, self.attr, is_persistent=self.is_constant
        )
        adjacency.sample_index = self.sample_index
        adjacency.lambda_max = self.lambda_max
        return adjacency

    def _count_edges(self, index: Tensor) -> Tensor:
        """Also reject an edge between two samples, which a kernel would follow."""
        source_sample, target_sample = self.sample_index[index].unbind()
        is_crossing = source_sample != target_sample
        flags = torch.stack([~is_crossing, index[0] == index[1]]).long()
        counts = flags.new_zeros(2, len(self.sizes))
        counts = counts.scatter_add(1, source_sample.expand(2, -1), flags).cpu()
        if counts[0].sum() < index.size(1):
            source, target = index[:, is_crossing][:, 0].tolist()
            raise ValueError(
                f"a factor has the edge {source} → {target}, from sample "
                f"{int(self.sample_index[source])} to sample "
                f"{int(self.sample_index[target])}, but the graphs of a Batch must be "
                "disjoint; remove such edges, or pass batch= when you compute them"
            )
        return counts


class RaggedAxis:
    """A factor in the rows of a batch, where sample i has ``row_counts[i]`` rows."""

    def __init__(
        self, factor: RaggedFactor, layout: RaggedLayout, row_counts: Tensor
    ) -> None:
        self.factor = factor
        self.layout = layout
        counts = (factor.edge_counts * (row_counts // factor.sizes)).sum(1)
        self.edge_count, self.loop_count = counts.tolist()
        self._cache = Cache(is_persistent=True)

    def get_expanded_adjacency(self) -> SparseAdjacency:
        """Return the axis's edges in the products. Their index is built once."""
        if self.factor.is_constant:
            return self._cache.get_or_compute("adjacency", self._expand_adjacency)
        return self._expand_adjacency()

    def _expand_adjacency(self) -> SparseAdjacency:
        factor = self.factor
        pattern, edge_ids = self._cache.get_or_compute("pattern", self._expand_pattern)
        adjacency = factor.get_adjacency().select(pattern, edge_ids, self._label_fibers)
        adjacency.sample_index = factor.sample_index.index_select(0, self.layout.node)
        adjacency.lambda_max = factor.lambda_max
        return adjacency

    def _expand_pattern(self) -> tuple[EdgePattern, Tensor]:
        validate_graph_size(
            self.edge_count,
            "building the edges of a ProductBatch",
            "use a smaller batch, or on a CPU a linear conv or GINEConv",
        )
        source, target = self.factor.pattern.index.unbind()
        degree = torch.zeros_like(self.layout.stride)
        degree = degree.scatter_add(0, target, torch.ones_like(target))
        order = target.argsort(stable=True)
        index, entry = self.layout.expand_edges(
            cumsum(degree), source[order], self.edge_count
        )
        split_ids = _split_loops(index, self.loop_count)
        pattern = _create_pattern(index, self.layout.node.size(0), split_ids)
        return pattern, order.index_select(0, entry)

    def _label_fibers(self) -> Tensor:
        """Return the first row of each row's fiber."""
        node = self.layout.node
        rows = torch.arange(node.size(0), device=node.device)
        return rows - (self.factor.coord * self.layout.stride)[node]


def read_ragged_factor(batch: Batch, weight: WeightKey, name: str) -> RaggedFactor:
    if not isinstance(batch, Batch) or "ptr" not in batch:
        raise TypeError(
            f"{name} must be a Batch with ptr, but is a {type(batch).__name__}; take "
            "it from a DataLoader, or call Batch.from_data_list"
        )
    edges = read_graph(batch, weight, name)
    counts = batch.ptr.diff().to(edges.edge_index)
    sizes = counts.cpu()
    if not len(sizes) or sizes.min() < 1 or sizes.sum() != edges.num_nodes:
        raise ValueError(
            f"{name}.ptr must divide its {edges.num_nodes:,} nodes into graphs of at "
            f"least one node, but is {batch.ptr}; drop empty graphs, and update ptr "
            "when you add or remove nodes"
        )
    lambda_max = ()
    if "lambda_max" in batch:
        lambda_max = tuple(torch.as_tensor(batch.lambda_max).flatten().tolist())
        if len(lambda_max) != len(sizes):
            raise ValueError(
                f"{name} needs one lambda_max for each of its {len(sizes)} graphs, but "
                f"has {len(lambda_max)}; apply LaplacianLambdaMax before batching"
            )
    return RaggedFactor(edges, cumsum(counts), sizes, lambda_max=lambda_max)


def _split_loops(index: Tensor, loop_count: int) -> tuple[Tensor, Tensor] | None:
    """Return ``EdgePattern``'s ``split_ids``, without waiting for the device."""
    if loop_count == 0:
        return None
    order = (index[0] == index[1]).long().argsort(stable=True)
    return order[:-loop_count], order[-loop_count:]


def _create_pattern(
    index: Tensor, num_nodes: int, split_ids: tuple[Tensor, Tensor] | None
) -> EdgePattern:
    return EdgePattern(
        index, num_nodes, split_ids=split_ids, is_persistent=True, is_temporary=True
    )
