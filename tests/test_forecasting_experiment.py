"""The forecasting experiments' protocols and commands, on synthetic series."""

import copy
import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from experiments import england, forecasting, forecasting_outages


def test_windows_follow_the_standard_protocol():
    flow = torch.arange(17856.0).view(-1, 1, 1)
    windows = forecasting.Windows(flow)
    splits = windows.training, windows.validation, windows.test
    assert list(map(len, splits)) == [10700, 3567, 3566]
    assert windows.mean == flow[:10700].mean()
    flow[-1] = 0  # its error would be about 17,843
    metrics = windows.compute_metrics(lambda history, _: history, windows.test[-2:])
    assert metrics["mae"] == pytest.approx(12, abs=0.01)


def test_optimizer_resumes_from_its_state_dict():
    def run_step(model, optimizer):
        model(x, torch.tensor([5])).square().mean().backward()
        optimizer.step_at(0.5)

    x, road = torch.randn(1, 12, 3, 1), torch.ones(3, 3)
    model = forecasting.build_model(road, "ProductForecaster")
    run_step(model, optimizer := forecasting.MuonAdamW(model))
    resumed = copy.deepcopy(model)
    resumed_optimizer = forecasting.MuonAdamW(resumed)
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run_step(model, optimizer)
    run_step(resumed, resumed_optimizer)
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_orthogonalize_approximates_the_polar_factor():
    u, _, vh = torch.linalg.svd(matrix := torch.randn(9, 4), full_matrices=False)
    rotated = u.t() @ forecasting.orthogonalize(matrix) @ vh.t()
    assert_close(rotated, torch.eye(4), rtol=0.35, atol=1e-4)


def write_pems(directory, shape):
    (directory / "PEMS08").mkdir()
    flow = np.random.default_rng(0).integers(200, size=shape)
    np.savez(directory / "PEMS08/pems08.npz", flow=flow, edges=[[0, 1], [1, 2]])


def test_command_reports_each_model_and_reuses_its_runs(tmp_path, capsys):
    write_pems(tmp_path, (60, 3))
    tables = []
    for _ in range(2):
        options = ["--output", str(tmp_path), "--epochs", "1", "--runs", "1"]
        forecasting.main([str(tmp_path), *options])
        tables.append(capsys.readouterr().out)
    assert tables[0] == tables[1]
    assert "nan" not in tables[0]
    for name in ("ProductForecaster", "STID", "Graph WaveNet", *forecasting.ABLATIONS):
        assert f"\n| {name} |" in tables[0]


def test_outages_hide_the_inputs_but_not_the_targets():
    windows = forecasting_outages.OutageWindows(torch.ones(5000, 20, 1).cumsum(0))
    is_missing = windows.inputs.isnan()
    # An outage of 30 steps on average starts with probability 0.01.
    assert is_missing.float().mean() == pytest.approx(1 - 0.99**30, abs=0.02)

    def forecast_exactly(history, times):
        target = windows.flow[times[:, None] + torch.arange(1, 13)]
        is_empty = history.isnan().all(1, keepdim=True)
        return (target + 5 * is_empty - windows.mean) / windows.std

    metrics = windows.compute_metrics(forecast_exactly, windows.test)
    assert metrics["mae_with_readings"] == pytest.approx(0, abs=0.01)
    assert metrics["mae_without_readings"] == pytest.approx(5, abs=0.01)


def test_outage_command_reports_each_variant(tmp_path, capsys):
    write_pems(tmp_path, (60, 30))
    options = ["--output", str(tmp_path), "--epochs", "1", "--runs", "1"]
    forecasting_outages.main([str(tmp_path), *options])
    table = capsys.readouterr().out
    assert "nan" not in table
    assert all(f"\n| {name} |" in table for name in forecasting_outages.VARIANTS)


def test_england_command_reports_each_model(tmp_path, capsys):
    days = range(17)
    edges = {
        "edge_index": {day: [[0, 1], [day % 2, 2]] for day in days},
        "edge_weight": {day: [1, 2] for day in days},
    }
    stored = {"y": [[day, 2 * day, 3 * day] for day in days], "edge_mapping": edges}
    (tmp_path / "temporal").mkdir()
    (tmp_path / "temporal/england_covid.json").write_text(json.dumps(stored))
    options = ["--output", str(tmp_path), "--epochs", "1", "--runs", "1"]
    england.main([str(tmp_path), *options])
    table = capsys.readouterr().out
    assert "| last value | 2.00 |" in table
    assert "| mean of the week | 8.00 |" in table
    assert all(f"\n| {name} |" in table for name in england.MODELS)
