"""Prints one token, for the time from a start to the first word."""

from wasmllm_sdk import command, llm


@command
def main() -> None:
    print(llm.chat("360M", "Why is the sky blue?", max_tokens=1).text, flush=True)
