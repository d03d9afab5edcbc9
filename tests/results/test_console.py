"""What a person reads on a terminal, and what a program reads from a pipe."""

import json
import re

from tests.command import TINY, Run
from tests.terminal import on_terminal


def lines_on_terminal(launcher, *arguments, until):
    """The lines of a command that succeeds, each as it stands after its last redrawing."""
    with on_terminal(launcher.cwd, *arguments) as terminal:
        screen = terminal.read_until(until) + terminal.read_until("\n")
        assert terminal.exit_code() == 0
    return [line.rpartition("\x1b[K")[2] for line in screen.split("\r\n")[:-1]]


def test_a_terminal_gets_short_lines_and_a_comparison_that_spans_a_resume(launcher):
    base = (*TINY, "tracker=none")
    paused = launcher.train("trainer.stop_after=3", base=base)
    assert json.loads(paused.result.out)["metrics"] == paused.record["metrics"]
    lines = lines_on_terminal(launcher, "resume", "run", until="The best was")

    run = Run(launcher.cwd / "run")
    scores = run.series("val/accuracy")
    best = max(scores, key=scores.get)
    assert lines[-1] == (
        f"val/accuracy went from {scores[0]:.4g} at step 0 to {scores[6]:.4g} at step 6. "
        f"The best was {scores[best]:.4g} at step {best}."
    )
    assert not any("{" in line for line in lines)

    held = json.loads((run.dir / "holdout.json").read_text())
    assert (
        f"  held out   {len(held['held_out'])} identities, with {held['samples']} samples" in lines
    )
    assert "  images     8 × 8 pixels, 1 channel" in lines

    (shown,) = (line for line in lines if line.startswith("step 6  "))
    assert shown.startswith(f"step 6  val/accuracy {scores[6]:.4f}  ")
    assert len(shown) < 100
    (logged,) = re.findall("step 6  val/.*", (run.dir / "train.log").read_text())
    names = [name for name in run.record["metrics"] if name.startswith("val/")]
    assert logged.split()[2::2] == names

    lines = lines_on_terminal(launcher, "eval", "run", until=names[-1])
    expected = [[name, f"{run.record['metrics'][name]:.4g}"] for name in names]
    assert [line.split() for line in lines[-len(names) :]] == expected


def test_the_best_of_a_loss_is_its_lowest_and_a_quiet_run_prints_only_json(launcher):
    run = launcher.train("objective.name=train/loss", "eval.every=null", "tracker=none")
    losses = run.series("train/loss")
    best = min(losses, key=losses.get)
    assert run.result.err.endswith(f"The best was {losses[best]:.4g} at step {best}.\n")

    quiet = launcher("resume", "run", "log.level=warning")
    assert (quiet.err, quiet.out) == ("", run.result.out)
