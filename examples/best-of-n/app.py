"""Sample several answers from one copy of the prompt, and keep the one the model is surest of."""

import sys

from wasmllm_sdk import command, llm


def confidence(answer: llm.Completion) -> float:
    return sum(token.logprob for token in answer.logprobs) / len(answer.logprobs)


@command
def main() -> None:
    question = " ".join(sys.argv[1:]) or "Describe the sea in one sentence."
    with llm.Context("llama2-chat", [llm.user(question)]) as prompt:
        # All are started before any is read, so they run as one batch.
        streams = [
            prompt.fork().stream(max_tokens=30, temperature=0.9, seed=seed, logprobs=0)
            for seed in range(6)
        ]
        answers = [stream.result() for stream in streams]
    for answer in sorted(answers, key=confidence, reverse=True):
        print(f"{confidence(answer):6.2f}  {answer.text!r}")
