"""Checkpoints that a thread writes while training goes on, and files that are streamed."""

import signal
import threading
import tracemalloc
from types import SimpleNamespace

import psutil
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from launcher.runs import provenance
from tests.command import TINY, Run, all_gone, assert_same_run, wait_until
from tests.fake_cuda import FakeCuda
from trainers.checkpoint import state_file, store
from trainers.checkpoint.snapshot import Snapshot
from trainers.checkpoint.state_file import StateFile
from trainers.checkpoint.store import Checkpoint, CheckpointStore
from trainers.world import World

BAD_DISK = ("model._target_=disks.OnBadDisk", "eval.every=null", "log.every=1")
CPU = World(torch.device("cpu"))
GIB = 2**30


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_goes_on_during_a_write_and_a_kill_then_loses_nothing_whole(launcher, ranks):
    settings = (*BAD_DISK, "checkpoint.every=2", "checkpoint.keep=1", f"trainer.devices={ranks}")
    stuck = {"DISK": "stuck", "DISK_STEP": "4", "DISK_RANK": str(ranks - 1)}
    launch = launcher.start(*TINY, *settings, "output_dir=run", **stuck)
    run = Run(launcher.cwd / "run")
    wait_until(lambda: run.step == 6 or not launch.running)
    assert (run.step, run.saved_steps, run.record["status"]) == (6, [2], "running")
    processes = launch.descendants()
    launch.signal(signal.SIGKILL, whole_group=True)
    wait_until(lambda: all_gone(processes))

    assert "Continuing from step 2" in launcher.train(*settings).result.err
    assert_same_run(run, launcher.train(*settings, into="unbroken"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_write_stops_the_run_with_its_cause_before_the_next_save(launcher, ranks):
    settings = (*BAD_DISK, f"trainer.devices={ranks}", "trainer.duration=100000steps")
    launcher.train(*settings, "trainer.stop_after=29")
    full = {"DISK": "full", "DISK_RANK": str(ranks - 1)}
    run = launcher.train(*settings, "checkpoint.every=30", code=1, **full)
    assert "step-30: No space left on device. Earlier checkpoints are whole" in run.record["error"]
    assert "Connection" not in run.result.err
    assert 30 <= run.step < 60
    assert [path.name for path in (run.dir / "checkpoints").iterdir()] == ["step-29"]


def test_a_paused_run_has_waited_for_all_of_its_checkpoints(launcher):
    run = launcher.train(*BAD_DISK, "checkpoint.every=2", "trainer.stop_after=3", DISK="slow")
    assert (run.record["status"], run.saved_steps) == ("paused", [2, 3])


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_a_failed_run_has_waited_for_the_checkpoint_from_before_its_error(launcher, fault):
    run = launcher.train(*BAD_DISK, "checkpoint.every=2", DISK="slow", FAULT=fault, code=1)
    assert (run.record["status"], run.saved_steps) == ("failed", [2])


def test_a_sweeps_jobs_share_the_spare_memory(launcher):
    sweep = ("-m", "seed=0", "sweep.parallel=3", "checkpoint.every=5", "output_dir=sweep")
    launcher(*TINY, *BAD_DISK, *sweep, DISK="counted")
    assert (launcher.cwd / "processes").read_text() == "3"


@pytest.mark.parametrize(
    ("spare", "copied"), [(GIB, ["large", "small"]), (1000, ["small"]), (0, [])]
)
def test_a_checkpoint_holds_its_own_step_whether_or_not_it_is_copied(
    tmp_path, monkeypatch, spare, copied
):
    state = {"large": torch.zeros(20, 30).T, "small": torch.zeros(3, dtype=torch.bfloat16)}
    checkpoints = CheckpointStore(tmp_path, CPU, keep=None, spare_memory=lambda: spare)
    has_returned, flush = threading.Event(), store.CheckpointWriter.flush
    monkeypatch.setattr(store.CheckpointWriter, "flush", lambda x: has_returned.wait() and flush(x))

    def write(writer):
        for name, tensor in state.items():
            writer.write_tensors(name, {"x": tensor})

    for step in range(3):  # the later ones use the buffers again
        has_returned.clear()
        checkpoints.save(step, write, None, background=True)
        written = {path.stem for path in tmp_path.glob(".step-*/*")}
        expected = {name: tensor.clone() for name, tensor in state.items()}
        for tensor in state.values():
            tensor += 1
        has_returned.set()
        checkpoints.wait()
        assert sorted(state.keys() - written) == copied
        saved = {name: Checkpoint(checkpoints.path(step)).read_tensors(name)["x"] for name in state}
        assert_close(saved, expected, rtol=0, atol=0)


def test_a_gpu_copies_to_pinned_buffers_that_are_used_again(monkeypatch):
    calls = []
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: calls.append(("pin", size)),
        cudaHostUnregister=lambda address: calls.append("unpin"),
    )
    stream = SimpleNamespace(synchronize=lambda: calls.append("wait"))
    with FakeCuda() as gpu, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "cudart", lambda: runtime)
        patch.setattr(torch.cuda, "check_error", lambda _: None)
        patch.setattr(torch.cuda, "current_stream", lambda: stream)
        snapshot = Snapshot(gpu.device, lambda: GIB)
        for rows in (16, 16, 32):
            snapshot.begin()
            tensors = [torch.empty(rows, 4, device=gpu.device).T, torch.tensor(7)]
            copies = snapshot.copy("model", tensors)
            snapshot.complete()
            assert_close(copies, [torch.ones(4, rows), torch.tensor(7)])
            assert gpu.operations[-1] == "copy_"
    assert calls == [("pin", 320), "wait", "wait", "unpin", ("pin", 576), "wait"]


def test_a_streamed_file_has_the_bytes_that_safetensors_writes(monkeypatch):
    monkeypatch.setattr(state_file, "CHUNK_BYTES", 16)
    values = torch.arange(24.0).view(2, 3, 4)
    state = {str(dtype): values.to(dtype) for dtype in state_file._STORABLE_DTYPES}
    state |= {
        "permuted": values.permute(2, 0, 1),
        "expanded": values[0, 0].expand(5, 4),
        "one of a column": values[:1, 0, 1],
        "conjugate": torch.complex(values, values).conj(),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
    }
    plain = {k: torch.empty(x.shape, dtype=x.dtype).copy_(x) for k, x in state.items()}
    expected = safetensors.torch.save(plain, metadata={"format": "pt"})
    assert b"".join(StateFile.of(state).chunks()) == expected


def test_a_file_is_never_held_as_bytes(tmp_path):
    checkpoints, model = CheckpointStore(tmp_path, CPU, keep=None), {"x": torch.ones(2**23)}
    tracemalloc.start()
    checkpoints.save(1, lambda writer: writer.write_model(model, {}), None)
    saving = tracemalloc.get_traced_memory()[1]
    Checkpoint(checkpoints.path(1)).read_model()
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < 0.1 * model["x"].nbytes
    assert loading < 1.1 * model["x"].nbytes


@pytest.mark.parametrize(
    ("processes", "available", "cgroup", "expected"),
    [
        (1, 60, None, 58),  # the 2 GiB that it has had at its peak may be needed again
        (4, 60, None, 11),  # each of four may have a quarter, though the others have yet to start
        (4, 20, None, 3),  # other programs hold most of the memory
        (1, 60, {"max": 16, "current": 15, "cached": 4}, 3),
    ],
)
def test_spare_memory_leaves_room_for_every_rank_at_its_peak(
    tmp_path, monkeypatch, processes, available, cgroup, expected
):
    (tmp_path / "own").write_text("0::/")
    for name, size in (cgroup or {}).items():
        text = f"inactive_file {size * GIB}" if name == "cached" else str(size * GIB)
        (tmp_path / f"memory.{'stat' if name == 'cached' else name}").write_text(text)
    monkeypatch.setattr(provenance, "_CGROUPS", tmp_path)
    monkeypatch.setattr(provenance, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(provenance, "host_memory", lambda: 64 * GIB)
    usage = SimpleNamespace(ru_maxrss=5 * 2**20, rss=3 * GIB, available=available * GIB)
    monkeypatch.setattr(provenance.resource, "getrusage", lambda _: usage)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: usage)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: usage)
    assert provenance.spare_memory(processes) == expected * GIB
