"""Fits the wavelets of one graph, by the multiresolution fit or by the paper's."""

import inspect
from typing import Any

import numpy as np
import torch

from torch_geometric_product import ops
from torch_geometric_product._migrations.mmf import Recipe  # noqa: F401 (for pickles)
from torch_geometric_product._validation import (
    validate_choice,
    validate_integer,
)
from torch_geometric_product.mmf import fit_mmf
from torch_geometric_product.mmf.matrix import MAX_ROWS
from torch_geometric_product.wavelets.laplacian import UndirectedGraph, build_laplacian
from torch_geometric_product.wavelets.multiresolution.fit import fit_multiresolution
from torch_geometric_product.wavelets.paper import fit_paper
from torch_geometric_product.wavelets.stages import (
    MAX_WAVELET_ENTRIES,
    MULTIRESOLUTION_VERSION,
    PAPER_VERSION,
    Wavelets,
)

_MMF_OPTIONS = list(inspect.signature(fit_mmf).parameters)[1:]
_MATRICES = None, "diffusion", "laplacian"
_SHARED_OPTIONS = {"seed", "progress"}  # these apply to both fits
_MIN_ENTRIES_PER_NODE = 8  # the constraints and the core take up to 6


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
                entries_per_node,
                "entries_per_node",
                _MIN_ENTRIES_PER_NODE,
                maximum=2**20,
            )
        self.dtype = validate_choice(dtype, "dtype", (torch.float32, torch.float64))
        for name in options.keys() - _MMF_OPTIONS:
            raise TypeError(
                f"{name} is not an option of fit_mmf: {', '.join(_MMF_OPTIONS)}"
            )
        seed = validate_integer(options.get("seed", 0), "seed", maximum=2**63 - 1)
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

    def fit_basis(self, graph: UndirectedGraph) -> Wavelets:
        dtype = np.dtype(f"float{torch.finfo(self.dtype).bits}")
        if graph.num_nodes == 0:
            version = PAPER_VERSION if self.matrix else MULTIRESOLUTION_VERSION
            return build_identity(0, dtype)._replace(version=version)
        options = {"progress": graph.num_nodes > 1000, **self.options}
        laplacian = build_laplacian(graph, self.normalization)
        if self.matrix:
            return fit_paper(
                laplacian.to_matrix(), matrix=self.matrix, dtype=dtype, options=options
            )
        if laplacian.spectral_bound > torch.finfo(self.dtype).max:
            raise ValueError(
                f"frequencies of up to {laplacian.spectral_bound:.3g} overflow "
                f"{self.dtype}; scale the weights down, or pass normalization='sym'"
            )
        budget = self._choose_entries_per_node(graph.num_nodes)
        return fit_multiresolution(
            laplacian, entries_per_node=budget, dtype=dtype, **options
        )

    def _choose_entries_per_node(self, n: int) -> int:
        default = max(min(n // 2, 64, MAX_WAVELET_ENTRIES // n), _MIN_ENTRIES_PER_NODE)
        budget = self.entries_per_node or default
        if n * min(budget, n) > MAX_WAVELET_ENTRIES:
            raise ValueError(
                f"{n:,} nodes with entries_per_node={budget:,} are above the limit of "
                f"{MAX_WAVELET_ENTRIES:,} entries; lower entries_per_node"
            )
        return budget


def build_identity(num_nodes: int, dtype: np.dtype) -> Wavelets:
    blocks = ops.Blocks.from_stacks(
        num_nodes,
        nodes=[np.empty((0, 1), np.int64)],
        values=[np.empty(0)],
        stage=np.empty(0, np.int64),
        dtype=dtype,
    )
    frequency = np.zeros(num_nodes, dtype)
    return Wavelets(
        blocks, frequency, level=np.ones(num_nodes, np.int32), version=PAPER_VERSION
    )


def validate_node_count(num_nodes: int) -> None:
    if num_nodes > MAX_ROWS:
        raise ValueError(
            f"the graph has {num_nodes:,} nodes, above the limit of {MAX_ROWS:,} "
            "for wavelets; split it, or use WaveletBasis.from_product on a product"
        )
