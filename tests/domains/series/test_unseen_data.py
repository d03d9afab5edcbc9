"""Validation data is never trained on, and no file is taken for other data than it holds."""

import json

import numpy as np
import pytest

from tests.unseen import SHORT, write_rows
from trainers.domains.series.reading import read_series
from trainers.errors import InputError

SERIES = (*SHORT, "task=forecasting", "dataset=timeseries", "dataset.path=a.csv")
SERIES += ("dataset.lookback=4", "dataset.horizon=2", "model=nlinear")


def series_rows(count):
    values = np.random.default_rng(0).normal(size=count).round(3)
    return [f"{2000 + number},{value}" for number, value in enumerate(values)]


def test_a_series_follows_its_split_column(launcher):
    splits = ["train"] * 20 + ["val"] * 5 + ["test"] * 15
    rows = map("{},{}".format, series_rows(40), splits)
    write_rows(launcher.cwd / "a.csv", "year,load,split", rows)
    run = launcher.train(base=SERIES)
    assert json.loads((run.dir / "data.json").read_text())["rows"] == [20, 5, 15]


def test_a_series_may_look_back_on_training_rows_but_not_score_them(launcher):
    rows, settings = series_rows(40), (*SERIES, "dataset.splits=[1,0,0]", "dataset.val_path=b.csv")
    write_rows(launcher.cwd / "a.csv", "year,load", rows[:20])
    write_rows(launcher.cwd / "b.csv", "year,load", rows[13:])
    assert "3 of its rows have the times and values" in launcher.refused(*settings)
    write_rows(launcher.cwd / "b.csv", "year,load", rows[16:])
    launcher.train(base=settings)


def test_a_series_does_not_forecast_a_counter(launcher):
    rows = [f"{10 * n},{2000 + n},{n * 7 % 11},{n * 7 % 40}" for n in range(40)]
    write_rows(launcher.cwd / "a.csv", "no,year,load,shuffled", rows)
    run = launcher.train(base=SERIES)
    assert json.loads((run.dir / "data.json").read_text())["columns"] == ["load"]
    write_rows(launcher.cwd / "a.csv", "id,year,load,x", ["1" + rows[0], *rows[1:]])
    assert "its column id may hold identifiers" in launcher.refused(*SERIES)


def test_a_columns_name_or_place_never_leaves_it_out(tmp_path):
    def columns(header, row):
        rows = (row.format(meter=1000 + n, year=2000 + n, load=n * 7 % 11) for n in range(40))
        write_rows(tmp_path / "a.csv", header, rows)
        return read_series(tmp_path / "a.csv", "year").columns

    assert columns("year,load,n", "{year},{load},{meter}") == ["load", "n"]
    with pytest.raises(InputError, match="its column n may hold identifiers"):
        columns("n,year,load", "{meter},{year},{load}")
    with pytest.raises(InputError, match="its column step may hold identifiers"):
        columns("year,load,step", "{year},{load},{meter}")
