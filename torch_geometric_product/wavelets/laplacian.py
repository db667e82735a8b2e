"""The undirected graph that wavelets are defined on, and its Laplacian."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.arcs import to_float_array
from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product._array_graph.sorting import group_pairs
from torch_geometric_product._compat import to_array
from torch_geometric_product._graph_io import Edges
from torch_geometric_product.mmf.matrix import DENSE_SIZE, NumpyMatrix, sparse


class UndirectedGraph(NamedTuple):
    """Each edge once, as a row ``u < v`` of ``pairs``, in lexicographic order."""

    pairs: ndarray
    weight: ndarray
    num_nodes: int


class Laplacian(NamedTuple):
    """The Laplacian is ``scale * matrix``, where a typical diagonal entry is 1."""

    matrix: CSR
    scale: float
    null_magnitude: ndarray  # the absolute values of its null vector

    @property
    def spectral_bound(self) -> float:
        """An upper bound of the eigenvalues: twice the largest diagonal entry."""
        return 2 * float(self.matrix.value.max(initial=0)) * self.scale

    def to_matrix(self) -> NumpyMatrix:
        """Return ``matrix`` as an array if it is small, and otherwise for SciPy."""
        size = len(self.null_magnitude)
        row_ptr, col, value = self.matrix
        result = sparse.csr_array((value, col.astype(int), row_ptr), (size, size))
        return result if size > DENSE_SIZE else result.toarray()


def symmetrize_edges(edges: Edges) -> UndirectedGraph:
    """Drop self loops, and give each pair the weight of its heavier direction.

    As in ``coalesce``, the weights of duplicate edges add up, and an unweighted edge
    counts once.
    """
    source, target = to_array(edges.edge_index.cpu())
    # from_data calls this for each batch, and arcs.symmetrize would sort 2 E arcs.
    groups = group_pairs(
        first=np.minimum(source, target),
        second=np.maximum(source, target),
        bound=edges.num_nodes,
        with_members=edges.edge_weight is not None,
    )
    pairs = np.stack([groups.first, groups.second], axis=1, dtype=np.int64)
    weight = np.ones(len(pairs))
    if edges.edge_weight is not None:
        pair = np.arange(len(pairs)).repeat(groups.count_members())
        direction = 2 * pair + (source > target)[groups.member]
        sums = np.bincount(
            direction, to_float_array(edges.edge_weight)[groups.member], 2 * len(pairs)
        )
        low = np.minimum(sums[::2], sums[1::2])
        high = np.maximum(sums[::2], sums[1::2])
        weight = np.where(high >= -low, high, low).astype(float)
    is_arc = groups.first != groups.second
    return UndirectedGraph(pairs.compress(is_arc, 0), weight[is_arc], edges.num_nodes)


def build_laplacian(graph: UndirectedGraph, normalization: str | None) -> Laplacian:
    """Return ``D - A``, or ``D^-½ (D - A) D^-½`` for ``normalization="sym"``.

    Degrees sum absolute weights, so the Laplacian is positive semidefinite. The row of
    an isolated node is zero.
    """
    size = graph.num_nodes
    u, v = graph.pairs[graph.weight != 0].T
    weight = graph.weight[graph.weight != 0]
    magnitude = np.abs(weight)
    largest = magnitude.max(initial=0.0) or 1.0
    if largest == np.inf:
        raise ValueError("the weights of duplicate edges overflow; scale them down")
    # Each degree is relative to a unit of its node, so that it cannot underflow.
    unit = np.zeros(size)
    np.maximum.at(unit, u, magnitude)
    np.maximum.at(unit, v, magnitude)
    (linked,) = unit.nonzero()
    unit[(unit == 0) | (unit > 1e-100 * largest)] = largest
    degree = sum(np.bincount(end, magnitude / unit[end], size) for end in (u, v))
    if normalization == "sym":
        root = np.sqrt(np.where(degree > 0, degree, 1))
        low = np.minimum(unit[u], unit[v])
        high = np.maximum(unit[u], unit[v])
        value = -weight / low * (np.sqrt(low) / np.sqrt(high)) / root[u] / root[v]
        diagonal = np.ones(len(linked))
        scale = 1.0
        null = root * np.sqrt(unit)
    else:
        diagonal = (degree * (unit / largest))[linked]
        typical = max(np.median(diagonal), diagonal.max() / 1e6) if len(linked) else 1.0
        value = -weight / largest / typical
        diagonal /= typical
        scale = float(typical) * float(largest)
        null = np.ones(size)
    rows = np.concatenate([u, v, linked])
    columns = np.concatenate([v, u, linked])
    order = (rows * size + columns).argsort()
    matrix = CSR(
        row_ptr=rows[order].searchsorted(np.arange(size + 1)),
        col=columns[order].astype(np.uint32),
        value=np.concatenate([value, value, diagonal])[order],
    )
    return Laplacian(matrix, scale, null)
