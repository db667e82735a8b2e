"""The example and the experiment of imputation, on generated files."""

import math

import numpy as np
import pytest

from examples import imputation as example
from experiments import imputation as experiment


def write_readings(path):
    """Write a German file with one empty cell and one skipped timestamp."""
    lines = ["Zeit;007;$a_$"]
    for hour in range(24):
        value = f"{math.sin(hour / 3):.3f}".replace(".", ",")
        lines.append(f"13.2.2024 {hour:02}:00;{value};{value * (hour != 5)}")
    del lines[11]
    path.write_text("\n".join(lines))
    return lines


def test_example_changes_only_the_gaps(tmp_path):
    lines = write_readings(tmp_path / "readings.csv")
    example.main([str(tmp_path / "readings.csv")])
    output = (tmp_path / "readings_filled.csv").read_text().splitlines()
    timestamp, *values = output.pop(11).split(";")
    assert timestamp == "13.02.2024 10:00"
    assert output.pop(6).startswith(lines.pop(6))
    assert output == lines
    values = [float(value.replace(",", ".")) for value in values]
    assert values == pytest.approx([math.sin(10 / 3)] * 2, abs=0.1)
    assert (tmp_path / "readings_filled_gaps.png").exists()


def test_example_fills_an_empty_column_from_a_named_graph(tmp_path, capsys):
    rows = [f"{math.sin(step)},,{50 + math.cos(step)}" for step in range(30)]
    (tmp_path / "readings.csv").write_text("\n".join(["a,b,c", *rows]))
    (tmp_path / "graph.csv").write_text("b,c,a\n0,1,0\n1,0,0\n0,0,0")
    arguments = [str(tmp_path / "readings.csv"), "--output", str(tmp_path / "out.csv")]
    with pytest.raises(SystemExit):
        example.main(arguments)
    assert "column 'b'" in capsys.readouterr().err
    example.main([*arguments, "--adjacency", str(tmp_path / "graph.csv")])
    filled = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)
    assert abs(filled[:, 1] - 50).max() < 2


def test_example_never_overwrites_its_input(tmp_path, capsys):
    lines = write_readings(tmp_path / "readings.csv")
    (tmp_path / "link.csv").symlink_to(tmp_path / "readings.csv")
    with pytest.raises(SystemExit):
        example.main([f"{tmp_path}/readings.csv", "--output", f"{tmp_path}/link.csv"])
    assert "is an input file" in capsys.readouterr().err
    assert (tmp_path / "readings.csv").read_text().splitlines() == lines


def test_experiment_reports_each_model(tmp_path, capsys):
    generator = np.random.default_rng(0)
    values = 100 + generator.normal(size=(160, 4)).cumsum(0)
    values[:, 3] = values[:, 0]
    for name in "AQI36", "PEMS08", "SST":
        (tmp_path / name).mkdir()
    np.savez(
        tmp_path / "AQI36/aqi36.npz",
        pm25=values,
        valid=generator.random(values.shape) < 0.9,
        eval_mask=generator.random(values.shape) < 0.1,
        month=np.arange(160) // 40 + 1,
        lat_lon=[[40, 116], [40, 116.1], [40.1, 116], [41, 117]],
    )
    np.savez(tmp_path / "PEMS08/pems08.npz", flow=values, edges=[[0, 1], [1, 2]])
    anomaly = generator.normal(size=(60, 4, 6))
    np.savez(tmp_path / "SST/sst_pacific.npz", anomaly=anomaly, land=np.eye(4, 6) > 0)
    options = ["--output", str(tmp_path), "--runs", "1"]
    tasks = ["aqi36", "distinct_points", "sea_surface"]
    experiment.main([str(tmp_path), *options, "--tasks", *tasks])
    output = capsys.readouterr().out
    assert "distinct_points, 3 sensors" in output
    assert all(output.count(f"| {name} |") >= 3 for name in experiment.MODELS)
    assert "nan" not in output
