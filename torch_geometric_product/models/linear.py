"""The linear layers of the models."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_geometric_product._validation import validate_integer
from torch_geometric_product.nn._base import check_input, materialize
from torch_geometric_product.product.node_order import validate_signal


class Linear(torch.nn.Linear):
    """A linear layer that validates its input, and accepts a sparse one."""

    def forward(self, x: Tensor) -> Tensor:
        x = validate_signal(x)
        check_input(x, self.in_features, self.weight)
        return super().forward(x)


class InputLinear(torch.nn.Module):
    """Dropout, then a linear layer. The cost for a sparse ``x`` is O(nnz)."""

    def __init__(
        self, in_channels: int, out_channels: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        in_channels = validate_integer(in_channels, "in_channels", 1)
        self.weight: Any = torch.nn.UninitializedParameter()
        materialize(self.weight, (in_channels, out_channels), "use fewer channels")
        self.bias = torch.nn.Parameter(torch.empty(out_channels))
        self.dropout = torch.nn.Dropout(dropout)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        is_sparse = isinstance(x, Tensor) and x.layout != torch.strided and x.dim() == 2
        if not is_sparse:
            x = validate_signal(x)
        check_input(x, self.weight.size(0), self.weight)
        if not is_sparse:
            return F.linear(self.dropout(x), self.weight.t(), self.bias)
        ptr, col, value = _list_rows(x)
        return self.bias + F.embedding_bag(
            col, self.weight, ptr, mode="sum", per_sample_weights=self.dropout(value)
        )


def _list_rows(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's start, the columns and the values. MPS has no CSR layout."""
    if x.is_sparse_csr:
        return x.crow_indices()[:-1], x.col_indices(), x.values()
    x = x.to_sparse_coo().coalesce()
    row, col = x.indices()
    rows = torch.arange(x.size(0), device=x.device)
    return torch.searchsorted(row, rows), col, x.values()
