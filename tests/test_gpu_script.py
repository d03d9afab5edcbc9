"""`make gpu`, at tiny sizes on the CPU."""

import json
import subprocess

import pytest

from benchmarks import gpu


def rows(file):
    return [line.strip("| ").split(" | ") for line in file.read_text().splitlines()[4:]]


def test_each_result_is_written_as_it_comes_and_a_failure_stops_nothing(tmp_path, monkeypatch):
    table, call = tmp_path / "gpu.md", gpu.call_isolated

    def crash_in_the_first(function, name, size, timeout):
        if name == "doctor":
            return call("os:_exit", 3, timeout=timeout)
        assert [row[2] for row in rows(table)] == ["failed"]
        return call(function, name, size, timeout=600)

    monkeypatch.setattr(gpu, "call_isolated", crash_in_the_first)
    assert gpu.main(["--tiny", "--only", "doctor", "120m", f"--out={table}"]) == 1
    assert [(row[0], row[2]) for row in rows(table)] == [("doctor", "failed"), ("120m", "ok")]

    assert gpu.main(["--tiny", "--minutes=0", f"--out={table}"]) == 1
    assert [(row[0], row[2]) for row in rows(table)] == [(name, "not run") for name in gpu.STAGES]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "found"),
    [("fp32", "Accuracy 0."), ("head", "times as fast"), ("loop", "against"), ("save", "Ratios: ")],
)
def test_a_benchmark_gives_its_figure(name, found, launcher, monkeypatch):
    def from_the_server(module, *arguments):
        return subprocess.CompletedProcess(module, 0, launcher(*arguments).out, "")

    monkeypatch.setattr(gpu, "_python", from_the_server)
    status, text = gpu.run_stage(name, "tiny")
    assert status in ("ok", "missed")
    assert found in text


def test_the_faults_of_the_doctor_and_the_tests_are_named(monkeypatch):
    def answer(module, *arguments):
        check = {"name": "head triton", "status": "warning", "detail": "It crashed."}
        out = json.dumps({"checks": [check]})
        if module == "pytest":
            assert any(argument.endswith("test_cuda.py") for argument in arguments)
            out = "F.\nFAILED tests/a.py::test_b\n1 failed, 1 passed\n"
        return subprocess.CompletedProcess(module, 1, out, "")

    monkeypatch.setattr(gpu, "_python", answer)
    assert gpu.run_stage("doctor", "tiny") == ("failed", "head triton: It crashed.")
    expected = ("failed", "1 failed, 1 passed; FAILED tests/a.py::test_b")
    assert gpu.run_stage("tests", "tiny") == expected
