"""What the benchmarks call through HTTP: a stream of text, and embeddings."""

import json
from collections.abc import Iterator
from typing import Any

from wasmllm_sdk import http, llm


@http.handler
def handle(request: http.Request) -> http.Response:
    call = request.json()
    if request.path == "/embed":
        return http.Response(llm.generate_embeddings(call["model"], call["texts"]).packed)
    return http.Response(generate(**call))


def generate(model: str, prompt: Any, banned: list[int], **options: Any) -> Iterator[str]:
    """The text as it comes, then a NUL and the token counts."""
    bias = dict.fromkeys(banned, -100.0) | dict.fromkeys(options.pop("forced", ()), 100.0)
    with llm.stream(model, prompt, logit_bias=bias, **options) as stream:
        yield from stream
    usage = stream.close().usage
    yield "\0" + json.dumps([usage.prompt_token_count, usage.generated_token_count])
