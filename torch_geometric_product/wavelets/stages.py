"""The wavelets of a graph, as a fit returns them and as a basis holds them."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product.mmf.matrix import sparse
from torch_geometric_product.wavelets.entries import Entries

MAX_WAVELET_ENTRIES = 500_000_000  # of stored blocks, and of an explicit W

# Versions of the stored format.
PAPER_VERSION = 1
MULTIRESOLUTION_VERSION = 2


class Wavelets(NamedTuple):
    """The result of a fit, which a ``Data`` or a state dict stores."""

    blocks: ops.Blocks  # W
    frequency: ndarray  # diag(Wᵀ L W)
    level: ndarray  # int32: 1 is the finest, and a graph's fathers have its maximum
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


def build_factor_basis(
    wavelets: Wavelets, bounds: ndarray | None = None, checksums: ndarray | None = None
) -> FactorBasis:
    """Return the basis of one graph or of a batch.

    Args:
        wavelets: The wavelets of all the graphs.
        bounds: ``[2, G + 1]``, the offsets of each graph's nodes and entries.
        checksums: The checksum of each graph's entries. Omit both for a single graph.
    """
    if bounds is None or checksums is None:
        entries = Entries.from_blocks(wavelets.blocks)
        bounds = entries.get_bounds(wavelets.blocks.size)
        checksums = entries.compute_checksums(bounds)
    sizes = np.diff(bounds[0])
    starts = bounds[0, :-1][sizes > 0]

    def broadcast_max(values: ndarray) -> ndarray:
        return np.maximum.reduceat(values, starts).repeat(sizes[sizes > 0])

    frequency = wavelets.frequency.copy()
    level = wavelets.level.astype(np.int64)
    relative = frequency / np.maximum(broadcast_max(frequency) / 2, 1)
    return FactorBasis(
        blocks=wavelets.blocks,
        frequency=torch.from_numpy(frequency),
        relative_frequency=torch.from_numpy(relative),
        level=torch.from_numpy(level),
        max_level=torch.from_numpy(broadcast_max(level)),
        version=wavelets.version,
        checksum=zlib.crc32(checksums.astype("<i8")),
    )


def build_kronecker_product(axes: tuple[FactorBasis, ...]) -> sparse.csr_array:
    """Return W of the product of ``axes``, as an explicit matrix."""
    factors = []
    for axis in axes:
        size = len(axis.level)
        dtype = axis.frequency[:0].cpu().numpy().dtype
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


def _multiply_matrices(matrices: list[sparse.csr_array]) -> sparse.csr_array:
    """Multiply as a balanced tree, so that few of the products have filled in."""
    if not (half := len(matrices) // 2):
        return matrices[0]
    return _multiply_matrices(matrices[:half]) @ _multiply_matrices(matrices[half:])


def _bound_entry_count(stages: list[sparse.csr_array]) -> int:
    """A wavelet's support is at most the sum of its parts', and its component."""
    patterns = [(matrix != 0).astype(float) for matrix in stages]
    label = sparse.csgraph.connected_components(sum(patterns), directed=False)[1]
    support = np.ones(len(label))
    limit = np.bincount(label)[label]
    for pattern in patterns:
        support = np.minimum(support @ pattern, limit)
    return int(support.sum())
