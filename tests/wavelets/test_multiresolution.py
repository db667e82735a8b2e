"""The default fit against dense Laplacians and exact spectral filters."""

import contextlib
import math
import signal
import time

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_adj

from tests.wavelets.graphs import (
    build_random_graph,
    compute_laplacian,
    fit_wavelets,
    multiply_stages,
    read_basis,
    to_data,
)
from torch_geometric_product.wavelets.multiresolution import fit as multiresolution

GRAPHS = {
    "grid": nx.grid_2d_graph(24, 21),
    "geometric": nx.random_geometric_graph(600, 0.075, seed=0),
    "tree": nx.random_labeled_tree(500, seed=0),
}


@st.composite
def draw_graph(draw):
    """Return a graph with hubs, components and weights of any scale, and its signs."""
    n, rng = draw(st.integers(1, 130)), np.random.default_rng(draw(st.integers(0, 99)))
    count = int(n * draw(st.sampled_from([0, 0.5, 1, 4])))
    hub_count = draw(st.sampled_from([1, 3, n]))
    ends = rng.integers(min(hub_count, n), size=count), rng.integers(n, size=count)
    decades = draw(st.sampled_from([0, 1, 30]))
    adjacency = np.zeros((n, n))
    adjacency[ends] = 10 ** rng.uniform(-decades, decades, count)
    adjacency = np.triu(adjacency + adjacency.T, 1)
    sign = rng.choice(draw(st.sampled_from([[1.0], [1.0, -1.0]])), n)
    return torch.from_numpy((adjacency + adjacency.T) * np.outer(sign, sign)), sign


def to_signed_graph(adjacency, normalization):
    """Return the ``Data`` of a dense adjacency, and its Laplacian."""
    index, degree = adjacency.nonzero().t(), adjacency.abs().sum(1)
    data = Data(edge_index=index, edge_weight=adjacency[*index], num_nodes=len(degree))
    scale = degree.where(degree > 0, 1).rsqrt() if normalization else 1 + 0 * degree
    return data, scale[:, None] * (degree.diag() - adjacency) * scale


@settings(max_examples=80)
@given(draw_graph(), st.sampled_from(["sym", None]), st.sampled_from([None, 8, 21]))
def test_fathers_are_the_null_vectors_of_the_components(graph, normalization, entries):
    (adjacency, sign), n = graph, len(graph[1])
    data, laplacian = to_signed_graph(adjacency, normalization)
    data = fit_wavelets(data, normalization=normalization, entries_per_node=entries)
    basis, w, scale = read_basis(data), multiply_stages(data), laplacian.max() or 1
    assert_close(w.T @ w, torch.eye(n).double(), atol=1e-12, rtol=0)
    assert_close(basis.frequency / scale, (w * (laplacian @ w)).sum(0) / scale)
    assert len(data.wavelet_weight) <= n * (entries or max(min(n // 2, 64), 8))

    count, label = connected_components(adjacency.ne(0).numpy())
    degree = adjacency.abs().sum(1)
    magnitude = degree.where(degree > 0, 1).sqrt() if normalization else 1
    null = (torch.from_numpy(sign) * magnitude)[:, None] * torch.from_numpy(
        label[:, None] == np.arange(count)
    )
    null /= null.norm(dim=0)
    assert basis.is_father.sum() == count
    assert_close(basis.approximation(null, 99), null, atol=1e-12, rtol=0)
    assert basis.num_levels == math.ceil(math.log2(np.bincount(label).max()))


def test_negative_cycles_give_an_accurate_filter():
    data = build_random_graph(40)
    adjacency = to_dense_adj(data.edge_index, None, data.edge_weight, 40)[0].double()
    adjacency = adjacency.triu() * torch.randn(40, 40).sign()
    data, laplacian = to_signed_graph(adjacency + adjacency.T, "sym")
    basis = read_basis(fit_wavelets(data, entries_per_node=39))
    units = torch.eye(40).double()
    w, exact = basis.synthesize(units), (units + 10 * laplacian).inverse()
    assert_close(basis.frequency, (w * (laplacian @ w)).sum(0))
    error = basis.filter(units, lambda f: 1 / (1 + 10 * f)) - exact
    assert error.norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("normalization", ["sym", None])
def test_filters_are_accurate_and_levels_grow_smoother(name, normalization):
    data = fit_wavelets(to_data(GRAPHS[name]), normalization=normalization)
    basis, laplacian = read_basis(data), compute_laplacian(data, normalization)
    units = torch.eye(data.num_nodes).double()
    for t in 2, 10, 100, 1000:
        exact = (units + t * laplacian).inverse()
        error = basis.filter(units, lambda f, t=t: 1 / (1 + t * f)) - exact
        assert error.norm() < (0.15 if name == "grid" else 0.1) * exact.norm()
    means = [basis.frequency[basis.level == i].mean() for i in basis.level.unique()]
    assert (torch.stack(means).diff() < 0).all()


def test_wavelets_grow_from_local_to_global():
    basis = read_basis(fit_wavelets(to_data(nx.path_graph(300))))
    support = 1 / basis.wavelets(range(300)).pow(4).sum(0)  # in nodes
    finest, coarsest = (support[basis.level == i].mean() for i in (1, basis.num_levels))
    assert finest < 20
    assert coarsest > 150


def test_hub_takes_few_stages():
    leaves = torch.arange(1, 50_001)
    data = Data(edge_index=torch.stack([0 * leaves, leaves]), num_nodes=50_001)
    data = fit_wavelets(data, progress=False)
    assert data.wavelet_stage.max() < 500
    null = torch.cat([torch.tensor([50_000.0]), torch.ones(50_000)]).double().sqrt()
    assert_close(read_basis(data).approximation(null, 99), null)


def test_estimated_frequencies_are_close(monkeypatch):
    data = to_data(GRAPHS["grid"])
    exact = fit_wavelets(data, entries_per_node=16).wavelet_frequency
    monkeypatch.setattr(multiresolution, "_EXACT_SIZE", 100)
    estimate = fit_wavelets(data, entries_per_node=16).wavelet_frequency
    assert not estimate.equal(exact)
    assert ((estimate - exact) / (exact + 1e-9)).square().mean().sqrt() < 0.03


def test_reordering_for_locality_keeps_the_basis(monkeypatch):
    data = to_data(nx.grid_2d_graph(40, 30))
    expected = read_basis(fit_wavelets(data, entries_per_node=16))
    monkeypatch.setattr(multiresolution, "CACHED_SIZE", 0)
    actual = read_basis(fit_wavelets(data, entries_per_node=16))
    x = torch.randn(1200).double()
    assert actual.checksum != expected.checksum  # the entries have another order
    assert_close(
        actual.filter(x, torch.cos), expected.filter(x, torch.cos), atol=1e-4, rtol=0
    )


def test_learning_lowers_the_off_diagonal(monkeypatch):
    data = to_data(GRAPHS["tree"])

    def compute_error():
        basis = read_basis(fit_wavelets(data, entries_per_node=24))
        w, scale = basis.matrix().to_dense(), (basis.frequency + 0.01).rsqrt()
        off_diagonal = (w.T @ compute_laplacian(data) @ w).fill_diagonal_(0)
        return (scale[:, None] * off_diagonal * scale).norm()

    learned = compute_error()
    monkeypatch.setattr(multiresolution, "_STEP_RANGE", (0, 0))
    assert learned < 0.8 * compute_error()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
@pytest.mark.parametrize("options", [{}, {"k": 3, "steps": 8}], ids=str)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupt_at_any_time_raises_keyboard_interrupt(options):
    data = build_random_graph(300)
    fit_wavelets(data, **options)  # compiles
    start = time.process_time()
    fit_wavelets(data, **options)
    duration = time.process_time() - start
    previous = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        for delay in np.linspace(0.05, 0.95, 10) * duration:
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_PROF, delay)
                fit_wavelets(data, **options)
                signal.setitimer(signal.ITIMER_PROF, 0)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
