"""A basis as a product of sparse stages, in its stored form and in memory."""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch_geometric.lazy_loader import LazyLoader

from torch_geometric_product import ops
from torch_geometric_product._validation import MAX_WAVELET_ENTRIES
from torch_geometric_product.mmf.matrix import list_block_indices, sparse
from torch_geometric_product.wavelets.multiresolution.fit import StagedBlocks

_kernels = LazyLoader("_kernels", globals(), f"{__package__}._kernels")

PAPER_VERSION, MULTIRESOLUTION_VERSION = 1, 2  # of the stored format


class Entries(NamedTuple):
    """``W = W₀ W₁ …``, where ``Wₛ[index[0], index[1]] = weight`` for stage s.

    A row that a stage does not list is that of the identity. The entries form dense
    square blocks, each in row-major order.
    """

    index: ndarray  # type: ignore[assignment]
    weight: ndarray
    stage: ndarray


class StoredBasis(NamedTuple):
    """The arrays that a ``Data`` or a state dict holds, and their format version."""

    entries: Entries
    frequency: ndarray
    level: ndarray
    version: int


class FactorBasis(NamedTuple):
    """The basis along one axis of a signal: that of a graph, a batch or a factor."""

    blocks: ops.Blocks
    frequency: Tensor
    relative_frequency: Tensor  # scaled down, for each graph, to at most 2
    level: Tensor
    max_level: Tensor  # of each wavelet's graph: the level of its fathers
    version: int
    checksum: int  # of the entries

    def compute_relative_level(self) -> Tensor:
        """Return 0 for the finest wavelets of each graph, up to 1 for its fathers."""
        depth = (self.max_level - self.level).to(self.frequency)
        return 1 - depth / (self.max_level - 1).clamp(1)

    def select_wavelets(self, index: slice) -> FactorBasis:
        """Return the frequencies and levels of some wavelets, with all the blocks."""
        tensors = {k: v[index] for k, v in self._asdict().items() if torch.is_tensor(v)}
        return self._replace(**tensors)  # type: ignore[arg-type]

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> FactorBasis:
        """Follow ``Module.to``, but not to half precision, which is not orthogonal."""
        like = convert(self.frequency[:0])
        dtype = ops.get_accumulator_dtype(like.dtype)

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(like.device, dtype if tensor.is_floating_point() else None)

        blocks = ops.move_blocks(self.blocks, like.device, dtype)
        tensors = {k: move(v) for k, v in self._asdict().items() if torch.is_tensor(v)}
        return self._replace(blocks=blocks, **tensors)  # type: ignore[arg-type]

    def iterate_blocks(self) -> Iterator[StagedBlocks]:
        """Yield the blocks of each stage and size, from the left of the product."""
        arrays = (tensor.numpy(force=True) for tensor in self.blocks.flatten())
        weight, weight_ptr, node, node_ptr, by_stage, stages = arrays
        sizes = np.diff(node_ptr)
        bounds = itertools.pairwise([0, *stages[:, 0].cumsum()])
        for stage, (start, end) in enumerate(bounds):
            ids = by_stage[start:end, 0]
            for m in np.unique(sizes[ids]):
                rows = ids[sizes[ids] == m, None]
                values = weight[weight_ptr[rows] + np.arange(m * m)].reshape(-1, m, m)
                nodes = node[node_ptr[rows] + np.arange(m)]
                yield StagedBlocks(nodes, values, np.full(len(rows), stage))


def list_entries(groups: Iterable[StagedBlocks], dtype: np.dtype) -> Entries:
    index, weight = np.empty((2, 0), np.int32), np.empty(0, dtype)
    parts = [Entries(index, weight, np.empty(0, np.int16))]
    for nodes, blocks, stage in groups:
        index, weight = list_block_indices(nodes), blocks.astype(dtype).ravel()
        stage = stage.astype(np.int16).repeat(nodes.shape[1] ** 2)
        parts.append(Entries(index, weight, stage))
    return concatenate_entries(*parts)


def concatenate_entries(*parts: Entries) -> Entries:
    return Entries(*(np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)))


def get_bounds(stored: StoredBasis) -> ndarray:
    """Return the ``bounds`` of :func:`build_factor_basis` for a single graph."""
    return np.array([[0, len(stored.level)], [0, len(stored.entries.weight)]])


@np.errstate(over="ignore")  # hashes wrap around, also under NUMBA_DISABLE_JIT
def compute_entry_checksums(entries: Entries, bounds: ndarray) -> ndarray:
    checksums = np.empty(bounds.shape[1] - 1, np.int64)
    bits = to_float32_bits(entries.weight)
    _kernels.hash_entries(entries.index[1], entries.stage, bits, bounds, checksums)
    return checksums


def to_float32_bits(values: ndarray) -> ndarray:
    """Checksums use these, so that a graph may change between float32 and float64."""
    return values.astype(np.float32, copy=False).view(np.uint32)


def build_factor_basis(
    stored: StoredBasis, bounds: ndarray | None = None, checksums: ndarray | None = None
) -> FactorBasis:
    """Validate the entries of one graph or of a batch, and copy them into tensors.

    Args:
        stored: The arrays of all the graphs.
        bounds: ``[2, G + 1]``, the offsets of each graph's nodes and entries.
        checksums: The result of :func:`compute_entry_checksums`, if it is known.
    """
    bounds = get_bounds(stored) if bounds is None else bounds
    if checksums is None:
        checksums = compute_entry_checksums(stored.entries, bounds)
    sizes = np.diff(bounds[0])

    def broadcast_max(values: ndarray) -> ndarray:
        maxima = np.maximum.reduceat(values, bounds[0, :-1][sizes > 0])
        return maxima.repeat(sizes[sizes > 0])

    frequency, level = stored.frequency.copy(), stored.level.astype(np.int64)
    relative = frequency / np.maximum(broadcast_max(frequency) / 2, 1)
    return FactorBasis(
        blocks=parse_blocks(stored.entries, bounds),
        frequency=torch.from_numpy(frequency),
        relative_frequency=torch.from_numpy(relative),
        level=torch.from_numpy(level),
        max_level=torch.from_numpy(broadcast_max(level)),
        version=stored.version,
        checksum=zlib.crc32(checksums.astype("<i8")),
    )


def parse_blocks(entries: Entries, bounds: ndarray) -> ops.Blocks:
    """Return the blocks that ``entries`` list, which must stay within ``bounds``."""
    index, weight, stage = entries
    weight_ptr, node, node_ptr = np.empty((3, len(weight) + 1), np.int64)
    count = _kernels.find_blocks(
        (index[0], index[1], stage),
        bounds,
        np.full(bounds[0, -1], -1),
        (weight_ptr, node, node_ptr),
    )
    if count < 0:
        raise_corrupted("wavelet_index and wavelet_stage do not list square blocks")
    weight_ptr, node_ptr = weight_ptr[: count + 1], node_ptr[: count + 1]
    stage = stage[weight_ptr[:-1]]
    stages = np.zeros((int(stage.max(initial=-1)) + 1, 2), np.int64)
    by_stage, offsets = np.empty((count, 3), np.int64), np.zeros(len(stages), np.int64)
    _kernels.sort_blocks(stage, node_ptr, stages, by_stage, offsets)
    used = stages[stages[:, 0] > 0]
    parts = weight, weight_ptr, node[: node_ptr[-1]], node_ptr, by_stage, used
    return ops.Blocks(
        int(bounds[0, -1]), *(torch.from_numpy(part.copy()) for part in parts)
    )


def build_kronecker_product(axes: tuple[FactorBasis, ...]) -> sparse.csr_array:
    """Return W of the product of ``axes``, as an explicit matrix."""
    factors = []
    for axis in axes:
        size, dtype = len(axis.level), axis.frequency[:0].cpu().numpy().dtype
        stages = list(axis.blocks.iterate_stage_matrices())
        factors.append(stages or [sparse.eye_array(size, dtype=dtype, format="csr")])
    validate_entry_count(math.prod(map(_bound_entry_count, factors)))
    kron = functools.partial(sparse.kron, format="csr")
    return functools.reduce(kron, map(_multiply_matrices, factors))


def validate_entry_count(count: int) -> None:
    if count > MAX_WAVELET_ENTRIES:
        raise ValueError(
            f"these wavelets have up to {count:,} entries, above the limit of "
            f"{MAX_WAVELET_ENTRIES:,}; use analyze and synthesize, or select fewer"
        )


def raise_corrupted(problem: str) -> NoReturn:
    raise ValueError(
        f"the stored wavelet basis is corrupted: {problem}; apply MMFWavelets again"
    )


def _multiply_matrices(matrices: list[sparse.csr_array]) -> sparse.csr_array:
    """Multiply as a balanced tree, so that few of the products have filled in."""
    if not (half := len(matrices) // 2):
        return matrices[0]
    return _multiply_matrices(matrices[:half]) @ _multiply_matrices(matrices[half:])


def _bound_entry_count(stages: list[sparse.csr_array]) -> int:
    """A wavelet's support is at most the sum of its parts', and its component."""
    patterns = [(matrix != 0).astype(float) for matrix in stages]
    label = sparse.csgraph.connected_components(sum(patterns), directed=False)[1]
    support, limit = np.ones(len(label)), np.bincount(label)[label]
    for pattern in patterns:
        support = np.minimum(support @ pattern, limit)
    return int(support.sum())
