"""Refines all rotations jointly, on the manifold of orthogonal matrices."""

import functools
import math

import numpy as np
from numpy import ndarray
from tqdm import tqdm

from torch_geometric_product._jit.parallel import WorkspacePool, run_tasks
from torch_geometric_product.mmf._lazy import kernels
from torch_geometric_product.mmf.config import MMFConfig, create_progress_bar
from torch_geometric_product.mmf.lbfgs import LBFGS
from torch_geometric_product.mmf.matrix import (
    EMPTY_CSR,
    NumpyMatrix,
    count_entries,
    to_csr,
)
from torch_geometric_product.mmf.selection import RotationSequence

TRIAL_STEPS = 8  # after which candidate sequences are compared
_DEFAULT_BUDGET = 4e10  # multiplications that the default number of steps may take
_NO_GRADIENT = np.empty(0)
_TASK_COUNT = 8  # fixed, so that sums are the same on any number of threads
_get_angle_indices = functools.cache(functools.partial(np.tril_indices, k=-1))


class Objective:
    """The squared error as a function of the rotations, for fixed tuples.

    ``diagonal`` and ``core`` hold the H of ``rotations``, those of the last call.
    """

    def __init__(
        self, matrix: NumpyMatrix, config: MMFConfig, sequence: RotationSequence
    ) -> None:
        self.config = config
        self.tuples, self.rotations, _ = sequence
        self.core_index = sequence.find_core(config)
        self.diagonal = np.zeros(config.n)
        self.core = np.empty((config.core_size, config.core_size))
        self._matrix = matrix
        eliminated = self.tuples[:, : config.drop].ravel()
        groups = _pack_groups(self.core_index), _pack_groups(eliminated)
        self._core_group_count = len(groups[0])
        # Rotating a full matrix once is cheaper than multiplying each wavelet by it.
        is_full = isinstance(matrix, ndarray) and (
            count_entries(matrix) > 4 * config.n * config.k**2
        )
        self._problem = kernels.gradient.Problem(
            matrix=EMPTY_CSR if is_full else to_csr(matrix),
            images=np.empty(matrix.shape if is_full else (0, 0)),
            tuples=self.tuples,
            groups=np.concatenate(groups),
            core_index=self.core_index,
            diagonal=self.diagonal,
            core=self.core,
        )
        self._workspaces = WorkspacePool(
            lambda: kernels.gradient.GradientWorkspace.allocate(config.n, config.k)
        )
        self._cost = estimate_evaluation_cost(matrix, config)

    def __call__(self, rotations: ndarray, gradient: ndarray = _NO_GRADIENT) -> float:
        """Return the squared error, and write its derivative by each angle."""
        self.rotations = rotations
        return self._evaluate(len(self._problem.groups), gradient)

    def compute_core(self) -> None:
        """Compute ``core`` alone, in time linear in n."""
        self._evaluate(self._core_group_count, _NO_GRADIENT)

    def _evaluate(self, count: int, gradient: ndarray) -> float:
        """Return the squared error in the columns of the first ``count`` groups."""
        images = self._problem.images
        if len(images):
            images[:] = self._matrix
            scratch = np.empty((self.config.k, self.config.n))
            kernels.linalg.rotate_rows(images, self.tuples, self.rotations, scratch)
        if self._cost < 2**24:
            gradient.fill(0.0)
            return self._evaluate_groups(np.arange(count), gradient)
        values = np.zeros(_TASK_COUNT)
        gradients = np.zeros((_TASK_COUNT, len(gradient)))
        # Several chunks bound the latency of a KeyboardInterrupt.
        chunk_count = min(self._cost // 2**34, count // _TASK_COUNT) + 1
        for chunk in np.array_split(np.arange(count), chunk_count):

            def run_task(t: int, chunk: ndarray = chunk) -> None:
                groups = chunk[t::_TASK_COUNT].copy()
                values[t] += self._evaluate_groups(groups, gradients[t])

            run_tasks(run_task, _TASK_COUNT)
        gradients.sum(0, out=gradient)
        return float(values.sum())

    def _evaluate_groups(self, groups: ndarray, gradient: ndarray) -> float:
        with self._workspaces.acquire() as workspace:
            return kernels.gradient.compute_error(
                self._problem, self.rotations, workspace, groups, gradient
            )


class Refinement:
    """Resumable, preconditioned L-BFGS that starts from a selected sequence."""

    def __init__(
        self, matrix: NumpyMatrix, config: MMFConfig, sequence: RotationSequence
    ) -> None:
        self.selected = sequence
        self.history: list[float] = []
        self._objective = Objective(matrix, config, sequence)
        hessian_diagonal = _estimate_hessian_diagonal(sequence.moments)
        self._optimizer = LBFGS(sequence.rotations, hessian_diagonal)
        self._gradient = np.empty_like(hessian_diagonal)

    def run_until(self, steps: int, bar: tqdm | None = None) -> float:
        """Continue until ``steps`` steps are taken in total, and return the error."""
        optimizer = self._optimizer
        if steps == 0 and not self.history:
            self.history.append(math.sqrt(self._objective(optimizer.rotations)))
        while len(self.history) <= steps:
            value = self._objective(optimizer.trial, self._gradient)
            optimizer.update(value, self._gradient)
            self.history.append(math.sqrt(optimizer.value))
            if bar is not None:
                bar.update()
        return self.history[-1]

    def evaluate_best(self) -> Objective:
        """Return the objective, holding the best rotations so far and their H."""
        if self._objective.rotations is not self._optimizer.rotations:
            self._objective(self._optimizer.rotations)
        return self._objective


def refine_best(
    matrix: NumpyMatrix, config: MMFConfig, candidates: list[RotationSequence]
) -> Refinement:
    """Refine each candidate for ``TRIAL_STEPS``, and the best one for all steps."""
    trial_steps = min(config.steps, TRIAL_STEPS)
    total = config.steps + 1 + (len(candidates) - 1) * (trial_steps + 1)
    with create_progress_bar("refining", config.progress, total=total) as bar:
        trials = (Refinement(matrix, config, sequence) for sequence in candidates)
        best = min(trials, key=lambda trial: trial.run_until(trial_steps, bar))
        best.run_until(config.steps, bar)
    return best


def estimate_evaluation_cost(matrix: NumpyMatrix, config: MMFConfig) -> int:
    """Return the approximate multiplications for the error and its gradient.

    Loading the rows of a rotation from memory counts as 64 multiplications.
    """
    count = config.num_rotations
    entries = config.k**2
    product_cost = min(count_entries(matrix), 2 * count * entries)
    return config.n * (count * (entries + 64) + product_cost)


def choose_step_count(matrix: NumpyMatrix, config: MMFConfig) -> int:
    """Return 2k² steps, or as many as take a few seconds."""
    limit = int(_DEFAULT_BUDGET // max(estimate_evaluation_cost(matrix, config), 1)) - 1
    if limit < 2 or not config.num_rotations:
        return 0
    return min(2 * config.k**2, limit, 200)


def _pack_groups(nodes: ndarray) -> ndarray:
    """Return ``nodes`` as rows of the kernel's vector width, padded with -1."""
    lanes = kernels.gradient.LANES
    groups = np.full((math.ceil(len(nodes) / lanes), lanes), -1)
    groups.ravel()[: len(nodes)] = nodes
    return groups


def _estimate_hessian_diagonal(moments: ndarray) -> ndarray:
    """Return the Gauss–Newton second derivative by each angle, from ‖[Ω, A]‖².

    The mean cost of an elimination damps it, since some angles have almost no effect.
    """
    a, b = _get_angle_indices(moments.shape[1])
    mean = moments[..., 0]
    coupling = np.maximum(moments[..., 1] - mean**2, 0.0)
    damping = 2 * coupling[:, 0].sum() / max(len(moments), 1) + 1e-14
    gap = mean[:, a] - mean[:, b]
    return 4 * (gap**2 + coupling[:, a] + coupling[:, b] + damping).ravel()
