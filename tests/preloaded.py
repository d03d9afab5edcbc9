"""What the tests' fork server imports once, so that no launch has to."""

import copy
import gc
import importlib
import os
import pkgutil
from functools import partial
from multiprocessing import util

from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from PIL import Image

import trainers
from launcher.config.compose import Composer
from launcher.config.schema import OPTIONS
from launcher.config.search_path import SearchPath
from launcher.source import Source
from trainers.monitor.plots import Plot

_LIBRARIES = (
    *(
        "torch._dynamo",
        "hydra.utils",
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
    *("launcher.cli.inference", "launcher.cli.check", "filelock"),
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


def remember_the_default_composition():
    """Most launches choose no option, and Hydra takes another quarter of them to say so."""
    compose, known = SearchPath.compose, {}

    def remembering(self, root, choices, edited=None, skip_missing=False):
        if self.uris or self.replaced or edited or skip_missing or (root, *choices) not in known:
            return compose(self, root, choices, edited, skip_missing)
        config = copy.deepcopy(known[root, *choices])
        config.hydra.runtime.cwd = os.getcwd()
        return config

    composer = Source([]).composer()
    for choices in ([], ["task='recognition'"], ["tracker='none'"]):
        known[composer.root, *choices] = compose(composer.search_path, composer.root, choices)
    SearchPath.compose = remembering


def import_all():
    gc.disable()
    ours = (module.name for module in pkgutil.walk_packages(trainers.__path__, "trainers."))
    for name in (*_LIBRARIES, *ours):
        if name in _LIBRARIES or not any(word in name for word in _LEFT_TO_THE_JOB):
            importlib.import_module(name)
    # Hydra's parsers learn as they go. Each launch still looks for its own folder's plugins.
    overrides = ["optimizer=adam", "seed=1", "name=a${seed}", "+a=[0.5,{b:true}]"]
    Composer().compose([f"task={min(OPTIONS['task'])}", *overrides])
    if "recognition" in OPTIONS["task"]:  # scripts/without_domain.py may have deleted it
        remember_the_default_composition()
    del Singleton._instances[Plugins]
    gc.freeze()
    gc.enable()


import_all()
