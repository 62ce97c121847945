"""Steer the sampler, and see what else the model had in mind."""

import math

from wasmllm_sdk import command, llm


@command
def main() -> None:
    result = llm.infer(
        "llama2-chat",
        "On a clear day the sky is",
        max_tokens=8,
        min_p=0.1,
        presence_penalty=0.5,
        banned_words=["blue"],
        seed=1,
        logprobs=3,
    )
    for token in result.logprobs:
        others = ", ".join(f"{o.text!r} {math.exp(o.logprob):.0%}" for o in token.alternatives)
        print(f"{token.text!r:14} {math.exp(token.logprob):4.0%}   likeliest: {others}")
