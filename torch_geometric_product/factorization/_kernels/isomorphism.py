"""Graph isomorphism by color refinement, with individualization and backtracking.

The input is a disjoint union of graphs, each on a range of nodes. The nodes of a graph
are partitioned into *cells*, each identified by its first position. Cells are split in
an order that is independent of the node numbering. Isomorphic graphs therefore have the
same *trace*, a running hash of the splits, and once all cells are singletons, nodes at
equal positions correspond.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._jit.compile import helper, kernel
from torch_geometric_product.factorization._kernels.records import build_record_dtype

HASH_MULTIPLIER = 0x5851F42D4C957F2D
KEY_BITS = 35  # packed with a cell; a key collision only causes more backtracking


# Where a paused search resumes, and one level of its backtracking stack.
STATE_DTYPE = build_record_dtype(
    graph=int, cell_count=int, depth=int, choice=int, cell=int
)
LEVEL_DTYPE = build_record_dtype(
    cell_count=int, cell=int, first_choice=int, last_choice=int
)


class Partition(NamedTuple):
    """The cells of all graphs, and scratch space. Each array has one item per node."""

    node: ndarray  # by position
    position: ndarray  # by node
    cell: ndarray  # by node
    size: ndarray  # by cell
    key: ndarray  # by node: the sum of the labels of its links to the splitter cell
    is_pending: ndarray  # by cell: whether it is on the stack
    stack: ndarray  # the cells that have yet to serve as splitters
    touched: ndarray  # the nodes that have a link to the splitter
    sort_key: ndarray  # for each of those, ``cell << KEY_BITS | key``
    history: ndarray  # for each graph, its cells in order of creation
    trace: ndarray  # the trace at the creation of each of those


def allocate_partition(num_nodes: int) -> Partition:
    return Partition(*np.zeros((len(Partition._fields), num_nodes), np.int64))


@kernel
def refine_partition(
    links: CSR,
    partition: Partition,
    start: int,
    end: int,
    cell_count: int,
    choice: int,
    pattern_start: int,
) -> tuple[int, int, int]:
    """Refine the graph on nodes ``start`` to ``end`` until no cell splits another.

    ``links`` holds each arc from both endpoints, with a positive label. If
    ``cell_count`` is 0, start from one cell; otherwise individualize ``choice`` first.

    Return the cell count, the trace and the step count. The cell count is negated if
    the trace differs from that of the graph at ``pattern_start``.
    """
    zero: Any = np.int64(0)  # a literal would compile the helpers twice
    depth = touched_count = trace = steps = zero
    if cell_count == 0:
        for v in range(start, end):
            partition.node[v] = v
            partition.position[v] = v
            partition.cell[v] = start
        partition.size[start] = end - start
        partition.is_pending[start] = 1
        partition.stack[0] = start
        cell_count = 1
        depth = 1
        steps = end - start
    else:
        partition.key[choice] = 1
        partition.touched[0] = choice
        touched_count = 1
    is_match = True
    while True:
        for i in range(touched_count):
            v = partition.touched[i]
            partition.sort_key[i] = (
                partition.cell[v] << KEY_BITS | partition.key[v] % 2**KEY_BITS
            )
            partition.key[v] = 0
        _sort_pairs(partition.sort_key, partition.touched, touched_count)
        previous_count = cell_count
        cell_count, depth, trace = _split_cells(
            partition, start, touched_count, cell_count, depth, trace
        )
        for i in range(previous_count, cell_count):
            is_match &= partition.trace[start + i] == partition.trace[pattern_start + i]
        touched_count = 0
        if depth == 0:
            if not is_match:
                cell_count = -cell_count
            return cell_count, trace, steps
        depth -= 1
        splitter = partition.stack[depth]
        partition.is_pending[splitter] = 0
        for v in partition.node[
            splitter : splitter + partition.size[splitter] * is_match
        ]:
            steps += 1 + links.row_ptr[v + 1] - links.row_ptr[v]
            for link in range(links.row_ptr[v], links.row_ptr[v + 1]):
                u = links.col[link]
                if partition.key[u] == 0:
                    partition.touched[touched_count] = u
                    touched_count += 1
                partition.key[u] += links.value[link]


@helper
def _sort_pairs(key: ndarray, value: ndarray, count: int) -> None:
    """Heapsort: numba's own sorts allocate, and take seconds to compile."""
    for step in range(count + count // 2 - 1, 0, -1):
        hole = max(step - count, 0)
        size = min(step, count)
        last = hole if step >= count else size
        sifted_key = key[last]
        payload = value[last]
        key[last] = key[hole]
        value[last] = value[hole]
        while 2 * hole + 1 < size:
            child = 2 * hole + 1
            child += key[min(child + 1, size - 1)] > key[child]
            if key[child] <= sifted_key:
                break
            key[hole] = key[child]
            value[hole] = value[child]
            hole = child
        key[hole] = sifted_key
        value[hole] = payload


@helper(forceinline=True)
def _split_cells(
    partition: Partition,
    start: int,
    count: int,
    cell_count: int,
    depth: int,
    trace: int,
) -> tuple[int, int, int]:
    """Split cells by the keys of the ``count`` touched nodes, which are sorted."""
    while count > 0:
        cell = partition.sort_key[count - 1] >> KEY_BITS
        cell_end = run_end = cell + partition.size[cell]
        largest = cell
        previous_count = cell_count
        # Move the touched nodes to the cell's end, and split off each run of one key.
        while count > 0 and partition.sort_key[count - 1] >> KEY_BITS == cell:
            run_key = partition.sort_key[count - 1]
            run_start = run_end
            while count > 0 and partition.sort_key[count - 1] == run_key:
                count -= 1
                run_start -= 1
                v = partition.touched[count]
                displaced = partition.node[run_start]
                old_position = partition.position[v]
                partition.node[old_position] = displaced
                partition.position[displaced] = old_position
                partition.node[run_start] = v
                partition.position[v] = run_start
            trace = trace * HASH_MULTIPLIER + run_key - (cell << KEY_BITS)
            trace = trace * HASH_MULTIPLIER + run_start - start
            trace = trace * HASH_MULTIPLIER + cell_end - run_end
            trace ^= trace >> 29
            if run_start > cell:
                for v in partition.node[run_start:run_end]:
                    partition.cell[v] = run_start
                partition.size[run_start] = run_end - run_start
                partition.size[cell] = run_start - cell
                partition.history[start + cell_count] = run_start
                partition.trace[start + cell_count] = trace
                cell_count += 1
            run_end = run_start
        # Hopcroft's rule: the largest part is redundant as a splitter.
        for part in partition.history[start + previous_count : start + cell_count]:
            if (
                not partition.is_pending[cell]
                and partition.size[part] > partition.size[largest]
            ):
                largest = part
        for part in partition.history[start + previous_count : start + cell_count]:
            splitter = cell if part == largest else part
            partition.is_pending[splitter] = 1
            partition.stack[depth] = splitter
            depth += 1
    return cell_count, depth, trace


@kernel
def find_isomorphisms(
    links: CSR,
    arcs: CSR,
    rtol: float,
    partition: Partition,
    graph_ptr: ndarray,
    graphs: ndarray,
    max_steps: int,
    saved_state: ndarray,
    levels: ndarray,
    mapping: ndarray,
    is_isomorphic: ndarray,
) -> int:
    """Map ``graphs`` of equal node and arc counts onto the first, the pattern.

    ``mapping`` receives the pattern's node for each node of an isomorphic graph. The
    search pauses after about ``max_steps`` and returns its step count. It resumes from
    ``saved_state``, one record that is initially zero.
    """
    pattern_start = graph_ptr[graphs[0]]
    size = graph_ptr[graphs[0] + 1] - pattern_start
    state = saved_state[0]
    steps = 0
    while state.graph < len(graphs) and steps < max_steps:
        start = graph_ptr[graphs[state.graph]]
        end = start + size
        if state.cell_count == 0:
            state.cell = start
        cell_count, _, refinement_steps = refine_partition(
            links, partition, start, end, state.cell_count, state.choice, pattern_start
        )
        state.cell_count = abs(cell_count)
        steps += 1 + refinement_steps
        if 0 < cell_count < size:  # individualize a node of the first larger cell
            while partition.size[state.cell] == 1:
                state.cell += 1
            level = levels[state.depth]
            level.cell_count = cell_count
            level.cell = state.cell
            level.first_choice = state.choice = partition.node[state.cell]
            level.last_choice = -1
            state.depth += 1
            continue
        if cell_count == size:
            for k in range(size):
                mapping[partition.node[start + k]] = partition.node[pattern_start + k]
            steps += size + arcs.row_ptr[end] - arcs.row_ptr[start]
            is_isomorphic[state.graph] = _preserves_arcs(
                arcs, rtol, mapping, start, end, partition.touched
            )
        state.choice = -1
        while state.depth > 0 and state.choice < 0 and not is_isomorphic[state.graph]:
            level = levels[state.depth - 1]  # backtrack
            _undo_splits(partition, start, state.cell_count, level.cell_count)
            state.cell = level.cell
            state.cell_count = level.cell_count
            state.choice = level.last_choice = _find_next_choice(partition, level)
            steps += partition.size[level.cell]
            state.depth -= state.choice < 0
        if state.choice < 0:
            state.graph += 1
            state.cell_count = state.depth = 0
    return steps


@helper
def _undo_splits(
    partition: Partition, start: int, cell_count: int, target_count: int
) -> None:
    """Merge the newest cells back into the cells from which they were split."""
    for i in range(cell_count - 1, target_count - 1, -1):
        cell = partition.history[start + i]
        original = partition.cell[partition.node[cell - 1]]
        for v in partition.node[cell : cell + partition.size[cell]]:
            partition.cell[v] = original
        partition.size[original] += partition.size[cell]


@helper
def _find_next_choice(partition: Partition, level: np.record) -> int:
    """Return the lowest node of the level's cell that has not been tried, or -1."""
    choice = -1
    for v in partition.node[level.cell : level.cell + partition.size[level.cell]]:
        is_untried = v != level.first_choice and v > level.last_choice
        if is_untried and (choice < 0 or v < choice):
            choice = v
    return choice


@helper
def _preserves_arcs(
    arcs: CSR, rtol: float, mapping: ndarray, start: int, end: int, arc_to: ndarray
) -> bool:
    """Return whether each arc maps to one of equal weight: traces are only hashes."""
    row_ptr, target, weight = arcs
    for v in range(start, end):
        row_start = row_ptr[mapping[v]]
        row_end = row_ptr[mapping[v] + 1]
        for arc in range(row_start, row_end):
            arc_to[target[arc]] = arc
        for arc in range(row_ptr[v], row_ptr[v + 1]):
            image = arc_to[mapping[target[arc]]]
            if (
                not row_start <= image < row_end
                or target[image] != mapping[target[arc]]
            ):
                return False
            error = abs(weight[arc] - weight[image])
            if error > rtol * max(abs(weight[arc]), abs(weight[image])):
                return False
    return True
