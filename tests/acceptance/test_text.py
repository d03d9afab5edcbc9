"""These download their models from the Hugging Face Hub."""

import json

import pytest

from trainers.domains.text.data import Glue

#: The rows of the training and dev files, and of the test file where there is one.
GLUE_ROWS = {
    "cola": ("glue/CoLA", 8551, 1043, 1063),
    "mrpc": ("glue/MRPC", 3668, 408, 1725),
    "sst2": ("glue/SST-2", 67349, 872, 1821),
    "stsb": ("glue/STS-B", 5749, 1500, 1379),
    "wnli": ("glue/WNLI", 635, 71, 146),
    "mnli": ("glue_samples/MNLI", 1, 1, 1, 1),
    "qnli": ("glue_samples/QNLI", 1500, 500),
    "qqp": ("glue_samples/QQP", 2000, 500),
}


@pytest.mark.parametrize("name", GLUE_ROWS)
def test_every_glue_layout_loads_all_its_rows(data, name):
    folder, *expected = GLUE_ROWS[name]
    glue = Glue(name, str(data / folder), None, None, 0)
    tests = map(glue.inputs, sorted((data / folder).glob("test*.tsv")))
    assert [len(texts) for texts in (glue.train, glue.val, *tests)] == expected
    assert [len(texts) for texts in glue.more_val.values()] == [1] * (name == "mnli")


def test_mrpc_reaches_its_accuracy_and_writes_a_submission(launcher, data):
    folder = data / "glue/MRPC"
    run = launcher.train(f"dataset.path={folder}", base=["experiment=glue_mrpc"], timeout=3600)
    print(run.series("val/accuracy"), run.series("val/f1"))
    assert run.record["metrics"]["val/accuracy"] >= 0.82
    launcher("predict", "run", folder / "test.tsv", "--out", "MRPC.tsv", timeout=1800)
    header, *rows = (x.split("\t") for x in (launcher.cwd / "MRPC.tsv").read_text().splitlines())
    assert header == ["index", "prediction"]
    assert [index for index, _ in rows] == [str(number) for number in range(1725)]
    assert {label for _, label in rows} == {"0", "1"}


def test_squad_scores_a_trained_model_as_it_is(launcher, data):
    run = launcher.train(
        f"dataset.path={data}/squad/train-sample-v1.1.json",
        f"dataset.val_path={data}/squad/dev-sample-v1.1.json",
        base=["experiment=squad", "trainer.duration=0steps"],
        timeout=1800,
    )
    print(run.record["metrics"])
    assert run.record["metrics"]["val/f1"] >= 0.80


def test_wikitext_lowers_the_validation_loss(launcher, data):
    path = data / "text/wikitext2_valid_raw.txt"
    run = launcher.train(f"dataset.path={path}", base=["experiment=wikitext"], timeout=1800)
    print(run.series("val/loss"))
    first, *_, last = run.series("val/loss").values()
    assert last < first - 2
    assert json.loads(launcher("eval", "run").out)["val/loss"] == pytest.approx(last)
