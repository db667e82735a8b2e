"""Each layer in a model that holds its graph, for the tests that all layers share."""

import torch
from hypothesis import strategies as st
from torch.nn import Buffer
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.data import Batch

from tests.oracles import randomize_parameters, sample_graph
from torch_geometric_product import (
    AdaptiveFactor,
    Factor,
    ProductBatch,
    ProductGraph,
    WaveletBasis,
    use_backend,
)
from torch_geometric_product.models import (
    MatrixCompletion,
    ProductForecaster,
    ProductGNN,
    WaveletGraphClassifier,
    WaveletNodeClassifier,
)
from torch_geometric_product.nn import (
    AnisotropicConv,
    AxisModule,
    ProductConv,
    ProductPool,
    WaveletConv,
)
from torch_geometric_product.transforms import MMFWavelets

SHAPE = (5, 3)
NODES = 15
CHANNELS = 4
C = CHANNELS


class Model(torch.nn.Module):
    def __init__(self, conv, graph):
        super().__init__()
        self.conv = randomize_parameters(conv)
        self.graph = graph

    def forward(self, x):
        return self.conv(x, self.graph)


class PooledConv(torch.nn.Module):
    def __init__(self, graph, clusters):
        super().__init__()
        self.conv = AnisotropicConv(C, 6, 1)
        self.pool = ProductPool(graph, clusters)

    def forward(self, x, _):
        return self.pool.unpool(self.conv(self.pool(x), self.pool.graph))


class FlatForecaster(torch.nn.Module):
    def __init__(self):
        super().__init__()
        options = {"hidden_channels": 2, "num_layers": 1, "calendar": [4]}
        options |= {"graph": sample_product()[1], "learned_rank": 2, "season_rank": 2}
        self.model = ProductForecaster(3, 5, 2, C, **options)

    def forward(self, x, _):
        history = x.unflatten(-2, SHAPE).unsqueeze(0).flatten(0, -4)
        time = torch.ones_like(history[:, 0, 0, 0], dtype=torch.long)
        mask = torch.arange(5, device=x.device).view(1, 5, 1, 1) != 2
        return self.model(history, time, mask).reshape(*x.shape[:-2], 6, C)


class EdgeIndexCall(torch.nn.Module):
    """Calls a layer with the edges of a built product, plus those of ``off_axis``."""

    def __init__(self, conv, off_axis=()):
        super().__init__()
        data = sample_product().to_data()
        off_axis_index = torch.tensor(off_axis, dtype=torch.long).view(-1, 2).t()
        weights = [data.edge_weight, data.edge_weight.new_ones(len(off_axis))]
        self.conv = conv
        self.edge_index = Buffer(torch.cat([data.edge_index, off_axis_index], 1))
        self.edge_weight = Buffer(torch.cat(weights))
        self.node_coord = Buffer(data.node_coord)

    def forward(self, x, _):
        return self.conv(x, self.edge_index, self.edge_weight, self.node_coord)


class ProductBatchCall(torch.nn.Module):
    """Calls a layer on the products of shapes (3, 3) and (2, 3)."""

    def __init__(self, conv):
        super().__init__()
        self.conv = conv
        self.first_ptr = Buffer(torch.tensor([0, 3, 5]))
        self.second_ptr = Buffer(torch.tensor([0, 3, 6]))
        self.edge_index = Buffer(torch.tensor([[3, 0, 1, 2, 2], [4, 1, 2, 1, 2]]))
        self.edge_weight = torch.nn.Parameter(torch.ones(5))
        self.edge_attr = Buffer(torch.randn(5, C))

    def forward(self, x, _):
        edges = {"edge_index": self.edge_index, "edge_attr": self.edge_attr}
        weight = self.edge_weight.exp()
        first = Batch(ptr=self.first_ptr, num_nodes=5, edge_weight=weight, **edges)
        second = Batch(ptr=self.second_ptr, num_nodes=6, **edges)
        return self.conv(x, ProductBatch(first, second))


class GridCall(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, graph):
        return self.conv(x.unflatten(-2, SHAPE), graph).flatten(-3, -2)


class FlatCompletion(torch.nn.Module):
    """Takes four values of x as ratings, and predicts a rating for each node."""

    def __init__(self):
        super().__init__()
        self.model = MatrixCompletion(sample_product(), 2, 2, dropout=0.0)
        self.known = Buffer(torch.tensor([[0, 0, 2, 4], [1, 2, 1, 0]]))
        self.queries = Buffer(torch.ones(SHAPE).nonzero().t())

    def forward(self, x, _):
        predictions = self.model(self.known, x.flatten()[:4], self.queries)
        return x * predictions.unsqueeze(-1)


class FlatGraphClassifier(torch.nn.Module):
    """Classifies the first sample of x as two graphs."""

    def __init__(self):
        super().__init__()
        self.model = WaveletGraphClassifier(C, 4, 1, C)
        self.batch = Buffer(torch.arange(NODES) // 9)

    def forward(self, x, basis):
        nodes = x.reshape(-1, NODES, C)[0]
        return x * self.model(nodes, basis, self.batch, 2).index_select(0, self.batch)


def sample_batch_basis():
    graphs = [sample_graph(size).to_data() for size in (9, 6)]
    batch = Batch.from_data_list([MMFWavelets()(graph) for graph in graphs])
    return WaveletBasis.from_data(batch)


def sample_permuted_product():
    coord = torch.ones(SHAPE).nonzero()[torch.randperm(NODES)]
    return ProductGraph(*sample_product().factors, coord=coord)


def sample_subgraph(**options):
    return sample_product(**options).subgraph(torch.arange(NODES).view(SHAPE) % 4 > 0)


def sample_product(**options):
    return sample_graph(*SHAPE, **options)


def build_gin():
    return pyg.GINConv(torch.nn.Linear(C, C), train_eps=True)


def build_attention_layer():
    gine = pyg.GINEConv(torch.nn.Linear(C, 6), edge_dim=2)
    first = [pyg.GATConv(C, 2, heads=2, edge_dim=2), gine]
    second = [pyg.SAGEConv(C, C, "max"), pyg.TransformerConv(C, 3, 2, edge_dim=2)]
    return ProductConv([first, second], depth=2, act="tanh")


MODELS = {
    "anisotropic": lambda: Model(
        AnisotropicConv(C, 6, [2, 1], bidirectional=[False, True]), sample_product()
    ),
    "high_degree": lambda: Model(
        AnisotropicConv(C, 2, [4, 0]), sample_product(directed=False)
    ),
    "anisotropic_learnable": lambda: Model(
        AnisotropicConv(C, 6), sample_product(learnable=True)
    ),
    "dense_learnable": lambda: Model(
        AnisotropicConv(C, 6, normalization=["sym", "adjacency"]),
        ProductGraph(torch.nn.Parameter(torch.rand(5, 5) + 0.1), AdaptiveFactor(3, 2)),
    ),
    "dilated_low_rank": lambda: Model(
        AnisotropicConv(C, 6, dilation=2, normalization=["sym", "adjacency"]),
        ProductGraph(
            Factor.path(5, directed=True), AdaptiveFactor(3, 2, low_rank=True)
        ),
    ),
    "isotropic": lambda: Model(AnisotropicConv(C, 6, isotropic=True), sample_product()),
    "product": lambda: Model(
        ProductConv([pyg.GCNConv(C, C), build_gin()], "tree", act="tanh"),
        sample_product(),
    ),
    "product_learnable": lambda: Model(
        ProductConv([pyg.ChebConv(C, 6, 3), pyg.GraphConv(C, 6)]),
        sample_product(learnable=True),
    ),
    "generic_convs": lambda: Model(
        ProductConv([pyg.LEConv(C, C), pyg.CGConv(C)]), sample_product()
    ),
    "fused_attention": lambda: Model(build_attention_layer(), sample_product(attr=2)),
    "axis_module": lambda: Model(
        ProductConv([AxisModule(torch.nn.Conv1d(C, 6, 3, padding=1), True), None]),
        sample_product(),
    ),
    "product_pool": lambda: Model(
        PooledConv(
            ProductGraph(Factor.path(5, True), sample_product()[1]), [2, [1, 0, 1]]
        ),
        None,
    ),
    "product_forecaster": lambda: Model(FlatForecaster(), None),
    "wavelet": lambda: Model(
        WaveletConv(C, 6),
        WaveletBasis.from_data(MMFWavelets()(sample_product().to_data())),
    ),
    "wavelet_product": lambda: Model(
        WaveletConv(C, 6, num_factors=2), WaveletBasis.from_product(sample_product())
    ),
}


# The other calling forms and the models. Some read values on the host or mix samples,
# so they are held only to the contracts that do not exclude that.
ALL_MODELS = MODELS | {
    "coord": lambda: Model(AnisotropicConv(C, 6), sample_permuted_product()),
    "any_length": lambda: Model(
        GridCall(AnisotropicConv(C, 6)),
        ProductGraph(Factor.path(None, directed=True), sample_product()[1]),
    ),
    "subgraph": lambda: Model(
        GridCall(AnisotropicConv(C, 6)), sample_subgraph(learnable=True)
    ),
    "subgraph_convs": lambda: Model(
        GridCall(ProductConv([pyg.GCNConv(C, 6), pyg.GATConv(C, 6)])), sample_subgraph()
    ),
    "edge_index": lambda: Model(EdgeIndexCall(AnisotropicConv(C, 6)), None),
    "edge_index_convs": lambda: Model(
        EdgeIndexCall(ProductConv([pyg.GCNConv(C, 6), pyg.GATConv(C, 6)])), None
    ),
    "product_batch": lambda: Model(
        ProductBatchCall(
            ProductConv([pyg.GCNConv(C, 6), pyg.GINEConv(torch.nn.Linear(C, 6))])
        ),
        None,
    ),
    "off_axis": lambda: Model(
        EdgeIndexCall(AnisotropicConv(C, 6, off_axis=True), [(0, 4), (8, 3)]), None
    ),
    "attention": lambda: Model(
        ProductConv([pyg.GATv2Conv(C, 6), pyg.TransformerConv(C, 6)]), sample_product()
    ),
    "recurrent": lambda: Model(
        ProductConv(
            [
                AxisModule(torch.nn.RNN(C, C, batch_first=True)),
                pyg.SAGEConv(C, C, "max"),
            ]
        ),
        sample_product(),
    ),
    "learnable_pool": lambda: Model(
        PooledConv(sample_product(learnable=True), [[0, 1, 0, 2, 2], None]), None
    ),
    "wavelet_diagonal": lambda: Model(
        WaveletConv(C, 6, "diagonal", NODES), sample_batch_basis()
    ),
    "product_gnn": lambda: Model(ProductGNN(C, 4, 1, 6), sample_product()),
    "product_gnn_tree": lambda: Model(
        ProductGNN(C, 4, 1, 6, layer="tree"), sample_product()
    ),
    "matrix_completion": lambda: Model(FlatCompletion(), None),
    "node_classifier": lambda: Model(
        WaveletNodeClassifier(C, 4, 2, 6, dropout=0.0), sample_batch_basis()
    ),
    "graph_classifier": lambda: Model(FlatGraphClassifier(), sample_batch_basis()),
}


def build_model(name):
    torch.manual_seed(0)
    with use_backend(None):  # or an interpreted kernel would fit the wavelets
        return ALL_MODELS[name]().double()


def move_to_device(value, device):
    """Move a module or a signal, in the widest dtype that the device supports."""
    if device.type == "mps":
        value = value.float()
    return value.to(device)


def sample_signal(batch):
    return torch.randn(batch, NODES, CHANNELS, dtype=torch.float64)


def compute_gradients(model, x):
    return list(torch.autograd.grad(model(x).square().sum(), list(model.parameters())))


def assert_same_values(actual, expected):
    """Compare tensors, or lists of them, to the precision of ``actual``."""
    if isinstance(actual, torch.Tensor):
        actual = [actual]
        expected = [expected]
    assert [value.shape for value in actual] == [value.shape for value in expected]
    actual = torch.cat([value.flatten().cpu() for value in actual])
    expected = torch.cat([value.flatten().cpu() for value in expected])
    tolerance = (
        1000 * torch.finfo(actual.dtype).eps * float(expected.detach().abs().max())
    )
    assert_close(actual, expected, rtol=0, atol=tolerance, check_dtype=False)


@st.composite
def draw_layer(draw):
    """A product's shape, whether it is directed, and options for AnisotropicConv."""
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    isotropic = draw(st.booleans())
    directed = draw(st.booleans())
    normalization = draw(st.sampled_from(["sym", "rw", None]))
    each = {"min_size": 1 if isotropic else len(shape)}
    each["max_size"] = each["min_size"]
    degree = draw(st.lists(st.integers(0, 4), **each))
    stable = [normalization and (k <= 2 or not directed) for k in degree]
    options = {
        "degree": degree,
        "num_factors": len(shape),
        "terms": draw(st.sampled_from(["full", "total"])),
        "basis": [
            draw(st.sampled_from(["monomial", None])) if s else "monomial"
            for s in stable
        ],
        "normalization": normalization,
        "bidirectional": draw(st.lists(st.booleans(), **each)),
        "isotropic": isotropic,
        "bias": draw(st.booleans()),
    }
    return shape, directed, options
