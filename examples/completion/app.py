"""Continue a text, and say what that cost."""

import sys

from wasmllm_sdk import command, llm


@command
def main() -> None:
    prompt = " ".join(sys.argv[1:]) or "Once upon a time"
    result = llm.infer("llama2-chat", prompt, max_tokens=60, stop=["\n\n"])
    print(prompt + result.text)
    usage = result.usage
    print(
        f"{usage.prompt_token_count} tokens read, {usage.generated_token_count} written, "
        f"ended by {result.finish_reason}",
        file=sys.stderr,
    )
