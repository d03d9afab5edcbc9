"""How `auto` chooses on a GPU. Real processes stand in for the trial, and end in each way."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from trainers import PartialFC
from trainers.partial_fc import backends, trial

CARD, CPU = torch.device("cuda", 0), torch.device("cpu")
WINS, LOSES = "return {'torch': 2, 'triton': 1}", "return {'torch': 1, 'triton': 20}"


@pytest.fixture
def trials(tmp_path, monkeypatch):
    """`trials(body)` sets what a trial does, and `trials()` counts those made so far."""
    (count := tmp_path / "count").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(backends, "_TRIAL", "stand_in:run")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"Card {device.index // 2}")

    def set_or_count(body=None):
        if body:
            note = f"open({str(count)!r}, 'a').write('.')"
            (tmp_path / "stand_in.py").write_text(f"def run(*_):\n {note}\n {body}")
        return len(count.read_text())

    return set_or_count


@pytest.mark.parametrize(
    ("body", "backend", "warning"),
    [
        (WINS, "triton", ""),
        (LOSES, "torch", ""),
        ("raise ValueError('the error in loss is 9%')", "torch", "the error in loss is 9%"),
        ("import os; os.kill(os.getpid(), 9)", "torch", "died"),
    ],
)
def test_triton_must_pass_and_win_and_is_tried_once(trials, caplog, body, backend, warning):
    trials(body)
    assert [backends.cuda_backend(CARD), backends.cuda_backend(CARD), trials()] == [
        backend,
        backend,
        1,
    ]
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [warning in text for text in warnings] == [True, True] * bool(warning)


def test_a_hang_gives_torch_and_a_failure_is_tried_again_a_day_later(trials, tmp_path, monkeypatch):
    trials("import time; time.sleep(600)")
    with monkeypatch.context() as patch:
        patch.setattr(backends, "_TRIAL_SECONDS", 0.2)
        assert "no answer" in backends.triton_verdict(CARD).reason
    trials(WINS)
    assert backends.cuda_backend(CARD) == "torch"
    (file,) = tmp_path.rglob("*.json")
    os.utime(file, (0, file.stat().st_mtime - 25 * 3600))
    assert backends.cuda_backend(CARD) == "triton"


def test_another_card_driver_or_version_is_tried_anew(trials, monkeypatch):
    trials(WINS)
    with ThreadPoolExecutor() as ranks:  # two cards of each of two kinds, at once
        assert set(ranks.map(backends.cuda_backend, [torch.device("cuda", i) for i in range(4)]))
    assert trials() == 2
    monkeypatch.setattr(backends, "driver_version", lambda: "999.1")
    backends.cuda_backend(CARD)
    monkeypatch.setattr(torch, "__version__", "9.0")
    backends.cuda_backend(CARD)
    assert trials(LOSES) == 4
    assert (backends.triton_verdict(CARD, anew=True).backend, backends.cuda_backend(CARD)) == (
        "torch",
    ) * 2


def test_a_damaged_or_unwritable_cache_only_costs_a_trial(trials, tmp_path, monkeypatch):
    trials(WINS)
    backends.cuda_backend(CARD)
    next(tmp_path.rglob("*.json")).write_text('{"back')
    assert backends.cuda_backend(CARD) == "triton"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "count"))
    assert (backends.cuda_backend(CARD), trials()) == ("triton", 3)


def test_a_busy_card_is_no_verdict(trials, monkeypatch):
    def busy(device):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr(torch.cuda, "set_device", busy)
    trials(f"return {trial.try_backend('triton', 'cuda:0')}")
    assert "could not get the card" in backends.triton_verdict(CARD).reason
    trials(WINS)
    assert backends.cuda_backend(CARD) == "triton"


#: A card in exclusive-process mode. The job takes it, asks for a backend, and ends.
EXCLUSIVE_CARD = """
import sys, torch
from trainers.partial_fc import backends

def take(index):
    open("held", "w").close()
    sys.exit(f"The head gets {backends.cuda_backend(torch.device('cuda', index))}.")

torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.cuda.get_device_name, torch.cuda.set_device = lambda device: "Card", take
backends._TRIAL = "stand_in:run"
sys.path.append(".")
"""


def test_a_job_makes_the_trial_before_it_takes_an_exclusive_card(launcher, trials, tmp_path):
    (launcher.cwd / "hydra_plugins" / "card.py").write_text(EXCLUSIVE_CARD)
    trials(f"import os; assert not os.path.exists('held'), 'the card is busy'; {WINS}")
    run = launcher.train("trainer.device=cuda", code=1, XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert "The head gets triton." in run.result.err
    assert trials() == 1


def _agree(rank, file):
    dist.init_process_group("gloo", store=dist.FileStore(file, 2), rank=rank, world_size=2)
    assert backends.agree_on_backend("triton", CPU) == "triton"
    assert backends.agree_on_backend(("triton", "torch")[rank], CPU) == "torch"


def test_one_rank_without_triton_decides_for_all(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(_agree, (str(tmp_path / "s"),), 2, start_method="fork")


@pytest.mark.parametrize(
    "fault",
    [
        lambda head: head.centers[-1].add_(0.01),
        lambda head: head.centers[0].fill_(torch.nan),
        lambda head: head.rows()["momentum"].mul_(0.99),
    ],
)
def test_the_trial_notices_a_faulty_backend(fault, monkeypatch):
    class Faulty(PartialFC):
        def __init__(self, backend, **settings):
            super().__init__(**settings, backend="torch")
            self.fault = fault if backend == "faulty" else id

        def step(self, lr):
            super().step(lr)
            self.fault(self)

    monkeypatch.setattr(trial, "PartialFC", Faulty)
    with pytest.raises(trial.Mismatch):
        trial.compare_with_torch("faulty", CPU)


@pytest.mark.cuda
def test_the_kernels_pass_their_trial_on_this_card():
    verdict = backends.triton_verdict(CARD)
    assert not verdict.failed, verdict.reason
    assert PartialFC(100, 8, device=CARD).backend == verdict.backend
