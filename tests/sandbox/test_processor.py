"""The policy, on a clock that the test turns, and a guest's side of it."""

import functools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import eventually
from wasmllm.config.tenants import TenantSettings
from wasmllm.ledger import Charge, Ledger
from wasmllm.sandbox import Cancelled, Guest, TimedOut
from wasmllm.sandbox.processor import LIGHT_SECONDS, MOMENT_SECONDS, SLICE_SECONDS, Processor


def tenant(name, weight=1):
    return Ledger(name, TenantSettings(weight=weight))


class Machine:
    def __init__(self, cores):
        self.now = 100.0
        self.processor = Processor(cores, lambda: self.now)
        self.turns, self.woken = [], Counter()

    def start(self, ledger, count=1):
        for _ in range(count):
            wake = functools.partial(self.woken.update, [len(self.turns)])
            self.turns.append(turn := self.processor.join(ledger, wake))
            self.processor.ask(turn)
        return turn

    def running(self):
        return [turn for turn in self.turns if turn.may_run]

    def run(self, ticks, pause=None):
        """The slices that each guest gets, if it does nothing else than `pause` after each."""
        slices = Counter()
        for _ in range(ticks):
            self.now += SLICE_SECONDS
            for turn in self.running():
                slices[turn] += 1
                (pause or self.processor.offer)(turn)
        return slices

    def cores(self, ticks=1000, pause=None):
        """What each tenant gets, once the start is over."""
        self.run(20, pause)
        cores = Counter()
        for turn, slices in self.run(ticks, pause).items():
            cores[turn.ledger.tenant] += slices / ticks
        return dict(cores)


@pytest.mark.parametrize("seed", range(20))
def test_cores_go_by_weight_and_not_by_the_number_of_guests(seed):
    draw = random.Random(seed)
    machine = Machine(cores := draw.choice([1, 2, 3, 16]))
    weights = {name: draw.choice([0.5, 1, 2, 10]) for name in "abcde"[: draw.randint(2, 5)]}
    for name, weight in weights.items():
        machine.start(tenant(name, weight), draw.randint(cores, 60))
    expected = {name: cores * weight / sum(weights.values()) for name, weight in weights.items()}
    assert machine.cores() == pytest.approx(expected, abs=0.02 * cores)


def test_a_lone_tenant_has_every_core_and_its_guests_have_equal_parts():
    machine = Machine(4)
    machine.start(tenant("a"), 190)
    assert machine.cores() == pytest.approx({"a": 4})
    slices = machine.run(1900)
    assert len(slices) == 190
    assert all(35 <= count <= 45 for count in slices.values())


def test_what_one_tenant_cannot_use_goes_to_the_other():
    machine = Machine(4)
    machine.start(tenant("a"), 48)
    machine.start(tenant("b", 100))
    assert machine.cores() == pytest.approx({"a": 3, "b": 1}, abs=0.01)


def test_a_lone_tenants_small_requests_never_queue():
    machine = Machine(2)
    machine.start(tenant("a"), 64)
    machine.run(round(LIGHT_SECONDS / SLICE_SECONDS) - 1)
    assert len(machine.running()) == 64
    assert not machine.processor.is_shared


def test_few_run_at_once_where_memory_is_limited():
    machine = Machine(2)
    machine.start(Ledger("a", TenantSettings(), memory_mib=1), 64)
    assert 2 <= len(machine.running()) <= 3 * 2


def test_a_newcomer_runs_at_once_and_another_makes_room_at_the_next_tick():
    machine = Machine(2)
    machine.start(greedy := tenant("a"), 190)
    machine.run(100)
    own = machine.start(greedy)
    assert own.may_run
    machine.processor.leave(own)
    other = machine.start(tenant("b"))
    assert other.may_run
    machine.run(1)
    assert len(machine.running()) == 2


def test_a_neighbour_does_not_wait_for_turns_that_overrun():
    machine = Machine(2)
    machine.processor.rest(other := machine.start(tenant("b")))
    machine.start(tenant("a"), 8)
    for _ in range(50):  # All this while, those of `a` are in one call to the host.
        machine.processor.ask(other)
        assert other.may_run
        machine.now += SLICE_SECONDS / 2
        machine.processor.rest(other)


def test_the_cores_count_as_shared_between_a_neighbours_requests():
    machine, neighbour = Machine(2), tenant("b")
    machine.start(tenant("a"), 4)
    for _ in range(5):
        machine.processor.leave(machine.start(neighbour))
        machine.run(50)
        assert machine.processor.is_shared
    machine.run(60)
    assert not machine.processor.is_shared


def test_a_moments_sleep_after_each_slice_gains_nothing():
    machine = Machine(2)
    machine.start(tenant("sleeps"), 48)
    machine.start(tenant("computes"), 2)

    def pause(turn):
        if turn.ledger.tenant == "computes":
            return machine.processor.offer(turn)
        machine.processor.rest(turn)
        return machine.processor.ask(turn)

    assert machine.cores(pause=pause) == pytest.approx({"sleeps": 1, "computes": 1}, abs=0.1)


def test_an_idle_tenant_saves_up_nothing():
    machine = Machine(1)
    machine.processor.rest(idle := machine.start(tenant("b")))
    machine.start(tenant("a"), 4)
    assert machine.cores() == pytest.approx({"a": 1})
    machine.processor.ask(idle)
    assert machine.cores(100) == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.05)


def test_a_long_request_is_not_starved_by_its_apps_short_ones():
    machine, ledger = Machine(1), tenant("a")
    machine.processor.rest(machine.start(tenant("b")))
    long = machine.start(ledger)
    machine.start(ledger, 9)

    def replace_if_short(turn):
        if turn is long:
            return machine.processor.offer(turn)
        machine.start(ledger)
        return machine.processor.leave(turn)

    assert machine.run(1000, replace_if_short)[long] >= 40


@pytest.mark.parametrize(("weight", "left"), [(1, 4), (3, 2), (1000, 1)])
def test_a_model_has_the_cores_of_the_tenant_that_it_works_for(weight, left):
    machine = Machine(8)
    machine.start(tenant("a"), 48)
    machine.processor.rest(machine.start(waiting := tenant("b", weight)))
    call = Charge(waiting.local_calls, 1)
    assert machine.cores(10) == pytest.approx({"a": left})
    call.close()
    assert machine.cores(10) == pytest.approx({"a": 8})


@pytest.mark.parametrize("seed", range(20))
def test_no_core_idles_and_no_wake_is_lost_whatever_guests_do(seed):
    draw, machine = random.Random(seed), Machine(2)
    ledgers = [tenant(name, draw.choice([0.001, 1, 1000])) for name in "abc"[: 1 + seed % 3]]
    processor, wanting, resting = machine.processor, [], []
    for _ in range(600):
        machine.now += draw.choice([0, 0.001, 0.02])
        before = {turn: machine.woken[machine.turns.index(turn)] for turn in wanting}
        parked = [turn for turn in wanting if not turn.may_run]
        action = draw.choice(["start", "ask", "offer", "offer", "rest", "leave"])
        turn = None
        if action == "start":
            wanting.append(machine.start(draw.choice(ledgers)))
        elif action == "ask" and resting:
            wanting.append(resting.pop())
            processor.ask(wanting[-1])
        elif action != "ask" and wanting:
            getattr(processor, action)(turn := draw.choice(wanting))
            if action != "offer":
                wanting.remove(turn)
                resting += [turn] * (action == "rest")
        for each in parked:
            if each is not turn and each.may_run:
                assert machine.woken[machine.turns.index(each)] > before[each]
        assert len(machine.running()) >= min(2, len(wanting))
        assert sum(not each.is_loose for each in machine.running()) <= 4
    for turn in wanting + resting:
        processor.leave(turn)
    assert not processor._running + processor._waiting + processor._loose
    assert not processor._present


def pause_of(machine, turn):
    return machine.processor.is_contended and machine.processor.pause_for_others(turn)


def test_a_lone_tenants_long_guests_give_way_to_an_arrival_and_its_short_ones_do_not():
    machine = Machine(2)
    long = machine.start(ledger := tenant("a"))
    machine.run(2)
    short = machine.start(ledger)
    assert not pause_of(machine, long)
    machine.processor.note_arrival()
    assert not pause_of(machine, short)
    assert pause_of(machine, long) == pytest.approx(MOMENT_SECONDS)
    machine.now += MOMENT_SECONDS
    assert not pause_of(machine, long)
    assert not machine.processor.is_contended


def test_many_short_guests_give_way_to_a_neighbours_one_while_it_calls_the_host():
    machine = Machine(2)
    modest = machine.start(tenant("b"))
    many = machine.start(ledger := tenant("a"))
    machine.start(ledger, 7)
    for _ in range(3):
        assert not pause_of(machine, modest)
        assert pause_of(machine, many) == pytest.approx(MOMENT_SECONDS)
        machine.now += 2 * MOMENT_SECONDS
        assert not pause_of(machine, many)


def test_the_guest_that_has_computed_longer_gives_way_and_equals_do_not():
    machine = Machine(4)
    older = machine.start(tenant("a"))
    machine.run(50)
    younger, equal = machine.start(tenant("b")), machine.start(tenant("c"))
    machine.run(5)
    pauses = [pause_of(machine, turn) for turn in (older, younger, equal, older, younger)]
    assert pauses == pytest.approx([0, 0, 0, MOMENT_SECONDS, 0])


def test_a_flood_of_arrivals_takes_half_of_the_time_at_most():
    machine, paused, step = Machine(2), 0, MOMENT_SECONDS / 4
    machine.start(tenant("a"), 2)
    machine.run(2)
    for _ in range(steps := 20_000):
        machine.now += step
        machine.processor.note_arrival()
        paused += min(step, max(pause_of(machine, turn) for turn in machine.running()))
    assert 0.4 < paused / (steps * step) < 0.51


@pytest.mark.parametrize("late", [0, 1, 5])
def test_a_guest_that_wakes_late_gives_way_for_no_longer(late):
    machine, paused = Machine(2), 0.0
    long = machine.start(tenant("a"))
    machine.run(2)
    end = machine.now + 5
    while machine.now < end:
        machine.processor.note_arrival()
        if seconds := pause_of(machine, long):
            paused += (seconds := seconds + late * MOMENT_SECONDS)
        machine.now += seconds or MOMENT_SECONDS / 10
    assert 0.4 < paused / 5 < 0.51


def test_a_guest_gives_way_only_until_its_neighbour_has_computed_as_long():
    machine = Machine(2)
    older = machine.start(tenant("a"))
    machine.run(2)
    younger, pauses = machine.start(tenant("b")), []
    for _ in range(100):
        assert not pause_of(machine, younger)
        pauses.append(pause_of(machine, older))
        machine.now += MOMENT_SECONDS
    assert all(pauses[:14])
    assert not any(pauses[17:])


def test_few_guests_hold_large_values_at_once_and_none_keeps_its_place_for_long():
    machine, holders = Machine(2), set()
    machine.start(tenant("a"), 48)
    machine.run(20)

    def take_up_values(turn):
        if turn not in holders:
            holders.add(turn)
            turn.place = turn.used - SLICE_SECONDS
        machine.processor.offer(turn)

    machine.run(50, take_up_values)
    assert len(holders) <= 4
    machine.run(3000, take_up_values)
    assert len(holders) == 48


@pytest.fixture
def crowded():
    """One core, which a guest holds. Time stands still."""
    processor, ledger = Processor(1, lambda: 0.0), tenant("a")
    processor.join(tenant("company"), lambda: None)
    (holder := Guest("holder", ledger=ledger)).share(processor)
    return processor, holder


def test_a_guest_in_line_can_be_cancelled_or_time_out(crowded):
    processor, holder = crowded
    with pytest.raises(TimedOut):
        (late := Guest("late", timeout=0.01, ledger=holder.ledger)).share(processor)
    late.close()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit((guest := Guest("next", ledger=holder.ledger)).share, processor)
        eventually(lambda: processor._waiting)
        guest.cancel("the client left")
        assert isinstance(waiting.exception(60), Cancelled)
    guest.close()
    assert not processor._waiting


def test_a_guest_that_waits_leaves_its_core_and_needs_one_to_go_on(crowded):
    processor, holder = crowded
    news, other = threading.Event(), Guest("next", timeout=60, ledger=holder.ledger)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(holder.wait, news.is_set)
        other.share(processor)
        news.set()
        holder.wake()
        eventually(lambda: processor._waiting)
        assert not waiting.done()
        other.close()
        waiting.result(60)
