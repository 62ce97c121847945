"""Requests that a model's tokenizer answers, without its runner."""

from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, DetokenizeRequest, TokenizeRequest
from wasmllm.models.generator import GeneratorModel
from wasmllm.models.loading import Model
from wasmllm.text.tokenizer import check_ids


def translate(model: Model, request: TokenizeRequest | DetokenizeRequest) -> tuple[int, ...] | str:
    tokenizer = model.tokenizer
    if isinstance(request, DetokenizeRequest):
        size = model.vocabulary_size if isinstance(model, GeneratorModel) else 0
        check_ids(request.tokens, max(size, tokenizer.raw.get_vocab_size()))
        return tokenizer.decode(list(request.tokens))
    if not isinstance(request.prompt, Chat):
        encode = tokenizer.encode_fragment if request.fragment else tokenizer.encode
        return tuple(encode(request.prompt.text))
    if not isinstance(model, GeneratorModel):
        raise InferenceError(
            ErrorKind.UNSUPPORTED, f"`{request.model}` is an encoder and has no chat template"
        )
    return model.prepare(request.prompt).tokens
