"""Fused attention, GINE and extrema equal PyG on each fiber, for every option.

The model ``fused_attention`` of ``tests.networks`` runs the contract suite.
"""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import Linear
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import set_masks

from tests.networks import Model
from tests.oracles import assert_same_function, randomize_parameters, sample_factor
from torch_geometric_product import Factor, ProductGraph, use_backend
from torch_geometric_product.nn import ProductConv
from torch_geometric_product.nn._executors.generic import GenericExecutor

C, EDGE_DIM = 6, 3
BOOLEAN = st.booleans()
IN_CHANNELS = st.sampled_from([C, -1, (C, C), (-1, -1)])
EXTREMUM = st.sampled_from(["max", "min", pyg.MaxAggregation()])
ATTENTION = {
    "in_channels": IN_CHANNELS,
    "out_channels": st.sampled_from([1, 3, 8, 11]),
    "heads": st.sampled_from([1, 2, 3, 8]),
    "concat": BOOLEAN,
    "dropout": st.sampled_from([0.0, 0.4, 1.0]),
    "edge_dim": st.sampled_from([EDGE_DIM, -1, None]),
    "bias": BOOLEAN,
}
GAT = ATTENTION | {
    "negative_slope": st.sampled_from([0.2, 0.0, 1.5]),
    "add_self_loops": BOOLEAN,
    "fill_value": st.sampled_from(["mean", "max", "add", 0.5, torch.ones(EDGE_DIM)]),
    "residual": BOOLEAN,
}
GIN = {
    "nn": st.builds(lambda: pyg.MLP([C, 5, 4], act="tanh", norm=None)),
    "eps": st.sampled_from([0.0, 0.3]),
    "train_eps": BOOLEAN,
}
LINEAR = {"in_channels": IN_CHANNELS, "out_channels": st.just(5), "bias": BOOLEAN}
OPTIONS = {
    pyg.GATConv: GAT,
    pyg.GATv2Conv: GAT | {"share_weights": BOOLEAN},
    pyg.TransformerConv: ATTENTION | {"beta": BOOLEAN, "root_weight": BOOLEAN},
    pyg.GINEConv: GIN
    | {"edge_dim": st.sampled_from([EDGE_DIM, -1, None])}
    | {"aggr": st.sampled_from(["add", "max", "min"])},
    pyg.GINConv: GIN | {"aggr": EXTREMUM},
    pyg.SAGEConv: LINEAR
    | {"aggr": EXTREMUM, "normalize": BOOLEAN, "root_weight": BOOLEAN}
    | {"project": BOOLEAN},
    pyg.GraphConv: LINEAR | {"aggr": EXTREMUM},
}
CONVS = {
    "gat": lambda: pyg.GATConv(C, 3, heads=2, edge_dim=EDGE_DIM, residual=True),
    "gatv2": lambda: pyg.GATv2Conv(C, 3, heads=2, edge_dim=EDGE_DIM),
    "transformer": lambda: pyg.TransformerConv(C, 3, 2, beta=True, edge_dim=EDGE_DIM),
    "gine": lambda: pyg.GINEConv(Linear(C, C), edge_dim=EDGE_DIM),
    "max": lambda: pyg.SAGEConv(C, C, "max"),
}


def forbid_generic_path():
    return mock.patch.object(GenericExecutor, "run_fibers", side_effect=AssertionError)


def apply_to_each_fiber(conv, x, factor):
    """Call PyG on each fiber of ``x [batch, n, m, C]``."""
    arguments = [factor.edge_index]
    if isinstance(conv, pyg.GraphConv):
        arguments.append(factor.edge_weight)
    elif isinstance(conv, pyg.GINEConv) or getattr(conv, "edge_dim", None):
        arguments.append(factor.edge_attr)
    fibers = [conv(z, *arguments) for z in x.transpose(1, 2).flatten(0, 1)]
    return torch.stack(fibers).unflatten(0, (len(x), -1)).transpose(1, 2)


def sample_learnable_factor(size, edge_dim=EDGE_DIM):
    """Return a factor with duplicate edges, and with learnable weights and features."""
    index = sample_factor(size).edge_index
    index = torch.cat([index, index[:, :2]], 1)
    values = torch.randn(index.size(1), 1 + edge_dim, dtype=torch.float64)
    weight, attr = map(
        torch.nn.Parameter, (values[:, 0].clone(), values[:, 1:].clone())
    )
    return Factor(index, weight, size, attr)


def sample_signal(*shape):
    return torch.randn(*shape, C, dtype=torch.float64, requires_grad=True)


@contextlib.contextmanager
def replay_dropout(masks):
    """Make PyG apply the recorded mask of each fiber in turn."""
    remaining = iter([mask for recorded in masks for mask in recorded.flatten(0, 1)])

    def dropout(alpha, p, training):
        if not p or not training:
            return alpha
        return alpha * next(remaining) * (1 / (1 - p) if p < 1 else 0)

    with mock.patch("torch.nn.functional.dropout", dropout):
        yield


@contextlib.contextmanager
def record_dropout():
    masks = []

    def bernoulli_(tensor, p):
        masks.append(tensor.copy_(torch.rand(tensor.shape) < p))
        return tensor

    with mock.patch.object(torch.Tensor, "bernoulli_", bernoulli_):
        yield masks


def list_lazy_parameters(conv):
    return [
        name for name, p in conv.named_parameters() if torch.nn.parameter.is_lazy(p)
    ]


@pytest.mark.parametrize("kind", OPTIONS)
@settings(max_examples=25)
@given(data=st.data())
def test_every_option_equals_pyg_on_each_fiber(kind, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    options = data.draw(st.fixed_dictionaries(OPTIONS[kind]))
    if options.get("project"):
        options["in_channels"] = C
    conv = kind(**options).double().train(data.draw(BOOLEAN) or "dropout" in options)
    takes_node_channels = kind is pyg.GINEConv and options["edge_dim"] is None
    size = data.draw(st.sampled_from([6, 1]))
    factor = sample_learnable_factor(size, C if takes_node_channels else EDGE_DIM)
    if kind in (pyg.GATConv, pyg.GATv2Conv, pyg.GraphConv) and data.draw(BOOLEAN):
        factor = Factor(factor.edge_index, num_nodes=size)
    graph = ProductGraph(factor, Factor.path(3))
    x = sample_signal(2, size, 3)

    reference = copy.deepcopy(conv)
    layer = ProductConv([conv, None])
    layer(x, graph)
    apply_to_each_fiber(reference, x[:1, :, :1], factor)
    assert list_lazy_parameters(conv) == list_lazy_parameters(reference)
    parameters = [p for p in conv.parameters() if not torch.nn.parameter.is_lazy(p)]
    for parameter in parameters:
        torch.nn.init.normal_(parameter, std=0.5)

    backend = data.draw(st.sampled_from([None, None, "torch"]))
    with forbid_generic_path(), use_backend(backend), record_dropout() as masks:
        actual = layer(x, graph)
    with replay_dropout(masks):
        expected = apply_to_each_fiber(conv, x, factor)
    assert_same_function(actual, expected, [x, *parameters, *graph.parameters()])


@pytest.mark.parametrize("name", CONVS)
def test_last_axis_dense_factors_and_the_edge_index_call_are_fused(name):
    conv = randomize_parameters(CONVS[name]())
    layer = ProductConv([None, conv])
    matrix = torch.rand(5, 5).round().double()
    attr = torch.randn(int(matrix.sum()), EDGE_DIM).double()
    factor = Factor(matrix.nonzero().t(), num_nodes=5, edge_attr=attr)
    dense = Factor(torch.nn.Parameter(matrix), edge_attr=attr)
    x = sample_signal(4, 3, 5)
    expected = apply_to_each_fiber(conv, x.transpose(1, 2), factor).transpose(1, 2)
    index = (5 * torch.arange(3).view(3, 1) + factor.edge_index[:, None]).flatten(1)
    coord = torch.ones(3, 5).nonzero()
    with forbid_generic_path():
        flat = layer(x.flatten(1, 2), index, None, coord, attr.repeat(3, 1))
        outputs = [layer(x, ProductGraph(Factor.path(3), f)) for f in (factor, dense)]
    for y in (*outputs, flat.unflatten(1, (3, 5))):
        assert_same_function(y, expected, [x, *conv.parameters()])


@pytest.mark.parametrize("name", CONVS)
def test_one_fiber_that_does_not_fill_a_tile_takes_the_generic_path(name):
    layer = ProductConv([CONVS[name]()])
    graph = ProductGraph(sample_factor(5, attr=EDGE_DIM))
    with forbid_generic_path(), pytest.raises(AssertionError):
        layer(torch.randn(5, C), graph)


@pytest.mark.parametrize("name", CONVS)
def test_a_factor_without_edges(name, backend):
    conv = randomize_parameters(CONVS[name]())
    index = torch.empty(2, 0, dtype=torch.long)
    factor = Factor(index, num_nodes=2, edge_attr=torch.empty(0, EDGE_DIM).double())
    x = sample_signal(2, 2, 3)
    with forbid_generic_path():
        y = ProductConv([conv, None])(x, ProductGraph(factor, Factor.path(3)))
    expected = apply_to_each_fiber(conv, x, factor)
    assert_same_function(y, expected, [x, *conv.parameters()])


def double_output(module, inputs, output):
    assert output.dim() <= 3
    return 2 * output


class DoubledGATConv(pyg.GATConv):
    def message(self, x_j, alpha):
        return 2 * super().message(x_j, alpha)


MODIFICATIONS = {
    "forward_hook": lambda conv: conv.register_forward_hook(double_output),
    "message_hook": lambda conv: conv.register_message_forward_hook(double_output),
    "edge_hook": lambda conv: conv.register_edge_update_forward_hook(double_output),
    "linear_hook": lambda conv: conv.lin.register_forward_hook(double_output),
    "edge_linear_hook": lambda conv: conv.lin_edge.register_forward_hook(double_output),
    "edge_update": lambda conv: setattr(
        conv, "edge_update", lambda alpha_j, **_: alpha_j
    ),
    "linear_bias": lambda conv: setattr(conv, "lin", Linear(C, 6)),
    "network": lambda conv: setattr(conv, "lin", pyg.MLP([C, 3, 6], norm=None)),
    "aggregation": lambda conv: setattr(conv, "aggr_module", pyg.MaxAggregation()),
    "subclass": lambda conv: setattr(conv, "__class__", DoubledGATConv),
}
UNFUSED = {
    "mean": lambda: pyg.GATv2Conv(C, 3, heads=2, aggr="mean"),
    "flow": lambda: pyg.TransformerConv(C, 3, heads=2, flow="target_to_source"),
    "gine_mean": lambda: pyg.GINEConv(Linear(C, C), edge_dim=EDGE_DIM, aggr="mean"),
    "graph_norm": lambda: pyg.GINConv(pyg.LayerNorm(C), aggr="max"),
    "several": lambda: pyg.SAGEConv(C, C, ["max", "min"]),
}


@pytest.mark.parametrize("name", MODIFICATIONS | UNFUSED)
def test_what_the_kernel_does_not_cover_equals_pyg_too(name):
    conv = UNFUSED.get(name, CONVS["gat"])()
    layer = ProductConv([conv, None])
    if name in MODIFICATIONS:
        MODIFICATIONS[name](conv)
    randomize_parameters(conv)
    factor = sample_learnable_factor(6)
    x = sample_signal(2, 6, 3)
    assert_same_function(
        layer(x, ProductGraph(factor, Factor.path(3))),
        apply_to_each_fiber(conv, x, factor),
        [x, *conv.parameters()],
    )


@pytest.mark.parametrize("name", CONVS)
def test_an_explainers_edge_mask_scales_the_messages(name):
    conv = randomize_parameters(CONVS[name]())
    layer = ProductConv([conv])
    index, _, _, attr = sample_factor(6, attr=EDGE_DIM).edges()
    mask = torch.randn(index.size(1), dtype=torch.float64, requires_grad=True)
    set_masks(layer, mask, index)
    x = sample_signal(4, 6)
    actual = layer(x, index, None, torch.arange(6).view(6, 1), attr)
    expected = apply_to_each_fiber(conv, x[:, :, None], Factor(index, None, 6, attr))
    assert_same_function(actual, expected[:, :, 0], [x, mask])


@pytest.mark.parametrize("name", ["transformer", "gine"])
def test_missing_edge_features_raise(name):
    with pytest.raises(ValueError, match="needs edge_attr, but factor 0 has none"):
        ProductConv([CONVS[name]()])(torch.randn(4, 5, C), ProductGraph.grid(5))


def test_wrong_edge_dim_raises():
    graph = ProductGraph(sample_factor(5, attr=3))
    with pytest.raises(ValueError, match=r"edge_dim=2, but .* has 3 channels"):
        ProductConv([pyg.GATConv(C, C, edge_dim=2)])(torch.randn(4, 5, C), graph)


def test_gine_rejects_features_that_would_broadcast(backend):
    graph = ProductGraph(sample_factor(5, attr=1))
    with pytest.raises(ValueError, match="dimensionalities do not match"):
        ProductConv([pyg.GINEConv(Linear(C, C))])(torch.randn(4, 5, C), graph)


def test_gine_normalizes_the_rows_of_all_fibers():
    conv = pyg.GINEConv(pyg.MLP([C, C, C]), edge_dim=EDGE_DIM).double()
    graph = ProductGraph(sample_factor(5, attr=EDGE_DIM), Factor.path(4))
    layer = ProductConv([conv, None])
    x = sample_signal(2, 5, 4)
    with forbid_generic_path():
        actual = layer(x, graph)
    conv.register_forward_hook(lambda *_: None)
    assert_same_function(actual, layer(x, graph), [x, *conv.parameters()])


def build_dropout_model():
    conv = pyg.GATv2Conv(C, 3, heads=2, dropout=0.5, edge_dim=EDGE_DIM)
    graph = ProductGraph(sample_learnable_factor(5), Factor.path(3))
    return Model(ProductConv([conv, None]), graph)


def test_dropout_keeps_the_expectation_and_differs_between_fibers():
    model = build_dropout_model()
    x = sample_signal(1, 5, 1).expand(3000, 5, 3, C)
    y = model(x)
    assert not torch.allclose(y[:, :, 0], y[:, :, 1])
    assert_close(y.mean(0), model.eval()(x[0]), atol=0.15, rtol=0)


def test_second_derivatives_and_compiled_programs_reuse_the_dropout_mask():
    model = build_dropout_model()
    x = sample_signal(2, 5, 3)
    inputs = [x, *model.parameters()]
    loss = model(x).square().sum()
    assert_close(
        torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True),
        torch.autograd.grad(loss, inputs, materialize_grads=True),
    )
    torch.compiler.reset()
    outputs = []
    for function in model, torch.compile(model, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(1)
        outputs.append(function(x))
    assert_same_function(*outputs, inputs)


def test_an_exported_program_has_standard_operators_and_any_batch_size():
    convs = [[CONVS[name]() for name in CONVS], None]
    graph = ProductGraph(sample_factor(5, attr=EDGE_DIM), Factor.path(3))
    model = torch.nn.Sequential(Model(ProductConv(convs, depth=5), graph))
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (sample_signal(2, 15),), dynamic_shapes=shapes)
    assert not [node for node in program.graph.nodes if "geometric" in str(node.target)]
    x = sample_signal(5, 15)
    assert_close(program.module()(x), model(x))


@pytest.mark.parametrize("name", CONVS)
def test_the_backward_pass_saves_nothing_for_each_edge_of_the_product(name):
    index = torch.ones(40, 40).nonzero().t()
    factor = Factor(index, edge_attr=torch.randn(1600, EDGE_DIM))
    x = torch.randn(50, 40, C, requires_grad=True)
    sizes = []

    def record_size(tensor):
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        ProductConv([CONVS[name]()])(x, ProductGraph(factor))
    assert max(sizes) <= 3 * x.numel() < len(x) * index.size(1)
