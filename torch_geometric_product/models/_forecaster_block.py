"""The residual block of ``ProductForecaster``, and its filters."""

from torch import Tensor
from torch.nn import Dropout, Linear, Module, ModuleList, ReLU, Sequential

from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.product import ProductGraph


class Block(Module):
    """The sum of one filter for each graph, then an MLP over all patches of a node."""

    def __init__(
        self,
        filters: list[Module],
        *,
        channels: int,
        width: int,
        mlp_width: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.channels = channels
        self.convs = ModuleList(filters)
        self.mlp = Sequential(
            Linear(width, mlp_width), ReLU(), Dropout(dropout), Linear(mlp_width, width)
        )

    def forward(self, h: Tensor, graphs: list[ProductGraph]) -> Tensor:
        patches = h.unflatten(-1, (-1, self.channels))
        for conv, graph in zip(self.convs, graphs, strict=True):
            h = h + conv(patches, graph).flatten(2)
        return h + self.mlp(h)


class TimeFirst(Module):
    """Runs a conv on time × nodes, as a matrix for each step needs time before it."""

    def __init__(self, conv: Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, patches: Tensor, graph: ProductGraph) -> Tensor:
        return self.conv(patches.transpose(1, 2), graph).transpose(1, 2)


def build_conv(channels: int, degree: list[int], normalization: str = "rw") -> Module:
    return AnisotropicConv(
        channels,
        channels,
        degree=degree,
        num_factors=len(degree),
        basis="monomial",
        normalization=normalization,
        bias=False,
    )
