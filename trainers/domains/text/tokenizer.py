"""A transformer's tokenizer: by name, from a folder, from a SentencePiece file, or built in."""

import json
import os
import string
from typing import Any

import sentencepiece
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import AutoTokenizer, TokenizersBackend

from trainers.errors import InputError
from trainers.hub import loading

#: A SentencePiece file's own piece for each role is the first of these that it has.
_SPECIALS = {
    "pad_token": ("[PAD]", "<pad>"),
    "cls_token": ("[CLS]", "<cls>", "<s>"),
    "sep_token": ("[SEP]", "<sep>", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}


def load_tokenizer(key: str, source: str | None, lower_case: bool | None) -> Any:
    """`key` is the setting that gave the source."""
    with loading(key, source):
        if source is None:
            tokenizer = _in_berts_manner(_bytes())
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


def _bytes() -> Tokenizer:
    """A token for each byte, and for each letter or digit that starts a word."""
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
    return _in_berts_manner(backend, unk_token=pieces.id_to_piece(pieces.unk_id()))


def _in_berts_manner(backend: Tokenizer, **specials: str) -> Any:
    """Special tokens that the vocabulary lacks go at its end."""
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
    """Of the general class, since a model's own class rebuilds its normaliser when loaded."""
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
