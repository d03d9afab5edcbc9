"""`launcher.load_model`, and the export of a user's own task."""

import json
import logging
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hydra.core.hydra_config import HydraConfig
from safetensors.torch import load_file

from launcher import load_model
from tests.command import Command, Run
from trainers import Task
from trainers.errors import InputError
from trainers.export.onnx_file import traced_graph

TESTS = Path(__file__).parent
MODULE = """
import logging
import torch
from trainers import Task

torch.manual_seed(1)
logging.basicConfig(level="DEBUG", force=False)


class Table(torch.utils.data.TensorDataset):
    num_classes = 3

    def __init__(self, file):
        rows = torch.load(file)
        super().__init__(rows, torch.arange(len(rows)) % 3)


class Net(torch.nn.Linear):
    def __init__(self, input_shape, num_classes):
        super().__init__(input_shape[0], num_classes)

    def forward(self, rows):
        return 2 * super().forward(rows)


class Fit(Task):
    def __init__(self, model, dataset):
        super().__init__(model, dataset)
        self.register_buffer("weight", torch.bincount(dataset.tensors[1]).float())

    def forward(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1], self.weight)
"""
CONFIG = """
defaults: [/optimizer: sgd, _self_]
task: {_target_: owned.Fit}
dataset: {_target_: owned.Table, file: rows.pt}
model: {_target_: owned.Net}
trainer: {batch_size: 4, duration: 2steps, device: cpu}
"""
ROWS = torch.linspace(-1, 1, 60).view(12, 5)


def global_state():
    loggers = logging.root.manager.loggerDict
    return {
        "seeds": (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].sum(),
        ),
        "threads": torch.get_num_threads(),
        "root": (logging.root.level, logging.root.handlers[:]),
        "levels": {k: x.level for k, x in loggers.items() if getattr(x, "level", 0)},
        "paths": (sys.path[:], sys.meta_path[:], os.getcwd()),
        "environment": dict(os.environ),
        "hydra": HydraConfig.instance().cfg,
    }


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    launcher = Command(here := tmp_path_factory.mktemp("project"))
    (here / "conf/task").mkdir(parents=True)
    (here / "conf/task/fit.yaml").write_text(f"# @package _global_{CONFIG}")
    (here / "owned.py").write_text(MODULE)
    torch.save(ROWS, here / "rows.pt")
    launcher.train(base=("--config-dir", "conf", "task=fit", "tracker=none"))
    return launcher


def outputs_of(run):
    return 2 * (ROWS @ run.weights["weight"].T + run.weights["bias"])


def test_a_users_model_loads_without_its_data_or_its_module(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where there is no rows.pt
    run, before = Run(project.cwd / "run"), global_state()
    for path in (run.dir, run.checkpoint()):
        model = load_model(path)
        assert not model.training
        torch.testing.assert_close(model(ROWS), outputs_of(run))
    assert global_state() == before
    assert "owned" not in sys.modules


def test_changed_code_is_refused_until_one_version_is_chosen(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "owned.py").write_text(MODULE.replace("2 * ", "-2 * ").replace("logging.b", "#"))
    run, mine = Run(project.cwd / "run"), __import__("owned")
    try:
        with pytest.raises(ValueError, match=r"owned\.py changed"):
            load_model(run.dir)
        torch.testing.assert_close(load_model(run.dir, code="saved")(ROWS), outputs_of(run))
        assert sys.modules["owned"] is mine
        current = load_model(run.dir, code="current")
        assert isinstance(current, mine.Net)
        torch.testing.assert_close(current(ROWS), -outputs_of(run))
    finally:
        del sys.modules["owned"]


def test_a_classifier_on_a_users_data_set_keeps_its_last_layer(project, tmp_path, monkeypatch):
    (project.cwd / "conf/dataset").mkdir()
    (project.cwd / "conf/dataset/table.yaml").write_text("{_target_: owned.Table, file: rows.pt}")
    choices = ("--config-dir", "conf", "task=classification", "dataset=table", "model=mlp")
    short = (
        "trainer.duration=1steps",
        "trainer.batch_size=4",
        "trainer.device=cpu",
        "tracker=none",
    )
    run = project.train(into="labels", base=(*choices, *short))
    monkeypatch.chdir(tmp_path)
    model = load_model(run.dir)
    assert model(ROWS).shape == (12, 3)
    assert model.classifier.weight.equal(run.weights["task.classifier.weight"])


@pytest.mark.parametrize(
    "run",
    [
        *(f"format-1/{task}" for task in ("text_classification", "speech", "forecasting")),
        *("domains/images/format-1", "runs/format-1/finished", "runs/format-1-project/run"),
    ],
)
def test_a_run_of_format_1_loads(run, tmp_path, monkeypatch):
    import transformers.models.bert.modeling_bert  # noqa: F401  Its import sets up its logging.

    shutil.copy(TESTS / "runs/format-1-project/own.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    before, model = global_state(), load_model(TESTS / run)
    sys.modules.pop("own", None)
    assert global_state() == before
    assert not any(module.training for module in model.modules())
    saved = load_file(min((TESTS / run).rglob("model.safetensors"), key=lambda x: len(x.parts)))
    loaded = {k.removeprefix("model."): x for k, x in model.state_dict().items()}
    torch.testing.assert_close(loaded, {k.removeprefix("task."): x for k, x in saved.items()})


def test_a_folder_that_is_no_run_is_a_value_error(tmp_path):
    with pytest.raises(ValueError, match="not a run folder"):
        load_model(tmp_path)


def test_a_users_task_exports_to_onnx_as_it_is(project):
    result = json.loads(project("export", "run", "--out", "m.onnx").out)
    assert result["largest_difference"] < 1e-5
    session = onnxruntime.InferenceSession(project.cwd / "m.onnx")
    (outputs,) = session.run(["output"], {"rows": ROWS.numpy()})
    np.testing.assert_allclose(outputs, outputs_of(Run(project.cwd / "run")), atol=1e-5)


class Padded(Task):
    def collate(self, samples):
        return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)

    def forward(self, batch):
        return self.model(batch, 3, mask=batch != 0)["scaled"].mean()


class Scaler(torch.nn.Module):
    def forward(self, tokens, factor, mask):
        return {"scaled": tokens * factor * mask, "note": None}


def test_a_traced_graph_has_the_models_names_and_frees_the_sizes_that_vary():
    graph = traced_graph(Padded(Scaler(), [torch.ones(length, 4) for length in range(2, 30)]))
    assert (list(graph.inputs), graph.outputs) == (["tokens", "mask"], ["scaled"])
    assert graph.free_axes == {"tokens": {1: "tokens_1"}, "mask": {1: "mask_1"}}
    assert graph.function(torch.ones(1), torch.ones(1)) == (torch.tensor([3.0]),)


def test_a_task_that_never_calls_its_model_is_told_to_describe_its_graph():
    with pytest.raises(InputError, match=r"give Task a method graph\(\)"):
        traced_graph(Task(Scaler(), [torch.ones(1)]))
