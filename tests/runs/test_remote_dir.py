"""`remote_dir`, on file://. `make s3-test` runs the same tests against a real S3 server."""

import json
import os
import shutil
import signal
import uuid
from contextlib import closing
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from safetensors.torch import load_file

from launcher.errors import ConfigError
from launcher.runs.folder import RunFolder
from launcher.runs.remote import RemoteError, RemoteFolder
from launcher.runs.remote_copy import RunUploader, fetch_run
from tests.command import TINY, Command, Run, all_gone, assert_same_run, wait_until
from tests.runs.test_nodes import start_nodes
from tests.s3_server import BUCKET, S3Server
from trainers.checkpoint.store import Checkpoint

OFTEN = ("checkpoint.every=2", "eval.every=null")
ENDLESS = (*TINY, "trainer.duration=1000000steps", "eval.every=null", "checkpoint.every=20")
WEED = os.environ.get("LAUNCHER_TEST_WEED")
only_on_s3 = pytest.mark.skipif(not WEED, reason="make s3-test runs this")


class Storage:
    """Hands out URLs, and can be unreachable for a while."""

    def __init__(self, folder, server=None):
        self._link, self._server = folder / "link", server
        self._folder = self._link / "storage"
        (folder / "disk" / "storage").mkdir(parents=True)
        self.environment = server.environment if server else {}

    def new_url(self):
        root = f"s3://{BUCKET}" if self._server else self._folder.as_uri()
        return f"{root}/{uuid.uuid4().hex[:8]}"

    def go_down(self):
        if self._server:
            self._server.stop()
        else:
            self._point_to(self._link.name)  # a loop, which not even root gets through

    def come_back(self):
        if self._server:
            self._server.start()
        else:
            self._point_to("disk")

    def _point_to(self, name):
        """Replace the link in one step, so that a job never finds the storage deleted."""
        new = self._link.with_name("new")
        new.symlink_to(name)
        new.replace(self._link)


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    server = S3Server(WEED, tmp_path_factory.mktemp("s3")) if WEED else None
    storage = Storage(tmp_path_factory.mktemp("remote"), server)
    start = Command.start
    with pytest.MonkeyPatch.context() as patch:
        for name, value in storage.environment.items():
            patch.setenv(name, value)
        patch.setattr(Command, "start", lambda *x, **k: start(*x, **storage.environment | k))
        try:
            storage.come_back()
            yield storage
        finally:
            if server:
                server.stop()


@pytest.fixture
def url(storage):
    storage.come_back()
    return storage.new_url()


@pytest.fixture(scope="module")
def finished(storage, tmp_path_factory):
    """An unbroken run with all its checkpoints, and the URL of its copy. Tests only read them."""
    storage.come_back()
    url, command = storage.new_url(), Command(tmp_path_factory.mktemp("finished"))
    return command.train(*OFTEN, "checkpoint.keep=null", f"remote_dir={url}"), url


def content_of(url):
    """All files at a URL, by fsspec alone."""
    filesystem, root = fsspec.url_to_fs(url)
    filesystem.invalidate_cache()
    names = [os.path.relpath(path, root) for path in filesystem.find(root)]
    return {name: filesystem.cat_file(f"{root}/{name}") for name in names}


def whole_steps(url):
    filesystem, root = fsspec.url_to_fs(url)
    filesystem.invalidate_cache()
    manifests = filesystem.glob(f"{root}/checkpoints/*/manifest.json")
    return sorted(int(Path(path).parent.name[5:]) for path in manifests)


def assert_is_copy(url, folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    local = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    remote = {name: x for name, x in content_of(url).items() if "writer.json" not in name}
    assert remote.keys() == local.keys()
    assert [name for name in local if local[name] != remote[name] and ".log" not in name] == []


def test_a_job_that_finds_its_run_only_there_resumes_it(launcher, url, finished):
    settings = (*OFTEN, "checkpoint.keep=1")
    run = launcher.train(*settings, f"remote_dir={url}", "trainer.stop_after=3")
    assert_is_copy(url, run.dir)
    shutil.rmtree(run.dir)
    assert "Continuing from step 3" in launcher.train(*settings, f"remote_dir={url}").result.err
    assert_same_run(run, finished[0])
    assert_is_copy(url, run.dir)
    assert whole_steps(url) == [6]


def test_two_nodes_share_one_fetch_and_one_copy(launcher, url):
    command = (*TINY, *OFTEN, f"remote_dir={url}", "output_dir=run")
    launcher(*command, "trainer.devices=2", "trainer.stop_after=3")
    shutil.rmtree(launcher.cwd / "run")
    results = [node.wait() for node in start_nodes(launcher, *command)]
    assert [result.code for result in results] == [0, 0], results
    assert "Continuing from step 3" in results[0].err
    assert_is_copy(url, launcher.cwd / "run")


def test_frozen_weights_are_there_until_the_result_replaces_them(launcher, url):
    settings = (*OFTEN, "model=mlp", "trainer.freeze=[layers]", f"remote_dir={url}")
    run = launcher.train(*settings, "trainer.stop_after=3")
    shutil.rmtree(run.dir)
    assert "Continuing from step 3" in launcher.train(*settings).result.err
    assert [path.suffix for path in run.dir.glob("frozen/*")] == [".json"]
    assert_is_copy(url, run.dir)
    assert launcher("eval", f"{url}/checkpoints/step-4").out


def test_a_run_moves_to_another_machine_and_back(launcher, url, finished):
    here = launcher.train(*OFTEN, f"remote_dir={url}", "trainer.stop_after=2")
    result = launcher("resume", url, "trainer.stop_after=4")
    assert Path(json.loads(result.out)["dir"]).parent == launcher.cwd / "outputs"
    assert "Continuing from step 4" in launcher("resume", "run").err
    assert_same_run(here, finished[0])
    launcher("resume", url, "output_dir=third")
    assert_same_run(Run(launcher.cwd / "third"), finished[0])


def test_different_runs_never_overwrite_each_other(launcher, finished):
    run, url = finished
    before = content_of(url)
    same = (*TINY, *OFTEN, f"remote_dir={url}")
    message = launcher.refused(*same, "seed=1")
    assert f"Can't continue {url}" in message
    assert "choose a new remote_dir" in message
    launcher.train(*OFTEN, "trainer.stop_after=1")
    assert "holds another run than" in launcher.refused(*same, "output_dir=run")
    assert "holds a single run" in launcher.refused(*same, "-m", "seed=0,1")
    parent = url.rpartition("/")[0]
    assert "holds other files" in launcher.refused(*TINY, f"remote_dir={parent}")
    launcher("--from", run.dir, "trainer.duration=1steps", "output_dir=new")
    assert content_of(url) == before


def test_eval_and_a_new_run_read_a_url_as_they_read_the_folder(launcher, finished):
    run, url = finished
    for part in ("", "/checkpoints/step-2"):
        assert launcher("eval", f"{url}{part}").out == launcher("eval", f"{run.dir}{part}").out
    tuned = launcher.train(f"weights={url}", "trainer.duration=0steps", into="tuned")
    torch.testing.assert_close(tuned.weights, run.weights, rtol=0, atol=0)
    assert f"weights: {url}" in (tuned.dir / "config.yaml").read_text()
    assert "Not loaded" not in tuned.result.err

    fork = (f"fork_from={url}/checkpoints/step-4", "trainer.stop_after=5")
    launcher.train(*fork, base=("--from", url), into="fork")
    launcher("resume", "fork", XDG_CACHE_HOME=str(launcher.cwd / "another-machine"))
    torch.testing.assert_close(Run(launcher.cwd / "fork").rows(), run.rows(), rtol=0, atol=0)
    assert f"{url}/checkpoints/step-3 does not" in launcher.refused(
        "eval", f"{url}/checkpoints/step-3"
    )


def test_weights_come_from_any_file_and_are_fetched_again_if_it_changes(launcher, url, finished):
    for step in (2, 4):
        file = finished[0].checkpoint(step) / "model.safetensors"
        RemoteFolder(url).upload(str(file), "any.safetensors")
        start = (f"weights={url}/any.safetensors", "trainer.duration=0steps")
        weights = launcher.train(*start, into=f"from-{step}").weights
        torch.testing.assert_close(weights, load_file(file), rtol=0, atol=0)


def test_a_sweep_gives_each_job_its_place_and_resumes_from_there(launcher, url, finished):
    sweep = (*TINY, *OFTEN, "-m", "seed=0,1", f"remote_dir={url}", "output_dir=sweep")
    launcher(*sweep, "trainer.stop_after=3")
    assert_is_copy(url, launcher.cwd / "sweep")
    shutil.rmtree(launcher.cwd / "sweep")
    launcher("resume", url, "output_dir=sweep")
    first, second = (Run(path) for path in sorted(launcher.cwd.glob("sweep/seed-*")))
    assert [launch["step"] for launch in first.record["launches"]] == [0, 3]
    assert_same_run(first, finished[0])
    assert f"remote_dir: {url}/{second.dir.name}" in (second.dir / "config.yaml").read_text()
    assert_is_copy(url, launcher.cwd / "sweep")
    assert "holds a sweep" in launcher.refused(*TINY, f"remote_dir={url}")


def test_a_sweep_comes_back_with_its_new_jobs_and_a_pruned_one_that_went_on(launcher, url):
    sweep = (*TINY, *OFTEN, "-m", f"remote_dir={url}")
    launcher(*sweep, "seed=0", "trainer.stop_after=2", "output_dir=here")
    RunFolder(next(launcher.cwd.glob("here/*/run.json")).parent).write_status("pruned")
    launcher(*sweep, "seed=0,1", "output_dir=there")

    def records(folder):
        return {x.parent.name: x.read_text() for x in launcher.cwd.glob(f"{folder}/*/run.json")}

    launcher("resume", "here")
    assert records("here") == records("there")  # so nothing was trained again


def test_stop_waits_for_the_last_checkpoint_to_arrive(launcher, url):
    settings = ("checkpoint.every=null", f"remote_dir={url}", "output_dir=run")
    launch = launcher.start(*ENDLESS, *settings, UPLOAD_SECONDS="0.5")
    run = Run(launcher.cwd / "run")
    wait_until(lambda: run.step >= 2)
    launcher("stop", "run")
    assert whole_steps(url) == [run.record["step"]]
    assert launch.wait().code == 143


def test_training_goes_on_through_an_outage_which_is_reported(launcher, storage, url):
    launch = launcher.start(*ENDLESS, f"remote_dir={url}", "output_dir=run")
    run = Run(launcher.cwd / "run")
    wait_until(lambda: whole_steps(url))
    storage.go_down()
    wait_until(lambda: "Trying again" in (run.dir / "train.log").read_text(), timeout=300)
    step = run.step
    wait_until(lambda: run.step > step + 20)
    storage.come_back()
    wait_until(lambda: "up to date again" in (run.dir / "train.log").read_text(), timeout=300)
    launch.signal(signal.SIGTERM, whole_group=True)
    assert launch.wait().code == 143
    assert_is_copy(url, run.dir)


def test_a_copy_that_is_incomplete_at_the_end_fails_the_command(launcher, storage, url):
    settings = (*OFTEN, f"remote_dir={url}")
    launcher.train(*settings, "trainer.stop_after=2")
    storage.go_down()
    assert "try again later" in launcher.refused(*TINY, *settings)
    run = launcher.train(*settings, code=1, OUTAGE_SECONDS="0")
    assert "is not up to date" in run.result.err
    assert run.record["status"] == "finished"
    storage.come_back()
    launcher("resume", "run")
    assert_is_copy(url, run.dir)


@only_on_s3
def test_the_server_stops_in_the_middle_of_an_upload(launcher, storage, url):
    large = ("dataset=synthetic", "dataset.num_classes=5000000", "head.sample_rate=0.001")
    settings = (*large, *OFTEN, "checkpoint.keep=1", "checkpoint.every=null")
    base = [text for text in TINY if not text.startswith("dataset.")] + ["dataset.image_size=8"]
    launcher.train(*settings, f"remote_dir={url}", "trainer.stop_after=2", base=base)
    launch = launcher.start("resume", "run")
    wait_until(lambda: any("step-6/head" in name for name in RemoteFolder(url).files()))
    storage.go_down()
    processes = launch.descendants()
    launch.signal(signal.SIGKILL, whole_group=True)
    wait_until(lambda: all_gone(processes))
    shutil.rmtree(launcher.cwd / "run")
    storage.come_back()

    assert whole_steps(url) == [2]
    assert "Continuing from step 2" in launcher("resume", url, "output_dir=run").err
    unbroken = launcher.train(*settings, base=base, into="unbroken")
    assert_same_run(Run(launcher.cwd / "run"), unbroken)
    assert whole_steps(url) == [6]


@only_on_s3
def test_wrong_keys_are_refused_at_the_start(launcher, url):
    result = launcher(*TINY, f"remote_dir={url}", code=2, AWS_SECRET_ACCESS_KEY="also-made-up")
    assert "your credentials" in result.err


def as_it_was(run, step, folder):
    """Make the folder look as it did when the run, with checkpoint.keep=1, had saved this step."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(run.dir, folder, ignore=shutil.ignore_patterns("step-*"))
    shutil.copytree(run.checkpoint(step), folder / "checkpoints" / f"step-{step}")
    if step < run.record["step"]:
        (folder / "model.safetensors").unlink()
        (folder / "run.json").write_text(json.dumps(run.record | {"status": "running"}))
    return folder


def test_the_copy_is_whole_after_each_single_write(tmp_path, url, finished, monkeypatch):
    run, seen = finished[0], []
    with closing(RunUploader(as_it_was(run, 2, tmp_path / "run"), RemoteFolder(url))) as uploader:
        uploader.upload()
    upload, write, remove = RemoteFolder.upload, RemoteFolder.write, RemoteFolder.remove

    def then_check(method):
        def call(*arguments):
            method(*arguments)
            fetched = Run(tmp_path / uuid.uuid4().hex)
            fetch_run(RemoteFolder(url), fetched.dir)
            for step in fetched.saved_steps:
                Checkpoint(fetched.checkpoint(step)).verify()
            has_result = (fetched.dir / "model.safetensors").exists()
            seen.append((fetched.saved_steps, fetched.record["status"], has_result))

        return call

    monkeypatch.setattr("launcher.runs.remote_copy._PARALLEL_FILES", 1)
    monkeypatch.setattr(RemoteFolder, "upload", then_check(upload))
    monkeypatch.setattr(RemoteFolder, "write", then_check(write))
    one_by_one = then_check(lambda folder, name: remove(folder, [name]))
    monkeypatch.setattr(RemoteFolder, "remove", lambda x, names: [one_by_one(x, n) for n in names])
    RunUploader(as_it_was(run, 6, tmp_path / "run"), RemoteFolder(url)).upload()
    stages = [stage for stage, later in zip(seen, [*seen[1:], None], strict=True) if stage != later]
    assert stages == [
        ([2], "running", False),
        ([2], "running", True),
        ([2, 6], "running", True),
        ([2, 6], "finished", True),
        ([6], "finished", True),
    ]


def test_a_checkpoint_that_is_pruned_meanwhile_arrives(tmp_path, url, finished, monkeypatch):
    folder, upload = as_it_was(finished[0], 4, tmp_path / "run"), RemoteFolder.upload

    def prune_first(*arguments):
        shutil.rmtree(folder / "checkpoints/step-4", ignore_errors=True)
        upload(*arguments)

    monkeypatch.setattr(RemoteFolder, "upload", prune_first)
    uploader = RunUploader(folder, RemoteFolder(url))
    uploader.upload()
    # A folder that is being deleted may have only an older checkpoint left.
    shutil.copytree(finished[0].checkpoint(2), folder / "checkpoints/step-2")
    monkeypatch.undo()
    uploader.upload()
    fetch_run(RemoteFolder(url), tmp_path / "fetched")
    Checkpoint(tmp_path / "fetched/checkpoints/step-4").verify()


def test_pruning_a_checkpoint_deletes_its_half_written_files(tmp_path, finished, monkeypatch):
    folder, copy = as_it_was(finished[0], 2, tmp_path / "run"), tmp_path / "copy"
    move = LocalFileSystem.mv

    def fail_in_checkpoints(filesystem, source, target):
        if "/checkpoints/" in target:
            raise OSError("planted")
        move(filesystem, source, target)

    with closing(RunUploader(folder, RemoteFolder(copy.as_uri()))) as uploader:
        monkeypatch.setattr(LocalFileSystem, "mv", fail_in_checkpoints)
        with pytest.raises(RemoteError, match="planted"):
            uploader.upload()
        monkeypatch.undo()
        shutil.rmtree(folder / "checkpoints/step-2")
        shutil.copytree(finished[0].checkpoint(4), folder / "checkpoints/step-4")
        uploader.upload()
    assert os.listdir(copy / "checkpoints") == ["step-4"]


def test_a_launch_that_was_replaced_writes_no_more(tmp_path, url, finished):
    old, new = (
        RunUploader(as_it_was(finished[0], step, tmp_path / str(step)), RemoteFolder(url))
        for step in (2, 4)
    )
    old.upload()
    new.upload()
    before = content_of(url)
    (old.folder / "metrics.jsonl").write_text("")
    with pytest.raises(ConfigError, match="Another launch"):
        old.upload()
    with pytest.raises(ConfigError, match="has got further"):
        RunUploader(as_it_was(finished[0], 2, tmp_path / "late"), RemoteFolder(url)).upload()
    assert content_of(url) == before


def test_credentials_in_the_url_are_written_nowhere(launcher):
    url = f"guarded://ann:s3cr3t-pass@host{launcher.cwd}/copy"
    run = launcher.train(*OFTEN, f"remote_dir={url}", "trainer.stop_after=3")
    shutil.rmtree(run.dir)
    results = [run.result, launcher("resume", url)]
    results.append(launcher("resume", url.replace("-pass", "-typo"), code=2))
    assert "Login refused" in results[-1].err
    assert whole_steps(str(launcher.cwd / "copy")) == [4, 6]
    for path in launcher.cwd.rglob("*"):
        assert "s3cr3t" not in str(path)
        assert path.suffix in (".py", ".pyc") or path.is_dir() or b"s3cr3t" not in path.read_bytes()
    assert not any("s3cr3t" in result.out + result.err for result in results)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["output_dir=s3://bucket/run"], "use remote_dir=s3://bucket/run"),
        (["-m", "seed=0,1", "output_dir=s3://bucket/all"], "use remote_dir=s3://bucket/all"),
        (["remote_dir=https://127.0.0.1/run"], "HTTP can't list or write"),
        (["remote_dir=nothing://run"], "Protocol not known"),
        (["output_dir=run", "remote_dir=run/copy"], "overlaps"),
        (["-m", "seed=0,1", "remote_dir=copies/${seed}"], "it differs between the jobs"),
    ],
)
def test_a_place_that_cannot_work_is_refused(launcher, arguments, message):
    assert message in launcher.refused(*TINY, *arguments)
    assert not (launcher.cwd / "s3:").exists()


@pytest.mark.parametrize("command", ["runs", "export run --out"])
def test_a_url_is_never_taken_for_a_local_path(launcher, command):
    assert "not a URL" in launcher.refused(*command.split(), "s3://bucket/model.safetensors")


@pytest.mark.parametrize(("protocol", "extra"), [("s3", "s3"), ("gs", "gcs")])
def test_a_missing_library_is_named_with_its_extra(monkeypatch, protocol, extra):
    monkeypatch.setattr("launcher.extras.find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=rf'pip install ".\[{extra}\]"') as error:
        RemoteFolder(f"{protocol}://bucket/run").files()
    assert not isinstance(error.value, RemoteError)
