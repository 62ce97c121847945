"""Apps come and go while their host lives."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from tests.support.apps import STATE, write_manifest
from tests.support.guests import ROOT
from tests.support.upstream import upstream
from tests.support.wat import SILENT, write_component
from wasmllm.apps.deployment import Deployment, Settings
from wasmllm.apps.host import Host
from wasmllm.capabilities.state.key_value import KeyValue
from wasmllm.config.manifest import load_manifest
from wasmllm.config.runtime import load_runtime_config
from wasmllm.errors import ComponentError
from wasmllm.ledger import Ledgers
from wasmllm.sandbox import Spares
from wasmllm.wasi.http import HANDLE, Outbound
from wasmllm.wasi.http.messages import IncomingRequest, RequestHead, ResponseOutparam
from wasmllm.wasi.http.pipe import Pipe


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))
    text = 'key_value_store.default.type = "spin"\nlimits.max_concurrent_requests = 2'
    (tmp_path / "config.toml").write_text(text)
    return load_runtime_config(tmp_path / "config.toml")


def open_host(config):
    return closing(Host(config.tables.limits, None, Ledgers(config)))


@pytest.fixture
def host(config):
    with open_host(config) as host:
        yield host


def manifest(folder, grants=STATE, name="app", text=SILENT):
    path = write_manifest(folder / name / "spin.toml", grants, name=name)
    write_component(path.parent / "app.wasm", text)
    return load_manifest(path)


def count(app, also=lambda guest: None):
    """Runs the guest, and then counts in its store as it would."""
    guest = app.guest("main")

    def work(instance):
        request = IncomingRequest(guest, RequestHead("GET", "http", "a", "/", []), Pipe(guest))
        instance.call(*HANDLE, request, ResponseOutparam())
        also(guest)
        stores = guest.host(KeyValue)
        return stores.increment(stores.open("default"), "calls", 1)

    return app.call("main", guest, work)


def usage():
    gc.collect()
    process = psutil.Process()
    threads = [each for each in threading.enumerate() if "wasmllm-guest" not in each.name]
    return len(threads), process.num_fds(), process.memory_info()


def open_call_and_close_200_times(folder):
    config = load_runtime_config(Path(folder, "config.toml"))
    app, closed, usages = manifest(Path(folder)), [], []
    with open_host(config) as host:
        for number in range(1, 221):
            with host.open(Deployment([app], config, Settings())) as [opened]:
                assert count(opened).result() == number
                assert len(host._sandbox.pooling_engines) == 1
            if number % 20 == 0:
                closed.append(opened)  # Closing must be enough, without the collector's help.
            if number in (20, 220):
                usages.append(usage())
    (threads, descriptors, before), (threads_after, descriptors_after, after) = usages
    assert threads_after <= threads, usages
    assert descriptors_after <= descriptors, usages
    assert after.rss - before.rss < 4 << 20, usages
    assert after.vms - before.vms < 1 << 30, usages  # One pool reserves 24 GiB.


@pytest.mark.usefixtures("config")
def test_an_app_is_opened_called_and_closed_200_times_and_nothing_grows(tmp_path):
    # In a process of its own: this one's size depends on what other tests have left in it.
    program = f"import {__name__} as tests; tests.open_call_and_close_200_times({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_closing_an_app_ends_its_connections_and_their_thread(tmp_path, config, host):
    def fetch(guest):
        assert guest.host(Outbound).fetch("GET", site.url, [], b"")[2] == b"page"

    with upstream({"/": (200, {}, b"page")}) as site:
        app = manifest(tmp_path, f'{STATE}allowed_outbound_hosts = ["{site.url}"]')
        with host.open(Deployment([app], config, Settings())) as [opened]:
            count(opened, fetch).result()
            [loop] = [each for each in threading.enumerate() if "portal" in each.name]
        assert not loop.is_alive()


def test_a_new_version_opens_beside_the_old_which_closes_when_its_calls_end(tmp_path, config, host):
    deployment, go = Deployment([manifest(tmp_path)], config, Settings()), threading.Event()
    with (
        host.open(deployment) as [old],
        host.open(deployment) as [new],
        ThreadPoolExecutor() as pool,
    ):
        slow = count(old, lambda _: go.wait(60))
        closed = pool.submit(old.close)
        assert count(new).result() == 1
        assert not wait([closed], 0.1).done
        go.set()
        assert (slow.result(), closed.result(), count(new).result()) == (2, None, 3)
        with pytest.raises(ComponentError, match="app has been closed"):
            count(old)


def test_an_app_starts_its_spare_instances_on_one_thread_at_a_time(tmp_path, config, host):
    began, go = threading.Event(), threading.Event()
    with (
        host.open(Deployment([manifest(tmp_path)], config, Settings())) as [app],
        patch.object(Spares, "refill", side_effect=lambda: began.set() or go.wait(60)) as refill,
    ):
        assert count(app).result() == 1
        began.wait(60)
        assert [count(app).result(60) for _ in range(2)] == [2, 3]
        assert refill.call_count == 1
        go.set()


def test_one_bad_component_opens_nothing_and_touches_no_state(tmp_path, config, host):
    apps = [manifest(tmp_path), manifest(tmp_path, name="bad", text="(component)")]
    with (
        pytest.raises(ComponentError, match="does not export"),
        host.open(Deployment(apps, config, Settings())),
    ):
        pass
    assert not host._sandbox.pooling_engines
    assert not list(tmp_path.rglob(".spin"))


def test_an_app_still_closes_after_the_system_refused_it_a_thread(tmp_path, config, host):
    go = threading.Event()
    opening = host.open(Deployment([manifest(tmp_path)], config, Settings()))
    [app] = opening.__enter__()  # Leaving a `with` block would hang where this test should fail.
    slow = count(app, lambda _: go.wait(60))
    with (
        patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")),
        pytest.raises(RuntimeError),
    ):
        count(app)
    go.set()
    assert slow.result() == 1
    closer = threading.Thread(target=opening.__exit__, args=(None, None, None), daemon=True)
    closer.start()
    closer.join(30)
    assert not closer.is_alive()
