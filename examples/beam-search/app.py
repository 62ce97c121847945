"""Beam search: follow the few likeliest answers at once, and keep the best."""

import sys
from dataclasses import dataclass

from wasmllm_sdk import command, llm

MODEL = "llama2-chat"


@dataclass
class Beam:
    context: llm.Context
    tokens: list[int]
    logprob: float


def beam_search(prompt: llm.Context, width: int, max_tokens: int) -> list[int]:
    """The continuation with the best log-probability for each token."""
    ends = prompt.end_tokens()
    # Enough candidates that `width` are left when some of them end the text.
    count = width + len(ends)
    beams, candidates = [Beam(prompt, [], 0.0)], [prompt.candidates(count)]
    finished: list[Beam] = []
    for length in range(1, max_tokens + 1):
        longer = [
            Beam(beam.context, [*beam.tokens, token.id], beam.logprob + token.logprob)
            for beam, tokens in zip(beams, candidates, strict=True)
            for token in tokens
        ]
        longer.sort(key=lambda beam: -beam.logprob)
        last = length == max_tokens
        finished += [beam for beam in longer[:width] if last or beam.tokens[-1] in ends]
        if len(finished) >= width:
            break
        beams = [beam for beam in longer if beam.tokens[-1] not in ends][:width]
        for beam in beams:
            beam.context = beam.context.fork()
        candidates = llm.advance([(beam.context, beam.tokens[-1]) for beam in beams], count)
    return max(finished, key=lambda beam: beam.logprob / len(beam.tokens)).tokens


@command
def main() -> None:
    question = " ".join(sys.argv[1:]) or "What is the capital of France?"
    with llm.Context(MODEL, [llm.user(question)]) as prompt:
        print(llm.detokenize(MODEL, beam_search(prompt, width=4, max_tokens=40)))
