"""`[[trigger.cron]]` in a running host."""

import signal
import threading
import time

import pytest

from tests.support import formats, jobs
from tests.support.apps import wasmllm, write_manifest
from tests.support.mock_server import mock_server, reply, stall
from tests.support.python_apps import held
from tests.support.server import eventually, serve
from wasmllm.apps.deployment import HANDLE_CRON
from wasmllm.sandbox import Err, Guest, Ok, Record, Sandbox

ADMIN = "--admin-listen", "127.0.0.1:0"
LOOPBACK = 'allowed_outbound_hosts = ["http://127.0.0.1:*", "http://self"]'
SPIN = "(loop (br 0)) (i32.const 0)"


def write_jobs(folder, guests, more=""):
    """Each job runs every second. It is a binary, and more lines for its table."""
    lines = ["spin_manifest_version = 2", 'application.name = "app"', more]
    for name, (binary, table) in guests.items():
        (folder / f"{name}.wasm").write_bytes(binary)
        lines += [f'[[trigger.cron]]\ncomponent = "{name}"\ncron_expression = "* * * * * *"']
        lines += [f'[component.{name}]\nsource = "{name}.wasm"\n{table}']
    (folder / "spin.toml").write_text("\n".join(lines))
    return folder


def runs(server, component, outcome):
    return server.metric("cron_runs_total", component=component, outcome=outcome, tenant="app")


@pytest.mark.parametrize("whole", [False, True])
def test_a_components_own_function_is_called_on_either_path(tmp_path, whole):
    is_seven = "(select (i32.const 0) (i32.const 16) (i64.eq (local.get 0) (i64.const 7)))"
    (path := tmp_path / "job.wasm").write_bytes(jobs.component(is_seven))
    with Sandbox() as sandbox, sandbox.load(path, [], whole=whole).instantiate(Guest("")) as job:
        assert job.call(*HANDLE_CRON, Record(timestamp=7)) == Ok()
        failure = job.call(*HANDLE_CRON, Record(timestamp=8))
        assert isinstance(failure, Err)
        assert failure.value.value == "no 200"


def test_each_outcome_is_logged_and_counted_and_the_schedule_goes_on(tmp_path):
    is_recent = f"(i64.lt_u (i64.sub (local.get 0) (i64.const {int(time.time())})) (i64.const 900))"
    guests = {
        "timely": (jobs.component(f"(select (i32.const 0) (i32.const 16) {is_recent})"), ""),
        "asks-itself": (jobs.fetching("/own"), LOOPBACK),
        "not-granted": (jobs.fetching("/own"), ""),
        "traps": (jobs.component("unreachable"), ""),
        "slow": (jobs.component(SPIN), "tool.wasmllm.timeout_seconds = 0.1"),
    }
    route = '[[trigger.http]]\nroute = "/own"\nstatic_response = {}'
    with serve(write_jobs(tmp_path, guests, route), *ADMIN) as server:
        outcomes = ["ok", "ok", "failed", "failed", "timed-out"]
        expected = list(zip(guests, outcomes, strict=True))
        eventually(lambda: all(runs(server, *each) >= 2 for each in expected))
        assert runs(server, "timely", "failed") == 0
        server.logged("app/not-granted failed in its job: it gave the error no 200")
        server.logged("app/traps failed in its job: it crashed")
        server.logged("app/slow .*0.1 s.*`component.slow.tool.wasmllm.timeout_seconds`")


def test_runs_do_not_overlap_even_across_a_reload_and_a_stop_waits_for_one(tmp_path):
    first, last = threading.Event(), threading.Event()
    with mock_server(held(first, reply(b"")), held(last, reply(b""))) as site:
        write_jobs(tmp_path, {"job": (jobs.fetching(f"{site.url}/old"), LOOPBACK)})
        with serve(tmp_path, *ADMIN) as server:
            eventually(lambda: site.received)
            write_jobs(tmp_path, {"job": (jobs.fetching(f"{site.url}/new"), LOOPBACK)})
            server.reload()
            skipped = runs(server, "job", "skipped")
            eventually(lambda: runs(server, "job", "skipped") > skipped)
            assert len(site.received) == 1
            first.set()
            eventually(lambda: len(site.received) == 2)
            server.process.terminate()
            server.logged("Stopping")
            last.set()
            assert server.process.wait(60) == 0
            assert server.log().count("app/job ran its job") == 2
        assert [each.path.rpartition("/")[2] for each in site.received] == ["old", "new"]


def test_ctrl_c_stops_a_run(tmp_path):
    with mock_server(stall) as site:
        write_jobs(tmp_path, {"job": (jobs.fetching(site.url), LOOPBACK)})
        with serve(tmp_path) as server:
            eventually(lambda: site.received)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(60) == 130
            assert "failed in its job: the host is stopping" in server.log()


def test_a_components_time_limit_holds_for_requests_and_never_passes_the_hosts(tmp_path):
    (tmp_path / "wasmllm.toml").write_text("limits.request_timeout_seconds = 0.5")
    source, setting = formats.built("inbound-module"), "tool.wasmllm.timeout_seconds = "
    with serve(write_manifest(tmp_path / "spin.toml", f"{setting}0.2", source=source)) as server:
        assert server.client.get("/spin").status_code == 504
        server.logged("over 0.2 s.*`component.main.tool.wasmllm.timeout_seconds`")
        write_manifest(tmp_path / "spin.toml", f"{setting}900", source=source)
        assert "is cut to `limits.request_timeout_seconds` (0.5)" in server.reload()
        assert server.client.get("/spin").status_code == 504
        server.logged("over 0.5 s.*`limits.request_timeout_seconds`")


def test_check_gives_the_next_run_and_refuses_a_component_without_the_export(tmp_path):
    write_jobs(tmp_path, {"job": (jobs.component("(i32.const 0)"), "")})
    assert "job app/job: * * * * * * (next at 2" in wasmllm("check", "-f", tmp_path).stdout
    (tmp_path / "job.wasm").write_bytes(formats.built("inbound-module").read_bytes())
    assert "does not export handle-cron-event" in wasmllm("check", "-f", tmp_path).stderr
