"""The subgraph example, its benchmark and its experiments run on generated graphs."""

import shutil

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import from_networkx

import examples.subgraph
from benchmarks import product_batch
from experiments import subgraph


@pytest.fixture
def data_directory(tmp_path):
    """A file in ZINC's format, of 16 paths whose label is their length."""
    sizes = 2 + np.arange(16) % 4
    bonds = np.hstack([[np.arange(n - 1), np.arange(1, n)] for n in sizes])
    (tmp_path / "Subgraph").mkdir()
    np.savez(
        tmp_path / "Subgraph" / "zinc12k.npz",
        x=np.arange(sizes.sum()) % 5,
        bonds=bonds,
        bond_attr=1 + np.arange(bonds.shape[1]) % 3,
        num_nodes=sizes,
        num_bonds=sizes - 1,
        y=sizes,
        train=np.arange(8),
        val=np.arange(8, 12),
        test=np.arange(12, 16),
    )
    return tmp_path


def test_zinc_reports_each_model(data_directory, capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    options = ["--minutes", "1e-9", "--runs", "1", "--channels", "4"]
    subgraph.main([str(data_directory), "zinc", f"--output={data_directory}", *options])
    table = capsys.readouterr().out
    assert all(f"| {name} |" in table for name in subgraph.MODELS)


def test_the_baseline_of_the_benchmark_has_the_same_loss(data_directory, monkeypatch):
    monkeypatch.setitem(product_batch.CASES, "zinc", (4, 2, 2))
    options = ["--cases", "zinc", "--no-compile", "--seconds", "1e-6"]
    for name in "measure_peak_memory", "measure_peak_tensor_bytes":
        monkeypatch.setattr(product_batch, name, lambda _: 0)
    product_batch.main([str(data_directory), *options])


@pytest.mark.parametrize("is_subgraph", [False, True])
def test_only_the_subgraph_network_separates_two_regular_graphs(is_subgraph):
    def convert_graph(graph):
        edge_index = from_networkx(graph).edge_index
        edge_attr = torch.ones(12, subgraph.BOND_COUNT)
        return Data(torch.ones(6, 1), edge_index, edge_attr)

    hexagon = convert_graph(nx.cycle_graph(6))
    triangles = convert_graph(nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3)))
    model = subgraph.create_model(is_subgraph, 1, out_channels=4).double().eval()
    distance, control = subgraph.compare_pair(model, hexagon, triangles, False)
    assert control < 1e-12
    assert (distance > 1e-8) == is_subgraph


def test_the_example_runs(datasets, tmp_path, capsys):
    shutil.copytree(datasets / "TU" / "MUTAG", tmp_path / "TU" / "MUTAG")
    examples.subgraph.main([str(tmp_path), "--epochs", "1"])
    assert "test accuracy" in capsys.readouterr().out
