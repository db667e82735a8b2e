"""A matrix that is stored as a product of small dense blocks."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import DTypeLike
from torch import Tensor

from torch_geometric_product._jit.arrays import to_array
from torch_geometric_product.ops.matrix import Matrix

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclasses.dataclass(eq=False)
class Blocks:
    """``W = B₀ B₁ …``, where each B is the identity except for one dense square block.

    Attributes:
        size: The number of rows of W.
        weight: The blocks' entries, row by row.
        weight_ptr: The offset of each block's entries, and the end of the last.
        node: The coordinates that the blocks act on.
        node_ptr: The offset of each block's coordinates, and the end of the last.
        by_stage: The blocks' indices in an order that gives the same product, in runs
            called stages, whose blocks share no coordinate. Each index is followed by
            the numbers of blocks in all earlier stages, and in all later ones.
        stages: For each stage, the number of its blocks and the size of the largest.
            It stays on the CPU, where launchers read it.
        merged: W as a product of a few matrices, once the portable backend needs it.
        is_premerged: Whether ``merged`` was computed before the first call.
    """

    size: int
    weight: Tensor
    weight_ptr: Tensor
    node: Tensor
    node_ptr: Tensor
    by_stage: Tensor
    stages: Tensor
    merged: tuple[Matrix, ...] | None = dataclasses.field(default=None, init=False)
    is_premerged: bool = dataclasses.field(default=False, init=False)

    @classmethod
    def from_stacks(
        cls,
        size: int,
        *,
        nodes: Sequence[ndarray],
        values: Sequence[ndarray],
        stage: ndarray,
        dtype: DTypeLike,
    ) -> Blocks:
        """Copy stacks of blocks, each with nodes ``[B, m]`` and values ``[B, m, m]``.

        ``stage`` has one entry for each block of all the stacks.
        """
        counts, sizes = np.array([stack.shape for stack in nodes]).T
        block_sizes = sizes.repeat(counts)
        arrays = (
            np.concatenate(values, axis=None, dtype=dtype),
            _compute_offsets(block_sizes**2),
            np.concatenate(nodes, axis=None, dtype=np.int64),
            _compute_offsets(block_sizes),
            *sort_by_stage(stage, block_sizes),
        )
        return cls(size, *map(torch.from_numpy, arrays))

    def flatten(self) -> tuple[Tensor, ...]:
        """Return the tensors, since a torch operator cannot take a record."""
        return (
            self.weight,
            self.weight_ptr,
            self.node,
            self.node_ptr,
            self.by_stage,
            self.stages,
        )

    def list_entries(self) -> tuple[ndarray, ndarray, ndarray]:
        """Return the int32 index ``[2, nnz]``, the values and the stages."""
        arrays = (to_array(tensor.cpu()) for tensor in self.flatten())
        weight, _, node, node_ptr, by_stage, stages = arrays
        node = node.astype(np.int32)
        sizes = np.diff(node_ptr)
        row_sizes = sizes.repeat(sizes)
        # Each row of a block lists the block's coordinates as its columns.
        row_shift = _compute_offsets(row_sizes)[:-1] - node_ptr[:-1].repeat(sizes)
        column = np.arange(len(weight), dtype=np.int32)
        column -= row_shift.astype(np.int32).repeat(row_sizes)
        index = np.array([node.repeat(row_sizes), node[column]])
        stage = np.empty(len(sizes), np.min_scalar_type(len(stages)))
        stage[by_stage[:, 0]] = np.arange(len(stages)).repeat(stages[:, 0])
        return index, weight.copy(), stage.repeat(sizes**2)

    def iterate_stage_matrices(self) -> Iterator[csr_array]:
        """Yield the stages of ``W = W₀ W₁ …`` as SciPy matrices, from left to right."""
        from scipy.sparse import csr_array

        index, weight, stage = self.list_entries()
        order = stage.argsort(kind="stable")
        for entries in np.split(order, np.bincount(stage).cumsum())[:-1]:
            diagonal = np.delete(
                np.arange(self.size, dtype=np.int32), index[0, entries]
            )
            row, col = np.hstack([index[:, entries], [diagonal, diagonal]])
            value = np.append(weight[entries], np.ones_like(diagonal, weight.dtype))
            yield csr_array((value, (row, col)), shape=(self.size, self.size))


def sort_by_stage(stage: ndarray, block_sizes: ndarray) -> tuple[ndarray, ndarray]:
    """Return ``by_stage`` and ``stages`` of :class:`Blocks`, without empty stages."""
    counts = np.bincount(stage)
    counts = counts[counts > 0]
    offsets = _compute_offsets(counts)
    order = stage.argsort(kind="stable")
    by_stage = np.empty((len(stage), 3), np.int64)
    by_stage[:, 0] = order
    by_stage[:, 1] = offsets[:-1].repeat(counts)
    by_stage[:, 2] = (len(stage) - offsets[1:]).repeat(counts)
    largest = np.maximum.reduceat(block_sizes[order], offsets[:-1])
    return by_stage, np.column_stack([counts, largest])


def _compute_offsets(counts: ndarray) -> ndarray:
    offsets = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return offsets
