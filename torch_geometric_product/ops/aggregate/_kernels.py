"""The numba kernel, which stores nothing for the edges of the product.

A *lane* is one head of one fiber, and all lanes have the same edges. The kernel copies
``LANES`` lanes to *tiles* ``[nodes or edges, blocks, LANES * BLOCK]``, so that one
vector holds a block of channels of each lane. Attention weights, and the scalar queries
and keys of GAT, have blocks of one channel. The backward pass recomputes the weights.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._jit import simd
from torch_geometric_product._jit.compile import helper, kernel
from torch_geometric_product._jit.simd import Vector
from torch_geometric_product._jit.simd_math import (
    exp,
    full_like,
    maximum,
    repeat,
    sum_segments,
    where_equal,
    where_greater,
)
from torch_geometric_product.ops.aggregate.aggregation import BLOCK, LANES

_WIDTH = LANES * BLOCK

_inline = helper(forceinline=True)


class Tiles(NamedTuple):
    """The kernel's inputs or outputs. An absent one is empty, and keys may be values.

    The forward pass writes only ``y``. The backward pass reads the gradient of ``y``,
    and writes the gradients of all others.
    """

    query: ndarray
    key: ndarray
    value: ndarray
    y: ndarray
    edge: ndarray
    scale: ndarray


class Columns(NamedTuple):
    """The part of a flat tensor that a tile holds, with ``channels`` for each head."""

    data: ndarray
    channels: int
    fiber_stride: int
    node_stride: int


class Problem(NamedTuple):
    """The CSR pattern by target node, the dropout mask, and the options.

    Attributes:
        is_product: Whether the message is ``"dot"`` or ``"multiply"``.
        sign: 1 for a maximum, -1 for a minimum, and 0 for a sum.
    """

    ptr: ndarray
    col: ndarray
    edge_id: ndarray
    keep: ndarray
    keep_scale: float
    inner_size: int
    heads: int
    is_product: bool
    sign: int
    negative_slope: float


@kernel
def run_tiles(
    problem: Problem,
    inputs: tuple[Tiles, tuple[Columns, ...]],
    outputs: tuple[Tiles, tuple[Columns, ...]],
    weights: ndarray,
    lanes: ndarray,
    lane_range: tuple[int, int, int],
) -> None:
    """Run the tiles that start at ``range(*lane_range)``, which have the same heads.

    ``weights [3, edges, 1, LANES]`` and ``lanes [3, LANES]`` are scratch memory.
    """
    x, sources = inputs
    out, targets = outputs
    start, stop, step = lane_range
    count = _locate_lanes(problem, lanes, start % step, step, step)
    for i in range(4, 6):  # the edges and the scale, which all fibers share
        _copy(sources[i], x[i], lanes, count, False)
        _clear(out[i])
    for first in range(start, stop, step):
        count = _locate_lanes(problem, lanes, first, stop, problem.inner_size)
        for i in range(4):
            _copy(sources[i], x[i], lanes, count, False)
        _clear(out.key)
        _clear(out.value)
        if x.query.size:
            _attend(problem, x, out, weights, first, count)
        else:
            _reduce(problem, x, out)
        for i in range(4):
            _copy(targets[i], out[i], lanes, count, True)
    count = _locate_lanes(problem, lanes, start % step, step, step)
    for i in range(4, 6):
        _copy(targets[i], out[i], lanes, count, True)


@helper
def _locate_lanes(
    problem: Problem, lanes: ndarray, first: int, stop: int, inner_size: int
) -> int:
    """Write each lane's first row and head, and return the number of lanes in use."""
    for lane in range(LANES):
        fiber, lanes[1, lane] = divmod(first + lane, problem.heads)
        outer, inner = divmod(fiber, inner_size)
        lanes[0, lane] = outer * (problem.ptr.size - 1) * inner_size + inner
    return min(LANES, stop - first)


@helper
def _copy(
    columns: Columns, tile: ndarray, lanes: ndarray, lane_count: int, is_output: bool
) -> None:
    """Copy the lanes in use to the tile and zero the others, or copy them back."""
    data, channels, fiber_stride, node_stride = columns
    if lane_count < LANES and channels and not is_output:
        _clear(tile)
    zero = simd.full(tile.dtype.type(0), BLOCK)
    starts = lanes[2]
    for lane in range(LANES):
        starts[lane] = lanes[0, lane] * fiber_stride + lanes[1, lane] * channels
    for c in range(0, channels, BLOCK):
        for i in range(len(tile)):
            row = i * tile.shape[1] * _WIDTH + c * LANES
            for lane in range(LANES):
                if lane == lane_count:
                    break
                offset = starts[lane] + i * node_stride + c
                if tile.shape[2] == LANES and is_output:
                    data[np.uintp(offset)] = tile[i, 0, lane]
                elif tile.shape[2] == LANES:
                    tile[i, 0, lane] = simd.at(data, offset)
                elif is_output:
                    block = simd.load(zero, tile, row + lane * BLOCK, BLOCK)
                    simd.store(block, data, offset, channels - c)
                else:
                    block = simd.load(zero, data, offset, channels - c)
                    simd.store(block, tile, row + lane * BLOCK, BLOCK)


@helper(inline="always")
def _attend(
    problem: Problem, x: Tiles, out: Tiles, weights: ndarray, first: int, count: int
) -> None:
    narrow = simd.full(weights.dtype.type(0), LANES)
    wide = simd.full(weights.dtype.type(0), _WIDTH)
    is_narrow = x.key.shape[2] == LANES
    weight = kept_weight = weights[0]
    if is_narrow:
        _compute_scores(narrow, problem, x, weight)
    else:
        _compute_scores(wide, problem, x, weight)
    _apply_softmax(narrow, problem.ptr, weight)
    if problem.keep.size:
        kept_weight = weights[1]
        _apply_dropout(problem, weight, kept_weight, first, count)
    if out.y.size:
        _sum_values(wide, problem, x, kept_weight, out.y)
        return
    score_grad = weights[2]
    _backpropagate_values(wide, problem, x, out, kept_weight, score_grad)
    _backpropagate_softmax(narrow, problem.ptr, weight, kept_weight, score_grad)
    if is_narrow:
        _backpropagate_scores(narrow, problem, x, out, score_grad)
    else:
        _backpropagate_scores(wide, problem, x, out, score_grad)


@helper
def _compute_scores(zero: Vector, problem: Problem, x: Tiles, score: ndarray) -> None:
    narrow = simd.full(score.dtype.type(0), LANES)
    _clear(score)
    for node in range(len(x.query)):
        for b in range(x.query.shape[1]):
            query = _load(zero, x.query, node, b)
            scale = _load(zero, x.scale, 0, b)
            for k in _get_entries(problem.ptr, node):
                key = _gather(zero, problem, x.key, x.edge, k, b)
                if problem.is_product:
                    term = query * key
                else:
                    term = (query + key) * _get_slope(problem, query + key)
                _accumulate(sum_segments(narrow, scale * term), score, k, 0)


@helper
def _apply_softmax(zero: Vector, ptr: ndarray, weight: ndarray) -> None:
    for node in range(ptr.size - 1):
        largest = full_like(zero, -np.inf)
        for k in _get_entries(ptr, node):
            largest = maximum(largest, _load(zero, weight, k, 0))
        for k in _get_entries(ptr, node):
            _accumulate(zero - largest, weight, k, 0)
    wide = simd.full(weight.dtype.type(0), _WIDTH)
    for i in range(0, weight.size, _WIDTH):
        count = weight.size - i
        simd.store(exp(simd.load(wide, weight, i, count)), weight, i, count)
    for node in range(ptr.size - 1):
        total = zero
        for k in _get_entries(ptr, node):
            total += _load(zero, weight, k, 0)
        inverse = full_like(zero, 1) / total
        for k in _get_entries(ptr, node):
            _store(_load(zero, weight, k, 0) * inverse, weight, k, 0)


@helper
def _apply_dropout(
    problem: Problem, weight: ndarray, out: ndarray, first: int, count: int
) -> None:
    _clear(out)
    for lane in range(count):
        fiber, head = divmod(first + lane, problem.heads)
        for k in range(len(weight)):
            edge = fiber * len(weight) + problem.edge_id[k]
            keep = simd.at(problem.keep, edge * problem.heads + head)
            out[k, 0, lane] = keep * problem.keep_scale * weight[k, 0, lane]


@helper
def _sum_values(
    zero: Vector, problem: Problem, x: Tiles, weight: ndarray, y: ndarray
) -> None:
    narrow = simd.full(y.dtype.type(0), LANES)
    edge = x.edge if problem.is_product else x.edge[:0]
    for node in range(len(y)):
        for b in range(y.shape[1]):
            total = zero
            for k in _get_entries(problem.ptr, node):
                value = _gather(zero, problem, x.value, edge, k, b)
                total += repeat(zero, _load(narrow, weight, k, 0)) * value
            _store(total, y, node, b)


@helper
def _backpropagate_values(
    zero: Vector,
    problem: Problem,
    x: Tiles,
    grad: Tiles,
    weight: ndarray,
    weight_grad: ndarray,
) -> None:
    narrow = simd.full(weight.dtype.type(0), LANES)
    edge = x.edge if problem.is_product else x.edge[:0]
    edge_grad = grad.edge[: len(edge)]
    _clear(weight_grad)
    for node in range(len(x.y)):
        for b in range(x.y.shape[1]):
            upstream = _load(zero, x.y, node, b)
            for k in _get_entries(problem.ptr, node):
                value = _gather(zero, problem, x.value, edge, k, b)
                _accumulate(sum_segments(narrow, upstream * value), weight_grad, k, 0)
                value_grad = repeat(zero, _load(narrow, weight, k, 0)) * upstream
                _scatter(value_grad, problem, grad.value, edge_grad, k, b)


@helper
def _backpropagate_softmax(
    zero: Vector, ptr: ndarray, weight: ndarray, kept_weight: ndarray, grad: ndarray
) -> None:
    """Replace the gradient of the kept weights by that of the scores."""
    for node in range(ptr.size - 1):
        mean = zero
        for k in _get_entries(ptr, node):
            mean += _load(zero, grad, k, 0) * _load(zero, kept_weight, k, 0)
        for k in _get_entries(ptr, node):
            term = _load(zero, grad, k, 0) * _load(zero, kept_weight, k, 0)
            _store(term - mean * _load(zero, weight, k, 0), grad, k, 0)


@helper
def _backpropagate_scores(
    zero: Vector, problem: Problem, x: Tiles, grad: Tiles, score_grad: ndarray
) -> None:
    narrow = simd.full(score_grad.dtype.type(0), LANES)
    for node in range(len(x.query)):
        for b in range(x.query.shape[1]):
            query = _load(zero, x.query, node, b)
            scale = _load(zero, x.scale, 0, b)
            query_grad = scale_grad = zero
            for k in _get_entries(problem.ptr, node):
                key = _gather(zero, problem, x.key, x.edge, k, b)
                upstream = repeat(zero, _load(narrow, score_grad, k, 0))
                if problem.is_product:
                    query_grad += upstream * key
                    key_grad = upstream * (scale * query)
                else:
                    upstream = upstream * _get_slope(problem, query + key)
                    query_grad += upstream
                    scale_grad += upstream * (query + key)
                    key_grad = upstream * scale
                _scatter(key_grad, problem, grad.key, grad.edge, k, b)
            if problem.is_product:
                scale_grad = query_grad * query
            _store(query_grad * scale, grad.query, node, b)
            _accumulate(scale_grad, grad.scale, 0, b)


@_inline
def _get_slope(problem: Problem, z: Vector) -> Vector:
    """Return the derivative of the leaky ReLU."""
    slope = full_like(z, problem.negative_slope)
    return where_greater(z, full_like(z, 0), full_like(z, 1), slope)


@helper
def _reduce(problem: Problem, x: Tiles, out: Tiles) -> None:
    """Run either pass of a sum, a maximum or a minimum of the messages."""
    zero = simd.full(x.value.dtype.type(0), _WIDTH)
    one = full_like(zero, 1)
    sign = full_like(zero, problem.sign)
    for node in range(len(x.value)):
        entries = _get_entries(problem.ptr, node)
        for b in range(x.value.shape[1]):
            result = zero
            if problem.sign and len(entries):
                result = full_like(zero, -np.inf)
                for k in entries:
                    result = maximum(result, sign * _compute_message(problem, x, k, b))
                result = sign * result
            elif out.y.size:
                for k in entries:
                    result += _compute_message(problem, x, k, b)
            if out.y.size:
                _store(result, out.y, node, b)
                continue
            upstream = _load(zero, x.y, node, b)
            if problem.sign:
                # Ties share the gradient. In scatter_reduce, the initial 0 is one too.
                tie_count = where_equal(zero, result, one, zero)
                for k in entries:
                    message = _compute_message(problem, x, k, b)
                    tie_count += where_equal(message, result, one, zero)
                upstream = upstream / tie_count
            for k in entries:
                message = _compute_message(problem, x, k, b)
                grad = upstream
                if problem.sign:
                    grad = where_equal(message, result, upstream, zero)
                if problem.is_product:
                    source = simd.at(problem.col, k)
                    edge = simd.at(problem.edge_id, k)
                    if out.edge.size:
                        value = _load(zero, x.value, source, b)
                        _accumulate(grad * value, out.edge, edge, b)
                    grad = grad * _load(zero, x.edge, edge, b)
                    _accumulate(grad, out.value, source, b)
                    continue
                if x.edge.size:
                    grad = where_equal(message, zero, zero, grad)
                _scatter(grad, problem, out.value, out.edge, k, b)


@_inline
def _compute_message(problem: Problem, x: Tiles, k: int, b: int) -> Vector:
    zero = simd.full(x.value.dtype.type(0), _WIDTH)
    value = _load(zero, x.value, simd.at(problem.col, k), b)
    if not x.edge.size:
        return value
    edge = _load(zero, x.edge, simd.at(problem.edge_id, k), b)
    if problem.is_product:
        return value * edge
    return where_greater(zero, value + edge, zero, value + edge)


@_inline
def _gather(
    like: Vector, problem: Problem, nodes: ndarray, edges: ndarray, k: int, b: int
) -> Vector:
    """Return block ``b`` of entry ``k``'s source node, plus that of its edge."""
    vector = _load(like, nodes, simd.at(problem.col, k), b)
    if edges.size:
        vector += _load(like, edges, simd.at(problem.edge_id, k), b)
    return vector


@_inline
def _scatter(
    vector: Vector, problem: Problem, nodes: ndarray, edges: ndarray, k: int, b: int
) -> None:
    """Apply the transpose of :func:`_gather`."""
    _accumulate(vector, nodes, simd.at(problem.col, k), b)
    if edges.size:
        _accumulate(vector, edges, simd.at(problem.edge_id, k), b)


@_inline
def _get_entries(ptr: ndarray, node: int) -> range:
    return range(np.intp(simd.at(ptr, node)), simd.at(ptr, node + 1))


@_inline
def _load(like: Vector, tile: ndarray, i: int, b: int) -> Vector:
    width = simd.lanes(like)
    return simd.load(like, tile, (i * tile.shape[1] + b) * width, width)


@_inline
def _store(vector: Vector, tile: ndarray, i: int, b: int) -> None:
    width = simd.lanes(vector)
    simd.store(vector, tile, (i * tile.shape[1] + b) * width, width)


@_inline
def _accumulate(vector: Vector, tile: ndarray, i: int, b: int) -> None:
    _store(_load(vector, tile, i, b) + vector, tile, i, b)


@_inline
def _clear(tile: ndarray) -> None:
    zero = simd.full(tile.dtype.type(0), LANES)
    for offset in range(0, tile.size, LANES):
        simd.store(zero, tile, offset, LANES)
