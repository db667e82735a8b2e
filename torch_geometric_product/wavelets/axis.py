"""The wavelets along one axis of a signal: those of a graph, a batch or a factor."""

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._compat import to_array
from torch_geometric_product._migrations.wavelets import Axis  # noqa: F401 (pickles)
from torch_geometric_product.ops.block_matmul.blocks import copy_to_device
from torch_geometric_product.wavelets.laplacian import (
    Laplacian,
    UndirectedGraph,
    build_laplacian,
)
from torch_geometric_product.wavelets.stages import PAPER_VERSION, Wavelets

_PROBE_COUNT = 32


@dataclasses.dataclass(frozen=True, eq=False)
class WaveletAxis:
    """An ``AxisBasis``.

    Attributes:
        relative_frequency: ``frequency``, scaled down for each graph to at most 2.
        max_level: For each wavelet, the level of its graph's fathers.
        version: The version of the stored format, which identifies the fit.
        checksum: The checksum of the entries of ``blocks``.
        graph: The edges, or ``None`` if an earlier release pickled none.
    """

    blocks: ops.Blocks
    frequency: Tensor
    relative_frequency: Tensor
    level: Tensor
    max_level: Tensor
    version: int
    checksum: int
    graph: UndirectedGraph | None

    @classmethod
    def from_wavelets(
        cls, wavelets: Wavelets, checksum: int, graph: UndirectedGraph | None
    ) -> Self:
        """Return the axis, on the CPU, of one graph or of a batch."""
        sizes = np.diff(wavelets.blocks.graph_ptr)
        starts = wavelets.blocks.graph_ptr[:-1][sizes > 0]

        def broadcast_max(values: ndarray) -> ndarray:
            return np.maximum.reduceat(values, starts).repeat(sizes[sizes > 0])

        frequency = wavelets.frequency.copy()
        level = wavelets.level.astype(np.int64)
        relative = frequency / np.maximum(broadcast_max(frequency) / 2, 1)
        return cls(
            blocks=wavelets.blocks,
            frequency=torch.from_numpy(frequency),
            relative_frequency=torch.from_numpy(relative),
            level=torch.from_numpy(level),
            max_level=torch.from_numpy(broadcast_max(level)),
            version=wavelets.version,
            checksum=checksum,
            graph=graph,
        )

    def transform(self, x: Tensor, dim: int, transpose: bool) -> Tensor:
        return ops.block_matmul(self.blocks, x, dim=dim, transpose=transpose)

    def compute_relative_level(self) -> Tensor:
        """Return 0 for the finest wavelets of each graph, up to 1 for its fathers."""
        depth = (self.max_level - self.level).to(self.frequency)
        return 1 - depth / (self.max_level - 1).clamp(1)

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """Follow ``Module.to``, but not to half precision, which is not orthogonal."""
        like = convert(self.frequency[:0])
        like = like.to(ops.get_accumulator_dtype(like.dtype))
        return dataclasses.replace(
            self,
            blocks=ops.convert_blocks(self.blocks, like),
            frequency=_convert_like(self.frequency, like),
            relative_frequency=_convert_like(self.relative_frequency, like),
            level=copy_to_device(self.level, like.device),
            max_level=copy_to_device(self.max_level, like.device),
        )

    def identify_laplacian(self) -> tuple[Laplacian, float]:
        """Return the Laplacian L of ``graph`` that best explains the frequencies.

        The stored format does not record the normalization. The second result is the
        mean relative error of ``frequency`` as ``wᵀ L w``, over a sample of wavelets w.
        """
        assert self.graph is not None
        frequency = to_array(self.frequency.cpu()).astype(float)
        ranks = np.unique(np.geomspace(1, len(frequency), _PROBE_COUNT).astype(int))
        index = frequency.argsort(kind="stable")[ranks - 1]
        units = torch.from_numpy(np.arange(len(frequency))[:, None] == index)
        columns = self.transform(units.to(self.frequency), dim=0, transpose=False)
        w = to_array(columns.cpu()).astype(float)
        scale = frequency[index] + 1e-4 * (frequency.max() or 1)

        def measure_error(laplacian: Laplacian) -> float:
            energy = laplacian.scale * (w * (laplacian.to_matrix() @ w)).sum(0)
            return float(np.mean(np.abs(energy - frequency[index]) / scale))

        candidates = [build_laplacian(self.graph, "sym")]
        if self.version != PAPER_VERSION:
            candidates.append(build_laplacian(self.graph, None))
        errors = [*map(measure_error, candidates)]
        return candidates[np.argmin(errors)], min(errors)


def _convert_like(tensor: Tensor, like: Tensor) -> Tensor:
    if tensor.is_mps:  # which has no float64
        return tensor.to(like.device).to(like.dtype)
    return copy_to_device(tensor.to(like.dtype), like.device)
