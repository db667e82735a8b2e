"""Kernels that order the nodes of each component by their distance from its root.

The graph is in CSR form (``row_ptr``, ``target``). The outputs are the fields of
``factorization.search.ShortestPathDAG``.
"""

import heapq

import numpy as np
from numpy import ndarray

from torch_geometric_product._jit.compile import kernel
from torch_geometric_product._jit.simd import prefetch


@kernel
def pack_by_direction(
    source: ndarray, target: ndarray, length: ndarray | None, bits: int, out: ndarray
) -> bool:
    """Pack ascending arcs into ``out[0]``, and the rest reversed into ``out[1]``.

    Each row has capacity for half the arcs, plus one. Return ``False`` on overflow.
    """
    forward_count = backward_count = 0
    for arc in range(len(source)):
        u = source[arc]
        v = target[arc]
        key = np.int64(min(u, v)) << bits | max(u, v)
        if length is not None:
            key = key << (63 - 2 * bits) | length[arc]
        out[0, forward_count] = out[1, backward_count] = key
        forward_count += u < v
        backward_count += u > v
        if max(forward_count, backward_count) == out.shape[1]:
            return False
    return True


@kernel
def run_bfs(
    row_ptr: ndarray,
    target: ndarray,
    roots: ndarray,
    queue_end: int,
    order: ndarray,
    rank: ndarray,
    parent_ptr: ndarray,
    parent: ndarray,
) -> int:
    """Search from each root whose rank is -1, and return the number of ranked nodes.

    ``order`` is the queue, and ``queue_end`` the number of nodes already in it.
    """
    current = level_start = level_end = queue_end
    parent_count = parent_ptr[current]
    for root in roots:
        if rank[root] < 0:
            order[queue_end] = root
            rank[root] = queue_end
            queue_end += 1
        while current < queue_end:
            if current == level_end:
                level_start = current
                level_end = queue_end
            if current + 16 < queue_end:  # prefetch one indirection at each distance
                prefetch(row_ptr, order[current + 16])
                prefetch(target, row_ptr[order[current + 8]])
                upcoming_arc = row_ptr[order[current + 4]]
                for arc in range(upcoming_arc, min(upcoming_arc + 4, len(target))):
                    prefetch(rank, target[arc])
            node = order[current]
            for arc in range(row_ptr[node], row_ptr[node + 1]):
                neighbor = target[arc]
                if rank[neighbor] < 0:
                    order[queue_end] = neighbor
                    rank[neighbor] = queue_end
                    queue_end += 1
                parent[parent_count] = rank[neighbor]
                parent_count += rank[neighbor] < level_start
            current += 1
            parent_ptr[current] = parent_count
    return queue_end


@kernel(allocates=True)
def run_dijkstra(
    row_ptr: ndarray,
    target: ndarray,
    length: ndarray,
    roots: ndarray,
    bits: int,
    distance: ndarray,
    order: ndarray,
    rank: ndarray,
    parent_ptr: ndarray,
    parent: ndarray,
) -> None:
    """Search from one root in each component. ``distance`` holds an upper bound.

    A heap entry is ``distance << bits | node``.
    """
    ranked_count = parent_count = 0
    for root in roots:
        distance[root] = 0
        heap = [np.int64(root)]
        while len(heap) > 0:
            entry = heapq.heappop(heap)
            node_distance = entry >> bits
            node = entry & ((1 << bits) - 1)
            if node_distance > distance[node]:
                continue
            for arc in range(row_ptr[node], row_ptr[node + 1]):
                neighbor = target[arc]
                new_distance = node_distance + length[arc]
                if new_distance < distance[neighbor]:
                    distance[neighbor] = new_distance
                    heapq.heappush(heap, new_distance << bits | neighbor)
                    prefetch(target, row_ptr[neighbor])
                    prefetch(length, row_ptr[neighbor])
                elif distance[neighbor] == node_distance - length[arc]:
                    parent[parent_count] = rank[neighbor]
                    parent_count += 1
            order[ranked_count] = node
            rank[node] = ranked_count
            ranked_count += 1
            parent_ptr[ranked_count] = parent_count
