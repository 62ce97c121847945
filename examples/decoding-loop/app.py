"""The guest chooses every token. Its rule: never write the letter e."""

from collections.abc import Callable

from wasmllm_sdk import command, llm

MODEL = "llama2-chat"


def decode(
    context: llm.Context, allowed: Callable[[llm.Token], bool], max_tokens: int
) -> list[int]:
    """Append the likeliest token that is allowed, again and again."""
    ends, start = context.end_tokens(), len(context)
    for _ in range(max_tokens):
        token = next(filter(allowed, context.candidates(64)), None)
        if token is None or token.id in ends:
            break
        context.append(token.id)
    return context.tokens[start:]


@command
def main() -> None:
    with llm.Context(MODEL, [llm.user("Tell a story about a cat.")]) as context:
        tokens = decode(context, lambda token: b"e" not in token.data.lower(), max_tokens=40)
    print(llm.detokenize(MODEL, tokens))
