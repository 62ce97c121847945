"""Does what the body of the request says, and ends every answer with its result or its error."""

import json

from wasmllm_sdk import http, llm


def generate(model, prompt, **options):
    with llm.stream(model, prompt, **options) as stream:
        yield from stream


def embed(model, texts):
    yield repr([list(vector) for vector in llm.generate_embeddings(model, texts).embeddings])


def explore(model, prompt):
    with llm.Context(model) as context:
        context.append(prompt)
        for _ in range(4):
            with context.fork() as fork:
                best = fork.candidates(1)[0]
            context.append([best.id])
            yield f"{best.id} {best.logprob} "


def trap(model, prompt):
    for text in generate(model, prompt, max_tokens=400, seed=1):
        yield text
        raise RuntimeError("a guest's own fault")


def lines(call):
    try:
        for piece in globals()[call.pop("do")](**call):
            yield json.dumps({"text": piece}) + "\n"
    except llm.LlmError as error:
        yield json.dumps({"error": type(error).__name__, "message": str(error)}) + "\n"
    else:
        yield json.dumps({"done": True}) + "\n"


@http.handler
def handle(request):
    return http.Response(lines(request.json()))
