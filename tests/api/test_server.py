"""`wasmllm serve` at the level of HTTP: keys, limits, clients that leave, and Spin's routes."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import worker_processes
from tests.support.scripts import write_config
from tests.support.server import eventually
from tests.support.serving import model_server, tiny_models
from wasmllm.api.parameters import ChatParameters, CompletionParameters
from wasmllm.api.response_parameters import ResponseParameters

ENDLESS = {"model": "chat", "prompt": "Once upon a time", "max_tokens": None, "temperature": 0}
SHOP, OTHER = {"authorization": "Bearer shop-key"}, {"authorization": "bearer other-key-2"}
CONFIG = """
limits = { max_concurrent_requests = 4, request_body_mib = 1 }
tenants.shop = { api_keys = ["shop-key"], admin = true }
tenants.other.api_keys_env = "OTHER_KEYS"
"""
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tiny_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, models):
    environment = {**os.environ, "OTHER_KEYS": "other-key-1, other-key-2"}
    directory = tmp_path_factory.mktemp("serve")
    with model_server(directory, models, CONFIG, "--log-level=debug", env=environment) as server:
        yield server
        assert "-key" not in server.log()
        assert "Traceback" not in server.log()


def running(server):
    status = server.client.get("/status", headers=SHOP).json()
    return sum(model["running"] + model["queued"] for model in status["models"])


def post_without_reading(server, body, headers=SHOP):
    url, content = httpx.URL(server.url), json.dumps(body).encode()
    connection = socket.create_connection((url.host, url.port))
    lines = ["POST /v1/completions HTTP/1.1", "host: here", f"content-length: {len(content)}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + content)
    return connection


def test_spins_routes_as_spin_calls_them(server):
    options = {"maxTokens": 5, "repeatPenalty": 0.0, "repeatPenaltyLastNTokenCount": 0}
    options |= {"temperature": 0.0, "topK": 0, "topP": 0.0}
    body = json.dumps({"model": "chat", "prompt": "Once upon a time", "options": options})
    answer = server.client.post("/infer", content=body, headers=OTHER).json()
    same = server.client.post("/v1/completions", json=ENDLESS | {"max_tokens": 5}, headers=SHOP)
    usage = {"promptTokenCount": same.json()["usage"]["prompt_tokens"], "generatedTokenCount": 5}
    assert answer == {"text": same.json()["choices"][0]["text"], "usage": usage}
    body = json.dumps({"model": "embedder", "input": ["one", "two"]})
    answer = server.client.post("/embed", content=body, headers=OTHER).json()
    np.testing.assert_allclose(np.linalg.norm(answer["embeddings"], axis=1), [1, 1], atol=1e-6)
    assert list(answer["usage"]) == ["promptTokenCount"]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_coheres_and_jinas_ways_to_rerank(server, path):
    def rerank(documents, **more):
        body = {"model": "reranker", "query": "Which?", "documents": documents, **more}
        return server.client.post(path, json=body, headers=SHOP).json()

    texts = ["one", "two words", "a third text"]
    plain = rerank(texts, max_tokens_per_doc=4096, return_documents=False)["results"]
    assert [list(result) for result in plain] == [["index", "relevance_score"]] * 3
    objects = [{"text": text, "year": 1999} for text in texts]
    for documents, returned in ((texts, [{"text": text} for text in texts]), (objects, objects)):
        results = rerank(documents, return_documents=True, top_n=2)["results"]
        assert results == [best | {"document": returned[best["index"]]} for best in plain[:2]]
    by_fields = rerank([{"b": "two", "c": "no", "a": "one"}], rank_fields=["a", "b"])
    assert by_fields["results"] == rerank(["a: one\nb: two"])["results"]
    assert rerank([{"image": "a"}])["error"]["param"] == "documents"


def test_token_ids_to_embed_are_refused_with_langchains_remedy(server):
    body = {"model": "embedder", "input": [[9906, 1917]], "encoding_format": "base64"}
    error = server.client.post("/v1/embeddings", json=body, headers=SHOP).json()["error"]
    assert "check_embedding_ctx_length=False" in error["message"]


def test_probes_are_open_and_reports_are_for_an_admin(server):
    def statuses(headers):
        paths = ("/health", "/ready", "/metrics", "/status", "/v1/models", "/nowhere", "/infer")
        return [server.client.get(path, headers=headers).status_code for path in paths]

    assert statuses({}) == [200, 200, 401, 401, 401, 401, 401]
    assert statuses(OTHER) == [200, 200, 403, 403, 200, 404, 405]
    assert statuses(SHOP) == [200, 200, 200, 200, 200, 404, 405]


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b'{"model": "\xff", "prompt": "a"}', 400),
        (b'{"model": "chat", "prompt": "\\ud800"}', 400),
        (b'{"response_format": {"other": ' + b"[" * 200_000, 400),
        (b" " * (2 << 20), 413),
        ([b" " * (1 << 19)] * 3, 413),
        (b'\xef\xbb\xbf{"model": "chat",\r\n"prompt": "a"}\r\n', 200),
    ],
    ids=["empty", "list", "latin", "surrogate", "deep", "large", "large-in-chunks", "bom"],
)
def test_an_odd_body(server, content, status):
    content = iter(content) if isinstance(content, list) else content
    response = server.client.post("/v1/completions", content=content, headers=SHOP)
    assert response.status_code == status
    assert status == 200 or set(response.json()["error"]) == {"message", "type", "param", "code"}


@settings(max_examples=300)
@given(st.data(), st.sampled_from([ChatParameters, CompletionParameters, ResponseParameters]), JSON)
def test_no_value_of_a_parameter_is_the_servers_fault(server, data, kind, value):
    name = data.draw(st.sampled_from([f for f in kind.__struct_fields__ if "max_" not in f]))
    path, body = "/v1/completions", {"prompt": "a", "max_tokens": 1}
    if kind is ChatParameters:
        path, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}
        body["max_tokens"] = 1
    if kind is ResponseParameters:
        path, body = "/v1/responses", {"input": "a", "max_output_tokens": 1}
    body |= {"model": "chat", name: value}
    assert server.client.post(path, json=body, headers=SHOP).status_code in (200, 400, 404)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_generation_and_that_is_no_error(server, stream):
    before = server.client.get("/status", headers=SHOP).json()["tenants"].get("shop", {})
    with post_without_reading(server, ENDLESS | {"stream": stream}):
        eventually(lambda: running(server))
    eventually(lambda: not running(server))
    after = server.client.get("/status", headers=SHOP).json()["tenants"]["shop"]
    assert (after["in_flight"], after["errors"]) == (0, before.get("errors", 0))


def test_one_tenant_cannot_take_every_place(server):
    def status(headers):
        return server.client.get("/v1/models", headers=headers).status_code

    with ExitStack() as connections:
        for _ in range(3):
            connections.enter_context(post_without_reading(server, ENDLESS))
        eventually(lambda: running(server) == 3)
        assert (status(SHOP), status(OTHER)) == (503, 200)
    eventually(lambda: status(SHOP) == 200 and not running(server))


def test_a_failure_in_mid_stream_is_an_event(server):
    asked = ENDLESS | {"stream": True}
    with server.client.stream("POST", "/v1/completions", json=asked, headers=SHOP) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        for worker in worker_processes(server.process.pid):
            worker.kill()
        *_, last = lines
    assert "was killed" in json.loads(last.removeprefix("data: "))["error"]["message"]


def test_without_keys_time_outs_web_pages_and_stopping(tmp_path, models):
    limits = "limits = { request_timeout_seconds = 1, shutdown_timeout_seconds = 0.2 }"
    with model_server(tmp_path, models, limits) as server:
        response = server.client.post("/v1/completions", json=ENDLESS)
        assert (response.status_code, response.json()["error"]["code"]) == (504, "timeout")
        page = server.client.get("/v1/models", headers={"origin": "http://localhost"})
        assert page.status_code == 403
        workers = worker_processes(server.process.pid)
        with post_without_reading(server, ENDLESS, {}) as connection:
            eventually(
                lambda: server.client.get("/status").json()["tenants"]["default"]["in_flight"]
            )
            server.process.terminate()
            assert connection.recv(12) in (b"HTTP/1.1 503", b"HTTP/1.1 504")
        assert server.process.wait(60) == 0
        assert [worker.is_running() for worker in workers] == [False]
        assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("tables", "listen", "words"),
    [
        ("", "0.0.0.0:0", "--allow-anonymous"),
        ("", "127.0.0.1:0 --cors-origin=*", "any web page could"),
        ('tenants.a.api_keys = [""]', "127.0.0.1:0", "empty API key"),
        ('tenants.a.api_keys_env = "UNSET_KEYS"', "127.0.0.1:0", "is not set"),
        ('tenants.a.api_keys = ["hush"]\ntenants.b.api_keys = ["hush"]', "127.0.0.1:0", "same API"),
    ],
)
def test_an_unsafe_start_is_refused(tmp_path, tables, listen, words):
    command = [sys.executable, "-m", "wasmllm", "serve", "--listen", *listen.split()]
    command += ["--runtime-config-file", write_config(tmp_path, {}, tables)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    [line] = result.stderr.splitlines()
    assert (result.returncode, words in line, "hush" in line) == (1, True, False)


def test_a_body_of_countless_small_values_is_refused_before_it_is_parsed(server):
    body = b'{"model": "chat", "prompt": "a", "metadata": {"a": [%b[]]}}' % (b"[]," * 300_000)
    response = server.client.post("/v1/completions", content=body, headers=SHOP)
    assert (response.status_code, "262144 arrays and objects" in response.text) == (413, True)


def test_a_large_body_waits_for_no_earlier_answer_or_refusal(server):
    large = ENDLESS | {"user": "a" * 300_000}

    def status(**changes):
        return server.client.post("/v1/completions", json=large | changes, headers=SHOP).status_code

    with post_without_reading(server, large):
        eventually(lambda: running(server))
        assert status(n="none") == 400
        assert status(max_tokens=1) == 200
        assert running(server)
    eventually(lambda: not running(server))


@pytest.mark.skipif(sys.platform != "linux", reason="it lowers another process's limit")
def test_running_out_of_descriptors_is_logged_and_passes(server):
    url, process = httpx.URL(server.url), psutil.Process(server.process.pid)
    soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (few := process.num_fds() + 5, hard))
    try:
        with ExitStack() as connections:
            for _ in range(few):
                with suppress(ConnectionError):
                    connections.enter_context(socket.create_connection((url.host, url.port)))
            server.logged(f"no file descriptors are left of {few}")
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))
    assert server.client.get("/health").status_code == 200
