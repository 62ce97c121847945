"""`wasmllm:llm/models`: grants and tokenizers."""

from wasmllm.capabilities.llm.access import Access
from wasmllm.capabilities.llm.types import interface, read_prompt
from wasmllm.inference import DetokenizeRequest, Prompt, TokenizeRequest, Tokens
from wasmllm.sandbox import Variant


class Models:
    def __init__(self, access: Access) -> None:
        self._access = access

    def granted(self) -> list[str]:
        return sorted(self._access.models)

    def tokenize(self, model: str, prompt: Variant) -> tuple[int, ...]:
        self._access.require(model)
        return tokenize(self._access, model, read_prompt(prompt))

    def count_tokens(self, model: str, prompt: Variant) -> int:
        return len(self.tokenize(model, prompt))

    def detokenize(self, model: str, tokens: list[int]) -> str:
        access = self._access
        access.require(model)
        request = DetokenizeRequest(model=model, tenant=access.tenant, tokens=tuple(tokens))
        return access.ask(request)


def tokenize(access: Access, model: str, prompt: Prompt, fragment: bool = False) -> tuple[int, ...]:
    if isinstance(prompt, Tokens):
        return prompt.ids
    request = TokenizeRequest(model=model, tenant=access.tenant, prompt=prompt, fragment=fragment)
    return access.ask(request)


MODELS = interface("models", Models)
