"""A worker's loop, between requests."""

import threading
import time
from unittest.mock import Mock

from tests.support.engines import Driver, load, request
from tests.support.tiny_models import tiny_model
from wasmllm.engine.messages import Cancel
from wasmllm.engine.worker import _Worker


def idle_worker(due):
    worker = _Worker(Mock())
    worker._engine, worker._adapters = Mock(), Mock(due=due)
    return worker


def test_it_works_ahead_until_something_arrives():
    worker, arrivals = idle_worker(time.monotonic() + 60), [[], [], [Cancel(1)]]

    def work_ahead():
        for item in arrivals.pop(0):
            worker._inbox.put(item)
        return True

    worker._engine.work_ahead = work_ahead
    assert worker._wait() == Cancel(1)


def test_what_arrives_within_the_quiet_moment_finds_it_waiting(monkeypatch):
    monkeypatch.setattr("wasmllm.engine.worker._QUIET_SECONDS", 60)
    worker = idle_worker(time.monotonic() + 60)
    threading.Timer(0.05, worker._inbox.put, [Cancel(1)]).start()
    assert worker._wait() == Cancel(1)
    worker._engine.work_ahead.assert_not_called()


def test_a_generator_has_nothing_to_work_ahead_before_its_first_request():
    driver = Driver(load(tiny_model("llama")))
    assert not driver.engine.work_ahead()
    driver.run(request(max_tokens=1))
    assert driver.engine.work_ahead()


def test_adapters_that_are_due_come_before_working_ahead():
    worker = idle_worker(0)
    assert worker._wait() is None
    worker._engine.work_ahead.assert_not_called()
