"""Keeps transformers quiet, and its failures short."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from trainers.errors import InputError


def quieten() -> None:
    """Turn off the logs and progress bars of transformers and of the Hub's client."""
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    for library in ("httpx", "httpx2", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)
    # Unless this is set, each fork prints a warning. Loader workers never tokenise.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    # Otherwise, loading a model with pickled weights asks the Hub to convert them.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "true")


@contextmanager
def loading(key: str, source: object) -> Iterator[None]:
    """Turn a failure to load `source` into a short `InputError` that names the setting `key`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # transformers and the libraries below it raise many kinds
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            cause = "it needs code of its own, which is never run"
        elif isinstance(error, OSError) and not os.path.exists(str(source)):
            cause = (
                "it is no path here, and the Hugging Face Hub did not give it. Check the name, "
                "the network and, for a private model, HF_TOKEN"
            )
        else:
            cause = cause.split(". ")[0][:300].rstrip(".")
        raise InputError(f"{key}: can't load {source}: {cause}.") from error
