"""Writes a Hugging Face model or a peft adapter as the folder that `from_pretrained` reads."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from torch import nn

from trainers.checkpoint.state_file import tensor_digest
from trainers.errors import InputError
from trainers.module_state import first_names, is_dense
from trainers.protocols import offers
from trainers.task import Task

log = logging.getLogger(__name__)

#: The attributes of a task or its data set that are saved beside the model.
_PREPROCESSORS = ("tokenizer", "processor")


class SavesPretrained(Protocol):
    """A model, a tokenizer or a processor that writes itself in Hugging Face's layout."""

    def save_pretrained(self, folder: str) -> object: ...


class IsAdapter(Protocol):
    """A peft model, whose `save_pretrained` leaves out the model that it adapts."""

    peft_config: Mapping[str, Any]

    def get_base_model(self) -> nn.Module: ...


class PretrainedExport:
    """Create this before the trained weights are loaded, to learn which ones training changed."""

    def __init__(self, task: Task) -> None:
        self._task = task
        model: Any = task.inference_model()
        self._untrained = _digests(task.inference_model()) if offers(model, IsAdapter) else None
        if not offers(model, SavesPretrained):
            raise InputError(
                f"--out: only a model with save_pretrained is exported as a folder, and "
                f"{type(model).__name__} has none. Name a file that ends in .onnx or .safetensors, "
                "or let the task's inference_model return its Hugging Face model."
            )

    def write(self, folder: Path) -> dict[str, Any]:
        """Fill the folder, in place of any earlier export, and return figures to report."""
        model: Any = self._task.inference_model()
        self._report_weights_outside(model)
        if changed := self._changed_outside_adapter(model):
            model = _merged(model, changed)
        # The folder itself stays, since it may be a mount point.
        folder.mkdir(exist_ok=True)
        earlier = list(folder.iterdir())
        with TemporaryDirectory(prefix=".partial-", dir=folder) as partial:
            for part in (model, *self._preprocessors()):
                part.save_pretrained(partial)
            for path in earlier:
                (shutil.rmtree if path.is_dir() else Path.unlink)(path)
            for path in Path(partial).iterdir():
                path.rename(folder / path.name)
        return {"files": sum(path.is_file() for path in folder.rglob("*"))}

    def _changed_outside_adapter(self, model: Any) -> list[str]:
        """Return the tensors that the run has changed, and that an adapter's file would lack."""
        if self._untrained is None:
            return []
        from peft import get_peft_model_state_dict

        saved = {
            tensor.data_ptr()
            for adapter in model.peft_config
            for tensor in get_peft_model_state_dict(model, adapter_name=adapter).values()
        }
        state = model.state_dict()
        return [
            name
            for name, digest in _digests(model).items()
            if digest != self._untrained.get(name) and state[name].data_ptr() not in saved
            if not name.startswith("prompt_encoder.")  # which is saved as its outputs
        ]

    def _report_weights_outside(self, model: nn.Module) -> None:
        inside = set(model.parameters())
        named = self._task.named_parameters()
        if outside := [name for name, x in named if x.requires_grad and x not in inside]:
            log.warning(
                "The folder lacks the task's %s, which are no part of its model. An export to "
                ".safetensors has them.",
                first_names(outside),
            )

    def _preprocessors(self) -> list[SavesPretrained]:
        for owner in (self._task, self._task.dataset):
            values = (getattr(owner, name, None) for name in _PREPROCESSORS)
            if found := [value for value in values if offers(value, SavesPretrained)]:
                return found
        log.warning(
            "The folder has no tokenizer or processor. For one, keep it in the task's attribute "
            "`tokenizer` or `processor`."
        )
        return []


def _merged(adapter: Any, changed: list[str]) -> Any:
    """Return the whole model with the adapter merged into its weights."""
    problem = f"{first_names(changed)} changed too, which an adapter's file can't hold"
    if adapter.active_peft_config.is_prompt_learning or not offers(
        adapter.get_base_model(), SavesPretrained
    ):
        raise InputError(f"--out: {problem}. Name a file that ends in .safetensors.")
    log.warning("The folder holds the whole model, with the adapter merged in, since %s.", problem)
    return adapter.merge_and_unload()


def _digests(model: nn.Module) -> dict[str, object]:
    return {name: tensor_digest(x) for name, x in model.state_dict().items() if is_dense(x)}
