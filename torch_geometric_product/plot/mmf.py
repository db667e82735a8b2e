"""Plots of a multiresolution factorization."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from torch_geometric_product._compat import to_array
from torch_geometric_product.mmf import MMF
from torch_geometric_product.mmf.result import validate_mmf


def plot_mmf(mmf: MMF, ax: Axes | None = None) -> Axes:
    """Draw a factorization as a circuit, with a wire for each coordinate.

    Each rotation is a vertical bar with a dot on each of its wires. A wire ends in a
    red dot where its coordinate is eliminated. The blue wires are the core.

    Args:
        mmf: The result of :func:`~torch_geometric_product.fit_mmf`.
        ax: The axes to draw on. The default is the current axes.
    """
    validate_mmf(mmf)
    index = to_array(mmf.rotation_index)
    stage = to_array(mmf.stage)
    n = mmf.num_nodes
    order = np.append(to_array(mmf.core_index), index[::-1, : mmf.drop])
    rows = order.argsort()[index]  # the later a wire ends, the higher it runs
    first = stage.searchsorted(stage)
    count = np.bincount(stage)[stage]
    x = stage + 1 + 0.8 * ((np.arange(len(stage)) - first + 0.5) / count - 0.5)
    core_size = len(mmf.core_index)
    wires = np.arange(n)
    ends = np.append(np.full(core_size, mmf.num_stages + 1), x[::-1].repeat(mmf.drop))
    line_width = min(1.0, max(40 / max(n, 1), 0.1))

    ax = ax or plt.gca()
    for part, color in (np.s_[:core_size], "C0"), (np.s_[core_size:], "0.75"):
        lines = _stack_segments((0, wires[part]), (ends[part], wires[part]))
        ax.add_collection(LineCollection(list(lines), color=color, lw=line_width))
    bars = _stack_segments((x, rows.min(1)), (x, rows.max(1)))
    ax.add_collection(LineCollection(list(bars), color="0.2", lw=line_width))
    for dots, color in (rows[:, mmf.drop :], "0.2"), (rows[:, : mmf.drop], "C3"):
        dot_x = x.repeat(dots.shape[1])
        ax.scatter(dot_x, dots, s=16 * line_width, c=color, lw=0, zorder=3)
    ax.set(xlabel="stage", ylabel="coordinate", ylim=(n, -1), yticks=[])
    if n <= 40:
        ax.set_yticks(wires, map(str, order), fontsize="x-small")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def plot_mmf_error(mmf: MMF, ax: Axes | None = None, label: str | None = None) -> Axes:
    """Draw the error after selection and after each step of refinement.

    Args:
        mmf: The result of :func:`~torch_geometric_product.fit_mmf`.
        ax: The axes to draw on. The default is the current axes.
        label: The curve's name in a legend.
    """
    history = validate_mmf(mmf).history.tolist()
    ax = ax or plt.gca()
    ax.plot(history, marker="o", markevery=[0], label=label)
    ax.set(xlabel="refinement step", ylabel="Frobenius error")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def _stack_segments(start: tuple, end: tuple) -> np.ndarray:
    """Return ``[count, 2, 2]``, from the (x, y) coordinates of the segments' ends."""
    return np.stack(np.broadcast_arrays(*start, *end), -1).reshape(-1, 2, 2)
