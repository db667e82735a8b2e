"""Shares the memory of a tensor with NumPy."""

import numpy as np
from torch import Tensor


def to_array(tensor: Tensor) -> np.ndarray:
    """Return a view of a CPU tensor.

    ``Tensor.numpy`` would make the storage non-resizable, and FSDP2 and PyG's
    reversible blocks free a tensor by resizing its storage.
    """
    return np.from_dlpack(tensor.detach())
