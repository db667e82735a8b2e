"""The validated sizes of a factorization, and its progress bars."""

import math
from typing import Any, NamedTuple

from tqdm import tqdm

from torch_geometric_product._validation import (
    MAX_MMF_CORE_SIZE,
    MAX_ROTATION_ENTRIES,
    MAX_ROTATION_SIZE,
    validate_integer,
)

_PROGRESS_DELAY = 1.0  # seconds before a progress bar appears


class MMFConfig(NamedTuple):
    """Each rotation acts on ``k`` of ``n`` coordinates, and eliminates ``drop``."""

    n: int
    k: int
    drop: int
    num_rotations: int

    @property
    def core_size(self) -> int:
        return self.n - self.num_rotations * self.drop

    @property
    def chunk_size(self) -> int:
        """Rotations per kernel call, which bounds ``KeyboardInterrupt`` latency."""
        return 2**26 // (self.drop * self.k**4) + 1


def build_config(n: int, k: int | None, core_size: int | None, drop: int) -> MMFConfig:
    """Validate the sizes given to ``fit_mmf``, and choose those that are ``None``."""
    drop = _validate_size(drop, "drop", 1, MAX_ROTATION_SIZE - 1, "the limit")
    if k is not None:
        k = _validate_size(k, "k", 2, MAX_ROTATION_SIZE, "the limit")
        k = _validate_size(k, "k", 2, n, "the matrix size")
        drop = _validate_size(drop, "drop", 1, k - 1, "which is k - 1")
    default_k = min(max(4, 2 * drop), MAX_ROTATION_SIZE)
    if core_size is None:
        drop = _validate_size(drop, "drop", 1, max(n - 1, 1), "the matrix size - 1")
        k = k or max(min(default_k, n // 2 + drop), drop + 1)
        core_size = min(n, max(min(math.isqrt(n), 256), k - drop))
    core_size = _validate_size(core_size, "core_size", min(n, 1), n, "the matrix size")
    _validate_size(core_size, "core_size", 0, MAX_MMF_CORE_SIZE, "as the core is dense")
    count = (n - core_size) // drop
    last_active = n - (count - 1) * drop  # active coordinates at the last rotation
    k = k or max(min(default_k, last_active), drop + 1)
    if count and k > last_active:
        raise ValueError(
            f"core_size={core_size} leaves {last_active} coordinates for the last "
            f"rotation, which needs k={k}; raise core_size to "
            f"{k - drop + (n - k) % drop} or lower k"
        )
    if count * k * k > MAX_ROTATION_ENTRIES:
        raise ValueError(
            f"the rotations may have at most {MAX_ROTATION_ENTRIES:,} entries, but "
            f"k={k} needs {count * k * k:,}; lower k or raise drop"
        )
    return MMFConfig(n, k, drop, count)


def create_progress_bar(task: str, enabled: bool, **options: Any) -> tqdm:
    return tqdm(
        desc=f"MMF: {task}", delay=_PROGRESS_DELAY, disable=not enabled, **options
    )


def _validate_size(value: int, name: str, minimum: int, limit: int, reason: str) -> int:
    value = validate_integer(value, name, minimum)
    if value > limit:
        raise ValueError(
            f"{name} must be at most {limit:,}, {reason}, but is {value:,}; lower or "
            "omit it"
        )
    return value
