"""``FourierBasis`` diagonalizes the dense Laplacian of any product."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from tests.fourier.oracle import (
    build_disconnected_factor,
    build_exact_basis,
    build_laplacian,
    build_product_laplacians,
    build_shuffled_product,
    build_weighted_factor,
    renumber_nodes,
)
from torch_geometric_product import (
    AdaptiveFactor,
    Factor,
    FourierBasis,
    ProductGraph,
    WaveletBasis,
)
from torch_geometric_product.nn import WaveletConv

FACTORS = {
    "node": lambda: Factor.path(1),
    "edge": lambda: Factor.path(2),
    "triangle": lambda: Factor.cycle(3),
    "path": lambda: Factor.path(7),
    "directed cycle": lambda: Factor.cycle(6, directed=True),
    "long even path": lambda: Factor.path(514),
    "long odd path": lambda: Factor.path(521, directed=True),
    "long even cycle": lambda: Factor.cycle(514),
    "long odd cycle": lambda: Factor.cycle(515),
    "renumbered path": lambda: renumber_nodes(Factor.path(513), weight=2.5),
    "renumbered cycle": lambda: renumber_nodes(Factor.cycle(9)),
    "weighted": lambda: build_weighted_factor(8),
    "weighted path": lambda: Factor(Factor.path(4).edge_index, torch.arange(6.0)),
    "signed": lambda: Factor(torch.randn(5, 5)),
    "duplicate edges": lambda: Factor(torch.tensor([[0, 0, 1, 1], [1, 1, 2, 3]])),
    "disconnected": build_disconnected_factor,
}


def compute_heat_gain(frequency):
    return (-frequency).exp()


@pytest.mark.parametrize("normalization", ["sym", None])
@pytest.mark.parametrize("name", FACTORS)
def test_vectors_are_orthonormal_eigenvectors(name, normalization):
    factor = FACTORS[name]()
    basis = build_exact_basis(ProductGraph(factor), normalization)
    identity = torch.eye(factor.num_nodes, dtype=torch.float64)
    vectors = basis.synthesize(identity)
    assert_close(vectors.T @ vectors, identity)
    assert_close(basis.analyze(identity), vectors.T)
    expected = build_laplacian(factor, normalization)
    assert_close(vectors * basis.frequency @ vectors.T, expected)


@pytest.mark.parametrize("normalization", ["sym", None])
def test_laplacian_is_that_of_the_wavelets(normalization):
    graph = ProductGraph(FACTORS["signed"](), build_disconnected_factor())
    wavelets = WaveletBasis.from_product(graph, normalization=normalization)
    vectors = wavelets.synthesize(torch.eye(30))
    basis = FourierBasis.from_product(graph, normalization)
    frequency = (vectors * basis.filter(vectors, lambda f: f)).sum(0)
    assert_close(frequency, wavelets.frequency, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("channels", [1, 3, 16])
def test_filters_equal_dense_matrices(channels):
    graph = build_shuffled_product()
    basis = build_exact_basis(graph)
    first, second = build_product_laplacians(graph, "sym")
    x = torch.randn(2, 20, channels, dtype=torch.float64)
    expected = torch.linalg.matrix_exp(-first - second) @ x
    assert_close(basis.filter(x, compute_heat_gain), expected)
    assert_close(basis.filter(x[0, :, 0], compute_heat_gain), expected[0, :, 0])
    grid = basis.filter(graph.to_grid(x), compute_heat_gain)
    assert_close(grid, graph.to_grid(expected))
    scale = torch.rand(channels, dtype=torch.float64)
    actual = basis.filter(
        x, lambda a, b: scale / (1 + 9 * a + a * b)[:, None], per_factor=True
    )
    matrix = torch.eye(20) + 9 * first + first @ second
    assert_close(actual, scale * torch.linalg.solve(matrix, x))


@pytest.mark.parametrize("build_chain", [Factor.path, Factor.cycle])
def test_long_chain_needs_no_matrix(build_chain):
    size = 100_003
    basis = FourierBasis.from_product(ProductGraph(build_chain(size)), None)
    x = torch.randn(size)
    expected = -x.diff(n=2)
    assert_close(basis.filter(x, lambda f: f)[1:-1], expected, atol=1e-4, rtol=0)
    assert not basis.state_dict()


@pytest.mark.parametrize("normalization", ["sym", None])
def test_filter_has_all_derivatives(normalization):
    graph = ProductGraph(Factor.path(513), Factor.cycle(3))
    basis = build_exact_basis(graph, normalization)
    x = torch.randn(513, 3, 1, dtype=torch.float64, requires_grad=True)
    time = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)

    def diffuse(x, time):
        return basis.filter(x, lambda f: (-time * f).exp())

    inputs = x, time
    torch.autograd.gradcheck(diffuse, inputs, fast_mode=True, check_forward_ad=True)
    torch.autograd.gradgradcheck(diffuse, inputs, fast_mode=True)
    times = torch.rand(2, dtype=torch.float64)
    expected = torch.stack([diffuse(x, time) for time in times])
    assert_close(torch.vmap(diffuse, (None, 0))(x, times), expected)


@pytest.mark.parametrize("name", ["long even path", "long odd cycle", "weighted"])
def test_filter_compiles_whole(name):
    basis = FourierBasis.from_product(ProductGraph(FACTORS[name](), Factor.path(2)))
    x = torch.randn(basis.num_nodes, 2)
    compiled = torch.compile(basis.filter, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, compute_heat_gain), basis.filter(x, compute_heat_gain))


@pytest.mark.parametrize("normalization", ["sym", None])
def test_runs_on_any_device(normalization, device):
    factors = FACTORS["renumbered path"](), build_weighted_factor(3)
    for factor in (*factors, Factor.cycle(513)):
        graph = ProductGraph(factor, Factor.path(2))
        basis = FourierBasis.from_product(graph, normalization)
        x = torch.randn(basis.num_nodes, 2)
        expected = basis.filter(x, compute_heat_gain)
        on_device = FourierBasis.from_product(graph.to(device), normalization)
        for moved in on_device, basis.to(device):
            assert_close(moved.filter(x.to(device), compute_heat_gain).cpu(), expected)


def test_half_precision_rounds_only_the_signal():
    basis = FourierBasis.from_product(ProductGraph.grid(513, 3))
    x = torch.randn(513, 3, 2).bfloat16()
    expected = basis.analyze(x.float())
    with torch.autocast("cpu"):
        assert_close(basis.analyze(x.float()), expected)
    actual = basis.bfloat16().analyze(x)
    assert actual.dtype == torch.bfloat16
    assert_close(actual.float(), expected, atol=0.03, rtol=0)
    assert basis.analyze(x[..., :0]).shape == (513, 3, 0)


@pytest.mark.parametrize("filter", ["spectral", "diagonal", "full"])
def test_wavelet_conv_accepts_the_basis(filter):
    graph = build_shuffled_product()
    basis = FourierBasis.from_product(graph)
    conv = WaveletConv(3, 2, filter, num_nodes=20)
    x = torch.randn(20, 3)
    matrix = torch.eye(20) + 2 * sum(build_product_laplacians(graph, "sym")).float()
    assert_close(conv(x, basis), torch.linalg.solve(matrix, x @ conv.weight))
    torch.nn.init.normal_(conv.filter_weight)
    restored_conv, restored_basis = pickle.loads(pickle.dumps((conv, basis)))
    assert_close(restored_conv(x, restored_basis), conv(x, basis))
    assert copy.deepcopy(basis).double().checksum == basis.checksum


def test_state_dict_restores_the_signs_of_eigenvectors():
    basis = FourierBasis.from_product(build_shuffled_product())
    checksum = basis.checksum
    x = torch.randn(20, 2)
    expected = -basis.analyze(x)
    state = basis.state_dict()
    basis.load_state_dict(state | {"vectors_1": -state["vectors_1"]})
    assert_close(basis.analyze(x), expected)
    assert basis.checksum != checksum
    assert basis.load_state_dict({}, strict=False).missing_keys == list(state)


@pytest.mark.parametrize(
    ("factor", "convert"),
    [
        (Factor.path(8), torch.clone),
        (Factor.cycle(9), torch.clone),
        (
            Factor(Factor.cycle(8).edges().edge_index, torch.full((16,), 2.0)),
            torch.clone,
        ),
        (Factor.cycle(8), torch.Tensor.bfloat16),
        (Factor.cycle(8), lambda value: value / 2),
    ],
)
def test_state_dict_of_another_operator_is_ignored(factor, convert):
    basis = FourierBasis.from_product(ProductGraph(Factor.cycle(8)), None)
    state = FourierBasis.from_product(ProductGraph(factor), None).state_dict()
    basis.load_state_dict({key: convert(value) for key, value in state.items()})
    x = torch.randn(8)
    expected = 2 * x - x.roll(1) - x.roll(-1)
    assert_close(basis.filter(x, lambda f: f), expected)


def test_storage_remains_resizable():
    edge_index = torch.tensor([[0, 1, 1], [1, 2, 3]])
    weight = torch.tensor([1, 2, 3], dtype=torch.float64)
    basis = FourierBasis.from_product(ProductGraph(Factor(edge_index, weight)))
    basis.load_state_dict(basis.state_dict())
    for tensor in edge_index, weight, basis.axes[0].vectors:
        assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize(
    ("build_graph", "message"),
    [
        (lambda: Factor.path(3), "pass ProductGraph"),
        (lambda: ProductGraph(Factor.path(None)), "Factor.path"),
        (lambda: ProductGraph(AdaptiveFactor(3, 2)), "learnable"),
        (lambda: ProductGraph(Factor(torch.rand(2, 3, 3))), "each sample"),
        (lambda: ProductGraph.grid(3, 3).subgraph(torch.eye(3) == 0), "exact product"),
        (lambda: ProductGraph(ProductGraph.grid(91, 91)), "8,192.*WaveletBasis"),
        (lambda: ProductGraph(torch.full((4, 4), 3e38)), "overflow"),
    ],
)
def test_unsupported_graph_is_refused(build_graph, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FourierBasis.from_product(build_graph(), None)
