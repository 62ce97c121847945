import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.support.engines import Driver, greedy
from tests.support.stand_ins import continuation, favouring, hashed_token, stand_in
from wasmllm.config.tenants import TenantSettings
from wasmllm.engine import jobs
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Bookmark, EvaluateRequest, Query
from wasmllm.ledger import Ledger

RATE = 300
LONGEST = 96
STEMS = [(), (100, 101) * 8, (100, 101) * 19, (102,) * 33]
prompts = st.builds(
    lambda stem, tail: (*stem, *tail),
    st.sampled_from(STEMS),
    st.lists(st.integers(100, 102), min_size=1, max_size=20),
)
tenants = st.sampled_from("abc")


class Traffic(RuleBasedStateMachine):
    """Arrivals, cancellations, slow readers and quotas, in a KV cache that barely fits one."""

    @initialize(
        pages=st.integers(6, 12),
        batch=st.integers(1, 6),
        chunk=st.sampled_from([1, 7, 16, 64]),
        speculate=st.booleans(),
    )
    def start(self, pages, batch, chunk, speculate):
        self.model = stand_in()
        self.batch, self.chunk = batch, chunk
        self.driver = Driver(
            self.model,
            weights={"a": 2},
            speculate=speculate,
            max_total_tokens=LONGEST,
            kv_pages=pages,
            max_batch_size=batch,
            max_batch_prefill_tokens=chunk,
        )
        limits = TenantSettings(tokens_per_minute=RATE, max_concurrent_requests=4)
        self.quota = Ledger("c", limits, clock=lambda: 0.0)
        self.spent = 0
        self.open = {}
        self.cancelled = set()
        self.expected = {}
        self.read = {}
        self.named = {}

    @rule(prompt=prompts, count=st.integers(0, 38), tenant=tenants, copies=st.integers(1, 3))
    def generate(self, prompt, count, tenant, copies):
        for _ in range(copies):
            reservation = None
            if tenant == "c":
                held = [entry[0].tokens for entry in self.open.values() if entry[0]]
                if len(held) == 4 or self.spent + sum(held) + len(prompt) + count > RATE:
                    with pytest.raises(InferenceError) as refusal:
                        self.quota.reserve(len(prompt) + count)
                    assert refusal.value.kind is ErrorKind.QUOTA
                    return
                reservation = self.quota.reserve(len(prompt) + count)
            number = self.driver.submit(greedy(prompt, count, tenant))
            self.open[number] = reservation, len(prompt)
            self.expected[number] = continuation(prompt, count)

    @rule(prompts=st.lists(prompts, min_size=1, max_size=3), tenant=tenants, data=st.data())
    def evaluate(self, prompts, tenant, data):
        """Some go on from an earlier query, which may have ended, been cancelled, or neither."""
        named, queries, whole = self.named.setdefault(tenant, {}), [], []
        for tokens in prompts:
            earlier, after = (), None
            if name := data.draw(st.sampled_from([*named, None])):
                earlier = named[name][: data.draw(st.integers(0, LONGEST - len(tokens)))]
                after = Bookmark(name, len(earlier), is_last_use=data.draw(st.booleans()))
            scored = data.draw(st.integers(0, len(earlier + tokens) - 1))
            name = b"%d-%d" % (self.driver.submitted, len(queries))
            queries.append(Query(tokens, 1, scored, after=after, name=name))
            whole.append(Query(earlier + tokens, 1, scored))
        named |= {query.name: each.tokens for query, each in zip(queries, whole, strict=True)}
        number = self.driver.submit(EvaluateRequest(model="m", tenant=tenant, queries=queries))
        self.open[number] = None, 0
        forgotten = any(query.after for query in queries) and number in self.driver.endings
        self.expected[number] = [] if forgotten else whole

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def cancel(self, data):
        number = data.draw(st.sampled_from(sorted(self.open)))
        self.driver.engine.cancel(number)
        if number not in self.driver.endings:
            self.cancelled.add(number)
        self.settle(number)

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def catch_up(self, data):
        self.acknowledge(data.draw(st.sampled_from(sorted(self.open))))

    @rule(steps=st.integers(1, 12))
    def step(self, steps):
        for _ in range(steps):
            if self.driver.engine.has_work:
                before = len(self.model.runner.batches)
                self.driver.step(read=False)
                (lengths,) = self.model.runner.batches[before:]
                assert 1 <= len(lengths) <= self.batch
                assert sum(lengths) <= max(self.chunk + self.batch, 8)
                self.pages_are_accounted_for()
        for number in self.open.keys() & self.driver.endings.keys():
            self.settle(number)

    def acknowledge(self, number):
        total = len(self.driver.tokens(number))
        self.driver.engine.acknowledge(number, total - self.read.get(number, 0))
        self.read[number] = total

    def settle(self, number):
        reservation, prompt = self.open.pop(number)
        if reservation:
            used = prompt + len(self.driver.tokens(number))
            self.spent += used
            self.quota.settle(reservation, used)
            self.quota.settle(reservation, 0)

    @invariant()
    def pages_are_accounted_for(self):
        engine = self.driver.engine
        tables = [job.table for jobs in engine._requests.values() for job in jobs]
        tables = {*tables, *engine._pool._parked}
        shared = {page.id for table in tables for page in table.cached}
        own = [page for table in tables for page in table.pages[len(table.cached) :]]
        assert len(shared | set(own)) == len(shared) + len(own), "a written page is shared"
        assert engine._pool.available == engine._pool.total - len(shared) - len(own)
        assert all(page.scope == table.scope for table in tables for page in table.cached)

    def teardown(self):
        if not hasattr(self, "driver"):
            return
        for _ in range(5000):
            for number in self.open:
                self.acknowledge(number)
            if not self.open:
                break
            self.step(1)
        pool = self.driver.engine._pool
        for tenant, kept in self.driver.engine._bookmarks._kept.items():
            for name in list(kept):
                self.driver.engine._bookmarks._forget(tenant, name)
        assert (self.open, pool.available, self.model.runner.live) == ({}, pool.total, set())
        assert self.quota.reserve(RATE, at_least=0).tokens == RATE - self.spent
        assert self.driver.endings.keys() == self.expected.keys() - self.cancelled
        for number, expected in self.expected.items():
            if isinstance(expected, tuple):
                tokens = self.driver.tokens(number)
                assert tokens == (expected[: len(tokens)] if number in self.cancelled else expected)
            elif number not in self.cancelled:
                self.check_answers(expected, self.driver.result(number).answers)

    def check_answers(self, queries, answers):
        for query, answer in zip(queries, answers, strict=True):
            tokens = query.tokens
            assert answer.candidates.ids[0] == hashed_token(tokens)
            scored = range(len(tokens) - query.scored, len(tokens))
            likely = [tokens[n] == hashed_token(tokens[:n]) for n in scored]
            assert [logprob > -1 for logprob in answer.logprobs] == likely


def test_no_page_or_reservation_leaks_and_every_request_ends_once(monkeypatch):
    monkeypatch.setattr(jobs, "READ_AHEAD_TOKENS", 6)
    Traffic.TestCase.settings = settings(max_examples=150, stateful_step_count=30)
    Traffic.TestCase().runTest()


def test_a_full_cache_preempts_and_fails_nobody():
    driver = Driver(stand_in(), max_total_tokens=LONGEST, kv_pages=8)
    numbers = {driver.submit(greedy([n] * 10, 80)): n for n in range(200, 206)}
    driver.finish()
    assert driver.engine.stats.preemptions > 0
    for number, n in numbers.items():
        assert driver.result(number).tokens == continuation([n] * 10, 80)


def test_the_prefix_cache_answers_its_own_tenant_alone_and_usage_ignores_it():
    model = stand_in()
    driver = Driver(model, max_batch_prefill_tokens=400)
    results = [driver.run(greedy(range(300), 1, tenant)) for tenant in ("a", "a", "b")]
    assert model.runner.batches == [[300], [1], [300]]
    assert results[0] == results[1] == results[2]
    assert results[1].outcome.usage.prompt_tokens == 300


def test_a_context_computes_one_token_a_step_and_leaves_no_litter():
    model = stand_in()
    driver = Driver(model)
    for length in range(20, 60):
        driver.run(EvaluateRequest(model="m", tenant="a", queries=(Query(tuple(range(length))),)))
    assert model.runner.batches == [[20]] + [[1]] * 39
    assert driver.engine.stats.kv_pages_used == 4


def test_a_lone_context_copies_no_page_and_its_forks_and_roll_backs_keep_their_tail(monkeypatch):
    model, copies = stand_in(), []
    copy_page = model.runner.copy_page
    monkeypatch.setattr(model.runner, "copy_page", lambda *ids: copies.append(copy_page(*ids)))
    driver = Driver(model)

    def step(*endings):
        queries = tuple(Query((*range(20), *ending), 1) for ending in endings)
        answers = driver.run(EvaluateRequest(model="m", tenant="a", queries=queries)).answers
        assert [a.candidates.ids[0] for a in answers] == [hashed_token(q.tokens) for q in queries]

    for ending in ((), (30,), (30, 31)):
        step(ending)
    assert not copies
    for ending in ((40,), (30, 41), (30, 31, 32), (40, 42)):
        step(ending)
    step((40, 42, 1), (40, 42, 2), (40, 42, 3))
    assert model.runner.batches == [[20]] + [[1]] * 6 + [[1, 1, 1]]


def test_forks_that_arrive_together_compute_their_prompt_once():
    model = stand_in()
    driver = Driver(model, max_batch_prefill_tokens=64)
    queries = tuple(Query((*range(160), 200 + fork)) for fork in range(8))
    driver.run(EvaluateRequest(model="m", tenant="a", queries=queries))
    assert sum(map(sum, model.runner.batches)) == 160 + 8
    assert driver.engine.stats.kv_pages_used == 10 + 8


def test_a_long_prompt_is_prefilled_between_decode_steps():
    model = stand_in()
    driver = Driver(model, max_batch_prefill_tokens=64)
    driver.submit(greedy([1], 100))
    driver.step()
    driver.submit(greedy(range(48), 1))
    driver.finish()
    assert model.runner.batches[1:5] == [[1, 16], [1, 16], [1, 16], [1]]


def test_a_request_that_breaks_the_runner_fails_alone():
    def logits_after(tokens):
        if tokens[0] == 13:
            raise RuntimeError("a secret")
        return favouring(hashed_token(tokens))

    driver = Driver(stand_in(logits_after))
    good, bad = driver.submit(greedy([12], 5)), driver.submit(greedy([13], 5))
    driver.finish()
    assert driver.result(good).tokens == continuation([12], 5)
    assert driver.endings[bad].kind is ErrorKind.RUNTIME
    assert "secret" not in driver.endings[bad].message


def test_a_request_whose_token_cannot_be_picked_fails_alone():
    def logits_after(tokens):
        return favouring(hashed_token(tokens)) + (float("nan") if tokens[0] == 13 else 0)

    model = stand_in(logits_after)
    driver = Driver(model)
    queries = (Query((13, 1, 2), scored=2), Query((12, 3)), Query((13, 4)))
    bad = [driver.submit(greedy([13], 5))]
    good = driver.submit(greedy([12], 5))
    bad.append(driver.submit(EvaluateRequest(model="m", tenant="a", queries=queries)))
    driver.finish()
    assert driver.result(good).tokens == continuation([12], 5)
    assert all("not finite" in driver.endings[number].message for number in bad)
    assert len(model.runner.batches) == 5


def test_a_request_that_makes_pick_raise_fails_alone():
    model = stand_in()
    pick = model.runner.pick

    def fragile(logits, picks):
        if any(asked.token.history[0] == 13 for asked in picks):
            raise RuntimeError("a secret")
        return pick(logits, picks)

    model.runner.pick = fragile
    driver = Driver(model)
    first, bad, last = (driver.submit(greedy([n], 5)) for n in (12, 13, 14))
    driver.finish()
    assert driver.result(first).tokens == continuation([12], 5)
    assert driver.result(last).tokens == continuation([14], 5)
    assert driver.endings[bad].kind is ErrorKind.RUNTIME
    assert "secret" not in driver.endings[bad].message
    assert not model.runner.live


def test_the_engine_reads_no_logits_and_picks_once_for_a_batch():
    model, calls = stand_in(), []
    forward, pick = model.runner.forward, model.runner.pick
    model.runner.forward = lambda steps: lambda picks: pick(forward(steps), picks)
    model.runner.pick = lambda opaque, picks: calls.append(len(picks)) or opaque(picks)
    driver = Driver(model)
    numbers = {driver.submit(greedy([n], 4)): n for n in range(10, 13)}
    driver.finish()
    assert calls == [3] * 4
    for number, n in numbers.items():
        assert driver.result(number).tokens == continuation([n], 4)


def test_steps_name_their_adapter_and_the_prefix_cache_tells_adapters_apart():
    model, seen = stand_in(), []
    forward = model.runner.forward
    model.runner.forward = lambda steps: seen.extend(s.adapter for s in steps) or forward(steps)
    driver = Driver(model)
    for number, adapter in enumerate([None, "formal", "formal"]):
        [job] = driver.engine.prepare(number, greedy(range(100), 1))
        job.adapter = adapter
        driver.engine.add([job])
        driver.finish()
    assert seen == [None, "formal", "formal"]
    assert model.runner.batches == [[100], [100], [1]]


def test_speculation_saves_steps_on_a_quotation():
    def logits_after(tokens):
        return favouring(tokens[-50] if len(tokens) >= 50 else 1)

    plain, quick = (Driver(stand_in(logits_after), speculate=on) for on in (False, True))
    assert plain.run(greedy(range(100, 150), 100)) == quick.run(greedy(range(100, 150), 100))
    assert (plain.steps, quick.steps < 25) == (100, True)
