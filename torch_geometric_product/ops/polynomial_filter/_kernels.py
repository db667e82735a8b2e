"""The numba kernels of the fused filter, and of the channel projection alone.

The fused filter runs every phase on one cache-sized tile at a time.
A tile is a range of rows that no remaining step leaves. Its sources are stored one
after the other. Its targets are interleaved in the rows of one matrix, so that even a
few channels fill a vector.
"""

from typing import NamedTuple

from numpy import ndarray

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._jit import simd
from torch_geometric_product._jit.compile import helper, kernel
from torch_geometric_product.ops.spmm._numba import (
    Operands,
    Range,
    spmm_block,
)

_CHUNK_ROWS = 96  # projected at a time, so that they stay in the first-level cache


class Program(NamedTuple):
    """A ``Schedule`` as integer tables, with one row for each ``Step``.

    Attributes:
        projections: Ranges of sources that are projected together, each with the range
            of columns that their terms occupy.
    """

    expand: ndarray
    projections: ndarray
    clenshaw: ndarray
    adjoint: ndarray


class Matrices(NamedTuple):
    """Concatenated CSR matrices, so that one compiled kernel serves any number.

    ``layout`` has a row ``(ptr offset, size, entry offset, stride in rows)`` for each.
    """

    layout: ndarray
    ptr: ndarray
    col: ndarray
    value: ndarray


class Signals(NamedTuple):
    """The flat arrays of one pass. An empty array is skipped.

    Attributes:
        x: The input, ``[rows * in]``.
        expanded: The sources from 1 on that are already known, ``[count, rows * in]``.
        bias: ``[out]``.
        out: The result, ``[rows * out]``.
        cotangent: Like ``out``. The kernel differentiates ``<cotangent, result>``.
    """

    x: ndarray
    expanded: ndarray
    bias: ndarray
    out: ndarray
    cotangent: ndarray


class Terms(NamedTuple):
    """``BasisTerms`` as flat arrays."""

    first: ndarray
    rest: ndarray


class _MatmulShape(NamedTuple):
    """The sizes of ``[m, k] @ [k, n]``. The result has the row stride of ``b``.

    The matrix ``a`` may continue in further blocks of k columns, and ``b`` in more
    rows.
    """

    m: int
    k: int
    n: int
    a_row_stride: int
    a_column_stride: int
    b_row_stride: int
    a_block_count: int
    a_block_stride: int


@kernel
def filter_tiles(
    program: Program,
    matrices: Matrices,
    signals: Signals,
    weight: ndarray,
    gradients: ndarray,
    scratch: ndarray,
    out_channels: int,
    capacity: int,
    bounds: ndarray,
) -> None:
    """Filter the tiles between consecutive ``bounds``.

    Args:
        program: The steps that run inside a tile.
        matrices: The matrices of those steps.
        signals: The input and the outputs.
        weight: ``[sources, in, width]``, where target j starts at column ``j * out``.
        gradients: Accumulates the weight's gradient, as ``[sources, width, in]``,
            followed by the sum of the rows of x.
        scratch: Memory for the sources, and then for the targets.
        out_channels: The number of columns of one target.
        capacity: The number of elements that ``scratch`` has for each source.
        bounds: The first row of each tile, and the end of the last.
    """
    x, expanded, bias, out, cotangent = signals
    source_count, c_in, width = weight.shape
    weights = weight.reshape(-1)
    no_bias = bias[:0]
    c_out = out_channels
    sources = scratch
    targets = scratch[source_count * capacity :]
    for t in range(len(bounds) - 1):
        start, stop = tile = bounds[t], bounds[t + 1]
        rows = stop - start
        for i in range(len(expanded) + 1):
            known = (expanded[i - 1] if i else x)[start * c_in : stop * c_in]
            _copy_rows(known, 0, no_bias, sources[i * capacity :], 0, 1, len(known))
        _run_steps(program.expand, matrices, sources, tile, capacity, c_in, c_in)
        if cotangent.size:
            _copy_rows(
                cotangent[start * c_out :], c_out, no_bias, targets, width, rows, c_out
            )
            _run_steps(program.adjoint, matrices, targets, tile, c_out, width, c_out)
        for first in range(0, rows, _CHUNK_ROWS):
            count = min(_CHUNK_ROWS, rows - first)
            if cotangent.size:
                chunk = sources[first * c_in : (first + count) * c_in]
                _add_rows(chunk, gradients[weights.size :])
                for p in range(len(program.projections)):
                    begin, end, low, high = program.projections[p]
                    v = targets[first * width + low :]
                    shape = _MatmulShape(high - low, count, c_in, 1, width, c_in, 1, 0)
                    for i in range(begin, end):
                        u = sources[i * capacity + first * c_in :]
                        _matmul(
                            v, u, gradients[(i * width + low) * c_in :], shape, True
                        )
            for p in range(len(program.projections) if out.size else 0):
                begin, end, low, high = program.projections[p]
                u = sources[begin * capacity + first * c_in :]
                v = targets[first * width + low :]
                shape = _MatmulShape(
                    count, c_in, high - low, c_in, 1, width, end - begin, capacity
                )
                _matmul(u, weights[begin * c_in * width + low :], v, shape, p > 0)
        if out.size:
            _run_steps(program.clenshaw, matrices, targets, tile, c_out, width, c_out)
            _copy_rows(targets, width, bias, out[start * c_out :], c_out, rows, c_out)


@kernel
def pack_weight(weight: ndarray, terms: ndarray, packed: ndarray) -> None:
    """Arrange ``weight [terms, in, out]`` as :func:`filter_tiles` takes it."""
    _, c_in, c_out = weight.shape
    packed[...] = 0
    for t in range(len(terms)):
        source, target = terms[t]
        for i in range(c_in):
            for j in range(c_out):
                packed[source, i, target * c_out + j] = weight[t, i, j]


@kernel
def add_gradients(
    gradients: ndarray,
    terms: ndarray,
    width: int,
    weight_grad: ndarray,
    row_sum: ndarray,
) -> None:
    """Add each task's sums to ``weight_grad [terms, out, in]`` and ``row_sum``."""
    _, c_out, c_in = weight_grad.shape
    blocks = weight_grad.reshape(-1)
    size = c_out * c_in
    for task in gradients:
        for t in range(len(terms)):
            source, target = terms[t]
            first = (source * width + target * c_out) * c_in
            _add_rows(task[first : first + size], blocks[t * size : (t + 1) * size])
        _add_rows(task[-c_in:], row_sum)


@kernel
def project_rows(
    sources: Terms, weight: ndarray, bias: ndarray, targets: Terms, rows: Range
) -> None:
    """Compute ``targets[t] = Σₛ sources[s] @ weight[s, t]`` on a range of rows."""
    source_count, target_count, c_in, c_out = weight.shape
    weights = weight.reshape(-1)
    for first in range(rows[0], rows[1], _CHUNK_ROWS):
        count = min(_CHUNK_ROWS, rows[1] - first)
        shape = _MatmulShape(count, c_in, c_out, c_in, 1, c_out, 1, 0)
        for t in range(target_count):
            out = _get_term(targets, t)[first * c_out :]
            for s in range(source_count):
                block = weights[(s * target_count + t) * c_in * c_out :]
                _matmul(_get_term(sources, s)[first * c_in :], block, out, shape, s > 0)
            if t == 0 and bias.size:
                _copy_rows(out, c_out, bias, out, c_out, count, c_out)


@kernel
def add_gram(left: Terms, right: Terms, out: ndarray, rows: Range) -> None:
    """Add ``left[s]ᵀ @ right[t]``, on a range of rows, to each ``out[s, t]``."""
    source_count, target_count, c_in, c_out = out.shape
    blocks = out.reshape(-1)
    for first in range(rows[0], rows[1], _CHUNK_ROWS):
        shape = _MatmulShape(
            c_in, min(_CHUNK_ROWS, rows[1] - first), c_out, 1, c_in, c_out, 1, 0
        )
        for s in range(source_count):
            u = _get_term(left, s)[first * c_in :]
            for t in range(target_count):
                block = blocks[(s * target_count + t) * c_in * c_out :]
                _matmul(u, _get_term(right, t)[first * c_out :], block, shape, True)


@helper(inline="always")
def _get_term(terms: Terms, index: int) -> ndarray:
    return terms.rest[(index - 1) * terms.first.size :] if index else terms.first


@helper
def _run_steps(
    steps: ndarray,
    matrices: Matrices,
    signals: ndarray,
    tile: Range,
    signal_stride: int,
    row_stride: int,
    channels: int,
) -> None:
    layout, ptr, col, value = matrices
    for s in range(len(steps)):
        variable, source, target, scale, accumulate, sub = steps[s]
        first_ptr, size, first, stride = layout[variable]
        matrix = CSR(ptr[first_ptr : first_ptr + size + 1], col[first:], value[first:])
        out = signals[target * signal_stride :]
        operands = Operands(
            x=signals[source * signal_stride :],
            add=out if accumulate else out[:0],
            sub=signals[sub * signal_stride :] if sub >= 0 else out[:0],
            out=out,
        )
        rows = (tile[0] // stride, tile[1] // stride)
        columns = (0, stride * channels)
        spmm_block(
            matrix, float(scale), operands, stride * row_stride, rows, columns, rows[0]
        )


@helper
def _matmul(
    a: ndarray, b: ndarray, c: ndarray, shape: _MatmulShape, accumulate: bool
) -> None:
    """Write or add ``a @ b`` to ``c``.

    BLAS would start threads of its own, and at 8 to 64 channels it spends as long on
    packing its operands as on multiplying them.
    """
    narrow = simd.zeros(a, 1)
    wide = simd.zeros(a, 2)
    j = 0
    while shape.n - j > simd.lanes(narrow):
        _multiply_panel(wide, a, b[j:], c[j:], shape, shape.n - j, accumulate)
        j += simd.lanes(wide)
    if j < shape.n:
        _multiply_panel(narrow, a, b[j:], c[j:], shape, shape.n - j, accumulate)


@helper
def _multiply_panel(
    zero: simd.Vector,
    a: ndarray,
    b: ndarray,
    c: ndarray,
    shape: _MatmulShape,
    count: int,
    accumulate: bool,
) -> None:
    """Compute the first vector of each row of the product."""
    m, k, _, row_stride, column_stride, stride, block_count, block_stride = shape
    for i in range(0, m, simd.TILE_ROWS):
        sums = simd.load_tile(
            zero, c, i * stride, stride, m - i if accumulate else 0, count
        )
        for block in range(block_count):
            origin = block * block_stride + i * row_stride
            for d in range(k):
                row = simd.load(zero, b, (block * k + d) * stride, count)
                offset = origin + d * column_stride
                sums = simd.add_outer(sums, a, offset, row_stride, m - i, row)
        for r in range(simd.TILE_ROWS):
            if i + r < m:
                simd.store(sums[r], c, (i + r) * stride, count)


@helper
def _copy_rows(
    x: ndarray,
    x_stride: int,
    bias: ndarray,
    out: ndarray,
    out_stride: int,
    rows: int,
    columns: int,
) -> None:
    """Compute ``out = x + bias``, where ``bias`` may be empty."""
    zero = simd.zeros(x, 1)
    for i in range(rows):
        for j in range(0, columns, simd.lanes(zero)):
            addend = simd.load(zero, bias, j, columns - j) if bias.size else zero
            value = addend + simd.load(zero, x, i * x_stride + j, columns - j)
            simd.store(value, out, i * out_stride + j, columns - j)


@helper
def _add_rows(x: ndarray, total: ndarray) -> None:
    """Add all rows of ``x`` to ``total``."""
    zero = simd.zeros(x, 2)
    width = total.size
    for j in range(0, width, simd.lanes(zero)):
        part = zero
        for start in range(j, x.size, width):
            part = part + simd.load(zero, x, start, width - j)
        simd.store(part + simd.load(zero, total, j, width - j), total, j, width - j)


@kernel
def extend_reach(ptr: ndarray, col: ndarray, reach: ndarray) -> None:
    """Raise ``reach[i]`` to the highest node that shares an entry with node i."""
    for i in range(reach.size):
        for k in range(ptr[i], ptr[i + 1]):
            low = min(i, col[k])
            reach[low] = max(reach[low], i, col[k])
