"""The inputs and models of a user's own that the image tasks take, or refuse."""

import onnx
import pytest

CORNERS = ("dataset=line", "dataset._target_=own_data.Corners", "trainer.batch_size=4")
CORNERS += ("trainer.duration=3steps", "trainer.device=cpu", "tracker=none")
IDENTITY = ("model=identity",)


@pytest.mark.parametrize("task", ["recognition", "classification"])
def test_a_dict_as_input_reaches_the_model(launcher, task):
    given = (f"task={task}", *IDENTITY, "+dataset.form=dict_input", "+dataset.holdout=0.5")
    run = launcher.train(*given, base=("-cd", "conf", *CORNERS))
    assert run.record["objective"]["value"] == 1
    launcher("export", "run", "--out", "model.onnx")
    (point,) = onnx.load(launcher.cwd / "model.onnx").graph.input
    assert point.name == "point"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+model.returns=dict"], "the model returned a dict with logits"),
        (["+model.returns=tuple_in_training"], "the model returned a tuple"),
        (["+model.returns=tuple_in_training", "task=classification"], "model returned a tuple"),
        (["+dataset.form=dict"], "needs samples of (input, label), but Corners gave a dict"),
        (["+dataset.form=dict_input", "model=mlp"], "Corners gave a dict as an input"),
        (["+dataset.form=dict_input", "model=linear"], "the model gets as its one argument"),
        (["+dataset.form=dict_input", "+dataset.holdout=0.5", "eval.flip=true"], "eval.flip"),
        (["dataset._target_=own_data.Module", "model=convnet"], "For a DataModule"),
        (["dataset._target_=own_data.loader"], "DataLoader is not a data set of samples"),
    ],
)
def test_what_an_image_task_cannot_use_is_explained(launcher, overrides, message):
    run = launcher.train(*IDENTITY, *overrides, base=("-cd", "conf", *CORNERS), code=2)
    assert message in run.result.err
    assert "Traceback" not in run.result.err
