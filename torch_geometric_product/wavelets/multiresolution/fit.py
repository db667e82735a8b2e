"""An MMF of a graph Laplacian L whose wavelets form a multiresolution analysis.

1. ``coarsening.py`` selects rotations that halve each component, level by level.
2. The core that remains is diagonalized, down to one father wavelet a component.
3. All angles are learned jointly, by gradient descent on the off-diagonal of Wᵀ L W.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product import ops
from torch_geometric_product._jit.parallel import allocate
from torch_geometric_product.mmf.config import create_progress_bar
from torch_geometric_product.mmf.selection import schedule_stages
from torch_geometric_product.wavelets.laplacian import Laplacian
from torch_geometric_product.wavelets.multiresolution._lazy import kernels
from torch_geometric_product.wavelets.multiresolution.coarsening import (
    aggregate_matrix,
    select_rotations,
)
from torch_geometric_product.wavelets.multiresolution.givens import (
    CACHED_SIZE,
    FREQUENCY_SHIFT,
    PROBE_COUNT,
    GivensSequence,
)
from torch_geometric_product.wavelets.spectrum import ProjectedLaplacian
from torch_geometric_product.wavelets.stages import MULTIRESOLUTION_VERSION, Wavelets

_EXACT_SIZE = 4096  # exact frequencies take time n², so larger graphs get estimates
_FREQUENCY_PROBES = 256
_STEP_RANGE = 12, 320  # steps of Adam; small graphs and small bases need fewer
_LEARNING_RATE = 0.2  # divided by the square root of the number of steps
_TILE_SIZE = 512  # nodes whose probes stay in the cache over many stages


class _Cores(NamedTuple):
    """The diagonalized cores of all the components whose core has m coordinates."""

    nodes: ndarray  # [C, m]
    eigenvectors: ndarray  # [C, m, m]: the first column is the father


def fit_multiresolution(
    laplacian: Laplacian,
    *,
    entries_per_node: int,
    dtype: np.dtype,
    seed: int,
    progress: bool,
) -> Wavelets:
    """Fit wavelets whose blocks have at most ``entries_per_node`` × n entries."""
    rng = np.random.default_rng(seed)
    fit = _Fit(laplacian, entries_per_node)
    if len(fit.givens.pairs):
        step_count = min(fit.size // 4, 7 * entries_per_node)
        step_count = min(max(step_count, _STEP_RANGE[0]), _STEP_RANGE[1])
        fit.learn_angles(_compute_learning_rates(step_count), rng, progress)
    cores = fit.diagonalize_cores()
    fit.compute_frequencies(rng)
    inverse = fit.order.argsort()
    frequency = np.minimum(laplacian.scale * fit.frequency, laplacian.spectral_bound)
    return Wavelets(
        blocks=fit.build_blocks(cores, dtype),
        frequency=frequency[inverse].astype(dtype),
        level=fit.assign_levels(cores)[inverse],
        version=MULTIRESOLUTION_VERSION,
    )


class _Fit:
    """The state of a fit, in a breadth-first ``order`` of the nodes.

    Attributes:
        component: Each node's connected component, in increasing order.
        is_balanced: For each component, whether it has no cycle of negative sign.
        null: The null vector of each balanced component, of unit norm.
        is_mother: False for the coordinates of the cores.
        frequency: The current estimate of diag(Wᵀ L W).
    """

    def __init__(self, laplacian: Laplacian, entries_per_node: int) -> None:
        self.size = n = len(laplacian.null_magnitude)
        self.order = np.empty(n, np.uint32)
        self.is_balanced = np.ones(n, bool)
        component = np.full(n, -1)
        sign = np.empty(n)
        kernels.coarsening.traverse_components(
            laplacian.matrix, self.order, component, sign, self.is_balanced
        )
        self.component = component[self.order]
        self.null = sign[self.order] * _normalize_components(
            laplacian.null_magnitude[self.order], self.component
        )
        self.matrix, diagonal = aggregate_matrix(
            laplacian.matrix, target=self.order.argsort(), weight=np.ones(n), size=n
        )
        self.givens, self.is_mother, self.frequency = select_rotations(
            self.matrix,
            diagonal=diagonal,
            null=self.null,
            component=self.component,
            entries_per_node=entries_per_node,
        )
        if n > CACHED_SIZE:
            self.givens = _order_for_locality(self.givens, n)

    def diagonalize_cores(self) -> list[_Cores]:
        """Solve the constraint rotations, and write the frequencies of the cores."""
        null = self.null.copy()
        kernels.givens.solve_constraints(self.givens, null)
        (core,) = (~self.is_mother).nonzero()
        size = np.bincount(self.component[core])[self.component[core]]
        stacks = [core[size == m].reshape(-1, m) for m in set(size.tolist())]
        blocks = self._project_laplacian().compute_core_blocks(stacks)
        # Shifting the null vector's eigenvalue far below the others makes it exact.
        shift = self.is_balanced * (1 + 2 * self.matrix.value.max(initial=0))
        cores = []
        for nodes, block in zip(stacks, blocks, strict=True):
            father = null[nodes, None]
            block -= shift[self.component[nodes[:, :1, None]]] * (father * father.mT)
            eigenvalues, vectors = np.linalg.eigh(block)
            self.frequency[nodes] = np.maximum(eigenvalues, 0)
            vectors[:, :, :1] *= np.copysign(1, father.mT @ vectors[:, :, :1])
            cores.append(_Cores(nodes, vectors))
        return cores

    def learn_angles(
        self, rates: ndarray, rng: np.random.Generator, progress: bool
    ) -> None:
        """Take a step for each learning rate, in float32."""
        core_index, core_values = _list_core_entries(self.diagonalize_cores())
        matrix = self.matrix._replace(value=self.matrix.value.astype(np.float32))
        givens = self.givens._replace(
            cosine=self.givens.cosine.astype(np.float32),
            sine=self.givens.sine.astype(np.float32),
        )
        state = kernels.givens.LearningState(
            frequency=self.frequency.astype(np.float32),
            is_mother=self.is_mother,
            core_index=core_index,
            core_values=core_values * 2**0.5,  # the residual omits the core's rows
            null=self.null[None].repeat(3, axis=0),
            signals=self._allocate_probes(3, np.float32),
            moments=np.zeros((3, len(givens.pairs)), np.float32),
        )
        # Short kernel calls bound the latency of a KeyboardInterrupt.
        chunk_size = 2**22 // (self.size + len(givens.pairs)) + 1
        starts = range(0, len(rates), chunk_size)
        if progress:  # even a disabled bar would slow down the fit of a small graph
            starts = create_progress_bar("learning", progress, iterable=starts)
        for start in starts:
            chunk = rates[start : start + chunk_size]
            bits = rng.integers(
                2**PROBE_COUNT, size=(len(chunk), self.size), dtype="u4"
            )
            kernels.givens.learn_angles(matrix, givens, state, bits, chunk)
        self.frequency[:] = state.frequency
        norm = np.hypot(givens.cosine, givens.sine, dtype=float)
        self.givens.cosine[:] = givens.cosine / norm
        self.givens.sine[:] = givens.sine / norm

    def compute_frequencies(self, rng: np.random.Generator) -> None:
        """Replace the mothers' running estimates with diag(Wᵀ L W)."""
        (mothers,) = self.is_mother.nonzero()
        probe_count = self.size
        amplitude = np.ones(len(mothers))
        if self.size > _EXACT_SIZE:
            probe_count = _FREQUENCY_PROBES
            amplitude *= rng.choice([-1.0, 1.0], len(mothers))
            amplitude /= np.sqrt(self.frequency[mothers] + FREQUENCY_SHIFT)
        self.frequency[mothers] = self._project_laplacian().compute_diagonal(
            mothers, amplitude, probe_count
        )

    def assign_levels(self, cores: list[_Cores]) -> ndarray:
        """Give level l to the higher-frequency half of a component's levels ≥ l."""
        key = self.frequency.copy()
        for nodes, _ in cores:
            key[nodes[:, 0]] = -1.0
        component = self.component
        rank = np.lexsort((key, component)).argsort() - component.searchsorted(
            component
        )
        ratio = np.bincount(component)[component] / np.maximum(rank, 1)
        level = np.ceil(np.log2(ratio)).astype(np.int32)
        level[rank == 0] = level.max() + 1
        return level

    def build_blocks(self, cores: list[_Cores], dtype: np.dtype) -> ops.Blocks:
        """Return W on the original nodes: the rotations by stage, then the cores."""
        pairs = self.givens.pairs.astype(np.int64)
        stage = schedule_stages(pairs, np.zeros(self.size, np.int64))
        rows = stage.argsort(kind="stable")
        cosine = self.givens.cosine[rows]
        sine = self.givens.sine[rows]
        cores = [core for core in cores if core.nodes.shape[1] > 1]
        core_stage = [stage.max(initial=-1) + 1] * sum(len(nodes) for nodes, _ in cores)
        return ops.Blocks.from_stacks(
            self.size,
            nodes=[self.order[pairs[rows]], *(self.order[nodes] for nodes, _ in cores)],
            values=[
                np.stack([cosine, sine, -sine, cosine], axis=1, dtype=dtype),
                *(eigenvectors for _, eigenvectors in cores),
            ],
            stage=np.append(stage[rows], np.array(core_stage, np.int64)),
            dtype=dtype,
        )

    def _project_laplacian(self) -> ProjectedLaplacian:
        """Return Wᵀ L W, where W omits the eigenvectors of the cores."""
        probes, image = self._allocate_probes(2, np.float64)

        def multiply(x: ndarray) -> ndarray:
            kernels.givens.multiply_probes(self.matrix, self.givens, x, image)
            return image

        return ProjectedLaplacian(multiply, probes)

    def _allocate_probes(self, count: int, dtype: type) -> ndarray:
        """Return ``[count, n, PROBE_COUNT]``, uninitialized."""
        probes = allocate(count * self.size * PROBE_COUNT, dtype)
        return probes.reshape(count, self.size, PROBE_COUNT)


def _normalize_components(magnitude: ndarray, component: ndarray) -> ndarray:
    """Scale positive values to unit norm on each of the sorted components."""
    first = component.searchsorted(np.arange(component[-1] + 1))
    # Without this scaling, a square could overflow.
    magnitude = magnitude / np.maximum.reduceat(magnitude, first)[component]
    return magnitude * (1 / np.bincount(component, magnitude**2)[component] ** 0.5)


def _order_for_locality(givens: GivensSequence, n: int) -> GivensSequence:
    """Reorder rotations that commute, so that many stages act on a tile of nodes.

    Within each segment, a rotation moves to the last tile that it depends on.
    """
    pairs = givens.pairs.astype(np.int64)
    order = np.empty(len(pairs), np.int64)
    for start in range(0, len(pairs), 2 * n):
        segment = slice(start, start + 2 * n)
        stage = schedule_stages(pairs[segment], np.arange(n) // _TILE_SIZE << 32)
        order[segment] = start + stage.argsort(kind="stable")
    return GivensSequence(*(array[order] for array in givens))


def _list_core_entries(cores: list[_Cores]) -> tuple[ndarray, ndarray]:
    """Return the index ``[2, nnz]`` and the float32 values of all eigenvectors."""
    rows = [nodes.repeat(nodes.shape[1], axis=1) for nodes, _ in cores]
    columns = [nodes.repeat(nodes.shape[1], axis=0) for nodes, _ in cores]
    index = np.concatenate(rows + columns, axis=None).astype(np.uint32).reshape(2, -1)
    values = [eigenvectors for _, eigenvectors in cores]
    return index, np.concatenate(values, axis=None, dtype=np.float32)


@functools.cache
def _compute_learning_rates(step_count: int) -> ndarray:
    """Return a quadratic decay, with Adam's correction for the initial variance."""
    step = np.arange(1, step_count + 1, dtype=np.float32)
    decay = (1 - step / (step_count + 1)) ** 2 * (1 - 0.95**step) ** 0.5
    return _LEARNING_RATE / max(step_count, 1) ** 0.5 * decay
