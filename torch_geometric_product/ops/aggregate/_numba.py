"""Divides an aggregation into tasks, and runs the numba kernel."""

import functools
import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product._compat import to_array
from torch_geometric_product._jit.parallel import allocate, count_tasks, run_tasks
from torch_geometric_product.ops.aggregate._kernels import (
    Columns,
    Problem,
    Tiles,
    run_tiles,
)
from torch_geometric_product.ops.aggregate.aggregation import (
    BLOCK,
    LANES,
    Aggregation,
    Operands,
)
from torch_geometric_product.ops.backend import get_backend
from torch_geometric_product.ops.matrix import CSRPattern

_SIGNS = {"sum": 0, "max": 1, "min": -1}


def run_aggregation(
    aggregation: Aggregation,
    operands: Operands,
    pattern: CSRPattern,
    y_grad: Tensor | None,
    needs_edge_grad: bool,
) -> list[Tensor]:
    """Return the output, or the gradients of ``x``, ``edge_attr`` and ``scale``."""
    if y_grad is None:
        _check_shapes(aggregation, operands, pattern)
    aggregation = aggregation.split_channels()
    problem = _describe_problem(aggregation, operands, pattern)
    dtype = np.dtype(type(problem.keep_scale))
    x, edge, scale = (_to_signal(tensor, dtype) for tensor in operands[:3])
    absent = _to_signal(None, dtype)
    new_empty = get_backend(operands.x).new_empty
    if y_grad is None:
        channels = problem.heads * aggregation.value_channels
        result = new_empty(operands.x, (*x.shape[:3], channels))
        outputs = absent, to_array(result)
        learned = absent, absent
    else:
        result = new_empty(operands.x, x.shape)
        outputs = to_array(result), absent
        learned = absent, scale
        if needs_edge_grad:
            learned = edge, scale
    inputs = x, _to_signal(y_grad, dtype), edge, scale

    lane_count = x.shape[0] * x.shape[2] * problem.heads
    tile_count = math.ceil(lane_count / LANES)
    work = 4 * tile_count * aggregation.value_channels * (x.shape[1] + problem.col.size)
    task_count = min(count_tasks(work), torch.get_num_threads(), max(tile_count, 1))
    period = math.lcm(problem.heads, LANES)  # lanes, after which a tile's heads repeat
    # Each task, and each fiber of a period, has its own sums. They are deterministic.
    sums = [
        np.zeros((task_count, 1, rows, period // problem.heads, row_size), dtype)
        for _, rows, _, row_size in map(np.shape, learned)
    ]

    def run_task(i: int) -> None:
        sources = _allocate_tiles(aggregation, inputs)
        targets = _allocate_tiles(aggregation, (*outputs, sums[0][i], sums[1][i]))
        weights = np.empty((3, problem.col.size, 1, LANES), dtype)
        lanes = np.empty((3, LANES), np.intp)
        start = i * tile_count // task_count * LANES
        stop = min((i + 1) * tile_count // task_count * LANES, lane_count)
        for first in range(start, min(start + period, stop), LANES):
            run_tiles(problem, sources, targets, weights, lanes, (first, stop, period))

    run_tasks(run_task, task_count)
    if y_grad is None:
        return [result]
    grads = [result]
    for array in sums:
        if array.shape[-1]:
            grads.append(torch.from_numpy(array).sum((0, 1, 3)))
        else:
            grads.append(result.new_empty(0, 0))
    return grads


def _check_shapes(
    aggregation: Aggregation, operands: Operands, pattern: CSRPattern
) -> None:
    """Compare all sizes that the kernel trusts."""
    x, edge_attr, scale, _, _ = operands
    key_size = aggregation.heads * aggregation.key_channels
    value_size = aggregation.heads * aggregation.value_channels
    row_size = 2 * key_size + value_size
    if key_size == value_size and x.size(3) < row_size:  # the keys are the values
        row_size -= value_size
    shapes = {
        "x": (x, (x.size(0), len(pattern.ptr) - 1, x.size(2), row_size)),
        "edge_attr": (edge_attr, (len(pattern.col), key_size or value_size)),
        "scale": (scale, (1, key_size)),
    }
    for name, (tensor, expected) in shapes.items():
        if tensor is not None and tensor.shape != expected:
            raise ValueError(
                f"{aggregation} needs {name} of shape {list(expected)}, but it has "
                f"shape {list(tensor.shape)}; match the sizes of the conv's layers"
            )


def _describe_problem(
    aggregation: Aggregation, operands: Operands, pattern: CSRPattern
) -> Problem:
    real = np.dtype(f"f{operands.x.itemsize}").type
    keep = np.empty(0, bool)
    if operands.keep is not None:
        keep = to_array(operands.keep).ravel()
    ptr, col, edge_id = map(to_array, pattern)
    return Problem(
        ptr,
        col,
        edge_id,
        keep=keep,
        keep_scale=real(aggregation.get_keep_scale()),
        inner_size=operands.x.size(2),
        heads=aggregation.heads,
        is_product=aggregation.message in ("dot", "multiply"),
        sign=_SIGNS[aggregation.reduce],
        negative_slope=real(aggregation.negative_slope),
    )


def _allocate_tiles(
    aggregation: Aggregation, signals: tuple[ndarray, ...]
) -> tuple[Tiles, tuple[Columns, ...]]:
    x, y, edge, scale = signals
    key_channels = aggregation.key_channels
    value_channels = aggregation.value_channels
    key_block = 1 if key_channels == 1 < value_channels else BLOCK
    key_column = aggregation.heads * key_channels
    value_column = x.shape[3] - aggregation.heads * value_channels
    has_keys = key_column != value_column  # other than the values
    parts = [
        (x, 0, key_channels, key_block),
        (x, key_column, key_channels * has_keys, key_block),
        (x, value_column, value_channels, BLOCK),
        (y, 0, value_channels, BLOCK),
        (edge, 0, aggregation.get_edge_channels(), key_block),
        (scale, 0, key_channels, key_block),
    ]
    empty_tile, empty_columns = _get_empty_tile(x.dtype)
    tiles = [empty_tile] * len(parts)
    columns = [empty_columns] * len(parts)
    shapes = {}
    for i, (signal, column, channels, block) in enumerate(parts):
        if channels and signal.size:
            outer_size, size, inner_size, row_size = signal.shape
            shapes[i] = size, math.ceil(channels / block), LANES * block
            fiber_stride = row_size * (outer_size * inner_size > 1)  # 0 broadcasts
            data = signal.ravel()[column:]
            columns[i] = Columns(data, channels, fiber_stride, inner_size * row_size)
    # One large allocation gets huge pages, and so causes fewer page faults.
    sizes = [math.ceil(math.prod(shape) / 16) * 16 for shape in shapes.values()]
    memory = allocate(sum(sizes), x.dtype)
    for (i, shape), size in zip(shapes.items(), sizes, strict=True):
        tiles[i] = np.ndarray(shape, x.dtype, memory)
        memory = memory[size:]
    if key_channels and not has_keys:
        tiles[1] = tiles[2]
    return Tiles(*tiles), tuple(columns)


@functools.cache
def _get_empty_tile(dtype: np.dtype) -> tuple[ndarray, Columns]:
    return np.empty((0, 0, 0), dtype), Columns(np.empty(0, dtype), 0, 0, 0)


def _to_signal(tensor: Tensor | None, dtype: np.dtype) -> ndarray:
    """Return an array ``[outer_size, nodes or edges, inner_size, row_size]``."""
    if tensor is None:
        return np.empty((0, 0, 0, 0), dtype)
    array = to_array(tensor.contiguous())
    if array.ndim == 2:
        return array[None, :, None]
    return array
