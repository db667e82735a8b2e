"""Other approximations of a symmetric matrix, each written from its definition."""

import numba
import numpy as np


def compute_nystrom_error(matrix, columns, rng):
    """The error of C W⁺ Cᵀ, where C holds uniformly sampled columns."""
    chosen = rng.choice(len(matrix), columns, replace=False)
    c = matrix[:, chosen]
    inverse = np.linalg.pinv(c[chosen], rcond=1e-10, hermitian=True)
    return np.linalg.norm(matrix - c @ inverse @ c.T)


def compute_jacobi_error(matrix, rotations, core_size):
    """The error after that many of Jacobi's rotations, each on the largest entry.

    Any coordinate may be rotated at any time, so there is no hierarchy. The result
    keeps the diagonal and, as MMF does, a core: the rows with the most left in them.
    """
    rotated = matrix.copy()
    _run_jacobi(rotated, rotations)
    np.fill_diagonal(rotated, 0)
    core = np.linalg.norm(rotated, axis=1).argsort()[len(rotated) - core_size :]
    rotated[np.ix_(core, core)] = 0
    return np.linalg.norm(rotated)


def compute_greedy_mmf_error(matrix, core_size):
    """The error of Kondor, Teneva and Garg's greedy Jacobi MMF, which has k = 2.

    Each step takes the pair of active coordinates, and the angle, for which the
    eliminated row has the least off-diagonal norm. Angles are tried a degree apart.
    """
    active = matrix.copy()
    square = 0.0
    angles = np.radians(np.arange(180))
    cosines = np.cos(angles)
    sines = np.sin(angles)
    while len(active) > core_size:
        i, j, cos, sin = _find_cheapest_pair(active, active @ active, cosines, sines)
        _apply_givens(active, i, j, cos, sin)
        square += 2 * np.sum(np.delete(active[i], i) ** 2)
        active = np.delete(np.delete(active, i, 0), i, 1)
    return np.sqrt(square)


@numba.njit(cache=True)
def _apply_givens(a, i, j, cos, sin):
    a[i], a[j] = cos * a[i] + sin * a[j], cos * a[j] - sin * a[i]
    a[:, i], a[:, j] = cos * a[:, i] + sin * a[:, j], cos * a[:, j] - sin * a[:, i]


@numba.njit(cache=True, fastmath=True)
def _find_cheapest_pair(a, gram, cos, sin):
    """The off-diagonal norm² of the row v = cos eᵢ + sin eⱼ is vᵀA²v − (vᵀAv)²."""
    best = (0, 1, 1.0, 0.0)
    lowest = 1e300
    cc = cos * cos
    cs = 2 * cos * sin
    ss = sin * sin
    cost = np.empty(len(cos))
    for i in range(len(a)):
        for j in range(i):
            p = a[i, i]
            q = a[i, j]
            r = a[j, j]
            u = gram[i, i]
            v = gram[i, j]
            w = gram[j, j]
            radius = abs(p + r) / 2 + np.hypot((p - r) / 2, q)  # of A's block
            if (u + w) / 2 - np.hypot((u - w) / 2, v) - radius**2 >= lowest:
                continue  # no angle can do better
            for t in range(len(cos)):
                mean = cc[t] * p + cs[t] * q + ss[t] * r
                cost[t] = cc[t] * u + cs[t] * v + ss[t] * w - mean * mean
            t = cost.argmin()
            if cost[t] < lowest:
                best = (i, j, cos[t], sin[t])
                lowest = cost[t]
    return best


@numba.njit(cache=True)
def _run_jacobi(a, rotations):
    """Each row's largest entry is cached, so a rotation takes about linear time."""
    peaks = np.empty(len(a))
    columns = np.empty(len(a), np.int64)
    for row in range(len(a)):
        peaks[row], columns[row] = _find_largest_entry(a, row)
    for _ in range(rotations):
        i = peaks.argmax()
        j = columns[i]
        angle = np.arctan2(2 * a[i, j], a[i, i] - a[j, j]) / 2
        _apply_givens(a, i, j, np.cos(angle), np.sin(angle))
        for row in range(len(a)):
            if row in (i, j) or columns[row] in (i, j):
                peaks[row], columns[row] = _find_largest_entry(a, row)


@numba.njit(cache=True)
def _find_largest_entry(a, row):
    peak = -1.0
    peak_column = 0
    for column in range(len(a)):
        if column != row and abs(a[row, column]) > peak:
            peak = abs(a[row, column])
            peak_column = column
    return peak, peak_column
