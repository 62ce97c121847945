"""A worker's loop, between requests."""

import time
from unittest.mock import Mock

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


def test_adapters_that_are_due_come_before_working_ahead():
    worker = idle_worker(0)
    assert worker._wait() is None
    worker._engine.work_ahead.assert_not_called()
