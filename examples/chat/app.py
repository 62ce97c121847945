"""A conversation on the terminal: one line in, one answer out."""

import sys

from wasmllm_sdk import command, llm

MODEL = "llama2-chat"
HISTORY_TOKENS = 1500


@command
def main() -> None:
    messages = [llm.system("You are a helpful assistant. Keep your answers short.")]
    for line in sys.stdin:
        messages.append(llm.user(line.strip()))
        while len(messages) > 2 and length(messages) > HISTORY_TOKENS:
            del messages[1:3]
        with llm.stream_chat(MODEL, messages, max_tokens=100, temperature=0.2) as stream:
            for text in stream:
                print(text, end="", flush=True)
            messages.append(stream.result().message)
        print()


def length(messages: list[llm.Message]) -> int:
    try:
        return llm.count_tokens(MODEL, messages)
    except llm.UnsupportedError:  # A remote server does not count tokens, so guess.
        return sum(len(str(each.content)) for each in messages) // 3
