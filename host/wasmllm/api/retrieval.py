"""`/v1/models`, `/v1/embeddings`, and `/v1/rerank` in the shape that Cohere and Jina gave it."""

import base64
import secrets
from collections.abc import Collection
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from wasmllm.api.caller import Caller, Json
from wasmllm.api.errors import ApiError, invalid, unsupported
from wasmllm.backends.checks import check_text_count
from wasmllm.inference import EmbedRequest, RerankRequest, Usage
from wasmllm.wire.openai import Score, TokenCounts, Vector

_MAX_RANK_FIELDS = 64


class _Embed(Struct, forbid_unknown_fields=True):
    model: str
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    user: str | None = None


class _Rerank(Struct, forbid_unknown_fields=True):
    model: str
    query: str
    documents: list[str | dict[str, Any]]
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool | None = None
    rank_fields: Annotated[list[str], Meta(max_length=_MAX_RANK_FIELDS)] | None = None
    # A document is cut to the model's length whatever these say, and listed in `truncated`.
    max_chunks_per_doc: int | None = None
    max_tokens_per_doc: int | None = None
    priority: int | None = None

    def texts(self) -> tuple[str, ...]:
        check_text_count(self.documents)
        fields = dict.fromkeys(self.rank_fields or ["text"])
        return tuple(_ranked_text(document, fields) for document in self.documents)

    def result(self, index: int, score: float) -> Score:
        if not self.return_documents:
            return Score(index, score)
        document = self.documents[index]
        return Score(index, score, {"text": document} if isinstance(document, str) else document)


async def models(caller: Caller) -> Json:
    names = filter(caller.tenant.may_use, await caller.off_the_loop(caller.backend.models))
    return {"object": "list", "data": [_describe(name) for name in names]}


async def model(caller: Caller) -> Json:
    name = caller.granted(caller.path.removeprefix("/v1/models/"))
    if name not in await caller.off_the_loop(caller.backend.models):
        message = f"there is no model named {name[:100]!r}; /v1/models lists them"
        raise ApiError(404, "model_not_found", message)
    return _describe(name)


async def embeddings(caller: Caller) -> Json:
    asked = await caller.parse(_Embed)
    items = [asked.input] if isinstance(asked.input, str) else asked.input
    texts = await caller.off_the_loop(lambda: tuple(x for x in items if isinstance(x, str)))
    if len(texts) < len(items):
        # Clients that send ids have taken them from one of OpenAI's tokenizers.
        raise unsupported(
            "input", "send text, not token ids (in LangChain, `check_embedding_ctx_length=False`)"
        )
    request = EmbedRequest(
        model=caller.granted(asked.model), tenant=caller.tenant.name, texts=texts
    )
    result = await caller.ask(request)
    if texts and asked.dimensions not in (None, width := result.vectors.shape[1]):
        raise unsupported("dimensions", f"this model's vectors have {width}")
    rows = enumerate(_written(row, asked.encoding_format) for row in result.vectors)
    data = await caller.off_the_loop(lambda: [Vector(row, index) for index, row in rows])
    return {"object": "list", "data": data, **_summary(asked.model, result.usage, result.truncated)}


async def rerank(caller: Caller) -> Json:
    asked = await caller.parse(_Rerank)
    request = RerankRequest(
        model=caller.granted(asked.model),
        tenant=caller.tenant.name,
        query=asked.query,
        documents=await caller.off_the_loop(asked.texts),
    )
    result = await caller.ask(request)
    best = sorted(enumerate(result.scores), key=lambda pair: -pair[1])[: asked.top_n or None]
    results = [asked.result(index, score) for index, score in best]
    summary = _summary(asked.model, result.usage, result.truncated)
    return {"id": f"rerank-{secrets.token_hex(12)}", "results": results, **summary}


def _ranked_text(document: str | Json, fields: Collection[str]) -> str:
    if isinstance(document, str):
        return document
    texts = {name: text for name in fields if isinstance(text := document.get(name), str)}
    if not texts:
        raise invalid("documents", "has an object with no `text`; add it, or name `rank_fields`")
    return "\n".join(f"{name}: {text}" if len(fields) > 1 else text for name, text in texts.items())


def _written(row: NDArray[np.float32], encoding: str | None) -> object:
    if encoding == "base64":
        return base64.b64encode(row.astype("<f4").tobytes()).decode()
    return row.tolist()


def _summary(model: str, usage: Usage, truncated: tuple[int, ...]) -> Json:
    counts = TokenCounts(usage.prompt_tokens, total_tokens=usage.total)
    return {"model": model, "usage": counts, "truncated": truncated}


def _describe(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "wasmllm"}
