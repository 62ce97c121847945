"""Python apps that are served with a mock model, and tests' functions run inside them."""

import ast
import inspect
import json
import textwrap
import threading

from tests.support.apps import STATE
from tests.support.mock_server import stream
from tests.support.remote import DONE, USAGE, delta

GRANTS = f'{STATE}ai_models = ["chat"]\nallowed_outbound_hosts = ["*://127.0.0.1:*"]\n'
PATIENCE = 120


def write_model(folder, mock):
    lines = ["[llm_compute]", 'type = "remote_http"', 'api_type = "open_ai"', 'auth_token = "a"']
    (folder / "wasmllm.toml").write_text("\n".join([*lines, f"url = {json.dumps(mock.url)}"]))


def says(*words):
    return stream(*(delta(content=word) for word in words), delta("stop"), USAGE, DONE)


def held(gate, act):
    """Plays `act` once `gate`, an event or a barrier, lets it."""

    def play(handler):
        gate.wait(PATIENCE)
        act(handler)

    return play


def in_two_halves(first, second):
    """An answer whose second half waits for the event that comes with it."""
    gate = threading.Event()

    def events():
        yield delta(content=first)
        gate.wait(PATIENCE)
        yield from (delta(content=second), delta("stop"), USAGE, DONE)

    return gate, stream(source=events())


def run_in(server, function, *arguments):
    source = textwrap.dedent(inspect.getsource(function))
    script = f"{source}\nresult = {function.__name__}(*{arguments!r})"
    response = server.client.post("/run", content=script)
    assert response.status_code == 200, server.log()[-4000:]
    return ast.literal_eval(response.text)
