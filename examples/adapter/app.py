"""Ask a model, and then the same model with the adapter that train.py made."""

import sys

from wasmllm_sdk import command, llm


@command
def main() -> None:
    question = " ".join(sys.argv[1:]) or "May my puppy come along?"
    for model in ("smol", "ferry-desk"):
        print(f"{model}: {llm.chat(model, question, max_tokens=40, temperature=0).text}")
