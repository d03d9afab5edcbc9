"""Encoded images as people have them, turned into arrays of one shape."""

import io
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from trainers.domains.images.levels import Range, UnknownRange, deep_values, to_bytes, usual_range

MAX_BYTES = 2**29
MAX_PIXELS = 150_000_000
TOO_MANY_BYTES = f"it is over the limit of {MAX_BYTES >> 20} MiB for an image"
IMAGE_SUFFIX = (
    r"\.(?:a?png|avif|bmp|dib|gif|j2[ck]|jfif|jp[2efgx]|jpeg|mpo|p[bfgnp]m|pcx|qoi|tga|tiff?|webp)"
)
UNREAD_SUFFIX = (
    r"\.(?:hei[cf]s?|hif|avifs|jx[lr]|wdp|bpg|exr|hdr|fits?|dcm|dicom|ps[bd]|xcf|eps|svg|dds|sgi"
    r"|ras|raw|dng|cr[23w]|n(?:ef|rw)|[as]rw|sr2|[eo]rf|rw[2l]|raf|pef|x3f|3fr|iiq)"
)
BILINEAR = Image.Resampling.BILINEAR

_TOO_MANY_PIXELS = f"it is over the limit of {MAX_PIXELS:,} pixels"
_IMAGE_NAME = re.compile(rf"[^.].*{IMAGE_SUFFIX}", re.IGNORECASE)
# Pillow goes by content, and would hand a PostScript program named x.jpg to Ghostscript.
FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "JPEG2000", "QOI", "PCX")
_UNSIGNED_FORMATS = ("DIB", "TGA")  # which have no signature
_UNKNOWN = {
    rb"": "it is empty",
    rb"....ftyp(hei|hev|m[is]f1).*": "it is a HEIC photo, which must be converted to JPEG or PNG",
    rb"(II[*+]\0|MM\0[*+]).*": "it is a TIFF that is damaged, or has float color or 64-bit values",
    rb".*": "it is not an image, or not in a format that is read",
}
_UPRIGHT = dict(zip((2, 4, 8, 3, 6, 5, 7), sorted(Image.Transpose), strict=True))  # by EXIF tag

# Pillow warns well below the limit that is enforced here, and of metadata that isn't needed.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.(Tiff|Jpeg)ImagePlugin")

Shape = tuple[int, int, int]


class Unreadable(Exception):
    """Says why. Whoever catches it knows which file and sample."""


@dataclass(frozen=True)
class Preprocessing:
    """How a file becomes the model's input when nothing is random."""

    shape: Shape
    center_crop: float | None = None
    #: Black and white in images of more than 8 bits.
    pixel_range: Range | None = None

    def describe(self) -> dict[str, Any]:
        """For whoever deploys the model."""
        channels, height, width = self.shape
        colours = "RGB" if channels == 3 else "grey"
        about: dict[str, Any] = {"colours": colours, "height": height, "width": width}
        about |= {"pixel_range": list(self.pixel_range)} if self.pixel_range else {}
        if self.center_crop is None:
            return about | {"resize": "bilinear stretch"}
        resize = "bilinear to shorter_side, then center crop"
        return about | {"resize": resize, "shorter_side": self._shorter_side}

    def fit(self, image: Image.Image) -> Image.Image:
        _, height, width = self.shape
        if self.center_crop is None:
            size = (width, height)
            return image if image.size == size else image.resize(size, BILINEAR)
        # The sizes and rounding of torchvision's Resize and CenterCrop, in one pass.
        across, down = (self._shorter_side * side // min(image.size) for side in image.size)
        left, top = round((across - width) / 2), round((down - height) / 2)
        x, y = image.width / across, image.height / down
        right, bottom = min((left + width) * x, image.width), min((top + height) * y, image.height)
        return image.resize((width, height), BILINEAR, (left * x, top * y, right, bottom))

    @property
    def _shorter_side(self) -> int:
        return int(max(self.shape[1:]) / (self.center_crop or 1))


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_NAME.fullmatch(name))


def decode_image(
    data: bytes,
    preprocessing: Preprocessing,
    vary: Callable[[Image.Image], Image.Image] | None = None,
    others_fill: Callable[[], bool] = bool,
) -> NDArray[np.uint8]:
    """The upright image as (channels, height, width).

    Args:
        data: The content of an image file.
        preprocessing: Gives the shape.
        vary: Takes the place of `preprocessing.fit` in training.
        others_fill: Tells whether any image of this one's data set `fills_range`.
    """
    channels, height, width = preprocessing.shape
    is_plain = not vary and type(preprocessing) is Preprocessing and not preprocessing.center_crop
    if not is_plain or (pixels := _ready_jpeg(data, preprocessing.shape)) is None:
        try:
            image = _load(data, preprocessing, others_fill)
        except UnknownRange:
            raise
        except Image.UnidentifiedImageError as error:
            causes = (x for start, x in _UNKNOWN.items() if re.fullmatch(start, data[:16], re.S))
            raise Unreadable(next(causes)) from error
        except Image.DecompressionBombError as error:
            raise Unreadable(_TOO_MANY_PIXELS) from error
        except Exception as error:  # Pillow's parsers raise many kinds on damaged files
            raise Unreadable(str(error) or type(error).__name__) from error
        pixels = np.frombuffer((vary or preprocessing.fit)(image).tobytes(), np.uint8)
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)


def fills_range(data: bytes) -> bool:
    """Whether the image has more than 8 bits, and shows that it has their usual range."""
    with suppress(Exception):
        values = deep_values(_open(data), None)
        return values is not None and bool(usual_range(values, bool) and values.any())
    return False


def _ready_jpeg(data: bytes, shape: Shape) -> NDArray[np.uint8] | None:
    """For a JPEG that needs only decoding, this gives Pillow's very pixels in half the time."""
    if data.startswith(b"\xff\xd8") and b"Exif\0" not in data and b":Orientation" not in data:
        with suppress(ValueError, KeyError):  # Pillow decides what is damaged, and says why
            height, width, colors, _ = simplejpeg.decode_jpeg_header(data)
            if (height, width) == shape[1:] and colors in ("Gray", shape[0] == 3 and "YCbCr"):
                return simplejpeg.decode_jpeg(data, "RGB" if shape[0] == 3 else "GRAY")
    return None


def _open(data: bytes) -> ImageFile.ImageFile:
    image = Image.open(io.BytesIO(data), formats=(*FORMATS, *_UNSIGNED_FORMATS))
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _load(
    data: bytes, preprocessing: Preprocessing, others_fill: Callable[[], bool]
) -> Image.Image:
    given, mode = preprocessing.pixel_range, "L" if preprocessing.shape[0] == 1 else "RGB"
    file = _open(data)
    values = deep_values(file, (lambda: _open(data)) if given else None)
    file.load()
    image: Image.Image = file
    if values is not None:
        image = to_bytes(file, values, given or usual_range(values, others_fill))
    with suppress(Exception):  # it has no orientation, or its EXIF block is broken
        image = image.transpose(_UPRIGHT[file.getexif()[ExifTags.Base.Orientation]])
    if image.has_transparency_data:  # Pillow would show what is under transparent pixels
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
