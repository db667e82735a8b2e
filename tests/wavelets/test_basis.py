import networkx as nx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Batch

from tests.wavelets.graphs import (
    build_random_graph,
    compute_laplacian,
    fit_wavelets,
    get_fitted_graph,
    multiply_stages,
    read_basis,
    to_data,
)
from torch_geometric_product import WaveletBasis, _spectral_basis, fit_mmf, use_backend
from torch_geometric_product.wavelets import paper
from torch_geometric_product.wavelets.laplacian import build_laplacian, symmetrize_edges
from torch_geometric_product.wavelets.storage import read_data_edges


def draw_signal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@pytest.mark.parametrize(
    "options",
    [{}, {"matrix": "diffusion"}, {"k": 2}, {"k": 11, "drop": 9}, {"core_size": 19}],
    ids=str,
)
@pytest.mark.parametrize("shape", [(23, 1), (23, 17), (2, 3, 23, 5), (2, 23, 70)])
def test_transforms_multiply_by_the_stored_matrix(backend, options, shape):
    data = get_fitted_graph(**options)
    basis, w, x = read_basis(data), multiply_stages(data), draw_signal(*shape)
    assert_close(basis.analyze(x), w.T @ x)
    assert_close(basis.synthesize(x), w @ x)
    assert_close(basis.analyze(x.float()), (w.T @ x).float())
    assert_close(basis.matrix().to_dense(), w)


@pytest.mark.parametrize("channels", [1, 8, 13, 32, 45, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_many_stages_are_applied_at_any_width(channels, dtype):
    data, x = get_fitted_graph(110), draw_signal(2, 110, channels)
    basis, w = read_basis(data), multiply_stages(data)
    assert_close(basis.analyze(x.to(dtype)), (w.T @ x).to(dtype))
    assert_close(basis.synthesize(x.to(dtype)), (w @ x).to(dtype))


@settings(max_examples=40)
@given(
    size=st.integers(1, 30),
    seed=st.integers(0, 99),
    k=st.integers(2, 9),
    drop=st.integers(1, 3),
    matrix=st.sampled_from(["diffusion", "laplacian"]),
)
def test_basis_is_orthogonal_with_exact_frequencies(size, seed, k, drop, matrix):
    data = build_random_graph(size, seed)
    data = fit_wavelets(data, k=k, drop=min(drop, k - 1), matrix=matrix, steps=2)
    basis, w = read_basis(data), multiply_stages(data)
    spectrum = w.T @ compute_laplacian(data) @ w
    assert_close(w.T @ w, torch.eye(size).double())
    assert_close(basis.frequency, spectrum.diagonal())
    core = spectrum[basis.is_father][:, basis.is_father]
    assert_close(core, core.diagonal().diag())


def test_mothers_are_the_eliminated_rows_of_fit_mmf():
    data = to_data(nx.complete_graph(40), weighted=True)
    # The identical matrix: its diagonal is all ties, which rounding would break.
    graph = symmetrize_edges(read_data_edges(data, None))
    matrix = build_laplacian(graph, "sym").to_matrix()
    assert_close(torch.from_numpy(matrix), compute_laplacian(data))
    options = {"k": 3, "core_size": 6, "select": "random"}
    mmf = fit_mmf(matrix, steps=0, **options)
    basis = read_basis(fit_wavelets(data, matrix="laplacian", steps=0, **options))
    eliminated = mmf.rotation_index[:, 0]
    rows = mmf.analyze(torch.eye(40).double())[eliminated]
    assert_close(
        (basis.wavelets(eliminated) * rows.T).sum(0).abs(), torch.ones(34).double()
    )
    assert basis.level[eliminated].tolist() == (mmf.stage + 1).tolist()
    assert set(basis.is_father.nonzero()[:, 0].tolist()) == set(mmf.core_index.tolist())


def test_large_graphs_have_exact_or_close_frequencies(monkeypatch):
    data = build_random_graph(600)
    basis = read_basis(fit_wavelets(data, k=4, steps=0))
    w = basis.matrix().to_dense()
    exact = (w * (compute_laplacian(data) @ w)).sum(0)
    assert_close(basis.frequency, exact)
    monkeypatch.setattr(paper, "_EXACT_SIZE", 500)
    monkeypatch.setattr(paper, "_PROBE_COUNT", 200)
    error = read_basis(fit_wavelets(data, k=4, steps=0)).frequency - exact
    assert 0 < error.square().mean().sqrt() < 0.04


def test_details_and_approximation_add_up():
    basis, x = read_basis(get_fitted_graph()), draw_signal(2, 23, 3)
    assert_close(basis.approximation(x, 0), x)
    for level in range(1, basis.num_levels + 1):
        mothers, detail = basis.mother_wavelets(level), basis.detail(x, level)
        assert mothers.size(1) > 0
        assert_close(detail, mothers @ mothers.T @ x)
        assert_close(
            basis.approximation(x, level) + detail, basis.approximation(x, level - 1)
        )
    fathers = basis.father_wavelets()
    assert_close(basis.approximation(x, 1000), fathers @ fathers.T @ x)
    assert not basis.detail(x, basis.num_levels + 1).any()
    assert basis.mother_wavelets().size(1) + fathers.size(1) == 23


def test_a_batch_is_block_diagonal_at_every_level(backend):
    graphs = [get_fitted_graph(size) for size in (23, 1, 0, 9, 40)]
    combined = read_basis(Batch.from_data_list(graphs))
    parts = [*map(read_basis, graphs)]
    x = draw_signal(73, 2)
    for level in (1, 3, 8, 50):
        for name in ("approximation", "detail"):
            alone = [
                getattr(basis, name)(piece, level)
                for basis, piece in zip(parts, x.split([23, 1, 0, 9, 40]), strict=True)
            ]
            assert_close(getattr(combined, name)(x, level), torch.cat(alone))
    assert_close(
        combined.matrix().to_dense(), torch.block_diag(*map(multiply_stages, graphs))
    )


def test_wavelets_grow_from_local_to_global():
    basis = read_basis(fit_wavelets(to_data(nx.path_graph(300)), steps=0))
    support = [
        (basis.mother_wavelets(level).abs() > 1e-9).sum(0).float().mean()
        for level in (1, basis.num_levels)
    ]
    assert support[0] <= 8
    assert support[1] > 8 * support[0]


def test_a_vector_is_one_channel():
    basis, x = read_basis(get_fitted_graph()), draw_signal(23)
    assert_close(basis.analyze(x), basis.analyze(x[:, None])[:, 0])
    assert basis.detail(x, 1).shape == (23,)


def test_identity_changes_nothing():
    basis, x = WaveletBasis.identity(5), torch.randn(5, 2)
    assert_close(basis.analyze(x), x)
    assert_close(basis.matrix().to_dense(), torch.eye(5))
    assert basis.num_levels == 0


def test_derivatives_of_every_kind(backend):
    basis, x = read_basis(get_fitted_graph(9)), draw_signal(2, 9, 2).requires_grad_()
    assert torch.autograd.gradcheck(
        basis.analyze, x, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(lambda x: basis.synthesize(x * x), x)
    assert_close(
        torch.func.vmap(basis.analyze, 2, 2)(x[..., None])[..., 0], basis.analyze(x)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(backend, dtype):
    data, x = get_fitted_graph(), torch.randn(23, 4).to(dtype)
    basis = read_basis(data).to(dtype)
    assert_close(basis.analyze(x), (multiply_stages(data).T @ x.double()).to(dtype))


@pytest.mark.parametrize("size", [40, 110])
def test_threads_split_samples_and_columns(size):
    basis, before = read_basis(get_fitted_graph(size)), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for x in (torch.randn(size, 50_001), torch.randn(2, size, 30_001)):
            actual = basis.analyze(x)
            with use_backend("torch"):
                assert_close(actual, basis.analyze(x))
    finally:
        torch.set_num_threads(before)


def test_basis_moves_with_a_model_and_has_no_parameters():
    model = torch.nn.Module()
    model.basis = read_basis(get_fitted_graph())
    assert not [*model.parameters(), *model.buffers()]
    assert model.float().basis.frequency.dtype == torch.float32
    moved = model.to("meta").basis
    assert moved.analyze(torch.empty(23, 2, device="meta")).is_meta
    assert moved.frequency.is_meta


def test_editing_the_data_or_a_result_does_not_change_the_basis():
    data, x = get_fitted_graph(), draw_signal(23, 2)
    basis = read_basis(data)
    before = basis.detail(x, 2), basis.frequency.clone()
    for tensor in (data.wavelet_index, data.wavelet_weight, data.wavelet_frequency):
        tensor.fill_(10**6)
    basis.level.zero_(), basis.frequency.zero_()
    assert_close((basis.detail(x, 2), basis.frequency), before)


def test_basis_raises_on_invalid_input(monkeypatch):
    basis = read_basis(get_fitted_graph())
    with pytest.raises(ValueError, match="x has 22 nodes, but the basis has 23"):
        basis.analyze(draw_signal(22, 2))
    with pytest.raises(TypeError, match="floating-point"):
        basis.synthesize(torch.ones(23, 2, dtype=torch.long))
    with pytest.raises(ValueError, match=r"basis.to\(x.device\)"):
        basis.analyze(torch.empty(23, 2, device="meta"))
    with pytest.raises(ValueError, match="level must be at least 1"):
        basis.detail(draw_signal(23, 2), 0)
    with pytest.raises(ValueError, match="from 0 to 22"):
        basis.wavelets([23])
    monkeypatch.setattr(_spectral_basis, "MAX_BASIS_ENTRIES", 50)
    for build in (basis.matrix, basis.mother_wavelets):
        with pytest.raises(ValueError, match="above the limit"):
            build()
