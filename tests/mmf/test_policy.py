import numpy as np
import pytest
import torch

from tests.mmf.matrices import build_karate
from tests.mmf.oracle import assert_factorizes, build_dense_matrix, build_sparse_matrix
from torch_geometric_product import fit_mmf
from torch_geometric_product.mmf import MMFPolicy
from torch_geometric_product.mmf.config import build_config
from torch_geometric_product.mmf.environment import Environment
from torch_geometric_product.mmf.refinement import Objective

OPTIONS = {"k": 2, "core_size": 8, "progress": False}


@pytest.fixture(scope="module")
def trained():
    return fit_mmf(build_karate(), select="policy", episodes=160, **OPTIONS)


def test_training_improves_fresh_episodes(trained):
    after, before = (
        fit_mmf(build_karate(), select=policy, episodes=64, seed=1, **OPTIONS).rewards
        for policy in (trained.policy, MMFPolicy())
    )
    standard_error = ((after.var() + before.var()) / 64).sqrt()
    assert after.mean() - before.mean() > 3 * standard_error


def test_training_reaches_the_graph_layers(trained):
    untrained = MMFPolicy().convs.state_dict()
    for name, weight in trained.policy.convs.state_dict().items():
        assert not torch.equal(weight, untrained[name])


def test_the_result_is_the_best_one_found(trained):
    assert trained.rewards.shape == (20, 8)
    assert trained.error <= -trained.rewards.max() + 1e-12
    assert trained.error <= fit_mmf(build_karate(), **OPTIONS).error
    assert_factorizes(trained, build_karate())


@pytest.mark.parametrize(
    ("matrix", "options"),
    [
        (build_dense_matrix(1), {}),
        (build_dense_matrix(2), {}),
        (np.zeros((6, 6)), {}),
        (build_dense_matrix(25), {"k": 5, "drop": 2}),
        (build_sparse_matrix(600), {"k": 12, "drop": 8, "core_size": 200, "steps": 1}),
    ],
)
def test_a_saved_policy_transfers_to_other_matrices(trained, matrix, options, tmp_path):
    trained.policy.save(tmp_path / "policy.pt")
    policy = MMFPolicy.load(tmp_path / "policy.pt")
    assert_factorizes(fit_mmf(matrix, select=policy, episodes=8, **options), matrix)
    assert repr(policy) == repr(trained.policy)  # a checksum of the weights


@pytest.mark.parametrize("drop", [1, 2])
def test_rewards_include_the_error_before_the_horizon(drop):
    matrix, options = build_dense_matrix(20), {"drop": drop, "steps": 0}
    mmf = fit_mmf(matrix, select="policy", horizon=5, episodes=32, **options)
    best = min(-float(mmf.rewards.max()), fit_mmf(matrix, **options).error)
    assert mmf.error == pytest.approx(best)
    assert mmf.error < fit_mmf(matrix, **options).error


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_trains_where_gradients_are_off(mode):
    with mode():
        mmf = fit_mmf(build_dense_matrix(10), select="policy", episodes=8)
    assert repr(mmf.policy) != repr(MMFPolicy())


def test_the_costs_of_an_episode_add_up_to_its_squared_error():
    matrix = build_dense_matrix(12)
    config = build_config(12, k=3, core_size=3, drop=1)
    environment, rng = Environment(matrix, config, 2), np.random.default_rng(0)
    costs = sum(
        environment.take_step(np.stack([rng.permutation(active)[:3] for _ in range(2)]))
        for active in range(12, 3, -1)
    )
    errors = [Objective(matrix, config, s)(s.rotations) for s in environment.sequences]
    np.testing.assert_allclose(costs, errors)
