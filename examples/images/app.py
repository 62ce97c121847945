"""Ask about the image on standard input."""

import sys

from wasmllm_sdk import command, llm


@command
def main() -> None:
    question = " ".join(sys.argv[1:]) or "Describe this image in one sentence."
    message = llm.user(llm.Image(sys.stdin.buffer.read()), question)
    print(llm.chat("vision", [message], max_tokens=60, temperature=0).text.strip())
