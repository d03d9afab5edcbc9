"""Our numbers against those of NeMo, Paddle, Graphcore's BERT, insightface and scikit-learn."""

from functools import partial

import numpy as np
import pytest
import torch

from trainers.domains.recognition.scores import Roc, fold_accuracies, squared_distances
from trainers.duration import Timeline
from trainers.optim import schedules
from trainers.optim.lamb import Lamb
from trainers.optim.novograd import NovoGrad
from trainers.optim.precision import LossScale

NEMO = {
    "CosineAnnealing": schedules.Cosine,
    "WarmupAnnealing": schedules.Linear,
    "PolynomialDecayAnnealing": schedules.Polynomial,
    "PolynomialHoldDecayAnnealing": schedules.Polynomial,
    "SquareAnnealing": partial(schedules.Polynomial, power=2),
    "WarmupHoldPolicy": schedules.Constant,
    "InverseSquareRootAnnealing": schedules.InverseSqrt,
    "NoamAnnealing": schedules.Noam,
}


@pytest.mark.reference("schedules", "nemo")
def test_schedules_agree_with_nemo(case):
    given = case["params"]
    if "quirk" in case or case["scheduler"] not in NEMO:
        pytest.skip("a shape that no scheduler option has")
    if case["scheduler"] == "SquareAnnealing" and given["min_lr"]:
        pytest.skip("clips at min_lr, where polynomial decays to it")
    settings = {key: given[key] for key in ("min_lr", "power", "d_model") if key in given}
    for key in ("warmup", "hold"):
        ratio = given.get(f"{key}_ratio")
        settings[key] = f"{100 * ratio:g}%" if ratio else given.get(f"{key}_steps", 0)
    schedule = NEMO[case["scheduler"]](
        timeline=Timeline(1, 1, given["max_steps"]), start_step=case["first_step"], **settings
    )
    rates = [schedule(step, given["lr"]) for step in range(len(case["lr"]))]
    assert rates == pytest.approx(case["lr"], rel=1e-9, abs=1e-12)


@pytest.mark.reference("schedules", "plsc")
def test_piecewise_agrees_with_plsc_after_warmup(case):
    given, unit = case["params"], case["params"]["train_unit"]
    batch, warmup = given["batch_size"] * given["world_size"], given["warmup_num"]
    schedule = schedules.Piecewise(
        timeline=Timeline.of(f"{given['train_num']}{unit}", given["num_samples"], batch),
        warmup=f"{warmup}{unit}",
        # PLSC counts boundaries from the end of warm-up.
        boundaries=[f"{warmup + boundary}{unit}" for boundary in given["decay_boundaries"]],
        gamma=given["lr_decay"],
        reference_batch=512,
    )
    first = case["resolved"]["warmup_steps"]
    rates = [schedule(step, given["lr"]) for step in range(first, len(case["lr"]))]
    assert rates == pytest.approx(case["lr"][first:], rel=1e-9)


def test_exponential_agrees_with_torch():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    reference = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.5)
    schedule = schedules.Exponential(timeline=Timeline(1, 4, 20), gamma=0.5, every="1epochs")
    for step in range(20):
        assert schedule(step, 0.3) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


def test_noam_without_a_model_size_peaks_at_the_optimizers_rate():
    schedule = schedules.Noam(timeline=Timeline(1, 1, 40), warmup=9, d_model=None)
    assert max(schedule(step, 0.3) for step in range(40)) == pytest.approx(0.3)


@pytest.mark.reference("optimizers", "novograd", "lamb")
def test_optimizers_agree_with_their_originals(case):
    as_tensor = partial(torch.tensor, dtype=torch.float64)
    weights = {t["name"]: as_tensor(t["initial"], requires_grad=True) for t in case["tensors"]}
    no_decay = [t["name"] for t in case["tensors"] if not t.get("uses_weight_decay", True)]
    build = partial(Lamb if case["name"].startswith("lamb") else NovoGrad, **case["params"])
    decaying = [weight for name, weight in weights.items() if name not in no_decay]
    spared = [weights[name] for name in no_decay]
    optimizer = build([{"params": decaying}, {"params": spared, "weight_decay": 0.0}])
    for step in range(5):
        for tensor in case["tensors"]:
            weights[tensor["name"]].grad = as_tensor(tensor["grads"][step])
        optimizer.step()
        expected = {t["name"]: as_tensor(t["after_step"][step]) for t in case["tensors"]}
        torch.testing.assert_close(weights, expected, rtol=0, atol=case["atol"])


@pytest.mark.reference("loss_scale", "paddle", "max_loss_scaling")
def test_the_loss_scale_agrees_with_paddle(case):
    given = case["params"]
    new_scale = partial(
        LossScale,
        init_scale=given["init_loss_scaling"],
        max_scale=given.get("max_loss_scaling", 2**24),
        dynamic=given.get("use_dynamic_loss_scaling", True),
        growth_interval=given["incr_every_n_steps"],
        growth_factor=given["incr_ratio"],
        backoff_interval=given["decr_every_n_nan_or_inf"],
        backoff_factor=given["decr_ratio"],
    )
    scale, values = new_scale(), []
    for finite in case["finite"]:
        scale.update(finite)
        values.append(scale.value)
        state, scale = scale.state_dict(), new_scale()
        scale.load_state_dict(state)
    columns = (f"scale_after_{kind}" for kind in ("capped", "static", "eager"))
    assert values == next(case[column] for column in columns if column in case)


@pytest.mark.reference("verification", "pairs", "scores")
def test_verification_agrees_with_insightface(case):
    expected = case["expected"]
    if "embeddings" in case:
        embeddings = np.array(case["embeddings"]) + np.array(case.get("embeddings_flipped", 0))
        distances, same = (
            squared_distances(embeddings[::2], embeddings[1::2]),
            np.array(case["same"]),
        )
        assert fold_accuracies(distances, same) == pytest.approx(expected["fold_accuracy"])
    else:
        distances = -np.array(case["genuine"] + case["impostor"])
        same = np.arange(len(distances)) < len(case["genuine"])
    roc = Roc.of(-distances, same)
    assert roc.area() == pytest.approx(expected["roc_auc"])
    for point in expected["tar_at_far"]:
        assert roc.tar_at(point["far"]) == pytest.approx(point["tar"])


def test_tied_scores_count_half_in_the_area():
    generator = np.random.default_rng(0)
    scores, same = generator.integers(5, size=200).astype(float), generator.random(200) < 0.3
    wins = np.sign(scores[same, None] - scores[~same]) / 2 + 0.5
    assert Roc.of(scores, same).area() == pytest.approx(wins.mean())
