"""Serves the page in static/, and streams the model's answers to it."""

import sys
from collections.abc import Iterator

from wasmllm_sdk import http, llm, variables

MODEL = "llama2-chat"
HISTORY_MESSAGES = 401
ANSWER_TOKENS = 1500


@http.handler
def handle(request: http.Request) -> http.Response:
    match request.method, request.path:
        case "POST", "/api/chat":
            return http.EventResponse(answer(conversation(request)))
        case "GET" | "HEAD", path:
            policy = {"content-security-policy": "default-src 'self'; img-src 'self' data:"}
            return http.FileResponse("/static", path, headers=policy)
    raise http.HttpError(404)


def conversation(request: http.Request) -> list[llm.Message]:
    """The page keeps the conversation, and sends all of it with each question."""
    match request.json():
        case {"messages": [_, *_] as sent}:
            return [message(each) for each in sent[-HISTORY_MESSAGES:]]
    raise http.HttpError(400, 'send {"messages": [{"role": "user", "content": "..."}]}')


def message(sent: object) -> llm.Message:
    match sent:
        case {"role": "user" | "assistant" as role, "content": str(content)}:
            return llm.Message(role, content)
    raise http.HttpError(400, "a message has the role user or assistant, and text as its content")


def answer(turns: list[llm.Message]) -> Iterator[object]:
    messages = [llm.system(variables.get("system_prompt")), *turns]
    begun = False
    try:
        # If the reader leaves, this block is left too, and the model stops.
        with llm.stream_chat(MODEL, messages, max_tokens=ANSWER_TOKENS, temperature=0.4) as stream:
            for piece in stream.pieces():
                begun = True
                yield {"thought": piece.text} if isinstance(piece, llm.Thought) else {"text": piece}
        result = stream.result()
        done = {"finish_reason": result.finish_reason, "tokens": result.usage.generated_token_count}
        yield http.Event({**done, "messages": len(turns)}, name="done")
    except llm.LlmError as error:
        if begun:
            print(f"error: {error}", file=sys.stderr)
            yield {"error": "The model failed before it had finished. Try again."}
        elif isinstance(error, llm.TooLongError) and len(turns) > 1:
            # The model has no room for it all, so forget the oldest quarter of the exchanges.
            forgotten = 2 * max(1, len(turns) // 8)
            yield from answer(turns[min(forgotten, len(turns) - 1) :])
        else:
            raise
