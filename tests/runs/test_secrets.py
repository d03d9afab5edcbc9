"""A hidden value reaches the code that needs it, and no file, log or message."""

import http.server
import json
import random
import shutil
import threading
import zipfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save

from launcher import secrets
from launcher.masking import Masks, StreamMask
from tests.command import Run
from tests.sweeps.test_slurm import slurm  # noqa: F401
from tests.terminal import on_terminal

MARK = "s3cr3tMARK"
BASE = ("-cd", "conf", "task=regression", "trainer.duration=2steps", "model=private")
QUIET = (*BASE, "tracker=none")
MODULE = """
import ctypes, faulthandler, json, logging, os, subprocess, sys, time, torch
from omegaconf import OmegaConf

def net(**given):
    given = OmegaConf.to_container(OmegaConf.create(given), resolve=True)
    with open("given.json", "w") as file:
        json.dump(given, file)
    logging.warning("Using %s.", given)
    exec(os.environ.get("DO", ""))
    return torch.nn.Linear(1, 1)
"""
OPTION = "_target_: private.net\nhook: ${oc.env:SLACK_WEBHOOK_URL}\n"
HOOK = f"https://hooks.example.org/services/T0/{MARK}-hook"
CONNECTION = f"Server=db-{MARK};User=me;Password={MARK}-pw"
#: Each route by which a variable can reach a key, and what the model must get.
ROUTES = {
    "dsn: ${oc.env:CONNECTION}": CONNECTION,
    "alias: ${.hook}": HOOK,
    "joined: ${seed}-${.hook}/${oc.env:WIDTH}": f"0-{HOOK}/16",
    "items: [plain, '${..dsn}', {inner: '${oc.env:CONNECTION}'}]": [
        "plain",
        CONNECTION,
        {"inner": CONNECTION},
    ],
    "decoded: ${oc.decode:${oc.env:OPTIONS}}": {"user": f"{MARK}-decoded"},
    "fallback: ${oc.env:UNSET,${oc.env:CONNECTION}}": CONNECTION,
    "selected: ${oc.select:missing,${.hook}}": HOOK,
    "section: ${shared}": {"url": HOOK, "size": 3},
    "created: '${oc.create:{url:${oc.env:SLACK_WEBHOOK_URL}}}'": {"url": HOOK},
    "copied: ${hydra:job.env_set.CONNECTION}": CONNECTION,
}
ENVIRONMENT = {
    "SLACK_WEBHOOK_URL": HOOK,
    "CONNECTION": CONNECTION,
    "OPTIONS": f"{{user:{MARK}-decoded}}",
    "WIDTH": "16",
}
EVERY_ROUTE = (
    *("+shared={url:${oc.env:SLACK_WEBHOOK_URL},size:3}", "hydra.job.env_copy=[CONNECTION]"),
    "+hydra.job.env_set.NOTIFY=${oc.env:SLACK_WEBHOOK_URL}",
)


@pytest.fixture
def run(launcher):
    """Runs a command, and searches all that it printed and wrote."""
    (launcher.cwd / "private.py").write_text(MODULE)
    (launcher.cwd / "conf/model/private.yaml").write_text(OPTION)

    def run(*arguments, code=0, **environment):
        result = launcher(*arguments, code=code, **ENVIRONMENT | environment)
        assert MARK not in result.out + result.err
        for path in (launcher.cwd / "out").rglob("*"):
            assert MARK not in str(path)
            assert not path.is_file() or MARK.encode() not in contents(path), path
        return result

    return run


def contents(file):
    if not zipfile.is_zipfile(file):
        return file.read_bytes()
    with zipfile.ZipFile(file) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def add_settings(launcher, *lines):
    (launcher.cwd / "conf/model/private.yaml").write_text(OPTION + "\n".join(lines) + "\n")


def given(launcher):
    return json.loads((launcher.cwd / "given.json").read_text())


def stored(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def test_no_route_leads_a_variable_into_a_file(run, launcher):
    add_settings(launcher, *ROUTES)
    command = (*BASE, *EVERY_ROUTE, "hydra.output_subdir=hydra")
    expected = {line.partition(":")[0]: value for line, value in ROUTES.items()} | {"hook": HOOK}
    run(*command, "trainer.stop_after=1", "output_dir=out/run", "--junit", "out/run.xml")
    assert given(launcher) == expected
    (launcher.cwd / "given.json").unlink()
    run("resume", "out/run")
    assert given(launcher) == expected
    run("export", "out/run", "--out", "out/model.safetensors")
    run("report", "out", "--out", "out/report.html")
    run(*command, "--cfg", "all")
    failing = {"DO": "raise RuntimeError(given)", "code": 1}
    assert (
        "RuntimeError" in run(*command, "output_dir=out/b", "--junit", "out/b.xml", **failing).err
    )
    assert (
        "model.bad"
        in run(*command, "+model.bad=${oc.decode:${oc.env:X}}", X=f"'{MARK}", code=2).err
    )


def test_trackers_and_slurm_get_interpolations(run, launcher, slurm):  # noqa: F811
    command = (*BASE, "+model.dsn=${oc.env:CONNECTION}", "tracker=[tensorboard,wandb]")
    chatter = "os.system('echo heard $CONNECTION')"
    environment = slurm | {"WANDB_MODE": "offline", "DO": chatter}
    run(*command, "cluster=slurm", "output_dir=out/run", **environment)
    (log,) = launcher.cwd.glob("out/run/slurm/*.out")
    assert "heard ${oc.env:CONNECTION}\n" in log.read_text()
    (events,) = launcher.cwd.glob("out/run/wandb/**/offline-run-*/*.wandb")
    assert b"${oc.env:SLACK_WEBHOOK_URL}" in events.read_bytes()


def test_a_hydra_callbacks_value_is_masked_in_a_sweep(run, launcher):
    source = "import os\nclass Notify:\n    def __init__(self, url):\n        self.url = url\n"
    source += "    def on_job_end(self, **_):\n        os.system(f'echo posting to {self.url}')\n"
    source += "    def on_multirun_end(self, **_):\n        raise OSError(self.url)\n"
    (launcher.cwd / "notify.py").write_text(source)
    callback = "+hydra.callbacks.slack={_target_:notify.Notify,url:${oc.env:SLACK_WEBHOOK_URL}}"
    result = run(*QUIET, "~model.hook", callback, "-m", "output_dir=out")
    assert "OSError('${oc.env:SLACK_WEBHOOK_URL}')" in result.err
    (log,) = launcher.cwd.glob("out/logs/*.log")
    assert "posting to ${oc.env:SLACK_WEBHOOK_URL}" in log.read_text()


def test_hydras_own_files_under_a_third_party_sweeper(run, launcher):
    typed = (f"+model.password={MARK}-typed", "hydra.job.env_copy=[CONNECTION]")
    run(*QUIET, *typed, "-m", "hydra/sweeper=climber", "output_dir=out")
    assert given(launcher) == {"hook": HOOK, "password": f"{MARK}-typed"}
    assert "LAUNCHER_SECRET" in (launcher.cwd / "out/0/.hydra/overrides.yaml").read_text()


def test_a_fork_reports_no_change_of_a_hidden_value(run):
    run(*QUIET, "trainer.stop_after=1", "output_dir=out/a")
    assert "model.hook" not in run(*QUIET, "fork_from=out/a", "output_dir=out/b").err


def test_numbers_booleans_paths_and_our_own_keys_are_written_out(run, launcher):
    add_settings(
        launcher,
        *("width: ${oc.env:WIDTH}", "sizes: ${oc.decode:${oc.env:SIZES}}", "wide: ${oc.env:WIDE}"),
        *("file: ${oc.env:ROOT}/new.csv", "title: ${name}", "mode: ${oc.env:UNSET,fast}"),
    )
    variables = {"SIZES": "[1,2]", "WIDE": "true", "ROOT": str(launcher.cwd), "NAME": "try"}
    run(*QUIET, "name=${oc.env:NAME}", "output_dir=out/run", **variables)
    assert stored(launcher.cwd / "out/run")["model"] == {
        "_target_": "private.net",
        "hook": "${oc.env:SLACK_WEBHOOK_URL}",
        "width": "16",
        "sizes": [1, 2],
        "wide": "true",
        "file": f"{launcher.cwd}/new.csv",
        "title": "try",
        "mode": "fast",
    }


def test_a_changed_variable_refuses_a_resume_but_a_new_password_does_not(run, launcher):
    by_number = "shards: {1: '${oc.env:CONNECTION}'}"
    add_settings(launcher, "dsn: ${oc.env:CONNECTION}", "cache: ${oc.env:CACHE}", by_number)
    command, cache = (*QUIET, "output_dir=out/run"), {"CACHE": str(launcher.cwd / "cache")}
    run(*command, "trainer.stop_after=1", **cache)
    moved = {"CONNECTION": CONNECTION.replace("db-", "other-")}
    for again in (command, ("resume", "out/run"), ("eval", "out/run")):
        message = run(*again, code=2, **cache, **moved).err
        assert all(f"model.{key}: " in message for key in ("dsn", "shards.1"))
    (launcher.cwd / "cache").mkdir()  # from now on, this path is written out
    run(*command, CONNECTION=f"{CONNECTION}-renewed", **cache)
    assert Run(launcher.cwd / "out/run").record["status"] == "finished"


def test_another_value_is_another_job_and_another_row(run, launcher):
    sweep = (
        *QUIET,
        "-m",
        "output_dir=out/sweep",
        "hydra.sweep.subdir=${hydra.job.override_dirname}",
    )
    sweep += ("+model.dsn=${oc.env:CONNECTION}", "seed=0,1")
    run(*sweep)
    assert run(*sweep).err.count("earlier") == 2
    first, second = (path.parent for path in launcher.cwd.glob("out/sweep/**/run.json"))
    assert "model.hook" not in run("diff", first, second).out
    assert "model.hook: " in run("resume", "out/sweep", SLACK_WEBHOOK_URL=f"{HOOK}2", code=2).err
    run(*sweep, SLACK_WEBHOOK_URL=f"{HOOK}2")
    folders = {path.parent for path in launcher.cwd.glob("out/sweep/**/run.json")}
    assert len(folders) == 4
    assert "model.hook" in run("diff", first, (folders - {first, second}).pop()).out
    assert "model.hook" in run("runs", "out/sweep", "--csv").out


def test_a_job_whose_environment_differs_from_the_launchs_is_refused(run):
    changed = "+hydra.job.env_set.SLACK_WEBHOOK_URL=other"
    assert (
        "model.hook: in the job's environment" in run(*QUIET, changed, "output_dir=out", code=2).err
    )


@pytest.mark.parametrize("key", ["key", "label_key", "pad_token", "max_tokens"])
def test_an_ordinary_setting_is_stored_and_compared(run, launcher, key):
    value = "0123456789abcdef-0123456789abcdef"
    run(*QUIET, f"+model.{key}={value}", "output_dir=out/run")
    message = run(*QUIET, f"+model.{key}={value}2", "output_dir=out/run", code=2).err
    assert f"model.{key}: was {value}, now {value}2" in message


@pytest.fixture
def signed_url():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == f"/w.safetensors?v=1&sig={MARK}%3D" else 403)
            self.end_headers()
            self.wfile.write(save(torch.nn.Linear(1, 1).state_dict()))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/w.safetensors?v=1&sig={MARK}%3D"
        server.shutdown()


def test_typed_secrets_are_never_written_or_compared(run, launcher, signed_url):
    add_settings(
        launcher,
        *(f"url: postgres://me:{MARK}-in-file@localhost/db", "password: ???"),
        *(f"mine: {MARK}-referred", "token: ${.mine}", "header: Bearer ${.password}"),
        *(
            f"dsn: Server=db;Password={MARK}-dsn",
            f"other: ${{oc.env:UNSET_API_KEY,{MARK}-default}}",
        ),
    )
    typed = (f"weights={signed_url}", f"+credentials={{pw:{MARK}-nested}}")
    typed += (f"+hydra.job.env_set.WANDB_API_KEY={MARK}-set", "output_dir=out/run")
    cache = {"TORCH_HOME": str(launcher.cwd / "out" / "cache")}
    run(*BASE, *typed, f"model.password={MARK}-typed", "trainer.stop_after=1", **cache)
    assert all(MARK in value for value in given(launcher).values())
    assert "LAUNCHER_SECRET_MODEL_PASSWORD" in run("resume", "out/run", code=2).err
    run(*BASE, *typed, "model.password=${oc.env:PIN}", PIN="123456789", **cache)
    assert given(launcher)["header"] == "Bearer 123456789"
    assert "123456789" not in (launcher.cwd / "out/run/config.yaml").read_text()
    run(*BASE, *typed, f"model.password={MARK}-typed", "--cfg", "all")
    denied = (f"weights={signed_url}x", "output_dir=out/denied")
    run(*BASE, "model.password=x", *denied, code=2, **cache)


def test_the_name_in_a_url_may_also_name_the_folder(run, launcher):
    url = "+model.url='postgres://${oc.env:WHO}:${oc.env:PIN}@db'"
    run(*QUIET, url, "output_dir=out/${oc.env:WHO}", WHO="ann", PIN="123456789")
    assert stored(launcher.cwd / "out/ann")["model"]["url"] == "postgres://ann:${oc.env:PIN}@db"


def test_a_sweep_over_secrets_and_its_errors_hide_them(run):
    sweep = (*QUIET, "-m", f"+model.password={MARK}-one,{MARK}-two")
    failing = "os.system(f'echo {given}'); raise RuntimeError(given)"
    assert "RuntimeError" in run(*sweep, "output_dir=out/failed", DO=failing, code=1).err
    assert run(*sweep, "output_dir=out/sweep").out.count("finished") == 2
    run("check", *sweep, f"trainer.api_key={MARK}", "--junit", "out/check.xml", code=2)


LOW_LEVEL = """
hook = given["hook"]
subprocess.run(["echo", "child", hook])
for piece in ("split ", hook[:41], hook[41:], "\\n"):
    os.write(2, piece.encode())
    time.sleep(0.02)
sys.stdout.buffer.write(f"bytes {hook}\\n".encode())
sys.stdout.flush()
print("404 for", hook.removeprefix("https://hooks.example.org"), flush=True)
"""


@pytest.mark.parametrize("setting", ["trainer.devices=1", "trainer.devices=2", "trainer.pdb=true"])
def test_all_output_is_masked(run, setting):
    only_rank_0 = f"exec({LOW_LEVEL!r} if os.environ.get('RANK', '0') == '0' else '')"
    result = run(*QUIET, setting, "output_dir=out/run", DO=only_rank_0)
    *lines, last = result.out.splitlines()
    shown = "${oc.env:SLACK_WEBHOOK_URL}"
    assert lines == [f"child {shown}", f"bytes {shown}", "404 for /***"]
    assert f"split {shown}\n" in result.err
    assert json.loads(last)["status"] == "finished"


def test_the_output_of_a_crash_arrives_before_its_report(run):
    crash = "os.write(2, given['hook'].encode() + b' https'); faulthandler.enable(); os.abort()"
    errors = run(*QUIET, "output_dir=out/run", DO=crash, code=1).err
    texts = ("${oc.env:SLACK_WEBHOOK_URL} https", "Fatal Python error", "killed by SIGABRT")
    assert sorted(texts, key=errors.index) == list(texts)


@pytest.mark.parametrize("value", ["1", "e", "loss", "finished"])
def test_a_common_value_garbles_no_number_and_no_result(run, value):
    line = "train/loss 1e-1 0.1 1"
    settings = (*QUIET, "+model.password=${oc.env:PIN}", "output_dir=out/run")
    result = run(*settings, PIN=value, DO=f"os.system('echo {line}')")
    echoed, last = result.out.splitlines()
    assert echoed == line
    assert json.loads(last)["status"] == "finished"
    assert value == "1" or "'password': '${oc.env:PIN}'" in result.err


def test_a_terminal_keeps_its_bar_and_its_debugger(run, launcher):
    stop = "os.system('test -t 1 && echo on a terminal'); breakpoint()"
    command = (*QUIET, "output_dir=out/run")
    with on_terminal(launcher.cwd, *command, DO=stop, **ENVIRONMENT) as terminal:
        assert "on a terminal\r\n" in terminal.read_until("(Pdb) ")
        terminal.type("p given['hook']\n")
        terminal.read_until("'${oc.env:SLACK_WEBHOOK_URL}'")
        terminal.type("continue\n")
        assert "━" in terminal.read_until("The run is in")
        assert terminal.exit_code() == 0


def test_a_stream_is_masked_alike_however_it_is_split():
    masks = Masks({"s3cr3t-é": "<a>", "s3cr3t-é-long": "<b>", "val": "<c>"})
    words = {"s3cr3t-é": "<a>", "s3cr3t-é-long": "<b>", "val": "<c>", "val.": "<c>."}
    words |= {word: word for word in ("val/loss", "eval", "a.val", "s3cr3t", "\n")}
    generator = random.Random(0)
    for _ in range(200):
        chosen = generator.choices(list(words), k=6)
        data, stream, written = " ".join(chosen).encode(), StreamMask(masks), b""
        while data:
            size = generator.randint(1, 9)
            written, data = written + stream.feed(data[:size]), data[size:]
        written += stream.feed(b"", flush=True)
        assert written.decode() == " ".join(words[word] for word in chosen)


@pytest.mark.parametrize(
    "name", ["a.token", "hf_token", "db.password", "apiKey", "OPENAI_API_KEY", "PGPASSWORD"]
)
def test_names_that_mark_a_secret(name):
    assert secrets.is_secret(name, "x")


@pytest.mark.parametrize(
    "text", ["tokenizer=a", "eos_token=a", "CACHE_KEY=a", "token=true", "token=7", "credentials=/"]
)
def test_what_is_no_secret(text):
    assert not secrets.is_secret(*text.split("="))


FORMAT_2 = Path(__file__).parent / "hidden/format-2"
LONG_KEY = "0123456789abcdef-0123456789abcdef"
#: Release 369f5bd wrote out `hook`, took `key` and `label` for secrets, and kept part of `source`.
OLD_SETTINGS = (
    *(*QUIET, "+model.label=${oc.env:LABEL_KEY}", "+model.header='Bearer ${.label}'"),
    *("+model.source=${oc.env:SOURCE}", "trainer.stop_after=1"),
)
OLD_ENVIRONMENT = {
    "SLACK_WEBHOOK_URL": "https://hooks.example.org/old",
    "LABEL_KEY": "category",
    "SOURCE": "https://me:old-password@example.org/one",
}


@pytest.fixture
def old(run, launcher):
    shutil.copytree(FORMAT_2, launcher.cwd / "old")
    shutil.copytree(FORMAT_2 / "run/code", launcher.cwd, dirs_exist_ok=True)
    return lambda *arguments, **changed: run(*arguments, **OLD_ENVIRONMENT | changed)


@pytest.mark.parametrize("by_resume", [False, True])
def test_a_run_of_format_2_resumes(old, launcher, by_resume):
    command = (*OLD_SETTINGS, f"+model.key={LONG_KEY}", "output_dir=old/run")
    assert "model.hook: " in old(*command, SLACK_WEBHOOK_URL="other", code=2).err
    assert "model.source: " in old(*command, SOURCE="https://me:pw@example.org/two", code=2).err
    old(*(("resume", "old/run") if by_resume else command), LAUNCHER_SECRET_MODEL_KEY=LONG_KEY)
    assert Run(launcher.cwd / "old/run").record["status"] == "finished"
    assert given(launcher)["key"] == LONG_KEY


def test_a_sweep_of_format_2_is_extended(old, launcher):
    jobs = list(json.loads((launcher.cwd / "old/sweep/sweep.json").read_text())["jobs"])
    keys = [f"{LONG_KEY}-{letter}" for letter in "abc"]
    old(*OLD_SETTINGS, "-m", f"+model.key={','.join(keys)}", "output_dir=old/sweep")
    assert len(list(launcher.cwd.glob("old/sweep/*/run.json"))) == 3
    assert [stored(launcher.cwd / "old/sweep" / job)["model"]["key"] for job in jobs] == keys[:2]
