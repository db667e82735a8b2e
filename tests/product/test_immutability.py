"""A cache, a subgraph or a pooled graph cannot disagree with its factor."""

import gc

import networkx as nx
import pytest
import torch
from torch.nn import Parameter
from torch.nn.utils import parametrize
from torch.testing import assert_close

from tests.oracles import compute_anisotropic
from torch_geometric_product import Factor, ProductGraph, factorize
from torch_geometric_product.nn import AnisotropicConv, ProductPool
from torch_geometric_product.product.adjacency import EdgePattern

INDEX = Factor.cycle(8).edge_index


def build_factor():
    return Factor(INDEX, torch.rand(16) + 0.5, edge_attr=torch.rand(16, 2))


EDITS = {
    "edge_index": lambda factor: factor.edge_index.zero_(),
    "edge_weight": lambda factor: factor.edge_weight.mul_(torch.rand(16)),
    "data": lambda factor: factor.edge_weight.data.copy_(torch.rand(16)),
    "weight": lambda factor: factor.weight.zero_(),
    "edge_attr": lambda factor: factor.edge_attr.zero_(),
    "edges": lambda factor: factor.edges().edge_weight.zero_(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_accessors_return_copies(edit):
    factor = build_factor()
    graph = ProductGraph(factor)
    conv = AnisotropicConv(2, 2, num_factors=1)
    pool = ProductPool(graph, [2])
    x = torch.randn(8, 2)
    expected = factor.edges(), conv(x, graph), pool.graph[0].edges()
    EDITS[edit](factor)
    assert_close((factor.edges(), conv(x, graph), pool.graph[0].edges()), expected)
    assert_close(conv(x, graph), compute_anisotropic(conv, x, graph))


@pytest.mark.parametrize(
    "name", ["weight", "edge_weight", "edge_index", "num_nodes", "lambda_max"]
)
@pytest.mark.parametrize("value", [torch.rand(16), Parameter(torch.rand(16))])
def test_assignment_to_a_factor_raises(name, value):
    factor = build_factor()
    with pytest.raises(AttributeError, match="create a new one"):
        setattr(factor, name, value)
    assert not factor.state_dict()


@pytest.mark.parametrize(
    "edit",
    [
        lambda graph: graph.factors.__setitem__(0, Factor.path(2)),
        lambda graph: graph.factors.append(Factor.path(2)),
        lambda graph: graph.factors.pop(0),
        lambda graph: setattr(graph, "factors", torch.nn.ModuleList()),
        lambda graph: setattr(graph, "coord", torch.zeros(6, 2)),
        lambda graph: setattr(graph, "shape", (3, 2)),
    ],
)
def test_editing_a_graph_raises(edit):
    graph = ProductGraph.grid(2, 3)
    with pytest.raises((AttributeError, TypeError), match="create a new one"):
        edit(graph)
    assert [factor.num_nodes for factor in graph.factors[:]] == [2, 3]


def test_factor_of_an_approximate_product_cannot_become_learnable():
    grid = nx.grid_2d_graph(10, 12)
    grid.remove_node((5, 5))
    graph = factorize(grid, approximate=True)
    with pytest.raises(AttributeError, match="cannot be assigned"):
        graph[0].weight = Parameter(torch.rand(graph[0].num_edges))


DERIVED_GRAPHS = {
    "pooled": lambda graph: ProductPool(graph, [2, 2]).graph,
    "pooled_twice": lambda graph: (
        ProductPool(ProductPool(graph, [2, 1]).graph, [2, 2]).graph
    ),
    "subgraph": lambda graph: graph.subgraph(torch.arange(32).view(8, 4) % 5 > 0),
}


@pytest.mark.parametrize("change", ["frozen", "replaced", "parametrized"])
@pytest.mark.parametrize("name", DERIVED_GRAPHS)
def test_derived_graph_follows_the_parameter(name, change):
    factor = Factor(INDEX, Parameter(torch.ones(16), requires_grad=False))
    derived = DERIVED_GRAPHS[name](ProductGraph(factor, Factor.path(4)))
    conv = AnisotropicConv(2, 2, normalization="adjacency")
    x = torch.randn(derived.num_nodes, 2)
    conv(x, derived)
    if change == "frozen":
        factor.weight.data.uniform_()
    elif change == "replaced":
        factor.load_state_dict({"weight": torch.rand(16)}, assign=True)
    else:
        parametrize.register_parametrization(factor, "weight", torch.nn.Tanh())
    constant = Factor(INDEX, factor.weight.detach().clone())
    expected = DERIVED_GRAPHS[name](ProductGraph(constant, Factor.path(4)))
    assert_close(conv(x, derived), conv(x, expected))


class SharedFactorModel(torch.nn.Module):
    """It reaches one factor through a graph, a pool and a subgraph."""

    def __init__(self, factor):
        super().__init__()
        self.product = ProductGraph(factor, Factor.path(4))
        self.pool = ProductPool(self.product, [2, 2])
        self.masked = self.product.subgraph(torch.ones(8, 4, dtype=torch.bool))
        self.conv = AnisotropicConv(2, 2, normalization="adjacency")

    def forward(self, x):
        x = self.conv(self.conv(x, self.product), self.masked)
        return self.conv(self.pool(x), self.pool.graph)


def test_functional_call_restores_a_shared_parameter():
    weight = Parameter(torch.rand(16) + 0.5)
    model = SharedFactorModel(Factor(INDEX, weight))
    other = SharedFactorModel(Factor(INDEX, Parameter(torch.rand(16))))
    x = torch.randn(8, 4, 2)
    actual = torch.func.functional_call(model, dict(other.named_parameters()), (x,))
    assert_close(actual, other(x))
    assert model.product[0].weight is weight


def test_move_to_the_same_device_keeps_the_cache():
    factor = Factor(INDEX, torch.rand(16))
    adjacency = factor._get_adjacency()
    assert factor.cpu().half()._get_adjacency() is adjacency
    assert factor.double()._get_adjacency() is not adjacency


def test_to_empty_keeps_the_edges():
    factor = Factor(INDEX, torch.arange(16.0)).to_empty(device="cpu")
    assert_close(factor.edges()[:2], (INDEX, torch.arange(16.0)))


def test_path_of_any_length_releases_its_cache_with_the_graph():
    def count_patterns():
        gc.collect()
        patterns = [z for z in gc.get_objects() if type(z) is EdgePattern]
        return sum(pattern.num_nodes >= 5000 for pattern in patterns)

    expected = count_patterns()
    conv = AnisotropicConv(2, 2, num_factors=1)
    graph = ProductGraph(Factor.path(None, directed=True))
    for length in range(5000, 5040):
        conv(torch.randn(length, 2), graph)
    assert expected < count_patterns() <= expected + 16
    del graph
    assert count_patterns() == expected


def test_reassigned_computed_weight_is_checked_against_its_own_parameter():
    first = Parameter(torch.ones(16))
    second = Parameter(torch.ones(16))
    factor = Factor(INDEX, 2 * first)
    factor.weight = 3 * second
    first.data += 1
    assert_close(factor.edge_weight, torch.full((16,), 3.0))
    second.data[:2] += torch.tensor([1.0, -1.0])  # which keeps the sum
    with pytest.raises(ValueError, match="in every forward pass"):
        factor.edges()
