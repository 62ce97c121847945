"""Decoding a guest's images, within limits."""

import io

from PIL import Image, ImageOps

from wasmllm.errors import ErrorKind, InferenceError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
"""Pillow's other decoders, one of which starts Ghostscript, are not for untrusted bytes."""

MAX_IMAGES = 16
MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 64_000_000


def decode_image(data: bytes, longest_edge: int) -> Image.Image:
    """The first frame, upright and in RGB. A large JPEG may shrink towards `longest_edge`."""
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
        image.draft(None, (longest_edge, longest_edge))
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except InferenceError:
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels from None
    except Exception:  # Each decoder has its own ways of failing.
        raise InferenceError(
            ErrorKind.INVALID_INPUT,
            "an image is damaged or of another format; send a whole PNG, JPEG, WebP or GIF file",
        ) from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = image.point(lambda value: value / 256)  # Conversion alone would clip it to white.
    if not image.has_transparency_data:
        return image.convert("RGB")
    page = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(page, image.convert("RGBA")).convert("RGB")
