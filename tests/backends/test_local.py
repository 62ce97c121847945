import logging
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest

from tests.support.engines import backend_from, request, worker_processes
from tests.support.server import eventually
from tests.support.tiny_models import copy_model, tiny_model
from wasmllm.backends import backoff, worker
from wasmllm.calls import Deadline, drain
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import (
    READ_AHEAD_TOKENS,
    Chat,
    EmbedRequest,
    FinishReason,
    Message,
    Regex,
    RerankRequest,
    Tokens,
)

ENDLESS = {"max_tokens": 480, "logit_bias": ((2, -100.0),), "seed": 0}


@pytest.fixture
def start(tmp_path):
    """Opens a back end with the generators `model` and `other`, and the encoder `bert`."""
    with ExitStack() as stack:

        def start(model="", rest=""):
            toml = f"""
                [models.model]
                path = '{tiny_model("llama")}'
                {model}
                [models.other]
                path = '{tiny_model("qwen2")}'
                [models.bert]
                path = '{tiny_model("bert")}'
                {rest}
            """
            return stack.enter_context(closing(backend_from(tmp_path, toml)))

        yield start
    assert worker_processes() == []


def complete(backend, *prompt, **options):
    options = {"max_tokens": 5, "seed": 0} | options
    return drain(backend.submit(request(*prompt, **options)), Deadline(120))


def failure(call, *arguments, **options):
    with pytest.raises(InferenceError) as caught:
        call(*arguments, **options)
    return caught.value


def status(backend, name="model"):
    return next(entry for entry in backend.status() if name in entry.names)


def paused_stream(backend, **more):
    """A generation that stays in flight, because nobody reads it."""
    generation = backend.submit(request(**ENDLESS | more))
    assert generation.read(Deadline(120))
    return generation


def test_a_model_loads_on_first_use_once_for_all_callers_and_names(start, tmp_path):
    (tmp_path / "a link").symlink_to(tiny_model("llama"))
    backend = start(rest="[models.alias]\npath = 'a link'")
    assert worker_processes() == []
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda name: complete(backend, model=name), ["model", "alias"] * 8))
    assert results == [results[0]] * 16
    (entry,) = backend.status()
    assert (sorted(entry.names), entry.loads, len(worker_processes())) == (["alias", "model"], 1, 1)


def test_the_host_imports_no_model_library(tmp_path):
    script = f"""if True:
        import sys
        from pathlib import Path
        from wasmllm.backends import open_backend
        from wasmllm.config.runtime import load_runtime_config
        from wasmllm.calls import Deadline
        from wasmllm.inference import *
        Path("c.toml").write_text("[models.m]\\npath = '{tiny_model()}'")
        backend = open_backend(load_runtime_config(Path("c.toml")))
        call = GenerateRequest(model="m", tenant="t", prompt=Text("a"))
        backend.submit(call).read(Deadline(120))
        print(sorted({{"torch", "transformers", "tokenizers"}} & sys.modules.keys()), flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as host:
        assert host.stdout.readline() == b"[]\n"
        (orphan,) = worker_processes(host.pid)
        host.kill()

    def is_gone():
        try:
            return orphan.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(is_gone)


def test_a_failed_load_is_tried_again(start, tmp_path):
    weights = copy_model("llama", tmp_path / "broken") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    backend = start(rest="[models.broken]\npath = 'broken'")
    error = failure(complete, backend, model="broken")
    assert (error.kind, "model.safetensors" in error.message) == (ErrorKind.RUNTIME, True)
    shutil.copy(tiny_model("llama") / "model.safetensors", weights)
    assert complete(backend, model="broken") == complete(backend)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("max_total_tokens = 513", "513.*512"),
        ("max_input_tokens = 512", "512.*512"),
    ],
)
def test_limits_that_the_model_cannot_honour_are_refused(start, settings, words):
    with pytest.raises(InferenceError, match=words):
        complete(start(settings))


def test_the_wrong_kind_of_model_and_an_unknown_one(start):
    backend = start()
    embed = EmbedRequest(model="model", tenant="shop", texts=("a",))
    rerank = RerankRequest(model="bert", tenant="shop", query="a", documents=("b",))
    assert (
        failure(lambda: backend.submit(embed).result(Deadline(120))).kind is ErrorKind.UNSUPPORTED
    )
    assert (
        failure(lambda: backend.submit(rerank).result(Deadline(120))).kind is ErrorKind.UNSUPPORTED
    )
    assert failure(complete, backend, model="bert").kind is ErrorKind.UNSUPPORTED
    assert failure(complete, backend, model="../model").kind is ErrorKind.UNKNOWN_MODEL


def test_prompt_format_chat_wraps_a_prompt_for_that_name_alone(start):
    backend = start(rest=f"[models.chat]\npath = '{tiny_model()}'\nprompt_format = 'chat'")
    wrapped = complete(backend, "Hello", model="chat")
    assert wrapped == complete(backend, Chat((Message("user", ("Hello",)),)))
    assert wrapped != complete(backend, "Hello")
    assert len(worker_processes()) == 1


def test_embeddings_from_many_callers_are_each_their_own(start):
    backend = start()

    def embed(*texts, tenant="shop"):
        return backend.submit(EmbedRequest(model="bert", tenant=tenant, texts=texts)).result(
            Deadline(120)
        )

    texts = [f"The ferry left {'the harbour ' * n}" for n in range(64)]
    together = embed(*texts * 5)
    with ThreadPoolExecutor(16) as pool:
        apart = list(pool.map(lambda text: embed(text, tenant=str(len(text) % 3)), texts))
    assert np.array_equal(together.vectors, np.concatenate([one.vectors for one in apart] * 5))
    assert together.usage.total == 5 * sum(one.usage.total for one in apart)
    assert together.truncated == tuple(n for n, one in enumerate(apart * 5) if one.truncated) != ()
    assert len(embed().vectors) == 0


def test_a_slow_reader_pauses_only_itself_and_loses_nothing(start):
    backend = start()
    slow = backend.submit(request(**ENDLESS))
    whole = complete(backend, **ENDLESS)
    assert (len(whole.tokens), status(backend).running) == (480, 1)
    first = slow.read(Deadline(120))
    assert READ_AHEAD_TOKENS <= len(first.tokens) < READ_AHEAD_TOKENS + 8
    assert first.text + drain(slow, Deadline(120)).text == whole.text


def test_closing_stops_the_engine_and_gives_one_outcome(start):
    backend = start()
    generation = paused_stream(backend)
    outcome = generation.close()
    assert outcome.finish_reason is FinishReason.CANCELLED
    assert 0 < outcome.usage.generated_tokens < 480
    assert (generation.close(), generation.read(Deadline(0))) == (outcome, None)
    eventually(lambda: status(backend).running == 0)


def test_a_read_that_times_out_can_be_repeated(start):
    backend = start()
    expected = complete(backend)
    (process,) = worker_processes()
    process.suspend()
    generation = backend.submit(request(max_tokens=5, seed=0))
    assert failure(generation.read, Deadline(0.01)).kind is ErrorKind.TIMED_OUT
    process.resume()
    assert drain(generation, Deadline(120)) == expected


def test_overload_is_typed_and_a_flood_cannot_take_every_place(start):
    backend = start("max_concurrent_requests = 4")
    flood = [paused_stream(backend, tenant="flood") for _ in range(4)]
    error = failure(backend.submit, request(tenant="flood"))
    assert (error.kind, error.retry_after > 0) == (ErrorKind.OVERLOADED, True)
    assert complete(backend, tenant="quiet").tokens
    flood[0].close()
    assert complete(backend, tenant="flood").tokens


def test_a_killed_worker_fails_its_own_requests_and_is_replaced(start):
    backend = start()
    expected = complete(backend)
    (victim,) = worker_processes()
    doomed, bystander = paused_stream(backend), paused_stream(backend, model="other")
    victim.suspend()
    victim.kill()
    error = failure(drain, doomed, Deadline(120))
    assert (error.kind, "signal 9" in error.message) == (ErrorKind.RUNTIME, True)
    assert doomed.close().finish_reason is FinishReason.ERROR
    assert drain(bystander, Deadline(120)).outcome.finish_reason is FinishReason.LENGTH
    assert complete(backend) == expected
    assert [(entry.loads, entry.failures) for entry in backend.status()] == [(2, 1), (1, 0)]


def test_a_worker_that_keeps_dying_is_restarted_ever_later(start, caplog):
    backend = start()
    for _ in range(4):
        generation = backend.submit(request(**ENDLESS))
        eventually(worker_processes)[0].kill()
        assert failure(drain, generation, Deadline(120)).kind is ErrorKind.RUNTIME
    delays = [r.args[1] for r in caplog.records if "keeps failing" in r.getMessage()]
    assert delays == [0.25, 0.5]
    assert complete(backend).tokens


def test_a_tenant_that_keeps_killing_workers_waits_alone(start, monkeypatch, caplog):
    monkeypatch.setattr(backoff, "FIRST_BACKOFF_SECONDS", 600)
    monkeypatch.setattr(backoff, "MAX_BACKOFF_SECONDS", 600)
    backend = start()
    for _ in range(2):
        doomed = paused_stream(backend, tenant="a")
        worker_processes()[0].kill()
        failure(drain, doomed, Deadline(120))
    payload = request(tenant="a")
    held, kept = backend.submit(payload), weakref.ref(payload.prompt)
    assert complete(backend, tenant="b").tokens
    assert not held.has_news
    assert "keeps dying under `a`" in caplog.text
    held.close()
    del payload
    assert kept() is None, "a cancelled request stayed in memory"


@pytest.mark.parametrize("broken", ["Worker._deliver", "Outbox.take"])
def test_a_fault_in_the_hosts_own_threads_ends_the_worker(start, monkeypatch, broken):
    backend = start()
    with monkeypatch.context() as patch:
        patch.setattr(f"wasmllm.backends.worker.{broken}", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in failure(complete, backend).message
    assert status(backend).state == "failed"
    assert complete(backend).tokens


def test_a_silent_worker_is_killed(start, monkeypatch):
    backend = start()
    complete(backend)
    monkeypatch.setattr(worker, "SILENCE_SECONDS", 1)
    complete(backend)
    worker_processes()[0].suspend()
    assert "hung" in failure(complete, backend).message
    monkeypatch.undo()
    assert complete(backend).tokens


def test_a_step_that_takes_too_long_is_a_hang(start):
    backend = start("step_timeout_seconds = 1e-6")

    def hangs():
        try:
            complete(backend, **ENDLESS)
        except InferenceError as error:
            return error.message

    assert "step_timeout_seconds" in eventually(hangs)


def test_a_model_that_is_stuck_loading_stalls_no_other(start):
    backend = start()
    waiting = backend.submit(request(max_tokens=1))
    (loading,) = eventually(worker_processes)
    loading.suspend()
    assert complete(backend, model="other").tokens
    loading.resume()
    assert drain(waiting, Deadline(120)).tokens


def test_the_memory_budget_evicts_idle_models_and_never_busy_ones(start):
    backend = start(rest="[llm_compute]\nmemory_budget_mib = 1")
    busy = paused_stream(backend)
    assert failure(complete, backend, model="other").kind is ErrorKind.OVERLOADED
    assert drain(busy, Deadline(120)).outcome.finish_reason is FinishReason.LENGTH
    assert complete(backend, model="other").tokens
    assert [entry.state for entry in backend.status()] == ["unloaded", "ready"]


def test_the_parent_of_a_workers_forks_counts_as_its_memory(start):
    backend = start()
    complete(backend, constraint=Regex("a{999}"))
    [process] = worker_processes()
    [parent] = process.children()
    both = process.memory_info().rss + parent.memory_info().rss
    eventually(lambda: status(backend).memory_bytes == pytest.approx(both, rel=0.05))


def test_more_large_requests_than_a_worker_takes_at_once_are_all_answered(start):
    backend, prompt = start(), Tokens((300,) * 500_000)
    calls = [backend.submit(request(prompt)) for _ in range(5)]
    assert {failure(call.result, Deadline(120)).kind for call in calls} == {ErrorKind.TOO_LONG}


def test_the_least_recently_used_model_goes_first(start, monkeypatch):
    monkeypatch.setattr(worker.Worker, "memory_bytes", 100 << 20)
    backend = start(rest="[llm_compute]\nmemory_budget_mib = 250")
    for name in ("model", "other", "model"):
        complete(backend, model=name)
    backend.submit(EmbedRequest(model="bert", tenant="shop", texts=("a",))).result(Deadline(120))
    assert [entry.state for entry in backend.status()] == ["ready", "unloaded", "ready"]


def test_preloading_and_idle_unloading(start, caplog):
    caplog.set_level(logging.INFO, "wasmllm")
    backend = start("preload = true\nidle_unload_seconds = 0.2")
    eventually(lambda: status(backend).loads == 1 and not worker_processes())
    assert status(backend).description in caplog.text
    busy = paused_stream(backend)
    complete(backend, model="other")
    assert drain(busy, Deadline(120)).outcome.finish_reason is FinishReason.LENGTH


def test_closing_the_back_end_fails_what_is_in_flight(start):
    backend = start()
    generation = backend.submit(request(**ENDLESS))
    backend.close()
    assert failure(drain, generation, Deadline(120)).kind is ErrorKind.RUNTIME
    assert failure(complete, backend).kind is ErrorKind.RUNTIME


def test_quick_requests_never_block_on_a_worker_that_reads_nothing(start):
    backend = start(rest="max_concurrent_requests = 2000")

    def embed():
        return backend.submit(EmbedRequest(model="bert", tenant="a", texts=("a b" * 80,)))

    expected = embed().result(Deadline(120)).vectors
    [process] = worker_processes()
    process.suspend()
    calls = [embed() for _ in range(600)]  # More than the socket holds.
    process.resume()
    for call in calls:
        np.testing.assert_array_equal(call.result(Deadline(120)).vectors, expected)
