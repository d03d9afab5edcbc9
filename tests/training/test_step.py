"""One step of the loop, against plain PyTorch."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from trainers import Task
from trainers.errors import InputError
from trainers.optim.optimizers import OptimizerFactory, Optimizers
from trainers.optim.precision import Precision
from trainers.optim.schedules import Scheduler
from trainers.parallel import Parallel
from trainers.step import Stepper
from trainers.world import World

SCALING = {
    "init_scale": 256.0,
    "max_scale": 2.0**30,
    "dynamic": True,
    "growth_interval": 100,
    "growth_factor": 2.0,
    "backoff_interval": 1,
    "backoff_factor": 0.5,
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Fit(Task):
    def count(self, batch):
        return len(batch[0])

    def forward(self, batch):
        return F.mse_loss(self.model(batch[0]).float(), batch[1])


def network(norm=nn.LayerNorm):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), norm(8), nn.Tanh(), nn.Linear(8, 2))


def batch(size=12):
    generator = torch.Generator().manual_seed(size)
    return torch.randn(size, 4, generator=generator), torch.randn(size, 2, generator=generator)


def stepper(model, amp="fp32", device="cpu", lr=0.1, clip_norm=None, no_decay=(), **settings):
    optimizer = OptimizerFactory(
        partial(torch.optim.SGD, lr=lr, weight_decay=0.1), no_decay=no_decay
    )
    precision = Precision(amp, torch.device(device), **(SCALING | settings))
    return stepper_of(Fit(model, []).to(device), optimizer, precision, clip_norm)


def stepper_of(task, optimizer, precision, clip_norm=None):
    precision.prepare(task.model)
    parallel = Parallel(World(precision.device))
    parallel.apply(task)
    optimizers = Optimizers(task, optimizer, precision.masters)
    scheduler = Scheduler(optimizers, lambda _: optimizer.lr)
    return Stepper(task, parallel, precision, optimizers, scheduler, 0, clip_norm)


def output_dtypes(subject):
    seen = {}
    for name, module in subject.task.model.named_children():
        module.register_forward_hook(lambda _, __, out, name=name: seen.update({name: out.dtype}))
    assert subject.step(0, [batch()]).applied
    return seen


@pytest.mark.parametrize("device", DEVICES)
def test_uneven_micro_batches_with_clipping_equal_one_plain_step(device):
    model, (x, y) = network(), batch()
    expected = copy.deepcopy(model)
    loss = F.mse_loss(expected(x), y)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
    torch.optim.SGD(expected.parameters(), lr=0.3, weight_decay=0.1).step()

    result = stepper(model, device=device, lr=0.3, clip_norm=0.5).step(
        0, [(x[:9], y[:9]), (x[9:], y[9:])]
    )

    assert norm > 0.5
    assert result.means == pytest.approx({"loss": loss.item(), "grad_norm": norm.item()}, rel=1e-5)
    assert_close(model.state_dict(), expected.state_dict(), check_device=False)


def test_no_decay_spares_the_named_parameters():
    plain, spared = network(), network()
    before = copy.deepcopy(plain)
    stepper(plain, lr=1).step(0, [batch()])
    stepper(spared, lr=1, no_decay=["*.bias"]).step(0, [batch()])
    assert_close(spared[0].weight, plain[0].weight)
    assert_close(spared[0].bias, plain[0].bias + 0.1 * before[0].bias)
    with pytest.raises(InputError, match="matches no module or parameter"):
        stepper(network(), no_decay=["*.bais"])


@pytest.mark.parametrize(
    ("glob", "spared"),
    [
        ("layer1", {"layer1.weight", "layer1.bias"}),
        ("model.position_bias", {"position_bias.weight"}),
        ("*bias", {"layer1.bias"}),
    ],
)
def test_no_decay_names_a_module_where_it_fits_no_parameter(glob, spared):
    model = nn.ModuleDict({"layer1": nn.Linear(2, 2), "position_bias": nn.Embedding(2, 2)})
    groups = stepper(model, no_decay=[glob]).optimizers.main.param_groups
    found = {p for group in groups if not group["weight_decay"] for p in group["params"]}
    assert {name for name, p in model.named_parameters() if p in found} == spared


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(("amp", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_precision_computes_in_half_and_tracks_fp32(amp, dtype, level, device):
    exact, subject = network(), stepper(network(), amp, device, level=level)
    stepper(exact).step(0, [batch()])
    assert output_dtypes(subject)["0"] == dtype
    model = subject.task.model
    assert model[0].weight.dtype == (dtype if level == "O2" else torch.float32)
    assert model[1].weight.dtype == torch.float32
    with subject.precision.masters.in_model():
        full = model.state_dict()
    assert_close(full, exact.state_dict(), atol=3e-3, rtol=0, check_device=False)


def test_master_weights_keep_updates_that_half_would_round_away():
    subject = stepper(network(), "bf16", lr=1e-4, level="O2")
    before = subject.precision.masters.of(subject.task.model[0].weight).detach().clone()
    subject.step(0, [batch()])
    after = subject.precision.masters.of(subject.task.model[0].weight)
    assert (after != before).all()
    assert (after.bfloat16() == before.bfloat16()).float().mean() > 0.8


def test_the_loss_scale_saves_gradients_from_underflow():
    def gradient_norm(scale):
        subject = stepper(network(), "fp16", init_scale=scale)
        forward = subject.task.forward
        subject.task.forward = lambda batch: 1e-8 * forward(batch)
        return subject.step(0, [batch()]).means["grad_norm"]

    exact = stepper(network()).step(0, [batch()]).means["grad_norm"]
    assert gradient_norm(1.0) == 0
    assert gradient_norm(2.0**28) == pytest.approx(1e-8 * exact, rel=0.01)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("amp", "factor"), [("fp16", 1e6), ("fp32", torch.inf)])
def test_an_overflow_changes_nothing_but_the_scale(amp, factor, device):
    subject, (x, y) = stepper(network(nn.BatchNorm1d), amp, device), batch()
    before = copy.deepcopy(subject.task.model.state_dict())
    assert not subject.step(0, [(x * factor, y)]).applied
    assert_close(subject.task.model.state_dict(), before, rtol=0, atol=0)
    assert subject.precision.scale == (128 if amp == "fp16" else 1)
    assert subject.step(1, [(x, y)]).applied


def test_a_tasks_own_buffers_and_random_numbers_are_covered_too():
    class Necked(Fit):
        def begin_step(self, batches):
            self.drawn = torch.rand(1)

        def forward(self, batch):
            return self.neck(self.model(batch[0])).square().mean()

    task, (x, y), world = Necked(network(), []), batch(), World(torch.device("cpu"))
    task.neck = nn.BatchNorm1d(2)
    optimizer = OptimizerFactory(partial(torch.optim.SGD, lr=0.1))
    subject = stepper_of(task, optimizer, Precision("fp32", world.device))
    subject.step(5, [(x, y)])
    drawn = task.drawn
    assert not subject.step(5, [(x * torch.inf, y)]).applied
    assert task.drawn == drawn
    assert task.neck.running_mean.isfinite().all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    ("lists", "layer", "dtype"),
    [
        ({"force_fp32": ["3"]}, "3", torch.float32),
        ({"force_fp32": ["3"]}, "0", torch.float16),
        ({"force_fp32": ["linear"]}, "0", torch.float32),
        ({"force_fp32": ["torch.tanh"]}, "2", torch.float32),
        ({"force_fp32": ["[01]"], "force_half": ["tanh"]}, "2", torch.float16),
        ({"force_fp32": ["0"], "force_half": ["1"]}, "1", torch.float16),
        ({"force_fp32": ["0"], "force_half": ["F.batch_norm"]}, "1", torch.float16),
    ],
)
def test_force_lists_set_the_dtype(lists, layer, dtype, level, device):
    subject = stepper(network(nn.BatchNorm1d), "fp16", device, level=level, **lists)
    assert output_dtypes(subject)[layer] == dtype
    assert subject.task.model[1].running_mean.any()
    assert not subject.precision.forced.never_called()


@pytest.mark.parametrize("amp", ["fp16", "fp32"])
@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"force_fp32": ["sofmax"]}, "Did you mean softmax"),
        ({"force_half": ["decoder.*"]}, "matches no module"),
        ({"force_half": ["[01]"], "force_fp32": ["1"]}, "both cover '1'"),
        ({"force_half": ["tanh"], "force_fp32": ["torch.tanh"]}, "both cover"),
    ],
)
def test_wrong_force_lists_are_refused(amp, lists, message):
    with pytest.raises(InputError, match=message):
        stepper(network(), amp, **lists)


def test_o2_keeps_a_norm_that_has_layers_of_its_own_in_fp32():
    class NormAndActivation(nn.BatchNorm1d):
        def __init__(self, width):
            super().__init__(width)
            self.activation = nn.ReLU()

    model = network(NormAndActivation)
    assert stepper(model, "bf16", level="O2").step(0, [batch()]).applied
    assert (model[0].weight.dtype, model[1].weight.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("lists", [{"force_half": ["0"]}, {"force_fp32": ["tanh"]}])
def test_force_lists_that_a_recomputation_would_miss_are_refused(lists):
    model = network()
    model.recomputes_activations = True
    with pytest.raises(InputError, match=r"model\.checkpointing"):
        stepper(model, "bf16", **lists)


def test_an_optimizers_own_zero_grad_is_used():
    class Halving(torch.optim.SGD):
        def zero_grad(self):
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad /= 2

    model, reference, world = network(), network(), World(torch.device("cpu"))
    optimizer = OptimizerFactory(partial(Halving, lr=0.1))
    precision = Precision("fp32", world.device, **SCALING)
    stepper_of(Fit(model, []), optimizer, precision).step(0, [batch()])
    Fit(reference, [])(batch()).backward()
    assert_close(model[0].weight.grad, reference[0].weight.grad / 2)
