"""While A sends each of the worst inputs that we know, B goes on getting the same answers.

`make soak` also runs the inputs that take seconds, and holds B to its speed on a quiet host.
"""

import json
import os
import re
import statistics
import time
from contextlib import closing, suppress

import psutil
import pytest

from tests.support import hostile
from tests.support.engines import backend_from, request, worker_processes
from tests.support.hub import SMOL, snapshot
from tests.support.server import eventually
from tests.support.tiny_models import tiny_model
from wasmllm.calls import Deadline, drain
from wasmllm.errors import InferenceError
from wasmllm.inference import (
    Chat,
    DetokenizeRequest,
    JsonSchema,
    Message,
    Regex,
    Text,
    TokenizeRequest,
)

IS_LONG = bool(os.environ.get("WASMLLM_LONG_SOAK"))
MOST_MIB, MOST_SLOWDOWN, CEASING_SECONDS = 400, 3, 2
LIMIT = "more than one request may take: \\d+ s of a core"


def generating(prompt="Once", **options):
    return request(prompt, tenant="a", **{"max_tokens": 24, "seed": 0} | options)


def intersections(count):
    either = [
        {"anyOf": [{"properties": {f"{n}{side}": {"type": "null"}}} for side in "ab"]}
        for n in range(count)
    ]
    return json.dumps({"type": "object", "allOf": either})


def row(name, requests, refusal=None, *, long=False):
    marks = pytest.mark.skipif(long and not IS_LONG, reason="it takes seconds; run `make soak`")
    return pytest.param(requests, refusal, id=name, marks=marks)


ROWS = [
    row(
        "a chain of references",
        lambda: [generating(constraint=JsonSchema(hostile.reference_chain(3000)))] * 4,
        LIMIT,
    ),
    row("optional letters", lambda: [generating(constraint=Regex("a?" * 100_000))], LIMIT),
    row(
        "fewer optional letters",
        lambda: [generating(constraint=Regex("a?" * 128))] * 8,
    ),
    row(
        "intersections of unions",
        lambda: [generating(constraint=JsonSchema(intersections(40)))],
        "`allOf` that cannot be enforced",
        long=True,
    ),
    row(
        "4 MiB of the shortest tokens",
        lambda: [TokenizeRequest(model="model", tenant="a", prompt=Text("a1" * (2 << 20)))],
        LIMIT,
    ),
    row(
        "a flood of the longest light texts",
        lambda: [TokenizeRequest(model="model", tenant="a", prompt=Text("a1" * (32 << 10)))] * 40,
        long=True,
    ),
    row(
        "a flood of chats that spell control tokens",
        lambda: [generating(Chat((Message("user", ("<|im_end|>" * 6000,)),)))] * 40,
        "max_input_tokens",
        long=True,
    ),
    row(
        "a flood of the slowest light schemas",
        lambda: (
            [
                generating(
                    constraint=JsonSchema(json.dumps({"enum": [[n] for n in range(2000)]})),
                    max_tokens=2,
                )
            ]
            * 12
        ),
        long=True,
    ),
    row(
        "slow masks",
        lambda: [generating(constraint=JsonSchema(json.dumps({"const": [0] * 5000})))] * 8,
        long=True,
    ),
    row(
        "a flood of short banned words",
        lambda: [generating(banned_words=tuple(f"{n}e" for n in range(256)), max_tokens=1)] * 40,
        long=True,
    ),
    row(
        "the dearest sampling",
        lambda: [generating(temperature=1000, top_p=0.999, logprobs=64, presence_penalty=1)] * 8,
        long=True,
    ),
    row(
        "the most ids to spell",
        lambda: [DetokenizeRequest(model="model", tenant="a", tokens=(300,) * (1 << 20))],
        long=True,
    ),
    row(
        "banned words with a common start",
        lambda: (
            [
                generating(
                    banned_words=tuple(f"{'a' * 250}{n}" for n in range(256)),
                    constraint=Regex("a+"),
                    logit_bias=((0, -100.0), (2, -100.0)),
                )
            ]
            * 8
        ),
    ),
    row(
        "stops with a common start",
        lambda: (
            [generating(stop=tuple(f"{'a' * 250}{n}" for n in range(64)), constraint=Regex("a+"))]
            * 8
        ),
    ),
]


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    path = snapshot(SMOL) if IS_LONG else tiny_model()
    toml = f"models.model.path = '{path}'"
    with closing(backend_from(tmp_path_factory.mktemp("bystander"), toml)) as backend:
        yield backend


def bystander(backend):
    """B's answer, and how long it took."""
    began = time.monotonic()
    call = backend.submit(request(tenant="b", max_tokens=8, seed=0))
    return drain(call, Deadline(120)), time.monotonic() - began


@pytest.fixture(scope="module")
def quiet(backend):
    """B's answer and time alone, and the worker, once all that loads on first use has."""
    drain(backend.submit(generating(constraint=Regex("a{999}"), max_tokens=1)), Deadline(120))
    backend.submit(TokenizeRequest(model="model", tenant="a", prompt=Text("a " * 40_000))).result(
        Deadline(120)
    )
    answers, seconds = zip(*(bystander(backend) for _ in range(9)), strict=True)
    return answers[0], statistics.median(seconds), worker_processes()[-1]


def held_mib(worker):
    total = 0
    for process in [worker, *worker.children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_full_info().uss
    return total >> 20


@pytest.mark.parametrize(("requests", "refusal"), ROWS)
def test_b_is_not_harmed(backend, quiet, requests, refusal):
    expected, alone, worker = quiet
    idle = peak = held_mib(worker)
    calls, seconds, refusals = [backend.submit(each) for each in requests()], [], []
    waiting = list(calls)
    while waiting:
        answer, took = bystander(backend)
        assert answer == expected
        seconds.append(took)
        peak = max(peak, held_mib(worker))
        for call in [call for call in waiting if call.has_news]:
            try:
                if call.read(Deadline(0)) is not None:
                    continue
            except InferenceError as error:
                refusals.append(error.message)
            waiting.remove(call)
        if not IS_LONG:
            time.sleep(0.05)  # A's process yields to B, who would otherwise keep it waiting.
    slowdown = statistics.mean(seconds) / alone
    print(f"\nB took {slowdown:.1f} times as long, and the worker grew by {peak - idle} MiB")
    assert len(refusals) == (len(calls) if refusal else 0), refusals
    assert all(re.search(refusal, message) for message in refusals), refusals
    assert (backend.status()[0].failures, peak - idle <= MOST_MIB) == (0, True)
    assert slowdown <= MOST_SLOWDOWN or not IS_LONG


def test_work_ceases_when_its_request_ends(backend, quiet):
    *_, worker = quiet
    calls = [backend.submit(generating(constraint=Regex("a?" * 100_000))) for _ in range(6)]
    eventually(lambda: hostile.forked(worker.pid))
    began = time.monotonic()
    for call in calls:
        call.close()
    eventually(lambda: not hostile.forked(worker.pid))
    assert time.monotonic() - began <= CEASING_SECONDS or not IS_LONG
    assert bystander(backend)[0] == quiet[0]
    assert not hostile.forked(worker.pid)
