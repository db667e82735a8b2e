"""A sequence of Givens rotations: the variables of the multiresolution fit."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

PROBE_COUNT = 16  # random vectors in one product: a cache line of float32
CACHED_SIZE = 2**15  # the probes of a graph with more nodes do not fit in the cache
FREQUENCY_SHIFT = 1e-3  # added to frequencies in both objectives: 1 / the largest t


class GivensSequence(NamedTuple):
    """Wᵀ applies these in order. Each maps (a, b) to (a cos − b sin, a sin + b cos)."""

    pairs: ndarray  # [R, 2], uint32
    cosine: ndarray
    sine: ndarray
    is_constraint: ndarray  # whether it zeroes an entry of the null vector

    @staticmethod
    def allocate(count: int) -> GivensSequence:
        """Return identity rotations."""
        return GivensSequence(
            pairs=np.empty((count, 2), np.uint32),
            cosine=np.ones(count),
            sine=np.zeros(count),
            is_constraint=np.zeros(count, bool),
        )
