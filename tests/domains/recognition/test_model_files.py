"""Other people's weights files and ONNX files, used without a run."""

import csv
import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from safetensors.torch import save_file
from sklearn.metrics import roc_auc_score

from launcher.config.schema import OPTIONS
from launcher.inference.config import compose_for_file
from launcher.inference.model_file import ModelFile
from launcher.inference.request import Request
from launcher.job.tasks import build_dataset
from tests.command import Command
from trainers.domains.images.models import ConvNet
from trainers.domains.images.onnx_model import OnnxModel
from trainers.errors import InputError

OTHER_TASK = min(OPTIONS["task"].keys() - {"classification", "recognition"})

HEIGHT, WIDTH = 6, 4
PIXELS = np.random.default_rng(0).integers(256, size=(7, 3, HEIGHT, WIDTH)).astype(np.float32)
MATRIX = np.random.default_rng(1).normal(size=(3 * HEIGHT * WIDTH, 2)).astype(np.float32)
EXPECTED = (PIXELS / 127.5 - 1).reshape(7, -1) @ MATRIX
CLASSES = "aaabbbb"
NETWORK = ("model.widths=[4]", "model.embedding_size=8", "dataset.image_size=8")
VAL = ("dataset.val_path=val",)


def write_onnx(path, first=(), shape=("n", 3, HEIGHT, WIDTH), kind=TensorProto.FLOAT, **metadata):
    """A linear map of the pixels, after the steps in `first`."""
    constants, nodes, name = {"matrix": MATRIX}, [], "data"
    for number, (operation, operand) in enumerate(first):
        options = operand if isinstance(operand, dict) else {}
        constants |= {} if options else {f"c{number}": np.float32(operand)}
        inputs = [name] if options else [name, f"c{number}"]
        nodes.append(helper.make_node(operation, inputs, [name := f"x{number}"], **options))
    nodes.append(helper.make_node("Flatten", [name], ["flat"]))
    nodes.append(helper.make_node("MatMul", ["flat", "matrix"], ["fc1"]))
    graph = helper.make_graph(
        nodes,
        "theirs",
        [helper.make_tensor_value_info("data", kind, shape)],
        [helper.make_tensor_value_info("fc1", TensorProto.FLOAT, [shape[0], 2])],
        [numpy_helper.from_array(np.asarray(x), key) for key, x in constants.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


SCALING = [("Sub", 127.5), ("Mul", 1 / 127.5)]
GRAPHS = {
    "plain": {},
    "batch of 1": {"shape": (1, 3, HEIGHT, WIDTH)},
    "batch of 3": {"shape": (3, 3, HEIGHT, WIDTH)},
    "any size": {"shape": ("n", 3, "h", "w")},
    "scales, as MXNet's do": {"first": SCALING},
    "divides first": {"first": [("Div", 127.5), ("Sub", 1)]},
    "does arithmetic that is no scaling": {"first": [("Sub", 0.5), ("Add", 0.5)]},
    "bytes, channels last": {
        "first": [("Cast", {"to": 1}), ("Transpose", {"perm": [0, 3, 1, 2]}), *SCALING],
        "shape": ("n", HEIGHT, WIDTH, 3),
        "kind": TensorProto.UINT8,
    },
}


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_any_image_graph_gets_its_pixels_scaled_once(tmp_path, graph):
    model = OnnxModel(write_onnx(tmp_path / "m.onnx", **graph))
    np.testing.assert_allclose(model(torch.from_numpy(PIXELS / 127.5 - 1)), EXPECTED, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"mean": [1, 2]}, "model.mean"), ({"std": 0}, "model.std"), ({"bgr": "x"}, "model.bgr")],
)
def test_bad_scaling_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        OnnxModel(write_onnx(tmp_path / "m.onnx"), **settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    launcher = Command(here := tmp_path_factory.mktemp("files"))
    for number, (name, pixels) in enumerate(zip(CLASSES, PIXELS, strict=True)):
        (here / "val" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels.transpose(1, 2, 0))).save(here / f"val/{name}/{number}.png")
    write_onnx(here / "m.onnx", shape=(2, 3, HEIGHT, WIDTH), task="detect")
    torch.manual_seed(0)
    launcher.model = ConvNet((3, 8, 8), [4], 8, 0.0).eval()
    weights = {name: x.contiguous() for name, x in launcher.model.state_dict().items()}
    state = {f"module.{name}": x for name, x in weights.items()}
    torch.save({"state_dict": state | {"module.head.weight": torch.ones(2, 8)}}, here / "m.pt")
    more = {"neck.weight": torch.ones(8, 8), "stages.0.se.fc.weight": torch.ones(4, 4)}
    save_file(weights | more, here / "longer.safetensors")
    norms = torch.nn.Sequential(torch.nn.BatchNorm1d(64), torch.nn.BatchNorm1d(64))
    norms[0].running_mean += 1
    torch.save(norms.state_dict(), here / "deep.pt")
    (here / "junk.onnx").write_text("<html>Not found</html>")
    return launcher


def test_an_onnx_file_gives_its_size_and_takes_other_scaling(folder):
    scaling = ("model.mean=[100,110,120]", "model.std=60", "model.bgr=true")
    folder("predict", "m.onnx", "val", "--out", "e.npz", *scaling)
    inputs = (PIXELS[:, ::-1] - np.reshape([100, 110, 120], (3, 1, 1))) / 60
    expected = inputs.reshape(7, -1) @ MATRIX
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(np.load(folder.cwd / "e.npz")["embedding"], expected, atol=1e-5)


def test_an_onnx_classifier_takes_its_classes_from_the_data(folder):
    scores = json.loads(folder("eval", "m.onnx", "task=classification", "dataset.val_path=val").out)
    truth = torch.tensor([name == "b" for name in CLASSES]).long()
    loss = torch.nn.functional.cross_entropy(torch.from_numpy(EXPECTED), truth)
    assert scores["val/loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_weights_file_is_scored_and_audited_without_a_run(folder):
    files = sorted(folder.cwd.glob("val/*/*"))
    images = np.stack([Image.open(f).resize((8, 8), Image.Resampling.BILINEAR) for f in files])
    with torch.no_grad():
        vectors = folder.model(torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1)
    units, (first, second) = torch.nn.functional.normalize(vectors), np.triu_indices(7, 1)
    same = [CLASSES[i] == CLASSES[j] for i, j in zip(first, second, strict=True)]
    scores = json.loads(folder("eval", "m.pt", *NETWORK, "weights_skip=[head]", *VAL).out)
    assert scores["val/auc"] == pytest.approx(roc_auc_score(same, (units @ units.T)[first, second]))

    skipping = ("longer.safetensors", *NETWORK, "weights_skip=[neck,*.se]")
    folder("audit", *skipping, "dataset.path=val", "--out", "audit.csv")
    rows = list(csv.DictReader((folder.cwd / "audit.csv").read_text().splitlines()))
    index = int(rows[0]["path"][2])
    others = units[[name != CLASSES[index] for name in CLASSES]].sum(dim=0)
    cosine = torch.cosine_similarity(units[index], others, dim=0).item()
    assert float(rows[0]["nearest_cosine"]) == pytest.approx(cosine, abs=1e-3)
    assert not (folder.cwd / "outputs").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("eval longer.safetensors model.widths=[4] dataset.image_size=8", "has the shape (8, 64)"),
        (f"eval longer.safetensors {' '.join(NETWORK)}", "neck.weight, stages.0.se.fc.weight"),
        (f"eval m.pt {' '.join(NETWORK)}", "'weights_skip=[head]'"),
        ("eval deep.pt", "so convnet was tried. Add model=NAME"),
        ("eval m.pt optimizer.lr=1", "optimizer.lr: eval --split val has no use for this"),
        ("eval m.onnx model=iresnet50", "model: eval --split val has no use for this"),
        ("eval m.onnx", "no labelled val data"),
        ("eval m.onnx dataset.val_path=val dataset.image_size=8", "takes images of 3×6×4"),
        (f"eval m.onnx task={OTHER_TASK}", "only task=classification or recognition"),
        ("eval junk.onnx", "junk.onnx can't be read as an ONNX file"),
        ("export m.onnx --out n.onnx", "exported already"),
        ("export longer.safetensors --out longer.safetensors", "is the input"),
    ],
)
def test_mistakes_are_explained(folder, command, message):
    assert message in folder.refused(*command.split())


@pytest.mark.parametrize(
    ("overrides", "amp"),
    [
        ([], "fp32"),
        (["experiment=ms1mv3_r50"], "fp32"),
        (["amp=bf16"], "bf16"),
        (["amp=auto"], "auto"),
    ],
)
def test_a_file_is_scored_in_fp32_unless_amp_is_given(folder, overrides, amp):
    request = Request("eval", file=folder.cwd / "m.pt")
    config = compose_for_file(request, ModelFile.read(request.file), overrides, [])
    assert config["amp"]["_target_"] == f"trainers.optim.precision.{amp}"


def test_an_export_of_the_first_release_gives_its_crop(tmp_path):
    about = {"colours": "grey", "height": 224, "width": 224, "shorter_side": 256}
    write_onnx(tmp_path / "m.onnx", preprocessing=json.dumps(about), classes='["a", "b"]')
    request = Request("predict", file=tmp_path / "m.onnx")
    config = compose_for_file(request, ModelFile.read(request.file), [], [])
    preprocessing = build_dataset(config).preprocessing
    assert preprocessing.describe().items() >= about.items()
    assert config["task"]["_target_"].endswith("Classification")


def test_a_files_metadata_names_no_code_and_no_path(folder):
    recipe = {
        "options": {"task": "recognition", "dataset": "image_folder", "model": "convnet"},
        "settings": {
            "model._target_": "builtins.print",
            "dataset.val_path": "val",
            "dataset.image_size": "${seed}",
        },
    }
    write_onnx(folder.cwd / "odd.onnx", launcher=json.dumps(recipe))
    assert "no labelled val data" in folder.refused("eval", "odd.onnx")


def test_a_stray_list_among_class_folders_does_not_choose_the_reader(folder):
    shutil.copytree(folder.cwd / "val", folder.cwd / "both")
    (folder.cwd / "both/label.txt").write_text("a/0.png 0\na/1.png 1\nb/3.png 1\n")
    command = ("eval", "m.onnx", "dataset.val_path=both")
    assert "Add dataset=image_list or dataset=image_folder" in folder.refused(*command)
    assert folder(*command, "dataset=image_folder").out == folder("eval", "m.onnx", *VAL).out
