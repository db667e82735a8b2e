"""The validated edge list, and the rules for weights that all formats share."""

from collections.abc import Container, Hashable
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch_geometric import EdgeIndex

from torch_geometric_product._compat import is_dtensor
from torch_geometric_product._validation import (
    validate_edge_attr,
    validate_edge_index,
    validate_edge_weight,
)

type WeightKey = str | Literal[False] | None
"""The name of the weight attribute, ``None`` for the default, or ``False`` for none."""


class Edges(NamedTuple):
    """A validated graph: int64 indices in range, and finite floating-point weights."""

    edge_index: Tensor
    edge_weight: Tensor | None
    num_nodes: int
    edge_attr: Tensor | None = None

    def reverse(self) -> Edges:
        return self._replace(edge_index=self.edge_index.flip(0))

    def select(self, edge_ids: Tensor) -> Edges:
        """Return the graph of the edges with these indices."""
        index, weight, num_nodes, attr = self
        index = torch.stack([row.index_select(0, edge_ids) for row in index])
        if weight is not None:
            weight = weight.index_select(0, edge_ids)
        if attr is not None:
            attr = attr.index_select(0, edge_ids)
        return Edges(index, weight, num_nodes, attr)


class WeightSource(NamedTuple):
    """The user's own tensor from which the weights of a graph were read.

    A tensor of shape ``[E]`` or ``[E, 1]`` is in the order of the edges, and so are the
    coalesced values of a sparse matrix. A dense matrix is indexed by the edges.
    """

    tensor: Tensor | None = None
    transposed: bool = False  # whether it is a matrix indexed as [target, source]


def read_edges(
    edge_index: ArrayLike,
    edge_weight: ArrayLike | None = None,
    num_nodes: int | None = None,
    edge_attr: ArrayLike | None = None,
) -> Edges:
    """Validate the parts of a graph. ``num_nodes=None`` infers the size."""
    index, size = validate_edge_index(edge_index, num_nodes)
    if num_nodes is None and isinstance(edge_index, EdgeIndex):
        size = max(size, edge_index.num_rows or 0, edge_index.num_cols or 0)
    return Edges(
        index,
        validate_edge_weight(edge_weight, index.size(1)),
        size,
        validate_edge_attr(edge_attr, index.size(1)),
    )


def is_learnable(value: object) -> bool:
    """Return whether an optimizer or a state dict may change ``value``.

    A ``DTensor`` comes from distributed parameters, whatever the gradient mode is.
    """
    if not isinstance(value, Tensor):
        return False
    return (
        value.requires_grad
        or isinstance(value, torch.nn.Parameter)
        or is_dtensor(value)
    )


def is_float_vector(value: ArrayLike | None) -> bool:
    """Return whether this ``edge_attr`` qualifies as the default edge weight."""
    if isinstance(value, Tensor):
        return value.dim() == 1 and value.is_floating_point()
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind == "f"
    return isinstance(value, list) and any(
        isinstance(item, float | np.floating) for item in value
    )


def select_weight_key(
    keys: Container[str], weight: WeightKey, name: str
) -> str | Literal[False]:
    """Return the one of ``keys`` that ``weight`` names, or ``False`` for none."""
    if weight is None:
        return next((key for key in ("edge_weight", "weight") if key in keys), False)
    if weight is False:
        return weight
    if not isinstance(weight, Hashable) or weight not in keys:
        raise ValueError(
            f"weight={weight!r} names no attribute of {name}; pass the name of an "
            "existing attribute, None for the default, or False for no weights"
        )
    return weight


def is_from_package(value: object, package: str) -> bool:
    """Test the type of ``value`` without importing ``package``."""
    return any(cls.__module__.startswith(package) for cls in type(value).__mro__)
