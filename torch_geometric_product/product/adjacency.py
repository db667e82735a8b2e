"""One interface to dense and sparse adjacencies, for the normalizations to share."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._graph_io import Edges
from torch_geometric_product._validation import validate_graph_size
from torch_geometric_product.product.domains.edge_index import AnyFactor

type End = Literal["source", "target"]


class SparseAdjacency(NamedTuple):
    """Edges without self loops. Edge values are ``[E]``, and node values ``[n]``.

    Attributes:
        epsilon: The smallest degree whose gradient the weights' own dtype can hold, or
            ``None`` if the graph is unweighted.
    """

    weight: Tensor
    source: Tensor
    target: Tensor
    size: int
    loops: Edges | None
    epsilon: float | None
    is_learnable: bool

    def sum_at(self, end: End, values: Tensor) -> Tensor:
        """Return, for each node, the sum over the edges of which it is that end."""
        index = self.source if end == "source" else self.target
        return values.new_zeros(self.size).scatter_add(0, index, values)

    def gather(self, end: End, node_values: Tensor) -> Tensor:
        """Return, for each edge, the value of that end."""
        return node_values.index_select(
            0, self.source if end == "source" else self.target
        )

    def get_indicator(self) -> Tensor:
        """Return the weights of the unweighted graph."""
        return torch.ones_like(self.weight)

    def sum_loops(self, weighted: bool) -> Tensor | None:
        """Return each node's total weight or number of self loops, if there are any."""
        if self.loops is None:
            return None
        node, weight = self._get_loops(self.loops, weighted)
        return weight.new_zeros(self.size).scatter_add(0, node, weight)

    def fill_loops(self, fill: float) -> Tensor:
        """Return the weight of each node's self loop, or ``fill`` if it has none."""
        diagonal = self.weight.new_full((self.size,), fill)
        if self.loops is None:
            return diagonal
        node, weight = self._get_loops(self.loops, True)
        return diagonal.index_put((node,), weight)

    def _get_loops(self, loops: Edges, weighted: bool) -> tuple[Tensor, Tensor]:
        node, weight = loops.edge_index[0], loops.edge_weight
        if weight is None or not weighted:
            return node, torch.ones_like(node, dtype=self.weight.dtype)
        return node, weight.to(self.weight.dtype)


class DenseAdjacency(NamedTuple):
    """Edge values are ``[..., target, source]`` with a zero diagonal."""

    weight: Tensor
    loops: Tensor
    epsilon: float
    is_learnable: bool

    def sum_at(self, end: End, values: Tensor) -> Tensor:
        return values.sum(-2 if end == "source" else -1)

    def gather(self, end: End, node_values: Tensor) -> Tensor:
        return node_values.unsqueeze(-2 if end == "source" else -1)

    def get_indicator(self) -> Tensor:
        return self.weight.ne(0).to(self.weight.dtype)

    def sum_loops(self, weighted: bool) -> Tensor:
        return self.loops if weighted else self.loops.ne(0).to(self.loops.dtype)

    def fill_loops(self, fill: float) -> Tensor:
        return self.loops.where(self.loops != 0, fill)


type Adjacency = SparseAdjacency | DenseAdjacency


def read_adjacency(
    factor: AnyFactor, dtype: torch.dtype, reverse: bool = False
) -> Adjacency:
    """Return a factor's current weights, with at least the precision of ``dtype``."""
    matrix = factor.get_matrix()
    if matrix is not None:
        value = (
            matrix.value if isinstance(matrix, ops.DenseMatrix) else _to_dense(matrix)
        )
        weight = (value.mT if reverse else value).to(
            torch.promote_types(value.dtype, dtype)
        )
        is_loop = torch.eye(weight.size(-1), dtype=torch.bool, device=weight.device)
        loops = weight.diagonal(dim1=-2, dim2=-1)
        return DenseAdjacency(
            weight.masked_fill(is_loop, 0), loops, _get_epsilon(value), factor.learnable
        )
    index, own, size, _ = factor.edges()
    source, target = index.unbind()[:: -1 if reverse else 1]
    if own is None:
        weight, epsilon = torch.ones_like(source, dtype=dtype), None
    else:
        weight = own.to(torch.promote_types(own.dtype, dtype))
        epsilon = _get_epsilon(own)
    return SparseAdjacency(
        weight, source, target, size, factor.select_loops(), epsilon, factor.learnable
    )


def _to_dense(matrix: ops.LowRankMatrix) -> Tensor:
    u, v = matrix.value.unbind()
    hint = "use AnisotropicConv with normalization='adjacency'"
    validate_graph_size(u.size(0) ** 2, "the matrix of a low-rank factor", hint)
    return u @ v.t()


def _get_epsilon(weight: Tensor) -> float:
    """A gradient grows as 1 / degree, and must stay below the dtype's maximum."""
    return torch.finfo(weight.dtype).tiny ** 0.85
