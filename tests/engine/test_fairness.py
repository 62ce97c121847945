"""How tenants share a model's steps, its loop and its KV cache."""

from itertools import pairwise

import pytest

from tests.support.engines import Driver, greedy, request
from tests.support.stand_ins import continuation, stand_in
from wasmllm.engine.banned_words import BannedWords
from wasmllm.engine.fairness import FairShares, Overtime, StepSizes
from wasmllm.inference import Tokens


@pytest.mark.parametrize("queued", [0, 5])
def test_a_tenant_that_fills_the_cache_makes_room_for_anothers_share(queued):
    driver = Driver(stand_in(), weights={"b": 100}, max_total_tokens=128, kv_pages=8)
    long = [driver.submit(greedy([200 + n] * 113, 15, "a")) for n in range(1 + queued)]
    driver.step()
    short = driver.submit(greedy([7] * 20, 8, "b"))
    for _ in range(9):
        driver.step()
    assert driver.result(short).tokens == continuation([7] * 20, 8)
    assert (long[0] in driver.endings, driver.engine.stats.preemptions) == (False, 1)
    driver.finish()
    assert driver.result(long[0]).tokens == continuation([200] * 113, 15)


def test_a_senior_request_grows_at_no_cost_to_a_tenant_within_its_share():
    driver = Driver(stand_in(), max_total_tokens=128, kv_pages=8)
    senior = driver.submit(greedy([200] * 94, 30, "a"))
    driver.step()
    junior = driver.submit(greedy([7] * 17, 12, "b"))
    for _ in range(12):
        driver.step()
    assert driver.result(junior).tokens == continuation([7] * 17, 12)
    assert driver.engine.stats.preemptions == 0
    driver.finish()
    assert driver.result(senior).tokens == continuation([200] * 94, 30)


@pytest.mark.parametrize(("weight", "slowdown"), [(1, 4 / 3), (4, 10 / 9)])
def test_slow_work_on_each_token_counts_against_its_tenant(monkeypatch, weight, slowdown):
    model, now = stand_in(), [0.0]
    forward, ruled_out = model.runner.forward, BannedWords.ruled_out

    def taking(seconds, function):
        def slow(argument):
            now[0] += seconds
            return function(argument)

        return slow

    model.runner.forward = taking(0.01, forward)
    monkeypatch.setattr(BannedWords, "ruled_out", taking(0.025, ruled_out))
    driver = Driver(model, weights={"b": weight}, clock=lambda: now[0])
    options = {"max_tokens": 30, "temperature": 0, "banned_words": ("zzzz",)}
    slow = [driver.submit(request(Tokens((n,)), tenant="a", **options)) for n in range(8)]
    bystander = driver.submit(greedy([9], 400, "b"))
    ends = []
    while bystander not in driver.endings:
        driver.step()
        ends.append(now[0])
    assert max(later - end for end, later in pairwise(ends)) < 0.04, "a step had two slow jobs"
    assert now[0] / (400 * 0.01) == pytest.approx(slowdown, rel=0.03)
    driver.finish()
    assert [driver.tokens(number) for number in slow] == [continuation([n], 30) for n in range(8)]


@pytest.mark.parametrize(("free_memory", "calls"), [(None, [2, 1]), (1 << 30, [3])])
def test_each_tenant_picks_on_its_own_time_unless_an_accelerator_picks(free_memory, calls):
    model, sizes = stand_in(), []
    pick, model.runner.free_memory = model.runner.pick, free_memory
    model.runner.pick = lambda logits, picks: sizes.append(len(picks)) or pick(logits, picks)
    driver = Driver(model)
    numbers = {driver.submit(greedy([n], 1, tenant)): n for n, tenant in enumerate("aab")}
    driver.finish()
    assert sorted(sizes, reverse=True) == calls
    assert all(driver.tokens(number) == continuation([n], 1) for number, n in numbers.items())


@pytest.mark.parametrize("batch", [1, 4, 16])
def test_saturating_tenants_get_tokens_by_weight(batch):
    driver = Driver(stand_in(), weights={"a": 2}, max_batch_size=batch)
    owners = {driver.submit(greedy([n], 400, tenant)): tenant for tenant in "ab" for n in range(20)}
    for _ in range(150):
        driver.step()
    a, b = (sum(len(driver.tokens(n)) for n in owners if owners[n] == t) for t in "ab")
    assert a / b == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize("row_seconds", [0.1, 0.02])
@pytest.mark.parametrize("flood", ["prompts", "streams"])
def test_a_step_carries_as_many_of_anothers_rows_as_double_its_time(flood, row_seconds):
    model, now = stand_in(), [0.0]
    forward = model.runner.forward

    def timed(steps):
        now[0] += 1 + row_seconds * sum(len(step.tokens) for step in steps)
        return forward(steps)

    model.runner.forward = timed
    driver = Driver(model, clock=lambda: now[0], max_batch_size=128, kv_pages=2000)
    modest = driver.submit(greedy([1], 100, "b"))
    driver.step()
    for n in range(128 if flood == "streams" else 30):
        driver.submit(greedy([n], 90, "a") if flood == "streams" else greedy([n] * 300, 1, "a"))
    while modest not in driver.endings:
        driver.step()
    rows = sum(map(sum, model.runner.batches[-50:])) / 50
    assert 1.6 < (1 + row_seconds * rows) / (1 + row_seconds) < 2.2
    for _ in range(18):
        driver.step()
    assert sum(model.runner.batches[-1]) >= 64, "alone again, its steps are full"


def test_steps_stay_short_when_a_tenant_of_great_weight_has_left():
    sizes = StepSizes(FairShares({"heavy": 100}))

    def rows_beside(*modest):
        rows = sizes.limits({"a": 500} | dict.fromkeys(modest, 1)).get("a", 500)
        sizes.end_step(1 + rows / 20)
        return rows

    assert max(rows_beside("b", "heavy") for _ in range(50)) < 35
    assert max(rows_beside("b") for _ in range(50)) < 35


def test_a_tenant_that_has_left_is_remembered_for_half_a_second_of_quick_steps():
    sizes, limited = StepSizes(FairShares({})), 0
    sizes.limits({"b": 1})
    while sizes.limits({"a": 10_000}):
        sizes.end_step(0.004)
        limited += 0.004
    assert limited == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("others_weight", "others_seconds", "part", "within"),
    [(1, 0, 0.25, 0.02), (1, 0.016, 0.016 / 0.042, 0.02), (10, 0.016, 0.0016 / 0.0276, 0.03)],
)
def test_cheap_picks_get_half_a_share_unless_the_other_takes_as_much(
    others_weight, others_seconds, part, within
):
    overtime, total, spent = Overtime(FairShares({"b": others_weight})), 0, 0
    for _ in range(2000):
        held = overtime.rations("ab")
        charges = {n: s for n, s in {"a": 0.016, "b": others_seconds}.items() if n not in held}
        for name, seconds in charges.items():
            overtime.charge(name, seconds)
        overtime.end_step(step := 0.01 + sum(charges.values()), "ab", ())
        total, spent = total + step, spent + charges.get("a", 0)
    assert spent / total == pytest.approx(part, rel=within)


def test_a_newcomer_joins_the_next_step_of_a_flooded_model():
    driver = Driver(stand_in(), max_batch_size=8)
    for n in range(72):
        driver.submit(greedy([n], 200, "flood"))
    for _ in range(50):
        driver.step()
    newcomer = driver.submit(greedy(range(20), 5, "quiet"))
    driver.step()
    assert len(driver.tokens(newcomer)) == 1


def test_a_quiet_tenant_saves_no_credit_for_a_later_flood():
    driver = Driver(stand_in(), max_batch_size=4)
    busy = [driver.submit(greedy([n], 400, "busy")) for n in range(8)]
    driver.submit(greedy([9], 400, "quiet"))
    for _ in range(100):
        driver.step()
    before = sum(len(driver.tokens(n)) for n in busy)
    for n in range(8):
        driver.submit(greedy([n], 400, "quiet"))
    for _ in range(10):
        driver.step()
    assert sum(len(driver.tokens(n)) for n in busy) - before >= 19


def test_of_tenants_that_all_owe_the_one_that_owes_least_for_its_weight_runs():
    overtime = Overtime(FairShares({"heavy": 10}))
    overtime.charge("light", 0.1)
    overtime.charge("heavy", 0.5)
    overtime.end_step(0.6, ["light", "heavy", "gone"], [])
    assert overtime.rations(["light", "heavy"]) == {"light": 0}
