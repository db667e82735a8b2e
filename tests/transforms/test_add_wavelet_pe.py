import networkx as nx
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.transforms import AddLaplacianEigenvectorPE
from torch_geometric.utils import get_laplacian, to_dense_adj

from tests.wavelets.graphs import (
    build_random_graph,
    compute_laplacian,
    multiply_stages,
    to_data,
)
from torch_geometric_product.mmf import config
from torch_geometric_product.transforms import AddWaveletPE, MMFWavelets


@pytest.mark.parametrize(("normalization", "entries"), [("sym", 13), (None, 9)])
def test_columns_are_the_smoothest_wavelets(normalization, entries):
    options = {"normalization": normalization, "entries_per_node": entries}
    graph = to_data(nx.disjoint_union(nx.path_graph(17), nx.wheel_graph(9)), True)
    data = MMFWavelets(**options)(graph)
    order = data.wavelet_frequency.argsort()[2:6]  # after the two fathers
    result = AddWaveletPE(5, **options)(graph)
    assert_close(result.wavelet_pe[:, 1:], multiply_stages(data)[:, order].float())
    assert set(result.keys()) == {*graph.keys(), "wavelet_pe"}


@pytest.mark.parametrize(("shape", "overlap"), [((20, 13), 0.9999), ((30, 19), 0.95)])
def test_encoding_spans_the_first_eigenvectors(shape, overlap):
    data = to_data(nx.grid_2d_graph(*shape))
    eigenvectors = torch.linalg.eigh(compute_laplacian(data))[1][:, 1:9].float()
    encoding = AddWaveletPE(8)(data).wavelet_pe
    assert (eigenvectors.T @ encoding).square().sum() > overlap * 8


@pytest.mark.parametrize(
    ("components", "k"),
    [
        ([nx.path_graph(11)], 4),
        ([nx.path_graph(11), nx.wheel_graph(6), nx.path_graph(4)], 7),
        ([nx.empty_graph(1), nx.path_graph(9), nx.path_graph(6)], 15),
        ([nx.empty_graph(2), nx.path_graph(9)], 3),
    ],
)
def test_encoding_equals_that_of_pyg(components, k):
    data = to_data(nx.disjoint_union_all(components), weighted=True)
    transform = AddLaplacianEigenvectorPE(k, "pe", is_undirected=True)
    expected = transform(data).pe
    actual = AddWaveletPE(k)(data).wavelet_pe
    index, weight = get_laplacian(
        data.edge_index, data.edge_weight, "sym", None, len(actual)
    )
    laplacian = to_dense_adj(index, edge_attr=weight)[0]
    eigenvalues = (expected * (laplacian @ expected)).sum(0)
    # Null vectors are unique only as a subspace, and all others up to their signs.
    assert_close(actual.T @ actual, torch.eye(k))
    assert_close(laplacian @ actual, actual * eigenvalues)
    is_unique = eigenvalues > 1e-5
    actual, expected = actual[:, is_unique], expected[:, is_unique]
    assert_close(actual @ actual.T, expected @ expected.T, atol=1e-4, rtol=0)


def test_progress_bar_can_be_turned_off(capsys, monkeypatch):
    monkeypatch.setattr(config, "_PROGRESS_DELAY", 0)
    for progress in False, True:
        AddWaveletPE(2, progress=progress)(to_data(nx.path_graph(1001)))
        assert ("learning" in capsys.readouterr().err) == progress


def test_batch_is_encoded_graph_by_graph_with_zero_padding():
    graphs, transform = [*map(build_random_graph, (12, 1, 0, 3))], AddWaveletPE(4, "pe")
    alone = [transform(graph).pe for graph in graphs]
    assert [int(pe.any(0).sum()) for pe in alone] == [4, 0, 0, 2]
    assert_close(transform(Batch.from_data_list(graphs)).pe, torch.cat(alone))


@pytest.mark.parametrize("x", [None, torch.arange(12), torch.ones(12, 2).double()])
def test_without_attr_name_it_extends_x(x):
    data = build_random_graph(12).update({"x": x})
    expected = AddWaveletPE(3)(data).wavelet_pe
    expected = expected if x is None else torch.column_stack([x, expected])
    assert_close(AddWaveletPE(3, None)(data).x, expected)


def test_repr_shows_every_argument():
    variants = {
        "attr_name": "pe",
        "normalization": None,
        "entries_per_node": 9,
        "weight": False,
        "seed": 1,
        "k": 3,
    }
    reprs = {repr(AddWaveletPE(**{"k": 2, k: v})) for k, v in variants.items()}
    assert len(reprs | {repr(AddWaveletPE(2))}) == 7


def test_transform_raises_on_invalid_k():
    with pytest.raises(ValueError, match="k must be at least 1"):
        AddWaveletPE(0)
    with pytest.raises(ValueError, match="above the limit"):
        AddWaveletPE(10**9)(build_random_graph(5))


@pytest.mark.parametrize("attr_name", ["", 3])
def test_transform_raises_on_invalid_attr_name(attr_name):
    with pytest.raises(ValueError, match="attr_name must be a nonempty string"):
        AddWaveletPE(2, attr_name)


@pytest.mark.parametrize("x", [torch.ones(6, 2), torch.eye(5).to_sparse(), [1] * 5])
def test_transform_raises_on_features_that_it_cannot_extend(x):
    with pytest.raises(ValueError, match=r"data\.x.*shape \[5, channels\]"):
        AddWaveletPE(2, None)(build_random_graph(5).update({"x": x}))
