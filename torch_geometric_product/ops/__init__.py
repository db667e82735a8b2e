"""Differentiable operators, each with its kernels for every backend."""

from torch_geometric_product.ops.backend import get_backend, use_backend
from torch_geometric_product.ops.block_matmul import block_matmul, convert_blocks
from torch_geometric_product.ops.block_matmul.blocks import Blocks
from torch_geometric_product.ops.matrix import (
    MAX_DIAGONALS,
    DenseMatrix,
    LowRankMatrix,
    Matrix,
    get_accumulator_dtype,
)
from torch_geometric_product.ops.polynomial_filter import (
    evaluate_filter,
    evaluate_mixed_filter,
    get_output_dtype,
    linear,
    polynomial_filter,
)
from torch_geometric_product.ops.polynomial_filter.schedule import Polynomial
from torch_geometric_product.ops.spmm import plan_matrix, sddmm, spmm

__all__ = [
    "MAX_DIAGONALS",
    "Blocks",
    "DenseMatrix",
    "LowRankMatrix",
    "Matrix",
    "Polynomial",
    "block_matmul",
    "convert_blocks",
    "evaluate_filter",
    "evaluate_mixed_filter",
    "get_accumulator_dtype",
    "get_backend",
    "get_output_dtype",
    "linear",
    "plan_matrix",
    "polynomial_filter",
    "sddmm",
    "spmm",
    "use_backend",
]
