import json

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from launcher.config.compose import Composer
from launcher.runs.differences import result_changing
from tests.command import TINY, Run, assert_same_run
from tests.composing import COMPOSER
from tests.training.building import REGRESSION, trainer_of
from trainers import Callback

JITTER = "+callbacks.jitter._target_=hooks.Jitter"


def test_a_callback_logs_changes_weights_stops_and_resumes_on_two_ranks(launcher):
    settings = (JITTER, "+callbacks.jitter.stop_at=7", "trainer.devices=2", "eval.every=3")
    settings += ("objective.name=val/twice", "objective.mode=min", "log.every=1", "trainer.ema=0.5")
    whole = launcher.train(*settings, base=REGRESSION, into="whole")
    launcher.train(*settings, "trainer.stop_after=4", base=REGRESSION)
    launcher("resume", "run")
    assert_same_run(Run(launcher.cwd / "run"), whole)
    assert (whole.record["status"], whole.record["step"]) == ("finished", 7)
    assert whole.series("started") == {0: 1}
    assert whole.series("loss") == pytest.approx(whole.series("train/loss"))
    assert whole.series("val/twice") == {k: 2 * x for k, x in whole.series("val/mse").items()}
    assert [*whole.series("val/twice")] == [0, 3, 6, 7]
    assert [(launcher.cwd / f"run/ended-{rank}").read_text() for rank in (0, 1)] == ["7", "8"]


class Fill(Callback):
    def on_step(self, context):
        context.task.model.weight.data.fill_(5)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_change_of_the_weights_lasts_at_each_level(own_modules, level):
    trainer = trainer_of("amp=bf16", f"amp.level={level}", "optimizer.lr=1e-6")
    trainer.callbacks.named["fill"] = Fill()
    trainer.train_until(1)
    del trainer.callbacks.named["fill"]
    trainer.train_until(2)
    assert trainer.stepper.optimizers.parameters["weight"].item() == pytest.approx(5, abs=1e-3)


def test_ema_equals_torchs_averaged_model(own_modules):
    fragile = ("model._target_=hooks.Fragile", "~model.in_features", "~model.out_features")
    data = "+dataset={_target_:hooks.Planted,size:64,at:3,value:-1}"
    trainer = trainer_of(*fragile, data, "eval.every=null", "trainer.ema=0.8")
    average = get_ema_multi_avg_fn(0.8)
    expected = AveragedModel(trainer.task.model, multi_avg_fn=average, use_buffers=True)
    skipped = 0
    for step in range(1, 13):
        trainer.train_until(step)
        skipped += trainer.progress.failures
        if not trainer.progress.failures:
            expected.update_parameters(trainer.task.model)
    assert skipped
    trained = {name: x.clone() for name, x in trainer.task.model.state_dict().items()}
    with trainer.callbacks.scored_weights():
        for name, value in trainer.task.model.state_dict().items():
            if value.is_floating_point():
                assert torch.equal(value, expected.module.state_dict()[name])
                assert not torch.equal(value, trained[name])
    torch.testing.assert_close(trainer.task.model.state_dict(), trained, rtol=0, atol=0)


def test_the_average_is_what_is_scored_and_saved_also_under_early_stopping(launcher):
    settings = ("trainer.ema=0.7", "eval.every=2", "trainer.patience=2", "objective.mode=max")
    run = launcher.train(*settings, base=REGRESSION)
    assert run.record["metrics"]["train/skipped"] == 0  # logged, though the run ended early
    assert run.record["step"] == 6  # the error falls, so the first score stays the highest
    for weights, step in ((run.dir, 2), (run.checkpoint(6), 6)):
        assert json.loads(launcher("eval", weights).out)["val/mse"] == run.series("val/mse")[step]


def test_a_class_that_is_no_callback_is_refused_and_null_turns_one_off(launcher, own_modules):
    message = launcher.refused(*REGRESSION, "+callbacks.a._target_=torch.nn.ReLU")
    assert "callbacks.a._target_: torch.nn.ReLU must subclass trainers.Callback" in message
    assert "callbacks.a: expected settings with a _target_" in launcher.refused("+callbacks.a.b=1")
    assert trainer_of(JITTER, "callbacks.jitter=null").callbacks.named == {}


def test_debug_fast_and_profile(launcher):
    base = (*(each for each in TINY if "duration" not in each and "every" not in each),)
    run = launcher.train("debug=[fast,profile]", "tracker=none", base=base)
    assert [*run.series("train/loss")] == [*range(1, 11)]
    assert "aten::convolution_backward" in (run.dir / "profile.txt").read_text()
    events = json.loads((run.dir / "profile.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::convolution_backward" for event in events) == 5


def test_debug_overfit_repeats_one_batch(own_modules):
    trainer = trainer_of("debug=overfit")
    first, second = (step[0]["id"] for step in trainer.loader.steps(trainer.task.train_data, 5, 7))
    assert torch.equal(first, second)
    trainer.train_until(200)
    assert trainer.progress.metrics["train/loss"] < 1e-3


def test_debug_anomaly_stops_at_the_backward_call(own_modules):
    fragile = ("model._target_=hooks.Fragile", "~model.in_features", "~model.out_features")
    data = "+dataset={_target_:hooks.Planted,size:8,at:3,value:-1}"
    with torch.autograd.set_detect_anomaly(False):  # which puts it back
        trainer = trainer_of(*fragile, data, "eval.every=null", "debug=anomaly")
        with pytest.raises(RuntimeError, match="returned nan"), pytest.warns(match="forward"):
            trainer.train_until(1)


def test_a_debug_option_lies_over_a_saved_config():
    saved = COMPOSER.compose([])
    config = Composer(saved=saved).compose(["debug=[pdb,anomaly]"])
    assert (config["trainer"]["pdb"], config["trainer"]["detect_anomaly"]) == (True, True)
    assert result_changing(saved, config) == {}
