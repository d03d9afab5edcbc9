"""Writes users' formats, sharing no code with the readers."""

import io
import pickle
import struct
import zlib

import numpy as np
from hydra.utils import get_class
from PIL import Image

from launcher.config.built_in import option_defaults

MAGIC = bytes.fromhex("0a23d7ce")


def open_data(option, path, augment=(), **settings):
    node = dict(option_defaults("dataset", option))
    node |= {"path": path, "image_size": 4, "channels": 1, **settings}
    node |= {key: str(value) for key, value in node.items() if hasattr(value, "parent")}
    node["augment"] = node["augment"] | dict(augment)
    del node["folds"], node["fold"]  # these are for the task
    return get_class(node.pop("_target_"))(**node)


def encode(pixels, kind="png", **options):
    stream = io.BytesIO()
    Image.fromarray(np.asarray(pixels, np.uint8)).save(stream, kind, **options)
    return stream.getvalue()


def flat(shade):
    return encode(np.full((4, 4), shade))


def noise(seed, size=(16, 16), kind="jpeg"):
    return encode(np.random.default_rng(seed).integers(256, size=size), kind)


def claiming_size(width, height):
    """A PNG whose header claims this size."""
    png = flat(0)
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def shades(data):
    """Which of the `flat` images each sample is."""
    return data.read_images(np.arange(len(data)))[:, 0, 0, 0].tolist()


def frames(key, label, image):
    vector = label if isinstance(label, list) else []
    header = struct.pack("<IfQQ", len(vector), 0 if vector else label, key, 0)
    data = header + struct.pack(f"<{len(vector)}f", *vector) + image
    parts = [b""]
    for word in (data[i : i + 4] for i in range(0, len(data), 4)):
        parts[-1:] = [parts[-1], b""] if word == MAGIC else [parts[-1] + word]
    flags = [0] if len(parts) == 1 else [1, *[2] * (len(parts) - 2), 3]
    return b"".join(
        MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(flags, parts, strict=True)
    )


def write_rec(folder, records, name="train"):
    """`records` are (key, label, image). Returns each key's offset."""
    folder.mkdir(exist_ok=True)
    data, offsets = bytearray(), {}
    for record in records:
        offsets[record[0]] = len(data)
        data += frames(*record)
    (folder / f"{name}.rec").write_bytes(data)
    write_idx(folder, offsets, name)
    return offsets


def write_idx(folder, offsets, name="train"):
    (folder / f"{name}.idx").write_text("".join(f"{k}\t{v}\n" for k, v in offsets.items()))


def insightface(labels, images):
    """The images, then a record for each run of one label, then record 0."""
    end = len(labels) + 1
    starts = [key for key in range(1, end) if key == 1 or labels[key - 1] != labels[key - 2]]
    ranges = zip(starts, [*starts[1:], end], strict=True)
    return [
        *zip(range(1, end), labels, images, strict=True),
        *((key, list(span), b"") for key, span in enumerate(ranges, start=end)),
        (0, [end, end + len(starts)], b""),
    ]


def packed(value, protocol=-1):
    parts = (b"name.jpg", pickle.dumps(value, protocol))
    return b"".join(struct.pack("<I", len(part)) + part for part in parts)


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def write_people(root, count, each=2):
    names = [f"p{person:02}/{shot}.jpg" for person in range(count) for shot in range(each)]
    write_files(root, {name: noise(seed) for seed, name in enumerate(names)})
    return names
