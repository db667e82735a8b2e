"""A vector type for numba, so that kernels can keep their sums in registers.

LLVM's loop vectorizer never holds a sum in registers across an outer loop, and leaves
rows of 8 to 64 channels to its scalar remainder. These few intrinsics lower to LLVM's
portable vector instructions instead. ``count`` is always the number of elements left
in a row: lanes beyond it are neither read nor written.

Each intrinsic has a NumPy version, which replaces it under ``NUMBA_DISABLE_JIT=1``.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.registry import cpu_target
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
)

type Values = Sequence[ir.Value]
type Lowering = tuple[Signature, Callable[..., ir.Value | None]]
"""What an intrinsic returns: its signature, and the function that emits its code."""

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_REGISTER_BITS = 512 if "+avx512f" in _FEATURES else 256 if "+avx" in _FEATURES else 128

TILE_ROWS = 8 if _REGISTER_BITS == 512 else 6
"""A tile is two registers wide, and must leave a few free: there are 32 or 16."""


class Vector(types.Type):
    def __init__(self, dtype: types.Float, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


class _NumpyVector(np.ndarray):
    """A vector without the JIT. Like the compiled one, ``+=`` does not mutate it."""

    __iadd__ = np.ndarray.__add__  # type: ignore[assignment]


def _intrinsic(numpy_version: Callable[..., Any], prefer_literal: bool = False) -> Any:
    if config.DISABLE_JIT:
        return lambda _: numpy_version
    return intrinsic(prefer_literal=prefer_literal)


def _count_lanes(registers: int, element_bits: int) -> int:
    return registers * _REGISTER_BITS // element_bits


def _load_numpy(
    like: np.ndarray, array: np.ndarray, offset: int, count: int
) -> np.ndarray:
    vector, count = np.zeros_like(like), min(count, len(like))
    vector[:count] = array.flat[offset : offset + count]
    return vector


def _store_numpy(
    vector: np.ndarray, array: np.ndarray, offset: int, count: int
) -> None:
    count = min(count, len(vector))
    array.flat[offset : offset + count] = vector[:count]


@_intrinsic(
    lambda array, registers: np.zeros(
        _count_lanes(registers, 8 * array.itemsize), array.dtype
    ).view(_NumpyVector),
    prefer_literal=True,
)
def zeros(_: TypingContext, array: types.Array, registers: types.Integer) -> Lowering:
    """A vector of ``array``'s dtype that fills a constant number of registers."""
    lanes = _count_lanes(registers.literal_value, array.dtype.bitwidth)
    vector = Vector(array.dtype, lanes)
    return vector(array, registers), lambda ctx, *_: ctx.get_constant_null(vector)


@_intrinsic(
    lambda value, lanes: np.full(lanes, value).view(_NumpyVector), prefer_literal=True
)
def full(_: TypingContext, value: types.Float, lanes: types.Integer) -> Lowering:
    """A vector of a constant number of lanes, which all hold ``value``."""
    vector = Vector(value, lanes.literal_value)

    def lower(
        ctx: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        return _emit_broadcast(builder, args[0], vector.lanes)

    return vector(value, lanes), lower


@_intrinsic(lambda vector: np.asarray(vector).sum())
def reduce_sum(_: TypingContext, vector: Vector) -> Lowering:
    """The sum of the lanes, taken pairwise."""

    def lower(
        ctx: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        value, half = args[0], vector.lanes
        while half := half // 2:
            low = _emit_slice(builder, value, 0, half)
            value = builder.fadd(low, _emit_slice(builder, value, half, half))
        return builder.extract_element(value, ir.IntType(32)(0))

    return vector.dtype(vector), lower


@_intrinsic(len)
def lanes(_: TypingContext, vector: Vector) -> Lowering:
    return types.intp(vector), lambda ctx, *_: ctx.get_constant(
        types.intp, vector.lanes
    )


@_intrinsic(lambda array, index: None)
def prefetch(_: TypingContext, array: types.Array, index: types.Integer) -> Lowering:
    """Start loading item ``index`` of a flat array. Any index is safe."""

    def lower(
        ctx: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> None:
        data = ctx.make_array(array)(ctx, builder, args[0]).data
        offset = ctx.cast(builder, args[1], index, types.intp)
        address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
        # The flags of llvm.prefetch: a read, of high locality, into the data cache.
        flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]
        signature = ir.FunctionType(
            ir.VoidType(), [address.type, *[cgutils.int32_t] * 3]
        )
        function = cgutils.get_or_insert_function(
            builder.module, signature, "llvm.prefetch.p0"
        )
        builder.call(function, [address, *flags])

    return types.void(array, index), lower


@_intrinsic(operator.getitem)
def at(_: TypingContext, array: types.Array, offset: types.Integer) -> Lowering:
    """``array[offset]``, without the test for a negative offset."""

    def lower(
        ctx: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        return builder.load(_emit_address(ctx, builder, array, *args))

    return array.dtype(array, types.intp), lower


@_intrinsic(_load_numpy)
def load(
    _: TypingContext,
    like: Vector,
    array: types.Array,
    offset: types.Integer,
    count: types.Integer,
) -> Lowering:
    """The vector at ``array[offset]``, as wide as ``like``."""

    def lower(
        ctx: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        return _emit_load(ctx, builder, like, array, *args[1:])

    return like(like, array, types.intp, types.intp), lower


@_intrinsic(_store_numpy)
def store(
    _: TypingContext,
    vector: Vector,
    array: types.Array,
    offset: types.Integer,
    count: types.Integer,
) -> Lowering:
    """Write ``vector`` at ``array[offset]``."""

    def lower(
        ctx: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> None:
        pointer, mask, is_full, align = _emit_access(
            ctx, builder, vector, array, *args[1:]
        )
        with builder.if_else(is_full, likely=True) as (plain, masked):
            with plain:
                builder.store(args[0], pointer, align=align.constant)
            with masked:
                operands = [args[0], pointer, align, mask]
                _emit_call(builder, "masked.store", vector, ir.VoidType(), operands)

    return types.none(vector, array, types.intp, types.intp), lower


@_intrinsic(lambda total, scale, vector: total + scale * vector)
def add_scaled(
    _: TypingContext, total: Vector, scale: types.Float, vector: Vector
) -> Lowering:
    """``total + scale * vector``."""

    def lower(
        ctx: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        return _emit_add_scaled(builder, total, *args)

    return total(total, total.dtype, vector), lower


@_intrinsic(
    lambda like, array, offset, stride, rows, count: [
        _load_numpy(like, array, offset + i * stride, count * (i < rows))
        for i in range(TILE_ROWS)
    ]
)
def load_tile(
    _: TypingContext,
    like: Vector,
    array: types.Array,
    offset: types.Integer,
    stride: types.Integer,
    rows: types.Integer,
    count: types.Integer,
) -> Lowering:
    """A tuple of ``TILE_ROWS`` vectors, ``stride`` apart. From ``rows`` on, zeros."""
    tile = types.UniTuple(like, TILE_ROWS)

    def lower(
        ctx: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        __, data, start, step, limit, width = args
        vectors = []
        for row_offset, used in _emit_row_offsets(builder, start, step, limit):
            vector = _emit_load(ctx, builder, like, array, data, row_offset, width)
            vectors.append(builder.select(used, vector, vector.type(None)))
        return ctx.make_tuple(builder, tile, vectors)

    return tile(like, array, *[types.intp] * 4), lower


@_intrinsic(
    lambda tile, array, offset, stride, rows, vector: [
        row + array[offset + i * stride * (i < rows)] * vector
        for i, row in enumerate(tile)
    ]
)
def add_outer(
    _: TypingContext,
    tile: types.UniTuple,
    array: types.Array,
    offset: types.Integer,
    stride: types.Integer,
    rows: types.Integer,
    vector: Vector,
) -> Lowering:
    """Add ``array[offset + i * stride] * vector`` to each row i of ``tile``.

    Rows from ``rows`` on are to be discarded; they read ``array[offset]``.
    """

    def lower(
        ctx: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        totals, data, start, step, limit, factor = args
        updated = []
        for i, (row_offset, _) in enumerate(
            _emit_row_offsets(builder, start, step, limit)
        ):
            scale = builder.load(_emit_address(ctx, builder, array, data, row_offset))
            total = builder.extract_value(totals, i)
            updated.append(_emit_add_scaled(builder, vector, total, scale, factor))
        return ctx.make_tuple(builder, tile, updated)

    return tile(tile, array, types.intp, types.intp, types.intp, vector), lower


def _emit_row_offsets(
    builder: ir.IRBuilder, start: ir.Value, step: ir.Value, rows: ir.Value
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Where each row of a tile starts, and whether it is in use."""
    for i in range(TILE_ROWS):
        used = builder.icmp_signed("<", rows.type(i), rows)
        jump = builder.select(used, builder.mul(step, step.type(i)), step.type(0))
        yield builder.add(start, jump), used


def _emit_load(
    ctx: BaseContext,
    builder: ir.IRBuilder,
    vector: Vector,
    array: types.Array,
    *operands: ir.Value,
) -> ir.Value:
    pointer, mask, is_full, align = _emit_access(ctx, builder, vector, array, *operands)
    kind = ctx.get_value_type(vector)
    result = cgutils.alloca_once(builder, kind)
    with builder.if_else(is_full, likely=True) as (plain, masked):
        with plain:
            builder.store(builder.load(pointer, typ=kind, align=align.constant), result)
        with masked:
            arguments = [pointer, align, mask, kind(None)]
            builder.store(
                _emit_call(builder, "masked.load", vector, kind, arguments), result
            )
    return builder.load(result)


def _emit_address(
    ctx: BaseContext,
    builder: ir.IRBuilder,
    array: types.Array,
    data: ir.Value,
    offset: ir.Value,
) -> ir.Value:
    fields = ctx.make_array(array)(ctx, builder, data)
    if ctx.enable_boundscheck:
        cgutils.do_boundscheck(ctx, builder, offset, fields.nitems)
    return builder.gep(fields.data, [offset], inbounds=True)


def _emit_access(
    ctx: BaseContext,
    builder: ir.IRBuilder,
    vector: Vector,
    array: types.Array,
    data: ir.Value,
    offset: ir.Value,
    count: ir.Value,
) -> Values:
    """The address, the mask of lanes in use, whether all are, and the alignment."""
    int32, width = ir.IntType(32), count.type(vector.lanes)
    is_full = builder.icmp_signed(">=", count, width)
    used = builder.select(is_full, width, count)
    last = builder.add(offset, builder.sub(used, used.type(1)))
    _emit_address(ctx, builder, array, data, last)  # for its bounds check
    numbers = ir.VectorType(int32, vector.lanes)(list(range(vector.lanes)))
    limit = _emit_broadcast(builder, builder.trunc(used, int32), vector.lanes)
    pointer = builder.bitcast(
        _emit_address(ctx, builder, array, data, offset),
        ctx.get_value_type(vector).as_pointer(),
    )
    mask = builder.icmp_signed("<", numbers, limit)
    return pointer, mask, is_full, int32(vector.dtype.bitwidth // 8)


def _emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    int32, empty = ir.IntType(32), ir.VectorType(scalar.type, lanes)(None)
    first = builder.insert_element(empty, scalar, int32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(int32, lanes)(None))


def _emit_slice(
    builder: ir.IRBuilder, vector: ir.Value, start: int, count: int
) -> ir.Value:
    mask = ir.VectorType(ir.IntType(32), count)(list(range(start, start + count)))
    return builder.shuffle_vector(vector, vector, mask)


def _emit_add_scaled(
    builder: ir.IRBuilder,
    vector: Vector,
    total: ir.Value,
    scale: ir.Value,
    other: ir.Value,
) -> ir.Value:
    operands = [_emit_broadcast(builder, scale, vector.lanes), other, total]
    return _emit_call(builder, "fmuladd", vector, total.type, operands)


def _emit_call(
    builder: ir.IRBuilder, name: str, vector: Vector, result: ir.Type, operands: Values
) -> ir.Value:
    suffix = ".p0" if name.startswith("masked") else ""
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(result, [operand.type for operand in operands]),
        f"llvm.{name}.v{vector.lanes}f{vector.dtype.bitwidth}{suffix}",
    )
    return builder.call(function, operands)


def _register_operator(operation: Callable[..., object], instruction: str) -> None:
    @type_callable(operation)
    def infer(ctx: TypingContext) -> Callable[..., Vector | None]:
        return lambda a, b: a if isinstance(a, Vector) and a == b else None

    @lower_builtin(operation, Vector, Vector)
    def lower(
        ctx: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        return getattr(builder, instruction)(*args, flags=["contract"])


_register_operator(operator.add, "fadd")
_register_operator(operator.iadd, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
