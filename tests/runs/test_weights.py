"""Weights from outside the run, through the real command."""

import argparse
import base64
import http.server
import importlib
import json
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import save

from tests.command import TINY

USERS = ("--config-dir", "conf", "task=regression", "dataset=line", "model=converting")
START = ("trainer.duration=0steps", "trainer.batch_size=8", "tracker=none")
LINEAR = (*USERS[:-1], "model=linear", *START)

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm")


@pytest.fixture
def loaders(launcher, own_modules):
    (launcher.cwd / "conf/model/converting.yaml").write_text("_target_: loaders.new")
    torch.manual_seed(0)
    return importlib.import_module("loaders")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.state_dict(),
        lambda model: {"net": model.state_dict(prefix="module."), "args": argparse.Namespace()},
    ],
    ids=["plain", "nested, beside objects"],
)
def test_a_file_gives_the_model_that_load_state_dict_makes_of_it(launcher, loaders, wrap):
    old, expected = loaders.old(), loaders.new().eval()
    torch.save(wrap(old), launcher.cwd / "old.pt")
    expected.load_state_dict(old.state_dict())
    x = torch.linspace(-1, 1, 23)[:, None]
    error = pytest.approx((expected(x) - 3 * x - 1).square().mean().item(), rel=1e-5)

    run = launcher.train("weights=old.pt", base=(*USERS, *START))
    assert run.series("val/mse")[0] == error
    assert "Not loaded" not in run.result.err
    assert json.loads(launcher("eval", "old.pt", *USERS).out)["val/mse"] == error


def test_our_own_files_are_not_converted_again(launcher, loaders):
    torch.save(loaders.old().state_dict(), launcher.cwd / "old.pt")
    error = launcher.train("weights=old.pt", base=(*USERS, *START)).series("val/mse")[0]
    launcher("export", "run", "--out", "exported.safetensors")
    for number, source in enumerate(("run", "exported.safetensors")):
        other_data = (f"weights={source}", "++dataset.size=32", "seed=1")
        run = launcher.train(*other_data, base=(*USERS, *START), into=str(number))
        assert run.series("val/mse")[0] == error
    assert json.loads(launcher("eval", "exported.safetensors", *USERS).out)["val/mse"] == error


def test_converted_weights_keep_their_precision_under_o2(launcher, loaders):
    old, expected = loaders.old(), loaders.new()
    torch.save(old.state_dict(), launcher.cwd / "old.pt")
    expected.load_state_dict(old.state_dict())
    half = ("amp=bf16", "amp.level=O2", "amp.force_fp32=[body.5]")  # spectral norm needs fp32
    run = launcher.train("weights=old.pt", *half, base=(*USERS, *START))
    for name, parameter in expected.named_parameters():
        assert torch.equal(run.weights[name], parameter), name


def test_a_file_is_scored_in_fp32_whatever_an_experiment_trains_in(launcher):
    (launcher.cwd / "conf/experiment").mkdir()
    recipe = "# @package _global_\ndefaults: [override /amp: bf16]"
    (launcher.cwd / "conf/experiment/half.yaml").write_text(recipe)
    torch.save({"weight": torch.full([1, 1], 3.001), "bias": torch.ones(1)}, launcher.cwd / "m.pt")
    command = ("eval", "m.pt", *USERS[:-1], "model=linear", "experiment=half")
    exact = pytest.approx((0.001 * torch.linspace(-1, 1, 23)).square().mean().item(), rel=0.01)
    assert json.loads(launcher(*command).out)["val/mse"] == exact
    assert json.loads(launcher(*command, "amp=bf16").out)["val/mse"] != exact


def test_extra_state_that_needs_code_is_refused(launcher, loaders):
    old = loaders.old()
    old.features[3].settings["by"] = np.ones(1)
    torch.save(old.state_dict(), launcher.cwd / "old.pt")
    message = launcher.refused(*USERS, *START, "weights=old.pt")
    assert "features.3._extra_state in" in message


def test_a_run_at_another_image_size_is_refused(launcher):
    launcher.train("trainer.duration=0steps")
    other = ("weights=run", "dataset.image_size=16", "trainer.duration=0steps")
    message = launcher.refused(*TINY, *other)
    assert "that one had dataset.image_size=8" in message
    assert "'weights_skip=[embed]'" in message
    launcher.train(*other, "weights_skip=[embed]", into="rest")


@contextmanager
def serving(answer):
    """Yields the host and port of a server, and the Authorization header of each path it gets."""
    seen = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen[self.path] = self.headers["Authorization"]
            status, location, body = answer(self.path)
            self.send_response(status)
            self.send_header("Location", location)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def test_a_urls_password_goes_to_its_own_server_alone(launcher):
    weights = torch.nn.Linear(1, 1).state_dict()
    cache = launcher.cwd / "cache"
    environment = {"TORCH_HOME": str(cache), "no_proxy": "127.0.0.1"}

    def start(url, into, code=0):
        return launcher.train(f"weights={url}", base=LINEAR, into=into, code=code, **environment)

    with serving(lambda path: (200, "", save(weights))) as (store, seen_by_store):
        moves = {"/latest": "/v2", "/v2": f"http://{store}/blob"}
        with serving(lambda path: (302 if path in moves else 401, moves.get(path), b"")) as (
            site,
            seen,
        ):
            run = start(f"http://ann:zq%2Fx@{site}/latest", "run")
            denied = start(f"http://ann:zq@{site}/private", "denied", code=2)
    header = f"Basic {base64.b64encode(b'ann:zq/x').decode()}"
    assert (seen["/latest"], seen["/v2"], seen_by_store) == (header, header, {"/blob": None})
    torch.testing.assert_close(run.weights, dict(weights), rtol=0, atol=0)
    assert f"could not fetch http://{site}/private: HTTP Error 401" in denied.result.err

    renewed = start(f"http://ann:zq-new@{site}/latest", "renewed")  # from the cache
    unquoted = start(f"http://ann:zq#x@{site}/latest", "unquoted", code=2)
    assert "%23" in unquoted.result.err
    printed = [each.result.err for each in (run, denied, renewed, unquoted)]
    assert "zq" not in "".join([*printed, *(path.name for path in cache.rglob("*"))])
