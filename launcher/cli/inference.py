"""What `eval`, `predict`, `export` and `audit` share: their arguments, and starting the job."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.cli.parser import add_config_dir, path_argument
from launcher.config.schema.conditions import metrics_in, refuse_unknown_metrics
from launcher.errors import ConfigError
from launcher.execution.launch import report
from launcher.execution.process import run_in_process
from launcher.extras import require_extra
from launcher.inference.file_config import compose_for_file
from launcher.inference.model_file import ModelFile
from launcher.inference.request import Request
from launcher.inference.run_config import compose_for_run, has_effect, locate, open_keys, values_in
from launcher.job.job import Job, Outcome
from launcher.runs.code import imported_code
from launcher.runs.folder import RunFolder
from launcher.runs.outputs import check_output, note_output, paths_in
from trainers.checkpoint.shards import files_of
from trainers.export.metadata import is_onnx

if TYPE_CHECKING:
    from trainers.world import World


def add_run(parser: argparse.ArgumentParser, command: str) -> None:
    files = "a weights file" if command == "export" else "a weights file, or an ONNX file"
    text = f"A run's folder, one of its checkpoints, {'or ' * (command == 'export')}{files}."
    parser.add_argument("run", type=path_argument, metavar="RUN", help=text)
    parser.set_defaults(out=None)
    add_config_dir(parser)


def add_out(parser: argparse.ArgumentParser, suffixes: Sequence[str]) -> None:
    def out_file(text: str) -> Path:
        if (path := path_argument(text)).suffix.lower() not in suffixes or path.is_dir():
            raise argparse.ArgumentTypeError(f"name a file that ends in {', '.join(suffixes)}")
        return path

    text = f"The file to write. Its name ends in {', '.join(suffixes)}."
    parser.add_argument("--out", type=out_file, required=True, metavar="FILE", help=text)


def add_overrides(parser: argparse.ArgumentParser, command: str) -> None:
    text = (
        f"Overrides of your own classes' arguments, or of {', '.join(open_keys(command))}. "
        "For a weights file, also describe the task, the model and the data set as for training, "
        "such as model=iresnet50."
    )
    if command != "export":
        text += " For an ONNX file, model.mean, model.std and model.bgr say how pixels are scaled."
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=text)


def run(args: argparse.Namespace, request: Request) -> int:
    request = replace(request, given=frozenset(values_in(args.overrides)))
    path = _run_in_place_of(args.run, request)
    job, read = (_job_for_file if path.is_file() else _job_for_run)(path, request, args)
    if args.out:
        inputs = [request.input] * (request.command == "predict")
        check_output("--out", args.out, [*read, *paths_in(job.config), path, *inputs])
    for name in metrics_in(job.config["expect"]):
        if not name.startswith(f"{request.split}/"):
            raise ConfigError(
                f"expect: eval --split {request.split} gives only metrics that begin with "
                f"{request.split}/, and not {name}."
            )
    outcome = run_in_process(job)
    if outcome.result is None:
        return report(outcome) if outcome.error else outcome.exit_code
    if args.out:
        note_output(args.out)
    print(json.dumps(outcome.result))
    refuse_unknown_metrics(job.config["expect"], outcome.result)
    return report(Outcome.of_metrics(outcome.result, job.config))


def _run_in_place_of(path: Path, request: Request) -> Path:
    """A run's own weights file stands for the run, unless the overrides describe another."""
    if not (path.is_file() and (owner := RunFolder.of_weights(path))):
        return path
    saved = owner.read_config()
    return path.parent if all(has_effect(key, request, saved) for key in request.given) else path


def _job_for_run(path: Path, request: Request, args: argparse.Namespace) -> tuple[Job, list[Path]]:
    folder, checkpoint = locate(path)
    config = compose_for_run(request, folder, args.overrides, args.config_dir)
    request = replace(request, checkpoint=checkpoint)
    job = Job(
        config, folder.path, [], action=partial(_run_in_job, request), code=folder.code_for(config)
    )
    return job, [*paths_in(folder.read_config()), folder.path]


def _job_for_file(path: Path, request: Request, args: argparse.Namespace) -> tuple[Job, list[Path]]:
    if is_onnx(path) and request.command == "export":
        raise ConfigError(f"export: {path} is exported already. Name a run or a weights file.")
    if is_onnx(path):
        require_extra("An ONNX file", "onnx")
    request = replace(request, file=path)
    config = compose_for_file(request, ModelFile.read(path), args.overrides, args.config_dir)
    job = Job(
        config,
        path.parent,
        [],
        action=partial(_run_in_job, request),
        code=imported_code([config], {}),
    )
    return job, files_of(path)


def _run_in_job(request: Request, job: Job, world: "World") -> Outcome:
    from launcher.inference.commands import run_inference  # imports torch

    return run_inference(job, request, world)
