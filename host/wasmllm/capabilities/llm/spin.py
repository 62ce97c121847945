"""Spin's `llm` interface, with its defaults and its three errors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from wasmllm.calls import drain
from wasmllm.capabilities.llm.access import Access
from wasmllm.capabilities.llm.retrieval import embed
from wasmllm.capabilities.llm.types import usage_record
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import GenerateRequest, Text
from wasmllm.sandbox import Interface, Record, Variant
from wasmllm.wire.spin import Parameters

logger = logging.getLogger(__name__)

_INVALID_INPUT = (
    ErrorKind.DENIED,
    ErrorKind.UNKNOWN_MODEL,
    ErrorKind.INVALID_INPUT,
    ErrorKind.TOO_LONG,
)


class SpinLlm:
    """What Spin's types have no place for goes to the log, once for each instance."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._has_warned = False

    def infer(self, model: str, prompt: str, params: Record | None) -> dict[str, object]:
        access = self._access
        access.require(model)
        options = Parameters(**vars(params or Record())).options()
        request = GenerateRequest(
            model=model, tenant=access.tenant, prompt=Text(prompt), options=options
        )
        with self._explaining(), access.asking(request) as (call, deadline):
            completion = drain(call, deadline)
        return {"text": completion.text, "usage": usage_record(completion.outcome.usage)}

    def generate_embeddings(self, model: str, texts: list[str]) -> dict[str, object]:
        with self._explaining():
            result = embed(self._access, model, texts)
        if cut := len(result.truncated):
            self._warn(f"{cut} of {len(texts)} texts were cut to the length of {model}; split them")
        usage = {"prompt_token_count": result.usage.prompt_tokens}
        return {"embeddings": result.unit_vectors(), "usage": usage}

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except InferenceError as error:
            if error.kind is ErrorKind.UNSUPPORTED:
                self._warn(error.message)
            raise

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s: %s", self._access.tenant, message)


def _error(error: InferenceError) -> Variant:
    if error.kind is ErrorKind.UNSUPPORTED:
        return Variant("model-not-supported")
    case = "invalid-input" if error.kind in _INVALID_INPUT else "runtime-error"
    return Variant(case, error.message)


SPIN = Interface("fermyon:spin/llm@2.0.0", host=SpinLlm, errors={InferenceError: _error})
SPIN_UNVERSIONED = Interface("fermyon:spin/llm", host=SpinLlm, errors={InferenceError: _error})
