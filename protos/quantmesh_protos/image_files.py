"""Reads an image file as a person sees it: upright, in RGB, and with white behind whatever is transparent.

The gateway checks a file with this, and the worker reads it with the same code.
"""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError

# Pillow's other readers are not tried. Some of them run external programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# With these values of EXIF's orientation, the stored rows are the columns.
_TRANSPOSED = (5, 6, 7, 8)
_TOO_LARGE = (
    f"the image has more than {limits.IMAGE_PIXELS:,} pixels, or {limits.IMAGE_SIDE:,} on a side; scale it down"
)


def read_size(file: bytes) -> tuple[int, int]:
    """Gives an image's width and height when it is upright. It decodes no pixels."""
    with _opened(file) as image:
        width, height = image.size
        return (height, width) if _orientation(image) in _TRANSPOSED else (width, height)


def check_pixels(file: bytes) -> None:
    """Refuses a file whose pixels cannot all be decoded."""
    with _opened(file) as image:
        image.load()


def read_rgb(file: bytes) -> Image.Image:
    """Decodes an image, or the first frame of an animation."""
    with _opened(file) as image:
        return to_rgb(image)


def to_rgb(image: Image.Image) -> Image.Image:
    upright = ImageOps.exif_transpose(image) if _orientation(image) != 1 else image
    if upright.mode.startswith("I"):
        upright = _grey_to_8_bits(upright)
    if not upright.has_transparency_data:
        return upright.convert("RGB")
    white = Image.new("RGBA", upright.size, "white")
    return Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")


def to_png(image: Image.Image) -> bytes:
    """Makes a file of an image that a program holds in memory."""
    file = io.BytesIO()
    pixels = to_rgb(image)
    pixels.info = {}
    pixels.save(file, "PNG", compress_level=1)
    return file.getvalue()


@contextlib.contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS or max(image.size) > limits.IMAGE_SIDE:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InvalidArgumentError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise InvalidArgumentError("the image is no PNG, JPEG, WebP or GIF file, or its start is damaged") from None
    except MemoryError:
        raise
    except Exception as error:
        # Pillow's readers raise nothing narrower for a damaged file.
        raise InvalidArgumentError(f"the image is damaged: {error!s:.200}") from None


def _orientation(image: Image.Image) -> object:
    """Reads EXIF's orientation. The PNG reader's own method would decode all pixels to look for it behind them."""
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16 bits of grey down. Pillow's own conversion would make all but the darkest values white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    grey[values == image.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)
