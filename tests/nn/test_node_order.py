"""What needs an order follows a factor's edges, and not the numbers of its nodes."""

import pytest
import torch
from torch.testing import assert_close

from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.nn import (
    AnisotropicConv,
    AxisModule,
    ProductConv,
    ProductPool,
)

PATH = torch.ones(7).diag(1)
FORWARD_MATRICES = {
    "path": lambda: PATH,
    "lags_1_and_2": lambda: PATH + PATH @ PATH,
    "triangular": lambda: torch.ones(8, 8).triu(1),
    "with_loops": lambda: torch.ones(8, 8).triu(),
    "learnable": lambda: torch.nn.Parameter(PATH.clone()),
    "for_each_sample": lambda: PATH[None],
}
NUMBERINGS = {
    "shuffled": torch.tensor([3, 7, 0, 5, 1, 6, 2, 4]),
    "reversed": torch.arange(8).flip(0),
}


def count_noncausal_pairs(function, step):
    """Count the pairs (output node, input node) whose input is at a later step."""
    jacobian = torch.autograd.functional.jacobian(function, torch.randn(len(step), 2))
    return int(((jacobian.abs().sum((1, 3)) > 0) & (step[:, None] < step)).sum())


@pytest.mark.parametrize("clusters", [2, 3, [0, 0, 0, 1, 2, 2, 5, 5]], ids=str)
@pytest.mark.parametrize("name", FORWARD_MATRICES)
def test_unpool_is_causal_where_all_edges_run_forward(name, clusters):
    pool = ProductPool(ProductGraph(FORWARD_MATRICES[name]()), [clusters])
    path_pool = ProductPool(ProductGraph(Factor.path(8, directed=True)), [clusters])
    x = torch.randn(8, 2)
    assert_close(pool.unpool(pool(x)), path_pool.unpool(path_pool(x)))
    assert count_noncausal_pairs(lambda x: pool.unpool(pool(x)), torch.arange(8)) == 0


@pytest.mark.parametrize("name", ["lags_1_and_2", "triangular", "learnable"])
def test_unpool_raises_if_clusters_interleave_along_forward_edges(name):
    pool = ProductPool(ProductGraph(FORWARD_MATRICES[name]()), [[0, 1] * 4])
    y = torch.tensor([[10.0], [20.0]])
    with pytest.raises(ValueError, match="pass causal=False"):
        pool.unpool(y)
    assert pool.unpool(y, causal=False).flatten().tolist() == [10, 20] * 4


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("form", ["edges", "parameter", "for_each_sample"])
@pytest.mark.parametrize("name", NUMBERINGS)
def test_renumbered_path_gives_the_renumbered_result(name, form, directed):
    node = NUMBERINGS[name]  # at each step
    if not directed and node[0] > node[-1]:  # it is read from its lower end
        node = node.flip(0)
    path = Factor.path(8, directed)
    matrix = torch.zeros(8, 8).index_put(tuple(node[path.edge_index]), torch.ones(()))
    forms = {
        "edges": matrix,
        "parameter": torch.nn.Parameter(matrix),
        "for_each_sample": matrix[None],
    }
    gru = ProductConv([AxisModule(torch.nn.GRU(2, 2, batch_first=True))])

    def run_layers(graph, x):
        pool = ProductPool(graph, [3])
        return pool.unpool(gru(pool(gru(x, graph)), pool.graph))

    x = torch.randn(8, 2)
    actual = run_layers(ProductGraph(forms[form]), x)
    assert_close(actual[node], run_layers(ProductGraph(path), x[node]))


@pytest.mark.parametrize("build_chain", [Factor.path, Factor.cycle])
def test_stride_merges_adjacent_nodes_of_a_shuffled_chain(build_chain):
    node = NUMBERINGS["shuffled"]
    factor = Factor(node[build_chain(8).edge_index])
    pool = ProductPool(ProductGraph(factor), [2], reduce="sum")
    pairs = pool(torch.eye(8)).nonzero()[:, 1].view(4, 2)
    assert all(pair in factor.edge_index.t().tolist() for pair in pairs.tolist())


@pytest.mark.parametrize("kind", ["renumbered", "subgraph", "isotropic"])
def test_a_nan_does_not_travel_backward_in_time(kind, backend):
    node = torch.arange(8)
    if kind == "renumbered":
        node = NUMBERINGS["shuffled"]
    time = Factor(node[Factor.path(8, directed=True).edge_index])
    graph = ProductGraph(time, Factor.cycle(3))
    if kind == "subgraph":
        graph = graph.subgraph(torch.arange(24).view(8, 3) % 7 > 0)
    x = torch.randn(8, 3, 1).index_fill(0, node[-1], torch.nan)
    y = AnisotropicConv(1, 1, isotropic=kind == "isotropic")(x, graph)
    assert y[node[:-1]].isfinite().all()


@pytest.mark.parametrize(
    "change",
    [
        lambda graph: graph.orient(0),
        lambda graph: graph.regroup(2, 1, 0),
        lambda graph: graph.regroup([0, 2], 1),
        lambda graph: ProductPool(graph, {0: 2}),
    ],
)
def test_steps_of_a_factor_with_a_matrix_for_each_cannot_change(change):
    backward = Factor(Factor.path(4, directed=True).edge_index.flip(0))
    graph = ProductGraph(backward, torch.rand(1, 4, 3, 3), Factor.path(4))
    with pytest.raises(ValueError, match="a matrix for each of its steps"):
        change(graph)
    assert graph.regroup(2, time=0, road=1).shape == (4, 4, 3)


class TimeMajorGRU(torch.nn.Module):
    def __init__(self, transposes):
        super().__init__()
        self.gru = torch.nn.GRU(4, 4)
        self.dims = (0, 1) if transposes else (0, 0)

    def forward(self, x):
        return self.gru(x.transpose(*self.dims))[0].transpose(*self.dims)


class BatchCentering(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(
    "build_module",
    [
        lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GRU(4, 4)),
        lambda: torch.nn.Sequential(torch.nn.TransformerEncoderLayer(4, 2, 8)),
        lambda: TimeMajorGRU(transposes=False),
        lambda: torch.nn.Softmax(dim=0),
        BatchCentering,
    ],
)
def test_axis_module_rejects_a_module_that_mixes_samples(build_module):
    graph = ProductGraph.grid(6, 5)
    with pytest.raises(ValueError, match="would mix samples"):
        ProductConv([AxisModule(build_module()), None])(torch.randn(3, 6, 5, 4), graph)


def test_axis_module_accepts_a_module_that_transposes_for_its_submodule():
    norm = torch.nn.BatchNorm1d(6)
    module = torch.nn.Sequential(TimeMajorGRU(True), torch.nn.Dropout(), norm)
    conv = ProductConv([AxisModule(module), None])
    graph = ProductGraph.grid(6, 5)
    x = torch.randn(3, 6, 5, 4)
    conv(x, graph)
    assert (norm.training, norm.num_batches_tracked) == (True, 1)
    assert_close(conv.eval()(x, graph)[1], conv(x[1], graph))
