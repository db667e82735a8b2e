"""Kernels that find the squares of a graph, and label its edges with axes.

In a product, two adjacent edges of different axes span exactly one square (4-cycle),
which has no chord, and whose opposite edges have the same axis.
"""

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._jit.compile import helper, kernel

MAX_DEGREE = 64  # longer adjacency lists are not enumerated, which bounds the time
MAX_SQUARES_PER_EDGE = 4  # on average, which bounds the memory
ABSENT = 2**35 - 1  # the priority of an item that is not in a queue
_ITEM_BITS = 28
_FINAL = -(2**30)  # replaces the votes of an edge whose label is final


def create_queue(item_count: int) -> ndarray:
    """Return an empty priority queue: a tournament tree with one leaf for each item."""
    return np.full(2 * item_count, ABSENT << _ITEM_BITS)


@helper
def set_priority(queue: ndarray, item: int, priority: int) -> None:
    index = len(queue) // 2 + item
    entry = np.int64(priority) << _ITEM_BITS | item
    while index and queue[index] != entry:
        queue[index] = entry
        entry = min(entry, queue[index ^ 1])
        index >>= 1


@helper
def get_priority(queue: ndarray, item: int) -> int:
    return queue[len(queue) // 2 + item] >> _ITEM_BITS


@helper
def get_first(queue: ndarray) -> tuple[int, int]:
    """Return the lowest priority value and its item."""
    return queue[1] >> _ITEM_BITS, queue[1] & ((1 << _ITEM_BITS) - 1)


@helper
def _has_edge(graph: CSR, u: int, v: int) -> bool:
    low = graph.row_ptr[u]
    high = graph.row_ptr[u + 1] - 1
    while low < high:
        middle = (low + high) // 2
        if graph.col[middle] < v:
            low = middle + 1
        else:
            high = middle
    return graph.col[low] == v


@helper
def _is_diagonal(graph: CSR, rank: ndarray, a: int, b: int) -> bool:
    """Return whether two nodes are not adjacent, and share at most two neighbors."""
    u, v = (a, b) if rank[a] < rank[b] else (b, a)
    start = graph.row_ptr[u]
    count = 0
    for arc in range(start, min(graph.row_ptr[u + 1], start + MAX_DEGREE // 2)):
        count += _has_edge(graph, v, graph.col[arc])
    return count <= 2 and not _has_edge(graph, u, v)


@kernel
def find_squares(
    graph: CSR,
    rank: ndarray,
    wedges: ndarray,
    square_count: ndarray,
    squares: ndarray,
) -> int:
    """Write the edges of each square in cyclic order, and return how many there are.

    A square is found from its node of the highest ``rank`` (by degree), as in Chiba and
    Nishizeki's algorithm, so hubs do not take quadratic time. ``wedges[w]`` holds the
    last node u that reached w by two arcs, the number of such paths, and their arcs.
    """
    row_ptr, target, edge = graph
    count = 0
    for u in range(len(rank)):
        for is_counting in (True, False):
            for i in range(row_ptr[u], row_ptr[u + 1]):
                v = target[i]
                for j in range(row_ptr[v], row_ptr[v + 1] if rank[v] < rank[u] else 0):
                    w = target[j]
                    if rank[w] >= rank[u]:
                        continue
                    if is_counting:
                        wedges[w, 1] = wedges[w, 1] + 1 if wedges[w, 0] == u else 1
                        wedges[w, 0] = u
                        wedges[w, 2] = i
                        wedges[w, 3] = j
                    elif wedges[w, 1] == 2 and wedges[w, 2] != i:
                        k = wedges[w, 2]
                        cycle = edge[i], edge[j], edge[wedges[w, 3]], edge[k]
                        fewest = MAX_SQUARES_PER_EDGE
                        for e in cycle:
                            fewest = min(fewest, square_count[e])
                        if (
                            fewest < MAX_SQUARES_PER_EDGE
                            and _is_diagonal(graph, rank, v, target[k])
                            and _is_diagonal(graph, rank, np.int32(u), w)
                        ):
                            for side in range(4):
                                squares[count, side] = cycle[side]
                                square_count[cycle[side]] += 1
                            count += 1
    return count


@kernel
def propagate_labels(
    endpoints: ndarray,
    sides: ndarray,
    side_ptr: ndarray,
    side_index: ndarray,
    seeds: ndarray,
    queue: ndarray,
    votes: ndarray,
    degree: ndarray,
    label: ndarray,
) -> None:
    """Extend ``label`` from the edges ``seeds``, by decreasing vote margin.

    A labeled edge gives 5 votes for its axis to the opposite edge of each square, 5
    votes against it to the adjacent edges, and 1 vote for it to all other incident
    edges. ``sides`` is the flattened list of squares, ``side_index`` groups its entries
    by edge, and ``degree[v, axis]`` counts the labeled edges at a node.
    """
    for edge in seeds:
        votes[edge, 0] = _FINAL
    for index in range(len(label)):
        if index < len(seeds):
            edge = seeds[index]
        else:
            priority, edge = get_first(queue)
            if priority == ABSENT:
                break
            set_priority(queue, edge, np.int64(ABSENT))
        axis = label[edge]
        votes[edge, 0] = _FINAL
        degree[endpoints[edge, 0], axis] += 1
        degree[endpoints[edge, 1], axis] += 1
        for entry in range(side_ptr[edge], side_ptr[edge + 1]):
            for step in range(1, 4):
                other = np.int64(sides[side_index[entry] ^ step])
                if votes[other, 0] == _FINAL:
                    continue
                votes[other, axis] += 5 if step == 2 else -6
                u = endpoints[other, 0]
                v = endpoints[other, 1]
                best = 0
                first = -(2**30)
                second = -(2**30)
                for k in range(votes.shape[1]):
                    score = votes[other, k] + degree[u, k] + degree[v, k]
                    if score > first:
                        best, first, second = k, score, first
                    else:
                        second = max(second, score)
                margin = first - second
                label[other] = best if margin >= 5 else -1
                set_priority(queue, other, 2**30 - margin if margin >= 5 else ABSENT)


@kernel
def add_degrees(endpoints: ndarray, edge_mask: ndarray, degree: ndarray) -> None:
    for edge in range(len(edge_mask)):
        degree[endpoints[edge, 0]] += edge_mask[edge]
        degree[endpoints[edge, 1]] += edge_mask[edge]


@kernel
def score_edges(
    endpoints: ndarray,
    squares: ndarray,
    is_member: ndarray,
    degree: ndarray,
    votes: ndarray,
    score: ndarray,
) -> None:
    """Write the scores that ``Squares._score_axis`` describes."""
    score[:] = 0  # at first, the number of members with which an edge spans a square
    for square in squares:
        for side in range(4):
            score[square[side]] += int(is_member[square[side ^ 1]])
            score[square[side]] += int(is_member[square[side ^ 3]])
    for edge in range(len(score)):
        total = 0.1 * is_member[edge]
        for node in endpoints[edge]:
            total += votes[degree[node] - int(is_member[edge])]
        score[edge] = total - 1.2 * score[edge]
