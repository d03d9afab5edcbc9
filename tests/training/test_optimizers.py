"""Groups, several optimizers, torch's schedulers and freezing, against plain torch loops."""

import copy
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, Muon, lr_scheduler
from torch.testing import assert_close

from launcher.job.build import build_stepper
from launcher.job.optimizers import build_optimizer, build_scheduler
from tests.composing import COMPOSER
from trainers import PartialFC, Task
from trainers.duration import Timeline
from trainers.errors import InputError
from trainers.optim.precision import Precision
from trainers.partial_fc.dense import DenseHead
from trainers.progress import Objective
from trainers.world import World

STEPS = 12
WORLD = World(torch.device("cpu"))
SCHEDULERS = "torch.optim.lr_scheduler"
OUTPUT = "+optimizer.groups.out={params:out,lr:0.03}"


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(7, 4)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))
        self.out = nn.Linear(8, 7)

    def forward(self, tokens):
        return self.out(self.body(self.embed(tokens)))


class Fit(Task):
    def forward(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])


class Splitting(SGD):
    """Makes its own groups, from what `model.parameters()` gives."""

    def __init__(self, params, lr):
        params = list(params)
        matrices, others = ([p for p in params if (p.ndim > 1) == big] for big in (True, False))
        super().__init__([{"params": others, "lr": lr / 4}, {"params": matrices, "lr": lr}])


class Flattening(SGD):
    def __init__(self, params, lr):
        params = [p for x in params for p in (x["params"] if isinstance(x, dict) else [x])]
        super().__init__(params, lr)


def halving(step):
    return 0.5 ** (step // 5)


def batch(step):
    return tuple(torch.randint(7, (2, 10), generator=torch.Generator().manual_seed(step)))


def stepper(*overrides, task=None):
    has_schedule = any(override.startswith("scheduler=") for override in overrides)
    constant = () if has_schedule else ("scheduler=constant", "scheduler.warmup=0")
    config = COMPOSER.compose([*constant, *overrides])
    task, precision = task or Fit(Network(), []), Precision("fp32", WORLD.device)
    optimizer, timeline = build_optimizer(config), Timeline(10, 3, STEPS)
    objective = Objective("val/top1", "max")
    scheduler = partial(build_scheduler, config, task, timeline, objective)
    return build_stepper(config, task, WORLD, precision, optimizer, scheduler)


def assert_trains_alike(subject, model, optimizers, after_step=lambda step: None):
    for step in range(STEPS):
        subject.step(step, [batch(step)])
        Fit(model, [])(batch(step)).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        after_step(step)
    assert_close(subject.task.model.state_dict(), model.state_dict(), rtol=1e-6, atol=1e-7)


def custom(name, **arguments):
    added = (f"+scheduler.{key}={value}" for key, value in arguments.items())
    return ("scheduler=custom", f"scheduler._target_={SCHEDULERS}.{name}", *added)


def test_groups_with_their_own_settings_and_optimizers_equal_a_plain_loop():
    subject = stepper(
        "optimizer.no_decay=[*.bias]",
        "+optimizer.groups.first={params:[body.0.weight],lr:0.2,momentum:0.5,weight_decay:0.1}",
        "+optimizer.groups.body.params=body",
        "+optimizer.groups.body.lr=0.05",
        "+optimizer.groups.table={params:[emb*],_target_:torch.optim.Adam,betas:[0.5,0.9]}",
        "scheduler=linear",
        "scheduler.warmup=0",
    )
    model = Network()
    groups = [
        {"params": [model.body[0].weight], "lr": 0.2, "momentum": 0.5, "weight_decay": 0.1},
        {"params": [model.body[i].weight for i in (1, 3)], "lr": 0.05},
        {"params": [model.body[i].bias for i in (0, 1, 3)], "lr": 0.05, "weight_decay": 0},
        {"params": [model.out.weight]},
        {"params": [model.out.bias], "weight_decay": 0},
    ]
    optimizers = [
        SGD(groups, 0.01, 0.9, weight_decay=5e-4),
        Adam(model.embed.parameters(), 0.01, (0.5, 0.9), fused=True),
    ]
    schedulers = [lr_scheduler.PolynomialLR(each, STEPS) for each in optimizers]
    assert_trains_alike(subject, model, optimizers, lambda _: [s.step() for s in schedulers])
    peaks = {"lr": 0.01, "lr/first": 0.2, "lr/body": 0.05, "lr/table": 0.01}
    assert subject.optimizers.logged_rates() == pytest.approx(
        {name: lr / STEPS for name, lr in peaks.items()}
    )


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest():
    subject = stepper("optimizer=muon", "optimizer.adamw.lr=0.002", OUTPUT, *custom("OneCycleLR"))
    model = Network()
    hidden = [model.body[0].weight, model.body[3].weight]
    rest = [model.embed.weight, *(p for p in model.body.parameters() if p.ndim == 1)]
    groups = [{"params": rest}, {"params": model.out.parameters()}]
    optimizers = [
        Muon(hidden, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        AdamW(groups, betas=(0.9, 0.95), fused=True),
    ]
    peaks = zip(optimizers, (1e-3, [0.002, 0.03]), strict=True)
    schedulers = [lr_scheduler.OneCycleLR(each, peak, STEPS) for each, peak in peaks]
    assert_trains_alike(subject, model, optimizers, lambda _: [s.step() for s in schedulers])
    assert subject.optimizers.logged_rates().keys() == {"lr", "lr/adamw", "lr/out"}


def test_an_optimizer_may_make_its_own_groups():
    subject = stepper("optimizer=custom", f"optimizer._target_={__name__}.Splitting")
    model = Network()
    assert_trains_alike(subject, model, [Splitting(model.parameters(), 1e-3)])
    assert subject.optimizers.logged_rates() == {"lr": 1e-3, "lr/group0": 1e-3 / 4}


def test_sparse_embeddings_are_clipped_and_trained_by_their_own_optimizer():
    task, model = Fit(Network(), []), Network()
    task.model.embed.sparse = True
    group = "+optimizer.groups.table={params:embed,_target_:torch.optim.SGD,lr:0.5}"
    subject = stepper("trainer.clip_norm=0.01", "trainer.freeze=[body,out]", group, task=task)
    subject.step(0, [batch(0)])
    Fit(model.eval(), [])(batch(0)).backward()
    assert nn.utils.clip_grad_norm_(model.embed.weight, 0.01) > 0.01
    assert_close(task.model.embed.weight, model.embed.weight - 0.5 * model.embed.weight.grad)


def warm_up_then_cosine(optimizer):
    rise = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)
    fall = lr_scheduler.CosineAnnealingLR(optimizer, 9, 0.001)
    return lr_scheduler.SequentialLR(optimizer, [rise, fall], [3])


PHASES = (
    f'[{{_target_:{SCHEDULERS}.LinearLR,start_factor:0.1,total_iters:"25%"}},'
    f'{{_target_:{SCHEDULERS}.CosineAnnealingLR,T_max:"75%",eta_min:0.001}}]'
)


@pytest.mark.parametrize(
    ("overrides", "build", "interval"),
    [
        (custom("OneCycleLR"), lambda x: lr_scheduler.OneCycleLR(x, [0.01, 0.03], STEPS), 1),
        (custom("CosineAnnealingLR"), lambda x: lr_scheduler.CosineAnnealingLR(x, STEPS), 1),
        (custom("SequentialLR", schedulers=PHASES, milestones="[1epochs]"), warm_up_then_cosine, 1),
        (
            custom("LambdaLR", lr_lambda=f"{{_target_:{__name__}.halving,_partial_:true}}"),
            lambda x: lr_scheduler.LambdaLR(x, halving),
            1,
        ),
        (
            (*custom("StepLR", step_size="2epochs"), "scheduler.interval=1epochs"),
            lambda x: lr_scheduler.StepLR(x, 2),
            3,
        ),
    ],
)
def test_torchs_schedulers_equal_a_plain_loop(overrides, build, interval):
    model = Network()
    rest = [*model.embed.parameters(), *model.body.parameters()]
    groups = [{"params": rest}, {"params": model.out.parameters(), "lr": 0.03}]
    optimizer = SGD(groups, 0.01, 0.9, weight_decay=5e-4)
    scheduler, subject = build(optimizer), stepper(OUTPUT, *overrides)

    def after_step(step):
        assert list(subject.optimizers.logged_rates().values()) == scheduler.get_last_lr()
        if (step + 1) % interval == 0:
            scheduler.step()

    assert_trains_alike(subject, model, [optimizer], after_step)


@pytest.mark.parametrize(("monitor", "mode"), [("null", "max"), ("val/loss", "min")])
def test_a_plateau_is_one_of_the_objective_or_of_the_named_score(monitor, mode):
    subject = stepper(*custom("ReduceLROnPlateau", patience=1), f"scheduler.monitor={monitor}")
    model, scores = Network(), [3, 4, 4, 5, 6, 2, 1, 1, 0, 7, 7, 7]
    optimizer = SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, mode, patience=1)

    def after_step(step):
        values = {"val/top1": scores[step], "val/loss": scores[step] + 1}
        subject.scheduler.scores.append(values[subject.scheduler.monitor])
        scheduler.step(scores[step] + (mode == "min"))

    assert_trains_alike(subject, model, [optimizer], after_step)
    assert subject.optimizers.logged_rates()["lr"] < 0.01
    with pytest.raises(InputError, match="no validation score val/"):
        subject.scheduler.check_monitor({"val/top5": 1})


def test_a_plateau_takes_the_mode_that_is_given():
    subject = stepper(*custom("ReduceLROnPlateau", mode="min"), "scheduler.monitor=val/ppl")
    assert subject.scheduler.state_dict()["of"]["optimizer"]["mode"] == "min"


def test_muon_says_which_matrices_it_leaves_to_adamw(caplog):
    with caplog.at_level("INFO", logger="trainers"):
        stepper("optimizer=muon")
    assert "Muon leaves embed.weight, out.weight to AdamW" in caplog.text


class Recognize(Task):
    def __init__(self, head):
        super().__init__(Network(), [])
        self.head, head.lr_scale = head, 0.5

    def forward(self, batch):
        return self.head(self.model(batch[0]), batch[1])


@pytest.mark.parametrize("frozen", ["[]", "[model]"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_heads_centers_follow_the_rate_and_the_momentum(sharded, frozen):
    rule = {"sample_rate": 1.0, "backend": "torch", "weight_decay": 5e-4} if sharded else {}
    task = Recognize((PartialFC if sharded else DenseHead)(7, 7, seed=0, **rule))
    plain = Recognize(DenseHead(7, 7, seed=0))
    plain.head.centers.data.copy_(task.head.centers)
    plain.model.requires_grad_(frozen == "[]").train(frozen == "[]")
    subject = stepper(*custom("OneCycleLR", max_lr=0.002), f"trainer.freeze={frozen}", task=task)
    groups = [{"params": plain.model.parameters()}, {"params": [plain.head.centers]}]
    optimizer = SGD(groups, weight_decay=5e-4)
    scheduler = lr_scheduler.OneCycleLR(optimizer, [0.002, 0.001], STEPS)
    for step in range(STEPS):
        subject.step(step, [batch(step)])
        assert [
            subject.optimizers.logged_rates()["lr"],
            subject.optimizers.logged_rates()["lr/head"],
        ] == scheduler.get_last_lr()
        plain(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert_close(task.head.centers, plain.head.centers, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("globs", ["[embed,body]", "[model.embed,body.*]", "[emb*,body.?.*]"])
def test_frozen_layers_keep_their_weights_and_statistics(globs):
    subject, model = stepper(f"trainer.freeze={globs}"), Network()
    subject.task.eval().train()
    before = copy.deepcopy(model.body.eval().state_dict())
    assert_trains_alike(subject, model, [SGD(model.out.parameters(), 0.01, 0.9, weight_decay=5e-4)])
    assert_close(subject.task.model.body.state_dict(), before, rtol=0, atol=0)


def test_a_loss_that_only_frozen_layers_give_is_refused():
    task = Fit(Network(), [])
    task.unused = nn.Linear(1, 1)
    with pytest.raises(InputError, match="depends on no parameter that is trained"):
        stepper("trainer.freeze=model", task=task).step(0, [batch(0)])


def test_a_layer_of_the_task_may_have_the_name_of_one_in_the_model():
    task = Fit(Network(), [])
    task.out = nn.Linear(7, 7)
    task.forward = lambda batch: F.cross_entropy(task.out(task.model(batch[0])), batch[1])
    before = copy.deepcopy(task.state_dict())
    stepper("trainer.freeze=[task.out.bias]", task=task).step(0, [batch(0)])
    same = {name for name, x in task.state_dict().items() if torch.equal(x, before[name])}
    assert {name for name in same if "out" in name} == {"out.bias"}


def test_what_arrives_in_eval_mode_is_trained_in_training_mode():
    def modes(task):
        stepper(task=task)
        return {name for name, module in task.named_modules() if not module.training}

    assert not modes(Fit(Network().eval(), []))
    parts = {"tuned": Network(), "teacher": Network().requires_grad_(False)}
    model = nn.ModuleDict({name: part.eval() for name, part in parts.items()})
    task = Fit(model, [])
    task.judge = nn.Sequential(nn.Linear(1, 1)).eval()
    assert {".".join(name.split(".")[:2]) for name in modes(task)} == {
        "model.teacher",
        "judge",
        "judge.0",
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.freeze=[bodi]"], "trainer.freeze: 'bodi' matches no module or parameter. Did"),
        (["trainer.freeze=[bias]"], "Did you mean '*.bias'?"),
        (["trainer.freeze=[*]"], "no parameter is left to train"),
        (["+optimizer.groups.a.params=[out,stem.*]"], "groups.a.params: 'stem.*' matches no"),
        ([OUTPUT, "+optimizer.groups.b.params=out.bias"], "b.params: this leaves the group empty"),
        (["+optimizer.groups.a.lr=1"], "optimizer.groups.a.params: "),
        ([OUTPUT, "optimizer.groups.out.lr=-1"], "optimizer.groups.out.lr: expected a number"),
        ([OUTPUT, "+optimizer.groups.out.momentun=0"], "no such setting. Did you mean momentum?"),
        ([OUTPUT, "+optimizer.groups.out.momentum=-1"], "groups.out: the optimizer refused"),
        ([OUTPUT, "+optimizer.groups.out._target_=torch.optim.Muon"], "only supports 2D"),
        (["optimizer=muon", "trainer.freeze=body"], "this run trains none"),
        (["optimizer=custom", f"optimizer._target_={__name__}.Splitting", OUTPUT], "its own param"),
        (["optimizer=custom", f"optimizer._target_={__name__}.Flattening", OUTPUT], "its own para"),
        (["optimizer=custom", "optimizer._target_=torch.optim.LBFGS"], "needs a closure"),
        (custom("StepLR")[1:], "Add scheduler=custom"),
        (custom("StepLR"), "scheduler.step_size: "),
        (custom("OneCycleLR", total_steps=5), "the cycle ends after 5 of the run's 12 steps"),
        (custom("OneCycleLR", pct_start=7.0), "refused its settings"),
        ([*custom("OneCycleLR", max_lr=0.1), OUTPUT], "give all groups the same rate"),
        ([*custom("OneCycleLR"), "scheduler.monitor=val/loss"], "follows no score"),
        ([*custom("ReduceLROnPlateau"), "eval.every=null"], "needs validation"),
        ([*custom("ReduceLROnPlateau"), "eval.every=5min"], "give steps or epochs"),
        ([*custom("ReduceLROnPlateau"), "scheduler.interval=2"], "scheduler.interval: "),
        (custom("ReduceLROnPlateau", mode="min"), "val/top1, of which the max is best"),
        ([*custom("ReduceLROnPlateau"), "scheduler.monitor=val/ppl"], "scheduler.mode: the task"),
        (["scheduler.interval=2"], "scheduler.interval: "),
    ],
)
def test_mistakes_are_refused(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        stepper(*overrides)
