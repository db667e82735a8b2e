"""Describes the part of a signal that this process holds.

The channel projection, and products along axes that a process holds whole, are local.
For a sharded axis, the signal is redistributed to another dimension and back, as in a
distributed FFT.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from torch_geometric_product.product._dtensor import Split


class Sharding(NamedTuple):
    """The splits of a canonical signal ``[batch, n₁, …, nₚ, C]``, outermost first."""

    splits: tuple[Split, ...] = ()

    def is_split(self, dim: int) -> bool:
        return any(split.dim == dim for split in self.splits)

    def get_slice(self, dim: int) -> slice:
        """Return the local entries of an axis, among all of its entries."""
        start = 0
        stop = None
        for split in self.splits:
            if split.dim == dim:
                offset, length = split.get_range()
                start += offset
                stop = start + length
        return slice(start, stop)

    def map_fibers(
        self, function: Callable[[Tensor, Sharding], Tensor], x: Tensor, dim: int
    ) -> Tensor:
        """Apply ``function`` to a shard that is whole along ``dim``, and its sharding.

        The function may change only the number of channels. The result is sharded as
        the local signal ``x`` is.
        """
        if not self.is_split(dim):
            return function(x, self)
        *_, split = (split for split in self.splits if split.dim == dim)
        # All processes must choose the same dimension, so they compare global sizes.
        sizes = dict(enumerate(x.shape[:-1]))
        sizes |= {s.dim: s.size for s in reversed(self.splits)}
        other = max((d for d in sizes if d != dim), key=sizes.__getitem__)
        moved = split._replace(dim=other, size=x.size(other))
        inner = Sharding((*(s for s in self.splits if s is not split), moved))
        y = inner.map_fibers(function, split.redistribute(x, moved), dim)
        return moved.redistribute(y, split)
