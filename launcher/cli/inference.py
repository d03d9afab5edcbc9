"""`launcher eval`, `predict`, `export` and `audit`: their arguments, and starting their job."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.cli.parser import add_config_dir, path_argument, source_argument
from launcher.config.schema import task_schemas
from launcher.config.schema.conditions import metrics_in, refuse_unknown_metrics
from launcher.errors import ConfigError
from launcher.execution.process import run_in_process
from launcher.extras import require_extra
from launcher.inference.config import compose_for_file, compose_for_run, locate_run, values_in
from launcher.inference.model_file import ModelFile
from launcher.inference.request import Request, accepted_keys, has_effect
from launcher.job.job import Job, Outcome
from launcher.results.outcomes import print_errors, print_result
from launcher.runs.code import imported_code
from launcher.runs.folder import RunFolder
from launcher.runs.outputs import check_output, note_output, paths_in
from launcher.runs.sources import resolve_source
from trainers.checkpoint.shards import files_of
from trainers.export.metadata import is_onnx

if TYPE_CHECKING:
    from trainers.world import World

_EXPORT_SUFFIXES = (".onnx", ".safetensors", ".npz")


def define_eval(parser: argparse.ArgumentParser) -> None:
    _add_run(parser, "eval")
    parser.add_argument(
        "--split", choices=("val", "test"), default="val", help="The data to score."
    )
    _add_overrides(parser, "eval")
    parser.set_defaults(handler=_eval)


def _eval(args: argparse.Namespace) -> int:
    return _run_request(args, Request("eval", split=args.split))


def define_predict(parser: argparse.ArgumentParser) -> None:
    _add_run(parser, "predict")
    parser.add_argument("input", type=path_argument, metavar="INPUT", help="A file or a folder.")
    _add_out(parser, (".csv", ".tsv", ".jsonl", ".json", ".npy", ".npz"))
    _add_overrides(parser, "predict")
    parser.set_defaults(handler=_predict)


def _predict(args: argparse.Namespace) -> int:
    if not args.input.exists():
        raise ConfigError(f"predict: {args.input} does not exist.")
    skips = values_in(args.overrides).get("dataset.max_damaged", "0") != "0"
    if skips and args.out.suffix.lower() == ".npy":
        raise ConfigError(
            "dataset.max_damaged: .npy can't say which inputs were skipped. Use .npz."
        )
    return _run_request(args, Request("predict", input=args.input, out=args.out))


def define_export(parser: argparse.ArgumentParser) -> None:
    _add_run(parser, "export")
    text = (
        "A file that ends in .onnx or .safetensors. For a Hugging Face model or a peft adapter, "
        "also a folder, which from_pretrained then reads. A file that ends in .npz gets the "
        "head's class centers, with their names."
    )
    parser.add_argument("--out", type=_export_path, required=True, metavar="PATH", help=text)
    _add_overrides(parser, "export")
    parser.set_defaults(handler=_export)


def _export_path(text: str) -> Path:
    path = path_argument(text)
    if path.suffix.lower() in _EXPORT_SUFFIXES:
        if not path.is_dir():
            return path
    elif not path.is_file() and (text.endswith("/") or not path.suffix[1:].isalpha()):
        return path
    raise argparse.ArgumentTypeError(
        "name a file that ends in .onnx, .safetensors or .npz, or a folder, as in exported/"
    )


def _export(args: argparse.Namespace) -> int:
    if is_onnx(args.out):
        require_extra("--out FILE.onnx", "onnx")
    is_folder = args.out.suffix.lower() not in _EXPORT_SUFFIXES
    return _run_request(args, Request("export", out=args.out, out_is_folder=is_folder))


def define_audit(parser: argparse.ArgumentParser) -> None:
    _add_run(parser, "audit")
    _add_out(parser, (".csv", ".tsv", ".jsonl", ".html"))
    _add_overrides(parser, "audit")
    parser.set_defaults(handler=_audit)


def _audit(args: argparse.Namespace) -> int:
    return _run_request(args, Request("audit", out=args.out))


def _add_run(parser: argparse.ArgumentParser, command: str) -> None:
    files = "or a weights file" if command == "export" else "a weights file, or an ONNX file"
    text = f"A run's folder, one of its checkpoints, a sweep's folder for its best run, {files}."
    parser.add_argument("run", type=source_argument, metavar="RUN", help=text)
    parser.set_defaults(out=None)
    add_config_dir(parser)


def _add_out(parser: argparse.ArgumentParser, suffixes: Sequence[str]) -> None:
    def out_file(text: str) -> Path:
        path = path_argument(text)
        if path.suffix.lower() not in suffixes or path.is_dir():
            raise argparse.ArgumentTypeError(f"name a file that ends in {', '.join(suffixes)}")
        return path

    text = f"The file to write. Its name ends in {', '.join(suffixes)}."
    parser.add_argument("--out", type=out_file, required=True, metavar="FILE", help=text)


def _add_overrides(parser: argparse.ArgumentParser, command: str) -> None:
    text = (
        f"Overrides of your own classes' arguments, or of {', '.join(accepted_keys(command))}. "
        "For a weights file, also describe the task, the model and the data set as for training, "
        "such as model=NAME."
    )
    onnx_keys = dict.fromkeys(
        f"model.{name}" for task in task_schemas().values() for name in task.onnx_settings
    )
    if onnx_keys and command != "export":
        text += f" For an ONNX file, {', '.join(onnx_keys)} say how its inputs are prepared."
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=text)


def _run_request(args: argparse.Namespace, request: Request) -> int:
    request = replace(request, given=frozenset(values_in(args.overrides)))
    path = _run_or_file(resolve_source(args.run), request)
    make_job = _job_for_file if path.is_file() else _job_for_run
    job, inputs = make_job(path, request, args)
    if request.command == "predict":
        inputs = [*inputs, request.input]
    if args.out:
        check_output("--out", args.out, [*inputs, *paths_in(job.config), path])
    for name in metrics_in(job.config["expect"]):
        if not name.startswith(f"{request.split}/"):
            raise ConfigError(
                f"expect: eval --split {request.split} gives only metrics that begin with "
                f"{request.split}/, and not {name}."
            )
    outcome = run_in_process(job)
    if outcome.result is None:
        return print_errors(outcome)
    if args.out:
        note_output(args.out)
    print_result(outcome.result)
    refuse_unknown_metrics(job.config["expect"], outcome.result)
    return print_errors(Outcome.of_metrics(outcome.result, job.config))


def _run_or_file(path: Path, request: Request) -> Path:
    """Return the run that wrote this weights file, unless the overrides describe another model."""
    owner = RunFolder.of_weights(path) if path.is_file() else None
    if owner is None:
        return path
    saved = owner.read_config()
    return path.parent if all(has_effect(key, request, saved) for key in request.given) else path


def _job_for_run(path: Path, request: Request, args: argparse.Namespace) -> tuple[Job, list[Path]]:
    """Return the job, and the paths that `--out` must not replace."""
    folder, checkpoint = locate_run(path)
    config = compose_for_run(request, folder, args.overrides, args.config_dir)
    request = replace(request, checkpoint=checkpoint)
    job = Job(
        config, folder.path, [], action=partial(_run_in_job, request), code=folder.code_for(config)
    )
    return job, [*paths_in(folder.read_config()), folder.path]


def _job_for_file(path: Path, request: Request, args: argparse.Namespace) -> tuple[Job, list[Path]]:
    """Return the job, and the paths that `--out` must not replace."""
    if is_onnx(path) and request.command == "export":
        raise ConfigError(f"export: {path} is exported already. Name a run or a weights file.")
    if request.out_is_folder or request.exports_centers:
        raise ConfigError("--out: a folder or centers come from a run or a checkpoint. Name that.")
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
