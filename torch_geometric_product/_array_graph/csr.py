"""The sparse matrix that kernels take."""

from typing import NamedTuple

from numpy import ndarray


class CSR(NamedTuple):
    """Row i has the entries ``row_ptr[i]:row_ptr[i + 1]`` of ``col`` and ``value``."""

    row_ptr: ndarray
    col: ndarray
    value: ndarray
