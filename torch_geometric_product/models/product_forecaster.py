"""A forecaster for sensor networks, on the product of the sensors and time."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Dropout, Embedding, Linear, Module, ModuleList, ReLU, Sequential

from torch_geometric_product._compat import is_tracing
from torch_geometric_product._graph_io import Graph
from torch_geometric_product._validation import (
    MAX_CHANNELS,
    MAX_DEPTH,
    MAX_PARAMETERS,
    MAX_TERMS,
    validate_integer,
    validate_signal,
)
from torch_geometric_product.models._forecaster_inputs import (
    fill_forward,
    validate_tensor,
)
from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.nn._base import check_dtype_and_device
from torch_geometric_product.product import AdaptiveFactor, Factor, ProductGraph

_CHUNK_NUMEL = 2**20  # hidden values of the samples that run together on a CPU


class ProductForecaster(Module):
    r"""Predicts the next ``horizon`` steps of each node from the last ``steps``.

    The history is divided into patches of consecutive steps. Each residual block
    filters the patches on ``graph`` × time and on a learned graph, and then applies an
    MLP to each node. The output is the predicted change plus the last observed value.
    Time and memory are linear in the number of nodes and edges. Standardize the input.

    Args:
        num_nodes: The number of nodes.
        steps: The length of the history.
        horizon: The length of the forecast.
        channels: The number of values of a node at one step.
        graph: The known edges between the nodes, such as roads: a
            :class:`~torch_geometric_product.Factor`, a ``Data``, a networkx graph or an
            adjacency matrix.
        learned_rank: The rank of the learned graph, or 0 for none.
        calendar: The sizes of nested cycles, each of which gets an embedding. For
            five-minute steps, ``(288, 7)`` is the time of day and the day of the week.
        season_rank: The rank of the seasonal profile, or 0 for none. The profile is a
            learned value for each node at each step of the longest ``calendar`` cycle.
        covariate_channels: The number of covariates of a node at one step.
        hidden_channels: The number of channels of a patch.
        patch_size: The number of steps in a patch.
        num_layers: The number of residual blocks.
        graph_degree: The number of hops along ``graph`` in each block.
        time_degree: The number of earlier patches that each block's filter reads.
        dropout: The probability of dropping a hidden unit of an MLP.

    Example:
        >>> model = ProductForecaster(20, steps=12, horizon=6, graph=Factor.cycle(20))
        >>> model(torch.randn(8, 12, 20, 1)).shape
        torch.Size([8, 6, 20, 1])
    """

    def __init__(
        self,
        num_nodes: int,
        steps: int,
        horizon: int,
        channels: int = 1,
        *,
        graph: Factor | Graph | None = None,
        learned_rank: int = 16,
        calendar: Sequence[int] = (),
        season_rank: int = 16,
        covariate_channels: int = 0,
        hidden_channels: int = 16,
        patch_size: int = 3,
        num_layers: int = 2,
        graph_degree: int = 2,
        time_degree: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.num_nodes = validate_integer(num_nodes, "num_nodes", 1)
        self.steps = validate_integer(steps, "steps", 1, MAX_CHANNELS)
        self.horizon = validate_integer(horizon, "horizon", 1)
        self.channels = validate_integer(channels, "channels", 1)
        self.covariate_channels = validate_integer(
            covariate_channels, "covariate_channels"
        )
        self.patch_size = validate_integer(patch_size, "patch_size", 1)
        if not isinstance(calendar, Sequence):
            raise TypeError(
                f"calendar must be a sequence of sizes, but is {calendar!r}"
            )
        self.calendar = tuple(validate_integer(n, "calendar", 1) for n in calendar)
        hidden_channels = validate_integer(hidden_channels, "hidden_channels", 1)
        learned_rank = validate_integer(learned_rank, "learned_rank")
        season_rank = validate_integer(season_rank, "season_rank") * bool(calendar)
        num_layers = validate_integer(num_layers, "num_layers", 1, MAX_DEPTH)
        degree = [validate_integer(time_degree, "time_degree", 0, MAX_TERMS - 1)]
        graph_degree = validate_integer(graph_degree, "graph_degree", 0, MAX_TERMS - 1)
        if not isinstance(dropout, int | float) or not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be from 0 to 1, but is {dropout!r}")
        self.has_season = season_rank > 0
        num_patches = -(-self.steps // self.patch_size)
        width = num_patches * hidden_channels
        known_channels = self.has_season * self.channels + self.covariate_channels
        self._validate_sizes(width, known_channels, learned_rank, season_rank)

        time = Factor.path(num_patches, directed=True)
        self.graphs = ModuleList([ProductGraph(time=time)])
        if graph is not None:
            degree.insert(0, graph_degree)
            self.graphs[0] = product = ProductGraph(nodes=graph, time=time)
            product._validate_fixed_shape("ProductForecaster")
            if product.shape[0] != num_nodes:
                raise ValueError(
                    f"graph has {product.shape[0]} nodes, but num_nodes is "
                    f"{num_nodes}; give the graph its num_nodes, if some are isolated"
                )
        filters = [(degree, "rw")]
        if learned_rank:
            learned = AdaptiveFactor(num_nodes, learned_rank, low_rank=True)
            self.graphs.append(ProductGraph(nodes=learned, time=time))
            filters.append(([1, 0], "adjacency"))
        self.blocks = ModuleList(
            _Block(filters, hidden_channels, width, dropout) for _ in range(num_layers)
        )

        # A patch holds its values, and a flag for each that is missing.
        self.embed_patch = Linear(2 * patch_size * channels, hidden_channels)
        self.node_embedding = Embedding(num_nodes, width)
        self.calendar_embeddings = ModuleList(Embedding(n, width) for n in calendar)
        if self.has_season:
            self.season_steps = Embedding(math.prod(calendar), season_rank)
            self.season_nodes = Embedding(num_nodes * channels, season_rank)
        if known_channels:
            self.embed_known = Linear((steps + horizon) * known_channels, width, False)
        self.head = Linear(width, (1 + self.has_season) * horizon * channels)
        self.reset_parameters()

    def _validate_sizes(
        self, width: int, known_channels: int, learned_rank: int, season_rank: int
    ) -> None:
        """Reject options that make a parameter too large, before any is allocated."""
        nodes, channels = self.num_nodes, self.channels
        window = self.steps + self.horizon
        sizes = {
            "steps or hidden_channels": 2 * width**2,
            "patch_size or channels": 2 * self.patch_size * channels * width,
            "horizon or channels": 2 * self.horizon * channels * width,
            "horizon or covariate_channels": window * known_channels * width,
            "num_nodes or hidden_channels": nodes * width,
            "num_nodes or learned_rank": nodes * learned_rank,
            "num_nodes or season_rank": nodes * channels * season_rank,
            "calendar or hidden_channels": max(self.calendar, default=0) * width,
            "calendar or season_rank": math.prod(self.calendar) * season_rank,
        }
        for options, size in sizes.items():
            if size > MAX_PARAMETERS:
                raise ValueError(
                    f"a parameter of the model needs {size:,} values, above the limit "
                    f"of {MAX_PARAMETERS:,}; lower {options}"
                )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialize the model so that it approximately repeats the last value."""
        for name, module in self.named_modules():
            if isinstance(module, Embedding):
                module.weight.normal_(std=0.1 if "node" in name else 0.02)
            elif isinstance(module, Linear | AnisotropicConv | AdaptiveFactor):
                module.reset_parameters()
            if isinstance(module, AnisotropicConv):
                torch.nn.init.xavier_uniform_(module.weight.flatten(0, 1), gain=0.2)
        # The flags have no effect unless the model is trained with missing values.
        self.embed_patch.weight.unflatten(1, (-1, 2, self.channels))[:, :, 1] = 0
        self.head.weight.mul_(0.1)
        self.head.bias.zero_()

    def forward(
        self,
        x: Tensor,
        time: Tensor | None = None,
        mask: Tensor | None = None,
        covariates: Tensor | None = None,
    ) -> Tensor:
        """Return the forecast ``[batch, horizon, nodes, channels]``.

        Args:
            x: The history, ``[batch, steps, nodes, channels]``.
            time: With a ``calendar``, the index of each sample's last history step,
                ``[batch]``. Step 0 starts the shortest cycle, for example at midnight.
            mask: ``True`` where x is observed. The other values of x may be NaN.
            covariates: ``[batch, steps + horizon, nodes, covariate_channels]``, or only
                the first ``steps`` of these if the future values are unknown. It and
                ``mask`` may have size 1 for the batch or the nodes.
        """
        x = validate_signal(x)
        self._validate_inputs(x, time, mask, covariates)
        chunk_size = self._get_chunk_size(x)
        if chunk_size is None:
            return self._forecast(x, time, mask, covariates)
        inputs, chunk_count = (x, time, mask, covariates), -(-len(x) // chunk_size)
        chunks = [
            [z] * chunk_count if z is None or len(z) == 1 else z.split(chunk_size)
            for z in inputs
        ]
        return torch.cat(list(map(self._forecast, *chunks, strict=True)))

    def _get_chunk_size(self, x: Tensor) -> int | None:
        """Return how many samples to run at a time, or ``None`` for all.

        A large CPU tensor exceeds the cache, and its pages fault at every allocation.
        A dense graph is excluded, since each chunk would normalize it again.
        """
        if is_tracing() or not x.is_cpu or self.graphs[0][0].is_dense:  # type: ignore[index]
            return None
        size = max(_CHUNK_NUMEL // (self.num_nodes * self.head.in_features), 1)
        return size if size < len(x) else None

    def _forecast(
        self,
        x: Tensor,
        time: Tensor | None,
        mask: Tensor | None,
        covariates: Tensor | None,
    ) -> Tensor:
        is_observed = x.isnan().logical_not()
        if mask is not None:
            is_observed = is_observed & mask
        x = fill_forward(x, is_observed)
        is_missing = is_observed.logical_not().to(x.dtype)

        # From here on, nodes precede steps: h is [batch, nodes, patches × hidden].
        features = torch.cat([x, is_missing], -1).transpose(1, 2)
        features = F.pad(features, (0, 0, -self.steps % self.patch_size, 0))
        patches = features.unflatten(2, (-1, self.patch_size)).flatten(3)
        h = self.embed_patch(patches).flatten(2) + self.node_embedding.weight
        known = []  # each is [batch, nodes, steps + horizon, *]
        if time is not None:
            h = h + self._embed_calendar(time)[:, None]
            known += [self._compute_season(time)] if self.has_season else []
        if covariates is not None:
            padding = (0, 0, 0, self.steps + self.horizon - covariates.size(1))
            by_node = F.pad(covariates.to(x.dtype).transpose(1, 2), padding)
            known.append(by_node.expand(x.size(0), self.num_nodes, -1, -1))
        if known:
            h = h + self.embed_known(torch.cat(known, -1).flatten(2))

        for block in self.blocks:
            h = block(h, self.graphs)

        change = self.head(h).unflatten(-1, (-1, self.channels))
        if self.has_season:  # the head scales the profile's own change
            change, gain = change.chunk(2, 2)
            season = known[0][:, :, self.steps - 1 :]
            change = change + (1 + gain) * (season[:, :, 1:] - season[:, :, :1])
        return x[:, -1:] + change.transpose(1, 2)

    def _embed_calendar(self, time: Tensor) -> Tensor:
        """Return the sum of the embeddings of each cycle's position."""
        parts = []
        for i, size in enumerate(self.calendar):
            parts.append(self.calendar_embeddings[i](time % size))
            time = time // size
        return torch.stack(parts).sum(0)

    def _compute_season(self, time: Tensor) -> Tensor:
        """Return the profile, ``[batch, nodes, steps + horizon, channels]``."""
        offsets = torch.arange(1 - self.steps, 1 + self.horizon, device=time.device)
        positions = (time[:, None] + offsets) % self.season_steps.num_embeddings
        profile = self.season_nodes.weight @ self.season_steps(positions).mT
        return profile.unflatten(1, (self.num_nodes, self.channels)).mT

    def _validate_inputs(
        self,
        x: Tensor,
        time: Tensor | None,
        mask: Tensor | None,
        covariates: Tensor | None,
    ) -> None:
        batch, steps, nodes = x.size(0), self.steps, self.num_nodes
        validate_tensor(x, "x", x.device, [batch], [steps], [nodes], [self.channels])
        check_dtype_and_device(x, self.head.weight)
        for name, value, option in (
            ("time", time, "calendar"),
            ("covariates", covariates, "covariate_channels"),
        ):
            if (value is None) == bool(getattr(self, option)):
                raise ValueError(
                    f"the model has {option}={getattr(self, option)}, so {name} must "
                    f"{'be passed' if value is None else 'be None'}"
                )
        if time is not None:
            validate_tensor(time, "time", x.device, [batch])
            if time.dtype not in (torch.int64, torch.int32):
                raise TypeError(
                    f"time must hold step indices, but is {time.dtype}; use time.long()"
                )
        if mask is not None:
            sizes = [batch, 1], [steps], [nodes, 1], [self.channels, 1]
            validate_tensor(mask, "mask", x.device, *sizes)
            if mask.dtype != torch.bool:
                raise TypeError(f"mask must be torch.bool, but is {mask.dtype}")
        if covariates is not None:
            lengths = [steps + self.horizon, steps]
            sizes = [batch, 1], lengths, [nodes, 1], [self.covariate_channels]
            validate_tensor(covariates, "covariates", x.device, *sizes)
            if covariates.is_complex():
                raise TypeError(f"covariates must be real, but is {covariates.dtype}")

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.num_nodes}, steps={self.steps}, "
            f"horizon={self.horizon}, channels={self.channels})"
        )


class _Block(Module):
    """The sum of one filter for each graph, then an MLP over all patches of a node."""

    def __init__(
        self,
        filters: Sequence[tuple[list[int], str]],
        channels: int,
        width: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.channels = channels
        self.convs = ModuleList(
            AnisotropicConv(
                channels,
                channels,
                degree,
                num_factors=len(degree),
                basis="monomial",
                normalization=normalization,
                bias=False,
            )
            for degree, normalization in filters
        )
        self.mlp = Sequential(
            Linear(width, 2 * width), ReLU(), Dropout(dropout), Linear(2 * width, width)
        )

    def forward(self, h: Tensor, graphs: ModuleList) -> Tensor:
        patches = h.unflatten(-1, (-1, self.channels))
        for conv, graph in zip(self.convs, graphs, strict=True):
            h = h + conv(patches, graph).flatten(2)
        return h + self.mlp(h)
