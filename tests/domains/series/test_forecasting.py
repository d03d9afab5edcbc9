import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from launcher.errors import ConfigError
from tests.composing import COMPOSER
from trainers.domains.series.data import SyntheticSeries, TimeSeries
from trainers.domains.series.model import DLinear, NLinear
from trainers.domains.series.task import Forecasting
from trainers.errors import InputError

LOOKBACK, HORIZON = 8, 3


def frame(rows=100, start=0):
    t = np.arange(start, start + rows)
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(t, "D")
    columns = {"wave": 500 + 40 * np.sin(t), "meter": 1e9 + t, "constant": 0.1}
    return pd.DataFrame({"date": dates, **columns})


@pytest.fixture
def dataset(tmp_path):
    frame().to_csv(tmp_path / "a.csv", index=False)
    frame(30, 200).to_csv(tmp_path / "b.csv", index=False)

    def build(**changes):
        settings = dict.fromkeys(("val_path", "test_path", "time_column", "date_format", "decimal"))
        settings |= {"path": tmp_path / "a.csv", "splits": [0.7, 0.1, 0.2], "columns": []}
        settings |= {"lookback": LOOKBACK, "horizon": HORIZON, "stride": 1, "run_folder": None}
        return TimeSeries(**settings | changes)

    return build


def whole(windows):
    return windows.read_batch(np.arange(len(windows)), None)


def rows_of(data, split, part):
    """Which rows of the file, as the meter tells."""
    meter = data.scaling.undo(whole(getattr(data, split))[part])[..., 1]
    return (meter - 1e9).round().astype(int).tolist()


@pytest.mark.parametrize("splits", [[0.7, 0.1, 0.2], [70, 10, 20]])
def test_splits_follow_each_other_and_look_back(dataset, splits):
    data = dataset(splits=splits)
    for split, start, stop in (("train", LOOKBACK, 70), ("val", 70, 80), ("test", 80, 100)):
        starts = range(start, stop - HORIZON + 1)
        assert rows_of(data, split, "future") == [[*range(i, i + HORIZON)] for i in starts]
        assert rows_of(data, split, "past") == [[*range(i - LOOKBACK, i)] for i in starts]


def test_stride_thins_only_the_training_windows(dataset):
    data = dataset(stride=25)
    assert [rows[0] for rows in rows_of(data, "train", "past")] == [0, 25, 50]
    assert len(data.test) == len(dataset().test)


def test_a_separate_file_leaves_its_share_to_training(dataset, tmp_path):
    data = dataset(val_path=tmp_path / "b.csv")
    assert rows_of(data, "train", "future")[-1][-1] == 79
    assert rows_of(data, "val", "past")[0] == [*range(200, 208)]
    assert rows_of(data, "test", "future")[0][0] == 80
    assert dataset(splits=[1, 0, 0]).val is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"splits": [90, 10, 20]}, "these are 120 rows, and .*a.csv has 100"),
        ({"lookback": 68}, "training gets 70 of the 100 rows .* takes 71"),
        ({"horizon": 11}, "validation gets 10 of the 100 rows"),
        ({"lookback": 28, "test_path": "b.csv"}, "b.csv has 30 rows, .* is 31"),
    ],
)
def test_too_few_rows_are_refused_before_training(dataset, changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        Forecasting(NLinear(LOOKBACK, HORIZON), dataset(**changes)).objective  # noqa: B018


@pytest.mark.parametrize(
    "override",
    ["splits=[0.7,0.2,0.2]", "splits=[0,0.5,0.5]", "splits=[70,0.1,20]", "columns=[a,a]"],
)
def test_settings_are_checked_without_the_data(override):
    with pytest.raises(ConfigError, match=f"dataset.{override.partition('=')[0]}: "):
        COMPOSER.compose(["experiment=ett", f"dataset.path={__file__}", f"dataset.{override}"])


@pytest.mark.parametrize("width", [1, 4, 25])
def test_dlinear_is_two_layers_over_a_moving_average(width):
    model, past = DLinear(LOOKBACK, HORIZON, width), torch.randn(2, LOOKBACK, 3)
    near = (torch.arange(LOOKBACK)[:, None] + torch.arange(width) - width // 2).clip(0, 7)
    trend = past[:, near].mean(dim=2)
    expected = sum(
        layer.weight @ part + layer.bias[:, None]
        for layer, part in ((model.trend, trend), (model.remainder, past - trend))
    )
    assert_close(model(past), expected)


def test_nlinear_follows_a_shift_of_level():
    model, past = NLinear(LOOKBACK, HORIZON), torch.randn(2, LOOKBACK, 3)
    shift = torch.tensor([5.0, -2.0, 0.0])
    assert_close(model(past + shift), model(past) + shift)
    assert_close(model(torch.zeros_like(past))[0, :, 0], model.linear.bias)


def test_a_model_of_another_shape_is_refused(dataset):
    task = Forecasting(NLinear(LOOKBACK, 1), dataset())
    with pytest.raises(InputError, match=r"model: it must give \(batch, horizon, columns\)"):
        task(whole(task.train_data))


def test_the_graph_takes_and_gives_original_units(dataset):
    task = Forecasting(DLinear(LOOKBACK, HORIZON, 3), dataset(columns=["wave"]))
    wave = torch.tensor(frame().wave.to_numpy(), dtype=torch.float32)
    mean, std, past = wave[:70].mean(), wave[:70].std(correction=0), wave[None, -LOOKBACK:, None]
    assert_close(task.graph().function(past), task.model((past - mean) / std) * std + mean)


def test_the_fingerprint_follows_content(dataset, tmp_path):
    def fingerprint(table):
        table.to_csv(tmp_path / "c.csv", sep=";", index=False)
        return Forecasting(NLinear(8, 3), dataset(path=tmp_path / "c.csv")).fingerprint()

    changed = frame()
    changed.loc[75, "wave"] = 0
    original = Forecasting(NLinear(8, 3), dataset()).fingerprint()
    assert fingerprint(frame()[::-1]) == original != fingerprint(changed)


def test_generated_data_has_the_size_asked_for():
    assert len(SyntheticSeries(17, LOOKBACK, HORIZON, 5, None, None).train) == 17


def test_the_task_alone_learns_and_forecasts_a_file(launcher):
    run = launcher.train("trainer.duration=150steps", base=["task=forecasting"], DRAW_PLOTS="1")
    metrics = run.record["metrics"]
    assert run.record["objective"]["name"] == "val/mse"
    assert metrics["test/mse"] < 0.1 * metrics["test/baseline_mse"]
    board = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    assert board.Tags()["images"] == ["val/forecast", "test/forecast"]

    series = SyntheticSeries(1, 96, 24, 1, None, None).series
    hours = pd.date_range("2025-02-01", periods=120, freq="h", name="date")
    table = pd.DataFrame(series.values[:120], hours, series.columns)
    table[:96].to_csv(launcher.cwd / "new.csv", date_format="%d/%m/%Y %H:%M")
    launcher("predict", "run", "new.csv", "--out", "out.csv", "dataset.date_format=%d/%m/%Y %H:%M")
    forecast = pd.read_csv(launcher.cwd / "out.csv", index_col="date", parse_dates=True)
    assert forecast.index.tolist() == hours[96:].tolist()
    assert ((forecast - table[96:]).abs().mean() < 0.4 * table.std()).all()


def test_a_moved_run_scores_and_forecasts_without_its_training_file(launcher, dataset):
    settings = "task=forecasting dataset=timeseries dataset.path=a.csv model=nlinear tracker=none"
    sizes = "dataset.lookback=8 dataset.horizon=3 trainer.batch_size=7 trainer.duration=5steps"
    run = launcher.train(*sizes.split(), base=settings.split())
    weight, bias = (run.weights[f"linear.{name}"].numpy() for name in ("weight", "bias"))
    shutil.move(run.dir, launcher.cwd / "moved")
    (launcher.cwd / "a.csv").unlink()

    def forecast(past):
        return weight @ (past - past[-1]) + bias[:, None] + past[-1]

    scaler = StandardScaler().fit(frame()[:70].to_numpy()[:, 1:])
    new = scaler.transform(frame(30, 200).to_numpy()[:, 1:])
    errors = np.array([forecast(new[i - 8 : i]) - new[i : i + 3] for i in range(8, 28)])
    naive = np.array([new[i - 1] - new[i : i + 3] for i in range(8, 28)])
    scores = launcher("eval", "moved", "--split", "test", "dataset.test_path=b.csv").out
    assert json.loads(scores) == pytest.approx(
        {
            "test/mse": np.mean(errors**2),
            "test/mae": np.mean(abs(errors)),
            "test/baseline_mse": np.mean(naive**2),
            "test/baseline_mae": np.mean(abs(naive)),
        },
        rel=1e-5,
    )

    launcher("predict", "moved", "b.csv", "--out", "out.csv")
    rows = pd.read_csv(launcher.cwd / "out.csv", index_col="date")
    assert rows.index.tolist() == ["2024-08-18", "2024-08-19", "2024-08-20"]
    assert rows.columns.tolist() == ["wave", "meter", "constant"]
    expected = scaler.inverse_transform(forecast(new[-8:]))
    np.testing.assert_allclose(rows, expected, rtol=0, atol=1e-3)
