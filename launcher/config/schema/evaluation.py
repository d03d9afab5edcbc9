"""The `eval` section, with the keys that the domains' tasks add to it."""

import pkgutil
from importlib import import_module

from trainers import domains
from trainers.schema.base import Section, setting, settings_of
from trainers.schema.components import TaskEval
from trainers.schema.field_types import Interval

# Importing a domain's schema registers its options, and defines its subclass of `TaskEval`.
for _domain in pkgutil.iter_modules(domains.__path__):
    import_module(f"{domains.__name__}.{_domain.name}.schema")
TASK_EVALS = tuple(TaskEval.__subclasses__())


class _CommonEval(Section):
    every: Interval | None = setting(
        "How often to validate, besides at the start and the end. null turns validation off."
    )
    max_samples: int | None = setting(
        "Score only about this many samples of each validation and test set during training, for "
        "a quick check. launcher eval always scores all.",
        ge=8,
    )


class Eval(*TASK_EVALS, _CommonEval):  # type: ignore[misc]
    pass


#: The keys that give validation data.
VALIDATION_KEYS = (
    *(
        key
        for key, declared in settings_of(Eval, "eval.")
        if declared.resume == "data" and declared.inference == "eval"
    ),
    "dataset.val_path",
)
