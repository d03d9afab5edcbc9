"""A head's per-class tensors, in files named by class range.

One file at a time is in memory, and any number of ranks can read what another number wrote.
"""

import re
from collections.abc import Collection

import torch

from trainers.checkpoint.archive import Archive, ArchiveWriter, DamagedCheckpoint
from trainers.partial_fc.base import Head

_FILE_BYTES = 64 * 2**20


def write_rows(writer: ArchiveWriter, name: str, head: Head) -> None:
    tables, count = head.rows(), len(head.centers)
    per_file = max(1, _FILE_BYTES // sum(table[0].nbytes for table in tables.values()))
    for start in range(0, count, per_file):
        stop = min(start + per_file, count)
        writer.write_tensors(
            f"{name}-{head.first_class + start}-{head.first_class + stop}",
            {key: table[start:stop] for key, table in tables.items()},
        )


@torch.no_grad()
def read_rows(archive: Archive, name: str, head: Head, keys: Collection[str]) -> None:
    tables, first, count = head.rows(), head.first_class, len(head.centers)
    loaded = 0
    for file in archive.files:
        if match := re.fullmatch(rf"({re.escape(name)}-(\d+)-(\d+))\.safetensors", file):
            offset = int(match[2])
            start, stop = max(first, offset), min(first + count, int(match[3]))
            if start < stop:
                saved = archive.read_tensors(match[1])
                for key in keys:
                    rows = saved[key][start - offset : stop - offset]
                    tables[key][start - first : stop - first].copy_(rows)
                loaded += stop - start
    if loaded != count:
        raise DamagedCheckpoint(f"{archive.directory} lacks some of the {name}'s classes.")
