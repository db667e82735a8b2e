"""Differentiable operators, each with its kernels for every backend."""

from torch_geometric_product.ops.backend import (
    disable_autocast,
    get_backend,
    get_output_dtype,
    use_backend,
)
from torch_geometric_product.ops.block_matmul import block_matmul, convert_blocks
from torch_geometric_product.ops.block_matmul.blocks import Blocks
from torch_geometric_product.ops.matrix import (
    MAX_DIAGONALS,
    BandedMatrix,
    DenseMatrix,
    LowRankMatrix,
    Matrix,
    get_accumulator_dtype,
    plan_matrix,
)
from torch_geometric_product.ops.polynomial_filter import polynomial_filter
from torch_geometric_product.ops.polynomial_filter.schedule import Polynomial
from torch_geometric_product.ops.polynomial_filter.steps import Shift
from torch_geometric_product.ops.spmm import sddmm, spmm

__all__ = [
    "MAX_DIAGONALS",
    "BandedMatrix",
    "Blocks",
    "DenseMatrix",
    "LowRankMatrix",
    "Matrix",
    "Polynomial",
    "Shift",
    "block_matmul",
    "convert_blocks",
    "disable_autocast",
    "get_accumulator_dtype",
    "get_backend",
    "get_output_dtype",
    "plan_matrix",
    "polynomial_filter",
    "sddmm",
    "spmm",
    "use_backend",
]
