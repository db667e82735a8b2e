import math

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch.testing import assert_close

from tests.oracles import compute_anisotropic, randomize_parameters, sample_graph
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.plot import plot_filter, plot_response

OPTIONS = [
    {"degree": [3, 1]},
    {"degree": 3, "terms": "total"},
    {"basis": ["monomial", "chebyshev"]},
    {"dilation": [2, 3]},
    {"normalization": None},
    {"normalization": "adjacency"},
    {"normalization": ["rw", None]},
    {"normalization": ["adjacency", "sym"], "dilation": [3, 1]},
    {"bidirectional": [True, False]},
    {"off_axis": True},
    {"isotropic": True},
    {"isotropic": True, "dilation": 2, "bidirectional": True},
    {"isotropic": True, "normalization": None},
    {"isotropic": True, "normalization": "adjacency"},
]


def draw_filter(conv, graph, *channels):
    ax = plot_filter(conv, graph, *channels, ax=Figure().gca())
    return torch.from_numpy(ax.images[0].get_array().filled(math.nan))


def test_a_directed_filter_shows_its_weights():
    conv = randomize_parameters(AnisotropicConv(2, 3, 1, bidirectional=True))
    ax = Figure().gca()
    assert plot_filter(conv, ProductGraph.grid(5, 7, directed=True), 1, 2, ax) is ax
    expected = np.zeros((5, 7))
    for (i, j), theta in zip(conv.powers, conv.weight[:, 1, 2].tolist(), strict=True):
        expected[2 + i, 3 + j] = theta * (-1) ** (i + j)
    np.testing.assert_allclose(ax.images[0].get_array(), expected, atol=1e-6)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_filter_is_the_layers_impulse_response(options):
    conv = randomize_parameters(AnisotropicConv(2, 3, **options))
    graph = sample_graph(5, 7, directed=False)
    x = torch.zeros(35, 2, dtype=torch.float64)
    x[2 * 7 + 3, 1] = 1
    expected = compute_anisotropic(conv, x, graph) - conv.bias
    assert_close(draw_filter(conv, graph, 1, 2), expected[:, 2].view(5, 7))


def test_the_filter_on_a_subgraph_starts_at_the_nearest_node():
    conv = randomize_parameters(AnisotropicConv(1, 1))
    mask = torch.ones(5, 7, dtype=torch.bool)
    mask[1:4, 2:4] = False  # the middle is (2, 3), and the nearest node is (2, 4)
    graph = ProductGraph.grid(5, 7).subgraph(mask)
    x = torch.zeros(5, 7, 1, dtype=torch.float64)
    x[2, 4] = 1
    expected = (conv(x, graph) - conv.bias)[..., 0].where(mask, math.nan)
    assert_close(draw_filter(conv, graph), expected, equal_nan=True)


def test_the_filter_uses_the_matrix_of_the_first_sample():
    conv = randomize_parameters(AnisotropicConv(1, 1))
    matrices = torch.rand(3, 4, 4)
    actual = draw_filter(conv, ProductGraph(Factor.path(5), matrices))
    assert_close(actual, draw_filter(conv, ProductGraph(Factor.path(5), matrices[0])))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("first", "second"), [(0, 0), (1, 2), (3, 1)])
def test_the_response_is_the_layers_gain_on_an_eigenvector(options, first, second):
    """On a 6-cycle of degree 1, wave k has one frequency under all normalizations."""
    conv = randomize_parameters(AnisotropicConv(1, 1, bias=False, **options))
    gain = plot_response(conv, ax=Figure().gca()).collections[0].get_array()
    cycle = Factor(Factor.cycle(6).edge_index, torch.full((12,), 0.5))
    angle = math.pi / 3 * torch.arange(6, dtype=torch.float64)
    x = torch.outer(torch.cos(first * angle), torch.cos(second * angle)).unsqueeze(-1)
    pixel = [0, 25, 75, 100]  # of the frequencies 0, 0.5, 1.5 and 2
    expected = float(gain[pixel[second], pixel[first]]) * x
    assert_close(conv(x, ProductGraph(cycle, cycle)), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((AnisotropicConv(-1, 2),), "call it once"),
        ((AnisotropicConv(2, 2, num_factors=3),), "two factors"),
        ((AnisotropicConv(2, 2), 2), "in_channel"),
        ((AnisotropicConv(2, 2), 0, 0, math.nan), "max_frequency"),
    ],
)
def test_plot_response_raises_on_invalid_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        plot_response(*arguments)
