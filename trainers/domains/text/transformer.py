"""A Hugging Face model with the head that a text task asks for, and its tokenizer."""

import inspect
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from trainers.domains.text.tokenizer import load_tokenizer
from trainers.errors import InputError, suggest
from trainers.hub import loading, quieten

log = logging.getLogger(__name__)

_TINY = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 256,
    "attention_probs_dropout_prob": 0.0,
    "hidden_dropout_prob": 0.0,
}
_SAFELY: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}


def transformer(
    name: str | None,
    config: str | None,
    tokenizer: str | None,
    lower_case: bool | None,
    dropout: float | None,
    checkpointing: bool,
    run_folder: Path | None,
    head: str,
    labels: Sequence[str] | None = None,
) -> tuple[Any, Any]:
    """`head` ends the name of an `AutoModelFor…` class. A single label means regression."""
    quieten()
    auto = getattr(transformers, f"AutoModelFor{head}")
    if run_folder:
        if not (run_folder / "config.json").is_file():
            raise InputError(f"{run_folder} has lost its config.json. Restore it.")
        with loading("run", run_folder):
            saved = AutoConfig.from_pretrained(run_folder, trust_remote_code=False)
            return auto.from_config(saved, **_SAFELY), load_tokenizer("run", str(run_folder), None)

    key, source = ("model.name", name) if name else ("model.config", config)
    with loading(key, source):
        settings = _read_settings(name, config)
    origin = ("model.tokenizer", tokenizer) if tokenizer else (key, source)
    words = load_tokenizer(*origin, lower_case)
    _adapt(settings, words, labels, dropout, trained=bool(name))
    if type(settings) not in auto._model_mapping:
        raise InputError(
            f"{key}: transformers has no {auto.__name__} for {settings.model_type} models. "
            "Choose an encoder, such as google-bert/bert-base-uncased."
        )
    with loading(key, source):
        model = _pretrained(auto, name, settings) if name else auto.from_config(settings, **_SAFELY)
    if not source:
        log.info("The model is a tiny untrained BERT. To fine-tune a real one, set model.name.")
    _fit_together(model, words)
    if checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(f"model.checkpointing: {type(model).__name__} lacks it. Leave it out.")
        model.activation_checkpointing_enable({"use_reentrant": False})
    model.recomputes_activations = checkpointing
    model.config.architectures = [type(model).__name__]
    return model.train(), words


def _read_settings(name: str | None, config: str | None) -> Any:
    if name:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    values: dict[str, Any] = _TINY
    if config:
        file = Path(config, "config.json") if Path(config).is_dir() else Path(config)
        values = json.loads(file.read_text("utf-8-sig"))
    # The files of the original BERT name no type.
    values = {"model_type": "bert", "vocab_size": 0, **values, "pad_token_id": None}
    if values["model_type"] not in (known := transformers.CONFIG_MAPPING.keys()):
        hint = suggest(str(values["model_type"]), known).partition("Choose from")[0]
        raise InputError(f"model.config: transformers has no type {values['model_type']}. {hint}")
    return AutoConfig.for_model(values.pop("model_type"), **values)


def _adapt(
    settings: Any,
    tokenizer: Any,
    labels: Sequence[str] | None,
    dropout: float | None,
    trained: bool,
) -> None:
    if not trained:
        settings.vocab_size = max(settings.vocab_size, len(tokenizer))
    if getattr(settings, "pad_token_id", None) is None:
        settings.pad_token_id = tokenizer.pad_token_id
    if getattr(settings, "use_cache", False):
        settings.use_cache = False
    for key, value in settings.to_dict().items() if dropout is not None else ():
        if ("dropout" in key or "pdrop" in key) and type(value) in (int, float):
            setattr(settings, key, float(dropout or 0))
    if labels is None:
        settings.num_labels, settings.problem_type = 2, None
        return
    # A head that already knows these classes keeps their order, and so its use.
    order = {str(label).casefold(): number for number, label in settings.id2label.items()}
    if sorted(order) == sorted(label.casefold() for label in labels):
        labels = sorted(labels, key=lambda label: order[label.casefold()])
    settings.id2label = dict(enumerate(labels))
    settings.label2id = {label: number for number, label in enumerate(labels)}
    settings.problem_type = "regression" if len(labels) == 1 else "single_label_classification"


def _pretrained(auto: Any, name: str, settings: Any) -> Any:
    log.info("Loading %s.", name)
    model, report = auto.from_pretrained(
        name, config=settings, ignore_mismatched_sizes=True, output_loading_info=True, **_SAFELY
    )
    new = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    if new:
        more = f" and {len(new) - 6} more" if len(new) > 6 else ""
        log.info("New weights, which %s lacks: %s%s.", name, ", ".join(new[:6]), more)
    return model


def _fit_together(model: Any, tokenizer: Any) -> None:
    if getattr(model.config, "summary_type", None) == "last":
        raise InputError("model: this one needs padding on the left, and ours is on the right.")
    if len(tokenizer) > (known := model.get_input_embeddings().num_embeddings):
        log.warning("The model knows %d of the tokenizer's %d tokens.", known, len(tokenizer))
        model.resize_token_embeddings(len(tokenizer))
    takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
    if not takes_types or getattr(model.config, "type_vocab_size", 2) < 2:
        names = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
