"""``ProductImputer`` against dense Gaussian conditioning and known generators."""

import copy
import functools
import io
import math
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torch_geometric_product import AdaptiveFactor, Factor, ProductGraph
from torch_geometric_product.models import (
    ProductImputer,
    _gaussian_field,
    product_imputer,
)

GRAPHS = {"learned": lambda: None, "given": lambda: Factor.path(6)}
with_each_graph = pytest.mark.parametrize("graph", GRAPHS)


def generate_series(steps=600, seed=0):
    """Return six noisy sensors along a line, which see two slow Gaussian processes."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(steps + 11, 8, generator=generator)
    sources = noise[:, :2].unfold(0, 12, 1).sum(-1)
    position = torch.linspace(0, 1, 6)
    return sources @ torch.stack([position, 1 - position]) + 0.2 * noise[11:, 2:]


def remove_readings(series, seed=0):
    """Remove single readings, and blocks of 20 steps."""
    generator = torch.Generator().manual_seed(seed)
    is_hidden = torch.rand(series.shape, generator=generator) < 0.1
    blocks = torch.rand(series[::20].shape, generator=generator) < 0.1
    is_hidden |= blocks.repeat_interleave(20, dim=0)[: len(series)]
    return series.masked_fill(is_hidden, torch.nan)


def fit_imputer(series, graph="learned", **options):
    return ProductImputer(GRAPHS[graph]()).fit(series, progress=False, **options)


@functools.cache
def get_fitted_imputer(graph):
    return fit_imputer(remove_readings(generate_series(2000)), graph)


def compute_mae(filled, expected, series):
    return (torch.as_tensor(filled) - expected)[series.isnan()].abs().mean()


def interpolate_in_time(series):
    steps = np.arange(len(series))
    columns = [np.interp(steps, steps[c == c], c[c == c]) for c in series.numpy().T]
    return np.stack(columns, axis=1)


@with_each_graph
def test_fills_new_data_with_calibrated_intervals(graph):
    expected = generate_series(2000, seed=1)
    series = remove_readings(expected, seed=1)
    original = series.clone()
    filled, std = get_fitted_imputer(graph)(series, return_std=True)
    is_gap = series.isnan()
    assert_close(series, original, equal_nan=True, atol=0, rtol=0)
    assert torch.equal(filled[~is_gap], series[~is_gap])
    assert torch.equal(std > 0, is_gap)
    baseline = compute_mae(interpolate_in_time(series), expected, series)
    assert compute_mae(filled, expected, series) < 0.3 * baseline
    coverage = ((filled - expected).abs() < 1.645 * std)[is_gap].float().mean()
    assert 0.85 < coverage < 0.95


@with_each_graph
def test_field_equals_dense_gaussian_conditioning(graph):
    field = get_fitted_imputer(graph).field
    units = torch.eye(240).view(240, 40, 6).transpose(0, 1)
    precision = field._build_precision(40)(units).transpose(0, 1).reshape(240, 240)
    assert_close(precision, precision.T, atol=1e-4 * precision.max(), rtol=0)
    is_observed = torch.rand(40, 1, 6) < 0.8
    is_observed[10:18] = False
    is_gap = ~is_observed.flatten()
    x = field.sample((40, 1, 6), torch.Generator().manual_seed(0))
    covariance = precision[is_gap][:, is_gap].double().inverse().float()
    expected = -covariance @ precision[is_gap][:, ~is_gap] @ x[is_observed]
    actual = field.fill(x + field.mean, is_observed, rtol=1e-6) - field.mean
    assert_close(actual[~is_observed], expected, atol=0.01, rtol=0)
    variance = field.estimate_variance(is_observed.expand(-1, 16, -1)).mean(1)
    ratio = (variance.flatten()[is_gap] / covariance.diag()).sqrt()
    assert ratio.min() > 0.8
    assert ratio.max() < 1.4


def test_learns_a_delay_between_sensors():
    source = torch.randn(1505).unfold(0, 5, 1).sum(1)
    expected = torch.stack([source[1:], source[:-1]], dim=1)
    series = remove_readings(expected)
    series[:, 0] = expected[:, 0]
    simultaneous_error = compute_mae(expected.flip(1), expected, series)
    filled = fit_imputer(series)(series)
    assert compute_mae(filled, expected, series) < 0.5 * simultaneous_error


@with_each_graph
def test_result_follows_each_sensors_units(graph):
    series = remove_readings(generate_series()).double()
    scale = torch.tensor([1e-30, 1e-3, 1, 5, 1e6, 1e50], dtype=torch.float64)
    offset = scale * torch.tensor([0, -1e9, 1e9, -50, 3, 0])
    expected = fit_imputer(series, graph)(series, return_std=True)
    converted = (series * scale + offset).numpy()
    filled, std = fit_imputer(converted, graph)(converted, return_std=True)
    assert isinstance(filled, np.ndarray)
    actual = (torch.tensor(filled) - offset) / scale, torch.tensor(std) / scale
    assert_close(actual, expected, atol=0.05, rtol=0.05)


def test_skewed_readings_get_wider_intervals_at_high_values():
    expected = generate_series().div(4).exp()
    series = remove_readings(expected)
    _, std = fit_imputer(series)(series, return_std=True)
    assert std[expected > 3].mean() > 2 * std[expected < 0.5].mean()


@with_each_graph
def test_outage_of_all_sensors_has_growing_intervals(graph):
    series = generate_series(400, seed=2)
    series[100:300] = torch.nan
    filled, std = get_fitted_imputer(graph)(series, return_std=True)
    assert (filled[100] - series[99]).abs().max() < 1.5
    assert filled[150:250].abs().max() < 1.5
    assert std[150:250].mean() > 2 * std[100].mean()
    assert get_fitted_imputer(graph)(series[100:110]).isfinite().all()


def test_long_gap_that_other_sensors_reveal_has_a_narrow_interval():
    waves = torch.randn(1048).unfold(0, 25, 1).mean(1).unfold(0, 25, 1).mean(1)
    expected = 50 * waves[:, None] + torch.randn(1000, 12)
    series = expected.masked_fill(torch.rand(1000, 12) < 0.2, torch.nan)
    series[40:100, 5] = torch.nan
    _, std = fit_imputer(series)(series, return_std=True)
    assert std[40:100, 5].max() < 2.5  # the noise gives 1, and the ridge adds to it


@with_each_graph
def test_duplicate_and_constant_sensors(graph):
    expected = generate_series()
    expected[:, 1] = expected[:, 0]
    expected[:, 4] = -7.25
    series = remove_readings(expected)
    imputer = fit_imputer(series, graph)
    filled, std = imputer(series, return_std=True)
    assert (filled[:, 4] == -7.25).all()
    assert not std[:, 4].any()
    assert compute_mae(filled[:, :2], expected[:, :2], series[:, :2]) < 0.6
    series[:3, 4] = torch.tensor([1, torch.nan, 3])
    assert imputer(series)[1, 4] == 2


@with_each_graph
@pytest.mark.parametrize("steps", [1, 2, 3, 10])
def test_short_series(graph, steps):
    series = generate_series(steps)
    series[1:2, ::2] = torch.nan
    for imputer in fit_imputer(series, graph), get_fitted_imputer(graph):
        filled, std = imputer(series, return_std=True)
        assert filled.abs().max() < 2 * series.nan_to_num().abs().max()
        assert std.isfinite().all()


def test_mostly_missing_series_beats_linear_interpolation():
    expected = generate_series()
    series = expected.masked_fill(torch.rand(expected.shape) < 0.8, torch.nan)
    baseline = compute_mae(interpolate_in_time(series), expected, series)
    assert compute_mae(fit_imputer(series)(series), expected, series) < 0.9 * baseline


def test_gaps_at_the_ends_of_a_drifting_series():
    expected = (0.3 + torch.randn(2000, 6)).cumsum(0)
    series = expected.clone()
    series[:5] = torch.nan
    series[-5:] = torch.nan
    assert compute_mae(fit_imputer(series)(series), expected, series) < 4


def test_sensor_without_readings_needs_a_graph():
    expected = generate_series() + 100
    series = expected.index_fill(1, torch.tensor(2), torch.nan)
    assert compute_mae(fit_imputer(series, "given")(series), expected, series) < 0.5
    isolating_graph = Factor(torch.tensor([[0, 1, 3], [1, 3, 4]]), num_nodes=6)
    for graph in None, isolating_graph:
        with pytest.raises(ValueError, match=r"no reading of node 2.*pass a graph"):
            ProductImputer(graph).fit(series)


def generate_sparse_series(steps):
    """Return a smooth signal, and a copy in which sensor 3 has only ``steps``."""
    noise = torch.randn(648, 7, generator=torch.Generator().manual_seed(0))
    waves = noise[:, 0].unfold(0, 25, 1).mean(1).unfold(0, 25, 1).mean(1)
    expected = 20 + 50 * waves[:, None] + 0.1 * noise[:600, 1:]
    series = expected.index_fill(1, torch.tensor(3), torch.nan)
    series[steps, 3] = expected[steps, 3]
    return expected, series


@pytest.mark.parametrize(
    "steps",
    [
        [100],
        [450],
        [50, 51, 52],
        [100, 300],
        slice(0, 600, 24),
    ],
)
def test_sparse_sensor_is_estimated_from_its_neighbors(steps):
    expected, series = generate_sparse_series(steps)
    filled, std = fit_imputer(series, "given")(series, return_std=True)
    _, empty = generate_sparse_series(slice(0))
    baseline = compute_mae(fit_imputer(empty, "given")(empty), expected, series)
    assert baseline < 0.1 * expected.std()
    assert compute_mae(filled, expected, series) < 1.5 * baseline
    assert torch.equal(std > 0, series.isnan())


def test_unreachable_sparse_sensor_keeps_its_statistics():
    _, series = generate_sparse_series(slice(0, 600, 24))
    series[:, 4] = torch.nan
    graph = Factor(torch.tensor([[0, 1, 2, 3], [1, 2, 5, 4]]), num_nodes=6)
    origin = ProductImputer(graph).fit(series, progress=False).scaler.origin
    assert origin[3, 0] == series[::24, 3].min()
    assert_close(origin[4], origin[3], atol=0.01, rtol=0)


@pytest.mark.parametrize("steps", [slice(0, 600, 24), slice(0, 600, 6)])
def test_sparse_sensor_without_a_graph_keeps_its_amplitude(steps):
    expected, series = generate_sparse_series(steps)
    filled = fit_imputer(series)(series)
    assert 0.8 < filled[:, 3].std() / expected[:, 3].std() < 1.2
    assert compute_mae(filled, expected, series) < 0.2 * expected.std()


def test_single_reading_needs_a_graph():
    _, series = generate_sparse_series([100])
    with pytest.raises(ValueError, match=r"only 1 reading.* node 3.*pass a graph"):
        fit_imputer(series)


@pytest.mark.parametrize(
    ("graph", "stored_graph", "message"),
    [
        ("learned", Factor.path(6), "missing, unexpected"),
        ("given", None, "missing, unexpected"),
        ("given", Factor.cycle(6), "another graph"),
        ("given", Factor.path(7), "another graph"),
    ],
)
def test_failed_load_leaves_the_fit_unchanged(graph, stored_graph, message):
    imputer = copy.deepcopy(get_fitted_imputer(graph))
    with pytest.raises(RuntimeError, match=message):
        imputer.load_state_dict(ProductImputer(stored_graph).state_dict())
    expected = get_fitted_imputer(graph).state_dict()
    assert_close(imputer.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("graph", [None, ProductGraph.grid(2, 3)])
def test_channels_and_batches(graph):
    expected = torch.stack([generate_series(), 50 * generate_series(seed=1)], dim=2)
    series = remove_readings(expected)
    imputer = ProductImputer(graph).fit(series, progress=False)
    assert (imputer(series) - expected).abs().mean((0, 1))[0] < 0.2
    batch = series.view(3, 200, 6, 2)
    separate = torch.stack([imputer(sample) for sample in batch])
    assert_close(imputer(batch), separate, atol=0.05, rtol=0.05)


def test_masked_integer_and_half_precision_input():
    imputer = get_fitted_imputer("learned")
    series = remove_readings(generate_series(50)).round()
    expected = imputer(series)
    masked = np.ma.array(series.nan_to_num(99).int().numpy(), mask=series.isnan())
    assert_close(torch.tensor(imputer(masked)).float(), expected, atol=0.01, rtol=0)
    assert_close(imputer(series.half()), expected.half())
    with torch.autocast("cpu"), torch.inference_mode():
        assert_close(imputer(series), expected)


def test_seed_alone_determines_the_fit(capsys):
    series = remove_readings(generate_series(200))
    state = torch.get_rng_state()
    first = ProductImputer().fit(series, seed=1)
    assert "Fitting" in capsys.readouterr().err
    expected = first(series, return_std=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(first.fit(series, seed=2)(series), expected[0])
    assert_close(first.fit(series, seed=1)(series, True), expected, atol=0, rtol=0)


@with_each_graph
def test_saves_and_loads(graph):
    imputer = get_fitted_imputer(graph)
    file = io.BytesIO()
    torch.save(imputer.state_dict(), file)
    file.seek(0)
    loaded = ProductImputer(GRAPHS[graph]())
    loaded.load_state_dict(torch.load(file))
    series = remove_readings(generate_series(50))
    expected = imputer(series, return_std=True)
    for restored in loaded, pickle.loads(pickle.dumps(imputer)):
        assert_close(restored(series, return_std=True), expected, atol=0, rtol=0)
    assert_close(loaded.to(torch.float64)(series), expected[0], atol=0.01, rtol=0)


@with_each_graph
def test_runs_on_any_device(graph, device, monkeypatch):
    # A simulated device is slow, so each solve stops after its first iteration.
    monkeypatch.setattr(product_imputer, "_FILL_RTOL", math.inf)
    monkeypatch.setattr(_gaussian_field, "_FIT_RTOL", math.inf)
    monkeypatch.setattr(_gaussian_field, "_SAMPLE_RTOL", math.inf)
    series = remove_readings(generate_series(60))
    imputer = fit_imputer(series, graph)
    expected = imputer(series, return_std=True)
    imputer = copy.deepcopy(imputer).to(device)
    actual = imputer(series.to(device), return_std=True)
    assert_close(actual, expected, check_device=False, atol=0.01, rtol=0.01)
    assert actual[0].device == series.to(device).device
    filled = imputer.fit(series.double().numpy(), progress=False)(series)
    assert_close(filled, expected[0], atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    ("series", "graph", "message"),
    [
        (torch.ones(5), "learned", r"shape \[time, nodes\]"),
        (torch.ones(0, 6), "learned", "not empty"),
        (torch.full((5, 6), torch.inf), "learned", "infinite"),
        (torch.ones(2, 1025), "learned", "limit without a graph is 1,024"),
        (torch.ones(5, 7), "given", "7 nodes, but graph has 6"),
    ],
)
def test_invalid_series_leaves_the_fit_unchanged(series, graph, message):
    imputer = copy.deepcopy(get_fitted_imputer(graph))
    with pytest.raises(ValueError, match=message):
        imputer.fit(series)
    assert_close(imputer.state_dict(), get_fitted_imputer(graph).state_dict())


def test_misuse_is_explained():
    with pytest.raises(RuntimeError, match="not fitted"):
        ProductImputer()(torch.ones(5, 6))
    with pytest.raises(ValueError, match=r"fitted to \[6, 1\]"):
        get_fitted_imputer("learned")(torch.ones(6, 5))
    with pytest.raises(ValueError, match="learnable"):
        ProductImputer(AdaptiveFactor(6, 2))
