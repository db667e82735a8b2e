import io

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data
from torch_geometric.utils import from_networkx

from tests.oracles import build_adjacency
from torch_geometric_product import AdaptiveFactor, Factor, ProductGraph
from torch_geometric_product.nn import AnisotropicConv

# A weighted, directed path and an isolated node.
INDEX, WEIGHT = torch.tensor([[1, 0], [2, 1]]), torch.tensor([3.0, 2.0])
MATRIX = torch.zeros(4, 4).index_put(tuple(INDEX), WEIGHT)


def build_digraph(key="weight", labels=range(4)):
    graph = nx.DiGraph()
    graph.add_nodes_from(labels)
    number = sorted(labels)
    graph.add_weighted_edges_from([(*number[1:3], 3), (*number[:2], 2)], weight=key)
    return graph


FORMS = {
    "factor": lambda: Factor(INDEX, WEIGHT, 4),
    "int32": lambda: Factor(INDEX.int(), WEIGHT.long()[:, None], 4),
    "numpy_edges": lambda: Factor(INDEX.numpy().astype(np.uint8), WEIGHT.numpy(), 4),
    "lists": lambda: Factor(INDEX.tolist(), WEIGHT.tolist(), 4),
    "edge_index": lambda: Factor(EdgeIndex(INDEX, sparse_size=(4, 4)), WEIGHT),
    "data": lambda: Data(edge_index=INDEX, edge_weight=WEIGHT, num_nodes=4),
    "data_adj_t": lambda: Data(adj_t=MATRIX.t().to_sparse_csr(), num_nodes=4),
    "from_networkx": lambda: from_networkx(build_digraph()),
    "networkx": build_digraph,
    "networkx_unsorted": lambda: build_digraph(labels=[2, 3, 0, 1]),
    "networkx_labels": lambda: build_digraph(labels="abcd"),
    "named_weight": lambda: Factor(build_digraph("cost"), weight="cost"),
    "csr": lambda: sp.csr_matrix(MATRIX.numpy()),
    "lil": lambda: sp.lil_array(MATRIX.numpy().astype(int)),
    "bsr": lambda: sp.bsr_array(MATRIX.numpy(), blocksize=(2, 2)),
    "coo_repeats": lambda: sp.coo_array(([1, 2, 2], ([1, 0, 1], [2, 1, 2])), (4, 4)),
    "numpy": MATRIX.numpy,
    "dense": lambda: MATRIX,
    "torch_coo": MATRIX.to_sparse_coo,
    "torch_csc": MATRIX.to_sparse_csc,
    "adj_t": lambda: Factor.from_adj_t(MATRIX.t().to_sparse_csr()),
    "dense_adj_t": lambda: Factor.from_adj_t(MATRIX.t()),
    "product": lambda: ProductGraph(MATRIX, Factor.path(1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_source_to_target(form):
    factor = ProductGraph(FORMS[form]())[0]
    assert_close(build_adjacency(factor), MATRIX.double())
    assert (factor.num_nodes, factor.num_edges) == (4, 2)
    assert factor.edge_index.dtype == torch.int64


def test_a_two_by_two_tensor():
    pair = torch.tensor([[0, 1], [0, 0]])
    assert ProductGraph(pair)[0].edge_index.tolist() == [[0], [1]]
    assert Factor(pair).edge_index.tolist() == pair.tolist()


@pytest.mark.parametrize("size", [1, 2, 3, 6])
@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
def test_paths_and_cycles(size, kind):
    for ours, theirs in [(Factor.path, nx.path_graph), (Factor.cycle, nx.cycle_graph)]:
        factor = ours(size, directed=kind is nx.DiGraph)
        assert_close(
            build_adjacency(factor), build_adjacency(Factor(theirs(size, kind)))
        )
        assert factor.edge_weight is None


def test_constants_are_copied_and_parameters_are_registered():
    index, weight = INDEX.clone(), WEIGHT.clone()
    constant = Factor(index, weight)
    index.zero_(), weight.zero_()
    assert_close((constant.edge_index, constant.edge_weight), (INDEX, WEIGHT))
    assert not constant.state_dict()
    parameter = torch.nn.Parameter(WEIGHT.clone())
    graph = ProductGraph(Data(edge_index=INDEX, edge_weight=parameter, num_nodes=3))
    assert next(graph.parameters()) is parameter


def test_moves_with_its_model():
    model = torch.nn.ModuleDict({"graph": ProductGraph(Factor(INDEX, WEIGHT))}).double()
    assert model.graph[0].edge_weight.dtype == torch.float64
    assert model.to("meta").graph[0].edge_index.is_meta


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Factor(INDEX, num_nodes=2), "node 2, which is out of range"),
        (lambda: Factor(-INDEX), "node -2, which is out of range"),
        (lambda: Factor(INDEX + 0.5, WEIGHT), "whole numbers"),
        (lambda: Factor(torch.zeros(3, 2).long()), r"edge_index.t\(\)"),
        (lambda: Factor(INDEX, WEIGHT[:1]), r"edge_weight must have shape \[2\]"),
        (lambda: Factor(INDEX, WEIGHT / 0), "NaN or infinite"),
        (lambda: Factor(MATRIX * torch.nan), "NaN or infinite"),
        (lambda: Factor(INDEX, edge_attr=MATRIX), "edge_attr must have 2 rows"),
        (lambda: Factor(build_digraph(), weight="cost"), "names no attribute"),
        (lambda: Factor(nx.Graph()), "num_nodes must be at least 1"),
        (lambda: Factor("road"), "must be a Data, a networkx graph"),
        (lambda: Factor.path(2.5), "must be an integer"),
        (lambda: Factor.path(10**12), "above the limit"),
        (lambda: ProductGraph(torch.zeros(2, 5).long()), "must be a square matrix"),
    ],
)
def test_factor_raises_on_invalid_input(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_learnable_edge_attr_counts_as_learnable():
    assert Factor(INDEX, edge_attr=torch.nn.Parameter(torch.ones(2, 2))).learnable


def test_product_of_two_batches_raises():
    batch = Batch.from_data_list([ProductGraph.grid(2, 3).to_data()] * 2)
    with pytest.raises(ValueError, match="Batch"):
        ProductGraph(batch, batch)
    assert ProductGraph(batch, Factor.path(3)).shape == (12, 3)


@pytest.mark.parametrize("update", ["optimizer", "fused", "data", "load"])
def test_factor_of_computed_weights_raises_once_they_are_stale(update):
    parameter = torch.nn.Parameter(WEIGHT.clone())
    computed, view = Factor(INDEX, 2 * parameter), Factor(INDEX, parameter.view(2, 1))
    if update == "load":
        with torch.no_grad():
            parameter.copy_(WEIGHT + 1)
    else:
        computed.edge_weight.sum().backward()
        assert_close(computed.edge_weight, 2 * WEIGHT)
        if update == "data":
            parameter.data += 1
        else:
            torch.optim.Adam([parameter], fused=update == "fused").step()
    assert_close(view.edge_weight, parameter)
    with pytest.raises(ValueError, match="in every forward pass"):
        computed.edges()


def test_graphs_load_with_weights_only():
    graph = ProductGraph(
        Factor(INDEX, torch.nn.Parameter(WEIGHT.clone())),
        learned=AdaptiveFactor(2, 3),
        coord=torch.cartesian_prod(torch.arange(3), torch.arange(2)).flip(0),
    )
    file = io.BytesIO()
    torch.save({"graph": graph, "time": Factor.path(None, directed=True)}, file)
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert stored["time"].directed
    assert stored["graph"].names == graph.names
    assert_close(stored["graph"].state_dict(), graph.state_dict())
    assert_close(stored["graph"].to_data().to_dict(), graph.to_data().to_dict())


def test_view_of_a_parameter_raises_once_the_parameter_is_moved():
    module = torch.nn.Linear(2, 1)
    factor = Factor(INDEX, module.weight.squeeze(0))
    module.double()
    with pytest.raises(ValueError, match="changed or moved"):
        factor.edges()


def test_compiled_code_raises_on_stale_weights():
    parameter, conv = torch.nn.Parameter(WEIGHT.clone()), AnisotropicConv(1, 1, 1, 1)
    graph, x = ProductGraph(Factor(INDEX, parameter.exp())), torch.randn(3, 1)
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, graph), conv(x, graph))
    parameter.data += 1
    with pytest.raises(RuntimeError, match="in every forward pass"):
        compiled(x, graph)


@pytest.mark.parametrize(
    ("extra_edges", "expected"),
    [([[7], [7]], (-999, -1, 1, 999)), ([[7], [9]], None)],
    ids=["self_loop", "fifth_diagonal"],
)
def test_offsets_of_a_large_factor_include_rare_ones(extra_edges, expected):
    index = torch.cat([Factor.cycle(1000).edge_index, torch.tensor(extra_edges)], 1)
    assert Factor(index)._get_adjacency().offsets == expected
