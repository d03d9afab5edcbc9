"""Forecasts the next rows of a series from the last ones."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from trainers.domains.series.data import Batch, SeriesDataset
from trainers.domains.series.times import TimeStep
from trainers.errors import InputError
from trainers.monitor.plots import Floats, Plot, chart, one_line
from trainers.scored_task import ScoredTask
from trainers.task import Graph, Infer, PredictEach, Row, Scores, fingerprint_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PLOTTED_COLUMNS = 8
_DIGITS = 6  # from the first digit of a column's deviation; float32 holds no more


class Forecasting(ScoredTask):
    """Trains a model that maps standardised (batch, lookback, columns) to the `horizon` rows."""

    dataset: SeriesDataset

    headline = ("val/mse", "min")
    score_modes = dict.fromkeys(("mse", "mae", "baseline_mse", "baseline_mae"), "min")

    def __init__(self, model: nn.Module, dataset: SeriesDataset) -> None:
        if not isinstance(dataset, SeriesDataset):
            raise InputError("dataset: forecasting takes timeseries or synthetic_series.")
        super().__init__(model, dataset)

    def forward(self, batch: Batch) -> torch.Tensor:
        return F.mse_loss(self._forecast(batch["past"]), batch["future"])

    def predict(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Return the forecast, or only each window's errors if its future is known.

        All the forecasts of a validation set could fill the memory.
        """
        forecast = self._forecast(batch["past"])
        if "future" not in batch:
            return {"forecast": forecast}
        errors = {}
        for prefix, guess in (("", forecast), ("baseline_", batch["past"][:, -1:])):
            error = (guess - batch["future"]).double()
            errors[f"{prefix}mse"] = error.square().mean(dim=(1, 2))
            errors[f"{prefix}mae"] = error.abs().mean(dim=(1, 2))
        return errors

    def evaluate(self, split: str, infer: Infer) -> Scores:
        dataset = self.dataset
        data = dataset.val if split == "val" else dataset.test
        if not data:
            return {}
        scores = {name: float(errors.mean()) for name, errors in infer(data).items()}
        if not math.isfinite(scores["mse"]):
            return scores
        truth = data.values[-dataset.lookback - dataset.horizon :]
        forecast = infer(dataset.last_past(truth[: dataset.lookback]))["forecast"][0]
        plot = _forecast_plot(truth, dataset.scaling.undo(forecast), dataset.metadata["columns"])
        return scores | {"forecast": plot}

    def predict_file(self, path: Path, stream: PredictEach) -> Iterator[Row]:
        dataset, metadata = self.dataset, self.dataset.metadata
        series = dataset.read(path, to_score=False)
        (output,) = stream(dataset.last_past(series.values))
        forecast = dataset.scaling.undo(output["forecast"]).tolist()
        decimals = [_DIGITS - math.floor(math.log10(std)) for std in metadata["std"]]
        for time, values in zip(series.next_times(dataset.horizon), forecast, strict=True):
            numbers = zip(metadata["columns"], map(round, values, decimals), strict=True)
            yield {metadata["time_column"] or "time": time, **dict(numbers)}

    def graph(self) -> Graph:
        metadata = self.dataset.metadata
        mean, std = (torch.tensor(metadata[name]) for name in ("mean", "std"))

        def in_original_units(past: torch.Tensor) -> torch.Tensor:
            return self._forecast((past - mean) / std) * std + mean

        shape = (2, metadata["lookback"], len(mean))
        example = mean + std * torch.randn(shape, generator=torch.Generator())
        about = {name: metadata[name] for name in ("columns", "lookback", "horizon")}
        about["time_step"] = str(TimeStep(**metadata["time_step"]))
        return Graph(in_original_units, {"past": example}, ["forecast"], about)

    def describe_data(self) -> dict[str, str]:
        _, val, test = self.dataset.metadata["rows"]
        uses = {"validate": val, "test": test}
        parts = [f"{rows:,} to {use} on" for use, rows in uses.items() if rows]
        if not parts:
            return super().describe_data()
        return {"held out": f"the last rows: {' and '.join(parts)}"}

    def fingerprint(self) -> dict[str, str]:
        val = self.dataset.val
        return super().fingerprint() | {"validation data": fingerprint_of(val) if val else ""}

    def _forecast(self, past: torch.Tensor) -> torch.Tensor:
        forecast = self.model(past)
        shape = (past.shape[0], self.dataset.horizon, past.shape[2])
        if forecast.shape != shape:
            raise InputError(
                f"model: it must give (batch, horizon, columns), here {shape}, "
                f"but gave {tuple(forecast.shape)}."
            )
        return forecast.float()


def _forecast_plot(truth: Floats, forecast: Floats, names: Sequence[str]) -> Plot:
    """Plot each of the first columns, with `forecast` beside the last rows of `truth`."""
    names, lookback = names[:_MAX_PLOTTED_COLUMNS], len(truth) - len(forecast)

    def draw(figure: "Figure") -> None:
        steps = np.arange(len(truth)) - lookback + 1
        panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        for column, (name, axes) in enumerate(zip(names, panels, strict=True)):
            axes.plot(steps, truth[:, column], "dimgrey", linewidth=1, label="actual")
            # From the last known value, so that even one step makes a line.
            guess = np.append(truth[lookback - 1, column], forecast[:, column])
            axes.plot(steps[lookback - 1 :], guess, label="forecast")
            axes.set_ylabel(one_line(name, 16))
        panels[0].legend(loc="upper left")
        panels[-1].set_xlabel("steps after the last known value")

    return Plot(lambda: chart((7.2, 2.4 + len(names)), draw))
