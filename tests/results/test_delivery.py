"""Which pictures a tracker gets, and what happens when it fails or hangs."""

import json
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.command import TINY, all_gone, wait_until
from trainers import Tracker
from trainers.monitor.delivery import Call, Outbox

TRACKERS = """
import json, os, time
from trainers import Tracker
from trainers.monitor import delivery

class Remote(Tracker):
    def note(self, *call):
        if call[0] == os.environ.get("HANG"):
            time.sleep(600)
        if os.environ.get("REFUSE") in call[:3]:
            raise ConnectionError("refused")
        with open(f"{type(self).__name__}.jsonl", "a") as file:
            print(json.dumps(call), file=file)

    def start(self, run):
        self.note("start")

    def log_metrics(self, step, metrics):
        self.note("metrics", step, metrics)

    def log_image(self, step, name, image):
        self.note("image", step, name)

    def close(self, status):
        self.note("close", status)

class Local(Remote):
    is_local = True

delivery._SECONDS_FOR_AN_OUTAGE = delivery._SECONDS_FOR_OTHER_FAILURES = 0
if "HANG" in os.environ:
    delivery._SECONDS_FOR_VALUES = 0.5
"""
OWN = ("-cd", "conf", *TINY, "tracker=[tensorboard,own]")
PLOTS, FACES = {"val/roc", "val/scores"}, {"train/inputs", "val/worst_pairs"}


@pytest.fixture
def calls(launcher):
    """Adds `tracker=own`. Gives the arguments of one kind of call that a tracker has taken."""
    (launcher.cwd / "own_trackers.py").write_text(TRACKERS)
    (group := launcher.cwd / "conf" / "tracker").mkdir()
    (group / "own.yaml").write_text(
        "remote: {_target_: own_trackers.Remote}\nlocal: {_target_: own_trackers.Local}\n"
    )

    def read(kind, tracker="Remote"):
        file = launcher.cwd / f"{tracker}.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [call[1:] for call in map(json.loads, lines) if call[0] == kind]

    return read


def events(calls):
    return [{"step": step} | metrics for step, metrics in calls("metrics")]


@pytest.mark.parametrize(
    ("setting", "local", "remote"),
    [((), FACES, set()), (("log.images=all",), FACES, FACES), (("log.images=none",), set(), set())],
)
def test_pictures_of_the_data_go_where_they_may(launcher, calls, setting, local, remote):
    run = launcher.train(*setting, base=OWN)
    assert {name for _, name in calls("image")} == PLOTS | remote
    assert {name for _, name in calls("image", "Local")} == PLOTS | local
    board = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    assert set(board.Tags()["images"]) == PLOTS | local
    for_the_report = json.loads((run.dir / "plots.json").read_text())
    assert for_the_report.keys() == PLOTS | (local - {"train/inputs"})
    assert events(calls) == run.events
    assert "warning" not in run.result.err


def test_a_picture_that_fails_is_dropped_alone(launcher, calls):
    run = launcher.train("log.images=all", base=OWN, REFUSE="train/inputs")
    for tracker in ("Remote", "Local"):
        assert {name for _, name in calls("image", tracker)} == PLOTS | {"val/worst_pairs"}
        assert calls("close", tracker) == [["finished"]]
        assert f"Not delivered to the tracker {tracker.lower()}: pictures: 1. " in run.result.err
    assert events(calls) == run.events


@pytest.mark.parametrize(("hang", "closes"), [("start", []), ("metrics", [["paused"]])])
def test_a_hang_holds_up_no_step_and_a_resume_sends_what_is_missing(launcher, calls, hang, closes):
    settings = ("~tracker.local", "trainer.stop_after=4", "trainer.devices=2")
    run = launcher.train(*settings, base=OWN, HANG=hang)
    numbers = sum(len(event) - 1 for event in run.events)
    assert f"Not delivered to the tracker remote: numbers: {numbers}" in run.result.err
    assert (run.record["status"], calls("close")) == ("paused", closes)

    launcher("resume", run.dir, "trainer.stop_after=null")
    assert events(calls) == run.events


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, "failed"), (signal.SIGTERM, "interrupted")]
)
def test_a_job_that_gets_a_signal_still_has_a_final_status(launcher, calls, number, status):
    launch = launcher.start(*OWN, "trainer.duration=99999steps", "output_dir=run")
    wait_until(lambda: calls("metrics") or not launch.running)
    processes = launch.descendants()
    launch.signal(number, whole_group=number == signal.SIGTERM)
    launch.wait()
    wait_until(lambda: all_gone(processes))
    assert calls("close") == [[status]]


class Flaky(Tracker):
    """Is down for the calls that `outages` marks, and never takes a negative number."""

    def __init__(self, outages):
        self.outages, self.got = iter(outages), []

    def log_metrics(self, step, metrics):
        if next(self.outages, False) or min(metrics.values()) < 0:
            raise ConnectionError
        self.got += [(step, *item) for item in metrics.items()]


@given(
    st.lists(st.dictionaries(st.sampled_from("abc"), st.integers(-1, 3), min_size=1), max_size=9),
    st.lists(st.booleans(), max_size=40),
)
def test_every_acceptable_number_arrives_once(logged, outages):
    tracker, delivered = Flaky(outages), [0] * 4
    outbox = Outbox("flaky", tracker, None, delivered)
    for step, metrics in enumerate(logged):
        outbox.add(Call("log_metrics", (step, metrics)))
        outbox.send()
    for _ in range(80):
        outbox.send(longest_pause=0)
    values = [(step, *item) for step, metrics in enumerate(logged) for item in metrics.items()]
    assert sorted(tracker.got) == sorted(value for value in values if value[2] >= 0)
    assert delivered[0] == len(tracker.got)
