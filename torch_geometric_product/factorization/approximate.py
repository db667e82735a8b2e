"""Finds coordinates that make a graph nearly a product.

1. :class:`Squares` labels the edges with axes.
2. :func:`_find_layers` gives coordinates to the nodes that labeled edges connect.
3. :func:`_grow_embedding` extends them to other nodes, wherever only one cell fits.
4. Steps 1 to 3 repeat from that result, and a last growth also resolves ties.
5. :func:`_is_reliable` rejects a result that fits poorly or depends on many ties.

A row of coordinates is -1 for a node that has none yet.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import Arcs, find_components
from torch_geometric_product._array_graph.sorting import group_pairs
from torch_geometric_product.factorization._lazy import kernels
from torch_geometric_product.factorization.squares import Labels, Squares
from torch_geometric_product.product.orientation import list_traversals

MAX_COST = 0.5  # (factor edges + missing edges + extra edges) / edges
MAX_EXTRA_EDGES = 0.08  # as a fraction of the edges
MAX_UNCERTAIN_NODES = 0.08  # as a fraction of the nodes
MAX_CELLS_PER_NODE = 16
_MAX_ROUNDS = 8


class Fit(NamedTuple):
    """Coordinates, and the factors that explain the most arcs with them."""

    coord: ndarray
    factors: Sequence[Arcs]
    axis: ndarray  # of each arc; -1 for an extra arc, which is no copy of a factor arc
    missing_count: int  # of copies between two nodes that the graph lacks

    @property
    def cost(self) -> float:
        """The length of the graph's description, relative to its list of arcs."""
        count = sum(len(factor.source) for factor in self.factors) + self.missing_count
        return (count + int((self.axis < 0).sum())) / len(self.axis)


def fit_factors(arcs: Arcs, coord: ndarray, is_undirected: bool = False) -> Fit:
    """Keep each factor arc that has over a third of its copies, at their mean weight.

    With ``is_undirected``, the graph and the factors list each edge once.
    """
    columns = coord.T.astype(np.int32, "C")
    shape = (columns.max(axis=1) + 1).tolist()
    source = columns.take(arcs.source, 1)
    target = columns.take(arcs.target, 1)
    if is_undirected:
        source, target = np.minimum(source, target), np.maximum(source, target)
    differs = source != target
    is_aligned = (differs.sum(axis=0) == 1) & (source[0] >= 0)
    is_occupied = np.zeros(shape, bool)
    is_occupied[tuple(columns[:, columns[0] >= 0])] = True
    factors = []
    arc_axis = np.full(len(is_aligned), -1, np.int8)
    missing_count = 0
    for axis, size in enumerate(shape):
        ids = np.flatnonzero(is_aligned & differs[axis])
        copies = group_pairs(
            source[axis, ids], target[axis, ids], size, with_members=True
        )
        ids = ids[copies.member]
        count = copies.count_members()
        weight = None
        fibers = np.packbits(np.moveaxis(is_occupied, axis, 0).reshape(size, -1), 1)
        shared_fibers = fibers[copies.first] & fibers[copies.second]
        expected = np.bitwise_count(shared_fibers).sum(axis=1, dtype=np.int64)
        is_kept = 3 * count > expected
        arc_axis[ids[is_kept.repeat(count)]] = axis
        missing_count += int((expected - count)[is_kept].sum())
        if arcs.weight is not None:
            weight = np.add.reduceat(arcs.weight[ids], copies.ptr[:-1], dtype=float)
            weight /= count
        factors.append(Arcs(size, copies.first, copies.second, weight).select(is_kept))
    return Fit(coord, factors, arc_axis, missing_count)


def find_near_product(arcs: Arcs, num_factors: int | None) -> ndarray | None:
    """Return two or three coordinates for each node, or ``None`` if neither fits.

    ``num_factors`` is tried first. Without it, the result of lower cost is returned.
    """
    if len(arcs.source) < arcs.num_nodes or arcs.num_nodes < 8:
        return None
    squares = Squares(arcs)
    if 2 * np.count_nonzero(squares.square_count) <= len(squares.square_count):
        return None
    counts = (2, 3) if (num_factors or 2) == 2 else (3, 2)
    fits = filter(None, (_embed_graph(squares, count) for count in counts))
    if num_factors is None:
        fit = min(fits, key=lambda fit: fit.cost, default=None)
    else:
        fit = next(fits, None)
    if fit is None:
        return None
    return _fill_free_cells(_number_chains(fit))[squares.node_index]


def _embed_graph(squares: Squares, axis_count: int) -> Fit | None:
    labels = squares.label_edges(axis_count)
    best = None
    coord = np.full((squares.edges.num_nodes, axis_count), -1)
    for _ in range(_MAX_ROUNDS):
        fit = _fit_if_dense(squares, _find_layers(squares, labels, coord))
        fit = fit and _grow_embedding(squares, labels, fit, resolves_ties=False)[0]
        if fit is None:
            break
        gain = best[0].cost - fit.cost if best else 1
        best = (fit, labels) if gain > 0 else best
        if gain < 0.001:
            break
        coord = _unassign_inconsistent_nodes(squares, fit)
        coord[_find_conflicts(squares, labels, fit) | _find_outliers(squares, fit)] = -1
        axis = int(np.argmax([len(factor.source) for factor in fit.factors]))
        is_branching = np.mean(_count_degrees(fit.factors[axis]) > 2) > 0.2
        if np.mean(coord[:, 0] < 0) < (0.002 if is_branching else 0.02):
            break
        is_known = _is_assigned(squares, coord)
        labels = squares.extend_labels(np.where(is_known, fit.axis, -1), axis_count)
        labels.axis[is_known] = fit.axis[is_known]
        if is_branching:  # now that its fibers are known, merge its layers anew
            coord[coord[:, 0] >= 0, axis] = np.arange(np.sum(coord[:, 0] >= 0))
    if best is None:
        return None
    fit, is_tied = _grow_embedding(squares, best[1], best[0], resolves_ties=True)
    return fit if fit and _is_reliable(squares, best[1], fit, is_tied) else None


def _fit_if_dense(squares: Squares, coord: ndarray) -> Fit | None:
    """Fit factors, unless one would be trivial or most cells would be empty."""
    columns = [_renumber(column) for column in coord.T]
    shape = [int(column.max()) + 1 for column in columns]
    if min(shape) < 2 or math.prod(shape) > MAX_CELLS_PER_NODE * len(coord):
        return None
    return fit_factors(squares.edges, np.stack(columns, axis=1), is_undirected=True)


def _is_reliable(squares: Squares, labels: Labels, fit: Fit, is_tied: ndarray) -> bool:
    # Outliers and conflicts are only the visible part of a wrong region.
    uncertain_fraction = (
        np.mean(is_tied | (fit.coord[:, 0] < 0))
        + 2 * _find_outliers(squares, fit).mean()
        + 3 * _find_conflicts(squares, labels, fit).mean()
    )
    return bool(
        fit.cost < MAX_COST
        and np.mean(fit.axis < 0) <= MAX_EXTRA_EDGES
        and uncertain_fraction <= MAX_UNCERTAIN_NODES
    )


def _find_layers(squares: Squares, labels: Labels, coord: ndarray) -> ndarray:
    """Extend ``coord`` to the largest component of the labeled edges.

    A layer, the nodes with one coordinate on an axis, is connected by the edges of the
    other axes. Missing edges cut it into fragments, which the kernel merges again.
    """
    size, source, target, *_ = squares.edges
    assigned = np.flatnonzero(coord[:, 0] >= 0).astype(np.int32)

    def connect_nodes(edge_mask: ndarray, group: ndarray) -> ndarray:
        member = np.empty(size, np.int32)
        member[group] = assigned
        first = np.r_[source[edge_mask], assigned]
        return find_components(size, first, np.r_[target[edge_mask], member[group]])

    component = connect_nodes(labels.axis >= 0, np.zeros_like(assigned))
    is_core = component == np.bincount(component).argmax()
    label = np.where(is_core[source], labels.axis, -1)
    # A wrong label in a small parallel class must not join two complete layers.
    is_strong = (label >= 0) & (labels.class_size > 3)
    weak = np.flatnonzero((label >= 0) & ~is_strong)
    weak = weak[np.argsort(-labels.class_size[weak], kind="stable")]
    layers = [
        _renumber(
            np.where(is_core, connect_nodes(is_strong & (label != k), column), -1)
        )
        for k, column in enumerate(coord[assigned].T)
    ]
    # Merges along one axis complete the fibers of the others, so the axes alternate.
    for min_size in (size, 1) if len(assigned) else (size, 16, 4, 1):
        is_kept = is_core.copy()
        for axis in sorted(range(len(layers)), key=lambda k: layers[k].max()):
            root = np.arange(layers[axis].max() + 1)
            is_duplicate = np.zeros(len(root), bool)
            kernels.layers.merge_layers(
                squares.graph,
                is_on_axis=label == axis,
                layer=layers[axis],
                fiber=_number_rows(layers[:axis] + layers[axis + 1 :]),
                weak_edges=squares.endpoints[weak[label[weak] != axis]],
                min_size=min_size,
                parent=root,
                is_duplicate=is_duplicate,
            )
            is_kept &= ~is_duplicate[root][layers[axis]]
            layers[axis] = np.append(_renumber(root), -1)[layers[axis]]
    cell = _number_rows(layers) + 1
    is_kept &= np.bincount(cell)[cell] == 1
    component = connect_nodes(is_kept[source] & is_kept[target], assigned)
    is_kept &= component == np.bincount(component, is_kept).argmax()
    return np.where(is_kept, layers, -1).T


def _grow_embedding(
    squares: Squares, labels: Labels, fit: Fit, resolves_ties: bool
) -> tuple[Fit | None, ndarray]:
    """Return the extended fit, and which nodes may depend on a tie."""
    coord = _unassign_inconsistent_nodes(squares, fit)
    factors = fit.factors
    copy_count = np.sum(fit.axis >= 0)
    extra_count = np.sum(_is_assigned(squares, coord) & (fit.axis < 0))
    # Beyond the end of a path, a spurious edge would find a free cell.
    if not resolves_ties and extra_count < 0.003 * copy_count:
        factors = [_extend_path(factor, math.isqrt(len(coord))) for factor in factors]
    state, factor_edges = kernels.embedding.create_state(coord, factors, len(fit.axis))
    is_tied = np.zeros(len(coord), bool)
    kernels.embedding.grow_embedding(
        squares.graph,
        labels.axis,
        state,
        factor_edges,
        is_induced=bool(fit.missing_count < 0.005 * copy_count),
        resolves_ties=resolves_ties,
        is_tied=is_tied,
    )
    coord = np.where(state.cell[:, :1] < 0, -1, state.cell)
    return _fit_if_dense(squares, coord), is_tied


def _is_assigned(squares: Squares, coord: ndarray) -> ndarray:
    """Mark the edges between two assigned nodes."""
    is_assigned = coord[:, 0] >= 0
    return is_assigned[squares.edges.source] & is_assigned[squares.edges.target]


def _unassign_inconsistent_nodes(squares: Squares, fit: Fit) -> ndarray:
    """Drop each node whose edges to assigned nodes are at least half extra edges."""
    is_compared = _is_assigned(squares, fit.coord)
    fits = 2 * squares.count_degrees(fit.axis >= 0) > squares.count_degrees(is_compared)
    return np.where(fits[:, None], fit.coord, -1)


def _find_conflicts(squares: Squares, labels: Labels, fit: Fit) -> ndarray:
    """Mark the nodes of which a quarter of the edges are extra, yet in many squares."""
    is_extra = _is_assigned(squares, fit.coord) & (fit.axis < 0)
    count = squares.count_degrees(is_extra & (labels.class_size > 3))
    return 4 * count >= np.diff(squares.graph.row_ptr).clip(min=1)


def _find_outliers(squares: Squares, fit: Fit) -> ndarray:
    """Mark the nodes that lack improbably many edges, or whose layer is very small."""
    from scipy.sparse import csr_array  # slow to import

    is_assigned = fit.coord[:, 0] >= 0
    cells = tuple(fit.coord[is_assigned].T)
    is_occupied = np.zeros([factor.num_nodes for factor in fit.factors], np.float32)
    is_occupied[cells] = 1
    is_outlier = np.zeros(len(cells[0]), bool)
    expected = np.zeros(len(cells[0]))
    for axis, factor in enumerate(fit.factors):
        layers = is_occupied.swapaxes(0, axis)
        size = factor.num_nodes
        ones = np.ones(len(factor.source), np.float32)
        matrix = csr_array((ones, (factor.source, factor.target)), (size, size))
        counts = (matrix + matrix.T) @ layers.reshape(size, -1)
        expected += counts.reshape(layers.shape).swapaxes(0, axis)[cells]
        # A mask can shorten the layers of a path, but a short branch suggests an error.
        ratio = 2 if np.sum(_count_degrees(factor) > 2) > 1 else 5
        layer_size = np.bincount(cells[axis])[cells[axis]]
        is_outlier |= ratio * layer_size < layer_size.mean()
    missing = expected - squares.count_degrees(fit.axis >= 0)[is_assigned]
    mean = expected * (missing.sum() / max(expected.sum(), 1))
    result = np.zeros_like(is_assigned)
    result[is_assigned] = is_outlier | (missing > 0.5 + mean + 3 * mean**0.5)
    return result


def _count_degrees(factor: Arcs) -> ndarray:
    return np.bincount(np.r_[factor.source, factor.target], minlength=factor.num_nodes)


def _extend_path(factor: Arcs, length: int) -> Arcs:
    """Append ``length`` nodes at both ends, if the factor is a path."""
    (size, source, target, *_) = factor
    degree = _count_degrees(factor)
    if degree.max() > 2 or np.sum(degree == 1) != 2:
        return factor
    chain = np.r_[np.flatnonzero(degree == 1), size + np.arange(2 * length)]
    return Arcs(size + 2 * length, np.r_[source, chain[:-2]], np.r_[target, chain[2:]])


def _number_chains(fit: Fit) -> ndarray:
    """Return the coordinates, with the nodes of paths and cycles numbered in order."""
    coord = fit.coord.copy()
    for column, factor in zip(coord.T, fit.factors, strict=True):
        for order in list_traversals(factor)[:1]:
            column[:] = np.append(order.argsort(), -1)[column]
    return coord


def _fill_free_cells(coord: ndarray) -> ndarray:
    """Give the unassigned nodes any free cells; extend the longest axis if needed."""
    is_assigned = coord[:, 0] >= 0
    shape = coord.max(axis=0) + 1
    layer_size = shape.prod() // shape.max()
    shape[shape.argmax()] = max(shape.max(), math.ceil(len(coord) / layer_size))
    is_free = np.ones(shape, bool)
    is_free[tuple(coord[is_assigned].T)] = False
    cells = np.flatnonzero(is_free)[: np.sum(~is_assigned)]
    coord[~is_assigned] = np.transpose(np.unravel_index(cells, shape))
    return coord


def _renumber(ids: ndarray) -> ndarray:
    """Close the gaps between the non-negative IDs."""
    return np.append((np.bincount(ids + 1)[1:] > 0).cumsum() - 1, -1)[ids]


def _number_rows(columns: Sequence[ndarray]) -> ndarray:
    """Return an ID for each row, equal for equal rows."""
    ids = columns[0]
    for column in columns[1:]:
        ids = np.unique(ids * (column.max() + 2) + column, return_inverse=True)[1]
    return ids
