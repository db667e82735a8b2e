"""Finds the coordinates of a masked grid in two or three dimensions.

Such a graph has an edge between two nodes exactly if their cells are adjacent. After
the first few nodes, that rule leaves one cell for each node, whatever the mask's shape.
Among the embeddings found that fit equally well, the smallest bounding box is chosen.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import Arcs
from torch_geometric_product.factorization.embedding import grow_embedding
from torch_geometric_product.factorization.fit import (
    close_gaps,
    count_cells,
    fit_factors,
    is_within_cell_limit,
)
from torch_geometric_product.factorization.reliability import MAX_UNCERTAIN_NODES
from torch_geometric_product.factorization.squares import Squares


def embed_in_lattice(squares: Squares, max_axis_count: int) -> ndarray | None:
    """Return the coordinates, or ``None`` if the edges do not prove such a grid."""
    corner = _find_corner(squares)
    axis_count = len(corner) - 1
    max_degree = np.diff(squares.graph.row_ptr).max()
    if axis_count > max_axis_count or max_degree > 2 * axis_count:
        return None
    size = squares.edges.num_nodes
    coord = np.full((size, axis_count), -1)
    length = _compute_max_length(size)
    coord[corner] = length // 2 + np.eye(len(corner), axis_count, k=-1, dtype=int)
    result = _grow_in_grid(
        squares,
        coord,
        lengths=[length] * axis_count,
        min_certain_count=math.ceil((1 - MAX_UNCERTAIN_NODES) * size) - len(corner),
    )
    if result is None:
        return None
    coord, is_tied = result
    embeddings = [coord, *_generate_bounded_embeddings(squares, coord, is_tied)]
    embeddings = list(filter(is_within_cell_limit, embeddings))
    if len(embeddings) == 1:
        return embeddings[0]
    return min(embeddings, key=partial(_compute_sort_key, squares), default=None)


def _compute_max_length(num_nodes: int) -> int:
    """Return a path length that suffices for aspect ratios up to 1,000."""
    return min(num_nodes, 64 * math.isqrt(num_nodes))


def _grow_in_grid(
    squares: Squares, coord: ndarray, *, lengths: list[int], min_certain_count: int = 0
) -> tuple[ndarray, ndarray] | None:
    """Extend ``coord`` along paths of ``lengths`` edges, and drop empty layers."""
    result = grow_embedding(
        squares,
        label=np.full(len(squares.endpoints), -1, np.int8),
        coord=coord,
        factors=[Arcs(n + 1, np.arange(n), np.arange(n) + 1) for n in lengths],
        is_induced=True,
        resolves_ties=True,
        min_certain_count=min_certain_count,
    )
    if result is None:
        return None
    coord, is_tied = result
    return np.stack([close_gaps(column) for column in coord.T], axis=1), is_tied


def _generate_bounded_embeddings(
    squares: Squares, coord: ndarray, is_tied: ndarray
) -> Iterator[ndarray]:
    """If the tied nodes enlarge the bounding box, yield other assignments of them.

    Embedding k limits the k shortest axes to the range of the certain nodes.
    """
    is_certain = ~is_tied & (coord[:, 0] >= 0)
    certain_coord = coord[is_certain]
    certain_coord -= certain_coord.min(axis=0)
    if count_cells(certain_coord) == count_cells(coord):
        return
    extent = certain_coord.max(axis=0)
    margin = np.full(len(extent), _compute_max_length(len(coord)) // 2)
    for axis in np.argsort(extent, kind="stable"):
        margin[axis] = 0
        partial_coord = np.full_like(coord, -1)
        partial_coord[is_certain] = certain_coord + margin
        lengths = (extent + 2 * margin).tolist()
        result = _grow_in_grid(squares, partial_coord, lengths=lengths)
        assert result is not None
        yield result[0]


def _compute_sort_key(squares: Squares, coord: ndarray) -> tuple[int, int]:
    """Return the number of edges that deviate from a grid, and the number of cells."""
    fit = fit_factors(squares.edges, coord, is_undirected=True)
    defect_count = fit.missing_count + int(np.sum(fit.axis < 0))
    for factor in fit.factors:
        defect_count += abs(len(factor.source) - (factor.num_nodes - 1))
    return defect_count, count_cells(coord)


def _find_corner(squares: Squares) -> ndarray:
    """Return a node, and two or three neighbors along different axes."""
    sides = squares.sides
    edges = squares.seeds[0, :2]
    crossing = []  # the edges that span a square with each of those two
    for edge in edges:
        square, side = np.nonzero(sides == edge)
        crossing.append([sides[square, side ^ 1], sides[square, side ^ 3]])
    third = np.intersect1d(crossing[0], crossing[1])[:1]
    nodes, counts = np.unique(squares.endpoints[[*edges, *third]], return_counts=True)
    return nodes[np.argsort(-counts, kind="stable")]
