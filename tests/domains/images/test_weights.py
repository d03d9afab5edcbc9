"""Weights files as people have them."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import os
import pathlib
import tarfile

import cloudpickle
import numpy as np
import pytest
import torch
from huggingface_hub import save_torch_state_dict
from omegaconf import OmegaConf
from torch import nn

from launcher.job.build import build_trainer
from launcher.job.start import start_run
from tests.composing import COMPOSER
from trainers.checkpoint.sources import Origin, load_whole
from trainers.checkpoint.weights_file import read_weights
from trainers.errors import InputError
from trainers.task import Task
from trainers.world import World


def network(depth=2):
    torch.manual_seed(depth)
    blocks = (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(depth))
    return nn.Sequential(collections.OrderedDict(blocks=nn.Sequential(*blocks), fc=nn.Linear(3, 2)))


OWN = network().state_dict()
OTHER = {name: tensor + 1 for name, tensor in OWN.items()}


def under(prefix, tensors=OWN):
    return {prefix + name: tensor for name, tensor in tensors.items()}


class AttributeDict(dict):
    pass


class Stage(enum.Enum):
    FIT = 1


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


class Config:
    class Optimizer:
        pass


class Subclass(torch.Tensor):
    pass


@dataclasses.dataclass(slots=True)
class Snapshot:
    weights: dict


Best = collections.namedtuple("Best", ["weights", "epoch"])


def tagged(tensor):
    tensor.no_weight_decay = True
    return tensor


def each(change):
    return {name: change(x) if x.ndim else x for name, x in OWN.items()}


EXTRAS = {
    "nested class": Config.Optimizer(),
    "sparse": torch.eye(2).to_sparse(),
    "args": argparse.Namespace(lr=0.1, root=pathlib.Path("data")),
    "hyper_parameters": AttributeDict(cfg=OmegaConf.create({"widths": [1, {"a": 2}]})),
    "best": np.float64(0.5),
    "generator": np.random.RandomState(0).get_state(),
    "history": collections.defaultdict(list, loss=collections.deque([1.0])),
    "date": datetime.datetime(2020, 1, 1),
    "callbacks": {Stage.FIT: functools.partial(nn.ReLU, True), AttributeDict: {1, 2}},
    "unsigned": torch.zeros(2, dtype=torch.uint16),
    "code": MakesAFolder(),
}
FORMS = {
    "Lightning": {
        "state_dict": under("net."),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
    },
    "arcface_torch": {"state_dict_backbone": under("module."), "state_dict_softmax_fc": {}},
    "deep": {"a": {"b": [under("module.encoder.")]}, "epoch": 3},
    "beside plain values": {**OWN, "epoch": 3, "loss": 1.0, "step": torch.tensor(1)},
    "compiled in part": {k.replace("blocks.", "blocks._orig_mod."): x for k, x in OWN.items()},
    "twice": {"a": OWN, "b": dict(OWN)},
    "a tuple": (OWN, 3),
    "a whole module": {"model": network()},
    "tagged tensors": each(lambda x: tagged(x.clone())),
    "tagged parameters": each(lambda x: tagged(nn.Parameter(x))),
    "a subclass of Tensor": each(lambda x: x.as_subclass(Subclass)),
    "a named tuple": Best(OWN, 3),
    "slots": Snapshot(OWN),
    "a queue": collections.deque([OWN]),
}


def loaded(path, *skip):
    model = network()
    model.load_state_dict({name: tensor + 2 for name, tensor in OWN.items()})
    load_whole(Task(model, None), read_weights(path), Origin(str(path)), skip)
    return model.state_dict()


@pytest.mark.parametrize("form", FORMS)
def test_any_prefix_or_nesting_gives_the_same_tensors(tmp_path, form):
    for content in (FORMS[form], [FORMS[form], EXTRAS]):
        torch.save(content, tmp_path / "model.pt")
        torch.testing.assert_close(loaded(tmp_path / "model.pt"), OWN, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_other_objects_are_passed_over_and_no_code_runs(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    views = {"half": torch.arange(12).bfloat16().view(3, 4)[1:].T, "p": nn.Parameter(torch.ones(2))}
    views["tagged"] = tagged(torch.arange(4.0).half()[::2])
    if "_use_new_zipfile_serialization" not in options:  # torch can't read newer dtypes from that
        views["eight bits"] = torch.arange(4).to(torch.float8_e4m3fn)[1:]
    torch.save({**EXTRAS, **views}, "model.pt", **options)
    found = read_weights(tmp_path / "model.pt")
    torch.testing.assert_close({name: found[name] for name in views}, views, rtol=0, atol=0)
    assert not (tmp_path / "made").exists()


def test_classes_and_functions_that_the_file_defines_are_passed_over(tmp_path):
    class Local:
        code = MakesAFolder()

    content = {"net": OWN, "config": Local(), "schedule": lambda step: step}
    torch.save(content, tmp_path / "model.pt", pickle_module=cloudpickle)
    torch.testing.assert_close(loaded(tmp_path / "model.pt"), OWN, rtol=0, atol=0)


def test_a_whole_module_gives_its_state_dict_alone(tmp_path):
    model = network()
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model.last_input = torch.ones(3)
    torch.save(model, tmp_path / "model.pt")
    torch.testing.assert_close(read_weights(tmp_path / "model.pt"), OWN, rtol=0, atol=0)


def test_lightnings_checkpoint_gives_what_lightning_loads(tmp_path):
    content = {
        "pytorch-lightning_version": "2.5.0",
        "hyper_parameters": {"net": OTHER},
        "current_model_state": under("net.", OTHER),
        "state_dict": under("net."),
    }
    torch.save(content, tmp_path / "last.ckpt")
    torch.testing.assert_close(loaded(tmp_path / "last.ckpt"), OWN, rtol=0, atol=0)


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "torch.save"])
def test_shards_are_read_from_their_folder_their_index_or_any_of_them(tmp_path, safe):
    save_torch_state_dict(OWN, tmp_path, max_shard_size=100, safe_serialization=safe)
    *shards, index = sorted(tmp_path.iterdir())
    assert len(shards) > 1
    for path in (tmp_path, index, *shards):
        torch.testing.assert_close(read_weights(path), OWN, rtol=0, atol=0)
    shards[-1].unlink()
    for path in (tmp_path, shards[0]):
        with pytest.raises(InputError, match=f"lacks {shards[-1].name}"):
            read_weights(path)
    index.write_text("{}")
    with pytest.raises(InputError, match="is no index of shards"):
        read_weights(tmp_path)


def test_an_export_does_not_replace_another_shard_of_its_input(launcher):
    save_torch_state_dict(OWN, launcher.cwd, max_shard_size=100)
    first, second, *_ = sorted(launcher.cwd.glob("model-*"))
    assert "is the input" in launcher.refused(
        "export", first, "task=classification", "--out", second
    )


UNUSABLE = {
    "int8": (lambda: each(lambda x: (x * 100).to(torch.int8)), "quantized"),
    "scaled float8": (
        lambda: each(lambda x: x.to(torch.float8_e4m3fn)) | {"fc.gain": torch.ones(1)},
        "quantized to 8 bits",
    ),
    "meta": (lambda: each(lambda x: x.to("meta")), "it lacks"),
    "sparse": (lambda: each(torch.Tensor.to_sparse), "it lacks"),
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_tensors_that_are_not_the_weights_values_are_refused(tmp_path, kind):
    content, message = UNUSABLE[kind]
    torch.save(content(), tmp_path / "model.pt")
    with pytest.raises(InputError, match=message):
        loaded(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("teacher", OTHER),
        ("state_dict_ema", OTHER),
        ("shadow", {name: OTHER[name] for name, _ in network().named_parameters()}),
    ],
)
def test_no_name_chooses_between_two_copies_of_a_model(tmp_path, name, other):
    torch.save({"state_dict": OWN, name: other}, path := tmp_path / "model.pt")
    with pytest.raises(InputError, match=rf"two models.*weights_skip=\[{name}\.\*\]"):
        loaded(path)
    torch.testing.assert_close(loaded(path, f"{name}.*"), OWN, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_a_file_that_gives_no_model_is_explained(tmp_path):
    torch.save(OWN, path := tmp_path / "model.pt")
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(InputError, match="is damaged"):
        loaded(path)
    torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(path)
    with pytest.raises(InputError, match="TorchScript"):
        loaded(path)
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    with pytest.raises(InputError, match="early tar format"):
        loaded(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(InputError, match="git lfs pull"):
        loaded(path)


@pytest.mark.parametrize("wrapper", ["backbone", "module", "_orig_mod"])
def test_the_model_may_have_a_prefix(tmp_path, wrapper):
    torch.save({"state_dict": under("net.", OTHER)}, path := tmp_path / "model.pt")
    model = nn.ModuleDict({wrapper: network()})
    load_whole(Task(model, None), read_weights(path), Origin(str(path)))
    torch.testing.assert_close(model[wrapper].state_dict(), OTHER, rtol=0, atol=0)


def started(tmp_path, *overrides):
    small = ("dataset=synthetic", "dataset.num_classes=4", "dataset.num_samples=512")
    small += ("dataset.image_size=4", "task=classification", "tracker=none", "eval.every=null")
    config = COMPOSER.compose([*small, *overrides])
    trainer = build_trainer(config, World(torch.device("cpu")), tmp_path)
    start_run(trainer, config)
    return trainer.task.model.state_dict()


def test_a_poor_fit_is_refused_unless_the_rest_is_named(tmp_path):
    saved = started(tmp_path, "model.widths=[4,6]", "seed=1")
    torch.save({"a": saved, "b": {k: x + 1 for k, x in saved.items()}}, tmp_path / "two.pt")
    torch.save(saved, tmp_path / "model.pt")

    def taken(*overrides, file="model.pt"):
        own = started(tmp_path, f"weights={tmp_path / file}", *overrides)
        return [k for k, x in own.items() if x.ndim > 1 and k in saved and x.equal(saved[k])]

    first, second = "stages.0.conv.weight", "stages.1.conv.weight"
    assert taken("model.widths=[4,6]", "model.embedding_size=3") == [first, second]
    assert taken("model.widths=[4,6]", "weights_skip=[b,embed]", file="two.pt") == [first, second]
    with pytest.raises(InputError, match=r"only \d+% of.*'weights_skip=\[stages\.1,embed\]'"):
        taken("model.widths=[4,8]")
    with pytest.raises(InputError, match=r"a deeper model.*'weights_skip=\[stages\.1\]'"):
        taken("model.widths=[4]", "weights_skip=[embed]")
    for widths in ("[4,8]", "[4]"):
        assert taken(f"model.widths={widths}", "weights_skip=[stages.1,embed]") == [first]
    with pytest.raises(InputError, match=r"stage names nothing.*Did you mean stages"):
        taken("weights_skip=[stage]")


def test_only_an_output_layer_may_be_absent_or_of_another_size(tmp_path):
    sizes = ("model.widths=[4,6]", "model.embedding_size=64")
    saved = started(tmp_path, *sizes, "seed=1")
    torch.save(saved, tmp_path / "whole.pt")
    torch.save({k: x for k, x in saved.items() if k.startswith("stages.")}, tmp_path / "body.pt")
    for file, size in (("body.pt", 64), ("whole.pt", 99)):
        own = started(
            tmp_path, *sizes, f"weights={tmp_path / file}", f"model.embedding_size={size}"
        )
        assert torch.equal(own["stages.1.conv.weight"], saved["stages.1.conv.weight"])
    with pytest.raises(InputError, match=r"embed.weight has the shape \(64, 6\)"):
        started(tmp_path, *sizes, f"weights={tmp_path / 'whole.pt'}", "dataset.image_size=8")
