"""Checks that coordinates make a graph a product, and projects it onto its factors."""

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.lazy_loader import LazyLoader

from torch_geometric_product._graph_io import Edges, WeightKey, read_graph
from torch_geometric_product._validation import validate_indices
from torch_geometric_product._array_graph.arcs import (
    Arcs,
    DuplicateEdgeError,
    PairGroups,
    are_close,
    group_packed_pairs,
    group_pairs,
    merge_into_multigraph,
    read_arcs,
    split_multigraph,
)
from torch_geometric_product.product.factor import Factor

_kernels = LazyLoader("_kernels", globals(), "torch_geometric_product._array_graph._kernels")

_HINT = (
    "apply CartesianFactorize to this graph, or pass edge_index and node_coord to the "
    "layer"
)


class Factorization(NamedTuple):
    """Verified coordinates ``[N, p]``, and the factor of each column."""

    coord: ndarray
    factors: Sequence[Arcs]

    @property
    def shape(self) -> list[int]:
        return [factor.num_nodes for factor in self.factors]


class Coordinatization:
    """Candidate coordinates, which make each component of a graph its own product.

    Each of the C components has p factors, some of which may be single nodes. Factor
    ``c * p + axis`` belongs to component c. The *factor nodes*, the nodes of all these
    factors, are numbered consecutively. A node's *flat index* is the offset of its
    component plus the mixed-radix number of its coordinates, first axis fastest.

    Attributes:
        factor_node: ``[N, p]``, the factor node of each node along each axis.
        shape: ``[C, p]``, the number of nodes of each factor.
        color: ``[C, p]``, the ID of each factor in a union-find structure. Factors
            that turn out to be parts of one prime get their colors merged.
        factor_ptr: ``[C * p + 1]``, the first factor node of each factor.
        factor_index: The factor of each factor node.
        component_size: ``[C]``, the number of nodes of each component.
        stride: ``[C * p]``, the stride of each factor in the flat index.
    """

    def __init__(self, factor_node: ndarray, shape: ndarray, color: ndarray) -> None:
        self.factor_node, self.shape, self.color = factor_node, shape, color
        self.factor_ptr = np.zeros(shape.size + 1, np.int64)
        shape.cumsum(out=self.factor_ptr[1:])
        self.factor_index = self.repeat_per_node(np.arange(shape.size, dtype=np.int32))
        cumulative_size = shape.cumprod(axis=1, dtype=np.int64)
        self.component_size = cumulative_size[:, -1]
        self.stride = (cumulative_size // shape).ravel()

    @classmethod
    def from_coord(cls, coord: ndarray) -> Self:
        """Treat the whole graph as one component, with one color for each column."""
        shape = np.array([[column.max() + 1 for column in coord.T]], np.int32)
        factor_node = (coord + (shape.cumsum() - shape)).astype(np.int32, order="C")
        return cls(factor_node, shape, np.arange(shape.size, dtype=np.int32)[None])

    def to_coord(self) -> ndarray:
        """Invert :meth:`from_coord`."""
        return self.factor_node - self.factor_ptr[:-1]

    def to_factorization(self, factors: Arcs) -> Factorization:
        """Split the result of :func:`project_onto_factors`, for one component."""
        ranges = pairwise(self.factor_ptr.tolist())
        return Factorization(self.to_coord(), [factors.slice_nodes(*r) for r in ranges])

    def repeat_per_node(self, values: ndarray) -> ndarray:
        """Expand one value for each factor to one value for each factor node."""
        return values.ravel().repeat(self.shape.ravel())

    def compute_offsets(self, stride: ndarray) -> ndarray:
        """Return each factor node's index in its factor, times that factor's stride."""
        first_node = self.repeat_per_node(self.factor_ptr[:-1])
        return (np.arange(len(first_node)) - first_node) * self.repeat_per_node(stride)

    def compute_flat_indices(self) -> ndarray:
        num_nodes, end = len(self.factor_node), self.component_size.cumsum()
        flat_index = np.empty(num_nodes, np.int32)
        if end[-1] != num_nodes or not _kernels.compute_flat_indices(
            self.factor_node,
            self.factor_index,
            self.factor_ptr,
            self.stride,
            component_offset=(end - self.component_size).repeat(self.shape.shape[1]),
            flat_index=flat_index,
            is_used=np.zeros(num_nodes, bool),
        ):
            raise RuntimeError("the coordinates do not fill their grid; this is a bug")
        return flat_index

    def renumber_by_first_occurrence(self) -> Self:
        """Renumber the nodes of each factor in place, in order of first occurrence.

        The numbering then depends on neither the root nor the search order, and a
        row-major product gets its original coordinates.
        """
        _kernels.renumber_factor_nodes(
            self.factor_node,
            self.factor_index,
            next_id=self.factor_ptr.copy(),
            new_id=np.full(len(self.factor_index), -1, np.int32),
        )
        return self

    def group_projected_arcs(
        self, arcs: Arcs, union_find_parent: ndarray, with_members: bool
    ) -> PairGroups | None:
        """Group the arcs by the factor arc of which they are copies.

        If an arc changes several coordinates, merge their colors and return ``None``.
        """
        bits = len(self.factor_index).bit_length()
        projected_arc = np.empty(len(arcs.source), np.int64)
        is_axis_aligned = _kernels.project_arcs(
            arcs.source,
            arcs.target,
            self.factor_node,
            self.compute_flat_indices(),
            self.factor_index,
            self.factor_ptr,
            self.stride,
            self.color.ravel(),
            union_find_parent,
            bits,
            projected_arc,
        )
        if not is_axis_aligned:
            return None
        return group_packed_pairs(projected_arc, bits, with_members)


def project_onto_factors(
    arcs: Arcs, coords: Coordinatization, union_find_parent: ndarray, rtol: float
) -> Arcs | None:
    """Return the disjoint union of the factors, or ``None`` if ``coords`` is invalid.

    Each arc must change one coordinate, and have a copy of equal weight at every value
    of the other coordinates. Otherwise, the colors of the axes that depend on each
    other are merged in ``union_find_parent``.
    """
    has_values = arcs.weight is not None or arcs.edge_id is not None
    copies = coords.group_projected_arcs(arcs, union_find_parent, has_values)
    if copies is None:
        return None
    copy_count = coords.repeat_per_node(coords.component_size[:, None] // coords.shape)
    is_invalid = ~_are_complete_and_equal(copies, copy_count, arcs.weight, rtol)
    if is_invalid.any():
        if not has_values:
            copies = coords.group_projected_arcs(arcs, union_find_parent, True)
            assert copies is not None
        if _merge_colors(arcs, coords, union_find_parent, copies, is_invalid, rtol):
            return None
    factors = Arcs(len(coords.factor_index), copies.first, copies.second)
    if not has_values:
        return factors
    first_copy = arcs.select(copies.member[copies.ptr[:-1]])
    return factors._replace(weight=first_copy.weight, edge_id=first_copy.edge_id)


def _are_complete_and_equal(
    groups: PairGroups, expected_count: ndarray, weight: ndarray | None, rtol: float
) -> ndarray:
    """Return which groups have ``expected_count[second]`` members, of equal weight."""
    is_valid = groups.count_members() == expected_count[groups.second]
    if weight is not None:
        is_valid &= are_close(*groups.compute_min_max(weight), rtol)
    return is_valid


def _merge_colors(
    arcs: Arcs,
    coords: Coordinatization,
    union_find_parent: ndarray,
    copies: PairGroups,
    is_invalid: ndarray,
    rtol: float,
) -> bool:
    """Merge axes i and j if the copies of an arc of factor i differ along axis j.

    Return whether any were merged: ``rtol`` bounds each line of copies, not all lines.
    """
    factor_index, axis_count = coords.factor_index, coords.shape.shape[1]
    counts = copies.count_members()
    invalid_arcs = arcs.select(copies.member[is_invalid.repeat(counts)])
    projected_target = copies.second[is_invalid].repeat(counts[is_invalid])
    flat_index = coords.compute_flat_indices()
    offset = coords.compute_offsets(coords.stride)
    bound, has_merged = max(arcs.num_nodes, len(factor_index)), False
    for j in range(axis_count):
        color = _kernels.find_roots(union_find_parent, coords.color.flatten())
        color = color.reshape(-1, axis_count)
        mask = coords.repeat_per_node(color != color[:, [j]])[projected_target]
        _, source, _, weight, _ = invalid_arcs.select(mask)
        # A line is a set of nodes that differ only in coordinate j.
        line = flat_index[source] - offset[coords.factor_node[source, j]]
        lines = group_pairs(line, projected_target[mask], bound, with_members=True)
        line_length = coords.shape[factor_index // axis_count, j]
        is_constant = _are_complete_and_equal(lines, line_length, weight, rtol)
        factor = factor_index[lines.second[~is_constant]]
        _kernels.merge_set_pairs(
            union_find_parent, color.ravel()[factor], color[factor // axis_count, j]
        )
        has_merged |= len(factor) > 0
    return has_merged


def merge_dependent_axes(
    arcs: Arcs, coords: Coordinatization, rtol: float
) -> Factorization:
    """Merge axes of one-component ``coords`` until they make the graph a product."""
    while True:
        union_find_parent = coords.color.flatten()
        factors = project_onto_factors(arcs, coords, union_find_parent, rtol)
        if factors is not None:
            return coords.to_factorization(factors)
        color = _kernels.find_roots(union_find_parent, coords.color.flatten())
        groups = [np.flatnonzero(color == c).tolist() for c in np.unique(color)]
        merged = merge_columns(coords.to_coord(), coords.shape[0].tolist(), groups)
        coords = Coordinatization.from_coord(merged).renumber_by_first_occurrence()


def merge_columns(
    coord: ndarray, shape: Sequence[int], groups: Sequence[Sequence[int]]
) -> ndarray:
    """Return one column for each group of columns: their row-major index."""
    merged = np.zeros((len(coord), len(groups)), np.int64)
    for column, group in zip(merged.T, groups, strict=True):
        if len(group) == 1:
            column[:] = coord[:, group[0]]
        elif group:
            indices = [coord[:, axis] for axis in group]
            column[:] = np.ravel_multi_index(indices, [shape[axis] for axis in group])
    return merged


def build_factor(arcs: Arcs, edges: Edges) -> Factor:
    """Return a factor with the dtype, device and features of the graph ``edges``."""
    index = torch.from_numpy(np.stack([arcs.source, arcs.target], dtype=np.int64))
    weight = attr = None
    if arcs.weight is not None:
        weight = torch.from_numpy(arcs.weight).to(edges.edge_weight)
    if arcs.edge_id is not None and edges.edge_attr is not None:
        attr = edges.edge_attr.detach()[torch.from_numpy(arcs.edge_id)]
    return Factor(index.to(edges.edge_index.device), weight, arcs.num_nodes, attr)


def validate_rtol(rtol: float) -> float:
    if not isinstance(rtol, Real) or not 0 <= rtol < 1:
        raise ValueError(f"rtol must be at least 0 and below 1, but is {rtol!r}")
    return float(rtol)


def read_product(
    data: Data, rtol: float, weight: WeightKey
) -> tuple[list[Factor], Tensor]:
    """Return the factors and coordinates of ``data``, checked against every edge."""
    if not isinstance(data, Data):
        raise TypeError(f"data must be a Data, but is a {type(data).__name__}")
    if "node_coord" not in data:
        raise ValueError("data has no node_coord; add it with CartesianFactorize")
    rtol, edges = validate_rtol(rtol), read_graph(data, weight, "data")
    try:
        subgraphs = [read_arcs(edges, with_edge_ids=edges.edge_attr is not None)]
    except DuplicateEdgeError:
        subgraphs = split_multigraph(edges)
    coord = _read_node_coord(data.node_coord, edges.num_nodes)
    factors: Sequence[Arcs] = []
    if coord.size:
        coords = Coordinatization.from_coord(coord)
        projected = [
            _project_or_raise(a, edges.edge_attr, coords, rtol) for a in subgraphs
        ]
        factors = coords.to_factorization(merge_into_multigraph(projected)).factors
    modules = [build_factor(factor, edges) for factor in factors]
    return modules, torch.from_numpy(coord).to(edges.edge_index.device)


def _read_node_coord(node_coord: Tensor, num_nodes: int) -> ndarray:
    """Check that the coordinates fill a grid, and close gaps left by ``subgraph``."""
    raw_coord = validate_indices(node_coord, "node_coord").numpy(force=True)
    if raw_coord.ndim != 2 or len(raw_coord) != num_nodes:
        raise ValueError(
            f"node_coord must have shape [{num_nodes}, num_factors], but has "
            f"{list(raw_coord.shape)}; {_HINT}"
        )
    coord, shape = np.empty(raw_coord.shape, np.int64), []
    for axis, column in enumerate(raw_coord.T):
        values = np.unique(column)
        is_contiguous = values[0] == 0 and values[-1] == len(values) - 1
        coord[:, axis] = column if is_contiguous else values.searchsorted(column)
        shape.append(len(values))
    if math.prod(shape) == num_nodes:
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        if np.bincount(merge_columns(coord, shape, [axes])[:, 0]).max() == 1:
            return coord
    raise ValueError(
        f"node_coord must hold each point of its grid of shape {tuple(shape)} once, "
        f"but its {num_nodes:,} rows do not, as in a batch or a sampled subgraph; take "
        f"one whole graph and {_HINT}"
    )


def _project_or_raise(
    arcs: Arcs, edge_attr: Tensor | None, coords: Coordinatization, rtol: float
) -> Arcs:
    """Like :func:`project_onto_factors`; also compare ``edge_attr`` between copies."""
    factors = project_onto_factors(arcs, coords, coords.color.flatten(), rtol)
    if factors is None:
        raise ValueError(
            "data is not the product that node_coord describes: an edge changes two "
            "coordinates, or its copies are missing or differ in weight by more than "
            f"rtol={rtol:g}; {_HINT}"
        )
    if edge_attr is None or arcs.edge_id is None or factors.edge_id is None:
        return factors
    copies = coords.group_projected_arcs(arcs, coords.color.flatten(), True)
    assert copies is not None
    actual = edge_attr[torch.from_numpy(arcs.edge_id[copies.member])]
    first_copy = factors.edge_id.repeat(copies.count_members())
    expected = edge_attr[torch.from_numpy(first_copy)]
    tolerance = rtol if edge_attr.is_floating_point() else 0
    if not torch.allclose(actual, expected, tolerance, atol=0, equal_nan=True):
        raise ValueError(
            "edge_attr differs between copies of an edge, so no factor can hold it; "
            "delete data.edge_attr, or pass edge_index, node_coord and edge_attr to "
            "the layer"
        )
    return factors
