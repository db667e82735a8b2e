import contextlib
import dataclasses
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg, eigsh
from torch.testing import assert_close
from torch.utils.serialization import config as serialization_config

from tests.mmf import oracle
from tests.mmf.matrices import build_karate
from tests.networks import move_to_device
from torch_geometric_product import fit_mmf
from torch_geometric_product.mmf import MMF, MMFPolicy

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def mmf():
    return fit_mmf(oracle.build_dense_matrix(14), k=4, drop=2, core_size=4)


@pytest.mark.parametrize("shape", [(), (3,), (2, 5), (0,)])
def test_products_equal_the_dense_ones(mmf, shape, device):
    x = move_to_device(torch.randn(14, *shape, dtype=torch.float64), device)
    u = oracle.multiply_rotations(mmf.rotation_index, mmf.rotations, 14)
    u = move_to_device(u, device)
    approximation = move_to_device(oracle.compute_approximation(mmf), device)
    assert_close(mmf.analyze(x), torch.tensordot(u, x, 1))
    assert_close(mmf.synthesize(x), torch.tensordot(u.T, x, 1))
    assert_close(mmf @ x, torch.tensordot(approximation, x, 1))


@pytest.mark.parametrize("shape", [(), (3,), (2, 5), (0,)])
def test_solve_inverts_the_dense_approximation(mmf, shape):
    x = torch.randn(14, *shape, dtype=torch.float64)
    inverse = oracle.compute_approximation(mmf).inverse()
    assert_close(mmf.solve(x), torch.tensordot(inverse, x, 1))


@pytest.mark.parametrize("matrix", [np.zeros((5, 5)), np.ones((5, 5))])
def test_solve_raises_on_singular_matrix(matrix):
    with pytest.raises(ValueError, match="singular"):
        fit_mmf(matrix, core_size=5).solve(np.ones(5))


def test_solve_follows_a_change_of_the_core_and_saves_no_cache():
    mmf, x = fit_mmf(oracle.build_dense_matrix(9)), torch.randn(9).double()
    with torch.inference_mode():
        mmf.solve(x)
    mmf.solve(x.clone().requires_grad_()).sum().backward()
    mmf.core.mul_(2)
    assert_close(mmf @ mmf.solve(x), x)
    mmf.save(file := io.BytesIO())
    oracle.assert_same(MMF.load(io.BytesIO(file.getvalue())), mmf)


def test_scipy_accepts_it_as_operator_and_preconditioner():
    matrix = build_karate().toarray() + 0.01 * np.eye(34)
    mmf, b = fit_mmf(matrix, k=8), np.arange(34.0)
    operator, dense = aslinearoperator(mmf), oracle.compute_approximation(mmf).numpy()
    assert (operator.shape, operator.dtype) == ((34, 34), np.float64)
    for product in operator @ np.eye(34), operator.T @ np.eye(34):
        np.testing.assert_allclose(product, dense, atol=1e-12)
    largest = eigsh(operator, 1, v0=b, return_eigenvectors=False)
    np.testing.assert_allclose(largest, np.linalg.eigvalsh(dense)[-1])
    inverse = LinearOperator(mmf.shape, lambda x: mmf.solve(x).numpy())
    assert cg(matrix, b, M=inverse, maxiter=8)[1] == 0 != cg(matrix, b, maxiter=8)[1]


@pytest.mark.parametrize("method", ["analyze", "synthesize", "__matmul__", "solve"])
@pytest.mark.parametrize("shape", [(14,), (14, 1)])
def test_one_array_column_gives_the_result_of_a_tensor(mmf, method, shape):
    x = torch.randn(shape, dtype=torch.float64)
    assert_close(getattr(mmf, method)(x.numpy()), getattr(mmf, method)(x))


def test_reconstruct(mmf):
    assert_close(mmf.reconstruct(), oracle.compute_approximation(mmf))


def test_signals_of_any_type_are_read_and_not_modified(mmf):
    x = torch.arange(28.0, dtype=torch.float64).view(2, 14).T
    before = x.clone()
    for same in x, x.numpy(), x.long(), x.tolist():
        assert_close(mmf @ same, oracle.compute_approximation(mmf) @ before)
    assert torch.equal(x, before)


@pytest.mark.parametrize("method", ["analyze", "synthesize", "__matmul__", "solve"])
def test_products_are_differentiable(mmf, method):
    x = torch.randn(14, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(getattr(mmf, method), x)
    assert torch.autograd.gradgradcheck(getattr(mmf, method), x)


@pytest.mark.parametrize("x", [np.ones(13), np.ones((2, 14)), 1.0, np.ones(14) * 1j])
def test_matmul_raises_on_invalid_signal(mmf, x):
    with pytest.raises(ValueError, match=r"shape \[14, \.\.\.\]"):
        mmf @ x


def test_reconstruct_raises_above_limit(mmf):
    with pytest.raises(ValueError, match="mmf @ x"):
        dataclasses.replace(mmf, diagonal=torch.zeros(10**5)).reconstruct()


def test_save_and_load(mmf, tmp_path):
    mmf.save(tmp_path / "mmf.pt")
    stored = torch.load(tmp_path / "mmf.pt", weights_only=True)
    assert (stored["format"], stored["version"]) == ("MMF", 1)
    oracle.assert_same(MMF.load(tmp_path / "mmf.pt"), mmf)
    oracle.assert_same(pickle.loads(pickle.dumps(mmf)), mmf)


def test_version_1_files_open():
    mmf = MMF.load(FIXTURES / "mmf_v1.pt")
    oracle.assert_factorizes(mmf, build_karate())
    assert (mmf.drop, mmf.history.shape, mmf.rewards.shape) == (2, (9,), (2, 8))
    policy = MMFPolicy.load(FIXTURES / "mmf_policy_v1.pt")
    assert_close(policy.state_dict(), mmf.policy.state_dict(), rtol=0, atol=0)
    assert repr(policy) != repr(MMFPolicy())


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda s: s.update(version=2), "version 2.*upgrade"),
        (lambda s: s.update(format="MMFPolicy"), "holds no MMF"),
        (lambda s: s.pop("core"), "lacks.*core"),
        (lambda s: s.update(policy={}), "corrupted"),
        (lambda s: s.update(drop=1), "corrupted"),
        (lambda s: s["rotation_index"][0].add_(34), "corrupted"),
        (lambda s: s["core_index"].zero_(), "corrupted"),
        (lambda s: s["rotations"][3].mul_(1.1), "corrupted"),
        (lambda s: s["diagonal"].fill_(torch.nan), "corrupted"),
    ],
)
def test_load_raises_on_corrupted_fields(corrupt, message):
    stored, file = torch.load(FIXTURES / "mmf_v1.pt"), io.BytesIO()
    corrupt(stored)
    torch.save(stored, file)
    with pytest.raises(ValueError, match=message):
        MMF.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("content", [b"", b"abc", b"PK\x03\x04 and no more"])
def test_load_raises_on_other_files(content, tmp_path):
    (tmp_path / "mmf.pt").write_bytes(content)
    with pytest.raises(ValueError, match="truncated, corrupted or not from torch"):
        MMF.load(tmp_path / "mmf.pt")


@pytest.mark.parametrize(
    ("kind", "name"), [(MMF, "mmf_v1.pt"), (MMFPolicy, "mmf_policy_v1.pt")]
)
def test_corrupted_file_raises_or_loads_unchanged(kind, name):
    content = (FIXTURES / name).read_bytes()

    def reserialize(source):
        file = io.BytesIO()
        kind.load(io.BytesIO(source)).save(file)
        return torch.load(io.BytesIO(file.getvalue())) | {"format": None}

    expected, rng = reserialize(content), np.random.default_rng(0)
    for offset in rng.integers(len(content), size=60):
        with pytest.raises(ValueError, match="truncated"):
            kind.load(io.BytesIO(content[:offset]))
        flipped = bytearray(content)
        flipped[offset] ^= 1 << int(rng.integers(8))
        with contextlib.suppress(ValueError):  # a bit of padding has no effect
            assert_close(reserialize(flipped), expected, rtol=0, atol=0)


def test_load_raises_on_flipped_bit_in_diagonal(mmf):
    mmf.save(file := io.BytesIO())
    content = bytearray(file.getvalue())
    content[content.index(mmf.diagonal.numpy().tobytes()) + 6] ^= 0x10
    with pytest.raises(ValueError, match="corrupted"):
        MMF.load(io.BytesIO(content))


def test_file_loads_when_torch_omits_checksums(mmf, tmp_path):
    with serialization_config.patch("save.compute_crc32", False):
        mmf.save(tmp_path / "mmf.pt")
    oracle.assert_same(MMF.load(tmp_path / "mmf.pt"), mmf)


def test_products_follow_a_change_of_the_rotations():
    mmf = fit_mmf(oracle.build_dense_matrix(9), steps=0)
    mmf.reconstruct()
    mmf.rotations[2, 0].neg_()
    mmf.rotations[3] = mmf.rotations[3].flip(0)
    assert_close(mmf.reconstruct(), oracle.compute_approximation(mmf))


def test_products_ignore_autocast():
    mmf = fit_mmf(torch.from_numpy(oracle.build_dense_matrix(9)).float(), steps=0)
    expected = mmf.reconstruct()
    with torch.autocast("cpu"):
        assert_close(mmf.reconstruct(), expected)


def test_storage_of_the_arguments_stays_resizable():
    matrix = torch.from_numpy(oracle.build_dense_matrix(9)).clone()
    x = torch.randn(9, 2, dtype=torch.float64)
    mmf = fit_mmf(matrix, steps=0)
    for method in mmf.analyze, mmf.synthesize, mmf.solve, mmf.matvec:
        method(x)
    assert matrix.untyped_storage().resizable()
    assert x.untyped_storage().resizable()


def test_pickle_of_format_2_drops_the_cached_inverse(mmf):
    # Release 0.2 pickled the cache of solve, whose class it names by this path.
    cache_class = pickle.loads(b"ctorch_geometric_product.mmf.result\n_CoreInverse\n.")
    state = {field.name: getattr(mmf, field.name) for field in dataclasses.fields(mmf)}
    loaded = object.__new__(MMF)
    loaded.__setstate__(state | {"_core_inverse": cache_class(None, None, None)})
    assert vars(loaded).keys() == state.keys()
    assert_close(loaded.solve(loaded @ torch.ones(14)), torch.ones(14).double())


@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e-312, np.float64), (1e-40, np.float32), (1e300, np.float64)]
)
def test_solve_at_extreme_scales(scale, dtype):
    diagonal = scale * np.array([1, 2, 4, 8, 16], dtype)
    solution = fit_mmf(np.diag(diagonal), steps=0).solve(diagonal)
    np.testing.assert_allclose(solution, 1, rtol=1e-4)
