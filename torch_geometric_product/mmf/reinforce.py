"""Samples episodes of index selection, and trains the policy on their final errors."""

import heapq
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product._compat import to_array
from torch_geometric_product._validation import validate_integer
from torch_geometric_product.mmf.config import MMFConfig, create_progress_bar
from torch_geometric_product.mmf.environment import Environment
from torch_geometric_product.mmf.matrix import NumpyMatrix
from torch_geometric_product.mmf.policy import MMFPolicy
from torch_geometric_product.mmf.refinement import TRIAL_STEPS, Objective, Refinement
from torch_geometric_product.mmf.selection import RotationSequence

MAX_BLOCK_SIZE = 512  # each episode holds a dense active block

_BATCH_SIZE = 8  # episodes for each update
_CANDIDATE_COUNT = 4  # best episodes that are returned
_DISCOUNT = 0.6
_LEARNING_RATE = 0.01
_LINEAR_LEARNING_RATE = 0.3  # the linear weights start near 1, and control exploration


class Rollout(NamedTuple):
    """Batches of episodes, in which a policy selects the last rotations."""

    policy: MMFPolicy
    training: bool
    batch_count: int
    tail: MMFConfig  # of the active block that the earlier rotations leave

    def select(
        self, matrix: NumpyMatrix, config: MMFConfig, greedy: RotationSequence
    ) -> tuple[list[RotationSequence], ndarray]:
        """Return the best sequences that start as ``greedy``, and all errors."""
        head_count = config.num_rotations - self.tail.num_rotations
        head = greedy.get_slice(0, head_count)
        objective = Objective(matrix, config._replace(num_rotations=head_count), head)
        objective.compute_core()
        with torch.inference_mode(False), torch.set_grad_enabled(self.training):
            tails, errors = self._run_episodes(objective.core)
        candidates = []
        for tail in tails:
            tail.tuples[:] = objective.core_index[tail.tuples]
            arrays = map(np.concatenate, zip(head, tail, strict=True))
            candidates.append(RotationSequence(*arrays))
        return candidates, np.sqrt(errors**2 + head.compute_cost(config.drop))

    def _run_episodes(self, matrix: ndarray) -> tuple[list[RotationSequence], ndarray]:
        """Return the best sequences, and the errors ``[batch_count, _BATCH_SIZE]``."""
        policy, training, batch_count, config = self
        nested = [p for child in policy.children() for p in child.parameters()]
        optimizer = torch.optim.Adam(nested, lr=_LEARNING_RATE)
        optimizer.add_param_group(
            {"params": policy.parameters(recurse=False), "lr": _LINEAR_LEARNING_RATE}
        )
        rng = np.random.default_rng(config.seed)
        steps = min(config.steps, TRIAL_STEPS)
        errors = np.empty((batch_count, _BATCH_SIZE))
        best: list[tuple[float, RotationSequence]] = []
        with create_progress_bar("sampling", config.progress, total=errors.size) as bar:
            for batch_errors in errors:
                environment = Environment(matrix, config, _BATCH_SIZE)
                log_probs, costs = _sample_episodes(policy, environment, rng)
                batch_errors[:] = [
                    Refinement(matrix, config, sequence).run_until(steps)
                    for sequence in environment.sequences
                ]
                if training and config.num_rotations:
                    advantage = _compute_advantage(batch_errors, costs)
                    (advantage * -log_probs).mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                best += zip(batch_errors, environment.sequences, strict=True)
                best = heapq.nsmallest(_CANDIDATE_COUNT, best, key=lambda pair: pair[0])
                bar.update(_BATCH_SIZE)
        return [sequence for _, sequence in best], errors


def plan_rollout(
    config: MMFConfig,
    *,
    select: str | MMFPolicy,
    episodes: int | None,
    horizon: int | None,
) -> Rollout | None:
    """Validate the options of a policy. Return ``None`` if ``select`` needs none."""
    training = not isinstance(select, MMFPolicy)
    if training and select != "policy":
        if episodes is None and horizon is None:
            return None
        raise ValueError(
            f'episodes and horizon are for a policy, but select is "{select}"; omit '
            'them or pass select="policy"'
        )
    if episodes is None:
        episodes = 256 if training else 32
    episodes = validate_integer(episodes, "episodes", 1, maximum=10**7)
    if horizon is None:
        horizon = 64 // config.drop
    count = min(validate_integer(horizon, "horizon", 1), config.num_rotations)
    size = config.core_size + count * config.drop
    if size > MAX_BLOCK_SIZE:
        raise ValueError(
            "a policy needs core_size + horizon × drop to be at most "
            f"{MAX_BLOCK_SIZE}, but it is {size:,}; lower them or pass "
            'select="greedy"'
        )
    with torch.inference_mode(False):
        policy = select if isinstance(select, MMFPolicy) else MMFPolicy(config.seed)
    tail = config._replace(n=size, num_rotations=count)
    return Rollout(
        policy, training, batch_count=math.ceil(episodes / _BATCH_SIZE), tail=tail
    )


def _sample_episodes(
    policy: MMFPolicy, environment: Environment, rng: np.random.Generator
) -> tuple[Tensor, ndarray]:
    """Return the log-probability and the cost of each action, both ``[L, E]``."""
    config = environment.config
    episode = np.arange(_BATCH_SIZE)[:, None]
    shape = config.num_rotations, _BATCH_SIZE
    log_probs = torch.zeros(shape)
    costs = np.empty(shape)
    for step in range(config.num_rotations):
        logits, hidden = policy(environment.observe_state())
        members, log_prob = _sample_actions(logits, rng)
        for _ in range(config.k - 1):
            candidates, x = environment.select_candidates(members)
            logits = policy.compute_partner_logits(
                hidden[episode, members], hidden[episode, candidates], x
            )
            choice, partner_log_prob = _sample_actions(logits, rng)
            members = np.hstack([members, candidates[episode, choice]])
            log_prob = log_prob + partner_log_prob
        log_probs[step] = log_prob
        costs[step] = environment.take_step(members)
    return log_probs, costs


def _sample_actions(logits: Tensor, rng: np.random.Generator) -> tuple[ndarray, Tensor]:
    """Return a Gumbel-max sample from each row, and its log-probability."""
    noisy = to_array(logits) + rng.gumbel(size=logits.shape)
    choice = noisy.argmax(1, keepdims=True)
    return choice, logits.log_softmax(1).gather(1, torch.from_numpy(choice))[:, 0]


def _compute_advantage(errors: ndarray, costs: ndarray) -> Tensor:
    """Return the batch mean of the discounted cost-to-go, minus each action's own.

    An episode's final squared error is split among its actions in proportion to their
    costs.
    """
    cost_to_go = costs * errors**2 / (costs.sum(0) + 1e-30)
    for step in reversed(range(len(cost_to_go) - 1)):
        cost_to_go[step] += _DISCOUNT * cost_to_go[step + 1]
    advantage = cost_to_go.mean(1, keepdims=True) - cost_to_go
    return torch.from_numpy(advantage / (advantage.std() + 1e-30))
