"""The pace of large requests, on a clock that the work and the waits turn."""

import asyncio
from types import SimpleNamespace

import anyio
import pytest

from wasmllm.api import pacing
from wasmllm.calls import Deadline
from wasmllm.errors import InferenceError


class Server:
    def __init__(self, monkeypatch):
        self.now, self.pacing, self.neighbour = 100.0, pacing.Pacing(), lambda: None
        clock = SimpleNamespace(monotonic=lambda: self.now, thread_time=lambda: self.now)
        monkeypatch.setattr(pacing, "time", clock)
        monkeypatch.setattr(pacing.anyio, "sleep", self._sleep)

    async def _sleep(self, seconds):
        self._pass(seconds + 1e-9)
        await anyio.lowlevel.checkpoint()

    def _pass(self, seconds):
        self.now += seconds
        self.neighbour()

    def time_of(self, count, tenant="a", deadline=None):
        """Of so many requests at once, each with 50 ms of work."""

        async def ask():
            self.pacing.note_arrival(tenant)
            turn = await self.pacing.turn(tenant, deadline or Deadline())
            await anyio.lowlevel.checkpoint()
            turn.charging(lambda: self._pass(0.05))
            turn.end()

        async def all_at_once():
            async with anyio.create_task_group() as group:
                for _ in range(count):
                    group.start_soon(ask)

        began = self.now
        anyio.run(all_at_once)
        return self.now - began


@pytest.fixture
def server(monkeypatch):
    return Server(monkeypatch)


@pytest.fixture
def shared(server):
    server.neighbour = lambda: server.pacing.note_arrival("b")
    return server


def test_a_tenant_that_is_alone_again_never_waits(server):
    server.pacing.note_arrival("b")
    server.now += pacing.COMPANY_SECONDS
    assert server.time_of(40) == pytest.approx(2)


def test_beside_another_it_gets_a_tenth_of_the_time_after_the_first_few(shared):
    assert shared.time_of(3) == pytest.approx(0.15)
    assert shared.time_of(40) == pytest.approx(20, rel=0.02)
    assert shared.time_of(2, "b") == pytest.approx(0.1)


def test_it_waits_no_longer_once_the_other_has_gone(shared):
    shared.time_of(10)
    shared.neighbour = lambda: None
    assert shared.time_of(40) < pacing.COMPANY_SECONDS + 2.1


def test_a_request_that_ends_while_it_waits_leaves_its_place(shared):
    shared.time_of(10)
    began, deadline = shared.now, Deadline()
    shared.neighbour = deadline.expire
    with pytest.RaisesGroup(pytest.RaisesExc(InferenceError, match="send fewer")):
        shared.time_of(1, deadline=deadline)
    assert shared.now - began < 0.06
    assert shared.time_of(1) < 1


@pytest.mark.parametrize("leaves", [False, True])
def test_so_does_one_that_is_behind_another(leaves):
    async def behind():
        lanes, deadline = pacing.Pacing(), Deadline(60 if leaves else 0.01)
        first = await lanes.turn("a", Deadline())
        if leaves:
            asyncio.get_running_loop().call_later(0.01, deadline.expire)
        with anyio.fail_after(30):
            with pytest.raises(InferenceError, match="send fewer"):
                await lanes.turn("a", deadline)
            first.end()
            await lanes.turn("a", Deadline())

    anyio.run(behind)


def test_one_that_ends_as_its_turn_comes_does_not_take_it():
    async def behind():
        lanes, deadline = pacing.Pacing(), Deadline()
        first = await lanes.turn("a", Deadline())
        asyncio.get_running_loop().call_later(0.01, lambda: (first.end(), deadline.expire()))
        with anyio.fail_after(30):
            with pytest.raises(InferenceError, match="send fewer"):
                await lanes.turn("a", deadline)
            await lanes.turn("a", Deadline())

    anyio.run(behind)
