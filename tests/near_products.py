"""Generates perturbed products with known coordinates, and scores recovered ones."""

import itertools

import networkx as nx
import numpy as np
import torch
from scipy import ndimage, sparse, spatial
from scipy.sparse import csgraph
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.transforms import LargestConnectedComponents
from torch_geometric.utils import coalesce, remove_self_loops, to_undirected

from torch_geometric_product import ProductGraph


def build_connected(edge_index):
    """Return the largest component of an undirected, unweighted graph."""
    index = to_undirected(remove_self_loops(torch.as_tensor(edge_index).long())[0])
    data = Data(edge_index=index, num_nodes=int(index.max()) + 1)
    return LargestConnectedComponents()(data)


def build_knn(num_nodes, neighbor_count, rng):
    points = rng.random((num_nodes, 2))
    _, neighbors = spatial.KDTree(points).query(points, neighbor_count + 1)
    sources = np.arange(num_nodes).repeat(neighbor_count + 1)
    return build_connected(np.stack([sources, neighbors.ravel()]))


def build_geometric(num_nodes, mean_degree, seed):
    radius = (mean_degree / np.pi / num_nodes) ** 0.5
    edges = nx.random_geometric_graph(num_nodes, radius, seed=seed).edges
    return build_connected(np.array(edges).T)


def perturb_product(factors, rng, edges=0.0, nodes=0.0, blobs=0.0, spurious=0.0):
    """Return a perturbed product's shuffled largest component, with ``true_coord``.

    The rates are the fractions of removed edges, of nodes removed independently, of
    nodes removed in smooth blobs, and of edges added between random nodes.
    """
    graph = ProductGraph(*factors)
    data, size = graph.to_data(), graph.num_nodes
    smoothness = max(2, min(graph.shape) / 25)
    field = ndimage.gaussian_filter(rng.normal(size=graph.shape), smoothness).ravel()
    is_present = (rng.random(size) >= nodes) & (field >= np.quantile(field, blobs))
    index = data.edge_index.numpy()
    is_kept = (index[0] < index[1]) & (rng.random(index.shape[1]) >= edges)
    index = index[:, is_kept & is_present[index].all(axis=0)]
    matrix = sparse.coo_array((np.ones(index.shape[1]), index), (size, size))
    _, component = csgraph.connected_components(matrix, directed=False)
    is_present = component == np.bincount(component).argmax()
    order, new_index = rng.permutation(np.flatnonzero(is_present)), np.empty(size, int)
    new_index[order] = np.arange(len(order))
    index = new_index[index[:, is_present[index[0]]]]
    added = rng.integers(len(order), size=(2, int(spurious * index.shape[1])))
    index = torch.from_numpy(np.c_[index, added[:, added[0] != added[1]]])
    return Data(
        edge_index=to_undirected(index),
        true_coord=data.node_coord[order],
        num_nodes=len(order),
    )


def list_edges(edge_index):
    return set(map(tuple, edge_index.t().tolist()))


def assert_stands_for(graph, data):
    """The graph has the input's edges, and differs from the product by its defects."""
    built = graph.to_data()
    assert len(graph.coord.unique(dim=0)) == data.num_nodes
    assert_close(*(coalesce(d.edge_index, d.edge_weight) for d in (built, data)))
    node = torch.full(graph.shape, -1)
    node[*graph.coord.t()] = torch.arange(data.num_nodes)
    product = node.flatten()[ProductGraph(*graph.factors).to_data().edge_index]
    expected = list_edges(product[:, (product >= 0).all(dim=0)])
    actual = {(u, v) for u, v in list_edges(data.edge_index) if u != v}
    missing, extra = map(list_edges, graph.find_defects())
    assert (missing, extra) == (expected - actual, actual - expected)
    is_off_axis = torch.ne(*graph.coord[data.edge_index]).sum(dim=1) > 1
    off_axis = list_edges(data.edge_index[:, is_off_axis])
    assert list_edges(graph.off_axis_edge_index) == off_axis


def generate_masks():
    """Yield named masks whose edges determine the coordinates."""

    def compute_radius(*shape):
        offsets = np.indices(shape).T - (np.array(shape) - 1) / 2
        return np.linalg.norm(offsets, axis=-1).T

    yield "disk", compute_radius(18, 18) < 9
    yield "ring", abs(compute_radius(40, 40) - 18.5) < 1.5
    yield "sphere", compute_radius(12, 12, 12) < 6
    yield "shell", abs(compute_radius(16, 16, 16) - 7) < 1
    row, column = np.indices((30, 33))
    yield "L", (row < 2) | (column < 2)
    yield "U", (row < 3) | (column < 3) | (row > 26)
    yield "cross", (row // 2 == 7) | (column // 2 == 5)
    yield "comb", (row < 4) | (column % 6 < 3)
    yield "band", abs(row - column)[:, :30] < 4
    yield "tripod", (np.indices((12, 13, 14)) < 3).sum(axis=0) >= 2
    radius = compute_radius(22, 22)[..., None]
    yield "torus", (radius - 7.5) ** 2 + compute_radius(8) ** 2 < 14


def build_masked_grid(mask, rng):
    """Return the shuffled largest component of a mask, with ``true_coord``."""
    component, _ = ndimage.label(mask)
    is_kept = component == np.bincount(component[mask]).argmax()
    data = ProductGraph.grid(*mask.shape).subgraph(torch.from_numpy(is_kept)).to_data()
    data.true_coord = data.pop("node_coord")
    return data.subgraph(torch.from_numpy(rng.permutation(data.num_nodes)))


def compute_accuracy(coord, true_coord):
    """Return the fraction of right nodes, for the best names of axes and of nodes."""
    coord, true_coord = np.asarray(coord), np.asarray(true_coord)
    if (coord.shape[1], true_coord.shape[1]) == (2, 3):  # two axes are merged
        size = true_coord.max() + 1
        merged = (
            np.roll(true_coord, k, 1) @ [[1, 0], [0, size], [0, 1]] for k in range(3)
        )
        return max(compute_accuracy(coord, expected) for expected in merged)
    if coord.shape != true_coord.shape:
        return 0.0
    return max(
        np.all([*map(_match_labels, columns, true_coord.T, strict=True)], 0).mean()
        for columns in itertools.permutations(coord.T)
    )


def _match_labels(actual, expected):
    counts = sparse.coo_array((np.ones(len(actual)), (actual, expected)))
    padded = sparse.hstack([counts, 1e-6 * sparse.eye_array(counts.shape[0])]).tocsr()
    _, match = csgraph.min_weight_full_bipartite_matching(padded, maximize=True)
    return match[actual] == expected
