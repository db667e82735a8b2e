"""A plot of a wavelet on its graph."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm
from torch_geometric.data import Data

from torch_geometric_product._compat import to_array
from torch_geometric_product._validation import validate_integer
from torch_geometric_product.plot._positions import (
    MAX_PLOT_EDGES,
    compute_node_positions,
)
from torch_geometric_product.wavelets import WaveletBasis
from torch_geometric_product.wavelets.storage import read_data_edges


def plot_wavelet(
    data: Data, index: int, pos: Any = None, ax: Axes | None = None
) -> Axes:
    """Draw one wavelet of a graph. Red is positive and blue is negative.

    Args:
        data: A result of ``MMFWavelets``.
        index: The index of the wavelet, as in ``basis.level`` and ``basis.frequency``.
        pos: The node positions, of shape ``[N, 2]``. By default, distances in the
            plot follow those in the graph.
        ax: The axes to draw on. The default is the current axes.
    """
    basis = WaveletBasis.from_data(data)
    size = basis.num_nodes
    pairs = to_array(read_data_edges(data, False).edge_index.t().cpu())
    index = validate_integer(index, "index", 0, size - 1)
    if max(size, len(pairs)) > MAX_PLOT_EDGES:
        raise ValueError(
            f"data has {size:,} nodes and {len(pairs):,} edges, but at most "
            f"{MAX_PLOT_EDGES:,} of each can be drawn; "
            "draw basis.wavelets(index) on a subgraph"
        )
    edges = np.unique(np.sort(pairs), axis=0)
    positions = compute_node_positions(pos, size, edges)
    values = to_array(basis.wavelets([index])[:, 0].cpu())
    area = min(90, 4000 / size) * (0.15 + np.abs(values) / np.abs(values).max())

    ax = ax or plt.gca()
    ax.add_collection(LineCollection(list(positions[edges]), color="0.8", lw=0.8))
    x, y = positions.T
    style: dict[str, Any] = {"edgecolors": "0.4", "linewidths": 0.4, "zorder": 3}
    ax.scatter(x, y, s=area, c=values, cmap="RdBu_r", norm=CenteredNorm(), **style)
    kind = "father" if basis.is_father[index] else f"level {basis.level[index]}"
    ax.set_title(f"{kind}, frequency {basis.frequency[index]:.2g}", size="medium")
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax
