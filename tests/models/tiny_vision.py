"""A tiny random Idefics3, and pictures to show it."""

import io
import random

from PIL import Image

from tests.support.tiny_models import LLAMA_FAMILY, Recipe, build_model, edit_json
from tests.support.tiny_tokenizers import VOCABULARY_SIZE

TILE_SIZE = 32
TILE_TOKENS = 4
IMAGE_TOKEN = 3

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<|im_end|>{% endfor %}"
)


def build_vision_model(directory):
    text = {**LLAMA_FAMILY["llama"].config, "vocab_size": VOCABULARY_SIZE, "model_type": "llama"}
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": TILE_SIZE, "patch_size": 8}
    config = {"text_config": text, "vision_config": vision, "image_token_id": IMAGE_TOKEN}
    build_model(Recipe("Idefics3ForConditionalGeneration", config), directory)
    edit_json(directory / "tokenizer_config.json", chat_template=_TEMPLATE)
    edit_json(
        directory / "preprocessor_config.json",
        image_processor_type="Idefics3ImageProcessor",
        max_image_size={"longest_edge": TILE_SIZE},
        size={"longest_edge": 2 * TILE_SIZE},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.2, 0.3, 0.4],
    )
    return directory


def noise(width, height):
    return Image.frombytes(
        "RGB", (width, height), random.Random(width).randbytes(width * height * 3)
    )


def saved(image, format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()
