"""Selects the tuples of coordinates to rotate, greedily or at random.

A pivot is a coordinate from which the greedy search grows a tuple. Its score is the
cost of the best elimination in that tuple, minus ``coupling_weight`` times the squared
entries inside the tuple. The lowest score wins, and -inf marks an unknown score.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from tqdm import tqdm

from torch_geometric_product._jit.parallel import WorkspacePool, run_tasks
from torch_geometric_product.mmf._lazy import kernels
from torch_geometric_product.mmf.config import MMFConfig, create_progress_bar
from torch_geometric_product.mmf.matrix import (
    EMPTY_CSR,
    NumpyMatrix,
    prefers_dense,
    sparse,
    to_csr,
)

# One rotation at a time is the most accurate, but makes a deep hierarchy. Above this
# size, each stage rotates a fraction of the active coordinates: O(log n) stages.
_SEQUENTIAL_SIZE = 256
_STAGE_FRACTION = 0.35
_STAGE_SCORE_DECAY = 0.1  # lowers cached scores at each stage, as they may be stale


class RotationSequence(NamedTuple):
    """Rotations in the order in which they act."""

    tuples: ndarray  # [L, k]
    rotations: ndarray  # [L, k, k]
    moments: ndarray  # [L, k, 2]: the diagonals of A and A² just after each rotation

    @staticmethod
    def allocate(config: MMFConfig) -> RotationSequence:
        shape = config.num_rotations, config.k
        return RotationSequence(
            tuples=np.empty(shape, np.int64),
            rotations=np.empty((*shape, config.k)),
            moments=np.empty((*shape, 2)),
        )

    def get_slice(self, start: int, count: int) -> RotationSequence:
        return RotationSequence(*(array[start : start + count] for array in self))

    def compute_cost(self, drop: int) -> float:
        """Return the squared error of the eliminations, without pruned entries."""
        mean, square = self.moments[:, :drop].T
        return 2 * float(np.maximum(square - mean**2, 0).sum())

    def find_core(self, config: MMFConfig) -> ndarray:
        return np.delete(np.arange(config.n), self.tuples[:, : config.drop])


class ActiveBlock:
    """The block of U A Uᵀ on the coordinates that are not yet eliminated.

    :meth:`rotate` fills ``sequence`` one stage at a time. A sparse block is pruned as
    it fills in, and becomes dense when it is small.
    """

    def __init__(self, matrix: NumpyMatrix, config: MMFConfig) -> None:
        self.config = config
        self.rotation_count = 0
        self.sequence = RotationSequence.allocate(config)
        self.workspaces = WorkspacePool(
            lambda: kernels.workspace.SearchWorkspace.allocate(config.n, config.k)
        )
        self.nodes = np.arange(config.n)
        if not isinstance(matrix, ndarray):
            self._row_entries = max(16, 4 * config.k, matrix.nnz // config.n + 1)
            self.nodes = _order_for_locality(matrix)
            matrix = matrix[self.nodes][:, self.nodes]
        self._set_matrix(matrix)

    def count_stage_rotations(self) -> int:
        count = max(round(_STAGE_FRACTION * len(self.nodes) / self.config.k), 1)
        return min(count, self.config.num_rotations - self.rotation_count)

    def rotate(self, tuples: ndarray) -> ndarray:
        """Rotate disjoint ``tuples`` of positions in ``nodes``, and eliminate.

        Returns the previous positions of the coordinates that stay active.
        """
        added = self.sequence.get_slice(self.rotation_count, len(tuples))
        added.tuples[:] = self.nodes[tuples]
        self._fit_rotations(added._replace(tuples=tuples))
        eliminated = tuples[:, : self.config.drop].ravel()
        kept = np.delete(np.arange(len(self.nodes)), eliminated)
        stage = _build_stage_matrix(tuples, added.rotations, len(self.nodes))
        kept_rows = stage[kept]
        half = kept_rows @ self.matrix
        if isinstance(half, ndarray):  # updating A² is far cheaper than squaring A
            square = kept_rows @ (kept_rows @ self.arrays.dense[1]).T
            square -= _compute_gram(stage[eliminated] @ half.T)
            self._set_matrix(kept_rows @ half.T, square)
        else:
            self._set_matrix(_prune_entries(kept_rows @ half.T, self._row_entries))
        self.nodes = self.nodes[kept]
        self.rotation_count += len(tuples)
        return kept

    def _fit_rotations(self, sequence: RotationSequence) -> None:
        chunk_size = self.config.chunk_size
        drop = self.config.drop
        with self.workspaces.acquire() as workspace:
            for start in range(0, len(sequence.tuples), chunk_size):
                tuples, rotations, moments = sequence.get_slice(start, chunk_size)
                kernels.linalg.fit_rotations(
                    self.arrays, workspace, tuples, drop, rotations, moments
                )

    def _set_matrix(self, matrix: NumpyMatrix, square: ndarray | None = None) -> None:
        size = matrix.shape[0]
        if not isinstance(matrix, ndarray) and prefers_dense(size, matrix.nnz):
            matrix = matrix.toarray()
        if isinstance(matrix, ndarray):
            self.arrays = build_dense_arrays(matrix, square)
            self.matrix: NumpyMatrix = self.arrays.dense[0]
        else:
            self.arrays = _build_sparse_arrays(matrix, 16 * self._row_entries)
            self.matrix = matrix


def select_greedy(matrix: NumpyMatrix, config: MMFConfig) -> list[RotationSequence]:
    """Return one candidate sequence for each coupling weight."""
    weights = _choose_coupling_weights(matrix)
    select = _select_sequentially if config.n <= _SEQUENTIAL_SIZE else _select_in_stages
    total = len(weights) * config.num_rotations
    with create_progress_bar("selecting", config.progress, total=total) as bar:
        return [select(matrix, config, coupling_weight=w, bar=bar) for w in weights]


def select_random(matrix: NumpyMatrix, config: MMFConfig) -> RotationSequence:
    block = ActiveBlock(matrix, config)
    rng = np.random.default_rng(config.seed)
    total = config.num_rotations
    with create_progress_bar("selecting", config.progress, total=total) as bar:
        while count := block.count_stage_rotations():
            block.rotate(rng.choice(len(block.nodes), (count, config.k), replace=False))
            bar.update(count)
    return block.sequence


def propose_tuples(
    arrays: kernels.workspace.ActiveArrays,
    workspace: kernels.workspace.SearchWorkspace,
    pivots: ndarray,
    *,
    coupling_weight: float | ndarray,
    k: int,
) -> tuple[ndarray, ndarray]:
    """Return the tuple that the greedy search grows from each pivot, and its score."""
    tuples = np.empty((len(pivots), k), np.int64)
    score = np.empty(len(pivots))
    weights = np.full(len(pivots), coupling_weight)
    kernels.search.propose_tuples(arrays, workspace, pivots, weights, tuples, score)
    return tuples, score


def build_dense_arrays(
    matrix: ndarray, square: ndarray | None = None
) -> kernels.workspace.ActiveArrays:
    """Return a copy of a dense block and of its square, as the kernels take them."""
    if square is None:
        square = _compute_gram(matrix)
    powers = np.array([matrix, square])
    diagonals = powers.diagonal(axis1=1, axis2=2).T.copy()
    status = np.zeros(len(matrix), np.uint8)
    return kernels.workspace.ActiveArrays(
        dense=powers, matrix=EMPTY_CSR, diagonals=diagonals, node_status=status
    )


def schedule_stages(tuples: ndarray, first_stage: ndarray) -> ndarray:
    """Return for each rotation the first stage after all those that it depends on.

    ``first_stage [n]`` is the earliest stage of each coordinate, and is overwritten.
    """
    stage = np.empty(len(tuples), np.int64)
    kernels.linalg.schedule_stages(tuples, first_stage, stage)
    return stage


def _choose_coupling_weights(matrix: NumpyMatrix) -> list[float]:
    """Small weights suit matrices that factorize well, and large ones the others."""
    if matrix.shape[0] <= 64:  # more candidates reduce the error by under 3%
        return [0.02]
    if matrix.shape[0] <= _SEQUENTIAL_SIZE:
        return [0.01, 0.03, 0.1, 0.3]
    if isinstance(matrix, ndarray):
        return [0.03, 0.2]
    return [0.2]


def _select_sequentially(
    matrix: ndarray, config: MMFConfig, coupling_weight: float, bar: tqdm
) -> RotationSequence:
    arrays = build_dense_arrays(matrix)
    sequence = RotationSequence.allocate(config)
    workspace = kernels.workspace.SearchWorkspace.allocate(config.n, config.k)
    queue = _build_queue(np.full(config.n, -np.inf))
    for start in range(0, config.num_rotations, config.chunk_size):
        chunk = sequence.get_slice(start, config.chunk_size)
        kernels.search.select_sequentially(
            arrays, workspace, queue, coupling_weight, config.drop, *chunk
        )
        bar.update(len(chunk.tuples))
    return sequence


def _select_in_stages(
    matrix: NumpyMatrix, config: MMFConfig, coupling_weight: float, bar: tqdm
) -> RotationSequence:
    block = ActiveBlock(matrix, config)
    score = np.full(config.n, -np.inf)
    while count := block.count_stage_rotations():
        _compute_unknown_scores(block, score, coupling_weight)
        tuples = np.empty((count, config.k), np.int64)
        queue = _build_queue(score)
        found = 0
        searches = 2**15 // config.k**2  # bounds KeyboardInterrupt latency
        with block.workspaces.acquire() as workspace:
            search = block.arrays, workspace, queue, coupling_weight
            while found < count:
                found = kernels.search.fill_stage(*search, tuples, found, searches)
        score *= 1 - np.copysign(_STAGE_SCORE_DECAY, score)
        score[tuples] = -np.inf
        score = score[block.rotate(tuples)]
        bar.update(count)
    return block.sequence


def _build_queue(score: ndarray) -> kernels.search.PivotQueue:
    visits = np.zeros(len(score), np.int64)
    return kernels.search.PivotQueue(score.argsort(kind="stable"), score, visits)


def _compute_unknown_scores(
    block: ActiveBlock, score: ndarray, coupling_weight: float
) -> None:
    """These searches are independent of each other, so they run on all threads."""
    unknown = np.isinf(score).nonzero()[0]
    task_size = 64
    k = min(block.config.k, kernels.search.SCORING_SIZE)

    def run_task(index: int) -> None:
        pivots = unknown[index * task_size : (index + 1) * task_size]
        with block.workspaces.acquire() as workspace:
            _, score[pivots] = propose_tuples(
                block.arrays, workspace, pivots, coupling_weight=coupling_weight, k=k
            )

    run_tasks(run_task, math.ceil(len(unknown) / task_size))


def _build_stage_matrix(
    tuples: ndarray, rotations: ndarray, size: int
) -> sparse.csr_array:
    """Return the identity, with ``rotations`` on the disjoint ``tuples``."""
    others = np.delete(np.arange(size), tuples)
    k = tuples.shape[1]
    index = [np.append(tuples.repeat(k, axis), others) for axis in (1, 0)]
    values = np.append(rotations, np.ones(len(others)))
    return sparse.csr_array((values, np.array(index, np.int32)), shape=(size, size))


def _compute_gram(matrix: ndarray) -> ndarray:
    """Return MᵀM, computed in row blocks to bound ``KeyboardInterrupt`` latency."""
    size = matrix.shape[1]
    gram = np.empty((size, size))
    row_count = 2**34 // max(matrix.size, 1) + 1
    for start in range(0, size, row_count):
        rows = slice(start, start + row_count)
        np.matmul(matrix.T[rows], matrix, out=gram[rows])
    return gram


def _order_for_locality(matrix: sparse.csr_array) -> ndarray:
    """Return a breadth-first order, in which the searches mostly hit the cache."""
    root = np.diff(matrix.indptr).argmax()
    reached = sparse.csgraph.breadth_first_order(
        matrix, root, return_predecessors=False
    )
    return np.concatenate([reached, np.delete(np.arange(matrix.shape[0]), reached)])


def _build_sparse_arrays(
    matrix: sparse.csr_array, hub_degree: int
) -> kernels.workspace.ActiveArrays:
    entries = matrix.data**2, matrix.indices, matrix.indptr  # power() would sort them
    squares = sparse.csr_array(entries, matrix.shape)
    diagonals = np.column_stack([matrix.diagonal(), squares.sum(axis=1)])
    status = (np.diff(matrix.indptr) > hub_degree).astype(np.uint8)
    return kernels.workspace.ActiveArrays(
        dense=np.empty((2, 0, 0)),
        matrix=to_csr(matrix),
        diagonals=diagonals,
        node_status=status,
    )


def _prune_entries(matrix: sparse.csr_array, row_entries: int) -> sparse.csr_array:
    """Keep the ``row_entries`` × n largest entries of a sparse matrix."""
    surplus = matrix.nnz - row_entries * matrix.shape[0]
    if surplus > 0:
        magnitude = np.abs(matrix.data)
        matrix.data[magnitude < np.partition(magnitude, surplus)[surplus]] = 0
        matrix.eliminate_zeros()
    return matrix
