"""A Cartesian product, held as its factors."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import ModuleList
from torch_geometric.data import Batch, Data

from torch_geometric_product._array_graph.projection import merge_columns
from torch_geometric_product._compat import ConstantsModule, leave_inference_mode
from torch_geometric_product._graph_io import Edges, Graph, WeightKey, is_float_vector
from torch_geometric_product._migrations.graphs import migrate_product_graph
from torch_geometric_product._serialization import Serializable, State
from torch_geometric_product._validation import (
    to_tensor,
    validate_choice,
    validate_graph_size,
    validate_indices,
)
from torch_geometric_product.product._constants import convert_constant, copy_constant
from torch_geometric_product.product._from_arrays import read_product
from torch_geometric_product.product.adjacency import Adjacency, Cache
from torch_geometric_product.product.domains.base import (
    Domain,
    SharedGraph,
    check_device,
    check_factor_count,
)
from torch_geometric_product.product.domains.grid import GridDomain
from torch_geometric_product.product.edges import build_product_edges
from torch_geometric_product.product.factor import Factor
from torch_geometric_product.product.node_order import NodeOrder, unravel_positions
from torch_geometric_product.product.orientation import orient_chain

type Axis = int | str

# Module.__setattr__ would register a Factor, and takes half the time of a constructor.
_UNREGISTERED = frozenset(("_names", "_shape", "_order", "_cache", "_own_edges"))


class Defects(NamedTuple):
    """The product's edges that a graph lacks, and its edges that the product lacks."""

    missing_edge_index: Tensor
    extra_edge_index: Tensor


class _FactorList(ModuleList):
    """A ``ModuleList`` that cannot be edited."""

    def __init__(self, factors: Iterable[Factor] = ()) -> None:
        super().__init__()
        for axis, factor in enumerate(factors):
            self.add_module(str(axis), factor)

    def _reject_edit(self, *_: object) -> NoReturn:
        raise TypeError(
            "a ProductGraph's factors cannot be changed; create a new one, as in "
            "ProductGraph(new_factor, *graph.factors[1:], coord=graph.coord)"
        )

    __setitem__ = __delitem__ = append = extend = insert = _reject_edit  # type: ignore[assignment]


class ProductGraph(Serializable, SharedGraph, ConstantsModule):
    r"""The Cartesian product :math:`F_1 \square \dots \square F_p`, stored as factors.

    A node is a tuple of coordinates, and an edge changes one of them along an edge of
    that factor. The graph is a module: a model that holds it moves it, and trains its
    learnable factors. As with any module, ``to`` works in place. Its factors and its
    node order never change.

    Args:
        *factors: One graph for each axis: a :class:`Factor`, a ``Data``, a networkx
            graph, an adjacency matrix, or another product, which becomes one axis.
        coord: Each node's coordinates, of shape ``[N, p]``. This sets the order of
            nodes in flat signals, which is otherwise row-major.
        weight: The attribute that holds the weights of ``Data`` and networkx factors.
        **named: More factors, by name. They follow the unnamed ones.

    Attributes:
        factors: The factors, in axis order.

    Example:
        >>> graph = ProductGraph(time=Factor.path(12), ring=Factor.cycle(5))
        >>> graph.shape, graph.num_nodes, graph["ring"].num_edges
        ((12, 5), 60, 10)
    """

    _coord: Tensor | None = None
    _subgraph_type: ClassVar[Any]  # NearProductGraph, a subclass
    _derived_names: ClassVar[tuple[str, ...]] = ("_shape", "_order", "_cache")
    _migrate_state = staticmethod(migrate_product_graph)

    def __init__(
        self,
        *factors: Factor | ProductGraph | Graph,
        coord: Tensor | None = None,
        weight: WeightKey = None,
        **named: Factor | ProductGraph | Graph,
    ) -> None:
        super().__init__()
        if not factors and not named and coord is None:
            raise ValueError("ProductGraph needs at least one factor, but got none")
        graphs = *factors, *named.values()
        if sum(isinstance(g, Batch) and g.num_graphs > 1 for g in graphs) > 1:
            raise ValueError(
                "two factors are Batch objects, so their product would pair every "
                "graph of one with every graph of the other; for the product of each "
                "pair, use ProductBatch(first, second)"
            )
        modules = [_to_factor(graph, weight) for graph in graphs]
        self.factors: Sequence[Factor] = _FactorList(modules)  # type: ignore[assignment]
        self._names: tuple[str | None, ...] = (None,) * len(factors) + tuple(named)
        if coord is not None:
            self._coord = copy_constant(validate_indices(coord, "coord"))
        self._derive_attributes()

    def _derive_attributes(self) -> None:
        self._shape = tuple([factor.num_nodes for factor in self.factors])
        self._order = NodeOrder(self._shape)
        self._cache = Cache(is_persistent=True)
        if self._coord is not None:
            self._validate_fixed_shape("coord")
            with leave_inference_mode():
                self._order_nodes(self._coord)

    def _order_nodes(self, coord: Tensor) -> None:
        self._order = NodeOrder.from_coord(coord, self._shape)

    @classmethod
    def grid(cls, *shape: int, directed: bool = False) -> Self:
        """Create the product of paths of these lengths, such as a pixel grid."""
        return cls(*(Factor.path(size, directed) for size in shape))

    @classmethod
    def from_data(
        cls, data: Data, *, rtol: float = 1e-5, weight: WeightKey = None
    ) -> Self:
        """Create the product that ``data.node_coord`` describes.

        This undoes :meth:`to_data`, and turns a result of ``CartesianFactorize`` into
        a shared graph. Every edge is checked. The factors hold constant copies of the
        weights and of ``edge_attr``, on which all copies of an edge must agree.

        Args:
            data: One graph with ``node_coord``. Self loops are ignored.
            rtol: The relative tolerance on weights and floating-point features.
            weight: The attribute that holds the weights.
        """
        factors, coord = read_product(data, rtol, weight)
        return cls(*factors, coord=coord)

    @property
    def names(self) -> tuple[str | None, ...]:
        """Each factor's name, or ``None``."""
        return self._names

    @property
    def shape(self) -> tuple[int, ...]:
        """Each factor's number of nodes, or ``None`` for a path of any length."""
        return self._shape

    @property
    def coord(self) -> Tensor | None:
        """A copy of the nodes' coordinates, or ``None`` for row-major order."""
        return copy_constant(self._coord)

    @property
    def num_factors(self) -> int:
        return len(self.shape)

    @property
    def num_nodes(self) -> int:
        self._validate_fixed_shape("num_nodes")
        return math.prod(self.shape)

    @property
    def node_order(self) -> NodeOrder:
        """The shape, and the order of the nodes in flat signals."""
        self._validate_fixed_shape("this operation")
        return self._order

    @property
    def off_axis_edge_index(self) -> Tensor:
        """The edges that change several coordinates. An exact product has none."""
        return torch.empty(2, 0, dtype=torch.long, device=self._get_device())

    def find_defects(self) -> Defects:
        """Return ``(missing_edge_index, extra_edge_index)``, empty if it is exact.

        They compare the graph's edges with the product's edges between its nodes. The
        extra edges include the off-axis edges. Self loops are ignored.
        """
        return Defects(self.off_axis_edge_index, self.off_axis_edge_index)

    def subgraph(self, mask: ArrayLike) -> ProductGraph:
        """Return the :class:`NearProductGraph` that the cells in ``mask`` induce.

        It shares this graph's factors, and its nodes keep their relative order.

        Args:
            mask: Booleans of the graph's ``shape``, which are true for the kept cells.
        """
        self._validate_fixed_shape("subgraph")
        mask = to_tensor(mask, "mask").to(self._get_device())
        if mask.dim() > 0 and mask.shape[1:] == self.shape:
            raise ValueError(
                f"mask has shape {list(mask.shape)}, one mask for each sample, but all "
                "samples share a graph; use mask.any(0), or batch each sample's "
                "subgraph(mask[i]).to_data() and call the layer on its edge_index"
            )
        if mask.dtype != torch.bool or mask.shape != self.shape:
            raise ValueError(
                f"mask must hold booleans in the graph's shape {self.shape}, but is "
                f"{mask.dtype} {list(mask.shape)}; use mask.bool() or mask.expand(...)"
            )
        if mask.layout != torch.strided or 0 in mask.stride():
            validate_graph_size(mask.numel(), "a dense copy of mask", "use fewer cells")
        cells = mask.to_dense().flatten()
        if self._order.position is not None:
            cells = cells[self._order.position]
        node_count = int(cells.count_nonzero())
        if node_count == 0:
            raise ValueError("mask keeps no node; it must be true for the kept cells")
        validate_graph_size(node_count, "the subgraph that mask selects")
        return self._select_nodes(cells.nonzero()[:, 0])

    def _select_nodes(self, nodes: Tensor) -> ProductGraph:
        cells = nodes
        if self._order.position is not None:
            cells = self._order.position[nodes]
        coord = unravel_positions(cells, self.shape)
        return self._subgraph_type._rebuild(self.factors, self.names, coord)

    def _build_domain(self, x: Tensor, num_factors: int) -> Domain:
        check_factor_count(len(self._shape), num_factors)
        order = self._read_order(x)
        adjacencies = []
        for axis, factor in enumerate(self.factors):
            adjacency = factor._bind_length(order.shape[axis], x.device)
            check_device(x, adjacency.device, "graph")
            if adjacency.batch_shape:
                _check_batch_shape(adjacency, x, order, axis=axis)
            adjacencies.append(adjacency)
        cache = self._cache if order is self._order else None
        return GridDomain(adjacencies, order, names=self._names, cache=cache)

    def _read_order(self, x: Tensor) -> NodeOrder:
        """Return the node order, with the lengths that x gives to its paths."""
        if None in self._shape:
            return NodeOrder(_read_grid_shape(x, self._shape))
        return self._order

    def _get_device(self) -> torch.device | None:
        fixed = (factor for factor in self.factors if factor.num_nodes is not None)
        return next((factor.device for factor in fixed), None)

    def _validate_fixed_shape(self, operation: str) -> None:
        if None in self.shape:
            raise ValueError(
                f"{operation} needs each factor's number of nodes, but the graph has "
                f"shape {self.shape}; use Factor.path(num_nodes)"
            )

    def axis(self, name: str) -> int:
        """Return the axis of the factor with this name."""
        return self.names.index(validate_choice(name, "the factor's name", self.names))

    def __getitem__(self, key: Axis) -> Factor:
        return self.factors[self.axis(key) if isinstance(key, str) else key]

    def regroup(
        self, *groups: Axis | Sequence[Axis], **named: Axis | Sequence[Axis]
    ) -> Self:
        """Return the same graph with its axes merged, reordered or named.

        Each argument is one new axis: an old axis, or a list of axes to merge.
        Flat signals keep their order of nodes.

        Example:
            >>> ProductGraph.grid(2, 2, 5).regroup(time=2, square=[0, 1]).shape
            (5, 4)
        """
        axis_groups = []
        for group in (*groups, *named.values()):
            is_list = isinstance(group, Iterable) and not isinstance(group, str)
            axis_groups.append(self._resolve_axes(group if is_list else [group]))  # type: ignore[arg-type, list-item]
        used = [axis for group in axis_groups for axis in group]
        if sorted(used) != list(range(self.num_factors)) or not all(axis_groups):
            raise ValueError(
                f"each of the {self.num_factors} axes must be in exactly one group, "
                f"and no group empty, but regroup got {axis_groups}"
            )
        for axis in range(self.num_factors):
            if not any(pair == ([axis], [axis + 1]) for pair in pairwise(axis_groups)):
                self._reject_step_axis(axis, "regroup")
        factors: list[Factor | ProductGraph] = []
        for axes in axis_groups:
            if len(axes) == 1:
                factors.append(self[axes[0]])
            else:
                factors.append(ProductGraph(*(self[axis] for axis in axes)))
        coord = None
        if self._coord is not None or used != sorted(used):
            old = self._list_coordinates()
            merged = merge_columns(old.numpy(force=True), self.shape, axis_groups)
            coord = torch.from_numpy(merged).to(old.device)
        return self._replace_factors(factors, [None] * len(groups) + list(named), coord)

    def orient(self, *axes: Axis) -> Self:
        """Make these factors, by default all paths and cycles, directed in a new graph.

        Each is renumbered to run 0 → 1 → …, from its lowest end, and keeps only the
        edges that point that way. Flat signals keep their order of nodes.

        Example:
            >>> ProductGraph.grid(3, 4).orient(0)[0].edge_index.tolist()
            [[0, 1], [1, 2]]
        """
        factors = list(self.factors)
        coord = self._list_coordinates()
        for axis in set(self._resolve_axes(axes or range(self.num_factors))):
            chain = orient_chain(self[axis])
            if chain is not None:
                factors[axis], new_index = chain
                if (new_index.diff() != 1).any():
                    self._reject_step_axis(axis, "orient")
                coord[:, axis] = new_index[coord[:, axis]]
            elif axes:
                raise ValueError(
                    f"axis {axis} is not a path or a cycle that can be traversed in "
                    "one direction; leave it out"
                )
        return self._replace_factors(factors, self.names, coord)

    def _reject_step_axis(self, axis: int, operation: str) -> None:
        """Raise an error if the next factor has a matrix for each node of ``axis``."""
        for factor in self.factors[axis + 1 : axis + 2]:
            if factor.is_dense and len(factor._get_adjacency().batch_shape) == 2:
                raise ValueError(
                    f"{operation} would change axis {axis}, but factor {axis + 1} has "
                    "a matrix for each of its steps; change those matrices likewise, "
                    "and create a new ProductGraph"
                )

    def _resolve_axes(self, keys: Iterable[Axis]) -> list[int]:
        """Return the axes for names and for indices, which may be negative."""
        valid = range(-self.num_factors, self.num_factors)
        axes = []
        for key in keys:
            if isinstance(key, str):
                key = self.axis(key)
            axes.append(int(validate_choice(key, "an axis", valid)) % self.num_factors)
        return axes

    def _replace_factors(
        self,
        factors: Sequence[Factor | ProductGraph],
        names: Sequence[str | None],
        coord: Tensor | None,
    ) -> Self:
        graph = type(self)(*factors, coord=coord)
        graph._names = tuple(names)
        return graph

    def _list_coordinates(self) -> Tensor:
        """Return a new tensor of each node's coordinates."""
        if self._coord is not None:
            return self._coord.clone()
        validate_graph_size(self.num_nodes, f"listing the nodes of shape {self.shape}")
        device = self[0].device
        axes = (torch.arange(size, device=device) for size in self.shape)
        return torch.cartesian_prod(*axes).view(self.num_nodes, -1)

    def to_data(self) -> Data:
        """Build the product: ``edge_index``, ``node_coord`` and any edge values.

        Where only some factors have them, the others' ``edge_weight`` is 1 and their
        ``edge_attr`` is 0. Self loops are left out.
        """
        factors = self.factors or [Factor.path(1)]
        edges = build_product_edges([factor.edges() for factor in factors])
        return self._build_data(edges)

    def _list_edges_and_loops(self) -> Edges:
        factors = self.factors or [Factor.path(1)]
        return build_product_edges([f.edges(self_loops=True) for f in factors])

    def _build_data(self, edges: Edges) -> Data:
        index, weight, num_nodes, attr = edges
        if weight is None and attr is not None and is_float_vector(attr):
            weight = torch.ones_like(attr)  # or edge_attr would be read as the weight
        if self._order.node is not None:
            index = self._order.node[index]
        return Data(
            edge_index=index,
            edge_weight=weight,
            edge_attr=attr,
            node_coord=self._list_coordinates(),
            num_nodes=num_nodes,
        )

    def to_grid(self, x: Tensor) -> Tensor:
        """Return a flat or grid-form signal as ``[..., n₁, …, nₚ, C]``."""
        return self.node_order.to_grid(x)

    def from_grid(self, y: Tensor, like: Tensor) -> Tensor:
        """Undo :meth:`to_grid`: return ``y`` in the form that ``like`` has."""
        return self.node_order.from_grid(y, like)

    def _convert_constants(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._coord = convert_constant(self._coord, convert)
        self._order = self._order.convert(lambda z: convert_constant(z, convert))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("factors", "names", "shape", "coord") and hasattr(self, name):
            raise AttributeError(
                f"a ProductGraph's {name} cannot be assigned; create a new one, as in "
                "ProductGraph(*graph.factors, coord=coord), or call regroup"
            )
        if name in _UNREGISTERED:
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> State:
        # torch.load(weights_only=True) does not allow a ModuleList.
        state = super().__getstate__()
        return state | {"_modules": state["_modules"] | {"factors": list(self.factors)}}

    def __setstate__(self, state: State) -> None:
        modules = dict(state["_modules"])
        modules["factors"] = _FactorList(modules["factors"])
        super().__setstate__(state | {"_modules": modules})

    def __repr__(self) -> str:
        factors = (
            f"{name}={factor}" if name else str(factor)
            for name, factor in zip(self.names, self.factors, strict=True)
        )
        return f"ProductGraph({', '.join(factors)})"


def _read_grid_shape(x: Tensor, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of a product that has paths of any length."""
    shape = tuple(x.shape[-1 - len(sizes) : -1])
    if len(shape) < len(sizes) or any(
        actual == 0 or (expected is not None and actual != expected)
        for actual, expected in zip(shape, sizes, strict=True)
    ):
        axes = ", ".join(str(size or "length") for size in sizes)
        raise ValueError(
            f"x has shape {list(x.shape)}, but a graph with Factor.path(None) needs "
            f"the grid form [..., {axes}, channels], with a length of at least 1"
        )
    return shape


def _check_batch_shape(
    adjacency: Adjacency, x: Tensor, order: NodeOrder, *, axis: int
) -> None:
    """Check a factor that has one matrix for each sample, and maybe for each step."""
    batch_size, *steps = adjacency.batch_shape
    node_dim_count = 1 if order.is_flat(x) else len(order.shape)
    has_samples = x.dim() >= node_dim_count + 2 and x.size(0) == batch_size
    if not has_samples and batch_size != 1:
        raise ValueError(
            f"a factor has a matrix for each of {batch_size} samples, but x has shape "
            f"{list(x.shape)}; pass x with the samples in its first dimension, or give "
            "the factor the shape [1, steps, n, n] if its matrices are those of steps"
        )
    if steps and (axis == 0 or order.shape[axis - 1] != steps[0]):
        raise ValueError(
            f"factor {axis} has a matrix for each of {steps[0]} steps, but the product "
            f"has shape {order.shape}; put a factor of {steps[0]} nodes right before it"
        )


def _to_factor(graph: Factor | ProductGraph | Graph, weight: WeightKey) -> Factor:
    if isinstance(graph, Factor):
        return graph
    if isinstance(graph, ProductGraph):
        graph._validate_fixed_shape("merging a product into one factor")
        if any(factor.learnable for factor in graph.factors):
            raise ValueError(
                "a product with learnable factors cannot be one factor, since its "
                "built weights would not be updated; pass *graph.factors instead"
            )
        return Factor(graph._build_data(graph._list_edges_and_loops()))
    return Factor.from_graph(graph, weight)
