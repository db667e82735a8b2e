"""ProductForecaster: what each input can reach, missing values, and training."""

import copy
import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.data import Data
from torch_geometric.utils import dense_to_sparse

from tests.oracles import assert_same_function, randomize_parameters
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.models import ProductForecaster, product_forecaster

FIXTURES = Path(__file__).parents[1] / "fixtures"
NODES = 7
STEPS = 5
HORIZON = 3
CHANNELS = 2
QUANTILES = 0.1, 0.5, 0.9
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
        {**ALL_OPTIONS, "node_embeddings": False},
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
    assert model._get_chunk_size(x, model.graphs[0]) == 2
    assert_same_function(model(*inputs), expected, [x, *model.parameters()])


def test_parameters_and_operations_are_linear_in_steps():
    costs = []
    for steps in (96, 960):
        model = ProductForecaster(NODES, steps, HORIZON, **ALL_OPTIONS)
        x = torch.randn(1, steps, NODES, 1)
        with FlopCounterMode(display=False) as counter:
            model(x, torch.tensor([0]), covariates=x.expand(-1, -1, -1, 3))
        parameter_count = sum(p.numel() for p in model.parameters())
        costs.append(torch.tensor([parameter_count, counter.get_total_flops()]))
    assert (costs[1] <= 10 * costs[0]).all()


def test_long_history_of_format_2_loads_with_its_outputs():
    stored = torch.load(FIXTURES / "long_forecaster_v2.pt")
    state_dict = stored["state_dict"]
    for _ in range(2):  # as stored, and as saved again
        model = ProductForecaster(**stored["options"])
        parameter_ids = list(map(id, model.parameters()))
        model.load_state_dict(state_dict)
        assert_close(model(**stored["inputs"]), stored["output"])
        assert list(map(id, model.parameters())) == parameter_ids
        state_dict = model.state_dict()


def test_weights_without_node_embeddings_load_for_other_nodes():
    """On two disjoint copies of the graph, each copy gets the original's forecast."""
    adjacency = torch.rand(NODES, NODES).double()
    options = {"calendar": (4, 3), "node_embeddings": False}
    model = build_model(graph=adjacency, **options)
    other = ProductForecaster(
        2 * NODES,
        STEPS,
        HORIZON,
        CHANNELS,
        graph=torch.block_diag(adjacency, adjacency),
        hidden_channels=4,
        **options,
    ).double()
    other.load_state_dict(model.state_dict())
    x, time = sample_inputs(model).values()
    y = other(torch.cat([x, -x], 2), time)
    assert_close(y, torch.cat([model(x, time), model(-x, time)], 2))


def sample_matrices(*batch_shape):
    matrices = torch.rand(*batch_shape, NODES, NODES).double()
    return matrices * (torch.rand_like(matrices) < 0.4)


def test_matrices_in_the_constructor_belong_to_steps():
    """The batch has as many samples as steps, so either reading of the shape fits."""
    matrices = sample_matrices(STEPS)
    dynamic = build_model(dynamic_graph=True)
    x = sample_inputs(dynamic)["x"][:1].expand(STEPS, -1, -1, -1)
    expected = dynamic(x[:1], graph=matrices[None]).expand(STEPS, -1, -1, -1)
    for graph in (matrices, matrices[None], Factor.from_adj_t(matrices[None].mT)):
        model = build_model(graph=graph)
        model.load_state_dict(dynamic.state_dict())
        assert_close(model(x), expected)
    with pytest.raises(ValueError, match="the dimensions are batch, steps"):
        dynamic(x, graph=matrices)


@pytest.mark.parametrize("patches", [[[0], [1], [2], [3], [4]], [[0, 1], [2, 3, 4]]])
def test_filter_of_a_dynamic_graph_equals_its_formula(patches):
    model = build_model(dynamic_graph=True, patch_size=len(patches[-1]), num_layers=1)
    layer = model.blocks[0].convs[0]
    calls = []
    layer.register_forward_hook(lambda _, args, output: calls.append((args[0], output)))
    matrices = sample_matrices(2, STEPS)
    model(**sample_inputs(model), graph=matrices)
    ((h, actual),) = calls
    expected = torch.zeros_like(actual)
    for patch, steps in enumerate(patches):
        incoming = matrices[:, steps].mean(1).mT * (1 - torch.eye(NODES))
        shift = -torch.nn.functional.normalize(incoming, p=1, dim=2)
        for (lag, hops), weight in zip(
            layer.conv.powers, layer.conv.weight, strict=True
        ):
            if lag <= patch:
                earlier = (-1) ** lag * h[:, :, patch - lag]
                expected[:, :, patch] += shift.matrix_power(hops) @ earlier @ weight
    assert_close(actual, expected)


def test_forms_of_a_shared_dynamic_graph_agree(monkeypatch):
    monkeypatch.setattr(product_forecaster, "_CHUNK_NUMEL", 1)
    model = build_model(dynamic_graph=True)
    x = sample_inputs(model)["x"]
    matrix = sample_matrices()
    expected = model(x, graph=matrix.expand(2, STEPS, -1, -1))
    index, weight = dense_to_sparse(matrix)
    for graph in (
        matrix,
        ProductGraph(matrix),
        matrix[None, None],
        matrix.expand(2, 1, -1, -1),
        Factor(matrix.expand(2, -1, -1)),
        Data(edge_index=index, edge_attr=weight, num_nodes=NODES),
    ):
        assert_close(model(x, graph=graph), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graph": sample_matrices(STEPS + 1)}, "graph must have shape"),
        ({"graph": Factor(sample_matrices(STEPS))}, "matrices for 5 samples"),
        ({"graph": sample_matrices(STEPS).requires_grad_()}, "dynamic_graph=True"),
        ({"graph": sample_matrices(), "dynamic_graph": True}, "to each call"),
        ({"dynamic_graph": True}, "graph must be passed"),
    ],
)
def test_misplaced_graph_raises(options, message):
    with pytest.raises(ValueError, match=message):
        build_model(**options)(torch.zeros(STEPS, STEPS, NODES, CHANNELS).double())


def test_quantiles_never_cross():
    model = build_model(quantiles=QUANTILES, **ALL_OPTIONS)
    y = model(**sample_inputs(model))
    assert y.shape == (2, HORIZON, NODES, CHANNELS, 3)
    assert (y.diff() > 0).all()


def test_model_learns_the_quantiles_of_noise():
    model = ProductForecaster(50, 1, 1, quantiles=QUANTILES, node_embeddings=False)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    x = torch.zeros(32, 1, 50, 1)
    for _ in range(120):
        optimizer.zero_grad()
        model.loss(model(x), torch.rand_like(x)).backward()
        optimizer.step()
    assert_close(model(x)[0, 0, 0, 0], torch.tensor(QUANTILES), atol=0.04, rtol=0)


@pytest.mark.parametrize(
    ("quantiles", "prediction", "expected"),
    [
        (None, [1.0, 7, 6], (1 + 3) / 2),
        ((0.1, 0.75), [[1.0, 4], [0, 0], [6, 7]], (0.1 + 0.5 + 2.7 + 1) / 4),
    ],
)
def test_loss_leaves_out_missing_targets(quantiles, prediction, expected):
    model = build_model(quantiles=quantiles)
    target = torch.tensor([2, math.nan, 3]).view(1, 3, 1, 1)
    prediction = torch.tensor(prediction)[None, :, None, None].requires_grad_()
    loss = model.loss(prediction, target)
    assert loss.item() == pytest.approx(expected)
    loss.backward()
    assert prediction.grad.isfinite().all()
    assert not prediction.grad[0, 1].any()
    assert model.loss(prediction, target * math.nan) == 0
    with pytest.raises(ValueError, match="prediction must have shape"):
        model.loss(prediction, target[..., 0])


@pytest.mark.parametrize("quantiles", [(), (0.9, 0.1), (0.5, 0.5), (10, 90), 0.5])
def test_constructor_raises_on_invalid_quantiles(quantiles):
    with pytest.raises((TypeError, ValueError), match="quantiles must"):
        build_model(quantiles=quantiles)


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
        ("covariates", torch.full((1, 5, 1, 3), math.nan), ValueError, "holds NaN"),
        ("covariates", torch.full((1, 5, 1, 3), math.inf), ValueError, "infinite"),
    ],
)
def test_forward_raises_on_invalid_input(name, value, error, message):
    model = build_model(**ALL_OPTIONS)
    with pytest.raises(error, match=message):
        model(**sample_inputs(model) | {name: value})


def test_constructor_raises_on_a_graph_of_another_size():
    with pytest.raises(ValueError, match="graph has 4 nodes, but num_nodes is 7"):
        build_model(graph=Factor.cycle(4))


def test_current_state_dict_loads_after_a_state_dict_of_format_2(monkeypatch):
    options = {"num_nodes": 3, "steps": 30, "horizon": 2, "covariate_channels": 1}
    current = ProductForecaster(**options)
    model = copy.deepcopy(current)
    monkeypatch.setattr(product_forecaster, "_BOTTLENECK_PATCHES", 10)
    unbounded = ProductForecaster(**options)
    x = torch.randn(2, 30, 3, 1)
    covariates = torch.randn(2, 32, 3, 1)
    for source in (unbounded, current):
        model.load_state_dict(source.state_dict())
        assert_close(model(x, covariates=covariates), source(x, covariates=covariates))
