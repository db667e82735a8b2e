"""The examples' reader of sensor files."""

import numpy as np
import pandas as pd
import pytest

from examples.sensor_files import read_adjacency_file, read_sensor_file

READINGS = np.array([[61.5, 0, -3.25], [np.nan] * 3, [58, np.nan, 1234.5], [7, 8, 9]])
ROWS = "61.5,0,-3.25\n,,\n58,,1234.5\n7,8,9\n"
DIALECTS = {
    "commas": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal_commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "trailing_commas": lambda text: text.replace("\n", ",\r\n") + ",,,,\r\n",
    "blank_lines": lambda text: "\n" + text.replace("\n", "\n \n"),
}


@pytest.fixture
def write_file(tmp_path):
    def write_text(text):
        path = tmp_path / "readings.csv"
        path.write_text(text)
        return path

    return write_text


@pytest.mark.parametrize("header", ["", "a,b,c\n", "0,1,2\n", "773869,767,7\n"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects_give_the_same_readings(write_file, dialect, header):
    frame = read_sensor_file(write_file(DIALECTS[dialect](header + ROWS)))
    np.testing.assert_array_equal(frame, READINGS)
    assert list(frame.index) == [0, 1, 2, 3]
    if header:
        assert list(frame.columns) == header.strip().split(",")


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%dT%H:%M:%S",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%d %b %Y %H:%M",
    ],
)
def test_skipped_timestamp_is_missing(write_file, date_format, header):
    times = pd.date_range("2024-01-12 23:50", periods=4, freq="5min")
    written = pd.DataFrame(READINGS, times).drop(times[1])
    text = written.to_csv(date_format=date_format, header=header)
    frame = read_sensor_file(write_file(text))
    np.testing.assert_array_equal(frame, READINGS)
    assert list(frame.index) == list(times)


def test_rows_are_sorted_by_separate_date_and_time_columns(write_file):
    text = "a,day,hour\n2,2024-01-02,00:00\n,,\n1,2024-01-01,23:00\n"
    frame = read_sensor_file(write_file(text))
    assert list(frame["a"]) == [1, 2]
    assert frame.index[0] == pd.Timestamp("2024-01-01 23:00")


def test_blank_line_of_a_single_column_is_missing(write_file):
    frame = read_sensor_file(write_file("a\n1\n\n3\n"))
    np.testing.assert_array_equal(frame["a"], [1, np.nan, 3])


def test_zeros_can_be_declared_missing(write_file):
    frame = read_sensor_file(write_file(ROWS), zero_is_missing=True)
    np.testing.assert_array_equal(frame, np.where(READINGS == 0, np.nan, READINGS))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("61,55\n60,57\n", {"header": True}, [[60, 57]]),
        ("61,55\n60,57\n", {"header": False}, [[61, 55], [60, 57]]),
        ("nan,767541\n60,57\n", {"header": True}, [[60, 57]]),
        ("773.869,767.541\n60,57\n", {"header": True}, [[60, 57]]),
        ("a\tb\n1,234\t5\n", {"decimal": ","}, [[1.234, 5]]),
        ("01/02/2024,1\n02/02/2024,2\n", {"date_format": "%d/%m/%Y"}, [[1], [2]]),
    ],
)
def test_ambiguous_file_requires_an_option(write_file, text, options, expected):
    path = write_file(text)
    (name,) = options
    with pytest.raises(ValueError, match=f"pass --{name.replace('_', '-')}"):
        read_sensor_file(path)
    np.testing.assert_array_equal(read_sensor_file(path, **options), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no data"),
        ("a,b,c\n1,2\n", "line 2 .* has 2 cells, but others have 3"),
        ("Speeds\na,b\n1,2\n", "line 1 .* remove any title"),
        ("a,b\n1,2\n3,inf\n", "line 3 .* 'inf' in column 'b'"),
        ("1.5,2.5,#REF!\n1,2,3\n", "line 1 .* '#REF!'"),
        ("a;b\n1.234,5;2,5\n", "line 2 .* without thousands separators"),
        ("time,a\n45322.5,1\n45322.6,2\n", "column 'time' .* holds numbers"),
        ("t,a\n2024-01-01,1\n2024-01-02,1\nTotal,2\n", "line 4 .* 'Total'"),
        ("t,a\n2024-01-01,1\n2024-01-01,2\n", "line 3 .* repeats"),
        ("2024-01-01,1\n2024-01-03,1\n2024-01-06,1\n", "line 3 .* no multiple"),
        ("2024-01-01,1\n2024-01-02,1\n2204-01-03,1\n", "line 3 .* follows a gap"),
        ("2024-03-31 01:00+01:00,1\n2024-03-31 03:00+02:00,1\n", "one UTC offset"),
    ],
)
def test_invalid_file_raises(write_file, text, message):
    with pytest.raises(ValueError, match=message):
        read_sensor_file(write_file(text))


@pytest.mark.parametrize("header", ["", "7,8\n"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_adjacency_dialects(write_file, dialect, header):
    path = write_file(DIALECTS[dialect](header + "1,0.5\n0,2\n"))
    np.testing.assert_array_equal(read_adjacency_file(path), [[1, 0.5], [0, 2]])


@pytest.mark.parametrize(
    ("text", "message"), [("1,2,3\n", "must be square"), ("1,\n3,4\n", "line 1 ")]
)
def test_invalid_adjacency_raises(write_file, text, message):
    with pytest.raises(ValueError, match=message):
        read_adjacency_file(write_file(text))


@pytest.mark.parametrize(
    "name", ["ts", "t", "epoch", "unix_ms", "Year", "month", "day", "hour", "minute"]
)
def test_numeric_time_column_raises(write_file, name):
    with pytest.raises(ValueError, match=f"column '{name}' .* holds numbers"):
        read_sensor_file(write_file(f"T,{name}\n20,1\n21,2\n"))


@pytest.mark.parametrize("labels", [["101", "102"], ["a", "b"]])
def test_adjacency_with_row_labels(write_file, labels):
    expected = pd.DataFrame([[0, 1.5], [2, 0]], labels, labels, dtype=float)
    actual = read_adjacency_file(write_file(expected.to_csv()))
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("frequency", ["MS", "ME", "QS", "YS"])
@pytest.mark.parametrize("skipped_rows", [[], [1]])
def test_calendar_frequencies(write_file, frequency, skipped_rows):
    times = pd.date_range("2020-01-01", periods=12, freq=frequency)
    written = pd.DataFrame({"a": np.arange(12.0)}, times).drop(times[skipped_rows])
    frame = read_sensor_file(write_file(written.to_csv()))
    assert list(frame.index) == list(times)
    np.testing.assert_array_equal(frame, written.reindex(times))
