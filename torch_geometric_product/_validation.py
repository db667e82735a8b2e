"""Validators of arguments. Each returns the clean value or raises a clear error."""

import math
from collections.abc import Collection
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

# The limits that several packages share. The others are beside their code.
MAX_GRAPH_SIZE = 250_000_000  # nodes plus edges that are built: about 5 GB
MAX_MATRIX_ENTRIES = 2**31 - 3  # and rows, of one factor: CSR indices are int32
MAX_PARAMETERS = 2**31
MAX_FACTORS = 62  # a tensor has at most 64 dimensions
MAX_TERMS = 10_000


def validate_integer(
    value: Any, name: str, minimum: int = 0, maximum: int | None = None
) -> int:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, but is {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, but is {value}")
    return int(value)


def validate_choice(value: Any, name: str, options: Collection[Any]) -> Any:
    if value not in tuple(options):
        listed = ", ".join(map(repr, options))
        raise ValueError(f"{name} must be one of {listed}, but is {value!r}")
    return value


def to_tensor(value: Any, name: str) -> Tensor:
    """Return a tensor unchanged, and copy anything else into a new tensor."""
    if isinstance(value, Tensor):
        return value
    try:
        array = np.array(value, order="C")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a tensor or an array of numbers, but is a "
            f"{type(value).__name__} that does not convert to one"
        ) from error


def validate_indices(value: Any, name: str) -> Tensor:
    """Return integer values of any dtype as a plain int64 tensor."""
    index = to_tensor(value, name)
    if hasattr(index, "as_tensor"):  # PyG's EdgeIndex
        index = index.as_tensor()
    if index.layout != torch.strided:
        index = index.to_dense()
    if (
        index.dtype == torch.bool
        or index.is_complex()
        or (index.is_floating_point() and index.frac().ne(0).any())
    ):
        raise TypeError(
            f"{name} must hold whole numbers, but holds other {index.dtype} values; "
            "pass integer indices"
        )
    return index.long()


def to_edge_index(value: Any) -> Tensor:
    """Return an int64 tensor ``[2, E]``, without reading its values."""
    index = validate_indices(value, "edge_index")
    if index.numel() == 0:
        index = index.reshape(2, 0)
    if index.dim() != 2 or index.size(0) != 2:
        raise ValueError(
            f"edge_index must have shape [2, num_edges], but has {list(index.shape)}; "
            "if each row is an edge, pass edge_index.t()"
        )
    return index


def validate_edge_index(value: Any, num_nodes: int | None) -> tuple[Tensor, int]:
    """Return the ``[2, E]`` index and the number of nodes, which ``None`` infers."""
    index = to_edge_index(value)
    low, high = map(int, index.aminmax()) if index.numel() else (0, -1)
    if num_nodes is None:
        num_nodes = max(high + 1, 0)
    num_nodes = validate_integer(num_nodes, "num_nodes")
    if low < 0 or high >= num_nodes:
        raise ValueError(
            f"edge_index holds node {low if low < 0 else high:,}, which is out of "
            f"range for {num_nodes:,} nodes; number the nodes from 0 to num_nodes - 1"
        )
    return index, num_nodes


def to_edge_weight(
    value: Any, num_edges: int, name: str = "edge_weight"
) -> Tensor | None:
    """Return floating-point weights of shape ``[E]``, without reading their values."""
    if value is None:
        return None
    weight = to_tensor(value, name)
    if weight.shape not in ((num_edges,), (num_edges, 1)):
        raise ValueError(
            f"{name} must have shape [{num_edges}], one number for each edge, but has "
            f"{list(weight.shape)}; pass edge features as edge_attr"
        )
    if weight.layout != torch.strided:
        raise TypeError(f"{name} must be dense, but is {weight.layout}; use to_dense()")
    if weight.is_complex():
        raise TypeError(f"{name} must be real, but is {weight.dtype}")
    if not weight.is_floating_point():
        weight = weight.to(torch.get_default_dtype())
    if weight.dim() == 2:
        return weight[:, 0]
    return weight


def validate_edge_weight(
    value: Any, num_edges: int, name: str = "edge_weight"
) -> Tensor | None:
    """Return finite floating-point weights of shape ``[E]``."""
    weight = to_edge_weight(value, num_edges, name)
    if weight is None or num_edges == 0:
        return weight
    # The extremes show any NaN or infinity, in one pass and with no temporary.
    if not all(map(math.isfinite, weight.detach().aminmax())):
        raise ValueError(
            f"{name} holds NaN or infinite values; replace them or remove those edges"
        )
    return weight


def validate_edge_attr(value: Any, num_edges: int) -> Tensor | None:
    if value is None:
        return None
    attr = to_tensor(value, "edge_attr")
    if attr.shape[:1] != (num_edges,):
        raise ValueError(
            f"edge_attr must have {num_edges:,} rows, one for each edge, but has shape "
            f"{list(attr.shape)}"
        )
    return attr


def validate_graph_size(
    size: int, operation: str, hint: str = "use fewer nodes"
) -> None:
    if size > MAX_GRAPH_SIZE:
        raise ValueError(
            f"{operation} needs {size:,} nodes and edges, above the limit of "
            f"{MAX_GRAPH_SIZE:,}; {hint}"
        )
