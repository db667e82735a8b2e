"""Tests weighted, directed graphs for isomorphism, within a step limit."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import (
    Arcs,
    are_close,
    concatenate_arcs,
    symmetrize,
)
from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product.factorization._lazy import kernels

# The test stops after this base (a few seconds) plus a linear term.
MAX_ISOMORPHISM_BASE_STEPS = 20_000_000
MAX_ISOMORPHISM_STEPS_PER_ARC = 200
STEPS_PER_CALL = 1_000_000  # bounds the latency of KeyboardInterrupt


class IsomorphismMatcher:
    """Compares the graphs of a disjoint union; ``graph_ptr`` has their node offsets."""

    def __init__(self, union: Arcs, graph_ptr: ndarray, rtol: float) -> None:
        weight = get_weights_or_ones(union)
        self.graph_ptr = graph_ptr
        self.rtol = rtol
        self.arcs = union.to_csr(weight)
        self.links = _build_links(union, rank_weights(weight, rtol))
        self.num_nodes = np.diff(graph_ptr)
        self.num_arcs = np.diff(self.arcs.row_ptr[graph_ptr])
        self.partition = kernels.isomorphism.allocate_partition(union.num_nodes)
        self.remaining_steps = MAX_ISOMORPHISM_BASE_STEPS + (
            MAX_ISOMORPHISM_STEPS_PER_ARC * (union.num_nodes + len(weight))
        )

    @classmethod
    def from_graphs(cls, graphs: Sequence[Arcs], rtol: float) -> Self:
        graph_ptr = np.cumsum([0, *(graph.num_nodes for graph in graphs)])
        parts = []
        for graph, offset in zip(graphs, graph_ptr.tolist(), strict=False):
            weighted = graph._replace(weight=get_weights_or_ones(graph))
            parts.append(weighted.shift_nodes(offset, int(graph_ptr[-1])))
        return cls(concatenate_arcs(parts), graph_ptr, rtol)

    @np.errstate(over="ignore")  # without the JIT, NumPy warns when a hash wraps
    def compute_hash(self, graph: int) -> int:
        """Return a graph's Weisfeiler–Lehman hash, refined until it is stable."""
        start, end = self.graph_ptr[graph : graph + 2]
        _, trace, _ = kernels.isomorphism.refine_partition(
            self.links, self.partition, start, end, 0, start, pattern_start=start
        )
        return trace

    @np.errstate(over="ignore")
    def find_isomorphic(
        self, pattern: int, candidates: ndarray
    ) -> tuple[ndarray, ndarray]:
        """Return the ``candidates`` that are isomorphic to ``pattern``, and a mapping.

        The mapping gives, for each node of those graphs, its index in the pattern.
        """
        has_same_size = self.num_nodes[candidates] == self.num_nodes[pattern]
        has_same_size &= self.num_arcs[candidates] == self.num_arcs[pattern]
        graphs = np.append(pattern, candidates[has_same_size])
        is_isomorphic = np.zeros(len(graphs), bool)
        mapping = np.zeros(self.graph_ptr[-1], np.int64)
        levels = np.empty(self.num_nodes[pattern], kernels.isomorphism.LEVEL_DTYPE)
        state = np.zeros(1, kernels.isomorphism.STATE_DTYPE)
        while state["graph"][0] < len(graphs):
            if self.remaining_steps <= 0:
                raise ValueError(
                    f"the isomorphism test on factors of {self.num_nodes[pattern]:,} "
                    "nodes exceeded its step limit, since they are too regular; "
                    "declare the factors instead, as in ProductGraph(first, second)"
                )
            self.remaining_steps -= kernels.isomorphism.find_isomorphisms(
                self.links,
                self.arcs,
                self.rtol,
                self.partition,
                self.graph_ptr,
                graphs,
                max_steps=min(self.remaining_steps, STEPS_PER_CALL),
                saved_state=state,
                levels=levels,
                mapping=mapping,
                is_isomorphic=is_isomorphic,
            )
        return graphs[1:][is_isomorphic[1:]], mapping - self.graph_ptr[pattern]


def get_weights_or_ones(arcs: Arcs) -> ndarray:
    if arcs.weight is None:
        return np.ones(len(arcs.source))
    return arcs.weight.astype(np.float64)


def rank_weights(weight: ndarray, rtol: float) -> ndarray:
    """Return dense ranks; consecutive values within ``rtol`` share a rank."""
    values = np.unique(weight)
    is_gap = ~are_close(values[:-1], values[1:], rtol)
    return np.append(0, is_gap.cumsum())[values.searchsorted(weight)]


def _build_links(arcs: Arcs, weight_rank: ndarray) -> CSR:
    """Return the undirected graph, labeled by the weight and direction of each arc."""
    link_type = np.concatenate([2 * weight_rank, 2 * weight_rank + 1])
    # Refinement sums the labels, so they must be a nonlinear hash of the type.
    digest = (link_type + 1) * 0x5851F42D4C957F2D
    label = ((digest ^ digest >> 32) * 0x2545F4914F6CDD1D >> 32 & 0x7FFFFFFF) + 1
    return symmetrize(arcs, label)
