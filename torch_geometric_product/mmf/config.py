"""The validated options of a factorization, and its progress bars."""

import math
from typing import Any, NamedTuple

from tqdm import tqdm

from torch_geometric_product._validation import validate_integer

MAX_ROTATION_SIZE = 64  # fitting one rotation takes time k⁴
MAX_ROTATION_ENTRIES = 2**28  # in all rotations: 2 GiB
MAX_DENSE_CORE_SIZE = 16_384  # the core is dense: 2 GiB

_PROGRESS_DELAY = 1.0  # seconds before a progress bar appears


class MMFConfig(NamedTuple):
    """Each rotation acts on ``k`` of ``n`` coordinates, and eliminates ``drop``."""

    n: int
    k: int
    drop: int
    num_rotations: int
    steps: int = 0  # of refinement
    seed: int = 0
    progress: bool = False

    @property
    def core_size(self) -> int:
        return self.n - self.num_rotations * self.drop

    @property
    def chunk_size(self) -> int:
        """Rotations per kernel call, which bounds ``KeyboardInterrupt`` latency."""
        return 2**26 // (self.drop * self.k**4) + 1


def build_config(
    n: int, *, k: int | None, core_size: int | None, drop: int
) -> MMFConfig:
    """Validate the sizes given to ``fit_mmf``, and choose those that are ``None``."""
    drop = validate_integer(drop, "drop", 1, maximum=MAX_ROTATION_SIZE - 1)
    if k is not None:
        k = validate_integer(k, "k", 2, maximum=MAX_ROTATION_SIZE)
        _validate_bound("k", k, limit=n, reason="the matrix size")
        _validate_bound("drop", drop, limit=k - 1, reason="which is k - 1")
    default_k = min(max(4, 2 * drop), MAX_ROTATION_SIZE)
    if core_size is None:
        _validate_bound("drop", drop, limit=max(n - 1, 1), reason="the matrix size - 1")
        k = k or max(min(default_k, n // 2 + drop), drop + 1)
        core_size = min(n, max(min(math.isqrt(n), 256), k - drop))
    core_size = validate_integer(core_size, "core_size", min(n, 1))
    _validate_bound("core_size", core_size, limit=n, reason="the matrix size")
    _validate_bound(
        "core_size", core_size, limit=MAX_DENSE_CORE_SIZE, reason="as the core is dense"
    )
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
    return MMFConfig(n, k, drop, num_rotations=count)


def create_progress_bar(task: str, enabled: bool, **options: Any) -> tqdm:
    return tqdm(
        desc=f"MMF: {task}", delay=_PROGRESS_DELAY, disable=not enabled, **options
    )


def _validate_bound(name: str, value: int, *, limit: int, reason: str) -> None:
    if value > limit:
        raise ValueError(
            f"{name} must be at most {limit:,}, {reason}, but is {value:,}; lower or "
            "omit it"
        )
