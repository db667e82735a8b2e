"""Comparisons, segments and the exponential function, for the vectors of ``simd``."""

import functools
import math
import operator

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core.types import Float
from numba.core.typing import Context

from torch_geometric_product._jit._llvm import _emit_shuffle, emit_broadcast
from torch_geometric_product._jit.simd import (
    Lowering,
    Vector,
    _intrinsic,
    _register_operator,
)

# By the bits of a float: those of its mantissa, the degree of the Taylor polynomial,
# and the argument below which exp returns 0, so that no product becomes subnormal.
_EXP_CONSTANTS = {32: (23, 7, -64.0), 64: (52, 13, -512.0)}

_register_operator(operator.truediv, IRBuilder.fdiv)


@_intrinsic(np.full_like)
def full_like(_: Context, like: Vector, value: Float) -> Lowering:
    """A vector as wide as ``like``, whose lanes all hold ``value``."""
    signature = like(like, like.dtype)
    return signature, lambda builder, _, x: emit_broadcast(builder, x, like.lanes)


@_intrinsic(lambda a, b, x, y: np.where(a > b, x, y).view(type(a)))
def where_greater(_: Context, a: Vector, b: Vector, x: Vector, y: Vector) -> Lowering:
    """``x if a > b else y``, in each lane."""
    return a(a, b, x, y), functools.partial(_emit_where, ">")


@_intrinsic(lambda a, b, x, y: np.where(a == b, x, y).view(type(a)))
def where_equal(_: Context, a: Vector, b: Vector, x: Vector, y: Vector) -> Lowering:
    """``x if a == b else y``, in each lane."""
    return a(a, b, x, y), functools.partial(_emit_where, "==")


@_intrinsic(np.maximum)
def maximum(_: Context, a: Vector, b: Vector) -> Lowering:
    """The larger value of each lane, or NaN if either is NaN."""
    return a(a, b), _emit_maximum


@_intrinsic(np.exp)
def exp(_: Context, x: Vector) -> Lowering:
    """``exp(x)`` for ``x <= 0``, as ``2ᵏ exp(r)`` with ``x = k log 2 + r``."""
    return x(x), functools.partial(_emit_exp, x.dtype.bitwidth)


@_intrinsic(lambda like, x: x.repeat(len(like) // len(x)))
def repeat(_: Context, like: Vector, x: Vector) -> Lowering:
    """A vector as wide as ``like``, with one segment for each lane of ``x``."""
    lanes = [i * x.lanes // like.lanes for i in range(like.lanes)]
    return like(like, x), lambda builder, _, x: _emit_shuffle(builder, x, lanes)


@_intrinsic(lambda like, x: x.reshape(len(like), -1).sum(1))
def sum_segments(_: Context, like: Vector, x: Vector) -> Lowering:
    """The sums of equal segments of ``x``, one for each lane of ``like``."""
    return like(like, x), _emit_sum_segments


def _emit_sum_segments(builder: IRBuilder, like: Value, x: Value) -> Value:
    while x.type.count > like.type.count:
        even = _emit_shuffle(builder, x, range(0, x.type.count, 2))
        odd = _emit_shuffle(builder, x, range(1, x.type.count, 2))
        x = builder.fadd(even, odd)
    return x


def _emit_where(comparison: str, builder: IRBuilder, *operands: Value) -> Value:
    a, b, x, y = operands
    return builder.select(builder.fcmp_ordered(comparison, a, b), x, y)


def _emit_maximum(builder: IRBuilder, a: Value, b: Value) -> Value:
    larger = _emit_where(">", builder, b, a, b, a)
    return _emit_where("==", builder, b, b, larger, b)


def _emit_exp(bits: int, builder: IRBuilder, x: Value) -> Value:
    mantissa_bits, degree, cutoff = _EXP_CONSTANTS[bits]
    real = x.type
    integer = ir.VectorType(ir.IntType(bits), real.count)

    def multiply_add(a: Value, b: Value, addend: Value) -> Value:
        product = builder.fmul(a, b, flags=["contract"])
        return builder.fadd(product, addend, flags=["contract"])

    # This addend rounds to an integer k, which the lowest bits of the sum then hold.
    rounding = real(1.5 * 2**mantissa_bits)
    shifted = multiply_add(x, real(1 / math.log(2)), rounding)
    remainder = multiply_add(builder.fsub(shifted, rounding), real(-math.log(2)), x)
    polynomial = real(1 / math.factorial(degree))
    for power in reversed(range(degree)):
        coefficient = real(1 / math.factorial(power))
        polynomial = multiply_add(polynomial, remainder, coefficient)
    exponent = builder.shl(builder.bitcast(shifted, integer), integer(mantissa_bits))
    power_of_two = builder.add(exponent, builder.bitcast(real(1.0), integer))
    y = builder.fmul(polynomial, builder.bitcast(power_of_two, real))
    return _emit_where(">", builder, real(cutoff), x, real(0.0), y)
