"""Each form of the table of means, against pandas on the run.json files."""

import io
import itertools
import json
import random
import re

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from tests.results.folders import composed, words

METRICS = ["val/accuracy", "test/accuracy"]
HOSTILE = [
    r"a|b\|c",
    "*x* _y_ `z` ~~s~~ $m$",
    "[link](http://a.b) ![i](c) <b>&amp;",
    r"50% {x} #1 ^ \input{f} \\",
    "--flag",
]


def with_fold(config, fold):
    return {"dataset": config["dataset"] | {"folds": 2, "fold": fold}}


@pytest.fixture
def campaign(write_run):
    """Three rates with three seeds and two folds. The last rate has a failure and a NaN."""
    draw, records = random.Random(0), []
    for lr, seed, fold in itertools.product((0.01, 0.1, 1.0), range(3), range(2)):
        override = f"optimizer.lr={lr}"
        val, test = draw.random(), None if (lr, seed, fold) == (1, 1, 0) else draw.random()
        folder = write_run(
            f"{lr}-{seed}-{fold}",
            val,
            override,
            config={"seed": seed} | with_fold(composed(override), fold),
            metrics={"val/accuracy": val, "test/accuracy": test, "test/loss": 1e-4 * val},
            status="failed" if (lr, seed, fold) == (1, 0, 0) else "finished",
        )
        record = json.loads((folder / "run.json").read_text())
        settings = {"optimizer.lr": lr, "seed": seed, "dataset.fold": fold}
        records.append(settings | record["metrics"] | {"status": record["status"]})
    return pd.DataFrame(records).query("status == 'finished'")


def by_pandas(runs, keys):
    table = runs.groupby(keys)[METRICS].agg(["mean", "std", "count"])
    return table.sort_values(("val/accuracy", "mean"), ascending=False)


def markdown_cells(text):
    """Returns the table's rows as a reader sees them, and fails on any markup in a cell."""
    rows = []
    for token in MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            assert {child.type for child in token.children} <= {"text"}
            rows[-1].append("".join(child.content for child in token.children))
    return rows


def latex_cells(text):
    lines = [line.removesuffix(r"\\") for line in text.splitlines() if line.endswith(r"\\")]
    return [[cell.strip() for cell in re.split(r"(?<!\\)&", line)] for line in lines]


@pytest.mark.parametrize(
    ("over", "keys"),
    [
        ("seed,dataset.fold", ["optimizer.lr"]),
        ("seed", ["dataset.fold", "optimizer.lr"]),
        ("optimizer.lr", ["dataset.fold", "seed"]),
    ],
)
def test_the_csv_has_pandas_numbers(campaign, write_run, command, over, keys):
    found = pd.read_csv(io.StringIO(command("runs", write_run.root, "--mean-over", over, "--csv")))
    expected = by_pandas(campaign, keys)
    assert found[keys].values.tolist() == expected.index.to_frame().values.tolist()
    for metric, field in expected:
        assert list(found[f"{metric} {field}"]) == pytest.approx(
            list(expected[metric, field]), 1e-12, nan_ok=True
        )
    assert (found["finished"].sum(), found["expected"].sum()) == (17, 18)


def test_the_other_forms_have_pandas_numbers_and_show_what_is_missing(campaign, write_run, command):
    expected = [["optimizer.lr", *METRICS, "runs"]]
    for lr, row in by_pandas(campaign, ["optimizer.lr"]).iterrows():
        val, test = (f"{row[name, 'mean']:.4f} ± {row[name, 'std']:.4f}" for name in METRICS)
        expected.append(
            [str(lr), val, *([f"{test} (4 of 6)", "5 of 6"] if lr == 1 else [test, "6"])]
        )
    arguments = ("runs", write_run.root, "--mean-over", "seed", "--mean-over", "dataset.fold")
    assert markdown_cells(command(*arguments, "--markdown")) == expected
    assert latex_cells(command(*arguments, "--latex").replace(r"$\pm$", "±")) == expected
    terminal = command("runs", write_run.root).partition("Over seeds and folds:\n")[2]
    assert words(terminal) == [" ".join([*row[1:], row[0]]).split() for row in expected]


def test_a_chosen_metric_is_shown_for_runs_and_means(campaign, write_run, command):
    arguments = ("runs", write_run.root, "optimizer.lr=0.1", "--metric", "*/loss")
    losses = campaign[campaign["optimizer.lr"] == 0.1]["test/loss"]
    runs, means = command(*arguments).split("\n\n")
    assert [line[3] for line in words(runs)[2:]] == [f"{x:.3e}" for x in sorted(losses)[::-1]]
    assert words(means)[2][3:] == [f"{losses.mean():.3e}", "±", f"{losses.std():.3e}", "6"]
    header = markdown_cells(command(*arguments, "--markdown"))[0]
    assert header[:5] == ["run", "#", "val/accuracy", "test/loss", "status"]


def test_no_mean_hides_a_run_that_failed_or_was_never_run(write_run, command):
    for seed in range(2):
        write_run(f"one-fold-{seed}", 0.5, config={"seed": seed} | with_fold(composed(), 0))
        write_run(f"failed-{seed}", None, "optimizer=adamw", config={"seed": seed}, status="failed")
        write_run(f"nan-{seed}", None, "optimizer=lamb", config={"seed": seed})
    out = command("runs", write_run.root, "--mean-over", "seed,dataset.fold", "--markdown")
    assert {row[-3]: row[-2:] for row in markdown_cells(out)[1:]} == {
        "sgd": ["0.5000 ± 0.0000", "2 of 4"],
        "adamw": ["", "0 of 2"],
        "lamb": ["(0 of 2)", "2"],
    }


def test_no_mean_mixes_runs_that_differ_in_anything_else(write_run, command):
    def own_model(target):
        meta = composed()["_meta_"]
        options = meta["options"] | {"model": "mine"}
        return {"model": {"_target_": target}, "_meta_": meta | {"options": options}}

    write_run("ours", 0.1)
    write_run("first-class", 0.2, config={"seed": 1} | own_model("mine.First"))
    write_run("second-class", 0.3, config={"seed": 2} | own_model("mine.Second"))
    write_run("own-key", 0.4, config={"seed": 3, "temperature": 2})
    out = command("runs", write_run.root, "--mean-over", "seed", "--csv")
    assert list(pd.read_csv(io.StringIO(out))["expected"]) == [1] * 4


def test_text_stays_text(write_run, command):
    for place, text in enumerate([*HOSTILE, "=1+1"]):
        write_run(str(place), -place, config={"a_b & c": text})
    arguments = ("runs", write_run.root, "--mean-over", "seed")
    shown = [row[0] for row in markdown_cells(command(*arguments, "--markdown"))]
    assert shown == ["a_b & c", *HOSTILE, "=1+1"]
    assert list(pd.read_csv(io.StringIO(command(*arguments, "--csv")))["a_b & c"])[-1] == "'=1+1"
    rows = latex_cells(command(*arguments, "--latex"))
    assert rows[2][1] == "$-$1.0000"
    assert [row[0] for row in rows] == [
        r"a\_b \& c",
        r"a\textbar{}b\textbackslash{}\textbar{}c",
        r"{*}x{*} \_y\_ \textasciigrave{}z\textasciigrave{} "
        r"\textasciitilde{}\textasciitilde{}s\textasciitilde{}\textasciitilde{} \$m\$",
        r"{[}link{]}(http://a.b) !{[}i{]}(c) \textless{}b\textgreater{}\&amp;",
        r"50\% \{x\} \#1 \textasciicircum{} \textbackslash{}input\{f\} "
        r"\textbackslash{}\textbackslash{}",
        "-{}-flag",
        "=1+1",
    ]


def test_runs_without_an_objective_show_all_their_metrics(write_run, command):
    for seed in (0, 1):
        file = write_run(str(seed), 0.5, config={"seed": seed}, metrics={"f1": seed}) / "run.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"objective": None}))
    lines = words(command("runs", write_run.root))
    assert (lines[1][2], lines[-1]) == ("f1", ["0.5000", "±", "0.7071", "2"])
