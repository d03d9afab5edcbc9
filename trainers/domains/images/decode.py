"""Decodes image files of any usual format, depth and orientation into arrays of one shape."""

import io
import math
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
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION as PHOTOMETRIC
from PIL.TiffImagePlugin import SAMPLEFORMAT, TiffImageFile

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

Range = tuple[float, float]
_SCALED = "scaled by Pillow to"
_OVERSHOOT = 0.05  # resampling leaves floats a little outside their range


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


class UnknownRange(Exception):
    """The file doesn't say which values are black and white. It isn't damaged."""


def deep_values(
    image: ImageFile.ImageFile, reopen: Callable[[], Any] | None
) -> NDArray[Any] | None:
    """The values of an image that is not loaded yet, if they have more than 8 bits.

    Pillow keeps only the high bytes of 16-bit colors. With `reopen`, the low ones are read too.
    """
    codec, _, _, layout = image.tile[0] if image.tile else ("", 0, 0, "")
    is_ppm = str(codec).startswith("ppm")
    if is_ppm and image.mode == "I":  # Pillow scales it by the range in its header
        image.info[_SCALED] = (0, 65535)
    if isinstance(image, TiffImageFile) and image.mode == "I":
        is_signed = image.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 2
        return np.asarray(image).view(np.int32 if is_signed else np.uint32)
    if image.mode[0] in "IF":
        return np.asarray(image)
    if not re.search("65535" if is_ppm else ";16[BLN]", str(layout)):
        return None
    values = np.asarray(image)[..., :3].astype(np.uint16) << 8
    if reopen:
        if not re.search(r"RGB[AX]?;16", str(layout)):
            raise ValueError("its 16 bits can't be read. Save it as a gray or RGB PNG or TIFF")
        again = reopen()
        again.tile = [tile._replace(args=_other_byte(tile.args)) for tile in again.tile]
        values |= np.asarray(again)[..., :3]
    return values


def usual_range(values: NDArray[Any], others_fill: Callable[[], bool]) -> Range:
    """A dim image is only believed if `others_fill` that range, or it would lose its levels."""
    is_float, low, high = values.dtype.kind == "f", values.min().item(), values.max().item()
    white, slack = (1, _OVERSHOOT) if is_float else (65535, 0)
    fits = -slack <= low and high <= white + slack
    if fits and (high == 0 or high >= white / 4 or others_fill()):
        return 0, white
    kind = "float" if is_float else f"{8 * values.itemsize}-bit"
    guess, like = [low, high], ""
    if low >= 0 and 1 < high < math.inf:
        bits = max(8, math.ceil(high).bit_length())
        guess, like = [0, 2**bits - 1], f", like {bits}-bit data"
    raise UnknownRange(
        f"it is a {kind} image with values from {low:.6g} to {high:.6g}{like}, where 0 to {white} "
        "is usual. Say which values are black and white, as in "
        "'dataset.pixel_range=[{:.10g},{:.10g}]'.".format(*guess if fits or high > low else (0, 1))
    )


def to_bytes(image: Image.Image, values: NDArray[Any], pixel_range: Range) -> Image.Image:
    """Values outside the range are clipped, and NaN is black."""
    black, white = image.info.get(_SCALED, pixel_range)
    if values.dtype.kind == "f":
        levels = np.nan_to_num((values - black) * (255 / (white - black))) + 0.5
    else:
        levels = (values - float(black)) * (256 / (white - black + 1))
    pixels = levels.clip(0, 255).astype(np.uint8)
    white_is_zero = isinstance(image, TiffImageFile) and image.tag_v2.get(PHOTOMETRIC) == 0
    result = Image.fromarray(~pixels if white_is_zero else pixels)
    if image.mode == "RGBA":
        result.putalpha(image.getchannel("A"))
    return result


def _other_byte(layout: Any) -> Any:
    if not isinstance(layout, str):
        return (_other_byte(layout[0]), *layout[1:])
    return layout[:-1] + ("L" if layout.endswith("B") else "B")
