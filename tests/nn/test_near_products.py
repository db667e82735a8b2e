"""Both layers on subgraphs and with off-axis edges."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.nn import ChebConv, GATConv, GCNConv, GINConv, GPSConv, GraphConv

from tests import oracles
from tests.oracles import (
    assert_same_function,
    call_on_edges,
    randomize_parameters,
    sample_graph,
)
from torch_geometric_product import (
    AdaptiveFactor,
    Factor,
    ProductGraph,
    WaveletBasis,
    factorize,
)
from torch_geometric_product.nn import (
    AnisotropicConv,
    AxisModule,
    ProductConv,
)

LAYERS = {
    "anisotropic": lambda: AnisotropicConv(3, 3, bidirectional=[True, False]),
    "dilated": lambda: AnisotropicConv(
        3, 3, dilation=[2, 3], normalization=["adjacency", None]
    ),
    "isotropic": lambda: AnisotropicConv(3, 3, isotropic=True, normalization="rw"),
    "sum": lambda: ProductConv([GCNConv(3, 3), GATConv(3, 3)], "sum", 2),
    "composition": lambda: ProductConv(
        [GINConv(torch.nn.Linear(3, 3)), ChebConv(3, 3, 2)], "composition", 2
    ),
    "tree": lambda: ProductConv([GraphConv(3, 3), GPSConv(3, None)], "tree").eval(),
}


def build_loopless(*shape):
    factors = sample_graph(*shape).factors
    edges = [factor.edges() for factor in factors]
    return ProductGraph(
        *(Factor(index, torch.nn.Parameter(w), size) for index, w, size, _ in edges)
    )


def create_signal(*shape):
    return torch.randn(*shape, 3, dtype=torch.float64, requires_grad=True)


def build_stray_grid():
    """A weighted grid without some edges, with two diagonals and a self loop."""
    data = ProductGraph.grid(7, 9).to_data()
    strays = torch.tensor([[20, 30, 33, 23, 5], [30, 20, 23, 33, 5]])
    data.edge_index = torch.cat([data.edge_index[:, 2:], strays], dim=1)
    data.edge_weight = torch.rand(data.num_edges, dtype=torch.float64) + 0.5
    return data


@pytest.mark.parametrize("layer", LAYERS)
def test_subgraph_equals_edge_index_call(layer, backend):
    graph, mask = build_loopless(5, 6), torch.rand(5, 6) < 0.7
    conv, subgraph = randomize_parameters(LAYERS[layer]()), graph.subgraph(mask)
    x = create_signal(2, 3, int(mask.sum()))
    expected = call_on_edges(conv, x, graph.to_data().subgraph(mask.flatten()))
    inputs = [x, *conv.parameters(), *graph.parameters()]
    assert_same_function(conv(x, subgraph), expected, inputs)


@pytest.mark.parametrize("layer", LAYERS)
def test_full_mask_equals_product(layer):
    graph, conv = sample_graph(4, 5), randomize_parameters(LAYERS[layer]())
    x = create_signal(20)
    if layer == "tree":
        conv.convs[0] = GCNConv(3, 3).double()  # which reads the self loops
    subgraph = graph.subgraph(torch.ones(4, 5, dtype=torch.bool))
    assert_close(conv(x, subgraph), conv(x, graph))


def test_grid_form_never_reads_masked_cells():
    mask, conv = torch.rand(5, 6) < 0.6, randomize_parameters(AnisotropicConv(3, 4))
    graph, x = sample_graph(5, 6).subgraph(mask), create_signal(2, 5, 6)
    y = conv(x.masked_fill(~mask[..., None], torch.nan), graph)
    assert y[:, ~mask].eq(0).all()
    flat = conv(x[:, mask], graph)
    assert_same_function(y[:, mask], flat, [x, *conv.parameters()])
    assert_close(graph.to_grid(flat), y)
    assert_close(graph.from_grid(y, like=x[:, mask]), flat)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_large_signal_moves_between_flat_and_grid_form(dtype, backend):
    mask = torch.rand(45, 61) < 0.7
    graph = ProductGraph.grid(45, 61).subgraph(mask)
    x = torch.randn(45, 61, 3, 17, dtype=dtype).movedim(2, 0).requires_grad_()
    actual, expected = graph.to_grid(x), x * mask[..., None]
    assert_same_function(actual, expected, [x])
    gradients = [
        torch.autograd.grad(y.pow(3).sum(), x, create_graph=True)[0]
        for y in (actual, expected)
    ]
    assert_same_function(*gradients, [x])
    seeds = torch.randn(2, *x.shape, dtype=dtype)
    (batched,) = torch.autograd.grad(actual, x, seeds, is_grads_batched=True)
    assert_close(batched, seeds * mask[..., None])


def test_subgraph_keeps_node_order_and_agrees_with_its_factors():
    data = sample_graph(4, 5).to_data().subgraph(torch.randperm(20))
    graph, mask = ProductGraph.from_data(data), torch.rand(4, 5) < 0.7
    subgraph, conv = graph.subgraph(mask), randomize_parameters(AnisotropicConv(3, 3))
    is_kept, x = mask[*data.node_coord.t()], create_signal(int(mask.sum()))
    assert_close(conv(x, subgraph), call_on_edges(conv, x, data.subgraph(is_kept)))
    graph[0].weight.mul_(torch.rand_like(graph[0].weight))  # which is a copy
    expected = call_on_edges(conv, x, graph.to_data().subgraph(is_kept))
    assert_close(conv(x, subgraph), expected)
    assert_close(call_on_edges(conv, x, subgraph.to_data()), expected)


def test_subgraph_does_not_build_the_product():
    side = 2000  # the product has 4 billion edges
    mask = torch.zeros(side, side, dtype=torch.bool)
    mask[5, :3] = True
    graph = ProductGraph(Factor.path(side), torch.ones(side, side).triu(1))
    edge_index = graph.subgraph(mask).to_data().edge_index
    assert edge_index.tolist() == [[0, 0, 1], [1, 2, 2]]


@pytest.mark.parametrize("normalization", ["sym", None])
def test_off_axis_term_is_a_shift(normalization, backend):
    data, x = build_stray_grid(), create_signal(2, 63)
    conv = AnisotropicConv(-1, 4, normalization=normalization, off_axis=True)
    call_on_edges(conv, x.float(), data)
    aligned = copy.deepcopy(randomize_parameters(conv))
    aligned.off_axis = False
    is_off_axis = torch.ne(*data.node_coord[data.edge_index]).all(dim=1)
    matrix = oracles.build_adjacency(data.edge_subgraph(is_off_axis))
    expected = call_on_edges(aligned, x, data.edge_subgraph(~is_off_axis))
    expected += oracles.build_shift(matrix, normalization) @ x @ conv.off_axis_weight
    assert_same_function(
        call_on_edges(conv, x, data), expected, [x, conv.off_axis_weight]
    )


@pytest.mark.parametrize("order", ["sum", "composition", "tree"])
def test_off_axis_conv_in_each_ordering(order):
    data, x = build_stray_grid(), create_signal(63)
    f, g, h = (randomize_parameters(GraphConv(3, 3)) for _ in range(3))
    conv = ProductConv([f, g], order, act=None, off_axis_conv=h)
    changed = torch.ne(*data.node_coord[data.edge_index])

    def run(module, z):
        pattern = torch.tensor([module is not g, module is not f])
        is_used = (changed == pattern).all(dim=1)
        is_used |= ~changed.any(dim=1) & (module is not h)
        return module(z, data.edge_index[:, is_used], data.edge_weight[is_used])

    expected = {
        "sum": run(f, x) + run(g, x) + run(h, x),
        "composition": run(h, run(g, run(f, x))),
        "tree": torch.cat([run(g, run(f, x)), run(f, run(g, x)), run(h, x)], dim=1),
    }[order]
    assert conv.out_channels == expected.size(1)
    assert_same_function(
        call_on_edges(conv, x, data), expected, [x, *conv.parameters()]
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: AnisotropicConv(3, 3, off_axis=True),
        lambda: AnisotropicConv(
            3, 3, isotropic=True, normalization="adjacency", off_axis=True
        ),
        lambda: ProductConv(
            [GCNConv(3, 3), GATConv(3, 3)], "tree", 2, off_axis_conv=GPSConv(3, None)
        ),
    ],
)
def test_shared_graphs_with_off_axis_option(build):
    data, conv = build_stray_grid(), randomize_parameters(build()).eval()
    x = create_signal(2, 63)
    graph = factorize(data, approximate=True)
    data.node_coord = graph.coord
    assert_same_function(conv(x, graph), call_on_edges(conv, x, data), [x])
    exact = ProductGraph.grid(7, 9)
    assert_close(conv(x, exact), call_on_edges(conv, x, exact.to_data()))


def test_off_axis_conv_keeps_graphs_of_a_batch_apart():
    conv = ProductConv([GCNConv(3, 3), None], off_axis_conv=GPSConv(3, None))
    conv = randomize_parameters(conv).eval()
    data, x = build_stray_grid(), create_signal(2, 63)
    batch = Batch.from_data_list([data, data])
    arguments = batch.edge_index, batch.edge_weight, batch.node_coord
    y = conv(x.flatten(0, 1), *arguments, batch=batch.batch)
    assert_close(y.view_as(x), call_on_edges(conv, x, data))


@pytest.mark.parametrize("is_induced", [True, False])
@torch._functorch.config.patch(donated_buffer=False)  # the oracle retains the graph
def test_compiles_without_graph_breaks(is_induced):
    if is_induced:
        graph = build_loopless(7, 9).subgraph(torch.rand(7, 9) < 0.7)
    else:
        graph = factorize(build_stray_grid(), approximate=True)
    convs = [GCNConv(3, 3), GraphConv(3, 3)]
    layers = [
        AnisotropicConv(3, 3, off_axis=True),
        AnisotropicConv(3, 3, 1, isotropic=True, off_axis=True),
        ProductConv(convs, "composition", off_axis_conv=GCNConv(3, 3)),
    ]
    model, x = randomize_parameters(torch.nn.ModuleList(layers)), create_signal(2, 7, 9)

    def run(z):
        return sum(layer(z, graph) for layer in layers)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    inputs = [x, *model.parameters(), *graph.parameters()]
    assert_same_function(compiled(x), run(x), inputs)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_over_grid_form():
    graph = ProductGraph.grid(4, 5).subgraph(torch.rand(4, 5) < 0.7)
    conv, x = randomize_parameters(AnisotropicConv(3, 3)), create_signal(2, 4, 5)
    y = torch.vmap(lambda z: conv(z, graph))(x)
    assert_same_function(y, conv(x, graph), [x])


def test_copies_and_checkpoints_keep_the_graph():
    induced = build_loopless(7, 9).subgraph(torch.rand(7, 9) < 0.7)
    conv = randomize_parameters(AnisotropicConv(3, 3, off_axis=True))
    x = create_signal(7, 9)
    assert list(induced.state_dict()) == ["factors.0.weight", "factors.1.weight"]
    for graph in (induced, factorize(build_stray_grid(), approximate=True)):
        expected, file = conv(x, graph), io.BytesIO()
        torch.save(graph, file)
        file.seek(0)
        for clone in (torch.load(file, weights_only=True), copy.deepcopy(graph)):
            y = conv(x, clone)
            assert_close(y, expected)
            y.sum().backward()
            assert all(p.grad is not None for p in clone.parameters())
            on_meta = copy.deepcopy(conv).to("meta")
            assert on_meta(x.to("meta"), clone.to("meta")).shape == y.shape


def test_unsupported_inputs_raise():
    grid, mask = ProductGraph.grid(2, 3), torch.eye(2, 3, dtype=torch.bool)
    with pytest.raises(ValueError, match="mask must hold booleans"):
        grid.subgraph(mask.t())
    with pytest.raises(ValueError, match="keeps no node"):
        grid.subgraph(mask & False)
    with pytest.raises(ValueError, match="subgraph needs each factor's number"):
        ProductGraph(Factor.path(None), Factor.path(3)).subgraph(mask)
    for factor in (AdaptiveFactor(2, 2), Factor(torch.ones(4, 2, 2))):
        with pytest.raises(ValueError, match="factor 0 is a dense matrix"):
            ProductGraph(factor, Factor.path(3)).subgraph(mask)
    with pytest.raises(ValueError, match="exact product"):
        WaveletBasis.from_product(grid.subgraph(mask))
    with pytest.raises(ValueError, match="one mask for each sample"):
        grid.subgraph(mask.expand(4, 2, 3))
    conv = ProductConv([AxisModule(torch.nn.Identity()), None])
    with pytest.raises(ValueError, match="fibers of equal length"):
        conv(torch.ones(2, 1), grid.subgraph(mask))
    conv = AnisotropicConv(1, 1)
    with pytest.raises(ValueError, match="has 2 nodes in a grid"):
        conv(torch.ones(6, 1), grid.subgraph(mask))
    with pytest.raises(ValueError, match="x fits both"):
        conv(torch.ones(2, 3, 1), grid.subgraph([[True] * 3, [False] * 3]))
    data = build_stray_grid()
    with pytest.raises(ValueError, match=r"edge 20 → 30.*off_axis=True"):
        call_on_edges(conv, torch.ones(63, 1), data)
    with pytest.raises(ValueError, match=r"edge 20 → 30.*off_axis=True"):
        conv(torch.ones(63, 1), factorize(data, approximate=True))
    data.node_coord[1] = data.node_coord[2]
    with pytest.raises(ValueError, match="changes exactly one"):
        call_on_edges(AnisotropicConv(1, 1, off_axis=True), torch.ones(63, 1), data)
