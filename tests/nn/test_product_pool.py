"""ProductPool, against Kronecker products of assignment matrices."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.networks import Model, PooledConv, compute_gradients, sample_signal
from tests.oracles import (
    assert_same_function,
    build_adjacency,
    build_kronecker_product,
    sample_graph,
)
from torch_geometric_product import (
    AdaptiveFactor,
    Factor,
    NearProductGraph,
    ProductGraph,
)
from torch_geometric_product._graph_io import Edges
from torch_geometric_product.nn import AnisotropicConv, ProductPool

CLUSTER = torch.tensor([7, 2, 7, 9, 2])


def build_assignment(size, entry):
    """Return the 0/1 matrix ``[nodes, clusters]``."""
    if entry is None or isinstance(entry, int):
        entry = [node // (entry or 1) for node in range(size)]
    return (torch.as_tensor(entry)[:, None] == torch.as_tensor(entry).unique()).double()


def coarsen_matrix(matrix, assignment):
    coarse = assignment.t() @ matrix @ assignment
    return coarse * (1 - torch.eye(assignment.size(1)))


@st.composite
def draw_poolings(draw):
    shape = draw(st.lists(st.integers(3, 6), min_size=1, max_size=3))
    vectors = [st.lists(st.integers(-1, 3), min_size=n, max_size=n) for n in shape]
    return shape, [draw(st.none() | st.integers(1, 7) | vector) for vector in vectors]


@settings(max_examples=40)
@given(draw_poolings(), st.sampled_from(["mean", "sum", "max"]), st.booleans())
def test_pool_and_unpool_match_the_dense_oracle(pooling, reduce, is_shuffled):
    shape, entries = pooling
    torch.manual_seed(0)
    factors = [Factor(torch.rand(size, size).double()) for size in shape]
    assignments = list(map(build_assignment, shape, entries, strict=True))
    assignment, graph = build_kronecker_product(assignments), ProductGraph(*factors)
    if is_shuffled:
        order = torch.randperm(graph.num_nodes)
        graph = ProductGraph(*factors, coord=graph.to_data().node_coord[order])
        assignment = assignment[order]
    pool = ProductPool(graph, entries, reduce)
    x = torch.randn(2, graph.num_nodes, 3, dtype=torch.float64, requires_grad=True)
    if reduce == "max":
        expected = torch.stack([x[:, c > 0].amax(1) for c in assignment.t()], 1)
    else:
        expected = (assignment / (assignment.sum(0) if reduce == "mean" else 1)).t() @ x
    assert_same_function(pool(x), expected, [x])
    assert_same_function(pool.unpool(expected), assignment @ expected, [x])
    if len(shape) > 1:
        y = pool(graph.to_grid(x))
        assert_close(y, expected.unflatten(1, pool.graph.shape))
        assert_close(pool.unpool(y), graph.to_grid(assignment @ expected))
        assert_close(pool.unpool(y, like=x), assignment @ expected)
    for fine, coarse, part in zip(
        factors, pool.graph.factors, assignments, strict=True
    ):
        if coarse is not fine:
            assert_close(
                build_adjacency(coarse), coarsen_matrix(build_adjacency(fine), part)
            )


def test_coarse_graph_keeps_names_paths_and_edge_features():
    road = sample_graph(5, attr=2)[0]
    graph = ProductGraph(Factor.cycle(3), time=Factor.path(7, True), road=road)
    coarse = ProductPool(graph, {"time": 2, -1: CLUSTER}).graph
    assert coarse.names == graph.names
    assert coarse[0] is graph[0]
    assert coarse["time"].edge_index.tolist() == [[0, 1, 2], [1, 2, 3]]
    assert coarse["time"].edge_weight.tolist() == [1, 1, 1]
    is_between = CLUSTER[road.edge_index[0]] != CLUSTER[road.edge_index[1]]
    assert_close(coarse["road"].edge_attr.sum(0), road.edge_attr[is_between].sum(0))


@pytest.mark.parametrize(
    "build_factor",
    [
        lambda: sample_graph(5, learnable=True)[0],
        lambda: Factor(torch.nn.Parameter(torch.rand(5, 5))),
        lambda: AdaptiveFactor(5, 2),
        lambda: AdaptiveFactor(5, 2, low_rank=True),
    ],
    ids=["edges", "dense", "adaptive", "low_rank"],
)
def test_coarse_graph_follows_a_learnable_factor(build_factor):
    factor = build_factor().double()
    pool = ProductPool(ProductGraph(factor), [CLUSTER])
    for _ in range(2):
        expected = coarsen_matrix(build_adjacency(factor), build_assignment(5, CLUSTER))
        assert_same_function(
            build_adjacency(pool.graph[0]), expected, [*pool.parameters()]
        )
        with torch.no_grad():
            next(pool.parameters()).mul_(2)


def test_pooling_a_dense_learnable_factor_compiles_and_works_with_torch_func():
    graph = ProductGraph(AdaptiveFactor(5, 2), Factor.cycle(3))
    model, x = Model(PooledConv(graph, [CLUSTER, 2]), None).double(), sample_signal(2)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compute_gradients(compiled, x), compute_gradients(model, x))
    actual = torch.func.grad(
        lambda p: torch.func.functional_call(model, p, x).square().sum()
    )(dict(model.named_parameters()))
    assert_close([*actual.values()], compute_gradients(model, x))


def test_each_sample_has_its_own_coarse_matrix():
    matrices = torch.rand(2, 5, 5, dtype=torch.float64)
    pool = ProductPool(ProductGraph(Factor(matrices)), [CLUSTER])
    expected = coarsen_matrix(matrices, build_assignment(5, CLUSTER))
    assert_close(pool.graph[0].weight, expected)


@pytest.mark.parametrize(
    ("length", "entry"), [(7, 3), (None, 3), (7, [0, 0, 0, 4, 4, 4, 5])], ids=str
)
def test_pool_filter_and_unpool_are_causal(length, entry):
    graph = ProductGraph(time=Factor.path(length, True), road=Factor.cycle(5))
    pool = ProductPool(graph, {"time": entry, "road": CLUSTER})
    conv, x = AnisotropicConv(1, 1), torch.randn(7, 5, 1)

    def list_latest_inputs(**options):
        def run(x):
            return pool.unpool(conv(pool(x), pool.graph), x, **options)

        is_read = torch.autograd.functional.jacobian(run, x).ne(0).any((1, 2, 4, 5))
        return (is_read * torch.arange(1, 8)).amax(1).sub(1).tolist()

    assert list_latest_inputs() == [-1, -1, 2, 2, 2, 5, 6]
    assert list_latest_inputs(causal=False) == [2, 2, 2, 5, 5, 5, 6]


@pytest.mark.parametrize("length", [1, 4, 9])
def test_path_of_any_length_matches_a_fixed_one(length):
    free, fixed = (
        ProductPool(ProductGraph(Factor.cycle(3), Factor.path(n, True)), {1: 2})
        for n in (None, length)
    )
    x = torch.randn(2, 3, length, 4)
    assert_close(free(x), fixed(x))
    assert_close(free.unpool(free(x), x), fixed.unpool(fixed(x)))
    assert free.unpool(free(x)).size(2) == length + length % 2


def test_mean_in_half_precision_does_not_overflow():
    pool = ProductPool(ProductGraph(Factor.cycle(5000)), [torch.zeros(5000).long()])
    assert pool(torch.full((5000, 1), 300, dtype=torch.float16)).item() == 300


@pytest.mark.parametrize(
    ("clusters", "error", "message"),
    [
        (2, TypeError, "dict by factor"),
        ([2], TypeError, "each of the 2 factors"),
        ({"hour": 2}, ValueError, "name must be one of"),
        ({"time": 0}, ValueError, "stride must be at least 1"),
        ({"time": 2, 0: 2}, ValueError, "two keys"),
        ({"road": [0, 1]}, ValueError, "num_nodes=5"),
        ({"road": torch.rand(5)}, TypeError, "whole numbers"),
        ({"time": [0, 1, 0, 1]}, ValueError, "causal"),
    ],
)
def test_constructor_raises_on_invalid_clusters(clusters, error, message):
    graph = ProductGraph(time=Factor.path(4, True), road=Factor.cycle(5))
    with pytest.raises(error, match=message):
        ProductPool(graph, clusters)


def test_calls_raise_on_a_signal_of_the_other_graph():
    pool = ProductPool(ProductGraph.grid(4, 5), [2, None])
    with pytest.raises(ValueError, match=r"\(4, 5\)"):
        pool(torch.randn(2, 5, 1))
    with pytest.raises(ValueError, match=r"\(2, 5\)"):
        pool.unpool(torch.randn(4, 5, 1))


@pytest.mark.parametrize("reduce", ["mean", "sum", "max"])
@pytest.mark.parametrize("is_flat", [False, True])
def test_subgraph_reduces_over_its_kept_cells(reduce, is_flat):
    is_kept = torch.ones(4, 6, dtype=torch.bool)
    is_kept[0, :3] = is_kept[2:, 4:] = False
    x = torch.randn(3, 4, 6, 2).masked_fill(~is_kept[..., None], torch.nan)
    windows = x.view(3, 2, 2, 3, 2, 2)
    expected = {
        "mean": windows.nanmean((2, 4)),
        "sum": windows.nansum((2, 4)),
        "max": windows.nan_to_num(-torch.inf).amax((2, 4)),
    }[reduce]
    expected[:, 1, 2] = 0  # this cluster has no cell
    pool = ProductPool(ProductGraph.grid(4, 6).subgraph(is_kept), [2, 2], reduce)
    restored = expected.repeat_interleave(2, 1).repeat_interleave(2, 2)
    restored = restored * is_kept[..., None]
    if is_flat:
        x = x[:, is_kept]
        expected = expected.flatten(1, 2)[:, :5]
        restored = restored[:, is_kept]
    assert (pool.graph.shape, pool.graph.num_nodes) == ((2, 3), 5)
    assert_close(pool(x), expected)
    assert_close(pool.unpool(pool(x)), restored)


def test_unpool_is_causal_on_a_subgraph():
    graph = ProductGraph(Factor.path(6, directed=True), Factor.path(2))
    is_kept = torch.ones(6, 2, dtype=torch.bool)
    is_kept[2:4, 1] = False
    pool = ProductPool(graph.subgraph(is_kept), {0: 2}, "max")
    step = torch.arange(1.0, 7).view(6, 1, 1).expand(6, 2, 1)
    actual = pool.unpool(pool(step))[..., 0].t()
    assert actual.tolist() == [[0, 2, 2, 4, 4, 6], [0, 2, 0, 0, 0, 6]]


def test_unpool_asks_for_like_if_the_form_is_ambiguous():
    graph = ProductGraph(time=Factor.path(12, directed=True), road=Factor.cycle(5))
    pool = ProductPool(graph, {"time": 12})
    assert pool.unpool(pool(torch.randn(2, 60, 3))).shape == (2, 60, 3)
    x = torch.randn(1, 60, 3)
    assert pool.unpool(pool(x), x).shape == (1, 60, 3)
    with pytest.raises(ValueError, match="as like"):
        pool.unpool(pool(x))


@pytest.mark.parametrize("dilation", [1, 2])
def test_pooled_low_rank_factor_stays_low_rank(dilation):
    conv = AnisotropicConv(1, 2, 2, 1, normalization="adjacency", dilation=dilation)
    coarse = ProductPool(ProductGraph(AdaptiveFactor(10, low_rank=True)), [2]).graph
    x = torch.randn(5, 1)
    assert_close(conv(x, coarse), conv(x, ProductGraph(coarse[0].weight)))
    large = ProductPool(ProductGraph(AdaptiveFactor(200_000, 2, low_rank=True)), [2])
    assert conv(torch.randn(100_000, 1), large.graph).isfinite().all()


def test_own_edges_pool_as_the_same_induced_edges_do():
    product = ProductGraph.grid(4, 3)
    induced = product.subgraph(torch.arange(12).view(4, 3) > 0)
    edges = Edges(induced.to_data().edge_index, None, 11)
    own = NearProductGraph(*product.factors, coord=induced.coord, edges=edges)
    expected, actual = (
        build_adjacency(ProductPool(graph, {0: 2}).graph.to_data())
        for graph in (induced, own)
    )
    assert_close(actual, expected)


def test_coarse_subgraph_may_have_as_many_nodes_as_columns():
    mask = torch.arange(16).view(4, 4) < 8
    pool = ProductPool(ProductGraph.grid(4, 4).subgraph(mask), [2, 2])
    assert pool(torch.ones(5, 4, 4, 1))[0, ..., 0].tolist() == [[1, 1], [0, 0]]
