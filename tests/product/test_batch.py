"""A ``ProductBatch`` equals each sample's own ``ProductGraph``."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import Linear, Parameter
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data

from tests.networks import assert_same_values, draw_layer, move_to_device
from tests.nn.test_wrapped_convs import SUPPORTED, VARIANTS
from tests.oracles import assert_same_function, randomize_parameters, sample_factor
from torch_geometric_product import ProductBatch, ProductGraph, WaveletBasis
from torch_geometric_product.models import MatrixCompletion, ProductGNN
from torch_geometric_product.nn import (
    AnisotropicConv,
    AxisModule,
    ProductConv,
    ProductPool,
    WaveletConv,
)
from torch_geometric_product.ops.ragged.layout import RaggedLayout

C = 4
SHAPES = [(4, 3), (1, 1), (2, 5), (3, 1)]
SQUARES = [(3, 3), (1, 1), (5, 5)]


class Samples:
    """Random factors for products of these shapes, both separate and batched."""

    def __init__(self, shapes, learnable=False, attr=3, **options):
        self.shapes = shapes
        self.graphs = [
            [sample_data(size, learnable, attr=attr, **options) for size in shape]
            for shape in shapes
        ]

    def build_factors(self):
        return [Batch.from_data_list(list(g)) for g in zip(*self.graphs, strict=True)]

    def build_batch(self):
        return ProductBatch(*self.build_factors())

    def sample_signal(self, *leading_shape, channels=C):
        shape = *leading_shape, sum(map(math.prod, self.shapes)), channels
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    def split_signal(self, x):
        return x.split([math.prod(shape) for shape in self.shapes], -2)

    def run_separately(self, layer, x):
        pairs = zip(self.split_signal(x), self.graphs, strict=True)
        return torch.cat([layer(z, ProductGraph(*graphs)) for z, graphs in pairs], -2)

    def assert_equivalent(self, layer, x):
        layer = randomize_parameters(layer)
        graphs = [data for sample in self.graphs for data in sample]
        values = [data[k] for data in graphs for k in ("edge_weight", "edge_attr")]
        inputs = [x, *layer.parameters(), *(z for z in values if z.requires_grad)]
        actual = layer(x, self.build_batch())
        assert_same_function(actual, self.run_separately(layer, x), inputs)


def sample_data(size, learnable, **options):
    index, weight, _, attr = sample_factor(size, **options).edges(self_loops=True)
    is_kept = torch.rand(len(weight)) < 0.8  # so a graph may have no loop, or no edge
    return Data(
        edge_index=index[:, is_kept],
        edge_weight=weight[is_kept].requires_grad_(learnable),
        edge_attr=attr[is_kept].requires_grad_(learnable),
        num_nodes=size,
    )


def build_gine(channels=C, **options):
    return pyg.GINEConv(Linear(channels, channels), train_eps=True, **options)


LAYERS = {
    "anisotropic": lambda: AnisotropicConv(C, C, bidirectional=True, off_axis=True),
    "isotropic": lambda: AnisotropicConv(C, C, isotropic=True),
    "linear": lambda: ProductConv([pyg.ChebConv(C, C, 3), pyg.GCNConv(C, C)]),
    "gine": lambda: ProductConv([build_gine(edge_dim=3), pyg.GraphConv(C, C)]),
}


@settings(max_examples=40)
@given(draw_layer(), st.integers(1, 3), st.booleans(), st.data())
def test_anisotropic_conv(layer, dilation, learnable, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    shape, directed, options = layer
    other_shapes = st.lists(st.tuples(*[st.integers(1, 4) for _ in shape]), max_size=2)
    shapes = [shape, *data.draw(other_shapes)]
    samples = Samples(shapes, learnable, directed=directed, signed=True)
    options["basis"] = "monomial" if max(options["degree"]) > 2 else options["basis"]
    conv = AnisotropicConv(C, 2, dilation=dilation, **options)
    samples.assert_equivalent(conv, samples.sample_signal(2))


@pytest.mark.parametrize("name", sorted({*SUPPORTED, *VARIANTS} - {"compiled"}))
def test_every_supported_conv(name):
    conv = (SUPPORTED | VARIANTS)[name][0]().eval()
    samples = Samples([(4, 3), (2, 5)])
    samples.assert_equivalent(ProductConv([conv, conv]), samples.sample_signal(2))


@pytest.mark.parametrize("order", ["sum", "composition", "tree"])
@pytest.mark.parametrize("learnable", [False, True])
def test_orderings(order, learnable, backend):
    convs = [build_gine(edge_dim=3), pyg.GCNConv(C, C), pyg.GATConv(C, C, edge_dim=3)]
    off_axis_conv = pyg.GPSConv(C, None, norm=None)
    layer = ProductConv(convs, order, act="tanh", off_axis_conv=off_axis_conv)
    samples = Samples([(2, 3, 4), (1, 1, 1), (4, 2, 3)], learnable)
    samples.assert_equivalent(layer, samples.sample_signal())


@pytest.mark.parametrize("channels", [1, 16, 37])
def test_gine_on_several_threads(channels, monkeypatch):
    monkeypatch.setattr("torch_geometric_product._jit.parallel._MIN_TASK_WORK", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    samples = Samples(SHAPES, learnable=True, attr=channels)
    layer = ProductConv([build_gine(channels), build_gine(channels)])
    samples.assert_equivalent(layer, samples.sample_signal(2, channels=channels))


@pytest.mark.parametrize("normalization", ["sym", "rw", None])
@pytest.mark.parametrize("has_lambda_max", [False, True])
def test_each_sample_has_its_own_lambda_max(normalization, has_lambda_max, backend):
    samples = Samples(SHAPES, learnable=True, signed=normalization != "sym")
    for graphs in samples.graphs * has_lambda_max:
        graphs[0].lambda_max = 1 + float(torch.rand(()))
    conv = pyg.ChebConv(C, C, 3, normalization)
    samples.assert_equivalent(ProductConv([conv, conv]), samples.sample_signal())


@pytest.mark.parametrize("layer", ["polynomial", "sum", "composition", "tree"])
def test_product_gnn(layer):
    samples = Samples(SHAPES)
    model = ProductGNN(C, 3, 2, 5, layer=layer)
    samples.assert_equivalent(model, samples.sample_signal(2))


@pytest.mark.parametrize("name", LAYERS)
def test_graphs_without_edges(name, backend):
    samples = Samples(SHAPES)
    samples.graphs = [
        [data.edge_subgraph(torch.zeros(0, dtype=torch.long)) for data in graphs]
        for graphs in samples.graphs
    ]
    samples.assert_equivalent(LAYERS[name](), samples.sample_signal())
    empty = samples.sample_signal(0)
    assert LAYERS[name]().double()(empty, samples.build_batch()).shape == empty.shape


@pytest.mark.parametrize("name", LAYERS)
def test_a_cpu_builds_no_product_edge(name, monkeypatch):
    monkeypatch.delattr(RaggedLayout, "expand_edges")
    samples = Samples(SHAPES, learnable=True)
    samples.assert_equivalent(LAYERS[name](), samples.sample_signal())


def test_the_index_is_built_once_for_each_axis(monkeypatch):
    calls = []
    expand_edges = RaggedLayout.expand_edges

    def record_call(*arguments):
        calls.append(arguments)
        return expand_edges(*arguments)

    monkeypatch.setattr(RaggedLayout, "expand_edges", record_call)
    samples = Samples(SHAPES, learnable=True)
    layer = ProductConv([pyg.LEConv(C, C), pyg.LEConv(C, C)], depth=3).double()
    layer(samples.sample_signal(), samples.build_batch())
    assert len(calls) == 2


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("learnable", [False, True])
def test_higher_and_forward_mode_derivatives(name, learnable):
    samples = Samples(SHAPES, learnable)
    layer = randomize_parameters(LAYERS[name]())
    x = samples.sample_signal()
    graph = samples.build_batch()
    inputs = [x, *layer.parameters()]
    if learnable:
        inputs += [samples.graphs[0][0].edge_weight, samples.graphs[0][0].edge_attr]

    def differentiate(function):
        loss = function(x).square().sum()
        grads = torch.autograd.grad(
            loss, inputs, None, True, True, materialize_grads=True
        )
        _, tangent = torch.func.jvp(function, (x,), (x.detach().flip(0),))
        return torch.cat([z.flatten() for z in (tangent, *grads)])

    actual = differentiate(lambda z: layer(z, graph))
    products = [ProductGraph(*graphs) for graphs in samples.graphs]
    expected = differentiate(
        lambda z: torch.cat(
            [*map(layer, samples.split_signal(z), products, strict=True)]
        )
    )
    assert_same_function(actual, expected, inputs)


def test_compiles_without_a_graph_break(backend):
    torch.compiler.reset()
    layer = LAYERS["gine"]().double()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    samples = Samples(SHAPES)
    x = samples.sample_signal()
    actual = compiled(x, samples.build_batch())
    assert_same_function(actual, samples.run_separately(layer, x), [x])


def test_an_exported_program_holds_its_batch():
    samples = Samples(SHAPES)
    graph = samples.build_batch()
    model = torch.nn.Module()
    model.layer = LAYERS["gine"]().double()
    model.forward = lambda x: model.layer(x, graph)
    x = samples.sample_signal()
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("name", [*LAYERS, "generic"])
def test_layers_and_methods_on_a_device(name, device):
    layers = LAYERS | {"generic": lambda: ProductConv([pyg.GCN(C, C, 2)] * 2)}
    layer = randomize_parameters(layers[name]())
    samples = Samples(SQUARES)

    def run_step(x, factors):
        graph = ProductBatch(*factors)
        y = graph.transpose(layer(x, graph))
        y = graph.broadcast(graph.get_diagonal(y) + graph.pool(y, 0, "mean"), 1)
        grads = torch.autograd.grad(
            y.square().sum(), [x, *layer.parameters()], allow_unused=True
        )
        data = graph.to_data()
        return [y, *(z for z in grads if z is not None), data.edge_weight]

    x = samples.sample_signal()
    expected = run_step(x, samples.build_factors())
    factors = samples.build_factors()
    for batch in factors:
        batch.apply(lambda z: move_to_device(z, device), "edge_weight", "edge_attr")
        batch.to(device)
    move_to_device(layer, device)
    assert_same_values(run_step(move_to_device(x, device), factors), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_autocast_and_a_nan_in_one_sample(name, backend):
    samples = Samples(SHAPES)
    graph = samples.build_batch()
    layer = LAYERS[name]()
    x = samples.sample_signal().detach().float()
    x[:12] = math.nan
    with torch.autocast("cpu", torch.bfloat16):
        actual = layer(x, graph)[12:]
    assert_close(actual.float(), layer(x, graph)[12:], atol=0.05, rtol=0.05)


def test_a_copy_ignores_later_assignments_to_the_factors():
    samples = Samples(SHAPES)
    factors = samples.build_factors()
    graph = ProductBatch(*factors)
    factors[0].edge_weight = factors[0].edge_weight.square()
    layer = AnisotropicConv(C, C).double()
    x = samples.sample_signal()
    assert_close(layer(x, copy.deepcopy(graph)), layer(x, graph))


def test_parameters_are_read_in_each_call_and_constants_are_copied():
    samples = Samples(SHAPES)
    factors = samples.build_factors()
    factors[0].edge_weight = Parameter(factors[0].edge_weight)
    layer = AnisotropicConv(C, C).double()
    x = samples.sample_signal()
    with torch.inference_mode():
        graph = ProductBatch(*factors)
        layer(x, graph)
    for _ in range(2):
        layer(x, graph).sum().backward()
        with torch.no_grad():
            factors[0].edge_weight.square_()
    expected = layer(x, ProductBatch(*factors))
    for restored in pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph):
        assert_close(layer(x, restored), expected)
    graph = ProductBatch(*factors)
    factors[1].edge_index.fill_(10**9)
    factors[1].edge_weight.zero_()
    assert_close(layer(x, graph), expected)


@pytest.mark.parametrize("shapes", [SHAPES, [(2, 3, 4), (3, 1, 2)], [(3,), (2,)]])
def test_to_data_broadcast_and_pool(shapes):
    samples = Samples(shapes)
    graph = samples.build_batch()
    expected = Batch.from_data_list(
        [ProductGraph(*g).to_data() for g in samples.graphs]
    )
    assert_close(graph.to_data().to_dict(), expected.to_dict())
    assert_close((graph.coord, graph.batch), (expected.node_coord, expected.batch))
    x = samples.sample_signal(2)
    for axis in range(graph.num_factors):
        pooled = {"sum": [], "mean": [], "max": [], "min": []}
        copies = []
        for z, shape in zip(samples.split_signal(x), shapes, strict=True):
            grid = z.view(2, math.prod(shape[:axis]), shape[axis], -1, C)
            for reduce, name in zip(
                pooled, ["sum", "mean", "amax", "amin"], strict=True
            ):
                pooled[reduce].append(getattr(grid, name)((1, 3)))
            copies.append(grid.sum((1, 3), keepdim=True).expand_as(grid).reshape_as(z))
        for reduce, parts in pooled.items():
            assert_same_function(graph.pool(x, axis, reduce), torch.cat(parts, 1), [x])
        actual = graph.broadcast(graph.pool(x, axis), axis - graph.num_factors)
        assert_same_function(actual, torch.cat(copies, 1), [x])


def test_diagonal_and_transpose():
    samples = Samples(SQUARES)
    graph = samples.build_batch()
    x = samples.sample_signal(2)
    pairs = zip(samples.split_signal(x), SQUARES, strict=True)
    grids = [z.unflatten(1, shape) for z, shape in pairs]
    diagonals = [grid.diagonal(dim1=1, dim2=2).mT for grid in grids]
    assert_close(graph.get_diagonal(x), torch.cat(diagonals, 1))
    transposes = [grid.transpose(1, 2).flatten(1, 2) for grid in grids]
    assert_close(graph.transpose(x), torch.cat(transposes, 1))
    cubes = Samples([(2, 2, 2), (3, 3, 3)]).build_batch()
    assert cubes.get_diagonal(cubes.coord).t().tolist() == [[0, 1, 0, 1, 2]] * 3


def build_paths(*sizes, **attributes):
    graphs = [ProductGraph.grid(size).to_data() for size in sizes]
    return Batch.from_data_list(graphs).update(attributes)


PATHS = build_paths(2, 3)
GRAPH = ProductBatch(PATHS, build_paths(2, 4))
X = torch.zeros(16, C)
INVALID_CALLS = {
    r"equal numbers of graphs, but have \[2, 1\]": lambda: ProductBatch(
        PATHS, build_paths(2)
    ),
    "edge 1 → 2, from sample 0 to sample 1": lambda: ProductBatch(
        build_paths(2, 3, edge_index=torch.tensor([[0, 1], [1, 2]]))
    ),
    "out of range": lambda: ProductBatch(
        build_paths(2, 3, edge_index=torch.tensor([[0], [5]]))
    ),
    "must divide its 5 nodes": lambda: ProductBatch(
        build_paths(2, 3, ptr=torch.tensor([0, 2, 9]))
    ),
    "drop empty graphs": lambda: ProductBatch(
        build_paths(2, 3, ptr=torch.tensor([0, 0, 5]))
    ),
    "one lambda_max for each": lambda: ProductBatch(
        build_paths(2, 3, lambda_max=torch.ones(3))
    ),
    r"factors\[1\] must be a Batch": lambda: ProductBatch(PATHS, PATHS[0]),
    "the number of factors": ProductBatch,
    "above the limit": lambda: ProductBatch(*[build_paths(2**16)] * 4),
    r"sample 1 have \[3, 4\] nodes": lambda: GRAPH.get_diagonal(X),
    "transpose needs factors of equal sizes": lambda: GRAPH.transpose(X),
    "num_factors must be": lambda: ProductBatch(PATHS).transpose(X[:5]),
    "factor 1 has 6 nodes": lambda: GRAPH.broadcast(X[:5], 1),
    "axis must be at most 1": lambda: GRAPH.pool(X, 2),
    "reduce must be": lambda: GRAPH.pool(X, 0, "median"),
    "has 16 nodes": lambda: AnisotropicConv(C, C)(X[:15], GRAPH),
    "made for 3 factors": lambda: AnisotropicConv(C, C, num_factors=3)(X, GRAPH),
    "needs edge_attr": lambda: ProductConv([build_gine(), None])(X, GRAPH),
    "fibers of equal length": lambda: ProductConv(
        [AxisModule(torch.nn.GRU(C, C, batch_first=True)), None]
    )(X, GRAPH),
    "use ProductBatch": lambda: ProductGraph(PATHS, PATHS),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        INVALID_CALLS[message]()


@pytest.mark.parametrize(
    "call",
    [
        lambda: WaveletConv(C, C, num_factors=2)(X, GRAPH),
        lambda: ProductGNN(C, C, 1, layer="wavelet")(X, GRAPH),
        lambda: WaveletBasis.from_product(GRAPH),
        lambda: ProductPool(GRAPH, [2, 2]),
        lambda: MatrixCompletion(GRAPH),
        lambda: ProductGraph(GRAPH, PATHS[0]),
    ],
)
def test_other_consumers_reject_a_batch(call):
    with pytest.raises((TypeError, ValueError), match=r"ProductBatch|a WaveletBasis"):
        call()
