import numpy as np
import pytest
import torch
from scipy.interpolate import RegularGridInterpolator
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.nn import GCNConv, GINEConv, GPSConv, MessagePassing, Sequential

from tests.oracles import assert_same_function, randomize_parameters
from tests.wavelets.graphs import (
    build_random_graph,
    compute_laplacian,
    fit_wavelets,
    get_fitted_graph,
    multiply_stages,
    read_basis,
)
from torch_geometric_product import ProductGraph, WaveletBasis
from torch_geometric_product.nn import WaveletConv

FILTERS = ["spectral", "diagonal", "full"]
FACTORS = build_random_graph(7), build_random_graph(5, seed=1)


def draw_signal(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def interpolate(table, *positions):
    """Interpolate ``table [*knots, C]`` with SciPy, at positions in [0, 1]."""
    knots = [np.linspace(0, 1, size) for size in table.shape[:-1]]
    units = np.eye(table[..., 0].numel()).reshape(*table.shape[:-1], -1)
    points = torch.stack(positions, 1).clamp(0, 1).numpy()
    weights = RegularGridInterpolator(knots, units)(points)
    return torch.from_numpy(weights) @ table.flatten(0, -2)


def to_position(frequency):
    return (frequency.clamp(min=0) / 0.001 + 1).log() / np.log(2001)


def apply_formula(conv, x, w, frequency, *positions):
    """Evaluate the docstring's formula with dense matrices."""
    a, theta = conv.filter_weight, conv.weight
    if conv.filter == "spectral":
        g = (1 + interpolate(a, *positions or [to_position(frequency)]))[
            :, None
        ] * theta
    else:
        g = theta + a if conv.filter == "full" else (1 + a[:, None, None]) * theta
    g = g / (1 + conv.smoothing * frequency[:, None, None])
    return torch.einsum("un,nij,vn,...vi->...uj", w, g, w, x) + conv.bias


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
def test_each_filter_follows_its_formula(backend, filter, batch):
    data, x = get_fitted_graph(), draw_signal(*batch, 23, 3)
    conv = randomize_parameters(
        WaveletConv(3, 5, filter, 23, smoothing=1.5, num_knots=4)
    )
    expected = apply_formula(conv, x, multiply_stages(data), data.wavelet_frequency)
    assert_same_function(conv(x, read_basis(data)), expected, [x, *conv.parameters()])


def test_the_level_runs_from_0_to_1():
    data, x = get_fitted_graph(), draw_signal(23, 3)
    conv = randomize_parameters(WaveletConv(3, 5, use_level=True))
    level, frequency = data.wavelet_level.double() - 1, data.wavelet_frequency
    positions = to_position(frequency), level / level.max()
    expected = apply_formula(conv, x, multiply_stages(data), frequency, *positions)
    assert_close(conv(x, read_basis(data)), expected)


@pytest.mark.parametrize("filter", FILTERS)
def test_the_identity_filter_is_a_linear_layer(filter):
    conv, x = WaveletConv(3, 5, filter, 23, smoothing=0).double(), draw_signal(2, 23, 3)
    assert_close(conv(x, read_basis(get_fitted_graph())), x @ conv.weight)


def test_without_truncation_it_is_the_exact_spectral_filter():
    data, x = get_fitted_graph(core_size=23), draw_signal(23, 3)
    conv, shift = WaveletConv(3, 5).double(), compute_laplacian(data)
    smooth = torch.linalg.solve(torch.eye(23) + 2 * shift, x @ conv.weight)
    assert_close(conv(x, read_basis(data)), smooth)
    frequency, fourier = torch.linalg.eigh(shift)
    randomize_parameters(conv)
    assert_close(conv(x, read_basis(data)), apply_formula(conv, x, fourier, frequency))


@pytest.mark.parametrize("use_level", [False, True])
def test_a_graph_gets_the_same_output_alone_and_in_a_batch(use_level):
    sizes, x = [23, 1, 0, 9, 40], draw_signal(73, 3)
    conv = randomize_parameters(WaveletConv(3, 5, use_level=use_level))
    graphs = [*map(get_fitted_graph, sizes)]
    alone = [
        conv(*pair)
        for pair in zip(x.split(sizes), map(read_basis, graphs), strict=True)
    ]
    assert_close(conv(x, read_basis(Batch.from_data_list(graphs))), torch.cat(alone))


@pytest.mark.parametrize(
    ("filter", "num_factors"), [("spectral", 2), *((name, 1) for name in FILTERS)]
)
@pytest.mark.parametrize("shuffled", [False, True])
def test_products_are_filtered_by_each_factors_frequency(filter, num_factors, shuffled):
    order = torch.randperm(35) if shuffled else torch.arange(35)
    coord = torch.cartesian_prod(torch.arange(7), torch.arange(5))[order]
    graph = ProductGraph(*FACTORS, coord=coord if shuffled else None)
    basis = WaveletBasis.from_product(graph, dtype=torch.float64)
    first, second = map(fit_wavelets, FACTORS)
    w = torch.kron(multiply_stages(first), multiply_stages(second))[order][:, order]
    factor_frequencies = (
        first.wavelet_frequency[coord[:, 0]],
        second.wavelet_frequency[coord[:, 1]],
    )
    positions = [
        *map(
            to_position,
            factor_frequencies if num_factors == 2 else [sum(factor_frequencies) / 2],
        )
    ]

    conv = randomize_parameters(WaveletConv(3, 4, filter, 35, num_factors=num_factors))
    x = draw_signal(2, 35, 3)
    expected = apply_formula(conv, x, w, sum(factor_frequencies), *positions)
    assert_same_function(conv(x, basis), expected, [x, *conv.parameters()])
    grid = graph.to_grid
    assert_close(conv(grid(x), basis), grid(expected))


@pytest.mark.parametrize("filter", FILTERS)
def test_response_is_the_gain_of_each_wavelet(filter):
    basis, x = read_basis(get_fitted_graph()), draw_signal(23, 3)
    conv = randomize_parameters(WaveletConv(3, 5, filter, 23, bias=False))
    gain, c = conv.response(basis), basis.analyze(x)
    mixed = (c[:, None] @ gain)[:, 0] if filter == "full" else c @ conv.weight * gain
    assert_close(basis.analyze(conv(x, basis)), mixed)


@pytest.mark.parametrize("filter", FILTERS)
def test_a_lazy_layer_trains_every_parameter_and_resets(filter):
    basis, x = read_basis(get_fitted_graph()), draw_signal(4, 23, 3)
    conv = WaveletConv(-1, 5, filter, 23).double()
    optimizer = torch.optim.SGD(conv.parameters(), 0.01)
    loss = conv(x, basis).sub(1).square().mean()
    before = [parameter.clone() for parameter in conv.parameters()]
    loss.backward()
    optimizer.step()
    assert not any(map(torch.equal, before, conv.parameters(), strict=True))
    assert conv(x, basis).sub(1).square().mean() < loss
    assert repr(conv) == f"WaveletConv(3, 5, filter='{filter}')"

    other = WaveletConv(-1, 5, filter, 23).double()
    other.load_state_dict(conv.state_dict())
    assert_close(other(x, basis), conv(x, basis))
    conv.reset_parameters()
    assert not conv.filter_weight.any()


def test_lazy_layer_keeps_initialized_parameters():
    conv = WaveletConv(-1, 2, "full", 23).double()
    state = {
        "bias": torch.ones(2),
        "filter_weight": torch.ones(23, 3, 2),
        "basis_checksum": torch.tensor(0),
    }
    conv.load_state_dict(state, strict=False)
    conv(draw_signal(23, 3), read_basis(get_fitted_graph()))
    assert conv.bias.eq(1).all()
    assert conv.filter_weight.eq(1).all()


@pytest.mark.parametrize(
    ("log_knots", "low", "high"), [(True, 0, 0.02), (False, 0.4, 1)]
)
def test_log_knots_resolve_long_range_filters(log_knots, low, high):
    basis = WaveletBasis.from_product(ProductGraph.grid(300), dtype=torch.float64)
    conv = WaveletConv(1, 9, smoothing=0).double()
    conv.load_state_dict({"log_knots": torch.tensor(log_knots)}, strict=False)
    conv.filter_weight.data = torch.eye(9).double() - 1  # channel j is knot j's weight
    weights, gain = conv.response(basis), 1 / (1 + 300 * basis.frequency[:, None])
    error = weights @ torch.linalg.lstsq(weights, gain).solution - gain
    assert low < error.norm() / gain.norm() < high


def test_knots_span_unnormalized_frequencies():
    data, x = get_fitted_graph(normalization=None), draw_signal(23, 3)
    conv, frequency = randomize_parameters(WaveletConv(3, 5)), data.wavelet_frequency
    position = to_position(2 * frequency / frequency.max())
    expected = apply_formula(conv, x, multiply_stages(data), frequency, position)
    assert_close(conv(x, read_basis(data)), expected)


@pytest.mark.parametrize("has_local_conv", [False, True])
def test_works_in_gps_conv_with_bond_features(has_local_conv):
    batch = Batch.from_data_list([get_fitted_graph(9), get_fitted_graph()])
    basis = read_basis(batch)
    x = draw_signal(32, 4)
    bonds = draw_signal(batch.num_edges, 2)
    local = GINEConv(torch.nn.Linear(4, 4), edge_dim=2) if has_local_conv else None
    gps = GPSConv(4, WaveletConv(4, 4, local_conv=local), norm=None)
    conv, outputs = randomize_parameters(gps).conv, []
    conv.register_forward_hook(lambda _, __, output: outputs.append(output))
    y = gps(x, batch.edge_index, batch.batch, basis=basis, edge_attr=bonds)
    expected = apply_formula(conv, x, multiply_stages(batch), batch.wavelet_frequency)
    if has_local_conv:
        expected = expected + local(x, batch.edge_index, bonds)
    else:
        assert_close(gps(x, basis, batch.batch, edge_attr=bonds), y)
    assert_close(outputs[0], expected)


def test_works_with_sequential_and_explainer():
    data, x, conv = (
        get_fitted_graph(),
        draw_signal(23, 3),
        randomize_parameters(WaveletConv(3, 2)),
    )
    basis = read_basis(data)
    assert isinstance(conv, MessagePassing)
    model = Sequential("x, basis", [(conv, "x, basis -> x"), torch.nn.Tanh()])
    assert_close(model(x, basis), conv(x, basis).tanh())

    model = Sequential("x, edge_index, basis", [(conv, "x, basis -> x")])
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explain = Explainer(model, GNNExplainer(2), "model", config, "attributes")
    assert explain(x.detach(), data.edge_index, basis=basis, index=0).node_mask.any()
    set_masks(conv, torch.ones(data.num_edges), data.edge_index)
    with pytest.raises(ValueError, match="node masks only"):
        conv(x, basis)


def test_conv_raises_on_invalid_input():
    data, x = get_fitted_graph(), torch.randn(23, 3)
    basis = read_basis(data)
    for message, call in {
        "pass that graph's num_nodes": lambda: WaveletConv(3, 5, "full"),
        "above the limit": lambda: WaveletConv(500, 500, "full", 20_000),
        "omit use_level": lambda: WaveletConv(3, 5, "diagonal", 23, use_level=True),
        "smoothing must be": lambda: WaveletConv(3, 5, smoothing=-1),
        "must be a WaveletBasis": lambda: WaveletConv(3, 5)(x, data.edge_index),
        "created for 9 nodes": lambda: WaveletConv(3, 5, "diagonal", 9)(x, basis),
        "set num_factors=1": lambda: WaveletConv(3, 5, num_factors=2)(x, basis),
        "x has 3 channels": lambda: WaveletConv(4, 5)(x, basis),
        "x has 22 nodes": lambda: WaveletConv(3, 5)(x[1:], basis),
        "edge_index is missing": lambda: WaveletConv(3, 5, local_conv=GCNConv(3, 5))(
            x, basis
        ),
        "must be a module": lambda: WaveletConv(3, 5, local_conv=GCNConv),
        "call it once": lambda: WaveletConv(-1, 5, "full", 23).response(basis),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
