"""Builds the dtypes of record arrays, whose fields kernels access as attributes."""

import numpy as np


def build_record_dtype(**fields: type) -> np.dtype:
    return np.dtype((np.record, np.dtype(list(fields.items()), align=True)))
