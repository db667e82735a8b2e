"""A vector type for numba, so that kernels can keep their sums in registers.

LLVM's loop vectorizer never holds a sum in registers across an outer loop, and leaves
rows of 8 to 64 channels to its scalar remainder. These few intrinsics lower to LLVM's
portable vector instructions instead. ``count`` is always the number of elements left
in a row: lanes beyond it are neither read nor written.

Each intrinsic has a NumPy version, which replaces it under ``NUMBA_DISABLE_JIT=1``.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.types import Array, Float, Integer, Type, UniTuple, intp, void
from numba.core.typing import Context, Signature
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
)
from numpy import ndarray

from torch_geometric_product._jit import _llvm
from torch_geometric_product._jit._llvm import REGISTER_BITS, TILE_ROWS

type Lowering = tuple[Signature, Callable]
"""An intrinsic's signature, and the function that emits its code, as in ``_llvm``."""


class Vector(Type):
    def __init__(self, dtype: Float, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


class _NumpyVector(ndarray):
    """A vector without the JIT. Like the compiled one, ``+=`` does not mutate it."""

    __iadd__ = ndarray.__add__  # type: ignore[assignment]


def _lower(
    emit: Callable,
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    values: list[ir.Value],
) -> ir.Value:
    arguments = []
    for kind, value in zip(signature.args, values, strict=True):
        if isinstance(kind, Array):
            fields = context.make_array(kind)(context, builder, value)
            value = _llvm.Array(context, fields)
        arguments.append(value)
    return emit(builder, *arguments)


def _intrinsic(numpy_version: Callable, prefer_literal: bool = False) -> Any:
    """Decorate a function that maps the types of its arguments to a ``Lowering``."""

    def decorate(get_lowering: Callable) -> Any:
        if config.DISABLE_JIT:
            return numpy_version

        @functools.wraps(get_lowering)
        def define(*arguments: Type) -> tuple[Signature, Callable]:
            signature, emit = get_lowering(*arguments)
            return signature, lambda *operands: _lower(emit, *operands)

        return intrinsic(prefer_literal=prefer_literal)(define)

    return decorate


def _full_numpy(value: float, lanes: int) -> ndarray:
    return np.full(lanes, value).view(_NumpyVector)


def _zeros_numpy(array: ndarray, registers: int) -> ndarray:
    lanes = registers * REGISTER_BITS // (8 * array.itemsize)
    return _full_numpy(array.dtype.type(0), lanes)


def _load_numpy(like: ndarray, array: ndarray, offset: int, count: int) -> ndarray:
    count = min(count, len(like))
    vector = np.zeros_like(like)
    vector[:count] = array.flat[offset : offset + count]
    return vector


def _store_numpy(vector: ndarray, array: ndarray, offset: int, count: int) -> None:
    count = min(count, len(vector))
    array.flat[offset : offset + count] = vector[:count]


@_intrinsic(_zeros_numpy, prefer_literal=True)
def zeros(_: Context, array: Array, registers: Integer) -> Lowering:
    """A vector of ``array``'s dtype that fills a constant number of registers."""
    lanes = registers.literal_value * REGISTER_BITS // array.dtype.bitwidth
    vector = Vector(array.dtype, lanes)
    signature = vector(array, registers)
    return signature, lambda _, like, __: like.context.get_constant_null(vector)


@_intrinsic(_full_numpy, prefer_literal=True)
def full(_: Context, value: Float, lanes: Integer) -> Lowering:
    """A vector of a constant number of lanes, which all hold ``value``."""
    count = lanes.literal_value
    signature = Vector(value, count)(value, lanes)
    return signature, lambda builder, x, _: _llvm.emit_broadcast(builder, x, count)


@_intrinsic(lambda vector: np.asarray(vector).sum())
def reduce_sum(_: Context, vector: Vector) -> Lowering:
    """The sum of the lanes, taken pairwise."""
    return vector.dtype(vector), _llvm.emit_reduce_sum


@_intrinsic(len)
def lanes(_: Context, vector: Vector) -> Lowering:
    return intp(vector), lambda *_: ir.IntType(intp.bitwidth)(vector.lanes)


@_intrinsic(lambda array, index: None)
def prefetch(_: Context, array: Array, index: Integer) -> Lowering:
    """Start loading item ``index`` of a flat array. Any index is safe."""
    return void(array, intp), _llvm.emit_prefetch


@_intrinsic(operator.getitem)
def at(_: Context, array: Array, offset: Integer) -> Lowering:
    """``array[offset]``, without the test for a negative offset."""
    return array.dtype(array, intp), _llvm.emit_at


@_intrinsic(_load_numpy)
def load(
    _: Context, like: Vector, array: Array, offset: Integer, count: Integer
) -> Lowering:
    """The vector at ``array[offset]``, as wide as ``like``."""
    return like(like, array, intp, intp), _llvm.emit_load


@_intrinsic(_store_numpy)
def store(
    _: Context, vector: Vector, array: Array, offset: Integer, count: Integer
) -> Lowering:
    """Write ``vector`` at ``array[offset]``."""
    return void(vector, array, intp, intp), _llvm.emit_store


@_intrinsic(lambda total, scale, vector: total + scale * vector)
def add_scaled(_: Context, total: Vector, scale: Float, vector: Vector) -> Lowering:
    """``total + scale * vector``."""
    return total(total, total.dtype, vector), _llvm.emit_add_scaled


@_intrinsic(
    lambda like, array, offset, stride, rows, count: [
        _load_numpy(like, array, offset + i * stride, count * (i < rows))
        for i in range(TILE_ROWS)
    ]
)
def load_tile(
    _: Context,
    like: Vector,
    array: Array,
    offset: Integer,
    stride: Integer,
    rows: Integer,
    count: Integer,
) -> Lowering:
    """A tuple of ``TILE_ROWS`` vectors, ``stride`` apart. From ``rows`` on, zeros."""
    return UniTuple(like, TILE_ROWS)(like, array, *[intp] * 4), _llvm.emit_load_tile


@_intrinsic(
    lambda tile, array, offset, stride, rows, vector: [
        row + array[offset + i * stride * (i < rows)] * vector
        for i, row in enumerate(tile)
    ]
)
def add_outer(
    _: Context,
    tile: UniTuple,
    array: Array,
    offset: Integer,
    stride: Integer,
    rows: Integer,
    vector: Vector,
) -> Lowering:
    """Add ``array[offset + i * stride] * vector`` to each row i of ``tile``.

    Rows from ``rows`` on are to be discarded; they read ``array[offset]``.
    """
    return tile(tile, array, intp, intp, intp, vector), _llvm.emit_add_outer


def _register_operator(operation: Callable, instruction: Callable) -> None:
    @type_callable(operation)
    def infer(_: Context) -> Callable:
        return lambda a, b: a if isinstance(a, Vector) and a == b else None

    emit = functools.partial(instruction, flags=["contract"])
    lower_builtin(operation, Vector, Vector)(lambda *operands: _lower(emit, *operands))


_register_operator(operator.add, ir.IRBuilder.fadd)
_register_operator(operator.iadd, ir.IRBuilder.fadd)
_register_operator(operator.sub, ir.IRBuilder.fsub)
_register_operator(operator.mul, ir.IRBuilder.fmul)
