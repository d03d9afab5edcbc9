"""Brings 16-bit, 32-bit and float images to 8 bits. Pillow's own conversion clips them."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION as PHOTOMETRIC
from PIL.TiffImagePlugin import SAMPLEFORMAT, TiffImageFile

Range = tuple[float, float]
_SCALED = "scaled by Pillow to"
_OVERSHOOT = 0.05  # resampling leaves floats a little outside their range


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
