import json

import networkx as nx
import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader
from torch_geometric.utils import add_self_loops, to_dense_adj

from tests.wavelets.graphs import (
    build_random_graph,
    compute_laplacian,
    fit_wavelets,
    get_fitted_graph,
    multiply_stages,
    read_basis,
    to_data,
)
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.mmf import MMFPolicy
from torch_geometric_product.transforms import AddWaveletPE, MMFWavelets

DEGENERATE_GRAPHS = {
    "one node": nx.empty_graph(1),
    "no edges": nx.empty_graph(9),
    "large, no edges": nx.empty_graph(520),
    "one edge": nx.path_graph(2),
    "components": nx.disjoint_union_all(
        [nx.cycle_graph(5), nx.empty_graph(3), nx.star_graph(6)]
    ),
    "complete": nx.complete_graph(12),
    "large star": nx.star_graph(520),
}


def assert_identical(first, second):
    assert first.wavelet_header.split()[3] == second.wavelet_header.split()[3]
    assert multiply_stages(first).equal(multiply_stages(second))


@pytest.mark.parametrize("graph", DEGENERATE_GRAPHS.values(), ids=DEGENERATE_GRAPHS)
@pytest.mark.parametrize("matrix", [None, "diffusion"])
def test_both_fits_work_on_degenerate_graphs(graph, matrix):
    data = MMFWavelets(matrix)(to_data(graph))
    basis = read_basis(data)
    w = basis.matrix().to_dense()
    assert_close(w.T @ w, torch.eye(len(graph)))
    assert_close(basis.frequency, (w * (compute_laplacian(data).float() @ w)).sum(0))


@pytest.mark.parametrize("options", [{}, {"select": "random"}])
def test_only_adds_attributes_and_keeps_the_random_state(options):
    data, state = build_random_graph(12), torch.get_rng_state()
    before, result = data.clone(), MMFWavelets(**options)(data)
    assert torch.get_rng_state().equal(state)
    assert type(result) is Data
    assert_close(data.to_dict(), before.to_dict())
    assert_close({key: result[key] for key in before.to_dict()}, before.to_dict())


@pytest.mark.parametrize("weighted", [False, True])
def test_shuffled_and_duplicate_edges_give_the_same_basis(weighted):
    data = build_random_graph(23, weighted=weighted)
    index, weight = add_self_loops(data.edge_index, data.edge_weight)
    order = torch.randperm(index.size(1)).repeat(2)
    shuffled = Data(
        edge_index=index[:, order].int(),
        edge_weight=weight[order].double() / 2 if weighted else None,
        edge_attr=torch.ones(3, 2),
        num_nodes=23,
    )
    assert_identical(fit_wavelets(shuffled), fit_wavelets(data))


def test_a_directed_edge_gets_its_heavier_weight():
    data = build_random_graph(23)
    forward = data.edge_index[0] < data.edge_index[1]
    assert_identical(fit_wavelets(data.edge_subgraph(forward)), get_fitted_graph())
    data.edge_weight = data.edge_weight * torch.where(forward, 0.3, 1)
    assert_identical(fit_wavelets(data), get_fitted_graph())


def test_negative_zero_and_huge_weights():
    index = torch.tensor([[0, 1, 2, 3], [1, 2, 0, 4]])
    weight = torch.tensor([-1.0, -1.0, -1.0, 0.0]) * 3e38
    data = fit_wavelets(
        Data(edge_index=index, edge_weight=weight, num_nodes=5), core_size=5
    )
    expected = torch.tensor([0, 0, 0.5, 0.5, 2]).double()
    assert_close(read_basis(data).frequency.sort().values, expected)


def test_named_weights_are_stored():
    data = build_random_graph(23)
    data.length, data.edge_weight = data.edge_weight, None
    data = fit_wavelets(data, weight="length")
    assert_identical(data, get_fitted_graph())
    assert read_basis(Batch.from_data_list([data, data])).num_nodes == 46
    assert "wavelet_key" not in fit_wavelets(data)


FORMATS = {
    "edge_attr": lambda d: Data(None, d.edge_index, d.edge_weight, num_nodes=23),
    "adj_t": T.ToSparseTensor(),
    "adj": lambda d: Data(adj=to_dense_adj(d.edge_index, None, d.edge_weight)[0]),
    "sparse edge_index": lambda d: Data(
        edge_index=torch.sparse_coo_tensor(d.edge_index, d.edge_weight), num_nodes=23
    ),
}


@pytest.mark.parametrize("convert", FORMATS.values(), ids=FORMATS)
def test_every_format_gives_the_same_basis(convert):
    data = convert(build_random_graph(23))
    for weight, expected in (
        (None, get_fitted_graph()),
        (False, fit_wavelets(build_random_graph(23, weighted=False))),
    ):
        actual = read_basis(fit_wavelets(data, weight=weight))
        assert_close(actual.matrix().to_dense(), multiply_stages(expected))


@pytest.mark.parametrize("weight", [None, "edge_attr"])
def test_changed_edge_attr_weights_are_stale(weight):
    data = fit_wavelets(FORMATS["edge_attr"](build_random_graph(23)), weight=weight)
    assert_identical(data, get_fitted_graph())
    data.edge_attr = data.edge_attr.square()
    with pytest.raises(ValueError, match="stale"):
        read_basis(data)


def test_missing_adjacency_raises_unless_there_are_only_nodes():
    assert read_basis(fit_wavelets(fit_wavelets(Data(num_nodes=3)))).is_father.all()
    with pytest.raises(ValueError, match="no edge_index"):
        MMFWavelets()(Data(x=torch.ones(3, 1), edges=torch.tensor([[0], [1]])))


@pytest.mark.parametrize(
    "transform", [MMFWavelets(), MMFWavelets(weight=False), AddWaveletPE(2)]
)
def test_batch_keeps_its_attributes_and_edges(transform):
    graphs = [build_random_graph(n).update({"x": torch.ones(n, 1)}) for n in (12, 9)]
    batch = Batch.from_data_list(graphs, follow_batch=["x"])
    batch.edge_index = torch.cat([batch.edge_index, torch.tensor([[0], [11]])], 1)
    batch.edge_weight = torch.cat([batch.edge_weight, torch.ones(1)])
    batch.extra = torch.ones(21)
    result = MMFWavelets()(transform(batch))
    for key, value in batch:
        assert_close(result[key], value)
    assert read_basis(result).num_nodes == 21
    assert result[1].wavelet_frequency.shape == (9,)


@pytest.mark.parametrize("options", [{}, {"core_size": 7}], ids=str)
def test_each_component_is_normalized_at_its_own_scale(options):
    index = torch.tensor([[0, 1, 3, 4, 5], [1, 2, 4, 5, 6]])
    weight = torch.tensor([1e300, 1e300, 5e-324, 5e-324, 5e-324], dtype=torch.float64)
    data = fit_wavelets(
        Data(edge_index=index, edge_weight=weight, num_nodes=7), **options
    )
    expected = torch.tensor([0, 0, 0.5, 1, 1.5, 2, 2]).double()
    assert_close(read_basis(data).frequency.sort().values, expected)


def test_unnormalized_frequencies_raise_on_overflow():
    data = Data(
        edge_index=torch.tensor([[0], [1]]),
        edge_weight=torch.tensor([3e38]),
        num_nodes=2,
    )
    with pytest.raises(ValueError, match="overflow"):
        MMFWavelets(normalization=None)(data)


def test_pyg_reports_a_dataset_processed_with_the_previous_default(tmp_path):
    class Dataset(InMemoryDataset):
        processed_file_names = "graphs.pt"

        def process(self):
            self.save([get_fitted_graph()], self.processed_paths[0])

    previous = MMFWavelets("diffusion")
    assert repr(previous) == (  # that of MMFWavelets() in release 0.1.0
        "MMFWavelets(matrix='diffusion', weight=None, dtype=torch.float32, seed=0)"
    )
    Dataset(tmp_path, pre_transform=previous, log=False)
    with pytest.warns(UserWarning, match="`pre_transform` argument differs"):
        Dataset(tmp_path, pre_transform=MMFWavelets(), log=False)


def test_options_reach_fit_mmf_and_the_repr():
    data = build_random_graph(12)
    variants = [
        {},
        {"seed": 1},
        {"normalization": None},
        {"entries_per_node": 12},
        {"matrix": "diffusion"},
        {"matrix": "laplacian"},
        {"k": 3},
        {"core_size": 7},
        {"drop": 2},
        {"steps": 0},
        {"select": "random"},
        {"select": "random", "seed": 1},
    ]
    transforms = [MMFWavelets(**options) for options in variants]
    assert len({transform(data).wavelet_header for transform in transforms}) == 12
    assert len({repr(transform) for transform in transforms}) == 12
    assert_identical(transforms[-1](data), transforms[-1](data))


@pytest.mark.parametrize("select", ["policy", MMFPolicy(0)], ids=["new", "given"])
def test_a_policy_selects(select):
    data = fit_wavelets(build_random_graph(8), select=select, episodes=8, steps=0)
    w = multiply_stages(data)
    assert_close(w.T @ w, torch.eye(8).double())


@pytest.mark.parametrize("options", [{"k": 8}, {"core_size": 5}, {"k": 8, "drop": 4}])
def test_options_are_reduced_for_small_graphs(options):
    for size in range(1, 10):
        data = fit_wavelets(build_random_graph(size), steps=0, **options)
        assert read_basis(data).num_nodes == size


def test_a_batch_is_fitted_graph_by_graph():
    batch = fit_wavelets(
        Batch.from_data_list([build_random_graph(23), build_random_graph(9)])
    )
    assert_identical(batch[0], get_fitted_graph())
    assert_identical(batch[1], get_fitted_graph(9))


class FittingDataset(list):
    def __getitem__(self, index):
        return fit_wavelets(super().__getitem__(index))


def test_runs_in_forked_workers_after_the_parent():
    expected = get_fitted_graph()
    loader = DataLoader(FittingDataset([build_random_graph(23)] * 2), num_workers=2)
    for batch in loader:
        assert_close(multiply_stages(batch), multiply_stages(expected))


def test_transform_raises_on_invalid_input():
    with pytest.raises(TypeError, match="cores is not an option of fit_mmf"):
        MMFWavelets(cores=3)
    with pytest.raises(ValueError, match="matrix must be one of"):
        MMFWavelets("adjacency")
    with pytest.raises(ValueError, match="entries_per_node must be at least 8"):
        MMFWavelets(entries_per_node=7)
    with pytest.raises(ValueError, match="selects the paper's"):
        MMFWavelets(normalization=None, k=4)
    with pytest.raises(TypeError, match="k must be an integer"):
        MMFWavelets(k=2.5)
    with pytest.raises(TypeError, match="must be a Data"):
        MMFWavelets()(HeteroData())
    with pytest.raises(ValueError, match="above the limit"):
        MMFWavelets()(Data(num_nodes=10**12))
    with pytest.raises(ValueError, match="out of range"):
        MMFWavelets()(Data(edge_index=torch.tensor([[0], [2]]), num_nodes=2))


def test_real_directed_weighted_graphs(datasets):
    covid = json.loads((datasets / "temporal" / "england_covid.json").read_text())
    day = [covid["edge_mapping"][key]["0"] for key in ("edge_index", "edge_weight")]
    sensors = np.load(datasets / "traffic" / "graphs" / "metr_la.npz")["adj"]
    for factor in (Factor(torch.tensor(day[0]).t(), day[1]), Factor(sensors)):
        data = Data(None, factor.edge_index, edge_weight=factor.edge_weight)
        data.num_nodes = factor.num_nodes
        basis, x = read_basis(MMFWavelets()(data)), torch.randn(data.num_nodes, 2)
        assert_close(basis.synthesize(basis.analyze(x)), x)
        assert basis.frequency.min() < 0.01


@pytest.mark.parametrize("convert", [nx.Graph, nx.to_scipy_sparse_array])
def test_error_for_another_graph_format_names_a_conversion_that_works(convert):
    graph = convert(nx.path_graph(4))
    with pytest.raises(TypeError, match=r"ProductGraph\(graph\)\.to_data\(\)"):
        MMFWavelets()(graph)
    data = MMFWavelets()(ProductGraph(graph).to_data())
    assert sorted(data.wavelet_level.tolist()) == [1, 1, 2, 3]


@pytest.mark.parametrize("transform", [MMFWavelets(), AddWaveletPE(2)])
def test_storage_of_the_graph_stays_resizable(transform):
    data = build_random_graph(9)
    data.edge_weight = data.edge_weight.double()
    transform(data)
    assert data.edge_index.untyped_storage().resizable()
    assert data.edge_weight.untyped_storage().resizable()
