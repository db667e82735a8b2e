import signal

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.utils import coalesce

from tests.near_products import (
    assert_stands_for,
    build_geometric,
    build_knn,
    compute_accuracy,
    list_edges,
    perturb_product,
)
from torch_geometric_product import Factor, NearProductGraph, ProductGraph, factorize
from torch_geometric_product.factorization._kernels import layers
from torch_geometric_product.transforms import CartesianFactorize

path, cycle = Factor.path, Factor.cycle
FAMILIES = {
    "grid": lambda rng: [path(30), path(40)],
    "torus": lambda rng: [cycle(8), cycle(9), cycle(10)],
    "knn": lambda rng: [build_knn(30, 5, rng), build_knn(40, 5, rng)],
    "sensors": lambda rng: [build_knn(60, 3, rng), path(24)],
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("rates", [{"edges": 0.1}, {"nodes": 0.1}, {"spurious": 0.05}])
def test_recovers_coordinates(family, rates):
    rng = np.random.default_rng(0)
    data = perturb_product(FAMILIES[family](rng), rng, **rates)
    graph = factorize(data, approximate=True)
    assert compute_accuracy(graph.coord, data.true_coord) >= 0.98
    assert_stands_for(graph, data)


@pytest.mark.parametrize("rates", [{"edges": 0.2}, {"nodes": 0.2}, {"blobs": 0.4}])
def test_recovers_heavily_perturbed_grid(rates):
    data = perturb_product([path(48), path(64)], np.random.default_rng(0), **rates)
    graph = factorize(data, approximate=True, num_factors=2)
    assert compute_accuracy(graph.coord, data.true_coord) >= 0.98


def test_recovers_factor_with_hub():
    hub = nx.wheel_graph(100)
    data = perturb_product([hub, path(10)], np.random.default_rng(0), edges=0.05)
    graph = factorize(data, approximate=True)
    assert compute_accuracy(graph.coord, data.true_coord) >= 0.98


@pytest.mark.parametrize("removed_count", [0, 5])
def test_directed_factors_get_mean_weights(removed_count):
    data = ProductGraph(path(8, directed=True), cycle(11)).to_data()
    data = data.edge_subgraph(torch.randperm(data.num_edges)[removed_count:])
    data.edge_weight = torch.rand(data.num_edges, dtype=torch.float64)
    graph = factorize(data, approximate=True)
    assert [factor.num_edges for factor in graph.factors] == [7, 22]
    assert_stands_for(graph, data)
    source, target = graph.coord[data.edge_index]
    for axis, factor in enumerate(graph.factors):
        for (a, b), weight in zip(factor.edge_index.t(), factor.weight, strict=True):
            is_copy = (source[:, axis] == a) & (target[:, axis] == b)
            assert_close(weight, data.edge_weight[is_copy].mean())


def test_exact_products_and_primes_are_unchanged():
    graphs = [
        nx.grid_graph([3, 4, 5]),
        nx.hypercube_graph(4),
        nx.petersen_graph(),
        nx.complete_bipartite_graph(6, 7),
        nx.karate_club_graph(),
        nx.empty_graph(9),
        nx.empty_graph(1),
        nx.triangular_lattice_graph(12, 12),
        nx.gnp_random_graph(200, 0.05, seed=0),
        build_geometric(500, 6, seed=0),
    ]
    for data in graphs:
        actual, expected = factorize(data, approximate=True), factorize(data)
        assert type(actual) is ProductGraph
        assert torch.equal(actual.coord, expected.coord)
        assert actual.off_axis_edge_index.shape == (2, 0)
        assert all(index.shape == (2, 0) for index in actual.find_defects())


def test_rejects_grid_whose_halves_can_be_reflected():
    halves = nx.disjoint_union(*[nx.grid_2d_graph(10, 10)] * 2)
    halves.add_edge(5, 105)
    assert factorize(halves, approximate=True).shape == (200,)


def test_num_factors_and_like_set_the_axes():
    assert factorize(nx.grid_graph([3, 4, 5]), num_factors=2).shape == (12, 5)
    rng = np.random.default_rng(0)
    data = perturb_product([path(6), path(7), cycle(9)], rng, nodes=0.05)
    graph = factorize(data, approximate=True, like=[cycle(9), None, path(6)])
    assert graph.shape == (9, 7, 6)
    assert compute_accuracy(graph.coord, data.true_coord) == 1
    merged = factorize(data, approximate=True, num_factors=2)
    assert merged.num_factors == 2
    assert_stands_for(merged, data)
    with pytest.raises(ValueError, match="approximate must be one of"):
        factorize(data, approximate="yes")


def test_finds_grid_inside_exact_factor():
    ocean = ProductGraph.grid(9, 12).subgraph(torch.arange(108).view(9, 12) % 25 > 0)
    data = ProductGraph(ocean, path(5)).to_data()
    assert factorize(data, approximate=True).shape == (5, 103)
    assert factorize(data, approximate=True, num_factors=3).shape == (5, 9, 12)


def test_other_components_get_free_cells():
    data = nx.disjoint_union(nx.grid_2d_graph(9, 12), nx.path_graph(3))
    graph = factorize(data, approximate=True)
    assert graph.shape == (9, 13)
    assert list_edges(graph.to_data().edge_index) == set(data.to_directed().edges)


def test_result_can_be_regrouped_oriented_and_masked():
    rng = np.random.default_rng(0)
    data = perturb_product([path(10), path(12)], rng, edges=0.03, spurious=0.02)
    graph = factorize(data, approximate=True).regroup(columns=1, rows=0)
    assert (graph.shape, graph.names) == ((12, 10), ("columns", "rows"))
    assert_stands_for(graph, data)
    mask = torch.rand(12, 10) < 0.8
    assert_stands_for(graph.subgraph(mask), data.subgraph(mask[*graph.coord.t()]))
    oriented = graph.orient("rows")
    source, target = oriented.coord[data.edge_index]
    is_backward = (target - source == torch.tensor([0, -1])).all(dim=1)
    assert_stands_for(oriented, data.edge_subgraph(~is_backward))


def test_transform_adds_coordinates_to_each_graph():
    rng = np.random.default_rng(0)
    samples = [perturb_product([path(n), path(14)], rng, nodes=0.05) for n in (9, 11)]
    transform = CartesianFactorize(approximate=True)
    assert repr(transform).endswith("approximate=True)")
    for data in transform(Batch.from_data_list(samples)).to_data_list():
        assert compute_accuracy(data.node_coord, data.true_coord) == 1


@pytest.mark.skipif(not hasattr(signal, "SIGPROF"), reason="needs POSIX timers")
def test_interrupt_during_a_kernel_raises_keyboard_interrupt(monkeypatch):
    data = perturb_product([path(200), path(200)], np.random.default_rng(0), edges=0.1)
    factorize(data, approximate=True)  # compiles
    merge_layers = layers.merge_layers

    def interrupt_merge_layers(*arguments, **options):
        monkeypatch.undo()
        signal.setitimer(signal.ITIMER_PROF, 1e-4)
        merge_layers(*arguments, **options)

    monkeypatch.setattr(layers, "merge_layers", interrupt_merge_layers)
    previous = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            factorize(data, approximate=True)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


@settings(max_examples=40)
@given(
    st.lists(st.integers(2, 9), min_size=2, max_size=3),
    st.lists(st.floats(0, 0.15), min_size=3, max_size=3),
    st.integers(0, 1000),
)
def test_any_result_stands_for_the_input(sizes, rates, seed):
    rng = np.random.default_rng(seed)
    full = ProductGraph(*(nx.gnp_random_graph(n, 0.5, seed) for n in sizes)).to_data()
    index = full.edge_index[:, rng.random(full.num_edges) >= rates[0]]
    added = rng.integers(full.num_nodes, size=(2, int(rates[1] * full.num_edges / 2)))
    added = torch.from_numpy(added[:, added[0] != added[1]])
    data = Data(
        edge_index=coalesce(torch.cat([index, added], 1)), num_nodes=full.num_nodes
    )
    data = data.subgraph(torch.from_numpy(rng.random(full.num_nodes) >= rates[2]))
    graph = factorize(data, approximate=True)
    if isinstance(graph, NearProductGraph):
        assert_stands_for(graph, data)
    else:
        assert graph.shape == factorize(data).shape
