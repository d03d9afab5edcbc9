"""`launcher doctor`."""

import json
from argparse import Namespace

import pytest
import torch

from launcher.cli import doctor
from launcher.cli import doctor_probes as probes
from trainers.partial_fc import trial
from trainers.partial_fc.backends import Verdict


def statuses(checks):
    return {check["name"]: check["status"] for check in checks}


@pytest.mark.slow
def test_a_sound_machine_passes_every_check(launcher):
    report = json.loads(launcher("doctor", "--json", CUDA_VISIBLE_DEVICES="").out)
    names = "versions,devices,cores,amp=fp32,amp=bf16,amp=fp16,head torch,ranks"
    assert report["ok"]
    assert statuses(report["checks"]) == dict.fromkeys(names.split(","), "ok")


def test_a_crash_fails_its_check_and_the_others_still_run(monkeypatch, capsys):
    call = doctor.call_isolated

    def crash_in_the_first(function, timeout):
        if function.endswith("machine"):
            call("os:_exit", 3, timeout=timeout)
        return [{"name": function, "status": "warning", "detail": "Slow."}]

    monkeypatch.setattr(doctor, "call_isolated", crash_in_the_first)
    assert doctor.run_checks(Namespace(json=False)) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["failed", "warning", "warning"]
    assert "exited with code 3" in lines[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_only_what_auto_would_use_is_a_failure(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(probes, "_TOLERANCES", {"fp32": 0, "bf16": 0})
    found = statuses(probes.machine())
    assert [found[name] for name in ("devices", "amp=fp32", "amp=bf16")] == [
        *("failed", "failed", "warning")
    ]

    def mismatch(device):
        raise trial.Mismatch("the error in loss is 9%")

    monkeypatch.setattr(probes, "_try_head", mismatch)
    monkeypatch.setattr(probes, "_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(probes, "triton_verdict", lambda *_, **__: Verdict("torch", "No.", True))
    assert statuses(probes.head()) == {"head torch": "failed", "head triton": "warning"}
