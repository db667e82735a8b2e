"""Orients a factor that is a path or a cycle."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product._array_graph.arcs import Arcs, read_arcs
from torch_geometric_product.product.factor import Factor


def orient_chain(factor: Factor) -> tuple[Factor, Tensor] | None:
    """Return the directed chain 0 → 1 → … and each old node's new index, or ``None``.

    The chain starts at the lowest possible node, toward its lowest possible neighbor.
    """
    edges = factor.edges()
    arcs = read_arcs(edges, with_edge_ids=True)
    for order in list_traversals(arcs):
        if factor.learnable:
            raise ValueError(
                "a learnable factor cannot be oriented, since the copy of its weights "
                "would not be updated; declare it as a directed Factor"
            )
        new_index = np.argsort(order)
        source, target = new_index[arcs.source], new_index[arcs.target]
        is_cycle = arcs.num_nodes > 2 and (abs(target - source) > 1).any()
        successor = (source + 1) % arcs.num_nodes if is_cycle else source + 1
        forward = np.flatnonzero(target == successor)
        if len(forward) == arcs.num_nodes - 1 + is_cycle:
            assert arcs.edge_id is not None
            edge_ids = arcs.edge_id[forward[source[forward].argsort()]]
            mapping = torch.from_numpy(new_index).to(edges.edge_index)
            index, weight, size, attr = edges.select(
                torch.from_numpy(edge_ids).to(mapping)
            )
            return Factor(mapping[index], weight, size, attr), mapping
    return None


def list_traversals(arcs: Arcs) -> list[ndarray]:
    """Return the node order of a path or cycle in both directions, else nothing."""
    from scipy.sparse import csgraph, csr_array  # slow to import

    size = arcs.num_nodes
    ones = np.ones(len(arcs.source))
    matrix = csr_array((ones, (arcs.source, arcs.target)), shape=(size, size))
    matrix = matrix + matrix.T
    degree = np.diff(matrix.indptr)
    if degree.max() > 2:
        return []
    order = csgraph.depth_first_order(
        matrix, degree.argmin(), return_predecessors=False
    )
    if len(order) < size:
        return []
    return [order, np.roll(order[::-1], 1 if degree.min() == 2 else 0)]
