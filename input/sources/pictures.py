"""Encoded images as uint8 arrays of one shape."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from trainer.base.errors import UsageError

from .request import Layout, Request, notify

ARGS = ("channels",)
# Pillow has readers for dozens more, and one of them runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_GREY = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
_ORIENTATION = 0x0112


class Pictures:
    """A column of images, decoded when they are read."""

    dtype = np.dtype(np.uint8)

    def __init__(
        self, rows: int, shape: Sequence[int], fetch: Callable[[int], tuple[bytes, str]]
    ) -> None:
        """`fetch` gives a row's bytes and a name for it."""
        self.shape, self._fetch = (rows, *shape), fetch

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), *self.shape[1:]), np.uint8)
        for index, row in enumerate(rows.tolist()):
            out[index] = decode(*self._fetch(row), self.shape[1:])
        return out


def inspect(data: bytes, name: str) -> tuple[int, int, bool]:
    """An image's height, width and whether it has colour. Decoding it finds any damage early."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        width, height = image.size
        image.draft(None, (1, 1))  # A JPEG then decodes at an eighth of its size.
        image.load()
        if image.format == "TIFF":  # Pillow turns these upright as it loads them.
            width, height = image.size
        elif image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8):
            width, height = height, width
        if image.mode == "F":
            raise ValueError("its pixels are floats")
        if image.mode == "P":
            pixels = np.asarray(image.convert("RGBA"))
            return height, width, bool((pixels[..., :3] != pixels[..., :1]).any())
        return height, width, image.mode not in _GREY
    except _DAMAGE as error:
        raise _unreadable(name, error) from None


def decode(data: bytes, name: str, shape: Sequence[int]) -> np.ndarray:
    """An image upright, on white, and scaled and cropped about its centre to `shape`."""
    height, width, channels = shape
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        image.draft(None, (2 * max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(shape)
    except _DAMAGE as error:
        raise _unreadable(name, error) from None


def is_picture(start: bytes) -> bool:
    if start.startswith(
        (b"\x89PNG\r\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
    ):
        return True
    is_bmp = start[:2] == b"BM" and start[6:10] == bytes(4)
    return is_bmp or (start[:4] == b"RIFF" and start[8:12] == b"WEBP")


def survey(seen: dict[str, Any], facts: tuple[int, int, bool], name: str) -> None:
    """Adds what `inspect` found to `seen`, which keeps one image each of the first two sizes."""
    sizes = seen.setdefault("sizes", [])
    if len(sizes) < 2 and not any(size[:2] == [*facts[:2]] for size in sizes):
        sizes.append([*facts[:2], name])
    seen["colour"] = seen.get("colour", False) or facts[2]


def shape_for(seen: dict[str, Any], request: Request, like: Layout | None) -> tuple[int, ...]:
    """The shape to decode to: that of the training images, else the flags', else their own."""
    trained = (like or {}).get("shape", ())
    asked = request.choice("channels", ("1", "3"))
    channels = int(asked) if asked else 3 if seen["colour"] else 1
    sizes = seen["sizes"]
    if len(trained) == 3 and trained[2] in (1, 3):
        channels = int(asked or trained[2])
        if seen["colour"] and channels == 1 and not asked:
            notify("colour images are made grey, as the training images are.")
        if not request.image_size:
            if other := next((size for size in sizes if size[:2] != list(trained[:2])), None):
                notify(
                    f"images such as {other[2]} are scaled and cropped to the training images' "
                    f"{trained[1]}x{trained[0]}."
                )
            return (*trained[:2], channels)
    if request.image_size:
        return request.image_size, request.image_size, channels
    if len(sizes) > 1:
        told = " and ".join(f"{name} is {width}x{height}" for height, width, name in sizes)
        raise UsageError(f"The images differ in size: {told}. Choose one with --image_size=N.")
    return (*sizes[0][:2], channels)


def _unreadable(name: str, error: Exception) -> UsageError:
    unknown = isinstance(error, Image.UnidentifiedImageError)
    cause = f"it is not {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}" if unknown else error
    return UsageError(f"{name} cannot be read as an image: {cause}. Replace or remove it.")
