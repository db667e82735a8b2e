import signal
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy import sparse

from tests.mmf import matrices, oracle
from tests.mmf.oracle import (
    assert_factorizes,
    assert_same,
    build_dense_matrix,
    build_sparse_matrix,
)
from torch_geometric_product import fit_mmf
from torch_geometric_product.mmf import config, fit, selection


@pytest.mark.parametrize("select", ["greedy", "random"])
@pytest.mark.parametrize(("k", "drop"), [(2, 1), (3, 2), (4, 1), (7, 3), (12, 11)])
@pytest.mark.parametrize("steps", [0, 5])
def test_any_k_and_drop(select, k, drop, steps):
    matrix = build_dense_matrix(41)
    mmf = fit_mmf(matrix, k=k, drop=drop, core_size=6, select=select, steps=steps)
    assert mmf.rotations.shape == (35 // drop, k, k)
    assert len(mmf.history) == steps + 1
    assert_factorizes(mmf, matrix)


@pytest.mark.parametrize("n", [0, 1, 2, 3, 4, 5, 9, 65, 257])
def test_defaults_work_at_every_size(n):
    matrix = build_dense_matrix(n)
    mmf = fit_mmf(matrix)
    assert len(mmf.core_index) <= max(n**0.5, 3)
    assert_factorizes(mmf, matrix)


def build_star(n):
    edges = np.random.default_rng(0).random(n), (np.arange(n), np.zeros(n, int))
    half = sparse.csr_array(edges, shape=(n, n))
    return half + half.T


@pytest.mark.parametrize(
    ("matrix", "options"),
    [
        (build_sparse_matrix(700), {}),
        (build_sparse_matrix(700), {"k": 6, "drop": 3}),
        (build_sparse_matrix(700), {"select": "random"}),  # fills in, and so is pruned
        (build_star(700), {}),
        (build_star(2100), {"core_size": 1800}),  # above the size of a long row
        (sparse.eye_array(700), {}),
    ],
)
def test_sparse_matrices(matrix, options):
    assert_factorizes(fit_mmf(matrix, steps=2, **options), matrix)


@pytest.mark.parametrize(
    ("name", "k", "core_size", "bound"),
    [
        ("karate", 2, 8, 1.10),
        ("karate", 4, 8, 0.40),
        ("karate", 8, 8, 0.10),
        ("cayley", 2, 16, 1.6),
        ("cayley", 4, 16, 0.15),
        ("cayley", 8, 16, 0.05),
        ("kronecker", 8, 16, 48),
    ],
)
def test_errors_on_the_papers_matrices(name, k, core_size, bound):
    matrix = getattr(matrices, f"build_{name}")()
    mmf = fit_mmf(matrix, k=k, core_size=core_size)
    assert mmf.error <= bound
    assert_factorizes(mmf, matrix)


def test_recovers_a_matrix_that_factors_exactly():
    blocks = scipy.linalg.block_diag(
        *(build_dense_matrix(4, seed) for seed in range(8))
    )
    order = np.random.default_rng(0).permutation(32)
    assert fit_mmf(blocks[order][:, order], k=4, core_size=3).error < 1e-5


@pytest.mark.parametrize("matrix", [build_dense_matrix(40), build_sparse_matrix(700)])
def test_greedy_beats_random(matrix):
    greedy, random = (fit_mmf(matrix, select=s, steps=0) for s in ("greedy", "random"))
    assert greedy.error < 0.9 * random.error


@pytest.mark.parametrize(("scale", "shift"), [(1e-200, 0), (1e200, 0), (-1, 1e6)])
def test_scale_and_shift_do_not_matter(scale, shift):
    matrix = build_dense_matrix(20)
    moved = scale * matrix + shift * np.eye(20)
    mmf = fit_mmf(moved, steps=0)
    assert mmf.error / abs(scale) == pytest.approx(fit_mmf(matrix, steps=0).error)
    assert_factorizes(mmf, moved)


def test_asymmetry_from_rounding_counts_in_the_error():
    matrix = np.array([[1.0, 1e-6], [-1e-6, 2.0]])
    assert fit_mmf(matrix).error == pytest.approx(2**0.5 * 1e-6)


def test_large_sparse_matrix_takes_linear_memory_and_few_stages():
    matrix = build_sparse_matrix(10_000)
    fit_mmf(build_sparse_matrix(600), steps=0)  # compiles
    tracemalloc.start()
    mmf = fit_mmf(matrix, core_size=256, steps=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000**2  # a byte for each entry
    assert mmf.num_stages <= 50
    oracle.assert_well_formed(mmf)
    z = np.random.default_rng(0).normal(size=(10_000, 16))
    probed = np.linalg.norm(matrix @ z - (mmf @ z).numpy()) / 4
    assert mmf.error == pytest.approx(probed, rel=0.03)


def test_search_beside_a_hub_visits_few_candidates():
    block = selection.ActiveBlock(build_star(20_000), config.MMFConfig(20_000, 4, 1, 1))
    with block.workspaces.acquire() as workspace:
        selection.propose_tuples(
            block.arrays, workspace, np.array([7]), coupling_weight=1.0, k=4
        )
    assert 3 < np.count_nonzero(workspace.node) < 1000


def test_an_estimated_error_is_close_and_flagged(monkeypatch):
    monkeypatch.setattr(fit, "_EXACT_COST", 0)
    matrix = matrices.build_knn(800)
    mmf = fit_mmf(matrix, steps=0)
    true = (oracle.to_dense_tensor(matrix) - oracle.compute_approximation(mmf)).norm()
    assert mmf.error_is_estimate
    assert "error≈" in repr(mmf)
    assert mmf.error == pytest.approx(float(true), rel=0.02)
    monkeypatch.undo()
    assert true == pytest.approx(fit_mmf(matrix, steps=0).error, rel=1e-3)


def to_sparse_tensor(matrix):
    torch_sparse = pytest.importorskip("torch_sparse")
    return torch_sparse.SparseTensor.from_dense(torch.from_numpy(matrix.toarray()))


FORMS = {
    "array": lambda m: m.toarray(),
    "fortran": lambda m: np.asfortranarray(m.toarray()),
    "tensor": lambda m: torch.from_numpy(m.toarray()).requires_grad_(),
    "coo": lambda m: torch.from_numpy(m.toarray()).to_sparse(),
    "csr": lambda m: torch.from_numpy(m.toarray()).to_sparse_csr(),
    "csc_matrix": sparse.csc_matrix,
    "lil": sparse.lil_array,
    "repeats": lambda m: sparse.coo_array(
        (np.tile(m.data / 2, 2), np.tile(m.tocoo().coords, 2)), m.shape
    ),
    "SparseTensor": to_sparse_tensor,
}


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("n", [30, 520])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(form, n):
    matrix, options = build_sparse_matrix(n), {"core_size": n - 20, "steps": 1}
    assert_same(fit_mmf(FORMS[form](matrix), **options), fit_mmf(matrix, **options))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float32, torch.float64]
)
def test_dtypes(dtype):
    matrix = torch.from_numpy(build_dense_matrix(20) > 0).to(dtype)
    mmf = fit_mmf(matrix)
    assert mmf.rotations.dtype == torch.promote_types(dtype, torch.float32)
    assert_factorizes(mmf, matrix)


@pytest.mark.parametrize(
    "matrix", [torch.from_numpy(build_dense_matrix(20)), build_sparse_matrix(600)]
)
def test_input_is_not_modified(matrix):
    before = oracle.to_dense_tensor(matrix).clone()
    fit_mmf(matrix, steps=1)
    assert torch.equal(oracle.to_dense_tensor(matrix), before)


@pytest.mark.parametrize("options", [{"select": "random"}, {"select": "policy"}])
def test_seeds(options):
    if options["select"] == "policy":
        options = options | {"episodes": 16}
    state = torch.get_rng_state()
    first, again, other = (
        fit_mmf(build_dense_matrix(12), seed=s, **options) for s in (1, 1, 2)
    )
    assert_same(first, again)
    drawn = "rotation_index" if first.rewards is None else "rewards"
    assert not torch.equal(getattr(first, drawn), getattr(other, drawn))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_number_of_threads_does_not_matter():
    results, threads = [], torch.get_num_threads()
    try:
        for count in 1, 2:
            torch.set_num_threads(count)
            results.append(fit_mmf(build_sparse_matrix(700), steps=2))
    finally:
        torch.set_num_threads(threads)
    assert_same(*results)


def test_only_long_fits_show_progress(capsys, monkeypatch):
    monkeypatch.setattr(config, "_PROGRESS_DELAY", 1e6)
    fit_mmf(build_dense_matrix(8))
    monkeypatch.setattr(config, "_PROGRESS_DELAY", 0)
    fit_mmf(build_dense_matrix(8), progress=False)
    assert capsys.readouterr().err == ""
    fit_mmf(build_dense_matrix(8), select="policy", episodes=8)
    shown = capsys.readouterr().err
    assert all(task in shown for task in ("selecting", "sampling", "refining"))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_keyboard_interrupt_stops_fit():
    fit_mmf(build_sparse_matrix(600), steps=1)  # compiles
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.3, 5)  # a finalizer may discard one
    try:
        with pytest.raises(KeyboardInterrupt):
            fit_mmf(build_sparse_matrix(600), steps=10**6, progress=False)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones((3, 4)), "square"),
        (np.ones(3), "square"),
        (np.ones((2, 3, 3)), "square"),
        (sparse.eye_array(3, 4), "square"),
        (np.triu(np.ones((3, 3))), r"symmetric.*\[0, 1\]"),
        (sparse.eye_array(600, k=1), r"symmetric.*\[0, 1\]"),
        (np.full((3, 3), np.nan), "NaN"),
        (sparse.eye_array(600) * np.inf, "infinite"),
        (np.eye(3) * 1j, "real"),
        (torch.full((3, 3), 3e38), "overflow"),
        ("matrix", "must be a tensor"),
        (sparse.coo_array((10**9, 10**9)), "at most 10,000,000 rows"),
        (torch.ones(1).expand(10**6, 10**6), "at most 32,768 rows"),
    ],
)
def test_fit_mmf_raises_on_invalid_matrix(matrix, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_mmf(matrix)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 1}, "k must be at least 2"),
        ({"k": 11}, "k must be at most 10"),
        ({"k": 2.0}, "k must be an integer"),
        ({"drop": 0}, "drop must be at least 1"),
        ({"drop": 10}, "drop must be at most 9"),
        ({"k": 4, "drop": 4}, "drop must be at most 3"),
        ({"core_size": 0}, "core_size must be at least 1"),
        ({"core_size": 11}, "core_size must be at most 10"),
        ({"k": 6, "core_size": 2}, "raise core_size to 5"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"select": "best"}, "select must be one of"),
        ({"episodes": 8}, "are for a policy"),
        ({"select": "policy", "horizon": 0}, "horizon must be at least 1"),
        ({"select": "policy", "episodes": 0}, "episodes must be at least 1"),
        ({"seed": -1}, "seed must be at least 0"),
    ],
)
def test_fit_mmf_raises_on_invalid_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_mmf(build_dense_matrix(10), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 64}, "lower k"),
        ({"core_size": 20_000}, "core is dense"),
        ({"select": "policy", "core_size": 1000}, "policy needs core_size"),
    ],
)
def test_fit_mmf_raises_above_limits(options, message):
    with pytest.raises(ValueError, match=message):
        fit_mmf(sparse.eye_array(10**5), **options)
