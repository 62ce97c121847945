"""`wasmllm up`, or another of its servers, in a process of its own on a free loopback port."""

import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 300


def eventually(condition, patience=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


@dataclass(frozen=True)
class Server:
    url: str
    client: httpx.Client
    process: subprocess.Popen
    log_file: Path

    def log(self):
        return self.log_file.read_text(errors="replace")

    def logged(self, pattern):
        """Waits for a match in the log."""
        return eventually(lambda: re.search(pattern, self.log()))

    def reload(self, cause=None):
        """By SIGHUP, or by calling `cause`. Gives what was logged until the attempt had ended."""
        start = len(self.log())
        cause() if cause else self.process.send_signal(signal.SIGHUP)
        eventually(lambda: re.search("Reloaded|the reload failed", self.log()[start:]), PATIENCE)
        return self.log()[start:]

    def metric(self, name, **labels):
        """The sum of the samples with these labels. It needs `--admin-listen`."""
        url = self.logged(r"Metrics, health and status at (\S+)")[1]
        families = text_string_to_metric_families(self.client.get(f"{url}/metrics").text)
        samples = (x for family in families for x in family.samples if x.name == f"wasmllm_{name}")
        return sum(x.value for x in samples if labels.items() <= x.labels.items())


def serve(manifest, *flags, **options):
    """`with serve(path) as server:`; the options go to `subprocess.Popen`."""
    return start("up", "-f", manifest, *flags, **options)


@contextmanager
def start(*arguments, **options):
    command = [sys.executable, "-m", "wasmllm", *map(str, arguments), "--listen", "127.0.0.1:0"]
    with tempfile.NamedTemporaryFile("ab", suffix=".log") as output:
        log = Path(output.name)
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)

        def announced():
            ended = process.poll() is not None
            text = log.read_text(errors="replace")
            assert not ended, f"the server ended:\n{text}"
            return re.search(r"Serving (http://[\d.]+:\d+)\b", text)

        try:
            url = eventually(announced, PATIENCE)[1]
            limits = httpx.Limits(max_connections=None)
            with httpx.Client(
                base_url=url, timeout=PATIENCE, limits=limits, trust_env=False
            ) as client:
                client.get("/.well-known/spin/health")  # Answered once signals are handled too.
                yield Server(url, client, process, log)
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
                print(log.read_text(errors="replace")[-5000:])  # Shown if the test fails.
