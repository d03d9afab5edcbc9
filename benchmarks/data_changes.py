"""Time to notice changed data, for folders that are hashed and for one with too many files.

The files are in the page cache. "record" is what a new run pays, "resume" what a continued one
pays, and "finished" the check of a finished run or a sweep, which also looks for new files.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from launcher.runs.input_files import (
    INPUT_FILES,
    WrittenFiles,
    compare_files,
    read_input_files,
    stamp_files,
    stamp_in_place,
    write_input_files,
)
from trainers.data.file_sets import FileSet

_PER_CLASS = 55  # as in MS1MV3


def write_images(root: Path, count: int, size: int) -> FileSet:
    names = [f"{number // _PER_CLASS:07d}/{number:08d}.jpg" for number in range(count)]
    for number, name in enumerate(names):
        if number % _PER_CLASS == 0:
            (root / name).parent.mkdir(parents=True)
        with open(os.path.join(root, name), "wb") as file:
            file.truncate(size)  # sparse, so that a million need no disk space
    return replace(FileSet.of(root, names), pattern=r".+/.+\.jpg")


def seconds(action: Callable[[], object]) -> str:
    wall, cpu = time.perf_counter(), time.process_time()
    action()
    return f"{time.perf_counter() - wall:6.3f} s ({time.process_time() - cpu:.3f} of CPU)"


def measure(run: Path, count: int, size: int) -> None:
    files = write_images(run / "data", count, size)

    written = WrittenFiles({}, run)

    def stamp() -> None:
        earlier = read_input_files(run) or {}
        now = stamp_files({"train": [files]}, earlier, written)
        assert not compare_files(earlier, now, written)
        write_input_files(run, now)

    def changed_files() -> list[str]:
        earlier = read_input_files(run) or {}
        return list(compare_files(earlier, stamp_in_place(earlier, written), written))

    print(f"{count:,} files of {size:,} bytes")
    print("  record  ", seconds(stamp))
    print("  resume  ", seconds(stamp))
    print("  finished", seconds(changed_files))
    victim = files.path(list(files)[count // 2 + 1])
    Path(victim).write_bytes(b"x" * size)
    assert changed_files() == [victim]
    size = (run / INPUT_FILES).stat().st_size
    print(f"  one overwritten file was noticed; {INPUT_FILES} has {size:,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_000_000)
    for count in (5000, 20_000, parser.parse_args().images):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), count, size=4096)


if __name__ == "__main__":
    main()
