import math
from contextlib import closing

import pytest

from tests.support.engines import backend_from, request
from tests.support.tiny_models import tiny_model
from wasmllm.calls import Deadline, drain
from wasmllm.config.tenants import TenantSettings
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import (
    Chat,
    Choices,
    EmbedRequest,
    EvaluateRequest,
    JsonSchema,
    Message,
    Query,
    Tokens,
    Tool,
)
from wasmllm.ledger import Ledger

HELLO = (Message("user", ("Hello",)),)
TOOL = Tool("tool", "", "{}")
NEVER_ENDS = ((2, -100.0),)


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    toml = f"""
        models.model.path = '{tiny_model("llama")}'
        models.bert.path = '{tiny_model("bert")}'
        tenants.single.max_concurrent_requests = 1
        tenants.refunded.tokens_per_minute = 500
        tenants.open-ended.tokens_per_minute = 40
        tenants.embedding.tokens_per_minute = 30
    """
    with closing(backend_from(tmp_path_factory.mktemp("gate"), toml)) as backend:
        yield backend


def refusal(call, *arguments):
    with pytest.raises(InferenceError) as caught:
        call(*arguments)
    return caught.value


@pytest.mark.parametrize(
    "call",
    [
        *(
            request(**{name: value})
            for name in ("temperature", "top_p", "min_p", "repeat_penalty", "presence_penalty")
            for value in (math.nan, math.inf)
        ),
        request(frequency_penalty=math.nan),
        request(top_p=-0.1),
        request(top_k=-1),
        request(max_tokens=-1),
        request(max_tokens=-(10**400)),
        request(repeat_penalty=0, repeat_last_n=1),
        request(logit_bias=((1, math.nan),)),
        request(logprobs=65),
        request(stop=("",)),
        request(stop=("a",) * 65),
        request(banned_words=("é" * 129,)),
        request("\ud800"),
        request(constraint=Choices(())),
        request(constraint=JsonSchema(" " * (1 << 20))),
        request(thinking_budget=-1),
        request(Chat(())),
        request(Chat(HELLO, tool_choice="required")),
        request(Chat(HELLO, (TOOL, TOOL))),
        request(Chat(HELLO, (Tool('a"b', "", "{}"),))),
        request(Chat(HELLO, continue_final_message=True)),
        request(Chat(HELLO, template_arguments="[]")),
    ],
    ids=lambda call: "",
)
def test_bad_requests_are_refused_before_they_reach_a_model(backend, call):
    assert refusal(backend.submit, call).kind is ErrorKind.INVALID_INPUT


def test_oversized_text_is_refused_with_both_numbers(backend):
    error = refusal(backend.submit, request("é" * (3 << 20)))
    assert error.kind is ErrorKind.TOO_LONG
    assert f"{6 << 20}" in error.message
    assert f"{4 << 20}" in error.message


@pytest.mark.parametrize("query", [Query(()), Query((1,), scored=1), Query((1,), 1025)])
def test_bad_queries(backend, query):
    call = EvaluateRequest(model="model", tenant="shop", queries=(query,))
    assert (
        refusal(lambda: backend.submit(call).result(Deadline(120))).kind is ErrorKind.INVALID_INPUT
    )


def test_a_place_comes_back_after_an_end_an_error_or_a_cancellation(backend):
    running = backend.submit(request(tenant="single", logit_bias=NEVER_ENDS))
    assert refusal(backend.submit, request(tenant="single")).kind is ErrorKind.QUOTA
    running.close()
    unknown = request(tenant="single", model="unknown")
    assert refusal(backend.submit, unknown).kind is ErrorKind.UNKNOWN_MODEL
    too_long = backend.submit(request(Tokens((5,) * 600), tenant="single"))
    assert refusal(too_long.read, Deadline(120)).kind is ErrorKind.TOO_LONG
    never_closed = backend.submit(request(tenant="single", max_tokens=0))
    assert never_closed.read(Deadline(120)) is None
    assert drain(backend.submit(request(tenant="single", max_tokens=1)), Deadline(120)).tokens


def test_tokens_are_reserved_first_and_what_was_not_used_comes_back(backend):
    call = request(tenant="refunded", max_tokens=480, constraint=Choices(("a",)))
    first = backend.submit(call)
    error = refusal(backend.submit, call)
    assert (error.kind, error.retry_after > 0) == (ErrorKind.QUOTA, True)
    drain(first, Deadline(120))
    assert drain(backend.submit(call), Deadline(120)).text == "a"
    hopeless = refusal(backend.submit, request(tenant="refunded", max_tokens=501))
    assert (hopeless.kind, hopeless.retry_after) == (ErrorKind.QUOTA, None)


def test_a_generation_without_max_tokens_cannot_overrun_a_quota(backend):
    call = request(tenant="open-ended", logit_bias=NEVER_ENDS)
    assert len(drain(backend.submit(call), Deadline(120)).tokens) == 10


def test_embeddings_are_charged_their_true_count(backend):
    call = EmbedRequest(model="bert", tenant="embedding", texts=("?" * 100,))
    assert backend.submit(call).result(Deadline(120)).usage.total > 100
    assert refusal(lambda: backend.submit(call).result(Deadline(120))).kind is ErrorKind.QUOTA


def test_the_bucket_refills_evenly_and_holds_one_minute():
    now = [0.0]
    quota = Ledger("shop", TenantSettings(tokens_per_minute=60), lambda: now[0])
    quota.settle(quota.reserve(60), 60)
    assert refusal(quota.reserve, 10).retry_after == 10
    now[0] = 10
    quota.settle(quota.reserve(10), 10)
    now[0] = 9999
    assert quota.reserve(999, at_least=1).tokens == 60
