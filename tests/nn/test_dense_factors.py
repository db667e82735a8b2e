"""Dense and learned factors, whose results must not depend on the gradient mode."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import nn as pyg

from tests.oracles import (
    assert_same_function,
    compute_anisotropic,
    randomize_parameters,
    sample_factor,
)
from torch_geometric_product import AdaptiveFactor, Factor, ProductGraph
from torch_geometric_product.models import ProductGNN
from torch_geometric_product.nn import AnisotropicConv, ProductConv
from torch_geometric_product.product.adjacency import DenseAdjacency

TIME = Factor.path(4, directed=True)
NORMALIZATIONS = ["sym", "rw", "adjacency", None]
LAYERS = {
    "anisotropic": lambda: AnisotropicConv(3, 3, bidirectional=True),
    "isotropic": lambda: AnisotropicConv(3, 3, isotropic=True),
    "gcn": lambda: ProductConv([None, pyg.GCNConv(3, 3, improved=True)]),
    "gcn_no_loops": lambda: ProductConv(
        [None, pyg.GCNConv(3, 3, add_self_loops=False)]
    ),
    "sage": lambda: ProductConv([None, pyg.SAGEConv(3, 3)]),
    "graph_mean": lambda: ProductConv([None, pyg.GraphConv(3, 3, aggr="mean")]),
    "cheb": lambda: ProductConv([None, pyg.ChebConv(3, 3, 3, None)]),
    "gin": lambda: ProductConv([None, pyg.GINConv(torch.nn.Linear(3, 3))]),
    "gat": lambda: ProductConv([None, pyg.GATConv(3, 3)]),
}


def sample_matrix(*shape):
    """Half of the entries are zero, on the diagonal too."""
    return torch.randn(*shape, dtype=torch.float64).relu().requires_grad_()


def to_edge_list(matrix):
    index = matrix.nonzero().t()
    return Factor(index, matrix[*index].detach(), len(matrix))


def test_model_output_is_independent_of_grad_mode():
    query, key = (torch.randn(20, 8, requires_grad=True) for _ in range(2))
    model, x = ProductGNN(3, 16, 2, 1, layer="sum").eval(), torch.randn(2, 4, 20, 3)
    expected = model(x, ProductGraph(TIME, (query @ key.T).relu()))
    with torch.no_grad():
        assert_close(model(x, ProductGraph(TIME, (query @ key.T).relu())), expected)


@pytest.mark.parametrize("size", [7, 70])
@pytest.mark.parametrize("name", LAYERS)
def test_a_zero_entry_is_no_edge_in_any_mode(name, size, backend):
    conv, matrix = randomize_parameters(LAYERS[name]()), sample_matrix(size, size)
    x = torch.randn(2, 4, size, 3, dtype=torch.float64)
    expected = conv(x, ProductGraph(TIME, to_edge_list(matrix)))
    with torch.no_grad():
        in_validation = Factor(matrix + 0)
    assert in_validation.is_dense == (size >= 64)
    for factor in (
        matrix,
        matrix.detach(),
        in_validation,
        Factor.from_adj_t(matrix.t()),
    ):
        assert_close(conv(x, ProductGraph(TIME, factor)), expected)


@pytest.mark.parametrize("isotropic", [False, True])
@pytest.mark.parametrize("normalization", NORMALIZATIONS)
@pytest.mark.parametrize("kind", ["matrix", "adaptive", "low_rank"])
def test_gradients_equal_the_dense_formula(
    kind, normalization, isotropic, backend, monkeypatch
):
    """Zero entries get a gradient too, and no edge list is built."""
    factor = (
        Factor(torch.nn.Parameter(sample_matrix(6, 6)))
        if kind == "matrix"
        else AdaptiveFactor(6, 2, low_rank=kind == "low_rank").double()
    )
    options = {"normalization": normalization, "isotropic": isotropic}
    conv = randomize_parameters(AnisotropicConv(2, 3, bidirectional=True, **options))
    x = torch.randn(2, 24, 2, dtype=torch.float64, requires_grad=True)
    monkeypatch.setattr(DenseAdjacency, "get_edges", None)
    for graph in (ProductGraph(TIME, factor), ProductGraph(factor, TIME)):
        inputs = [x, conv.weight, *factor.parameters()]
        assert_same_function(
            conv(x, graph), compute_anisotropic(conv, x, graph), inputs
        )


@pytest.mark.parametrize("low_rank", [False, True])
def test_adaptive_weights_are_a_softmax_over_sources(low_rank):
    factor = AdaptiveFactor(5, 3, low_rank=low_rank)
    q, k = factor.query, factor.key
    expected = q.softmax(1) @ k.softmax(0).T if low_rank else (q @ k.T).softmax(1)
    assert_close(factor.weight.t(), expected)
    assert_close(factor.weight.sum(0), torch.ones(5))
    assert set(factor.state_dict()) == {"query", "key"}


def test_low_rank_factor_never_builds_its_matrix():
    size = 200_000  # the matrix would take 160 GB
    graph = ProductGraph(AdaptiveFactor(size, 2, low_rank=True))
    conv = AnisotropicConv(1, 1, 1, 1, normalization="adjacency", bias=False)
    assert_close(
        conv(torch.ones(size, 1), graph),
        conv.weight.sum(0).expand(size, 1),
        atol=1e-3,
        rtol=0,
    )
    with pytest.raises(ValueError, match="normalization='adjacency'"):
        AnisotropicConv(1, 1, 1, 1)(torch.ones(size, 1), graph)
    with pytest.raises(ValueError, match="low_rank=True"):
        AdaptiveFactor(size)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "gat"])
def test_one_matrix_for_each_sample(name, axis, backend):
    conv, matrices, other = (
        randomize_parameters(LAYERS[name]()),
        sample_matrix(3, 5, 5),
        sample_factor(4),
    )

    def build_graph(matrix):
        return ProductGraph(*[matrix, other][:: -1 if axis else 1])

    x = torch.randn(3, 2, 20, 3, dtype=torch.float64, requires_grad=True)
    each = [conv(z, build_graph(m)) for z, m in zip(x, matrices, strict=True)]
    actual = conv(x, build_graph(matrices))
    assert_same_function(actual, torch.stack(each), [x, matrices, *conv.parameters()])


def test_matrices_for_each_sample_raise_where_unsupported():
    graph, x = (
        ProductGraph(TIME, sample_matrix(3, 5, 5).float()),
        torch.randn(3, 4, 5, 3),
    )
    with pytest.raises(ValueError, match="one matrix for each sample"):
        LAYERS["gat"]()(x, graph)
    for signal in (x[:2], x[0]):
        with pytest.raises(ValueError, match="each of 3 samples"):
            LAYERS["anisotropic"]()(signal, graph)


def test_factor_created_in_forward_compiles_whole():
    conv, x = AnisotropicConv(3, 3), torch.randn(2, 4, 5, 3)

    def forward(scores):
        return conv(x, ProductGraph(TIME, scores.softmax(1)))

    scores = torch.randn(2, 5, 5, requires_grad=True)
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    assert_same_function(compiled(scores), forward(scores), [scores])


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_chebyshev_check_compares_the_weights(requires_grad, is_sparse):
    conv, x = AnisotropicConv(3, 3, [2, 12]), torch.randn(4, 20, 3)
    scores = torch.randn(20, 20, requires_grad=requires_grad)

    def build_graph(matrix):
        index = torch.ones(20, 20).nonzero().t()
        return ProductGraph(
            TIME, Factor(index, matrix.flatten()) if is_sparse else matrix
        )

    assert conv(x, build_graph((scores + scores.T).exp())).abs().max() < 100
    with pytest.raises(ValueError, match="monomial"):
        conv(x, build_graph(scores.softmax(1)))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_edge_attr_has_a_row_for_each_entry_or_for_each_edge(requires_grad):
    matrix, attr = sample_matrix(5, 5).requires_grad_(requires_grad), torch.randn(25, 2)
    expected = attr[matrix.flatten() != 0]
    for rows in (attr, expected):
        assert_close(Factor(matrix, edge_attr=rows).edge_attr, expected)


def test_learnable_matrix_that_is_no_parameter_follows_the_graph():
    graph = ProductGraph(sample_matrix(5, 5).float().detach().requires_grad_()).to(
        "meta"
    )
    conv = AnisotropicConv(2, 2, num_factors=1).to("meta")
    assert conv(torch.randn(5, 2, device="meta"), graph).is_meta


def test_autocast_leaves_the_cached_matrix_exact():
    conv, x = AnisotropicConv(2, 2, 1, 1, dilation=3), torch.randn(64, 2)
    with torch.no_grad():
        graph, fresh = (ProductGraph(matrix) for matrix in [torch.rand(64, 64)] * 2)
    with torch.autocast("cpu", torch.bfloat16):
        conv(x, graph)
    assert_close(conv(x, graph), conv(x, fresh))


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("normalization", NORMALIZATIONS)
@pytest.mark.parametrize("name", ["anisotropic", "isotropic", "composition"])
def test_one_matrix_for_each_step(name, normalization, batch_size, backend):
    """The edge_index call has no restriction on which edges each step has."""
    options = {"normalization": normalization, "isotropic": name == "isotropic"}
    conv = AnisotropicConv(3, 2, bidirectional=True, **options)
    if name == "composition":
        conv = ProductConv([pyg.GraphConv(3, 3), pyg.GCNConv(3, 2)], name)
    conv = randomize_parameters(conv)
    matrices = sample_matrix(batch_size, 4, 5, 5).detach() * (1 - torch.eye(5))
    x = torch.randn(3, 2, 20, 3, dtype=torch.float64, requires_grad=True)
    coord = ProductGraph.grid(4, 5).to_data().node_coord
    expected = []
    for z, steps in zip(x, matrices.expand(3, -1, -1, -1), strict=True):
        matrix = torch.block_diag(*steps) + torch.ones(15).diag(5)
        index = matrix.nonzero().t()
        expected.append(conv(z, index, matrix[*index], coord))
    actual = conv(x, ProductGraph(TIME, matrices))
    assert_same_function(actual, torch.stack(expected), [x, *conv.parameters()])


def test_matrices_for_each_step_have_gradients():
    conv = randomize_parameters(AnisotropicConv(1, 1))
    x = torch.randn(2, 4, 2, 1, dtype=torch.float64)
    matrices = (torch.rand(1, 4, 2, 2, dtype=torch.float64) + 1).requires_grad_()
    assert torch.autograd.gradcheck(lambda m: conv(x, ProductGraph(TIME, m)), matrices)


def test_matrices_for_each_step_need_a_preceding_axis_of_steps():
    matrices = torch.rand(1, 3, 5, 5)
    for factors in [(TIME, matrices), (matrices, TIME)]:
        with pytest.raises(ValueError, match="a factor of 3 nodes right before it"):
            AnisotropicConv(3, 3)(torch.randn(2, 20, 3), ProductGraph(*factors))
