"""What a graph caches in its first call holds in every mode of a later call."""

import copy

import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close
from torch_geometric.nn import TransformerConv

from tests.networks import Model
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.nn import AnisotropicConv, ProductConv

STAR = torch.tensor([[0, 0, 0, 0], [1, 2, 3, 4]])


def build_isotropic_subgraph(weight):
    graph = ProductGraph(Factor(STAR, weight), Factor.path(3))
    mask = torch.arange(15).view(5, 3) != 4
    return AnisotropicConv(2, 2, isotropic=True), graph.subgraph(mask)


def build_dense_attention():
    with torch.no_grad():
        graph = ProductGraph(torch.rand(64, 64), Factor.path(3))
    return ProductConv([TransformerConv(2, 2), None]), graph


CASES = {
    "subgraph": lambda: build_isotropic_subgraph(torch.rand(4)),
    "learnable_subgraph": lambda: build_isotropic_subgraph(Parameter(torch.rand(4))),
    "dilation": lambda: (AnisotropicConv(2, 2, dilation=2), ProductGraph.grid(5, 3)),
    "dense_attention": build_dense_attention,
}


def run_in_inference_mode(model, x):
    with torch.inference_mode():
        return model(x)


def run_exported(model, x):
    wrapper = torch.nn.Sequential(model)  # torch.export reserves the name graph
    return torch.export.export(wrapper, (x,)).module()(x)


MODES = {
    "inference": run_in_inference_mode,
    "export": run_exported,
    "func": lambda model, x: torch.func.vjp(model, x)[0],
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_training_follows_a_first_call_in_another_mode(name, mode):
    model = Model(*CASES[name]()).double()
    reference = copy.deepcopy(model)
    x = torch.randn(2, *model.graph.shape, 2, dtype=torch.float64)
    assert_close(MODES[mode](model, x), reference(x))
    actual, expected = (
        torch.autograd.grad(m(x).square().sum(), list(m.parameters()))
        for m in (model, reference)
    )
    assert_close(actual, expected)


def test_factor_is_created_inside_func_grad():
    conv = AnisotropicConv(1, 1, 1, 1, normalization="adjacency")
    weight = torch.rand(4, requires_grad=True)

    def compute_loss(weight):
        return conv(torch.ones(5, 1), ProductGraph(Factor(STAR, weight))).sum()

    (expected,) = torch.autograd.grad(compute_loss(weight), weight)
    assert_close(torch.func.grad(compute_loss)(weight), expected)


def test_copy_of_a_graph_keeps_what_the_user_registered():
    graph = ProductGraph.grid(2, 3)
    graph.encoder = torch.nn.Linear(1, 1)
    graph._scale = Parameter(torch.ones(1))
    expected = {"encoder.weight", "encoder.bias", "_scale"}
    assert set(copy.deepcopy(graph).state_dict()) == expected


def test_sparse_parameter_with_other_entries_raises():
    factor = Factor(Parameter(torch.ones(2).diag(1).to_sparse()))
    factor.load_state_dict(
        {"weight": torch.eye(3).index_fill(0, STAR[0], 0).to_sparse()}
    )
    with pytest.raises(ValueError, match="other entries"):
        factor.edges()
