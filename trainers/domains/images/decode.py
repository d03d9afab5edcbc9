"""Decodes image files of any usual format, depth and orientation into arrays of one shape."""

import io
import math
import re
import warnings
from collections.abc import Callable, Sequence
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
# Only these are opened. Pillow goes by content, and would hand a PostScript program named x.jpg to
# Ghostscript.
FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "JPEG2000", "QOI", "PCX")
_FORMATS_WITHOUT_SIGNATURE = ("DIB", "TGA")
#: Why Pillow doesn't know a file, by a pattern for its first bytes.
_WHY_UNKNOWN = {
    rb"": "it is empty",
    rb"....ftyp(hei|hev|m[is]f1).*": "it is a HEIC photo, which must be converted to JPEG or PNG",
    rb"(II[*+]\0|MM\0[*+]).*": "it is a TIFF that is damaged, or has float color or 64-bit values",
    rb".*": "it is not an image, or not in a format that is read",
}
#: What turns an image upright, by its EXIF orientation.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SCALED = "scaled by Pillow to"  # a key of our own in an image's `info`
_OVERSHOOT = 0.05  # resampling leaves floats a little outside their range

# Pillow warns well below the limit that is enforced here, and of metadata that isn't needed.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.(Tiff|Jpeg)ImagePlugin")

Shape = tuple[int, int, int]  # channels, height and width
Range = tuple[float, float]  # the values of black and of white
#: Brings a decoded image to the model's size.
Fit = Callable[[Image.Image], Image.Image]


class Unreadable(Exception):
    """An image or record is damaged. The message says why, and whoever catches it adds where."""


class UnknownRange(Exception):
    """An image isn't damaged, but doesn't say which of its values are black and white."""


@dataclass(frozen=True)
class Preprocessing:
    """How a file becomes the model's input when nothing is random."""

    shape: Shape
    center_crop: float | None = None
    #: Black and white in images of more than 8 bits.
    pixel_range: Range | None = None

    def describe(self) -> dict[str, Any]:
        """Return these steps as JSON values, for whoever deploys the model."""
        channels, height, width = self.shape
        colours = "RGB" if channels == 3 else "grey"
        about: dict[str, Any] = {"colours": colours, "height": height, "width": width}
        if self.pixel_range:
            about["pixel_range"] = list(self.pixel_range)
        if self.center_crop is None:
            return about | {"resize": "bilinear stretch"}
        down, across = self._covered
        if height == width:
            resize = "bilinear to shorter_side, then center crop"
            return about | {"resize": resize, "shorter_side": down}
        resize = "bilinear to just cover covered_height and covered_width, then center crop"
        return about | {"resize": resize, "covered_height": down, "covered_width": across}

    def cut(self, image: Image.Image) -> Image.Image:
        """Return the part of the image that shows the sample, before any other step."""
        return image

    def fit(self, image: Image.Image) -> Image.Image:
        """Return the image at the model's size."""
        _, height, width = self.shape
        if self.center_crop is None:
            size = (width, height)
            return image if image.size == size else image.resize(size, BILINEAR)
        # The sizes and rounding of torchvision's Resize and CenterCrop, in one pass.
        down, across = self._covered
        down, across = (
            max(down, across * image.height // image.width),
            max(across, down * image.width // image.height),
        )
        left, top = round((across - width) / 2), round((down - height) / 2)
        x, y = image.width / across, image.height / down
        right, bottom = min((left + width) * x, image.width), min((top + height) * y, image.height)
        return image.resize((width, height), BILINEAR, (left * x, top * y, right, bottom))

    @property
    def _covered(self) -> tuple[int, int]:
        """The height and width that an image is resized to cover, before its center is cropped."""
        share = self.center_crop or 1
        return int(self.shape[1] / share), int(self.shape[2] / share)


def image_shape(channels: int, size: int | Sequence[int]) -> Shape:
    """Return the shape for `dataset.image_size`, which is a square's side or a height and width."""
    height, width = size if isinstance(size, Sequence) else (size, size)
    return channels, height, width


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_NAME.fullmatch(name))


def decode_image(
    data: bytes,
    preprocessing: Preprocessing,
    fit: Fit | None = None,
    others_fill_range: Callable[[], bool] = lambda: False,
) -> NDArray[np.uint8]:
    """Return the upright image as (channels, height, width).

    Args:
        data: The content of an image file.
        preprocessing: Gives the shape.
        fit: Takes the place of `preprocessing.fit` in training.
        others_fill_range: Tells whether `fills_range` holds for any image of the same data set.
    """
    channels, height, width = preprocessing.shape
    only_stretches = type(preprocessing) is Preprocessing and not preprocessing.center_crop
    pixels = _decode_ready_jpeg(data, preprocessing.shape) if only_stretches and not fit else None
    if pixels is None:
        try:
            image = _load(data, preprocessing, others_fill_range)
        except UnknownRange:
            raise
        except Exception as error:  # Pillow's parsers raise many kinds on damaged files
            raise Unreadable(_cause_of(error, data)) from error
        image = (fit or preprocessing.fit)(preprocessing.cut(image))
        pixels = np.frombuffer(image.tobytes(), np.uint8)
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)


def fills_range(data: bytes) -> bool:
    """Return whether the image has more than 8 bits, and uses much of their usual range."""
    with suppress(Exception):
        values = _deep_values(_open(data), None)
        if values is not None:
            _usual_range(values, lambda: False)  # raises for a dim image
            return bool(values.any())
    return False


def _cause_of(error: Exception, data: bytes) -> str:
    if isinstance(error, Image.UnidentifiedImageError):
        start = data[:16]
        return next(why for form, why in _WHY_UNKNOWN.items() if re.fullmatch(form, start, re.S))
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_MANY_PIXELS
    return str(error) or type(error).__name__


def _decode_ready_jpeg(data: bytes, shape: Shape) -> NDArray[np.uint8] | None:
    """Decode a JPEG that needs no turning, resizing or converting. Return None for any other file.

    The pixels are the same as Pillow's, and take half the time.
    """
    if not data.startswith(b"\xff\xd8") or b"Exif\0" in data or b":Orientation" in data:
        return None
    with suppress(ValueError, KeyError):  # Pillow decides what is damaged, and says why
        height, width, colors, _ = simplejpeg.decode_jpeg_header(data)
        wants_rgb = shape[0] == 3
        if (height, width) == shape[1:] and (colors == "Gray" or (colors == "YCbCr" and wants_rgb)):
            return simplejpeg.decode_jpeg(data, "RGB" if wants_rgb else "GRAY")
    return None


def _open(data: bytes) -> ImageFile.ImageFile:
    image = Image.open(io.BytesIO(data), formats=(*FORMATS, *_FORMATS_WITHOUT_SIGNATURE))
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _load(
    data: bytes, preprocessing: Preprocessing, others_fill_range: Callable[[], bool]
) -> Image.Image:
    """Return the image at its own size: upright, opaque, and in the model's colors."""
    given = preprocessing.pixel_range
    mode = "L" if preprocessing.shape[0] == 1 else "RGB"
    file = _open(data)
    values = _deep_values(file, (lambda: _open(data)) if given else None)
    file.load()
    image: Image.Image = file
    if values is not None:
        image = _to_8_bits(file, values, given or _usual_range(values, others_fill_range))
    with suppress(Exception):  # it has no orientation, or its EXIF block is broken
        image = image.transpose(_UPRIGHT[file.getexif()[ExifTags.Base.Orientation]])
    if image.has_transparency_data:  # Pillow would show what is under transparent pixels
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


# Images of 16 or 32 bits, and of floats. Pillow's own conversion to 8 bits would clip them.


def _deep_values(
    image: ImageFile.ImageFile, reopen: Callable[[], Any] | None
) -> NDArray[Any] | None:
    """Return the values of an image that is not loaded yet, if they have more than 8 bits.

    Pillow keeps only the high bytes of 16-bit colors. With `reopen`, the low ones are read too.
    """
    codec, _, _, layout = image.tile[0] if image.tile else ("", 0, 0, "")
    is_ppm = str(codec).startswith("ppm")
    if is_ppm and image.mode == "I":  # Pillow scales it by the range in its header
        image.info[_SCALED] = (0, 65535)
    if isinstance(image, TiffImageFile) and image.mode == "I":
        is_signed = image.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 2
        return np.asarray(image).view(np.int32 if is_signed else np.uint32)
    if image.mode.startswith(("I", "F")):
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


def _usual_range(values: NDArray[Any], others_fill_range: Callable[[], bool]) -> Range:
    """Return the usual range for the values' type, or raise `UnknownRange` if they don't suit it.

    A dim image may really have fewer bits, and would lose its levels. It is accepted only if other
    images of its data set fill the range.
    """
    is_float, low, high = values.dtype.kind == "f", values.min().item(), values.max().item()
    white, slack = (1, _OVERSHOOT) if is_float else (65535, 0)
    fits = -slack <= low and high <= white + slack
    if fits and (high == 0 or high >= white / 4 or others_fill_range()):
        return 0, white
    kind = "float" if is_float else f"{8 * values.itemsize}-bit"
    black_guess, white_guess, like = low, high, ""
    if low >= 0 and 1 < high < math.inf:
        bits = max(8, math.ceil(high).bit_length())
        black_guess, white_guess, like = 0, 2**bits - 1, f", like {bits}-bit data"
    if not (fits or high > low):  # the image is of one value, or has a NaN
        black_guess, white_guess = 0, 1
    raise UnknownRange(
        f"it is a {kind} image with values from {low:.6g} to {high:.6g}{like}, where 0 to {white} "
        "is usual. Say which values are black and white, as in "
        f"'dataset.pixel_range=[{black_guess:.10g},{white_guess:.10g}]'."
    )


def _to_8_bits(image: Image.Image, values: NDArray[Any], pixel_range: Range) -> Image.Image:
    """Scale the values to 8 bits. Those outside the range are clipped, and NaN is black."""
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
    """Swap the byte order in a decoder's arguments, so that Pillow keeps the low bytes."""
    if not isinstance(layout, str):
        return (_other_byte(layout[0]), *layout[1:])
    return layout[:-1] + ("L" if layout.endswith("B") else "B")
