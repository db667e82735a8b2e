"""Launches the numba kernels of a filter: divides a signal into tiles and tasks."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product._compat import to_array
from torch_geometric_product._jit.parallel import (
    allocate,
    allocate_tensor,
    count_tasks,
    run_tasks,
)
from torch_geometric_product.ops.matrix import CSRMatrix, CSRPattern, Matrix
from torch_geometric_product.ops.polynomial_filter import _kernels
from torch_geometric_product.ops.polynomial_filter.schedule import (
    BasisTerms,
    Gradients,
    Polynomial,
    Step,
    build_schedule,
)
from torch_geometric_product.ops.spmm._numba import (
    Operands,
    launch_spmm,
    to_csr_arrays,
    to_flat_array,
)

type _Totals = tuple[ndarray, ndarray] | None

_SMALL_TILE = 2**13  # elements of one signal in a tile; smaller units are grouped
_LARGE_TILE = 2**17  # a larger tile exceeds the cache
_MAX_PROJECTION_DEPTH = 256  # rows of the weights that stay in the first-level cache
_CHUNK_NUMEL = 2**20  # elements of the samples that are filtered together


class _Tiling(NamedTuple):
    first_axis: int  # this axis and the later ones lie inside the tiles
    bounds: ndarray  # the first row of each tile, and the end of the last
    max_rows: int


class _Plan(NamedTuple):
    """What follows from the polynomial, and from the axes that lie inside the tiles."""

    outer_steps: tuple[Step, ...]  # they leave a tile, so they run first on all rows
    program: _kernels.Program
    variables: tuple[int, ...]  # those of the program; transposes are numbered last
    source_count: int
    width: int  # the padded number of columns of all targets
    terms: ndarray  # the source and the target of each term


class _Launch(NamedTuple):
    """All arguments of the kernel that depend on no floating-point value."""

    plan: _Plan
    strides: list[int]  # for each variable, the rows between adjacent nodes
    patterns: _kernels.Matrices  # its value holds indices into the concatenated values
    task_bounds: list[ndarray]
    capacity: int
    scratch_size: int


def plan_filter(
    polynomial: Polynomial, matrices: Sequence[Matrix], x: Tensor, weight: Tensor
) -> TiledFilter | None:
    """Return the fused filter if the matrices are constant and tiles can hold them."""
    constant = [
        m for m in matrices if type(m) is CSRMatrix and not m.value.requires_grad
    ]
    if len(constant) < len(matrices):
        return None
    graph_starts = None
    if polynomial.is_ordered and x.size(1) * max(weight.shape[1:]) > _LARGE_TILE:
        graph_starts = _find_graph_starts(constant, x.size(1), max(weight.shape[1:]))
        largest = np.diff(graph_starts, append=x.size(1)).max()
        if largest * 2 * torch.get_num_threads() > x.size(0) * x.size(1):
            return None
    patterns = tuple([(m.pattern, m.transposed_pattern) for m in constant])
    return TiledFilter(
        polynomial, patterns, [to_array(m.value) for m in constant], graph_starts
    )


class TiledFilter(NamedTuple):
    """Implements ``FilterKernel``. It saves nothing, and recomputes tiles instead.

    Attributes:
        patterns: Those of each variable's matrix, and of its transpose.
        graph_starts: On one large node axis, the nodes at which tiles may start.
    """

    polynomial: Polynomial
    patterns: tuple[tuple[CSRPattern, CSRPattern], ...]
    values: list[ndarray]
    graph_starts: ndarray | None

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        theta = to_array(weight)
        shape = tuple(x.shape[:-1])
        y = allocate_tensor(x, (*shape, theta.shape[2]))
        out = to_array(y).ravel()
        addend = out[:0] if bias is None else to_flat_array(bias)
        signals = _kernels.Signals(
            to_flat_array(x), out[:0, None], addend, out, out[:0]
        )
        self._run_pass(shape, signals, theta, totals=None)
        return y, ()

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        saved: Sequence[Tensor],
        needs_input_grad: bool,
        needs_weight_grad: bool,
    ) -> Gradients:
        """Run the transposed filter on ``grad``, with ``x`` as the cotangent."""
        polynomial, patterns, values, graph_starts = self
        patterns = tuple([pair[::-1] for pair in patterns])
        if polynomial.is_ordered:  # its variables need not commute
            polynomial = polynomial.reverse()
            patterns = patterns[::-1]
            values = values[::-1]
        theta = to_array(weight).transpose(0, 2, 1)
        shape = tuple(x.shape)
        x_grad = allocate_tensor(x, shape if needs_input_grad else (0,))
        out = to_array(x_grad).ravel()
        cotangent = to_flat_array(x) if needs_weight_grad else out[:0]
        signals = _kernels.Signals(
            to_flat_array(grad), out[:0, None], out[:0], out, cotangent
        )
        transposed = TiledFilter(polynomial, patterns, values, graph_starts)
        if not needs_weight_grad:
            transposed._run_pass(shape[:-1], signals, theta, totals=None)
            return Gradients(x_grad if needs_input_grad else None, None, None)
        weight_grad = weight.new_zeros(weight.shape)
        bias_grad = weight.new_zeros(theta.shape[1])
        totals = to_array(weight_grad), to_array(bias_grad)
        transposed._run_pass(shape[:-1], signals, theta, totals=totals)
        return Gradients(x_grad if needs_input_grad else None, weight_grad, bias_grad)

    def _run_pass(
        self,
        shape: tuple[int, ...],
        signals: _kernels.Signals,
        weight: ndarray,
        totals: _Totals,
    ) -> None:
        """Add the gradient ``[terms, out, in]`` and the row sum of x to ``totals``.

        Large samples run a few at a time, which bounds the temporary memory.
        """
        batch_size, *axes = shape
        _, c_in, c_out = weight.shape
        x, _, _, out, cotangent = signals
        if x.size == 0 or not (out.size or cotangent.size):
            return
        node_count = math.prod(axes)
        numel = node_count * max(c_in, c_out)
        if numel <= _LARGE_TILE:
            self._run_chunk(shape[1:], signals, weight, totals=totals)
            return
        step = max(_CHUNK_NUMEL // numel, 1) * node_count
        for first in range(0, batch_size * node_count, step):
            inputs, outputs = (
                slice(first * c, (first + step) * c) for c in (c_in, c_out)
            )
            chunk = signals._replace(
                x=x[inputs], out=out[outputs], cotangent=cotangent[outputs]
            )
            self._run_chunk(shape[1:], chunk, weight, totals=totals)

    def _run_chunk(
        self,
        axes: tuple[int, ...],
        signals: _kernels.Signals,
        weight: ndarray,
        totals: _Totals,
    ) -> None:
        dtype = weight.dtype
        _, c_in, c_out = weight.shape
        needs_gradient = totals is not None
        if len(self.values) == 1:
            values = self.values[0]
        else:
            values = np.concatenate([signals.x[:0], *self.values])
        build_launch: Callable[..., _Launch] = _build_launch
        if signals.x.size + values.size <= _LARGE_TILE and self.graph_starts is None:
            build_launch = _build_small_launch
        plan, strides, patterns, task_bounds, capacity, scratch_size = build_launch(
            self.polynomial,
            self.patterns,
            self.graph_starts,
            shape=(signals.x.size // c_in, *axes),
            weight_shape=weight.shape,
            needs_gradient=needs_gradient,
            thread_count=torch.get_num_threads(),
        )
        if plan.outer_steps:
            signals = signals._replace(
                expanded=self._expand(plan.outer_steps, strides, signals.x, c_in)
            )
        inner = _kernels.Matrices(
            patterns.layout, patterns.ptr, patterns.col, values.take(patterns.value)
        )

        packed = allocate(plan.source_count * c_in * plan.width, dtype).reshape(
            -1, c_in, plan.width
        )
        _kernels.pack_weight(weight, plan.terms, packed)

        # A sum for each task, not for each thread, gives the same result in every run.
        gradients = np.zeros(
            (len(task_bounds), (packed.size + c_in) * needs_gradient), dtype
        )
        scratch: dict[int, ndarray] = {}

        def run_task(i: int) -> None:
            thread = threading.get_ident()
            if thread not in scratch:
                scratch[thread] = allocate(scratch_size, dtype)
            _kernels.filter_tiles(
                plan.program,
                inner,
                signals,
                packed,
                gradients[i],
                scratch[thread],
                c_out,
                capacity,
                task_bounds[i],
            )

        run_tasks(run_task, len(task_bounds))
        if totals is not None:
            _kernels.add_gradients(gradients, plan.terms, plan.width, *totals)

    def _expand(
        self, steps: Sequence[Step], strides: Sequence[int], x: ndarray, channels: int
    ) -> ndarray:
        """Return the result of each step on all rows, as ``[steps, x.size]``."""
        results = allocate(len(steps) * x.size, x.dtype).reshape(-1, x.size)
        signals = [x, *results, x[:0]]  # sub=-1 selects the empty array
        for v, source, target, scale, _, sub in steps:
            operands = Operands(
                x=signals[source], add=x[:0], sub=signals[sub], out=signals[target]
            )
            matrix = to_csr_arrays(self.patterns[v][0], self.values[v])
            launch_spmm(matrix, scale, operands, strides[v] * channels)
        return results


def _build_launch(
    polynomial: Polynomial,
    patterns: tuple[tuple[CSRPattern, CSRPattern], ...],
    graph_starts: ndarray | None,
    *,
    shape: tuple[int, ...],
    weight_shape: tuple[int, ...],
    needs_gradient: bool,
    thread_count: int,
) -> _Launch:
    """``shape`` is the number of rows, followed by the sizes of the axes."""
    row_count, *axes = shape
    term_count, c_in, c_out = weight_shape
    task_count = count_tasks(
        row_count * term_count * (c_in + 16) * math.ceil(c_out / 16)
    )
    if graph_starts is None:
        tiling = _partition_rows(
            shape[1:],
            row_count,
            channels=max(c_in, c_out),
            is_one_task=task_count == 1,
            thread_count=min(task_count, thread_count),
            has_steps=bool(patterns),
        )
    else:
        starts = np.add.outer(np.arange(0, row_count, axes[0]), graph_starts)
        tiling = _build_tiling(0, np.append(starts, row_count))
    plan = _build_plan(
        polynomial, range(tiling.first_axis, len(axes)), c_in, c_out, needs_gradient
    )
    strides = [math.prod(axes[polynomial.dims[v] :]) for v in range(len(patterns))]
    tile_count = len(tiling.bounds) - 1
    task_count = min(task_count, tile_count)
    cuts = [i * tile_count // task_count for i in range(task_count + 1)]
    # An odd number of cache lines keeps the sources in different cache sets.
    capacity = 16 * (math.ceil(tiling.max_rows * c_in / 16) | 1)
    return _Launch(
        plan=plan,
        strides=strides,
        patterns=_concatenate_patterns(patterns, strides, plan.variables),
        task_bounds=[tiling.bounds[i : j + 1] for i, j in itertools.pairwise(cuts)],
        capacity=capacity,
        scratch_size=plan.source_count * capacity + tiling.max_rows * plan.width,
    )


# Planning takes longer than filtering a small signal. The keys keep patterns alive.
_build_small_launch: Callable[..., _Launch] = functools.lru_cache(32)(_build_launch)


@functools.lru_cache(256)
def _partition_rows(
    axes: tuple[int, ...],
    row_count: int,
    channels: int,
    is_one_task: bool,
    thread_count: int,
    has_steps: bool,
) -> _Tiling:
    """Put as many axes in a tile as the cache holds, if all threads still have work.

    Keep the last axis in the tile even above ``_LARGE_TILE`` elements; otherwise
    temporary memory triples.
    """
    if is_one_task and row_count * channels <= _LARGE_TILE:
        return _build_tiling(0, np.array([0, row_count]))
    for first_axis in range(len(axes) + 1):
        unit = math.prod(axes[first_axis:])
        fits = unit * channels <= _LARGE_TILE or (
            has_steps and first_axis == len(axes) - 1
        )
        unit_count = row_count // unit
        is_balanced = unit_count % thread_count == 0 or unit_count >= 3 * thread_count
        if unit == 1 or (fits and is_balanced):
            break
    tile_rows = unit * math.ceil(_get_min_tile_rows(channels) / unit)
    bounds = np.append(np.arange(0, row_count, tile_rows), row_count)
    return _build_tiling(first_axis, bounds)


def _build_tiling(first_axis: int, bounds: ndarray) -> _Tiling:
    return _Tiling(first_axis, bounds, int(np.diff(bounds).max()))


def _get_min_tile_rows(channels: int) -> int:
    return max(_SMALL_TILE // channels, 96)


def _find_graph_starts(
    matrices: Sequence[CSRMatrix], size: int, channels: int
) -> ndarray:
    """Return nodes that no entry crosses, as in a batch, at least a tile apart."""
    nodes = np.arange(size)
    reach = nodes.copy()
    for matrix in matrices:
        _kernels.extend_reach(
            matrix.pattern.ptr.numpy(), matrix.pattern.col.numpy(), reach
        )
    ends = np.flatnonzero(np.maximum.accumulate(reach) == nodes)
    starts = np.append(0, ends[:-1] + 1)
    return starts[
        np.unique(starts // _get_min_tile_rows(channels), return_index=True)[1]
    ]


@functools.lru_cache(256)
def _build_plan(
    polynomial: Polynomial, tile_axes: range, c_in: int, c_out: int, needs_adjoint: bool
) -> _Plan:
    count = len(polynomial.factors)
    # The targets are interleaved, so only steps along the last axis can run on them.
    has_clenshaw = count > 0 and polynomial.dims[-1] - 1 in tile_axes[-1:]
    schedule = build_schedule(polynomial, None if has_clenshaw else count)
    outer_steps = tuple(
        step
        for step in schedule.expand
        if polynomial.dims[step.variable] - 1 not in tile_axes
    )
    phases = (
        schedule.expand[len(outer_steps) :],
        schedule.clenshaw,
        schedule.adjoint if needs_adjoint else (),
    )
    variables = tuple(sorted({step.variable for step in itertools.chain(*phases)}))
    expand, clenshaw, adjoint = (
        np.array(
            [step._replace(variable=variables.index(step.variable)) for step in steps],
            np.int64,
        ).reshape(-1, len(Step._fields))
        for steps in phases
    )

    terms = np.array(schedule.terms, np.int64)
    sources, targets = terms.T
    projections: list[tuple[int, int, int, int]] = []
    for source in np.unique(sources):
        # The first projection writes all the columns that later ones add to.
        written = targets[sources == source] if projections else targets
        columns = written.min() * c_out, (written.max() + 1) * c_out
        begin = source
        if (
            projections
            and projections[-1][1:] == (source, *columns)
            and (source + 1 - projections[-1][0]) * c_in <= _MAX_PROJECTION_DEPTH
        ):
            begin = projections.pop()[0]
        projections.append((begin, source + 1, *columns))

    width = (len(schedule.clenshaw) + 1) * c_out
    width += -width % 16 * (width > 8)  # whole cache lines
    width += 16 * (width % 128 == 0)  # otherwise the rows share a few cache sets
    return _Plan(
        outer_steps=outer_steps,
        program=_kernels.Program(expand, np.array(projections), clenshaw, adjoint),
        variables=variables,
        source_count=len(schedule.expand) + 1,
        width=width,
        terms=terms,
    )


def _concatenate_patterns(
    patterns: Sequence[tuple[CSRPattern, CSRPattern]],
    strides: Sequence[int],
    variables: Sequence[int],
) -> _kernels.Matrices:
    value_offsets = [0, *itertools.accumulate(p.col.numel() for p, _ in patterns)]
    layout = []
    ptr_offset = entry_offset = 0
    parts = [(np.empty(0, np.int32),) * 3]
    for variable in variables:
        is_transposed, v = divmod(variable, len(patterns))
        ptr, col, value_index = (index.numpy() for index in patterns[v][is_transposed])
        parts.append((ptr, col, value_index + value_offsets[v]))
        layout.append((ptr_offset, len(ptr) - 1, entry_offset, strides[v]))
        ptr_offset += len(ptr)
        entry_offset += len(col)
    table = np.array(layout, np.int64).reshape(-1, 4)
    return _kernels.Matrices(table, *map(np.concatenate, zip(*parts, strict=True)))


def project_channels(
    terms: BasisTerms, weight: Tensor, bias: Tensor | None, out: BasisTerms
) -> None:
    grid = np.ascontiguousarray(to_array(weight))
    sources, targets = (_kernels.Terms(*map(to_flat_array, z)) for z in (terms, out))
    addend = targets.first[:0] if bias is None else to_flat_array(bias)
    ranges = _split_rows(sources.first.size // grid.shape[2], grid.size)
    run_tasks(
        lambda i: _kernels.project_rows(sources, grid, addend, targets, ranges[i]),
        len(ranges),
    )


def gram(left: BasisTerms, right: BasisTerms) -> Tensor:
    shape = (
        left.rest.size(0) + 1,
        right.rest.size(0) + 1,
        left.first.size(-1),
        right.first.size(-1),
    )
    u, v = (_kernels.Terms(*map(to_flat_array, z)) for z in (left, right))
    ranges = _split_rows(u.first.size // shape[2], math.prod(shape))
    sums = np.zeros((len(ranges), *shape), u.first.dtype)
    run_tasks(lambda i: _kernels.add_gram(u, v, sums[i], ranges[i]), len(ranges))
    return torch.from_numpy(sums).sum(0).transpose(1, 2)


def _split_rows(row_count: int, weight_numel: int) -> list[tuple[int, int]]:
    count = count_tasks(row_count * weight_numel / 16)
    return [*itertools.pairwise(i * row_count // count for i in range(count + 1))]
