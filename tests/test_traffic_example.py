"""The traffic example, on a synthetic week."""

import functools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from examples import traffic

SPEED = (50 + 10 * np.sin(np.arange(300)[:, None] / 8 + np.arange(4))).astype("f4")
ROAD = np.array([[1, 1, 0.5, 1], [1, 1, 1, 1], [1, 0.25, 1, 1], [1, 1, 1, 1]], "f4")


def format_csv(table):
    return "".join(",".join(map(str, row)) + "\n" for row in table)


def write_dataset(directory, speed_text, road_text=None):
    files = directory / "traffic" / "los_loop"
    files.mkdir(parents=True)
    (files / "los_speed.csv").write_text(speed_text)
    (files / "los_adj.csv").write_text(road_text or format_csv(ROAD))
    return directory


def test_no_window_crosses_a_split_boundary():
    speed = torch.arange(300.0).unsqueeze(1)
    training, validation, test = (part.tensors for part in traffic.split_windows(speed))
    assert training[2].max() == 209
    assert (validation[1].min(), validation[2].max(), test[1].min()) == (221, 239, 251)
    std_mean = traffic.compute_std_mean(speed)
    speed[210:] *= 2
    assert traffic.compute_std_mean(speed) == std_mean
    assert torch.equal(next(traffic.split_windows(speed)).tensors[0], training[0])


def test_outage_does_not_shift_the_time_of_day(tmp_path):
    times = pd.date_range("2024-01-31 22:00", periods=300, freq="5min")
    frame = pd.DataFrame(SPEED, times, list("abcd")).drop(times[20:50])
    speed, _, first_step = traffic.load_traffic(write_dataset(tmp_path, frame.to_csv()))
    assert speed[20:50].isnan().all()
    assert np.array_equal(speed[50:], SPEED[50:])
    history, time, _ = next(traffic.split_windows(speed, first_step))[60]
    assert np.array_equal(history[-1], SPEED[71])
    assert time % 288 == (60 * times[71].hour + times[71].minute) // 5


def test_headers_align_the_adjacency_with_the_speeds(tmp_path):
    road_text = "d,c,b,a\n" + format_csv(ROAD[::-1, ::-1])
    write_dataset(tmp_path, "a,b,c,d\n" + format_csv(SPEED), road_text)
    assert np.array_equal(traffic.load_traffic(tmp_path)[1], ROAD)


def test_errors_and_loss_exclude_missing_values():
    nan = torch.nan
    history = torch.tensor([[[1.0, nan, 5], [nan, nan, 7]]])
    target = torch.tensor([[[4.0, 6, nan]]])
    windows = torch.utils.data.TensorDataset(history, torch.zeros(1), target)
    forecast = functools.partial(traffic.repeat_last_value, default=2)
    errors = traffic.compute_errors(forecast, windows)
    assert errors.tolist() == [pytest.approx([3.5, 12.5**0.5])]
    assert traffic.compute_loss(forecast(history, None), target) == 3
    assert traffic.compute_loss(history, history * nan) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_csv(SPEED[:239]), "239 time steps, but at least 240"),
        (format_csv(SPEED[:, :3]), "has 3 sensors, but .* has 4"),
        (
            pd.DataFrame(SPEED, pd.date_range("2024", periods=300, freq="h")).to_csv(),
            "needs 5 minutes",
        ),
        (
            format_csv(SPEED[:210]) + ",,,\n" * 30 + format_csv(SPEED[240:]),
            "the validation split, steps 210 to 239, has no observed target",
        ),
    ],
    ids=["short_file", "sensor_count", "hourly", "empty_split"],
)
def test_unusable_speeds_raise(tmp_path, text, message):
    write_dataset(tmp_path, text)
    with pytest.raises(ValueError, match=message):
        list(traffic.split_windows(traffic.load_traffic(tmp_path)[0]))


def test_every_accepted_length_gives_windows_in_each_split():
    for length in range(traffic.MIN_STEPS, traffic.MIN_STEPS + 40):
        assert all(map(len, traffic.split_windows(torch.rand(length, 1))))


def test_example_trains_under_torchrun(tmp_path, monkeypatch):
    speed = SPEED.copy()
    speed[100:110] = speed[270, 1] = np.nan
    write_dataset(tmp_path, format_csv(speed), format_csv(np.ones((4, 4))))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, traffic.__file__]
    table = subprocess.check_output([*command, tmp_path], text=True).splitlines()
    last_value, forecaster = (float(row.split("|")[-2]) for row in table[-2:])
    assert forecaster < last_value / 4
