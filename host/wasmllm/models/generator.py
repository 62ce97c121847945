"""A model that continues text: its runner, and the way from a prompt to its tokens."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from wasmllm.errors import ErrorKind, InferenceError, ModelError
from wasmllm.inference import Chat, Image, Message, Prompt, Text, Tokens
from wasmllm.models.workplace import IN_PLACE, Workplace
from wasmllm.runners.protocol import Attachment, Runner, SourceText
from wasmllm.store.directory import ModelDirectory
from wasmllm.text.pieces import ANY_TEXT, TokenLimit
from wasmllm.text.thinking import Thinking
from wasmllm.text.tokenizer import Tokenizer, check_ids
from wasmllm.text.tools import ToolSyntax

if TYPE_CHECKING:
    from wasmllm.runners.torch.vision import ImageReader
    from wasmllm.text.chat import ChatFormat, Rendering

DEFAULT_CONTEXT_LENGTH = 2048
"""For a model that states none, as those with relative positions or recurrence may."""

MIN_CHARACTER_LIMIT = 1 << 20
CHARACTERS_PER_TOKEN = 16
"""About four times that of prose. A prompt far beyond the context is not even tokenised."""


@dataclass(frozen=True, slots=True)
class PreparedPrompt:
    tokens: tuple[int, ...]
    attachment: Attachment | None
    length: int
    """What usage and the input limit count: for an encoder-decoder, the source's tokens."""
    image_tokens: int = 0
    thinking: Thinking | None = None


class GeneratorModel:
    def __init__(
        self,
        directory: ModelDirectory,
        tokenizer: Tokenizer,
        runner: Runner,
        description: str,
        image_reader: "ImageReader | None" = None,
    ) -> None:
        self.directory = directory
        self.tokenizer = tokenizer
        self.runner = runner
        self.description = description
        self.vocabulary_size = size = runner.vocabulary_size
        self.context_length = directory.context_length or DEFAULT_CONTEXT_LENGTH
        self._image_reader = image_reader
        generation = directory.settings("generation_config.json")
        self.end_tokens = frozenset(
            id for id in _end_tokens(directory, generation, tokenizer) if 0 <= id < size
        )
        self._decoder_start = _decoder_start(directory, generation)

    @property
    def tool_syntax(self) -> ToolSyntax:
        """How this model writes calls. Raises `unsupported` if it has no chat template."""
        return self._chat.tool_syntax

    def prepare(
        self, prompt: Prompt, workplace: Workplace = IN_PLACE, limit: TokenLimit = ANY_TEXT
    ) -> PreparedPrompt:
        """Safe to call from many threads. Raises `InferenceError`."""
        match prompt:
            case Text():
                self._check_characters(len(prompt.text))
                encode = functools.partial(_encode_text, limit)
                return self._from_tokens(workplace.read(encode, self, prompt.text))
            case Tokens():
                return self._from_tokens(prompt.ids)
            case Chat():
                self._check_characters(sum(map(len, prompt.texts())))
                return self._from_chat(prompt, workplace, limit)

    @functools.cached_property
    def _chat(self) -> "ChatFormat":
        """Jinja is imported on the first chat, and not on the way to a completion's first token."""
        from wasmllm.text.chat import ChatFormat

        return ChatFormat(self.directory, self.tokenizer, self.end_tokens)

    def _from_chat(self, chat: Chat, workplace: Workplace, limit: TokenLimit) -> PreparedPrompt:
        parts = (part for message in chat.messages for part in message.content)
        images = [part.data for part in parts if isinstance(part, Image)]
        if images and self._image_reader is None:
            raise InferenceError(
                ErrorKind.UNSUPPORTED,
                "this model does not take images; send text, or use a SmolVLM or Idefics3 model",
            )
        rendering = workplace.read(_render, self, _without_pixels(chat) if images else chat)
        encode = functools.partial(_encode_rendering, limit)
        if not images or self._image_reader is None:
            prepared = self._from_tokens(workplace.read(encode, self, rendering.text))
            return replace(prepared, thinking=rendering.thinking)
        text, pictures = self._image_reader.read(rendering.text, images, workplace.image)
        tokens = self._from_tokens(workplace.read(encode, self, text)).tokens
        attachment = self._image_reader.attach(tokens, pictures)
        image_tokens = len(attachment.positions)
        return PreparedPrompt(tokens, attachment, len(tokens), image_tokens, rendering.thinking)

    def _from_tokens(self, ids: Sequence[int]) -> PreparedPrompt:
        if not ids:
            raise InferenceError(ErrorKind.INVALID_INPUT, "the prompt is empty; send some text")
        check_ids(ids, self.vocabulary_size)
        if self._decoder_start:
            return PreparedPrompt(self._decoder_start, SourceText(tuple(ids)), len(ids))
        return PreparedPrompt(tuple(ids), None, len(ids))

    def _check_characters(self, count: int) -> None:
        if count > max(MIN_CHARACTER_LIMIT, CHARACTERS_PER_TOKEN * self.context_length):
            raise InferenceError(
                ErrorKind.TOO_LONG,
                f"the prompt has {count} characters, and the model's context holds "
                f"{self.context_length} tokens; shorten it",
            )


def _encode_text(limit: TokenLimit, model: GeneratorModel, text: str) -> list[int]:
    return model.tokenizer.encode(text, limit)


def _render(model: GeneratorModel, chat: Chat) -> "Rendering":
    return model._chat.render(chat)


def _encode_rendering(limit: TokenLimit, model: GeneratorModel, text: str) -> list[int]:
    return model._chat.encode(text, limit)


def _without_pixels(chat: Chat) -> Chat:
    """A template sees only where the images are."""

    def emptied(message: Message) -> Message:
        parts = (Image(b"") if isinstance(part, Image) else part for part in message.content)
        return replace(message, content=tuple(parts))

    return replace(chat, messages=tuple(map(emptied, chat.messages)))


def _end_tokens(
    directory: ModelDirectory, generation: dict[str, Any], tokenizer: Tokenizer
) -> Iterator[int]:
    """Each file may know of an end that the others do not."""
    for settings in (directory.config, directory.text_config, generation):
        yield from _ids(directory, settings, "eos_token_id")
    if (id := tokenizer.named_id("eos_token")) is not None:
        yield id


def _decoder_start(directory: ModelDirectory, generation: dict[str, Any]) -> tuple[int, ...]:
    if not directory.config.get("is_encoder_decoder"):
        return ()
    settings = directory.config | {key: id for key, id in generation.items() if id is not None}
    start = _ids(directory, settings, "decoder_start_token_id")
    if not (start := start or _ids(directory, settings, "bos_token_id")):
        raise ModelError(
            f"{directory.path} names no `decoder_start_token_id` in its config; add it"
        )
    return (*start, *_ids(directory, settings, "forced_bos_token_id"))


def _ids(directory: ModelDirectory, settings: dict[str, Any], key: str) -> list[int]:
    value = settings.get(key)
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(id, int) or (isinstance(id, float) and id.is_integer()) for id in ids):
        raise ModelError(
            f"{directory.path}: `{key}` must be a token id or a list of them, not {value!r}"
        )
    return list(map(int, ids))
