import contextlib

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from hypothesis import given, strategies
from PIL import ImageDraw

from tests.models.tiny_vision import IMAGE_TOKEN, TILE_TOKENS, build_vision_model, noise, saved
from tests.support.hub import VISION, snapshot
from tests.support.reference import greedy, load, relative_error, run_together, transformers_model
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, Image, Message
from wasmllm.text.images import FORMATS, MAX_IMAGE_BYTES, MAX_IMAGES, decode_image


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return load(build_vision_model(tmp_path_factory.mktemp("vision") / "model"))


@pytest.fixture(scope="module")
def real():
    return load(snapshot(VISION), threads=2)


def asking(*parts):
    content = (Image(saved(part)) if isinstance(part, PIL.Image.Image) else part for part in parts)
    return Chat((Message("user", tuple(content)),))


def test_chats_with_and_without_images_in_one_batch_equal_transformers(tiny):
    pictures = [[noise(90, 50), noise(64, 70)], [noise(200, 40)], []]
    prompts = [tiny.prepare(asking("Look: ", *images, "What is <image>?")) for images in pictures]
    assert [prompt.image_tokens for prompt in prompts] == [10 * TILE_TOKENS, 3 * TILE_TOKENS, 0]
    sequences = [list(prompt.tokens) for prompt in prompts]
    actual = run_together(tiny.runner, sequences, attachments=[p.attachment for p in prompts])
    reference = transformers_model(tiny.directory.path, "AutoModelForImageTextToText")
    processor = transformers.Idefics3ImageProcessorPil.from_pretrained(tiny.directory.path)
    for images, tokens, logits in zip(pictures, sequences, actual, strict=True):
        pixels = processor(images=[images], return_tensors="pt") if images else {}
        with torch.inference_mode():
            expected = reference(torch.tensor([tokens]), **pixels).logits[0].numpy()
        assert relative_error(logits, expected) < 1e-4


def test_equal_tokens_with_other_pixels_do_not_share_kv(tiny):
    first, again, other = (tiny.prepare(asking(noise(width, 20))) for width in (20, 20, 21))
    assert first.tokens == other.tokens
    assert first.tokens.count(IMAGE_TOKEN) == TILE_TOKENS
    assert first.attachment.digest == again.attachment.digest != other.attachment.digest


def test_the_real_model_answers_a_question_about_a_drawing(real):
    drawing = PIL.Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(drawing).ellipse((48, 48, 208, 208), fill="red")
    prompt = real.prepare(asking(drawing, "What color is the circle?"))
    assert prompt.image_tokens == 64
    assert "red" in real.tokenizer.decode(greedy(real, prompt, 12)).lower()


def test_the_real_models_tokens_equal_its_processors(real):
    photo = PIL.Image.linear_gradient("L").resize((2100, 900)).convert("RGB")
    processor = transformers.AutoProcessor.from_pretrained(snapshot(VISION))
    content = [{"type": "image", "image": photo}, {"type": "text", "text": "What is it?"}]
    expected = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True
    )
    assert list(real.prepare(asking(photo, "What is it?")).tokens) == expected[0]


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000)])
def test_extreme_shapes(tiny, size):
    prompt = tiny.prepare(asking(noise(*size)))
    [logits] = run_together(tiny.runner, [prompt.tokens], attachments=[prompt.attachment])
    assert np.isfinite(logits).all()


def test_too_many_images(tiny):
    with pytest.raises(InferenceError, match=f"17 images, and the limit is {MAX_IMAGES}"):
        tiny.prepare(asking(*[noise(4, 4)] * 17))


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        *(("RGB", (200, 0, 0), format, (200, 0, 0)) for format in FORMATS),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("L", 100, "JPEG", (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("I;16", 100 * 256, "PNG", (100, 100, 100)),
    ],
)
def test_images_as_people_save_them(mode, colour, format, expected):
    image = decode_image(saved(PIL.Image.new(mode, (8, 8), colour), format), 64)
    np.testing.assert_allclose(image.getpixel((4, 4)), expected, atol=3)


def test_a_photo_is_turned_upright():
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    assert decode_image(saved(noise(30, 10), "JPEG", exif=exif), 64).size == (10, 30)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: b"", ErrorKind.INVALID_INPUT),
        (lambda: saved(noise(50, 50))[:500], ErrorKind.INVALID_INPUT),
        (lambda: saved(noise(8, 8), "TIFF"), ErrorKind.INVALID_INPUT),
        (lambda: bytes(MAX_IMAGE_BYTES + 1), ErrorKind.TOO_LONG),
        (lambda: saved(PIL.Image.new("1", (8001, 8000))), ErrorKind.TOO_LONG),
    ],
)
def test_a_bad_image_is_refused(make, kind):
    with pytest.raises(InferenceError) as refusal:
        decode_image(make(), 64)
    assert refusal.value.kind is kind


@given(strategies.sampled_from(FORMATS), strategies.integers(0, 200), strategies.binary(max_size=4))
def test_a_damaged_image_decodes_or_is_refused(format, position, patch):
    data = saved(noise(16, 16), format)
    with contextlib.suppress(InferenceError):
        assert decode_image(data[:position] + patch + data[position + 2 :], 64).mode == "RGB"
