import networkx as nx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.datasets import KarateClub
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINEConv

from tests.wavelets.graphs import get_fitted_graph, to_data
from torch_geometric_product import WaveletBasis
from torch_geometric_product.models import WaveletGraphClassifier, WaveletNodeClassifier
from torch_geometric_product.transforms import MMFWavelets


def train_model(model, loss, steps=60):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    assert all(parameter.grad is not None for parameter in model.parameters())
    model.eval()


def test_labels_spread_through_the_wavelets_alone():
    data = MMFWavelets()(KarateClub()[0])  # one label a class, and one-hot features

    def compute_accuracy(basis):
        model, mask = WaveletNodeClassifier(34, 32, 1, 4), data.train_mask
        train_model(
            model, lambda: F.cross_entropy(model(data.x, basis)[mask], data.y[mask])
        )
        return (model(data.x, basis).argmax(1) == data.y).float().mean()

    assert compute_accuracy(WaveletBasis.from_data(data)) > 0.7
    assert compute_accuracy(WaveletBasis.identity(34)) < 0.55


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_features_give_the_dense_result(layout):
    basis = WaveletBasis.from_data(MMFWavelets()(KarateClub()[0]))
    x, model = torch.randn(34, 9).relu(), WaveletNodeClassifier(9, 8, 1, 3).eval()
    x[[0, 33]] = 0
    assert_close(model(x.to_sparse(layout=layout), basis), model(x, basis))
    with pytest.raises(ValueError, match="x has 8 channels"):
        model(x[:, 1:].to_sparse(layout=layout), basis)


def test_distinguishes_graphs_alone_and_in_a_batch():
    kinds = nx.cycle_graph, nx.wheel_graph
    graphs = [MMFWavelets()(to_data(kind(n))) for n in range(8, 20) for kind in kinds]
    model, y = WaveletGraphClassifier(1, 16, 2, 2), torch.arange(24) % 2

    def predict(part):
        batch = Batch.from_data_list(part)
        x = torch.ones(batch.num_nodes, 1)
        return model(x, WaveletBasis.from_data(batch), batch.batch)

    train_model(model, lambda: F.cross_entropy(predict(graphs[::3]), y[::3]), 120)
    assert predict(graphs).argmax(1).tolist() == y.tolist()
    assert_close(predict(graphs[5:6]), predict(graphs)[5:6], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [WaveletNodeClassifier, WaveletGraphClassifier])
def test_every_layer_has_a_local_conv_that_reads_edge_features(kind):
    data = MMFWavelets()(KarateClub()[0])
    model = kind(
        34, 8, 2, 3, local_conv=lambda i, o: GINEConv(torch.nn.Linear(i, o), edge_dim=2)
    )
    bonds = torch.randn(data.num_edges, 2, requires_grad=True)
    out = model(
        data.x,
        WaveletBasis.from_data(data),
        edge_index=data.edge_index,
        edge_attr=bonds,
    )
    out.square().sum().backward()
    assert bonds.grad.any()
    assert all(conv.local_conv.lin.weight.grad.any() for conv in model.convs)
    assert all(conv.filter_weight.grad.any() for conv in model.convs)


def build_gine(in_channels, out_channels):
    return GINEConv(torch.nn.Linear(in_channels, out_channels), edge_dim=2)


class ModelWithBasis(torch.nn.Module):
    def __init__(self, model, basis, **constants):
        super().__init__()
        self.model = model
        self.basis = basis
        self.constants = constants

    def forward(self, inputs):
        return self.model(**inputs, **self.constants, basis=self.basis)


@pytest.mark.parametrize(
    ("kind", "options", "constants"),
    [
        (WaveletNodeClassifier, {}, {}),
        (WaveletGraphClassifier, {"aggr": "mean"}, {"batch_size": 2}),
        (WaveletGraphClassifier, {}, {}),
    ],
)
def test_onnx_takes_each_input(kind, options, constants):
    data = Batch.from_data_list([get_fitted_graph(9), get_fitted_graph(5)])
    model = kind(3, 4, 1, 2, local_conv=build_gine, **options)
    model = ModelWithBasis(model, WaveletBasis.from_data(data), **constants).eval()

    def draw_inputs(batch):
        inputs = {
            "x": torch.randn(14, 3),
            "edge_index": torch.randint(14, (2, 20)),
            "edge_attr": torch.randn(20, 2),
        }
        return inputs | ({"batch": batch} if kind is WaveletGraphClassifier else {})

    program = torch.onnx.export(model, (), kwargs={"inputs": draw_inputs(data.batch)})
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    inputs = draw_inputs(data.batch.flip(0))
    pairs = zip(session.get_inputs(), inputs.values(), strict=True)
    (y,) = session.run(None, {key.name: value.numpy() for key, value in pairs})
    assert_close(torch.from_numpy(y), model(inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_only_the_mean_ignores_a_copy_of_the_graph(aggr):
    data, x = get_fitted_graph(9), torch.randn(9, 3)
    model = WaveletGraphClassifier(3, 8, 1, 2, aggr=aggr).eval()
    once = model(x, WaveletBasis.from_data(data))
    twice = model(
        x.repeat(2, 1), WaveletBasis.from_data(Batch.from_data_list([data] * 2))
    )
    assert torch.allclose(once, twice, atol=1e-5) == (aggr == "mean")


def test_trains_on_mini_batches_of_clusters():
    """The labels are local, and the features show them only on average."""
    graph = nx.planted_partition_graph(8, 25, 0.3, 0.003, seed=0)
    data = to_data(graph)
    data.y = torch.arange(200) // 25 % 2
    data.x = data.y[:, None] + torch.randn(200, 1)
    clusters = [
        MMFWavelets()(data.subgraph(torch.tensor(sorted(nodes))))
        for nodes in nx.community.louvain_communities(graph, seed=0)
    ]
    loader = DataLoader(clusters, batch_size=4, shuffle=True)
    model = WaveletNodeClassifier(1, 16, 1, 2, dropout=0.0)

    def compute_loss():
        batch = next(iter(loader))
        return F.cross_entropy(model(batch.x, WaveletBasis.from_data(batch)), batch.y)

    train_model(model, compute_loss, 100)
    batch = Batch.from_data_list(clusters)
    predicted = model(batch.x, WaveletBasis.from_data(batch)).argmax(1)
    assert (predicted == batch.y).float().mean() > 0.9  # each x alone gives 0.69


def test_models_raise_on_invalid_input():
    model, basis = WaveletGraphClassifier(3, 8, 1, 2), WaveletBasis.identity(5)
    with pytest.raises(ValueError, match="each of x's 5 nodes"):
        model(torch.ones(5, 3), basis, torch.zeros(4).long())
    with pytest.raises(ValueError, match="join graphs"):
        model(torch.ones(2, 5, 3), basis)
    with pytest.raises(ValueError, match="above the limit"):
        WaveletNodeClassifier(10**7, 10**7, 1, 2)
