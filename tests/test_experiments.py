"""The runner resumes and selects, and each experiment and example runs."""

import shutil

import numpy as np
import pytest
import torch
from torch_geometric.datasets import KarateClub

import examples.citation
import examples.images
import examples.molecules
import examples.movielens
from experiments import (
    citation,
    images,
    minesweeper,
    molecules,
    movielens,
    peptides,
    peptides_controls,
    runner,
    traffic,
)
from torch_geometric_product.transforms import MMFWavelets


def test_an_interrupted_run_resumes_to_the_same_result(tmp_path):
    completed_epochs, stop_at = [], None

    def train(checkpoint):
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)

        def train_epoch(epoch):
            if epoch == stop_at:
                raise KeyboardInterrupt
            completed_epochs.append(epoch)
            optimizer.zero_grad()
            model(torch.randn(8, 3)).square().mean().backward()
            optimizer.step()

        return runner.fit_model(
            model, optimizer, train_epoch, model.weight.norm, 6, checkpoint
        )

    uninterrupted = runner.run_cached(tmp_path / "uninterrupted", "model", 0, train)
    stop_at = 3
    with pytest.raises(KeyboardInterrupt):
        runner.run_cached(tmp_path, "model", 0, train)
    stop_at = None
    for _ in range(2):
        assert (
            runner.run_cached(tmp_path, "model", 0, train)["errors"]
            == uninterrupted["errors"]
        )
    assert completed_epochs == [*range(6)] * 2


def test_settings_are_chosen_on_validation(tmp_path):
    def train(_, lr):
        return {"validation": abs(lr - 2), "test": -lr}

    grid = [{"lr": lr} for lr in (1, 2, 3)]
    results = runner.tune_and_repeat(tmp_path, train, {"model": {}}, grid, 2)
    assert [(r["seed"], r["settings"]["lr"]) for r in results] == [(0, 2), (1, 2)]


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Write small random datasets in the formats of the real ones."""
    rng = np.random.default_rng(0)
    for directory in ("MNIST", "MovieLens100K", "traffic/los_loop"):
        (tmp_path / directory).mkdir(parents=True)
    x, y = rng.integers(256, size=(40, 8, 8)), rng.integers(10, size=40)
    np.savez(tmp_path / "MNIST/mnist.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    users, movies = (np.eye(n, k=1) + np.eye(n, k=-1) for n in (9, 11))
    ratings, known = rng.integers(1, 6, (9, 11)), rng.random((9, 11)) < 0.8
    arrays = {
        "train_mask": known,
        "test_mask": ~known,
        "W_users": users,
        "W_movies": movies,
    }
    np.savez(tmp_path / "MovieLens100K/monti_split1.npz", M=ratings, **arrays)
    speed = rng.uniform(20, 70, (300, 9))
    np.savetxt(tmp_path / "traffic/los_loop/los_speed.csv", speed, delimiter=",")
    np.savetxt(tmp_path / "traffic/los_loop/los_adj.csv", users, delimiter=",")

    (tmp_path / "heterophilous").mkdir()
    path, labels = np.arange(18)[:, None] + [0, 1], np.arange(19) % 2
    parts = {
        f"{part}_masks": np.ones((2, 19), bool) for part in ("train", "val", "test")
    }
    parts |= {
        "edges": path,
        "node_features": rng.random((19, 3)),
        "node_labels": labels,
    }
    np.savez(tmp_path / "heterophilous/minesweeper.npz", **parts)
    (tmp_path / "Peptides").mkdir()
    np.savez(
        tmp_path / "Peptides/peptides_func.npz",
        x=rng.integers(3, size=(32 * 19, 2)),
        bonds=np.tile(path.T, 32),
        bond_attr=rng.integers(2, size=(32 * 18, 1)),
        y=rng.integers(2, size=(32, 3)),
        num_nodes=[19] * 32,
        num_bonds=[18] * 32,
        **dict.fromkeys(["train", "val", "test"], np.arange(32)),
    )

    club = KarateClub(transform=MMFWavelets())[0]
    club.val_mask = club.test_mask = ~club.train_mask
    monkeypatch.setattr(examples.citation, "Planetoid", lambda *_, **__: [club.clone()])
    return tmp_path


def run_and_list_rows(experiment, data, capsys, *arguments):
    output = "--output", str(data / "output")
    experiment.main([str(data), *output, "--runs", "2", "--epochs", "1", *arguments])
    table = capsys.readouterr().out
    assert "nan" not in table
    return {row.split(" | ")[0][2:] for row in table.splitlines() if "±" in row}


@pytest.mark.parametrize(
    ("experiment", "arguments"),
    [
        (images, ["--datasets", "MNIST"]),
        (movielens, ["--datasets", "movielens"]),
        (traffic, []),
        (citation, ["--datasets", "Cora", "--splits", "public", "40%"]),
        (minesweeper, []),
        (peptides, ["--channels", "4"]),
    ],
)
def test_an_experiment_reports_each_model(experiment, arguments, data, capsys):
    assert run_and_list_rows(experiment, data, capsys, *arguments) == set(
        experiment.MODELS
    )


def test_peptides_controls_search_and_report_each_model(data, capsys, monkeypatch):
    monkeypatch.setattr(peptides_controls, "VALIDATION_COUNT", 2)
    arguments = "--runs 2 --minutes 1e-6 --channels 4 --num-layers 1 --smoothing 2 20"
    peptides_controls.main([str(data), "--output", str(data), *arguments.split()])
    lines = capsys.readouterr().out.splitlines()
    rows = {line.split(" | ")[0][2:] for line in lines if "±" in line}
    assert rows == set(peptides_controls.MODELS)
    assert any(line.startswith("wavelets and GINE, best of 2") for line in lines)


@pytest.mark.parametrize(
    "example", [examples.images, examples.movielens, examples.citation]
)
def test_an_example_reports_its_score(example, data, capsys):
    example.main([str(data)])
    assert "test " in capsys.readouterr().out


def test_ratings_without_an_item_graph(datasets):
    graph, (pairs, rating), _ = movielens.load_dataset(datasets, "douban")
    assert [factor.num_edges for factor in graph.factors] == [2690, 0]
    assert pairs.shape == (2, 123_202)
    assert rating.unique().tolist() == [1, 2, 3, 4, 5]


def test_molecules(datasets, tmp_path, capsys):
    shutil.copytree(datasets / "TU/MUTAG/raw", tmp_path / "TU/MUTAG/raw")
    rows = run_and_list_rows(molecules, tmp_path, capsys, "--datasets", "MUTAG")
    assert rows == set(molecules.MODELS)
    examples.molecules.main([str(tmp_path), "--epochs", "1"])
    assert "on 18 graphs" in capsys.readouterr().out

    task = molecules.TUTask(tmp_path, "MUTAG", None)
    splits = [
        [set(map(id, part)) for part in task.split_graphs(fold)] for fold in range(5)
    ]
    assert all(
        len(set.union(*split)) == sum(map(len, split)) == 188 for split in splits
    )
    assert len(set.union(*(test for _, _, test in splits))) == 188
