"""The worst that we know a client can ask of each route of `wasmllm serve`."""

import base64
import json

from tests.soak.hosts import request
from tests.soak.rows import TASK_LIMIT, TEXT_LIMIT, Held, Long, LongHeld, Row
from tests.support import hostile

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 10**6, "logit_bias": {300: 100}}


def completion(**fields):
    return request("/v1/completions", {"model": "model", "prompt": "Once"} | fields)


def chat(**fields):
    return request(
        "/v1/chat/completions", {"model": "model", "messages": HELLO, "max_tokens": 8} | fields
    )


def response(**fields):
    return request("/v1/responses", {"model": "model", "max_output_tokens": 16} | fields)


def embeddings(texts):
    return request("/v1/embeddings", {"model": "embedder", "input": texts})


def rerank(documents, **fields):
    return request(
        "/v1/rerank", {"model": "reranker", "query": "a", "documents": documents} | fields
    )


def images(png, count=1, **fields):
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}] * count
    return chat(model="vision", messages=[{"role": "user", "content": parts}], **fields)


def with_metadata(value):
    plain = chat(metadata=None).body
    return request("/v1/chat/completions", plain.replace(b"null", value))


_PREFLIGHT = {"origin": "http://localhost", "access-control-request-method": "POST"}
BODIES = [
    Row(
        "30 MB of empty arrays",
        lambda: with_metadata(b"[%b[]]" % (b"[]," * 10**7)),
        "262144 arrays",
    ),
    Row("30 MB of escapes", lambda: with_metadata(b'"%b"' % (b'\\"' * 15_000_000))),
    Long("8 such bodies at once", lambda: with_metadata(b'"%b"' % (b'\\"' * 15_000_000)), count=8),
    Long("30 MB of quotes", lambda: with_metadata(b'"' * 30_000_000), "not valid JSON"),
    Row("a body of over 32 MiB", request("/infer", headers={"content-length": 33 << 20}), "32 MiB"),
    Row("arrays 100,000 deep", lambda: with_metadata(b"[" * 10**5 + b"]" * 10**5), "too deeply"),
    Row(
        "the most arrays, in a schema",
        lambda: chat(structured_outputs={"json": {"enum": [[]] * 260_000}}),
        "shorten it to 262144",
    ),
    Long(
        "the most keys, as biases",
        lambda: completion(logit_bias=dict.fromkeys(range(500_000), 1)),
        "from 0 to 4096",
    ),
    Held("bodies that never end", request("/infer", b"{", {"content-length": 32 << 20}), count=190),
    Row(
        "a wrong key",
        request("/infer", headers={"authorization": "Bearer " + "a" * 60_000}),
        "invalid_api_key",
        8,
    ),
    Row("an unknown route", request(f"/{'a' * 60_000}", method="GET"), "no such route", 8),
    Row("a preflight", request("/infer", headers=_PREFLIGHT, method="OPTIONS"), "use POST", 8),
    Row("the metrics", request("/metrics", method="GET"), "admin = true", 8),
    Row("readiness", request("/ready", method="GET"), count=8),
    Row("the list of models", request("/v1/models", method="GET"), count=8),
    Row(
        "a model's name of 60 KB",
        request(f"/v1/models/{'a' * 60_000}", method="GET"),
        "/v1/models lists",
    ),
]

_CHAIN = json.loads(hostile.reference_chain(3000))
_TOOL = {"type": "function", "name": "a", "parameters": {"properties": {"a": {}}}}
GENERATING = [
    Row("a chain of 3,000 references", chat(structured_outputs={"json": _CHAIN}), TASK_LIMIT),
    Row("10,000 tools", lambda: response(input="a", tools=[_TOOL] * 10_000), "to 128"),
    LongHeld("128 choices with 64 alternatives", completion(n=128, logprobs=64, max_tokens=64)),
    Held("128 streams that nobody reads", completion(n=128, stream=True, **ENDLESS), reads=False),
    Held("a large body, and then an endless answer", completion(n=8, user="a" * 2**20, **ENDLESS)),
    Row("129 choices", completion(n=129), "<= 128"),
    Long(
        "128 choices of a million ids",
        lambda: completion(n=128, prompt=[300] * 10**6),
        "max_input_tokens",
    ),
    Long(
        "128 choices of a prompt of 4 MiB",
        lambda: completion(n=128, prompt="a1" * 2**21),
        TEXT_LIMIT,
        seconds=5,
    ),
    Long(
        "128 choices of 4,096 messages",
        lambda: chat(n=128, messages=HELLO * 4096),
        "max_input_tokens",
        seconds=5,
    ),
    Row("200,000 messages", lambda: chat(messages=HELLO * 200_000), "from 1 to 4096"),
    Row("200,000 items of a response", lambda: response(input=HELLO * 200_000), "most 16384"),
    Row(
        "a response's 64 alternatives",
        response(input="a", top_logprobs=64, include=["message.output_text.logprobs"], stream=True),
        count=8,
    ),
    Long(
        "Spin's prompt of 4 MiB",
        lambda: request("/infer", {"model": "model", "prompt": "a1" * 2**21}),
        TEXT_LIMIT,
        seconds=5,
    ),
]

IMAGES = [
    Long(
        "a PNG of 1 by 60,000,000", lambda: images(hostile.blank_png(1, 60_000_000)), "65535 pixels"
    ),
    LongHeld(
        "16 of the largest PNGs",
        lambda: images(hostile.blank_png(8000, 8000, transparent=True), 16),
    ),
    LongHeld(
        "128 choices of a PNG of 20 MiB",
        lambda: images(hostile.blank_png(8, 8).ljust(20 << 20), n=128),
    ),
    Long("17 images", lambda: images(hostile.blank_png(8, 8), 17), "limit is 16"),
]

RETRIEVAL = [
    LongHeld("8,192 vectors as numbers", lambda: embeddings([""] * 8192)),
    Row("a million texts", lambda: embeddings([""] * 10**6), "from 0 to 8192"),
    LongHeld(
        "Spin's 8,192 vectors",
        lambda: request("/embed", {"model": "embedder", "input": [""] * 8192}),
    ),
    Row(
        "100,000 documents, to the second version",
        lambda: request("/v2/rerank", rerank([""] * 10**5).body),
        "from 0 to 8192",
    ),
    Long(
        "a document of the most arrays, returned",
        lambda: rerank([{"text": "a", "more": [[]] * 260_000}], return_documents=True),
    ),
    Long(
        "250,000 documents of 64 fields",
        lambda: rerank([{"0": ""}] * 250_000, rank_fields=[*map(str, range(64))]),
        "from 0 to 8192",
    ),
]

API_ROWS = {"bodies": BODIES, "generating": GENERATING, "images": IMAGES, "retrieval": RETRIEVAL}
