"""Print an answer as it is written."""

import sys

from wasmllm_sdk import command, llm


@command
def main() -> None:
    question = " ".join(sys.argv[1:]) or "Why is the sky blue? Answer in three sentences."
    with llm.stream_chat("llama2-chat", question, max_tokens=200, temperature=0.3) as stream:
        for text in stream:
            print(text, end="", flush=True)
    print()
