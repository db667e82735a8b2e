import pickle
import shutil
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.datasets import TUDataset
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import AddSelfLoops

from tests.factorization.oracle import (
    assert_reproduces,
    compute_prime_sizes,
    is_same_partition,
)
from tests.generators import (
    build_undirected,
    build_weighted_grid,
    shuffle_data,
    to_matrix,
)
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.factorization.factorize import Factorizer
from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.transforms import CartesianFactorize


def build_grid(*shape):
    data = shuffle_data(ProductGraph.grid(*shape).to_data())
    data.x = torch.randn(data.num_nodes, 2)
    return data


def get_shape(data):
    return (data.node_coord.amax(dim=0) + 1).tolist()


class Samples(InMemoryDataset):
    def __init__(self, samples, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(samples)


def test_adds_coordinates_and_changes_nothing_else():
    data = AddSelfLoops()(build_grid(3, 4))
    before, result = data.clone(), CartesianFactorize()(data)
    assert set(result.keys()) - set(data.keys()) == {"node_coord"}
    for key in ("x", "edge_index", "origin"):
        assert torch.equal(result[key], before[key])
    assert result.node_coord.dtype == torch.int64
    assert_reproduces(ProductGraph.from_data(result), data)


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((5, 2, 3), {}, [6, 5]),
        ((5, 2, 3), {"num_factors": 1}, [30]),
        ((5, 2, 3), {"num_factors": 4}, [2, 3, 5, 1]),
        ((5, 2, 3), {"num_factors": None}, [2, 3, 5]),
        ((5, 2, 3), {"like": [Factor.path(3), None]}, [3, 10]),
        ((5, 2, 3), {"like": [Factor.path(5)], "num_factors": 3}, [5, 2, 3]),
        ((5, 2, 3), {"like": [None, Factor.path(2)], "num_factors": None}, [15, 2]),
        ((7,), {}, [7, 1]),
        ((7,), {"like": [None, Factor.path(7)]}, [1, 7]),
        ((1,), {}, [1, 1]),
        ((1,), {"num_factors": None}, []),
    ],
)
def test_columns(shape, options, expected):
    data = CartesianFactorize(**options)(build_grid(*shape))
    assert get_shape(data) == expected
    assert_reproduces(ProductGraph.from_data(data), data)


def test_a_batch_of_different_graphs_filters_like_each_alone():
    samples = [
        CartesianFactorize()(build_grid(*s)) for s in [(3, 4), (1,), (5,), (2, 2, 3)]
    ]
    batch, conv = Batch.from_data_list(samples), AnisotropicConv(2, 3)
    separate = [
        conv(data.x, ProductGraph.from_data(data)) for data in batch.to_data_list()
    ]
    batched = conv(batch.x, batch.edge_index, node_coord=batch.node_coord)
    torch.testing.assert_close(batched, torch.cat(separate))


def test_each_graph_of_a_batch_is_factored_on_its_own():
    samples, transform = (
        [build_grid(3, 4), build_grid(3, 4), build_grid(5)],
        CartesianFactorize(),
    )
    batch = transform(Batch.from_data_list(samples))
    assert [get_shape(data) for data in batch.to_data_list()] == [
        [3, 4],
        [3, 4],
        [5, 1],
    ]


def test_stored_dataset_still_opens():
    """Holds a shuffled product of a weighted, directed 3-path and a 5-cycle."""
    stored = InMemoryDataset()
    stored.load(Path(__file__).parents[1] / "fixtures" / "node_coord.pt")
    (data,) = stored
    graph = ProductGraph.from_data(data)
    assert graph.shape == (3, 5)
    assert_reproduces(graph, data)
    coord = CartesianFactorize()(data).node_coord  # now numbered along the edges
    assert all(map(is_same_partition, coord.t(), data.node_coord.t(), strict=True))


def test_stored_transform_keeps_a_copy_of_like():
    known = nx.path_graph(4)
    nx.set_edge_attributes(known, 0.5, "weight")
    transform = CartesianFactorize(like=[known, None])
    known.add_edge(0, 3)
    assert repr(pickle.loads(pickle.dumps(transform))) == repr(transform)


def test_coordinates_survive_subgraph_and_saving(tmp_path):
    data = CartesianFactorize()(build_grid(3, 4))
    subgraph = data.subgraph(data.node_coord[:, 0] != 1)
    InMemoryDataset.save([data, subgraph], tmp_path / "data.pt")
    stored = InMemoryDataset()
    stored.load(tmp_path / "data.pt")
    assert [ProductGraph.from_data(item).shape for item in stored] == [(3, 4), (2, 4)]


def test_runs_in_loader_workers():
    transform = CartesianFactorize(like=[Factor.path(4), None])
    dataset = Samples([build_grid(size, 4) for size in (3, 3, 5, 6)], transform)
    expected = torch.cat([data.node_coord for data in dataset])
    batches = DataLoader(dataset, batch_size=2, num_workers=1)
    assert torch.equal(torch.cat([batch.node_coord for batch in batches]), expected)
    copy = pickle.loads(pickle.dumps(transform))
    assert torch.equal(copy(build_grid(3, 4)).node_coord, expected[:12])


def test_a_shared_graph_is_factored_once(monkeypatch):
    calls, original = [], Factorizer.find_factors
    monkeypatch.setattr(
        Factorizer, "find_factors", lambda *a: calls.append(1) or original(*a)
    )
    transform, data = CartesianFactorize(), build_grid(3, 4)
    data.edge_weight = torch.ones(data.num_edges)
    transform(data).node_coord.zero_()
    assert get_shape(transform(data.clone())) == [3, 4]
    assert len(calls) == 1
    data.edge_weight[0] = 2  # in place
    assert get_shape(transform(data)) == [12, 1]
    data.num_nodes = 13
    assert get_shape(transform(data)) == [13, 1]


def test_repr_shows_every_argument():
    options = [
        {},
        {"num_factors": 3},
        {"rtol": 0.1},
        {"search": "dijkstra"},
        {"weight": "cost"},
        {"like": [nx.path_graph(4), None]},
        {"like": [None, nx.path_graph(4)]},
        {"like": [nx.star_graph(3), None]},
    ]
    reprs = [repr(CartesianFactorize(**option)) for option in options * 2]
    assert len(set(reprs)) == len(options)


def test_raises_on_invalid_arguments():
    with pytest.raises(ValueError, match="num_factors must be at least 1"):
        CartesianFactorize(0)
    with pytest.raises(ValueError, match="num_factors must be at most"):
        CartesianFactorize(10**12)
    with pytest.raises(ValueError, match="pass num_factors=3"):
        CartesianFactorize(like=[Factor.path(2), None, None])
    with pytest.raises(TypeError, match="needs a Data"):
        CartesianFactorize()(HeteroData())
    with pytest.raises(ValueError, match="empty"):
        CartesianFactorize()(Data(num_nodes=0))


@pytest.mark.parametrize("name", ["MUTAG", "PTC_MR", "NCI1", "PROTEINS"])
def test_tu_datasets(datasets, tmp_path, name):
    shutil.copytree(
        datasets / "TU" / name / "raw",
        tmp_path / name / "raw",
        copy_function=shutil.copyfile,
    )
    stored = TUDataset(tmp_path, name, pre_transform=CartesianFactorize())
    coord = next(iter(DataLoader(stored, batch_size=len(stored)))).node_coord
    stored.transform = CartesianFactorize(search="dijkstra")
    samples = list(stored)
    assert torch.equal(torch.cat([data.node_coord for data in samples]), coord)
    for index, data in enumerate(samples):
        is_product = data.node_coord[:, 1].any()
        if is_product or (data.num_nodes < 30 and index % 40 == 0):
            expected = compute_prime_sizes(to_matrix(data).toarray())
            assert (len(expected) > 1) == is_product
            assert np.prod(expected[:-1] or expected) == get_shape(data)[0]


def test_like_is_verified_as_in_factorize():
    def compute_weight(axis, point):
        return 1 + 0.008 * (point[1] / 2 + point[2] / 3) * (axis == 0)

    data = build_undirected(*build_weighted_grid((2, 3, 4), compute_weight))
    with pytest.raises(ValueError, match="raise rtol"):
        CartesianFactorize(like=[Factor.path(2)], rtol=0.01)(data)
