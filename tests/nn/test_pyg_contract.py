"""What PyG users expect of a layer."""

import copy

import pytest
import torch
import torch_geometric
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.data import Batch
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn.models.basic_gnn import BasicGNN
from torch_geometric.utils import k_hop_subgraph

from tests.networks import (
    ALL_MODELS,
    MODELS,
    NODES,
    assert_same_values,
    build_model,
    sample_product,
    sample_signal,
)
from tests.networks import CHANNELS as C
from tests.oracles import assert_same_function, call_on_edges, randomize_parameters
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.nn import AnisotropicConv, ProductConv, WaveletConv

LAYERS = {
    "anisotropic": lambda: AnisotropicConv(C, C),
    "isotropic": lambda: AnisotropicConv(C, C, isotropic=True),
    "filters": lambda: ProductConv([pyg.GCNConv(C, C), pyg.SAGEConv(C, C)]),
    "attention": lambda: ProductConv(
        [pyg.GATConv(C, C), pyg.GraphConv(C, C)], "composition", act="tanh"
    ),
}


@pytest.fixture(params=LAYERS)
def conv(request):
    return randomize_parameters(LAYERS[request.param]())


@pytest.fixture
def data():
    data = sample_product().to_data()
    data.x = sample_signal(1)[0]
    return data


@pytest.mark.parametrize("name", MODELS)
def test_sequential_on_a_shared_graph(name):
    model = build_model(name)
    x = sample_signal(2)
    steps = [(model.conv, "x, edge_index -> x"), torch.nn.Tanh()]
    assert_close(
        pyg.Sequential("x, edge_index", steps)(x, model.graph), model(x).tanh()
    )


def test_sequential_on_a_batch(conv, data):
    names = "x, edge_index, edge_weight, node_coord"
    model = pyg.Sequential(
        f"{names}, batch",
        [(conv, f"{names} -> x"), (pyg.global_add_pool, "x, batch -> x")],
    )
    b = Batch.from_data_list([data, data])
    y = model(b.x, b.edge_index, b.edge_weight, b.node_coord, b.batch)
    assert_close(y, call_on_edges(conv, data.x, data).sum(0).expand(2, -1))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("anisotropic", AnisotropicConv),
        ("product", lambda i, o: ProductConv([pyg.GCNConv(i, o), pyg.SAGEConv(i, o)])),
        ("wavelet", WaveletConv),
    ],
)
def test_a_basic_gnn_subclass_on_a_shared_graph(name, make):
    class Network(BasicGNN):
        supports_edge_weight = supports_edge_attr = False

        def init_conv(self, in_channels, out_channels, **_):
            return make(in_channels, out_channels)

    model = Network(C, 5, 2, 3).double()
    graph = build_model(name).graph
    x = sample_signal(2)
    first, second = model.convs
    assert_close(model(x, graph), second(first(x, graph).relu(), graph))
    before = [
        parameter.clone() for parameter in randomize_parameters(model).parameters()
    ]
    model.reset_parameters()
    assert not any(map(torch.equal, before, model.parameters(), strict=True))


class SquareBlock(torch.nn.Module):
    """Gives a model an output of the shape of its input, as GroupAddRev requires."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        output_size = model(sample_signal(1)).numel()
        self.projection = torch.nn.Linear(output_size, NODES * C).double()

    def forward(self, x, _):
        return self.projection(self.model(x).tanh().flatten()).view_as(x)


@pytest.mark.parametrize("name", ALL_MODELS)
def test_trains_inside_group_add_rev(name):
    """GroupAddRev frees the storage of its input, and recomputes it from the output."""
    blocks = torch.nn.ModuleList(SquareBlock(build_model(name)) for _ in range(2))
    reference = pyg.GroupAddRev(copy.deepcopy(blocks), disable=True)
    model = pyg.GroupAddRev(blocks)
    x = torch.randn(NODES, 2 * C, dtype=torch.float64, requires_grad=True)
    for module in (model, reference):
        module(x.clone(), None).square().mean().backward()
    assert_same_values(
        [parameter.grad for parameter in model.parameters()],
        [parameter.grad for parameter in reference.parameters()],
    )


@pytest.mark.parametrize("name", ALL_MODELS)
def test_every_storage_remains_resizable(name):
    """``Tensor.numpy()`` prevents that for good, which breaks GroupAddRev and FSDP2."""
    model = build_model(name)
    x = sample_signal(2).requires_grad_()
    tensors = [x, *model.parameters()]
    y = model(x)
    grad_output = torch.randn_like(y)
    gradients = torch.autograd.grad(y, tensors, grad_output)
    for tensor in [y, grad_output, *tensors, *gradients]:
        assert tensor.untyped_storage().resizable()


def test_edge_masks_act_as_on_pygs_own_convs(data):
    convs = [pyg.GATConv(C, C), pyg.GCNConv(C, C)]
    conv = randomize_parameters(ProductConv(convs))
    mask = torch.randn(data.num_edges, dtype=torch.float64, requires_grad=True)
    set_masks(conv, mask, data.edge_index)
    y = call_on_edges(conv, data.x, data)
    clear_masks(conv)

    expected = 0
    for axis, inner in enumerate(convs):
        own = torch.ne(*data.node_coord[:, axis][data.edge_index])
        index = data.edge_index[:, own]
        weights = [data.edge_weight[own]] * axis
        set_masks(inner, mask[own], index)
        expected = expected + inner(data.x, index, *weights)
    assert_same_function(y, expected, [mask])


def test_an_edge_mask_scales_the_anisotropic_messages(data):
    conv = randomize_parameters(AnisotropicConv(C, C, 1, terms="total"))
    mask = torch.randn(data.num_edges, dtype=torch.float64, requires_grad=True)
    set_masks(conv, mask, data.edge_index)

    expected = data.x @ conv.weight[conv.powers.index((0, 0))] + conv.bias
    for axis, power in enumerate([(1, 0), (0, 1)]):
        own = torch.ne(*data.node_coord[:, axis][data.edge_index])
        source, target = data.edge_index[:, own]
        zeros = torch.zeros(NODES, NODES, dtype=torch.float64)
        a = zeros.index_put((target, source), data.edge_weight[own])
        scale = (a.sum(1, keepdim=True) * a.sum(0)).clamp(min=1e-30).rsqrt()
        masked = -a * scale * zeros.index_put((target, source), mask[own].sigmoid())
        expected = expected + masked @ data.x @ conv.weight[conv.powers.index(power)]
    assert_same_function(call_on_edges(conv, data.x, data), expected, [mask])


def test_gnn_explainer_marks_only_edges_that_reach_the_node(conv):
    data = ProductGraph.grid(9, 3, directed=True).to_data()
    model = conv.float()
    x = torch.randn(data.num_nodes, C)
    before = call_on_edges(model, x, data)
    explainer = Explainer(
        model,
        GNNExplainer(epochs=3),
        "model",
        {"mode": "regression", "task_level": "node", "return_type": "raw"},
        node_mask_type="attributes",
        edge_mask_type="object",
    )
    found = explainer(x, data.edge_index, index=4, node_coord=data.node_coord)
    target = data.edge_index[1]
    assert found.edge_mask[target == 4].all()
    assert not found.edge_mask[target > 4].any()  # the grid is causal
    assert_close(call_on_edges(model, x, data), before)


def test_a_sampled_subgraph_gives_its_seeds_their_full_output(conv):
    data = ProductGraph(Factor.cycle(30), Factor.path(20)).to_data()
    data.x = torch.randn(data.num_nodes, C, dtype=torch.float64)
    # Four hops reach the seed, and the fifth completes the degrees.
    nodes, *_ = k_hop_subgraph(67, 5, data.edge_index)
    nodes = nodes[torch.randperm(len(nodes))]
    sample = data.subgraph(nodes)
    assert sample.num_nodes < 100
    assert_close(
        call_on_edges(conv, sample.x, sample)[nodes == 67],
        call_on_edges(conv, data.x, data)[[67]],
    )


def test_neighbor_loader(data):
    pytest.importorskip("torch_sparse")
    conv = randomize_parameters(ProductConv([pyg.SAGEConv(C, C), pyg.GraphConv(C, C)]))
    expected = call_on_edges(conv, data.x, data)
    for sample in NeighborLoader(data, [-1], batch_size=4):
        seeds = slice(sample.batch_size)
        y = call_on_edges(conv, sample.x, sample)
        assert_close(y[seeds], expected[sample.n_id[seeds]])


def test_an_edge_index_subclass(conv, data):
    index, order = EdgeIndex(data.edge_index, sparse_size=(NODES, NODES)).sort_by("col")
    y = conv(data.x, index.fill_cache_(), data.edge_weight[order], data.node_coord)
    assert_close(y, call_on_edges(conv, data.x, data))


def test_a_sparse_tensor_as_adj_t_and_as_a_factor(conv):
    sparse = pytest.importorskip("torch_sparse").SparseTensor

    def matrix(graph):
        size = (graph.num_nodes,) * 2
        return sparse.from_edge_index(graph.edge_index, graph.edge_weight, size)

    graph = sample_product()
    x = sample_signal(2)
    first, second = map(matrix, graph.factors)
    expected = conv(x, graph)
    data = graph.to_data()
    assert_close(conv(x, ProductGraph(first, Factor.from_adj_t(second.t()))), expected)
    assert_close(conv(x, matrix(data).t(), node_coord=data.node_coord), expected)


def test_results_do_not_depend_on_the_extensions(conv, data, monkeypatch):
    pytest.importorskip("torch_scatter")
    expected = call_on_edges(conv, data.x, data)
    for flag in ("WITH_TORCH_SCATTER", "WITH_TORCH_SPARSE"):
        monkeypatch.setattr(torch_geometric.typing, flag, False)
    assert_close(call_on_edges(conv, data.x, data), expected)


def test_an_edge_mask_scales_the_self_loops_of_an_adjacency():
    conv = AnisotropicConv(C, C, 1, 1, normalization="adjacency")
    index = torch.tensor([[0, 1, 1], [1, 0, 1]])
    coord = torch.arange(2)[:, None]
    x = torch.randn(2, C)
    weight = torch.rand(3)
    mask = torch.randn(3)
    expected = conv(x, index, weight * mask.sigmoid(), coord)
    set_masks(conv, mask, index)
    assert_close(conv(x, index, weight, coord), expected)


def test_output_of_a_layer_is_the_input_of_a_reversible_block():
    graph = ProductGraph.grid(5, 6)
    first = AnisotropicConv(2, 4)
    block = pyg.GroupAddRev(AnisotropicConv(2, 2), num_groups=2)
    block(first(torch.randn(30, 2), graph), graph).sum().backward()
    assert first.weight.grad.any()
