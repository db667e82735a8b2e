"""A Cartesian product, held as its factors."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import ModuleList
from torch_geometric.data import Batch, Data

from torch_geometric_product._array_graph.projection import merge_columns
from torch_geometric_product._compat import ConstantsModule
from torch_geometric_product._graph_io import Edges, Graph, WeightKey, is_float_vector
from torch_geometric_product._validation import (
    to_tensor,
    validate_choice,
    validate_graph_size,
    validate_indices,
)
from torch_geometric_product.product._from_arrays import read_product
from torch_geometric_product.product.edges import build_product_edges
from torch_geometric_product.product.factor import Factor
from torch_geometric_product.product.node_order import NodeOrder
from torch_geometric_product.product.orientation import orient_chain

type Axis = int | str


class Defects(NamedTuple):
    """The product's edges that a graph lacks, and its edges that the product lacks."""

    missing_edge_index: Tensor
    extra_edge_index: Tensor


class ProductGraph(ConstantsModule):
    r"""The Cartesian product :math:`F_1 \square \dots \square F_p`, stored as factors.

    A node is a tuple of coordinates, and an edge changes one of them along an edge of
    that factor. The graph is a module: a model that holds it moves it, and trains its
    learnable factors. As with any module, ``to`` works in place.

    Args:
        *factors: One graph for each axis: a :class:`Factor`, a ``Data``, a networkx
            graph, an adjacency matrix, or another product, which becomes one axis.
        coord: Each node's coordinates, of shape ``[N, p]``. This sets the order of
            nodes in flat signals, which is otherwise row-major.
        weight: The attribute that holds the weights of ``Data`` and networkx factors.
        **named: More factors, by name. They follow the unnamed ones.

    Attributes:
        factors: The factors, in axis order.
        names: Each factor's name, or ``None``.
        shape: Each factor's number of nodes, or ``None`` for a path of any length.
        coord: As given, or ``None`` for row-major order.

    Example:
        >>> graph = ProductGraph(time=Factor.path(12), ring=Factor.cycle(5))
        >>> graph.shape, graph.num_nodes, graph["ring"].num_edges
        ((12, 5), 60, 10)
    """

    names: tuple[str | None, ...]
    shape: tuple[int, ...]
    coord: Tensor | None
    _position: Tensor | None = None  # the fields of the NodeOrder
    _node: Tensor | None = None
    _isotropic_cache: tuple[list[object], Factor] | None = None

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
                "graph of one with every graph of the other; batch each pair's "
                "ProductGraph(...).to_data() instead"
            )
        modules = [_to_factor(graph, weight) for graph in graphs]
        self.factors: Sequence[Factor] = ModuleList(modules)  # type: ignore[assignment]
        names = (None,) * len(factors) + tuple(named)
        shape = tuple(factor.num_nodes for factor in modules)
        vars(self).update(names=names, shape=shape, coord=None)
        if coord is not None:
            self._validate_fixed_shape("coord")
            with torch.inference_mode(False):
                self.coord = validate_indices(coord, "coord").clone()
                _, self._position, self._node = NodeOrder.from_coord(self.coord, shape)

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
        return NodeOrder(self.shape, self._position, self._node)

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
        if mask.dtype != torch.bool or mask.shape != self.shape:
            raise ValueError(
                f"mask must hold booleans in the graph's shape {self.shape}, but is "
                f"{mask.dtype} {list(mask.shape)}; use mask.bool() or mask.expand(...)"
            )
        if mask.layout != torch.strided or 0 in mask.stride():
            validate_graph_size(mask.numel(), "a dense copy of mask", "use fewer cells")
        cells = mask.to_dense().flatten()
        cells = cells if self._position is None else cells[self._position]
        node_count = int(cells.count_nonzero())
        if node_count == 0:
            raise ValueError("mask keeps no node; it must be true for the kept cells")
        validate_graph_size(node_count, "the subgraph that mask selects")
        return self._select_nodes(cells.nonzero()[:, 0])

    def _select_nodes(self, nodes: Tensor) -> ProductGraph:
        from torch_geometric_product.product.near import NearProductGraph  # a subclass

        cells = nodes if self._position is None else self._position[nodes]
        coord = cells.new_empty(len(cells), self.num_factors)
        for axis, size in reversed(list(enumerate(self.shape))):
            quotient = cells // size
            coord[:, axis], cells = cells - quotient * size, quotient
        return NearProductGraph._rebuild(self.factors, self.names, coord, None)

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
        factors = [
            ProductGraph(*(self[axis] for axis in group))
            if group[1:]
            else self[group[0]]
            for group in axis_groups
        ]
        coord = None
        if self.coord is not None or used != sorted(used):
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
        factors, coord = list(self.factors), self._list_coordinates()
        for axis in set(self._resolve_axes(axes or range(self.num_factors))):
            chain = orient_chain(self[axis])
            if chain is not None:
                factors[axis], new_index = chain
                coord[:, axis] = new_index[coord[:, axis]]
            elif axes:
                raise ValueError(
                    f"axis {axis} is not a path or a cycle that can be traversed in "
                    "one direction; leave it out"
                )
        return self._replace_factors(factors, self.names, coord)

    def _resolve_axes(self, keys: Iterable[Axis]) -> list[int]:
        """Return the axes for names and for indices, which may be negative."""
        valid = range(-self.num_factors, self.num_factors)
        return [
            self.axis(key)
            if isinstance(key, str)
            else int(validate_choice(key, "an axis", valid)) % self.num_factors
            for key in keys
        ]

    def _replace_factors(
        self,
        factors: Sequence[Factor | ProductGraph],
        names: Sequence[str | None],
        coord: Tensor | None,
    ) -> Self:
        graph = type(self)(*factors, coord=coord)
        graph.names = tuple(names)
        return graph

    def _list_coordinates(self) -> Tensor:
        """Return a new tensor of each node's coordinates."""
        if self.coord is not None:
            return self.coord.clone()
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
        return self._build_data(build_product_edges([f.edges() for f in factors]))

    def _list_edges_and_loops(self) -> Edges:
        factors = self.factors or [Factor.path(1)]
        return build_product_edges([f.edges(self_loops=True) for f in factors])

    def _build_data(self, edges: Edges) -> Data:
        index, weight, num_nodes, attr = edges
        if weight is None and attr is not None and is_float_vector(attr):
            weight = torch.ones_like(attr)  # or edge_attr would be read as the weight
        return Data(
            edge_index=index if self._node is None else self._node[index],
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
        self._isotropic_cache = None
        for name in ("coord", "_position", "_node"):
            if getattr(self, name) is not None:
                setattr(self, name, convert(getattr(self, name)))

    def __getstate__(self) -> dict[str, Any]:
        # torch.load(weights_only=True) does not allow a ModuleList.
        modules = {"factors": list(self.factors)}
        return {**super().__getstate__(), "_modules": modules, "_isotropic_cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.factors = ModuleList(self.factors)  # type: ignore[assignment]

    def __repr__(self) -> str:
        factors = (
            f"{name}={factor}" if name else str(factor)
            for name, factor in zip(self.names, self.factors, strict=True)
        )
        return f"ProductGraph({', '.join(factors)})"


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
