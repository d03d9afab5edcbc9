"""`eval.max_samples`, which `debug=fast` sets."""

import json
from pathlib import Path

import pytest
import torch

from launcher.config.schema import OPTIONS
from launcher.job.build import build_trainer
from tests.composing import COMPOSER
from tests.domains.recognition.ijb import write_ijb
from tests.training.building import trainer_of
from trainers.domains.images.decode import Preprocessing
from trainers.domains.recognition.verification_sets import TemplateSet, read_target
from trainers.evaluation import Evaluator
from trainers.monitor.values import numbers_in
from trainers.world import World


def evaluator_of(task):
    is_images = task in ("recognition", "classification")
    size = ["dataset.num_classes=20", "dataset.image_size=8"] if is_images else []
    given = [f"task={task}", "debug=fast", "eval.max_samples=8", "trainer.batch_size=4", *size]
    config = COMPOSER.compose([*given, "tracker=none"])
    trainer = build_trainer(config, World(torch.device("cpu")), Path())
    return Evaluator(trainer.task, trainer.loader, trainer.stepper.precision)


@pytest.mark.parametrize("name", sorted(OPTIONS["task"]))
def test_each_task_scores_two_batches(name):
    evaluator, batches = evaluator_of(name), []
    predict = evaluator.task.predict
    evaluator.task.predict = lambda batch: batches.append(batch) or predict(batch)
    scores = numbers_in(evaluator.scores("val"))
    assert len(batches) == 2 + (name == "forecasting")  # which also draws one forecast
    assert evaluator.task.objective[0] in scores
    if name == "classification":
        images, labels = map(torch.cat, zip(*batches, strict=True))
        logits = evaluator.task.inference_model().eval()(images / 127.5 - 1)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        assert scores["val/loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert scores["val/top1"] == (logits.argmax(1) == labels).float().mean()


def test_a_few_faces_stand_for_templates(tmp_path):
    write_ijb(tmp_path, people=4, faces=40)
    whole = TemplateSet(read_target(str(tmp_path), None, Preprocessing((3, 112, 112))))
    part = whole.part(8)
    assert len(part.pairs.images) <= 8
    assert sorted(part.pairs.same) == [False, False, True, True]
    assert whole.headline in part.scores(lambda images: torch.eye(len(images)))


def test_a_task_that_needs_every_output_is_told_the_way_out(own_modules):
    trainer = trainer_of("debug=fast")
    trainer.task.evaluate = lambda split, infer: [][0]
    with pytest.raises(IndexError, match=r"add eval\.max_samples=null"):
        trainer.validate()


def test_a_threshold_from_a_few_samples_is_not_exported(launcher):
    run = launcher.train("eval.max_samples=8", "trainer.duration=1steps", "tracker=none")
    assert "val/threshold" in run.record["metrics"]
    assert "threshold" not in json.loads(launcher("export", "run", "--out", "a.safetensors").out)


def test_a_final_score_is_not_promised_without_validation(own_modules):
    trainer = trainer_of("eval.every=null")
    trainer.task.final_names, trainer.task.evaluate_final = ["late"], lambda infer: {"late": 1}
    assert trainer.known_metrics(["val/late"]) == ["train/loss"]
