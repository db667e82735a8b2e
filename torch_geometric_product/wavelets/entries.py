"""Converts between ``Blocks`` and the list of entries in which a basis is stored."""

from typing import NamedTuple, NoReturn

import numpy as np
import torch
from numpy import ndarray

from torch_geometric_product import ops
from torch_geometric_product.wavelets._lazy import kernels


class BlockEntries(NamedTuple):
    """``W = W₀ W₁ …``, where ``Wₛ[index[0], index[1]] = weight`` for stage s.

    A row that a stage does not list is that of the identity. The entries form dense
    square blocks, each in row-major order.

    ``bounds [2, G + 1]`` holds the offsets of each graph's nodes and entries.
    """

    index: ndarray  # type: ignore[assignment]
    weight: ndarray
    stage: ndarray

    @classmethod
    def from_blocks(cls, blocks: ops.Blocks) -> BlockEntries:
        index, weight, stage = blocks.list_entries()
        return cls(index, weight, stage.astype(np.int16))

    def to_blocks(self, bounds: ndarray) -> ops.Blocks:
        """Validate the entries, and return a copy of them as blocks."""
        weight_ptr = np.empty(len(self.weight) + 1, np.int64)
        node_ptr = np.empty_like(weight_ptr)
        node = np.empty_like(weight_ptr, np.int32)
        stage = np.empty_like(self.stage)
        num_nodes = int(bounds[0, -1])
        count = kernels.find_blocks(
            entries=(*self.index, self.stage),
            bounds=bounds,
            last_stage=np.full(num_nodes, -1),
            out=(weight_ptr, node, node_ptr, stage),
        )
        if count < 0:
            raise_corrupted("wavelet_index and wavelet_stage do not list square blocks")
        weight_ptr.resize(count + 1, refcheck=False)  # in place, without a copy
        node_ptr.resize(count + 1, refcheck=False)
        node.resize(node_ptr[-1], refcheck=False)
        stage.resize(count, refcheck=False)
        block_bounds = np.array([bounds[0], weight_ptr.searchsorted(bounds[1])])
        return ops.Blocks(
            size=num_nodes,
            weight=torch.from_numpy(self.weight.copy()),
            weight_ptr=torch.from_numpy(weight_ptr),
            node=torch.from_numpy(node),
            node_ptr=torch.from_numpy(node_ptr),
            stage=stage,
            bounds=torch.from_numpy(block_bounds),
        )

    def get_bounds(self, num_nodes: int) -> ndarray:
        """Return the ``bounds`` of a single graph."""
        return np.array([[0, num_nodes], [0, len(self.weight)]])

    @np.errstate(over="ignore")  # hashes wrap around, also under NUMBA_DISABLE_JIT
    def compute_checksums(self, bounds: ndarray) -> ndarray:
        """Return one checksum for each graph."""
        checksums = np.empty(bounds.shape[1] - 1, np.int64)
        bits = to_float32_bits(self.weight)
        kernels.hash_entries(self.index[1], self.stage, bits, bounds, checksums)
        return checksums

    def append_identity(self) -> BlockEntries:
        """Return the same product with one more entry, in a stage of its own."""
        return BlockEntries(
            index=np.pad(self.index, [(0, 0), (0, 1)]),
            weight=np.append(self.weight, self.weight.dtype.type(1)),
            stage=np.append(self.stage, self.stage.max(initial=-1) + 1),
        )


def to_float32_bits(values: ndarray) -> ndarray:
    """Checksums use these, so that a graph may change between float32 and float64."""
    return values.astype(np.float32, copy=False).view(np.uint32)


def raise_corrupted(problem: str) -> NoReturn:
    raise ValueError(
        f"the stored wavelet basis is corrupted: {problem}; apply MMFWavelets again"
    )
