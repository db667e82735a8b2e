"""The undirected graph that wavelets are defined on, and its Laplacian."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product._graph_io import Edges
from torch_geometric_product._jit.arrays import to_array
from torch_geometric_product.mmf.matrix import CSR, DENSE_SIZE, Matrix, sparse
from torch_geometric_product.wavelets._lazy import kernels


class UndirectedGraph(NamedTuple):
    """Each edge once, as a row ``u < v`` of ``pairs``, in increasing order of u."""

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
        return 2 * float(self.matrix.values.max(initial=0)) * self.scale

    def to_matrix(self) -> Matrix:
        """Return ``matrix`` as an array if it is small, and otherwise for SciPy."""
        size, (indptr, indices, values) = len(self.null_magnitude), self.matrix
        result = sparse.csr_array((values, indices.astype(int), indptr), (size, size))
        return result if size > DENSE_SIZE else result.toarray()


def symmetrize_edges(edges: Edges) -> UndirectedGraph:
    """Drop self loops, and give each pair the weight of its heavier direction.

    As in ``coalesce``, the weights of duplicate edges add up, and an unweighted edge
    counts once.
    """
    count, weight = edges.edge_index.size(1), np.empty(0)
    if edges.edge_weight is not None:
        weight = to_array(edges.edge_weight.cpu().double().contiguous())
    pairs, values = np.empty((count, 2), np.int64), np.zeros((count, 2))
    scratch = np.full(2 * edges.num_nodes + count, -1)
    index = to_array(edges.edge_index.cpu().contiguous())
    count = kernels.symmetrize_edges(index, weight, scratch, pairs, values)
    return UndirectedGraph(pairs[:count], values[:count, 0], edges.num_nodes)


def build_laplacian(graph: UndirectedGraph, normalization: str | None) -> Laplacian:
    """Return ``D - A``, or ``D^-½ (D - A) D^-½`` for ``normalization="sym"``.

    Degrees sum absolute weights, so the Laplacian is positive semidefinite. The row of
    an isolated node is zero.
    """
    # One order of summation for every order of edges: rounding can break ties.
    size, order = graph.num_nodes, np.lexsort(graph.pairs.T)
    order = order[graph.weight[order] != 0]
    (u, v), weight = graph.pairs[order].T, graph.weight[order]
    magnitude, unit = np.abs(weight), np.zeros(size)
    largest = magnitude.max(initial=0.0) or 1.0
    if largest == np.inf:
        raise ValueError("the weights of duplicate edges overflow; scale them down")
    # Each degree is relative to a unit of its node, so that it cannot underflow.
    np.maximum.at(unit, u, magnitude)
    np.maximum.at(unit, v, magnitude)
    linked = unit.nonzero()[0]
    unit[(unit == 0) | (unit > 1e-100 * largest)] = largest
    unit_u, unit_v = unit[u], unit[v]
    degree = np.bincount(u, magnitude / unit_u, size)
    degree = degree + np.bincount(v, magnitude / unit_v, size)
    if normalization == "sym":
        root = np.sqrt(np.where(degree > 0, degree, 1))
        low, high = np.minimum(unit_u, unit_v), np.maximum(unit_u, unit_v)
        value = -weight / low * (np.sqrt(low) / np.sqrt(high)) / root[u] / root[v]
        scale, diagonal, null = 1.0, np.ones(len(linked)), root * np.sqrt(unit)
    else:
        diagonal = (degree * (unit / largest))[linked]
        typical = max(np.median(diagonal), diagonal.max() / 1e6) if len(linked) else 1.0
        value, diagonal = -weight / largest / typical, diagonal / typical
        scale, null = float(typical) * float(largest), np.ones(size)
    rows, columns = np.concatenate([u, v, linked]), np.concatenate([v, u, linked])
    order = (rows * size + columns).argsort()
    matrix = CSR(
        indptr=rows[order].searchsorted(np.arange(size + 1)),
        indices=columns[order].astype(np.uint32),
        values=np.concatenate([value, value, diagonal])[order],
    )
    return Laplacian(matrix, scale, null)
