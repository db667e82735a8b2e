"""ProductForecaster: what each input can reach, missing values, and training."""

import math

import pytest
import torch
from torch.testing import assert_close

from tests.oracles import assert_same_function, randomize_parameters
from torch_geometric_product import Factor
from torch_geometric_product.models import ProductForecaster, product_forecaster

NODES, STEPS, HORIZON, CHANNELS = 7, 5, 3, 2
ALL_OPTIONS = {
    "calendar": (4, 3),
    "covariate_channels": 3,
    "graph": Factor.cycle(NODES),
}


def build_model(**options):
    model = ProductForecaster(
        NODES, STEPS, HORIZON, CHANNELS, hidden_channels=4, **options
    )
    return randomize_parameters(model)


def sample_inputs(model):
    inputs = {"x": torch.randn(2, STEPS, NODES, CHANNELS).double()}
    if model.calendar:
        inputs["time"] = torch.tensor([1, 30])
    if model.covariate_channels:
        inputs["covariates"] = torch.randn(2, STEPS + HORIZON, NODES, 3).double()
    return inputs


@pytest.mark.parametrize(
    "options",
    [
        {},
        ALL_OPTIONS,
        {**ALL_OPTIONS, "season_rank": 0, "patch_size": 1, "graph_degree": 3},
        {"calendar": [5], "learned_rank": 0, "time_degree": 0, "patch_size": 9},
    ],
)
def test_every_parameter_trains_and_is_reset(options):
    model = build_model(**options)
    y = model(**sample_inputs(model))
    assert y.shape == (2, HORIZON, NODES, CHANNELS)
    assert all(g.any() for g in torch.autograd.grad(y.sum(), model.parameters()))
    previous = [parameter.clone() for parameter in model.parameters()]
    model.reset_parameters()
    assert not any(map(torch.equal, model.parameters(), previous, strict=True))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"learned_rank": 0}, [5]),
        ({"learned_rank": 0, "graph": Factor.path(NODES, True)}, [3, 4, 5]),
        ({}, [*range(NODES)]),
    ],
)
def test_forecast_reads_the_sources_of_its_node_and_one_sample(options, expected):
    model = build_model(num_layers=1, **options)
    x = sample_inputs(model)["x"].requires_grad_()
    model(x)[0, :, 5].sum().backward()
    assert x.grad[0].any((0, 2)).nonzero()[:, 0].tolist() == expected
    assert x.grad[0, :, 5].all()
    assert not x.grad[1].any()


def test_missing_values_are_never_read():
    model = build_model(**ALL_OPTIONS)
    inputs = sample_inputs(model)
    x = inputs.pop("x")
    assert_close(model(x, mask=x == x, **inputs), model(x, **inputs))
    mask = torch.rand_like(x) < 0.6
    mask[:, :, 0] = False
    y = model(x.where(mask, math.nan), mask=mask, **inputs)
    assert_close(y, model(x, mask=mask, **inputs))
    gradients = torch.autograd.grad(y.sum(), model.parameters())
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_nan_is_missing_with_or_without_a_mask():
    model = build_model()
    x = sample_inputs(model)["x"]
    is_observed = torch.rand_like(x) < 0.6
    expected = model(x, mask=is_observed)
    x = x.where(is_observed, math.nan)
    assert_close(model(x), expected)
    assert_close(model(x, mask=torch.ones_like(is_observed)), expected)


def test_model_trained_without_a_mask_fills_gaps_with_the_nearest_earlier_value():
    model, nan = ProductForecaster(2, STEPS, HORIZON), math.nan
    x = torch.tensor([[nan, 2, nan, 4, nan], [nan] * 5]).t()[None, ..., None]
    filled = torch.tensor([[2.0, 2, 2, 4, 4], [0] * 5]).t()[None, ..., None]
    assert_close(model(x, mask=x.isfinite()), model(filled))


def test_calendar_is_periodic_and_each_position_differs():
    model = build_model(calendar=(4, 3))
    x, time = sample_inputs(model)["x"][:1].expand(12, -1, -1, -1), torch.arange(12)
    assert_close(model(x, time), model(x, time - 24))
    assert len(model(x, time)[:, 0, 0, 0].unique()) == 12


def test_zero_head_adds_the_seasonal_change_to_the_last_value():
    model = build_model(calendar=(4, 3))
    for parameter in model.head.parameters():
        torch.nn.init.zeros_(parameter)
    profile = model.season_steps.weight @ model.season_nodes.weight.t()
    profile, x = profile.view(12, NODES, CHANNELS), sample_inputs(model)["x"][:1]
    expected = x[:, -1:] + profile[[11, 0, 1]] - profile[10]
    assert_close(model(x, torch.tensor([22])), expected)


def test_covariates_broadcast_and_default_to_zero_in_the_horizon():
    model = build_model(covariate_channels=3)
    x, past = sample_inputs(model)["x"], torch.randn(1, STEPS, 1, 3).double()
    full = torch.zeros(2, STEPS + HORIZON, NODES, 3).double()
    full[:, :STEPS] = past
    assert_close(model(x, covariates=past), model(x, covariates=full))
    assert_close(
        model(x, covariates=past > 0), model(x, covariates=(full > 0).double())
    )


def test_chunks_of_a_large_batch_give_the_same_function(monkeypatch):
    model = build_model(**ALL_OPTIONS)
    x = torch.randn(5, STEPS, NODES, CHANNELS).double().requires_grad_()
    covariates = torch.randn(1, STEPS, 1, 3).double()
    inputs = x, torch.arange(5), torch.rand_like(x) < 0.8, covariates
    expected = model(*inputs)
    monkeypatch.setattr(product_forecaster, "_CHUNK_NUMEL", 2 * NODES * 8)
    assert model._get_chunk_size(x) == 2
    assert_same_function(model(*inputs), expected, [x, *model.parameters()])


def test_model_learns_a_signal_that_moves_along_the_graph():
    """The target of each node is the white noise of its predecessor."""

    def compute_loss(model):
        x = torch.randn(32, 1, NODES, 1)
        return (model(x) - x.roll(1, 2)).square().mean()

    losses = []
    for graph in (Factor.cycle(NODES, directed=True), None):
        model = ProductForecaster(NODES, 1, 1, graph=graph, learned_rank=0)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(60):
            optimizer.zero_grad()
            compute_loss(model).backward()
            optimizer.step()
        losses.append(compute_loss(model))
    assert losses[0] < 0.05
    assert losses[1] > 0.5


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x", torch.zeros(2, NODES, STEPS, 2), ValueError, r"\[2, 5, 7, 2\]"),
        ("x", torch.zeros(2, STEPS, NODES, 2), TypeError, "float32"),
        ("time", None, ValueError, "time must be passed"),
        ("time", 3, TypeError, "must be a tensor"),
        ("time", torch.zeros(2), TypeError, "step indices"),
        ("mask", torch.ones(2, STEPS, NODES, 2), TypeError, "torch.bool"),
        ("mask", torch.ones(STEPS, NODES).bool(), ValueError, "mask must have shape"),
        ("covariates", None, ValueError, "covariate_channels=3"),
        ("covariates", torch.zeros(2, 6, 1, 3), ValueError, "8 or 5"),
    ],
)
def test_forward_raises_on_invalid_input(name, value, error, message):
    model = build_model(**ALL_OPTIONS)
    with pytest.raises(error, match=message):
        model(**sample_inputs(model) | {name: value})


def test_constructor_raises_on_a_graph_of_another_size():
    with pytest.raises(ValueError, match="graph has 4 nodes, but num_nodes is 7"):
        build_model(graph=Factor.cycle(4))
