import os
import signal
import subprocess
import sys

import pytest

from tests.support import wat
from wasmllm.errors import ComponentError
from wasmllm.sandbox import Guest, run_command

IMPORTS = """
  (import "wasi:cli/exit@0.2.0" (instance $exit (export "exit" (func (param "status" (result))))))
  (import "wasi:io/poll@0.2.0" (instance $poll
    (export "pollable" (type $p (sub resource)))
    (export "[method]pollable.block" (func (param "self" (borrow $p))))))
  (alias export $poll "pollable" (type $pollable))
  (import "wasi:clocks/monotonic-clock@0.2.3" (instance $clock
    (export "pollable" (type $p (eq $pollable)))
    (export "subscribe-duration" (func (param "when" u64) (result (own $p))))))
  (import "test:other/service" (instance $other
    (export "pollable" (type (eq $pollable))) (export "call" (func))))
  (core func $exit (canon lower (func $exit "exit")))
  (core func $block (canon lower (func $poll "[method]pollable.block")))
  (core func $timer (canon lower (func $clock "subscribe-duration")))
  (core func $other (canon lower (func $other "call")))"""
CORE = """(import "host" "exit" (func $exit (param i32))) (import "host" "other" (func $other))
  (import "host" "block" (func $block (param i32)))
  (import "host" "timer" (func $timer (param i64) (result i32)))"""

INTERRUPTED_HOST = """
import pathlib, signal, sys
from wasmllm.sandbox import Guest, run_command

class Announcing(Guest):
    def check(self):
        print("running", flush=True)
        super().check()

signal.signal(signal.SIGINT, signal.default_int_handler)
guest = Announcing("test")
guest.defer(lambda: print("swept", flush=True))
try:
    run_command(pathlib.Path(sys.argv[1]), [], guest)
except KeyboardInterrupt:
    sys.exit(130)
"""


def build(tmp_path, body):
    text = wat.command(body, IMPORTS, ["exit", "block", "timer", "other"], CORE)
    return wat.write_component(tmp_path / "app.wasm", text)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("(i32.const 0)", 0),
        ("(i32.const 1)", 1),
        ("(call $exit (i32.const 0)) unreachable", 0),
        ("(call $exit (i32.const 1)) unreachable", 1),
    ],
)
def test_the_exit_code_is_the_guests(tmp_path, body, code):
    assert run_command(build(tmp_path, body), [], Guest("app")) == code


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("(i32.div_u (i32.const 1) (i32.const 0))", "divide by zero"),
        ("(call $other) (i32.const 0)", "it called `call` of test:other/service"),
    ],
)
def test_a_trap_is_one_line(tmp_path, body, says):
    with pytest.raises(ComponentError, match=rf"\A[^\n]*app\.wasm stopped: .*{says}[^\n]*\Z"):
        run_command(build(tmp_path, body), [], Guest("app"))


def test_arguments_and_variables_need_not_be_valid_text(tmp_path):
    odd = os.fsdecode(b"\xff")
    assert run_command(build(tmp_path, "(i32.const 0)"), [], Guest("app"), [odd], {odd: odd}) == 0


def test_ctrl_c_stops_a_spinning_guest_and_frees_what_it_held(tmp_path):
    path = build(tmp_path, "(loop (br 0)) unreachable")
    command = [sys.executable, "-c", INTERRUPTED_HOST, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as host:
        assert host.stdout.readline() == b"running\n"
        host.send_signal(signal.SIGINT)
        output, errors = host.communicate(timeout=60)
    assert (host.returncode, errors) == (130, b"")
    assert output.endswith(b"swept\n")
