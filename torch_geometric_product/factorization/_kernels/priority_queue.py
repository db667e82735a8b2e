"""A priority queue on the items 0 to n - 1, whose priorities can change."""

import numpy as np
from numpy import ndarray

from torch_geometric_product._jit.compile import helper

ABSENT = 2**35 - 1  # the priority of an item that is not in a queue
_ITEM_BITS = 28


def create_queue(item_count: int) -> ndarray:
    """Return an empty priority queue: a tournament tree with one leaf for each item."""
    return np.full(2 * item_count, ABSENT << _ITEM_BITS)


@helper
def set_priority(queue: ndarray, item: int, priority: int) -> None:
    index = len(queue) // 2 + item
    entry = np.int64(priority) << _ITEM_BITS | item
    while index and queue[index] != entry:
        queue[index] = entry
        entry = min(entry, queue[index ^ 1])
        index >>= 1


@helper
def get_priority(queue: ndarray, item: int) -> int:
    return queue[len(queue) // 2 + item] >> _ITEM_BITS


@helper
def get_first(queue: ndarray) -> tuple[int, int]:
    """Return the lowest priority value and its item."""
    return queue[1] >> _ITEM_BITS, queue[1] & ((1 << _ITEM_BITS) - 1)
