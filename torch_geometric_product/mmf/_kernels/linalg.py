"""Fits and applies k × k rotations, for which a LAPACK call costs too much."""

import math

import numpy as np
from numpy import ndarray

from torch_geometric_product._jit.compile import fast_helper, fast_kernel
from torch_geometric_product.mmf._kernels.workspace import (
    ActiveArrays,
    SearchWorkspace,
    gather_blocks,
)


@fast_helper
def solve_system(system: ndarray, right: ndarray, size: int, columns: int) -> None:
    """Overwrite ``right`` with system⁻¹ right, on their leading blocks.

    The symmetric part of ``system`` is positive definite, so no pivoting is needed.
    """
    for p in range(size):
        inverse = 1.0 / system[p, p]
        for b in range(p + 1, size):
            system[p, b] *= inverse
        for c in range(columns):
            right[p, c] *= inverse
        for a in range(size):
            if a != p:
                factor = system[a, p]
                for b in range(p + 1, size):
                    system[a, b] -= factor * system[p, b]
                for c in range(columns):
                    right[a, c] -= factor * right[p, c]


@fast_helper
def run_inverse_iteration(
    blocks: ndarray, vector: ndarray, size: int, shift: float
) -> tuple[float, float]:
    """Lower ‖(A − λ)v‖² by a step of inverse iteration on v, then by the best λ.

    ``blocks`` is that of ``SearchWorkspace``, and ``vector`` is v as a column. Returns
    the new cost and λ.
    """
    block = blocks[0]
    gram = blocks[1]
    scratch = blocks[3]
    ridge = 1e-100
    for a in range(size):
        ridge += 1e-14 * (gram[a, a] + shift * shift)
    for a in range(size):
        for b in range(size):
            scratch[a, b] = gram[a, b] - 2 * shift * block[a, b]
        scratch[a, a] += shift * shift + ridge
    solve_system(scratch, vector, size, np.int64(1))  # a literal would compile twice
    length = mean = square = 0.0
    for a in range(size):
        length += vector[a, 0] * vector[a, 0]
        for b in range(size):
            mean += vector[a, 0] * block[a, b] * vector[b, 0]
            square += vector[a, 0] * gram[a, b] * vector[b, 0]
    if not 0 < length < math.inf:  # rounding left the system singular
        for a in range(size):
            vector[a, 0] = a == 0
        return max(gram[0, 0] - block[0, 0] * block[0, 0], 0.0), block[0, 0]
    scale = 1 / math.sqrt(length)
    for a in range(size):
        vector[a, 0] *= scale
    mean /= length
    return max(square / length - mean * mean, 0.0), mean


@fast_helper
def minimize_cost(
    blocks: ndarray, vector: ndarray, size: int, start: int, shift: float, steps: int
) -> float:
    """Run inverse iteration from the unit vector ``start``, and return the cost."""
    for a in range(size):
        vector[a, 0] = a == start
    cost = 0.0
    for _ in range(steps):
        cost, shift = run_inverse_iteration(blocks, vector, size, shift)
    return cost


@fast_helper
def apply_givens(blocks: ndarray, a: int, b: int, cos: float, sin: float) -> None:
    """Apply one plane rotation to the stack of A's block, A²'s block and Q."""
    size = blocks.shape[1]
    for m in range(3):
        for c in range(size):
            x = blocks[m, a, c]
            y = blocks[m, b, c]
            blocks[m, a, c] = cos * x + sin * y
            blocks[m, b, c] = cos * y - sin * x
    for m in range(2):
        for c in range(size):
            x = blocks[m, c, a]
            y = blocks[m, c, b]
            blocks[m, c, a] = cos * x + sin * y
            blocks[m, c, b] = cos * y - sin * x


@fast_helper
def diagonalize_block(blocks: ndarray, size: int) -> None:
    """Run Jacobi's method on the leading ``size`` coordinates of A's block."""
    for _ in range(3):
        for a in range(size):
            for b in range(a):
                coupling = blocks[0, a, b]
                if abs(coupling) > 1e-12:
                    gap = (blocks[0, a, a] - blocks[0, b, b]) / 2
                    radius = math.sqrt(gap * gap + coupling * coupling)
                    tan = coupling / (gap + math.copysign(radius, gap))
                    cos = 1 / math.sqrt(1 + tan * tan)
                    apply_givens(blocks, a, b, cos, cos * tan)


@fast_kernel
def fit_rotations(
    active: ActiveArrays,
    workspace: SearchWorkspace,
    tuples: ndarray,
    drop: int,
    out: ndarray,
    moments: ndarray,
) -> None:
    """Give each tuple the rotation whose first ``drop`` rows cost least to eliminate.

    The other rows diagonalize the rest of the tuple's block. ``moments``, of shape
    ``[T, k, 2]``, receives the diagonals of A and A² after the rotation.
    """
    k = tuples.shape[1]
    blocks = workspace.blocks
    for t in range(len(tuples)):
        gather_blocks(active, workspace, tuples[t])
        for a in range(k):
            for b in range(k):
                blocks[2, a, b] = a == b
        for size in range(k, k - drop - 1, -1):
            diagonalize_block(blocks, size)
            if size > k - drop:
                _find_cheapest_vector(blocks, size, workspace.vector)
                _eliminate_last(blocks, size, workspace.vector)
        for a in range(k):
            for m in range(2):
                moments[t, a, m] = blocks[m, k - 1 - a, k - 1 - a]
            for b in range(k):
                out[t, a, b] = blocks[2, k - 1 - a, b]


@fast_helper
def _find_cheapest_vector(blocks: ndarray, size: int, vector: ndarray) -> None:
    """Minimize ‖(A − λ)v‖² from each eigenpair of the block, then refine the best."""
    best = np.int64(0)
    lowest = math.inf
    for a in range(size):
        cost = minimize_cost(blocks, vector, size, a, blocks[0, a, a], np.int64(2))
        if cost < lowest:
            best = np.int64(a)
            lowest = cost
    minimize_cost(blocks, vector, size, best, blocks[0, best, best], np.int64(6))


@fast_helper
def _eliminate_last(blocks: ndarray, size: int, vector: ndarray) -> None:
    """Rotate ``vector`` onto the last coordinate, and subtract its term from A²."""
    last = size - 1
    length = vector[last, 0]
    for a in range(last):
        new_length = math.sqrt(length * length + vector[a, 0] * vector[a, 0])
        if new_length > 1e-100:
            cos = length / new_length
            sin = vector[a, 0] / new_length
            apply_givens(blocks, last, a, cos, sin)
            length = new_length
    for a in range(last):
        for b in range(last):
            blocks[1, a, b] -= blocks[0, a, last] * blocks[0, b, last]


@fast_kernel
def rotate_rows(
    matrix: ndarray, tuples: ndarray, rotations: ndarray, scratch: ndarray
) -> None:
    """Multiply ``matrix`` by U in place. ``scratch`` holds k rows."""
    k = tuples.shape[1]
    for step in range(len(tuples)):
        for b in range(k):
            row = matrix[tuples[step, b]]
            for j in range(len(row)):
                scratch[b, j] = row[j]
                row[j] = 0.0
        for a in range(k):
            row = matrix[tuples[step, a]]
            for b in range(k):
                weight = rotations[step, a, b]
                for j in range(len(row)):
                    row[j] += weight * scratch[b, j]


@fast_kernel
def rotate_vector(
    x: ndarray, tuples: ndarray, rotations: ndarray, inverse: bool, scratch: ndarray
) -> None:
    """Multiply one vector by U or its inverse, in place. ``scratch`` has k entries."""
    k = tuples.shape[1]
    for step in range(len(tuples)):
        r = np.uint64(len(tuples) - 1 - step if inverse else step)
        for b in range(k):
            scratch[b] = x[np.uint64(tuples[r, b])]
        for a in range(k):
            total = x.dtype.type(0)
            for b in range(k):
                weight = rotations[r, b, a] if inverse else rotations[r, a, b]
                total += weight * scratch[b]
            x[np.uint64(tuples[r, a])] = total


@fast_kernel
def retract_rotations(
    rotations: ndarray, angles: ndarray, out: ndarray, system: ndarray
) -> None:
    """Write (I − Ω/2)⁻¹ (I + Ω/2) Q, which is 2 (I − Ω/2)⁻¹ Q − Q, for each rotation Q.

    ``angles`` lists the lower triangle of each skew Ω. ``system [k, k]`` is scratch.
    """
    k = len(system)
    angle = 0
    for step in range(len(out)):
        for a in range(k):
            system[a, a] = 1.0
            for b in range(a):
                system[b, a] = min(max(angles[angle] / 2, -1.0), 1.0)
                system[a, b] = -system[b, a]
                angle += 1
            for b in range(k):
                out[step, a, b] = 2 * rotations[step, a, b]
        solve_system(system, out[step], k, k)
        for a in range(k):
            for b in range(k):
                out[step, a, b] -= rotations[step, a, b]


@fast_kernel
def schedule_stages(tuples: ndarray, ready: ndarray, stage: ndarray) -> None:
    """Give each rotation the first stage after those that it depends on."""
    for rotation_id in range(len(tuples)):
        first = 0
        for node in tuples[rotation_id]:
            first = max(first, ready[node])
        stage[rotation_id] = first
        for node in tuples[rotation_id]:
            ready[node] = first + 1
