"""Reads sensor readings and adjacency matrices from CSV files, with pandas."""

import argparse
import io
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

MISSING_VALUES = ["", "nan", "na", "n/a", "#n/a", "null"]
TIMESTAMP_PATTERN = r"\d:\d\d|\d[-/]\d+[-/]\d|\d\.\d\d?\.\d|[A-Za-z]{3}.*[ -]\d{4}"
INDEX_NAME_PATTERN = (
    r"(?i)|index|step|date|time|date.?time|time.?stamp|ts|epoch|unix.*"
    r"|year|month|day|hour|minute|(?-i:t)"  # an uppercase T is usually a temperature
)
GROUPED_INTEGER_PATTERN = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
MAX_STEPS_PER_ROW = 100


def add_file_arguments(parser):
    """Add the options of ``read_sensor_file``, which its error messages name."""
    parser.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the readings have a header row; inferred by default",
    )
    parser.add_argument(
        "--zero-is-missing", action="store_true", help="treat a reading of 0 as missing"
    )
    parser.add_argument(
        "--date-format", help="such as '%%d/%%m/%%Y %%H:%%M'; inferred by default"
    )
    parser.add_argument(
        "--decimal", choices=".,", help="the decimal mark; inferred by default"
    )


def get_file_options(args):
    """Return the keyword arguments of ``read_sensor_file`` from parsed arguments."""
    names = "header", "zero_is_missing", "date_format", "decimal"
    return {name: getattr(args, name) for name in names}


def read_sensor_file(
    path, *, header=None, zero_is_missing=False, date_format=None, decimal=None
):
    """Return a ``DataFrame`` with a row for each step and a column for each sensor.

    An empty cell, a row of empty cells and a skipped timestamp are NaN. If the file has
    timestamps, the index is a ``DatetimeIndex`` with a ``freq``. Otherwise it counts
    the steps. The columns are named by the header, or else numbered.
    """
    cells, separator = read_cells(path)
    is_time = cells.apply(is_timestamp_column)
    if header is None:
        header = infer_header(path, cells, is_time)
    cells = remove_header(path, cells, header)
    if is_time.any():  # the timestamps alone give each row's step
        cells = cells[cells.ne("").any(axis=1)]
    sensor_cells = cells.loc[:, ~is_time.to_numpy()]
    readings = parse_numbers(path, sensor_cells, separator, decimal)
    for name in readings.columns[readings.notna().any()]:
        if header and re.fullmatch(INDEX_NAME_PATTERN, name):
            raise ValueError(
                f"column {name!r} of {path} holds numbers, but is not named as a "
                "sensor; write timestamps as 2024-01-31 13:05, or remove or rename it"
            )
    if zero_is_missing:
        readings = readings.mask(readings == 0)
    if not is_time.any():
        return readings.reset_index(drop=True)
    time_cells = cells.loc[:, is_time.to_numpy()]  # a date and a time may be separate
    times = parse_timestamps(path, time_cells.agg(" ".join, axis=1), date_format)
    grid = build_time_grid(path, times).rename(time_cells.columns[0] or None)
    return readings.set_axis(times).reindex(grid)


def read_adjacency_file(path, *, decimal=None):
    """Return a square ``DataFrame``. A header row names its rows and columns.

    The first column may repeat the header's names, as ``DataFrame.to_csv`` writes it.
    """
    cells, separator = read_cells(path)
    if has_row_labels(cells):
        cells = cells.iloc[:, 1:]
    cells = remove_header(path, cells, len(cells) == cells.shape[1] + 1)
    matrix = parse_numbers(path, cells, separator, decimal)
    if len(matrix) != matrix.shape[1]:
        raise ValueError(f"{path} must be square, but has shape {matrix.shape}")
    has_gap = matrix.isna().any(axis=1)
    if has_gap.any():
        raise ValueError(
            f"line {has_gap.idxmax()} of {path} lacks a weight; write 0 for no edge"
        )
    return matrix.set_axis(matrix.columns)


def has_row_labels(cells):
    """Return whether the first column equals the first row, after a non-number."""
    labels = cells.iloc[0, 1:]
    if labels.empty or not labels.is_unique or list(labels) != list(cells.iloc[1:, 0]):
        return False
    return np.isnan(convert_cells(cells.iloc[:1, :1], decimal=",")).item()


def read_cells(path):
    """Return the cells as strings, indexed by line number, and their separator."""
    text = Path(path).read_text(encoding="utf-8-sig")
    if not text.strip(",; \t\n"):
        raise ValueError(f"{path} is empty")
    lines = text.splitlines()
    body = "".join(lines[len(lines) // 2 :])
    separator = next((mark for mark in ";\t" if mark in body), ",")
    cells = pd.read_csv(
        io.StringIO(text),
        sep=separator,
        names=range(1 + max(line.count(separator) for line in lines)),
        dtype=str,
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        engine="python",  # pads a short row with NaN, which an empty cell is not
    )
    cells = cells.apply(lambda column: column.str.strip()).set_axis(cells.index + 1)
    # Spreadsheets add empty rows and columns after the table.
    is_filled = cells.fillna("").ne("")
    last_line = cells.index[is_filled.any(axis=1)][-1]
    last_column = cells.columns[is_filled.any()][-1]
    cells = cells.loc[:last_line, :last_column]
    if last_column == 0:
        return cells.fillna(""), separator
    cells = cells[cells[1].notna() | is_filled[0].loc[:last_line]]  # not blank lines
    is_short = cells.isna().any(axis=1)
    if is_short.any():
        line = is_short.idxmax()
        raise ValueError(
            f"line {line} of {path} has {cells.loc[line].count()} cells, but others "
            f"have {cells.shape[1]}; remove any title, and complete the row"
        )
    return cells, separator


def is_timestamp_column(column):
    filled = column[column != ""].iloc[-100:]
    return filled.str.contains(TIMESTAMP_PATTERN).mean() >= 0.5


def infer_header(path, cells, is_time):
    """Return whether the first row holds sensor names or IDs, rather than readings."""
    first_row = cells.iloc[0]
    if is_time.any():
        return not first_row[is_time].str.contains(TIMESTAMP_PATTERN).all()
    values = convert_cells(cells, decimal=",")
    is_name = np.isnan(values[0]) & ~first_row.str.lower().isin(MISSING_VALUES)
    if is_name.any():  # among numbers, it is an invalid reading
        return is_name.mean() >= 0.5
    ids = values[0, first_row != ""]
    if np.isnan(ids).all():
        return False
    is_id_like = len(set(ids)) == len(ids) and (ids % 1 == 0).all()
    is_outlier = np.nanmax(ids) > 4 * np.nanmax(abs(values[1:]), initial=0)
    is_numbering = ids[0] in (0, 1) and set(np.diff(ids)) == {1}
    if is_id_like != (is_outlier or is_numbering):
        raise ValueError(
            f"the first row of {path}, {', '.join(first_row.iloc[:3])}, ..., could be "
            "sensor IDs or readings; pass --header or --no-header"
        )
    return bool(is_id_like)


def remove_header(path, cells, header):
    """Return the rows of data, with the header's cells as their column names."""
    if not header:
        return cells
    if len(cells) == 1:
        raise ValueError(f"{path} has a header, but no data")
    return cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1)


def convert_cells(cells, decimal):
    """Return the cells as a float array, with NaN for each that is not a number."""
    text = pd.Series(cells.to_numpy().ravel(), dtype=str).str.replace(decimal, ".")
    values = pd.to_numeric(text, errors="coerce").to_numpy(float)
    return values.reshape(cells.shape)


def parse_numbers(path, cells, separator, decimal):
    """Return the cells as numbers, or name the first that is invalid."""
    if cells.empty:
        raise ValueError(f"{path} has no column of numbers")
    text = pd.Series(cells.to_numpy().ravel(), dtype=str)
    decimal = decimal or infer_decimal_mark(path, text, separator)
    values = convert_cells(cells, decimal)
    other_mark = ".,".replace(decimal, "")
    is_number = np.isfinite(values.ravel()) & ~text.str.contains(f"[{other_mark}]")
    is_invalid = ~is_number & ~text.str.lower().isin(MISSING_VALUES)
    if is_invalid.any():
        row, column = divmod(is_invalid.idxmax(), cells.shape[1])
        raise ValueError(
            f"line {cells.index[row]} of {path} has {cells.iat[row, column]!r} in "
            f"column '{cells.columns[column]}', but a cell must be empty or a finite "
            f"number such as -1234{decimal}5, without thousands separators; correct "
            "it, or remove any title, second header row or column of text"
        )
    return pd.DataFrame(values, cells.index, cells.columns)


def infer_decimal_mark(path, text, separator):
    """Return the more frequent mark, unless it could separate thousands."""
    marked = {mark: text[text.str.contains(mark, regex=False)] for mark in ".,"}
    mark = max(marked, key=lambda mark: len(marked[mark]))
    is_conventional = (mark == ",") == (separator == ";")
    is_grouped = marked[mark].str.fullmatch(GROUPED_INTEGER_PATTERN)
    if not is_conventional and is_grouped.any() and is_grouped.all():
        raise ValueError(
            f"the {mark!r} in {marked[mark].iloc[0]!r} of {path} could be a decimal "
            f"mark or a thousands separator; pass --decimal {mark} or remove it"
        )
    return mark


def parse_timestamps(path, text, date_format):
    """Return the timestamps, if exactly one interpretation fits all of them."""
    formats = [date_format] if date_format else guess_date_formats(text.iloc[0])
    try:
        candidates = [pd.to_datetime(text, format=f, errors="coerce") for f in formats]
    except ValueError as error:
        raise ValueError(
            f"the timestamps of {path} need a valid format and one UTC offset: {error}"
        ) from None
    times, *others = sorted(candidates, key=lambda times: times.isna().sum())
    if times.isna().any():
        line = times.isna().idxmax()
        raise ValueError(
            f"line {line} of {path} has the timestamp {text[line]!r}, which does not "
            f"match {' or '.join(formats)}; correct it, or pass --date-format"
        )
    if any(other.notna().all() and not other.equals(times) for other in others):
        raise ValueError(
            f"the dates of {path}, such as {text.iloc[0]!r}, could start with the day "
            f"or the month; pass --date-format {' or '.join(map(repr, formats))}"
        )
    return times


def guess_date_formats(timestamp):
    """Return the formats that ``timestamp`` could have: month first and day first."""
    # pandas recognizes a 12-hour clock only where it equals the 24-hour clock.
    timestamp = re.sub(r"(?i)\d+(:[\d:]+ ?)[AP]M", r"10\1AM", timestamp)
    with warnings.catch_warnings(action="ignore"):  # if only the other order fits
        guesses = [guess_datetime_format(timestamp, first) for first in (False, True)]
    if timestamp[:4].isdigit() or not any(guesses):
        return ["ISO8601", *filter(None, guesses[:1])]
    return list(dict.fromkeys(filter(None, guesses)))


def build_time_grid(path, times):
    """Return every step from the first timestamp to the last, at the usual interval."""
    if times.duplicated().any():
        line = times.duplicated().idxmax()
        raise ValueError(
            f"line {line} of {path} repeats the timestamp {times[line]}; keep one row "
            "for each step, in a time zone without daylight saving time"
        )
    if len(times) < 2:
        raise ValueError(f"{path} must have at least 2 timestamps, but has 1")
    times = times.sort_values()
    intervals = times.diff().dropna()
    step = intervals.mode().iloc[0]
    is_off_grid = intervals % step != pd.Timedelta(0)
    if is_off_grid.any():
        if step.days >= 28 and (grid := infer_calendar_grid(times)) is not None:
            return grid
        line = is_off_grid.idxmax()
        raise ValueError(
            f"line {line} of {path} is {intervals[line]} after the previous timestamp, "
            f"which is no multiple of the step, {step}; resample the readings"
        )
    if intervals.sum() / step > MAX_STEPS_PER_ROW * len(times):
        line = intervals.idxmax()
        raise ValueError(
            f"line {line} of {path} follows a gap of {intervals[line]}, and over 99% "
            "of the steps have no row; correct the timestamp, or split the file"
        )
    return pd.date_range(times.iloc[0], times.iloc[-1], freq=step)


def infer_calendar_grid(times):
    """Return the months, quarters or years that include all ``times``, or ``None``."""
    # infer_freq needs 3 consecutive steps, and any row may be missing.
    starts = range(len(times) - 2)
    frequencies = {pd.infer_freq(times.iloc[start : start + 3]) for start in starts}
    grids = [
        pd.date_range(times.iloc[0], times.iloc[-1], freq=frequency)
        for frequency in sorted(frequencies - {None})
        if re.match(r"\d*B?[MQY]", frequency)
    ]
    return min(
        (grid for grid in grids if times.isin(grid).all()), key=len, default=None
    )
