"""A forecaster for sensor networks, on the product of the sensors and time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Embedding, Linear, Module, ModuleList

from torch_geometric_product._compat import is_tracing
from torch_geometric_product._graph_io import Graph
from torch_geometric_product._migrations.models import (
    migrate_forecaster,
    resize_forecaster,
)
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._validation import (
    MAX_PARAMETERS,
    MAX_TERMS,
    validate_integer,
)
from torch_geometric_product.models._forecaster_block import (
    Block,
    TimeFirst,
    build_conv,
)
from torch_geometric_product.models._forecaster_inputs import (
    fill_forward,
    read_node_factor,
    validate_calendar,
    validate_covariates,
    validate_mask,
    validate_quantiles,
    validate_tensor,
    validate_time,
)
from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.nn._base import check_dtype_and_device
from torch_geometric_product.product import AdaptiveFactor, Factor, ProductGraph
from torch_geometric_product.product.node_order import validate_signal

_CHUNK_NUMEL = 2**20  # hidden values of the samples that run together on a CPU
_BOTTLENECK_PATCHES = 8  # the dense layers stop widening here, to stay linear in steps
_MAX_LAYERS = 1_000
_Block = Block  # the path in pickles of format 2


class ProductForecaster(Serializable, Module):
    r"""Predicts the next ``horizon`` steps of each node from the last ``steps``.

    The history is divided into patches of consecutive steps. Each residual block
    filters the patches on ``graph`` × time and on a learned graph, and then applies an
    MLP to each node. The output is the predicted change plus the last observed value.
    Parameters, time and memory are linear in the numbers of nodes, edges and steps.
    Standardize the input.

    Args:
        num_nodes: The number of nodes.
        steps: The length of the history.
        horizon: The length of the forecast.
        channels: The number of values of a node at one step.
        graph: The known edges between the nodes, such as roads: a
            :class:`~torch_geometric_product.Factor`, a ``Data``, a networkx graph or an
            adjacency matrix. A tensor ``[steps, n, n]`` has a matrix for each step.
        dynamic_graph: Whether each call passes its own ``graph`` instead.
        quantiles: Increasing levels such as ``(0.1, 0.5, 0.9)``. The forecast gets a
            last dimension with one value for each, and these never cross.
        node_embeddings: If ``False``, no parameter belongs to a node, so the weights
            load for other nodes. This omits the learned graph and the seasonal profile.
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

    _migrate_state = staticmethod(migrate_forecaster)

    def __init__(
        self,
        num_nodes: int,
        steps: int,
        horizon: int,
        channels: int = 1,
        *,
        graph: Factor | Graph | None = None,
        dynamic_graph: bool = False,
        quantiles: Sequence[float] | None = None,
        node_embeddings: bool = True,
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
        self.steps = validate_integer(steps, "steps", 1)
        self.horizon = validate_integer(horizon, "horizon", 1)
        self.channels = validate_integer(channels, "channels", 1)
        self.covariate_channels = validate_integer(
            covariate_channels, "covariate_channels"
        )
        self.patch_size = validate_integer(patch_size, "patch_size", 1)
        self.calendar = validate_calendar(calendar)
        self.dynamic_graph = bool(dynamic_graph)
        self.quantiles = validate_quantiles(quantiles)
        hidden_channels = validate_integer(hidden_channels, "hidden_channels", 1)
        learned_rank = validate_integer(learned_rank, "learned_rank")
        season_rank = validate_integer(season_rank, "season_rank")
        num_layers = validate_integer(num_layers, "num_layers", 1, _MAX_LAYERS)
        graph_degree = validate_integer(graph_degree, "graph_degree", 0, MAX_TERMS - 1)
        time_degree = validate_integer(time_degree, "time_degree", 0, MAX_TERMS - 1)
        if not isinstance(dropout, int | float) or not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be from 0 to 1, but is {dropout!r}")
        self.has_season = bool(season_rank and calendar and node_embeddings)

        num_patches = -(-self.steps // self.patch_size)
        width = num_patches * hidden_channels
        bottleneck = min(num_patches, _BOTTLENECK_PATCHES) * hidden_channels
        known_channels = self.has_season * self.channels + self.covariate_channels
        known_size = (self.steps + self.horizon) * known_channels
        # A patch holds its values, and a flag for each that is missing.
        patch_numel = 2 * self.patch_size * self.channels
        output_count = len(self.quantiles or [0.5]) + self.has_season
        head_size = output_count * self.horizon * self.channels
        season_rows = max(math.prod(self.calendar), self.num_nodes * self.channels)
        season_numel = self.has_season * season_rows * season_rank
        _validate_parameter_sizes(
            {
                "steps or hidden_channels": 2 * bottleneck * width,
                "patch_size or channels": patch_numel * hidden_channels,
                "horizon or channels": head_size * width,
                "steps, horizon or covariate_channels": known_size * bottleneck,
                "num_nodes, steps or hidden_channels": self.num_nodes * width,
                "num_nodes or learned_rank": self.num_nodes * learned_rank,
                "calendar or hidden_channels": max(self.calendar, default=0) * width,
                "calendar, num_nodes or season_rank": season_numel,
            }
        )

        time = Factor.path(num_patches, directed=True)
        self.graphs = ModuleList([self._build_product(graph, time)])
        if learned_rank and node_embeddings:
            learned = AdaptiveFactor(self.num_nodes, learned_rank, low_rank=True)
            self.graphs.append(ProductGraph(nodes=learned, time=time))
        self.blocks = ModuleList(
            Block(
                self._build_filters(hidden_channels, graph_degree, time_degree),
                channels=hidden_channels,
                width=width,
                mlp_width=2 * bottleneck,
                dropout=dropout,
            )
            for _ in range(num_layers)
        )

        self.embed_patch = Linear(patch_numel, hidden_channels)
        self.node_embedding: Embedding | None = None
        if node_embeddings:
            self.node_embedding = Embedding(self.num_nodes, width)
        self.calendar_embeddings = ModuleList(
            Embedding(size, width) for size in self.calendar
        )
        if self.has_season:
            self.season_steps = Embedding(math.prod(self.calendar), season_rank)
            self.season_nodes = Embedding(self.num_nodes * self.channels, season_rank)
        if known_size:
            self.embed_known = Linear(known_size, bottleneck, bias=False)
        self.head = Linear(width, head_size)
        self.reset_parameters()

    def _build_product(self, graph: Any, time: Factor) -> ProductGraph:
        """Return the product of the constructor's ``graph`` and time."""
        if graph is None:
            return ProductGraph(time=time)
        if self.dynamic_graph:
            raise ValueError(
                "with dynamic_graph=True, pass graph to each call, and not to the "
                "constructor"
            )
        if getattr(graph, "ndim", 0) == 3:  # steps, since there is no batch yet
            graph = graph[None]
        if isinstance(graph, Factor) and graph.batch_size not in (None, 1):
            raise ValueError(
                f"graph is a Factor with matrices for {graph.batch_size} samples; pass "
                "it to each call with dynamic_graph=True, or if the matrices are those "
                "of steps, pass the tensor itself"
            )
        nodes = self._read_graph(graph, batch_size=1)
        if nodes.batch_size is None:
            return ProductGraph(nodes=nodes, time=time)
        if nodes.learnable:
            raise ValueError(
                "a graph with a matrix for each step must be constant; to learn it, "
                "set dynamic_graph=True and pass it to each call"
            )
        return ProductGraph(time=time, nodes=nodes)

    def _read_graph(self, graph: Factor | Graph, batch_size: int) -> Factor:
        shape = batch_size, self.steps, self.num_nodes
        return read_node_factor(graph, shape, self.patch_size)

    def _build_filters(
        self, channels: int, graph_degree: int, time_degree: int
    ) -> list[Module]:
        """Return a filter for each of ``self.graphs``."""
        filters: list[Module] = []
        axes = self.graphs[0].names
        if self.dynamic_graph or axes == ("time", "nodes"):
            filters.append(TimeFirst(build_conv(channels, [time_degree, graph_degree])))
        elif axes == ("nodes", "time"):
            filters.append(build_conv(channels, [graph_degree, time_degree]))
        else:
            filters.append(build_conv(channels, [time_degree]))
        if len(self.graphs) > 1:
            filters.append(build_conv(channels, [1, 0], "adjacency"))
        return filters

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
        graph: Factor | Graph | None = None,
    ) -> Tensor:
        """Return the forecast ``[batch, horizon, nodes, channels(, quantiles)]``.

        Args:
            x: The history, ``[batch, steps, nodes, channels]``. NaN is a missing value.
            time: With a ``calendar``, the index of each sample's last history step,
                ``[batch]``. Step 0 starts the shortest cycle, for example at midnight.
            mask: ``False`` marks further values of x as missing.
            covariates: Finite values ``[batch, steps + horizon, nodes, channels]``, or
                only the first ``steps`` of these if the future values are unknown. It
                and ``mask`` may have size 1 for the batch or the nodes.
            graph: With ``dynamic_graph``, one graph in any form, or the matrices
                ``[batch, steps, nodes, nodes]``, with size 1 for the batch or the steps
                if these share them. A patch uses the mean of its steps' matrices.
        """
        x = validate_signal(x)
        self._validate_inputs(x, time=time, mask=mask, covariates=covariates)
        self._validate_presence(graph, "graph", option="dynamic_graph")
        is_observed = x.isnan().logical_not()
        if mask is not None:
            is_observed = is_observed & mask
        inputs = x, is_observed, time, covariates
        graphs: list[Any] = list(self.graphs)
        if graph is not None:
            nodes = self._read_graph(graph, batch_size=x.size(0))
            graphs[0] = ProductGraph(time=graphs[0][0], nodes=nodes)
        chunk_size = self._get_chunk_size(x, graphs[0])
        if chunk_size is None:
            return self._forecast(*inputs, graphs=graphs)
        forecasts = []
        for start in range(0, len(x), chunk_size):
            chunk = [_select_rows(z, slice(start, start + chunk_size)) for z in inputs]
            forecasts.append(self._forecast(*chunk, graphs=graphs))
        return torch.cat(forecasts)

    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Return the MAE, or with ``quantiles`` the mean pinball loss.

        Targets that are NaN are left out. If all are, the loss is 0.

        Args:
            prediction: The output of :meth:`forward`, on the scale of ``target``.
            target: ``[batch, horizon, nodes, channels]``.
        """
        target = validate_signal(target, "target")
        sizes = {f"target.size({i})": [size] for i, size in enumerate(target.shape)}
        if self.quantiles:
            sizes["quantiles"] = [len(self.quantiles)]
            target = target.unsqueeze(-1)
        validate_tensor(prediction, "prediction", sizes, device=target.device)
        is_observed = target.isnan().logical_not().expand_as(prediction)
        error = (target - prediction).where(is_observed, 0)
        error = error.to(torch.promote_types(error.dtype, torch.float32))
        if self.quantiles:
            levels = error.new_tensor(self.quantiles)
            losses = torch.maximum(levels * error, (levels - 1) * error)
        else:
            losses = error.abs()
        return losses.sum() / is_observed.sum().clamp(min=1)

    def _get_chunk_size(self, x: Tensor, graph: ProductGraph) -> int | None:
        """Return how many samples to run at a time, or ``None`` for all.

        A large CPU tensor exceeds the cache, and its pages fault at every allocation.
        A dense graph is excluded, since each chunk might normalize it again.
        """
        if is_tracing() or not x.is_cpu or any(f.is_dense for f in graph.factors):
            return None
        size = max(_CHUNK_NUMEL // (self.num_nodes * self.head.in_features), 1)
        if size >= len(x):
            return None
        return size

    def _forecast(
        self,
        x: Tensor,
        is_observed: Tensor,
        time: Tensor | None,
        covariates: Tensor | None,
        *,
        graphs: list[ProductGraph],
    ) -> Tensor:
        x = fill_forward(x, is_observed)
        # From here on, nodes precede steps: h is [batch, nodes, patches × hidden].
        h = self._embed_history(x, is_observed)
        known = []  # each is [batch, nodes, steps + horizon, *]
        if time is not None:
            h = h + self._embed_calendar(time)[:, None]
            if self.has_season:
                season = self._compute_season(time)
                known.append(season)
        if covariates is not None:
            padding = (0, 0, 0, self.steps + self.horizon - covariates.size(1))
            by_node = F.pad(covariates.to(x.dtype).transpose(1, 2), padding)
            known.append(by_node.expand(x.size(0), self.num_nodes, -1, -1))
        if known:
            embedding = self.embed_known(torch.cat(known, -1).flatten(2))
            h = h + F.pad(embedding, (h.size(-1) - embedding.size(-1), 0))

        for block in self.blocks:
            h = block(h, graphs)

        # [batch, nodes, quantiles, horizon, channels]
        change = self.head(h).unflatten(-1, (-1, self.horizon, self.channels))
        if self.has_season:  # the head's last output scales the profile's own change
            future = season[:, :, None, self.steps - 1 :]
            season_change = future[..., 1:, :] - future[..., :1, :]
            change = change[:, :, :-1] + (1 + change[:, :, -1:]) * season_change
        forecast = x[:, -1:, ..., None] + change.permute(0, 3, 1, 4, 2)
        if self.quantiles:
            return forecast.sort(-1).values
        return forecast.squeeze(-1)

    def _embed_history(self, x: Tensor, is_observed: Tensor) -> Tensor:
        """Return the embedding of each node's patches, ``[batch, nodes, width]``."""
        is_missing = is_observed.logical_not().to(x.dtype)
        features = torch.cat([x, is_missing], -1).transpose(1, 2)
        features = F.pad(features, (0, 0, -self.steps % self.patch_size, 0))
        patches = features.unflatten(2, (-1, self.patch_size)).flatten(3)
        h = self.embed_patch(patches).flatten(2)
        if self.node_embedding is not None:
            h = h + self.node_embedding.weight
        return h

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
        *,
        time: Tensor | None,
        mask: Tensor | None,
        covariates: Tensor | None,
    ) -> None:
        sizes = {
            "batch": [x.size(0)],
            "steps": [self.steps],
            "nodes": [self.num_nodes],
            "channels": [self.channels],
        }
        validate_tensor(x, "x", sizes)
        check_dtype_and_device(x, self.head.weight)
        self._validate_presence(time, "time", option="calendar")
        self._validate_presence(covariates, "covariates", option="covariate_channels")
        if time is not None:
            validate_time(time, x)
        if mask is not None:
            validate_mask(mask, x)
        if covariates is not None:
            validate_covariates(
                covariates, x, horizon=self.horizon, channels=self.covariate_channels
            )

    def _validate_presence(self, value: object, name: str, option: str) -> None:
        """Raise an error unless an input is passed exactly if its ``option`` is set."""
        setting = getattr(self, option)
        if setting and value is None:
            raise ValueError(
                f"the model has {option}={setting}, so {name} must be passed"
            )
        if not setting and value is not None:
            raise ValueError(
                f"the model has {option}={setting}, so {name} must be None"
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any
    ) -> None:
        resize_forecaster(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.num_nodes}, steps={self.steps}, "
            f"horizon={self.horizon}, channels={self.channels})"
        )


def _select_rows(tensor: Any, rows: slice) -> Any:
    """Return these samples of an input, which may be ``None`` or shared by all."""
    if tensor is None or len(tensor) == 1:
        return tensor
    return tensor[rows]


def _validate_parameter_sizes(sizes: dict[str, int]) -> None:
    """Reject the options that make a parameter too large, before it is allocated."""
    for options, size in sizes.items():
        if size > MAX_PARAMETERS:
            raise ValueError(
                f"a parameter of the model needs {size:,} values, above the limit of "
                f"{MAX_PARAMETERS:,}; lower {options}"
            )
