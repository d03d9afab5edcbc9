import contextlib
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.domains.images.formats import encode, open_data, write_files
from trainers.domains.images import decode
from trainers.domains.images.decode import Preprocessing, UnknownRange, Unreadable, decode_image
from trainers.errors import DamagedSample, InputError

GREY = np.linspace(0, 255, 256).astype(np.uint8).reshape(8, 32)
WIDE = GREY.astype(np.uint16)
COLOR = np.random.default_rng(0).integers(256, size=(8, 32, 3), dtype=np.uint8)


def saved(pixels, kind, mode=None, **options):
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def color_png(values):
    """Of 16 bits, which Pillow doesn't write."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    head = struct.pack(">IIBBBBB", 32, 8, 16, 2, 0, 0, 0)
    chunks = (b"IHDR" + head, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def unsigned_tiff(values):
    signed = struct.pack("<HHIH", 339, 3, 1, 2)
    return saved(values.view(np.int32), "tiff").replace(signed, signed[:-2] + b"\1\0")


def read(data, pixel_range=None, channels=3):
    return decode_image(data, Preprocessing((channels, 8, 32), None, pixel_range))


PLAIN = {
    **{kind: saved(GREY, kind) for kind in ("ppm", "jpeg2000", "tga", "pcx", "dib")},
    "palette": saved(GREY, "png", "P"),
    "RGBA": saved(GREY, "png", "RGBA"),
    "CMYK": saved(GREY, "tiff", "CMYK"),
    "webp": saved(GREY, "webp", lossless=True),
    "16-bit PNG": saved(WIDE * 257, "png"),
    "16-bit PGM": saved(WIDE * 257, "ppm"),
    "16-bit color": color_png(np.dstack([WIDE * 257] * 3)),
    "big-endian": saved((WIDE * 257).astype(">u2"), "tiff"),
    "12-bit PGM": b"P5 32 8 4095\n" + (WIDE * 16 + 8).astype(">u2").tobytes(),
    "16 bits in 32": saved(GREY.astype(np.int32) * 257, "tiff"),
    "float": saved(np.float32(GREY / 255), "tiff"),
    "PFM": saved(np.float32(GREY / 255), "ppm"),
}


@pytest.mark.parametrize("kind", PLAIN)
def test_every_kind_of_image_gives_the_same_pixels(kind):
    assert (read(PLAIN[kind]) == GREY).all()


RANGED = {
    "like 12-bit": (saved(WIDE * 16, "png"), (0, 4095)),
    "like 14-bit": (saved(WIDE * 64, "tiff"), (0, 16383)),
    "like 10-bit": (color_png(np.dstack([WIDE * 4] * 3)), (0, 1023)),
    "float image .* like 8-bit": (saved(np.float32(GREY), "tiff"), (0, 255)),
    "float image .* -1 to 1": (saved(np.float32(GREY / 127.5 - 1), "tiff"), (-1, 1)),
    "32-bit image .* like 8-bit": (saved(np.int32(GREY), "tiff"), (0, 255)),
    "from -100 to 155": (saved(np.int32(GREY) - 100, "tiff"), (-100, 155)),
    "like 32-bit": (unsigned_tiff(np.uint32(GREY) << 24), (0, 2**32 - 1)),
}


@pytest.mark.parametrize("cause", RANGED)
def test_another_range_is_refused_with_the_setting_that_reads_it(cause):
    data, (black, white) = RANGED[cause]
    with pytest.raises(UnknownRange, match=rf"{cause}.*pixel_range=\[{black},{white}\]"):
        read(data)
    assert (read(data, (black, white)) == GREY).all()
    assert (read(PLAIN["12-bit PGM"], (black, white)) == GREY).all()


def test_a_dim_image_is_judged_by_the_others(tmp_path):
    dim, bright = (saved(np.full((4, 4), value, np.uint16), "png") for value in (2560, 60_000))
    write_files(tmp_path, {"a/1.png": dim, "b/1.png": encode(GREY)})
    with pytest.raises(InputError, match=r"a/1\.png: it is a 16-bit image") as refusal:
        open_data("image_folder", tmp_path).train[0]
    assert not isinstance(refusal.value, DamagedSample)  # which could be skipped
    assert (open_data("image_folder", tmp_path, pixel_range=[0, 4095]).train[0][0] == 160).all()
    write_files(tmp_path, {"b/2.png": bright})
    assert (open_data("image_folder", tmp_path).train[0][0] == 10).all()


@pytest.mark.parametrize(("mode", "kind"), [("1", "png"), ("CMYK", "jpeg"), ("LA", "png")])
def test_black_and_white_stay_so(mode, kind):
    halves = np.tile(np.uint8([0, 255]).repeat(16), (8, 1))
    # Black all over, and transparent where it should show white.
    pixels = np.dstack([0 * halves, 255 - halves]) if mode == "LA" else halves
    assert (read(saved(pixels, kind, mode, quality=100)) == halves).all()


def orientation(number):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F], exif[0x011A] = number, "A maker", 72.0
    return exif.tobytes()


@pytest.mark.parametrize("kind", ["jpeg", "png", "tiff", "avif"])
def test_images_are_turned_upright(kind):
    for number in range(1, 9):
        data = saved(COLOR[:, :8], kind, exif=orientation(number))
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert (decode_image(data, Preprocessing((3, 8, 8))).transpose(1, 2, 0) == upright).all()


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
@pytest.mark.filterwarnings("ignore")
def test_a_broken_exif_block_is_no_damage(kind):
    whole, expected = orientation(1), read(saved(COLOR, kind))
    blocks = [b"Exif\0\0garbage!", *(whole[:end] for end in range(6, len(whole), 3))]
    blocks += [whole[:at] + b"\xff" + whole[at + 1 :] for at in range(6, len(whole))]
    for block in blocks:
        assert (read(saved(COLOR, kind, exif=block)) == expected).all()


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True, "quality": 30}])
def test_the_fast_decoder_gives_pillows_pixels(mode, options, monkeypatch):
    for subsampling, (height, width) in zip((0, 1, 2, 2), [(8, 32), (7, 3), (7, 31), (2, 2)]):  # noqa: B905
        data = saved(COLOR[:height, :width], "jpeg", mode, subsampling=subsampling, **options)
        for wanted in ("RGB", "L"):
            with monkeypatch.context() as patch:
                if mode in ("L", wanted):
                    patch.delattr(decode, "_load")
                pixels = decode_image(data, Preprocessing((len(wanted), height, width)))
            expected = np.atleast_3d(Image.open(io.BytesIO(data)).convert(wanted))
            assert (pixels.transpose(1, 2, 0) == expected).all()


def test_the_fast_decoder_accepts_what_pillow_does():
    whole, draw = saved(COLOR, "jpeg"), np.random.default_rng(0)
    for at in range(2, len(whole), 5):
        for data in (whole[:at], whole[:at] + draw.bytes(1) + whole[at + 1 :]):
            outcomes = []
            for vary in (None, Preprocessing((3, 8, 32)).fit):  # the second goes by Pillow
                with contextlib.suppress(Unreadable):
                    outcomes.append(decode_image(data, Preprocessing((3, 8, 32)), vary).tobytes())
            assert outcomes[:1] == outcomes[1:]


def test_a_format_that_is_not_read_is_named():
    with pytest.raises(Unreadable, match="HEIC"):
        read(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64))
    with pytest.raises(Unreadable, match="TIFF"):
        read(b"II*\0" + bytes(64))


def test_a_16_bit_tiff_whose_zero_is_white_is_not_read_as_a_negative():
    ramp = Image.fromarray(np.array([[0, 65535]] * 2, np.uint16))
    ramp.save(file := io.BytesIO(), "TIFF", tiffinfo={262: 0})
    assert Image.open(file).tag_v2[262] == 0
    assert (
        decode_image(file.getvalue(), Preprocessing((1, 2, 2))).flatten().tolist() == [255, 0] * 2
    )
