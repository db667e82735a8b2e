import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.nn import ChebConv, MessagePassing
from torch_geometric.utils import add_self_loops, to_torch_csr_tensor

from tests.networks import draw_layer
from tests.oracles import (
    assert_same_function,
    build_shift,
    call_on_edges,
    compute_anisotropic,
    randomize_parameters,
    sample_factor,
    sample_graph,
)
from tests.oracles import build_adjacency as dense_adjacency
from torch_geometric_product import Factor, ProductGraph, ops, use_backend
from torch_geometric_product.nn import AnisotropicConv


def sample_signal(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


@settings(max_examples=150)
@given(
    draw_layer(),
    st.sampled_from([(), (2,), (2, 3)]),
    st.sampled_from([(1, 3), (3, 1), (9, 17), (33, 5)]),
    st.sampled_from([None, "torch"]),
    st.booleans(),
)
def test_both_calls_equal_the_dense_formula(layer, batch, channels, backend, learn):
    torch.manual_seed(0)
    shape, directed, options = layer
    graph = sample_graph(*shape, directed=directed, signed=True, learnable=learn)
    conv = randomize_parameters(AnisotropicConv(*channels, **options))
    x = sample_signal(*batch, graph.num_nodes, channels[0])
    inputs = [x, *conv.parameters(), *graph.parameters()]
    expected = compute_anisotropic(conv, x, graph)
    with use_backend(backend):
        assert_same_function(conv(x, graph), expected, inputs)
        assert_same_function(call_on_edges(conv, x, graph.to_data()), expected, inputs)
        on_grid = conv(x.unflatten(-2, shape), graph)
        assert_close(on_grid, expected.unflatten(-2, shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("batch", "shape", "channels"),
    [
        (37, (13, 11), (19, 35)),  # whole samples in a tile
        (1, (301, 47), (17, 9)),  # the first axis outside
        (1, (3, 2501), (24, 70)),  # both axes outside
        (1, (40, 23, 19), (16, 8)),
        (300, (2, 3), (1, 130)),
        (3, (9, 7), (128, 128)),  # padded rows
    ],
)
def test_sizes_that_need_tiles_and_threads(batch, shape, channels, dtype):
    factors = [
        Factor(torch.randint(n, (2, 3 * n)), torch.rand(3 * n), n) for n in shape
    ]
    graph = ProductGraph(*factors)
    both = [False] * (len(shape) - 1) + [True]
    conv = AnisotropicConv(*channels, 2, len(shape), bidirectional=both)
    conv = randomize_parameters(conv).to(dtype)
    x = torch.randn(batch, graph.num_nodes, channels[0], dtype=dtype).requires_grad_()
    seed, inputs = torch.randn(*x.shape[:-1], channels[1]), [x, *conv.parameters()]

    def results(y):
        return [y, *torch.autograd.grad(y, inputs, seed.to(dtype))]

    with use_backend("torch"):
        expected = results(conv(x, graph))
    for y in (conv(x, graph), call_on_edges(conv, x, graph.to_data())):
        for actual, reference in zip(results(y), expected, strict=True):
            bound = 100 * torch.finfo(dtype).eps * reference.abs().max().item()
            assert_close(actual, reference, rtol=0, atol=bound)


def test_a_batch_of_different_products_equals_each_alone():
    graphs = [sample_graph(3 + i % 9, 14 - i % 5) for i in range(40)]
    conv = randomize_parameters(AnisotropicConv(32, 24, bidirectional=[True, False]))
    xs = [sample_signal(graph.num_nodes, 32) for graph in graphs]
    batch = Batch.from_data_list([graph.to_data() for graph in graphs])
    alone = torch.cat([conv(x, graph) for x, graph in zip(xs, graphs, strict=True)])
    together = call_on_edges(conv, torch.cat(xs), batch)
    assert_same_function(together, alone, [*xs, *conv.parameters()])


def test_on_a_subgraph_the_first_factor_acts_first(backend):
    data = sample_graph(4, 5).to_data().subgraph(torch.rand(20) < 0.7)
    conv = randomize_parameters(AnisotropicConv(2, 3, basis="monomial"))
    x, coord = sample_signal(data.num_nodes, 2), data.node_coord
    s = [
        build_shift(dense_adjacency(data) * (column[:, None] != column), "sym")
        for column in coord.t()
    ]
    assert not torch.allclose(s[0] @ s[1], s[1] @ s[0])
    expected = conv.bias + sum(
        s[1].matrix_power(j) @ s[0].matrix_power(i) @ x @ theta
        for (i, j), theta in zip(conv.powers, conv.weight, strict=True)
    )
    assert_same_function(
        call_on_edges(conv, x, data), expected, [x, *conv.parameters()]
    )


def test_directed_degree_one_is_conv2d():
    conv = randomize_parameters(AnisotropicConv(2, 3, 1, bidirectional=True))
    kernel = torch.zeros(3, 2, 3, 3, dtype=torch.float64)
    for (i, j), theta in zip(conv.powers, conv.weight, strict=True):
        kernel[:, :, 1 - i, 1 - j] = (-1) ** (i + j) * theta.t()
    x = sample_signal(4, 5, 7, 2)
    expected = torch.conv2d(x.movedim(-1, 1), kernel, conv.bias, padding=1)
    assert_close(
        conv(x, ProductGraph.grid(5, 7, directed=True)), expected.movedim(1, -1)
    )


def test_weights_start_with_the_distribution_of_conv2d():
    weight = AnisotropicConv(32, 64, 1, bidirectional=True).weight
    expected = torch.nn.Conv2d(32, 64, 3).weight
    assert_close(weight.std(), expected.std(), atol=0, rtol=0.02)


@pytest.mark.parametrize("normalization", ["sym", "rw", None])
def test_isotropic_with_and_without_the_built_product(normalization, monkeypatch):
    graph, x = sample_graph(4, 3, 2, signed=True), sample_signal(2, 24, 2)
    options = {"normalization": normalization, "bidirectional": True, "isotropic": True}
    conv = randomize_parameters(AnisotropicConv(2, 3, 2, 3, **options))
    conv(x, graph)
    graph[1].weight.mul_(3)
    expected = compute_anisotropic(conv, x, graph)
    assert_same_function(conv(x, graph), expected, [x, conv.weight])
    monkeypatch.setattr(
        "torch_geometric_product.product.domains.isotropic._MAX_CACHED_SIZE", 0
    )
    assert_same_function(conv(x, graph), expected, [x, conv.weight])


def test_isotropic_is_chebconv():
    graph = sample_graph(5, 4, directed=False)
    conv = randomize_parameters(AnisotropicConv(2, 3, 5, isotropic=True))
    cheb = ChebConv(2, 3, K=6).double()
    cheb.bias = conv.bias
    for lin, theta in zip(cheb.lins, conv.weight, strict=True):
        lin.weight.data = theta.t()
    x, data = sample_signal(20, 2), graph.to_data()
    assert_close(
        conv(x, graph), cheb(x, data.edge_index, data.edge_weight, lambda_max=2.0)
    )


def test_a_directed_path_is_causal_even_past_a_nan(backend):
    graph = ProductGraph(Factor.path(6, directed=True), Factor.cycle(4))
    conv, x = AnisotropicConv(2, 2), torch.randn(6, 4, 2)
    corrupted = x.clone()
    corrupted[3:] = torch.nan
    assert_close(conv(corrupted, graph)[:3], conv(x, graph)[:3])


def test_powers():
    assert len(AnisotropicConv(1, 1).powers) == 9
    assert len(AnisotropicConv(1, 1, terms="total").powers) == 6
    assert len(AnisotropicConv(1, 1, terms="total", bidirectional=True).powers) == 13
    assert AnisotropicConv(1, 1, isotropic=True).powers == [(0,), (1,), (2,)]
    conv = AnisotropicConv(4, 5, [1, 0], bidirectional=True)
    assert conv.powers == [(-1, 0), (0, 0), (1, 0)]
    assert conv.weight.shape == (3, 4, 5)
    assert isinstance(conv, MessagePassing)


def test_flat_signals_follow_the_graphs_own_node_order():
    graph, order = sample_graph(3, 4), torch.randperm(12)
    shuffled = ProductGraph(*graph.factors, coord=graph.to_data().node_coord[order])
    conv, x = randomize_parameters(AnisotropicConv(2, 3)), sample_signal(2, 12, 2)
    expected = conv(x, graph)[:, order]
    assert_close(conv(x[:, order], shuffled), expected)
    assert_close(call_on_edges(conv, x[:, order], shuffled.to_data()), expected)


def test_accepts_edge_formats():
    graph = sample_graph(4, 3)
    conv, x, data = (
        randomize_parameters(AnisotropicConv(2, 3)),
        sample_signal(12, 2),
        graph.to_data(),
    )
    index, weight = add_self_loops(data.edge_index, data.edge_weight, 7.0, 12)
    order = torch.randperm(len(weight))
    index, weight, coord = index[:, order], weight[order], data.node_coord
    expected = conv(x, graph)
    assert_close(conv(x, index.int(), weight[:, None], coord.float()), expected)
    adj_t = to_torch_csr_tensor(index.flip(0), weight, 12)
    for matrix in (adj_t, adj_t.to_sparse_coo(), adj_t.to_sparse_csc()):
        assert_close(conv(x, matrix, node_coord=coord), expected)


def test_lazy_channels():
    graph, x = ProductGraph.grid(3, 4), torch.randn(12, 5)
    conv, fresh = AnisotropicConv(-1, 3), AnisotropicConv(-1, 3)
    fresh.load_state_dict(conv.state_dict())
    assert fresh.in_channels == -1
    y = conv(x, graph)
    assert conv.in_channels == 5
    fresh.load_state_dict(conv.state_dict())
    assert_close(fresh(x, graph), y)


def test_constant_factors_are_normalized_once(monkeypatch):
    graph, conv, x = sample_graph(3, 4), AnisotropicConv(2, 2), torch.randn(12, 2)
    y = conv(x, graph)
    monkeypatch.setattr(Factor, "edges", None)
    monkeypatch.setattr(ops, "plan_matrix", None)
    assert_close(conv(x, graph), y)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a: (
            w := torch.nn.Parameter(a[a > 0]),
            Factor((a > 0).nonzero().t(), w, 4),
        ),
        lambda a: (w := a[a > 0].requires_grad_(), Factor((a > 0).nonzero().t(), w, 4)),
        lambda a: (w := torch.nn.Parameter(a.clone()), w),
        lambda a: (w := torch.nn.Parameter(a.t().clone()), Factor.from_adj_t(w)),
    ],
)
def test_learnable_factors_are_never_stale(wrap):
    weight, factor = wrap(dense_adjacency(sample_factor(4)))
    graph = ProductGraph(factor, Factor.path(3))
    conv, x = randomize_parameters(AnisotropicConv(2, 2)), sample_signal(12, 2)
    with torch.no_grad():
        before = conv(x, graph)
        weight.data.mul_(torch.rand_like(weight))
        assert not torch.allclose(conv(x, graph), before)
    assert_same_function(conv(x, graph), compute_anisotropic(conv, x, graph), [weight])


def test_a_factor_can_be_learned():
    truth = sample_graph(5, 3)
    conv = randomize_parameters(AnisotropicConv(2, 2)).requires_grad_(False)
    guess = Factor(
        truth[0].edge_index, torch.nn.Parameter(torch.zeros(truth[0].num_edges)), 5
    )
    torch.nn.utils.parametrize.register_parametrization(
        guess, "weight", torch.nn.Softplus()
    )
    graph, x = ProductGraph(guess, truth[1]), sample_signal(8, 15, 2).detach()
    optimizer, losses = torch.optim.Adam(graph.parameters(), 0.05, fused=True), []
    for _ in range(150):
        optimizer.zero_grad()
        losses.append((conv(x, graph) - conv(x, truth)).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.01 * losses[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"basis": "chebyshev", "normalization": None}, "use basis='monomial'"),
        ({"basis": "fourier"}, "basis must be one of"),
        ({"degree": -1}, "degree must be at least 0"),
        ({"degree": [1, 2, 3]}, "degree must have one value or 2"),
        ({"degree": [1, 2], "isotropic": True}, "isotropic=True has one"),
        ({"degree": 9, "num_factors": 40}, "terms='total'"),
        ({"terms": "all"}, "terms must be one of"),
    ],
)
def test_init_raises_on_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        AnisotropicConv(2, 2, **options)


def test_chebyshev_raises_on_directed_factor():
    graph = ProductGraph(Factor.cycle(3), Factor.path(4, directed=True))
    conv, x = AnisotropicConv(2, 2, 3), torch.randn(12, 2)
    with pytest.raises(ValueError, match=r"factor 1 is directed.*monomial"):
        conv(x, graph)
    with pytest.raises(ValueError, match="factor 1 is directed"):
        call_on_edges(conv, x, graph.to_data())
    assert AnisotropicConv(2, 2, [3, 2])(x, graph).shape == (12, 2)


GRID = ProductGraph.grid(3, 4)
EDGES, COORD = GRID.to_data().edge_index, GRID.to_data().node_coord
X = torch.zeros(12, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(4, 3, 2), GRID), "axes are swapped"),
        ((torch.zeros(13, 2), GRID), r"\[..., 12, channels\]"),
        ((torch.zeros(12, 5), GRID), "x has 5 channels"),
        ((X.long(), GRID), "x must be a floating-point"),
        ((X.double(), GRID), "x is torch.float64"),
        ((X, ProductGraph.grid(3, 2, 2)), "made for 2 factors"),
        ((X, GRID, torch.ones(34)), "goes with an edge_index"),
        ((X, GRID.to_data()), "must be a ProductGraph, an edge_index"),
        ((X, EDGES), "needs node_coord"),
        ((X, EDGES, None, COORD[:, :1]), r"node_coord must have shape \[12, 2\]"),
        ((X, EDGES + 1, None, COORD), "node 12, which is out of range"),
        ((X, EDGES - 1, None, COORD), "node -1, which is out of range"),
        ((X, EDGES.t(), None, COORD), r"edge_index.t\(\)"),
        ((X, EDGES, torch.full([34], torch.nan), COORD), "NaN"),
        ((X, torch.tensor([[0], [5]]), None, COORD), "exactly one coordinate"),
        ((X, EDGES, None, COORD * 0), "exactly one coordinate"),
    ],
)
def test_forward_raises_on_invalid_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        AnisotropicConv(2, 2)(*arguments)


def test_sparse_features_are_accepted():
    conv, graph, x = AnisotropicConv(6, 2), ProductGraph.grid(2, 3), torch.eye(6)
    assert_close(conv(x.to_sparse(), graph), conv(x, graph))
    assert_close(conv(x.to_sparse_csr(), graph), conv(x, graph))


def test_lazy_layer_keeps_initialized_bias():
    conv = AnisotropicConv(-1, 2)
    torch.nn.init.ones_(conv.bias)
    conv(torch.randn(12, 3), ProductGraph.grid(3, 4))
    assert conv.bias.eq(1).all()


def test_edge_index_call_on_no_nodes():
    empty = torch.empty(2, 0, dtype=torch.long)
    assert AnisotropicConv(2, 3)(torch.empty(0, 2), empty, None, empty.t()).shape == (
        0,
        3,
    )


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
def test_edge_weight_follows_the_stored_entries_of_adj_t(layout):
    adj_t = (torch.rand(5, 5) * (torch.rand(5, 5) < 0.6)).to_sparse(layout=layout)
    conv, x, coord = (
        AnisotropicConv(2, 3, 2, 1),
        torch.randn(5, 2),
        torch.arange(5)[:, None],
    )
    assert_close(conv(x, adj_t, adj_t.values(), coord), conv(x, adj_t, None, coord))
