"""A wavelet network that classifies whole graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, ModuleList, ReLU, Sequential
from torch_geometric.nn import MLP
from torch_geometric.nn.inits import reset
from torch_geometric.typing import Adj
from torch_geometric.utils import scatter

from torch_geometric_product._migrations.wavelets import migrate_graph_classifier
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._spectral_basis import SpectralBasis
from torch_geometric_product._validation import validate_choice, validate_integer
from torch_geometric_product.models.linear import InputLinear, Linear
from torch_geometric_product.nn import WaveletConv


class WaveletGraphClassifier(Serializable, torch.nn.Module):
    r"""Residual wavelet convolutions, a pooling of each graph's nodes, and an MLP.

    .. math::
        \mathbf{h} \leftarrow \mathbf{h} + \mathrm{MLP}(\mathrm{conv}(\mathbf{h}) +
        \mathbf{h} \Theta)

    Args:
        in_channels: The number of features.
        hidden_channels: The number of channels of every layer.
        num_layers: The number of residual layers.
        out_channels: The number of classes, or of values to regress.
        dropout: The probability of dropping a channel in the final MLP.
        aggr: The pooling, ``"sum"`` or ``"mean"``. The mean suits graphs whose
            sizes vary widely.
        local_conv: Creates, from the numbers of input and output channels, a PyG conv
            that runs beside each wavelet filter: ``GCNConv``, or ``lambda i, o:
            GINEConv(Linear(i, o), edge_dim=3)``. ``forward`` then needs ``edge_index``,
            and passes ``edge_attr`` to that conv.
        **kwargs: Passed to each ``WaveletConv``.

    Shapes:
        x is ``[N, in]`` and ``batch``, each node's graph, is ``[N]``. The output is
        ``[graphs, out]``.

    Example:
        >>> from torch_geometric.data import Batch
        >>> from torch_geometric.datasets import KarateClub
        >>> from torch_geometric_product import WaveletBasis
        >>> from torch_geometric_product.transforms import MMFWavelets
        >>> data = Batch.from_data_list([MMFWavelets()(KarateClub()[0])] * 3)
        >>> model = WaveletGraphClassifier(34, 16, num_layers=2, out_channels=2)
        >>> model(data.x, WaveletBasis.from_data(data), data.batch).shape
        torch.Size([3, 2])
    """

    _migrate_state = staticmethod(migrate_graph_classifier)

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        *,
        dropout: float = 0.0,
        aggr: str = "sum",
        local_conv: Callable[[int, int], torch.nn.Module] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        channels = validate_integer(hidden_channels, "hidden_channels", 1)
        layers = range(validate_integer(num_layers, "num_layers", 1))
        out_channels = validate_integer(out_channels, "out_channels", 1)
        self.aggr = validate_choice(aggr, "aggr", ("sum", "mean"))
        self.embed = InputLinear(in_channels, channels)
        self.convs = ModuleList(
            WaveletConv(
                channels,
                channels,
                local_conv=local_conv and local_conv(channels, channels),
                **kwargs,
            )
            for _ in layers
        )
        self.roots = ModuleList(Linear(channels, channels, bias=False) for _ in layers)
        self.mlps = ModuleList(
            Sequential(
                BatchNorm1d(channels),
                ReLU(),
                Linear(channels, channels),
                BatchNorm1d(channels),
                ReLU(),
            )
            for _ in layers
        )
        self.head = MLP(
            [channels, channels, out_channels],
            dropout=dropout,
            norm="layer_norm",
            norm_kwargs={"mode": "node"},
        )

    def reset_parameters(self) -> None:
        for module in self.children():
            reset(module)

    def forward(
        self,
        x: Tensor,
        basis: SpectralBasis,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        *,
        edge_index: Adj | None = None,
        edge_attr: Tensor | None = None,
    ) -> Tensor:
        x = self.embed(x)
        if x.dim() != 2:
            raise ValueError(
                f"x must be [nodes, channels], but has {x.dim()} dimensions; join "
                "graphs with Batch.from_data_list"
            )
        if batch is not None and getattr(batch, "shape", None) != x.shape[:1]:
            raise ValueError(
                f"batch must be a tensor that holds the graph index of each of x's "
                f"{len(x):,} nodes; pass the Batch's own batch"
            )
        for conv, root, mlp in zip(self.convs, self.roots, self.mlps, strict=True):
            x = x + mlp(conv(x, edge_index, edge_attr, basis=basis) + root(x))
        if batch is None:
            batch = x.new_zeros(x.size(0), dtype=torch.long)
            batch_size = 1
        return self.head(scatter(x, batch, dim_size=batch_size, reduce=self.aggr))
