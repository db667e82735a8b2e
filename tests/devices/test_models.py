"""Each layer and model computes on another device what it does on the CPU."""

import io

import pytest
import torch
from torch_geometric.data import Batch

from tests.networks import (
    ALL_MODELS,
    MODELS,
    assert_same_values,
    build_model,
    compute_gradients,
    move_to_device,
    sample_signal,
)
from tests.oracles import call_on_edges
from torch_geometric_product import Factor, ProductGraph, WaveletBasis
from torch_geometric_product.models import MatrixCompletion, WaveletNodeClassifier
from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.transforms import MMFWavelets

pytestmark = pytest.mark.devices("cuda", "mps")


def run_step(model, x):
    return [model(x), *compute_gradients(model, x)]


def save_and_load(module, map_location):
    """``torch.load(map_location=...)`` of a saved module, for a simulated device."""

    def move_storage(storage, _):
        data = torch.empty(0, dtype=torch.uint8).set_(storage)
        return data.to(map_location).untyped_storage()

    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, map_location=move_storage, weights_only=False)


@pytest.mark.parametrize("name", ALL_MODELS)
def test_model_moves_to_the_device_and_back(name, device):
    model = build_model(name)
    x = sample_signal(2)
    expected = run_step(model, x)  # fills the caches on the CPU
    x = move_to_device(x, device)
    actual = run_step(move_to_device(model, device), x)
    assert {value.device for value in actual} == {device}
    assert_same_values(actual, expected)
    assert_same_values(run_step(model.cpu(), x.cpu()), expected)


@pytest.mark.parametrize("name", MODELS)
def test_second_and_forward_mode_derivatives(name, device):
    def compute_derivatives(model, x):
        y = model(x.requires_grad_())
        (grad_x,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        second = torch.autograd.grad(grad_x.square().sum(), model.parameters())
        _, tangent = torch.func.jvp(model, (x,), (x.detach().flip(0),))
        return tangent, second

    model = build_model(name)
    x = sample_signal(2)
    expected = compute_derivatives(model, x.clone())
    actual = compute_derivatives(
        move_to_device(model, device), move_to_device(x, device)
    )
    assert_same_values(actual[0], expected[0])
    assert_same_values(actual[1], expected[1])


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("name", ALL_MODELS)
def test_model_loads_with_map_location(name, device):
    model = build_model(name)
    x = sample_signal(2)
    expected = model(x)
    loaded = save_and_load(model, device)
    assert_same_values(loaded(x.to(device)), expected)
    assert_same_values(save_and_load(loaded, "cpu")(x), expected)
    assert_same_values(loaded.cpu()(x), expected)


@pytest.mark.devices("cuda")
def test_factor_of_a_leaf_tensor_loads_with_map_location(device):
    factor = Factor(torch.rand(4, 4, requires_grad=True)).to(device)
    assert save_and_load(factor, "cpu").device.type == "cpu"


@pytest.mark.parametrize(("graph_count", "node_count"), [(8, 20), (1, 4200)])
def test_sparse_wavelet_basis(graph_count, node_count, device):
    data = ProductGraph(Factor.cycle(node_count)).to_data()
    data = MMFWavelets(entries_per_node=8)(data)
    basis = WaveletBasis.from_data(Batch.from_data_list([data] * graph_count))
    x = torch.randn(basis.num_nodes, 2)
    expected = basis.analyze(x)
    assert_same_values(basis.to(device).analyze(x.to(device)), expected)


def test_edge_index_call_checks_symmetry_at_degree_3(device):
    conv = AnisotropicConv(2, 2, 3)
    data = ProductGraph.grid(4, 5).to_data()
    data.x = torch.randn(20, 2)
    expected = call_on_edges(conv, data.x, data)
    data.to(device)
    assert_same_values(call_on_edges(conv.to(device), data.x, data), expected)


def test_node_classifier_takes_sparse_features(device):
    model = WaveletNodeClassifier(3, 4, 1, 2).eval()
    basis = WaveletBasis.from_product(ProductGraph.grid(9))
    x = torch.rand(9, 3)
    expected = model(x, basis)
    model.to(device)
    basis.to(device)
    x = x.to_sparse().to(device)
    assert_same_values(model(x, basis), expected)
    assert model.train()(x, basis).isfinite().all()


def test_matrix_completion_loss_has_gradients(device):
    model = MatrixCompletion(ProductGraph.grid(6, 5), rank=2).to(device)
    known = torch.ones(6, 5).triu().nonzero().t().to(device)
    rating = torch.randint(1, 6, (known.size(1),)).to(device)
    gradients = torch.autograd.grad(model.loss(known, rating), model.parameters())
    assert all(gradient.isfinite().all() for gradient in gradients)
