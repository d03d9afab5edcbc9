import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from rich.cells import cell_len

from launcher.results.rows import RunRow, find_rows, read_row
from launcher.results.table import csv_text, print_table
from launcher.runs.folder import RunFolder
from tests.command import TINY, Run, wait_until
from tests.results.folders import composed, words


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_runs_are_ranked_and_unfinished_ones_come_last(write_run, command):
    write_run("low", 0.5, "optimizer.lr=0.1")
    write_run("high", 0.75, "optimizer.lr=0.2")
    write_run("tie", 0.75, "optimizer.lr=0.3")
    write_run("pruned", 0.9, "optimizer.lr=0.4", status="pruned", step=4)
    write_run("failed", None, "optimizer.lr=0.5", status="failed", error="KeyError:\n  'planted'")
    out = command("runs", write_run.root)
    assert words(out)[1:7] == [
        ["run", "#", "score", "status", "step", "optimizer.lr"],
        ["high", "1", "0.7500", "finished", "10", "0.2"],
        ["tie", "1", "0.7500", "finished", "10", "0.3"],
        ["low", "3", "0.5000", "finished", "10", "0.1"],
        ["pruned", "-", "(0.9000)", "pruned", "4", "0.4"],
        ["failed", "-", "(nan)", "failed", "10", "0.5"],
    ]
    assert "failed: KeyError: 'planted'" in out


def test_each_objective_has_its_own_ranking(write_run, command):
    for name, score in (("a", 3.0), ("b", -1.0), ("c", 0.0)):
        write_run(f"errors/{name}", score, objective=("val/mse", "min"))
    write_run("accuracies/a", 0.1)
    write_run("accuracies/b", 0.2)
    errors, accuracies = command("runs", write_run.root).split("\n\n")
    assert errors.startswith("Ranked by val/mse, lowest first")
    assert [line[0] for line in words(errors)[2:]] == ["errors/b", "errors/c", "errors/a"]
    assert [line[0] for line in words(accuracies)[2:]] == ["accuracies/b", "accuracies/a"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("", "optimizer=adamw", {"optimizer": ["sgd", "adamw"]}),
        ("optimizer.lr=0.3", "optimizer=adamw optimizer.lr=0.3", {"optimizer": ["sgd", "adamw"]}),
        (
            "optimizer.momentum=0.8",
            "optimizer=adamw",
            {"optimizer": ["sgd", "adamw"], "optimizer.momentum": ["0.8", ""]},
        ),
        (
            "",
            "optimizer=adamw optimizer.lr=0.3",
            {"optimizer": ["sgd", "adamw"], "optimizer.lr": ["0.01", "0.3"]},
        ),
        (
            "optimizer=adam",
            "optimizer=custom optimizer._target_=torch.optim.Adagrad optimizer.lr=0.005",
            {
                "optimizer": ["adam", "torch.optim.Adagrad"],
                "optimizer.lr": ["0.001", "0.005"],
            },
        ),
        ("amp=fp16", "amp=fp32", {"amp": ["fp16", "fp32"]}),
        ("", "tracker=none", {"tracker": ["tensorboard", "none"]}),
        ("model.widths=[4]", "model.widths=[4,8]", {"model.widths": ["[4]", "[4, 8]"]}),
        ("output_dir=/a", "output_dir=/b", {}),
    ],
)
def test_only_settings_that_differ_are_shown(write_run, command, first, second, expected):
    write_run("first", 0.9, *first.split(), config={"sweep": {"parallel": 1}})
    write_run("second", 0.8, *second.split(), config={"cluster": {"partition": "gpu"}})
    rows = table(command("runs", write_run.root, "--csv"))
    keys = list(rows[0])[7:-2]
    assert {key: [row[key] for row in rows] for key in keys} == expected


def test_mean_and_spread_over_seeds(write_run, command):
    scores = {"sgd": [0.9, 0.5, 0.55], "adamw": [0.7, 0.8]}
    for option, values in scores.items():
        for seed, score in enumerate(values):
            labels = {"seed": seed, "name": f"seed {seed}"}
            write_run(f"{option}-{seed}", score, f"optimizer={option}", config=labels)
    write_run("adamw-2", 0.1, "optimizer=adamw", config={"seed": 2}, status="failed")
    write_run("sgd-0-again", 0.9)

    def summary(option):
        return [f"{np.mean(scores[option]):.4f}", "±", f"{np.std(scores[option], ddof=1):.4f}"]

    assert words(command("runs", write_run.root).partition("Over seeds:\n")[2]) == [
        ["val/accuracy", "runs", "optimizer"],
        [*summary("adamw"), "2", "of", "3", "adamw"],
        [*summary("sgd"), "3", "sgd"],
    ]


def test_no_two_columns_of_a_csv_share_a_name(write_run, command):
    for rank in (4, 8):
        write_run(f"{rank}", rank / 10, config={"rank": rank}, metrics={"rank": 7})
    best, _ = table(command("runs", write_run.root, "--csv"))
    assert (best["rank"], best["config.rank"], best["metrics.rank"]) == ("1", "8", "7")


def test_json_is_each_record_plus_its_folder(write_run, command):
    folders = [write_run("deep/down/best", 0.9, extra={"kept": 1}), write_run("a", 0.1)]
    expected = [Run(folder).record | {"dir": str(folder)} for folder in folders]
    assert json.loads(command("runs", write_run.root, "--json")) == expected


def test_a_live_run_is_running_and_a_killed_one_is_interrupted(launcher, command):
    faulty = ("-cd", "conf", "model=faulty", *TINY, "tracker=none")
    launcher.start(*faulty, "output_dir=run", FAULT="hang")
    run = Run(launcher.cwd / "run")
    wait_until(lambda: run.step >= 2 and "step 2/6" in (run.dir / "train.log").read_text())
    assert "running" in words(command("runs", run.dir))[2]

    before = run.snapshot()
    launcher.kill_all()
    wait_until(lambda: read_row(run.dir).record["status"] != "running")
    assert json.loads(command("runs", launcher.cwd, "--json"))[0]["status"] == "interrupted"
    assert run.record["status"] == "running"
    assert run.snapshot() == before
    assert read_row(run.dir).config == RunFolder(run.dir).read_config()


def test_a_copy_without_its_lock_file_is_interrupted(write_run):
    folder = write_run("run", 0.5, status="running")
    assert read_row(folder).record["status"] == "interrupted"
    assert not (folder / ".lock").exists()


@pytest.mark.parametrize(
    "text", ["1e3", "2024-01-01", "${seed}", "a\\b", "two\nseed: 3\n\nlines", "word " * 50, "größe"]
)
def test_text_in_a_config_is_read_as_it_was_written(write_run, text):
    folder = write_run("run", 0.5, config={"name": text})
    assert read_row(folder).config == composed() | {"name": text}


def test_rows_do_not_share_their_configs(write_run):
    first, second = (read_row(write_run(name, 0.5)) for name in "ab")
    first.config["log"]["ranks"].append(1)
    assert second.config["log"]["ranks"] == [0]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("run.json", b""),
        ("run.json", b"\xff\xfe\xff"),
        ("run.json", b"[]"),
        ("run.json", b'{"format": 1}'),
        ("run.json", b'{"format": 99, "status": "finished"}'),
        ("run.json", b'{"format": 1, "status": "finished", "metrics": {"a": "b"}}'),
        ("run.json", b'{"format": 1, "status": "finished", "objective": 3}'),
        ("config.yaml", b""),
        ("config.yaml", b"a: ["),
        ("config.yaml", b"- a"),
        ("config.yaml", b"\xff"),
    ],
)
def test_a_damaged_run_is_named_and_hides_no_other(write_run, command, file, content):
    write_run("good", 0.9, "seed=1")
    write_run("fine", 0.8, "seed=2")
    (write_run("bad", 0.1) / file).write_bytes(content)
    out = command("runs", write_run.root)
    assert words(out)[1][-2:] == ["step", "seed"]
    assert [line[0] for line in words(out)[2:5]] == ["good", "fine", "bad"]
    assert f"bad: {file} can't be read" in out
    assert len(json.loads(command("runs", write_run.root, "--json"))) == 3


def test_linked_runs_are_found_once(write_run, tmp_path):
    run = write_run("run", 0.5)
    (picks := tmp_path / "picks").mkdir()
    for name, target in (("a", run), ("b", run), ("loop", picks), ("gone", tmp_path / "gone")):
        (picks / name).symlink_to(target)
    assert [row.dir for row in find_rows(picks)] == [picks / "a"]


def test_jobs_without_a_folder_are_listed(write_run, capsys):
    failed = {"status": "failed", "error": "Killed by SIGKILL."}
    rows = [
        RunRow(write_run.root / "dead", failed, composed("seed=1")),
        RunRow(write_run.root / "later", {"status": "pending", "error": None}, composed("seed=2")),
    ]
    for listed in (rows, [*rows, read_row(write_run("done", 0.5))]):
        print_table(listed)
        out = capsys.readouterr().out
        assert ["later", "-", "pending", "2"] in words(out)
        assert "dead: Killed by SIGKILL." in out
    lines = table(csv_text(listed))
    assert [(line["rank"], line["status"], line["value"]) for line in lines] == [
        ("1", "finished", "0.5"),
        ("", "failed", ""),
        ("", "pending", ""),
    ]


def test_names_stay_text(write_run, command):
    write_run("[red]a\x1b[2J", -0.5, config={"name": "=1+1"}, error="@SUM(A1)\x07")
    write_run("b\udcff", -0.7, config={"name": 'x,"y"\r\nz'}, metrics={"-m": -1})
    out = command("runs", write_run.root)
    assert r"[red]a\x1b[2J" in out
    assert r"b\udcff" in out
    assert out.replace("\n", "").isprintable()
    first, second = table(command("runs", write_run.root, "--csv"))
    assert (first["name"], first["error"], first["value"]) == ("'=1+1", r"'@SUM(A1)\x07", "-0.5")
    assert (second["name"], second["'-m"]) == (r'x,"y"\r\nz', "-1")


@pytest.mark.parametrize("width", [30, 44, 80, 120, None])
def test_a_table_fits_the_terminal_and_loses_nothing(write_run, command, monkeypatch, width):
    name, note = "a_long_name_" * 5, "顔" * 300
    first = write_run(name, 0.9, "optimizer.weight_decay=0.125", "seed=17", config={"note": note})
    second = write_run("b", 0.8, "scheduler=linear")
    monkeypatch.delenv("COLUMNS", raising=False)
    if width:
        monkeypatch.setenv("COLUMNS", str(width))
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    listed = command("runs", write_run.root, "--mean-over", "seed")
    compared = command("diff", first, second).partition("\n\n")[2]
    assert name in "".join(listed.split())
    for out in (listed, compared):
        assert max(map(cell_len, out.splitlines())) <= (width or 200)
        assert all(text in "".join(out.split()) for text in (note, "0.125", "linear", "17"))


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("optimizer.lr=1e-3", "a b"),
        ("optimizer.lr=0.001 optimizer=adamw", "b"),
        ("optimizer.lr=0.333333", "x=1"),
        ("optimizer.lr=1,1e-3", "a b d"),
        ("model.widths=[4,8]", "d"),
        ("loss=arcface", "a b x=1 d"),
        ("status=failed", "d"),
        ("status=failed,finished seed=1", "b"),
        ("seed=true", ""),
        ("name=1.10", "a"),
        ("weights=start.pt", "a"),
    ],
)
def test_filters_compare_values(write_run, command, monkeypatch, filters, expected):
    write_run("a", 0.9, "optimizer.lr=0.001", config={"name": "1.10", "weights": "/start.pt"})
    write_run("b", 0.8, "optimizer=adamw", "seed=1", config={"name": "1.1"})
    folder = write_run("x=1", 0.7, f"optimizer.lr={1 / 3}")
    write_run("d", 0.6, "optimizer.lr=1.0", "model.widths=[4,8]", status="failed")
    monkeypatch.chdir("/")
    found = json.loads(command("runs", *filters.split(), write_run.root, folder, "--json"))
    assert [record["dir"].rpartition("/")[2] for record in found] == expected.split()


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("optimizer.lr=", "give a value"),
        ("status=faild", "Did you mean failed?"),
        ("--metric accuracy", "Did you mean val/accuracy?"),
        ("--mean-over sede", "Did you mean seed?"),
        ("--json --mean-over seed", "use --csv"),
    ],
)
def test_a_typo_is_no_empty_answer(write_run, command, arguments, hint):
    assert hint in command("runs", write_run("a", 0.5), *arguments.split(), code=2)


def test_bad_input_is_refused(command, tmp_path):
    assert "name a folder" in command("runs", "seed=1", code=2)
    assert "no folder" in command("runs", tmp_path / "absent", code=2)
    assert "holds no runs" in command("runs", tmp_path, code=2)
    assert "not allowed with" in command("runs", tmp_path, "--json", "--csv", code=2)
    assert "launcher runs --help" in command("runs", code=2)


def test_reading_results_never_imports_torch(write_run, tmp_path):
    a, b = write_run("a", 0.5), write_run("b", 0.6, "optimizer=lamb")
    script = """if True:
        import sys
        from launcher.cli import run_command
        root, a, b = sys.argv[1:]
        commands = ["runs", root], ["diff", a, b], ["report", root, "--out", "page.html"]
        assert [run_command(command) for command in commands] == [0, 0, 0]
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script, write_run.root, a, b], cwd=tmp_path, check=True)
