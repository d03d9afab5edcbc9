"""Under `trainer.strategy=fsdp`, a run has the numbers that it has under DDP."""

import json

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.command import TINY, Run, assert_same_run
from tests.examples import small_gpt
from tests.lora import lora_project
from tests.project import layers
from tests.training.test_plain_pytorch import BASE, command, score, train_plainly
from trainers.checkpoint.result import read_result

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

FSDP = "trainer.strategy=fsdp"
NET = (*BASE, "model=identity", "model._target_=sharding.Net", "trainer.devices=2")
ADAMW = (
    *(x for x in NET if not x.startswith("optimizer")),
    "optimizer=adamw",
    "optimizer.eps=1e-3",
)


def assert_alike(actual, expected, tolerance=1e-4):
    """Every logged number and every weight, within rounding."""

    def numbers(run):
        return {
            (event["step"], name): value
            for event in run.events
            for name, value in event.items()
            if isinstance(value, float) and not name.startswith(("time/", "wall"))
            if not name.endswith("_per_second")
        }

    assert numbers(actual) == pytest.approx(numbers(expected), rel=tolerance, abs=tolerance)
    assert_close(actual.weights, expected.weights, rtol=tolerance, atol=tolerance)


def compare(launcher, *settings, tolerance=1e-4, resume=True):
    """Train under DDP, under FSDP, and under FSDP with a pause."""
    expected = launcher.train(base=settings, into="ddp")
    run = launcher.train(FSDP, base=settings, into="fsdp")
    assert_alike(run, expected, tolerance)
    if resume:
        launcher.train(FSDP, "trainer.stop_after=3", base=settings)
        resumed = launcher.train(FSDP, base=settings)
        assert_same_run(resumed, run)
        assert "starts anew" not in resumed.result.err
    return run


def test_four_ranks_that_skip_other_blocks_and_experts_train_as_under_ddp(launcher):
    settings = ("trainer.devices=4", "trainer.accumulate=2", "+model.skip=0.3", "trainer.ema=0.7")
    settings += ("trainer.clip_norm=0.5", "optimizer.weight_decay=0.5", "trainer.duration=4steps")
    settings += ("+optimizer.groups={rim:{params:[first,last],lr:0.05}}",)
    run = compare(launcher, *ADAMW, *settings, resume=False)
    assert max(run.series("train/grad_norm").values()) > 0.5
    assert "FSDP keeps model.blocks." in run.result.err


def test_a_task_and_a_callback_may_use_the_model_as_they_like(launcher):
    settings = ("task._target_=sharding.Unruly", "+callbacks.a._target_=sharding.Meddles")
    compare(launcher, *NET, *settings, "trainer.duration=2steps", resume=False)


def test_layers_of_every_kind_train_and_resume_as_in_a_plain_loop(launcher):
    names = list(layers.LAYERS)
    expected = train_plainly(names, ranks=2)
    base = command(names, "trainer.devices=2", FSDP, "trainer.shard=['?','1?']")
    launcher.train("trainer.stop_after=3", base=base)
    run = launcher.train(base=base)
    state = read_result(run.dir / "model.safetensors").state
    assert_close(state, dict(expected.state_dict()), atol=2e-5, rtol=1e-4)
    assert run.record["metrics"]["val/mse"] == score(expected)
    assert json.loads(launcher("eval", run.checkpoint()).out)["val/mse"] == score(expected)


def test_a_checkpoint_resumes_under_either_strategy_on_any_number_of_ranks(launcher):
    plain = [x for x in command(["tied", "tied"]) if not x.startswith("optimizer")]
    base = (*plain, "optimizer=novograd", "trainer.ema=0.7", "trainer.batch_size=2")
    expected = launcher.train("trainer.accumulate=6", base=base, into="whole")
    launches = [("fsdp", 2), ("fsdp", 3), ("ddp", 1), ("fsdp", 2)]
    for number, (strategy, ranks) in enumerate(launches, start=1):
        run = launcher.train(
            *(f"trainer.strategy={strategy}", f"trainer.devices={ranks}"),
            *(f"trainer.accumulate={6 // ranks}", f"trainer.stop_after={number % 4 or 'null'}"),
            base=base,
        )
    assert_alike(run, expected)

    def sizes(file):
        return sum(x.numel() for x in load_file(run.checkpoint() / file).values() if x.ndim)

    assert sizes("state.safetensors") == 0
    assert 0 < sizes("shard-1.safetensors") <= sizes("shard-0.safetensors")


def test_fp16_with_master_weights_unfreezing_and_the_best_weights(launcher):
    settings = (
        "amp=fp16",
        "amp.level=O2",
        "amp.init_scale=65536",
        "trainer.freeze=[blocks.1,last]",
    )
    settings += ("+callbacks.a._target_=sharding.Unfreezes", "trainer.patience=9", "eval.every=1")
    settings += ("objective.mode=max", "trainer.activation_checkpointing=[blocks]")
    run = compare(launcher, *ADAMW, *settings, tolerance=5e-3)
    assert 0 < sum(run.series("train/skipped").values()) < 5
    assert "Keeping the best weights" in run.result.err


def test_a_partial_fc_head_under_lamb_and_weights_from_the_run(launcher):
    settings = (
        *TINY,
        "trainer.devices=2",
        "optimizer=lamb",
        "optimizer.eps=1e-3",
        "head.sample_rate=0.5",
    )
    run = compare(launcher, *settings, "trainer.duration=3steps", resume=False, tolerance=1e-3)
    assert_close(run.rows(), Run(launcher.cwd / "ddp").rows(), atol=1e-3, rtol=1e-3)
    tuned = launcher.train(FSDP, "weights=fsdp", "trainer.duration=0steps", base=settings)
    assert_close(tuned.weights, run.weights, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("project", "tolerance"), [(small_gpt, 1e-2), (lora_project, 1e-3)])
def test_the_examples_need_only_the_one_override(launcher, project, tolerance):
    settings = (*project(launcher.cwd), "trainer.duration=2steps", "eval.every=2", "log.every=1")
    if project is lora_project:  # the other example has such a callback of its own
        settings += ("+callbacks.a._target_=sharding.Generates",)
    compare(launcher, *settings, "trainer.devices=2", tolerance=tolerance, resume=False)


def test_replay_names_the_parameter_whose_gradient_is_not_finite(launcher):
    (launcher.cwd / "kinked.py").write_text(
        "import torch\n"
        "class Root(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) + (self.bias - self.bias.detach()).sqrt()\n"
        "def net(): return torch.nn.Sequential(Root(4, 4), Root(4, 1))\n"
    )
    run = launcher.train(FSDP, "model._target_=kinked.net", base=NET, code=1)
    assert "gradients are not finite" in run.result.err
    found = json.loads(launcher("replay", "run", "--step", "1", "--json").out)["not_finite"]
    assert found == {"module": "model.1", "class": "Root", "in": "bias's gradient"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("optimizer._target_=sharding.Whitening", "Whitening needs whole tensors"),
        ("optimizer._target_=sharding.OwnRows", "it gave other weights"),
        ("model._target_=sharding.sharded_by_hand", "Leave out fully_shard"),
        ("model._target_=sharding.sharded_by_hand trainer.devices=1", "Leave out fully_shard"),
        ("trainer.shard=[block.*] trainer.devices=1", "trainer.shard: 'block.*' matches no"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(launcher, settings, message):
    assert message in launcher.refused(*NET, FSDP, *settings.split())
