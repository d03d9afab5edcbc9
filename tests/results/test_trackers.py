"""What can be logged, and what a tracker gets of it."""

import json

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainers.errors import InputError
from trainers.monitor.recorder import Recorder
from trainers.monitor.tensorboard import TensorBoard
from trainers.monitor.tracker import RunInfo
from trainers.monitor.values import convert


def test_a_tracker_must_be_a_subclass():
    with pytest.raises(InputError, match=r"tracker: dict must be a subclass of trainers\.Tracker"):
        Recorder({"mine": {}})


def test_every_kind_of_value_reaches_tensorboard(tmp_path):
    recorder = Recorder({"tensorboard": TensorBoard()})
    run = RunInfo("run", tmp_path, 0, {}, "loss")
    recorder.start(run, 0, lambda text: text.replace("hunter2", "***"))
    numbers = {
        "int": 3,
        "numpy": np.float32(0.5),
        "scalar": torch.tensor(1.5, requires_grad=True, dtype=torch.bfloat16),
        "single": np.array([2]),
    }
    figure, weights = pyplot.figure(figsize=(2, 1), dpi=50), torch.arange(640.0).view(10, 64)
    others = {"text": "# a\nhunter2", "grey": Image.new("L", (3, 2)), "figure": figure}

    logged = recorder.record(7, numbers | others | {"weights": weights})
    assert recorder.record(8, {"text": "only"}) == {}
    recorder.close()

    assert logged == {"int": 3, "numpy": 0.5, "scalar": 1.5, "single": 2}
    assert json.loads((tmp_path / "metrics.jsonl").read_text()) == {"step": 7} | logged
    assert not pyplot.get_fignums()
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {name: board.Scalars(name)[0].value for name in numbers} == logged
    assert board.Tensors("text/text_summary")[0].tensor_proto.string_val == [b"    # a\n    ***"]
    sizes = [(x.width, x.height) for name in ("grey", "figure") for x in board.Images(name)]
    assert sizes == [(3, 2), (100, 50)]
    (event,) = board.Histograms("weights")
    found = event.histogram_value
    assert (event.step, found.min, found.max, found.num) == (7, 0, 639, 640)
    assert found.bucket == [10] * 64


@pytest.mark.parametrize(
    ("values", "count"),
    [
        (torch.tensor([1.0, float("nan"), float("inf"), 2]), 2),
        (torch.full((3,), float("nan")), 0),
        (torch.zeros(0), 0),
        (torch.zeros(5), 5),
        (np.full(4, -1e30), 4),
        (np.array([1, 1 + 2e-16]), 2),
        (torch.tensor([True, False]), 2),
    ],
)
def test_a_histogram_counts_the_finite_values(values, count):
    histogram = convert({"x": values})["x"]
    assert sum(histogram.counts) == count
    assert (np.diff(histogram.edges) > 0).all()


@pytest.mark.parametrize(
    "values", [{"x": None}, {"x": [1]}, {"x": np.array(["a", "b"])}, {"step": 1}]
)
def test_other_values_are_refused_by_name_on_every_rank(values):
    with pytest.raises(InputError, match=f"Can't log .*{next(iter(values))}"):
        Recorder({}).record(1, values)
