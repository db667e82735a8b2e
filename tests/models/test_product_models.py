import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch_geometric.nn import ChebConv, EdgeConv, GATConv, GCNConv, GINConv, GINEConv
from torch_geometric.utils import to_undirected

from tests.oracles import (
    assert_same_function,
    compute_anisotropic,
    randomize_parameters,
    sample_graph,
)
from torch_geometric_product import Factor, ProductGraph, WaveletBasis
from torch_geometric_product.models import (
    MatrixCompletion,
    ProductGNN,
    _sampled_filter,
    matrix_completion,
)

EDGE_LAYERS = ["polynomial", "sum", "composition", "tree"]


@pytest.mark.parametrize("layer", EDGE_LAYERS)
def test_edge_index_call_matches_product_graph_call(layer):
    # to_data has no self loops.
    graph = ProductGraph(*(Factor(*f.edges()) for f in sample_graph(5, 3).factors))
    model = ProductGNN(3, 8, 2, 4, layer=layer).double()
    x, data = torch.randn(15, 3).double(), graph.to_data()
    flat = model(x, data.edge_index, data.edge_weight, node_coord=data.node_coord)
    assert_close(model(x.view(5, 3, 3), graph), flat.view(5, 3, 4))


@pytest.mark.parametrize("layer", EDGE_LAYERS)
def test_a_directed_path_is_causal(layer):
    graph = ProductGraph(Factor.path(6, directed=True), Factor.cycle(4))
    x = torch.randn(6, 4, 3, requires_grad=True)
    ProductGNN(3, 8, 2, layer=layer)(x, graph)[2].sum().backward()
    assert (x.grad.abs().sum((1, 2)) > 0).tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    "options",
    [{"layer": name} for name in [*EDGE_LAYERS, "wavelet"]]
    + [{"layer": "sum", "conv": [GCNConv, GATConv], "depth": 2}]
    + [{"layer": "sum", "conv": GINConv}],
    ids=str,
)
def test_every_parameter_trains_and_is_reset(options):
    graph = ProductGraph.grid(5, 3)
    if options["layer"] == "wavelet":
        graph = WaveletBasis.from_product(graph)
    model = ProductGNN(3, 8, 2, 4, **options)
    model(torch.randn(2, 15, 3), graph).square().sum().backward()
    for parameter in model.parameters():
        assert parameter.grad.any()
        parameter.data.fill_(7)
    model.reset_parameters()
    assert not any((parameter == 7).any() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "gcn"}, "layer"),
        ({"layer": "sum", "conv": GCNConv(8, 8)}, "conv must be a class"),
        ({"layer": "sum", "conv": [GCNConv]}, "one for each of num_factors"),
        ({"layer": "sum", "conv": GINEConv}, "pass conv=lambda"),
        ({"layer": "sum", "conv": EdgeConv}, "pass conv=lambda"),
        ({"layer": "sum", "conv": ChebConv}, "'K'.*pass conv=lambda"),
    ],
)
def test_product_gnn_raises_on_invalid_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ProductGNN(3, 8, 2, **options)


def test_product_gnn_accepts_sparse_x():
    model, graph, x = ProductGNN(6, 8, 1), ProductGraph.grid(2, 3), torch.eye(6)
    assert_close(model(x.to_sparse(), graph), model(x, graph))


def test_product_gnn_accepts_a_path_of_any_length():
    model, x = ProductGNN(3, 8, 1), torch.randn(4, 5, 3)
    graph = ProductGraph(Factor.cycle(4), Factor.path(None))
    expected = model(x, ProductGraph(Factor.cycle(4), Factor.path(5)))
    assert_close(model(x, graph), expected)


def build_smooth_ratings():
    """Return ratings that are smooth along both cycles, and have no bias terms."""
    pairs = torch.cartesian_prod(torch.arange(24), torch.arange(30))
    pairs = pairs[torch.randperm(len(pairs))].t()
    rating = 3 + 2 * (pairs[0] * torch.pi / 12).sin() * (pairs[1] * torch.pi / 15).sin()
    return ProductGraph(Factor.cycle(24), Factor.cycle(30)), pairs, rating


@pytest.mark.parametrize("options", [{"rank": 0}, {"channels": 0, "rank": 16}], ids=str)
def test_each_term_completes_a_matrix(options):
    graph, pairs, rating = build_smooth_ratings()
    known, model = (pairs[:, :500], rating[:500]), MatrixCompletion(graph, **options)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(100):
        optimizer.zero_grad()
        model.loss(*known, penalty=0.1).backward()
        optimizer.step()
    error = model.eval()(*known, pairs[:, 500:]) - rating[500:]
    assert error.square().mean().sqrt() < 0.5 * rating.std()


def predict_densely(model, pairs, rating, query):
    """The model's formula, on whole matrices."""
    std, mean = torch.std_mean(rating, correction=0)
    score, shape = (rating - mean) / std, model.graph.shape
    count, total = (
        torch.zeros(shape).double().index_put_(tuple(pairs), value, accumulate=True)
        for value in (torch.ones_like(score), score)
    )
    user_bias = count.new_zeros(shape[0], 1)
    for _ in range(3):
        item_bias = (total - count * user_bias).sum(0) / (count.sum(0) + 3)
        user_bias = ((total - count * item_bias).sum(1) / (count.sum(1) + 5))[:, None]
    x = torch.stack([total - count * (user_bias + item_bias), count], dim=-1)
    counts = count.sum(1, keepdim=True), count.sum(0, keepdim=True)
    p = x.flatten(1) @ model.embeddings[0] / (counts[0] + 10).sqrt()
    q = x.transpose(0, 1).flatten(1) @ model.embeddings[1] / (counts[1].t() + 10).sqrt()
    terms = [user_bias, item_bias, p @ q.t()]
    features = torch.broadcast_tensors(*terms, *(n.log1p() / 2 - 2 for n in counts))
    filtered = compute_anisotropic(model.conv, x.flatten(0, 1), model.graph)
    head = model.head(torch.dstack([*features, 4 * filtered.unflatten(0, shape)]))
    return (mean + std * (head[..., 0] + sum(terms)))[tuple(query)]


@pytest.mark.parametrize("query_count", [0, 1, 60])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"degree": [3, 0], "basis": "monomial", "bias": False},
        {"bidirectional": [False, True], "terms": "total", "normalization": None},
        {"bidirectional": True, "dilation": [2, 1], "normalization": ["rw", "sym"]},
        {"isotropic": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("entry_operations", [0, math.inf])
def test_matrix_completion_equals_its_dense_formula(
    options, query_count, entry_operations, backend, monkeypatch
):
    monkeypatch.setattr(matrix_completion, "ENTRY_OPERATIONS", entry_operations)
    monkeypatch.setattr(_sampled_filter, "_BLOCK_ENTRIES", 100)
    model = MatrixCompletion(sample_graph(7, 11), rank=3, **options)
    model = randomize_parameters(model).double().eval()
    pairs, query = (  # both have duplicates
        torch.stack([torch.randint(size, (count,)) for size in (7, 11)])
        for count in (40, query_count)
    )
    arguments = pairs, torch.randn(40).double(), query
    assert_same_function(
        model(*arguments), predict_densely(model, *arguments), list(model.parameters())
    )


def test_matrix_completion_compiles():
    graph, pairs, rating = build_smooth_ratings()
    model = MatrixCompletion(graph).double().eval()
    arguments = pairs[:, :500], rating[:500], pairs[:, 500:]
    compiled = torch.compile(model, backend="aot_eager")
    outputs = compiled(*arguments), model(*arguments)
    parameters = list(model.parameters())
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.square().sum(), parameters) for y in outputs))


def test_matrix_completion_leaves_its_inputs_resizable():
    model = MatrixCompletion(ProductGraph.grid(60, 70))
    inputs = torch.randint(5, (2, 9)), torch.randn(9), torch.randint(5, (2, 3))
    model(*inputs).sum().backward()
    for tensor in (*inputs, *model.parameters()):
        assert tensor.untyped_storage().resizable()


def test_a_hub_takes_the_dense_filter(monkeypatch):
    """Each leaf of a star reaches all others, which costs more than 50 whole rows."""
    monkeypatch.setattr(_sampled_filter._Axis, "compute_rows", None)
    items = torch.arange(2000)
    star = Factor(to_undirected(torch.stack([0 * items, items])))
    model = MatrixCompletion(ProductGraph(Factor.path(50), star), rank=0)
    pairs = torch.stack([items % 50, items])
    assert model(pairs, torch.rand(2000), pairs).isfinite().all()


def test_hooks_and_forward_mode_reach_the_filter():
    model = MatrixCompletion(ProductGraph.grid(60, 70), rank=0).double()
    pairs, (rating, tangent) = torch.randint(5, (2, 9)), torch.randn(2, 9).double()

    def predict(rating):
        return model(pairs, rating, pairs)

    expected = torch.autograd.functional.jvp(predict, rating, tangent)[1]
    with forward_ad.dual_level():
        dual = predict(forward_ad.make_dual(rating, tangent))
        assert_close(forward_ad.unpack_dual(dual).tangent, expected)
    before = predict(rating)
    model.conv.register_forward_hook(lambda *arguments: 2 * arguments[2])
    assert not torch.allclose(predict(rating), before)


def test_a_huge_matrix_costs_only_its_ratings():
    """On cycles, a prediction depends only on the ratings near its query."""
    pairs, rating = torch.randint(10, 20, (2, 60)), torch.randn(60)
    small, huge = (
        MatrixCompletion(ProductGraph(*map(Factor.cycle, shape)), rank=0).eval()
        for shape in ((30, 40), (200_000, 100_000))
    )
    huge.conv, huge.head = small.conv, small.head
    assert_close(huge(pairs, rating, pairs), small(pairs, rating, pairs))
    with pytest.raises(ValueError, match="isotropic=False"):
        MatrixCompletion(huge.graph, isotropic=True)
    with pytest.raises(ValueError, match="constant ratings"):
        huge(pairs, rating.requires_grad_(), pairs)


def test_ratings_may_have_any_order_and_scale():
    graph, pairs, rating = build_smooth_ratings()
    model, query = MatrixCompletion(graph).eval(), pairs[:, 500:]
    pairs, rating = pairs[:, :500], rating[:500]
    rescaled = model(pairs.flip(1).int(), 20 * rating.flip(0).double() - 7, query)
    assert_close((rescaled + 7) / 20, model(pairs, rating, query), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("pairs", "rating", "message"),
    [
        ([[0, 24], [1, 2]], [1, 2], "holds user 24"),
        ([[0, 1], [1, -2]], [1, 2], "holds item -2"),
        ([[0, 1], [1, 2], [2, 3]], [1, 2, 3], r"edge_index.t\(\)"),
        ([[0, 1], [1, 2]], [1, torch.nan], "rating"),
    ],
)
def test_loss_raises_on_invalid_ratings(pairs, rating, message):
    with pytest.raises(ValueError, match=message):
        MatrixCompletion(build_smooth_ratings()[0]).loss(
            *map(torch.tensor, (pairs, rating))
        )


def test_chebconv_forecast_has_a_history_or_raises():
    graph = ProductGraph(Factor.path(4, directed=True), Factor.cycle(3))
    x = torch.randn(4, 3, 2, requires_grad=True)

    def build_model(**options):
        return ProductGNN(
            2, 8, 1, layer="sum", conv=lambda *n: ChebConv(*n, 2, **options)
        )

    for form in (graph, graph.subgraph(torch.arange(12).view(4, 3) != 5)):
        with pytest.raises(ValueError, match="normalization='rw'"):
            build_model()(x, form)
    build_model()(x, ProductGraph.grid(4, 3).subgraph(torch.rand(4, 3) < 0.8))
    build_model(normalization="rw")(x, graph)[-1].sum().backward()
    assert x.grad[-2].any()


def test_masked_cells_reach_neither_the_output_nor_the_gradients():
    mask, x = torch.rand(4, 5) < 0.7, torch.randn(2, 4, 5, 3)
    graph, model = ProductGraph.grid(4, 5).subgraph(mask), ProductGNN(3, 8, 2, 1)
    x[:, ~mask] = torch.nan
    y = model(x, graph)
    assert_close(y[:, mask], model(x[:, mask], graph))
    assert not y[:, ~mask].any()
    y.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
