"""Fill the gaps of a CSV file of sensor readings, and draw one sensor's intervals.

python examples/imputation.py readings.csv --output filled.csv

The file has a row for each step and a column for each sensor, and may have a header and
timestamps. The output is a copy of it in which only the gaps differ.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from torch_geometric_product.models import ProductImputer

if __package__:
    from . import sensor_files
else:
    import sensor_files

PLOT_STEPS = 300


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("readings", type=Path, help="the CSV file to fill")
    parser.add_argument(
        "--output",
        type=Path,
        help="the file to write; by default <readings>_filled.csv",
    )
    parser.add_argument(
        "--adjacency", type=Path, help="a CSV file with the sensors' adjacency matrix"
    )
    parser.add_argument(
        "--sensor", help="the column to draw; by default the one with the most gaps"
    )
    parser.add_argument("--seed", type=int, default=0)
    sensor_files.add_file_arguments(parser)
    return parser


def read_graph(args, readings):
    """Return the adjacency matrix in the order of the sensors, or ``None``."""
    if args.adjacency is None:
        empty_names = list(readings.columns[readings.isna().all()])
        if empty_names:
            raise ValueError(
                f"column {empty_names[0]!r} of {args.readings} has no reading; remove "
                "it, or pass --adjacency"
            )
        return None
    matrix = sensor_files.read_adjacency_file(args.adjacency, decimal=args.decimal)
    names = readings.columns
    if all(isinstance(labels[0], str) for labels in (names, matrix.columns)):
        if sorted(names) != sorted(matrix.columns) or not names.is_unique:
            raise ValueError(
                f"{args.adjacency} must name each sensor of {args.readings} once"
            )
        matrix = matrix.loc[names, names]
    return matrix.to_numpy(copy=True)


def select_sensor(readings, name):
    """Return the index of the named column, or else of that with the most gaps."""
    names = [str(column) for column in readings.columns]
    if name is None:
        return int(readings.isna().sum().argmax())
    if name not in names:
        raise ValueError(f"--sensor must be a column, such as {names[0]}, not {name}")
    return names.index(name)


def write_filled_file(args, readings, filled):
    """Copy the input's cells as text, with a number in each gap."""
    cells, separator = sensor_files.read_cells(args.readings)
    is_time = cells.apply(sensor_files.is_timestamp_column).to_numpy()
    header_length = int(isinstance(readings.columns[0], str))
    rows = cells.iloc[header_length:]
    if is_time.any():
        rows = add_skipped_rows(args, rows, is_time, readings.index)
    table = rows.to_numpy(dtype=object, copy=True)
    is_gap = readings.isna().to_numpy()
    text = table[:, ~is_time]
    decimal = args.decimal or sensor_files.infer_decimal_mark(
        args.readings, pd.Series(text[~is_gap], dtype=str), separator
    )
    text[is_gap] = [f"{value:.10g}".replace(".", decimal) for value in filled[is_gap]]
    table[:, ~is_time] = text
    output = pd.DataFrame(np.vstack([cells.iloc[:header_length], table]))
    output.to_csv(args.output, sep=separator, header=False, index=False)


def add_skipped_rows(args, rows, is_time, steps):
    """Return a row for each step. New timestamps have the format of the given ones."""
    rows = rows[rows.ne("").any(axis=1)]
    text = rows.loc[:, is_time].agg(" ".join, axis=1)
    times = sensor_files.parse_timestamps(args.readings, text, args.date_format)
    formats = [args.date_format, *sensor_files.guess_date_formats(text.iloc[0])]
    valid_formats = (
        candidate
        for candidate in formats
        if candidate not in (None, "ISO8601")
        and pd.to_datetime(text, format=candidate, errors="coerce").equals(times)
    )
    date_format = next(valid_formats, "%Y-%m-%d %H:%M:%S.%f%z")
    rows = rows.set_axis(times).reindex(steps)
    for step in steps.difference(times):
        parts = step.strftime(date_format).split(" ", maxsplit=is_time.sum() - 1)
        rows.loc[step, is_time] = parts
    return rows


def plot_sensor(readings, filled, std):
    """Draw one sensor, around the first of its longest gaps."""
    is_gap = readings.isna().to_numpy()
    gap_length = pd.Series(is_gap).groupby(np.cumsum(~is_gap)).cumsum()
    center = gap_length.argmax() - gap_length.max() // 2
    half_width = max(PLOT_STEPS // 2, gap_length.max())
    window = slice(max(center - half_width, 0), center + half_width)
    steps = readings.index[window]
    estimate = filled[window]
    margin = 1.645 * std[window]
    figure, axes = plt.subplots(figsize=(10, 3.5), layout="constrained")
    axes.fill_between(
        steps, estimate - margin, estimate + margin, alpha=0.3, label="90% interval"
    )
    axes.plot(steps, estimate, linewidth=1, label="filled")
    axes.plot(steps, readings.iloc[window], "k.-", markersize=3, label="readings")
    axes.set_title(f"Sensor {readings.name}", parse_math=False)
    axes.legend()
    return figure


def fill_file(args):
    args.output = args.output or args.readings.with_stem(f"{args.readings.stem}_filled")
    plot_path = args.output.with_name(f"{args.output.stem}_gaps.png")
    for path in args.output, plot_path:
        inputs = filter(None, [args.readings, args.adjacency])
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(f"{path} is an input file; pass another --output")
    options = sensor_files.get_file_options(args)
    readings = sensor_files.read_sensor_file(args.readings, **options)
    sensor = select_sensor(readings, args.sensor)
    series = readings.to_numpy()
    imputer = ProductImputer(read_graph(args, readings)).fit(series, seed=args.seed)
    filled, std = imputer(series, return_std=True)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    write_filled_file(args, readings, filled)
    figure = plot_sensor(readings.iloc[:, sensor], filled[:, sensor], std[:, sensor])
    figure.savefig(plot_path, dpi=120)
    plt.close(figure)
    print(f"Filled {np.isnan(series).sum():,} of {series.size:,} values.")
    print(f"Wrote {args.output} and {plot_path}.")


def main(arguments=None):
    parser = build_parser()
    try:
        fill_file(parser.parse_args(arguments))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
