"""`/infer` and `/embed`, which a stock Spin calls."""

import numpy as np
from msgspec import Struct

from wasmllm.api.caller import Caller, Json
from wasmllm.inference import EmbedRequest, GenerateRequest, Options, Text, drain


class _Options(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    max_tokens: int = 100
    repeat_penalty: float = 1.1
    repeat_penalty_last_n_token_count: int = 64
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.9


class _Infer(Struct):
    model: str
    prompt: str
    options: _Options | None = None


class _Embed(Struct):
    model: str
    input: tuple[str, ...]


def infer(caller: Caller) -> Json:
    asked = caller.parse(_Infer)
    given = asked.options or _Options()
    options = Options(
        max_tokens=given.max_tokens,
        repeat_last_n=(window := given.repeat_penalty_last_n_token_count),
        repeat_penalty=given.repeat_penalty if window else 1.0,
        temperature=given.temperature,
        top_k=given.top_k,
        top_p=given.top_p,
    )
    model, prompt = caller.granted(asked.model), Text(asked.prompt)
    request = GenerateRequest(
        model=model, tenant=caller.tenant.name, prompt=prompt, options=options
    )
    completion = drain(caller.backend.generate(request), caller.deadline)
    usage = completion.outcome.usage
    counts = {
        "promptTokenCount": usage.prompt_tokens,
        "generatedTokenCount": usage.generated_tokens,
    }
    return {"text": completion.text, "usage": counts}


def embed(caller: Caller) -> Json:
    asked = caller.parse(_Embed)
    model = caller.granted(asked.model)
    request = EmbedRequest(model=model, tenant=caller.tenant.name, texts=asked.input)
    result = caller.backend.embed(request, caller.deadline)
    # Spin's guests count on length 1, and Spin passes on what it is sent.
    lengths = np.linalg.norm(result.vectors, axis=-1, keepdims=True)
    vectors = result.vectors / np.where(lengths, lengths, 1)
    return {
        "embeddings": vectors.tolist(),
        "usage": {"promptTokenCount": result.usage.prompt_tokens},
    }
