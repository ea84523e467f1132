"""Decodes one encoded image with Pillow: upright, on white, and as uint8 of a given shape."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from trainer.base.errors import UsageError

# From a picture's width and height to the left, top, right and bottom of the part to use.
Crop = Callable[[int, int], tuple[int, int, int, int]]
# JSON about some images. `sizes` has the first two heights and widths, `colour` tells if any has
# it, and `least` and `most` are of those with over 8 bits. Sizes and values end in a file's name.
Survey = dict[str, Any]

# Pillow has readers for dozens more, and one of them runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_MAGIC = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|BM.{4}\0{4}|RIFF.{4}WEBP", re.S
)
_GREY = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
_ORIENTATION = 0x0112
# Of 16-bit colours Pillow keeps the high bytes. Told of the other byte order, it keeps the low.
_LOW_BYTES = {"LA;16B": "RGBA"} | {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in ("BL", "LB", "NB")
}


def is_picture(start: bytes) -> bool:
    return bool(_MAGIC.match(start))


def survey(data: bytes, name: str) -> Survey:
    """Decodes the whole image, which finds any damage early."""
    with _opened(data, name) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # A JPEG then decodes at an eighth of its size.
        values = _deep_values(image, data)
        image.load()
        if image.format == "TIFF":  # Pillow turns these upright as it loads them.
            width, height = image.size
        elif image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8):
            width, height = height, width
        if image.mode == "F":
            raise ValueError("its pixels are floats")
        has_colour = image.mode not in _GREY
        if image.mode == "P":
            pixels = np.asarray(image.convert("RGBA"))
            has_colour = bool((pixels[..., :3] != pixels[..., :1]).any())
        found = {"sizes": [[height, width, name]], "colour": has_colour}
        if values is None:
            return found
        return found | {"least": [int(values.min()), name], "most": [int(values.max()), name]}


def extend(seen: Survey, one: Survey) -> None:
    """Adds the survey of one image to that of others."""
    sizes: Any = seen.setdefault("sizes", one["sizes"])
    if len(sizes) == 1 and sizes[0][:2] != one["sizes"][0][:2]:
        sizes += one["sizes"]
    for key, keep in (("colour", max), ("least", min), ("most", max)):
        if key in one:
            seen[key] = keep(seen[key], one[key]) if key in seen else one[key]


def decode(
    data: bytes,
    name: str,
    shape: Sequence[int],
    bits: int,
    centre: float,
    crop: Crop | None,
    is_mask: bool = False,
) -> np.ndarray:
    """The part that `crop` chooses or else the share `centre` of the middle, scaled to `shape`.

    An image of more than 8 bits is taken to use `bits` of them. A mask keeps its values, which are
    classes: they are never blended, and a palette's numbers do not become shades of grey.
    """
    height, width, channels = shape
    resampling = Image.Resampling.NEAREST if is_mask else Image.Resampling.BILINEAR
    with _opened(data, name) as image:
        if crop is None and not is_mask:
            image.draft(None, (2 * max(height, width),) * 2)
        values = _deep_values(image, data)
        ImageOps.exif_transpose(image, in_place=True)
        if values is not None:
            pixels = (values.clip(0, 2**bits - 1) >> (bits - 8)).astype(np.uint8)
            if image.mode == "RGBA":
                pixels = np.dstack([pixels, np.asarray(image)[..., 3]])
            image = Image.fromarray(pixels)
        if is_mask and image.mode == "P" and channels == 1:
            image = Image.fromarray(np.asarray(image))
        if image.has_transparency_data and not is_mask:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        if crop:
            image = image.crop(crop(*image.size)).resize((width, height), resampling)
        elif image.size != (width, height) or centre < 1:
            image = ImageOps.fit(image, (width, height), resampling, (1 - centre) / 2)
        return np.asarray(image).reshape(shape)


def _deep_values(image: Any, data: bytes) -> np.ndarray | None:
    """The upright values, less any alpha, of an unloaded image that has more than 8 bits."""
    if image.mode.startswith("I"):
        return np.asarray(ImageOps.exif_transpose(image), np.int32)
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return None
    args = image.tile[0].args
    packing = args if image.format == "PNG" else args[0]
    if not (other := _LOW_BYTES.get(packing)):
        return None
    again: Any = Image.open(io.BytesIO(data))
    args = other if image.format == "PNG" else (other, *args[1:])
    again.tile = [tile._replace(args=args) for tile in again.tile]
    high, low = (np.asarray(ImageOps.exif_transpose(one), np.int32) for one in (image, again))
    return high[..., :3] << 8 | (low[..., 1:2] if packing == "LA;16B" else low[..., :3])


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if "exif" in image.info:  # Pillow would write the tags anew, which a mistyped one prevents.
            image.getexif()
            del image.info["exif"]
        yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = f"it is not {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}" if unknown else error
        raise UsageError(
            f"{name} cannot be read as an image: {cause}. Replace or remove it."
        ) from None
