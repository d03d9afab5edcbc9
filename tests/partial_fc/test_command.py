"""The head as a job builds it from a config."""

import json
import re

import pytest

OPTIMIZERS = """
import torch

class Heavy(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr, momentum=0.5)

class SGD(torch.optim.RMSprop):
    pass
"""


def test_the_c_backend_is_refused_with_the_fix(launcher):
    assert re.search(r"head\.backend.*auto.*torch", launcher.refused("head.backend=c"))


def test_a_run_for_which_auto_took_the_c_backend_resumes_on_torch(launcher):
    run = launcher.train("trainer.stop_after=2", "eval.every=null", "tracker=none")
    record = run.record
    record["provenance"]["auto"]["head.backend"] = "c"
    (run.dir / "run.json").write_text(json.dumps(record))
    assert "head.backend: was c, now torch" in launcher("resume", "run").err
    assert run.record["status"] == "finished"


@pytest.mark.parametrize(
    ("name", "state"), [("Heavy", {"momentum"}), ("SGD", {"exp_avg", "exp_avg_sq", "updates"})]
)
def test_the_rule_and_its_memory_follow_the_optimizers_class_not_its_name(launcher, name, state):
    (launcher.cwd / "mine.py").write_text(OPTIMIZERS)
    own = "optimizer=custom", f"optimizer._target_=mine.{name}"
    run = launcher.train(*own, "trainer.duration=1steps", "eval.every=null", "tracker=none")
    assert run.rows().keys() == {"centers", *state}

    huge = "dataset=synthetic", "dataset.num_classes=1e12", "model.embedding_size=512"
    message = launcher.refused(*own, *huge)
    tables = 1 + len(state - {"updates"})
    needed = float(re.search(r"need ([\d,.]+) GiB", message)[1].replace(",", ""))
    assert needed == pytest.approx(tables * 1e12 * 512 * 4 / 2**30, rel=0.02)


def test_a_fork_needs_as_many_sub_centers(launcher):
    launcher.train("head.sub_centers=2", "trainer.stop_after=1", into="plain")
    forked = launcher.train("fork_from=plain", into="forked", code=2)
    assert re.search(r"centers have shape \(\d+, 2, 8\), but this run needs", forked.result.err)
