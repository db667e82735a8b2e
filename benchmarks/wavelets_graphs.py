"""The graphs of the wavelet benchmarks, their bases and their exact filters."""

import functools

import networkx as nx
import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import cg
from torch_geometric.data import Data

from tests.mmf import matrices
from torch_geometric_product.transforms import MMFWavelets


def load_heterophilous(directory, name):
    edges = np.load(directory / f"heterophilous/{name}.npz")["edges"].astype(int)
    return matrices.build_graph_laplacian(*edges.T, edges.max() + 1)


def from_networkx(graph):
    return nx.normalized_laplacian_matrix(graph)


LAPLACIANS = {
    "Minnesota roads": matrices.load_roads,
    "Cora": functools.partial(matrices.load_planetoid, name="Cora"),
    "CiteSeer": functools.partial(matrices.load_planetoid, name="CiteSeer"),
    "PubMed": functools.partial(matrices.load_planetoid, name="PubMed"),
    "2D kNN": lambda _: matrices.build_knn(3000, dimension=2),
    "3D kNN": lambda _: matrices.build_knn(3000),
    "chameleon": functools.partial(load_heterophilous, name="chameleon_filtered"),
    "squirrel": functools.partial(load_heterophilous, name="squirrel_filtered"),
    "tolokers": functools.partial(load_heterophilous, name="tolokers"),
    "minesweeper": functools.partial(load_heterophilous, name="minesweeper"),
    "64 × 64 grid": lambda _: from_networkx(nx.grid_2d_graph(64, 64)),
    "Barabási–Albert": lambda _: from_networkx(nx.barabasi_albert_graph(3000, 3, 0)),
}


def load_ocean(directory):
    """Return the grid of the Pacific without its land."""
    land = np.load(directory / "SST/sst_pacific.npz")["land"]
    graph = nx.grid_2d_graph(*land.shape)
    graph.remove_nodes_from(map(tuple, np.argwhere(land).tolist()))
    return from_networkx(graph)


# Neither the fit nor the filter was tuned on these.
HELD_OUT_LAPLACIANS = {
    "Pacific": load_ocean,
    "small world": lambda _: from_networkx(nx.watts_strogatz_graph(2000, 6, 0.02, 0)),
    "random tree": lambda _: from_networkx(nx.random_labeled_tree(2000, seed=0)),
    "13³ grid": lambda _: from_networkx(nx.grid_graph([13] * 3)),
}


def to_data(laplacian):
    """Return the unweighted graph of a Laplacian."""
    edges = (laplacian < 0).tocoo().coords
    edge_index = torch.from_numpy(np.array(edges, np.int64))
    return Data(edge_index=edge_index, num_nodes=laplacian.shape[0])


def fit_graph(directory, name, laplacian, matrix=None, use_cache=True):
    """Return the graph with a basis, which is cached in the dataset directory."""
    file = directory / "wavelets" / f"{name}-{matrix or 'default'}.pt"
    if not (use_cache and file.exists()):
        file.parent.mkdir(exist_ok=True)
        data = MMFWavelets(matrix, progress=False)(to_data(laplacian))
        torch.save(data.to_dict(), file)
    return Data(**torch.load(file))


def solve_exactly(laplacian, t, x):
    """Return (I + tL)⁻¹ x, to a relative residual of 1e-5."""
    system = sparse.csr_array(sparse.eye_array(len(x)) + t * laplacian)
    columns = [cg(system, column)[0] for column in x.double().numpy().T]
    return torch.from_numpy(np.stack(columns, 1)).to(x)


def compute_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
