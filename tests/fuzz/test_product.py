"""For any input, the product layers are correct or raise a descriptive error."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric import nn as pyg

from tests.fuzz.mutation import INVALID_VALUES, MUTATORS
from tests.oracles import (
    assert_same_function,
    compute_anisotropic,
    randomize_parameters,
    sample_graph,
)
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.models import MatrixCompletion
from torch_geometric_product.nn import AnisotropicConv, ProductConv


@settings(max_examples=300)
@given(MUTATORS, st.booleans())
def test_factors(mutator, is_matrix):
    values = [torch.tensor([[0, 1, 2, 2], [1, 2, 0, 2]]), torch.arange(4.0)]
    if is_matrix:
        values = [torch.ones(3, 3)]
    arguments = [mutator.mutate(value) for value in values]
    num_nodes = mutator.mutate(3)
    names = ("edge_index", "edge_weight", "num_nodes", "x", "factor", "matrix", "graph")
    with mutator.allow_validation_error(*names):
        graph = ProductGraph(Factor(*arguments, num_nodes=num_nodes), Factor.path(2))
        conv = AnisotropicConv(1, 2).double()
        x = torch.randn(min(graph.num_nodes, 20), 1, dtype=torch.float64)
        assert_close(conv(x, graph), compute_anisotropic(conv, x, graph))


@settings(max_examples=400)
@given(MUTATORS, st.sampled_from(["anisotropic", "isotropic", "product"]))
def test_the_edge_index_call(mutator, kind):
    data = ProductGraph(torch.ones(3, 3), Factor.path(2)).to_data()
    data.x = torch.randn(6, 2)
    conv = AnisotropicConv(2, 2, isotropic=kind == "isotropic")
    if kind == "product":
        conv = ProductConv([pyg.GINConv(pyg.Linear(2, 2)), pyg.GraphConv(2, 2)])
    names = ("x", "edge_index", "edge_weight", "node_coord")
    arguments = [mutator.mutate(data[name]) for name in names]
    with mutator.allow_validation_error(*names, "adj_t", "channels", "second argument"):
        y = conv(*arguments)
        y.sum().backward()
        assert y.shape == arguments[0].shape


@settings(max_examples=200)
@given(MUTATORS, st.booleans(), st.sampled_from([(2, 3, 2, 2), (6, 2)]))
def test_the_shared_graph_call(mutator, is_anisotropic, shape):
    conv = ProductConv([pyg.GCNConv(2, 2)] * 2)
    if is_anisotropic:
        conv = AnisotropicConv(2, 2)
    x = mutator.mutate(torch.randn(shape))
    coord = mutator.mutate(
        torch.cartesian_prod(torch.arange(3), torch.arange(2)).flip(0)
    )
    with mutator.allow_validation_error("x", "coord", "channels"):
        graph = ProductGraph(Factor.path(3), Factor.path(2), coord=coord)
        assert conv(x, graph).shape == x.shape


@settings(max_examples=150)
@given(MUTATORS)
def test_anisotropic_conv_options(mutator):
    options = mutator.mutate_one(
        in_channels=2,
        out_channels=3,
        degree=2,
        num_factors=2,
        terms="full",
        dilation=1,
        normalization="sym",
        basis=None,
    )
    with mutator.allow_validation_error(*options, "channels"):
        conv = AnisotropicConv(**options)
        y = conv(torch.randn(6, 2), ProductGraph.grid(3, 2))
        assert y.shape == (6, conv.out_channels)


@settings(max_examples=120)
@given(MUTATORS)
def test_product_conv_options(mutator):
    options = mutator.mutate_one(
        convs=[pyg.GCNConv(2, 2)] * 2, order="tree", depth=1, sequences=None
    )
    act = mutator.mutate(
        "relu", INVALID_VALUES.filter(lambda v: not isinstance(v, str))
    )
    with mutator.allow_validation_error(*options, "act"):
        conv = ProductConv(act=act, **options)
        y = conv(torch.randn(6, 2), ProductGraph.grid(3, 2))
        assert y.shape == (6, conv.out_channels)


@settings(max_examples=60)
@given(MUTATORS)
def test_grid_shape(mutator):
    shape = [mutator.mutate(2), mutator.mutate(3)]
    with mutator.allow_validation_error("shape", "num_nodes", "Factor.path"):
        assert ProductGraph.grid(*shape).to_data().num_nodes > 0


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 7), min_size=1, max_size=3),
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
    st.integers(0, 40),
    st.booleans(),
)
def test_kernels_stay_in_bounds_at_any_width(shape, channels, batch, learnable):
    graph = sample_graph(*shape, learnable=learnable)
    conv = randomize_parameters(
        AnisotropicConv(*channels, 2, len(shape), terms="total")
    )
    x = torch.randn(batch, graph.num_nodes, channels[0]).double().requires_grad_()
    inputs = [x, *conv.parameters(), *graph.parameters()]
    assert_same_function(conv(x, graph), compute_anisotropic(conv, x, graph), inputs)


def test_a_layer_whose_bias_was_resized():
    graph = ProductGraph.grid(3, 4)
    conv = AnisotropicConv(2, 5)
    x = torch.randn(12, 2)
    assert conv(x, graph).shape == (12, 5)
    conv.bias.data = torch.zeros(2)
    with pytest.raises(RuntimeError, match="size"):
        conv(x, graph)


@settings(max_examples=200)
@given(MUTATORS)
def test_matrix_completion(mutator):
    model = MatrixCompletion(ProductGraph.grid(30, 40), rank=2).eval()
    known = torch.tensor([[0, 3, 3, 7, 20, 29], [1, 1, 39, 0, 5, 5]])
    queries = torch.tensor([[0, 29], [39, 0]])
    arguments = [mutator.mutate(value) for value in (known, torch.arange(6.0), queries)]
    with mutator.allow_validation_error("edge_index", "rating", "edge_label_index"):
        prediction = model(*arguments)
        prediction.sum().backward()
        assert prediction.shape == torch.as_tensor(arguments[2]).shape[1:]
        assert prediction.isfinite().all()
