"""`wasmllm:llm/polling`: a generation among whatever else a guest waits for."""

from dataclasses import dataclass

from wasmllm.capabilities.llm.access import Access
from wasmllm.capabilities.llm.generation import GenerationReader
from wasmllm.capabilities.llm.types import interface
from wasmllm.wasi.io import Pollable


@dataclass(frozen=True)
class Polling:
    access: Access

    def subscribe(self, generation: GenerationReader) -> Pollable:
        return generation.subscribe()


POLLING = interface("polling", Polling)
