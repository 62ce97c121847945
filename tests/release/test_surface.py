"""Today's public surface beside each release's, and proof that the comparison sees a break."""

import functools
import shutil

import pytest

from tests.release.releases import TODAY, installed
from tests.release.surface import breaks, surface
from tests.release.typescript import typescript_names
from tests.support.guests import ROOT

PLUGIN, WIT = "wasmllm/plugin.py", "wasmllm_sdk/wit/llm.wit"
WORLDS, STORE = "wasmllm_sdk/wit/worlds.wit", "wasmllm_sdk/key_value.py"
LIMITS, TABLES = "wasmllm/config/limits.py", "wasmllm/config/manifest_tables.py"
SERVE, SERVER = "wasmllm/cli/serve.py", "wasmllm/api/server.py"
ANSWERS, ERRORS = "wasmllm/api/completions.py", "wasmllm/api/errors.py"
BREAKS = {
    "wasmllm.ComponentError: is gone": ("wasmllm/__init__.py", '["ComponentError", ', "["),
    ".run > (user) > required: is new": (PLUGIN, "  arguments: Seq", "  user, arguments: Seq"),
    ".status > returns > [] > .loads: is gone": ("wasmllm/inference.py", "  loads:", "  starts:"),
    ".increment > (by) > default: was": (STORE, "by: int = 1", "by: int = 2"),
    ".get_json > (default) > position: is gone": (STORE, "str, default", "str, *, default"),
    "Store > .__contains__: is gone": (STORE, "__contains__", "contains"),
    "FakeLlm > .requests: is gone": ("wasmllm_sdk/testing/_llm.py", "self.requests", "self.asked"),
    "VariableError > is a LookupError": ("wasmllm_sdk/variables.py", "(LookupError)", "(OSError)"),
    "interface types > enum error-kind": (WIT, "    quota,", "    quota, busy,"),
    "resource context > length : func": (WIT, "length: func() -> u32", "length: func() -> u64"),
    "world command > export more > required": (WORLDS, "run@0.2.6;", "run@0.2.6; export more;"),
    "wasmllm > check: is gone": ("wasmllm/cli/__init__.py", '"check", ', ""),
    "wasmllm > up > --from: is gone": ("wasmllm/cli/app_options.py", '"--from",', ""),
    "--log-format > 'json': is gone": ("wasmllm/cli/options.py", '"text", "json"', '"text"'),
    "limits > {} > log_kib: is gone": (LIMITS, "log_kib", "log_size"),
    "threads > IntType > highest: was": ("wasmllm/config/models.py", "le=1024", "le=64"),
    'config > log_dir = "logs": is gone': ("wasmllm/config/runtime.py", '"log_dir"', '"logs"'),
    "build > {} > watch: is gone": (TABLES, "watch:", "watched:"),
    "{} > mode > required: is new": (TABLES, "destination: str", "destination: str; mode: str"),
    "WASMLLM_API_KEY: is gone": ("wasmllm/cli/status.py", '"WASMLLM_API_KEY"', '"WASMLLM_KEY"'),
    "serve > POST /v1/rerank: is gone": (SERVER, '"/v1/rerank"', '"/v2/rerank"'),
    ".created > integer: is gone": (ANSWERS, "int(time.time())", "str(time.time())"),
    "(stream) > last event: was": (SERVER, "[DONE]", "[END]"),
    "(stream) > [] > .choices > [] > .delta: is gone": (ANSWERS, '"delta"', '"change"'),
    ".content > [] > .top_logprobs > [] > .bytes: is gone": (ANSWERS, '"bytes"', '"data"'),
    "(tools) > .choices > [] > .message > .tool_calls > [] > .id:": (ANSWERS, '"id": c.id, ', ""),
    "(unknown model): was '404": (ERRORS, '(404, "model_not_found")', '(400, "model_not_found")'),
    "(too long) > .error > .code: was": (ERRORS, "context_length_exceeded", "too_long"),
    "up > GET /.well-known/spin/health: is gone": ("wasmllm/http/host.py", '}health"', '}alive"'),
    "up's admin > GET /status > .version": ("wasmllm/telemetry/admin.py", '"version"', '"v"'),
}
"""What the comparison must say, for each edit of the first release."""
ADDITIONS = [
    (PLUGIN, "  arguments: Seq", "  user=None, arguments: Seq"),
    (PLUGIN, "    def status(", "    def load(self, name): ...\n    def status("),
    (PLUGIN, "import ModelStatus", "import ModelStatus as Renamed"),
    (PLUGIN, "list[ModelStatus]", "list[Renamed]"),
    (STORE, "def get(self, key: str)", 'def get(self, key: str = "")'),
    (WIT, "    length: func()", "    model: func() -> string;\n    length: func()"),
    (WIT, "use types.{error, usage};", "use types.{error, token, usage};"),
    (WORLDS, "world command {", "world job { export more; }\nworld command {"),
    (SERVE, "@admin_option", '@admin_option\n@click.option("--more", expose_value=False)'),
    (LIMITS, "    log_kib", "    more: int = 1\n    log_kib"),
    ("wasmllm/config/models.py", "le=1024", "le=2048"),
    (SERVER, '    "/infer":', '    "/more": ("GET", retrieval.models),\n    "/infer":'),
]


@pytest.fixture(scope="module")
def surface_of(tmp_path_factory):
    return functools.cache(lambda each: surface(each, tmp_path_factory.mktemp("surface")))


def test_today_only_adds_to_the_release(release, surface_of):
    found = breaks(surface_of(release), surface_of(TODAY))
    assert not found, "\n".join(found)


def test_every_kind_of_break_is_seen(surface_of, tmp_path):
    first = installed("0.1.0")
    broken = first.edited(tmp_path / "broken", BREAKS.values())
    found = "\n".join(breaks(surface_of(first), surface_of(broken)))
    assert [words for words in BREAKS if words not in found] == []


def test_additions_are_no_break(surface_of, tmp_path):
    first = installed("0.1.0")
    grown = first.edited(tmp_path / "grown", ADDITIONS)
    assert breaks(surface_of(first), surface_of(grown)) == []
    assert surface_of(grown).keys() - surface_of(first).keys()


def test_a_lost_typescript_name_is_seen(tmp_path):
    source = ROOT / "guest-sdk/typescript/src"
    shutil.copytree(source, edited := tmp_path / "src")
    for file, name in (("llm/index", "rerank"), ("llm/options", "minP"), ("key-value", "getText")):
        path = edited / f"{file}.ts"
        path.write_text(path.read_text().replace(name, "renamed"))
    assert breaks(typescript_names(source), typescript_names(edited)) == [
        "typescript > keyValue.Store > .getText: is gone",
        "typescript > llm.Options > .minP: is gone",
        "typescript > llm.rerank: is gone",
    ]
