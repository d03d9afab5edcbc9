"""Finds a mistyped metric in `expect` early, so that no long run ends on one."""

import logging
from collections.abc import Collection

from launcher.config.schema.conditions import metrics_in, no_such_metric
from launcher.config.tree import Tree
from launcher.errors import ConfigError
from trainers.errors import nearest
from trainers.loop import Trainer

log = logging.getLogger(__name__)

_SCORES = ("val/", "test/")
_ALMOST_THE_SAME = 0.93


class ExpectedNames:
    def __init__(self, config: Tree, trainer: Trainer) -> None:
        self._trainer, self._has_callbacks = trainer, bool(config.get("callbacks"))
        self._waiting = metrics_in(config["expect"])

    def check_at_start(self, checked: Collection[str]) -> None:
        """An evaluation shows the names of the scores. The others need a logged step.

        The conditions that an earlier launch has `checked` don't cost another evaluation.
        """
        scored = [name for name in metrics_in(checked) if name.startswith(_SCORES)]
        self._waiting = [name for name in self._waiting if name not in scored]
        if not self._waiting:
            return
        known = self._trainer.known_metrics(self._waiting)
        scores = [x for x in self._waiting if x.startswith(_SCORES) or f"val/{x}" in known]
        self._check(scores, known)

    def check_logged(self) -> None:
        """To be called after each step. It acts once, after the first log line."""
        progress = self._trainer.progress
        has_logged = not progress.totals
        if self._waiting and has_logged and not self._trainer.done:
            self._check(self._waiting, progress.metrics)

    def _check(self, names: Collection[str], known: Collection[str]) -> None:
        self._waiting = [name for name in self._waiting if name not in names]
        problems = []
        for name in (name for name in names if name not in known):
            # A callback, or a task's training step, may log a name only now and then.
            may_come = self._has_callbacks or name.startswith("train/")
            is_typo = f"val/{name}" in known or nearest(name, known, _ALMOST_THE_SAME)
            if may_come and not is_typo:
                log.warning("expect: so far, %s", no_such_metric(name, known))
            else:
                problems.append(f"expect: {no_such_metric(name, known)}")
        if problems:
            raise ConfigError(*problems)
