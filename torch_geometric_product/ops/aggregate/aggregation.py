"""The records that describe an aggregation."""

import math
from typing import NamedTuple

from torch import Tensor

LANES = 4
"""The number of pairs of a fiber and a head that the kernel processes together."""
BLOCK = 8
"""The number of channels of each pair that one vector holds."""


class Aggregation(NamedTuple):
    """What each node i computes from its incoming edges j → i, with features e.

    ============== ===================================================================
    ``message``    Result
    ============== ===================================================================
    ``"copy"``     ``reduce(xⱼ)``
    ``"relu"``     ``reduce(relu(xⱼ + e))``
    ``"multiply"`` ``reduce(xⱼ * e)``
    ``"additive"`` ``Σⱼ softmax(<scale, leaky_relu(qᵢ + kⱼ + e)>) vⱼ``, for each head
    ``"dot"``      ``Σⱼ softmax(<scale, qᵢ * (kⱼ + e)>) (vⱼ + e)``, for each head
    ============== ===================================================================

    For attention, a row of the signal starts with the queries and the keys of all
    heads, and ends with their values. The keys and the values may be the same columns.

    Attributes:
        value_channels: The output channels of one head.
        reduce: ``"sum"``, ``"max"`` or ``"min"``. A node without edges gets 0.
        key_channels: The channels of one head's query and key; 0 without attention.
        dropout: The probability that an attention weight is dropped.
    """

    message: str
    value_channels: int
    reduce: str = "sum"
    heads: int = 1
    key_channels: int = 0
    negative_slope: float = 0.0
    dropout: float = 0.0

    def get_edge_channels(self) -> int:
        """Return the channels of one head's edge features."""
        return self.key_channels or self.value_channels

    def split_channels(self) -> Aggregation:
        """Without attention, return the same aggregation with up to LANES heads."""
        blocks, remainder = divmod(self.value_channels, BLOCK)
        if self.key_channels or remainder:
            return self
        heads = math.gcd(blocks, LANES)
        return self._replace(heads=heads, value_channels=blocks // heads * BLOCK)

    def get_keep_scale(self) -> float:
        """Return the factor of the attention weights that dropout keeps."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Operands(NamedTuple):
    """The tensors of an aggregation. The first three are differentiable.

    Attributes:
        x: ``[outer_size, n, inner_size, channels]``.
        edge_attr: ``[edges, heads * edge_channels]``.
        scale: ``[1, heads * key_channels]``.
        keep: The dropout mask ``[outer_size, inner_size, edges, heads]``.
        edge_index: ``[2, edges]``.
    """

    x: Tensor
    edge_attr: Tensor | None
    scale: Tensor | None
    keep: Tensor | None
    edge_index: Tensor
