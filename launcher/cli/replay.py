"""`launcher replay`: take one step of a run again, and show what went wrong in it."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from launcher.cli.parser import add_config_dir, path_argument
from launcher.config.tree import Tree, map_text
from launcher.errors import ConfigError
from launcher.execution.process import run_in_process
from launcher.job.job import Job
from launcher.results.outcomes import print_errors
from launcher.runs.differences import describe, result_changing
from launcher.runs.folder import RunFolder
from launcher.runs.sources import resolve_source
from launcher.secrets import redact
from launcher.source import Source


def define_replay(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=path_argument, metavar="RUN", help="A run's folder.")
    text = "The step to take again, numbered as in the run's log."
    parser.add_argument("--step", type=int, required=True, metavar="N", help=text)
    parser.add_argument("--json", action="store_true", help="Print the findings as JSON.")
    text = "Overrides that a resume would take, such as trainer.device=cpu or code=current."
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=text)
    add_config_dir(parser)
    parser.set_defaults(handler=_replay)


def _replay(args: argparse.Namespace) -> int:
    folder = RunFolder.existing(resolve_source(args.run))
    timeline = folder.read_record()["timeline"]
    if args.step < 1 or (args.step > timeline["total_steps"] and not timeline.get("total_tokens")):
        raise ConfigError(f"--step: this run has the steps 1 to {timeline['total_steps']}.")
    saved: Tree = folder.read_config() | {"tracker": {}}
    saved.pop("cluster", None)
    saved["trainer"] |= {"nodes": 1, "rendezvous": None}
    saved["log"]["ranks"] = [0]
    config = Source(args.config_dir).composer(saved=saved).compose(args.overrides, complete=False)
    stored = folder.comparable_config(config)
    if changes := result_changing(stored, config, timeline["global_batch"]):
        raise ConfigError(f"replay: with these changes it is another step:\n{describe(changes)}")
    job = Job(config, folder.path, [], replay=args.step, code=folder.code_for(config))
    outcome = run_in_process(job)
    found = outcome.result
    if found is None:
        return print_errors(outcome)
    strict = json.loads(json.dumps(found), parse_constant=str)  # JSON has no NaN
    print(json.dumps(map_text(strict, redact)) if args.json else redact("\n".join(_lines(found))))
    return 0


def _lines(found: dict[str, Any]) -> Iterator[str]:
    means = ", ".join(f"{name} {x:.6g}" for name, x in found.items() if isinstance(x, float))
    yield f"Step {found['step']}: {means}."
    yield f"Samples: {', '.join(map(str, found['samples']))}"
    if origin := found["not_finite"]:
        yield f"First not finite: the {origin['in']} of {origin['module']} ({origin['class']})."
    else:
        yield "The step was skipped." if found["skipped"] else "The loss and gradients are finite."
    for suspect in found["suspects"]:
        yield f"It begins with sample {suspect['sample']}:"
        yield from (f"  {key}: {value}" for key, value in suspect["values"].items())
