"""A conv inside a ProductConv equals that conv on each fiber alone, or is rejected."""

import networkx as nx
import pytest
import torch
import torch_geometric.transforms as T
from torch.nn import Linear
from torch.testing import assert_close
from torch_geometric import explain
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data
from torch_geometric.utils import from_networkx, sort_edge_index

from tests.test_docs import ROOT
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.nn import AnisotropicConv, ProductConv

# Sorted by target, with a self loop at node 1.
EDGE_INDEX = torch.tensor([[1, 3, 0, 1, 2, 1, 4, 0, 2], [0, 0, 1, 1, 1, 2, 2, 3, 4]])
C, WEIGHT, ATTR = 4, "edge_weight", "edge_attr"
DEGREES = torch.tensor([0, 2, 2, 1])


def build_sequential(arguments):
    return pyg.Sequential(arguments, [(pyg.GCNConv(C, C), f"{arguments} -> x")])


def modify(conv, name, value):
    setattr(conv, name, value)
    return conv


# Each conv, and the edge values that a PyG user passes to it.
SUPPORTED = {
    "AGNNConv": (pyg.AGNNConv,),
    "APPNP": (lambda: pyg.APPNP(2, 0.1), WEIGHT),
    "ARMAConv": (lambda: pyg.ARMAConv(C, C, 2, 2), WEIGHT),
    "AntiSymmetricConv": (lambda: pyg.AntiSymmetricConv(C), WEIGHT),
    "CGConv": (lambda: pyg.CGConv(C, 3), ATTR),
    "ChebConv": (lambda: pyg.ChebConv(C, C, 3), WEIGHT),
    "ClusterGCNConv": (lambda: pyg.ClusterGCNConv(C, C, 0.5),),
    "DirGNNConv": (lambda: pyg.DirGNNConv(pyg.SAGEConv(C, C)),),
    "EGConv": (lambda: pyg.EGConv(C, C, num_heads=2),),
    "EdgeConv": (lambda: pyg.EdgeConv(Linear(2 * C, C)),),
    "FeaStConv": (lambda: pyg.FeaStConv(C, C, 2),),
    "FiLMConv": (lambda: pyg.FiLMConv(C, C),),
    "GATConv": (lambda: pyg.GATConv(C, C, edge_dim=3), ATTR),
    "GATv2Conv": (lambda: pyg.GATv2Conv(C, C, edge_dim=3), ATTR),
    "GCNConv": (lambda: pyg.GCNConv(C, C), WEIGHT),
    "GENConv": (lambda: pyg.GENConv(C, C, edge_dim=3), ATTR),
    "GINConv": (lambda: pyg.GINConv(Linear(C, C)),),
    "GINEConv": (lambda: pyg.GINEConv(Linear(C, C), edge_dim=3), ATTR),
    "GMMConv": (lambda: pyg.GMMConv(C, C, 3, 2), ATTR),
    "GPSConv": (lambda: pyg.GPSConv(C, pyg.GINEConv(Linear(C, C), edge_dim=3)), ATTR),
    "GatedGraphConv": (lambda: pyg.GatedGraphConv(C, 2), WEIGHT),
    "GeneralConv": (lambda: pyg.GeneralConv(C, C, 3), ATTR),
    "GraphConv": (lambda: pyg.GraphConv(C, C), WEIGHT),
    "HypergraphConv": (lambda: pyg.HypergraphConv(C, C),),
    "LEConv": (lambda: pyg.LEConv(C, C), WEIGHT),
    "LGConv": (pyg.LGConv, WEIGHT),
    "MFConv": (lambda: pyg.MFConv(C, C),),
    "MixHopConv": (lambda: pyg.MixHopConv(C, C), WEIGHT),
    "NNConv": (lambda: pyg.NNConv(C, C, Linear(3, C * C)), ATTR),
    "PDNConv": (lambda: pyg.PDNConv(C, C, 3, 5), ATTR),
    "PNAConv": (lambda: pyg.PNAConv(C, C, ["max"], ["attenuation"], DEGREES, 3), ATTR),
    "ResGatedGraphConv": (lambda: pyg.ResGatedGraphConv(C, C, edge_dim=3), ATTR),
    "SAGEConv": (lambda: pyg.SAGEConv(C, C),),
    "SGConv": (lambda: pyg.SGConv(C, C, 2), WEIGHT),
    "SSGConv": (lambda: pyg.SSGConv(C, C, 0.1, 2), WEIGHT),
    "SimpleConv": (pyg.SimpleConv, WEIGHT),
    "SuperGATConv": (lambda: pyg.SuperGATConv(C, C),),
    "TAGConv": (lambda: pyg.TAGConv(C, C), WEIGHT),
    "TransformerConv": (lambda: pyg.TransformerConv(C, C, edge_dim=3), ATTR),
    "WLConvContinuous": (pyg.WLConvContinuous, WEIGHT),
}
VARIANTS = {
    "kwargs": (lambda: pyg.DeepGCNLayer(pyg.GCNConv(C, C), block="res"), WEIGHT),
    "kwargs_unweighted": (lambda: pyg.DeepGCNLayer(pyg.SAGEConv(C, C), block="res"),),
    "compiled": (lambda: torch.compile(pyg.GCNConv(C, C), backend="eager"), WEIGHT),
    "sequential": (lambda: build_sequential("x, edge_index"),),
    "sequential_weighted": (
        lambda: build_sequential("x, edge_index, edge_weight"),
        WEIGHT,
    ),
    "gps": (lambda: pyg.GPSConv(C, pyg.GCNConv(C, C), norm=None), WEIGHT),
    "graph_norm": (lambda: pyg.GCN(C, C, 2, norm="graph_norm"), WEIGHT),
    "norm_without_batch": (
        lambda: pyg.DeepGCNLayer(pyg.GCNConv(C, C), pyg.GraphNorm(C)),
        WEIGHT,
    ),
    "gin_layer_norm": (lambda: pyg.GINConv(pyg.MLP([C, C, C], norm="layer_norm")),),
    "gcn_no_loops": (lambda: pyg.GCNConv(C, C, add_self_loops=False), WEIGHT),
    "gcn_unnormalized": (lambda: pyg.GCNConv(C, C, normalize=False), WEIGHT),
    "gat_stack": (lambda: pyg.GAT(C, C, 2, v2=True),),
    "gen_plain": (lambda: pyg.GENConv(C, C),),
    "cg_plain": (lambda: pyg.CGConv(C),),
    "general_plain": (lambda: pyg.GeneralConv(C, C),),
    "pna_plain": (lambda: pyg.PNAConv(C, C, ["mean"], ["identity"], DEGREES),),
    "res_gated_plain": (lambda: pyg.ResGatedGraphConv(C, C),),
    "gin_glu": (
        lambda: pyg.GINConv(torch.nn.Sequential(Linear(C, 2 * C), torch.nn.GLU())),
    ),
    "sage_list": (lambda: pyg.SAGEConv([C, C], C),),
    "new_aggregation": (
        lambda: modify(pyg.SAGEConv(C, C), "aggr_module", pyg.MaxAggregation()),
    ),
    "new_linear": (lambda: modify(pyg.GCNConv(C, C), "lin", Linear(C, C)), WEIGHT),
    "new_message": (
        lambda: modify(pyg.GCNConv(C, C), "message", lambda x_j, edge_weight: 2 * x_j),
        WEIGHT,
    ),
}
METADATA = ["a"], [("a", "to", "a")]
# Each conv, and what the error says that it needs.
REJECTED = {
    "DNAConv": (lambda: pyg.DNAConv(C), "num_layers"),
    "FAConv": (lambda: pyg.FAConv(C), "x_0"),
    "FastRGCNConv": (lambda: pyg.FastRGCNConv(C, C, 2), "edge_type"),
    "GCN2Conv": (lambda: pyg.GCN2Conv(C, 0.1), "x_0"),
    "HANConv": (lambda: pyg.HANConv(C, C, METADATA), "edge_index_dict"),
    "HEATConv": (lambda: pyg.HEATConv(C, C, 2, 2, 2, 3, 3), "edge_type and node_type"),
    "HGTConv": (lambda: pyg.HGTConv(C, C, METADATA), "edge_index_dict"),
    "HeteroConv": (lambda: pyg.HeteroConv({METADATA[1][0]: pyg.GCNConv(C, C)}), "dict"),
    "PANConv": (lambda: pyg.PANConv(C, C, 2), "a second output"),
    "PPFConv": (pyg.PPFConv, "normal and pos"),
    "PointGNNConv": (lambda: pyg.PointGNNConv(*[Linear(C, C)] * 3), "pos"),
    "PointNetConv": (pyg.PointNetConv, "pos"),
    "PointTransformerConv": (lambda: pyg.PointTransformerConv(C, C), "pos"),
    "RGATConv": (lambda: pyg.RGATConv(C, C, 2), "edge_type"),
    "RGCNConv": (lambda: pyg.RGCNConv(C, C, 2), "edge_type"),
    "SignedConv": (lambda: pyg.SignedConv(C, C, True), "neg_edge_index"),
    "WLConv": (pyg.WLConv, "integer"),
}
# These need a compiled extension to be constructed, so only their classes are checked.
REJECTED_CLASSES = {
    "CuGraphGATConv": "EdgeIndex",
    "CuGraphRGCNConv": "EdgeIndex",
    "CuGraphSAGEConv": "EdgeIndex",
    "DynamicEdgeConv": "no edge_index",
    "FusedGATConv": "csc",
    "GravNetConv": "no edge_index",
    "XConv": "pos",
}


def test_the_sweep_and_the_manual_cover_every_conv():
    names = set(pyg.conv.__all__) - {"MessagePassing"}
    # SplineConv takes edge_attr like GMMConv, but cannot run without pyg-lib.
    assert names == {
        *SUPPORTED,
        *REJECTED,
        *REJECTED_CLASSES,
        "MeshCNNConv",
        "SplineConv",
    }
    manual = (ROOT / "docs/convolutions.md").read_text(encoding="utf-8")
    assert not [name for name in SUPPORTED if f"`{name}`" not in manual]


@pytest.mark.parametrize("name", SUPPORTED | VARIANTS)
def test_conv_equals_pyg_on_each_fiber(name):
    build_conv, *keys = (SUPPORTED | VARIANTS)[name]
    conv = build_conv().eval()
    values = {WEIGHT: torch.rand(9) + 0.1, ATTR: torch.rand(9, 3)}
    factor = Factor(EDGE_INDEX, values[WEIGHT], edge_attr=values[ATTR])
    x = torch.randn(2, 5, 3, C)
    fibers = x.transpose(1, 2).flatten(0, 1)
    expected = [
        conv(z, EDGE_INDEX, **{key: values[key] for key in keys}) for z in fibers
    ]
    expected = torch.stack(expected).unflatten(0, (2, 3)).transpose(1, 2)
    layer = ProductConv([conv, None])
    assert layer.out_channels in (None, expected.size(-1))
    assert_close(
        layer(x, ProductGraph(factor, Factor.path(3))), expected, atol=1e-4, rtol=1e-4
    )

    # The same fibers in a shuffled batch of two graphs, with the self loops.
    data = Data(
        edge_index=(3 * EDGE_INDEX[..., None] + torch.arange(3)).flatten(1),
        node_coord=torch.cartesian_prod(torch.arange(5), torch.arange(3)),
        num_nodes=15,
        **{key: value.repeat_interleave(3, 0) for key, value in values.items()},
    )
    order = torch.randperm(15)
    batch = Batch.from_data_list([data.subgraph(order)] * 2)
    arguments = batch.edge_index, batch.edge_weight, batch.node_coord, batch.edge_attr
    actual = layer(
        x.flatten(1, 2)[:, order].flatten(0, 1), *arguments, batch=batch.batch
    )
    assert_close(
        actual, expected.flatten(1, 2)[:, order].flatten(0, 1), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", REJECTED)
def test_unsupported_conv_raises_and_names_what_it_needs(name):
    build_conv, message = REJECTED[name]
    graph = ProductGraph(Factor(EDGE_INDEX, edge_attr=torch.rand(9, 3)))
    conv = build_conv()
    with pytest.raises((ValueError, TypeError), match=message):
        ProductConv([conv])(torch.randn(2, 5, C), graph)


@pytest.mark.parametrize("name", REJECTED_CLASSES)
def test_conv_of_an_extension_raises(name):
    conv = object.__new__(getattr(pyg, name))
    torch.nn.Module.__init__(conv)
    with pytest.raises(ValueError, match=REJECTED_CLASSES[name]):
        ProductConv([conv])


def test_meshcnnconv_equals_pyg_on_each_fiber():
    source = torch.arange(6).repeat_interleave(4)
    index = torch.stack([source, (source + torch.arange(1, 5).repeat(6)) % 6])
    conv, x = pyg.MeshCNNConv(C, C), torch.randn(6, 3, C)
    expected = torch.stack([conv(z, index) for z in x.unbind(1)], 1)
    assert_close(
        ProductConv([conv, None])(x, ProductGraph(Factor(index), Factor.path(3))),
        expected,
    )


def test_conv_with_several_outputs_raises():
    conv = pyg.Sequential("x, edge_index", [(lambda x: (x, x), "x -> x")])
    with pytest.raises(TypeError, match="must return one tensor"):
        ProductConv([conv])(torch.randn(5, C), ProductGraph.grid(5))


def test_graph_level_conv_raises_without_batch_or_with_conflicting_norms():
    batch = Batch.from_data_list([ProductGraph.grid(2, 3).to_data()] * 2)
    layer, x = ProductConv([VARIANTS["gps"][0](), None]), torch.randn(12, C)
    with pytest.raises(ValueError, match="as batch="):
        layer(x, batch.edge_index, node_coord=batch.node_coord)
    norms = torch.nn.Sequential(torch.nn.BatchNorm1d(C), pyg.LayerNorm(C))
    with pytest.raises(ValueError, match="has a BatchNorm"):
        ProductConv([pyg.GINConv(norms), None])(x, ProductGraph.grid(4, 3))


def test_self_loop_of_an_edge_index_reaches_every_conv():
    convs, x = (
        [pyg.GraphConv(C, C), pyg.GATConv(C, C, add_self_loops=False)],
        torch.randn(2, C),
    )
    loop, coord = torch.tensor([[1], [1]]), torch.tensor([[0, 0], [0, 1]])
    assert_close(
        ProductConv(convs)(x, loop, node_coord=coord),
        sum(conv(x, loop) for conv in convs),
    )


class ChebSubclass(pyg.ChebConv):
    pass


@pytest.mark.parametrize("kind", [pyg.ChebConv, ChebSubclass])
def test_chebconv_receives_lambda_max(kind):
    data = T.LaplacianLambdaMax("sym")(from_networkx(nx.complete_graph(5)))
    conv, x = kind(C, C, 3), torch.randn(3, 5, C)
    expected = conv(x, data.edge_index, lambda_max=data.lambda_max)
    for graph in (data, Batch.from_data_list([data])[0]):  # as a dataset returns it
        assert_close(ProductConv([conv])(x, ProductGraph(graph)), expected)


def test_edge_copies_stay_sorted_by_target():
    factor = Factor(*Factor(EDGE_INDEX).edges())
    graph = ProductGraph(factor, Factor([], num_nodes=3))
    conv, x = pyg.SAGEConv(C, C, aggr="lstm"), torch.randn(15, C)
    expected = conv(x, sort_edge_index(graph.to_data().edge_index, sort_by_row=False))
    assert_close(ProductConv([conv, None])(x, graph), expected)


def test_named_convs_raise_in_the_edge_index_call_whatever_ran_before():
    graph = ProductGraph(time=Factor.path(4), road=Factor.cycle(5))
    data, x = graph.to_data(), torch.randn(20, 3)
    layer = ProductConv({"road": pyg.GCNConv(3, 3), "time": pyg.SAGEConv(3, 3)})
    for _ in range(2):
        with pytest.raises(ValueError, match="order of the axes"):
            layer(x, data.edge_index, None, data.node_coord)
        layer(x, graph)


EXPLAINERS = {
    "DummyExplainer": explain.DummyExplainer,
    "GNNExplainer": lambda: explain.GNNExplainer(epochs=2),
    "PGExplainer": lambda: explain.PGExplainer(epochs=1),
    "CaptumExplainer": lambda: explain.CaptumExplainer("Saliency"),
    "AttentionExplainer": explain.AttentionExplainer,
    "GraphMaskExplainer": lambda: explain.GraphMaskExplainer(1, epochs=1, log=False),
}


def test_the_sweep_covers_every_explainer():
    assert set(explain.algorithm.__all__) == {*EXPLAINERS, "ExplainerAlgorithm"}


@pytest.mark.parametrize("is_polynomial", [False, True])
@pytest.mark.parametrize("name", EXPLAINERS)
def test_explainer_returns_one_value_for_each_edge_or_raises(name, is_polynomial):
    data, x = ProductGraph.grid(3, 4).to_data(), torch.randn(12, C)
    convs = [pyg.GATConv(C, 1), pyg.GCNConv(C, 1)]
    model = AnisotropicConv(C, 1) if is_polynomial else ProductConv(convs)
    arguments = {"index": 5, "edge_weight": None, "node_coord": data.node_coord}
    y = model(x, data.edge_index, node_coord=data.node_coord).detach()
    is_trained = name == "PGExplainer"
    explainer = explain.Explainer(
        model,
        EXPLAINERS[name](),
        "phenomenon" if is_trained else "model",
        {"mode": "regression", "task_level": "node", "return_type": "raw"},
        edge_mask_type="object",
    )
    if is_trained:
        arguments["target"] = y + 1
        explainer.algorithm.train(0, model, x, data.edge_index, **arguments)
    if name in ("AttentionExplainer", "GraphMaskExplainer"):
        has_no_attention = is_polynomial and name == "AttentionExplainer"
        message = "attention-based" if has_no_attention else "use GNNExplainer"
        with pytest.raises((NotImplementedError, ValueError), match=message):
            explainer(x, data.edge_index, **arguments)
    else:
        mask = explainer(x, data.edge_index, **arguments).edge_mask
        assert mask.shape == (data.num_edges,)
        assert mask[data.edge_index[1] == 5].all()
    assert_close(model(x, data.edge_index, node_coord=data.node_coord), y)


def test_unnormalized_chebconv_scales_each_graph_of_a_batch_alone():
    index, layer = Factor.path(4).edge_index, ProductConv([pyg.ChebConv(C, C, 3, None)])
    graphs = [ProductGraph(Factor(index, torch.full((6,), w))) for w in (1.0, 10.0)]
    batch, x = Batch.from_data_list([g.to_data() for g in graphs]), torch.randn(2, 4, C)
    edges = batch.edge_index, batch.edge_weight, batch.node_coord
    expected = torch.cat(list(map(layer, x, graphs, strict=True)))
    assert_close(layer(x.flatten(0, 1), *edges, batch=batch.batch), expected)


def test_unnormalized_chebconv_subclass_scales_each_fiber_of_a_subgraph_alone():
    conv = ChebSubclass(C, C, 3, None)
    path = Factor.path(5).edge_index
    graph = ProductGraph(Factor(path, torch.tensor([1.0, 9.0]).repeat_interleave(4)))
    subgraph = graph.subgraph(torch.tensor([True, True, False, True, True]))
    data = subgraph.to_data()
    x = torch.randn(4, C)
    expected = []
    for nodes in torch.arange(4).split(2):
        fiber = data.subgraph(nodes)
        expected.append(conv(x[nodes], fiber.edge_index, fiber.edge_weight))
    assert_close(ProductConv([conv])(x, subgraph), torch.cat(expected))


@pytest.mark.parametrize("scale", [7e4, 1e-8])
def test_weights_keep_their_precision_under_autocast(scale):
    conv, weight = pyg.TAGConv(C, C), scale * (1 + torch.rand(9))
    x = torch.randn(5, C).half()
    with torch.autocast("cpu", torch.float16):
        actual = ProductConv([conv])(x, ProductGraph(Factor(EDGE_INDEX, weight)))
        assert_close(actual, conv(x, EDGE_INDEX, weight))


def test_merged_axes_keep_their_self_loops():
    a, b, x = torch.rand(3, 3), torch.rand(2, 2), torch.randn(6, C)
    layer = ProductConv([pyg.GraphConv(C, C)])
    matrix = torch.kron(a, torch.eye(2)) + torch.kron(torch.eye(3), b)
    assert_close(
        layer(x, ProductGraph(a, b).regroup([0, 1])), layer(x, ProductGraph(matrix))
    )
