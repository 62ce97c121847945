"""Metrics, spans and status of a real host, beside what its guests and clients were told."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.http_scripts import evaluate, script, write_app
from tests.support.mock_server import mock_server, reply
from tests.support.scripts import write_config
from tests.support.server import eventually, serve
from tests.support.serving import model_server, tiny_models

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
INFERRED = {"text": "Hi", "usage": {"promptTokenCount": 7, "generatedTokenCount": 2}}


class Host:
    def __init__(self, server, collector, remote):
        self.server, self.collector, self.remote = server, collector, remote
        self.admin = server.logged(r"status at (http://\S+)")[1]

    def samples(self):
        return scrape(self.admin)

    def total(self, name, **labels):
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == f"wasmllm_{name}" and labels.items() <= sample.labels.items()
        )

    def spans(self):
        batches = [ExportTraceServiceRequest.FromString(r.content) for r in self.collector.received]
        scopes = [s for batch in batches for part in batch.resource_spans for s in part.scope_spans]
        return [span for scope in scopes for span in scope.spans]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tiny_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def host(tmp_path_factory, models):
    directory = tmp_path_factory.mktemp("host")
    with ExitStack() as stack:
        collector = stack.enter_context(mock_server(reply(b"", 200, "application/x-protobuf")))
        remote = stack.enter_context(mock_server(reply(INFERRED)))
        tables = {"chat": {**models["chat"], "preload": True}, "far": {"remote.url": remote.url}}
        manifest = write_app(directory, "shop", component='ai_models = ["chat", "far"]')
        flags = ("--runtime-config-file", write_config(directory, tables))
        otel = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
        environment = {**os.environ, **otel, "no_proxy": "127.0.0.1"}
        server = serve(manifest, *flags, "--admin-listen", "127.0.0.1:0", env=environment)
        yield Host(stack.enter_context(server), collector, remote)


def scrape(url):
    text = httpx.get(f"{url}/metrics", trust_env=False).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def status(address, *flags):
    command = [sys.executable, "-m", "wasmllm", "status", address, *flags]
    return subprocess.run(command, capture_output=True, text=True)


def generate(call, model, prompt, max_tokens, cancel=False):
    options = call.generation.Options()
    options.set_max_tokens(max_tokens)
    options.set_temperature(0.0)
    try:
        generation = call.generation.generate(model, call.llm.Prompt_Text(prompt), options)
        generation.next() if cancel else generation.rest()
    except call.Err:
        return None
    generation.cancel()
    return generation.usage().prompt_token_count, generation.usage().generated_token_count


def test_metrics_equal_the_usage_that_guests_were_given(host):
    names = ("prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count")
    before = [host.total(name, tenant="shop") for name in names]
    story = "Once upon a time " * 10
    calls = [("chat", story, 9), ("chat", story, 30), ("chat", "Hi", 99999, True), ("far", "Hi", 5)]
    usages = [evaluate(host.server, generate, *call) for call in calls]
    assert evaluate(host.server, generate, "chat", "word " * 5000, 1) is None
    grown = [host.total(name, tenant="shop") - was for name, was in zip(names, before, strict=True)]
    assert grown == [*map(sum, zip(*usages, strict=True)), len(calls)]
    assert host.total("errors_total", model="chat", kind="too-long") == 1
    assert host.total("requests_total", model="chat", outcome="cancelled") == 1
    assert host.total("model_cached_tokens_total", model="chat") >= usages[0][0] - 1
    assert host.total("model_loads_total", model="chat") == 1
    assert host.total("requests_in_flight") == 0


def test_a_guest_and_its_clients_cannot_make_label_values(host):
    def mischief(call, number):
        options, prompt = call.generation.Options(), call.llm.Prompt_Text("Hi")
        call.failure(call.generation.generate, f"made-up-{number}", prompt, options)
        call.respond(b"", 400 + number)

    def series_after(numbers):
        for number in numbers:
            headers = script(mischief, number)
            response = host.server.client.put(f"/path-{number}", headers=headers)
            assert response.status_code == 400 + number
        eventually(lambda: host.total("http_requests_total", status="4xx") == max(numbers))
        return {(sample.name, *sample.labels.items()) for sample in host.samples()}

    eventually(lambda: httpx.get(f"{host.admin}/ready", trust_env=False).is_success)
    assert series_after([1]) == series_after(range(2, 20))


def test_spans_run_from_the_request_through_the_guest_to_a_remote_server(host):
    headers = [("traceparent", f"00-{TRACE}-{PARENT}-01")]
    evaluate(host.server, generate, "far", "a private prompt", 5, headers=headers)

    def ours():
        spans = {span.name: span for span in host.spans() if span.trace_id.hex() == TRACE}
        return len(spans) == 3 and spans

    spans = eventually(ours)
    request, guest, call = spans["GET /..."], spans["guest shop/main"], spans["text_completion far"]
    assert request.parent_span_id.hex() == PARENT
    assert (guest.parent_span_id, call.parent_span_id) == (request.span_id, guest.span_id)
    assert host.remote.received[-1].headers["traceparent"] == f"00-{TRACE}-{call.span_id.hex()}-01"
    numbers = {attribute.key: attribute.value.int_value for attribute in call.attributes}
    assert (numbers["gen_ai.usage.input_tokens"], numbers["gen_ai.usage.output_tokens"]) == (7, 2)
    assert not any(b"private" in batch.content for batch in host.collector.received)


def test_status_shows_models_memory_and_tenants(host):
    evaluate(host.server, generate, "chat", "Hi", 3)
    report = json.loads(status(host.admin, "--json").stdout)
    chat = next(model for model in report["models"] if model["names"] == ["chat"])
    assert (chat["state"], chat["memory_bytes"] > 1 << 20) == ("ready", True)
    assert report["tenants"]["shop"]["generated_tokens"] == host.total("generated_tokens_total")
    rows = [line.split()[:2] for line in status(host.admin).stdout.splitlines()]
    assert all(row in rows for row in (["chat", "ready"], ["far", "remote"], ["shop", "0"]))
    wrong = status(host.server.url)
    assert (wrong.returncode, "--admin-listen" in wrong.stderr) == (1, True)


def test_a_server_labels_only_its_own_models_and_is_not_ready_without_them(tmp_path, models):
    tables = {"embedder": models["embedder"], "broken": {"path": tmp_path, "preload": True}}
    with model_server(tmp_path, tables, "", "--log-format=json") as server:
        for model in ("embedder", "made-up", "another"):
            server.client.post("/v1/embeddings", json={"model": model, "input": "a"})
        counted = {
            (sample.labels["model"], sample.labels["outcome"]): sample.value
            for sample in scrape(server.url)
            if sample.name == "wasmllm_requests_total"
        }
        assert counted == {("embedder", "ok"): 1, ("(other)", "error"): 2}
        assert [server.client.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        assert all(json.loads(line)["message"] for line in server.log().splitlines())


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import wasmllm.cli.run; wasmllm.LlmPlugin.from_config().close()", "prometheus_client"),
        (
            "import wasmllm.telemetry as t\nwith t.open_service(RuntimeConfig(), None): pass",
            "torch",
        ),
    ],
)
def test_what_is_not_configured_is_not_imported(code, unwanted):
    start = "import sys; from wasmllm.config.runtime import RuntimeConfig"
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
    command = [sys.executable, "-c", f"{start}\n{code}\nprint(*sys.modules)"]
    loaded = subprocess.check_output(command, env=environment, text=True).split()
    assert not {unwanted, "opentelemetry", "ray", "wasmllm.backends.remote"} & set(loaded)
