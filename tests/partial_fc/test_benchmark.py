"""The benchmark's contenders do the same work, and its report is right. Nothing is timed."""

import math
import sys

import pytest
import torch

from benchmarks.head import __main__ as command
from benchmarks.head import contenders
from benchmarks.head.measure import Result
from benchmarks.head.report import table_rows
from tests.partial_fc.reference import assert_near, make_batch, margin_loss

CASE = contenders.Case(1024, 8, 1.0, 256, "cpu", "fp32", 256)


def test_the_baseline_computes_the_same_loss_as_the_head(monkeypatch):
    monkeypatch.setattr(contenders, "_with_sgd", lambda case, centers, loss: (centers, loss))
    centers, loss = contenders.baseline(CASE)
    embeddings, labels = make_batch(CASE.batch, CASE.classes, CASE.dimensions)
    assert_near(loss(embeddings, labels), margin_loss(embeddings, centers, labels))


def test_both_floors_compute_the_same_three_products():
    def products(multiply):
        made = []

        def record(left, right, out):
            multiply(left, right, out=out)
            made.append(out.clone())

        torch.manual_seed(0)
        contenders.floor(CASE, record)(*make_batch(CASE.batch, CASE.classes, CASE.dimensions))
        return made

    in_torch, in_numpy = products(torch.mm), products(contenders._multiply_in_numpy)
    assert [each.shape for each in in_numpy] == [(1024, 8), (8, 256), (1024, 256)]
    for ours, theirs in zip(in_numpy, in_torch, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize(
    ("other", "ratios"), [("baseline", "4.00 | 4.00 | "), ("floor", " |  | 0.25")]
)
def test_the_report_compares_contenders_of_one_case(other, ratios):
    results = [Result("ours", CASE, 0.5, 2**21, 2**20), Result(other, CASE, 2, 2**22, math.nan)]
    expected = f"| 1,024 | 8 | 1 | fp32 | ours | 0.5 | {ratios} | 1.00 | 2 | 2.000 | 0.50 |"
    assert table_rows(results).splitlines()[0] == expected


@pytest.mark.parametrize("units", [False, True])
def test_a_cpu_with_bf16_units_also_races_bf16_against_both_baselines(units, monkeypatch):
    monkeypatch.setattr(command, "cpu_has_bf16_units", lambda: units)
    monkeypatch.setattr(sys, "argv", ["head", "--device", "cpu", "--case", "1e6,128,0.1"])
    exact, *halves = command.groups_to_run(command.parse_arguments())
    assert {case.precision for _, case in exact} == {"fp32"}
    assert len(halves) == (1 if units else 0)
    for group in halves:
        times = {("ours", "bf16"): 1, ("baseline", "bf16"): 9, ("baseline", "fp32"): 20}
        results = [Result(n, case, times.get((n, case.precision), 0.5), 1, 1) for n, case in group]
        assert "| bf16 | ours | 1 | 9.00 | 20.00 | 2.00 |" in table_rows(results)
