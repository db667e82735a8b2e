"""A factor whose adjacency is learned from node embeddings."""

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_geometric_product import ops
from torch_geometric_product._validation import (
    MAX_PARAMETERS,
    validate_graph_size,
    validate_integer,
)
from torch_geometric_product.product.adjacency import DenseAdjacency, LowRankAdjacency
from torch_geometric_product.product.factor import Factor


class AdaptiveFactor(Factor):
    r"""A learned complete graph, in which each node's incoming weights sum to 1.

    Node :math:`i` receives from node :math:`j` with the weight

    .. math::
        \operatorname{softmax}_j \left( \mathbf{Q} \mathbf{K}^\top \right)_{ij}

    where ``query`` :math:`\mathbf{Q}` and ``key`` :math:`\mathbf{K}` are parameters of
    shape ``[num_nodes, rank]``. Use it with ``normalization="adjacency"``.

    Args:
        num_nodes: The number of nodes.
        rank: The size of each node's query and key.
        low_rank: Uses the weights :math:`\sum_r
            \operatorname{softmax}_r(\mathbf{Q})_{ir}
            \operatorname{softmax}_j(\mathbf{K})_{jr}` instead. ``AnisotropicConv`` with
            ``normalization="adjacency"`` then never builds the n × n matrix, so its
            time and memory are linear in ``num_nodes``.

    Example:
        >>> weight = AdaptiveFactor(num_nodes=5, rank=2).weight  # [source, target]
        >>> torch.allclose(weight.sum(0), torch.ones(5))
        True
    """

    def __init__(
        self, num_nodes: int, rank: int = 16, *, low_rank: bool = False
    ) -> None:
        super().__init__([], num_nodes=validate_integer(num_nodes, "num_nodes", 1))
        self.rank = validate_integer(rank, "rank", 1, MAX_PARAMETERS // self.num_nodes)
        self.low_rank = bool(low_rank)
        if not low_rank:
            operation = "the matrix of an AdaptiveFactor"
            validate_graph_size(self.num_nodes**2, operation, "pass low_rank=True")
        self.query = Parameter(torch.empty(self.num_nodes, self.rank))
        self.key = Parameter(torch.empty(self.num_nodes, self.rank))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize the embeddings so that the logits have unit variance."""
        std = 1 if self.low_rank else self.rank**-0.25
        for parameter in (self.query, self.key):
            torch.nn.init.normal_(parameter, std=std)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The current adjacency matrix ``[source, target]``."""
        return self._get_adjacency().get_matrix().t()

    @property
    def learnable(self) -> bool:
        return True

    @property
    def is_dense(self) -> bool:
        return True

    @property
    def device(self) -> torch.device:
        return self.query.device

    def _get_adjacency(self) -> DenseAdjacency:
        dtype = ops.get_accumulator_dtype(self.query.dtype)
        if self.low_rank:
            left = self.query.softmax(1, dtype=dtype)
            right = self.key.softmax(0, dtype=dtype)
            return LowRankAdjacency(torch.stack([left, right]))
        matrix = (self.query @ self.key.t()).softmax(1, dtype=dtype)
        return DenseAdjacency(matrix, self.num_nodes, is_transposed=True)

    def extra_repr(self) -> str:
        return f"num_nodes={self.num_nodes}, rank={self.rank}, low_rank={self.low_rank}"
