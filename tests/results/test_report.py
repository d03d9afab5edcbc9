import base64
import hashlib
import json
from html.parser import HTMLParser

import pytest

from launcher.results import report


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts, self._open = [], [], None
        self.feed(text)
        self.data, self.script = [text for tag, text in self.texts if tag == "script"]
        self.data, self.images = map(json.loads(self.data).get, ("rankings", "images"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._open = tag

    def handle_data(self, text):
        if text.strip():
            self.texts.append((self._open, text))

    def text_in(self, wanted):
        return [text.strip() for tag, text in self.texts if tag == wanted]


@pytest.fixture
def page(write_run, command, tmp_path):
    def build():
        out = tmp_path / "new" / "report.html"
        assert command("report", write_run.root, "--out", out) == f"{out}\n"
        return Page(out.read_text(encoding="utf-8"))

    return build


def test_the_page_holds_the_ranking_the_curves_and_the_swept_keys(write_run, page):
    events = [{"step": 0, "val/accuracy": 0.25}, {"step": 5, "lr": 0.1, "train/loss": None}]
    write_run("worse", 0.5, "optimizer=adamw", "seed=1")
    write_run("better", 0.75, events=[*events, {"step": 10, "val/accuracy": 0.75, "a": 1}])
    write_run("paused", 0.9, status="paused")
    write_run("other", 2.0, objective=("val/mse", "min"))
    built = page()
    assert built.text_in("td")[:5] == ["1", "0.7500", "sgd", "0", "10"]
    accuracy, mse = built.data
    assert (accuracy["swept"], mse["objective"]) == (["optimizer"], "val/mse")
    assert accuracy["curves"] == ["val/accuracy", "train/loss", "lr", "a"]
    assert [run["score"] for run in accuracy["runs"]] == [0.75, 0.5, None]
    curves = accuracy["runs"][0]["curves"]
    assert curves["val/accuracy"] == {"x": [0, 10], "y": [0.25, 0.75]}
    assert curves["train/loss"] == {"x": [5], "y": [None]}


def test_the_page_loads_nothing_and_allows_only_its_own_script(write_run, page):
    write_run("run", 0.5)
    built = page()
    assert not any({"src", "href"} & attributes.keys() for _, attributes in built.elements)
    policy = next(a["content"] for _, a in built.elements if "http-equiv" in a)
    digest = base64.b64encode(hashlib.sha256(built.script.encode()).digest()).decode()
    assert policy.startswith("default-src 'none';")
    assert policy.endswith(f"script-src 'sha256-{digest}'")


def test_names_stay_text(write_run, page):
    markup = '"></script><script>alert(1)</script><img src=x><!--{{7*7}}'
    write_run("plain\udcff", 0.1, objective=(markup, "max"))
    write_run(
        "<img src=y>",
        0.5,
        config={"name": markup, markup: 1},
        objective=(markup, "max"),
        events=[{"step": 1, markup: 2}],
        status=markup,
        error=markup,
    )
    built = page()
    assert "img" not in [tag for tag, _ in built.elements]
    for tag in ("td", "button", "span", "samp"):
        assert markup in built.text_in(tag)
    assert built.data[0]["curves"] == [markup]


def test_a_long_curve_keeps_its_ends_its_spike_and_its_gap(write_run, page):
    losses = [9.0, *[2.0] * 4998, 1.0]
    losses[1234], losses[3000:3200] = 500.0, [None] * 200
    events = [{"step": step, "train/loss": loss} for step, loss in enumerate(losses)]
    write_run("run", 0.5, events=events)
    curve = page().data[0]["runs"][0]["curves"]["train/loss"]
    points = list(zip(curve["x"], curve["y"], curve["high"], strict=True))
    assert len(points) == 300
    assert (points[0], points[-1]) == ((0, 9, 9), (4999, 1, 1))
    assert [x for x, _, high in points if high == 500] == [pytest.approx(1234, abs=10)]
    assert {y for x, y, _ in points if 3020 < x < 3180} == {None}
    assert {y for x, y, _ in points if 3220 < x < 4999} == {2}


def test_all_but_the_best_runs_share_a_budget_of_points(write_run, page, monkeypatch):
    monkeypatch.setattr(report, "_PAGE_POINTS", 1000)
    for name in "abcdefghij":
        write_run(name, 0.5, events=[{"step": step, "val/accuracy": 0.5} for step in range(99)])
    lengths = [len(run["curves"]["val/accuracy"]["x"]) for run in page().data[0]["runs"]]
    assert lengths == [99] * 8 + [50] * 2


def test_damaged_files_leave_the_rest_of_the_page(write_run, page):
    torn = write_run("torn", 0.9)
    (torn / "metrics.jsonl").write_bytes(b'{"\xff": 1}\n[]\n{"step": 1, "a": 2}\n{"step": 2, "a"')
    (write_run("silent", 0.8) / "metrics.jsonl").unlink()
    (write_run("damaged", 0.7) / "run.json").write_text("{")
    curves = [run["curves"] for run in page().data[0]["runs"]]
    assert curves == [{"a": {"x": [1], "y": [2]}}, {}, {}]


def test_every_run_brings_its_worst_pairs_and_shares_their_images(write_run, page):
    pair = {"same": True, "cosine": 0.1, "names": ["a", "b"], "images": ["AAAA", "BBBB"]}
    roc = {"kind": "roc", "set": "lfw", "far": [0.1, 1], "tar": [0.5, 1]}
    plots = {"val/roc": roc, "val/worst_pairs": {"kind": "pairs", "set": "lfw", "pairs": [pair]}}
    damaged = "{", "[]", json.dumps({"val/roc": roc | {"far": [float("nan"), 1]}})
    for place, content in enumerate([*damaged, *[json.dumps(plots)] * 6]):
        (write_run(str(place), -place) / "plots.json").write_text(content)
    built = page()
    shown = [list(run["plots"].get("lfw (val)", ())) for run in built.data[0]["runs"]]
    assert shown == [[]] * 3 + [["roc", "pairs"]] * 6
    assert built.images == ["AAAA", "BBBB"]


def test_a_bad_destination_is_refused(write_run, command):
    run = write_run("run", 0.5)
    assert "--out" in command("report", run, code=2)
    assert "ending in .html" in command("report", run, "--out", run / "run.json", code=2)
    (run.parent / "file").touch()
    assert "can't write" in command("report", run, "--out", run.parent / "file/a.html", code=2)
