"""Guards the file or folder that a command is asked to write, as by --out."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.config.tree import Tree, map_text, unescape, without_meta
from launcher.errors import ConfigError
from launcher.runs.folder import RunFolder

SWEEP_FILES = ("sweep.json", "results.csv", "study.journal", "logs", "code", "slurm")


def check_output(flag: str, out: Path, given: Iterable[Path]) -> None:
    """Refuse an output that would replace an input, or a file of a run or a sweep.

    Args:
        flag: The option that names the output, for the message.
        out: The file or folder to write.
        given: The files and folders that the command reads, or that its run was made from.
    """
    file = out.resolve()
    for folder in file.parents:
        name = file.relative_to(folder).parts[0]
        is_sweep_file = name in SWEEP_FILES and (folder / "sweep.json").is_file()
        if is_sweep_file or (RunFolder(folder).holds_run and RunFolder(folder).owns(file)):
            kind = "sweep" if is_sweep_file else "run"
            raise ConfigError(
                f"{flag}: {out} is one of the {kind}'s own files. Choose another name."
            )
    if file.is_dir() and any(file.iterdir()) and not _is_last_output(file):
        raise ConfigError(
            f"{flag}: the folder {out} is not empty, and launcher did not write it as it is now. "
            "Choose another name, or remove it."
        )
    if not file.is_file():
        return
    for path in map(Path.resolve, given):
        if path.is_file() and path.samefile(file):
            raise ConfigError(f"{flag}: {out} is the input or the data. Choose another name.")
        if file.is_relative_to(path) and not _is_last_output(file):
            raise ConfigError(
                f"{flag}: {out} exists in {path}, and launcher did not write it. "
                "Choose another name, or remove it."
            )


@contextmanager
def writing(flag: str, out: Path) -> Iterator[None]:
    """Create the output's folder, and report a failure to write it as bad input."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ConfigError(f"{flag}: can't write {out}: {error.strerror}.") from error
    note_output(out)


def note_output(out: Path) -> None:
    """Remember that launcher wrote this file, so that a later command may replace it."""
    with suppress(OSError):
        note = _note_file(out.resolve())
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(_stamp(out))


def paths_in(config: Tree) -> Iterator[Path]:
    """Yield each value that names something on disk. A user's own key may hold a path too."""
    texts: list[str] = []
    map_text(without_meta(config), texts.append)
    paths = (os.path.expanduser(unescape(text)) for text in texts if text)
    return map(Path, filter(os.path.exists, paths))


def _is_last_output(file: Path) -> bool:
    """Return whether launcher wrote this file, and nothing has changed it since."""
    return _note_file(file).is_file() and _note_file(file).read_text() == _stamp(file)


def _note_file(file: Path) -> Path:
    import platformdirs  # few commands get here

    name = hashlib.sha256(os.fsencode(file)).hexdigest()[:32]
    return platformdirs.user_cache_path("launcher") / "outputs" / name


def _stamp(out: Path) -> str:
    files = [out, *sorted(out.rglob("*"))] if out.is_dir() else [out]
    return "\n".join(f"{file.lstat().st_size} {file.lstat().st_mtime_ns}" for file in files)
