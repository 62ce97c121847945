"""For each line of JSON, does one piece of work, and prints its seconds and its result."""

import json
import sys
import time
from base64 import b64decode
from collections.abc import Callable

from wasmllm_sdk import command, llm
from wasmllm_sdk._bindings.imports import llm_retrieval


def guest_loop(model: str, prompt: str | list[int], count: int) -> Callable[[], object]:
    context = _prefilled(model, prompt)
    ends = context.end_tokens()

    def work() -> object:
        tokens = [context.candidates()[0].id]
        while len(tokens) < count and tokens[-1] not in ends:
            tokens.append(llm.advance([(context, tokens[-1])])[0][0].id)
        return tokens

    return work


def host_loop(model: str, prompt: str | list[int], count: int) -> Callable[[], object]:
    context = _prefilled(model, prompt)
    return lambda: context.infer(max_tokens=count, temperature=0).tokens


def packed_vectors(texts: list[str]) -> Callable[[], object]:
    result = llm_retrieval.embed("encoder", texts)
    usage, width = llm.Usage(0), result.dimensions()
    return lambda: llm.Embeddings(b64decode(result.packed()), width, usage, []).embeddings[-1]


def listed_vectors(texts: list[str]) -> Callable[[], object]:
    result = llm_retrieval.embed("encoder", texts)
    return lambda: result.vectors()[-1]


def _prefilled(model: str, prompt: str | list[int]) -> llm.Context:
    context = llm.Context(model, prompt)
    context.candidates()
    return context


@command
def main() -> None:
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        work = globals()[name](*arguments)
        start = time.perf_counter()
        result = work()
        print(json.dumps([time.perf_counter() - start, result]), flush=True)
