"""Requests in OpenAI's API, with the additions of the servers that we know."""

import functools
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, cast

from wasmllm.backends.checks import check_prompt, template_arguments
from wasmllm.backends.prompts import with_settings
from wasmllm.backends.remote.client import Post
from wasmllm.backends.remote.dialects import DIALECTS
from wasmllm.backends.remote.openai_chats import conversation, parsed_schema
from wasmllm.backends.remote.openai_replies import read_embeddings, read_generation, read_ranking
from wasmllm.backends.remote.options import OptionFilter
from wasmllm.backends.remote.replies import Fault
from wasmllm.config.compute import RemoteServer
from wasmllm.config.models import ModelSettings
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import (
    Chat,
    Choices,
    EmbedRequest,
    GenerateRequest,
    JsonSchema,
    Options,
    Regex,
    Request,
    RerankRequest,
    Text,
    Tokens,
)
from wasmllm.wire.openai import EFFORT_BUDGETS

_MAX_INT32 = (1 << 31) - 1
_CONTEXT = re.compile(r"greater than max_model_len=(?:\w+=)?(\d{1,9})\b")
_EFFORTS: dict[int | None, str] = {budget: effort for effort, budget in EFFORT_BUDGETS.items()}
_OWN_NAMES = {
    *("chat_template", "tokenize", "conversation", "messages", "tools", "bos_token", "eos_token"),
    *("add_generation_prompt", "continue_final_message"),
}
"""A server may lay template arguments over these, and would run the first as a template."""

Json = dict[str, Any]


class OpenAiProtocol:
    title = "OpenAI's API"

    def __init__(self, server: RemoteServer) -> None:
        self._kind = server.server
        self._dialect = DIALECTS[server.server]
        self._dropped = server.drop_options
        self._filter = OptionFilter(server, self.title, self._dialect.options)
        self._refused: defaultdict[str, frozenset[str]] = defaultdict(frozenset)
        """For each model, the parameters whose defaults its server has turned down."""

    def prepare(self, request: Request[Any], settings: ModelSettings) -> Post:
        body: Json = {"model": settings.remote_name or request.model}
        # vLLM refuses a text that is too long, unless it is told to cut it.
        cut = {"truncate_prompt_tokens": -1} if self._kind == "vllm" else {}
        match request:
            case EmbedRequest(texts=texts):
                body |= {"input": texts, "encoding_format": "float", **cut}
                return Post("/v1/embeddings", body, functools.partial(read_embeddings, texts))
            case RerankRequest(query=query, documents=documents) if self._dialect.is_extended:
                body |= {"query": query, "documents": documents, "top_n": len(documents), **cut}
                return Post("/v1/rerank", body, functools.partial(read_ranking, documents))
            case RerankRequest():
                raise self._filter.refuse(request.model, "reranking")
            # A context must learn the ids of what was generated, and this API does not tell them.
            case GenerateRequest() if not (request.affinity and isinstance(request.prompt, Tokens)):
                return self._generation(self._settled(request, settings), body)
        raise self._filter.refuse(request.model, "contexts or calls on the tokenizer")

    def _settled(self, request: GenerateRequest, settings: ModelSettings) -> GenerateRequest:
        default_format = "raw" if self._dialect.is_extended else "chat"
        settled = cast(GenerateRequest, with_settings(request, settings, default_format))
        can_continue = "continue_final_message" in self._dialect.options
        # Text after a prompt's last `[/INST]` is still worth showing to such a server.
        if (
            isinstance(request.prompt, Text)
            and isinstance(settled.prompt, Chat)
            and not can_continue
        ):
            return replace(settled, prompt=replace(settled.prompt, continue_final_message=False))
        return settled

    def _generation(self, request: GenerateRequest, body: Json) -> Post:
        prompt, options = request.prompt, request.options
        chosen = self._filter.select(request)
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= self._sampling(options, chosen)
        limit = None if options.max_tokens is None else min(options.max_tokens, _MAX_INT32)
        # With no alternatives, some servers send no log-probabilities at all.
        alternatives = None if options.logprobs is None else max(1, options.logprobs)
        if isinstance(prompt, Chat):
            path = "/v1/chat/completions"
            body |= conversation(prompt, self._kind) | self._constraint(options)
            body |= self._templating(prompt, options.thinking_budget, chosen)
            if limit is not None:
                body[self._dialect.limit_key] = limit
            if alternatives:
                body |= {"logprobs": True, "top_logprobs": alternatives}
        else:
            path = "/v1/completions"
            if options.constraint and not self._dialect.is_extended:
                raise self._filter.refuse(request.model, "a schema for raw text", "use chat")
            text = prompt.text if isinstance(prompt, Text) else prompt.ids
            if limit is None and self._kind == "vllm":
                limit = _MAX_INT32  # It takes none for 16, and refuses this with its true limit.
            body |= {"prompt": text, "max_tokens": limit} | self._constraint(options, raw=True)
            if alternatives:
                body["logprobs"] = alternatives
        for name in options.unchosen & self._refused.get(request.model, frozenset()):
            body.pop(name, None)
        read = functools.partial(read_generation, request, check_prompt(prompt))
        return Post(path, body, read, functools.partial(self._amend, request))

    def _amend(self, request: GenerateRequest, body: Json, fault: Fault) -> Json | None:
        name = fault.parameter
        if fault.kind is ErrorKind.UNSUPPORTED and name in request.options.unchosen & body.keys():
            # OpenAI's reasoning models take no `temperature` or `top_p`, and only say so here.
            self._refused[request.model] |= {name}
            self._filter.mention(name)
            return {key: value for key, value in body.items() if key != name}
        name = "max_tokens" if "prompt" in body else self._dialect.limit_key
        limit = body.get(name) if self._dialect.refuses_spare_limit else None
        if fault.kind is not ErrorKind.TOO_LONG or not limit:
            return None
        # If the prompt alone fits, the server now ends the answer short of the limit.
        told = _CONTEXT.search(fault.quote) if "prompt" in body else None
        return body | {name: int(told[1]) if told and int(told[1]) < limit else None}

    def _sampling(self, options: Options, chosen: set[str]) -> Json:
        plain = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "stop")
        body: Json = {name: getattr(options, name) for name in plain if name in chosen}
        if options.constraint and self._kind != "wasmllm":
            body.pop("stop", None)  # Others would stop there even if the text so far did not fit.
        # Servers have defaults of their own, so a neutral value is sent too. TGI refuses one.
        if self._dialect.is_extended:
            body = {"temperature": 1.0, "top_p": 1.0} | body | self._samplers(options, chosen)
        if options.temperature < 0 or options.top_p == 0:  # Both mean the best token alone.
            body["temperature"] = 0.0
            body.pop("top_p", None)
        if "seed" in chosen and options.seed is not None:
            lowest = 0 if self._kind == "tgi" else -(1 << 63)
            body["seed"] = (options.seed - lowest) % (1 << 64) + lowest
        if "logit_bias" in chosen:
            # JSON has no infinity; in this API, -100 bans a token.
            body["logit_bias"] = {str(id): max(bias, -100) for id, bias in options.logit_bias}
        if "banned_words" in chosen:
            body["bad_words"] = options.banned_words
        return {name: value for name, value in body.items() if name not in self._dropped}

    def _samplers(self, options: Options, chosen: set[str]) -> Json:
        body: Json = {
            "top_k": min(options.top_k, _MAX_INT32) if "top_k" in chosen else 0,
            "min_p": options.min_p if "min_p" in chosen else 0.0,
        }
        penalty = options.repeat_penalty if "repeat_penalty" in chosen else 1.0
        if self._kind == "vllm":
            return body | {"repetition_penalty": penalty}
        window = min(options.repeat_last_n, _MAX_INT32)
        if self._kind == "llama.cpp" and not window:
            return body | {"repeat_penalty": 1.0}  # Its window also bounds the other penalties.
        return body | {"repeat_penalty": penalty, "repeat_last_n": window}

    def _templating(self, chat: Chat, budget: int | None, chosen: set[str]) -> Json:
        if not self._dialect.is_extended:
            effort = _EFFORTS.get(budget, "medium") if chat.thinking else "none"
            return {"reasoning_effort": effort} if "thinking" in chosen else {}
        body: Json = {}
        arguments = template_arguments(chat.template_arguments)
        if taken := _OWN_NAMES & arguments.keys():
            message = f"`{min(taken)}` cannot be a template argument; leave it out"
            raise InferenceError(ErrorKind.INVALID_INPUT, message)
        if "thinking" in chosen:
            arguments["enable_thinking"] = chat.thinking
        if arguments:
            body["chat_template_kwargs"] = arguments
        if "thinking_budget" in chosen:
            body[self._dialect.budget_key] = min(budget or 0, _MAX_INT32)
        if chat.continue_final_message:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return body

    def _constraint(self, options: Options, raw: bool = False) -> Json:
        match options.constraint:
            case JsonSchema(source, strict):
                schema = parsed_schema(source, "the JSON Schema")
                if raw and self._kind == "llama.cpp":
                    return {"json_schema": schema}
                if self._kind == "tgi":
                    return {"response_format": {"type": "json", "value": schema}}
                named = {"name": "answer", "schema": schema, "strict": strict}
                return {"response_format": {"type": "json_schema", "json_schema": named}}
            case Choices(choices) if self._kind == "llama.cpp":
                return {"grammar": f"root ::= {' | '.join(map(_grammar_literal, choices))}"}
            case Choices(choices):
                return {"structured_outputs": {"choice": choices}}
            case Regex(pattern):
                return {"structured_outputs": {"regex": pattern}}
        return {}


def _grammar_literal(text: str) -> str:
    return '"' + "".join(f"\\U{ord(character):08x}" for character in text) + '"'
