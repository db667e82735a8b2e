"""Labels the edges of a graph with axes, by votes of the squares that they lie in."""

import functools
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import (
    Arcs,
    find_components,
    symmetrize,
)
from torch_geometric_product._array_graph.sorting import group_pairs, sort_with_indices
from torch_geometric_product.factorization._lazy import kernels
from torch_geometric_product.factorization.search import (
    build_undirected_csr,
    rank_by_bfs,
)


class Labels(NamedTuple):
    """The axis of each edge, or -1. Opposite edges of squares form a parallel class."""

    axis: ndarray
    class_size: ndarray
    consistency: float  # the fraction of squares that are labeled i, j, i, j


class Squares:
    """A graph's undirected edges and its squares.

    Attributes:
        node_index: The index here of each input node. Nodes are in breadth-first order,
            so that neighbors are close in memory.
        edges: Each edge once.
        endpoints: ``[E, 2]``, the same edges.
        graph: Both directions of each edge, whose value is the index of the edge.
        sides: ``[S, 4]``, the edges of each square in cyclic order.
        square_count: The number of squares of each edge.
        is_common: Whether most edges lie in a square. Otherwise there are no seeds.
        seeds: A few rows of ``sides``, from which labels and coordinates can spread.
    """

    def __init__(self, arcs: Arcs) -> None:
        size = arcs.num_nodes
        undirected = build_undirected_csr(arcs)
        self.node_index = rank_by_bfs(undirected).rank
        source = self.node_index.repeat(np.diff(undirected.row_ptr))
        target = self.node_index[undirected.col]
        is_forward = source < target
        low, high, *_ = group_pairs(
            source[is_forward], target[is_forward], size, with_members=False
        )
        self.edges = Arcs(size, low, high)
        self.endpoints = np.stack([low, high], axis=1)
        edge_id = np.arange(len(low), dtype=np.int32)
        self.graph = symmetrize(self.edges, np.tile(edge_id, 2))
        self.square_count = np.zeros(len(low), np.int32)
        sides = np.empty((kernels.squares.MAX_SQUARES_PER_EDGE * len(low), 4), np.int32)
        count = kernels.squares.find_squares(
            self.graph,
            rank=np.diff(self.graph.row_ptr) * np.int64(size) + np.arange(size),
            wedges=np.zeros(size, kernels.squares.WEDGE_DTYPE),
            square_count=self.square_count,
            squares=sides,
        )
        self.sides = sides[:count]
        self.is_common = 2 * np.count_nonzero(self.square_count) > len(low)
        if self.is_common:
            self._select_seeds()

    @functools.cached_property
    def _side_index(self) -> ndarray:
        """The entries of the flattened ``sides``, sorted by edge."""
        bits = len(self.endpoints).bit_length()
        return sort_with_indices(self.sides.ravel().astype(np.int64), bits)

    def _select_seeds(self) -> None:
        """Select a few random squares with many neighbors, the best first."""
        first = self.sides[:, 0]
        others = self.sides[:, 1:].ravel()
        component = find_components(len(self.endpoints), first.repeat(3), others)[first]
        reachable = np.flatnonzero(component == np.bincount(component).argmax())
        seeds = self.sides[np.random.default_rng(0).choice(reachable, 48)]
        self.seeds = seeds[self.square_count[seeds].sum(axis=1).argsort()[:-5:-1]]
        self._reachable_fraction = len(reachable) / len(first)

    def count_degrees(self, edge_mask: ndarray) -> ndarray:
        """Return each node's number of edges in ``edge_mask``."""
        degree = np.zeros(self.edges.num_nodes, np.int32)
        kernels.squares.add_degrees(self.endpoints, edge_mask, degree)
        return degree

    def label_edges(self, axis_count: int) -> Labels:
        """Return the best labels that spread from any of the seeds."""
        trials = []
        for seed in self.seeds:
            label = np.full(len(self.endpoints), -1, np.int8)
            label[seed] = 0, 1, 0, 1
            trials.append(self.extend_labels(label, axis_count))
            if trials[-1].consistency > 0.9 * self._reachable_fraction:
                break
        return max(trials, key=lambda labels: labels.consistency)

    def extend_labels(self, label: ndarray, axis_count: int) -> Labels:
        """Spread ``label`` across squares, then let each parallel class vote as one."""
        label = label.copy()
        sides = self.sides.T.copy()
        kernels.squares.propagate_labels(
            self.endpoints,
            self.sides.ravel(),
            side_ptr=np.r_[0, self.square_count.cumsum()],
            side_index=self._side_index,
            seeds=np.flatnonzero(label >= 0),
            queue=kernels.priority_queue.create_queue(len(label)),
            votes=np.zeros((len(label), axis_count), np.int32),
            degree=np.zeros((self.edges.num_nodes, axis_count), np.int32),
            label=label,
        )
        for remaining_rounds in (3, 2, 1, 0):
            side_label = label.take(sides)
            is_parallel = side_label[:2] == side_label[2:]
            pairs = (half[is_parallel] for half in np.split(sides, 2))
            parallel_class = find_components(len(label), *pairs).astype(np.intp)
            scores = [
                np.bincount(parallel_class, self._score_axis(label == axis))
                for axis in range(axis_count)
            ]
            best = _argmax(scores)[parallel_class]
            best[label < 0] = -1
            if not remaining_rounds or np.array_equal(label, best):
                break
            label = best
        a, b = side_label[:2]
        is_consistent = is_parallel.all(axis=0) & (a != b) & (a >= 0) & (b >= 0)
        support = np.bincount(sides[:, is_consistent].ravel(), minlength=len(label))
        # An edge should span a square with each adjacent edge of another axis.
        degree = np.stack([self.count_degrees(label == k) for k in range(axis_count)])
        crossing = degree.sum(axis=0) - degree
        expected = (
            crossing[label, self.edges.source] + crossing[label, self.edges.target]
        )
        label[8 * support <= np.minimum(expected, 24)] = -1
        class_size = np.bincount(parallel_class)[parallel_class]
        return Labels(label, class_size, is_consistent.mean())

    def _score_axis(self, is_member: ndarray) -> ndarray:
        """Return each edge's votes for one axis, whose edges ``is_member`` marks.

        An adjacent edge of that axis votes -1 if the two span a square, and else 0.2.
        The prior is log P(degree > d | degree ≥ d) along the axis, at both endpoints.
        """
        degree = self.count_degrees(is_member)
        survival = np.bincount(degree)[::-1].cumsum()[::-1]
        votes = np.diff(np.log1p(survival), append=0) + 0.2 * np.arange(len(survival))
        score = np.empty(len(is_member))
        kernels.squares.score_edges(
            self.endpoints, self.sides, is_member, degree, votes, score
        )
        return score


def _argmax(scores: list[ndarray]) -> ndarray:
    """Return ``np.argmax(scores, axis=0)``, which is slow for few long rows."""
    best = np.zeros(len(scores[0]), np.int8)
    highest = scores[0]
    for axis, score in enumerate(scores[1:], 1):
        best[score > highest] = axis
        highest = np.maximum(highest, score)
    return best
