"""``FourierBasis.interpolate`` equals a dense solve."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.fourier.oracle import (
    build_disconnected_factor,
    build_exact_basis,
    build_product_laplacians,
    build_shuffled_product,
)
from torch_geometric_product import Factor, FourierBasis, ProductGraph


def compute_penalty(first, second):
    return first + 3 * second + first * second


def solve_densely(graph, y, weight, scale=1):
    first, second = build_product_laplacians(graph, "sym")
    penalty = scale * (first + 3 * second + first @ second)
    matrices = penalty + weight.double().mT.square().diag_embed()
    rhs = (weight.double().square() * y.nan_to_num()).mT
    # With two threads, torch's batched LU factorization returns invalid pivots.
    solution = np.linalg.solve(matrices.numpy(), rhs[..., None].numpy())
    return torch.from_numpy(solution)[..., 0].mT


@pytest.mark.parametrize("scale", [1e-8, 1e-2, 1, 1e3])
@pytest.mark.parametrize("rtol", [1e-3, 1e-9])
def test_error_is_near_rtol_for_any_scale(scale, rtol):
    graph = ProductGraph(Factor.path(40), Factor.cycle(5))
    mask = torch.rand(2, 200, 2) < 0.7
    mask[:, 50:150] = False
    y = torch.randn(mask.shape, dtype=torch.float64).where(mask, torch.nan)
    y *= torch.tensor([1e-20, 1e20])
    actual = build_exact_basis(graph).interpolate(
        y, mask, lambda a, b: scale * compute_penalty(a, b), rtol=rtol
    )
    expected = solve_densely(graph, y, mask, scale)
    error = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < 5 * rtol


def test_weights_and_node_order(device):
    graph = build_shuffled_product()
    y = torch.randn(3, 20, 2)
    weight = torch.rand(1, 20)
    expected = solve_densely(graph, y, weight[..., None].expand_as(y)).float()
    basis = FourierBasis.from_product(graph).to(device)
    actual = basis.interpolate(y.to(device), weight, compute_penalty)
    assert_close(actual.cpu(), expected, atol=1e-4, rtol=0)
    grid = graph.to_grid(y).to(device).requires_grad_()
    actual = basis.interpolate(grid, graph.to_grid(weight[..., None]), compute_penalty)
    assert_close(actual.cpu(), graph.to_grid(expected), atol=1e-4, rtol=0)
    assert torch.autograd.grad(actual.sum(), grid)[0].isfinite().all()


@pytest.mark.parametrize("scale", [0.01, 10])
def test_has_all_derivatives(scale):
    basis = build_exact_basis(build_shuffled_product())

    def interpolate(y, weight, factor):
        return basis.interpolate(
            y, weight, lambda a, b: scale * (factor * a + b), rtol=1e-12
        )

    inputs = torch.randn(20, 2), torch.rand(20) + 0.1, torch.tensor(2.0)
    inputs = [value.double().requires_grad_() for value in inputs]
    torch.autograd.gradcheck(interpolate, inputs, fast_mode=True, check_forward_ad=True)
    torch.autograd.gradgradcheck(interpolate, inputs, fast_mode=True)
    forward = torch.func.jacfwd(interpolate, (0, 1, 2))(*inputs)
    assert_close(torch.func.jacrev(interpolate, (0, 1, 2))(*inputs), forward)
    factors = torch.tensor([0.5, 4.0], dtype=torch.float64)
    expected = torch.stack([interpolate(*inputs[:2], factor) for factor in factors])
    actual = torch.vmap(interpolate, (None, None, 0))(*inputs[:2], factors)
    assert_close(actual, expected)


def test_runs_inside_a_compiled_function():
    basis = FourierBasis.from_product(build_shuffled_product())

    def interpolate(y):
        return 2 * basis.interpolate(y, y > 0, compute_penalty)

    y = torch.randn(20)
    assert_close(torch.compile(interpolate, backend="aot_eager")(y), interpolate(y))


@pytest.mark.parametrize("scale", [1e-3, 10])
def test_component_without_observations_is_zero(scale):
    basis = build_exact_basis(ProductGraph(build_disconnected_factor()), None)
    y = torch.full((6, 1), 2.0, dtype=torch.float64)
    actual = basis.interpolate(y, torch.arange(6) == 0, lambda f: scale * f)
    assert_close(actual, y * (torch.arange(6) < 3)[:, None], atol=1e-4, rtol=0)
    assert not basis.interpolate(y, torch.zeros(6), lambda f: scale * f).any()


def test_solve_that_does_not_converge_raises():
    basis = FourierBasis.from_product(ProductGraph.grid(30, 4))
    y = torch.randn(120)
    with pytest.raises(RuntimeError, match=r"max_iterations=3.*connected component"):
        basis.interpolate(y, y > 1, compute_penalty, max_iterations=3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": torch.full((6, 2), torch.nan)}, "must be finite"),
        ({"mask": torch.ones(2, 6)}, "mask must be"),
        ({"response": lambda a, b: a - b}, "at least 0"),
        ({"response": lambda a, b: 1 / a}, "finite values"),
        ({"rtol": 0}, "rtol must be"),
    ],
)
def test_invalid_argument_is_named(changes, message):
    basis = FourierBasis.from_product(ProductGraph.grid(3, 2))
    arguments = {"y": torch.ones(6, 2), "mask": torch.ones(6), "response": torch.add}
    with pytest.raises(ValueError, match=message):
        basis.interpolate(**arguments | changes)
