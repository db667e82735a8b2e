"""Greedy search for tuples of coordinates.

Eliminating the unit vector v adds 2 min_λ ‖(A − λ)v‖² to the squared error. A tuple
grows from a pivot, each time by the coordinate that lowers this cost the most.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._jit.compile import fast_helper, fast_kernel
from torch_geometric_product.mmf._kernels.linalg import (
    fit_rotations,
    minimize_cost,
    rotate_rows,
    run_inverse_iteration,
)
from torch_geometric_product.mmf._kernels.workspace import (
    EXCLUDED_NORM,
    SELECTED,
    ActiveArrays,
    SearchWorkspace,
    clear_slots,
    gather_blocks,
    load_member_rows,
)

SCORING_SIZE = 4  # a tuple of this size ranks the pivots nearly as well as a full one
SCORE_DECAY = 0.25  # lowers cached scores at each rotation, as they may be stale


class PivotQueue(NamedTuple):
    """A min-heap of pivots, ordered by their cached scores."""

    heap: ndarray
    score: ndarray
    visits: ndarray  # the number of searches from each pivot in this stage


@fast_kernel
def fill_stage(
    active: ActiveArrays,
    workspace: SearchWorkspace,
    queue: PivotQueue,
    coupling_weight: float,
    tuples: ndarray,
    found: int,
    searches: int,
) -> int:
    """Append the best disjoint tuples to ``tuples[:found]``, and return their count.

    A pivot's score is recomputed when it reaches the top of the heap. The call returns
    after ``searches`` searches, and can be resumed.
    """
    k = tuples.shape[1]
    heap, score, visits = queue
    while found < len(tuples) and searches > 0:
        pivot = heap[0]
        if active.node_status[pivot] == SELECTED:
            score[pivot] = math.inf
            _sift_down(heap, score)
            continue
        searches -= 1
        visits[pivot] += 1
        score[pivot] = grow_tuple(
            active, workspace, pivot, coupling_weight, min(k, SCORING_SIZE)
        )
        if visits[pivot] < 3:  # bounds the time when pivots share their partners
            _sift_down(heap, score)
        if heap[0] == pivot:
            if k > SCORING_SIZE:
                grow_tuple(active, workspace, pivot, coupling_weight, k)
            _select_tuple(active.node_status, workspace.members[1], heap, tuples[found])
            found += 1
    return found


@fast_helper
def _sift_down(heap: ndarray, score: ndarray) -> None:
    """Restore the heap order after the score at the top has changed."""
    pivot = heap[0]
    position = 0
    while 2 * position + 1 < len(heap):
        child = 2 * position + 1
        if child + 1 < len(heap) and score[heap[child + 1]] < score[heap[child]]:
            child += 1
        if score[heap[child]] >= score[pivot]:
            break
        heap[position] = heap[child]
        position = child
    heap[position] = pivot


@fast_helper
def _select_tuple(
    node_status: ndarray, nodes: ndarray, heap: ndarray, out: ndarray
) -> None:
    """Mark a tuple as selected. The next free pivots replace missing partners."""
    cursor = 0
    for a in range(len(nodes)):
        node = nodes[a]
        while node < 0 or node_status[node] == SELECTED:
            node = heap[cursor]
            cursor += 1
        out[a] = node
        node_status[node] = SELECTED


@fast_helper
def grow_tuple(
    active: ActiveArrays,
    workspace: SearchWorkspace,
    pivot: int,
    coupling_weight: float,
    k: int,
) -> float:
    """Grow a tuple from each of three shifts, keep the best and return its score.

    The score is the cost minus ``coupling_weight`` times the squared entries inside the
    tuple, which the rotation removes at no cost.
    """
    members = workspace.members[0]
    vector = workspace.vector
    mean, radius = _get_moments(active, pivot)
    for a in range(k):
        members[a] = -1
    used = np.int64(1)
    lowest = math.inf
    for side in range(-1, 2):
        shift = mean + side * radius
        cost = radius * radius * (1 + side * side)
        node = pivot
        size = np.int64(0)
        coupling = 0.0
        vector[0, 0] = 1.0
        while node >= 0:
            if size < k - 1 and members[size] != node:
                used = load_member_rows(active, workspace, size, node, used)
            members[size] = node
            coupling += _extend_blocks(active, workspace, size, node)
            size += 1
            if size > 1:
                cost, shift = run_inverse_iteration(
                    workspace.blocks, vector, size, shift
                )
            if size == k:
                break
            node = _find_partner(
                workspace, size, used, cost, shift, coupling_weight, size < k - 1
            )
        if cost - coupling_weight * coupling < lowest:
            lowest = cost - coupling_weight * coupling
            for a in range(k):
                workspace.members[1, a] = members[a] if a < size else -1
    clear_slots(workspace, used, k)
    return lowest


@fast_helper
def _get_moments(active: ActiveArrays, node: int) -> tuple[float, float]:
    """Return the diagonal entry of a row of A, and the norm of its other entries."""
    mean = active.diagonals[node, 0]
    return mean, math.sqrt(max(active.diagonals[node, 1] - mean * mean, 0.0))


@fast_helper
def _extend_blocks(
    active: ActiveArrays, workspace: SearchWorkspace, size: int, node: int
) -> float:
    """Add ``node`` to the members' blocks, and return its squared coupling to them."""
    blocks = workspace.blocks
    slot = workspace.slot[node]
    coupling = 0.0
    for a in range(size):
        blocks[0, a, size] = blocks[0, size, a] = workspace.a_rows[a, slot]
        blocks[1, a, size] = blocks[1, size, a] = workspace.a2_rows[a, slot]
        coupling += workspace.a_rows[a, slot] * workspace.a_rows[a, slot]
    blocks[0, size, size] = active.diagonals[node, 0]
    blocks[1, size, size] = active.diagonals[node, 1]
    return coupling


@fast_helper
def _find_partner(
    workspace: SearchWorkspace,
    size: int,
    used: int,
    cost: float,
    shift: float,
    coupling_weight: float,
    has_capacity: bool,
) -> int:
    """Return the free j with the best combination of v and eⱼ, or -1 if none is free.

    Writes that combination to ``workspace.vector``. While the tuple has capacity for
    partners of j, the gain includes a small multiple of j's off-diagonal norm, so that
    a decoupled pivot shares its rotation with strongly coupled coordinates.
    """
    diagonal = workspace.scores[0]
    square = workspace.scores[1]
    overlap = workspace.scores[2]
    gain = workspace.scores[3]
    lookahead_weight = coupling_weight / 10 if has_capacity else 0.0
    for s in range(used):
        overlap[s] = 0.0
        gain[s] = lookahead_weight * (square[s] - diagonal[s] * diagonal[s])
    for a in range(size):
        weight = workspace.vector[a, 0]
        a_rows = workspace.a_rows[a]
        a2_rows = workspace.a2_rows[a]
        for s in range(used):
            overlap[s] += weight * (a2_rows[s] - 2 * shift * a_rows[s])
            gain[s] += coupling_weight * a_rows[s] * a_rows[s]
    for s in range(used):
        # saving = cost - the lower eigenvalue of (A − λ)² on the span of v and eⱼ.
        gap = (square[s] + shift * (shift - 2 * diagonal[s]) - cost) / 2
        saving = math.sqrt(gap * gap + overlap[s] * overlap[s]) - gap
        gain[s] = gain[s] + saving if square[s] < EXCLUDED_NORM else -1.0
    for a in range(size):
        gain[workspace.slot[workspace.members[0, a]]] = -1.0
    best = 0
    highest = -0.5
    for s in range(1, used):
        if gain[s] > highest:
            best = s
            highest = gain[s]
    if best == 0:
        return -1
    gap = (square[best] + shift * (shift - 2 * diagonal[best]) - cost) / 2
    radius = math.sqrt(gap * gap + overlap[best] * overlap[best])
    divisor = max(radius + gap, 1e-6 * radius + 1e-100)
    workspace.vector[size, 0] = -overlap[best] / divisor
    return int(workspace.node[best])


@fast_kernel
def propose_tuples(
    active: ActiveArrays,
    workspace: SearchWorkspace,
    pivots: ndarray,
    coupling_weights: ndarray,
    tuples: ndarray,
    score: ndarray,
) -> None:
    """Grow a tuple from each pivot, with its own weight. -1 marks an empty entry."""
    k = tuples.shape[1]
    for p in range(len(pivots)):
        score[p] = grow_tuple(active, workspace, pivots[p], coupling_weights[p], k)
        for a in range(k):
            tuples[p, a] = workspace.members[1, a]


@fast_kernel
def compute_partner_costs(
    active: ActiveArrays,
    workspace: SearchWorkspace,
    nodes: ndarray,
    candidates: ndarray,
    costs: ndarray,
) -> None:
    """Write the least cost of an elimination on ``nodes``, with each candidate last."""
    mean, radius = _get_moments(active, nodes[0])
    for c in range(len(candidates)):
        nodes[-1] = candidates[c]
        gather_blocks(active, workspace, nodes)
        costs[c] = math.inf
        for side in range(-1, 2):
            cost = minimize_cost(
                workspace.blocks,
                workspace.vector,
                len(nodes),
                np.int64(0),
                mean + side * radius,
                np.int64(2),
            )
            costs[c] = min(costs[c], cost)


@fast_kernel
def select_sequentially(
    active: ActiveArrays,
    workspace: SearchWorkspace,
    queue: PivotQueue,
    coupling_weight: float,
    drop: int,
    tuples: ndarray,
    rotations: ndarray,
    moments: ndarray,
) -> None:
    """Fill ``tuples``, ``rotations`` and ``moments`` with the next greedy rotations."""
    heap, score, visits = queue
    for rotation_id in range(len(tuples)):
        step = slice(rotation_id, rotation_id + 1)
        _sort_pivots(heap, score)
        found = np.int64(0)  # a literal would compile fill_stage again
        searches = np.int64(2**62)
        fill_stage(
            active, workspace, queue, coupling_weight, tuples[step], found, searches
        )
        for node in range(len(score)):
            score[node] *= 1 - math.copysign(SCORE_DECAY, score[node])
            visits[node] = 0
        for node in tuples[rotation_id]:
            score[node] = -math.inf
        eliminate_tuple(
            active, workspace, drop, tuples[step], rotations[step], moments[step]
        )


@fast_kernel
def eliminate_tuple(
    active: ActiveArrays,
    workspace: SearchWorkspace,
    drop: int,
    tuples: ndarray,
    rotation: ndarray,
    moments: ndarray,
) -> None:
    """Fit a rotation to ``tuples[0]``, apply it to dense A and A², and eliminate.

    An eliminated coordinate keeps its position, with a zero row and status SELECTED.
    """
    fit_rotations(active, workspace, tuples, drop, rotation, moments)
    matrix = active.dense[0]
    square = active.dense[1]
    n = len(active.node_status)
    for power in (matrix, square):
        rotate_rows(power, tuples, rotation, workspace.scratch)
        rotate_rows(power.T, tuples, rotation, workspace.scratch)
    for node in tuples[0, :drop]:
        for i in range(n):
            entry = matrix[node, i]
            if entry != 0.0:
                for j in range(n):
                    square[i, j] -= entry * matrix[node, j]
        for i in range(n):
            matrix[node, i] = matrix[i, node] = 0.0
    for position in range(tuples.shape[1]):
        active.node_status[tuples[0, position]] = SELECTED if position < drop else 0
    for i in range(n):
        active.diagonals[i, 0] = matrix[i, i]
        active.diagonals[i, 1] = max(square[i, i], 0.0)


@fast_helper
def _sort_pivots(order: ndarray, score: ndarray) -> None:
    """Sort by insertion, since the order changes little between rotations."""
    for end in range(1, len(order)):
        node = order[end]
        position = end
        while position > 0 and score[order[position - 1]] > score[node]:
            order[position] = order[position - 1]
            position -= 1
        order[position] = node
