"""``WaveletBasis.filter`` against the eigendecomposition of networkx's Laplacian."""

import dataclasses
import functools

import networkx as nx
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch

from tests.wavelets.graphs import (
    build_random_graph,
    compute_laplacian,
    fit_wavelets,
    get_fitted_graph,
    read_basis,
    to_data,
)
from torch_geometric_product import ProductGraph, WaveletBasis

SHORT_RANGE = {
    "heat": lambda f: (-5 * f).exp(),
    "low-pass": lambda f: 1 / (1 + 100 * f),
    "band-pass": lambda f: (-(((f - 0.6) / 0.1) ** 2)).exp(),
    "high-pass": lambda f: f / (0.1 + f),
    "Mexican hat": lambda f: 10 * f * (1 - 10 * f).exp(),
}
OTHERS = {
    "low-pass": lambda f: 1 / (1 + 3000 * f),
    "mean": lambda f: 1 / (1 + 1e9 * f),
    "Mexican hat": lambda f: 500 * f * (1 - 500 * f).exp(),
    "narrow band": lambda f: (-(((f - 0.6) / 0.02) ** 2)).exp(),
    "low narrow band": lambda f: (-(((f - 0.02) / 0.003) ** 2)).exp(),
    "both ranges": lambda f: (9 * f).cos() + 30 / (1 + 3000 * f),
    "pseudoinverse": lambda f: torch.where(f > 1e-9, 1 / f, 0),
    "step": lambda f: f < 0.5,
}


@functools.cache
def fit_grid(**options):
    return fit_wavelets(to_data(nx.grid_2d_graph(40, 5), weighted=True), **options)


def draw_signal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def filter_exactly(laplacian, response, x):
    frequency, vectors = torch.linalg.eigh(laplacian)
    frequency = frequency.where(frequency > 1e-12, 0)
    return vectors @ (response(frequency).view(len(vectors), -1) * (vectors.T @ x))


def measure_error(basis, laplacian, response, dtype=torch.float64, **options):
    x = draw_signal(len(laplacian), 32)
    expected = filter_exactly(laplacian, response, x)
    actual = basis.filter(x.to(dtype), response, **options)
    assert actual.dtype == dtype
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", SHORT_RANGE)
@pytest.mark.parametrize("options", [{}, {"matrix": "laplacian", "steps": 0}], ids=str)
def test_short_range_filter_is_accurate(backend, name, options):
    data = fit_grid(**options)
    laplacian = compute_laplacian(data)
    basis = read_basis(data).float()
    assert measure_error(basis, laplacian, SHORT_RANGE[name], torch.float32) < 0.005


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("entries_per_node", [8, None])
def test_any_filter_is_within_the_tolerance(name, entries_per_node):
    data = fit_grid(entries_per_node=entries_per_node)
    laplacian = compute_laplacian(data)
    basis = read_basis(data).float()
    assert measure_error(basis, laplacian, OTHERS[name], torch.float32) < 0.1


def test_long_range_filter_uses_wavelets_unless_the_tolerance_is_low():
    basis, response, x = read_basis(fit_grid()), OTHERS["low-pass"], draw_signal(200, 2)
    gain = response(basis.frequency)[:, None]
    assert_close(basis.filter(x, response), basis.synthesize(gain * basis.analyze(x)))
    laplacian = compute_laplacian(fit_grid())
    assert measure_error(basis, laplacian, response, tolerance=1e-5) < 1e-6


@pytest.mark.parametrize("normalization", ["sym", None])
@pytest.mark.parametrize("graph", [nx.cycle_graph(30), nx.lollipop_graph(5, 20)])
@pytest.mark.parametrize("mean_degree", [0.01, 1, 1.02, 50])
def test_filter_uses_the_normalization_of_the_fit(normalization, graph, mean_degree):
    data = to_data(graph)
    weight = mean_degree * data.num_nodes / data.num_edges
    data.edge_weight = torch.full((data.num_edges,), weight, dtype=torch.float64)
    basis = read_basis(fit_wavelets(data, normalization=normalization))
    laplacian = compute_laplacian(data, normalization)
    assert measure_error(basis, laplacian, lambda f: f) < 1e-6


@pytest.mark.parametrize("response", [torch.cos, OTHERS["low-pass"], OTHERS["mean"]])
def test_filter_on_a_product_uses_the_sum_of_laplacians(response):
    factors = build_random_graph(13), build_random_graph(7, seed=1)
    order = torch.randperm(91)
    coord = torch.cartesian_prod(torch.arange(13), torch.arange(7))[order]
    graph = ProductGraph(*factors, coord=coord)
    basis = WaveletBasis.from_product(graph, normalization=None, dtype=torch.float64)
    first, second = (compute_laplacian(data, None).contiguous() for data in factors)
    laplacian = first.kron(torch.eye(7)) + torch.eye(13).kron(second)
    assert measure_error(basis, laplacian[order][:, order], response) < 0.02


def test_filter_on_a_batch_filters_each_graph():
    graphs = [get_fitted_graph(size) for size in (23, 1, 9)]
    basis = read_basis(Batch.from_data_list(graphs))
    laplacian = torch.block_diag(*map(compute_laplacian, graphs))
    assert measure_error(basis, laplacian, SHORT_RANGE["band-pass"]) < 0.005


@pytest.mark.parametrize("rates", [(0, 0, 0), (0.5, 3, 20), (1, 3000, 5000)], ids=str)
def test_each_channel_has_its_own_response_and_gradient(rates):
    data, x = get_fitted_graph(), draw_signal(2, 23, 3).requires_grad_()
    rate = torch.tensor(rates, dtype=torch.float64, requires_grad=True)

    def respond(frequency):
        return 1 / (1 + frequency[:, None] * rate)

    actual = read_basis(data).filter(x, respond, tolerance=1e-4)
    expected = filter_exactly(compute_laplacian(data), respond, x)
    results = [
        (y, *torch.autograd.grad(y.square().sum(), [x, rate]))
        for y in (actual, expected)
    ]
    assert_close(*results, atol=1e-3, rtol=1e-3)


def measure_gradient_error(basis, laplacian, term):
    """Return the relative error of the gradient of ``1 + scale * term`` at 0."""
    x = draw_signal(len(laplacian), 16)
    derivative = filter_exactly(laplacian, term, x)
    scale = torch.zeros((), dtype=torch.float64, requires_grad=True)
    y = basis.filter(x, lambda f: 1 + scale * term(f))
    assert_close(y, x)
    y.backward(derivative)
    return (scale.grad / derivative.square().sum() - 1).abs()


@pytest.mark.parametrize("name", SHORT_RANGE)
@pytest.mark.parametrize("options", [{}, {"matrix": "laplacian", "steps": 0}], ids=str)
def test_gradient_of_a_short_range_term_at_zero(name, options):
    data = fit_grid(**options)
    laplacian = compute_laplacian(data)
    assert measure_gradient_error(read_basis(data), laplacian, SHORT_RANGE[name]) < 1e-3


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(
    "options", [{"normalization": None}, {"matrix": "laplacian", "steps": 0}], ids=str
)
def test_gradient_of_a_long_range_term_at_zero(width, options):
    factors = [to_data(nx.path_graph(size)) for size in (40, width)]
    graph = ProductGraph(*factors)
    basis = WaveletBasis.from_product(graph, dtype=torch.float64, **options)
    normalization = options.get("normalization", "sym")
    first, second = (compute_laplacian(f, normalization).contiguous() for f in factors)
    laplacian = first.kron(torch.eye(width)) + torch.eye(40).kron(second)
    assert measure_gradient_error(basis, laplacian, lambda f: 1 / (1 + 1e4 * f)) < 0.05


def test_filter_works_with_torch_func_and_export():
    basis, x = read_basis(get_fitted_graph()), draw_signal(23)
    laplacian = compute_laplacian(get_fitted_graph())

    def diffuse(time, x=x):
        return basis.filter(x, lambda f: (-time * f).exp(), tolerance=1e-6)

    class Diffusion(torch.nn.Module):
        def forward(self, x):
            return diffuse(2.0, x)

    times = torch.tensor([2.0, 3.0], dtype=torch.float64)
    expected = (-times[:, None, None] * laplacian).matrix_exp() @ x
    assert_close(torch.export.export(Diffusion(), (x,)).module()(x), expected[0])
    assert_close(torch.func.vmap(diffuse)(times), expected)
    assert_close(torch.func.jacfwd(diffuse)(times[0]), -laplacian @ expected[0])


def test_filter_without_edges_applies_the_gain_at_zero():
    x = torch.randn(5, 2)
    assert_close(WaveletBasis.identity(5).filter(x, lambda f: 2 + f), 2 * x)


def test_basis_that_was_pickled_without_edges_warns():
    (axis,) = read_basis(get_fitted_graph()).axes
    basis, x = WaveletBasis([dataclasses.replace(axis, graph=None)]), draw_signal(23)
    with pytest.warns(UserWarning, match="without its edges"):
        actual = basis.filter(x, torch.cos)
    assert_close(actual, basis.synthesize(basis.frequency.cos() * basis.analyze(x)))


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (2.0, "must be a function"),
        (lambda f: f[1:], "must return real gains"),
        (lambda f: f * 1j, "must return real gains"),
        (lambda f: torch.ones(23), r"synthesize\(gain \* analyze\(x\)\)"),
        (lambda f: (-f).softmax(0), "must be elementwise"),
        (lambda f: f / f.max(), "must be elementwise"),
        (lambda f: 1 / f, "must be finite.*is not at 0"),
        (lambda f: (1e5 * f).sin(), "varies too fast"),
    ],
)
def test_filter_raises_on_invalid_response(response, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_basis(get_fitted_graph()).filter(draw_signal(23, 2), response)


@pytest.mark.parametrize("tolerance", [0, 2, float("nan"), None])
def test_filter_raises_on_invalid_tolerance(tolerance):
    with pytest.raises(ValueError, match="tolerance must be"):
        WaveletBasis.identity(2).filter(torch.ones(2), torch.cos, tolerance=tolerance)
