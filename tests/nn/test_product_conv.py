import copy
import itertools

import pytest
import torch
from torch.nn import BatchNorm1d, Linear, ReLU, Sequential
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data

from tests.oracles import (
    assert_same_function,
    call_on_edges,
    randomize_parameters,
    sample_factor,
    sample_graph,
)
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.nn import ProductConv
from torch_geometric_product.nn._executors import generic

C = 4


class Gated(pyg.MessagePassing):
    """A user's own conv, which is not linear and takes neither batches nor features."""

    def __init__(self):
        super().__init__(aggr="max")
        self.lin = Linear(2 * C, C)

    def forward(self, x, edge_index, edge_weight):
        assert x.dim() == 2
        return x + self.propagate(edge_index, x=x, weight=edge_weight)

    def message(self, x_i, x_j, weight):
        return weight[:, None] * self.lin(torch.cat([x_i, x_j], dim=1)).tanh()


class Doubled(pyg.GCNConv):
    def message(self, x_j, edge_weight):
        return 2 * super().message(x_j, edge_weight)


def build_mlp():
    return Sequential(Linear(C, 7), BatchNorm1d(7), ReLU(), Linear(7, C))


WEIGHT, ATTR = "edge_weight", "edge_attr"
# Each conv, and what PyG users pass it.
FUSED = {
    "gcn": (lambda: pyg.GCNConv(C, C), WEIGHT),
    "gcn_improved": (lambda: pyg.GCNConv(C, C, improved=True, bias=False), WEIGHT),
    "gcn_no_loops": (lambda: pyg.GCNConv(C, C, add_self_loops=False), WEIGHT),
    "gcn_raw": (lambda: pyg.GCNConv(C, C, normalize=False), WEIGHT),
    "sage": (lambda: pyg.SAGEConv(C, C), None),
    "sage_unit": (lambda: pyg.SAGEConv(C, C, "sum", True, root_weight=False), None),
    "gin": (lambda: pyg.GINConv(build_mlp(), eps=0.3, train_eps=True), None),
    "graph": (lambda: pyg.GraphConv(C, C), WEIGHT),
    "graph_mean": (lambda: pyg.GraphConv(C, C, aggr="mean"), WEIGHT),
    "cheb": (lambda: pyg.ChebConv(C, C, 4), WEIGHT),
    "cheb_1": (lambda: pyg.ChebConv(C, C, 1), WEIGHT),
    "cheb_rw": (lambda: pyg.ChebConv(C, C, 3, "rw"), WEIGHT),
    "cheb_none": (lambda: pyg.ChebConv(C, C, 3, None), WEIGHT),
}
CONVS = FUSED | {
    "sage_max": (lambda: pyg.SAGEConv(C, C, "max"), None),
    "sage_project": (lambda: pyg.SAGEConv(C, C, project=True), None),
    "gcn_reversed": (lambda: pyg.GCNConv(C, C, flow="target_to_source"), WEIGHT),
    "gcn_subclass": (lambda: Doubled(C, C), WEIGHT),
    "gat": (lambda: pyg.GATConv(C, C // 2, heads=2), None),
    "gat_edges": (lambda: pyg.GATConv(C, C, edge_dim=3), ATTR),
    "gatv2": (lambda: pyg.GATv2Conv(C, C, heads=2, concat=False), None),
    "transformer": (lambda: pyg.TransformerConv(C, C // 2, heads=2), None),
    "gine": (lambda: pyg.GINEConv(build_mlp(), edge_dim=3), ATTR),
    "own": (Gated, WEIGHT),
}


def build_factor_edges(graph, axis, self_loops):
    """Return the product's edges along one factor, as a Data."""
    index, weight, size, attr = graph[axis].edges(self_loops)
    nodes = torch.arange(graph.num_nodes).view(graph.shape).movedim(axis, 0)
    nodes = nodes.reshape(size, -1)
    weight, attr = (
        z if z is None else z.repeat_interleave(nodes.size(1), 0)
        for z in (weight, attr)
    )
    edge_index = nodes[index].flatten(1)
    return Data(None, edge_index, attr, edge_weight=weight, num_nodes=graph.num_nodes)


def compute_reference(conv_of, extra, x, graph, order, depth, sequences, self_loops):
    """Run PyG's own convs on each factor's edges of the built product."""

    def f(axis, use, z):
        edges = build_factor_edges(graph, axis, self_loops)
        data = Batch.from_data_list([edges] * len(x))
        extras = {extra: data[extra]} if extra in data else {}
        return conv_of(axis, use)(z, data.edge_index, **extras)

    def chain(sequence, z):
        for i, axis in enumerate(sequence):
            z = f(axis, sequence[:i].count(axis), z.relu() if i else z)
        return z

    axes, z = tuple(range(len(graph.shape))), x.flatten(0, 1)
    if order == "sum":
        for use in range(depth):
            z = sum(f(axis, use, z.relu() if use else z) for axis in axes)
    elif order == "composition":
        z = chain(axes * depth, z)
    else:
        sequences = sequences or sorted(set(itertools.permutations(axes * depth)))
        z = torch.cat([chain(sequence, z) for sequence in sequences], dim=-1)
    return z.view(len(x), graph.num_nodes, -1)


def assert_matches_pyg(layer, conv_of, extra, graph, sequences=None):
    x = torch.randn(2, graph.num_nodes, C, dtype=torch.float64, requires_grad=True)
    inputs = [x, *layer.parameters(), *graph.parameters()]
    arguments = conv_of, extra, x, graph, layer.order, layer.depth, sequences
    expected = compute_reference(*arguments, self_loops=True)
    assert_same_function(layer(x, graph), expected, inputs)
    if layer.names is None:
        expected = compute_reference(*arguments, self_loops=False)  # as in to_data
        assert_same_function(call_on_edges(layer, x, graph.to_data()), expected, inputs)
    assert layer.out_channels == expected.size(-1)


@pytest.mark.parametrize("order", ["sum", "composition", "tree"])
@pytest.mark.parametrize("name", CONVS)
def test_equals_pyg_on_the_built_product(name, order, backend):
    make, extra = CONVS[name]
    convs = [make(), make()]
    layer = randomize_parameters(ProductConv(convs, order, depth=2))
    assert_matches_pyg(
        layer, lambda axis, _: convs[axis], extra, sample_graph(5, 3, attr=3)
    )


@pytest.mark.parametrize(
    "name", [n for n in CONVS if CONVS[n][1] != ATTR and n != "own"]
)
def test_three_unweighted_factors(name):
    make, extra = CONVS[name]
    convs = [make() for _ in range(3)]
    graph = ProductGraph(Factor.path(2), Factor.cycle(4), Factor.path(3, directed=True))
    assert_matches_pyg(
        randomize_parameters(ProductConv(convs)),
        lambda axis, _: convs[axis],
        extra,
        graph,
    )


@pytest.mark.parametrize("name", ["gcn", "graph_mean", "cheb", "cheb_none", "own"])
def test_gradients_reach_the_edge_weights(name):
    make, extra = CONVS[name]
    convs = [make(), make()]
    graph = ProductGraph(
        *(
            Factor(
                f.edge_index, torch.nn.Parameter(torch.rand(f.num_edges).double() + 1)
            )
            for f in (Factor.cycle(4), Factor.path(3))
        )
    )
    assert_matches_pyg(
        randomize_parameters(ProductConv(convs)),
        lambda axis, _: convs[axis],
        extra,
        graph,
    )


def test_a_sum_of_different_convs():
    convs = [pyg.SAGEConv(C, C), pyg.GATConv(C, C), pyg.GINConv(build_mlp())]
    graph = sample_graph(3, 4, 2)
    assert_matches_pyg(
        randomize_parameters(ProductConv(convs)),
        lambda axis, _: convs[axis],
        None,
        graph,
    )


@pytest.mark.parametrize("name", FUSED)
def test_known_convs_build_no_edges(name, monkeypatch):
    monkeypatch.setattr(generic, "copy_edges", None)
    layer = ProductConv([FUSED[name][0](), FUSED[name][0]()])
    assert layer(torch.randn(2, 3, 4, 5, C), sample_graph(4, 5)).shape == (
        2,
        3,
        4,
        5,
        C,
    )


@pytest.mark.parametrize("order", ["sum", "composition", "tree"])
def test_fresh_convs_for_each_step(order):
    convs = [[pyg.GCNConv(C, C) for _ in range(2)] for _ in range(2)]
    layer = randomize_parameters(ProductConv(convs, order, depth=2))
    assert_matches_pyg(
        layer, lambda axis, use: convs[axis][use], WEIGHT, sample_graph(4, 3)
    )


def test_chosen_sequences_by_name():
    convs = {"a": pyg.GCNConv(C, C), "b": pyg.GraphConv(C, C)}
    layer = ProductConv(convs, "tree", 2, sequences=[list("bbaa"), (0, 1, 0, 1)])
    graph = ProductGraph(a=sample_factor(4), b=sample_factor(3))
    assert layer.out_channels == 2 * C
    sequences = [(1, 1, 0, 0), (0, 1, 0, 1)]
    assert_matches_pyg(
        randomize_parameters(layer),
        lambda axis, _: convs["ab"[axis]],
        WEIGHT,
        graph,
        sequences,
    )


def test_names_find_their_axes():
    graph = ProductGraph(time=sample_factor(4), road=sample_factor(3))
    time, road, x = pyg.GCNConv(C, C), pyg.SAGEConv(C, C), torch.randn(12, C)
    named = ProductConv({"road": road, "time": time}, "composition")
    assert_close(named(x, graph), ProductConv([time, road], "composition")(x, graph))
    with pytest.raises(ValueError, match="list convs in the order of the axes"):
        call_on_edges(named, x, graph.to_data())
    with pytest.raises(ValueError, match="use the same names"):
        named(x, ProductGraph.grid(4, 3))


def test_the_tree_shares_prefixes_and_hooks_are_called():
    convs, calls = [pyg.GCNConv(C, C), pyg.GCNConv(C, C)], []
    convs[0].register_forward_hook(lambda *_: calls.append(0))
    convs[1].lin.register_forward_hook(lambda *_: calls.append(1))
    layer = ProductConv(convs, "tree", 2)
    assert layer.out_channels == 6 * C
    layer(torch.randn(12, C), ProductGraph.grid(3, 4))
    assert len(calls) == 18


def test_without_an_activation_linear_convs_commute():
    conv = pyg.GCNConv(C, C, bias=False)
    y = ProductConv([conv, conv], "tree", act=None)(
        torch.randn(12, C), sample_graph(3, 4)
    )
    assert_close(*y.chunk(2, dim=-1))


@pytest.mark.parametrize(
    "kind", [pyg.GCNConv, pyg.SAGEConv, pyg.GraphConv, pyg.GATConv]
)
def test_lazy_convs(kind):
    layer = ProductConv([kind(-1, 6), kind(-1, 5)], "composition")
    fresh, graph, x = copy.deepcopy(layer), sample_graph(3, 4), torch.randn(12, C)
    y = layer(x, graph)
    fresh.load_state_dict(layer.state_dict())
    assert y.shape == (12, 5)
    assert_close(fresh(x, graph), y)


def test_reset_parameters_reaches_every_conv():
    layer = ProductConv([[pyg.GCNConv(C, C)], pyg.GCNConv(C, C)])
    randomize_parameters(layer).reset_parameters()
    assert not layer.convs[0][0].bias.any()
    assert not layer.convs[1].bias.any()


def build_gcns(*widths, **options):
    return [pyg.GCNConv(*pair, **options) for pair in widths]


SQUARE = build_gcns((4, 4), (4, 4))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (
            (build_gcns((4, 8), (4, 8)), "sum", 2),
            {},
            "must keep its number of channels",
        ),
        ((build_gcns((4, 8), (4, 8)), "tree"), {}, "takes 4 channels, but gets 8"),
        ((build_gcns((4, 8), (4, 6)),), {}, "same out_channels"),
        ((build_gcns((4, 4), cached=True),), {}, "cached=False"),
        ((SQUARE, "tree", 500), {}, "choose some with sequences="),
        ((SQUARE, "tree"), {"sequences": [(0, 0)]}, "each of sequences"),
        ((SQUARE,), {"sequences": [(0, 1)]}, "needs order='tree'"),
        (([SQUARE, SQUARE], "sum", 3), {}, "one conv for each step"),
        ((SQUARE, "product"), {}, "order must be one of"),
        ((SQUARE[0],), {}, "must be a list or a dict"),
        (([],), {}, "number of convs"),
    ],
)
def test_init_raises_on_invalid_options(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ProductConv(*arguments, **options)


def test_forward_raises_on_invalid_input():
    grid, x = ProductGraph.grid(3, 4), torch.randn(12, C)
    with pytest.raises(ValueError, match="GINEConv needs edge_attr"):
        ProductConv([pyg.GINEConv(build_mlp())] * 2)(x, grid)
    with pytest.raises(ValueError, match="must keep its number of channels"):
        ProductConv(build_gcns((-1, 8), (-1, 8)), depth=2)(x, grid)
    with pytest.raises(ValueError, match="made for 3 factors"):
        ProductConv(SQUARE + SQUARE[:1])(x, grid)
    huge = ProductGraph.grid(20_000, 20_000)
    with pytest.raises(ValueError, match="LEConv on copies of factor 0"):
        ProductConv([pyg.LEConv(1, 1)] * 2)(
            torch.zeros(1).expand(20_000, 20_000, 1), huge
        )


@pytest.mark.parametrize("name", ["gcn", "gin", "gat"])
def test_forward_raises_on_another_dtype(name):
    layer = ProductConv([CONVS[name][0]() for _ in range(2)]).float()
    with pytest.raises(TypeError, match=r"x is torch\.float64 .* convert"):
        layer(torch.randn(12, C, dtype=torch.float64), sample_graph(3, 4))
