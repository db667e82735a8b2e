"""Gathers rows of the active block A and of A² for the members of a tuple."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._jit.compile import fast_helper

SELECTED = 2
EXCLUDED_NORM = 1e100  # the squared norm of a coordinate that cannot be a partner
_SCAN_BUDGET = 16_384  # entries read for one row of A²
# Of those, the entries from rows above _LONG_ROW_SIZE. Every neighbor of a hub reads
# its row, so a larger budget would make the search quadratic up to that many nodes.
_LONG_ROW_BUDGET = 512
_LONG_ROW_SIZE = 2048


class ActiveArrays(NamedTuple):
    """The active block, dense or in CSR form. The other form's arrays are empty."""

    dense: ndarray  # [2, n, n]: A and A²
    matrix: CSR
    diagonals: ndarray  # [n, 2]: of A and A²
    node_status: ndarray  # [n]: 0 if free, 1 for a hub (never a partner), or SELECTED


class SearchWorkspace(NamedTuple):
    """The search's workspace. Each candidate for a tuple has a slot, from 1 up.

    ``slot``, ``a_rows`` and ``a2_rows`` are zero where no candidate is.
    """

    node: ndarray  # [slots]: the coordinate in each slot
    slot: ndarray  # [n]: the slot of each coordinate
    a_rows: ndarray  # [k, slots]: each member's row of A
    a2_rows: ndarray  # [k, slots]: each member's row of A²
    scratch: ndarray  # [k, slots]
    scores: ndarray  # [4, slots]: the diagonals of A and A²; scratch
    members: ndarray  # [2, k]: the coordinates whose rows are held; the best tuple
    blocks: ndarray  # [4, k, k]: the members' blocks of A and A²; scratch
    vector: ndarray  # [k, 1]

    @staticmethod
    def allocate(n: int, k: int) -> SearchWorkspace:
        node, slot = np.zeros((2, n + 1), np.uint32)
        a_rows, a2_rows, scratch = np.zeros((3, k, n + 1))
        return SearchWorkspace(
            node=node,
            slot=slot,
            a_rows=a_rows,
            a2_rows=a2_rows,
            scratch=scratch,
            scores=np.zeros((4, n + 1)),
            members=np.zeros((2, k), np.int64),
            blocks=np.zeros((4, k, k)),
            vector=np.zeros((k, 1)),
        )


@fast_helper
def load_member_rows(
    active: ActiveArrays, workspace: SearchWorkspace, member: int, node: int, used: int
) -> int:
    """Load the rows of ``node``, and return the new number of ``used`` slots."""
    a_rows = workspace.a_rows[member]
    a2_rows = workspace.a2_rows[member]
    previous = used
    if len(active.matrix.row_ptr):
        used = _gather_sparse(active, workspace, a_rows, a2_rows, node, used)
    else:
        used = len(active.node_status) + 1
        for j in range(used - 1):
            a_rows[j + 1] = active.dense[0, node, j]
            a2_rows[j + 1] = active.dense[1, node, j]
        for s in range(previous, used):
            workspace.node[s] = s - 1
            workspace.slot[s - 1] = s
    for s in range(previous, used):
        j = workspace.node[s]
        penalty = EXCLUDED_NORM * active.node_status[j]
        workspace.scores[0, s] = active.diagonals[j, 0]
        workspace.scores[1, s] = active.diagonals[j, 1] + penalty
    return used


@fast_helper
def clear_slots(workspace: SearchWorkspace, used: int, k: int) -> None:
    for s in range(1, used):
        workspace.slot[workspace.node[s]] = 0
    for member in range(k - 1):
        for s in range(used):
            workspace.a_rows[member, s] = workspace.a2_rows[member, s] = 0.0


@fast_helper
def _gather_sparse(
    active: ActiveArrays,
    workspace: SearchWorkspace,
    a_rows: ndarray,
    a2_rows: ndarray,
    node: int,
    used: int,
) -> int:
    row_ptr, col, value = active.matrix
    for s in range(used):
        a_rows[s] = a2_rows[s] = 0.0
    _, used = _assign_slot(workspace.slot, workspace.node, np.uint32(node), used)
    degree = max(row_ptr[node + 1] - row_ptr[node], 1)
    limits = max(_SCAN_BUDGET // degree, 4), max(_LONG_ROW_BUDGET // degree, 4)
    for p in range(row_ptr[node], row_ptr[node + 1]):
        neighbor = col[p]
        weight = value[p]
        slot, used = _assign_slot(workspace.slot, workspace.node, neighbor, used)
        a_rows[slot] = weight
        start = row_ptr[neighbor]
        stop = row_ptr[neighbor + 1]
        scan_limit = limits[1] if stop - start > _LONG_ROW_SIZE else limits[0]
        if stop - start > scan_limit:  # the window depends on the pivot only
            start += workspace.node[1] * 40503 % (stop - start - scan_limit + 1)
            stop = start + scan_limit
        for q in range(np.uint64(start), np.uint64(stop)):
            slot, used = _assign_slot(workspace.slot, workspace.node, col[q], used)
            a2_rows[slot] += weight * value[q]
    return used


@fast_helper
def _assign_slot(
    slots: ndarray, nodes: ndarray, node: int, used: int
) -> tuple[np.uint32, int]:
    """Return the slot of ``node`` and the slot count, with no unpredictable branch."""
    new = slots[node] == 0
    slot = np.uint32(slots[node] + new * used)
    slots[node] = slot
    nodes[slot] = node
    return slot, used + new


@fast_helper
def gather_blocks(
    active: ActiveArrays, workspace: SearchWorkspace, nodes: ndarray
) -> None:
    """Write the exact blocks of A and A² on ``nodes`` to ``workspace.blocks``."""
    k = len(nodes)
    blocks = workspace.blocks
    if len(active.matrix.row_ptr) == 0:
        for m in range(2):
            for a in range(k):
                for b in range(k):
                    blocks[m, a, b] = active.dense[m, nodes[a], nodes[b]]
        return
    row_ptr, col, value = active.matrix
    row = workspace.a_rows[k - 1]  # all zero: the last member is never gathered
    for a in range(k):
        for p in range(row_ptr[nodes[a]], row_ptr[nodes[a] + 1]):
            row[col[p]] = value[p]
        for b in range(a + 1):
            product = 0.0
            for p in range(row_ptr[nodes[b]], row_ptr[nodes[b] + 1]):
                product += row[col[p]] * value[p]
            blocks[0, a, b] = blocks[0, b, a] = row[nodes[b]]
            blocks[1, a, b] = blocks[1, b, a] = product
        for p in range(row_ptr[nodes[a]], row_ptr[nodes[a] + 1]):
            row[col[p]] = 0.0
