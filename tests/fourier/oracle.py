"""Factors of every kind, and their Laplacians as dense matrices."""

import functools

import torch

from torch_geometric_product import Factor, FourierBasis, ProductGraph


def build_weighted_factor(size, seed=0):
    """Return a directed factor with self loops and random weights."""
    generator = torch.Generator().manual_seed(seed)
    matrix = torch.rand(size, size, generator=generator, dtype=torch.float64)
    return Factor.from_graph(matrix * (matrix > 0.4))


def renumber_nodes(factor, weight=None):
    size = factor.num_nodes
    permutation = torch.randperm(size, generator=torch.Generator().manual_seed(1))
    if weight is not None:
        weight = torch.full((factor.num_edges,), weight)
    return Factor(permutation[factor.edge_index], weight, size)


def build_disconnected_factor():
    """Return two paths and an isolated node."""
    return Factor(torch.tensor([[0, 1, 3], [1, 2, 4]]), num_nodes=6)


def build_laplacian(factor, normalization):
    size = factor.num_nodes
    matrix = torch.zeros(size, size, dtype=torch.float64)
    weight = factor.edge_weight
    if weight is None:
        matrix[tuple(factor.edge_index)] = 1
    else:
        matrix.index_put_(tuple(factor.edge_index), weight.double(), accumulate=True)
    matrix = torch.where(matrix.abs() >= matrix.T.abs(), matrix, matrix.T)
    degree = matrix.fill_diagonal_(0).abs().sum(1)
    laplacian = degree.diag() - matrix
    if normalization is None:
        return laplacian
    scale = degree.rsqrt().nan_to_num(posinf=0)
    return scale[:, None] * laplacian * scale


def build_product_laplacians(graph, normalization):
    """Return each factor's Laplacian on the product, in the graph's node order."""
    identities = [torch.eye(size, dtype=torch.float64) for size in graph.shape]
    order = torch.arange(graph.num_nodes)
    if graph.coord is not None:
        order = order.view(graph.shape)[tuple(graph.coord.T)]
    laplacians = []
    for axis, factor in enumerate(graph.factors):
        matrices = identities.copy()
        matrices[axis] = build_laplacian(factor, normalization).contiguous()
        laplacians.append(functools.reduce(torch.kron, matrices)[order][:, order])
    return laplacians


def build_shuffled_product():
    """Return path(5) □ a weighted factor of 4 nodes, in a random node order."""
    coord = torch.cartesian_prod(torch.arange(5), torch.arange(4))
    order = torch.randperm(20, generator=torch.Generator().manual_seed(2))
    return ProductGraph(Factor.path(5), build_weighted_factor(4), coord=coord[order])


def build_exact_basis(graph, normalization="sym"):
    return FourierBasis.from_product(graph, normalization, dtype=torch.float64)
