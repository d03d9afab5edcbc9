"""What the tests' fork server imports once, so that no launch has to."""

import gc
import hashlib
import importlib
import os
import pickle
import pkgutil
from functools import partial
from multiprocessing import util
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from omegaconf import DictConfig
from PIL import Image

import trainers
from launcher.config.compose import Composer
from launcher.config.schema import OPTIONS
from launcher.config.search_path import SearchPath
from launcher.job.hydra_job import hydra_defaults
from tests.huge_pages import move_to_huge_pages
from trainers.monitor.plots import Plot

_LIBRARIES = (
    *(
        "torch._dynamo",
        "hydra.utils",
        "optuna",
        "tensorboard.plugins.hparams.metadata",
        "torchmetrics",
        "matplotlib.backends.backend_agg",
        "matplotlib.figure",
        "onnxscript.optimizer",
        "torch.onnx._internal.exporter._compat",
    ),
    *("transformers.models.auto.tokenization_auto", "transformers.models.bert.modeling_bert"),
    *(
        "launcher.cli",
        "launcher.cli.train",
        "launcher.execution.elastic",
        "launcher.sweeps.command",
    ),
    *("launcher.cli.inference", "launcher.cli.check", "filelock", "tests.remotes"),
    *("pdb", "PIL.BmpImagePlugin", "PIL.GifImagePlugin", "PIL.JpegImagePlugin"),
)
_LEFT_TO_THE_JOB = ("triton", "wandb", "timm", "onnx")


def fork_the_sweeps_server():
    """A sweep's own fork server then starts with these imports, and not as a new interpreter."""
    spawn = util.spawnv_passfds

    def fork_or_spawn(path, arguments, kept):
        if "multiprocessing.forkserver" not in arguments[-1]:
            return spawn(path, arguments, kept)
        if pid := os.fork():
            return pid
        try:
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
                os.closerange(descriptor, descriptor + 1)
            exec(arguments[-1], {})
        finally:
            os._exit(0)

    util.spawnv_passfds = fork_or_spawn


def draw_no_plots():
    """Drawing is a quarter of a tiny run. A test of the pictures sets DRAW_PLOTS."""
    blank = partial(Image.new, "RGB", (1, 1))
    Plot.render = property(lambda _: blank, lambda *_: None)


def remember_compositions():
    """Hydra takes a third of a tiny launch, and most launches choose among the same few options.

    A launch leaves Hydra's answer for later ones, unless its project has files of its own.
    """
    folder = Path(os.environ["TESTS_COMPOSITIONS"])
    usual = _project_files(Path(__file__).parent / "project")

    def remembering(method):
        def call(self, *arguments, **keywords):
            here = Path.cwd()
            if self.uris not in ([], [f"folder://{here}/conf"]) or _project_files(here) != usual:
                return method(self, *arguments, **keywords)
            question = repr((method.__name__, len(self.uris), self.replaced, arguments, keywords))
            file = folder / hashlib.sha256(question.encode()).hexdigest()
            if not file.exists():
                answer = method(self, *arguments, **keywords)
                written = folder / str(os.getpid())
                written.write_bytes(pickle.dumps(answer))
                written.replace(file)
                return answer
            answer = pickle.loads(file.read_bytes())
            if isinstance(answer, DictConfig):
                answer.hydra.runtime.cwd = str(here)
            return answer

        return call

    SearchPath.compose = remembering(SearchPath.compose)
    SearchPath.defaults_list = remembering(SearchPath.defaults_list)


def _project_files(folder):
    files = (*folder.glob("conf/**/*.*"), *folder.glob("hydra_plugins/**/*.py"))
    return {file.relative_to(folder): file.is_file() and file.read_bytes() for file in files}


def import_all():
    gc.disable()
    ours = (module.name for module in pkgutil.walk_packages(trainers.__path__, "trainers."))
    for name in (*_LIBRARIES, *ours):
        if name in _LIBRARIES or not any(word in name for word in _LEFT_TO_THE_JOB):
            importlib.import_module(name)
    # Hydra's parsers learn as they go. Each launch still looks for its own folder's plugins.
    overrides = ["optimizer=adam", "seed=1", "name=a${seed}", "+a=[0.5,{b:true}]"]
    Composer().compose([f"task={min(OPTIONS['task'])}", *overrides])
    hydra_defaults()
    remember_compositions()
    os.fsync = lambda _: None  # It guards against a power cut, which no launch here meets.
    del Singleton._instances[Plugins]
    gc.freeze()
    gc.set_threshold(20_000)  # a launch is too short for frequent collections to free much
    gc.enable()
    move_to_huge_pages()


import_all()
