"""The rows of a batch of products, as one of its factors sees them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.utils import cumsum


class RaggedLayout(NamedTuple):
    """Each sample's rows are a block ``[outer_size, n, stride]`` with its own sizes.

    The factor is the disjoint union of all samples' graphs. Its edge u → v stands for
    one edge into each row of v, from the row that is ``(v - u) * stride`` before it.

    Attributes:
        row_ptr: The first row of each sample, followed by the number of rows.
        stride: For each node of the factor, the stride of its sample.
        node: For each row, its node of the factor.
    """

    row_ptr: Tensor
    stride: Tensor
    node: Tensor

    def expand_edges(
        self, ptr: Tensor, col: Tensor, edge_count: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the product's ``edge_index``, and the CSR entry that each edge copies.

        ``ptr`` and ``col`` list the factor's edges by target. Given the product's
        ``edge_count``, the host does not wait for the device.
        """
        first_entry = ptr.index_select(0, self.node)
        degree = ptr.diff().index_select(0, self.node)
        target = torch.repeat_interleave(degree, output_size=edge_count)
        offset = first_entry - cumsum(degree)[:-1]
        entry = torch.arange(target.size(0), device=ptr.device)
        entry = entry + offset.index_select(0, target)
        node = self.node.index_select(0, target)
        distance = node - col.index_select(0, entry)
        source = target - distance * self.stride.index_select(0, node)
        return torch.stack([source, target]), entry
