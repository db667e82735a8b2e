"""Every backend's products, in every matrix format, against the dense matrix."""

import pytest
import torch
from torch.testing import assert_close

from tests.oracles import assert_near, assert_same_function
from torch_geometric_product import ops, use_backend
from torch_geometric_product.ops.matrix import (
    BandedMatrix,
    COOMatrix,
    CSRMatrix,
    DenseMatrix,
    LowRankMatrix,
)
from torch_geometric_product.ops.spmm import run_sddmm, run_spmm

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["numba", "torch", "triton"])
def backend_device(request):
    is_cuda = torch.cuda.is_available() and request.param != "numba"
    with use_backend(request.param):
        yield torch.device("cuda" if is_cuda else "cpu")


def scatter_dense(value, row, col, size):
    return value.new_zeros(size, size).index_put((row, col), value, accumulate=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "entry_count"),
    [
        ((3, 7, 5), 20),
        ((1, 33, 1), 50),
        ((2, 5, 600), 12),  # several blocks of columns
        ((11, 3, 1100), 2),  # several partial sums of an SDDMM
        ((2, 17, 2), 150),  # too many entries to replicate
        ((2, 3, 4), 20),  # more entries than the dense matrix
        ((2, 4, 3), 0),
    ],
)
def test_sparse_product_and_gradients(backend_device, dtype, shape, entry_count):
    row, col = torch.randint(shape[1], (2, entry_count))
    value = torch.randn(entry_count).to(dtype).to(ops.get_accumulator_dtype(dtype))
    x, seed = torch.randn(2, *shape).to(dtype)

    inputs = [z.to(backend_device).requires_grad_() for z in (value, x)]
    build = ops.plan_matrix(row.to(backend_device), col.to(backend_device), shape[1])
    y = ops.spmm(build(inputs[0]), inputs[1], 1)
    actual = torch.autograd.grad(y, inputs, seed.to(backend_device))

    value, x = inputs = [z.detach().double().requires_grad_() for z in (value, x)]
    exact = scatter_dense(value, row, col, shape[1]) @ x
    expected = torch.autograd.grad(exact, inputs, seed.double())
    assert y.dtype == dtype
    assert_near(y, exact)
    assert_close(actual[0], expected[0].to(actual[0]), rtol=1e-4, atol=1e-3)
    assert_near(actual[1], expected[1])


def build_matrix(name, device):
    """Return a matrix of 6 rows, and the function from its values to a dense one."""
    options = {"dtype": torch.float64, "device": device}
    if name in ("dense", "per_sample", "per_fiber"):
        batch = {"dense": (), "per_sample": (2,), "per_fiber": (4,)}[name]
        value = torch.randn(*batch, 6, 6, **options)
        return DenseMatrix(value), lambda v: v.view(-1, 6, 6).repeat_interleave(
            4 // v.view(-1, 6, 6).size(0), 0
        )
    if name == "low_rank":
        return LowRankMatrix(torch.randn(2, 6, 2, **options)), lambda v: v[0] @ v[1].t()
    if name == "banded":
        offsets = (-5, 0, 2)
        return BandedMatrix(torch.randn(3, 6, **options), offsets), lambda v: sum(
            row[: 6 - abs(k)].diag(k) for row, k in zip(v, offsets, strict=True)
        )
    row, col = torch.randint(6, (2, 15), device=device)
    value = torch.randn(15, **options)
    matrix = (
        COOMatrix(value, row, col)
        if name == "coo"
        else ops.plan_matrix(row, col, 6)(value)
    )
    return matrix, lambda v: scatter_dense(v, row, col, 6)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("width", [1, 9])
@pytest.mark.parametrize(
    "name", ["dense", "per_sample", "per_fiber", "low_rank", "banded", "coo", "csr"]
)
def test_each_format_equals_its_dense_matrix(backend_device, name, width, transpose):
    matrix, to_dense = build_matrix(name, backend_device)
    value = matrix.value.requires_grad_()
    dense = to_dense(value).mT if transpose else to_dense(value)
    matrix = matrix.t() if transpose else matrix
    x, add, sub = torch.randn(3, 4, 6, width, dtype=value.dtype, device=value.device)
    exact = dense @ x.requires_grad_()
    assert_same_function(ops.spmm(matrix, x, 1), exact, [x, value])

    backend = ops.get_backend(x)
    inputs = dense if isinstance(matrix, DenseMatrix) and transpose else value
    (expected,) = torch.autograd.grad(exact, value, add)
    with torch.no_grad():
        gradient = run_sddmm(backend, matrix, add, x)
        assert_close(gradient, expected if inputs is value else expected.mT)
        for accumulate in (False, True):
            for subtrahend in (None, sub):
                out = add.clone() if accumulate else torch.full_like(x, torch.nan)
                options = {"scale": 2, "accumulate": accumulate, "sub": subtrahend}
                run_spmm(backend, matrix, x, out, **options)
                assert_close(
                    out, 2 * exact + accumulate * add - (subtrahend is sub) * sub
                )


def test_large_dense_matrix_on_a_narrow_signal():
    value, x, sub = torch.randn(512, 512).double(), *torch.randn(2, 3, 512, 2).double()
    out = torch.empty_like(x)
    run_spmm(ops.get_backend(x), DenseMatrix(value), x, out, scale=2, sub=sub)
    assert_close(out, 2 * value @ x - sub)


@pytest.mark.parametrize(
    ("name", "size", "degree", "offsets", "expected"),
    [
        ("torch", 500, 1, (-1,), BandedMatrix),
        ("torch", 12, 3, None, DenseMatrix),
        ("torch", 500, 3, None, CSRMatrix),
        ("numba", 500, 1, (-1,), CSRMatrix),
        ("numba", 12, 3, None, CSRMatrix),
        ("numba", 100, 50, None, DenseMatrix),
    ],
)
def test_format_follows_the_structure(name, size, degree, offsets, expected):
    row, col = torch.randint(size, (2, size * degree))
    row, col = (
        (torch.arange(1, size), torch.arange(size - 1)) if offsets else (row, col)
    )
    value = torch.randn(len(row))
    with use_backend(name):
        matrix = ops.plan_matrix(row, col, size, offsets=offsets, allow_dense=True)(
            value
        )
        actual = ops.spmm(matrix, torch.eye(size), 0)
    assert isinstance(matrix, expected)
    assert_close(actual, scatter_dense(value, row, col, size))
