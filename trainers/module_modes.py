"""Training and eval mode, which change only through a module's own `train` and `eval`."""

from collections.abc import Collection

from torch import nn


def names_in_eval_mode(module: nn.Module) -> list[str]:
    """Return the names of the parts that are in eval mode."""
    return [name for name, part in module.named_modules() if not part.training]


def set_modes(module: nn.Module, eval_names: Collection[str]) -> None:
    """Put the named parts in eval mode, and all others in training mode."""
    eval_names = set(eval_names)
    # Outer parts come first, since `train` also sets the mode of all that a part holds.
    for name, part in module.named_modules():
        training = name not in eval_names
        if part is module or part.training != training:
            part.train(training)


def enter_training_mode(task: nn.Module, model: nn.Module) -> None:
    """Call `task.train()`, as a plain loop does before its first step.

    A part that was built in eval mode stays in it, as a teacher should, unless it lies in the
    model and has parameters to train.
    """
    of_model = set(model.modules())
    resting: list[nn.Module] = []

    def find_resting(module: nn.Module) -> None:
        for part in module.children():
            if part.training:
                find_resting(part)
            elif part not in of_model or not any(p.requires_grad for p in part.parameters()):
                resting.append(part)

    find_resting(task)
    task.train()
    for part in resting:
        part.eval()
