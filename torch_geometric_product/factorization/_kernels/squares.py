"""Kernels that find the squares of a graph, and label its edges with axes.

In a product, two adjacent edges of different axes span exactly one square (4-cycle),
which has no chord, and whose opposite edges have the same axis.
"""

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._jit.compile import helper, kernel
from torch_geometric_product.factorization._kernels.priority_queue import (
    ABSENT,
    get_first,
    set_priority,
)
from torch_geometric_product.factorization._kernels.records import build_record_dtype

MAX_DEGREE = 64  # longer adjacency lists are not enumerated, which bounds the time
MAX_SQUARES_PER_EDGE = 4  # on average, which bounds the memory
_FINAL = -(2**30)  # replaces the votes of an edge whose label is final
# The paths of two arcs to a node from the last source that reached it, and one of them.
WEDGE_DTYPE = build_record_dtype(
    source=np.int32, path_count=np.int32, first_arc=np.int32, second_arc=np.int32
)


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
def _is_diagonal(graph: CSR, rank: ndarray, u: int, v: int) -> bool:
    """Return whether two nodes are not adjacent, and share at most two neighbors."""
    if rank[u] > rank[v]:
        u, v = v, u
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
    Nishizeki's algorithm, so hubs do not take quadratic time. ``wedges`` holds zeros.
    """
    row_ptr, target, edge = graph
    count = 0
    for u in range(len(rank)):
        for is_counting in (True, False):
            for i in range(row_ptr[u], row_ptr[u + 1]):
                v = target[i]
                if rank[v] >= rank[u]:
                    continue
                for j in range(row_ptr[v], row_ptr[v + 1]):
                    w = target[j]
                    if rank[w] >= rank[u]:
                        continue
                    wedge = wedges[w]
                    if is_counting:
                        if wedge.source != u:
                            wedge.source = u
                            wedge.path_count = 0
                        wedge.path_count += 1
                        wedge.first_arc = i
                        wedge.second_arc = j
                    elif wedge.path_count == 2 and wedge.first_arc != i:
                        k = wedge.first_arc
                        cycle = edge[i], edge[j], edge[wedge.second_arc], edge[k]
                        fewest = MAX_SQUARES_PER_EDGE
                        for side in cycle:
                            fewest = min(fewest, square_count[side])
                        if (
                            fewest < MAX_SQUARES_PER_EDGE
                            and _is_diagonal(graph, rank, v, target[k])
                            and _is_diagonal(graph, rank, np.int32(u), w)
                        ):
                            for index, side in enumerate(cycle):
                                squares[count, index] = side
                                square_count[side] += 1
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
                first = second = -(2**30)
                for k in range(votes.shape[1]):
                    score = votes[other, k] + degree[u, k] + degree[v, k]
                    second = max(second, min(first, score))
                    if score > first:
                        label[other] = k
                        first = score
                priority = 2**30 - (first - second)
                if first - second < 5:
                    label[other] = -1
                    priority = ABSENT
                set_priority(queue, other, priority)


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
