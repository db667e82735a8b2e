"""Merges the stages of :class:`Blocks` into a few matrices, for the portable backend.

One launch for each of hundreds of stages, in every call, would leave a GPU idle. The
device builds a dense W for each small graph, and the host merges the stages of a large
graph into sparse matrices.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product._compat import to_array
from torch_geometric_product.ops.backend import disable_autocast
from torch_geometric_product.ops.block_matmul.blocks import Blocks, copy_to_device
from torch_geometric_product.ops.matrix import Matrix, get_accumulator_dtype
from torch_geometric_product.ops.spmm import plan_matrix, spmm

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_GPU_LAUNCH_COST = 2**18  # the sparse entries that cost as much as one more launch
_CPU_LAUNCH_COST = 2**13
_DENSE_LAUNCHES = 64  # whose cost the dense W of one graph may have
_MAX_DENSE_ENTRIES = 2**26  # of all graphs, before padding
_MIN_BUCKET_ENTRIES = 2**22  # with fewer, padding costs less than one more bucket


class SparseProduct(NamedTuple):
    """W as a product of matrices, from left to right."""

    matrices: tuple[Matrix, ...]

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        matrices = self.matrices[::-1]
        if transpose:
            matrices = tuple(matrix.t() for matrix in self.matrices)
        for matrix in matrices:
            x = spmm(matrix._replace(value=matrix.value.to(x.dtype)), x, 1)
        return x


class DenseBuckets(NamedTuple):
    """The dense W of each graph, in buckets of graphs that are padded to one size.

    Attributes:
        matrices: ``[graphs, size, size]`` for each bucket.
        node: The node in each padded row. Padding repeats a node of the same graph, so
            that not even a NaN passes between graphs.
        row: The padded row of each node.
    """

    matrices: tuple[Tensor, ...]
    node: Tensor
    row: Tensor

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        equation = "gji,ogjw->ogiw" if transpose else "gij,ogjw->ogiw"
        row_counts = [matrix.size(0) * matrix.size(1) for matrix in self.matrices]
        parts = x.index_select(1, self.node).split(row_counts, 1)
        products = [
            torch.einsum(equation, w.to(x.dtype), part.unflatten(1, w.shape[:2]))
            for w, part in zip(self.matrices, parts, strict=True)
        ]
        rows = torch.cat([product.flatten(1, 2) for product in products], 1)
        return rows.index_select(1, self.row)


def multiply_merged(
    merged: SparseProduct | DenseBuckets, x: Tensor, transpose: bool
) -> Tensor:
    """Take ``x [outer_size, n, width]``. In half precision, W is not orthogonal."""
    signal = x.to(get_accumulator_dtype(x.dtype))
    if not torch.is_autocast_enabled(x.device.type):
        return merged.multiply(signal, transpose).to(x.dtype)
    with disable_autocast(x):
        return merged.multiply(signal, transpose).to(x.dtype)


def merge_stages(blocks: Blocks, device: torch.device) -> SparseProduct | DenseBuckets:
    launch_cost = _CPU_LAUNCH_COST if device.type == "cpu" else _GPU_LAUNCH_COST
    entry_counts = np.diff(blocks.graph_ptr) ** 2
    if (
        entry_counts.max() <= _DENSE_LAUNCHES * launch_cost
        and entry_counts.sum() <= _MAX_DENSE_ENTRIES
    ):
        return _build_buckets(blocks, device)
    matrices = []
    for matrix in _merge_sparse(blocks, launch_cost):
        entries = matrix.tocoo()
        row, col = copy_to_device(np.array(entries.coords, np.int64), device)
        build_matrix = plan_matrix(
            row, col, blocks.size, allow_dense=len(entry_counts) == 1
        )
        matrices.append(build_matrix(copy_to_device(entries.data, device)))
    return SparseProduct(tuple(matrices))


def _merge_sparse(blocks: Blocks, launch_cost: int) -> list[csr_array]:
    """Multiply adjacent stages wherever that adds few entries."""
    merged: list[csr_array] = []
    for right in blocks.iterate_stage_matrices():
        while merged:
            left = merged[-1]
            upper_bound = np.diff(right.indptr)[left.indices].sum()
            if upper_bound > 2 * (left.nnz + right.nnz) + launch_cost:
                break
            product = left @ right
            if product.nnz > left.nnz + right.nnz + launch_cost:
                break
            right = product
            merged.pop()
        merged.append(right)
    return merged


def _build_buckets(blocks: Blocks, device: torch.device) -> DenseBuckets:
    """Apply the stages, from the right of the product, to each graph's identity."""
    starts = blocks.graph_ptr[:-1]
    sizes = np.diff(blocks.graph_ptr)
    bucket = np.zeros(len(sizes), np.int64)  # of each graph
    first_row = np.zeros_like(bucket)  # of each graph, within its bucket
    nodes = []
    matrices = []
    for index, graphs in enumerate(_split_by_size(sizes)):
        size = int(sizes[graphs[0]])
        bucket[graphs] = index
        first_row[graphs] = size * np.arange(len(graphs))
        offsets = np.minimum(np.arange(size), sizes[graphs, None] - 1)
        nodes.append((starts[graphs, None] + offsets).ravel())
        identity = torch.eye(size, dtype=blocks.weight.dtype, device=device)
        matrices.append(identity.repeat(len(graphs), 1))

    row = np.arange(blocks.size) + (first_row - starts).repeat(sizes)
    stages = _list_stages(blocks, bucket, copy_to_device(row, device))
    for index, target, ptr, source, value in reversed(list(stages)):
        w = matrices[index]
        w[target] = torch.embedding_bag(w, source, ptr, per_sample_weights=value)[0]

    bucket_starts = np.cumsum([0, *map(len, nodes)])
    return DenseBuckets(
        matrices=tuple(w.unflatten(0, (-1, w.size(1))) for w in matrices),
        node=copy_to_device(np.concatenate(nodes), device),
        row=copy_to_device(row + bucket_starts[bucket].repeat(sizes), device),
    )


def _split_by_size(sizes: ndarray) -> Iterator[ndarray]:
    """Yield the graphs of each bucket, in decreasing size. Empty graphs are in none."""
    graphs = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    while len(graphs):
        largest = sizes[graphs[0]]
        count = int(np.count_nonzero(2 * sizes[graphs] > largest))
        if (len(graphs) - count) * largest**2 < _MIN_BUCKET_ENTRIES:
            count = len(graphs)
        yield graphs[:count]
        graphs = graphs[count:]


def _list_stages(
    blocks: Blocks, bucket: ndarray, row: Tensor
) -> Iterator[tuple[int, Tensor, Tensor, Tensor, Tensor]]:
    """Yield each stage of each bucket as ``(bucket, target, ptr, source, value)``.

    That is the CSR matrix of the rows ``target``, in which node i has index ``row[i]``.
    The host only sorts the blocks, and the device of ``row`` lists their entries.
    """
    block_counts = np.diff(to_array(blocks.bounds)[1])
    stage_count = int(blocks.stage.max()) + 1
    key = (stage_count * bucket).repeat(block_counts) + blocks.stage
    sizes = np.diff(to_array(blocks.node_ptr)).astype(float)
    row_counts = np.bincount(key, sizes).astype(int)
    entry_counts = np.bincount(key, sizes * sizes).astype(int)
    order = key.astype(np.min_scalar_type(len(row_counts))).argsort(kind="stable")

    target, ptr, source, value = _expand_blocks(blocks, order, row)
    first_entries = copy_to_device(entry_counts.cumsum() - entry_counts, row.device)
    ptr -= first_entries.repeat_interleave(
        copy_to_device(row_counts, row.device), output_size=len(ptr)
    )
    (keys,) = row_counts.nonzero()
    return zip(
        (keys // stage_count).tolist(),
        target.split(row_counts[keys].tolist()),
        ptr.split(row_counts[keys].tolist()),
        source.split(entry_counts[keys].tolist()),
        value.split(entry_counts[keys].tolist()),
        strict=True,
    )


def _expand_blocks(blocks: Blocks, order: ndarray, row: Tensor) -> tuple[Tensor, ...]:
    """Return the rows of the blocks ``order`` in CSR form, as ``_list_stages`` does."""
    arrays = *map(to_array, blocks.flatten()), order
    weight, weight_ptr, node, node_ptr, block = (
        copy_to_device(array, row.device) for array in arrays
    )
    node = row.index_select(0, node)
    size = node_ptr.diff()
    run, i, _ = _enumerate_runs(size[block], len(node))
    block = block[run]
    first = node_ptr[block]
    size = size[block]
    run, j, ptr = _enumerate_runs(size, len(weight))
    first_entry = weight_ptr[block] + i * size
    source = node.index_select(0, first.index_select(0, run) + j)
    value = weight.index_select(0, first_entry.index_select(0, run) + j)
    return node[first + i], ptr, source, value


def _enumerate_runs(lengths: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each item's run and its offset in that run, and the start of each run."""
    starts = lengths.cumsum(0) - lengths
    run = torch.repeat_interleave(lengths, output_size=total)
    offset = torch.arange(total, device=run.device) - starts.index_select(0, run)
    return run, offset, starts
