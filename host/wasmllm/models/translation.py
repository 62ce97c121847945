"""Requests that a model's tokenizer answers, without its runner."""

from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, DetokenizeRequest, TokenizeRequest
from wasmllm.models.generator import GeneratorModel
from wasmllm.models.loading import Model
from wasmllm.models.workplace import Workplace
from wasmllm.text.tokenizer import check_ids


def translate(
    model: Model, request: TokenizeRequest | DetokenizeRequest, workplace: Workplace
) -> tuple[int, ...] | str:
    if isinstance(request, DetokenizeRequest):
        return workplace.read(_decode, model, request.tokens)
    if not isinstance(request.prompt, Chat):
        encode = _encode_fragment if request.fragment else _encode
        return tuple(workplace.read(encode, model, request.prompt.text))
    if not isinstance(model, GeneratorModel):
        raise InferenceError(
            ErrorKind.UNSUPPORTED, f"`{request.model}` is an encoder and has no chat template"
        )
    return model.prepare(request.prompt, workplace).tokens


def _decode(model: Model, tokens: tuple[int, ...]) -> str:
    size = model.vocabulary_size if isinstance(model, GeneratorModel) else 0
    check_ids(tokens, max(size, model.tokenizer.raw.get_vocab_size()))
    return model.tokenizer.decode(tokens)


def _encode(model: Model, text: str) -> list[int]:
    return model.tokenizer.encode(text)


def _encode_fragment(model: Model, text: str) -> list[int]:
    return model.tokenizer.encode_fragment(text)
