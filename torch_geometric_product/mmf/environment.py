"""Index selection as a Markov decision process, for a batch of episodes.

The state is the active block. An action is a pivot followed by its k − 1 partners. The
tuple gets its optimal rotation, whose elimination adds a known squared error.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product.mmf._lazy import kernels
from torch_geometric_product.mmf.config import MMFConfig
from torch_geometric_product.mmf.selection import (
    RotationSequence,
    build_dense_arrays,
    propose_tuples,
)

_NEIGHBOR_COUNT = 4  # the largest entries of each row are the policy's edges
_CANDIDATE_COUNT = 16  # for each position in a tuple
_RESCORE_COUNT = 8  # best pivots whose scores are recomputed at every step
_COUPLING_WEIGHT = 0.03
_PROPOSAL_WEIGHTS = np.array([0.01, 0.05, 0.3])  # coupling weights of greedy proposals


class Observation(NamedTuple):
    """The active blocks of E episodes, each of m coordinates, as one graph."""

    x: Tensor  # [E, m, 6]
    edge_index: Tensor
    edge_weight: Tensor


class Environment:
    """Actions and observations refer to positions among the active coordinates."""

    def __init__(self, matrix: ndarray, config: MMFConfig, episode_count: int) -> None:
        self.config = config
        self.step = 0
        episodes = range(episode_count)
        self.sequences = [RotationSequence.allocate(config) for _ in episodes]
        self._blocks = [build_dense_arrays(matrix) for _ in episodes]
        self._workspace = kernels.workspace.SearchWorkspace.allocate(config.n, config.k)
        self._nodes = np.tile(np.arange(config.n), (episode_count, 1))
        self._score = np.full((episode_count, config.n), -np.inf)
        self._episode = np.arange(episode_count)[:, None]

    def observe_state(self) -> Observation:
        self._update_scores()
        active = zip(self._blocks, self._nodes, strict=True)
        self._matrix = np.stack([b.dense[0][nodes][:, nodes] for b, nodes in active])
        coupling = np.abs(self._matrix)
        np.einsum("eii->ei", coupling)[:] = 0
        radius = np.sqrt(np.einsum("eij,eij->ei", coupling, coupling))
        score = self._score[self._episode, self._nodes]
        scale = 0.1 * np.abs(score).mean(1, keepdims=True) + 1e-12
        self._score_scale = scale
        mean_radius = radius.mean(1, keepdims=True) + 1e-6
        x = _stack_features(
            [
                np.log1p(_compute_ranks(score)),
                np.arcsinh((score - score.min(1, keepdims=True)) / scale),
                np.arcsinh(score / scale),
                np.arcsinh(self._matrix.diagonal(axis1=1, axis2=2)),
                np.arcsinh(radius / mean_radius),
                np.full(score.shape, self.step / self.config.num_rotations),
            ]
        )
        return Observation(x, *_select_edges(coupling / mean_radius[..., None]))

    def select_candidates(self, members: ndarray) -> tuple[ndarray, Tensor]:
        """Return candidates ``[E, c]`` to join ``members``, and their features."""
        if members.shape[1] == 1:
            self._greedy_proposals = self._compute_proposals(members[:, 0])
        cost = np.empty(self._nodes.shape)
        scale = self._score_scale
        # The last column is scratch for each candidate.
        chosen = self._nodes[self._episode, np.hstack([members, members[:, :1]])]
        for e, block in enumerate(self._blocks):
            kernels.search.compute_partner_costs(
                block, self._workspace, chosen[e], self._nodes[e], cost[e]
            )
        coupling = (self._matrix[self._episode, members] ** 2).sum(1)
        cost[self._episode, members] = np.inf
        rank = _compute_ranks(cost - _COUPLING_WEIGHT * coupling)
        priority = np.where(np.isfinite(cost) & self._greedy_proposals.any(0), -1, rank)
        count = min(_CANDIDATE_COUNT, cost.shape[1] - members.shape[1])
        candidates = np.argsort(priority, 1)[:, :count]
        rank, cost, coupling, *proposals = (
            values[self._episode, candidates]
            for values in (rank, cost, coupling, *self._greedy_proposals)
        )
        return candidates, _stack_features(
            [
                *proposals,
                np.log1p(rank),
                np.arcsinh((cost - cost.min(1, keepdims=True)) / scale),
                np.arcsinh(cost / scale),
                np.arcsinh(coupling / scale),
                np.full(cost.shape, members.shape[1] / self.config.k),
            ]
        )

    def take_step(self, tuples: ndarray) -> ndarray:
        """Rotate one tuple in each episode, and return the added squared errors."""
        drop = self.config.drop
        costs = np.empty(len(tuples))
        nodes = self._nodes[self._episode, tuples]
        for e, block in enumerate(self._blocks):
            added = self.sequences[e].get_slice(self.step, 1)
            added.tuples[0] = nodes[e]
            kernels.search.eliminate_tuple(block, self._workspace, drop, *added)
            costs[e] = added.compute_cost(drop)
        self._score *= 1 - np.copysign(kernels.search.SCORE_DECAY, self._score)
        self._score[self._episode, nodes] = -np.inf
        is_active = np.ones(self._nodes.shape, bool)
        is_active[self._episode, tuples[:, :drop]] = False
        self._nodes = self._nodes[is_active].reshape(len(tuples), -1)
        self.step += 1
        return costs

    def _update_scores(self) -> None:
        k = min(self.config.k, kernels.search.SCORING_SIZE)
        for block, nodes, score in zip(
            self._blocks, self._nodes, self._score, strict=True
        ):
            count = np.isinf(score[nodes]).sum() + _RESCORE_COUNT
            pivots = nodes[score[nodes].argsort()[:count]]
            _, score[pivots] = propose_tuples(
                block, self._workspace, pivots, coupling_weight=_COUPLING_WEIGHT, k=k
            )

    def _compute_proposals(self, pivots: ndarray) -> ndarray:
        """Return a mask of the partners that each greedy search gives each pivot."""
        proposals = np.empty((len(_PROPOSAL_WEIGHTS), *self._nodes.shape), bool)
        for e, (block, nodes) in enumerate(zip(self._blocks, self._nodes, strict=True)):
            repeated = np.full(len(_PROPOSAL_WEIGHTS), nodes[pivots[e]])
            tuples, _ = propose_tuples(
                block,
                self._workspace,
                repeated,
                coupling_weight=_PROPOSAL_WEIGHTS,
                k=self.config.k,
            )
            proposals[:, e] = (tuples[..., None] == nodes).any(1)
        return proposals


def _compute_ranks(values: ndarray) -> ndarray:
    return values.argsort(1).argsort(1)


def _stack_features(columns: list[ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(columns, -1, dtype=np.float32))


def _select_edges(coupling: ndarray) -> tuple[Tensor, Tensor]:
    """Return the largest entries of each row as ``edge_index`` and ``edge_weight``."""
    count, size, _ = coupling.shape
    neighbor_count = min(_NEIGHBOR_COUNT, size)
    weight, source = torch.from_numpy(coupling).topk(neighbor_count, sorted=False)
    target = torch.arange(count * size).view(count, size, 1).expand_as(source)
    edge_index = torch.stack([source + target[:, :1], target]).flatten(1)
    return edge_index, weight.flatten().asinh().float()
