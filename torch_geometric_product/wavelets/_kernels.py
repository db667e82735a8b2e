"""Kernels that parse and checksum a stored basis."""

import numpy as np
from numpy import ndarray

from torch_geometric_product._jit import simd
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
    out: tuple[ndarray, ndarray, ndarray, ndarray],
) -> int:
    """Return the number of blocks, or -1 if the entries are invalid.

    ``entries`` is ``(row, col, stage)``. Graph g has the nodes and entries from
    ``bounds[:, g]`` to ``bounds[:, g + 1]``. ``last_stage`` starts as -1. ``out`` is
    ``(weight_ptr, node, node_ptr, stage)``, with capacity for one block per entry.
    """
    _, col, stage = entries
    weight_ptr, node, node_ptr, block_stage = out
    weight_ptr[0] = node_ptr[0] = 0
    e = 0
    count = node_count = np.uint64(0)  # an unsigned index needs no test of its sign
    one = np.uint64(1)
    for g in range(bounds.shape[1] - 1):
        first_node = bounds[0, g]
        end_node = bounds[0, g + 1]
        end = bounds[1, g + 1]
        while e < end:
            m = 2 if _is_pair(entries, e, end) else _measure_block(entries, e, end)
            if m == 0:
                return -1
            s = simd.at(stage, e)
            for d in range(m):
                i = simd.at(col, e + d)
                if not first_node <= i < end_node or simd.at(last_stage, i) >= s:
                    return -1
                last_stage[np.uint64(i)] = s
                node[node_count] = i
                node_count += one
            e += m * m
            block_stage[count] = s
            count += one
            weight_ptr[count] = e
            node_ptr[count] = node_count
    return np.int64(count)  # type: ignore[return-value]


@helper(forceinline=True)
def _is_pair(entries: EntryArrays, e: int, end: int) -> bool:
    """Return whether a 2 × 2 block, like most, starts at entry e."""
    row, col, stage = entries
    if e + 4 > end:
        return False
    u = simd.at(col, e)
    v = simd.at(col, e + 1)
    s = simd.at(stage, e)
    mismatch = (simd.at(row, e) ^ u) | (simd.at(row, e + 1) ^ u)
    mismatch |= (simd.at(row, e + 2) ^ v) | (simd.at(row, e + 3) ^ v)
    mismatch |= (simd.at(col, e + 2) ^ u) | (simd.at(col, e + 3) ^ v)
    for k in range(1, 4):
        mismatch |= simd.at(stage, e + k) ^ s
    return mismatch == 0


@helper
def _measure_block(entries: EntryArrays, e: int, end: int) -> int:
    """Return the size of the square block that starts at entry e, or 0 if none does."""
    row = entries[0][e:end]
    col = entries[1][e:end]
    stage = entries[2][e:end]
    m = 1
    while m < len(row) and row[m] == row[0] and stage[m] == stage[0]:
        m += 1
    if m * m > len(row):
        return 0
    has_mismatch = False
    for k in range(m * m):
        has_mismatch |= stage[k] != stage[0]
    for a in range(m):
        rows = row[a * m :]
        cols = col[a * m :]
        for b in range(m):
            has_mismatch |= (rows[b] != col[a]) | (cols[b] != col[b])
    return 0 if has_mismatch else m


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
