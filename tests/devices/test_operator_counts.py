"""The launches and host synchronizations of one training step, after the first."""

import collections

import pytest
import torch
from torch_geometric import nn as pyg

from tests.devices.simulation import record_operators
from tests.networks import ALL_MODELS, assert_same_values, build_model, sample_signal
from tests.oracles import call_on_edges
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.nn import AnisotropicConv, ProductConv

pytestmark = pytest.mark.simulated_device

NODE_COUNT = 400  # too many for a dense matrix

# The models that synchronize. GATConv does so once itself, to remove self loops.
MAX_SYNCHRONIZATION_COUNTS = {
    "attention": 1,
    "subgraph_convs": 1,
    "edge_index": 2,
    "off_axis": 2,
    "edge_index_convs": 4,
    "matrix_completion": 8,
    "product_batch": 11,  # all in its constructor
}


def sample_sparse_factor(learnable=False):
    edge_index = torch.randperm(NODE_COUNT)[Factor.cycle(NODE_COUNT).edge_index]
    weight = torch.rand(edge_index.size(1)) + 0.5
    if learnable:
        weight = torch.nn.Parameter(weight)
    return Factor(edge_index, weight, NODE_COUNT)


def build_gcn():
    return ProductConv([pyg.GCNConv(4, 4), pyg.GCNConv(4, 4)])


def build_anisotropic():
    return AnisotropicConv(4, 4)


def record_step(module, call):
    """Return the log, and the output followed by the gradients."""
    parameters = list(module.parameters())
    y = call()
    grad_output = torch.ones_like(y)
    torch.autograd.grad(y, parameters, grad_output)  # fills the caches
    with record_operators() as log:
        y = call()
        gradients = torch.autograd.grad(y, parameters, grad_output)
    return log, [y, *gradients]


def record_layer_step(conv, graph, x):
    modules = torch.nn.ModuleList([conv, graph])
    return record_step(modules, lambda: conv(x, graph))


def summarize_entries(entries):
    counts = collections.Counter(entries)
    return "\n".join(f"{count} × {entry}" for entry, count in counts.items())


@pytest.mark.parametrize("name", ALL_MODELS)
def test_synchronization_count(name, device):
    model = build_model(name).float().to(device)
    x = sample_signal(2).float().to(device)
    log, _ = record_step(model, lambda: model(x))
    max_count = MAX_SYNCHRONIZATION_COUNTS.get(name, 0)
    assert len(log.synchronizations) <= max_count, summarize_entries(
        log.synchronizations
    )


@pytest.mark.parametrize(
    ("build_conv", "build_factor", "max_launch_count"),
    [
        pytest.param(build_anisotropic, lambda: torch.rand(20, 20), 26, id="dense"),
        pytest.param(
            build_anisotropic, lambda: Factor.path(NODE_COUNT), 33, id="banded"
        ),
        pytest.param(build_anisotropic, sample_sparse_factor, 49, id="csr"),
        pytest.param(
            build_anisotropic,
            lambda: sample_sparse_factor(learnable=True),
            103,
            id="learnable_csr",
        ),
        pytest.param(build_gcn, sample_sparse_factor, 38, id="gcn"),
    ],
)
def test_shared_graph_call(build_conv, build_factor, max_launch_count, device):
    conv = build_conv()
    graph = ProductGraph(build_factor(), Factor.path(6))
    x = torch.randn(2, *graph.shape, 4)
    _, expected = record_layer_step(conv, graph, x)
    log, actual = record_layer_step(conv.to(device), graph.to(device), x.to(device))
    assert_same_values(actual, expected)
    assert log.synchronizations == []
    if device.type == "cuda":
        assert len(log.launches) <= max_launch_count, summarize_entries(log.launches)


def test_edge_index_call(device):
    def record_call(conv, data):
        return record_step(conv, lambda: call_on_edges(conv, data.x, data))

    conv = build_anisotropic()
    data = ProductGraph(sample_sparse_factor(), Factor.path(6)).to_data()
    data.x = torch.randn(data.num_nodes, 4)
    _, expected = record_call(conv, data)
    log, actual = record_call(conv.to(device), data.to(device))
    assert_same_values(actual, expected)
    assert len(log.synchronizations) <= 2, summarize_entries(log.synchronizations)
    if device.type == "cuda":
        assert len(log.launches) <= 72, summarize_entries(log.launches)


def test_moving_a_graph_to_its_own_device_keeps_its_cache(device):
    conv = build_gcn().to(device)
    graph = ProductGraph(Factor.path(6), sample_sparse_factor()).to(device)
    x = torch.randn(*graph.shape, 4).to(device)
    expected, _ = record_step(conv, lambda: conv(x, graph))
    actual, _ = record_step(conv, lambda: conv(x, graph.to(x.device)))
    assert actual.synchronizations == []
    assert len(actual.launches) == len(expected.launches)
