"""A residual network for signals on a product."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch_geometric.nn import MLP, ChebConv, GINConv, GraphConv
from torch_geometric.nn.inits import reset
from torch_geometric.nn.resolver import activation_resolver
from torch_geometric.typing import Adj

from torch_geometric_product._compat import check_tensor
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._spectral_basis import SpectralBasis
from torch_geometric_product._validation import validate_choice, validate_integer
from torch_geometric_product.models.linear import Linear
from torch_geometric_product.nn import AnisotropicConv, ProductConv, WaveletConv
from torch_geometric_product.product.adjacency import Adjacency
from torch_geometric_product.product.domains.base import Domain, SharedGraph
from torch_geometric_product.product.node_order import validate_signal

LAYERS = ("polynomial", "sum", "composition", "tree", "wavelet")
ConvType = Callable[[int, int], Module]
MeanConv = functools.partial(GraphConv, aggr="mean")


class ProductGNN(Serializable, Module):
    r"""Residual product layers, for signals such as images or sensors × time.

    .. math::
        \mathbf{h} \leftarrow \mathbf{h} +
        \mathrm{dropout}(\sigma(\mathrm{layer}(\mathbf{h})))

    A linear layer comes before the first of these steps, and another after the last if
    ``out_channels`` is given. The output has a row for each node: pool it to classify
    an image, or read the last time step to forecast.

    Args:
        in_channels: The number of input channels.
        hidden_channels: The number of channels of each residual step.
        num_layers: The number of residual steps.
        out_channels: The number of output channels, by default ``hidden_channels``.
        num_factors: The number of factors.
        layer: ``"polynomial"`` for ``AnisotropicConv``; ``"sum"``, ``"composition"`` or
            ``"tree"`` for that ordering of ``ProductConv``; or ``"wavelet"`` for
            ``WaveletConv``. A linear layer merges the sequences of a tree.
        dropout: The probability of dropping a channel of a node.
        act: :math:`\sigma`, as a name or a module.
        **kwargs: Passed to each layer. The orderings also take ``conv``, a class such
            as ``GCNConv``, a function of the input and output channels, or a list with
            one for each factor, which each step instantiates. ``GINConv`` gets an MLP
            of two layers. The default, ``GraphConv`` with mean aggregation, uses both
            edge weights and directions.

    Shapes:
        As for :class:`~torch_geometric_product.nn.AnisotropicConv`. With
        ``layer="wavelet"``, a ``WaveletBasis`` replaces the graph.

    Example:
        >>> from torch_geometric_product import ProductGraph
        >>> model = ProductGNN(3, 16, num_layers=2, out_channels=5, layer="tree")
        >>> model(torch.randn(4, 8, 6, 3), ProductGraph.grid(8, 6)).shape
        torch.Size([4, 8, 6, 5])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        num_factors: int = 2,
        *,
        layer: str = "polynomial",
        dropout: float = 0.0,
        act: str | Callable[[Tensor], Tensor] = "relu",
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.in_channels = validate_integer(in_channels, "in_channels", 1)
        channels = validate_integer(hidden_channels, "hidden_channels", 1)
        self.hidden_channels = self.out_channels = channels
        self.num_layers = validate_integer(num_layers, "num_layers", 1)
        self.num_factors = validate_integer(num_factors, "num_factors", 1)
        self.layer = validate_choice(layer, "layer", LAYERS)
        self.act = activation_resolver(act)
        self.dropout = torch.nn.Dropout(dropout)

        self.embed = Linear(self.in_channels, channels)
        self.convs = ModuleList(
            self._build_conv(**kwargs) for _ in range(self.num_layers)
        )
        self.merges = ModuleList(map(self._build_merge, self.convs))
        self.head: Module = torch.nn.Identity()
        if out_channels is not None:
            self.out_channels = validate_integer(out_channels, "out_channels", 1)
            self.head = Linear(channels, self.out_channels)

    def reset_parameters(self) -> None:
        for module in self.children():
            reset(module)

    def forward(
        self,
        x: Tensor,
        edge_index: SharedGraph | SpectralBasis | Adj,
        *args: Tensor | None,
        **kwargs: Tensor | None,
    ) -> Tensor:
        """Pass other arguments, such as ``node_coord``, to each layer."""
        x = validate_signal(x)
        if isinstance(edge_index, SharedGraph):
            domain = edge_index._build_domain(x, self.num_factors)
            self._check_history(domain)
            rows = domain.to_canonical(x)
            if rows.numel() < x.numel():  # no layer may read a cell that has no node
                y = self._run_layers(rows.unsqueeze(1), edge_index, *args, **kwargs)
                return domain.from_canonical(y.squeeze(1), x)
        return self._run_layers(x, edge_index, *args, **kwargs)

    def _run_layers(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = self.embed(x)
        for conv, merge in zip(self.convs, self.merges, strict=True):
            y = merge(conv(x, *args, **kwargs))
            x = x + self.dropout(self.act(y.flatten(0, -2))).view_as(x)
        return self.head(x)

    def _build_conv(self, **kwargs: Any) -> Module:
        channels = self.hidden_channels
        if self.layer == "polynomial":
            return AnisotropicConv(
                channels, channels, num_factors=self.num_factors, **kwargs
            )
        if self.layer == "wavelet":
            return WaveletConv(
                channels, channels, num_factors=self.num_factors, **kwargs
            )
        return self._build_product_conv(**kwargs)

    def _build_merge(self, conv: Any) -> Module:
        if self.layer != "tree":
            return torch.nn.Identity()
        return Linear(len(conv.sequences) * self.hidden_channels, self.hidden_channels)

    def _build_product_conv(
        self,
        conv: ConvType | Sequence[ConvType] = MeanConv,
        depth: int = 1,
        **kwargs: Any,
    ) -> Module:
        conv_types: Any = conv
        if not isinstance(conv, list | tuple):
            conv_types = [conv] * self.num_factors
        if len(conv_types) != self.num_factors:
            raise ValueError(
                f"conv must be one class or {self.num_factors}, one for each of "
                f"num_factors, but is {len(conv_types)}"
            )
        depth = validate_integer(depth, "depth", 1)
        convs = [
            [_create_conv(conv_type, self.hidden_channels) for _ in range(depth)]
            for conv_type in conv_types
        ]
        return ProductConv(convs, self.layer, depth=depth, act=self.act, **kwargs)

    def _check_history(self, domain: Domain) -> None:
        """``ChebConv`` scales by out-degrees, and the last node of a path has none."""
        layer: Any = self.convs[0]
        if not isinstance(layer, ProductConv):
            return
        for axis, convs in enumerate(layer.convs):
            conv = convs[0]  # type: ignore[index]
            if isinstance(conv, ChebConv) and conv.normalization == "sym":
                _reject_directed_path(domain.get_adjacency(axis), axis)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_channels}, {self.out_channels}, "
            f"num_layers={self.num_layers}, layer={self.layer!r})"
        )


def _create_conv(conv_type: Any, channels: int) -> Module:
    if isinstance(conv_type, Module) or not callable(conv_type):
        raise TypeError(
            f"conv must be a class such as GCNConv, or a list of them, but is "
            f"{conv_type!r}"
        )
    if conv_type is GINConv:
        return GINConv(MLP([channels] * 3, norm=None))
    # Some of PyG's classes would take the two numbers for other arguments.
    if isinstance(conv_type, type) and conv_type.__module__.startswith(
        "torch_geometric."
    ):
        try:
            inspect.signature(conv_type).bind(
                in_channels=channels, out_channels=channels
            )
        except TypeError as error:
            name = conv_type.__name__
            raise TypeError(
                f"conv={name} needs more than the numbers of channels ({error}); pass "
                f"conv=lambda in_channels, out_channels: {name}(...)"
            ) from None
    return conv_type(channels, channels)


def _reject_directed_path(adjacency: Adjacency, axis: int) -> None:
    message = (
        f"factor {axis} is a directed path, on which ChebConv with normalization='sym' "
        "gives the last step no history; pass normalization='rw' to that conv, or use "
        "the default conv"
    )
    if adjacency.offsets:
        if adjacency.offsets[0] * adjacency.offsets[-1] > 0:
            raise ValueError(message)
        return
    is_edge = adjacency.get_indicator(adjacency.get_weight(torch.float32))
    in_degree = adjacency.sum_at("target", is_edge)
    out_degree = adjacency.sum_at("source", is_edge)
    has_end = ((in_degree > 0) & (out_degree == 0)).any()
    has_branch = ((in_degree > 1) | (out_degree > 1)).any()
    check_tensor(has_branch | ~has_end, message, may_synchronize=True)
