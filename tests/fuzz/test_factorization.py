"""Any input to the factorization gives a correct result or a clear error."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data

from tests.factorization.oracle import assert_reproduces
from tests.fuzz.mutation import INVALID_VALUES, MUTATORS
from tests.generators import shuffle_data, to_matrix
from torch_geometric_product import ProductGraph, factorize
from torch_geometric_product.transforms import CartesianFactorize

SEARCHES = st.sampled_from(["bfs", "dijkstra"])
ATTRIBUTES = ("edge_index", "edge_weight", "num_nodes", "pos")


def is_path(factor):
    size = factor.num_nodes
    expected = np.eye(size, k=1) + np.eye(size, k=-1)
    return np.array_equal(to_matrix(factor).toarray() != 0, expected)


@st.composite
def draw_matrix(draw):
    size = draw(st.integers(1, 4))
    entries = st.sampled_from([0.0, 1.0, 1.0, 2.0])
    values = draw(st.lists(entries, min_size=size**2, max_size=size**2))
    matrix = np.reshape(values, (size, size))
    return matrix if draw(st.booleans()) else np.minimum(matrix, matrix.T)


@st.composite
def draw_product(draw):
    factors = draw(st.lists(draw_matrix(), min_size=1, max_size=3))
    data = ProductGraph(*factors).to_data()
    data.pos = data.node_coord.double()
    return data.subgraph(torch.tensor(draw(st.permutations(range(data.num_nodes)))))


@settings(max_examples=200)
@given(MUTATORS, draw_product(), SEARCHES)
def test_factorize(mutator, data, search):
    data = mutator.mutate_attributes(data, *ATTRIBUTES)
    with mutator.allow_validation_error(*ATTRIBUTES, "graph"):
        assert_reproduces(factorize(data, search=search), data, 1e-5)


@settings(max_examples=100)
@given(MUTATORS, draw_product(), SEARCHES)
def test_transform(mutator, data, search):
    data = mutator.mutate_attributes(data, *ATTRIBUTES)
    num_factors = mutator.mutate(None, st.integers(1, 4))
    result = None
    with mutator.allow_validation_error(*ATTRIBUTES, "graph", "num_factors"):
        result = CartesianFactorize(num_factors, search=search)(data)
    if result is not None:
        assert num_factors in (None, result.node_coord.size(1))
        assert_reproduces(ProductGraph.from_data(result), data, 1e-5)


@settings(max_examples=150)
@given(MUTATORS, draw_product())
def test_from_data(mutator, data):
    names = ("node_coord", "edge_index", "edge_weight", "num_nodes")
    data = mutator.mutate_attributes(data, *names)
    with mutator.allow_validation_error(*names, "graph"):
        assert_reproduces(ProductGraph.from_data(data), data, 1e-5)


@settings(max_examples=60)
@given(MUTATORS, st.lists(draw_matrix(), min_size=2, max_size=3))
def test_like(mutator, factors):
    data = shuffle_data(ProductGraph(*factors).to_data())
    axes = st.one_of(st.none(), st.sampled_from(factors), draw_matrix())
    like = mutator.mutate(factors[::-1], st.lists(axes, min_size=1, max_size=3))
    with mutator.allow_validation_error("like"):
        graph = factorize(data, like=like)
        assert graph.num_factors == len(like)
        assert_reproduces(graph, data)
        for known, actual in zip(like, graph.factors, strict=True):
            if known is not None:
                expected = known - np.diag(known.diagonal())
                assert (to_matrix(actual).toarray() == expected).all()


@settings(max_examples=100)
@given(MUTATORS)
def test_options(mutator):
    data = ProductGraph.grid(2, 3).to_data()
    options = mutator.mutate_one(
        rtol=1e-5, search="bfs", like=None, weight=None, num_factors=2
    )
    with mutator.allow_validation_error(*options, "the factor"):
        result = CartesianFactorize(**options)(data)
        assert_reproduces(ProductGraph.from_data(result), data)
    with mutator.allow_validation_error(*options, "the factor"):
        assert_reproduces(factorize(data, **options), data)


@settings(max_examples=100)
@given(MUTATORS)
def test_non_graph_input(mutator):
    invalid_data = INVALID_VALUES.map(
        lambda value: Data(edge_index=value, node_coord=value, num_nodes=1)
    )
    single_node = ProductGraph.grid(1).to_data()
    graph = mutator.mutate(single_node, INVALID_VALUES | invalid_data)
    for call in (factorize, CartesianFactorize(None), ProductGraph.from_data):
        with mutator.allow_validation_error(
            "graph", "data", "Data", "edge_index", "node_coord"
        ):
            assert call(graph).num_nodes == 1


@settings(max_examples=200)
@given(MUTATORS, draw_product())
def test_regroup_and_orient(mutator, data):
    graph = ProductGraph.from_data(data)
    entries = st.integers(-1, 2) | INVALID_VALUES | st.lists(st.integers(0, 2))
    axes = mutator.draw(st.permutations(range(graph.num_factors)))
    axes = mutator.mutate(axes, st.lists(entries))
    with mutator.allow_validation_error("axis", "axes", "name"):
        assert_reproduces(graph.regroup(*axes), data)

    # Only a path or a cycle has an orientation.
    mutator.is_valid &= all(is_path(factor) for factor in graph.factors)
    with mutator.allow_validation_error("axis", "axes", "name", "factor"):
        oriented = to_matrix(graph.orient(*axes).to_data()).toarray()
        assert (oriented == to_matrix(data).toarray())[oriented != 0].all()
