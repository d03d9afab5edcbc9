"""The sweep of a user's Hydra program, under `hydra/sweeper=launcher`."""

import copy
import os
import re
import shlex
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from launcher import secrets
from launcher.config.built_in import option_defaults, root_defaults
from launcher.config.freeze import hydra_config_of
from launcher.config.program import freeze_program, hide_secrets, pickled
from launcher.config.schema.conditions import no_such_metric
from launcher.config.tree import META, PROGRAM, Tree, assign, escape, leaves, select, show, to_tree
from launcher.config.validate import SchemaCheck
from launcher.errors import ConfigError
from launcher.job.program import Launch, function_name
from launcher.runs.code import Code, own_module
from launcher.runs.differences import describe, differences, settings_hash
from launcher.runs.folder import Record, RunFolder, Unreadable
from launcher.runs.program_scores import default_objective, scored
from launcher.runs.provenance import cores
from launcher.sweeps.command import run_sweep
from launcher.sweeps.folder import SweepFolder
from launcher.sweeps.matrix import Matrix, Point, read_axes, refuse_problems
from trainers.errors import InputError, suggest
from trainers.system.atomic_write import replace_file

#: The key of ours that each setting of `hydra.sweeper` stands for.
_OUR_KEYS = {
    "parallel": "sweep.parallel",
    "paired": "sweep.paired",
    "trials": "sweep.trials",
    "seed": "seed",
    "objective": "objective.name",
    "mode": "objective.mode",
    "expect": "expect",
    "code": "code",
    "cluster": "cluster",
}
#: Where the scheduler's messages name one of our keys, and not one of the program's. A message
#: about one of the program's overrides begins with KEY=VALUE.
_KEY_IN_MESSAGE = re.compile(
    r"^(output_dir|sweep\.\w+|objective\.\w+|seed|expect|code|cluster)(?=(\.[\w.]+)?:)"
    r"|^(cluster(?==slurm:)|code(?==saved:))"
    r"|(?<=Add )(sweep\.\w+|code)(?==)|(?<=or )code(?==)|(?<=more )sweep\.trials"
    r"|(?<=with )sweep\.trials|(?<=set )sweep\.parallel|(?:(?<=new )|(?<=another ))output_dir"
)
#: The fork server imports those of these libraries that the program has. None of them starts
#: CUDA as it loads. Each is listed with the modules to import for it.
_SLOW_IMPORTS = {
    "torch": ["torch", "torch._dynamo"],
    "torchvision": ["torchvision"],
    "lightning": ["lightning"],
    "pytorch_lightning": ["pytorch_lightning"],
}


def sweep_program(
    context: HydraContext,
    function: TaskFunction,
    config: DictConfig,
    overrides: Sequence[str],
    import_path: list[str],
    modules: Mapping[str, ModuleType],
) -> int:
    """Run the sweep that Hydra has handed to our sweeper, and return the exit code.

    Args:
        context: Hydra's context, which composes the jobs.
        function: The program's function.
        config: The sweep's config, with Hydra's section.
        overrides: The command's overrides, without those of Hydra's own settings.
        import_path: The program's `sys.path`.
        modules: The modules that the program has imported.
    """
    try:
        launch = _describe_launch(function, import_path, modules)
        matrix = ProgramMatrix(context, config, overrides, launch)
        return _run(matrix, _own_code(modules))
    except InputError as error:
        for problem in error.args:
            print(secrets.redact(f"error: {_with_sweepers_keys(problem)}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


class ProgramMatrix(Matrix):
    """The jobs of a Hydra program, which Hydra composes from the program's own files."""

    def __init__(
        self, context: HydraContext, config: DictConfig, overrides: Sequence[str], launch: Launch
    ) -> None:
        self._loader, self.launch = context.config_loader, launch
        typed = to_tree(config.hydra.overrides)
        try:
            with hydra_config_of(config):
                sweeper = to_tree(config.hydra.sweeper, resolve=True)
                # Hydra caches the time that this reads, for the jobs and the callbacks.
                config.hydra.sweep.dir  # noqa: B018
            #: The sweep's config, without secrets.
            self.config = copy.deepcopy(config)
            hide_secrets(self.config, 0)
            with hydra_config_of(self.config):
                self.path = Path(os.path.abspath(os.path.expanduser(self.config.hydra.sweep.dir)))
        except OmegaConfBaseException as error:
            raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
        if config.hydra.runtime.choices["hydra/launcher"] != "basic":
            raise ConfigError(
                "hydra/launcher: this sweeper starts the jobs itself. Add hydra/launcher=basic, "
                "and use hydra.sweeper.parallel or hydra.sweeper.cluster."
            )
        #: Our own settings, which say where the jobs run and how they are scored.
        self.ours = _our_settings(sweeper, typed["hydra"]) | {"name": config.hydra.job.name}
        params = leaves(sweeper["params"] or {})
        arguments = [*(f"{key}={'null' if x is None else x}" for key, x in params), *overrides]
        redacted = [*map(secrets.redact_override, arguments)]
        super().__init__(read_axes(redacted, self._options, has_our_keys=False), {})

        self._typed = [*typed["hydra"], *typed["task"]]
        self._flags = [x for x in sys.argv[1:] if x not in (*self._typed, "-m", "--multirun")]
        self._shared = [x for x in typed["hydra"] if not x.startswith("hydra.mode=")]

    def settings(self) -> Tree:
        return self.ours["sweep"]

    def command(self) -> Tree:
        """Return the command for `launcher resume` to repeat, in two parts.

        Hydra takes overrides only in one row, so more of them go between the two parts.
        """
        launch = self.launch
        for_one_launch = ("hydra.sweeper.code=", "hydra.sweep.dir=")
        arguments = [x for x in launch.arguments if not x.startswith(for_one_launch)]
        ends = [place + 1 for place, text in enumerate(arguments) if text in self._typed]
        end = max(ends, default=len(arguments))
        arguments = [*map(secrets.redact_override, arguments)]
        start = ["-m", launch.module] if launch.module else [launch.script]
        return {"cwd": launch.cwd, "before": [*start, *arguments[:end]], "after": arguments[end:]}

    def _options(self, group: str) -> list[str]:
        return self._loader.get_group_options(group)

    def _compose(self, point: Point, number: int) -> None:
        try:
            config = self._loader.load_sweep_config(self.config, point.overrides)
        except HydraException as error:
            lines = f"{error}\n{error.__cause__ or ''}".partition("Config search path:")[0]
            raise ConfigError(" ".join(lines.split())) from error
        function = self.launch.function.replace("__main__", Path(self.launch.script).stem)
        frozen = freeze_program(config, function, number)
        with flag_override(config.hydra, "readonly", False):
            config.hydra.sweep.dir = escape(str(self.path))
        references = (re.fullmatch(r"\$\{oc\.env:(.+)\}", x) for x in secrets.masks.values())
        single_run = [*self._shared, "hydra.mode=RUN", *point.overrides]
        frozen[META]["launch"] = replace(
            self.launch,
            arguments=[*map(secrets.redact_override, self.launch.arguments)],
            config=pickled(config),
            flags=tuple(map(secrets.redact_override, self._flags)),
            overrides=tuple(map(secrets.redact_override, single_run)),
            hidden_variables=tuple(found[1] for found in references if found),
        )
        point.config = self.ours | frozen


def _run(matrix: ProgramMatrix, code: Code) -> int:
    folder, settings = SweepFolder(matrix.path), matrix.settings()
    folder.load()
    points = matrix.points()
    refuse_problems(points)
    if secrets.known:
        matrix.notes["A secret is not saved, so a resume needs it again."] = None
    for note in matrix.notes:
        print(f"note: {note}", file=sys.stderr)
    if (settings["parallel"] or 1) > 1 and "cluster" not in matrix.ours:
        # The libraries that the fork server imports count the cores before a job gets its share.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores() // settings["parallel"])))

    def prepare() -> None:
        if search := folder.command.get("search"):
            _settle_objective(folder, search, matrix.ours["objective"])
        else:
            _note_changed_jobs(folder, points)
        for run, record in _records(folder):
            now = scored(run, record, matrix.ours["objective"])
            if record["status"] != "running" and now != record:
                run.write_record(now)
        folder.command["program"] = matrix.command()
        replace_file(folder.path / "multirun.yaml", OmegaConf.to_yaml(matrix.config).encode())
        path = str(folder.path)
        if not re.fullmatch(r"[\w/.-]+", path, re.ASCII):
            path = QuotedString(escape(path), Quote.double).with_quotes()
        override = shlex.quote(f"hydra.sweep.dir={path}")
        print(f"To resume or extend this sweep, add {override}", file=sys.stderr)

    exit_code = run_sweep(matrix, points, folder, prepare, imported=code)
    if exit_code < 2:
        _check_objective(folder, matrix.ours)
    return exit_code


def _our_settings(sweeper: Tree, typed: Sequence[str]) -> Tree:
    """Return our default config with the settings of `hydra.sweeper`, checked."""
    known = [*_OUR_KEYS, "gpus", "params"]
    problems = [
        f"hydra.sweeper.{name}: no such key. {suggest(name, known)}".strip()
        for name in sweeper
        if name not in (*known, "_target_")
    ]
    ours = root_defaults()
    for name, key in _OUR_KEYS.items():
        assign(ours, key, sweeper[name])
    if not sweeper["mode"] and (sweeper["objective"] or sweeper["trials"]):
        score = sweeper["objective"] or "score"
        problems.append(
            f"hydra.sweeper.mode: nothing says whether a high or a low {score} is better. "
            "Add hydra.sweeper.mode=max or hydra.sweeper.mode=min."
        )
    cluster = ours.pop("cluster")
    if cluster == "slurm" and any("hydra.sweeper.cluster." in text for text in typed):
        problems.append(
            "cluster=slurm: this undoes the cluster's settings before it. Put it first."
        )
    elif cluster == "slurm" or isinstance(cluster, dict):
        defaults = option_defaults("cluster", "slurm")
        ours["cluster"] = defaults | ({} if cluster == "slurm" else cluster)
    elif cluster is not None:
        problems.append(f"cluster: expected slurm, or Slurm's settings, got {show(cluster)}.")
    gpus = sweeper["gpus"]
    if type(gpus) is int and gpus >= 0:
        ours["trainer"] |= {"devices": max(1, gpus), "device": "auto" if gpus else "cpu"}
    else:
        problems.append(f"hydra.sweeper.gpus: expected an integer of 0 or more, got {show(gpus)}.")
    if not isinstance(sweeper["params"], dict | None):
        problems.append("hydra.sweeper.params: expected a mapping of keys to their values.")
    check = SchemaCheck(ours)
    if problems := [*problems, *check.problems.values(), *check.conflicts]:
        raise ConfigError(*problems)
    return ours


def _with_sweepers_keys(message: str) -> str:
    """Return a message of the scheduler's with the names that our keys have under the sweeper."""
    names = {key: f"hydra.sweeper.{name}" for name, key in _OUR_KEYS.items()}
    names["output_dir"] = "hydra.sweep.dir"
    message = _KEY_IN_MESSAGE.sub(lambda found: names.get(found[0], found[0]), message)
    return message.replace(f"{PROGRAM}.", "")


def _describe_launch(
    function: TaskFunction, import_path: list[str], modules: Mapping[str, ModuleType]
) -> Launch:
    main = modules["__main__"]
    if not os.path.isfile(getattr(main, "__file__", None) or ""):
        raise ConfigError(
            "hydra/sweeper=launcher: each job runs the program's file. Start it from one."
        )
    module = main.__spec__.name if main.__spec__ and main.__spec__.name != "__main__" else None
    # The script may have changed sys.argv, and will do so again in each job.
    spellings = (sys.argv[0], module, module and module.removesuffix(".__main__"))
    places = [place for place, text in enumerate(sys.orig_argv) if place and text in spellings]
    arguments = sys.orig_argv[places[0] + 1 :] if places else sys.argv[1:]
    slow = [
        name for library, names in _SLOW_IMPORTS.items() if library in modules for name in names
    ]
    return Launch(
        script=os.path.abspath(str(main.__file__)),
        module=module,
        arguments=arguments,
        function=function_name(function),
        import_path=[os.path.abspath(folder) for folder in import_path],
        cwd=os.getcwd(),
        preloaded=[*slow, "launcher.execution.process", "filelock"],
    )


def _own_code(modules: Mapping[str, Any]) -> Code:
    """Return the program's script, and those of its own modules that it has imported."""
    code = Code()
    for name, module in modules.items():
        # A lazy module would import what it stands for, if it were asked for an attribute.
        attributes = vars(module) if issubclass(type(module), ModuleType) else {}
        if attributes.get("__name__") == name:
            code |= own_module(name, attributes.get("__file__"))
    return code


def _records(folder: SweepFolder) -> list[tuple[RunFolder, Record]]:
    """Return the folder and the record of each job that has begun."""
    found = []
    for name in folder.jobs:
        with suppress(Unreadable):
            run = RunFolder(folder.path / name)
            found.append((run, run.read_record()))
    return found


def _settle_objective(folder: SweepFolder, search: Tree, objective: Tree) -> None:
    """Give a search today's objective, or refuse that if it has drawn values by another one."""
    today = [objective["name"], objective["mode"]]
    has_scores = any(select(x, "objective.value") is not None for _, x in _records(folder))
    if has_scores and list(search["objective"]) != today:
        name, mode = map(show, search["objective"])
        raise ConfigError(
            f"{folder.path} holds a search with hydra.sweeper.objective={name} and "
            f"hydra.sweeper.mode={mode}. Keep these, or choose another hydra.sweep.dir."
        )
    search["objective"] = today


def _note_changed_jobs(folder: SweepFolder, points: Sequence[Point]) -> None:
    """Say why a job runs again, if its overrides give other settings than they did."""
    known = {settings_hash(job["config"]) for job in folder.jobs.values()}
    by_overrides = {tuple(job["overrides"]): job["config"] for job in folder.jobs.values()}
    for point in points:
        earlier = by_overrides.get(tuple(point.overrides))
        if earlier and settings_hash(point.config) not in known:
            changes = describe(differences(earlier, point.config)).replace(f"{PROGRAM}.", "")
            note = f"note: {point.label} has other settings now, and so is a new job.\n{changes}"
            print(secrets.redact(note), file=sys.stderr)
            return


def _check_objective(folder: SweepFolder, ours: Tree) -> None:
    """Refuse an objective that no finished job has, or say what the jobs lack to be ranked."""
    finished = [record for _, record in _records(folder) if record["status"] == "finished"]
    if not finished or any(select(x, "objective.name") in x["metrics"] for x in finished):
        return
    name, known = ours["objective"]["name"], sorted({k for x in finished for k in x["metrics"]})
    if not known:
        cause = "the jobs have no scores. Return a number from the function, or call launcher.log."
    elif name:
        cause = no_such_metric(name, known)
    else:
        cause = f"name the score that ranks the jobs: {', '.join(known)}."
    if name or ours["sweep"]["trials"]:
        raise ConfigError(f"hydra.sweeper.objective: {cause}\nNo finished job will run again.")
    if not known:
        return
    needed = [] if ours["objective"]["mode"] else ["hydra.sweeper.mode=max or min"]
    if not any(default_objective(record["returned"], record["metrics"]) for record in finished):
        needed.append(f"hydra.sweeper.objective with one of {', '.join(known)}")
    print(
        f"note: To rank the jobs, add {', and '.join(needed)}. No finished job will run again.",
        file=sys.stderr,
    )
