"""The host's contexts on a real engine, whose runner shows any wrong or stale page."""

import random
from types import SimpleNamespace

import pytest

from tests.support.engines import Driver, request
from tests.support.stand_ins import hashed_token, stand_in
from wasmllm.capabilities.llm.contexts import Contexts
from wasmllm.config.tenants import TenantSettings
from wasmllm.engine import bookmarks
from wasmllm.engine.pages import PagePool
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Bookmark, EvaluateRequest, Query, Tokens
from wasmllm.ledger import Charge, Ledger
from wasmllm.sandbox import Record, Variant


class Tenant:
    """In the place of a guest's `Access`. `sent` has the number of tokens in each request."""

    def __init__(self, driver, tenant="a"):
        self.driver, self.tenant, self.sent, self.charged = driver, tenant, [], 0
        self.require = lambda model: None
        ledger = Ledger(tenant, TenantSettings())
        self.guest = SimpleNamespace(ledger=ledger, charge=lambda: Charge(ledger.memory))
        self.contexts = Contexts(self, None)

    def ask(self, asked):
        self.sent.append(sum(len(query.tokens) for query in asked.queries))
        evaluation = self.driver.run(asked)
        self.charged += evaluation.usage.total
        return evaluation

    def open(self, tokens):
        context = self.contexts.context_open("m")
        self.advance((context, tokens))
        return context

    def advance(self, *steps):
        records = [Record(context=context, tokens=list(more)) for context, more in steps]
        best = [candidate.id for (candidate,) in self.contexts.advance(records, 1)]
        assert best == [hashed_token(context.tokens()) for context, _ in steps]


def test_a_step_sends_and_looks_up_only_its_new_tokens(monkeypatch):
    model = stand_in()
    tenant = Tenant(Driver(model, max_batch_prefill_tokens=400))
    context = tenant.open(range(300))
    monkeypatch.delattr(PagePool, "_share")
    for token in range(40):
        tenant.advance((context, [token]))
    assert tenant.sent == [300] + [1] * 40
    assert model.runner.batches == [[300]] + [[1]] * 40
    assert tenant.charged == 340


def test_forks_and_roll_backs_send_only_their_new_tokens_and_share_pages():
    tenant = Tenant(driver := Driver(stand_in()))
    parent = tenant.open(range(160))
    forks = [parent.fork() for _ in range(3)]
    tenant.advance((parent, [7]))
    tenant.advance(*((fork, [token]) for token, fork in enumerate(forks)))
    assert driver.engine.stats.kv_pages_used == 10 + 4
    parent.truncate(100)
    tenant.advance((parent, [8, 9]))
    parent.truncate(96)
    tenant.advance((parent, []))
    tenant.advance((forks[0], [5]))
    assert tenant.sent == [160, 1, 3, 2, 1, 1]


def test_a_new_worker_is_sent_everything_once_and_that_costs_the_tenant_nothing():
    tenant = Tenant(Driver(stand_in()))
    context = tenant.open(range(50))
    tenant.driver = Driver(stand_in())
    for token in (1, 2):
        tenant.advance((context, [token]))
    assert (tenant.sent, tenant.charged) == ([50, 1, 51, 1], 52)


@pytest.mark.parametrize(("length", "count"), [(120, 1), (31, 12)])
def test_an_idle_context_keeps_no_page_from_another_tenant(length, count):
    """One request that needs them all, or many that only pass through the cache."""
    model = stand_in()
    tenant = Tenant(driver := Driver(model, max_total_tokens=128, kv_pages=8))
    context = tenant.open(range(64))
    for token in range(count):
        driver.run(request(Tokens((token,) * length), tenant="b", max_tokens=1))
    model.runner.batches.clear()
    tenant.advance((context, [1]))
    assert (tenant.sent, sum(map(sum, model.runner.batches))) == ([64, 1], 65)
    assert driver.engine.stats.preemptions == 0


@pytest.mark.parametrize(("limit", "value"), [("MAX_BOOKMARKS", 2), ("MAX_BOOKMARKED_TOKENS", 70)])
def test_a_tenant_past_a_limit_loses_its_own_oldest_bookmark(monkeypatch, limit, value):
    monkeypatch.setattr(bookmarks, limit, value)
    driver = Driver(stand_in())
    quiet, busy = Tenant(driver, "quiet"), Tenant(driver, "busy")
    waiting = quiet.open(range(30))
    oldest, _, newest = (busy.open([token] * 30) for token in range(3))
    quiet.advance((waiting, [1]))
    busy.advance((newest, [1]))
    busy.advance((oldest, [1]))
    assert (quiet.sent, busy.sent) == ([30, 1], [30, 30, 30, 1, 1, 31])
    assert len(driver.engine._pool._parked) == 3


def test_a_bookmark_is_its_tenants_alone_and_its_pages_are_its_adapters():
    model = stand_in()
    engine = (driver := Driver(model)).engine
    driver.run(EvaluateRequest(model="m", tenant="a", queries=(Query((*range(40),), name=b"x"),)))
    queries = (Query((40,), 1, after=Bookmark(b"x", 40, is_last_use=False)),)
    assert driver.run(EvaluateRequest(model="m", tenant="b", queries=queries)).answers == ()
    engine.add(engine.prepare(9, EvaluateRequest(model="m", tenant="a", queries=queries), "tuned"))
    driver.finish()
    assert driver.result(9).answers[0].candidates.ids[0] == hashed_token([*range(41)])
    assert model.runner.batches == [[40], [41]]


def test_the_models_limit_counts_the_tokens_that_were_not_sent():
    tenant = Tenant(Driver(stand_in(), max_input_tokens=40))
    context = tenant.open(range(39))
    with pytest.raises(InferenceError, match="has 41 tokens") as refusal:
        tenant.advance((context, [1, 2]))
    assert refusal.value.kind is ErrorKind.TOO_LONG
    tenant.advance((context, [1]))
    assert tenant.sent == [39, 2, 1]


@pytest.mark.parametrize("seed", range(8))
def test_any_use_of_contexts_answers_as_their_tokens_alone_would(monkeypatch, seed):
    monkeypatch.setattr(bookmarks, "MAX_BOOKMARKS", 6)
    monkeypatch.setattr("wasmllm.capabilities.llm.contexts.tokenize", lambda *given: given[2].ids)
    chance = random.Random(seed)

    def start():
        model = stand_in()
        model.runner.pages_hold_all_state = seed > 0
        return Driver(model, kv_pages=chance.choice([12, 200]), max_total_tokens=192)

    def some(least=0):
        return chance.choices([100, 101, 102], k=max(least, chance.choice([0, 1, 1, 3, 16])))

    tenant = Tenant(start())
    contexts = [tenant.open(some(20))]
    for _ in range(300):
        context = chance.choice(contexts)
        for each in contexts:
            each.truncate(min(each.length(), 150))
        match chance.choice(["step"] * 4 + ["append", "fork", "truncate", "score", "restart"]):
            case "step":
                chosen = chance.sample(contexts, chance.randint(1, len(contexts)))
                tenant.advance(*((each, some()) for each in chosen))
            case "append":
                context.append(Variant("tokens", some()))
            case "fork":
                contexts.append(context.fork())
                if len(contexts) > 5:
                    contexts.pop(chance.randrange(5)).close()
            case "truncate":
                context.truncate(max(1, context.length() - chance.choice([1, 2, 16, 40])))
            case "score":
                endings, tokens = [some(1), some(1)], context.tokens()
                scores = context.score([Variant("tokens", ending) for ending in endings])
                for ending, logprobs in zip(endings, scores, strict=True):
                    best = [hashed_token(tokens + ending[:n]) == id for n, id in enumerate(ending)]
                    assert [logprob > -1 for logprob in logprobs] == best
            case "restart" if chance.random() < 0.3:
                tenant.driver = start()
    pool = tenant.driver.engine._pool
    for table in list(pool._parked):
        pool.release(table, ())
    assert pool.available == pool.total
