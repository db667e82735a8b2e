"""A matrix that is stored as a product of small dense blocks."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import DTypeLike
from torch import Tensor

from torch_geometric_product._compat import to_array

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclasses.dataclass(eq=False)
class Blocks:
    """``W = B₀ B₁ …``, where each B is the identity except for one dense square block.

    The blocks stay on the CPU. A device gets the ``operands`` that its backend needs.

    Attributes:
        size: The number of rows of W.
        weight: The blocks' entries, row by row.
        weight_ptr: The offset of each block's entries, and the end of the last.
        node: The coordinates that the blocks act on.
        node_ptr: The offset of each block's coordinates, and the end of the last.
        stage: For each block, its stage. The blocks of a stage share no coordinate,
            and sorting by stage gives the same product.
        bounds: ``[2, G + 1]``, the offsets of the coordinates and of the blocks of each
            graph of a batch. W is block diagonal.
        target: The key of the ``operands`` that exist before the first call, if any.
        operands: The results of ``Backend.prepare_blocks``, by backend and device.
    """

    size: int
    weight: Tensor
    weight_ptr: Tensor
    node: Tensor
    node_ptr: Tensor
    stage: ndarray
    bounds: Tensor
    target: str | None = None
    operands: dict[str, Any] = dataclasses.field(default_factory=dict, init=False)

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
            np.concatenate(nodes, axis=None, dtype=np.int32),
            _compute_offsets(block_sizes),
        )
        weight, weight_ptr, node, node_ptr = map(torch.from_numpy, arrays)
        return cls(
            size=size,
            weight=weight,
            weight_ptr=weight_ptr,
            node=node,
            node_ptr=node_ptr,
            stage=np.unique(stage, return_inverse=True)[1],
            bounds=torch.from_numpy(np.array([[0, size], [0, len(stage)]])),
        )

    @property
    def graph_ptr(self) -> ndarray:
        """The offsets of each graph's coordinates."""
        return to_array(self.bounds)[0]

    def flatten(self) -> tuple[Tensor, ...]:
        """Return the tensors, since a torch operator cannot take a record."""
        return self.weight, self.weight_ptr, self.node, self.node_ptr

    def list_entries(self) -> tuple[ndarray, ndarray, ndarray]:
        """Return the int32 index ``[2, nnz]``, the values and the stages."""
        weight, _, node, node_ptr = map(to_array, self.flatten())
        sizes = np.diff(node_ptr)
        row_sizes = sizes.repeat(sizes)
        # Each row of a block lists the block's coordinates as its columns.
        row_shift = _compute_offsets(row_sizes)[:-1] - node_ptr[:-1].repeat(sizes)
        column = np.arange(len(weight), dtype=np.int32)
        column -= row_shift.astype(np.int32).repeat(row_sizes)
        index = np.array([node.repeat(row_sizes), node[column]])
        stage = self.stage.astype(np.min_scalar_type(self.stage.max(initial=0)))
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


def copy_to_device(array: ndarray | Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory to a CUDA device need not wait for the device."""
    tensor = torch.from_numpy(array) if isinstance(array, ndarray) else array
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def _compute_offsets(counts: ndarray) -> ndarray:
    offsets = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return offsets
