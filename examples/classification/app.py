"""Classify by scoring each label as the answer. Nothing is generated, so nothing needs parsing."""

import math

from wasmllm_sdk import command, llm

LABELS = [" positive", " negative"]
EXAMPLES = """\
Review: I loved every minute of it.
Sentiment: positive

Review: Dull, slow and far too long.
Sentiment: negative

Review:"""


def classify(context: llm.Context, review: str) -> tuple[str, float]:
    start = len(context)
    context.append(f" {review}\nSentiment:")
    odds = [math.exp(logprob) for logprob in context.score(LABELS)]
    context.truncate(start)
    return LABELS[odds.index(max(odds))].strip(), max(odds) / sum(odds)


@command
def main() -> None:
    with llm.Context("llama2-chat", EXAMPLES) as context:
        for review in ("A wonderful film with a great cast.", "A terrible waste of money."):
            label, probability = classify(context, review)
            print(f"{label} ({probability:.0%}): {review}")
