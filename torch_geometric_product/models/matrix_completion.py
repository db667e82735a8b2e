"""Predicts the missing entries of a matrix whose rows and columns lie on graphs."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Parameter, ParameterList, ReLU, Sequential
from torch_geometric.nn.inits import reset

from torch_geometric_product import ops
from torch_geometric_product._compat import (
    check_tensor,
    is_exporting,
    is_func_transform_active,
)
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._validation import (
    to_edge_weight,
    validate_indices,
    validate_integer,
)
from torch_geometric_product.models._sampled_filter import SampledFilter, can_sample
from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.product import ProductGraph
from torch_geometric_product.product.node_order import reject_dtensor

HEAD_CHANNELS = 32
BIAS_PRIORS = (5, 3)  # ridge penalties of the user and the item biases
COUNT_PRIOR = 10  # shrinks the embedding of a user or item with few ratings
ENTRY_OPERATIONS = 40  # sampled operations that take as long as one dense entry
MAX_RATING_MATRIX_ENTRIES = 2**28  # of a filter that runs on all of them


class MatrixCompletion(Serializable, torch.nn.Module):
    r"""Predicts ratings from known ones, on the product of a user and an item graph.

    .. math::
        \hat{r}_{ui} = \mu + b_u + b_i + \mathbf{p}_u^\top \mathbf{q}_i +
        \mathrm{MLP}\left(\mathrm{conv}(\mathbf{X})_{ui}, \dots\right)

    The mean and the biases are averages of the known ratings. :math:`\mathbf{X}` is a
    signal on the product with two channels: the residual of those averages, and a mask
    of the known ratings. An ``AnisotropicConv`` filters it, and learned linear
    maps of its rows and columns give :math:`\mathbf{p}_u` and :math:`\mathbf{q}_i`. The
    MLP also receives the other terms, and the user's and the item's rating counts.

    Ratings are the model's input, so new ratings take effect without retraining. They
    may have any scale. Train with :meth:`loss`, which masks the predicted ratings.

    The filter is computed only at the queries, so time and memory grow with the numbers
    of ratings, queries, users and items, and not with users × items. The manual's page
    on models lists the cases in which the filter covers all entries instead.

    Args:
        graph: The product of the users' graph and the items' graph, in that order.
        channels: The number of filter output channels; 0 disables it.
        rank: The size of :math:`\mathbf{p}_u` and :math:`\mathbf{q}_i`; 0 omits them.
        dropout: The probability of dropping an entry of those embeddings.
        **kwargs: Passed to ``AnisotropicConv``, such as ``isotropic=True``.

    Shapes:
        - ``edge_index`` is ``[2, num_known]``: users in row 0 and items in row 1.
        - ``rating`` is ``[num_known]``.
        - ``edge_label_index`` is ``[2, num_queries]``; the output is ``[num_queries]``.

    Example:
        >>> model = MatrixCompletion(ProductGraph.grid(3, 4))
        >>> known = torch.tensor([[0, 0, 2], [1, 3, 1]])
        >>> rating = torch.tensor([5, 2, 4])
        >>> model.loss(known, rating).backward()
        >>> model.eval()(known, rating, torch.tensor([[2], [3]])).shape
        torch.Size([1])
    """

    def __init__(
        self,
        graph: ProductGraph,
        channels: int = 4,
        rank: int = 128,
        dropout: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.channels = validate_integer(channels, "channels")
        self.rank = validate_integer(rank, "rank")
        self.graph = _validate_graph(graph)
        self.conv = None
        if self.channels:
            self.conv = AnisotropicConv(2, self.channels, **kwargs)
            if not can_sample(self.conv, graph):
                _validate_entry_count(math.prod(graph.shape))
        # A user's embedding sums over both channels of all items, and vice versa.
        self.embeddings = ParameterList(
            Parameter(torch.empty(2 * size, self.rank)) for size in graph.shape[::-1]
        )
        self.dropout = torch.nn.Dropout(dropout)
        self.head = Sequential(
            Linear(5 + self.channels, HEAD_CHANNELS), ReLU(), Linear(HEAD_CHANNELS, 1)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for embedding in self.embeddings:
            torch.nn.init.normal_(embedding, std=0.03)
        reset(self.head)
        if self.conv is not None:
            self.conv.reset_parameters()

    def forward(
        self, edge_index: Tensor, rating: Tensor, edge_label_index: Tensor
    ) -> Tensor:
        """Predict the ratings at ``edge_label_index`` from those at ``edge_index``."""
        known, score, mean, std = self._read_ratings(edge_index, rating, min_count=1)
        query = self._read_pairs(edge_label_index, "edge_label_index")
        return mean + std * self._predict(known, score, query)

    def loss(
        self,
        edge_index: Tensor,
        rating: Tensor,
        hidden: float = 0.25,
        penalty: float = 40.0,
    ) -> Tensor:
        """Mask a random subset of the ratings, and predict it from the others.

        Args:
            edge_index: The user and the item of each training rating.
            rating: The training ratings.
            hidden: The fraction of the ratings to mask.
            penalty: The weight of the embeddings' squared norm, relative to the sum of
                squared errors.

        Returns:
            The penalized mean squared error, in units of the ratings' variance.
        """
        if not 0 < hidden < 1:
            raise ValueError(f"hidden must lie between 0 and 1, but is {hidden}")
        if not penalty >= 0:
            raise ValueError(f"penalty must be at least 0, but is {penalty}")
        pairs, score, _, _ = self._read_ratings(edge_index, rating, min_count=2)
        order = torch.randperm(len(score), device=score.device)
        is_input = order >= max(int(hidden * len(score)), 1)
        prediction = self._predict(
            pairs[:, is_input], score[is_input], pairs[:, ~is_input]
        )
        norm = sum(embedding.square().sum() for embedding in self.embeddings)
        mse = (prediction - score[~is_input]).square().mean()
        return mse + penalty * norm / len(score)

    def _predict(self, known: Tensor, score: Tensor, query: Tensor) -> Tensor:
        """Run :meth:`forward` on standardized ratings."""
        counts = [
            _count_indices(index, size).to(score.dtype)
            for index, size in zip(known, self.graph.shape, strict=True)
        ]
        biases = _fit_biases(known, score, counts)
        residual = score - sum(_gather_pairs(biases, known))
        signal = torch.stack([residual, torch.ones_like(residual)], dim=1)

        terms = _gather_pairs(biases, query)
        if self.rank:
            embeddings = self._embed(known, signal, counts=counts, query=query)
            terms.append(ops.sddmm(*query, *embeddings))
        else:
            terms.append(torch.zeros_like(terms[0]))
        features = terms + _gather_pairs(
            [count.log1p() / 2 - 2 for count in counts], query
        )
        if self.conv is not None:
            # Most of the signal is zero, so its averages need scaling up.
            features.append(4 * self._filter_signal(known, signal, query))
        return self.head(torch.column_stack(features))[:, 0] + sum(terms)

    def _embed(
        self, known: Tensor, signal: Tensor, *, counts: list[Tensor], query: Tensor
    ) -> list[Tensor]:
        """Return p and q, both padded to the larger of the two factors."""
        shape = self.graph.shape
        size = max(shape)
        if [len(table) // 2 for table in self.embeddings] != [*shape[::-1]]:
            raise ValueError(
                f"graph was replaced by one of shape {shape}, which the embeddings do "
                "not have; create a new MatrixCompletion"
            )
        if not is_exporting() and query.size(1) < size:  # compute only queried rows
            is_queried = [_count_indices(index, size) > 0 for index in query]
            is_used = torch.logical_or(*_gather_pairs(is_queried, known))
            known = known[:, is_used]
            signal = signal[is_used]
        build_matrix = ops.plan_matrix(known[0], known[1], size)
        values = signal.to(ops.get_accumulator_dtype(signal.dtype)).t().contiguous()
        matrices = [*map(build_matrix, values)]
        embeddings = []
        for table, count in zip(self.embeddings, counts, strict=True):
            channels = F.pad(table, (0, 0, 0, 2 * size - len(table))).view(size, 2, -1)
            first, second = (ops.spmm(matrices[c], channels[:, c], 0) for c in (0, 1))
            scale = (F.pad(count, (0, size - len(count))) + COUNT_PRIOR).rsqrt()
            embeddings.append(self.dropout(scale[:, None] * (first + second)))
            matrices = [matrix.t() for matrix in matrices]
        return embeddings

    @torch.compiler.disable
    def _filter_signal(self, known: Tensor, signal: Tensor, query: Tensor) -> Tensor:
        """Return the filter at the queries, from all entries if that is cheaper."""
        conv = self.conv
        assert conv is not None
        size = math.prod(self.graph.shape)
        is_constant = not (
            signal.requires_grad or is_func_transform_active() or is_exporting()
        )
        if is_constant and can_sample(conv, self.graph):
            sampled = SampledFilter(conv, self.graph)
            if size > MAX_RATING_MATRIX_ENTRIES or (
                signal.is_cpu
                and sampled.count_operations(len(signal), query)
                < ENTRY_OPERATIONS * size
            ):
                return sampled(known, signal, query)
        _validate_entry_count(size)
        shape = self.graph.shape
        cells = (known[0] * shape[1] + known[1])[:, None].expand_as(signal)
        x = signal.new_zeros(size, 2).scatter_add_(0, cells, signal)
        return conv(x.unflatten(0, shape), self.graph)[query[0], query[1]]

    def _read_ratings(
        self, edge_index: Tensor, rating: Tensor, min_count: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the pairs, their standardized ratings, and the mean and std."""
        reject_dtensor(rating, "rating")
        pairs = self._read_pairs(edge_index, "edge_index")
        if pairs.size(1) < min_count:
            raise ValueError(
                f"the number of known ratings must be at least {min_count}, but is "
                f"{pairs.size(1)}"
            )
        value = to_edge_weight(rating, pairs.size(1), "rating")
        if value is None:
            raise TypeError("rating must hold a number for each pair, but is None")
        value = value.to(self.embeddings[0])
        std, mean = torch.std_mean(value, correction=0)
        check_tensor(
            value.isfinite().all(),
            "rating holds NaN or infinite values; remove those pairs",
            may_synchronize=True,
        )
        return pairs, (value - mean) / std.where(std > 0, 1), mean, std

    def _read_pairs(self, value: Tensor, name: str) -> Tensor:
        reject_dtensor(value, name)
        pairs = validate_indices(value, name).to(self.embeddings[0].device)
        if pairs.dim() != 2 or len(pairs) != 2:
            raise ValueError(
                f"{name} must have shape [2, num_pairs], with users in row 0, but "
                f"has {list(pairs.shape)}; if each row is a pair, pass {name}.t()"
            )
        for index, size, kind in zip(
            pairs, self.graph.shape, ("user", "item"), strict=True
        ):
            _validate_range(index, size, name=name, kind=kind)
        return pairs

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.graph.shape}, channels={self.channels}, "
            f"rank={self.rank})"
        )


def _gather_pairs(tables: list[Tensor], pairs: Tensor) -> list[Tensor]:
    """Index the user table by ``pairs[0]``, and the item table by ``pairs[1]``."""
    return [t.index_select(0, index) for t, index in zip(tables, pairs, strict=True)]


def _count_indices(index: Tensor, size: int) -> Tensor:
    """Return ``bincount``, with a shape that does not depend on the values."""
    return index.new_zeros(size).scatter_add_(0, index, torch.ones_like(index))


def _fit_biases(known: Tensor, score: Tensor, counts: list[Tensor]) -> list[Tensor]:
    """Return the user and item biases, by alternating ridge regression."""
    biases = [torch.zeros_like(count) for count in counts]
    for side in (1, 0) * 3:
        residual = score - biases[1 - side][known[1 - side]]
        total = torch.zeros_like(counts[side]).scatter_add_(0, known[side], residual)
        biases[side] = total / (counts[side] + BIAS_PRIORS[side])
    return biases


def _validate_range(index: Tensor, size: int, *, name: str, kind: str) -> None:
    """Reject an index that is no user or no item, as ``kind`` says."""
    is_invalid = (index < 0) | (index >= size)
    hint = "number users and items each from 0, and put users first"
    if is_exporting():
        message = f"{name} holds an index of {kind}s that is out of range; {hint}"
        check_tensor(~is_invalid.any(), message, may_synchronize=False)
    elif is_invalid.any():
        raise ValueError(
            f"{name} holds {kind} {int(index[is_invalid][0]):,}, but the graph has "
            f"{size:,} {kind}s; {hint}"
        )


def _validate_graph(graph: ProductGraph) -> ProductGraph:
    if not isinstance(graph, ProductGraph):
        raise TypeError(
            f"graph must be a ProductGraph, but is a {type(graph).__name__}; pass "
            "ProductGraph(user_graph, item_graph)"
        )
    if graph.num_factors != 2:
        raise ValueError(
            f"graph must have two factors, users and items, but has shape "
            f"{graph.shape}; merge axes with graph.regroup"
        )
    graph._validate_fixed_shape("MatrixCompletion")
    return graph


def _validate_entry_count(count: int) -> None:
    if count > MAX_RATING_MATRIX_ENTRIES:
        raise ValueError(
            f"the filter would run on all {count:,} entries of the matrix, above the "
            f"limit of {MAX_RATING_MATRIX_ENTRIES:,}; to run it only at the queries, "
            "use constant sparse factors, constant ratings and isotropic=False, "
            "and do not export the model"
        )
