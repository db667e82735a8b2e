"""Sorts and groups integers by packing them into the keys of one vectorized sort."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph import kernels


class PairGroups(NamedTuple):
    """Integer pairs grouped by value. Group i is ``member[ptr[i]:ptr[i + 1]]``."""

    first: ndarray  # the distinct pairs, sorted
    second: ndarray
    ptr: ndarray
    member: ndarray  # indices of the input pairs; empty unless ``with_members``

    def count_members(self) -> ndarray:
        return self.ptr[1:] - self.ptr[:-1]


def group_pairs(
    first: ndarray, second: ndarray, bound: int, *, with_members: bool
) -> PairGroups:
    """Group equal pairs of integers below ``bound``. ``with_members`` is slower."""
    bits = bound.bit_length()
    key = np.left_shift(first, bits, dtype=np.int64)
    key |= second
    return group_packed_pairs(key, bits, with_members)


def group_packed_pairs(key: ndarray, bits: int, with_members: bool) -> PairGroups:
    """Group pairs that are packed as ``first << bits | second``. Sorts ``key``."""
    if with_members:
        member = sort_with_indices(key, 2 * bits)
    else:
        member = np.empty(0, np.int64)
        key.sort()
    first = np.empty(len(key), np.int32)
    second = np.empty_like(first)
    ptr = np.empty(len(key) + 1, np.int32)
    count = kernels.split_runs(key, bits, first, second, ptr)
    return PairGroups(first[:count], second[:count], ptr[: count + 1], member)


def sort_with_indices(key: ndarray, bits: int) -> ndarray:
    """Sort keys below ``2**bits`` in place, and return their stable argsort.

    Each key is packed with its index, since NumPy's vectorized ``sort`` is much faster
    than its ``argsort``. High bits that do not fit in int64 select a bucket.
    """
    index_bits = len(key).bit_length()
    low_bits = min(bits, 63 - index_bits)
    bucket_end = np.zeros(2 ** (bits - low_bits) + 1, np.int64)
    packed = np.empty_like(key)
    kernels.pack_indices(key, low_bits, index_bits, bucket_end, packed)
    for bucket, (start, end) in enumerate(pairwise([0, *bucket_end[:-1].tolist()])):
        packed[start:end].sort()
        np.right_shift(packed[start:end], index_bits, out=key[start:end])
        key[start:end] |= bucket << low_bits
    packed &= (1 << index_bits) - 1
    return packed
