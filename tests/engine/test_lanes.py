import threading
from functools import partial

from tests.support.server import eventually
from wasmllm.engine.lanes import THREADS_FOR_A_TENANT, Lanes


def test_a_tenants_backlog_holds_up_only_itself():
    lanes, release, started, served = Lanes(), threading.Event(), [], threading.Event()

    def slow(number):
        started.append(number)
        release.wait(120)

    for number in range(200):
        lanes.submit("flood", partial(slow, number))
    lanes.submit("quiet", served.set)
    try:
        assert served.wait(60)
        assert len(started) <= THREADS_FOR_A_TENANT
        lanes.submit("flood", withdrawn := partial(slow, -1))
        lanes.submit("flood", partial(slow, 200))
        lanes.withdraw("flood", withdrawn)
    finally:
        release.set()
    eventually(lambda: sorted(started) == list(range(201)))
