"""A wavelet network that classifies the nodes of a graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import ModuleList
from torch_geometric.nn.inits import reset
from torch_geometric.typing import Adj

from torch_geometric_product._serialization import Serializable
from torch_geometric_product._spectral_basis import SpectralBasis
from torch_geometric_product._validation import validate_integer
from torch_geometric_product.models.linear import InputLinear
from torch_geometric_product.nn import WaveletConv


class WaveletNodeClassifier(Serializable, torch.nn.Module):
    """A linear layer on each node's features, then wavelet convolutions.

    One convolution already has the whole graph as its receptive field.

    Args:
        in_channels: The number of features.
        hidden_channels: The number of channels between layers.
        num_layers: The number of convolutions.
        out_channels: The number of classes.
        dropout: The probability of dropping an input of any layer.
        smoothing: As in ``WaveletConv``. The default starts the filter as personalized
            PageRank with a restart probability of 0.1.
        local_conv: Creates, from the numbers of input and output channels, a PyG conv
            that runs beside each wavelet filter: ``GCNConv``, or ``lambda i, o:
            GINEConv(Linear(i, o), edge_dim=3)``. ``forward`` then needs ``edge_index``,
            and passes ``edge_attr`` to that conv.
        **kwargs: Passed to each ``WaveletConv``, such as ``filter`` and ``num_nodes``.

    Shapes:
        x is ``[N, in]``, dense or sparse; a bag of words runs fastest as CSR. The
        output holds logits, ``[N, out]``.

    Example:
        >>> from torch_geometric.datasets import KarateClub
        >>> from torch_geometric_product import WaveletBasis
        >>> from torch_geometric_product.transforms import MMFWavelets
        >>> data = MMFWavelets()(KarateClub()[0])
        >>> model = WaveletNodeClassifier(34, 16, num_layers=1, out_channels=4)
        >>> model(data.x, WaveletBasis.from_data(data)).shape
        torch.Size([34, 4])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        *,
        dropout: float = 0.5,
        smoothing: float = 9.0,
        local_conv: Callable[[int, int], torch.nn.Module] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        channels = validate_integer(hidden_channels, "hidden_channels", 1)
        depth = validate_integer(num_layers, "num_layers", 1)
        self.embed = InputLinear(in_channels, channels, dropout)
        self.dropout = torch.nn.Dropout(dropout)
        self.convs = ModuleList(
            WaveletConv(
                channels,
                out,
                smoothing=smoothing,
                local_conv=local_conv and local_conv(channels, out),
                **kwargs,
            )
            for out in [channels] * (depth - 1) + [out_channels]
        )

    def reset_parameters(self) -> None:
        for module in self.children():
            reset(module)

    def forward(
        self,
        x: Tensor,
        basis: SpectralBasis,
        *,
        edge_index: Adj | None = None,
        edge_attr: Tensor | None = None,
    ) -> Tensor:
        x = self.embed(x)
        for conv in self.convs:
            x = conv(self.dropout(x.relu()), edge_index, edge_attr, basis=basis)
        return x
