"""The interpolated gain against ``numpy.interp``."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.oracles import assert_same_function
from torch_geometric_product.ops.knot_gain import KnotGain, apply_knot_gain


def draw_arguments(shape, knot_count, dtype=torch.float64):
    _, size, width = shape
    position = torch.rand(size, dtype=dtype)
    position[:2] = torch.tensor([1, 0])[:size]
    table = torch.randn(knot_count, width, dtype=dtype, requires_grad=True)
    x = torch.randn(shape, dtype=dtype, requires_grad=True)
    return KnotGain(table, position, torch.rand_like(position)), x


@pytest.mark.parametrize("shape", [(1, 5, 1), (3, 2999, 11), (0, 4, 2), (2, 0, 2)])
@pytest.mark.parametrize("knot_count", [2, 7])
def test_gain_is_a_linear_interpolation(backend, shape, knot_count):
    gain, x = draw_arguments(shape, knot_count)
    knots = np.linspace(0, 1, knot_count)
    weights = [np.interp(gain.position, knots, unit) for unit in np.eye(knot_count)]
    dense = torch.from_numpy(np.array(weights)).t() @ gain.table
    expected = x * dense * gain.scale[:, None]
    assert_same_function(apply_knot_gain(gain, x), expected, [x, gain.table])


def test_derivatives_of_every_kind():
    gain, x = draw_arguments((2, 4, 3), 3)

    def apply_gain(table, x):
        return apply_knot_gain(gain._replace(table=table), x)

    inputs = gain.table, x
    options = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(apply_gain, inputs, **options)
    assert torch.autograd.gradgradcheck(apply_gain, inputs)


def test_vmap_over_the_backward_pass_of_an_eager_call():
    gain, x = draw_arguments((2, 4, 3), 3)
    y = apply_knot_gain(gain, x)
    cotangents = torch.randn(5, *y.shape, dtype=y.dtype)

    def compute_gradient(cotangent):
        return torch.autograd.grad(y, x, cotangent, retain_graph=True)[0]

    expected = cotangents * gain.to_dense()
    assert_close(torch.vmap(compute_gradient)(cotangents), expected)


def test_float32_sums_stay_accurate_over_many_rows():
    gain, x = draw_arguments((1, 300_000, 1), 2, torch.float32)
    y = apply_knot_gain(gain, x.abs())
    (actual,) = torch.autograd.grad(y.sum(), gain.table)
    assert_close(
        actual.sum(), (x.abs().flatten() * gain.scale).sum(), rtol=1e-5, atol=0
    )
