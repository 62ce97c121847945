"""A statement computes only in its guest's turns."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.support.server import eventually
from tests.support.sql import App
from wasmllm.capabilities.state.sqlite import Sqlite
from wasmllm.sandbox import SLICE_SECONDS, Cancelled, Guest
from wasmllm.sandbox.processor import Processor

COUNT = (
    "WITH RECURSIVE n(x) AS (VALUES (1) UNION ALL SELECT x + 1 FROM n LIMIT ?) SELECT max(x) FROM n"
)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_statement_stands_still_while_another_tenant_has_the_core(tmp_path, is_cancelled):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        sql = App(tmp_path, stack).connect()
        worker = sql.process()
        sql.guest.share(processor := Processor(1))
        with closing(Guest("other", timeout=60)) as other:
            other.share(processor)
            answer = pool.submit(sql, COUNT, 10**12 if is_cancelled else 10**6)
            eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
            if is_cancelled:
                sql.guest.cancel("the client left")
                assert isinstance(answer.exception(60), Cancelled)
                eventually(lambda: not worker.is_running())
        assert is_cancelled or answer.result(60) == [(10**6,)]


def test_a_worker_that_is_slow_to_start_does_not_run_out_of_turn(tmp_path):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        sql, now = App(tmp_path, stack).connect(), [0.0]
        loan = sql.guest.host(Sqlite)._loan
        parent = psutil.Process(loan._pool._forker.process_id)
        sql.guest.share(processor := Processor(1, lambda: now[0]))
        with closing(Guest("other", timeout=60)) as other:
            parent.suspend()
            try:
                answer = pool.submit(sql, "CREATE TABLE made (a)")
                eventually(lambda: loan._is_running)
                other.share(processor)
                now[0] += SLICE_SECONDS
                eventually(lambda: processor._waiting)
            finally:
                parent.resume()
            eventually(parent.children)
            time.sleep(0.3)
            assert not any(b"made" in file.read_bytes() for file in tmp_path.glob("rows.db*"))
        assert answer.result(60) == []
