"""Node positions for plots."""

import networkx as nx
import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike
from scipy.sparse import csgraph

from torch_geometric_product._compat import to_array
from torch_geometric_product._validation import to_tensor

MAX_PLOT_EDGES = 1_000_000
MAX_LAYOUT_NODES = 1000  # the layout stores the distances of all pairs


def compute_node_positions(
    pos: ArrayLike | None, num_nodes: int, edges: ndarray
) -> ndarray:
    """Return ``[N, 2]`` positions: ``pos``, or a layout from the graph's distances."""
    if pos is None:
        return _compute_layout(num_nodes, edges)
    return _validate_positions(pos, num_nodes)


def _validate_positions(pos: ArrayLike, num_nodes: int) -> ndarray:
    positions = to_tensor(pos, "pos")
    if positions.shape != (num_nodes, 2) or not positions.isfinite().all():
        raise ValueError(
            f"pos must hold two finite numbers for each node, in shape [{num_nodes}, "
            f"2], but has shape {list(positions.shape)} or non-finite values"
        )
    return to_array(positions.cpu().double())


def _compute_layout(num_nodes: int, edges: ndarray) -> ndarray:
    """Return the Kamada–Kawai layout, with a finite distance between components."""
    if num_nodes > MAX_LAYOUT_NODES:
        raise ValueError(
            f"graph has {num_nodes:,} nodes, but the automatic layout handles at most "
            f"{MAX_LAYOUT_NODES:,}; pass pos"
        )
    network = nx.empty_graph(num_nodes)
    network.add_edges_from(edges.tolist())
    hops = csgraph.shortest_path(nx.to_numpy_array(network), unweighted=True)
    hops[np.isinf(hops)] = hops[np.isfinite(hops)].max() + 1
    distance = {node: dict(enumerate(row)) for node, row in enumerate(hops.tolist())}
    return np.stack(list(nx.kamada_kawai_layout(network, distance).values()))
