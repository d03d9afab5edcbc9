"""A Hugging Face model with the head that a text task asks for, and its tokenizer.

The tokenizer is given by name, as a folder or as a SentencePiece file, or else is built in.
"""

import inspect
import json
import logging
import os
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import AutoConfig, AutoTokenizer, TokenizersBackend

from trainers.activation_checkpointing import checkpoint_repeated_blocks
from trainers.domains.text.hub import loading, quieten
from trainers.errors import InputError, suggest

log = logging.getLogger(__name__)

_TINY = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 256,
    "attention_probs_dropout_prob": 0.0,
    "hidden_dropout_prob": 0.0,
}
_LOAD_OPTIONS: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}

#: A SentencePiece file's own piece for each role is the first of these that it has.
_SPECIALS = {
    "pad_token": ("[PAD]", "<pad>"),
    "cls_token": ("[CLS]", "<cls>", "<s>"),
    "sep_token": ("[SEP]", "<sep>", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}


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
    """Return a model and its tokenizer.

    `head` ends the name of an `AutoModelFor…` class. A single label means regression.
    """
    quieten()
    auto = getattr(transformers, f"AutoModelFor{head}")
    if run_folder:
        if not (run_folder / "config.json").is_file():
            raise InputError(f"{run_folder} has lost its config.json. Restore it.")
        with loading("run", run_folder):
            saved = AutoConfig.from_pretrained(run_folder, trust_remote_code=False)
            model = auto.from_config(saved, **_LOAD_OPTIONS)
            return model, load_tokenizer("run", str(run_folder), None)

    key, source = ("model.name", name) if name else ("model.config", config)
    with loading(key, source):
        settings = _read_settings(name, config)
    origin = ("model.tokenizer", tokenizer) if tokenizer else (key, source)
    text_tokenizer = load_tokenizer(*origin, lower_case)
    _adapt(settings, text_tokenizer, labels, dropout, trained=bool(name))
    if type(settings) not in auto._model_mapping:
        raise InputError(
            f"{key}: transformers has no {auto.__name__} for {settings.model_type} models. "
            "Choose an encoder, such as google-bert/bert-base-uncased."
        )
    with loading(key, source):
        model = (
            _pretrained(auto, name, settings)
            if name
            else auto.from_config(settings, **_LOAD_OPTIONS)
        )
    if not source:
        log.info("The model is a tiny untrained BERT. To fine-tune a real one, set model.name.")
    _match_tokenizer(model, text_tokenizer)
    if checkpointing:
        checkpoint_repeated_blocks(model)
    model.config.architectures = [type(model).__name__]
    return model.train(), text_tokenizer


def _read_settings(name: str | None, config: str | None) -> Any:
    if name:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    values: dict[str, Any] = _TINY
    if config:
        file = Path(config, "config.json") if Path(config).is_dir() else Path(config)
        values = json.loads(file.read_text("utf-8-sig"))
    # The files of the original BERT name no type.
    values = {"model_type": "bert", "vocab_size": 0, **values, "pad_token_id": None}
    known = transformers.CONFIG_MAPPING.keys()
    if values["model_type"] not in known:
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
    """Fit a model's settings to the tokenizer, the classes and `model.dropout`, in place."""
    if not trained:
        settings.vocab_size = max(settings.vocab_size, len(tokenizer))
    if getattr(settings, "pad_token_id", None) is None:
        settings.pad_token_id = tokenizer.pad_token_id
    if getattr(settings, "use_cache", False):
        settings.use_cache = False
    if dropout is not None:
        for key, value in settings.to_dict().items():
            if ("dropout" in key or "pdrop" in key) and type(value) in (int, float):
                setattr(settings, key, float(dropout))
    if labels is None:
        settings.num_labels, settings.problem_type = 2, None
        return
    # A head that already knows these classes keeps their order, so that its weights still fit.
    order = {str(label).casefold(): number for number, label in settings.id2label.items()}
    if sorted(order) == sorted(label.casefold() for label in labels):
        labels = sorted(labels, key=lambda label: order[label.casefold()])
    settings.id2label = dict(enumerate(labels))
    settings.label2id = {label: number for number, label in enumerate(labels)}
    settings.problem_type = "regression" if len(labels) == 1 else "single_label_classification"


def _pretrained(auto: Any, name: str, settings: Any) -> Any:
    log.info("Loading %s.", name)
    model, report = auto.from_pretrained(
        name,
        config=settings,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **_LOAD_OPTIONS,
    )
    new = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    if new:
        more = f" and {len(new) - 6} more" if len(new) > 6 else ""
        log.info("New weights, which %s lacks: %s%s.", name, ", ".join(new[:6]), more)
    return model


def _match_tokenizer(model: Any, tokenizer: Any) -> None:
    """Give the model an embedding for each token, and the tokenizer only inputs that it takes."""
    if getattr(model.config, "summary_type", None) == "last":
        raise InputError("model: this one needs padding on the left, and ours is on the right.")
    known = model.get_input_embeddings().num_embeddings
    if len(tokenizer) > known:
        log.warning(
            "The model knows %d of the tokenizer's %d tokens, so the others get new embeddings. "
            "Check that model.tokenizer belongs to this model.",
            known,
            len(tokenizer),
        )
        model.resize_token_embeddings(len(tokenizer))
    takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
    if not takes_types or getattr(model.config, "type_vocab_size", 2) < 2:
        names = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names


def load_tokenizer(key: str, source: str | None, lower_case: bool | None) -> Any:
    """Return a fast tokenizer with a padding token. `key` is the setting that gave `source`."""
    with loading(key, source):
        if source is None:
            tokenizer = _with_bert_specials(_byte_tokenizer())
        elif os.path.isfile(source):
            tokenizer = _sentencepiece(key, source)
        else:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not isinstance(tokenizer, TokenizersBackend):
        raise InputError(f"{key}: {source} has no fast tokenizer. Give one as model.tokenizer.")
    # From a folder that has only a model, transformers makes a tokenizer of no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{key}: {source} holds no tokenizer. Give one as model.tokenizer.")
    if lower_case is not None and lower_case != _lowers(tokenizer.backend_tokenizer):
        tokenizer = _with_case(tokenizer, lower_case)
    if tokenizer.pad_token is None:
        tokenizer.add_special_tokens({"pad_token": tokenizer.eos_token or "[PAD]"})
    return tokenizer


def _byte_tokenizer() -> Tokenizer:
    """Return a tokenizer of single bytes, and of each letter or digit that starts a word."""
    space = "Ġ"  # as the byte-level alphabet spells it
    merges = [(space, first) for first in string.ascii_letters + string.digits]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(key: str, file: str) -> Any:
    try:
        pieces = sentencepiece.SentencePieceProcessor(model_file=file)
    except (RuntimeError, OSError):
        pieces = None
    if pieces is None or not file.endswith(".model"):
        raise InputError(
            f"{key}: {file} is not a SentencePiece .model file. For another kind of tokenizer, "
            "name the folder that its save_pretrained wrote."
        )
    backend = TokenizersBackend.convert_to_native_format(vocab_file=file)["tokenizer_object"]
    return _with_bert_specials(backend, unk_token=pieces.id_to_piece(pieces.unk_id()))


def _with_bert_specials(backend: Tokenizer, **specials: str) -> Any:
    """Add BERT's special tokens and template. Tokens that the vocabulary lacks go at its end."""
    known = backend.get_vocab()
    for role, names in _SPECIALS.items():
        specials[role] = next((name for name in names if name in known), names[0])
    # As in RoBERTa, a mask stands for a word together with the space before it.
    mask = AddedToken(specials["mask_token"], lstrip=True, normalized=False, special=True)
    backend.add_special_tokens([*(x for x in specials.values() if x != mask.content), mask])
    first, last = specials["cls_token"], specials["sep_token"]
    backend.post_processor = processors.TemplateProcessing(
        single=f"{first} $A {last}",
        pair=f"{first} $A {last} $B:1 {last}:1",
        special_tokens=[(token, backend.token_to_id(token)) for token in (first, last)],
    )
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    roles = specials | {"mask_token": mask}
    return TokenizersBackend(tokenizer_object=backend, model_input_names=inputs, **roles)


def _lowers(backend: Tokenizer) -> bool:
    return backend.normalizer is not None and "a" in backend.normalizer.normalize_str("A")


def _with_case(tokenizer: Any, lower_case: bool) -> Any:
    """Return a copy of the tokenizer that lower-cases, or that keeps the case.

    It is of the general class, since a model's own class rebuilds its normaliser when loaded.
    """
    content = json.loads(tokenizer.backend_tokenizer.to_str())
    if not lower_case:
        content["normalizer"] = _keeping_case(content["normalizer"])
    backend = Tokenizer.from_str(json.dumps(content))
    if lower_case:
        steps = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([*steps, normalizers.Lowercase()])
    elif _lowers(backend):
        raise InputError("model.lower_case: this tokenizer always lower-cases. Leave this out.")
    return TokenizersBackend(
        tokenizer_object=backend,
        model_input_names=tokenizer.model_input_names,
        model_max_length=tokenizer.model_max_length,
        **tokenizer.special_tokens_map,
    )


def _keeping_case(step: dict[str, Any]) -> dict[str, Any] | None:
    if step["type"] == "Sequence":
        return step | {"normalizers": list(filter(None, map(_keeping_case, step["normalizers"])))}
    if step["type"] == "BertNormalizer":
        return step | {"lowercase": False}
    return None if step["type"] == "Lowercase" else step
