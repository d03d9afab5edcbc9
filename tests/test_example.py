import json
import math

from tests.command import Run, assert_same_run
from tests.examples import copy_example, small_gpt


def test_the_example_project_sweeps_pauses_and_resumes(launcher):
    copy_example("denoising", launcher.cwd)
    base = ("--config-dir", "conf", "task=denoising", "trainer.duration=1epochs", "tracker=none")
    launcher("-m", *base, "dataset.noise=0.3,0.5", "trainer.stop_after=20", "output_dir=sweep")
    runs = [Run(path.parent) for path in sorted(launcher.cwd.glob("sweep/*/run.json"))]
    assert [run.record["status"] for run in runs] == ["paused", "paused"]
    launcher("resume", "sweep")
    assert_same_run(runs[1], launcher.train(base=base))
    # Doing nothing would leave the noise's own variance.
    assert runs[0].record["objective"]["value"] < 0.3**2
    scores = json.loads(launcher("eval", runs[0].dir).out)
    assert scores == {"val/mse": runs[0].record["objective"]["value"]}
    noisier = json.loads(launcher("eval", runs[0].dir, "dataset.noise=2").out)
    assert noisier["val/mse"] > scores["val/mse"]


def test_the_gpt_learns_writes_samples_and_proves_its_resume(launcher):
    base = small_gpt(launcher.cwd)
    run = launcher.train("trainer.duration=2560tokens", "optimizer.lr=0.03", base=base)
    assert (run.record["step"], run.record["metrics"]["tokens"]) == (40, 2560)
    assert run.record["objective"]["value"] < math.log(256) / 2
    assert (run.dir / "train.log").read_text().count("sample: The ") == len(run.series("val/loss"))
    assert json.loads(launcher("eval", "run").out) == {"val/loss": run.record["objective"]["value"]}
    launcher("check", "--resume", *base)
