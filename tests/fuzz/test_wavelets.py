"""Any input to the wavelet calls gives a correct result or a clear error."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

from tests.fuzz.mutation import INVALID_VALUES, MUTATORS
from tests.oracles import randomize_parameters
from tests.wavelets.graphs import (
    build_random_graph,
    fit_wavelets,
    get_fitted_graph,
    multiply_stages,
    read_basis,
)
from torch_geometric_product import Factor, ProductGraph, WaveletBasis
from torch_geometric_product.nn import WaveletConv
from torch_geometric_product.transforms import AddWaveletPE

GRAPH_NAMES = ("edge_index", "edge_weight", "num_nodes")
TENSORS = [f"wavelet_{n}" for n in ("index", "weight", "stage", "frequency", "level")]


def assert_orthogonal(basis, bound=2):
    units = torch.eye(basis.num_nodes, dtype=torch.float64)
    w = basis.synthesize(units)
    assert_close(w.T @ w, units, atol=1e-5, rtol=0)
    assert (basis.frequency >= 0).all()
    assert (basis.frequency <= bound * len(basis.shape)).all()


def mutate_graph(mutator):
    edge_index = torch.tensor([[0, 1, 2, 2, 4], [1, 2, 0, 2, 1]])
    data = Data(edge_index=edge_index, edge_weight=torch.arange(5.0), num_nodes=6)
    return mutator.mutate_attributes(data, *GRAPH_NAMES)


@settings(max_examples=300)
@given(MUTATORS, st.sampled_from(["sym", None]))
def test_graphs(mutator, normalization):
    graph = mutate_graph(mutator)
    with mutator.allow_validation_error(*GRAPH_NAMES, "graph", "weight"):
        graph = fit_wavelets(graph, normalization=normalization)
    if "wavelet_header" in graph:
        assert_orthogonal(read_basis(graph), 2 if normalization else 2.0**64)


@settings(max_examples=150)
@given(MUTATORS, st.sampled_from(["sym", None]))
def test_factors(mutator, normalization):
    graph = mutate_graph(mutator)
    with mutator.allow_validation_error(*GRAPH_NAMES, "graph", "weight"):
        product = ProductGraph(Factor.path(3), graph)
        basis = WaveletBasis.from_product(product, normalization=normalization)
        assert_orthogonal(basis, 2 if normalization else 2.0**64)


@settings(max_examples=300)
@given(MUTATORS)
def test_positional_encodings(mutator):
    graph = mutate_graph(mutator)
    options = {"normalization": None, "entries_per_node": 8, "weight": None, "seed": 0}
    options = mutator.mutate_one(k=4, attr_name="pe", progress=False, **options)
    with mutator.allow_validation_error(*options, *GRAPH_NAMES, "graph"):
        result = AddWaveletPE(**options)(graph)
        encoding = result[options["attr_name"] or "x"]
        assert encoding.shape == (graph.num_nodes, options["k"])
        is_used = encoding.any(0).float()
        assert_close(encoding.T @ encoding, is_used.diag())


@settings(max_examples=100)
@given(MUTATORS)
def test_features_of_positional_encodings(mutator):
    graph = build_random_graph(9)
    encoding = AddWaveletPE(3)(graph).wavelet_pe
    graph.x = mutator.mutate(torch.ones(9, 2))
    with mutator.allow_validation_error("x"):
        actual = AddWaveletPE(3, None)(graph).x
        assert_close(actual[:, -3:], encoding.to(actual.dtype))


@settings(max_examples=200)
@given(MUTATORS, st.sampled_from([1, 2]))
def test_filters(mutator, gain_count):
    """The response is a constant for each channel."""
    coord = torch.cartesian_prod(torch.arange(3), torch.arange(2)).roll(1, 0)
    product = ProductGraph(Factor.path(3), Factor.path(2), coord=coord)
    basis = WaveletBasis.from_product(product, dtype=torch.float64)
    x = mutator.mutate(torch.randn(6, 2))
    gain = mutator.mutate(torch.rand(1, gain_count))

    def compute_gain(frequency):
        if not isinstance(gain, torch.Tensor) or gain.is_sparse or gain.dim() == 0:
            return gain
        return gain.repeat_interleave(len(frequency), 0)

    with mutator.allow_validation_error("x", "response"):
        actual = basis.filter(x, compute_gain)
        expected = gain.double().flatten() * x.double().to_dense()
        if (expected.abs() < 1e4).all():
            assert_close(actual, expected.to(x.dtype), atol=1e-2, rtol=1e-2)


@settings(max_examples=150)
@given(MUTATORS)
def test_options(mutator):
    paper = {
        "matrix": "laplacian",
        "k": 3,
        "core_size": 2,
        "drop": 1,
        "select": "random",
    }
    default = {"normalization": "sym", "entries_per_node": 8}
    options = mutator.mutate_one(
        seed=0, **mutator.draw(st.sampled_from([paper, default]))
    )
    with mutator.allow_validation_error(*options):
        basis = WaveletBasis.from_product(ProductGraph.grid(11, 2), **options)
        assert_orthogonal(basis, 2 if options.get("normalization", "sym") else 4)


@settings(max_examples=400)
@given(MUTATORS, st.sampled_from([*TENSORS, "edge_index", "wavelet_header"]))
def test_stored_attributes(mutator, name):
    graphs = [get_fitted_graph(), get_fitted_graph(9)]
    batch = Batch.from_data_list(graphs)
    if name == "wavelet_header":
        fields = batch[name][1].split()
        index = mutator.draw(st.integers(0, len(fields) - 1))
        fields[index] = str(mutator.mutate(fields[index], INVALID_VALUES))
        batch[name][1] = " ".join(fields)
    elif mutator.draw(st.booleans()):
        batch[name] = mutator.mutate(batch[name])
    else:
        numbers = batch[name].view(-1)
        start = mutator.draw(st.integers(0, len(numbers) - 1))
        span = numbers[start : start + mutator.draw(st.integers(1, 40))]
        alternatives = st.sampled_from([-span, span + 1, span.flip(0), 0 * span])
        span.copy_(mutator.mutate(span, alternatives))
    with mutator.allow_validation_error("wavelet", "edge_", "data", "basis", "graph"):
        basis = read_basis(batch)
        actual = basis.synthesize(torch.eye(32)), basis.frequency.float()
        w = torch.block_diag(*map(multiply_stages, graphs))
        frequency = torch.cat([graph.wavelet_frequency for graph in graphs])
        assert_close(actual, (w.float(), frequency.float()))


@settings(max_examples=300)
@given(MUTATORS)
def test_signals_levels_and_indices(mutator):
    graph = get_fitted_graph(9)
    basis = read_basis(graph)
    w = multiply_stages(graph)
    level = graph.wavelet_level.long()
    x = mutator.mutate(torch.ones(9, 2))
    number = mutator.mutate(1)
    index = mutator.mutate(torch.tensor([[8, 0, 3]]))
    tolerances = {"check_dtype": False, "atol": 1e-2, "rtol": 1e-2}
    with mutator.allow_validation_error("x"):
        if (c := basis.analyze(x)).isfinite().all():
            assert_close(c, w.T @ x.double(), **tolerances)
    with mutator.allow_validation_error("level"):
        detail = basis.detail(w, number)
        assert_close(detail, w * ((level == number) & ~basis.is_father))
    with mutator.allow_validation_error("level"):
        smooth = basis.approximation(w, number)
        assert_close(smooth, w * ((level > number) | basis.is_father))
    with mutator.allow_validation_error("index"):
        actual = basis.wavelets(index)
        assert_close(actual, w[:, torch.as_tensor(index).to_dense().long().flatten()])


@settings(max_examples=300)
@given(MUTATORS, st.sampled_from(["spectral", "diagonal", "full"]))
def test_layers(mutator, filter):
    graph = get_fitted_graph(9)
    x = mutator.mutate(torch.ones(9, 2, dtype=torch.float64))
    sizes = {"in_channels": 2, "out_channels": 3, "num_nodes": 9, "num_factors": 1}
    options = mutator.mutate_one(filter=filter, smoothing=1, num_knots=3, **sizes)
    with mutator.allow_validation_error(*options, "x", "channels"):
        conv = WaveletConv(**options).double()
        conv(x, read_basis(graph))
        y = randomize_parameters(conv)(x, read_basis(graph))
        w = multiply_stages(graph)
        g = conv.response(read_basis(graph))
        g = g if filter == "full" else g[:, None] * conv.weight
        x = x.to_dense()
        if x.isfinite().all():
            mixed = torch.einsum("un,nij,vn,...vi->...uj", w, g, w, x)
            assert_close(
                y, mixed + conv.bias, rtol=1e-6, atol=1e-6 * x.abs().sum().item()
            )
