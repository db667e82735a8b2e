"""The factors are the true primes: against constructions and independent oracles."""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data

from tests.factorization import oracle
from tests.factorization.oracle import (
    assert_reproduces,
    assert_same_factorization,
    compute_prime_sizes,
    is_same_partition,
)
from tests.generators import (
    build_kronecker_sum,
    build_product,
    build_undirected,
    build_weighted_grid,
    from_matrix,
    generate_cases,
    generate_large_cases,
    shuffle_data,
    to_matrix,
)
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product._array_graph.projection import Coordinatization
from torch_geometric_product.factorization import factorize, isomorphism

CASES = {name: case for name, *case in generate_cases()}
SEEDS = st.integers(0, 2**32)


def factorize_with_both_searches(data, **options):
    graph = factorize(data, **options)
    if data.edge_weight is None or (data.edge_weight > 0).all():
        assert_same_factorization(graph, factorize(data, search="dijkstra", **options))
    return graph


def assert_matches_oracle(matrix, seed):
    data = shuffle_data(from_matrix(matrix), seed)
    graph = factorize_with_both_searches(data)
    assert list(graph.shape) == compute_prime_sizes(matrix)
    assert_reproduces(graph, data)


def draw_factor(rng, directed, connected=True):
    """Return a small graph with many equal weights and equal path lengths."""
    size = rng.integers(2, 6)
    present = np.triu(rng.random((size, size)) < rng.uniform(0, 0.7), 1)
    if connected:
        present[rng.integers(np.arange(1, size)), np.arange(1, size)] = True
    weight = present * rng.integers(1, rng.integers(2, 5), (size, size)) / 10
    reverse_weight = weight * rng.integers(0, 3, weight.shape) if directed else weight
    return weight + reverse_weight.T


def draw_product(rng, directed, connected=True):
    factors = [
        draw_factor(rng, directed, connected or rng.random() < 0.5)
        for _ in range(rng.integers(2, 4))
    ]
    return build_kronecker_sum(*factors).toarray()


def perturb_graph(matrix, rng):
    """Change one edge or arc, or remove or duplicate a node."""
    kind, size = rng.integers(5), len(matrix)
    if kind < 2:
        nodes = rng.permutation(size)
        nodes = nodes[1:] if kind else np.append(nodes, nodes[0])
        return matrix[nodes][:, nodes]
    pairs = np.argwhere(matrix if kind > 2 and matrix.any() else 1 - np.eye(size))
    u, v = pairs[rng.integers(len(pairs))]
    matrix[u, v] = rng.integers(3) / 10
    if kind < 4:
        matrix[v, u] = matrix[u, v]
    return matrix


@pytest.mark.parametrize("name", CASES)
def test_constructed_case(name):
    num_nodes, edges, weights, sizes = CASES[name]
    graph = factorize_with_both_searches(build_undirected(num_nodes, edges, weights))
    assert list(graph.shape) == sizes
    factors = []
    for factor in graph.factors:
        is_upper = factor.edge_index[0] < factor.edge_index[1]
        values = None if weights is None else factor.edge_weight[is_upper].numpy()
        factors.append(
            (factor.num_nodes, factor.edge_index.t()[is_upper].numpy(), values)
        )
    oracle.assert_is_factorization(
        num_nodes, edges, weights, factors, graph.coord.numpy(), prime=False
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_cases_from_other_roots_in_float32(seed):
    for name, num_nodes, edges, weights, sizes in generate_cases(seed):
        weights = None if weights is None else weights.astype(np.float32)
        data = build_undirected(num_nodes, edges, weights)
        assert list(factorize_with_both_searches(data).shape) == sizes, name


def test_large_cases():
    for name, num_nodes, edges, weights, sizes in generate_large_cases(0, 50_000):
        data = build_undirected(num_nodes, edges, weights)
        graph = factorize_with_both_searches(data)
        assert list(graph.shape) == sizes, name
        assert_reproduces(graph, data)


def test_every_graph_of_up_to_seven_nodes():
    for seed, graph in enumerate(nx.graph_atlas_g()[1:]):
        if nx.is_connected(graph):
            edges = np.array(graph.edges, np.int64).reshape(-1, 2)
            data = build_undirected(len(graph), edges)
            actual, (expected, _) = factorize(data), oracle.factorize(len(graph), edges)
            assert list(actual.shape) == [size for size, _, _ in expected]
            assert_reproduces(actual, data)
        elif len(graph) < 7:  # seven is prime
            assert_matches_oracle(nx.to_numpy_array(graph), seed)


@settings(max_examples=100)
@given(SEEDS, st.booleans(), st.booleans(), st.booleans())
def test_random_products(seed, directed, connected, perturbed):
    rng = np.random.default_rng(seed)
    matrix = draw_product(rng, directed, connected)
    assert_matches_oracle(perturb_graph(matrix, rng) if perturbed else matrix, seed)


@settings(max_examples=50)
@given(SEEDS, st.booleans())
def test_perturbed_product_as_a_factor(seed, directed):
    """A perturbation must merge the axes that it involves, and no others."""
    rng = np.random.default_rng(seed)
    pair = [draw_factor(rng, directed) for _ in range(2)]
    perturbed = perturb_graph(build_kronecker_sum(*pair).toarray(), rng)
    matrix = build_kronecker_sum(perturbed, draw_factor(rng, directed)).toarray()
    assert_matches_oracle(matrix, seed)


def test_duplicate_nodes_that_compensate_for_missing_nodes():
    """The removed and the duplicated nodes cover the same pairs, so degrees match."""
    even = [(0, 2, 4), (0, 3, 5), (1, 2, 5), (1, 3, 4)]
    odd = [(1 - a, b, c) for a, b, c in even]
    sets = [frozenset(np.flatnonzero(bits).tolist()) for bits in np.ndindex(*[2] * 6)]
    nodes = [s for s in sets if len(s) < 4 and s not in map(frozenset, odd)]
    nodes += map(frozenset, even)
    matrix = np.array([[len(a ^ b) == 1 for a in nodes] for b in nodes], float)
    assert_matches_oracle(build_kronecker_sum(matrix, 1 - np.eye(2)).toarray(), 0)


def test_tied_path_lengths_next_to_a_missing_node():
    triangle = np.array([[0, 1, 2], [1, 0, 1], [2, 1, 0.0]])
    prism = build_kronecker_sum(1 - np.eye(2), triangle).toarray()
    for seed in range(10):
        assert_matches_oracle(prism[:5, :5], seed)


@pytest.mark.parametrize(("rtol", "shape"), [(1e-2, (5, 6, 7)), (1e-5, (210,))])
def test_noise_within_the_tolerance(rtol, shape):
    lines = [nx.to_numpy_array(nx.path_graph(size)) * size for size in (5, 6, 7)]
    data = shuffle_data(build_product(*lines))
    data.edge_weight *= 1 + 0.009 * torch.rand(data.num_edges)
    graph = factorize_with_both_searches(data, rtol=rtol)
    assert graph.shape == shape
    assert_reproduces(graph, data, rtol)


def test_each_line_may_use_all_of_the_tolerance():
    def compute_weight(axis, point):
        return 1 + 0.008 * (point[1] / 2 + point[2] / 3) * (axis == 0)

    case = build_weighted_grid((2, 3, 4), compute_weight)
    assert len(oracle.factorize(*case, rtol=0.01)[0]) == 3
    assert factorize_with_both_searches(build_undirected(*case), rtol=0.01).shape == (
        2,
        3,
        4,
    )


def test_weights_near_the_largest_float():
    square = [[0, 1], [1, 2], [2, 3], [3, 0]]
    for sign, shape in ((1, (2, 2)), (-1, (4,))):
        data = build_undirected(4, square, [1e308, 1e-308, sign * 1e308, 1e-308])
        assert factorize_with_both_searches(data).shape == shape


@pytest.mark.parametrize(
    ("first", "second", "shape"),
    [
        ("petersen", "petersen", (2, 10)),
        ("shrikhande", "rook_4x4", (32,)),
        ("shrikhande", "folded_cube_16", (32,)),
        ("bch_15", "bch_15", (2, 256)),
        ("twisted_torus_20x20", "twisted_torus_20x20", (2, 400)),
        ("moebius_8", "hypercube_3", (16,)),
        ("hypercube_5", "cycle_4", (2, 2, 9)),
        ("book_200", "ladder_150", (2, 350)),
        ("w_hypercube", "w_hypercube", (2,) * 7),
        ("w_slow_drift", "w_slow_drift", (2, 300)),
    ],
)
def test_two_components(first, second, shape):
    parts = [to_matrix(build_undirected(*CASES[k][:3])) for k in (first, second)]
    for seed in range(3):
        data = shuffle_data(from_matrix(sp.block_diag(parts)), seed)
        graph = factorize_with_both_searches(data)
        assert graph.shape == shape
        assert_reproduces(graph, data)


@settings(max_examples=40)
@given(SEEDS, st.sampled_from([8, 10, 12]))
def test_components_that_color_refinement_cannot_distinguish(seed, size):
    pair = [nx.random_regular_graph(3, size, seed + k) for k in range(2)]
    assert_matches_oracle(nx.to_numpy_array(nx.disjoint_union(*pair)), seed)


def test_many_components():
    space = sp.block_diag([sp.csr_array((3000, 3000)), sp.csr_array(1 - np.eye(3))])
    data = shuffle_data(build_product(space, nx.to_numpy_array(nx.star_graph(6))))
    graph = factorize(data)
    assert graph.shape == (7, 3003)
    assert_reproduces(graph, data)


@pytest.mark.parametrize("second", ["shrikhande", "rook_4x4"])
def test_matching_resumes_after_each_pause(monkeypatch, second):
    parts = [build_undirected(*CASES[name][:3]) for name in ("shrikhande", second)]
    matrix = sp.block_diag([to_matrix(part) for part in parts])
    data = shuffle_data(build_product(matrix, 1 - np.eye(3)))
    expected = factorize(data)
    monkeypatch.setattr(isomorphism, "STEPS_PER_CALL", 1)
    assert_same_factorization(factorize(data), expected)


def test_coordinates_that_repeat_are_never_accepted():
    with pytest.raises(RuntimeError, match="do not fill their grid"):
        Coordinatization.from_coord(
            np.array([[0, 0], [0, 1], [1, 1], [1, 1]])
        ).compute_flat_indices()


def test_matching_raises_beyond_its_step_limit(monkeypatch):
    monkeypatch.setattr(isomorphism, "MAX_ISOMORPHISM_BASE_STEPS", 0)
    monkeypatch.setattr(isomorphism, "MAX_ISOMORPHISM_STEPS_PER_ARC", 10)
    pair = [nx.random_regular_graph(3, 1000, seed) for seed in range(2)]
    with pytest.raises(ValueError, match="declare the factors"):
        factorize(nx.disjoint_union(*pair))


@pytest.mark.parametrize("directed", [False, True])
def test_los_loop_times_twelve_steps(datasets, directed):
    road = np.loadtxt(datasets / "traffic/los_loop/los_adj.csv", delimiter=",")
    time = np.eye(12, k=1) + (not directed) * np.eye(12, k=-1)
    data = shuffle_data(build_product(time, road))
    graph = factorize_with_both_searches(data)
    assert graph.shape == (12, 207)
    assert is_same_partition(graph.coord[:, 1], data.origin % 207)
    assert_reproduces(graph, data)


def test_movielens_users_times_movies(datasets):
    stored = np.load(datasets / "MovieLens100K/monti_split1.npz")
    edge_indices = [Factor(stored[name]).edge_index for name in ("W_users", "W_movies")]
    data = ProductGraph(*map(Factor, edge_indices)).to_data()
    label = torch.randperm(data.num_nodes)
    graph = factorize(Data(edge_index=label[data.edge_index], num_nodes=len(label)))
    assert graph.shape == (943, 1682)
    assert [f.num_edges for f in graph.factors] == [
        index.size(1) for index in edge_indices
    ]
    # The small component may permute users that an automorphism exchanges.
    user, movie = graph.coord[label].view(943, 1682, 2).unbind(-1)
    assert (movie == movie[0]).all()
    assert (user == user[:, :1]).float().mean() > 0.99
