"""An MMF of a graph Laplacian L whose wavelets form a multiresolution analysis.

1. ``coarsening.py`` selects rotations that halve each component, level by level.
2. The core that remains is diagonalized, down to one father wavelet a component.
3. All angles are learned jointly, by gradient descent on the off-diagonal of Wᵀ L W.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch_geometric.lazy_loader import LazyLoader

from torch_geometric_product._jit.parallel import allocate
from torch_geometric_product.mmf.config import create_progress_bar
from torch_geometric_product.mmf.matrix import CSR, list_block_indices
from torch_geometric_product.mmf.selection import schedule_stages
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

_kernels = LazyLoader("_kernels", globals(), f"{__package__}._kernels")

_EXACT_SIZE = 4096  # exact frequencies take time n², so larger graphs get estimates
_FREQUENCY_PROBES = 256
_STEP_RANGE = 12, 320  # steps of Adam; small graphs and small bases need fewer
_LEARNING_RATE = 0.2  # divided by the square root of the number of steps
_WEIGHT_EXPONENT = 0.65  # how much more an error costs at low frequencies


class StagedBlocks(NamedTuple):
    """Dense blocks of W of one size, each on a row of ``nodes``."""

    nodes: ndarray  # [B, k]
    blocks: ndarray  # [B, k, k]
    stage: ndarray  # [B]


class MultiresolutionFit(NamedTuple):
    """W is the product of the blocks, by increasing stage."""

    blocks: list[StagedBlocks]
    frequency: ndarray  # diag(Wᵀ L W)
    level: ndarray  # 1 is the finest; the fathers have the maximum


class _Problem(NamedTuple):
    """The Laplacian, in an order in which each component is contiguous."""

    matrix: CSR
    null: ndarray  # of unit norm on each component
    component: ndarray
    is_balanced: ndarray  # for each component, whether ``null`` is in the null space


def fit_multiresolution(
    laplacian: CSR, magnitude: ndarray, entries_per_node: int, seed: int, progress: bool
) -> MultiresolutionFit:
    """Fit wavelets to a Laplacian whose typical diagonal entry is 1.

    Args:
        laplacian: Symmetric and positive semidefinite.
        magnitude: The absolute values of its null vector, all positive. A component
            that has a cycle of negative sign has no null vector.
        entries_per_node: The most entries of all blocks together, divided by n.
        seed: The seed of the probes.
        progress: Whether to show a progress bar.
    """
    rng = np.random.default_rng(seed)
    order, problem, diagonal = _reorder_nodes(laplacian, magnitude)
    givens, is_mother, frequency = select_rotations(
        problem.matrix, diagonal, problem.null, problem.component, entries_per_node
    )
    if len(order) > CACHED_SIZE:
        givens = _order_for_locality(givens, len(order))
    if len(givens.pairs):
        cores = _diagonalize_core(problem, givens, is_mother, frequency)
        step_count = min(len(order) // 4, 7 * entries_per_node)
        step_count = min(max(step_count, _STEP_RANGE[0]), _STEP_RANGE[1])
        givens = _learn_angles(
            problem, givens, is_mother, frequency, cores, step_count, rng, progress
        )
    cores = _diagonalize_core(problem, givens, is_mother, frequency)
    _compute_frequencies(problem, givens, is_mother, frequency, rng)
    level = _assign_levels(problem.component, frequency, cores)

    rotations = _list_blocks(givens, order)
    stage = rotations.stage.max(initial=-1) + 1
    blocks = [
        StagedBlocks(order[nodes], vectors, np.full(len(nodes), stage))
        for nodes, vectors in cores
        if nodes.shape[1] > 1
    ]
    inverse = order.argsort()
    return MultiresolutionFit([rotations, *blocks], frequency[inverse], level[inverse])


def _reorder_nodes(
    laplacian: CSR, magnitude: ndarray
) -> tuple[ndarray, _Problem, ndarray]:
    """Return a breadth-first order, and the problem and L's diagonal in that order."""
    n = len(magnitude)
    order, component = np.empty(n, np.uint32), np.full(n, -1)
    sign, is_balanced = np.empty(n), np.ones(n, bool)
    _kernels.traverse_components(laplacian, order, component, sign, is_balanced)
    matrix, diagonal = aggregate_matrix(laplacian, order.argsort(), np.ones(n), n)
    component, null = component[order], magnitude[order]
    first = component.searchsorted(np.arange(component[-1] + 1))
    null /= np.maximum.reduceat(null, first)[component]  # or its square could overflow
    null *= sign[order] / np.bincount(component, null * null)[component] ** 0.5
    return order, _Problem(matrix, null, component, is_balanced), diagonal


def _order_for_locality(givens: GivensSequence, n: int) -> GivensSequence:
    """Reorder rotations that commute, so that many stages act on a tile of nodes.

    Within each segment, a rotation moves to the last tile that it depends on.
    """
    pairs, segment_size = givens.pairs.astype(np.int64), 2 * n
    order = np.empty(len(pairs), np.int64)
    for start in range(0, len(pairs), segment_size):
        rows, tile = slice(start, start + segment_size), np.arange(n) // 512
        stage = schedule_stages(pairs[rows], tile << 32)
        order[rows] = start + stage.argsort(kind="stable")
    return GivensSequence(*(array[order] for array in givens))


def _diagonalize_core(
    problem: _Problem, givens: GivensSequence, is_mother: ndarray, frequency: ndarray
) -> list[tuple[ndarray, ndarray]]:
    """Solve the constraints of ``givens``, and write the core's ``frequency``.

    Returns, for each core size m, the nodes ``[C, m]`` and the eigenvectors
    ``[C, m, m]`` of the components of that size. The first eigenvector is the father.
    """
    null, core = problem.null.copy(), np.flatnonzero(~is_mother)
    _kernels.solve_constraints(givens, null)
    component = problem.component[core]
    first, size = component.searchsorted(component), np.bincount(component)[component]
    rank = np.arange(len(core)) - first
    groups = [core[size == m].reshape(-1, m) for m in set(size.tolist())]
    blocks = [np.empty((*nodes.shape, nodes.shape[1])) for nodes in groups]
    images = _iterate_images(problem, givens, core, rank, np.ones(len(core)))
    for index, image in enumerate(images):
        for nodes, block in zip(groups, blocks, strict=True):
            columns = block[:, :, index * PROBE_COUNT : (index + 1) * PROBE_COUNT]
            columns[:] = image[nodes, : columns.shape[2]]
    # Shifting the null vector's eigenvalue far below the others makes it exact.
    shift = problem.is_balanced * (1 + 2 * problem.matrix.values.max(initial=0))
    cores = []
    for nodes, block in zip(groups, blocks, strict=True):
        father = null[nodes][:, :, None]
        block -= shift[problem.component[nodes[:, :1, None]]] * (father * father.mT)
        eigenvalues, vectors = np.linalg.eigh(block)
        frequency[nodes] = np.maximum(eigenvalues, 0)
        vectors[:, :, :1] *= np.copysign(1, father.mT @ vectors[:, :, :1])
        cores.append((nodes, vectors))
    return cores


def _learn_angles(
    problem: _Problem,
    givens: GivensSequence,
    is_mother: ndarray,
    frequency: ndarray,
    cores: list[tuple[ndarray, ndarray]],
    step_count: int,
    rng: np.random.Generator,
    progress: bool,
) -> GivensSequence:
    """Return ``givens`` with learned angles, and update the mothers' ``frequency``."""
    n, single = len(frequency), np.float32
    matrix = problem.matrix._replace(values=problem.matrix.values.astype(single))
    givens = givens._replace(
        cosine=givens.cosine.astype(single), sine=givens.sine.astype(single)
    )
    index = [list_block_indices(nodes) for nodes, _ in cores]
    values = np.concatenate([vectors.ravel() for _, vectors in cores], dtype=single)
    state = _kernels.LearningState(
        exponent=_WEIGHT_EXPONENT,
        frequency=frequency.astype(single),
        is_mother=is_mother,
        core_index=np.concatenate(index, axis=1),
        core_values=values * 2**0.5,  # the residual omits the core's rows
        null=problem.null[None].repeat(3, axis=0),
        signals=_allocate_probes(3, n, single),
        moments=np.zeros((3, len(givens.pairs)), single),
    )
    rates = _compute_learning_rates(step_count)
    # Short kernel calls bound the latency of a KeyboardInterrupt.
    chunk_size = 2**22 // (n + len(givens.pairs)) + 1
    starts = range(0, step_count, chunk_size)
    if progress:  # even a disabled bar would slow down the fit of a small graph
        starts = create_progress_bar("learning", len(starts), True, starts)
    for start in starts:
        chunk = rates[start : start + chunk_size]
        bits = rng.integers(2**PROBE_COUNT, size=(len(chunk), n), dtype=np.uint32)
        _kernels.learn_angles(matrix, givens, state, bits, chunk)
    frequency[:] = state.frequency
    norm = np.hypot(givens.cosine, givens.sine, dtype=float)
    return givens._replace(cosine=givens.cosine / norm, sine=givens.sine / norm)


@functools.cache
def _compute_learning_rates(step_count: int) -> ndarray:
    """Return a quadratic decay, with Adam's correction for the initial variance."""
    step = np.arange(1, step_count + 1, dtype=np.float32)
    decay = (1 - step / (step_count + 1)) ** 2 * (1 - 0.95**step) ** 0.5
    return _LEARNING_RATE / max(step_count, 1) ** 0.5 * decay


def _compute_frequencies(
    problem: _Problem,
    givens: GivensSequence,
    is_mother: ndarray,
    frequency: ndarray,
    rng: np.random.Generator,
) -> None:
    """Replace the mothers' estimated ``frequency`` with diag(Wᵀ L W).

    Above ``_EXACT_SIZE``, mothers share probes. Their signs are random, so that the
    entries between them cancel on average.
    """
    mothers = is_mother.nonzero()[0]
    probe, amplitude = np.arange(len(mothers)), np.ones(len(mothers))
    if len(is_mother) > _EXACT_SIZE:
        probe %= _FREQUENCY_PROBES
        sign = rng.choice([-1.0, 1.0], len(mothers))
        amplitude = sign / np.sqrt(frequency[mothers] + FREQUENCY_SHIFT)
    group, lane = np.divmod(probe, PROBE_COUNT)
    images = _iterate_images(problem, givens, mothers, probe, amplitude)
    for index, image in enumerate(images):
        rows = np.flatnonzero(group == index)
        frequency[mothers[rows]] = image[mothers[rows], lane[rows]] / amplitude[rows]
    np.maximum(frequency, 0, out=frequency)


def _iterate_images(
    problem: _Problem,
    givens: GivensSequence,
    nodes: ndarray,
    probe: ndarray,
    amplitude: ndarray,
) -> Iterator[ndarray]:
    """Yield Wᵀ L W X in blocks of ``PROBE_COUNT``, for X[nodes, probe] = amplitude.

    W omits the core's eigenvectors. Each result overwrites the previous one.
    """
    x, image = _allocate_probes(2, len(problem.null), np.float64)
    group, lane = np.divmod(probe, PROBE_COUNT)
    for index in range(group.max(initial=-1) + 1):
        x.fill(0)
        x[nodes, lane] = amplitude * (group == index)
        _kernels.multiply_probes(problem.matrix, givens, x, image)
        yield image


def _assign_levels(
    component: ndarray, frequency: ndarray, cores: list[tuple[ndarray, ndarray]]
) -> ndarray:
    """Give level l to the roughest half of what a component has left after l − 1."""
    key = frequency.copy()
    for nodes, _ in cores:
        key[nodes[:, 0]] = -1.0
    rank = np.lexsort((key, component)).argsort() - component.searchsorted(component)
    ratio = np.bincount(component)[component] / np.maximum(rank, 1)
    level = np.ceil(np.log2(ratio)).astype(np.int32)
    level[rank == 0] = level.max() + 1
    return level


def _list_blocks(givens: GivensSequence, order: ndarray) -> StagedBlocks:
    """Return the 2 × 2 blocks of W on the original nodes, sorted by stage."""
    pairs = givens.pairs.astype(np.int64)
    stage = schedule_stages(pairs, np.zeros(len(order), np.int64))
    rows = stage.argsort(kind="stable")
    cosine, sine = givens.cosine[rows], givens.sine[rows]
    blocks = np.array([cosine, sine, -sine, cosine]).T.reshape(-1, 2, 2)
    return StagedBlocks(order[pairs[rows]], blocks, stage[rows])


def _allocate_probes(count: int, n: int, dtype: type) -> ndarray:
    """Return ``[count, n, PROBE_COUNT]``, uninitialized."""
    return allocate(count * n * PROBE_COUNT, dtype).reshape(count, n, PROBE_COUNT)
