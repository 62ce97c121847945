"""Things to ask of `wasmllm serve` through OpenAI's client."""

import base64
import io

import pydantic
from PIL import Image

from tests.support.mock_server import stream
from tests.support.remote import DONE, delta

THOUGHTFUL = stream(
    *(delta(reasoning=text) for text in ("Let me", " see")),
    *(delta(content=text) for text in ("It is", " so")),
    DONE,
)


class Switch(pydantic.BaseModel):
    on: bool


class Story(pydantic.BaseModel):
    """More tokens than a generation runs ahead of its reader, so it comes in several pieces."""

    text: str = pydantic.Field(pattern="^(q~){200}$")


def drawn(colour):
    Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
