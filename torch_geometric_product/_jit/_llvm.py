"""Emits the LLVM instructions of the intrinsics in ``simd``.

Each function takes the builder, followed by the arguments of its intrinsic.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.cgutils import int32_t
from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_BITS_BY_FEATURE = {"+avx": 256, "+avx512f": 512}
REGISTER_BITS = max(_BITS_BY_FEATURE.get(feature, 128) for feature in _FEATURES)

TILE_ROWS = 8 if REGISTER_BITS == 512 else 6
"""A tile is two registers wide, and must leave a few free: there are 32 or 16."""


class Array(NamedTuple):
    """An array argument, which is indexed as if it were flat."""

    context: BaseContext
    fields: cgutils.Structure

    def emit_address(self, builder: IRBuilder, offset: Value) -> Value:
        if self.context.enable_boundscheck:
            cgutils.do_boundscheck(self.context, builder, offset, self.fields.nitems)
        return builder.gep(self.fields.data, [offset], inbounds=True)


def emit_broadcast(builder: IRBuilder, scalar: Value, lanes: int) -> Value:
    empty = ir.VectorType(scalar.type, lanes)(None)
    first = builder.insert_element(empty, scalar, int32_t(0))
    return _emit_shuffle(builder, first, [0] * lanes)


def emit_reduce_sum(builder: IRBuilder, vector: Value) -> Value:
    while half := vector.type.count // 2:
        low = _emit_shuffle(builder, vector, range(half))
        high = _emit_shuffle(builder, vector, range(half, 2 * half))
        vector = builder.fadd(low, high)
    return builder.extract_element(vector, int32_t(0))


def emit_prefetch(builder: IRBuilder, array: Array, offset: Value) -> None:
    address = builder.gep(array.fields.data, [offset])
    address = builder.bitcast(address, cgutils.voidptr_t)
    # The flags of llvm.prefetch: a read, of high locality, into the data cache.
    _emit_call(builder, "prefetch.p0", [address, *map(int32_t, (0, 3, 1))])


def emit_at(builder: IRBuilder, array: Array, offset: Value) -> Value:
    return builder.load(array.emit_address(builder, offset))


def emit_load(
    builder: IRBuilder, like: Value, array: Array, offset: Value, count: Value
) -> Value:
    pointer, mask, is_full, size = _emit_access(builder, like, array, offset, count)
    result = cgutils.alloca_once(builder, like.type)
    with builder.if_else(is_full, likely=True) as (plain, masked):
        with plain:
            builder.store(builder.load(pointer, typ=like.type, align=size), result)
        with masked:
            name = f"masked.load.{_get_type_name(like)}.p0"
            operands = [pointer, int32_t(size), mask, like.type(None)]
            builder.store(_emit_call(builder, name, operands, like.type), result)
    return builder.load(result)


def emit_store(
    builder: IRBuilder, vector: Value, array: Array, offset: Value, count: Value
) -> None:
    pointer, mask, is_full, size = _emit_access(builder, vector, array, offset, count)
    with builder.if_else(is_full, likely=True) as (plain, masked):
        with plain:
            builder.store(vector, pointer, align=size)
        with masked:
            name = f"masked.store.{_get_type_name(vector)}.p0"
            _emit_call(builder, name, [vector, pointer, int32_t(size), mask])


def emit_add_scaled(
    builder: IRBuilder, total: Value, scale: Value, vector: Value
) -> Value:
    operands = [emit_broadcast(builder, scale, vector.type.count), vector, total]
    return _emit_call(builder, f"fmuladd.{_get_type_name(total)}", operands, total.type)


def emit_load_tile(
    builder: IRBuilder,
    like: Value,
    array: Array,
    offset: Value,
    stride: Value,
    rows: Value,
    count: Value,
) -> Value:
    vectors = []
    for row_offset, is_used in _emit_row_offsets(builder, offset, stride, rows):
        vector = emit_load(builder, like, array, row_offset, count)
        vectors.append(builder.select(is_used, vector, like.type(None)))
    return cgutils.pack_array(builder, vectors)


def emit_add_outer(
    builder: IRBuilder,
    tile: Value,
    array: Array,
    offset: Value,
    stride: Value,
    rows: Value,
    vector: Value,
) -> Value:
    vectors = []
    row_offsets = _emit_row_offsets(builder, offset, stride, rows)
    for row, (row_offset, _) in enumerate(row_offsets):
        scale = emit_at(builder, array, row_offset)
        total = builder.extract_value(tile, row)
        vectors.append(emit_add_scaled(builder, total, scale, vector))
    return cgutils.pack_array(builder, vectors)


def _emit_row_offsets(
    builder: IRBuilder, offset: Value, stride: Value, rows: Value
) -> Iterator[tuple[Value, Value]]:
    """Yield the offset of each row of a tile, and whether that row is in use."""
    for row in map(rows.type, range(TILE_ROWS)):
        is_used = builder.icmp_signed("<", row, rows)
        jump = builder.select(is_used, builder.mul(stride, row), stride.type(0))
        yield builder.add(offset, jump), is_used


def _emit_access(
    builder: IRBuilder, vector: Value, array: Array, offset: Value, count: Value
) -> tuple[Value, Value, Value, int]:
    """Return the address, the mask of used lanes, whether all are, and their bytes."""
    lanes = vector.type.count
    is_full = builder.icmp_signed(">=", count, count.type(lanes))
    used_count = builder.select(is_full, count.type(lanes), count)
    last = builder.add(offset, builder.sub(used_count, count.type(1)))
    array.emit_address(builder, last)  # for its bounds check
    limit = emit_broadcast(builder, builder.trunc(used_count, int32_t), lanes)
    mask = builder.icmp_signed("<", limit.type(list(range(lanes))), limit)
    address = array.emit_address(builder, offset)
    pointer = builder.bitcast(address, vector.type.as_pointer())
    return pointer, mask, is_full, array.context.get_abi_sizeof(vector.type.element)


def _emit_shuffle(builder: IRBuilder, vector: Value, lanes: Sequence[int]) -> Value:
    mask = ir.VectorType(int32_t, len(lanes))(list(lanes))
    return builder.shuffle_vector(vector, vector, mask)


def _emit_call(
    builder: IRBuilder, name: str, operands: list[Value], result: ir.Type | None = None
) -> Value:
    signature = ir.FunctionType(result or ir.VoidType(), [x.type for x in operands])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, operands)


def _get_type_name(vector: Value) -> str:
    return f"v{vector.type.count}{vector.type.element.intrinsic_name}"
