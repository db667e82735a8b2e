"""Detects that a tensor which was computed from parameters is out of date."""

import collections

import torch
from torch import Tensor

from torch_geometric_product._compat import (
    check_tensor,
    get_version,
    is_dtensor,
    is_tracing,
)

_MAX_SOURCES = 8  # the nearest ones suffice, and a whole network may lie upstream
_MESSAGE = (
    "the factor's weights or features were computed from parameters that have since "
    "changed or moved; create the Factor in every forward pass, or pass the parameter "
    "itself and use torch.nn.utils.parametrize"
)


class Source:
    """A leaf of the autograd graph, as it was when ``result`` was computed from it.

    Fused optimizers and ``.data`` bypass the version counter, so the values are
    compared too. A view of the leaf follows it, unless the leaf moves.
    """

    def __init__(self, leaf: Tensor, result: Tensor) -> None:
        self.leaf = leaf
        self.address = _get_address(leaf)
        self.version = get_version(leaf)
        self.values = None
        if self.address != _get_address(result):
            self.values = _get_values(leaf).clone()

    def check_unchanged(self) -> None:
        if not is_tracing():
            is_updated = get_version(self.leaf) != self.version
            is_moved = _get_address(self.leaf) != self.address
            if is_moved or (is_updated and self.values is not None):
                raise ValueError(_MESSAGE)
        if self.values is not None:
            is_equal = (_get_values(self.leaf) == self.values) | self.values.isnan()
            check_tensor(is_equal.all(), _MESSAGE, may_synchronize=False)


def find_sources(result: Tensor | None) -> list[Source]:
    """Search the autograd graph breadth first."""
    if result is None:
        return []
    sources: list[Source] = []
    queue = collections.deque([result.grad_fn])
    visited = set()
    while queue and len(sources) < _MAX_SOURCES:
        node = queue.popleft()
        if node is not None and node not in visited:
            visited.add(node)
            queue.extend(parent for parent, _ in node.next_functions)
            if hasattr(node, "variable"):
                sources.append(Source(node.variable, result))
    return sources


def _get_values(tensor: Tensor) -> Tensor:
    """Return the dense, local tensor that stores the values."""
    tensor = tensor.detach()
    if is_dtensor(tensor):
        return tensor.to_local()  # type: ignore[attr-defined]
    if tensor.layout == torch.sparse_coo:
        return tensor._values()
    if tensor.layout != torch.strided:
        return tensor.values()
    return tensor


def _get_address(tensor: Tensor) -> int:
    return _get_values(tensor).untyped_storage().data_ptr()
