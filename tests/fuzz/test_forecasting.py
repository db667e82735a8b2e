"""Any input to the calls for sensors × time gives a correct result or a clear error."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.nn import GATConv, GCNConv

from tests.fuzz.mutation import MUTATORS
from tests.oracles import compute_anisotropic
from torch_geometric_product import (
    AdaptiveFactor,
    Factor,
    ProductGraph,
    WaveletBasis,
    factorize,
)
from torch_geometric_product.models import ProductForecaster
from torch_geometric_product.nn import (
    AnisotropicConv,
    AxisModule,
    ProductConv,
    ProductPool,
)
from torch_geometric_product.plot import plot_factors, plot_filter

FACTORS = {
    "any_length": lambda: Factor.path(None),
    "per_sample": lambda: Factor(torch.rand(2, 3, 3)),
    "adaptive": lambda: AdaptiveFactor(3, 2),
    "low_rank": lambda: AdaptiveFactor(3, 2, low_rank=True),
}
LAYERS = {
    "anisotropic": lambda: AnisotropicConv(2, 2, dilation=2),
    "isotropic": lambda: AnisotropicConv(2, 2, isotropic=True, off_axis=True),
    "fused": lambda: ProductConv([GCNConv(2, 2)] * 2, off_axis_conv=GCNConv(2, 2)),
    "generic": lambda: ProductConv([GATConv(2, 2)] * 2),
    "module": lambda: ProductConv([AxisModule(torch.nn.Softmax(1)), None]),
}
GRAPH_CALLS = {
    "repr": repr,
    "double": lambda graph: graph.double(),
    "num_edges": lambda graph: graph[0].num_edges,
    "to_data": ProductGraph.to_data,
    "to_grid": lambda graph: graph.to_grid(torch.ones(2, 12, 1)),
    "find_defects": ProductGraph.find_defects,
    "reorder": lambda graph: graph.regroup(1, 0),
    "merge": lambda graph: graph.regroup([0, 1]),
    "orient": ProductGraph.orient,
    "subgraph": lambda graph: graph.subgraph(torch.ones(3, 4, dtype=torch.bool)),
    "like": lambda graph: factorize(torch.ones(3, 3), like=[graph[0]]),
    "pool": lambda graph: ProductPool(graph, [[0, 0, 1], 2]).graph,
    "forecaster": lambda graph: ProductForecaster(3, 4, 1, graph=graph[0])(
        torch.ones(2, 4, 3, 1)
    ),
    "wavelets": WaveletBasis.from_product,
    "plot_factors": plot_factors,
    "plot_filter": lambda graph: plot_filter(AnisotropicConv(1, 1), graph),
}
FACTOR_NAMES = "factor", "Factor", "like"


@pytest.mark.parametrize("call", GRAPH_CALLS)
@settings(max_examples=20)
@given(MUTATORS)
def test_factor_without_fixed_edges_in_every_call(call, mutator):
    build_factor = mutator.mutate(
        lambda: Factor.cycle(3), st.sampled_from(list(FACTORS.values()))
    )
    graph = ProductGraph(build_factor(), Factor.path(4))
    with mutator.allow_validation_error(*FACTOR_NAMES):
        GRAPH_CALLS[call](graph)


@settings(max_examples=300)
@given(
    MUTATORS,
    st.sampled_from(list(FACTORS)),
    st.sampled_from(list(LAYERS)),
    st.sampled_from([(2, 3, 4, 2), (2, 12, 2), (2, 5, 3, 4, 2)]),
)
def test_signal_on_a_factor_without_fixed_edges(mutator, factor, layer, shape):
    graph = ProductGraph(FACTORS[factor](), Factor.path(4))
    x = mutator.mutate(torch.randn(shape))
    mutator.is_valid &= (factor, layer) != ("per_sample", "generic")
    mutator.is_valid &= factor != "any_length" or len(shape) > 3
    with mutator.allow_validation_error("x", "channels", *FACTOR_NAMES):
        y = LAYERS[layer]()(x, graph)
        if y.requires_grad:
            y.sum().backward()
        assert y.shape == x.shape


@settings(max_examples=150)
@given(MUTATORS)
def test_matrix_for_each_sample(mutator):
    arguments = mutator.mutate_one(
        edge_index=torch.arange(18.0).view(2, 3, 3),
        edge_weight=None,
        num_nodes=None,
        edge_attr=None,
    )
    conv = AnisotropicConv(1, 2, num_factors=1).double()
    x = torch.randn(2, 3, 1).double()
    with mutator.allow_validation_error(*arguments, "x", "factor"):
        y = conv(x, ProductGraph(Factor(**arguments)))
        matrices = torch.as_tensor(arguments["edge_index"]).expand(2, 3, 3)
        for i, matrix in enumerate(matrices):
            assert_close(y[i], compute_anisotropic(conv, x[i], ProductGraph(matrix)))


@settings(max_examples=60)
@given(MUTATORS)
def test_adaptive_factor(mutator):
    arguments = mutator.mutate_one(num_nodes=3, rank=2, low_rank=False)
    with mutator.allow_validation_error(*arguments):
        weight = AdaptiveFactor(**arguments).weight
        assert_close(weight.sum(0), torch.ones(arguments["num_nodes"]))


@settings(max_examples=40)
@given(MUTATORS)
def test_axis_module(mutator):
    arguments = mutator.mutate_one(module=torch.nn.Identity(), channels_first=False)
    x = torch.randn(2, 3, 4, 2)
    with mutator.allow_validation_error(*arguments):
        conv = ProductConv([None, AxisModule(**arguments)])
        assert_close(conv(x, ProductGraph.grid(3, 4)), x)


@settings(max_examples=200)
@given(MUTATORS)
def test_pool_options(mutator):
    arguments = mutator.mutate_one(
        graph=ProductGraph(time=Factor.path(4, True), road=Factor.cycle(3)),
        key="time",
        stride=2,
        cluster=torch.tensor([5, 0, 5]),
        clusters=None,
        reduce="mean",
    )
    graph, key, stride, cluster, clusters, reduce = arguments.values()
    if clusters is None:
        key = str(key) if isinstance(key, list | dict) else key
        clusters = {key: stride, -1: cluster}
    with mutator.allow_validation_error(*arguments, "axis", "name"):
        pool = ProductPool(graph, clusters, reduce)
        y = pool(torch.ones(2, 4, 3, 1))
        assert y.shape == (2, *pool.graph.shape, 1)
        assert y.sum() == (24 if reduce == "sum" else y.numel())


@settings(max_examples=250)
@given(
    MUTATORS,
    st.sampled_from([5, None]),
    st.sampled_from(["mean", "max"]),
    st.booleans(),
)
def test_pool_signals(mutator, length, reduce, has_like):
    graph = ProductGraph(Factor.path(length, True), Factor.cycle(3))
    pool = ProductPool(graph, [2, [0, 1, 0]], reduce)
    x = torch.randn(2, 5, 3, 2)
    x, y = mutator.mutate_one(x=x, y=pool(x)).values()
    with mutator.allow_validation_error("x"):
        assert pool.unpool(pool(x), x).shape == x.shape
    with mutator.allow_validation_error("x", "y", "like"):
        z = pool.unpool(y, x if has_like else None)
        assert z.size(-1) == y.size(-1)


FORECASTER_OPTIONS = {
    "num_nodes": 3,
    "steps": 4,
    "horizon": 2,
    "channels": 1,
    "graph": Factor.cycle(3),
    "quantiles": None,
    "node_embeddings": True,
    "learned_rank": 2,
    "calendar": (4, 3),
    "season_rank": 2,
    "covariate_channels": 1,
    "hidden_channels": 2,
    "patch_size": 3,
    "num_layers": 1,
    "graph_degree": 1,
    "time_degree": 1,
    "dropout": 0.0,
}


@settings(max_examples=250)
@given(MUTATORS)
def test_forecaster_options(mutator):
    options = mutator.mutate_one(**FORECASTER_OPTIONS)
    with mutator.allow_validation_error(*options):
        model = ProductForecaster(**options)
        shape = 2, model.steps, model.num_nodes
        count = model.covariate_channels
        y = model(
            torch.randn(*shape, model.channels),
            time=torch.arange(2) if model.calendar else None,
            covariates=torch.randn(*shape, count) if count else None,
        )
        assert y.shape[:4] == (2, model.horizon, model.num_nodes, model.channels)
        assert y.isfinite().all()


@settings(max_examples=200)
@given(MUTATORS)
def test_forecaster_inputs(mutator):
    inputs = mutator.mutate_one(
        x=torch.ones(2, 4, 3, 1),
        time=torch.arange(2),
        mask=torch.ones(2, 4, 3, 1, dtype=torch.bool),
        covariates=torch.ones(2, 6, 1, 1),
    )
    with mutator.allow_validation_error(*inputs):
        y = ProductForecaster(**FORECASTER_OPTIONS)(**inputs)
        y.sum().backward()
        assert y.shape == (2, 2, 3, 1)


def test_forecaster_accepts_an_empty_batch():
    model = ProductForecaster(3, 4, 2, graph=Factor.cycle(3), calendar=(4,))
    assert model(torch.ones(0, 4, 3, 1), torch.arange(0)).shape == (0, 2, 3, 1)
