"""Any input to the MMF calls gives a right result or a clear error."""

import dataclasses
import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

from tests.fuzz.mutation import INVALID_VALUES, MUTATORS
from tests.mmf import oracle
from torch_geometric_product import fit_mmf
from torch_geometric_product.mmf import MMF

shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=6)
any_dtype = st.sampled_from("?biefdDU").map(np.dtype)


@st.composite
def draw_matrix(draw, sizes):
    """Symmetric, with ties, empty rows, hubs and entries of very unequal size."""
    n = draw(sizes)
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    count = n * draw(st.sampled_from([0, 1, 3, 12]))
    rows = rng.integers(0, max(n // draw(st.sampled_from([1, 2, 200])), 1), count)
    values = rng.choice(
        draw(st.sampled_from([[1.0], [-1, 2.5], [1e-160, 1, 1e9]])), count
    )
    half = sparse.csr_array((values, (rows, rng.integers(0, max(n, 1), count))), (n, n))
    return half + half.T


@st.composite
def draw_problem(draw, sizes, max_rotations):
    matrix = draw(draw_matrix(sizes))
    n = matrix.shape[0]
    k = draw(st.integers(2, min(n, 9)))
    drop = draw(st.integers(1, k - 1))
    core_size = draw(st.integers(max(k - drop, n - max_rotations * drop), n))
    steps = draw(st.integers(0, 2))
    return matrix, {"k": k, "drop": drop, "core_size": core_size, "steps": steps}


@settings(max_examples=100)
@given(draw_problem(st.integers(2, 24), 24), st.sampled_from(["greedy", "random"]))
def test_small_problems(problem, select):
    matrix, options = problem
    oracle.assert_factorizes(fit_mmf(matrix, select=select, **options), matrix)


@settings(max_examples=12)
@given(draw_problem(st.sampled_from([260, 560]), 300))
def test_problems_solved_in_stages(problem):
    matrix, options = problem
    oracle.assert_factorizes(fit_mmf(matrix, **options), matrix)


@settings(max_examples=20)
@given(draw_problem(st.integers(2, 12), 5))
def test_problems_solved_by_a_policy(problem):
    matrix, options = problem
    mmf = fit_mmf(matrix, select="policy", episodes=16, **options)
    oracle.assert_factorizes(mmf, matrix)
    assert all(weight.isfinite().all() for weight in mmf.policy.parameters())


@settings(max_examples=150)
@given(MUTATORS, st.booleans())
def test_any_array(mutator, mirror):
    matrix = mutator.mutate(np.eye(4) + 1, arrays.arrays(any_dtype, shapes))
    if mirror and matrix.ndim == 2:
        matrix = matrix[: min(matrix.shape), : min(matrix.shape)]
        matrix = np.where(np.tri(len(matrix), dtype=bool), matrix, matrix.T)
    with mutator.allow_validation_error("matrix"):
        mmf = fit_mmf(matrix)
        if np.abs(matrix.astype(float)).max(initial=0) > 1e-30:  # or rounding is coarse
            oracle.assert_factorizes(mmf, matrix)


@settings(max_examples=100)
@given(MUTATORS)
def test_any_options(mutator):
    names = ["k", "drop", "core_size", "select", "episodes", "horizon", "seed"]
    values = st.integers(1, 8) | INVALID_VALUES
    options = mutator.mutate(
        {"k": 3, "drop": 2, "core_size": 3, "seed": 1},
        st.dictionaries(st.sampled_from(names), values, max_size=3),
    )
    matrix = oracle.build_dense_matrix(7)
    with mutator.allow_validation_error(*names):
        oracle.assert_factorizes(fit_mmf(matrix, **options), matrix)


signal_shapes = st.sampled_from([(5,), (5, 1), (5, 0), (5, 2, 3)]) | shapes
METHODS = ["analyze", "synthesize", "__matmul__", "matvec", "solve"]


@settings(max_examples=300)
@given(
    arrays.arrays(any_dtype, signal_shapes) | INVALID_VALUES, st.sampled_from(METHODS)
)
def test_any_signal(x, method):
    mmf = fit_mmf(oracle.build_dense_matrix(5), steps=0)
    u = oracle.multiply_rotations(mmf.rotation_index, mmf.rotations, 5).numpy()
    a = oracle.compute_approximation(mmf).numpy()
    matrices = dict(zip(METHODS, [u, u.T, a, a, np.linalg.inv(a)], strict=True))
    if (
        not isinstance(x, np.ndarray)
        or x.shape[:1] != (5,)
        or x.dtype.kind not in "bif"
    ):
        with pytest.raises((ValueError, TypeError), match="x must be"):
            getattr(mmf, method)(x)
        return
    actual = getattr(mmf, method)(x)
    magnitude = np.abs(x.astype(float)).max(initial=0)
    assert actual.shape == x.shape
    if magnitude < 1e300:
        expected = np.tensordot(matrices[method], x, 1)
        np.testing.assert_allclose(actual, expected, atol=1e-9 * magnitude + 1e-300)


@settings(max_examples=150)
@given(
    MUTATORS,
    draw_matrix(st.integers(0, 24)),
    st.sampled_from([0, 1e-12, 0.1]),
    st.sampled_from([(np.float32, 1e-39), (np.float32, 1), (np.float64, 1e-300)]),
)
def test_any_matrix_as_linear_operator(mutator, matrix, shift, precision):
    dtype, scale = precision
    identity = np.eye(matrix.shape[0])
    mmf = fit_mmf((scale * (matrix + shift * identity)).astype(dtype), steps=0)
    a = oracle.compute_approximation(mmf).numpy().astype(float)
    norm = np.abs(a).max(initial=0)
    epsilon = 1000 * np.finfo(dtype).eps
    if len(a):  # SciPy cannot stack zero columns
        product = aslinearoperator(mmf) @ identity
        np.testing.assert_allclose(product, a, atol=epsilon * norm)
    eigenvalues = np.abs(np.linalg.eigvalsh(a))
    mutator.is_valid = (eigenvalues > epsilon * eigenvalues.max(initial=0)).all()
    with mutator.allow_validation_error("singular"):
        solution = mmf.solve(norm * identity).numpy()
        assert np.isfinite(solution).all()
        tolerance = epsilon * norm * np.abs(solution).max(initial=0)
        np.testing.assert_allclose(a @ solution, norm * identity, atol=tolerance)


CORRUPTIONS = [
    lambda t: t[1:],
    lambda t: t[..., :0],
    lambda t: t[None],
    lambda t: t - 1,
    lambda t: t + 2**40,
    lambda t: t * 0,
    lambda t: t * torch.nan,
    lambda t: t.int(),
    lambda t: t.half(),
    lambda t: t.cfloat(),
    lambda t: t.flip(0),
    lambda t: t.to_sparse(),
    lambda t: t.to("meta"),
    lambda t: t.double().requires_grad_(),
    lambda t: t.tolist(),
    lambda t: None,
]


@settings(max_examples=120)
@given(
    MUTATORS,
    st.sampled_from(
        ["rotation_index", "rotations", "stage", "core_index", "core", "diagonal"]
    ),
)
def test_corrupted_fields(mutator, name):
    corrupt = mutator.mutate(torch.clone, st.sampled_from(CORRUPTIONS))
    mmf = fit_mmf(oracle.build_dense_matrix(9), steps=0)
    mmf = dataclasses.replace(mmf, **{name: corrupt(getattr(mmf, name))})
    for method in METHODS:
        with mutator.allow_validation_error(name, "MMF", "singular"):
            assert getattr(mmf, method)(torch.ones(9)).shape == (9,)
    file = io.BytesIO()
    mmf.save(file)
    with mutator.allow_validation_error("file", "MMF"):
        loaded = MMF.load(io.BytesIO(file.getvalue()))
        oracle.assert_well_formed(loaded)
        torch.testing.assert_close(
            loaded.reconstruct(), oracle.compute_approximation(loaded)
        )
