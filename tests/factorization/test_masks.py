"""Approximate factorization of grids with a clean mask, and of cliques."""

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.image import grid_to_graph

from tests.generators import shuffle_data
from tests.near_products import build_masked_grid, compute_accuracy, generate_masks
from torch_geometric_product import Factor, ProductGraph, factorize
from torch_geometric_product.transforms import CartesianFactorize

MASKS = dict(generate_masks())


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("seed", range(2))
def test_recovers_mask(name, seed):
    mask = MASKS[name]
    data = build_masked_grid(mask, np.random.default_rng(seed))
    graph = factorize(data, approximate=True, num_factors=[None, mask.ndim][seed])
    assert list(graph.shape) == sorted(mask.shape)
    assert compute_accuracy(graph.coord, data.true_coord) == 1
    for factor in graph.factors:
        assert torch.sub(*factor.edge_index).abs().eq(1).all()


def test_recovers_voxels_of_scikit_learn():
    mask = MASKS["sphere"]
    adjacency = grid_to_graph(*mask.shape, mask=mask)
    graph = factorize(adjacency, approximate=True, num_factors=3)
    assert graph.shape == mask.shape
    assert compute_accuracy(graph.coord, np.argwhere(mask)) == 1


def test_recovers_ocean(datasets):
    is_ocean = ~np.load(datasets / "SST" / "sst_pacific.npz")["land"]
    for mask in (is_ocean, is_ocean[None].repeat(5, axis=0)):
        data = build_masked_grid(mask, np.random.default_rng(0))
        graph = factorize(data, approximate=True, num_factors=mask.ndim)
        assert graph.shape == mask.shape
        assert compute_accuracy(graph.coord, data.true_coord) == 1


def test_masked_images_follow_pos():
    transform = CartesianFactorize(approximate=True)
    for _ in range(40):
        data = ProductGraph.grid(14, 14).subgraph(torch.rand(14, 14) > 0.02).to_data()
        expected = data.pop("node_coord")
        data.pos = expected.float()
        assert torch.equal(transform(data).node_coord, expected)


def test_diagonal_band_with_unequal_spacing_follows_pos():
    data = ProductGraph.grid(30, 30).subgraph(torch.tensor(MASKS["band"])).to_data()
    data.pos = data.node_coord * torch.tensor([1.0, -10.0])
    shuffled = shuffle_data(data)
    expected = data.node_coord[shuffled.origin]
    expected[:, 1] = 29 - expected[:, 1]
    assert torch.equal(factorize(shuffled, approximate=True).coord, expected)


@pytest.mark.parametrize(
    ("size", "length", "kept_fraction"),
    [(70, 12, 0.99), (66, 5, 0.95), (20, 3, 0.9), (15, 6, 0.9)],
)
def test_clique_is_right_or_prime(size, length, kept_fraction):
    product = ProductGraph(1 - torch.eye(size), Factor.path(length))
    for _ in range(3):
        data = product.subgraph(torch.rand(size, length) < kept_fraction).to_data()
        graph = factorize(data, approximate=True)
        assert graph.shape in [(length, size), (data.num_nodes,)]


def test_recovers_clique_whose_fibers_are_connected():
    mask = torch.ones(20, 8, dtype=torch.bool)
    mask[3, 0] = mask[9, 7] = False
    data = ProductGraph(1 - torch.eye(20), Factor.path(8)).subgraph(mask).to_data()
    graph = factorize(data, approximate=True)
    assert compute_accuracy(graph.coord, data.node_coord) == 1
