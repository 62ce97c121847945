"""Decoding a guest's images, within limits."""

import io

from PIL import Image, ImageOps

from wasmllm.errors import ErrorKind, InferenceError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
"""Pillow's other decoders, one of which starts Ghostscript, are not for untrusted bytes."""

MAX_IMAGES = 16
MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 64_000_000
MAX_IMAGE_EDGE = 65_535
"""As in JPEG and GIF. Each row has a cost of its own, however narrow it is."""

_ORDINARY_PIXELS = 4 << 20
_STRIP_PIXELS = 1 << 20


def decode_image(data: bytes, longest_edge: int) -> Image.Image:
    """The first frame, upright and in RGB. A large image shrinks towards `longest_edge`."""
    if len(data) > MAX_IMAGE_BYTES:
        raise InferenceError(
            ErrorKind.TOO_LONG,
            f"an image has {len(data)} bytes, and the limit is {MAX_IMAGE_BYTES}; scale it down",
        )
    too_many_pixels = InferenceError(
        ErrorKind.TOO_LONG, f"an image has more than {MAX_IMAGE_PIXELS} pixels; scale it down"
    )
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise too_many_pixels
        if max(image.size) > MAX_IMAGE_EDGE:
            message = f"an image has a side of more than {MAX_IMAGE_EDGE} pixels; scale it down"
            raise InferenceError(ErrorKind.TOO_LONG, message)
        image.draft(None, (longest_edge, longest_edge))
        image.load()  # A PNG may have its orientation after its pixels.
        small = _reduced(image, _factor(image, longest_edge))
        small.info = dict(image.info)
        ImageOps.exif_transpose(small, in_place=True)
        small.info = {}
        return small
    except (InferenceError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels from None
    except Exception:  # Each decoder has its own ways of failing.
        raise InferenceError(
            ErrorKind.INVALID_INPUT,
            "an image is damaged or of another format; send a whole PNG, JPEG, WebP or GIF file",
        ) from None


def _factor(image: Image.Image, longest_edge: int) -> int:
    """An image of an ordinary size is left for the model's own processor to scale."""
    is_large = image.width * image.height > _ORDINARY_PIXELS
    return max(1, max(image.size) // longest_edge) if is_large else 1


def _reduced(image: Image.Image, factor: int) -> Image.Image:
    """In strips, since each step on the way to RGB makes a copy."""
    width, height = image.size
    small = Image.new("RGB", (-(-width // factor), -(-height // factor)))
    rows = max(1, _STRIP_PIXELS // (width * factor)) * factor
    for top in range(0, height, rows):
        strip = _in_rgb(image.crop((0, top, width, min(height, top + rows))))
        small.paste(strip.reduce(factor), (0, top // factor))
    return small


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = image.point(lambda value: value / 256)  # Conversion alone would clip it to white.
    if not image.has_transparency_data:
        return image.convert("RGB")
    page = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(page, image.convert("RGBA")).convert("RGB")
