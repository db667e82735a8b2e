"""Runs serial kernels in parallel, on as many threads as torch may use.

After each torch operation its OpenMP threads spin for milliseconds, and would compete
with any other threads for the cores. Tasks therefore run on the OpenMP threads. A
``ThreadPoolExecutor`` serves where torch has none, and in a forked child, which
inherits OpenMP's state but not its threads.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from torch_geometric_product._compat import find_openmp_parallel

_MIN_TASK_WORK = 2**19  # vector operations; below it, thread overhead dominates
_MIN_HUGE_PAGE_BYTES = 2**22  # as in NumPy
_OpenMPCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_openmp_parallel = find_openmp_parallel()


def run_tasks(task: Callable[[int], object], count: int) -> None:
    """Call ``task(0)``, …, ``task(count - 1)`` in any order and wait for them all."""
    thread_count = torch.get_num_threads() if count > 1 else 1
    if thread_count == 1:
        for index in range(count):
            task(index)
        return
    # popleft is atomic without the GIL too. Each worker stops at a None.
    pending = collections.deque([*range(count), *[None] * thread_count])
    errors: list[BaseException] = []

    def start_worker() -> Iterator[None]:
        try:
            yield
            while not errors and (index := pending.popleft()) is not None:
                task(index)
        except BaseException as error:  # no exception can pass through OpenMP
            errors.append(error)

    # A function would raise a pending KeyboardInterrupt before it enters its try block,
    # and ctypes would discard it. Each thread resumes a generator inside that block.
    workers = [start_worker() for _ in range(thread_count)]
    for worker in workers:
        next(worker)
    resumed = map(next, workers, itertools.repeat(None), strict=False)
    run_worker = functools.partial(next, resumed)  # its argument is next's default

    if _openmp_parallel is not None:
        _openmp_parallel(_OpenMPCallback(run_worker), None, thread_count, 0)
    else:
        worker_count = min(count, thread_count) - 1
        futures = [_get_thread_pool().submit(run_worker) for _ in range(worker_count)]
        run_worker()
        for future in futures:
            if not future.cancel():  # it may be queued behind another caller's tasks
                future.result()
    if errors:
        raise errors[0]


def count_tasks(work: float) -> int:
    """Return enough tasks for ``work`` vector operations to balance the threads."""
    return max(1, min(int(work / _MIN_TASK_WORK), 8 * torch.get_num_threads()))


def allocate_tensor(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Like ``Tensor.new_empty``, but a large tensor requests huge pages, as NumPy does.

    A tensor over a NumPy array is not resizable, which PyG's reversible blocks need.
    """
    tensor = like.new_empty(shape)
    if sys.platform == "linux" and tensor.nbytes >= _MIN_HUGE_PAGE_BYTES:
        offset = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + offset)
        length = ctypes.c_size_t(tensor.nbytes - offset)
        ctypes.pythonapi.madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def allocate(size: int, dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized array that, unless it is small, starts on a cache line.

    NumPy requests huge pages and torch does not, so a large NumPy array causes far
    fewer page faults.
    """
    if size < 2**12:
        return np.empty(size, dtype)
    padded = np.empty(size + 16, dtype)
    address = ctypes.addressof(ctypes.c_char.from_buffer(padded))  # .ctypes is slower
    offset = -address % 64 // padded.itemsize
    return padded[offset : offset + size]


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "torch_geometric_product")


def _reset_after_fork() -> None:
    global _openmp_parallel
    _openmp_parallel = None
    _get_thread_pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


class WorkspacePool[T]:
    """Gives each running task its own scratch memory, which later tasks reuse."""

    def __init__(self, allocate: Callable[[], T]) -> None:
        self._allocate = allocate
        self._free: list[T] = []

    @contextlib.contextmanager
    def acquire(self) -> Iterator[T]:
        try:
            workspace = self._free.pop()
        except IndexError:
            workspace = self._allocate()
        yield workspace
        self._free.append(workspace)
