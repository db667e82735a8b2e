"""Kernels that select the rotations of the multiresolution fit on a sparse matrix."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._jit.compile import fast_helper, fast_kernel
from torch_geometric_product.wavelets.multiresolution._kernels.givens import rotate_pair
from torch_geometric_product.wavelets.multiresolution.givens import (
    FREQUENCY_SHIFT,
    GivensSequence,
)

_THRESHOLD = 0.8  # between smooth and rough, relative to the median frequency
_MIN_COUPLING = 1e-5  # Hᵢⱼ² / (Hᵢᵢ Hⱼⱼ) of a pair that is worth a rotation
_STAGE_FRACTION = 0.25  # the most rotations of a stage, for each active coordinate
_MIN_STAGE_FRACTION = 0.002  # after a stage with fewer rotations, the level ends
_ROW_ENTRIES = 400  # above this mean, the pruning tolerance grows
_BUCKET_COUNT = 1024  # of approximate sorting, from 2⁻²⁰
_BUCKETS_PER_OCTAVE = 32


def allocate_matrix(num_rows: int, capacity: int) -> CSR:
    row_ptr = np.zeros(num_rows + 1, np.int64)
    return CSR(row_ptr, np.empty(capacity, np.uint32), np.empty(capacity))


class Accumulator(NamedTuple):
    """A sparse row under construction. ``values`` and ``is_used`` start as zeros."""

    values: ndarray  # [n]
    is_used: ndarray  # [n]
    columns: ndarray  # [n + 1]: the used columns

    @staticmethod
    def allocate(n: int) -> Accumulator:
        return Accumulator(np.zeros(n), np.zeros(n, bool), np.empty(n + 1, np.uint32))


class StageWorkspace(NamedTuple):
    """Scratch for a matrix of n rows and up to ``capacity`` entries.

    A stage maps coordinate i to ``cosine[i] * x[i] + sine[i] * x[partner[i]]``.
    """

    pairs: ndarray  # [capacity, 2]: the candidates, with i < j
    entry: ndarray  # [capacity]: their entries of the matrix
    gain: ndarray  # [capacity]: by how much their rotations lower the cost
    order: ndarray  # [capacity]
    buckets: ndarray  # [_BUCKET_COUNT + capacity]: the offsets; each value's bucket
    partner: ndarray  # [n]
    cosine: ndarray  # [n]
    sine: ndarray  # [n]
    shifted: ndarray  # [n]: the diagonal plus FREQUENCY_SHIFT
    cutoff: ndarray  # [n]: entries below cutoff[i] * cutoff[j] are pruned
    row: Accumulator
    out: CSR  # the rotated matrix
    out_diagonal: ndarray

    @staticmethod
    def allocate(n: int, capacity: int) -> StageWorkspace:
        return StageWorkspace(
            pairs=np.empty((capacity, 2), np.uint32),
            entry=np.empty(capacity),
            gain=np.empty(capacity),
            order=np.empty(capacity, np.uint32),
            buckets=np.empty(_BUCKET_COUNT + capacity, np.uint32),
            partner=np.empty(n, np.uint32),
            cosine=np.empty(n),
            sine=np.empty(n),
            shifted=np.empty(n),
            cutoff=np.empty(n),
            row=Accumulator.allocate(n),
            out=allocate_matrix(n, capacity),
            out_diagonal=np.empty(n),
        )


@fast_kernel
def traverse_components(
    matrix: CSR, order: ndarray, component: ndarray, sign: ndarray, is_balanced: ndarray
) -> None:
    """Write a breadth-first ``order``, and replace each -1 in ``component``.

    ``sign`` flips across each negative edge of the search tree. A component that has an
    edge in conflict with ``sign`` gets ``is_balanced = False``.
    """
    count = head = tail = 0
    for root in range(len(order)):
        if component[root] >= 0:
            continue
        order[tail] = root
        component[root] = count
        sign[root] = 1.0
        tail += 1
        while head < tail:
            i = order[head]
            head += 1
            for p in range(matrix.row_ptr[i], matrix.row_ptr[i + 1]):
                j = matrix.col[p]
                expected = sign[i]
                if matrix.value[p] > 0:
                    expected = -expected
                if component[j] < 0:
                    order[tail] = j
                    component[j] = count
                    sign[j] = expected
                    tail += 1
                elif j != i and sign[j] != expected:
                    is_balanced[count] = False
        count += 1


@fast_kernel
def aggregate_matrix(
    matrix: CSR,
    target: ndarray,
    weight: ndarray,
    order: ndarray,
    row: Accumulator,
    out: CSR,
    diagonal: ndarray,
) -> None:
    """Write Pᵀ ``matrix`` P and its diagonal, where P[i, target[i]] = weight[i].

    ``order`` sorts ``target``. Targets from ``len(diagonal)`` on are dropped.
    """
    nnz = position = 0
    for i in range(len(diagonal)):
        count = 0
        while position < len(order) and target[order[position]] == i:
            source = order[position]
            position += 1
            for p in range(matrix.row_ptr[source], matrix.row_ptr[source + 1]):
                column = matrix.col[p]
                j = target[column]
                if j < len(diagonal):
                    row.values[j] += weight[source] * matrix.value[p] * weight[column]
                    row.columns[count] = j
                    count += not row.is_used[j]
                    row.is_used[j] = True
        diagonal[i] = row.values[i]
        for column in row.columns[:count]:
            out.col[nnz] = column
            out.value[nnz] = row.values[column]
            nnz += 1
            row.values[column] = 0.0
            row.is_used[column] = False
        out.row_ptr[i + 1] = nnz


@fast_kernel
def apply_stages(
    matrix: CSR,
    diagonal: ndarray,
    null: ndarray,
    nodes: ndarray,
    givens: GivensSequence,
    offset: int,
    end: int,
    stage_limit: int,
    tolerance: float,
    workspace: StageWorkspace,
) -> tuple[int, int]:
    """Apply stages of Jacobi rotations to ``matrix``, ``diagonal`` and ``null``.

    Writes them to ``givens[offset:end]``, on the coordinates ``nodes``. Returns the new
    ``offset`` and ``stage_limit``, which is 0 unless ``workspace`` was too small.
    """
    n = len(nodes)
    out = workspace.out
    shifted = workspace.shifted
    cutoff = workspace.cutoff
    while offset < end and stage_limit > 0:
        fill = max(matrix.row_ptr[n] / (_ROW_ENTRIES * n), 1.0)
        for i in range(n):
            shifted[i] = max(diagonal[i], 0.0) + FREQUENCY_SHIFT
            cutoff[i] = fill * math.sqrt(tolerance * shifted[i])
        _sort_descending(shifted, workspace)
        threshold = _THRESHOLD * shifted[workspace.order[n // 2]]
        pair_count = _score_pairs(matrix, shifted, threshold, workspace)
        _sort_descending(workspace.gain[:pair_count], workspace)
        limit = min(end - offset, max(int(_STAGE_FRACTION * n), 8))
        count = _match_pairs(shifted, pair_count, limit, workspace)
        nnz = _rotate_matrix(matrix, cutoff, workspace)
        if nnz < 0:
            return offset, stage_limit
        for p in range(nnz):
            matrix.col[p] = out.col[p]
            matrix.value[p] = out.value[p]
        for i in range(n):
            matrix.row_ptr[i + 1] = out.row_ptr[i + 1]
            diagonal[i] = workspace.out_diagonal[i]
            j = workspace.partner[i]
            if j > i:
                givens.pairs[offset, 0] = nodes[i]
                givens.pairs[offset, 1] = nodes[j]
                givens.cosine[offset] = cos = workspace.cosine[j]
                givens.sine[offset] = sin = workspace.sine[j]
                rotate_pair(null, i, j, cos, sin)
                offset += 1
        if count <= _MIN_STAGE_FRACTION * n:
            break
        stage_limit -= 1
    return offset, 0


@fast_helper
def _sort_descending(values: ndarray, workspace: StageWorkspace) -> None:
    """Write to ``workspace.order`` a stable order of positive values, exact to 2%."""
    offsets = workspace.buckets[:_BUCKET_COUNT]
    buckets = workspace.buckets[_BUCKET_COUNT:]
    for bucket in range(_BUCKET_COUNT):
        offsets[bucket] = 0
    for p in range(len(values)):
        position = _BUCKET_COUNT - _BUCKETS_PER_OCTAVE * (math.log2(values[p]) + 20)
        buckets[p] = int(min(max(position, 0.0), _BUCKET_COUNT - 1.0))
        offsets[buckets[p]] += 1
    total = 0
    for bucket in range(_BUCKET_COUNT):
        total += offsets[bucket]
        offsets[bucket] = total - offsets[bucket]
    for p in range(len(values)):
        workspace.order[offsets[buckets[p]]] = p
        offsets[buckets[p]] += 1


@fast_helper
def _score_pairs(
    matrix: CSR, diagonal: ndarray, threshold: float, workspace: StageWorkspace
) -> int:
    """List the pairs whose Jacobi rotation lowers the cost, and return their count.

    The cost is Σ c(diagonal / threshold), with c(x) = x below 1 and 2 − 1/x above. It
    falls when a rotation separates a smooth coordinate from a rough one.
    """
    count = 0
    for i in range(len(diagonal)):
        for p in range(np.uint64(matrix.row_ptr[i]), np.uint64(matrix.row_ptr[i + 1])):
            j = matrix.col[p]
            entry = matrix.value[p]
            a = diagonal[i]
            b = diagonal[j]
            if (j > i) & (entry * entry > _MIN_COUPLING * a * b):
                mean = (a + b) / 2
                gap = (a - b) / 2
                radius = math.sqrt(gap * gap + entry * entry)
                gain = 0.0
                for x, sign in (a, 1), (b, 1), (mean + radius, -1), (mean - radius, -1):
                    cost = x / threshold if x < threshold else 2 - threshold / x
                    gain += sign * cost
                # Without a pseudorandom 3%, ties on a grid all go in one direction.
                gain *= 1 + 0.03 / 64 * ((i * 40503 + int(j) * 9973) & 63)
                workspace.pairs[count, 0] = i
                workspace.pairs[count, 1] = j
                workspace.entry[count] = entry
                workspace.gain[count] = gain
                count += gain > _MIN_COUPLING / 10
    return count


@fast_helper
def _match_pairs(
    diagonal: ndarray, pair_count: int, limit: int, workspace: StageWorkspace
) -> int:
    """Greedily select up to ``limit`` disjoint Jacobi rotations; return their count."""
    partner = workspace.partner
    cosine = workspace.cosine
    sine = workspace.sine
    for i in range(len(diagonal)):
        partner[i] = i
        cosine[i] = 1.0
        sine[i] = 0.0
    count = 0
    for c in workspace.order[:pair_count]:
        if count == limit:
            break
        a = workspace.pairs[c, 0]
        b = workspace.pairs[c, 1]
        if partner[a] == a and partner[b] == b:
            entry = workspace.entry[c]
            gap = (diagonal[b] - diagonal[a]) / 2
            radius = math.sqrt(gap * gap + entry * entry)
            tan = entry / (gap + math.copysign(radius, gap))
            cosine[a] = cosine[b] = cos = 1 / math.sqrt(1 + tan * tan)
            partner[a] = b
            partner[b] = a
            sine[a] = -cos * tan
            sine[b] = cos * tan
            count += 1
    return count


@fast_helper
def _rotate_matrix(matrix: CSR, cutoff: ndarray, workspace: StageWorkspace) -> np.int64:
    """Write the rotated matrix to ``out``, without entries below cutoffᵢ cutoffⱼ.

    Returns the number of entries, or -1 if ``out`` is too small.
    """
    partner = workspace.partner
    cosine = workspace.cosine
    sine = workspace.sine
    values, is_used, columns = workspace.row
    out = workspace.out
    nnz = np.uint64(0)
    for i in range(len(cutoff)):
        if nnz + 2 * len(cutoff) > len(out.value):
            return np.int64(-1)
        count = np.uint64(0)
        for source, weight in (i, cosine[i]), (np.int64(partner[i]), sine[i]):
            end = matrix.row_ptr[source + 1] if weight else 0
            for p in range(np.uint64(matrix.row_ptr[source]), np.uint64(end)):
                j = matrix.col[p]
                values[j] += weight * matrix.value[p]
                columns[count] = first = min(j, partner[j])  # each pair is listed once
                count += np.uint64(not is_used[first])
                is_used[first] = True
        workspace.out_diagonal[i] = cosine[i] * values[i] + sine[i] * values[partner[i]]
        for j in columns[:count]:
            k = partner[j]
            a = values[j]
            b = values[k]
            values[j] = values[k] = 0.0
            is_used[j] = False
            x = cosine[j] * a + sine[j] * b
            y = cosine[j] * b - sine[j] * a
            out.col[nnz] = j
            out.value[nnz] = x
            nnz += np.uint64(abs(x) > cutoff[i] * cutoff[j])
            out.col[nnz] = k
            out.value[nnz] = y
            nnz += np.uint64((abs(y) > cutoff[i] * cutoff[k]) & (k != j))
        out.row_ptr[i + 1] = nnz
    return np.int64(nnz)


@fast_kernel
def find_targets(
    matrix: CSR,
    mothers: ndarray,
    magnitude: ndarray,
    coarse_magnitude: ndarray,
    capacity: ndarray,
    targets: ndarray,
) -> None:
    """Replace each mother's target with its most strongly coupled coarse neighbor.

    ``magnitude`` is that of the null vector, and ``coarse_magnitude`` is the same, but
    negative on mothers. A target needs half its mother's magnitude. One that has used
    up its ``capacity`` is chosen only if there is no comparable alternative.
    """
    for m in range(len(mothers)):
        i = mothers[m]
        best = 0.0
        for p in range(matrix.row_ptr[i], matrix.row_ptr[i + 1]):
            j = matrix.col[p]
            score = abs(matrix.value[p]) * magnitude[j] * magnitude[j]
            if capacity[j] <= 0:
                score *= 1e-2
            if score > best and 2 * coarse_magnitude[j] > magnitude[i]:
                targets[m] = j
                best = score
        capacity[targets[m]] -= 1
