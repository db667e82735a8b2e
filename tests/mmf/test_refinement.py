import numpy as np
import pytest
import torch

from tests.mmf import oracle
from tests.mmf.oracle import build_dense_matrix, build_sparse_matrix
from torch_geometric_product import fit_mmf
from torch_geometric_product.mmf.config import build_config
from torch_geometric_product.mmf.lbfgs import LBFGS
from torch_geometric_product.mmf.refinement import Objective
from torch_geometric_product.mmf.selection import select_random


@pytest.mark.parametrize(
    ("matrix", "k", "drop", "core_size"),
    [
        (build_dense_matrix(9), 2, 1, 1),
        (build_dense_matrix(30), 5, 2, 4),
        (build_dense_matrix(90), 3, 1, 40),  # full, with two groups in the core
        (build_sparse_matrix(90), 8, 3, 35),
        (build_sparse_matrix(520), 4, 2, 50),  # split into tasks
    ],
)
def test_gradient_equals_autograd(matrix, k, drop, core_size):
    config = build_config(matrix.shape[0], k=k, core_size=core_size, drop=drop)
    sequence = select_random(matrix, config)
    noise = torch.randn(config.num_rotations, k, k, dtype=torch.float64)
    start = torch.linalg.qr(noise).Q.contiguous()
    angles = start.new_zeros(config.num_rotations, k * (k - 1) // 2, requires_grad=True)
    lower = torch.zeros_like(start)
    lower[:, *torch.tril_indices(k, k, -1)] = angles
    rotations = torch.linalg.matrix_exp(lower - lower.mT) @ start
    u = oracle.multiply_rotations(
        torch.from_numpy(sequence.tuples), rotations, config.n
    )
    core_index = torch.from_numpy(sequence.find_core(config))
    loss = (
        oracle.compute_residual(oracle.to_dense_tensor(matrix), u, core_index)
        .square()
        .sum()
    )
    loss.backward()

    gradient = np.empty(angles.numel())
    value = Objective(matrix, config, sequence)(start.numpy(), gradient)
    assert value == pytest.approx(loss.item(), rel=1e-12)
    np.testing.assert_allclose(gradient, angles.grad.flatten(), atol=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_refinement_only_lowers_the_error_and_keeps_the_indices(seed):
    matrix = build_dense_matrix(30, seed)
    selected, refined = (fit_mmf(matrix, steps=steps) for steps in (0, 500))
    assert torch.equal(refined.rotation_index, selected.rotation_index)
    assert refined.history[0] == pytest.approx(selected.error)
    assert (refined.history.diff() <= 0).all()
    assert refined.history[-1] == refined.error < 0.95 * selected.error
    oracle.assert_factorizes(refined, matrix)


def test_refinement_reaches_a_stationary_point():
    matrix = torch.from_numpy(build_dense_matrix(10))
    mmf = fit_mmf(matrix, k=3, steps=500)
    rotations = mmf.rotations.clone().requires_grad_()
    u = oracle.multiply_rotations(mmf.rotation_index, rotations, 10)
    oracle.compute_residual(matrix, u, mmf.core_index).square().sum().backward()
    tangent = rotations.grad @ mmf.rotations.mT
    assert (tangent - tangent.mT).abs().max() < 1e-4


def test_lbfgs_equals_the_dense_update_of_the_inverse_hessian():
    rng = np.random.default_rng(0)
    preconditioner = rng.uniform(0.5, 2, 6)
    optimizer = LBFGS(np.stack([np.eye(3)] * 2), 1 / preconditioner)
    hessian = rng.normal(size=(6, 20))
    pairs = [(s, hessian @ hessian.T @ s) for s in rng.normal(size=(20, 6))]
    for s, y in pairs:
        optimizer._store_pair(s, y)
    expected = np.diag(preconditioner) * (s @ y) / (y @ (preconditioner * y))
    for s, y in pairs[-16:]:
        v = np.eye(6) - np.outer(y, s) / (s @ y)
        expected = v.T @ expected @ v + np.outer(s, s) / (s @ y)
    actual = [optimizer._apply_inverse_hessian(x) for x in np.eye(6)]
    np.testing.assert_allclose(actual, expected)
