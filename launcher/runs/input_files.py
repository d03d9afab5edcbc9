"""The files that a run has read, as `data_files.zip` lists them, and what has changed in them."""

import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from launcher.runs.migrate import FORMAT, migrate_stamps
from launcher.runs.written_files import WrittenFiles
from trainers.atomic_write import replacing
from trainers.checkpoint.shards import files_of
from trainers.data.file_sets import FileSet
from trainers.data.stamps import Stamps
from trainers.errors import InputError

FILE = "data_files.zip"

#: Sets of files, by the split that lists them or by the key that names them.
InputFiles = dict[str, list[Stamps]]
#: The paths of files that differ, each with whether that is certain.
Changes = dict[str, bool]


def starting_files(key: str, source: Path) -> list[FileSet]:
    """Return the files that `weights=` or `fork_from=` takes from `source`, or none if it is gone.

    A checkpoint's manifest stands for the checkpoint, since it has the checksums of all its files.
    """
    if (manifest := source / "manifest.json").is_file():
        return [FileSet.at(manifest)]
    if key == "fork_from" or not (source / "model.safetensors").is_file():
        folders = [*source.glob("step-*"), *source.glob("checkpoints/step-*")]
        if steps := {int(x.name[5:]): x for x in folders if x.name[5:].isdecimal()}:
            return [FileSet.at(steps[max(steps)] / "manifest.json")]
    with suppress(InputError):  # loading the weights reports what is wrong with them
        if key == "weights" and source.exists():
            files = files_of(source)
            return [FileSet.of(files[0].parent, [file.name for file in files])]
    return []


def stamp_files(
    sets: Mapping[str, Sequence[FileSet]], earlier: InputFiles, written: WrittenFiles
) -> InputFiles:
    """Return today's stamps. Only the files that were touched since `earlier` are read."""
    stamps = InputFiles()
    for label, file_sets in sets.items():
        known = {each.files: each for each in earlier.get(label, ())}
        for files in file_sets:
            times = written.leave_out(label, Stamps.of_times(files))
            stamps.setdefault(label, []).append(times.hashed(known.get(files)))
    return stamps


def stamp_in_place(earlier: InputFiles, written: WrittenFiles) -> InputFiles:
    """Return today's stamps of the same files. A set that is all gone counts as only moved."""
    sets = {label: [x.files.with_new_files() for x in was] for label, was in earlier.items()}
    return {
        label: [
            now if now.present.any() else was
            for was, now in zip(earlier[label], stamps, strict=True)
        ]
        for label, stamps in stamp_files(sets, earlier, written).items()
    }


def compare_files(earlier: InputFiles, now: InputFiles, written: WrittenFiles) -> Changes:
    """Return what differs under the labels that both have."""
    changes = Changes()
    for label in (label for label in now if label in earlier):
        if len(earlier[label]) != len(now[label]):
            changes |= {location(x): True for x in (*earlier[label], *now[label])}
            continue
        for was, stamps in zip(earlier[label], now[label], strict=True):
            if stamps is not was:
                changes |= stamps.changes_since(written.leave_out(label, was, stamps.files.root))
    return changes


def location(stamps: Stamps) -> str:
    """Return the path of a set's only file, or else of its folder."""
    files = stamps.files
    return files.path(next(iter(files))) if len(files) == 1 else files.root


def digests(files: InputFiles) -> dict[str, str]:
    """Return a short hash for each label that has any files."""
    present = {label: [x for x in sets if x.present.any()] for label, sets in files.items()}
    return {
        label: hashlib.sha256(b"".join(stamps.digest() for stamps in sets)).hexdigest()[:12]
        for label, sets in present.items()
        if sets
    }


def write_input_files(run: Path, files: InputFiles) -> None:
    sets = {f"{label} {n}": x for label, each in files.items() for n, x in enumerate(each)}
    with replacing(run / FILE) as partial, zipfile.ZipFile(partial, "w") as archive:

        def add(name: str, content: bytes) -> None:
            # With no date, so that runs on the same data have the same bytes.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)

        archive.comment = str(FORMAT).encode()
        about = {key: (x.files.root, x.files.parsed, x.files.pattern) for key, x in sets.items()}
        add("sets.json", json.dumps(about).encode())
        for number, stamps in enumerate(sets.values()):
            add(f"{number}.names", stamps.files.names)
            add(f"{number}.int64", stamps.table.T.astype("<i8").tobytes())


def read_input_files(run: Path) -> InputFiles | None:
    """Return an empty list of files if the run has none, and None if its list is damaged."""
    if not os.path.isfile(run / FILE):
        return {}
    files = InputFiles()
    try:
        with zipfile.ZipFile(io.BytesIO((run / FILE).read_bytes())) as archive:
            sets = json.loads(archive.read("sets.json"))
            for number, (key, (root, *about)) in enumerate(sets.items()):
                names = FileSet(root, archive.read(f"{number}.names"), *about)
                table = np.frombuffer(archive.read(f"{number}.int64"), "<i8").reshape(4, -1).T
                stamps = migrate_stamps(Stamps(names, table), archive.comment)
                files.setdefault(key.rpartition(" ")[0], []).append(stamps)
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError):
        return None
    return files
