"""Graphs, transforms and fits accept input on another device."""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch

from torch_geometric_product import (
    Factor,
    ProductGraph,
    WaveletBasis,
    factorize,
    fit_mmf,
)
from torch_geometric_product.transforms import (
    AddWaveletPE,
    CartesianFactorize,
    MMFWavelets,
)

pytestmark = pytest.mark.devices("cuda", "mps")

TRANSFORMS = {
    "factorize": CartesianFactorize,
    "factorize_like": lambda: CartesianFactorize(like=[None, Factor.path(3)]),
    "factorize_approximate": lambda: CartesianFactorize(approximate=True),
    "wavelets": MMFWavelets,
    "paper_wavelets": lambda: MMFWavelets("diffusion", steps=2, progress=False),
    "encoding": lambda: AddWaveletPE(3, progress=False),
}


def build_data():
    """A weighted product with positions, and without coordinates."""
    upper = torch.tensor([1.0, 2.0, 0.5, 3.0]).diag(1)
    data = ProductGraph(upper + upper.t(), Factor.path(3)).to_data()
    data.pos = data.node_coord.float()
    del data.node_coord
    return data


def assert_same_data(actual, expected, device):
    assert set(actual.keys()) == set(expected.keys())
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert actual[key].device == device, key
            assert_close(actual[key].cpu(), value)
        else:
            assert actual[key] == value


@pytest.mark.parametrize("is_batch", [False, True], ids=["data", "batch"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_returns_its_result_on_the_device(name, is_batch, device):
    transform = TRANSFORMS[name]()
    data = build_data()
    if is_batch:
        data = Batch.from_data_list([data, data])
    actual = transform(data.clone().to(device))
    assert_same_data(actual, transform(data), device)


@pytest.mark.parametrize(
    "build_graph",
    [
        pytest.param(factorize, id="factorize"),
        pytest.param(lambda data: factorize(data, approximate=True), id="approximate"),
        pytest.param(
            lambda data: ProductGraph.from_data(CartesianFactorize()(data)),
            id="from_data",
        ),
        pytest.param(lambda data: ProductGraph(data, data), id="factors"),
        pytest.param(lambda data: factorize(data).regroup([0, 1]), id="regroup"),
        pytest.param(lambda data: factorize(data).orient(0), id="orient"),
    ],
)
def test_graph_is_built_on_the_device_of_its_input(build_graph, device):
    actual = build_graph(build_data().to(device)).to_data()
    assert_same_data(actual, build_graph(build_data()).to_data(), device)


def test_basis_is_read_from_a_weighted_graph(device):
    data = MMFWavelets()(build_data())
    expected = WaveletBasis.from_data(data).frequency
    assert_close(WaveletBasis.from_data(data.to(device)).frequency, expected.to(device))


def test_basis_is_fitted_to_a_product(device):
    graph = factorize(build_data())
    x = torch.randn(graph.num_nodes, 2)
    expected = WaveletBasis.from_product(graph).analyze(x)
    basis = WaveletBasis.from_product(graph.to(device)).to(device)
    assert_close(basis.analyze(x.to(device)).cpu(), expected)


@pytest.mark.parametrize(
    "graph",
    [
        pytest.param(np.array([[0, 0.5], [0.5, 0]]), id="numpy"),
        pytest.param(scipy.sparse.csr_array([[0, 0.5], [0.5, 0]]), id="scipy"),
        pytest.param(nx.Graph([(0, 1, {"weight": 0.5})]), id="networkx"),
    ],
)
def test_float32_factor_of_float64_weights_moves(graph, device):
    weight = Factor(graph).float().to(device).edge_weight
    assert weight.device == device
    assert weight.tolist() == [0.5, 0.5]


def test_lambda_max_is_read_from_a_tensor(device):
    data = build_data()
    data.lambda_max = torch.tensor(1.5)
    assert Factor(data.to(device)).lambda_max == 1.5


def test_multigraph_with_edge_features_is_read(device):
    edge_index = Factor.cycle(5).edge_index.repeat(1, 2)
    factor = Factor(edge_index, edge_attr=torch.ones(20, 2))
    data = ProductGraph(Factor.path(3), factor).to_data()
    graph = ProductGraph.from_data(data.to(device))
    assert graph.shape == (3, 5)
    assert graph[1].num_edges == 20


@pytest.mark.parametrize("first_cell", [9, 891])
def test_subgraph_is_created(first_cell, device):
    mask = torch.arange(900).view(30, 30) >= first_cell
    expected = ProductGraph.grid(30, 30).subgraph(mask).to_data()
    actual = ProductGraph.grid(30, 30).to(device).subgraph(mask).to_data()
    assert_same_data(actual, expected, device)


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo], ids=str)
def test_matrix_is_factorized(layout, device):
    matrix = torch.eye(12) + 0.1
    if layout == torch.sparse_coo:
        matrix = matrix.to_sparse()
    assert_close(fit_mmf(matrix.to(device)).diagonal, fit_mmf(matrix).diagonal)


def test_mmf_applies_to_a_signal(device):
    mmf = fit_mmf(torch.eye(12) + 0.1)
    x = torch.randn(12, 2)
    for function in (mmf.analyze, mmf.synthesize, mmf.solve, mmf.__matmul__):
        assert_close(function(x.to(device)), function(x).to(device))
