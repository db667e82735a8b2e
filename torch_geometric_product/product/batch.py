"""A mini-batch of different Cartesian products, held as batches of their factors."""

import copy
import functools

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.utils import cumsum, scatter

from torch_geometric_product import ops
from torch_geometric_product._compat import is_func_transform_active
from torch_geometric_product._graph_io import Edges, WeightKey
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._validation import (
    validate_choice,
    validate_graph_size,
    validate_integer,
)
from torch_geometric_product.ops.ragged.layout import RaggedLayout
from torch_geometric_product.product._ragged_factor import (
    RaggedAxis,
    RaggedFactor,
    read_ragged_factor,
)
from torch_geometric_product.product.domains.base import (
    Domain,
    SharedGraph,
    check_device,
    check_factor_count,
)
from torch_geometric_product.product.domains.ragged import ExpandedDomain, RaggedDomain
from torch_geometric_product.product.factor import Factor
from torch_geometric_product.product.graph import ProductGraph


class ProductBatch(Serializable, SharedGraph):
    r"""A mini-batch whose sample i is the product of graph i of each factor.

    A signal has a row for each node of each product: one sample after another, each in
    row-major order. A layer computes what it would on each sample's own
    :class:`ProductGraph`. Create the object in ``forward``, once for all layers.

    Args:
        *factors: One ``Batch`` for each axis, all of equal length and on one device.
            Weights, ``edge_attr`` and ``lambda_max`` are read as for a :class:`Factor`.
        weight: The attribute that holds the weights, as for a :class:`Factor`.

    Shapes:
        Signals are ``[..., num_nodes, C]``, and a factor's features are ``[..., n, C]``
        for the n nodes of its ``Batch``.

    Example:
        >>> paths = [ProductGraph.grid(n).to_data() for n in (2, 3)]
        >>> data = Batch.from_data_list(paths)
        >>> graph = ProductBatch(data, data)
        >>> graph
        ProductBatch(num_graphs=2, num_factors=2, num_nodes=13)
        >>> graph.pool(torch.ones(13, 1), axis=0).flatten()
        tensor([2., 2., 3., 3., 3.])
    """

    _derived_names = ("_axes", "_coord", "_batch", "_size_mismatch")

    @torch.compiler.disable
    def __init__(self, *factors: Batch, weight: WeightKey = None) -> None:
        validate_integer(len(factors), "the number of factors", 1)
        # A later Batch.to or assignment must not change what a copy of self derives.
        copies = {id(factor): copy.copy(factor) for factor in factors}
        self._arguments = tuple(copies[id(factor)] for factor in factors), weight
        self._derive_attributes()

    @torch.inference_mode(False)
    def _derive_attributes(self) -> None:
        factors = _read_factors(*self._arguments)
        sizes = torch.stack([factor.sizes for factor in factors])
        self._size_mismatch = _describe_size_mismatch(sizes)
        row_count = int(sizes.double().prod(0).sum())  # which cannot wrap around
        validate_graph_size(row_count, "the ProductBatch", "use a smaller batch")
        row_counts = sizes.prod(0)
        # On the device, a sample's stride starts as its number of rows.
        stride = functools.reduce(torch.mul, [factor.ptr.diff() for factor in factors])
        row_ptr = cumsum(stride)
        self._batch = torch.repeat_interleave(stride, output_size=row_count)
        rank = torch.arange(row_count, device=row_ptr.device) - self._to_rows(row_ptr)
        columns = []
        self._axes = []
        for factor in factors:
            stride = stride // factor.ptr.diff()
            row_stride = self._to_rows(stride)
            coord = rank // row_stride
            rank = rank - coord * row_stride
            columns.append(coord)
            node = coord + self._to_rows(factor.ptr)
            layout = RaggedLayout(row_ptr, stride[factor.sample_index], node)
            self._axes.append(RaggedAxis(factor, layout, row_counts))
        self._axes.append(_build_off_axis(row_ptr, row_counts))
        self._coord = torch.stack(columns, 1)

    @property
    def num_graphs(self) -> int:
        return len(self._axes[0].factor.sizes)

    @property
    def num_factors(self) -> int:
        return len(self._axes) - 1

    @property
    def num_nodes(self) -> int:
        """The number of rows of a signal."""
        return self._batch.size(0)

    @property
    def coord(self) -> Tensor:
        """A copy of each row's coordinates in its own product, ``[num_nodes, p]``."""
        return self._coord.clone()

    @property
    def batch(self) -> Tensor:
        """A copy of each row's sample."""
        return self._batch.clone()

    def broadcast(self, x: Tensor, axis: int) -> Tensor:
        """Copy the features of each node of factor ``axis`` to all of its rows."""
        layout = self._get_layout(axis)
        _check_rows(x, layout.stride, f"factor {axis}")
        return x.index_select(-2, layout.node)

    def pool(self, x: Tensor, axis: int, reduce: str = "sum") -> Tensor:
        """Reduce a signal to one row for each node of factor ``axis``.

        ``reduce`` is ``"sum"``, ``"mean"``, ``"max"`` or ``"min"``.
        """
        validate_choice(reduce, "reduce", ("sum", "mean", "max", "min"))
        _, stride, node = self._get_layout(axis)
        _check_rows(x, self._batch)
        return scatter(x, node, dim=-2, dim_size=stride.size(0), reduce=reduce)

    def get_diagonal(self, x: Tensor) -> Tensor:
        """Return the rows (u, u), one for each node u. It needs equal factor sizes."""
        self._check_square(x, "get_diagonal")
        layouts = [axis.layout for axis in self._axes[:-1]]
        step = sum(layout.stride for layout in layouts)
        sample_index = self._axes[0].factor.sample_index
        rows = layouts[0].row_ptr[sample_index] + self._axes[0].factor.coord * step
        return x.index_select(-2, rows)

    def transpose(self, x: Tensor) -> Tensor:
        """Swap the rows (u, v) and (v, u), for two factors of equal sizes."""
        validate_choice(self.num_factors, "for transpose, num_factors", (2,))
        self._check_square(x, "transpose")
        row_ptr, stride, node = self._axes[0].layout
        first, second = self._coord.unbind(1)
        return x.index_select(
            -2, self._to_rows(row_ptr) + second * stride[node] + first
        )

    def to_data(self) -> Batch:
        """Build the ``Batch`` of each sample's :meth:`ProductGraph.to_data`."""
        edge_count = sum(axis.edge_count for axis in self._axes)
        validate_graph_size(self.num_nodes + edge_count, "building the products")
        samples = zip(
            *(axis.factor.split_edges() for axis in self._axes[:-1]), strict=True
        )
        products = (ProductGraph(*(Factor(*e) for e in sample)) for sample in samples)
        return Batch.from_data_list([product.to_data() for product in products])

    def _build_domain(self, x: Tensor, num_factors: int) -> Domain:
        check_factor_count(self.num_factors, num_factors)
        _check_rows(x, self._batch)
        if ops.get_backend(x).name == "numba" and not is_func_transform_active():
            return RaggedDomain(self._axes)
        return ExpandedDomain(self._axes)

    def _get_layout(self, axis: int) -> RaggedLayout:
        count = self.num_factors
        axis = validate_integer(axis, "axis", -count, count - 1)
        return self._axes[axis % count].layout

    def _to_rows(self, sample_values: Tensor) -> Tensor:
        return sample_values.index_select(0, self._batch)

    def _check_square(self, x: Tensor, operation: str) -> None:
        if self._size_mismatch:
            raise ValueError(
                f"{operation} needs factors of equal sizes, but {self._size_mismatch}; "
                "use ProductBatch(data, data)"
            )
        _check_rows(x, self._batch)

    def __repr__(self) -> str:
        return (
            f"ProductBatch(num_graphs={self.num_graphs}, "
            f"num_factors={self.num_factors}, num_nodes={self.num_nodes})"
        )


def _read_factors(batches: tuple[Batch, ...], weight: WeightKey) -> list[RaggedFactor]:
    """A ``Batch`` that is given twice is read once, and its shifts are shared."""
    by_id: dict[int, RaggedFactor] = {}
    for axis, batch in enumerate(batches):
        if id(batch) not in by_id:
            by_id[id(batch)] = read_ragged_factor(batch, weight, f"factors[{axis}]")
    factors = [by_id[id(batch)] for batch in batches]
    lengths = [len(factor.sizes) for factor in factors]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"the factors must have equal numbers of graphs, but have {lengths}; load "
            "them with one DataLoader, of tuples of graphs"
        )
    devices = [str(factor.sample_index.device) for factor in factors]
    if len(set(devices)) > 1:
        raise ValueError(f"the factors must be on one device, but are on {devices}")
    return factors


def _build_off_axis(row_ptr: Tensor, row_counts: Tensor) -> RaggedAxis:
    """Return the off-axis factor, which has no edges. Its fiber is a whole sample."""
    row_count = int(row_counts.sum())
    rows = torch.arange(row_count, device=row_ptr.device)
    edges = Edges(rows.new_empty(2, 0), None, row_count)
    factor = RaggedFactor(edges, row_ptr, row_counts)
    layout = RaggedLayout(row_ptr, torch.ones_like(rows), rows)
    return RaggedAxis(factor, layout, row_counts)


def _describe_size_mismatch(sizes: Tensor) -> str | None:
    """Name the first sample whose factors differ in ``sizes [p, num_graphs]``."""
    samples = (sizes != sizes[0]).any(0).nonzero()
    if len(samples) == 0:
        return None
    sample = int(samples[0])
    return f"those of sample {sample} have {sizes[:, sample].tolist()} nodes"


def _check_rows(x: Tensor, index: Tensor, name: str = "the ProductBatch") -> None:
    """Check that x has a row for each entry of ``index``, on the same device."""
    if x.dim() < 2 or x.size(-2) != index.size(0):
        raise ValueError(
            f"x has shape {list(x.shape)}, but {name} has {index.size(0):,} nodes; "
            f"pass x as [..., {index.size(0)}, channels]"
        )
    check_device(x, index.device, "batch")
