"""Kernels that parse and checksum a stored basis."""

import numpy as np
from numpy import ndarray

from torch_geometric_product._jit.compile import helper, kernel


@kernel
def hash_graphs(
    graph: tuple[ndarray, ndarray],
    frequency: ndarray,
    level: ndarray,
    ptr: ndarray,
    out: ndarray,
) -> None:
    """Write a sum of hashes for each graph of a batch, whose nodes start at ``ptr``.

    ``graph`` is the pairs, in increasing order of u, and their weights. The weights and
    the frequencies are the bits of float32 numbers.
    """
    pairs, weight = graph
    e = 0
    for g in range(out.size):
        total = np.uint64(0)
        origin = ptr[g]
        for i in range(origin, ptr[g + 1]):
            total += _hash_triple(i - origin, ~np.int64(level[i]), frequency[i])
        while e < weight.size and pairs[e, 0] < ptr[g + 1]:
            if weight[e] != 0:
                u = pairs[e, 0] - origin
                v = pairs[e, 1] - origin
                total += _hash_triple(u, v, weight[e])
            e += 1
        out[g] = total >> np.uint64(1)


@helper
def _hash_triple(a: int, b: int, c: int) -> np.uint64:
    return _mix_bits(_mix_bits(_mix_bits(np.uint64(a)) + np.uint64(b)) + np.uint64(c))


@helper
def _mix_bits(z: np.uint64) -> np.uint64:
    """Apply one step of SplitMix64."""
    z += np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


type EntryArrays = tuple[ndarray, ndarray, ndarray]


@kernel
def find_blocks(
    entries: EntryArrays,
    bounds: ndarray,
    last_stage: ndarray,
    out: tuple[ndarray, ndarray, ndarray],
) -> int:
    """Return the number of blocks, or -1 if the entries are invalid.

    ``entries`` is ``(row, col, stage)``. Graph g has the nodes and entries from
    ``bounds[:, g]`` to ``bounds[:, g + 1]``. ``last_stage`` starts as -1.
    ``out`` is ``(weight_ptr, node, node_ptr)``, each longer than the entries.
    """
    row, col, stage = entries
    weight_ptr, node, node_ptr = out
    count = e = weight_ptr[0] = node_ptr[0] = 0
    for g in range(bounds.shape[1] - 1):
        first_node = bounds[0, g]
        end_node = bounds[0, g + 1]
        end = bounds[1, g + 1]
        while e < end:
            m = 1
            while e + m < end and row[e + m] == row[e] and stage[e + m] == stage[e]:
                m += 1
            if m * m > end - e or not _is_block(entries, e, m):
                return -1
            for d in range(m):
                i = col[e + d]
                if not first_node <= i < end_node or last_stage[i] >= stage[e]:
                    return -1
                node[node_ptr[count] + d] = i
                last_stage[i] = stage[e]
            e += m * m
            count += 1
            weight_ptr[count] = e
            node_ptr[count] = node_ptr[count - 1] + m
    return count


@helper(forceinline=True)
def _is_block(entries: EntryArrays, e: int, m: int) -> bool:
    """Return whether m² entries fill a square in one stage."""
    span = slice(e, e + m * m)
    row = entries[0][span]
    col = entries[1][span]
    stage = entries[2][span]
    if m == 2:  # most blocks, for which the vectorized loops take long to start
        return (
            row[0] == row[1] == col[0] == col[2]
            and row[2] == row[3] == col[1] == col[3]
            and stage[0] == stage[1] == stage[2] == stage[3]
        )
    has_mismatch = False
    for k in range(m * m):
        has_mismatch |= stage[k] != stage[0]
    for a in range(m):
        rows = row[a * m :]
        cols = col[a * m :]
        for b in range(m):
            has_mismatch |= (rows[b] != col[a]) | (cols[b] != col[b])
    return not has_mismatch


@kernel
def hash_entries(
    col: ndarray, stage: ndarray, weight: ndarray, bounds: ndarray, out: ndarray
) -> None:
    """Write for each graph a sum that changes with any one of its entries.

    The weights are the bits of float32 numbers. Rows follow from the columns.
    """
    for g in range(out.size):
        span = slice(bounds[1, g], bounds[1, g + 1])
        origin = bounds[0, g]
        cols = col[span]
        stages = stage[span]
        bits = weight[span]
        total = 0
        for e in range(cols.size):
            key = (np.int64(stages[e]) << 24) + cols[e] - origin
            total += (2 * e + 1) * ((key << 24) + bits[e])
        out[g] = total & (2**63 - 1)
