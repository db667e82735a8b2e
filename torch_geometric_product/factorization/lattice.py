"""Finds the coordinates of a masked grid in two or three dimensions.

Such a graph has an edge between two nodes exactly if their cells are adjacent. After
the first few nodes, that rule leaves one cell for each node, whatever the mask's shape.
"""

import math

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import Arcs
from torch_geometric_product.factorization.embedding import grow_embedding
from torch_geometric_product.factorization.fit import close_gaps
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
    length = min(size, 64 * math.isqrt(size))  # suffices for aspect ratios to 1,000
    coord[corner] = length // 2 + np.eye(len(corner), axis_count, k=-1, dtype=int)
    path = Arcs(length + 1, np.arange(length), np.arange(length) + 1)
    result = grow_embedding(
        squares,
        label=np.full(len(squares.endpoints), -1, np.int8),
        coord=coord,
        factors=[path] * axis_count,
        is_induced=True,
        resolves_ties=True,
        min_certain_count=math.ceil((1 - MAX_UNCERTAIN_NODES) * size) - len(corner),
    )
    if result is None:
        return None
    return np.stack([close_gaps(column) for column in result[0].T], axis=1)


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
