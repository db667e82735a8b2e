"""The kernel that extends an embedding in a product, one node at a time.

A *cell* is a tuple of factor nodes, one for each axis. A *move* gives a node the cell
of an assigned neighbor, its *source*, with one factor node replaced. If no such cell is
free, the factor gets a new node. The most certain class of moves runs first:

1. ``FORCED``: sources along two axes determine the cell.
2. ``LABELED``: the axis of the edge to the source is known, and one cell fits best.
3. ``UNLABELED``: one cell along any axis fits best.
4. ``SEARCHED``: the same, after a search excludes cells that the next nodes do not fit.
5. ``AT_LEAF``: one cell fits best, but a new neighbor of a factor's leaf fits as well.
6. ``TIED``: several cells fit about equally well.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._jit.compile import helper, kernel
from torch_geometric_product.factorization._kernels.priority_queue import (
    ABSENT,
    get_first,
    get_priority,
    set_priority,
)
from torch_geometric_product.factorization._kernels.records import build_record_dtype
from torch_geometric_product.factorization._kernels.squares import MAX_DEGREE

FORCED, LABELED, UNLABELED, SEARCHED, AT_LEAF, TIED = (i << 32 for i in range(6))
MAX_SOURCES = 16  # that score a cell; the first four propose cells
MAX_SEARCH_NODES = 32
MAX_SEARCH_STEPS = 3000
MIN_MARGIN = 0.75  # between the two best scores, where an edge scores 1

NODE_DTYPE = build_record_dtype(
    hash=np.int64,
    source_count=np.int32,
    axes=np.int16,  # the bit set of the labels of the edges to sources
    is_stalled=np.bool_,
)
FACTOR_NODE_DTYPE = build_record_dtype(
    hash=np.int64,
    degree=np.int32,
    last_arc=np.int32,
    pivot=np.int32,  # the source of the move that created its newest neighbor
    is_used=np.bool_,
)
FACTOR_ARC_DTYPE = build_record_dtype(target=np.int32, previous=np.int32)
SOURCE_DTYPE = build_record_dtype(node=np.int32, label=np.int32)
MOVE_DTYPE = build_record_dtype(
    hash=np.int64,
    source=np.int32,
    axis=np.int32,
    factor_node=np.int32,
    axes=np.int32,  # the bit set of the axes of the edges that score
    score=np.int32,
    known_count=np.int32,  # of edges to sources that copy a factor edge
)
FRAME_DTYPE = build_record_dtype(
    node=np.int32, source=np.int32, axis=np.int32, arc=np.int32
)


class Embedding(NamedTuple):
    """A partial embedding. A cell or an edge hashes as the XOR of its factor nodes."""

    cell: ndarray  # [N, p], whose first column is -1 for an unassigned node
    nodes: ndarray
    factor_nodes: ndarray  # of all axes
    factor_arcs: ndarray  # a linked list for each factor node; index 0 ends a list
    counts: ndarray  # of factor nodes and of factor arcs
    cell_table: ndarray  # hash sets with linear probing
    edge_table: ndarray
    queue: ndarray
    sources: ndarray  # scratch arrays
    candidates: ndarray
    stack: ndarray


@helper(inline="always")
def _get_degree(graph: CSR, v: int) -> int:
    return graph.row_ptr[v + 1] - graph.row_ptr[v]


@helper(inline="always")
def _get_neighbors(graph: CSR, v: int) -> ndarray:
    return graph.col[graph.row_ptr[v] : graph.row_ptr[v + 1]]


@helper
def _find_slot(table: ndarray, key: int) -> int:
    slot = key & (len(table) - 1)
    while table[slot] != 0 and table[slot] != key:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@helper
def _contains(table: ndarray, key: int) -> bool:
    return table[_find_slot(table, key)] != 0


@helper
def _hash_pair(factor_nodes: ndarray, a: int, b: int) -> int:
    return factor_nodes[a].hash ^ factor_nodes[b].hash


@helper(forceinline=True)
def _hash_cell(state: Embedding, v: int) -> int:
    key = 0
    for a in state.cell[v]:
        key ^= state.factor_nodes[a].hash
    return key


@helper
def _add_factor_edge(state: Embedding, a: int, b: int) -> None:
    key = _hash_pair(state.factor_nodes, a, b)
    if not _contains(state.edge_table, key):
        state.edge_table[_find_slot(state.edge_table, key)] = key
        for source, target in ((a, b), (b, a)):
            record = state.factor_nodes[source]
            state.counts[1] += 1
            arc = state.factor_arcs[state.counts[1]]
            arc.target = target
            arc.previous = record.last_arc
            record.last_arc = state.counts[1]
            record.degree += 1


@helper
def _find_edge_axis(cell: ndarray, u: int, v: int) -> int:
    """Return the only axis along which two cells differ, or -1."""
    axis = -1
    for k in range(cell.shape[1]):
        if cell[u, k] != cell[v, k]:
            if axis >= 0:
                return -1
            axis = k
    return axis


@helper
def _write_cell(cell: ndarray, v: int, source: int, axis: int, b: int) -> None:
    for k in range(cell.shape[1]):
        cell[v, k] = cell[source, k]
    cell[v, axis] = b


@helper(forceinline=True)
def _occupy_cell(state: Embedding, v: int) -> None:
    key = state.nodes[v].hash = _hash_cell(state, v)
    state.cell_table[_find_slot(state.cell_table, key)] = key


@helper
def _release_cell(state: Embedding, v: int) -> None:
    """Undo the last :func:`_occupy_cell`."""
    state.cell_table[_find_slot(state.cell_table, state.nodes[v].hash)] = 0
    state.cell[v, 0] = -1


@helper(forceinline=True)
def _count_adjacent_cells(state: Embedding, v: int, key: int) -> tuple[int, int]:
    """Return how many cells next to that of v are occupied, and how many exist."""
    occupied_count = degree = 0
    for a in state.cell[v]:
        degree += state.factor_nodes[a].degree
        arc = state.factor_nodes[a].last_arc
        while arc and state.factor_nodes[a].degree <= MAX_DEGREE:
            b = state.factor_arcs[arc].target
            other = key ^ _hash_pair(state.factor_nodes, a, b)
            occupied_count += _contains(state.cell_table, other)
            arc = state.factor_arcs[arc].previous
    return occupied_count, degree


@helper
def _is_consistent(graph: CSR, state: Embedding, v: int, is_induced: bool) -> bool:
    """Return whether the cell of v is free, and next to that of each source."""
    key = _hash_cell(state, v)
    source_count = 0
    for u in _get_neighbors(graph, v):
        if state.cell[u, 0] >= 0:
            source_count += 1
            if not _contains(state.edge_table, key ^ state.nodes[u].hash):
                return False
    return not _contains(state.cell_table, key) and not (
        is_induced and _count_adjacent_cells(state, v, key)[0] > source_count
    )


@helper
def _list_nearest_nodes(graph: CSR, cell: ndarray, v: int, stack: ndarray) -> int:
    """Write a frame for v and each unassigned node near it, in breadth-first order."""
    stack[0].node = v
    head = 0
    size = 1
    while head < size < len(stack):
        u = stack[head].node
        head += 1
        for w in _get_neighbors(graph, u):
            if size == len(stack) or cell[w, 0] >= 0:
                continue
            is_new = True
            for i in range(size):
                is_new &= stack[i].node != w
            if is_new and _get_degree(graph, w) <= MAX_SOURCES:
                frame = stack[size]
                size += 1
                frame.node = w
                frame.source = u
                frame.axis = -1
                frame.arc = 0
    return size


@helper
def _is_extendable(graph: CSR, state: Embedding, v: int, is_induced: bool) -> bool:
    """Return whether the unassigned nodes nearest to v have cells that fit all edges.

    This is a backtracking search, which answers ``True`` at its step limit.
    """
    cell = state.cell
    stack = state.stack
    size = _list_nearest_nodes(graph, cell, v, stack)
    _occupy_cell(state, v)
    depth = 1
    for _ in range(MAX_SEARCH_STEPS):
        if not 0 < depth < size:
            break
        frame = stack[depth]
        w = frame.node
        u = frame.source
        arc = frame.arc
        if arc:
            _write_cell(cell, w, u, frame.axis, state.factor_arcs[arc].target)
            frame.arc = state.factor_arcs[arc].previous
            if _is_consistent(graph, state, w, is_induced):
                _occupy_cell(state, w)
                depth += 1
            else:
                cell[w, 0] = -1
        elif frame.axis + 1 < cell.shape[1]:
            frame.axis += 1
            frame.arc = state.factor_nodes[cell[u, frame.axis]].last_arc
        else:
            frame.axis = -1
            depth -= 1
            _release_cell(state, stack[depth].node)
    for i in range(depth - 1, -1, -1):
        _release_cell(state, stack[i].node)
    return depth > 0


@helper(forceinline=True)
def _list_sources(graph: CSR, label: ndarray, state: Embedding, v: int) -> int:
    """List and count the assigned neighbors of v, those of labeled edges first."""
    count = 0
    for is_labeled in (True, False):
        for arc in range(graph.row_ptr[v], graph.row_ptr[v + 1]):
            u = graph.col[arc]
            k = label[graph.value[arc]]
            if (k >= 0) == is_labeled and state.cell[u, 0] >= 0 and count < MAX_SOURCES:
                state.sources[count].node = u
                state.sources[count].label = k
                count += 1
    return count


@helper(forceinline=True)
def _propose_cell(
    state: Embedding, sources: ndarray, v: int, u: int, axis: int, b: int, count: int
) -> bool:
    """Write candidate ``count``, u's cell with factor node b, if it is free and new.

    An edge to a source scores 1 if it copies a factor edge, and 1 if it fits its label.
    """
    cell = state.cell
    candidate = state.candidates[count]
    key = state.nodes[u].hash ^ _hash_pair(state.factor_nodes, cell[u, axis], b)
    if _contains(state.cell_table, key):
        return False
    for index in range(count):
        if state.candidates[index].hash == key:
            return False
    candidate.hash = key
    candidate.source = u
    candidate.axis = axis
    candidate.factor_node = b
    candidate.score = candidate.axes = candidate.known_count = 0
    _write_cell(cell, v, u, candidate.axis, b)
    for source in sources:
        k = _find_edge_axis(cell, source.node, v)
        if k >= 0:
            edge_key = key ^ state.nodes[source.node].hash
            is_known = np.int64(_contains(state.edge_table, edge_key))
            candidate.known_count += is_known
            candidate.score += is_known + (source.label == k)
            candidate.axes |= (is_known | (source.label == k)) << k
    cell[v, 0] = -1
    return True


@helper
def _has_several_bits(bits: int) -> bool:
    return bits & (bits - 1) != 0


@helper
def _continues_line(graph: CSR, cell: ndarray, move: np.record) -> bool:
    """Return whether the source of a move has a neighbor along the move's axis."""
    for u in _get_neighbors(graph, move.source)[:MAX_DEGREE]:
        if cell[u, 0] >= 0 and _find_edge_axis(cell, u, move.source) == move.axis:
            return True
    return False


@helper(forceinline=True)
def _rank_candidates(
    graph: CSR,
    state: Embedding,
    v: int,
    count: int,
    is_induced: bool,
    searches: bool,
) -> tuple[int, float]:
    """Return the best candidate, and the margin of its score."""
    if count == 1:
        return 0, np.inf
    best = 0
    first = second = -np.inf
    degree = _get_degree(graph, v)
    missing_cost = 1.0 if is_induced else 0.15
    for index in range(count):
        move = state.candidates[index]
        if move.score <= first - 1:
            continue
        _write_cell(state.cell, v, move.source, move.axis, move.factor_node)
        occupied_count, cell_degree = _count_adjacent_cells(state, v, move.hash)
        missing_count = max(occupied_count - move.known_count, 0)
        score = move.score - missing_cost * missing_count
        score -= 0.05 * min(abs(degree - cell_degree), 4)
        if searches and count <= MAX_SOURCES and degree <= MAX_SOURCES:
            score -= not _is_extendable(graph, state, v, is_induced)  # unassigns v
            # Among equal fits, prefer an existing layer, and then a straight line.
            score += 0.02 * state.factor_nodes[move.factor_node].is_used
            score += 0.01 * _continues_line(graph, state.cell, move)
        second = max(second, min(first, score))
        if score > first:
            best = index
            first = score
    state.cell[v, 0] = -1
    return best, first - second


@helper(forceinline=True)
def _choose_move(
    graph: CSR,
    label: ndarray,
    state: Embedding,
    v: int,
    is_induced: bool,
    searches: bool,
) -> tuple[int, int]:
    """Return the priority of the best move for v, and the index of its candidate."""
    cell = state.cell
    sources = state.sources[: _list_sources(graph, label, state, v)]
    pivot = sources[0].node
    pivot_axis = np.int64(sources[0].label)
    is_labeled = pivot_axis >= 0
    has_hub = False
    count = np.int64(0)
    leaf_axes = 0
    for source in sources[:4]:
        u = source.node
        for k in range(cell.shape[1]):
            if is_labeled and source.label != k:
                continue
            factor_node = state.factor_nodes[cell[u, k]]
            if factor_node.degree < 2 and not is_labeled:
                leaf_axes |= 1 << k
                pivot = u
                pivot_axis = np.int64(k)
            is_hub = factor_node.degree > MAX_DEGREE
            arc = factor_node.last_arc
            has_hub |= is_hub and factor_node.pivot != u
            while arc and not is_hub:
                b = state.factor_arcs[arc].target
                arc = state.factor_arcs[arc].previous
                count += _propose_cell(state, sources, v, u, k, b, count)
            if not is_labeled or u != pivot:
                continue
            for other in sources:
                b = cell[other.node, k]
                if _propose_cell(state, sources, v, u, k, b, count):
                    count += _has_several_bits(state.candidates[count].axes)
    priority = _estimate_priority(cell, pivot, np.int64(sources[0].label))
    if count == 0:
        if pivot_axis < 0 or _has_several_bits(state.nodes[v].axes):
            return ABSENT, 0
        _propose_cell(state, sources, v, pivot, pivot_axis, state.counts[0], count)
        if has_hub or _has_several_bits(leaf_axes):
            return TIED + 100, 0  # the least certain tie
        return priority, 0
    best, margin = _rank_candidates(graph, state, v, count, is_induced, searches)
    if margin < MIN_MARGIN and searches:
        return TIED + int(100 * (1 - margin)), best
    if margin < MIN_MARGIN:
        return SEARCHED, best
    if _has_several_bits(state.candidates[best].axes):
        return FORCED if is_labeled else UNLABELED, best
    if has_hub:
        return TIED, best
    if leaf_axes and state.candidates[best].score < 2:
        return AT_LEAF, best
    return priority + 1, best


@helper
def _estimate_priority(cell: ndarray, source: int, label: int) -> int:
    """Older factor nodes go first, and get all their new neighbors before others."""
    if label < 0:
        return UNLABELED
    return LABELED + 2 * int(cell[source, label])


@helper(forceinline=True)
def _lower_priority(queue: ndarray, v: int, priority: int) -> None:
    if priority < get_priority(queue, np.int64(v)):
        set_priority(queue, np.int64(v), priority)


@helper
def _commit_cell(graph: CSR, label: ndarray, state: Embedding, u: int) -> None:
    """Occupy the cell of u, and queue its neighbors with lower bounds of priority."""
    _occupy_cell(state, u)
    for a in state.cell[u]:
        state.factor_nodes[a].is_used = True
    for arc in range(graph.row_ptr[u], graph.row_ptr[u + 1]):
        v = graph.col[arc]
        k = label[graph.value[arc]]
        if state.cell[v, 0] >= 0:
            continue
        node = state.nodes[v]
        node.source_count += 1
        if k >= 0:
            node.axes |= 1 << k
        count = node.source_count
        if count <= MAX_SOURCES or not _has_several_bits(count):  # linear time for hubs
            priority = _estimate_priority(state.cell, u, np.int64(k))
            if _has_several_bits(node.axes) or count == 2:
                priority = FORCED
            _lower_priority(state.queue, v, priority)


@kernel
def grow_embedding(
    graph: CSR,
    label: ndarray,
    state: Embedding,
    factor_edges: ndarray,
    is_induced: bool,
    resolves_ties: bool,
    min_certain_count: int,
    is_tied: ndarray,
) -> bool:
    """Assign a cell to each node that a sequence of moves reaches.

    ``is_induced`` means that hardly any edge is missing between nodes, so a missing
    edge excludes a cell. ``is_tied`` receives the nodes from the first tie on.

    If ``min_certain_count`` is positive, the moves before the first tie must be that
    many, and must fit every edge. Return ``False`` as soon as they do not.
    """
    row_ptr, target, edge = graph
    cell = state.cell
    nodes = state.nodes
    queue = state.queue
    for a, b in factor_edges:
        _add_factor_edge(state, a, b)
    for index in range(len(cell)):
        if cell[index, 0] >= 0:
            _commit_cell(graph, label, state, np.int32(index))
    has_tied = False
    move_count = 0
    while get_first(queue)[0] < (ABSENT if resolves_ties else AT_LEAF):
        bound, item = get_first(queue)
        v = np.int32(item)
        searches = bound >= SEARCHED
        priority, best = _choose_move(graph, label, state, v, is_induced, searches)
        set_priority(queue, item, np.int64(ABSENT))
        nodes[v].is_stalled = priority >= SEARCHED
        is_strict = min_certain_count > 0 and not has_tied
        if is_strict and priority == ABSENT:
            return False
        if priority > bound:
            set_priority(queue, item, priority)
            continue
        has_tied |= priority >= TIED
        is_tied[v] = has_tied
        nodes[v].is_stalled = False
        move = state.candidates[best]
        _write_cell(cell, v, move.source, move.axis, move.factor_node)
        if is_strict and not _is_consistent(graph, state, v, is_induced):
            return False
        if has_tied and move_count < min_certain_count:
            return False
        move_count += 1
        _commit_cell(graph, label, state, v)
        if move.factor_node == state.counts[0]:
            a = cell[move.source, move.axis]
            state.counts[0] += 1
            state.factor_nodes[a].pivot = move.source
            _add_factor_edge(state, a, move.factor_node)
        for arc in range(row_ptr[v], row_ptr[v + 1]):
            u = target[arc]
            k = label[edge[arc]]
            if cell[u, 0] >= 0 and k >= 0 and k == _find_edge_axis(cell, u, v):
                _add_factor_edge(state, cell[u, k], cell[v, k])
            # The other neighbors of u may now have one candidate fewer.
            for w in _get_neighbors(graph, u)[:MAX_DEGREE]:
                if nodes[w].is_stalled and _get_degree(graph, w) <= MAX_DEGREE:
                    _lower_priority(queue, w, np.int64(FORCED))
    return move_count >= min_certain_count
