"""Plots the filters that an ``AnisotropicConv`` has learned."""

from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from numpy import ndarray
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor

from torch_geometric_product._validation import validate_integer
from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.product import ProductGraph

_POLYNOMIAL_TYPES = {"chebyshev": Chebyshev, "monomial": Polynomial}
_SHIFT_EIGENVALUES: dict[str | None, Callable[[ndarray], Any]] = {
    "sym": lambda frequency: frequency - 1,
    "rw": lambda frequency: frequency - 1,
    None: lambda frequency: frequency,
    "adjacency": lambda frequency: 1 - frequency,
}


@torch.no_grad()
def plot_filter(
    conv: AnisotropicConv,
    graph: ProductGraph,
    in_channel: int = 0,
    out_channel: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw a filter's response to an impulse in the middle of a grid.

    Red is positive and blue is negative. The bias is omitted. On a subgraph, the node
    nearest to the middle gets the impulse, and masked cells are blank. A factor with
    one matrix for each sample uses the first.

    Args:
        conv: The layer.
        graph: A product of two factors, of which the first is the vertical axis.
        in_channel: The channel that gets the impulse.
        out_channel: The channel that is drawn.
        ax: The matplotlib axes; by default, the current axes.
    """
    _validate_filter(conv, in_channel, out_channel)
    if not isinstance(graph, ProductGraph) or len(graph.shape) != 2:
        raise ValueError(f"graph must be a product of two factors, but is {graph}")
    graph._validate_fixed_shape("plot_filter")
    response = _compute_impulse_response(conv, graph, in_channel)[..., out_channel]
    ax = ax or plt.gca()
    ax.imshow(response.cpu().double(), cmap="RdBu_r", norm=CenteredNorm())
    ax.set(xticks=[], yticks=[])
    return ax


def plot_response(
    conv: AnisotropicConv,
    in_channel: int = 0,
    out_channel: int = 0,
    max_frequency: float = 2.0,
    ax: Axes | None = None,
) -> Axes:
    """Draw a filter's gain over the frequencies of two undirected factors.

    A frequency is an eigenvalue of the factor's Laplacian, normalized as in the layer.
    With ``normalization="adjacency"`` it is an eigenvalue of :math:`I - A`. A
    normalized isotropic filter is drawn for regular factors of equal degree. A product
    has no off-axis edges, so their term is omitted.

    Args:
        conv: A layer for two factors.
        in_channel: The channel that is filtered.
        out_channel: The channel that is drawn.
        max_frequency: The limit of both axes. Normalized frequencies are at most 2.
        ax: The matplotlib axes; by default, the current axes.
    """
    _validate_filter(conv, in_channel, out_channel)
    if not 0 < max_frequency < np.inf:
        raise ValueError(f"max_frequency must be positive, but is {max_frequency}")
    frequency = np.linspace(0, max_frequency, 101)
    gain = np.zeros((len(frequency), len(frequency)))
    variables = _compute_variables(conv, frequency)
    coefficients = conv.weight[:, in_channel, out_channel].tolist()
    for power, term in zip(conv.powers, coefficients, strict=True):
        for k, basis, values in zip(power, conv.basis, variables, strict=True):
            # An undirected factor is its own reverse, so the sign of k has no effect.
            term = term * _POLYNOMIAL_TYPES[basis].basis(abs(k))(values)
        gain += term
    ax = ax or plt.gca()
    norm = CenteredNorm()
    mesh = ax.pcolormesh(frequency, frequency, gain.T, cmap="RdBu_r", norm=norm)
    ax.figure.colorbar(mesh, ax=ax, label="gain")
    ax.set(xlabel="frequency on factor 0", ylabel="frequency on factor 1", aspect=1)
    return ax


def _compute_impulse_response(
    conv: AnisotropicConv, graph: ProductGraph, in_channel: int
) -> Tensor:
    """Return ``[rows, columns, out_channels]``, with NaN in the masked cells."""
    coord = graph._list_coordinates()
    middle = coord.new_tensor(graph.shape) // 2
    node = (coord - middle).square().sum(1).argmin()
    batch_size = max(factor.batch_size or 1 for factor in graph.factors)
    # The dimension of size 1 keeps the flat form from being read as a grid.
    x = conv.weight.new_zeros(batch_size, 1, len(coord), conv.in_channels)
    bias = conv(x, graph)
    x[:, :, node, in_channel] = 1
    y = conv(x, graph) - bias
    response = y.new_full((*graph.shape, conv.out_channels), torch.nan)
    return response.index_put(tuple(coord.t()), y[0, 0])


def _compute_variables(conv: AnisotropicConv, frequency: ndarray) -> list[ndarray]:
    """Return the eigenvalues of each dilated shift, which broadcast to ``[F, F]``."""
    frequencies = [frequency[:, None], frequency[None]]
    if conv.isotropic:
        (normalization,) = conv.normalization
        total = sum(_SHIFT_EIGENVALUES[normalization](values) for values in frequencies)
        if normalization in ("sym", "rw"):  # the product has twice a factor's degree
            total = total / 2
        return [total ** conv.dilation[0]]
    options = zip(conv.normalization, frequencies, conv.dilation, strict=True)
    return [_SHIFT_EIGENVALUES[name](values) ** d for name, values, d in options]


def _validate_filter(conv: AnisotropicConv, in_channel: int, out_channel: int) -> None:
    if not isinstance(conv, AnisotropicConv) or conv.num_factors != 2:
        raise ValueError(f"conv must be an AnisotropicConv for two factors, not {conv}")
    if conv.in_channels < 1:
        raise ValueError("conv has no weights yet; call it once first")
    validate_integer(in_channel, "in_channel", 0, conv.in_channels - 1)
    validate_integer(out_channel, "out_channel", 0, conv.out_channels - 1)
