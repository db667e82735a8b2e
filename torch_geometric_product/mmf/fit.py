"""The entry point: select the indices, refine the rotations and build the result."""

import dataclasses
import math

import numpy as np
import torch
from numpy import ndarray

from torch_geometric_product._validation import validate_choice, validate_integer
from torch_geometric_product.mmf.config import MMFConfig, build_config
from torch_geometric_product.mmf.matrix import NormalizedMatrix, normalize_matrix
from torch_geometric_product.mmf.policy import MMFPolicy
from torch_geometric_product.mmf.refinement import (
    Objective,
    choose_step_count,
    estimate_evaluation_cost,
    refine_best,
)
from torch_geometric_product.mmf.reinforce import build_policy_config, select_by_policy
from torch_geometric_product.mmf.result import MMF
from torch_geometric_product.mmf.selection import (
    RotationSequence,
    schedule_stages,
    select_greedy,
    select_random,
)

_EXACT_COST = 1e11  # multiplications above which an unrefined error is only estimated
_PROBE_COUNT = 64


def fit_mmf(
    matrix: object,
    *,
    k: int | None = None,
    core_size: int | None = None,
    drop: int = 1,
    select: str | MMFPolicy = "greedy",
    steps: int | None = None,
    episodes: int | None = None,
    horizon: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> MMF:
    r"""Compute a multiresolution matrix factorization :math:`A \approx U^\top H U`.

    :math:`U` is a product of rotations. Each acts on ``k`` coordinates and eliminates
    ``drop`` of them, which no later rotation changes. :math:`H` is diagonal except for
    its core, the block on the coordinates that are never eliminated. The method follows
    Hy and Kondor, *Multiresolution matrix factorization and wavelet networks on
    graphs*.

    Args:
        matrix: A real symmetric matrix: a dense or sparse tensor, a NumPy or SciPy
            matrix or a ``SparseTensor``.
        k: The size of each rotation, from 2 to 64. The default is 4, or ``2 * drop``.
        core_size: The size of the core. The default is :math:`\sqrt n`, up to 256.
            There are ``(n - core_size) // drop`` rotations.
        drop: The number of coordinates that each rotation eliminates, less than ``k``.
        select: The method that selects indices: ``"greedy"``, ``"random"``,
            ``"policy"`` to train a new :class:`MMFPolicy` on this matrix, or a trained
            policy, which is not modified. The result of a policy is never worse than
            the greedy one.
        steps: The number of iterations of Stiefel-manifold optimization. The default
            is :math:`2k^2`, or fewer if that would take more than a few seconds.
        episodes: The number of episodes that a policy samples, in batches of 8. The
            default is 256 for training, and 32 for a trained policy.
        horizon: The number of final rotations that a policy selects. The greedy search
            selects the earlier ones. The default is ``64 // drop``.
        seed: The seed of random selection, of the policy and of an estimated error.
        progress: Whether to show a progress bar for work that takes over a second.

    Example:
        >>> path = torch.eye(16).roll(1, 0).tril()
        >>> mmf = fit_mmf(path + path.T, k=4, core_size=4)
        >>> mmf.rotations.shape
        torch.Size([12, 4, 4])
        >>> abs(float((mmf.reconstruct() - path - path.T).norm()) - mmf.error) < 1e-5
        True
    """
    if not isinstance(select, MMFPolicy):
        validate_choice(select, "select", ["greedy", "random", "policy"])
    seed = validate_integer(seed, "seed", 0, 2**63 - 1)
    normalized, rng = normalize_matrix(matrix), np.random.default_rng(seed)
    a = normalized.matrix
    config = build_config(a.shape[0], k, core_size, drop)
    policy_config = build_policy_config(config, select, episodes, horizon, seed)
    steps = choose_step_count(a, config) if steps is None else steps
    steps = validate_integer(steps, "steps")

    def finish_best(candidates: list[RotationSequence]) -> tuple[MMF, RotationSequence]:
        if steps == 0 and estimate_evaluation_cost(a, config) > _EXACT_COST:
            best = min(candidates, key=lambda c: c.compute_cost(config.drop))
            return _build_estimated_result(normalized, config, best, seed), best
        refined = refine_best(a, config, candidates, steps, progress)
        errors = normalized.scale * np.array(refined.history)
        history = np.hypot(errors, normalized.skew_norm)
        mmf = _build_result(normalized, config, *refined.get_best(), history)
        return mmf, refined.selected

    if select == "random":
        return finish_best([select_random(a, config, rng, progress)])[0]
    mmf, greedy = finish_best(select_greedy(a, config, progress))
    if policy_config is None:
        return mmf
    rollout = select_by_policy(a, config, greedy, policy_config, steps, rng, progress)
    mmf = min(mmf, finish_best(rollout.candidates)[0], key=lambda result: result.error)
    rewards = torch.from_numpy(-normalized.scale * rollout.errors)
    return dataclasses.replace(mmf, policy=policy_config.policy, rewards=rewards)


def _build_estimated_result(
    normalized: NormalizedMatrix,
    config: MMFConfig,
    sequence: RotationSequence,
    seed: int,
) -> MMF:
    """Take H's diagonal from the pruned blocks, and the error from random probes."""
    objective = Objective(normalized.matrix, config, sequence)
    objective.compute_core(sequence.rotations)
    eliminated = sequence.tuples[:, : config.drop]
    objective.diagonal[eliminated] = sequence.moments[:, : config.drop, 0]
    mmf = _build_result(normalized, config, sequence, objective, np.zeros(1))
    rng, squared_error = np.random.default_rng(seed), 0.0
    for _ in range(_PROBE_COUNT // 16):
        z = rng.choice([-1.0, 1.0], (config.n, 16))
        exact = normalized.matrix @ z + normalized.shift * z
        residual = exact - (mmf @ z).numpy() / normalized.scale
        squared_error += np.sum(residual**2) / _PROBE_COUNT
    error = math.hypot(normalized.scale * squared_error**0.5, normalized.skew_norm)
    history = torch.tensor([error], dtype=torch.float64, device="cpu")
    return dataclasses.replace(
        mmf, error=error, error_is_estimate=True, history=history
    )


def _build_result(
    normalized: NormalizedMatrix,
    config: MMFConfig,
    sequence: RotationSequence,
    objective: Objective,
    history: ndarray,
) -> MMF:
    """Sort the rotations by stage, and undo the normalization's shift and scale."""
    stage = schedule_stages(sequence.tuples, np.zeros(config.n, np.int64))
    order, core_index = stage.argsort(kind="stable"), sequence.find_core(config)
    core = (objective.core + objective.core.T) * (normalized.scale / 2)
    core.flat[:: len(core) + 1] += normalized.scale * normalized.shift
    diagonal = normalized.scale * (objective.diagonal + normalized.shift)
    diagonal[core_index] = core.diagonal()
    return MMF(
        rotation_index=torch.from_numpy(sequence.tuples[order]),
        rotations=torch.from_numpy(sequence.rotations[order]).to(normalized.dtype),
        stage=torch.from_numpy(stage[order]),
        drop=config.drop,
        core_index=torch.from_numpy(core_index),
        core=torch.from_numpy(core).to(normalized.dtype),
        diagonal=torch.from_numpy(diagonal).to(normalized.dtype),
        error=float(history[-1]),
        error_is_estimate=False,
        history=torch.from_numpy(history),
    )
