"""The weighted edges along one axis, as an edge list or as a matrix.

An adjacency is immutable, so its cache needs no invalidation. A constant factor keeps
one adjacency, and a learnable factor creates a new one for each call.
"""

import abc
import contextlib
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torch_geometric_product import ops
from torch_geometric_product._compat import (
    is_func_transform_active,
    is_strict_tracing,
    is_tracing,
    leave_inference_mode,
    suspend_tracing,
)
from torch_geometric_product._graph_io import Edges
from torch_geometric_product._validation import validate_edge_attr, validate_graph_size
from torch_geometric_product.product.edges import select_columns

type End = Literal["source", "target"]

WELL_SCALED_RANGE = 1e-9, 1e9
"""Weights for which no product of two degrees overflows or underflows in float32."""


class Entries(NamedTuple):
    """A value for each edge but the self loops, and one for each node, or ``None``."""

    off_diagonal: Tensor
    diagonal: Tensor | None = None


class Cache:
    """The results that follow from an immutable value.

    Args:
        is_persistent: Whether the value outlives the call that creates it. The results
            are then plain tensors, whatever mode the first call runs in.
    """

    def __init__(self, is_persistent: bool) -> None:
        self.is_persistent = (
            is_persistent and not is_tracing() and not is_func_transform_active()
        )
        self._results: dict[Hashable, Any] = {}

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if is_tracing():  # a program that read the cache would often recompile
            if not self.is_persistent or is_strict_tracing():
                return compute()
            with suspend_tracing():  # torch.export stores the result, not its steps
                return compute()
        if key in self._results:
            return self._results[key]
        if is_func_transform_active():  # its tensors must not outlive it
            return compute()
        with leave_inference_mode() if self.is_persistent else contextlib.nullcontext():
            self._results[key] = result = compute()
        return result


class EdgePattern:
    """The edges of a graph, without their values.

    Args:
        index: All edges, of shape ``[2, E]``.
        num_nodes: The number of nodes.
        split_ids: The indices of the other edges and of the self loops, or ``None`` if
            there is no self loop.
        offsets: The sorted distinct non-zero values of ``source - target``, if few.
        is_persistent: As in :class:`Cache`.
        allow_dense: Whether a dense or banded format may store zeros. They spread a
            NaN, to other graphs of a batch or backward in time.
        is_temporary: Whether the edges serve too few calls to amortize a GPU sort.

    Attributes:
        source: The first node of each edge but the self loops.
        target: Its second node.
        rank: Each node's position along a path or cycle that is not numbered in order.
    """

    rank: Tensor | None = None

    def __init__(
        self,
        index: Tensor,
        num_nodes: int,
        *,
        split_ids: tuple[Tensor, Tensor] | None = None,
        offsets: tuple[int, ...] | None = None,
        is_persistent: bool = False,
        allow_dense: bool = False,
        is_temporary: bool = False,
    ) -> None:
        self.index = index
        self.num_nodes = num_nodes
        self.split_ids = split_ids
        self.offsets = offsets
        self.allow_dense = allow_dense
        self.is_temporary = is_temporary or not is_persistent
        self.cache = Cache(is_persistent)
        if split_ids is not None:
            index = select_columns(index, split_ids[0])
        self.source, self.target = index.unbind()

    @staticmethod
    def analyze(
        index: Tensor, num_nodes: int, allow_dense: bool = False
    ) -> EdgePattern:
        """Find the self loops and the offsets, so that no layer has to read them."""
        split_ids = offsets = None
        if not index.is_meta:
            differences = torch.sub(*index.unbind())
            distinct = _find_distinct(differences, ops.MAX_DIAGONALS + 1)
            if distinct is not None and len(distinct - {0}) <= ops.MAX_DIAGONALS:
                offsets = tuple(sorted(distinct - {0}))
            if (distinct is None or 0 in distinct) and not differences.all():
                is_loop = differences == 0
                split_ids = (~is_loop).nonzero()[:, 0], is_loop.nonzero()[:, 0]
        return EdgePattern(
            index,
            num_nodes,
            split_ids=split_ids,
            offsets=offsets,
            is_persistent=True,
            allow_dense=allow_dense,
        )

    def replace_index(self, index: Tensor) -> EdgePattern:
        """Return the pattern of the same edges on the device of ``index``."""
        if index is self.index:
            return self
        split_ids = None
        if self.split_ids is not None:
            edge_ids, loop_ids = self.split_ids
            split_ids = edge_ids.to(index.device), loop_ids.to(index.device)
        pattern = EdgePattern(
            index,
            self.num_nodes,
            split_ids=split_ids,
            offsets=self.offsets,
            is_persistent=True,
            allow_dense=self.allow_dense,
        )
        if self.rank is not None:
            pattern.rank = self.rank.to(index.device)
        return pattern

    def plan_matrix(self, has_diagonal: bool) -> Callable[[Tensor], ops.Matrix]:
        """Return the function from concatenated :class:`Entries` to their matrix."""
        row = self.target
        col = self.source
        offsets = self.offsets if self.allow_dense else None
        if has_diagonal:
            nodes = torch.arange(self.num_nodes, device=row.device)
            row = torch.cat([row, nodes])
            col = torch.cat([col, nodes])
            if offsets is not None:
                offsets = tuple(sorted((0, *offsets)))
        # A comparison of formats would restrict a traced length.
        allow_dense = (
            self.allow_dense and self.rank is None and self.cache.is_persistent
        )
        return ops.plan_matrix(
            row,
            col,
            self.num_nodes,
            offsets=offsets,
            allow_dense=allow_dense,
            is_temporary=self.is_temporary,
        )


class Adjacency(abc.ABC):
    """The operations from which normalizations are written once for all formats.

    An *edge value* has the shape of :meth:`get_weight`, and a *node value* is
    ``[*batch_shape, num_nodes]``. The code that creates an adjacency may set its
    optional attributes; after that, nothing changes it.

    Attributes:
        weight: The given weights in any shape, or ``None`` for an unweighted graph.
        batch_shape: ``()``, or the shape of a stack of matrices for samples and steps.
        offsets: As in :class:`EdgePattern`.
        rank: Likewise.
        lambda_max: The values of the ``lambda_max`` attribute that the user gave.
        sample_index: Each node's sample in a ``ProductBatch``. Each sample then has its
            own ``lambda_max``.
        mask: An ``Explainer``'s scale for each edge's message.
        label_fibers: Returns each node's fiber, if the nodes form several fibers.
        is_well_scaled: Whether all weights are known to be in ``WELL_SCALED_RANGE``.
    """

    num_nodes: int
    device: torch.device
    weight: Tensor | None
    cache: Cache
    batch_shape: tuple[int, ...] = ()
    offsets: tuple[int, ...] | None = None
    rank: Tensor | None = None
    lambda_max: tuple[float, ...] = ()
    sample_index: Tensor | None = None
    mask: Tensor | None = None
    label_fibers: Callable[[], Tensor] | None = None
    is_well_scaled = False

    @abc.abstractmethod
    def get_edges(self) -> Edges:
        """Return all edges, self loops included, in the order that the user gave."""

    @abc.abstractmethod
    def get_weight(self, dtype: torch.dtype) -> Tensor:
        """Return the weights without self loops, with at least this precision."""

    @abc.abstractmethod
    def get_indicator(self, weight: Tensor) -> Tensor:
        """Return the edge value that is 1 on each edge, with the dtype of weight."""

    @abc.abstractmethod
    def sum_at(self, end: End, edge_values: Tensor) -> Tensor:
        """Return, for each node, the sum over the edges of which it is that end."""

    @abc.abstractmethod
    def gather(self, end: End, node_values: Tensor) -> Tensor:
        """Return, for each edge, the value of that end."""

    @abc.abstractmethod
    def sum_loops(self, dtype: torch.dtype, weighted: bool) -> Tensor | None:
        """Return each node's total weight or number of self loops, if there are any."""

    @abc.abstractmethod
    def fill_loops(self, dtype: torch.dtype, fill: float) -> Tensor:
        """Return the weight of each node's self loop, or ``fill`` if it has none."""

    @abc.abstractmethod
    def build_matrix(self, entries: Entries) -> ops.Matrix:
        """Return the matrix ``[target, source]``, in the backend's best format."""

    def select(
        self, pattern: EdgePattern, edge_ids: Tensor, label_fibers: Callable[[], Tensor]
    ) -> SparseAdjacency:
        """Return the graph whose edge k has the values of edge ``edge_ids[k]``."""
        _, weight, _, attr = self.get_edges()
        selection = SparseAdjacency(
            pattern,
            _select_rows(weight, edge_ids),
            _select_rows(attr, edge_ids),
            is_persistent=self.cache.is_persistent,
        )
        selection.label_fibers = label_fibers
        selection.mask = _select_rows(self.mask, edge_ids)
        selection.is_well_scaled = self.is_well_scaled
        return selection

    def get_operator(self, dtype: torch.dtype) -> ops.Matrix | None:
        """Return the unnormalized matrix, if it is stored as one."""
        return None


class SparseAdjacency(Adjacency):
    """An edge list. ``weight``, ``attr`` and ``mask`` follow ``pattern.index``."""

    def __init__(
        self,
        pattern: EdgePattern,
        weight: Tensor | None = None,
        attr: Tensor | None = None,
        *,
        is_persistent: bool = False,
    ) -> None:
        self.pattern = pattern
        self.weight = weight
        self.attr = attr
        self.num_nodes = pattern.num_nodes
        self.offsets = pattern.offsets
        self.rank = pattern.rank
        self.device = pattern.index.device
        self.cache = Cache(is_persistent)
        self.is_well_scaled = weight is None

    def get_edges(self) -> Edges:
        return Edges(self.pattern.index, self.weight, self.num_nodes, self.attr)

    def get_weight(self, dtype: torch.dtype) -> Tensor:
        if self.weight is None:
            return torch.ones_like(self.pattern.source, dtype=dtype)
        return _promote(self.remove_loops(self.weight), dtype)

    def get_indicator(self, weight: Tensor) -> Tensor:
        return torch.ones_like(weight)

    def sum_at(self, end: End, edge_values: Tensor) -> Tensor:
        total = edge_values.new_zeros(self.num_nodes)
        return total.scatter_add(0, getattr(self.pattern, end), edge_values)

    def gather(self, end: End, node_values: Tensor) -> Tensor:
        return node_values.index_select(0, getattr(self.pattern, end))

    def sum_loops(self, dtype: torch.dtype, weighted: bool) -> Tensor | None:
        if self.pattern.split_ids is None:
            return None
        node, weight = self._list_loops(dtype, weighted)
        return weight.new_zeros(self.num_nodes).scatter_add(0, node, weight)

    def fill_loops(self, dtype: torch.dtype, fill: float) -> Tensor:
        diagonal = self.pattern.index.new_full((self.num_nodes,), fill, dtype=dtype)
        if self.pattern.split_ids is None:
            return diagonal
        node, weight = self._list_loops(dtype, weighted=True)
        return diagonal.index_put((node,), weight)

    def build_matrix(self, entries: Entries) -> ops.Matrix:
        value, diagonal = entries
        if self.mask is not None:
            value = value * self.remove_loops(self.mask).to(value.dtype)
        has_diagonal = diagonal is not None
        fill_matrix = self.pattern.cache.get_or_compute(
            ("plan", has_diagonal, ops.get_backend(value).name),
            lambda: self.pattern.plan_matrix(has_diagonal),
        )
        if diagonal is not None:
            value = torch.cat([value, diagonal])
        return fill_matrix(value)

    def remove_loops(self, values: Tensor) -> Tensor:
        """Return the rows of ``values [E, ...]`` that belong to no self loop."""
        if self.pattern.split_ids is None:
            return values
        return values.index_select(0, self.pattern.split_ids[0])

    def _list_loops(self, dtype: torch.dtype, weighted: bool) -> tuple[Tensor, Tensor]:
        """Return the node and the masked weight of each self loop."""
        assert self.pattern.split_ids is not None
        loop_ids = self.pattern.split_ids[1]
        node = self.pattern.index[0].index_select(0, loop_ids)
        if self.weight is None or not weighted:
            weight = torch.ones_like(node, dtype=dtype)
        else:
            weight = self.weight.index_select(0, loop_ids).to(dtype)
        if self.mask is not None:
            weight = weight * self.mask.index_select(0, loop_ids).to(dtype)
        return node, weight


class DenseAdjacency(Adjacency):
    """A matrix ``[*batch_shape, target, source]``, whose zero entries are no edges.

    Args:
        weight: The user's matrix, which may lack the last nodes.
        num_nodes: The number of nodes.
        attr: A row for each entry of ``weight``, or for each non-zero one.
        is_transposed: Whether ``weight`` is ``[target, source]``.
        is_persistent: As in :class:`Cache`.
    """

    weight: Tensor

    def __init__(
        self,
        weight: Tensor,
        num_nodes: int,
        attr: Tensor | None = None,
        *,
        is_transposed: bool = False,
        is_persistent: bool = False,
    ) -> None:
        self.weight = weight
        self.num_nodes = num_nodes
        self.attr = attr
        self.is_transposed = is_transposed
        self.device = weight.device
        self.batch_shape = tuple(weight.shape[:-2])
        self.cache = Cache(is_persistent)

    def get_matrix(self) -> Tensor:
        """Return ``[*batch_shape, target, source]``, self loops included."""
        matrix = self.weight
        if padding := self.num_nodes - matrix.size(-1):
            matrix = torch.nn.functional.pad(matrix, (0, padding, 0, padding))
        if self.is_transposed:
            return matrix
        return matrix.mT

    def get_operator(self, dtype: torch.dtype) -> ops.Matrix:
        return ops.DenseMatrix(self.get_matrix().to(dtype))

    def get_edges(self) -> Edges:
        if self.batch_shape:
            raise ValueError(
                "the factor has one matrix for each sample, so it has no single edge "
                "list; use AnisotropicConv or a GCN, SAGE, GIN, GraphConv or Cheb "
                "conv, or create a Factor of one matrix"
            )
        return self.cache.get_or_compute("edges", self._list_entries)

    def _list_entries(self) -> Edges:
        index = self.weight.nonzero().t().contiguous()
        entry_ids = index[0] * self.weight.size(1) + index[1]
        attr = self.attr
        if attr is not None and attr.shape[:1] == (self.weight.numel(),):
            attr = attr[entry_ids]
        validate_edge_attr(attr, len(entry_ids))
        if self.is_transposed:
            index = index.flip(0)
        return Edges(index, self.weight.reshape(-1)[entry_ids], self.num_nodes, attr)

    def get_weight(self, dtype: torch.dtype) -> Tensor:
        matrix = _promote(self.get_matrix(), dtype)
        is_loop = torch.eye(self.num_nodes, dtype=torch.bool, device=self.device)
        return matrix.masked_fill(is_loop, 0)

    def get_indicator(self, weight: Tensor) -> Tensor:
        return weight.ne(0).to(weight.dtype)

    def sum_at(self, end: End, edge_values: Tensor) -> Tensor:
        return edge_values.sum(_OTHER_END_DIMS[end])

    def gather(self, end: End, node_values: Tensor) -> Tensor:
        return node_values.unsqueeze(_OTHER_END_DIMS[end])

    def sum_loops(self, dtype: torch.dtype, weighted: bool) -> Tensor:
        loops = self.get_matrix().diagonal(dim1=-2, dim2=-1).to(dtype)
        if weighted:
            return loops
        return self.get_indicator(loops)

    def fill_loops(self, dtype: torch.dtype, fill: float) -> Tensor:
        loops = self.sum_loops(dtype, weighted=True)
        return loops.where(loops != 0, fill)

    def build_matrix(self, entries: Entries) -> ops.Matrix:
        value, diagonal = entries
        if diagonal is not None:
            value = value + diagonal.diag_embed()
        return ops.DenseMatrix(value)


class LowRankAdjacency(DenseAdjacency):
    """The matrix ``U Vᵀ``, for ``weight [2, n, rank]`` that stacks U and V.

    Only a normalization or an edge list builds its n × n entries.
    """

    def __init__(self, weight: Tensor, has_loops: bool = True) -> None:
        super().__init__(weight, weight.size(1))
        self.batch_shape = ()
        self.has_loops = has_loops

    def get_matrix(self) -> Tensor:
        validate_graph_size(
            self.num_nodes**2,
            "the matrix of a low-rank factor",
            "use AnisotropicConv with normalization='adjacency'",
        )
        left, right = self.weight.unbind()
        matrix = self.cache.get_or_compute("matrix", lambda: left @ right.t())
        if self.has_loops:
            return matrix
        return matrix - matrix.diagonal().diag_embed()

    def get_operator(self, dtype: torch.dtype) -> ops.Matrix:
        return ops.LowRankMatrix(self.weight.to(dtype), has_diagonal=self.has_loops)

    def get_edges(self) -> Edges:
        return DenseAdjacency(self.get_matrix().t(), self.num_nodes).get_edges()


_OTHER_END_DIMS = {"source": -2, "target": -1}


def _promote(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, dtype))


def _select_rows(values: Tensor | None, row_ids: Tensor) -> Tensor | None:
    if values is None:
        return None
    if not is_tracing() and row_ids.numel() == 0:  # a view needs no launch
        return values[:0]
    return values.index_select(0, row_ids)


def _find_distinct(values: Tensor, max_count: int) -> set[int] | None:
    """Return the distinct values, or ``None`` if there are over ``max_count``."""
    # A sample rejects most graphs, and leaves few values of the others to be sorted.
    step = values.numel() // 256 + 1
    distinct = set(values[::step].tolist())
    if len(distinct) <= max_count and step > 1:
        is_new = torch.ones_like(values, dtype=torch.bool)
        for value in distinct:
            is_new &= values != value
        distinct.update(values[is_new].unique()[: max_count + 1].tolist())
    if len(distinct) > max_count:
        return None
    return distinct
