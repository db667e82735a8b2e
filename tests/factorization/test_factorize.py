"""Inputs, errors and the order of axes."""

import json
import os
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.utils import add_self_loops, to_networkx

from tests.factorization.oracle import (
    assert_reproduces,
    assert_same_factorization,
    is_same_partition,
)
from tests.generators import (
    build_kronecker_sum,
    build_product,
    build_undirected,
    build_weighted_grid,
    shuffle_data,
    to_matrix,
)
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product._array_graph.sorting import sort_with_indices
from torch_geometric_product.factorization import factorize
from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.transforms import CartesianFactorize

TIME = np.diag([1.0, 2.0], k=1)
ROAD = nx.to_numpy_array(nx.house_graph()) * np.arange(1.0, 6.0)


def build_path(size):
    return nx.to_numpy_array(nx.path_graph(size))


def reorder_edges(data):
    order = torch.randperm(data.num_edges)
    return Data(None, data.edge_index[:, order], weight=data.edge_weight[order])


def add_duplicate_loops(data):
    loops = add_self_loops(data.edge_index, data.edge_weight, fill_value=-1.0)
    index, weight = add_self_loops(*loops)
    return Data(edge_index=index, edge_weight=weight)


FORMATS = {
    "reordered": reorder_edges,
    "loops": add_duplicate_loops,
    "networkx": lambda data: to_networkx(data, edge_attrs=["edge_weight"]),
    "scipy": to_matrix,
    "dense": lambda data: torch.from_numpy(to_matrix(data).toarray()),
    "narrow": lambda data: Data(
        edge_index=data.edge_index.short(), edge_weight=data.edge_weight.bfloat16()
    ),
    "strided": lambda data: Data(
        edge_index=data.edge_index.t().contiguous().t(),
        edge_weight=data.edge_weight.clone().requires_grad_(),
    ),
}


@pytest.mark.filterwarnings("ignore:Unable to accurately infer 'num_nodes'")
@pytest.mark.parametrize("search", ["bfs", "dijkstra"])
@pytest.mark.parametrize("graph_format", FORMATS)
def test_accepts_edge_formats(graph_format, search):
    data = shuffle_data(build_product(TIME, ROAD))
    assert_same_factorization(
        factorize(FORMATS[graph_format](data), search=search), factorize(data)
    )


def test_input_is_unchanged_and_dtype_is_kept():
    data = shuffle_data(build_product(TIME, ROAD))
    data.edge_weight = data.edge_weight.half()
    before = data.clone()
    graph = factorize(data)
    assert graph[0].edge_weight.dtype == torch.half
    assert torch.equal(data.edge_index, before.edge_index)
    assert torch.equal(data.edge_weight, before.edge_weight)


def test_weight_names_an_attribute():
    data = build_product(TIME, ROAD)
    data.cost = torch.rand(data.num_edges)
    assert factorize(data).shape == (3, 5)
    assert factorize(data, weight="cost").shape == (15,)


def test_layers_see_the_input_order():
    declared = ProductGraph(TIME, ROAD)
    data = shuffle_data(declared.to_data())
    conv, x = AnisotropicConv(2, 3).double(), torch.randn(15, 2).double()
    expected = conv(x, declared)[data.origin]
    torch.testing.assert_close(conv(x[data.origin], factorize(data)), expected)


def test_graphs_without_edges():
    assert factorize(Data(num_nodes=6)).shape == (6,)
    single = factorize(Data(num_nodes=1))
    assert (single.shape, single.coord.shape) == ((), (1, 0))
    assert single.to_data().num_nodes == 1


def build_data(*pairs, **attributes):
    return Data(edge_index=torch.tensor(pairs).t(), num_nodes=3, **attributes)


def build_weighted_edge(value):
    return build_data((0, 1), edge_weight=torch.tensor([value]))


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (build_weighted_edge(float("nan")), {}, "NaN or infinite.*replace them"),
        (build_weighted_edge(float("inf")), {}, "NaN or infinite.*replace them"),
        (
            build_data((0, 1), (1, 2), (1, 2)),
            {},
            "duplicate edges, such as 1 → 2.*coalesce",
        ),
        (nx.MultiGraph([(0, 1), (0, 1)]), {}, "duplicate edges"),
        (build_data((0, 3)), {}, "out of range"),
        (build_data((0, -1)), {}, "out of range"),
        (Data(num_nodes=0), {}, "empty.*at least one node"),
        (nx.Graph(), {}, "empty"),
        (Data(num_nodes=10**12), {}, "above the limit"),
        (
            build_weighted_edge(0.0),
            {"search": "dijkstra"},
            "positive weights.*search='bfs'",
        ),
        (
            build_weighted_edge(-1.0),
            {"search": "dijkstra"},
            "positive weights.*search='bfs'",
        ),
        (build_weighted_edge(1.0), {"search": "dfs"}, "search must be one of"),
        (build_weighted_edge(1.0), {"rtol": -1}, "rtol must be"),
        (build_weighted_edge(1.0), {"rtol": float("nan")}, "rtol must be"),
        (build_weighted_edge(1.0), {"like": Factor.path(3)}, "like must be a list"),
        (
            build_path(6),
            {"like": [Factor.path(3), None]},
            r"like\[0\].*is not a factor",
        ),
        (build_product(TIME, ROAD), {"like": [TIME]}, r"leaves out.*add None"),
        (build_product(TIME, ROAD), {"like": [2 * TIME, None]}, "is not a factor"),
        ("grid", {}, "graph must be a Data"),
    ],
)
def test_factorize_raises_on_invalid_input(graph, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        factorize(graph, **options)


@pytest.mark.parametrize("bits", [5, 52, 56])
def test_stable_sort_with_and_without_buckets(bits):
    key = np.random.default_rng(0).integers(2**bits, size=500).repeat(4)
    expected, result = key.argsort(kind="stable"), key.copy()
    assert (sort_with_indices(result, bits) == expected).all()
    assert (result == key[expected]).all()


@pytest.mark.parametrize("shape", [(4, 4), (3, 3, 3), (3, 7), (2, 2, 2, 2)])
def test_row_major_product_gets_its_own_coordinates(shape):
    data = ProductGraph.grid(*shape).to_data()
    assert torch.equal(factorize(data).coord, data.node_coord)


def build_spider(*legs):
    graph = nx.Graph()
    for leg, length in enumerate(legs):
        nx.add_path(graph, ["body", *((leg, k) for k in range(length))])
    return nx.to_numpy_array(graph)


@pytest.mark.parametrize(
    "pair",
    [
        (build_path(5), build_path(6)),
        (build_path(5), nx.to_numpy_array(nx.cycle_graph(5))),
        (build_path(5), build_spider(1, 1, 2)),
        (build_path(5), 2 * build_path(5)),
        (build_spider(9, 10, 11), build_spider(10, 10, 10)),
        (np.eye(3, k=1), np.array([[0, 1, 0], [0, 0, 0], [0, 1, 0.0]])),
    ],
    ids=["nodes", "edges", "degrees", "weights", "far_structure", "direction"],
)
def test_axes_do_not_depend_on_the_numbering(pair):
    first_axes = set()
    for seed in range(8):
        data = shuffle_data(build_product(*pair), seed)
        actual = factorize(data).coord[:, 0]
        first_axes.add(is_same_partition(actual, data.origin // len(pair[1])))
    assert len(first_axes) == 1


@pytest.mark.parametrize("like", [None, [None, Factor.path(6)]])
def test_pos_orders_equal_factors_and_their_nodes(like):
    data = ProductGraph.grid(6, 6).to_data()
    for seed in range(5):
        data.pos = data.node_coord + 0.3 * torch.rand(36, 2)
        shuffled = shuffle_data(data, seed)
        coord = factorize(shuffled, like=like).coord
        assert torch.equal(coord, data.node_coord[shuffled.origin])


@pytest.mark.parametrize("with_pos", [False, True])
def test_components_agree_on_equal_axes_and_their_directions(with_pos):
    """Without pos, each component could be transposed or reflected separately."""
    disconnected = sp.block_diag([ROAD, sp.coo_array((2, 2)), TIME])
    data = ProductGraph(Factor.path(4), Factor.path(4), disconnected).to_data()
    for seed in range(4 if with_pos else 1):
        shuffled, expected = data, data.node_coord
        if with_pos:
            data.pos = data.node_coord + 0.3 * torch.rand(160, 3)
            shuffled = shuffle_data(data, seed)
            expected = expected[shuffled.origin]
        assert torch.equal(factorize(shuffled).coord, expected)


def test_like_raises_if_weights_drift_beyond_rtol():
    def compute_weight(axis, point):
        return 1 + 0.008 * (point[1] / 2 + point[2] / 3) * (axis == 0)

    data = build_undirected(*build_weighted_grid((2, 3, 4), compute_weight))
    with pytest.raises(ValueError, match="raise rtol"):
        factorize(data, rtol=0.01, like=[Factor.path(2), None])


def test_runs_on_the_device_of_the_graph(device):
    data = shuffle_data(build_product(TIME, ROAD))
    data.edge_weight = data.edge_weight.float()
    data = data.to(device)
    graph = factorize(data).orient().regroup(1, 0)
    assert graph.coord.device == graph[1].edge_weight.device == data.edge_index.device
    assert ProductGraph.from_data(graph.to_data()).shape == (5, 3)


def test_every_option_reads_a_graph_on_a_device(device):
    data = ProductGraph(Factor.path(6), Factor.path(7)).to_data()
    data.pos = data.node_coord.float()
    data.edge_weight = torch.rand(data.num_edges) + 1
    data.edge_attr = torch.ones(data.num_edges, 2)
    masked = data.subgraph(torch.arange(42) != 10).to(device)
    like = [Factor.path(6).to(device), None]
    graph = factorize(masked, approximate=True, like=like, search="dijkstra")
    assert torch.equal(graph.coord, masked.node_coord)
    batch = Batch.from_data_list([masked, masked])
    transform = CartesianFactorize(like=like, approximate=True)
    assert torch.equal(transform(batch).node_coord, graph.coord.repeat(2, 1))


def test_from_data_reads_a_multigraph_with_features_on_a_device(device):
    index = Factor.cycle(5).edge_index.repeat(1, 2)
    factor = Factor(index, torch.rand(20), edge_attr=torch.rand(20, 2))
    data = ProductGraph(Factor.path(3), factor).to_data().to(device)
    graph = ProductGraph.from_data(data)
    assert graph.shape == (3, 5)
    assert graph[1].edge_attr.device == data.edge_attr.device


def test_input_storage_stays_resizable():
    data = ProductGraph(TIME, ROAD).to_data().clone()
    data.pos = torch.rand(15, 2, dtype=torch.float64)
    factorize(data, approximate=True, num_factors=3)
    CartesianFactorize()(data)
    ProductGraph.from_data(data).orient()
    for key in ("edge_index", "edge_weight", "pos", "node_coord"):
        assert data[key].untyped_storage().resizable(), key


@pytest.mark.parametrize("size", [3, 6, 9])
def test_like_pins_time_whatever_the_size_of_space(size):
    steps = 0.5 * np.eye(6, k=1)
    data = shuffle_data(build_product(nx.to_numpy_array(nx.cycle_graph(size)), steps))
    graph = factorize(data, like=[Factor.path(6, directed=True), None])
    assert torch.equal(graph.coord[:, 0], data.origin % 6)
    assert_reproduces(graph, data)


@pytest.mark.parametrize(
    "known",
    [
        nx.to_numpy_array(nx.cycle_graph(4)),
        build_kronecker_sum(build_path(2), TIME).toarray(),
        scipy.linalg.block_diag(ROAD, [[0]], build_path(2)),
        scipy.linalg.block_diag(ROAD, ROAD),
        np.zeros((1, 1)),
    ],
    ids=["square", "product", "disconnected", "repeated", "one_node"],
)
def test_like_gives_the_known_factor_itself(known):
    data = shuffle_data(build_product(known, build_path(2), build_path(7)))
    graph = factorize(data, like=[None, known])
    assert graph.shape == (14, len(known))
    assert (to_matrix(graph[1]).toarray() == known).all()
    assert_reproduces(graph, data)


def test_unweighted_like_matches_a_factor_that_weights_make_prime():
    square = np.roll(np.diag([1.0, 2, 3, 4]), 1, axis=1)
    data = shuffle_data(build_product(square + square.T, build_path(3)))
    graph = factorize(data, like=[Factor.cycle(4), Factor.path(3)])
    assert graph.shape == (4, 3)
    assert_reproduces(graph, data)


SENSORS = nx.to_numpy_array(nx.barabasi_albert_graph(20, 1, 1))
USERS = scipy.linalg.block_diag(ROAD, [[0]], [[0]], build_path(2))
ITEMS = scipy.linalg.block_diag(build_path(3), [[0]], TIME)


@pytest.mark.parametrize(
    "factors",
    [
        (TIME, SENSORS),
        (SENSORS, build_path(4)),
        (build_path(5), build_path(5)),
        (build_path(4), USERS),
        (USERS, build_path(4), build_path(4)),
    ],
    ids=["time_first", "time_last", "square", "disconnected", "disconnected_square"],
)
def test_pos_does_not_renumber_a_row_major_product(factors):
    data = ProductGraph(*factors).to_data()
    expected = factorize(data).coord
    assert sorted(expected.t().tolist()) == sorted(data.node_coord.t().tolist())
    for pos in (torch.rand(data.num_nodes, 2), -data.node_coord.flip(1).float()):
        assert torch.equal(factorize(data.update({"pos": pos})).coord, expected)


def test_pos_does_not_renumber_an_axis_next_to_a_composite_factor():
    data = ProductGraph(Factor.cycle(4), SENSORS).to_data()
    data.pos = torch.rand(20, 2).repeat(4, 1)
    assert torch.equal(factorize(data).coord[:, -1], data.node_coord[:, 1])


@pytest.mark.parametrize(
    ("factors", "unknown_axis"),
    [
        ((SENSORS, build_path(4), build_path(4)), 0),
        ((build_path(3), nx.cycle_graph(4)), 1),
        ((USERS, ITEMS), 1),
        ((USERS, USERS), None),
    ],
    ids=["equal_axes", "composite", "unknown_disconnected", "equal_disconnected"],
)
def test_like_does_not_renumber_a_row_major_product(factors, unknown_axis):
    data = ProductGraph(*factors).to_data()
    like = [None if axis == unknown_axis else f for axis, f in enumerate(factors)]
    assert torch.equal(factorize(data, like=like).coord, data.node_coord)


@pytest.mark.parametrize(
    "factors",
    [
        (USERS, ITEMS),
        (USERS, build_path(4), USERS),
        (build_kronecker_sum(build_path(2), ITEMS).toarray(), USERS),
        (np.zeros((2, 2)), np.zeros((3, 3)), ITEMS),
    ],
    ids=["two", "equal", "composite", "three"],
)
def test_like_matches_several_disconnected_factors(factors):
    data = shuffle_data(build_product(*factors))
    graph = factorize(data, like=factors)
    assert_reproduces(graph, data)
    for actual, expected in zip(graph.factors, factors, strict=True):
        assert (to_matrix(actual).toarray() == expected).all()


def test_like_raises_on_wrong_disconnected_factors():
    data = shuffle_data(build_product(USERS, ITEMS))
    with pytest.raises(ValueError, match=r"like\[0\] × like\[1\].*not a factor"):
        factorize(data, like=[USERS, 2 * ITEMS])
    with pytest.raises(ValueError, match="all must be"):
        factorize(data, like=[USERS, None])


def test_kernels_give_the_same_result_without_the_jit(tmp_path):
    data = shuffle_data(build_product(ITEMS, build_path(3), build_path(3)))
    data.pos = torch.rand(data.num_nodes, 2)
    ladder = nx.cartesian_product(nx.circulant_graph(8, [1, 4]), nx.path_graph(2))
    calls = [(data, {"search": "dijkstra", "like": [None, ITEMS]}), (ladder, {})]
    torch.save(calls, tmp_path / "calls.pt")
    script = (
        "import torch, warnings; from torch_geometric_product import factorize;"
        "warnings.simplefilter('error', RuntimeWarning);"
        f"calls = torch.load({str(tmp_path / 'calls.pt')!r}, weights_only=False);"
        "print([factorize(g, **options).coord.tolist() for g, options in calls])"
    )
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment)
    expected = [factorize(graph, **options).coord.tolist() for graph, options in calls]
    assert json.loads(output) == expected
