import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from launcher.inference.predictions import write_rows
from tests.test_all_tasks import write_inputs
from trainers.errors import InputError, TrainingError
from trainers.export.onnx_file import write_onnx
from trainers.task import Graph

ROWS = [
    {"id": "=é", "text": 'a "b", c', "vector": torch.tensor([0.1, -2.0])},
    {"id": "-1", "text": "", "vector": torch.tensor([torch.nan, 3.0], dtype=torch.bfloat16)},
]


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("csv", 'id,text,vector_0,vector_1\n\'=é,"a ""b"", c",0.1,-2.0\n-1,,,3.0\n'),
        ("json", '{\n"=é": "a \\"b\\", c",\n"-1": ""\n}\n'),
        (
            "jsonl",
            '{"id": "=é", "text": "a \\"b\\", c", "vector": [0.1, -2.0]}\n'
            '{"id": "-1", "text": "", "vector": [null, 3.0]}\n',
        ),
    ],
)
def test_text_formats(tmp_path, suffix, expected):
    assert write_rows(tmp_path / f"x.{suffix}", ROWS) == 2
    assert (tmp_path / f"x.{suffix}").read_text(encoding="utf-8") == expected


def test_arrays_open_in_numpy(tmp_path):
    for name in ("x.npy", "x.npz"):
        write_rows(tmp_path / name, ROWS)
    expected, zipped = np.float32([[0.1, -2], [np.nan, 3]]), np.load(tmp_path / "x.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), expected, strict=True)
    np.testing.assert_array_equal(zipped["vector"], expected, strict=True)
    assert zipped["text"].tolist() == ['a "b", c', ""]


def test_rows_are_not_held_in_memory(tmp_path):
    rows = ({"path": f"{i}.jpg", "embedding": np.ones(4096, np.float32)} for i in range(1000))
    tracemalloc.start()
    write_rows(tmp_path / "x.npz", rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "x.npz").stat().st_size / 10


@pytest.mark.parametrize(("task", "source"), [("forecasting", "in.csv"), ("speech", "in.wav")])
def test_exported_weights_predict_as_their_run_did(launcher, task, source):
    run = Path(__file__).parent / "format-1" / task
    write_inputs(launcher.cwd)
    launcher("export", run, "--out", "m.safetensors")
    launcher("predict", "m.safetensors", source, "--out", "out.jsonl")
    now, then = (
        json.loads((folder / "out.jsonl").read_text().splitlines()[-1])
        for folder in (launcher.cwd, run)
    )
    assert now == {k: x if type(x) is str else pytest.approx(x, rel=1e-4) for k, x in then.items()}


def test_an_onnx_file_that_computes_something_else_is_not_written(tmp_path):
    graph = Graph(lambda x: x + torch.compiler.is_exporting(), {"x": torch.ones(2, 3)}, ["y"])
    with pytest.raises(TrainingError, match="differs from PyTorch's by 1"):
        write_onnx(torch.nn.Identity(), graph, {"note": json.dumps("")}, tmp_path / "x.onnx")
    assert not list(tmp_path.iterdir())


def test_json_refuses_to_lose_a_row_to_a_repeated_key(tmp_path):
    with pytest.raises(InputError, match="one entry for =é"):
        write_rows(tmp_path / "x.json", ROWS * 2)
