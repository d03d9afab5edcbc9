"""A job needs no domain but its own."""

import multiprocessing
import os
import sys
from pathlib import Path

from scripts.without_domain import ROOT, copy_without
from tests.command import Run

BRIEF = ("trainer.duration=2steps", "trainer.batch_size=4", "trainer.device=cpu", "tracker=none")
FOREIGN = ("trainers/domains/images/", "trainers/domains/recognition/", "trainers/partial_fc/")


def _import_anew_and_run(tree, cwd, arguments):
    """The fork server has imported our modules and set Hydra up. Only other libraries stay."""
    for name in [*sys.modules]:
        if name.partition(".")[0] in ("launcher", "trainers", "hydra", "omegaconf"):
            del sys.modules[name]
    sys.path.insert(0, str(tree))
    os.chdir(cwd)
    log = os.open("imported.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note_import(event, args):  # the job's own process inherits this
        if event == "exec":
            os.write(log, f"{args[0].co_filename}\n".encode())

    sys.addaudithook(note_import)
    sys.argv = ["launcher", *arguments]
    from launcher.__main__ import main

    main()


def imported_by(tree, cwd, *arguments):
    """Runs the command with the code in `tree`, and gives the files there that it imported."""
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_import_anew_and_run, args=(tree, cwd, arguments))
    process.start()
    process.join(180)
    assert process.exitcode == 0
    files = map(Path, (cwd / "imported.txt").read_text().splitlines())
    return {str(file.relative_to(tree)) for file in files if file.is_relative_to(tree)}


def test_a_text_job_imports_only_the_schemas_of_images_and_the_head(tmp_path):
    job = ("task=text_classification", "dataset.num_samples=40", *BRIEF)
    files = imported_by(ROOT, tmp_path, *job)
    assert "trainers/domains/text/classification.py" in files
    foreign = {file for file in files if file.startswith(FOREIGN)}
    assert {file for file in foreign if not file.endswith(("/schema.py", "/__init__.py"))} == set()


def test_a_job_trains_and_its_export_is_scored_without_the_default_tasks_domains(tmp_path):
    tree = tmp_path / "tree"
    copy_without("images", tree, ("launcher", "trainers", "conf"))
    assert not (tree / "conf/task/recognition.yaml").exists()
    job = (
        "task=forecasting",
        "dataset=synthetic",
        "dataset.num_samples=40",
        "output_dir=run",
        *BRIEF,
    )
    assert "trainers/domains/series/task.py" in imported_by(tree, tmp_path, *job)
    assert Run(tmp_path / "run").record["status"] == "finished"
    imported_by(tree, tmp_path, "export", "run", "--out", "model.safetensors")
    imported_by(tree, tmp_path, "eval", "model.safetensors")
