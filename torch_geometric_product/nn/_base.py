"""What the layers share: the domain of a call, lazy parameters and the checks of x."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj

from torch_geometric_product._compat import get_edge_mask, is_dtensor
from torch_geometric_product._validation import MAX_PARAMETERS, validate_integer
from torch_geometric_product.product.domains.base import Domain, SharedGraph
from torch_geometric_product.product.domains.edge_index import read_edge_index_domain
from torch_geometric_product.product.node_order import reject_dtensor

MAX_CHANNELS = 2**24
SUPPORTED_EXPLAINERS = "use GNNExplainer, PGExplainer or CaptumExplainer"
_read_edge_index_domain_eagerly = torch.compiler.disable(read_edge_index_domain)


class Layer(pyg.MessagePassing):
    """A ``MessagePassing`` layer that multiplies by matrices instead of gathering."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "explain_message":
            raise NotImplementedError(
                f"GraphMaskExplainer needs the message of each edge, which "
                f"{type(self).__name__} never computes; {SUPPORTED_EXPLAINERS}"
            )
        super().__setattr__(name, value)

    def _save_to_state_dict(
        self, state: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        # A lazy parameter cannot be detached.
        has_lazy = any(map(is_lazy, self.parameters(recurse=False)))
        super()._save_to_state_dict(state, prefix, keep_vars or has_lazy)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, *args: Any
    ) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            stored = state.get(prefix + name)
            if is_lazy(parameter) and stored is not None and not is_lazy(stored):
                parameter.materialize(stored.shape)
        super()._load_from_state_dict(state, prefix, *args)


class ProductLayer(Layer):
    """A layer that acts along the factors of any :class:`Domain`."""

    num_factors: int
    off_axis: bool

    def _read_domain(
        self, x: Tensor, graph: SharedGraph | Adj, **arguments: Tensor | None
    ) -> Domain:
        """Validate either call form. ``arguments`` go with an ``edge_index``."""
        mask = get_edge_mask(self)
        domain: Domain
        if isinstance(graph, SharedGraph):
            _reject_edge_arguments(arguments, mask)
            domain = graph._build_domain(x, self.num_factors)
        else:
            read = read_edge_index_domain
            if torch.compiler.is_compiling():  # only then is the wrapper worth its time
                read = _read_edge_index_domain_eagerly
            domain = read(x, graph, self.num_factors, mask=mask, **arguments)
        if not self.off_axis:
            domain.reject_off_axis_edges()
        if is_dtensor(x):
            from torch_geometric_product.product.domains.sharded import ShardedDomain

            return ShardedDomain(domain, x, self.off_axis)  # type: ignore[arg-type]
        return domain


def _reject_edge_arguments(
    arguments: dict[str, Tensor | None], mask: Tensor | None
) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f"{name} goes with an edge_index, but a graph object was passed; leave "
                "it out, and give weights and features to the graph's factors"
            )
    if mask is not None:
        raise ValueError(
            "an edge mask needs an edge_index, but a ProductGraph was passed; call "
            "the layer on graph.to_data(), or set its explain to False"
        )


def accept_dtensor[F: Callable[..., Tensor]](forward: F) -> F:
    """Give ``forward`` local copies of the layer's parameters if x is a ``DTensor``."""

    @functools.wraps(forward)
    def wrapper(layer: Layer, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not is_dtensor(x):
            return forward(layer, x, *args, **kwargs)
        from torch_geometric_product.nn._local_copies import run_with_local_copies

        return run_with_local_copies(forward, layer, x, *args, **kwargs)

    return wrapper  # type: ignore[return-value]


def is_lazy(tensor: Tensor) -> bool:
    # torch's own is_lazy breaks a compiled graph.
    return type(tensor) is UninitializedParameter


def validate_channels(value: Any, name: str) -> int:
    return validate_integer(value, name, 1, MAX_CHANNELS)


def materialize(parameter: Any, shape: tuple[int, ...], hint: str) -> None:
    """Give a lazy parameter its shape, unless that is too large."""
    if math.prod(shape) > MAX_PARAMETERS:
        raise ValueError(
            f"the layer needs parameters of shape {list(shape)}, above the limit of "
            f"{MAX_PARAMETERS:,}; {hint}"
        )
    parameter.materialize(shape)


def check_input(x: Tensor, in_channels: int, weight: Tensor) -> None:
    """Check the channels and the device of x, and outside autocast its dtype."""
    if x.size(-1) != in_channels:
        raise ValueError(
            f"x has {x.size(-1)} channels, but the layer takes {in_channels}; put "
            "the channels in the last dimension, or set in_channels"
        )
    reject_dtensor(x, "x")
    reject_dtensor(weight, "a parameter")
    check_dtype_and_device(x, weight)


def check_dtype_and_device(x: Tensor, weight: Tensor) -> None:
    is_mismatch = x.dtype != weight.dtype and (
        torch.float64 in (x.dtype, weight.dtype)
        or not torch.is_autocast_enabled(x.device.type)
    )
    if is_mismatch or x.device != weight.device:
        raise TypeError(
            f"x is {x.dtype} on {x.device}, but the layer is {weight.dtype} on "
            f"{weight.device}; convert one of them with .to()"
        )
