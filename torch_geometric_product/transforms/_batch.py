"""Adds per-graph attributes to a ``Data`` or to a ``Batch``, changing nothing else."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.utils import cumsum

from torch_geometric_product._compat import (
    copy_collated_attributes,
    get_collated_slices,
)
from torch_geometric_product._graph_io import Edges


def add_graph_attributes(
    data: Data, edges: Edges, compute: Callable[[Edges, slice], Mapping[str, object]]
) -> Data:
    """Set on ``data``, in place, the attributes that ``compute`` gives for each graph.

    A batch is split by its current ``batch`` vector and edges. ``to_data_list`` is not
    used, since it omits whatever was added after collation.

    Args:
        data: One graph, or a batch of graphs.
        edges: The edges of all of ``data``.
        compute: Maps the edges of one graph, with nodes numbered from 0, and the range
            of its nodes in ``data`` to its new attributes.
    """
    if not isinstance(data, Batch) or data.batch is None:
        return data.update(compute(edges, slice(0, edges.num_nodes)))
    graphs = []
    keys = set[str]()
    for graph, nodes in _split_edges(edges, data.batch, data.num_graphs):
        attributes = compute(graph, nodes)
        keys.update(attributes)
        graphs.append(Data(num_nodes=graph.num_nodes, **attributes))
    if len(graphs) > data.num_graphs:  # a batch of batches
        first_nodes = get_collated_slices(data, "batch")[:-1]
        starts = [*data.batch[first_nodes].tolist(), len(graphs)]
        graphs = [Batch.from_data_list(graphs[i:j]) for i, j in pairwise(starts)]
    copy_collated_attributes(Batch.from_data_list(graphs), data, sorted(keys))
    return data


def _split_edges(
    edges: Edges, batch: Tensor, num_graphs: int
) -> Iterator[tuple[Edges, slice]]:
    """Yield the edges of each graph, in their original order, and its node range."""
    if batch.shape != (edges.num_nodes,) or batch.diff().lt(0).any():
        raise ValueError(
            f"data.batch must be a sorted vector of {edges.num_nodes:,} graph indices, "
            f"but has shape {list(batch.shape)} or is unsorted; apply the transform "
            "before batching"
        )
    batch = batch.to(edges.edge_index.device)  # PyG collates it on the CPU for MPS
    source_graph, target_graph = batch[edges.edge_index]
    if not torch.equal(source_graph, target_graph):
        raise ValueError(
            "data has an edge between two graphs of the batch; remove it, or apply the "
            "transform before batching"
        )
    node_counts = batch.bincount(minlength=num_graphs)
    edge_counts = source_graph.bincount(minlength=len(node_counts))
    edge_ids = source_graph.argsort(stable=True).split(edge_counts.tolist())
    node_ranges = pairwise(cumsum(node_counts).tolist())
    for ids, (start, end) in zip(edge_ids, node_ranges, strict=True):
        index, weight, _, attr = edges.select(ids)
        yield Edges(index - start, weight, end - start, attr), slice(start, end)
