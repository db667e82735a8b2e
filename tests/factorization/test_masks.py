"""Approximate factorization of grids with a clean mask, and of cliques."""

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.image import grid_to_graph

from tests.generators import shuffle_data
from tests.near_products import (
    assert_stands_for,
    build_masked_grid,
    compute_accuracy,
    generate_masks,
)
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


@pytest.mark.parametrize("seed", range(4))
def test_recovers_ocean(datasets, seed):
    is_ocean = ~np.load(datasets / "SST" / "sst_pacific.npz")["land"]
    for mask in (is_ocean, is_ocean[None].repeat(5, axis=0)):
        data = build_masked_grid(mask, np.random.default_rng(seed))
        graph = factorize(data, approximate=True, num_factors=mask.ndim)
        assert graph.shape == mask.shape
        assert compute_accuracy(graph.coord, data.true_coord) == 1


def build_bridged_mask():
    """Return a mask in which a path of bridges attaches an enclosed 6 × 8 region."""
    mask = np.ones((30, 36), bool)
    mask[5:14, 5:15] = False
    mask[7:13, 6:14] = True
    mask[5:7, 6] = True
    return mask


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "factors",
    [[Factor.path(5)], [Factor.cycle(3), Factor.path(2, directed=True)]],
    ids=["path", "cycle_and_directed_path"],
)
def test_recovers_product_of_mask_and_exact_factors(factors, seed):
    mask = build_bridged_mask()
    product = ProductGraph(*factors, Factor.path(30), Factor.path(36))
    data = product.subgraph(torch.tensor(mask).expand(product.shape)).to_data()
    shuffled = shuffle_data(data, seed)
    graph = factorize(shuffled, approximate=True, num_factors=product.num_factors)
    assert list(graph.shape) == sorted(product.shape)
    assert compute_accuracy(graph.coord, data.node_coord[shuffled.origin]) == 1
    assert all(index.numel() == 0 for index in graph.find_defects())


def test_recovers_product_of_mask_and_path_with_unequal_weights():
    mask = build_bridged_mask()[None].repeat(5, axis=0)
    data = build_masked_grid(mask, np.random.default_rng(0))
    data.edge_weight = torch.rand(data.num_edges)
    assert factorize(data, approximate=True).num_factors == 2
    graph = factorize(data, approximate=True, num_factors=3)
    assert graph.shape == mask.shape
    assert compute_accuracy(graph.coord, data.true_coord) == 1


@pytest.mark.parametrize(
    ("num_factors", "expected_shape"), [(3, (6, 7, 19)), (4, (4, 5, 6, 7))]
)
def test_largest_prime_is_split_first(num_factors, expected_shape):
    primes = [
        ProductGraph.grid(*shape).subgraph(torch.arange(count).view(shape) > 0)
        for shape, count in [((4, 5), 20), ((6, 7), 42)]
    ]
    data = shuffle_data(ProductGraph(*primes).to_data())
    graph = factorize(data, approximate=True, num_factors=num_factors)
    assert graph.shape == expected_shape
    assert_stands_for(graph, data)


def test_other_components_of_a_prime_get_free_cells():
    mask = build_bridged_mask()
    mask[:2, :2] = np.eye(2)  # isolates cell (0, 0)
    product = ProductGraph.grid(3, 30, 36)
    data = product.subgraph(torch.tensor(mask).expand(product.shape)).to_data()
    graph = factorize(data, approximate=True, num_factors=3)
    assert graph.shape == product.shape
    assert_stands_for(graph, data)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("height", "width", "column"), [(3, 6, 1), (2, 5, 0)])
def test_reflectable_region_gets_smallest_bounding_box(height, width, column, seed):
    mask = np.ones((20, 24), bool)
    mask[: height + 1, : width + 1] = False
    mask[:height, :width] = True
    mask[height, column] = True  # the only path to that region
    data = build_masked_grid(mask, np.random.default_rng(seed))
    graph = factorize(data, approximate=True)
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
