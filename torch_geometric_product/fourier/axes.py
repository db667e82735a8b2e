"""The eigenvectors of one factor's Laplacian, as a matrix or as a fast transform."""

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._array_graph.arcs import Arcs
from torch_geometric_product._array_graph.chains import rank_chain
from torch_geometric_product._compat import to_array
from torch_geometric_product._graph_io import Edges
from torch_geometric_product.fourier import transforms

MAX_DENSE_NODES = 8_192  # eigh takes cubic time, and 2 GB at this size
_MAX_DENSE_CHAIN_NODES = 512  # up to this size, a matrix product is faster than an FFT
_MIN_BATCHED_WIDTH = 16  # narrower products are faster as one transposed product
_TRANSFORMS = {
    "hartley": transforms.apply_hartley,
    "dct1": transforms.apply_dct1,
    "dct2": transforms.apply_dct2,
}


@dataclasses.dataclass(frozen=True, eq=False)
class FourierAxis:
    """The base of the implementations of ``AxisBasis`` by eigenvectors."""

    frequency: Tensor
    checksum: int

    @property
    def relative_frequency(self) -> Tensor:
        return self.frequency / (self.frequency.max() / 2).clamp(min=1)

    def compute_relative_level(self) -> Tensor:
        return torch.zeros_like(self.frequency)

    def transform(self, x: Tensor, dim: int, transpose: bool) -> Tensor:
        if x.numel() == 0:  # the FFT rejects an empty batch
            return x.clone()
        signal = x.to(ops.get_accumulator_dtype(x.dtype))
        with ops.disable_autocast(x):
            return self._multiply(signal, dim, transpose).to(x.dtype)

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> Self:
        like = convert(self.frequency[:0])
        dtype = ops.get_accumulator_dtype(like.dtype)
        changes = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Tensor) and value.is_floating_point():
                value = value.to(dtype)
            if isinstance(value, Tensor):
                changes[field.name] = value.to(like.device)
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def _multiply(self, x: Tensor, dim: int, transpose: bool) -> Tensor:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class DenseAxis(FourierAxis):
    """Holds the eigenvectors as the columns of ``vectors``."""

    vectors: Tensor

    @classmethod
    def from_eigenpairs(cls, frequency: Tensor, vectors: Tensor) -> Self:
        vectors = vectors.contiguous()
        entries = to_array(vectors.detach().float().cpu()).astype("<f4", copy=False)
        return cls(frequency, zlib.crc32(entries), vectors)

    def _multiply(self, x: Tensor, dim: int, transpose: bool) -> Tensor:
        matrix = self.vectors.to(x.dtype)
        if transpose:
            matrix = matrix.t()
        fibers = x.reshape(math.prod(x.shape[:dim]), x.size(dim), -1)
        if fibers.size(2) >= _MIN_BATCHED_WIDTH:
            return (matrix @ fibers).reshape(x.shape)
        return (fibers.mT.contiguous() @ matrix.t()).mT.reshape(x.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class ChainAxis(FourierAxis):
    """A path or a cycle that visits ``nodes`` in order, or by default 0, 1, 2, …."""

    transform_name: str
    nodes: Tensor | None

    def _multiply(self, x: Tensor, dim: int, transpose: bool) -> Tensor:
        if self.nodes is not None and transpose:
            x = x.index_select(dim, self.nodes)
        fibers = x.movedim(dim, -1).contiguous()
        x = _TRANSFORMS[self.transform_name](fibers, transpose).movedim(-1, dim)
        if self.nodes is not None and not transpose:
            x = x.index_select(dim, self.nodes.argsort())
        return x


class UndirectedFactor(NamedTuple):
    """Both directions of each edge, and the node order if it is a uniform chain."""

    num_nodes: int
    source: ndarray
    target: ndarray
    weight: ndarray
    chain: ndarray | None


def read_factor(edges: Edges) -> UndirectedFactor:
    """Give each pair of nodes its weight of larger magnitude, as wavelets do."""
    from scipy import sparse  # slow to import

    size = edges.num_nodes
    source, target = to_array(edges.edge_index.cpu())
    weight = np.ones(len(source), dtype=bool)  # so that duplicates count once
    if edges.edge_weight is not None:
        weight = to_array(edges.edge_weight.detach().cpu().double())
    matrix = sparse.csr_array((weight, (source, target)), (size, size)).astype(float)
    high = matrix.maximum(matrix.T)
    low = matrix.minimum(matrix.T)
    is_negative = -low > high
    matrix = (high - is_negative * high + is_negative * low).tocoo()
    chain = None
    if matrix.nnz and 0 < matrix.data.min() == matrix.data.max():
        rank = rank_chain(Arcs(size, *np.array(matrix.coords, np.int32)))
        if rank is not None:
            chain = rank.argsort()
    if chain is None and size > MAX_DENSE_NODES:
        raise ValueError(
            f"a factor of graph has {size:,} nodes, but the limit for eigenvectors is "
            f"{MAX_DENSE_NODES:,}, except on a path or a cycle with equal weights; use "
            "WaveletBasis.from_product, or declare the factor's own factors"
        )
    return UndirectedFactor(size, matrix.row, matrix.col, matrix.data, chain)


def build_axis(factor: UndirectedFactor, is_normalized: bool) -> FourierAxis:
    """Diagonalize ``D - A``, or ``D^-½ (D - A) D^-½``, in float64 on the CPU."""
    if factor.chain is None:
        return _build_dense_axis(factor, is_normalized)
    size = factor.num_nodes
    if len(factor.weight) == 2 * size:
        name, period = "hartley", size
    elif is_normalized:
        name, period = "dct1", 2 * (size - 1)
    else:
        name, period = "dct2", 2 * size
    frequency = 2 * np.sin(np.arange(size) * (np.pi / period)) ** 2
    if not is_normalized:
        frequency *= 2 * factor.weight[0]
    nodes = None
    if (np.diff(factor.chain) != 1).any():
        nodes = torch.from_numpy(factor.chain).long()
    checksum = zlib.crc32(name.encode() + factor.chain.astype("<i8").tobytes())
    axis = ChainAxis(torch.from_numpy(frequency), checksum, name, nodes)
    if size > _MAX_DENSE_CHAIN_NODES:
        return axis
    vectors = axis.transform(axis.frequency.new_ones(size).diag(), 0, transpose=False)
    return DenseAxis.from_eigenpairs(axis.frequency, vectors)


def _build_dense_axis(factor: UndirectedFactor, is_normalized: bool) -> DenseAxis:
    size, source, target = factor[:3]
    degree = np.bincount(source, abs(factor.weight), minlength=size)
    laplacian = np.diag(degree.astype(float))
    laplacian[source, target] = -factor.weight
    if is_normalized:
        root = np.sqrt(np.where(degree > 0, degree, 1))
        laplacian /= root
        laplacian /= root[:, None]
    frequency, vectors = torch.linalg.eigh(torch.from_numpy(laplacian))
    frequency[frequency < 1e-14 * frequency[-1]] = 0  # rounding errors of zeros
    return DenseAxis.from_eigenpairs(frequency, vectors)
