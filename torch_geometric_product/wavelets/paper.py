"""The wavelets of Hy and Kondor's paper: the rotations of ``fit_mmf``."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray

from torch_geometric_product import ops
from torch_geometric_product._compat import to_array
from torch_geometric_product.mmf import MMF, fit_mmf
from torch_geometric_product.mmf.matrix import NumpyMatrix, sparse
from torch_geometric_product.wavelets.spectrum import ProjectedLaplacian
from torch_geometric_product.wavelets.stages import PAPER_VERSION, Wavelets

MAX_STAGES = 2**15 - 8  # stages are stored as int16, and padding adds a few

_EXACT_SIZE = 2**15  # exact frequencies take time n², so larger graphs get estimates
_PROBE_COUNT = 1024
_CHUNK_SIZE = 64  # probes that are transformed at a time
_K8_SIZES = range(513, 2**17)  # of graphs whose default k is 8
_DIFFUSION_STEPS = 6
_DIFFUSION_ROW_ENTRIES = 64  # that each row of a sparse diffusion matrix keeps


def fit_paper(
    laplacian: NumpyMatrix, *, matrix: str, dtype: np.dtype, options: dict[str, Any]
) -> Wavelets:
    """Factorize ``laplacian``, or its diffusion matrix, as ``matrix`` selects."""
    size = laplacian.shape[0]
    target = _build_diffusion_matrix(laplacian) if matrix == "diffusion" else laplacian
    mmf = fit_mmf(target, **_adapt_sizes(options, size))
    if mmf.num_stages > MAX_STAGES:
        raise ValueError(
            f"the factorization has {mmf.num_stages:,} stages, above the limit of "
            f"{MAX_STAGES:,}; raise drop, or pass select='greedy'"
        )
    projected = _project_laplacian(laplacian, mmf._get_operator().blocks)
    (core,) = projected.compute_core_blocks([to_array(mmf.core_index)[None]])
    blocks = _merge_core(mmf, np.linalg.eigh(core[0]).eigenvectors, dtype)
    frequency = _compute_frequencies(_project_laplacian(laplacian, blocks), size)
    level = np.full(size, mmf.num_stages + 1, np.int32)
    level[to_array(mmf.rotation_index)[:, : mmf.drop].T] = to_array(mmf.stage) + 1
    return Wavelets(blocks, frequency.astype(dtype), level, version=PAPER_VERSION)


def _adapt_sizes(options: dict[str, Any], size: int) -> dict[str, Any]:
    """Return the options of ``fit_mmf``, reduced for a graph too small for them."""
    k, core_size, drop = map(options.get, ("k", "core_size", "drop"))
    if size in _K8_SIZES and not (k or core_size or drop):
        return options | {"k": 8}  # gains a point on Cora, for 4 times the entries
    k = k or 0
    drop = drop or 1
    if (core_size or drop) >= size or drop >= size < k:
        return options | {"k": None, "core_size": size}
    if k > size:
        return options | {"k": size, "core_size": None}
    return options


def _project_laplacian(
    laplacian: NumpyMatrix, blocks: ops.Blocks
) -> ProjectedLaplacian:
    dtype = to_array(blocks.weight).dtype
    laplacian = laplacian.astype(dtype)

    def transform(x: ndarray, transpose: bool) -> ndarray:
        y = ops.block_matmul(blocks, torch.from_numpy(x), dim=0, transpose=transpose)
        return to_array(y)

    def multiply(x: ndarray) -> ndarray:
        return transform(laplacian @ transform(x, transpose=False), transpose=True)

    shape = blocks.size, min(blocks.size, _CHUNK_SIZE)
    return ProjectedLaplacian(multiply, probes=np.empty(shape, dtype))


def _merge_core(mmf: MMF, fathers: ndarray, dtype: np.dtype) -> ops.Blocks:
    """Return W. The core absorbs the last rotations, if that leaves fewer entries."""
    index = to_array(mmf.rotation_index)
    rotations = to_array(mmf.rotations).mT
    core = to_array(mmf.core_index)
    counts = np.arange(len(index) + 1)
    entries = counts * index.shape[1] ** 2 + (mmf.num_nodes - counts * mmf.drop) ** 2
    kept = int(entries.argmin())

    nodes = np.union1d(core, index[kept:, : mmf.drop])
    position = nodes.searchsorted(core)
    block = np.eye(len(nodes))
    block[position[:, None], position] = fathers
    for step in reversed(range(kept, len(index))):
        rows = nodes.searchsorted(index[step])
        block[rows] = rotations[step] @ block[rows]
    stage = to_array(mmf.stage)[:kept]
    return ops.Blocks.from_stacks(
        mmf.num_nodes,
        nodes=[index[:kept], nodes[None]],
        values=[rotations[:kept], block],
        stage=np.append(stage, stage.max(initial=-1) + 1),
        dtype=dtype,
    )


def _compute_frequencies(projected: ProjectedLaplacian, size: int) -> ndarray:
    probe_count = size
    sign = np.ones(size)
    if size > _EXACT_SIZE:
        probe_count = _PROBE_COUNT
        sign *= np.random.default_rng(0).choice([-1.0, 1.0], size)
    return projected.compute_diagonal(np.arange(size), sign, probe_count).clip(max=2)


def _build_diffusion_matrix(laplacian: NumpyMatrix) -> NumpyMatrix:
    """Return a power of the lazy walk ``I - L / 2``, pruned if ``L`` is sparse.

    It has the eigenvectors of L, but an error on the smooth ones costs far more.
    """
    size = laplacian.shape[0]
    if isinstance(laplacian, ndarray):
        return np.linalg.matrix_power(np.eye(size) - laplacian / 2, _DIFFUSION_STEPS)
    walk = _prune_rows(sparse.eye_array(size, format="csr") - laplacian / 2)
    row_count = 2**23 // _DIFFUSION_ROW_ENTRIES**2
    row_blocks = []
    for start in range(0, size, row_count):
        rows = walk[start : start + row_count]
        for _ in range(_DIFFUSION_STEPS - 1):
            rows = _prune_rows(rows @ walk)
        row_blocks.append(rows)
    power = sparse.vstack(row_blocks, format="csr")
    return (power + power.T) / 2


def _prune_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    """Keep the ``_DIFFUSION_ROW_ENTRIES`` largest entries of each row, in place."""
    count = _DIFFUSION_ROW_ENTRIES
    for i in (np.diff(matrix.indptr) > count).nonzero()[0]:
        row = matrix.data[matrix.indptr[i] : matrix.indptr[i + 1]]
        row[np.abs(row).argpartition(-count)[:-count]] = 0
    matrix.eliminate_zeros()
    return matrix.copy()  # frees the memory of the removed entries
