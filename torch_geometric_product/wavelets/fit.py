"""Fits the wavelets of one graph, by the multiresolution fit or by the paper's."""

import inspect
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from torch_geometric_product import ops
from torch_geometric_product._validation import (
    MAX_MMF_ROWS,
    MAX_WAVELET_ENTRIES,
    MAX_WAVELET_STAGES,
    validate_choice,
    validate_integer,
)
from torch_geometric_product.mmf import MMF, fit_mmf
from torch_geometric_product.mmf.matrix import Matrix
from torch_geometric_product.wavelets.laplacian import (
    UndirectedGraph,
    build_diffusion_matrix,
    build_laplacian,
)
from torch_geometric_product.wavelets.multiresolution.fit import (
    StagedBlocks,
    fit_multiresolution,
)
from torch_geometric_product.wavelets.stages import (
    MULTIRESOLUTION_VERSION,
    PAPER_VERSION,
    Entries,
    StoredBasis,
    list_entries,
    parse_blocks,
)

_MMF_OPTIONS = list(inspect.signature(fit_mmf).parameters)[1:]
_MATRICES = None, "diffusion", "laplacian"
_SHARED_OPTIONS = {"seed", "progress"}  # these apply to both fits
_MIN_ENTRIES_PER_NODE = 8  # the constraints and the core take up to 6

# Of the paper's fit:
_EXACT_SIZE = 2**15  # exact frequencies take time n², so larger graphs get estimates
_PROBE_COUNT = 1024
_K8_SIZES = range(513, 2**17)  # of graphs whose default k is 8
_CHUNK_SIZE = 64  # signals that are transformed at a time


class WaveletConfig:
    """The validated arguments of ``MMFWavelets`` and ``WaveletBasis.from_product``.

    ``matrix`` is ``None`` for the multiresolution fit.
    """

    def __init__(
        self,
        matrix: str | None,
        normalization: str | None,
        entries_per_node: int | None,
        dtype: torch.dtype,
        options: dict[str, Any],
    ) -> None:
        self.matrix = validate_choice(matrix, "matrix", _MATRICES)
        validate_choice(normalization, "normalization", ("sym", None))
        self.normalization = normalization
        self.entries_per_node = entries_per_node
        if entries_per_node is not None:
            self.entries_per_node = validate_integer(
                entries_per_node, "entries_per_node", _MIN_ENTRIES_PER_NODE, 2**20
            )
        self.dtype = validate_choice(dtype, "dtype", (torch.float32, torch.float64))
        for name in options.keys() - _MMF_OPTIONS:
            raise TypeError(
                f"{name} is not an option of fit_mmf: {', '.join(_MMF_OPTIONS)}"
            )
        seed = validate_integer(options.get("seed", 0), "seed", 0, 2**63 - 1)
        self.options = {**options, "seed": seed}
        for name, minimum in ("k", 2), ("core_size", 1), ("drop", 1):
            if options.get(name) is not None:
                self.options[name] = validate_integer(options[name], name, minimum)
        if options.keys() - _SHARED_OPTIONS:
            self.matrix = self.matrix or "diffusion"
        if self.matrix and (normalization is None or entries_per_node is not None):
            raise ValueError(
                "normalization and entries_per_node are for the multiresolution fit, "
                "but matrix or an option of fit_mmf selects the paper's; omit either"
            )

    def fit_basis(self, graph: UndirectedGraph) -> StoredBasis:
        dtype = np.dtype(np.float32 if self.dtype == torch.float32 else np.float64)
        version = PAPER_VERSION if self.matrix else MULTIRESOLUTION_VERSION
        if graph.num_nodes == 0:
            return build_identity(0, dtype)._replace(version=version)
        fit = self._fit_paper if self.matrix else self._fit_multiresolution
        options = {"progress": graph.num_nodes > 1000, **self.options}
        entries, frequency, level = fit(graph, dtype, options)
        return StoredBasis(entries, frequency.astype(dtype), level, version)

    def _fit_multiresolution(
        self, graph: UndirectedGraph, dtype: np.dtype, options: dict[str, Any]
    ) -> tuple[Entries, ndarray, ndarray]:
        n, laplacian = graph.num_nodes, build_laplacian(graph, self.normalization)
        budget = self.entries_per_node or max(
            min(n // 2, 64, MAX_WAVELET_ENTRIES // n), _MIN_ENTRIES_PER_NODE
        )
        if n * min(budget, n) > MAX_WAVELET_ENTRIES:
            raise ValueError(
                f"{n:,} nodes with entries_per_node={budget:,} are above the limit of "
                f"{MAX_WAVELET_ENTRIES:,} entries; lower entries_per_node"
            )
        bound = 2 * float(laplacian.matrix.values.max(initial=0)) * laplacian.scale
        if bound > float(np.finfo(dtype).max):
            raise ValueError(
                f"frequencies of up to {bound:.3g} overflow {self.dtype}; scale the "
                "weights down, or pass normalization='sym'"
            )
        fit = fit_multiresolution(
            laplacian.matrix, laplacian.null_magnitude, budget, **options
        )
        frequency = np.minimum(laplacian.scale * fit.frequency, bound)
        return list_entries(fit.blocks, dtype), frequency, fit.level

    def _fit_paper(
        self, graph: UndirectedGraph, dtype: np.dtype, options: dict[str, Any]
    ) -> tuple[Entries, ndarray, ndarray]:
        matrix = laplacian = build_laplacian(graph, "sym").to_matrix()
        if self.matrix == "diffusion":
            matrix = build_diffusion_matrix(laplacian)
        mmf = fit_mmf(matrix, **_adapt_sizes(options, graph.num_nodes))
        if mmf.num_stages > MAX_WAVELET_STAGES:
            raise ValueError(
                f"the factorization has {mmf.num_stages:,} stages, above the limit of "
                f"{MAX_WAVELET_STAGES:,}; raise drop, or pass select='greedy'"
            )
        blocks = _merge_core(mmf, _diagonalize_core(mmf, laplacian))
        entries = list_entries(blocks, dtype)
        level = np.full(mmf.num_nodes, mmf.num_stages + 1, np.int32)
        eliminated = mmf.rotation_index.numpy()[:, : mmf.drop]
        level[eliminated] = mmf.stage.numpy()[:, None] + 1
        return entries, _compute_frequencies(entries, laplacian), level


def build_identity(num_nodes: int, dtype: np.dtype) -> StoredBasis:
    frequency, level = np.zeros(num_nodes, dtype), np.ones(num_nodes, np.int32)
    return StoredBasis(list_entries([], dtype), frequency, level, PAPER_VERSION)


def validate_node_count(num_nodes: int) -> None:
    if num_nodes > MAX_MMF_ROWS:
        raise ValueError(
            f"the graph has {num_nodes:,} nodes, above the limit of {MAX_MMF_ROWS:,} "
            "for wavelets; split it, or use WaveletBasis.from_product on a product"
        )


def _adapt_sizes(options: dict[str, Any], size: int) -> dict[str, Any]:
    """Return the options of ``fit_mmf``, reduced for a graph too small for them."""
    k, core_size, drop = map(options.get, ("k", "core_size", "drop"))
    if size in _K8_SIZES and not (k or core_size or drop):
        return options | {"k": 8}  # gains a point on Cora, for 4 times the entries
    if (core_size or drop or 1) >= size or (drop or 1) >= size < (k or 0):
        return options | {"k": None, "core_size": size}
    return options | {"k": size, "core_size": None} if (k or 0) > size else options


def _diagonalize_core(mmf: MMF, laplacian: Matrix) -> ndarray:
    """Return the eigenvectors of L within the core, in the core's coordinates."""
    core, columns = mmf.core_index.numpy(), []
    for start in range(0, len(core), _CHUNK_SIZE):
        units = np.arange(mmf.num_nodes)[:, None] == core[start : start + _CHUNK_SIZE]
        span = mmf.synthesize(units.astype(float)).numpy()
        columns.append(mmf.analyze(laplacian @ span).numpy()[core])
    return np.linalg.eigh(np.hstack(columns))[1]


def _merge_core(mmf: MMF, fathers: ndarray) -> list[StagedBlocks]:
    """Return the rotations and the core, which absorbs the last ones if smaller."""
    index, rotations = mmf.rotation_index.numpy(), mmf.rotations.numpy()
    stage, core = mmf.stage.numpy(), mmf.core_index.numpy()
    counts = np.arange(len(index) + 1)
    entries = counts * index.shape[1] ** 2 + (mmf.num_nodes - counts * mmf.drop) ** 2
    kept = int(entries.argmin())

    nodes = np.sort(np.concatenate([core, index[kept:, : mmf.drop].ravel()]))
    block, position = np.eye(len(nodes)), np.searchsorted(nodes, core)
    block[position[:, None], position] = fathers
    for step in reversed(range(kept, len(index))):
        rows = nodes.searchsorted(index[step])
        block[rows] = rotations[step].T @ block[rows]
    last_stage = np.array([stage[kept - 1] + 1 if kept else 0])
    return [
        StagedBlocks(index[:kept], rotations[:kept].transpose(0, 2, 1), stage[:kept]),
        StagedBlocks(nodes[None], block[None], last_stage),
    ]


def _compute_frequencies(entries: Entries, laplacian: Matrix) -> ndarray:
    """Return ``diag(Wᵀ L W)``, from its products with probes.

    A probe is a sum of coordinates with random signs, so that the entries between them
    cancel on average. With a probe for each coordinate, the result is exact.
    """
    size, dtype = laplacian.shape[0], entries.weight.dtype
    blocks = parse_blocks(entries, np.array([[0, size], [0, len(entries.weight)]]))
    count, sign = size, np.ones(size)
    if size > _EXACT_SIZE:
        count = _PROBE_COUNT
        sign[:] = np.random.default_rng(0).choice([-1.0, 1.0], size)
    probe, frequency = np.arange(size) % count, np.empty(size)
    laplacian = laplacian.astype(dtype)

    def multiply(x: ndarray, transpose: bool) -> ndarray:
        return ops.block_matmul(blocks, torch.from_numpy(x), 0, transpose).numpy()

    for start in range(0, count, _CHUNK_SIZE):
        rows = ((start <= probe) & (probe < start + _CHUNK_SIZE)).nonzero()[0]
        index = rows, probe[rows] - start
        probes = np.zeros((size, min(_CHUNK_SIZE, count - start)), dtype)
        probes[index] = sign[rows]
        image = multiply(laplacian @ multiply(probes, False), True)
        frequency[rows] = image[index] * sign[rows]
    return frequency.clip(0, 2)
