"""Spin's own remote protocol: whole completions, and embeddings."""

import functools
from typing import Any

from wasmllm.backends.relay import Report
from wasmllm.backends.remote.client import Post
from wasmllm.backends.remote.options import OptionFilter
from wasmllm.backends.remote.replies import Reply, decode, matrix
from wasmllm.config.compute import RemoteServer
from wasmllm.config.models import ModelSettings
from wasmllm.inference import (
    Chunk,
    Embeddings,
    EmbedRequest,
    FinishReason,
    GenerateRequest,
    Outcome,
    Progress,
    Request,
    Text,
    Usage,
)
from wasmllm.wire.spin import Embed, Embedded, Infer, Inferred, Parameters

_LARGEST = (1 << 32) - 1
_CARRIED = ("temperature", "top_k", "top_p", "repeat_penalty")


class SpinProtocol:
    title = "Spin's protocol"

    def __init__(self, server: RemoteServer) -> None:
        self._filter = OptionFilter(server, self.title, _CARRIED)

    def prepare(self, request: Request[Any], settings: ModelSettings) -> Post:
        name = settings.remote_name or request.model
        match request:
            case EmbedRequest(texts=texts):
                read = functools.partial(_read_embeddings, len(texts))
                return Post("/embed", Embed(name, texts), read)
            case GenerateRequest() if settings.prompt_format == "chat":
                what, remedy = '`prompt_format = "chat"`', "set that on the server instead"
                raise self._filter.refuse(request.model, what, remedy)
            case GenerateRequest(prompt=Text(text), options=options):
                chosen = self._filter.select(request)
                limit = _LARGEST if options.max_tokens is None else options.max_tokens
                penalised = "repeat_penalty" in chosen
                parameters = Parameters(
                    max_tokens=min(limit, _LARGEST),
                    repeat_penalty=options.repeat_penalty if penalised else 1.0,
                    repeat_penalty_last_n_token_count=options.repeat_last_n,
                    temperature=max(0.0, options.temperature),
                    top_k=options.top_k,
                    top_p=options.top_p,
                )
                body = Infer(name, text, parameters)
                return Post("/infer", body, functools.partial(_read_completion, limit))
        raise self._filter.refuse(request.model, "chat, token ids, contexts or reranking")


async def _read_completion(max_tokens: int, reply: Reply, report: Report) -> Outcome:
    answer = decode(await reply.body(), Inferred)
    usage = Usage(answer.usage.prompt_token_count, answer.usage.generated_token_count)
    await report(Progress(Chunk(answer.text), usage))
    # The protocol does not say why a text ended.
    was_cut = usage.generated_tokens >= max_tokens
    return Outcome(FinishReason.LENGTH if was_cut else FinishReason.STOP, usage)


async def _read_embeddings(count: int, reply: Reply, _: Report) -> Embeddings:
    answer = decode(await reply.body(), Embedded)
    return Embeddings(matrix(answer.embeddings, count), Usage(answer.usage.prompt_token_count))
