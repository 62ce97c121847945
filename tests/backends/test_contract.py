"""What every back end promises, each as far as its protocol goes.

The remote ones talk to `wasmllm serve`. Ray runs on a private cluster, which this file's last
tests share because it is slow to start.
"""

import json
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from tests.support import wat
from tests.support.adapters import write_adapter
from tests.support.engines import request as generation
from tests.support.scripts import write_config
from tests.support.server import eventually
from tests.support.serving import descendants, model_server, run_guest, tiny_models
from wasmllm.backends import open_backend
from wasmllm.calls import Backend, Deadline, drain
from wasmllm.config.runtime import load_runtime_config
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import (
    Bookmark,
    Chat,
    Choices,
    DetokenizeRequest,
    EmbedRequest,
    EvaluateRequest,
    FinishReason,
    JsonSchema,
    Message,
    Query,
    Regex,
    RerankRequest,
    Text,
    TokenizeRequest,
    Tokens,
    Tool,
)
from wasmllm.sandbox import Guest, Sandbox, Trap
from wasmllm.sandbox.command import RUN

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

PATIENCE = 240
TENANTS = "tenants.poor.tokens_per_minute = 60\ntenants.single.max_concurrent_requests = 1\n"
HELLO = Chat((Message("system", ("Be brief.",)), Message("user", ("Hello 🦙",))))
FLAG = '{"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": false}'  # noqa: E501
GUEST = """
answer = llm.infer("chat", "Once upon a time", max_tokens=40, temperature=0, repeat_penalty=1.3)
print(ascii(answer.text), answer.usage, answer.finish_reason)
print([round(x, 5) for x in llm.generate_embeddings("embedder", ["one"]).embeddings[0]])
try:
    llm.rerank("reranker", "not", ["granted"])
except llm.DeniedError:
    print("denied")
"""


@dataclass(frozen=True)
class Subject:
    name: str
    backend: Backend
    config: Path

    def complete(self, asked):
        return drain(self.backend.submit(asked), Deadline(PATIENCE))


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    """Opens each back end once, when it is first asked for."""
    models, opened = tiny_models(tmp_path_factory.mktemp("models")), {}
    tone = write_adapter(models["chat"]["path"], tmp_path_factory.mktemp("tone"))
    models["tone"] = {"base": "chat", "adapter": tone}

    def configure(name, directory):
        if name == "local":
            return write_config(directory, models, TENANTS)
        if name == "ray":
            Sandbox().close()  # As in a host, wasmtime's signal handlers are there before Ray.
            two = {**models["chat"], "ray.min_replicas": 2, "ray.num_cpus": 0.1}
            compute = 'llm_compute.type = "ray"\nllm_compute.num_cpus = 0.1\n'
            return write_config(directory, {**models, "chat": two}, compute + TENANTS)
        if "url" not in opened:
            keys = 'tenants.host.api_keys = ["secret"]'
            server = model_server(tmp_path_factory.mktemp("server"), models, keys)
            opened["url"] = stack.enter_context(server).url
        compute = f'type = "remote_http"\nurl = "{opened["url"]}"\nauth_token = "secret"\n'
        api = 'api_type = "open_ai"\nserver = "wasmllm"' if name == "openai" else ""
        return write_config(directory, {}, f"{TENANTS}[llm_compute]\n{compute}{api}")

    def subject(name):
        if name not in opened:
            config = configure(name, tmp_path_factory.mktemp(name))
            backend = stack.enter_context(closing(open_backend(load_runtime_config(config))))
            opened[name] = Subject(name, backend, config)
        return opened[name]

    with mock.patch.dict(os.environ), ExitStack() as stack:
        os.environ.pop("RAY_ADDRESS", None)
        earlier = set(descendants(""))
        yield subject
        started = set(descendants("")) - earlier
    assert psutil.wait_procs(started, 60)[1] == [], "these outlived their back end"


@pytest.fixture(params=["local", "spin", "openai", "ray"])
def subject(request, subjects):
    return subjects(request.param)


@pytest.fixture
def local(subjects):
    return subjects("local")


@pytest.fixture
def cluster(subjects):
    """Ray, once both replicas of the generator answer."""
    subject, tried = subjects("ray"), iter(range(1 << 30))

    def both_have_answered():
        subject.complete(replace(ask(max_tokens=1), affinity=str(next(tried))))
        return status_of(subject).loads >= 2

    eventually(both_have_answered, PATIENCE)
    return subject


def ask(prompt="Once upon a time", **options):
    return generation(prompt, **{"model": "chat", "max_tokens": 24, "temperature": 0, **options})


def failure(call, *arguments):
    with pytest.raises(InferenceError) as caught:
        call(*arguments)
    return caught.value


def status_of(subject):
    return next(status for status in subject.backend.status() if "chat" in status.names)


def workers():
    return descendants("wasmllm.engine.worker")


def busy_workers():
    before = {worker: sum(worker.cpu_times()[:2]) for worker in workers()}
    time.sleep(0.5)
    return [worker for worker, used in before.items() if sum(worker.cpu_times()[:2]) > used + 0.03]


def visible(completion):
    outcome = completion.outcome
    calls = [(call.name, call.arguments) for call in outcome.tool_calls]
    return completion.text, completion.logprobs, outcome.finish_reason, outcome.usage, calls


@pytest.mark.parametrize(
    "asked",
    [
        ask(),
        ask("歪🦙\n\r\u2028 data: [DONE]"),
        ask(max_tokens=0),
        ask(repeat_penalty=1.5, repeat_last_n=8),
        ask(temperature=5, top_k=1),
    ],
    ids=["greedy", "odd-text", "nothing", "repeat-penalty", "top-k"],
)
def test_a_completion_is_the_same_everywhere(subject, local, asked):
    completion = subject.complete(asked)
    assert visible(completion) == visible(local.complete(asked))
    assert completion.outcome.usage.generated_tokens == asked.options.max_tokens
    assert completion.outcome.finish_reason is FinishReason.LENGTH


@pytest.mark.parametrize(
    "asked",
    [
        ask(temperature=0.9, top_p=0.8, top_k=50, min_p=0.01, seed=(1 << 64) - 7),
        ask(presence_penalty=1.5, frequency_penalty=0.5),
        ask(logit_bias=((70, 20.0), (71, -math.inf))),
        ask(stop=("e", "a")),
        ask(banned_words=("the", "a")),
        ask(logprobs=0),
        ask(Tokens((5, 6, 7))),
        ask(HELLO, logprobs=3),
        ask(HELLO, constraint=JsonSchema(FLAG), max_tokens=200),
        ask(constraint=Regex("[0-9]{3}")),
        ask(constraint=Choices(("yes", "no"))),
        ask(replace(HELLO, tools=(Tool("set", "", FLAG),), tool_choice="required"), max_tokens=300),
    ],
    ids=[
        "seed",
        "penalties",
        "bias",
        "stop",
        "banned",
        "logprobs",
        "ids",
        "chat",
        "schema",
        "regex",
        "choices",
        "tools",
    ],
)
def test_an_option_has_its_local_effect_or_is_refused(subject, local, asked):
    if subject.name == "spin":
        assert failure(subject.complete, asked).kind is ErrorKind.UNSUPPORTED
    else:
        assert visible(subject.complete(asked)) == visible(local.complete(asked))


def test_embeddings_are_the_same_everywhere(subject, local):
    asked = EmbedRequest(model="embedder", tenant="shop", texts=("one", "", "word " * 2000))
    ours, expected = (
        each.backend.submit(asked).result(Deadline(PATIENCE)) for each in (subject, local)
    )
    np.testing.assert_allclose(ours.vectors, expected.vectors, atol=1e-6)
    assert (ours.vectors.dtype, ours.usage) == (np.float32, expected.usage)
    assert ours.truncated == (() if subject.name == "spin" else (2,))
    assert (
        len(subject.backend.submit(replace(asked, texts=())).result(Deadline(PATIENCE)).vectors)
        == 0
    )


@pytest.mark.parametrize(
    ("asked", "lacking"),
    [
        (
            RerankRequest(model="reranker", tenant="a", query="q", documents=("x", "y z")),
            ["spin"],
        ),
        (
            TokenizeRequest(model="chat", tenant="a", prompt=Text("hi")),
            ["spin", "openai"],
        ),
        (
            DetokenizeRequest(model="chat", tenant="a", tokens=(70, 71)),
            ["spin", "openai"],
        ),
        (
            EvaluateRequest(model="chat", tenant="a", queries=(Query((5, 6), 3, 1),)),
            ["spin", "openai"],
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_another_call_gives_the_local_answer_or_is_refused(subject, local, asked, lacking):
    def answer(of):
        return of.backend.submit(asked).result(Deadline(PATIENCE))

    if subject.name in lacking:
        assert failure(answer, subject).kind is ErrorKind.UNSUPPORTED
    else:
        assert answer(subject) == answer(local)


def test_a_bookmark_stands_for_its_tokens_or_is_said_to_be_unknown(subject):
    def answers(query):
        asked = EvaluateRequest(model="chat", tenant="a", affinity="one", queries=(query,))
        return subject.backend.submit(asked).result(Deadline(PATIENCE)).answers

    step = Query((7,), 3, after=Bookmark(b"first", 20, is_last_use=True))
    if subject.name in ("spin", "openai"):
        assert failure(answers, step).kind is ErrorKind.UNSUPPORTED
        return
    assert answers(step) == ()
    answers(Query((*range(20),), name=b"first"))
    assert answers(step) == answers(Query((*range(20), 7), 3))


@pytest.mark.parametrize(
    ("asked", "kind", "words"),
    [
        (ask(model="missing"), ErrorKind.UNKNOWN_MODEL, "missing"),
        (ask("word " * 5000), ErrorKind.TOO_LONG, "2000"),
        (ask(top_p=math.nan), ErrorKind.INVALID_INPUT, "top-p"),
        (ask(model="embedder"), ErrorKind.UNSUPPORTED, "embedder"),
    ],
    ids=["unknown", "long", "invalid", "wrong-kind"],
)
def test_a_refusal_keeps_its_kind(subject, asked, kind, words):
    error = failure(subject.complete, asked)
    assert (error.kind, words in error.message) == (kind, True)


def test_a_quota_is_charged_the_usage(subject):
    used = subject.complete(ask(tenant="poor", max_tokens=45)).outcome.usage.total
    error = failure(subject.complete, ask(tenant="poor", max_tokens=56))
    assert error.kind is ErrorKind.QUOTA
    assert 0 < error.retry_after <= used


def test_closing_stops_the_work_and_frees_the_place(subject):
    subject.complete(ask())
    endless = subject.backend.submit(ask(tenant="single", max_tokens=None))
    if subject.name == "spin":
        assert failure(endless.read, Deadline(0.1)).kind is ErrorKind.TIMED_OUT
        eventually(busy_workers)
    else:
        assert endless.read(Deadline(PATIENCE)) is not None
    assert failure(subject.complete, ask(tenant="single")).kind is ErrorKind.QUOTA
    outcome = endless.close()
    assert (outcome.finish_reason, endless.close()) == (FinishReason.CANCELLED, outcome)
    assert outcome.usage.generated_tokens > 0 or subject.name == "spin"
    eventually(lambda: not busy_workers() and not any(s.running for s in subject.backend.status()))
    assert subject.complete(ask(tenant="single")).text


def test_callers_at_once_get_their_own_answers(subject, local):
    asked = [ask(f"Story {number}:", max_tokens=8 + number) for number in range(16)]
    with ThreadPoolExecutor(len(asked)) as threads:
        texts = [completion.text for completion in threads.map(subject.complete, asked)]
    assert texts == [local.complete(each).text for each in asked]


@pytest.fixture(scope="module")
def local_output(subjects):
    return run_guest(GUEST, subjects("local").config, "chat", "embedder").stdout


@pytest.mark.parametrize("name", ["spin", "openai"])
def test_an_unchanged_guest_prints_what_it_does_locally(subjects, local_output, name):
    assert run_guest(GUEST, subjects(name).config, "chat", "embedder").stdout == local_output
    assert local_output.endswith("denied\n")


def test_an_unchanged_guest_in_a_second_host_shares_the_replicas(cluster, local_output, tmp_path):
    import ray

    address = f"llm_compute.address = {json.dumps(ray.get_runtime_context().gcs_address)}\n"
    (config := tmp_path / "second.toml").write_text(address + cluster.config.read_text())
    before = set(workers())
    assert run_guest(GUEST, config, "chat", "embedder").stdout == local_output
    assert before <= set(workers())


def test_a_guest_that_traps_beside_ray_does_not_end_the_host(cluster, tmp_path):
    component = wat.write_component(tmp_path / "trap.wasm", wat.command("unreachable"))
    with (
        Sandbox() as sandbox,
        sandbox.load(component, []).instantiate(Guest("trap")) as instance,
        pytest.raises(Trap, match="crashed"),
    ):
        instance.call(*RUN)


def test_the_private_cluster_is_all_on_loopback(cluster):
    from ray._private import auto_init_hook

    assert not auto_init_hook.enable_auto_connect, "Ray could start another with its own defaults"
    addresses = set()
    for process in [*descendants("ray"), *workers()]:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    assert addresses
    assert {ip.removeprefix("::ffff:") for ip in addresses} <= {"127.0.0.1", "::1"}


def test_an_adapter_runs_in_its_bases_replicas(cluster, local):
    plain, adapted = (local.complete(ask(model=name)).text for name in ("chat", "tone"))
    assert cluster.complete(ask(model="tone")).text == adapted != plain
    assert "tone" in status_of(cluster).names
    assert not descendants("ServeReplica:wasmllm-tone")


def test_prefixes_and_contexts_return_to_their_replica(cluster):
    def cached_by(asked):
        before = status_of(cluster).cached_tokens
        cluster.complete(asked)
        return status_of(cluster).cached_tokens - before

    for number in range(6):
        story = f"{number} once upon a time " * 20
        cached_by(ask(f"{story} one", max_tokens=1))
        assert cached_by(ask(f"{story} two", max_tokens=1)) > 60
        # Too short for its prefix to route it.
        tokens, context = (100 + number,) * 40, f"context {number}"
        cached_by(replace(ask(Tokens(tokens), max_tokens=1), affinity=context))
        assert cached_by(replace(ask(Tokens((*tokens, 7)), max_tokens=1), affinity=context)) >= 39


def test_a_killed_replica_fails_its_own_requests_and_is_replaced(cluster, local):
    asked = ask(max_tokens=1500)
    expected = local.complete(asked).text
    eventually(lambda: not busy_workers())
    replicas = descendants("ServeReplica:wasmllm-chat")
    assert len(replicas) == 2
    streams = [cluster.backend.submit(replace(asked, affinity=f"load {n}")) for n in range(16)]
    openings = [stream.read(Deadline(PATIENCE)).text for stream in streams]
    orphans = replicas[0].children()
    replicas[0].kill()
    finished, failed = [], []
    for opening, stream in zip(openings, streams, strict=True):
        try:
            finished.append(opening + drain(stream, Deadline(PATIENCE)).text)
        except InferenceError as error:
            failed.append((error.kind, error.message))
    lost = "the replica of `chat` was lost; try again, and Ray will use another"
    assert (set(finished), set(failed)) == ({expected}, {(ErrorKind.RUNTIME, lost)})

    def a_third_has_answered():
        completion = cluster.complete(replace(ask(), affinity=str(time.monotonic())))
        assert completion.text == local.complete(ask()).text
        time.sleep(0.2)
        return status_of(cluster).loads == 3

    eventually(a_third_has_answered, PATIENCE)
    assert psutil.wait_procs(orphans, 60)[1] == []
