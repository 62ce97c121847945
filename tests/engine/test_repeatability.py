"""On the native runner, nothing but the request decides its tokens and log-probabilities."""

import random

import pytest

from tests.support.engines import Driver, load, request
from tests.support.hub import SMOL, snapshot
from tests.support.tiny_models import tiny_model
from wasmllm.inference import Tokens

PROMPT = "Repeat after me. " + "The ferry left the harbour at seven, in the rain. " * 3
SUBJECT = request(
    PROMPT,
    seed=7,
    max_tokens=20,
    temperature=0.6,
    top_p=0.9,
    frequency_penalty=0.1,
    logprobs=5,
    logit_bias=((2, -100.0),),
)
MODELS = {
    "smol": lambda threads=2: load(snapshot(SMOL), threads),
    "tiny-int4-kv8": lambda threads=2: load(
        tiny_model("qwen3"), threads, quantize="int4", kv_cache_dtype="int8"
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return MODELS[request.param]


@pytest.fixture(scope="module")
def alone(model):
    loaded = model()
    assert "native" in loaded.description
    result = Driver(loaded).run(SUBJECT)
    assert len(result.logprobs) == 20
    return result


def stranger(seed, max_tokens):
    draw = random.Random(seed)
    prompt = Tokens(tuple(draw.randrange(10, 500) for _ in range(draw.randint(1, 6))))
    return request(prompt, seed=seed, max_tokens=max_tokens, logit_bias=((2, -99),))


def test_among_31_others_that_join_and_leave(model, alone):
    driver = Driver(model())
    for seed in range(31):
        driver.submit(stranger(seed, 6 + seed % 5))
    number = driver.submit(SUBJECT)
    sizes = []
    while driver.engine.has_work:
        driver.step()
        sizes.append(driver.engine.stats.batch_size)
        if driver.steps == 12:
            driver.submit(stranger(99, 3))
    assert max(sizes) == 32
    assert driver.result(number) == alone


@pytest.mark.parametrize("chunk", [1, 7])
def test_in_chunks(model, alone, chunk):
    assert Driver(model(), max_batch_prefill_tokens=chunk).run(SUBJECT) == alone


def test_preempted(model, alone):
    pages = -(-alone.outcome.usage.total // 16)
    driver = Driver(model(), kv_pages=pages + 1, max_total_tokens=pages * 16)
    driver.submit(stranger(0, 60))
    driver.step()
    number = driver.submit(SUBJECT)
    while not driver.engine.stats.preemptions:
        assert driver.engine.has_work
        driver.step()
    assert 0 < len(driver.tokens(number)) < 20
    driver.finish()
    assert driver.result(number) == alone


def test_from_the_prefix_cache(model, alone):
    driver = Driver(model())
    driver.run(request(PROMPT + "And then", max_tokens=1))
    assert driver.run(SUBJECT) == alone
    assert driver.engine.stats.cached_tokens >= alone.outcome.usage.prompt_tokens - 2


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_on_any_number_of_threads(model, alone, threads):
    assert Driver(model(threads)).run(SUBJECT) == alone


def test_with_speculation():
    quoting = request(PROMPT + "The ferry", seed=3, max_tokens=30, temperature=0.3, logprobs=2)
    plain, quick = (Driver(MODELS["smol"](), speculate=on) for on in (False, True))
    assert plain.run(quoting) == quick.run(quoting)
    assert quick.steps < plain.steps
