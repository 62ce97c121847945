"""Which adapters are in memory, with a runner that loads when the test lets it."""

import random
import threading
import time
from queue import SimpleQueue

import pytest

from tests.support.adapters import write_adapter
from tests.support.stand_ins import directory_of
from tests.support.tiny_models import tiny_model
from wasmllm.engine.adapters import MAX_IDLE, AdapterCache
from wasmllm.engine.messages import AdapterSource
from wasmllm.errors import ModelError

SIZE = 1000


class Bench:
    """Both the runner and the loop."""

    def __init__(self, folder, room, idle_seconds=60):
        self.folder, self.idle_seconds = folder, idle_seconds
        self.loaded, self.loads, self.settled = set(), 0, {}
        self.wakes = SimpleQueue()
        self.during_load = lambda adapter: None
        self.cache = AdapterCache(self, directory_of("llama"), room * SIZE, self.wake)

    def size(self, adapter):
        return SIZE

    def load(self, adapter):
        self.during_load(adapter)
        self.loads += 1
        self.loaded.add(adapter.version)

    def drop(self, version):
        self.loaded.discard(version)

    def wake(self):
        self.wakes.put(None)

    def ask(self, number, name, tenant="shop", wait=True):
        if not (self.folder / name).exists():
            write_adapter(tiny_model(), self.folder / name, layers=["0.self_attn.q_proj"])
        wanted = self.cache.find(AdapterSource(name, self.folder / name, self.idle_seconds))
        self.cache.acquire(number, tenant, wanted)
        self.advance(wait)
        return wanted.version

    def end(self, *numbers):
        for number in numbers:
            self.cache.release(number)
        self.advance()

    def advance(self, wait=True):
        self.settled |= self.cache.advance()
        while wait and self.cache._arriving:
            self.wakes.get(timeout=30)
            self.settled |= self.cache.advance()


def test_requests_for_a_loaded_adapter_do_not_wait_for_one_that_is_loading(tmp_path):
    bench, go_on = Bench(tmp_path, room=4), threading.Event()
    bench.ask(1, "loaded")
    bench.during_load = lambda adapter: go_on.wait(30)
    for number, name in [(2, "slow"), (3, "slow"), (4, "loaded")]:
        bench.ask(number, name, wait=False)
    assert bench.settled == {1: None, 4: None}
    go_on.set()
    bench.advance()
    assert (bench.settled, bench.loads) == (dict.fromkeys([1, 2, 3, 4]), 2)


def test_without_room_a_request_waits_and_a_popular_adapter_cannot_starve_it(tmp_path):
    bench = Bench(tmp_path, room=2)
    for number, name in enumerate(["popular", "other", "late", "popular", "other"]):
        bench.ask(number, name)
    assert list(bench.settled) == [0, 1, 4]
    bench.end(0)
    assert (list(bench.settled), bench.cache.names) == ([0, 1, 4, 2], ("other", "late"))
    bench.end(1, 4)
    assert 3 in bench.settled


def test_the_tenant_that_holds_least_goes_first_at_the_cost_of_the_one_that_holds_most(tmp_path):
    bench = Bench(tmp_path, room=3)
    bench.ask(0, "modest", "modest")
    for number in range(1, 6):
        bench.ask(number, f"greedy-{number}", "greedy")
    bench.ask(6, "new", "new")
    bench.ask(7, "modest", "modest")
    bench.end(1)
    assert list(bench.settled) == [0, 1, 2, 7, 6]


def test_idle_adapters_keep_to_their_count_and_their_time(tmp_path):
    bench = Bench(tmp_path, room=1000)
    for number in range(MAX_IDLE + 3):
        bench.ask(number, f"{number}")
        bench.end(number)
    assert bench.cache.names == tuple(map(str, range(3, MAX_IDLE + 3)))
    bench = Bench(tmp_path, room=1000)
    bench.ask(0, "lasting")
    bench.idle_seconds = 0.2
    bench.ask(1, "brief")
    bench.ask(2, "in use")
    bench.end(0, 1)
    time.sleep(max(0, min(1, bench.cache.due - time.monotonic())))
    bench.advance()
    assert (bench.cache.names, len(bench.loaded)) == (("lasting", "in use"), 2)


def test_an_adapter_larger_than_the_budget_runs_alone(tmp_path):
    bench = Bench(tmp_path, room=0)
    bench.ask(0, "first")
    bench.ask(1, "second")
    assert list(bench.settled) == [0]
    bench.end(0)
    assert bench.cache.names == ("second",)


def test_the_loop_is_never_left_to_read_files_that_have_changed(tmp_path):
    bench, source = Bench(tmp_path, room=4), AdapterSource("tone", tmp_path / "tone", 60)
    assert bench.cache.known(source) is None
    assert bench.ask(0, "tone") == bench.cache.known(source).version
    write_adapter(tiny_model(), source.path, rank=2)
    assert bench.cache.known(source) is None


def fail(adapter):
    raise ModelError("it is spoilt")


def rewrite(adapter):
    write_adapter(tiny_model(), adapter.path, rank=2)


@pytest.mark.parametrize(("fault", "said"), [(fail, "spoilt"), (rewrite, "changed while")])
def test_a_failed_load_is_told_leaves_nothing_and_is_tried_again(tmp_path, fault, said):
    bench = Bench(tmp_path, room=4)
    bench.during_load = fault
    bench.ask(0, "tone")
    assert str(bench.settled[0]).startswith("cannot load `tone`")
    assert said in str(bench.settled[0])
    assert (bench.loaded, bench.cache.size) == (set(), 0)
    bench.during_load = lambda adapter: None
    bench.ask(1, "tone")
    assert bench.settled[1] is None


@pytest.mark.parametrize("seed", range(5))
def test_whatever_comes_and_goes_the_budget_holds_and_all_are_served(tmp_path, seed):
    bench, chance, asked = Bench(tmp_path, room=3), random.Random(seed), {}
    for number in range(200):
        name, tenant = f"{chance.randrange(7)}", chance.choice("ab")
        asked[number] = bench.ask(number, name, tenant, wait=chance.random() < 0.5)
        for ended in chance.sample(list(asked), min(len(asked), chance.randrange(3))):
            bench.cache.release(ended)
            del asked[ended]
        assert len(bench.loaded.copy()) <= 3
        assert all(asked[each] in bench.loaded for each in asked if each in bench.settled)
    bench.advance()
    while asked:
        running = [number for number in asked if number in bench.settled]
        assert running
        bench.end(*running)
        asked = {number: version for number, version in asked.items() if number not in running}
