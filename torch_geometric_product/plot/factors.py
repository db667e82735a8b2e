"""Plots the factors of a graph."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from numpy.typing import ArrayLike

from torch_geometric_product._compat import to_array
from torch_geometric_product.plot._positions import (
    MAX_PLOT_EDGES,
    compute_node_positions,
)
from torch_geometric_product.product import ProductGraph


def plot_factors(
    graph: ProductGraph, pos: ArrayLike | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a product with each edge in the color of its factor, or gray if off-axis.

    Args:
        graph: The product, such as a result of :func:`factorize`.
        pos: The node positions, of shape ``[N, 2]``, such as ``graph.coord``. By
            default, a Kamada–Kawai layout.
        ax: The matplotlib axes; by default, the current axes.
    """
    if not isinstance(graph, ProductGraph):
        raise TypeError(
            f"graph must be a ProductGraph, but is a {type(graph).__name__}; pass "
            "factorize(graph)"
        )
    num_nodes = graph.num_nodes
    num_edges = sum(f.num_edges * num_nodes // f.num_nodes for f in graph.factors)
    if max(num_nodes, num_edges) > MAX_PLOT_EDGES:
        raise ValueError(
            f"graph has {num_nodes:,} nodes and {num_edges:,} edges, but at most "
            f"{MAX_PLOT_EDGES:,} of each can be drawn; use smaller factors"
        )
    data = graph.to_data().cpu()
    edges = np.unique(np.sort(to_array(data.edge_index.t())), axis=0)
    positions = compute_node_positions(pos, num_nodes, edges)
    source, target = to_array(data.node_coord)[edges.T]
    ax = ax or plt.gca()
    is_off_axis = (source != target).sum(axis=1) > 1
    if is_off_axis.any():
        lines = list(positions[edges[is_off_axis]])
        ax.add_collection(LineCollection(lines, color="0.6", label="off-axis edges"))
    for axis, (name, length) in enumerate(zip(graph.names, graph.shape, strict=True)):
        lines = positions[edges[(source[:, axis] != target[:, axis]) & ~is_off_axis]]
        label = f"{name or f'axis {axis}'}: {length:,} nodes"
        ax.add_collection(LineCollection(list(lines), color=f"C{axis}", label=label))
    x, y = positions.T
    ax.scatter(x, y, min(16, 2000 / num_nodes), color="0.2", zorder=3)
    if graph.shape:
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax
