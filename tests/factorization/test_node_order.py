"""The nodes of each factor are numbered along its edges."""

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from tests.factorization.oracle import assert_reproduces
from tests.generators import shuffle_data
from torch_geometric_product import Factor, ProductGraph, factorize
from torch_geometric_product.nn import AxisModule, ProductConv, ProductPool
from torch_geometric_product.transforms import CartesianFactorize

TREE = nx.star_graph(6)


def list_edges(factor):
    return sorted(factor.edge_index.t().tolist())


def permute_factor(factor, seed):
    data = Data(edge_index=factor.edge_index, num_nodes=factor.num_nodes)
    return Factor(shuffle_data(data, seed))


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("build_chain", [Factor.path, Factor.cycle])
@pytest.mark.parametrize("other", [None, TREE, nx.empty_graph(2)])
@pytest.mark.parametrize("is_row_major", [False, True])
def test_chain_is_numbered_along_its_edges(build_chain, directed, other, is_row_major):
    chain = build_chain(9, directed=directed)
    for seed in range(3):
        factors = [permute_factor(chain, seed)]
        like = [None]
        if other is not None:
            factors.insert(0, other)
            like.insert(0, other)
        data = ProductGraph(*factors).to_data()
        if not is_row_major:
            data = shuffle_data(data, seed)
        for options in ({}, {"like": like}):
            graph = factorize(data, **options)
            assert list_edges(graph[-1]) == list_edges(chain)
            assert_reproduces(graph, data)
            transform = CartesianFactorize(len(factors), **options)
            assert torch.equal(transform(data).node_coord, graph.coord)


@pytest.mark.parametrize("seed", range(10))
def test_acyclic_factor_runs_forward(seed):
    rng = np.random.default_rng(seed)
    weights = np.triu(rng.random((11, 11)) * (rng.random((11, 11)) < 0.25), k=1)
    data = ProductGraph(Factor.cycle(5), weights).to_data()
    assert torch.equal(factorize(data).coord, data.node_coord)
    data.pos = torch.rand(55, 2)
    shuffled = shuffle_data(data, seed)
    graph = factorize(shuffled)
    assert torch.lt(*graph[1].edge_index).all()
    assert_reproduces(graph, shuffled)


def test_directed_path_overrides_a_row_major_numbering():
    data = ProductGraph(Factor.cycle(5), Factor.path(12, directed=True)).to_data()
    newest_first = Data(edge_index=59 - data.edge_index, num_nodes=60)
    newest_first.pos = data.node_coord.float()
    coord = factorize(newest_first).coord
    assert torch.equal(coord[:, 0], data.node_coord[:, 0])
    assert torch.equal(coord[:, 1], 11 - data.node_coord[:, 1])


def test_prime_path_follows_pos():
    data = Data(edge_index=Factor.path(8).edge_index, pos=torch.arange(8.0))
    for seed in range(6):
        shuffled = shuffle_data(data, seed)
        assert torch.equal(factorize(shuffled).coord[:, 0], shuffled.origin)


def test_merged_axis_of_like_is_numbered_along_its_cycle():
    data = shuffle_data(ProductGraph(TREE, Factor.cycle(4)).to_data())
    graph = factorize(data, like=[TREE, None])
    assert list_edges(graph[1]) == list_edges(Factor.cycle(4))


@pytest.mark.parametrize("approximate", [False, True])
def test_time_of_a_shuffled_product_is_recovered(approximate):
    data = ProductGraph(Factor.cycle(7), Factor.path(12, directed=True)).to_data()
    if approximate:
        data = data.edge_subgraph(torch.arange(3, data.num_edges))
    shuffled = shuffle_data(data)
    graph = factorize(shuffled, approximate=approximate)
    assert list_edges(graph[0]) == list_edges(Factor.cycle(7))
    assert torch.equal(graph.coord[:, 1], shuffled.origin % 12)


@pytest.mark.parametrize("layer", ["gru", "pool"])
def test_layers_are_causal_on_a_factorized_directed_path(layer):
    product = ProductGraph(Factor.cycle(5), Factor.path(12, directed=True))
    data = shuffle_data(product.to_data())
    graph = factorize(data)
    conv = ProductConv([None, AxisModule(torch.nn.GRU(2, 2, batch_first=True))])
    pool = ProductPool(graph, {1: 2})
    apply = {"gru": lambda x: conv(x, graph), "pool": lambda x: pool.unpool(pool(x))}
    x = torch.randn(60, 2)
    step = data.origin % 12
    for first_changed in range(1, 12):
        is_past = step < first_changed
        changed = x + ~is_past[:, None]
        actual = apply[layer](changed)[is_past]
        torch.testing.assert_close(actual, apply[layer](x)[is_past])


def test_stride_merges_adjacent_pixels_of_a_factorized_grid():
    grid = ProductGraph.grid(6, 8).to_data()
    data = shuffle_data(grid)
    coord = grid.node_coord[data.origin].float()
    pool = ProductPool(factorize(data), [2, 2], reduce="max")
    assert (pool(coord) + pool(-coord)).eq(1).all()
