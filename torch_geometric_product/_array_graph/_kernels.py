"""Kernels that sort arcs, walk along them, and check product coordinates.

The terms are those of ``projection.Coordinatization``. Values are cast to int64 before
a shift, since NumPy does not promote them as numba does (``NUMBA_DISABLE_JIT=1``).
"""

import numpy as np
from numpy import ndarray

from torch_geometric_product._jit.compile import helper, kernel
from torch_geometric_product._jit.simd import prefetch


@kernel
def pack_indices(
    key: ndarray, low_bits: int, index_bits: int, bucket_end: ndarray, packed: ndarray
) -> None:
    """Bucket keys by their high bits, and pack each key's low bits with its index.

    ``bucket_end`` holds zeros, and receives the end offset of each bucket.
    """
    for value in key:
        bucket_end[(value >> low_bits) + 1] += 1
    for bucket in range(1, len(bucket_end)):
        bucket_end[bucket] += bucket_end[bucket - 1]
    for i in range(len(key)):
        bucket = key[i] >> low_bits
        packed[bucket_end[bucket]] = (key[i] - (bucket << low_bits)) << index_bits | i
        bucket_end[bucket] += 1


@kernel
def split_runs(
    key: ndarray, bits: int, high: ndarray, low: ndarray, ptr: ndarray
) -> int:
    """Write the offset and the two halves of each run of equal keys; count the runs."""
    run_count = 0
    previous = -1
    for i in range(len(key)):
        if key[i] != previous:
            previous = key[i]
            high[run_count] = previous >> bits
            low[run_count] = previous & ((1 << bits) - 1)
            ptr[run_count] = i
            run_count += 1
    ptr[run_count] = len(key)
    return run_count


@kernel
def fill_row_ptr(source: ndarray, row_ptr: ndarray) -> None:
    """Fill the zeros in ``row_ptr`` with the CSR offsets of a sorted ``source``."""
    for arc in range(len(source)):
        row_ptr[source[arc] + 1] = arc + 1
    for node in range(1, len(row_ptr)):
        if row_ptr[node] == 0:
            row_ptr[node] = row_ptr[node - 1]


@helper
def find_root(union_find_parent: ndarray, member: int) -> int:
    """Return the lowest member of a union-find set, with path halving."""
    while union_find_parent[member] != member:
        union_find_parent[member] = union_find_parent[union_find_parent[member]]
        member = union_find_parent[member]
    return member


@helper
def merge_sets(union_find_parent: ndarray, a: int, b: int) -> None:
    a = find_root(union_find_parent, a)
    b = find_root(union_find_parent, b)
    union_find_parent[max(a, b)] = min(a, b)


@kernel
def replace_with_roots(union_find_parent: ndarray, members: ndarray) -> None:
    """Overwrite each of ``members`` with the lowest member of its set."""
    for i in range(len(members)):
        members[i] = find_root(union_find_parent, members[i])


@kernel
def merge_set_pairs(union_find_parent: ndarray, a: ndarray, b: ndarray) -> None:
    for i in range(len(a)):
        merge_sets(union_find_parent, a[i], b[i])


@kernel
def renumber_factor_nodes(
    factor_node: ndarray, factor_index: ndarray, next_id: ndarray, new_id: ndarray
) -> None:
    """Renumber the nodes of each factor by first occurrence, in place.

    ``next_id`` holds the lowest node of each factor, and ``new_id`` holds -1.
    """
    for v in range(len(factor_node)):
        for axis in range(factor_node.shape[1]):
            prefetch(new_id, factor_node[min(v + 32, len(factor_node) - 1), axis])
            old_id = factor_node[v, axis]
            if new_id[old_id] < 0:
                new_id[old_id] = next_id[factor_index[old_id]]
                next_id[factor_index[old_id]] += 1
            factor_node[v, axis] = new_id[old_id]


@kernel
def compute_flat_indices(
    factor_node: ndarray,
    factor_index: ndarray,
    factor_ptr: ndarray,
    stride: ndarray,
    component_offset: ndarray,
    flat_index: ndarray,
    is_used: ndarray,
) -> bool:
    """Write each node's ``flat_index``, and return whether it is a permutation.

    ``component_offset`` holds, for each factor, the lowest flat index of its component.
    """
    base = 0  # the first factor of the current component
    for v in range(len(factor_node)):
        if not factor_ptr[base] <= factor_node[v, 0] < factor_ptr[base + 1]:
            base = factor_index[factor_node[v, 0]]
        index = component_offset[base]
        for axis in range(factor_node.shape[1]):
            factor = base + axis
            index += (factor_node[v, axis] - factor_ptr[factor]) * stride[factor]
        flat_index[v] = index
    for index in flat_index:
        if not 0 <= index < len(is_used) or is_used[index]:
            return False
        is_used[index] = True
    return True


@kernel
def project_arcs(
    source: ndarray,
    target: ndarray,
    factor_node: ndarray,
    flat_index: ndarray,
    factor_index: ndarray,
    factor_ptr: ndarray,
    stride: ndarray,
    color: ndarray,
    union_find_parent: ndarray,
    bits: int,
    projected_arc: ndarray,
) -> bool:
    """Write each arc's projection onto its factor, as ``source << bits | target``.

    Return whether every arc changes exactly one coordinate. If an arc changes several,
    merge the colors of those axes. For a valid arc, the only random memory access is
    the target's flat index.
    """
    is_axis_aligned = True
    axis_count = factor_node.shape[1]
    base = 0  # the first factor of the current component
    for arc in range(len(source)):
        prefetch(flat_index, target[min(arc + 32, len(source) - 1)])
        u = source[arc]
        v = target[arc]
        if not factor_ptr[base] <= factor_node[u, 0] < factor_ptr[base + 1]:
            base = factor_index[factor_node[u, 0]]
        difference = flat_index[v] - flat_index[u]
        factor = base  # becomes the last factor whose stride is at most the difference
        for axis in range(1, axis_count):
            factor += stride[base + axis] <= abs(difference)
        steps = np.int64(difference / stride[factor])
        node = np.int64(factor_node[u, factor - base])
        projected_arc[arc] = node << bits | (node + steps)
        is_in_factor = factor_ptr[factor] <= node + steps < factor_ptr[factor + 1]
        if not is_in_factor or steps * stride[factor] != difference:
            is_axis_aligned = False
            first = -1
            for axis in range(axis_count):
                if factor_node[u, axis] != factor_node[v, axis]:
                    if first < 0:
                        first = base + axis
                    merge_sets(union_find_parent, color[base + axis], color[first])
    return is_axis_aligned


@kernel
def walk_chain(
    source: ndarray, target: ndarray, neighbors: ndarray, rank: ndarray
) -> bool:
    """Rank the nodes along a path or a cycle; return ``False`` for any other graph.

    ``neighbors``, of shape ``[N, 2]``, and ``rank`` hold -1.
    """
    for arc in range(len(source)):
        for u, v in ((source[arc], target[arc]), (target[arc], source[arc])):
            slot = int(neighbors[u, 0] >= 0 and neighbors[u, 0] != v)
            if neighbors[u, slot] >= 0 and neighbors[u, slot] != v:
                return False
            neighbors[u, slot] = v
    node = 0
    previous = max(neighbors[0, 0], neighbors[0, 1])
    for v in range(len(rank)):
        if neighbors[v, 1] < 0:  # the lowest end of a path
            node = v
            previous = -1
            break
    for index in range(len(rank)):
        if node < 0 or rank[node] >= 0:
            return False
        rank[node] = index
        successor = neighbors[node, 0] + neighbors[node, 1] - previous
        previous = node
        node = successor
    return True
