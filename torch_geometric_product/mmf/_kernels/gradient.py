"""The error of a factorization and its gradient, ``LANES`` wavelets at a time.

For a wavelet x, let z be the part of Ax that H keeps, and r = Ax − z the rest. Then the
squared error is Σ‖r‖², and its derivative by the angle between the outputs a and b of a
rotation is 4 Σ (r_a z_b − r_b z_a), with r and z rotated up to there. Only the
rotations that x depends on contribute.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._jit import simd
from torch_geometric_product._jit.compile import fast_helper, fast_kernel
from torch_geometric_product._jit.parallel import allocate

LANES = 32  # a row is one SIMD value, which stays in registers and compiles quickly


@fast_helper(forceinline=True)
def _broadcast(value: float) -> simd.Vector:
    return simd.full(value, LANES)


@fast_helper(forceinline=True)
def _load_row(block: ndarray, row: int) -> simd.Vector:
    """Return ``block[row]`` of a contiguous array of shape ``[n, LANES]``."""
    return simd.load(_broadcast(0.0), block, row * LANES, LANES)


@fast_helper(forceinline=True)
def _store_row(block: ndarray, row: int, lanes: simd.Vector) -> None:
    simd.store(lanes, block, row * LANES, LANES)


class Problem(NamedTuple):
    """The matrix, the rotations' indices, and the H of the last evaluation."""

    matrix: CSR
    images: ndarray  # U A, whose rows are the Ax, instead of ``matrix``; or empty
    tuples: ndarray  # [L, k]
    groups: ndarray  # [G, LANES]: coordinates, padded with −1; the core's groups first
    core_index: ndarray
    diagonal: ndarray
    core: ndarray


class GradientWorkspace(NamedTuple):
    """One thread's workspace. Signals and marks are zero between groups."""

    signals: ndarray  # [2, n + k, LANES]: the last k rows are scratch
    mark: ndarray  # [n]
    support: ndarray  # [n]: the marked coordinates
    dependencies: ndarray  # [L]: from the last rotation to the first

    @staticmethod
    def allocate(n: int, k: int) -> GradientWorkspace:
        signals = allocate(2 * (n + k) * LANES, float).reshape(2, n + k, LANES)
        signals.fill(0.0)
        support, dependencies = np.zeros((2, n), np.int64)
        return GradientWorkspace(signals, np.zeros(n, np.bool_), support, dependencies)


@fast_kernel
def compute_error(
    problem: Problem,
    rotations: ndarray,
    workspace: GradientWorkspace,
    groups: ndarray,
    gradient: ndarray,
) -> float:
    """Return the squared error in the columns of ``problem.groups[groups]``.

    Writes their entries of H, and adds to ``gradient`` unless it is empty.
    """
    x = workspace.signals[0]
    y = workspace.signals[1]
    support = workspace.support
    error = _broadcast(0.0)
    for g in groups:
        group = problem.groups[g]
        in_core = g * LANES < len(problem.core_index)
        nodes = problem.core_index if in_core else group
        depth, support_size = _trace_dependencies(problem.tuples, nodes, workspace)
        dependencies = workspace.dependencies[:depth]
        for lane in range(LANES):
            if group[lane] >= 0:
                x[group[lane], lane] = 1.0
        _apply_inverse(problem.tuples, rotations, dependencies, x)
        if len(problem.images):
            image_size = _copy_images(problem.images, group, workspace, support_size)
        else:
            image_size = _multiply_matrix(problem, workspace, support_size)
        if in_core:
            _project_on_core(problem, rotations, workspace, g, depth, support_size)
        else:
            _project_on_mothers(problem, workspace, g, support_size)
        for node in support[:image_size]:
            residual = _load_row(y, node) - _load_row(x, node)
            _store_row(y, node, residual)
            error += residual * residual
        if len(gradient):
            _accumulate_gradient(
                problem.tuples, rotations, dependencies, x, y, gradient
            )
        for node in support[:image_size]:
            workspace.mark[node] = False
            _store_row(x, node, _broadcast(0.0))
            _store_row(y, node, _broadcast(0.0))
    return simd.reduce_sum(error)


@fast_helper(forceinline=True)
def _extend_support(workspace: GradientWorkspace, node: int, size: int) -> int:
    """Append ``node`` unless it is marked, and return the new size of the support."""
    if workspace.mark[node]:
        return size
    workspace.mark[node] = True
    workspace.support[size] = node
    return size + 1


@fast_helper
def _trace_dependencies(
    tuples: ndarray, nodes: ndarray, workspace: GradientWorkspace
) -> tuple[np.int64, np.int64]:
    """List the rotations and coordinates that ``nodes`` need; return their counts."""
    depth = support_size = np.int64(0)
    for node in nodes:
        if node >= 0:
            support_size = _extend_support(workspace, node, support_size)
    for rotation_id in range(len(tuples) - 1, -1, -1):
        touched = False
        for a in range(tuples.shape[1]):
            touched |= workspace.mark[tuples[rotation_id, a]]
        if touched:
            workspace.dependencies[depth] = rotation_id
            depth += 1
            for node in tuples[rotation_id]:
                support_size = _extend_support(workspace, node, support_size)
    return depth, support_size


@fast_helper
def _rotate_tuple(x: ndarray, nodes: ndarray, rotation: ndarray) -> None:
    k = len(nodes)
    scratch = len(x) - k
    for b in range(k):
        _store_row(x, scratch + b, _load_row(x, nodes[b]))
    for a in range(0, k, 2):  # two rows share each load
        other = min(a + 1, k - 1)
        first = second = _broadcast(0.0)
        for b in range(k):
            row = _load_row(x, scratch + b)
            first += _broadcast(rotation[a, b]) * row
            second += _broadcast(rotation[other, b]) * row
        _store_row(x, nodes[a], first)
        _store_row(x, nodes[other], second)


@fast_helper
def _apply_inverse(
    tuples: ndarray, rotations: ndarray, dependencies: ndarray, x: ndarray
) -> None:
    for rotation_id in dependencies:
        _rotate_tuple(x, tuples[rotation_id], rotations[rotation_id].T)


@fast_helper
def _multiply_matrix(
    problem: Problem, workspace: GradientWorkspace, support_size: int
) -> int:
    """Compute y = Ax, add the neighbors to the support, and return its new size."""
    x = workspace.signals[0]
    y = workspace.signals[1]
    image_size = support_size
    for node in workspace.support[:support_size]:
        row = _load_row(x, node)
        for p in range(problem.matrix.row_ptr[node], problem.matrix.row_ptr[node + 1]):
            other = problem.matrix.col[p]
            _store_row(
                y,
                other,
                _load_row(y, other) + _broadcast(problem.matrix.value[p]) * row,
            )
            image_size = _extend_support(workspace, np.int64(other), image_size)
    return image_size


@fast_helper
def _copy_images(
    images: ndarray, group: ndarray, workspace: GradientWorkspace, support_size: int
) -> int:
    """Copy y = Ax from ``images``, and extend the support to all coordinates."""
    for node in range(len(images)):
        for lane in range(LANES):
            if group[lane] >= 0:
                workspace.signals[1, node, lane] = images[group[lane], node]
        support_size = _extend_support(workspace, node, support_size)
    return support_size


@fast_helper
def _project_on_mothers(
    problem: Problem, workspace: GradientWorkspace, g: int, support_size: int
) -> None:
    """Replace each mother wavelet x with z = (xᵀy) x."""
    x = workspace.signals[0]
    y = workspace.signals[1]
    product = _broadcast(0.0)
    for node in workspace.support[:support_size]:
        product += _load_row(x, node) * _load_row(y, node)
    for node in workspace.support[:support_size]:
        _store_row(x, node, product * _load_row(x, node))
    _store_row(x, len(x) - 1, product)
    for lane in range(LANES):
        if problem.groups[g, lane] >= 0:
            problem.diagonal[problem.groups[g, lane]] = x[len(x) - 1, lane]


@fast_helper
def _project_on_core(
    problem: Problem,
    rotations: ndarray,
    workspace: GradientWorkspace,
    g: int,
    depth: int,
    support_size: int,
) -> None:
    """Replace each father wavelet x with z, the projection of y on all fathers."""
    x = workspace.signals[0]
    y = workspace.signals[1]
    size = len(problem.core_index)
    for node in workspace.support[:support_size]:
        _store_row(x, node, _load_row(y, node))
    for step in range(depth - 1, -1, -1):
        rotation_id = workspace.dependencies[step]
        _rotate_tuple(x, problem.tuples[rotation_id], rotations[rotation_id])
    for node in workspace.support[size:support_size]:
        _store_row(x, node, _broadcast(0.0))
    for row in range(size):
        for column in range(g * LANES, min((g + 1) * LANES, size)):
            problem.core[row, column] = x[problem.core_index[row], column - g * LANES]
    _apply_inverse(problem.tuples, rotations, workspace.dependencies[:depth], x)


@fast_helper
def _accumulate_gradient(
    tuples: ndarray,
    rotations: ndarray,
    dependencies: ndarray,
    z: ndarray,
    r: ndarray,
    gradient: ndarray,
) -> None:
    k = tuples.shape[1]
    for step in range(len(dependencies) - 1, -1, -1):
        rotation_id = dependencies[step]
        nodes = tuples[rotation_id]
        angle = rotation_id * (k * (k - 1) // 2)
        _rotate_tuple(z, nodes, rotations[rotation_id])
        _rotate_tuple(r, nodes, rotations[rotation_id])
        for a in range(k):
            z_a = _load_row(z, nodes[a])
            r_a = _load_row(r, nodes[a])
            for b in range(a):
                z_b = _load_row(z, nodes[b])
                r_b = _load_row(r, nodes[b])
                gradient[angle] += 4 * simd.reduce_sum(r_a * z_b - z_a * r_b)
                angle += 1
