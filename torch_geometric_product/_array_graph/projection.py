"""Checks that coordinates make a graph a product, and projects it onto its factors."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph import kernels
from torch_geometric_product._array_graph.arcs import Arcs, are_close, find_roots
from torch_geometric_product._array_graph.sorting import (
    PairGroups,
    group_packed_pairs,
    group_pairs,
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
        color: ``[C, p]``, the ID of each factor in ``union_find_parent``.
        union_find_parent: Merges the colors of factors that are parts of one prime.
        factor_ptr: ``[C * p + 1]``, the first factor node of each factor.
        factor_index: The factor of each factor node.
        component_size: ``[C]``, the number of nodes of each component.
        stride: ``[C * p]``, the stride of each factor in the flat index.
    """

    def __init__(
        self,
        factor_node: ndarray,
        shape: ndarray,
        color: ndarray,
        union_find_parent: ndarray,
    ) -> None:
        self.factor_node = factor_node
        self.shape = shape
        self.color = color
        self.union_find_parent = union_find_parent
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
        color = np.arange(shape.size, dtype=np.int32)
        return cls(factor_node, shape, color[None], union_find_parent=color.copy())

    def to_coord(self) -> ndarray:
        """Invert :meth:`from_coord`."""
        return self.factor_node - self.factor_ptr[:-1]

    def to_factorization(self, union: Arcs) -> Factorization:
        """Split the result of :func:`project_onto_factors`, for one component."""
        arc_ptr = union.source.searchsorted(self.factor_ptr.astype(np.int32))
        factors = []
        for axis, (start, end) in enumerate(pairwise(self.factor_ptr.tolist())):
            factor = union.select(slice(arc_ptr[axis], arc_ptr[axis + 1]))
            factors.append(factor.shift_nodes(-start, end - start))
        return Factorization(self.to_coord(), factors)

    def repeat_per_node(self, values: ndarray) -> ndarray:
        """Expand one value for each factor to one value for each factor node."""
        return values.ravel().repeat(self.shape.ravel())

    def compute_offsets(self, stride: ndarray) -> ndarray:
        """Return each factor node's index in its factor, times that factor's stride."""
        first_node = self.repeat_per_node(self.factor_ptr[:-1])
        return (np.arange(len(first_node)) - first_node) * self.repeat_per_node(stride)

    def compute_flat_indices(self) -> ndarray:
        num_nodes = len(self.factor_node)
        end = self.component_size.cumsum()
        flat_index = np.empty(num_nodes, np.int32)
        if end[-1] != num_nodes or not kernels.compute_flat_indices(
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
        kernels.renumber_factor_nodes(
            self.factor_node,
            self.factor_index,
            next_id=self.factor_ptr.copy(),
            new_id=np.full(len(self.factor_index), -1, np.int32),
        )
        return self

    def group_projected_arcs(self, arcs: Arcs, with_members: bool) -> PairGroups | None:
        """Group the arcs by the factor arc of which they are copies.

        If an arc changes several coordinates, merge their colors and return ``None``.
        """
        bits = len(self.factor_index).bit_length()
        projected_arc = np.empty(len(arcs.source), np.int64)
        is_axis_aligned = kernels.project_arcs(
            arcs.source,
            arcs.target,
            self.factor_node,
            self.compute_flat_indices(),
            self.factor_index,
            self.factor_ptr,
            self.stride,
            self.color.ravel(),
            self.union_find_parent,
            bits,
            projected_arc,
        )
        if not is_axis_aligned:
            return None
        return group_packed_pairs(projected_arc, bits, with_members)


def project_onto_factors(
    arcs: Arcs, coords: Coordinatization, rtol: float
) -> Arcs | None:
    """Return the disjoint union of the factors, or ``None`` if ``coords`` is invalid.

    Each arc must change one coordinate, and have a copy of equal weight at every value
    of the other coordinates. Otherwise, the colors of the axes that depend on each
    other are merged.
    """
    has_values = arcs.weight is not None or arcs.edge_id is not None
    copies = coords.group_projected_arcs(arcs, with_members=has_values)
    if copies is None:
        return None
    copy_count = coords.repeat_per_node(coords.component_size[:, None] // coords.shape)
    is_invalid = _find_invalid_groups(copies, copy_count, arcs.weight, rtol=rtol)
    if is_invalid.any():
        if not has_values:
            copies = coords.group_projected_arcs(arcs, with_members=True)
            assert copies is not None
        counts = copies.count_members()
        invalid_arcs = arcs.select(copies.member[is_invalid.repeat(counts)])
        projected_target = copies.second[is_invalid].repeat(counts[is_invalid])
        if _merge_colors(invalid_arcs._replace(target=projected_target), coords, rtol):
            return None
    num_nodes = len(coords.factor_index)
    if not has_values:
        return Arcs(num_nodes, copies.first, copies.second)
    first_copy = arcs.select(copies.member[copies.ptr[:-1]])
    return Arcs(num_nodes, copies.first, copies.second, *first_copy[3:])


def _find_invalid_groups(
    groups: PairGroups, expected_count: ndarray, weight: ndarray | None, rtol: float
) -> ndarray:
    """Mark the groups that lack ``expected_count[second]`` members of equal weight."""
    is_invalid = groups.count_members() != expected_count[groups.second]
    if weight is not None:
        weight = weight[groups.member]
        low = np.minimum.reduceat(weight, groups.ptr[:-1])
        high = np.maximum.reduceat(weight, groups.ptr[:-1])
        is_invalid |= ~are_close(low, high, rtol)
    return is_invalid


def _merge_colors(arcs: Arcs, coords: Coordinatization, rtol: float) -> bool:
    """Merge axes i and j if the copies of an arc of factor i differ along axis j.

    The targets of ``arcs`` are factor nodes. Return whether any axes were merged:
    ``rtol`` bounds each line of copies, not all lines.
    """
    axis_count = coords.shape.shape[1]
    flat_index = coords.compute_flat_indices()
    offset = coords.compute_offsets(coords.stride)
    bound = max(arcs.num_nodes, len(offset))
    has_merged = False
    for j in range(axis_count):
        color = find_roots(coords.union_find_parent, coords.color)
        mask = coords.repeat_per_node(color != color[:, [j]])[arcs.target]
        _, source, target, weight, _ = arcs.select(mask)
        # A line is a set of nodes that differ only in coordinate j.
        line = flat_index[source] - offset[coords.factor_node[source, j]]
        lines = group_pairs(line, target, bound, with_members=True)
        line_length = coords.shape[coords.factor_index // axis_count, j]
        is_invalid = _find_invalid_groups(lines, line_length, weight, rtol=rtol)
        factor = coords.factor_index[lines.second[is_invalid]]
        kernels.merge_set_pairs(
            coords.union_find_parent, color.take(factor), color[factor // axis_count, j]
        )
        has_merged |= len(factor) > 0
    return has_merged


def merge_dependent_axes(
    arcs: Arcs, coords: Coordinatization, rtol: float
) -> Factorization:
    """Merge axes of one-component ``coords`` until they make the graph a product."""
    while (union := project_onto_factors(arcs, coords, rtol)) is None:
        color = find_roots(coords.union_find_parent, coords.color)
        groups = [np.flatnonzero(color == c).tolist() for c in np.unique(color)]
        merged = merge_columns(coords.to_coord(), coords.shape[0].tolist(), groups)
        coords = Coordinatization.from_coord(merged).renumber_by_first_occurrence()
    return coords.to_factorization(union)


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


def validate_rtol(rtol: float) -> float:
    if not isinstance(rtol, Real) or not 0 <= rtol < 1:
        raise ValueError(f"rtol must be at least 0 and below 1, but is {rtol!r}")
    return float(rtol)
