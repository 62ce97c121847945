"""Serves the page in static/, and streams the model's answers to it."""

from collections.abc import Iterator

from wasmllm_sdk import http, llm, variables

MODEL = "llama2-chat"
HISTORY_TOKENS = 1500
HISTORY_MESSAGES = 41
ANSWER_TOKENS = 500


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
    while len(messages) > 3 and length(messages) > HISTORY_TOKENS:
        del messages[1:3]
    # If the reader leaves, this block is left too, and the model stops.
    with llm.stream_chat(MODEL, messages, max_tokens=ANSWER_TOKENS, temperature=0.4) as stream:
        for text in stream:
            yield {"text": text}
    yield http.Event({"finish_reason": stream.finish_reason, "usage": stream.usage}, name="done")


def length(messages: list[llm.Message]) -> int:
    try:
        return llm.count_tokens(MODEL, messages)
    except llm.UnsupportedError:  # A remote server does not count tokens, so guess.
        return sum(len(str(each.content)) for each in messages) // 3
