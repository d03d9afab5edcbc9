import re

import numpy as np
import pandas as pd
import pytest

from trainers.domains.series import reading
from trainers.domains.series.reading import read_series
from trainers.domains.series.times import TimeStep
from trainers.errors import InputError

DAYS = pd.date_range("2024-01-10", periods=6)
VALUES = [[1234.5, -1], [2.25, 0], [-3, 7], [0.125, 1000], [5, 2], [6.5, 3]]


def text(spelling="%Y-%m-%d", separator=",", number=str, order=1):
    rows = [[f"{day:{spelling}}", *map(number, row)] for day, row in zip(DAYS, VALUES, strict=True)]
    return "".join(separator.join(row) + "\n" for row in [["date", "größe", "b"], *rows[::order]])


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def with_times(*times):
    return "time,y\n" + "".join(f'"{time}",{n}\n' for n, time in enumerate(times))


CLEAN = text()


@pytest.fixture
def read(tmp_path):
    def read(content, **settings):
        path = tmp_path / "series.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_series(path, **settings)

    return read


UNTIDY = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n") + ",,\n",
    "no final newline": CLEAN.rstrip(),
    "title and notes": "Plant 7, daily\nExported,2024-02-01\n\n" + CLEAN,
    "semicolons and decimal commas": text("%d.%m.%Y", ";", german),
    "tabs": text(separator="\t"),
    "tabs and notes of two lines": text(separator="\t").replace("\n", '\t"a\nb"\n'),
    "spaces": text(separator=" , "),
    "thousands": text(number=lambda value: f'"{value:,}"'),
    "minus sign": text(number=lambda value: str(value).replace("-", "−")),
    "newest first": text(order=-1),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "a column of words": CLEAN.replace("\n", ",north\n"),
    "an unnamed index": "".join(f"{n or ''},{x}\n" for n, x in enumerate(CLEAN.splitlines())),
    "an index that pandas read back": "".join(
        f"{n or 'Unnamed: 0'},{x}\n" for n, x in enumerate(CLEAN.splitlines())
    ),
    **{
        spelling: text(spelling, ";")
        for spelling in (
            *("%d/%m/%Y", "%m/%d/%y", "%Y/%m/%d", "%Y%m%d", "%d-%b-%y", "%B %d, %Y"),
            *("%Y-%m-%dT%H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d.%m.%Y %H:%M", "%a, %d %b %Y"),
        )
    },
}


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_files_read_like_the_clean_one(read, name):
    series = read(UNTIDY[name])
    assert (series.time_column, series.columns) == ("date", ["größe", "b"])
    assert series.values.tolist() == VALUES
    assert series.next_times(2) == ["2024-01-16", "2024-01-17"]


def test_columns_are_chosen_by_name_in_any_case_and_may_be_named_by_numbers(read):
    assert read(CLEAN, columns=["B", "größe"]).values.tolist() == np.fliplr(VALUES).tolist()
    assert read(CLEAN.replace("größe,b", "0,1")).columns == ["0", "1"]


def test_a_column_that_counts_rows_can_stand_in_for_dates_with_gaps(read):
    series = read("day,n,y\n2024-01-01,1,5\n2024-01-02,2,6\n2024-01-09,3,7\n", time_column="n")
    assert (series.columns, series.next_times(1)) == (["y"], [4])


@pytest.mark.parametrize(
    ("times", "then"),
    [
        ("-10 0 10", [20, 30]),
        ("1664450000.0 1664450000.2 1664450000.4", [1664450000.6, 1664450000.8]),
        ("0.1 0.2 0.30000000000000004", [0.4]),
        ("0,5 1 1,5", [2]),
        ("0 1e-7 2e-7", [3e-7]),
        ("0.000 0.033 0.067 0.100", [0.1333333]),
        ("1664450000000000001 1664450000000000002", [1664450000000000003]),
        ("11.2023 12.2023 01.2024", ["2024-02-01"]),
        ("13/01/2024T10:00:00 13/01/2024T10:00:00,25", ["2024-01-13 10:00:00.500000"]),
        ("1/13/24T11:00PM 1/14/24 1/14/24T1:00AM", ["2024-01-14 02:00:00"]),
        (
            " ".join(f"2024-01-01T00:00:00.{ms}" for ms in ("000", "033", "067", "100")),
            ["2024-01-01 00:00:00.133333"],
        ),
        ("2021 2022 2023", [2024, 2025]),
        ("2023-11 2023-12 2024-01", ["2024-02-01", "2024-03-01"]),
        ("202311 202312 202401", ["2024-02-01", "2024-03-01"]),
        ("Nov-23 Dec-23 Jan-24", ["2024-02-01", "2024-03-01"]),
        ("2023-11-15 2023-12-15 2024-01-15", ["2024-02-15", "2024-03-15"]),
        ("2023-11-30 2023-12-31 2024-01-31", ["2024-02-29", "2024-03-31"]),
        ("2024-02-29 2024-03-29 2024-04-30", ["2024-05-31", "2024-06-28"]),
        ("2023Q2 2023Q3 2023Q4", ["2024-01-01", "2024-04-01"]),
        ("2021-01-01 2022-01-01 2023-01-01", ["2024-01-01", "2025-01-01"]),
        ("2024-01-01 2024-01-08 2024-01-15", ["2024-01-22", "2024-01-29"]),
        ("2024-01-05 2024-01-08 2024-01-09 2024-01-10 2024-01-11", ["2024-01-12", "2024-01-15"]),
        ("2024-01-01T23:30 2024-01-01T23:45", ["2024-01-02 00:00:00", "2024-01-02 00:15:00"]),
        ("2024-01-01T00:00:00.8 2024-01-01T00:00:00.9", ["2024-01-01 00:00:01"]),
        ("2024-01-01T22:00Z 2024-01-01T23:00Z", ["2024-01-02 00:00:00+00:00"]),
        (
            "2024-10-27T01:00+02:00 2024-10-27T02:00+02:00 2024-10-27T02:00+01:00",
            ["2024-10-27 03:00:00+01:00"],
        ),
        (
            "2024-03-09T00:00-0500 2024-03-10T00:00-0500 2024-03-11T00:00-0400",
            ["2024-03-12 00:00:00-04:00"],
        ),
    ],
)
def test_times_carry_on(read, times, then):
    assert read(with_times(*times.split())).next_times(len(then)) == then


@pytest.mark.parametrize(
    ("header", "rows", "settings"),
    [
        ("Date;Time", "13/01/2024;22:00:00 13/01/2024;23:00:00 14/01/2024;00:00:00", {}),
        ("Time;Date", "22.00.00;13.01.2024 23.00.00;13.01.2024 00.00.00;14.01.2024", {}),
        ("d;t", "20240113;10:00PM 20240113;11:00PM 20240114;12:00AM", {"time_column": "d"}),
        ("date;time", "2024-01-13;2200 2024-01-13;2300 2024-01-14;0", {}),
        ("date;hhmmss", "20240113;220000 20240113;230000 20240114;0", {}),
        ("year;month;day;hour", "2024.0;1;13;22.0 2024;1;13;23.0 2024;1;14;0.0", {}),
        ("day;Hour", "2024-01-13;22 2024-01-13;23 2024-01-13;24", {}),
        ("d;t", "13/1/24;22:00 13/1/24;23:00 14/1/24;0:00", {"date_format": "%d/%m/%y %H:%M"}),
    ],
)
def test_a_date_and_a_time_in_two_columns(read, header, rows, settings):
    lines = (f"{row};{number},5\n" for number, row in enumerate(rows.split()))
    series = read(f"{header};y\n" + "".join(lines), **settings)
    assert (series.columns, series.values.tolist()) == (["y"], [[0.5], [1.5], [2.5]])
    assert series.next_times(1) == ["2024-01-14 01:00:00"]


@pytest.mark.parametrize(
    ("content", "then"),
    [
        ("Year,Month,y 2023,11,1 2023,12,2 2024,1,3", "2024-02-01"),
        (
            "date,hour,minute,y 2024-01-13,8,0,1 2024-01-13,8,30,2 2024-01-13,9,0,3",
            "2024-01-13 09:30:00",
        ),
    ],
)
def test_a_time_in_parts(read, content, then):
    series = read(content.replace(" ", "\n"))
    assert (series.columns, series.next_times(1)) == (["y"], [then])


def test_a_time_of_day_beside_dates_that_do_not_repeat_is_left_out(read):
    series = read("date,sunrise,y\n2024-01-13,8:01,1\n2024-01-14,8:00,2\n")
    assert (series.columns, series.next_times(1)) == (["y"], ["2024-01-15"])


@pytest.mark.parametrize("name", ["a.parquet", "a.json", "a.jsonl"])
def test_what_pandas_saves_reads_like_the_clean_file(tmp_path, name):
    frame, path = pd.DataFrame(VALUES, [5, 1, 9, 2, 8, 3], ["größe", "b"]), tmp_path / name
    frame.insert(0, "date", DAYS)
    if name == "a.parquet":
        frame.to_parquet(path)
    else:
        frame.to_json(path, orient="records", date_format="iso", lines=name == "a.jsonl")
    series = read_series(path, decimal="comma")
    assert (series.values.tolist(), series.next_times(1)) == (VALUES, ["2024-01-16"])


AMBIGUOUS_DATES = with_times("01/01/2024", "01/02/2024", "01/03/2024")
AMBIGUOUS_NUMBERS = "t;y\n1;7\n2;1,234\n"
LONG = with_times(*range(300))
REFUSED = [
    (CLEAN.replace("2024-01-12,-3,7\n", "\n"), "line 5: 2024-01-13 .* so 2024-01-12 .* Fill"),
    (with_times(1, 2, 3, 5), "line 5: 5 follows 3, but the usual step is 1, so 4"),
    (with_times("2024-01", "2024-02", "2024-03", "2024-05"), "line 5: .* step is 1 month"),
    (
        with_times(*(f"2024-10-27T{t}" for t in ("00:00+02", "01:00+02", "02:00+02", "03:00+01"))),
        "line 5: .* step is 1 hour",
    ),
    (CLEAN.replace("01-14", "01-11"), "line 6: the time 2024-01-11.* is on line 3 too"),
    (CLEAN.replace("2.25", ""), "line 3: größe has no value. Fill"),
    (CLEAN.replace("2.25", "NaN"), "line 3: größe has no value"),
    (CLEAN.replace("2.25", "inf"), "line 3: größe is 'inf'"),
    (CLEAN.replace("2.25", "#DIV/0!"), "line 3: größe is '#DIV/0!'"),
    (CLEAN.replace("2.25", '"2,25"'), "line 3: größe is '2,25'.* decimal mark"),
    (CLEAN.replace("2.25", "2,25"), "line 3: it has 4 columns, not 3"),
    ("t,y,\n1,1,\n2,2,5\n", "line 3: '5' is in column 3, which has no name"),
    (LONG + "300,2,5\n", "line 302: it has 3 columns, not 2"),
    (LONG + '300,"2\n', "line 302: its quotes don't pair up"),
    ('t,y,note\n1,1,"a\nb"\n2,,c\n', "line 4: y has no value"),
    (CLEAN.replace("01-13", "13-13"), "line 5: '2024-13-13' is not a date"),
    (CLEAN.replace("2024-01-15", "today"), "line 7: 'today' is not a date"),
    (CLEAN + "Total,1,2\n", "line 8: 'Total' is not a date"),
    (CLEAN.replace("2024-01-10", ""), "line 2: the time is missing"),
    (with_times("2024-01-01 00:00Z", "2024-01-01 01:00"), "line 3: .* has no UTC offset"),
    (with_times("a", "b"), "line 2: .* dataset.time_column"),
    (with_times(0.2, 0.4, 0.6, 1.0), "line 5: 1.0 follows 0.6, but the usual step is 0.2,"),
    (with_times(*(f"2024-01-01 00:00:00.{n}" for n in "1235")), "line 5: .* is 0.1 seconds"),
    ("day,time,y\n2024-01-13,1:00,1\n2024-01-13,,2\n2024-01-13,3:00,3\n", "line 3: the time is m"),
    ("date,y\n2024-01-01,NA\n2024-01-02,1\n2024-01-03,2\n", "line 2: y has no value"),
    (AMBIGUOUS_DATES, "line 3: 01/02/2024 could be 01 February .*date_format='%d/%m/%Y'"),
    (AMBIGUOUS_NUMBERS, "line 3: y is 1,234, which could be 1234 or 1.234. Set dataset.decimal"),
    (AMBIGUOUS_NUMBERS.replace(",", "."), "line 3: y is 1.234, which could be"),
    ('t,y\n1,7\n2,"1,234"\n', "line 3: y is 1,234, which could be"),
    (CLEAN.partition("\n")[2], "has no header"),
    (CLEAN.replace(",b", ",größe"), "2 columns are named größe"),
    ("date,y\n", "no rows"),
    ("date,y\n2024-01-01,1\n", "only one row"),
    ("t,y\n1,a\n2,b\n", "no column of numbers"),
    ("", "holds no table"),
    (CLEAN.encode("utf-16"), "not UTF-8"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[case[1] for case in REFUSED])
def test_flaws_are_named(read, content, message):
    with pytest.raises(InputError, match=rf"series\.csv.*{message}"):
        read(content)


def test_settings_settle_what_is_ambiguous(read):
    assert read(AMBIGUOUS_DATES, date_format="%d/%m/%Y").next_times(1) == ["2024-04-01"]
    assert read(AMBIGUOUS_DATES, date_format="%m/%d/%Y").next_times(1) == ["2024-01-04"]
    assert read(AMBIGUOUS_NUMBERS, decimal="point").values[1, 0] == 1234
    assert read(AMBIGUOUS_NUMBERS, decimal="comma").values[1, 0] == 1.234
    assert read(CLEAN, date_format="%d/%m/%Y", decimal="comma").values.tolist() == VALUES


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": ["grösse2"]}, "has no column grösse2 (dataset.columns). Did you mean größe?"),
        ({"columns": ["date"]}, "date is the time column"),
        ({"time_column": "when"}, "has no column when (dataset.time_column)"),
        ({"date_format": "%Q"}, "dataset.date_format: can't read"),
        ({"step": TimeStep(3600, "second")}, "step of 1 day, and the training data one of 1 hour"),
        ({"step": TimeStep(1, "number")}, "step of 1 day, and the training data one of 1."),
    ],
)
def test_settings_that_miss_the_file_are_named(read, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(CLEAN, **settings)


def test_only_the_newest_rows_must_be_whole_for_a_forecast(read):
    flawed = CLEAN.replace("2024-01-10,1234.5", "2023-01-10,")
    assert read(flawed, newest=5).values.tolist() == VALUES[1:]
    with pytest.raises(InputError, match="too"):
        read(CLEAN.replace("01-10", "01-11"), newest=5)


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_GIB", 0)
    with pytest.raises(InputError, match="is larger than"):
        read(CLEAN)
