"""The entry point: select the indices, refine the rotations and build the result."""

import dataclasses

import numpy as np
import torch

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
from torch_geometric_product.mmf.reinforce import plan_rollout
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
    seed = validate_integer(seed, "seed", maximum=2**63 - 1)
    normalized = normalize_matrix(matrix)
    a = normalized.matrix
    config = build_config(a.shape[0], k=k, core_size=core_size, drop=drop)
    if steps is None:
        steps = choose_step_count(a, config)
    steps = validate_integer(steps, "steps")
    config = config._replace(steps=steps, seed=seed, progress=progress)
    rollout = plan_rollout(config, select=select, episodes=episodes, horizon=horizon)
    if select == "random":
        return _finish_best(normalized, config, [select_random(a, config)])[0]
    mmf, greedy = _finish_best(normalized, config, select_greedy(a, config))
    if rollout is None:
        return mmf
    candidates, errors = rollout.select(a, config, greedy)
    learned, _ = _finish_best(normalized, config, candidates)
    return dataclasses.replace(
        min(mmf, learned, key=lambda result: result.error),
        policy=rollout.policy,
        rewards=torch.from_numpy(-normalized.scale * errors),
    )


def _finish_best(
    normalized: NormalizedMatrix, config: MMFConfig, candidates: list[RotationSequence]
) -> tuple[MMF, RotationSequence]:
    """Return the factorization from the best candidate, and that candidate."""
    a = normalized.matrix
    if config.steps or estimate_evaluation_cost(a, config) <= _EXACT_COST:
        refined = refine_best(a, config, candidates)
        objective = refined.evaluate_best()
        return _build_result(normalized, objective, refined.history), refined.selected
    # H's diagonal comes from the pruned blocks, and the error from random probes.
    best = min(candidates, key=lambda candidate: candidate.compute_cost(config.drop))
    objective = Objective(a, config, best)
    objective.compute_core()
    objective.diagonal[best.tuples[:, : config.drop]] = best.moments[
        :, : config.drop, 0
    ]
    mmf = _build_result(normalized, objective, errors=[0.0])
    error = _estimate_error(normalized, mmf, config.seed)
    mmf = _build_result(normalized, objective, errors=[error])
    return dataclasses.replace(mmf, error_is_estimate=True), best


def _estimate_error(normalized: NormalizedMatrix, mmf: MMF, seed: int) -> float:
    """Return the error of the normalized matrix, from products with random signs."""
    rng = np.random.default_rng(seed)
    squared_error = 0.0
    for _ in range(_PROBE_COUNT // 16):
        z = rng.choice([-1.0, 1.0], (mmf.num_nodes, 16))
        exact = normalized.matrix @ z + normalized.shift * z
        squared_error += np.sum((exact - mmf.matvec(z) / normalized.scale) ** 2)
    return (squared_error / _PROBE_COUNT) ** 0.5


def _build_result(
    normalized: NormalizedMatrix, objective: Objective, errors: list[float]
) -> MMF:
    """Sort the rotations by stage, and undo the normalization's shift and scale."""
    _, scale, shift, skew_norm, dtype = normalized
    stage = schedule_stages(objective.tuples, np.zeros(objective.config.n, np.int64))
    order = stage.argsort(kind="stable")
    core = (objective.core + objective.core.T) * (scale / 2)
    core.flat[:: len(core) + 1] += scale * shift
    diagonal = scale * (objective.diagonal + shift)
    diagonal[objective.core_index] = core.diagonal()
    history = np.hypot(scale * np.array(errors), skew_norm)
    return MMF(
        rotation_index=torch.from_numpy(objective.tuples[order]),
        rotations=torch.from_numpy(objective.rotations[order]).to(dtype),
        stage=torch.from_numpy(stage[order]),
        drop=objective.config.drop,
        core_index=torch.from_numpy(objective.core_index),
        core=torch.from_numpy(core).to(dtype),
        diagonal=torch.from_numpy(diagonal).to(dtype),
        error=float(history[-1]),
        error_is_estimate=False,
        history=torch.from_numpy(history),
    )
