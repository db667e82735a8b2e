"""The kernel that merges the fragments into which missing edges cut a layer.

Along one axis, a *layer* is a set of nodes with equal coordinate, and a *fiber* is a
set of nodes whose other coordinates are equal. A layer meets each fiber at most once.
"""

import heapq
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph._kernels import find_root
from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._jit.compile import helper, kernel
from torch_geometric_product.factorization._kernels.squares import MAX_DEGREE

_MAX_ADJACENT = 4 * MAX_DEGREE  # longer sets of adjacent layers are not enumerated


class Layers(NamedTuple):
    """The state of the merges. ``adjacent`` also lists layers that are no longer roots.

    Nothing is removed from a set, since that can make numba's lookups loop forever.
    """

    parent: ndarray  # a union-find structure
    fibers: list[set[int]]
    adjacent: list[set[int]]
    pivot: ndarray  # the node with the most edges along the axis
    degree: ndarray  # of the pivot


@helper(allocates=True)
def _create_layers(
    graph: CSR, is_on_axis: ndarray, layer: ndarray, fiber: ndarray, parent: ndarray
) -> Layers:
    count = len(parent)
    fibers = [set(range(0)) for _ in range(count)]
    adjacent = [set(range(0)) for _ in range(count)]
    pivot = np.zeros(count, np.int64)
    degree = np.zeros(count, np.int64)
    recent = np.full((count, 2), -1)  # avoids most insertions into ``adjacent``
    for v, a in enumerate(layer):
        if a < 0:
            continue
        fibers[a].add(fiber[v])
        arc_count = 0
        for arc in range(graph.row_ptr[v], graph.row_ptr[v + 1]):
            b = layer[graph.col[arc]]
            if is_on_axis[graph.value[arc]] and b != a:
                arc_count += 1
                if b != recent[a, 0] and b != recent[a, 1]:
                    adjacent[a].add(b)
                    recent[a, 1] = recent[a, 0]
                    recent[a, 0] = b
        if arc_count > degree[a]:
            pivot[a] = v
            degree[a] = arc_count
    return Layers(parent, fibers, adjacent, pivot, degree)


@helper(allocates=True)
def _count_shared(a: set[int], b: set[int], limit: int) -> int:
    """Return the size of the intersection, or ``limit`` if that is lower."""
    if len(a) >= len(b):
        a, b = b, a
    count = 0
    for fiber in a:
        count += fiber in b
        if count >= limit:
            break
    return count


@helper(allocates=True)
def _can_merge(a: set[int], b: set[int]) -> bool:
    """Return whether two layers share at most the fibers that a few errors explain."""
    limit = 1 + min(len(a), len(b)) // 16
    return _count_shared(a, b, limit) < limit


@helper(allocates=True)
def _compute_merge_cost(
    layers: Layers, a: int, b: int, slack: int, max_cost: float
) -> float:
    """Return the missing edges that a merge implies, per edge to a common neighbor.

    Counting stops once the result exceeds ``max_cost``.
    """
    parent, fibers, adjacent, _, _ = layers
    size = min(len(fibers[a]), len(fibers[b]))
    few = adjacent[a]
    many = adjacent[b]
    if len(few) >= len(many):
        few, many = many, few
    common_count = 0.0
    if len(few) <= _MAX_ADJACENT:
        for c in few:
            common_count += parent[c] == c and c in many
    if len(many) > _MAX_ADJACENT:  # only one layer's missing edges are counted
        common_count /= 2
    edge_count = max(common_count, 1) * size
    missing_count = -slack
    for x, y in ((a, b), (b, a)):
        if len(adjacent[x]) > _MAX_ADJACENT:
            continue
        others = adjacent[y]
        own_fibers = fibers[y]
        for c in adjacent[x]:
            if parent[c] == c and c not in others:
                missing_count += _count_shared(fibers[c], own_fibers, 4 * size + slack)
                if missing_count > max_cost * edge_count:
                    return missing_count / edge_count
    return max(missing_count, 0) / edge_count


@helper(allocates=True)
def _merge_pair(layers: Layers, a: int, b: int) -> int:
    parent, fibers, adjacent, pivot, degree = layers
    if len(fibers[a]) > len(fibers[b]):
        a, b = b, a
    parent[a] = b
    if degree[a] > degree[b]:
        pivot[b] = pivot[a]
        degree[b] = degree[a]
    for fiber in fibers[a]:
        fibers[b].add(fiber)
    for c in adjacent[a]:
        if parent[c] == c and c != b:
            adjacent[c].add(b)
            adjacent[b].add(c)
    return b


@helper(allocates=True)
def _pack_size(fibers: list[set[int]], a: int) -> int:
    """Return a heap entry that puts large layers first."""
    return -(len(fibers[a]) << 32 | a)


@kernel(allocates=True)
def merge_layers(
    graph: CSR,
    is_on_axis: ndarray,
    layer: ndarray,
    fiber: ndarray,
    weak_edges: ndarray,
    min_size: int,
    parent: ndarray,
    is_duplicate: ndarray,
) -> None:
    """Write each layer's root to ``parent``, which holds the identity permutation.

    ``is_duplicate`` marks the roots that may still duplicate a larger layer.

    First, ``weak_edges`` merge layers that share no fiber. Then each layer of at least
    ``min_size`` nodes is a center. The neighbors of its pivot lie in distinct layers, a
    clique. Any other layer next to the center joins the member of the clique that
    shares no fiber with it and clearly fits best, or else extends the clique.
    """
    layers = _create_layers(graph, is_on_axis, layer, fiber, parent)
    _, fibers, adjacent, pivot, degree = layers
    for u, v in weak_edges:
        a = find_root(parent, layer[u])
        b = find_root(parent, layer[v])
        if a != b and b not in adjacent[a] and _can_merge(fibers[a], fibers[b]):
            _merge_pair(layers, a, b)
    centers = [_pack_size(fibers, a) for a in range(len(parent))]
    heapq.heapify(centers)
    clique = np.empty(MAX_DEGREE, np.int64)
    while centers and -centers[0] >> 32 >= min_size:
        entry = heapq.heappop(centers)
        center = -entry & 0xFFFFFFFF
        is_current = parent[center] == center and entry == _pack_size(fibers, center)
        if not is_current or not 0 < degree[center] <= MAX_DEGREE:
            continue
        v = pivot[center]
        count = 0
        for arc in range(graph.row_ptr[v], graph.row_ptr[v + 1]):
            if is_on_axis[graph.value[arc]] and layer[graph.col[arc]] != layer[v]:
                clique[count] = find_root(parent, layer[graph.col[arc]])
                count += 1
        others = [_pack_size(fibers, a) for a in adjacent[center] if parent[a] == a]
        heapq.heapify(others)
        while others:
            a = -heapq.heappop(others) & 0xFFFFFFFF
            if parent[a] != a or a in clique[:count]:
                continue
            best = -1
            first = second = np.inf
            # Along a path, fragments are short, and a few edges prove nothing.
            slack = 6 * (count <= 2)
            max_cost = 1.0 if count == 2 else 0.5
            for i, b in enumerate(clique[:count]):
                if _can_merge(fibers[a], fibers[b]):
                    is_duplicate[a if len(fibers[a]) < len(fibers[b]) else b] = True
                    # A cost above this limit is neither minimal nor a near tie.
                    limit = min(first, max_cost) + 0.2
                    cost = _compute_merge_cost(layers, a, b, slack, limit)
                    second = min(second, max(first, cost))
                    if cost < first:
                        best = i
                        first = cost
            if first > max_cost or (first > 0.5 and second < np.inf):
                clique[min(count, MAX_DEGREE - 1)] = a
                count = min(count + 1, MAX_DEGREE)
            elif second - first > 0.1 and (count > 1 or min_size == 1):
                root = clique[best] = _merge_pair(layers, a, clique[best])
                is_duplicate[root] = False
                heapq.heappush(centers, _pack_size(fibers, root))
    for a in range(len(parent)):
        parent[a] = find_root(parent, a)
