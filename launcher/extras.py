"""The optional libraries, and what to say when one is not installed."""

from importlib.util import find_spec

from launcher.errors import ConfigError

#: The modules that each extra of pyproject.toml brings.
EXTRAS = {
    "forecasting": ("pandas",),
    "gcs": ("gcsfs",),
    "mlflow": ("mlflow", "sqlalchemy", "alembic"),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "s3": ("s3fs",),
    "search": ("optuna",),
    "slurm": ("submitit",),
    "speech": ("soundfile", "soxr", "jiwer", "sentencepiece"),
    "text": ("transformers", "sentencepiece", "scipy"),
    "timm": ("timm",),
}


def require_extra(feature: str, extra: str) -> None:
    """Raise an error that says how to install the extra, if any of its modules is missing."""
    if absent := [module for module in EXTRAS[extra] if not find_spec(module)]:
        raise ConfigError(
            f'{feature} needs {", ".join(absent)}. In the checkout, run: pip install ".[{extra}]"'
        )
