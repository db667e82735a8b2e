"""Orients a factor that is a path or a cycle."""

import numpy as np
import torch
from torch import Tensor

from torch_geometric_product._array_graph.arcs import read_arcs
from torch_geometric_product._array_graph.chains import find_forward_arcs, rank_chain
from torch_geometric_product.product.factor import Factor


def orient_chain(factor: Factor) -> tuple[Factor, Tensor] | None:
    """Return the directed chain 0 → 1 → … and each old node's new index, or ``None``.

    The chain starts at the lowest possible node, toward its lowest possible neighbor.
    """
    edges = factor.edges()
    arcs = read_arcs(edges, with_edge_ids=True)
    rank = rank_chain(arcs)
    if rank is None:
        return None
    if factor.learnable:
        raise ValueError(
            "a learnable factor cannot be oriented, since the copy of its weights "
            "would not be updated; declare it as a directed Factor"
        )
    forward = arcs.select(find_forward_arcs(arcs, rank))
    is_cycle = (np.abs(rank[arcs.target] - rank[arcs.source]) > 1).any()
    if len(forward.source) < arcs.num_nodes - 1 + is_cycle:
        return None
    edge_ids = forward.select(rank[forward.source].argsort()).edge_id
    new_index = torch.from_numpy(rank).to(edges.edge_index)
    index, weight, size, attr = edges.select(torch.from_numpy(edge_ids).to(new_index))
    return Factor(new_index[index], weight, num_nodes=size, edge_attr=attr), new_index
