"""Models that use PyTorch's protocols train, resume and load as they do in a plain loop."""

import copy
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.data import default_collate

from launcher import load_model
from tests.command import Run, assert_same_run
from tests.project import layers
from trainers.checkpoint.result import read_result
from trainers.data.loader import Loader
from trainers.world import World

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

STEPS, BATCH = 6, 4
BASE = (
    *("-cd", "conf", "task=regression", "tracker=none", "log.every=1", "eval.every=2"),
    *("task._target_=layers.Fit", "dataset._target_=layers.Rows"),
    *("optimizer=sgd", "optimizer.lr=0.02", "optimizer.momentum=0.5", "optimizer.weight_decay=0"),
    *("scheduler=constant", "scheduler.warmup=0"),
    *(f"trainer.duration={STEPS}steps", f"trainer.batch_size={BATCH}"),
)


def command(names, *more):
    model = ("model._target_=layers.network", "~model.in_features", "~model.out_features")
    return (*BASE, *model, f"+model.layers=[{','.join(names)}]", *more)


def batches(rank, ranks, accumulate=1, data=None):
    world = World(torch.device("cpu"), rank, ranks)
    loader = Loader(world, default_collate, 0, BATCH, accumulate, 0)
    return loader.steps(data or layers.Rows(), 0, STEPS)


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def train_plainly(names, ranks=1, after_step=lambda model: None):
    """A plain loop, with a copy of the model for each rank and DDP's exchanges written out."""
    models = [layers.network(names) for _ in range(ranks)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.02, 0.5) for model in models]
    for step, shares in enumerate(zip(*(batches(r, ranks) for r in range(ranks)), strict=True)):
        for other in models[1:] if step else ():
            saved = {k: x.clone() for k, x in models[0].named_buffers() if "cache" not in k}
            for name, buffer in saved.items():
                other.get_buffer(name).copy_(buffer)
        for model, optimizer, (batch,) in zip(models, optimizers, shares, strict=True):
            optimizer.zero_grad()
            mse(model.train(), batch).backward()
        for copies in zip(*(model.parameters() for model in models), strict=True):
            if gradients := [each.grad.to_dense() for each in copies if each.grad is not None]:
                for each in copies:
                    each.grad = sum(gradients) / ranks
        for optimizer in optimizers:
            optimizer.step()
        after_step(models[0])
    return models[0]


@torch.no_grad()
def score(model):
    return pytest.approx(mse(model.eval(), layers.Rows(13).tensors).item(), rel=1e-4)


def drawn_models():
    """Each layer is in one model for 1 rank and in one for 2, among others that the seed draws."""
    generator = random.Random(22)
    for ranks in (1, 2):
        names = generator.sample(list(layers.LAYERS), len(layers.LAYERS))
        for part in (names[::3], names[1::3], names[2::3]):
            yield pytest.param(part, ranks, id=f"{ranks}-{'-'.join(part)}")


@pytest.mark.parametrize(("names", "ranks"), list(drawn_models()))
def test_training_resume_eval_and_load_model_equal_a_plain_loop(
    launcher, monkeypatch, names, ranks
):
    expected, base = train_plainly(names, ranks), command(names, f"trainer.devices={ranks}")
    whole = launcher.train(base=base, into="whole")
    launcher.train("trainer.stop_after=3", base=base)
    launcher("resume", "run")
    run = Run(launcher.cwd / "run")
    assert_same_run(run, whole)

    state = expected.state_dict()
    assert_close(
        read_result(run.dir / "model.safetensors").state, dict(state), atol=2e-5, rtol=1e-4
    )
    # Any reader of safetensors finds each weight, and a tied one under one of its names.
    weights = {name: x.data_ptr() for name, x in state.items() if name.endswith("weight")}
    assert {weights[name] for name in weights.keys() & run.weights} == set(weights.values())
    assert run.record["metrics"]["val/mse"] == score(expected)
    shutil.rmtree(run.dir / "checkpoints")
    assert json.loads(launcher("eval", "run").out)["val/mse"] == score(expected)
    monkeypatch.chdir(launcher.cwd)
    inputs = layers.Rows(13).tensors[0]
    assert_close(load_model("run")(inputs), expected(inputs), atol=1e-4, rtol=1e-4)


def test_a_model_that_initialises_itself_and_has_its_own_eval_trains_as_in_a_plain_loop(launcher):
    model = layers.Unusual()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.5)
    for (batch,) in batches(0, 1):
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
    base = (*BASE, "model=identity", "model._target_=layers.Unusual")
    launcher.train("trainer.stop_after=3", base=base)
    assert launcher.train(base=base).record["metrics"]["val/mse"] == score(model)


def test_recognition_tries_a_model_without_initialising_it_and_refuses_a_tuple(launcher):
    (launcher.cwd / "nets.py").write_text(
        "from torch import nn\n"
        "from layers import ActNorm\n"
        "def net(): return nn.Sequential(nn.Flatten(), nn.LazyLinear(4), ActNorm())\n"
        "def with_transform(): return net(), None\n"
    )
    base = ("-cd", "conf", "model=identity", "dataset.image_size=8", "trainer.duration=0steps")
    assert "but got a tuple" in launcher.refused(*base, "model._target_=nets.with_transform")
    weights = launcher.train("model._target_=nets.net", base=base).weights
    assert not weights["2.initialised"]
    assert not weights["2.shift"].any()


def test_three_ranks_resume_a_reentrant_checkpoint_bit_for_bit(launcher):
    base = command(
        ["reentrant", "sometimes", "sparse"], "trainer.devices=3", "trainer.accumulate=2"
    )
    launcher.train("trainer.stop_after=3", base=base)
    assert_same_run(launcher.train(base=base), launcher.train(base=base, into="whole"))


def test_the_average_covers_buffers_and_hooks_and_spares_indices_and_masks(launcher):
    names = ["running_mean", "renamed", "merging", "constants", "extra_state", "tied"]
    averaged = layers.network(names)
    del averaged[4]  # torch's own average would spoil its constants
    average = AveragedModel(averaged, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)

    def update(model):
        average.update_parameters(torch.nn.Sequential(*model[:4], *model[5:]))

    last = train_plainly(names, after_step=update)
    expected = copy.deepcopy(average.module).insert(4, last[4])
    expected[5].state = last[5].state
    base = command(names, "trainer.ema=0.7")
    launcher.train("trainer.stop_after=3", base=base)
    run = launcher.train(base=base)
    assert run.record["metrics"]["val/mse"] == score(expected)
    for source in (run.dir, run.checkpoint()):
        assert json.loads(launcher("eval", source).out)["val/mse"] == score(expected)


def test_patience_exports_and_fine_tuning_keep_all_state(launcher):
    names = ["merging", "extra_state", "growing", "constants", "lazy"]
    base = command(names, "amp=bf16", "amp.level=O2", "amp.force_fp32=['4']")
    run = launcher.train("trainer.patience=1", "optimizer.lr=0.005", base=base)
    scores = run.series("val/mse")
    best = min((step for step in scores if step), key=scores.get)
    assert best < run.record["step"]
    assert len(run.weights["3.history"]) == best
    expected = pytest.approx(scores[best], rel=1e-3)
    assert json.loads(launcher("eval", "run").out)["val/mse"] == expected
    launcher("export", "run", "--out", "out.safetensors")
    assert_close(load_file(launcher.cwd / "out.safetensors"), run.weights, atol=1e-6, rtol=0)
    tuned = launcher.train("weights=run", "trainer.duration=0steps", base=base, into="tuned")
    assert tuned.series("val/mse")[0] == expected


@pytest.mark.parametrize("ranks", [1, 2])
def test_weights_fill_lazy_modules_and_buffers_that_begin_as_none(launcher, ranks):
    names = ["lazy", "growing"]
    trained, base = train_plainly(names), command(names, f"trainer.devices={ranks}")
    torch.save(trained.state_dict(), launcher.cwd / "plain.pt")
    first = launcher.train("weights=plain.pt", "trainer.duration=0steps", base=base, into="first")
    assert_close(first.weights, dict(trained.state_dict()), rtol=0, atol=0)
    assert "Not loaded" not in first.result.err

    second = launcher.train("weights=first", "trainer.duration=2steps", base=base, into="second")
    assert second.series("val/mse")[0] == score(trained)
    assert len(second.weights["2.history"]) == STEPS + 2
    assert torch.equal(second.weights["2.history"][:STEPS], trained[2].history)


def test_a_skipped_step_leaves_no_trace_in_buffers_or_extra_state(launcher):
    (launcher.cwd / "spoilt.py").write_text(
        "from layers import Fit\n"
        "class Spoilt(Fit):\n"
        "    calls = 0\n"
        "    def forward(self, batch):\n"
        "        self.calls += 1\n"
        "        factor = float('nan') if self.calls in (1, 4) else 1\n"
        "        return super().forward((batch[0] * factor, batch[1]))\n"
    )
    base = command(["running_mean", "extra_state", "growing"], "task._target_=spoilt.Spoilt")
    run = launcher.train(
        "checkpoint.every=1", "checkpoint.keep=null", "trainer.stop_after=3", base=base
    )
    assert len(read_result(run.checkpoint() / "model.safetensors").state["3.history"]) == 2
    run = launcher.train(
        "checkpoint.every=1", "checkpoint.keep=null", "trainer.stop_after=4", base=base
    )
    assert [*run.series("train/skipped").values()] == [1, 0, 0, 1]
    before, after = (read_result(run.checkpoint(n) / "model.safetensors").state for n in (3, 4))
    assert_close(after, before, atol=0, rtol=0)


def test_a_frozen_norm_and_a_mode_that_a_callback_sets_outlast_validation_and_a_resume(launcher):
    (launcher.cwd / "calming.py").write_text(
        "from trainers import Callback\n"
        "class Calm(Callback):\n"
        "    def on_step(self, context):\n"
        "        if context.step == 1:\n"
        "            context.task.model[2].eval()\n"
    )
    settings = ("trainer.freeze=['1']", "+callbacks.calm._target_=calming.Calm")
    base = command(["batch_norm", "batch_norm", "batch_norm"], *settings)
    launcher.train("trainer.stop_after=3", base=base)
    weights = launcher.train(base=base).weights
    assert [weights[f"{layer}.num_batches_tracked"] for layer in (1, 2, 3)] == [0, 1, STEPS]


def test_a_lazy_module_that_gets_no_input_is_refused(launcher):
    (launcher.cwd / "idle.py").write_text(
        "import torch\n"
        "from layers import Fit\n"
        "class Idle(Fit):\n"
        "    def __init__(self, model, dataset):\n"
        "        super().__init__(model, dataset)\n"
        "        self.spare = torch.nn.LazyLinear(1)\n"
    )
    error = launcher.refused(*command([], "task._target_=idle.Idle"))
    assert "the lazy module spare got no input" in error


def weights_after(loss_of, ranks, accumulate):
    """Train on each step's samples as one batch."""
    model = layers.network([])
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.5)
    for shares in zip(*(batches(r, ranks, accumulate) for r in range(ranks)), strict=True):
        parts = [batch for share in shares for batch in share]
        inputs, targets = (torch.cat(column) for column in zip(*parts, strict=True))
        optimizer.zero_grad()
        loss_of((model(inputs) - targets).square(), targets).backward()
        optimizer.step()
    return dict(model.state_dict())


def test_micro_batches_of_any_type_weigh_by_their_number_of_samples(launcher):
    settings = ("task._target_=own_tasks.OfClips", "trainer.accumulate=3")
    run = launcher.train(base=command([], *settings))
    assert_close(run.weights, weights_after(lambda errors, _: errors.mean(), 1, 3))


@pytest.mark.parametrize(("ranks", "accumulate"), [(1, 1), (2, 2)])
def test_a_micro_batch_a_rank_or_a_step_without_targets_weighs_nothing(launcher, ranks, accumulate):
    counts = [[int((y > 0.7).sum()) for _, y in step] for step in batches(0, ranks, accumulate)]
    assert [0] * accumulate in counts

    def loss_of(errors, targets):
        return errors[targets > 0.7].sum() / max(1, (targets > 0.7).sum())

    settings = (f"trainer.devices={ranks}", f"trainer.accumulate={accumulate}")
    run = launcher.train(base=command([], "task._target_=own_tasks.FewTargets", *settings))
    assert not any(run.series("train/skipped").values())
    assert_close(run.weights, weights_after(loss_of, ranks, accumulate))


def test_torchmetrics_counts_each_sample_once_and_outputs_may_differ_in_length(launcher):
    run = launcher.train(
        *("objective.name=val/local", "objective.mode=max", "trainer.devices=2"),
        base=command(["lazy"], "task._target_=own_tasks.Counting"),
    )
    counts = [
        run.record["metrics"][f"val/{x}"] for x in ("predicted", "joined", "local", "trained")
    ]
    assert counts == [13, 13, 13, 2 * BATCH * STEPS]


def test_a_file_of_another_model_is_described_by_its_own_names(launcher):
    torch.save({"fc.weight": torch.zeros(3, 3)}, launcher.cwd / "other.pt")
    assert "It has fc.weight, and" in launcher.refused(*command([], "weights=other.pt"))
