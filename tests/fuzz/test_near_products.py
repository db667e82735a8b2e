"""Any input to the calls on near products gives a correct result or a clear error."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn import GraphConv

from tests.fuzz.mutation import INVALID_VALUES, MUTATORS
from tests.near_products import assert_stands_for, perturb_product
from tests.oracles import call_on_edges, randomize_parameters, sample_graph
from torch_geometric_product import Factor, NearProductGraph, ProductGraph, factorize
from torch_geometric_product._graph_io import read_graph
from torch_geometric_product.nn import AnisotropicConv, ProductConv
from torch_geometric_product.transforms import CartesianFactorize

MASK = torch.tensor([[1, 1, 0, 1], [0, 1, 1, 1], [1, 1, 1, 0]]).bool()


def build_perturbed_grid(seed=0):
    factors = [Factor.path(6), Factor.cycle(7)]
    rng = np.random.default_rng(seed)
    data = perturb_product(factors, rng, edges=0.03, nodes=0.03, spurious=0.03)
    data.edge_weight = torch.from_numpy(rng.random(data.num_edges) + 0.5)
    data.pos = data.pop("true_coord").double()
    return data


def build_layer(kind, **options):
    if kind == "product":
        options = {"off_axis_conv": GraphConv(2, 2)} | options
        return randomize_parameters(ProductConv([GraphConv(2, 2)] * 2, **options))
    options = {"isotropic": kind == "isotropic", "off_axis": True} | options
    return randomize_parameters(AnisotropicConv(2, 2, **options))


LAYER_KINDS = st.sampled_from(["anisotropic", "isotropic", "product"])


@settings(max_examples=80)
@given(MUTATORS, st.booleans())
def test_subgraph(mutator, is_nested):
    arguments = mutator.mutate_one(mask=MASK)
    graph = sample_graph(3, 4)
    graph = graph.subgraph(torch.ones_like(MASK)) if is_nested else graph
    with mutator.allow_validation_error("mask"):
        subgraph = graph.subgraph(**arguments)
        cells = torch.as_tensor(arguments["mask"]).to_dense().flatten()
        assert_stands_for(subgraph, graph.to_data().subgraph(cells))


@settings(max_examples=120)
@given(MUTATORS)
def test_near_product_graph(mutator):
    arguments = mutator.mutate_one(coord=MASK.nonzero(), edges=None)
    length = mutator.mutate(4, st.none())
    factors = Factor.cycle(3), Factor.path(length)
    with mutator.allow_validation_error(*arguments, "Factor.path"):
        graph = NearProductGraph(*factors, **arguments)
        nodes = (graph.coord * torch.tensor([4, 1])).sum(1)
        assert_stands_for(graph, ProductGraph(*factors).to_data().subgraph(nodes))


def test_subgraph_raises_on_extreme_shapes():
    index = torch.tensor([[0], [1]])
    huge = ProductGraph(*[Factor(index, num_nodes=2**20)] * 2)
    with pytest.raises(ValueError, match="dense copy of mask"):
        huge.subgraph(torch.tensor(True).expand(huge.shape))
    with pytest.raises(ValueError, match="2⁶³"):
        NearProductGraph(*[Factor(index, num_nodes=2**32)] * 2, coord=index.t())
    with pytest.raises(ValueError, match="at least one factor"):
        factorize(torch.zeros(1, 1)).subgraph(True)


@settings(max_examples=120)
@given(MUTATORS, st.sampled_from([(2, 3, 4, 2), (9, 2)]), LAYER_KINDS)
def test_signal_on_a_subgraph(mutator, shape, kind):
    graph = sample_graph(3, 4).subgraph(MASK)
    conv = build_layer(kind)
    x = mutator.mutate(torch.randn(shape).double())
    with mutator.allow_validation_error("x", "channels"):
        y = conv(x, graph)
        assert y.shape == x.shape
        assert_close(graph.from_grid(graph.to_grid(y), like=y), y, equal_nan=True)


@settings(max_examples=150)
@given(MUTATORS, LAYER_KINDS)
def test_off_axis_edges(mutator, kind):
    grid = build_perturbed_grid()
    arguments = mutator.mutate_one(
        x=torch.randn(grid.num_nodes, 2).double(),
        edge_index=grid.edge_index,
        edge_weight=grid.edge_weight,
        node_coord=grid.pos.long(),
    )
    with mutator.allow_validation_error(
        *arguments, "adj_t", "channels", "second argument"
    ):
        y = build_layer(kind)(**arguments)
        y.sum().backward()
        assert y.shape == arguments["x"].shape


@settings(max_examples=40)
@given(MUTATORS, st.sampled_from(["off_axis", "off_axis_conv"]))
def test_off_axis_options(mutator, name):
    value = mutator.mutate({"off_axis": True, "off_axis_conv": GraphConv(2, 2)}[name])
    data = build_perturbed_grid()
    graph = factorize(data, approximate=True)
    data.node_coord = graph.coord
    x = torch.randn(data.num_nodes, 2).double()
    kind = "anisotropic" if name == "off_axis" else "product"
    with mutator.allow_validation_error("off_axis", "convs"):
        conv = build_layer(kind, **{name: value})
        assert_close(conv(x, graph), call_on_edges(conv, x, data))


@settings(max_examples=120)
@given(MUTATORS, st.integers(0, 99))
def test_approximate_factorization(mutator, seed):
    attributes = ("edge_index", "edge_weight", "num_nodes", "pos")
    data = mutator.mutate_attributes(build_perturbed_grid(seed), *attributes)
    num_factors = mutator.mutate(None, st.integers(1, 4))
    names = (*attributes, "graph")
    with mutator.allow_validation_error(*names):
        graph = factorize(data, approximate=True, num_factors=num_factors)
        assert graph.num_factors <= (num_factors or 3)
        if isinstance(graph, NearProductGraph):
            index, weight, size, _ = read_graph(data)
            expected = Data(edge_index=index, edge_weight=weight, num_nodes=size)
            assert_stands_for(graph, expected)
    with mutator.allow_validation_error(*names):
        coord = CartesianFactorize(num_factors, approximate=True)(data).node_coord
        assert len(coord.unique(dim=0)) == data.num_nodes
        assert num_factors in (None, coord.size(1))


@settings(max_examples=120)
@given(MUTATORS)
def test_approximate_options(mutator):
    options = mutator.mutate_one(approximate=True, num_factors=2, like=None, rtol=1e-5)
    factors = [Factor.cycle(7), Factor.path(5), Factor.path(None)]
    known = mutator.mutate(None, st.sampled_from(factors))
    data = build_perturbed_grid()
    if known is not None and options["like"] is None:
        options = options | {"like": [known, None]}
    names = *options, "Factor.path", "the factor"
    with mutator.allow_validation_error(*names):
        assert factorize(data, **options).num_nodes == data.num_nodes
    with mutator.allow_validation_error(*names):
        transform = CartesianFactorize(**options)
        assert ("approximate" in repr(transform)) == bool(options["approximate"])
        assert len(transform(data).node_coord.unique(dim=0)) == data.num_nodes


@settings(max_examples=80)
@given(MUTATORS, st.booleans())
def test_regroup_and_orient(mutator, is_induced):
    entries = st.integers(-1, 1) | INVALID_VALUES | st.just([1, 0])
    axes = mutator.mutate([1, 0], st.lists(entries, max_size=2))
    graph = factorize(build_perturbed_grid(), approximate=True)
    graph = ProductGraph.grid(3, 4).subgraph(MASK) if is_induced else graph
    data = graph.to_data()
    with mutator.allow_validation_error("axis", "axes", "name"):
        assert_stands_for(graph.regroup(*axes), data)
    with mutator.allow_validation_error("axis", "name"):
        oriented = graph.orient(*axes)
        assert_stands_for(oriented, oriented.to_data())
        assert oriented.to_data().num_edges < data.num_edges
