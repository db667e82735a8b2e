"""Executors: the ways in which a ``ProductConv`` runs a conv along an axis.

Each conv gets the first executor of ``_EXECUTOR_TYPES`` that supports it. To fuse
another conv, subclass ``GenericExecutor`` and list it there.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import Module

from torch_geometric_product.nn._executors.attention import AttentionExecutor
from torch_geometric_product.nn._executors.base import Executor, LinearFilter
from torch_geometric_product.nn._executors.generic import GenericExecutor
from torch_geometric_product.nn._executors.linear import (
    FilterExecutor,
    GINExecutor,
    apply_filters,
)
from torch_geometric_product.nn._executors.sequence import SequenceExecutor
from torch_geometric_product.nn._executors.signature import check_same_channels
from torch_geometric_product.product.domains.base import Domain

_EXECUTOR_TYPES: tuple[type[Executor], ...] = (
    SequenceExecutor,
    AttentionExecutor,
    FilterExecutor,
    GINExecutor,
    GenericExecutor,
)


def create_executor(conv: Module) -> Executor:
    """Choose the executor, or raise an error that names what the conv lacks."""
    return next(kind for kind in _EXECUTOR_TYPES if kind.supports(conv))(conv)


def sum_convs(
    step: Sequence[tuple[int, Executor]], domain: Domain, x: Tensor
) -> Tensor:
    """Return the sum of the convs along their axes. Linear filters share one pass."""
    filters = []
    outputs = []
    for axis, executor in step:
        result = executor.run(domain, x, axis)
        if isinstance(result, LinearFilter):
            filters.append(result)
        else:
            outputs.append(result)
    if filters:
        outputs.append(apply_filters(filters, x))
    check_same_channels([y.size(-1) for y in outputs])
    return sum(outputs[1:], outputs[0])
