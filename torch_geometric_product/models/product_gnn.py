"""A residual network for signals on a product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch_geometric.nn import ChebConv, GraphConv
from torch_geometric.nn.inits import reset
from torch_geometric.nn.resolver import activation_resolver
from torch_geometric.typing import Adj

from torch_geometric_product._validation import validate_choice, validate_integer
from torch_geometric_product.models.linear import Linear
from torch_geometric_product.nn import AnisotropicConv, ProductConv, WaveletConv
from torch_geometric_product.product import NearProductGraph, ProductGraph
from torch_geometric_product.product.subset_order import SubsetOrder
from torch_geometric_product.wavelets import WaveletBasis

LAYERS = ("polynomial", "sum", "composition", "tree", "wavelet")
ConvType = Callable[[int, int], Module]
MeanConv = functools.partial(GraphConv, aggr="mean")


class ProductGNN(Module):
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
            as ``GCNConv`` or a list with one for each factor, which each step
            instantiates. The default, ``GraphConv`` with mean aggregation, uses both
            edge weights and directions.

    Shapes:
        As for :class:`~torch_geometric_product.nn.AnisotropicConv`. With
        ``layer="wavelet"``, a ``WaveletBasis`` replaces the graph.

    Example:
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
        convs = [self._build_conv(**kwargs) for _ in range(self.num_layers)]
        self.convs = ModuleList(convs)
        self.merges = ModuleList(
            Linear(len(conv.sequences) * channels, channels)
            if isinstance(conv, ProductConv) and layer == "tree"
            else torch.nn.Identity()
            for conv in convs
        )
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
        edge_index: ProductGraph | WaveletBasis | Adj,
        *args: Tensor | None,
        **kwargs: Tensor | None,
    ) -> Tensor:
        """Pass other arguments, such as ``node_coord``, to each layer."""
        order = (
            edge_index.node_order if isinstance(edge_index, NearProductGraph) else None
        )
        if isinstance(order, SubsetOrder) and not order.is_flat(x):
            # The linear layers must not read masked cells.
            y = self.forward(
                order.to_canonical(x).unsqueeze(1), edge_index, *args, **kwargs
            )
            return order.from_canonical(y, x)
        if isinstance(edge_index, ProductGraph):
            self._check_history(edge_index)
        x = self.embed(x)
        for conv, merge in zip(self.convs, self.merges, strict=True):
            y = merge(conv(x, edge_index, *args, **kwargs))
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

    def _build_product_conv(
        self,
        conv: ConvType | Sequence[ConvType] = MeanConv,
        depth: int = 1,
        **kwargs: Any,
    ) -> Module:
        conv_types = conv if isinstance(conv, Sequence) else [conv] * self.num_factors
        if any(
            isinstance(conv_type, Module) or not callable(conv_type)
            for conv_type in conv_types
        ):
            raise TypeError(
                f"conv must be a class such as GCNConv, or a list of them, but is "
                f"{conv!r}"
            )
        if len(conv_types) != self.num_factors:
            raise ValueError(
                f"conv must be one class or {self.num_factors}, one for each of "
                f"num_factors, but is {len(conv_types)}"
            )
        channels, depth = self.hidden_channels, validate_integer(depth, "depth", 1)
        convs = [
            [conv_type(channels, channels) for _ in range(depth)]
            for conv_type in conv_types
        ]
        return ProductConv(convs, self.layer, depth, self.act, **kwargs)

    def _check_history(self, graph: ProductGraph) -> None:
        """``ChebConv`` scales by out-degrees, and the last node of a path has none."""
        layer = self.convs[0]
        entries = layer.convs if isinstance(layer, ProductConv) else ()
        for axis, (convs, factor) in enumerate(
            zip(entries, graph.factors, strict=False)
        ):
            conv = convs[0]  # type: ignore[index]
            if isinstance(conv, ChebConv) and conv.normalization == "sym":
                offsets = factor._bind_length(2, factor.device).offsets
                if offsets and offsets[0] * offsets[-1] > 0:
                    raise ValueError(
                        f"factor {axis} is a directed path, on which ChebConv with "
                        "normalization='sym' gives the last step no history; pass "
                        "normalization='rw' to that conv, or use the default conv"
                    )

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_channels}, {self.out_channels}, "
            f"num_layers={self.num_layers}, layer={self.layer!r})"
        )
