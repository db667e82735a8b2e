"""Dilation, paths of any length, and sequence modules along an axis."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.nn import GATConv, GCNConv

from tests.oracles import (
    assert_same_function,
    call_on_edges,
    compute_anisotropic,
    randomize_parameters,
    sample_factor,
    sample_graph,
)
from torch_geometric_product import AdaptiveFactor, Factor, ProductGraph
from torch_geometric_product.nn import AnisotropicConv, AxisModule, ProductConv
from torch_geometric_product.product.dilation import get_power
from torch_geometric_product.product.normalization import describe_shift

FACTORS = {
    "directed_path": lambda: Factor.path(7, directed=True),
    "long_path": lambda: Factor.path(30),
    "cycle": lambda: Factor.cycle(6),
    "learnable_path": lambda: Factor(
        Factor.path(6).edge_index, torch.nn.Parameter(torch.rand(10).double() + 0.5)
    ),
    "sparse": lambda: sample_factor(7, learnable=True),
    "dense": lambda: Factor(torch.nn.Parameter(torch.rand(4, 4).double())),
    "low_rank": lambda: AdaptiveFactor(5, 2, low_rank=True).double(),
}


@pytest.mark.parametrize("normalization", ["sym", "adjacency", None])
@pytest.mark.parametrize("dilation", [2, 3, 8])
@pytest.mark.parametrize("name", FACTORS)
def test_dilation_equals_the_dense_formula(name, dilation, normalization, backend):
    graph = ProductGraph(FACTORS[name](), Factor.path(3))
    options = {"normalization": [normalization, "rw"], "dilation": [dilation, 1]}
    conv = randomize_parameters(
        AnisotropicConv(2, 3, bidirectional=[True, False], **options)
    )
    x = torch.randn(2, graph.num_nodes, 2, dtype=torch.float64, requires_grad=True)
    inputs = [x, conv.weight, *graph.parameters()]
    assert_same_function(
        conv(x, graph),
        compute_anisotropic(conv, x, graph),
        inputs,
        rtol=1e-6,
        atol=1e-6,
    )


@pytest.mark.parametrize("isotropic", [False, True])
@pytest.mark.parametrize("normalization", ["sym", "adjacency"])
def test_dilation_in_both_calls(normalization, isotropic):
    graph = ProductGraph(*(Factor(*f.edges()) for f in sample_graph(4, 3).factors))
    conv = randomize_parameters(
        AnisotropicConv(
            2, 3, dilation=2, normalization=normalization, isotropic=isotropic
        )
    )
    x = torch.randn(12, 2, dtype=torch.float64)
    assert_close(conv(x, graph), compute_anisotropic(conv, x, graph))
    assert_close(call_on_edges(conv, x, graph.to_data()), conv(x, graph))


def test_adjacency_keeps_self_loops_in_the_edge_index_call():
    factor, x = sample_factor(5), torch.randn(5, 2, dtype=torch.float64)
    conv = randomize_parameters(
        AnisotropicConv(2, 3, num_factors=1, normalization="adjacency")
    )
    actual = conv(x, factor.edge_index, factor.edge_weight, torch.arange(5)[:, None])
    assert_close(actual, compute_anisotropic(conv, x, ProductGraph(factor)))


CAUSAL_LAYERS = {
    "dilated": lambda: AnisotropicConv(2, 2, dilation=[2, 1]),
    "adjacency": lambda: AnisotropicConv(2, 2, normalization="adjacency"),
    "isotropic": lambda: AnisotropicConv(2, 2, isotropic=True),
    "convs": lambda: ProductConv([GATConv(2, 2), GCNConv(2, 2)]),
    "gru": lambda: ProductConv(
        [AxisModule(torch.nn.GRU(2, 2, batch_first=True)), None]
    ),
}


@pytest.mark.parametrize("name", CAUSAL_LAYERS)
def test_path_of_any_length_equals_the_fixed_path_and_is_causal(name, backend):
    conv, road = CAUSAL_LAYERS[name](), AdaptiveFactor(4, 2)
    graph = ProductGraph(Factor.path(None, directed=True), road)
    x = torch.randn(3, 9, 4, 2)
    y = conv(x, graph)
    assert_close(y, conv(x, ProductGraph(Factor.path(9, directed=True), road)))
    for length in (1, 2, 5) if name != "isotropic" else ():  # its degrees see the end
        assert_close(conv(x[:, :length], graph)[:, :-1], y[:, : length - 1])
    x[:, 5:] = torch.nan
    assert_close(conv(x, graph)[:, :5], y[:, :5])


def test_path_of_any_length_compiles_once_for_all_lengths(backend):
    conv = AnisotropicConv(2, 2, dilation=[2, 1])
    graph = ProductGraph(Factor.path(None, directed=True), Factor.cycle(3))
    torch.compiler.reset()
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    for step, length in enumerate([9, 14]):
        x = torch.randn(2, length, 3, 2, requires_grad=True)
        torch._dynamo.mark_dynamic(x, 1)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results = compiled(x, graph), conv(x, graph)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))


def test_path_of_any_length_raises_where_a_length_is_needed():
    graph = ProductGraph(Factor.path(None), Factor.cycle(3))
    with pytest.raises(ValueError, match=r"grid form \[..., length, 3, channels\]"):
        AnisotropicConv(2, 2)(torch.randn(12, 2), graph)
    for call in (graph.to_data, graph.orient, lambda: graph.num_nodes):
        with pytest.raises(ValueError, match=r"Factor.path\(num_nodes\)"):
            call()


MODULES = {
    "gru": (lambda: torch.nn.GRU(4, 6, batch_first=True), lambda m, z: m(z)[0]),
    "conv1d": (lambda: torch.nn.Conv1d(4, 6, 3, padding=1), lambda m, z: m(z.t()).t()),
    "attention": (
        lambda: torch.nn.MultiheadAttention(4, 2, batch_first=True),
        lambda m, z: m(z, z, z)[0],
    ),
}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", MODULES)
def test_axis_module_equals_the_module_on_each_fiber(name, axis):
    build_module, call_on_fiber = MODULES[name]
    module = build_module().double()
    entries = [AxisModule(module, channels_first=name == "conv1d"), None]
    conv = ProductConv(entries[:: -1 if axis else 1])
    x = torch.randn(2, 5, 3, 4, dtype=torch.float64, requires_grad=True)
    fibers = x.movedim(1 + axis, -2)
    expected = torch.stack([call_on_fiber(module, z) for z in fibers.flatten(0, 1)])
    expected = expected.unflatten(0, fibers.shape[:2]).movedim(-2, 1 + axis)
    assert_same_function(
        conv(x, ProductGraph.grid(5, 3)), expected, [x, *conv.parameters()]
    )


@pytest.mark.parametrize("order", ["sum", "composition", "tree"])
def test_none_skips_a_factor(order):
    first, second, x = GCNConv(2, 2), GATConv(2, 2), torch.randn(3, 4, 5, 2)
    a, b, c = Factor.path(3), Factor.cycle(4), Factor.path(5)
    expected = ProductConv([first, second], order)(
        x.transpose(0, 1), ProductGraph(a, c)
    )
    for convs in ([first, None, second], {"b": None, "a": first, "c": second}):
        actual = ProductConv(convs, order)(x, ProductGraph(a=a, b=b, c=c))
        assert_close(actual, expected.transpose(0, 1))


def test_axis_module_raises_on_unsupported_use():
    graph, x = ProductGraph.grid(4, 3), torch.randn(12, 2)
    with pytest.raises(ValueError, match="batch_first=True"):
        AxisModule(torch.nn.GRU(2, 2))
    with pytest.raises(ValueError, match="must keep the length 4"):
        ProductConv([AxisModule(torch.nn.Conv1d(2, 2, 3), True), None])(x, graph)
    to_list = torch.nn.Identity()
    to_list.forward = torch.Tensor.tolist
    with pytest.raises(TypeError, match="returns a list"):
        ProductConv([AxisModule(to_list), None])(x, graph)
    with pytest.raises(ValueError, match="fibers of equal length"):
        call_on_edges(
            ProductConv([AxisModule(torch.nn.Identity()), None]), x, graph.to_data()
        )
    with pytest.raises(ValueError, match="at least one conv"):
        ProductConv([None, None])


@pytest.mark.parametrize(
    ("factor", "dilation", "max_entry_count"),
    [
        (Factor.path(8000, directed=True), 600, 7400),
        (Factor.cycle(8000, directed=True), 600, 8000),
        (Factor.path(8000), 4, 40_000),
        (Factor.path(8000), 600, 0),
        (ProductGraph(ProductGraph.grid(100, 100))[0], 32, 0),
    ],
)
def test_dilation_stores_only_a_small_power(factor, dilation, max_entry_count):
    x = torch.zeros(1, factor.num_nodes, 1)
    power = get_power(factor._get_adjacency(), describe_shift("sym"), dilation, x=x)
    assert (power is None) == (max_entry_count == 0)
    assert power is None or power.value.numel() <= max_entry_count
