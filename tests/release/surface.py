"""The public surface of an installation, as facts, and what a later one breaks of them.

A fact is a path such as `wasmllm > up > --listen > default`, with a value. A later version may add
facts, unless they make something required of a caller who could do without it.
"""

import ast
import json
import math
import os
import re
import socket
from pathlib import Path

from tests.release.typescript import typescript_names
from tests.support.tiny_models import tiny_model

REQUIRED = " > required"
_GREEDY = {"model": "tiny", "max_tokens": 2, "temperature": 0}
_COMPLETION = _GREEDY | {"prompt": "Once"}
_CHAT = _GREEDY | {"messages": [{"role": "user", "content": "Well?"}]}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "wait", "parameters": _NO_ARGUMENTS}}],
    "tool_choice": "required",
    "max_tokens": 100,
}
BODIES = {
    "/v1/completions": _COMPLETION,
    "/v1/chat/completions": _CHAT,
    "/v1/embeddings": {"model": "bert", "input": "Once"},
    "/v1/rerank": {"model": "bert-reranker", "query": "Once", "documents": ["Twice"]},
    "/infer": {"model": "tiny", "prompt": "Once", "options": {"maxTokens": 2}},
    "/embed": {"model": "bert", "input": ["Once"]},
}
"""What to post, so that the fields of the answer are compared too."""
BAD_VARIANTS = {"unknown model": {"model": "nobody"}, "wrong type": {"model": 1}}
VARIANTS = {
    "/v1/completions": {
        "stream": _STREAM,
        "logprobs": {"logprobs": 2},
        "streamed logprobs": _STREAM | {"logprobs": 2},
        "bad option": {"top_p": 2},
        "too long": {"prompt": [100] * 5000},
    },
    "/v1/chat/completions": {
        "stream": _STREAM,
        "logprobs": {"logprobs": True, "top_logprobs": 2},
        "tools": _TOOLS,
        "streamed tools": _STREAM | _TOOLS,
    },
    "/v1/embeddings": {"base64": {"encoding_format": "base64"}},
}
"""Changes to a route's body that give an answer of another shape. Each gets the bad ones too."""
FIXED_FIELDS = (".object", ".error > .type", ".error > .code", ".error > .param")
"""Clients branch on the values of these."""
KEYED_BY_TOKEN = re.compile(r"\.logprobs > \.top_logprobs > \[\]$")
JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
COMPOSED_PATHS = {"/.well-known/spin/health", "/v1/models/tiny"}
"""Routes that the source does not spell out in one string."""
UNDECLARED_KEYS = [
    'llm_compute.type = "local"',
    'llm_compute.models_dir = "."',
    'config_provider = [{ type = "env" }]',
    'log_dir = "logs"',
    "client_tls = []",
    *(f"outbound_{name} = {{}}" for name in ("http", "networking", "mqtt", "mysql", "pg", "redis")),
]
"""Config that is accepted although no table declares it."""
MANIFEST = """
spin_manifest_version = 2
application.name = "app"
trigger.http = [{ route = "/app", static_response = { body = "here" } }]
"""
_TRY_CONFIGS = """
import pathlib, sys, wasmllm
for line in sys.argv[2:]:
    pathlib.Path(sys.argv[1]).write_text(line)
    try:
        wasmllm.LlmPlugin.from_config(sys.argv[1]).close()
        print(line)
    except wasmllm.ConfigError:
        pass
"""


def breaks(old, new):
    """A line for each difference that is more than an addition."""
    found = []
    for path, value in old.items():
        if path not in new:
            if not path.endswith(REQUIRED):
                found.append(f"{path}: is gone")
        elif not _allows(path, value, new[path]):
            found.append(f"{path}: was {value!r}, is {new[path]!r}")
    for path in new.keys() - old.keys():
        if path.endswith(REQUIRED) and path.rsplit(" > ", 2)[0] in old:
            found.append(f"{path}: is new")
    return sorted(found)


def _allows(path, old, new):
    if path.endswith((" > lowest", " > highest")):
        sign = 1 if path.endswith("highest") else -1
        before, now = (math.inf if bound is None else sign * bound for bound in (old, new))
        return now >= before
    return new == old


def surface(installation, scratch):
    facts = json.loads(installation.python(Path(__file__).with_name("introspection.py")))
    host, sdk = installation.packages()
    strings = _strings_in(host)
    for name in filter(re.compile(r"WASMLLM_\w+").fullmatch, strings):
        facts[f"environment > {name}"] = True
    accepted = installation.python("-c", _TRY_CONFIGS, scratch / "line.toml", *UNDECLARED_KEYS)
    facts |= {f"config > {line}": True for line in accepted.splitlines()}
    paths = COMPOSED_PATHS.union(BODIES, filter(re.compile(r"(/[\w.-]+)+").fullmatch, strings))
    facts |= typescript_names(host / "apps/template/wasmllm-sdk/src")
    return facts | _wit(sdk / "wit") | _routes(installation, paths, scratch)


def _strings_in(package):
    """Whole strings, so a name that only a message mentions does not count."""
    nodes = (
        node for file in package.rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))
    )
    return {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}


def _wit(root):
    """Interfaces, worlds and resources may grow. Any other declaration is one fact, whole."""
    facts = {}
    for folder, _, names in os.walk(root, followlinks=True):
        text = "\n".join(Path(folder, n).read_text("utf-8") for n in names if n.endswith(".wit"))
        text = re.sub(r"//.*|/\*[\s\S]*?\*/|@(since|unstable|deprecated)\(.*?\)", "", text)
        if not (package := re.search(r"package (\S+);", text)):
            continue
        path, words = ["wit", package[1]], []
        for word in re.findall(r"->|[\w%@.-]+|\S", re.sub(r",(?=\s*[})])", "", text)):
            if word == "{" and words[0] in ("interface", "world", "resource"):
                path.append(" ".join(words))
                facts[" > ".join(path)] = True
            elif word == "}" and not words:
                path.pop()
            elif word == ";" or (word == "}" and words[0] != "use"):
                for declaration in _declarations(" ".join(words)):
                    facts[" > ".join([*path, declaration])] = True
            else:
                words.append(word)
                continue
            words = []
    return facts


def _declarations(text):
    if used := re.fullmatch(r"(use .*) \{ (.*) \}", text):
        return [f"{used[1]} {name}" for name in used[2].split(" , ")]
    return [text, text + REQUIRED] if text.startswith("export ") else [text]


def _routes(installation, paths, scratch):
    """Asks each server for every string in the source that looks like a path."""
    recipes = {"tiny": "llama", "bert": "bert", "bert-reranker": "bert-reranker"}
    config = scratch / "config.toml"
    config.write_text(
        "".join(
            f"models.{name} = {{ path = {json.dumps(str(tiny_model(recipe)))}, threads = 1 }}\n"
            for name, recipe in recipes.items()
        )
    )
    (scratch / "spin.toml").write_text(MANIFEST)
    facts = {}
    for command, *flags in (["serve"], ["up", "-f", scratch / "spin.toml"]):
        with socket.create_server(("127.0.0.1", 0)) as free:
            admin = f"127.0.0.1:{free.getsockname()[1]}"
        flags += ["--runtime-config-file", config, "--admin-listen", admin]
        with installation.start(command, *flags) as server:
            for site, url in ((command, server.url), (f"{command}'s admin", f"http://{admin}")):
                # The models are used first, so that /status and /metrics have them to report.
                for path in sorted(paths, key=lambda path: (path not in BODIES, path)):
                    for method in ("POST", "GET", "HEAD"):
                        body = BODIES.get(path) if method == "POST" else None
                        response = server.client.request(method, url + path, json=body)
                        if response.status_code not in (404, 405):
                            facts |= _answer(f"route > {site} > {method} {path}", response)
            if command == "serve":
                facts |= _variants(server)
    return facts


def _variants(server):
    facts = {}
    for path, body in BODIES.items():
        for name, changes in (VARIANTS.get(path, {}) | BAD_VARIANTS).items():
            response = server.client.post(server.url + path, json=body | changes)
            facts |= _answer(f"route > serve > POST {path} ({name})", response)
    return facts


def _answer(path, response):
    kind = response.headers.get("content-type", "").partition(";")[0]
    facts = {path: f"{response.status_code} {kind}"}
    if kind == "application/json" and response.content:
        return facts | dict(_shape(path, response.json()))
    if kind == "text/event-stream":
        *events, facts[f"{path} > last event"] = re.findall(r"(?m)^data: (.*)", response.text)
        return facts | dict(_shape(path, list(map(json.loads, events))))
    metrics = re.findall(r"^# TYPE (wasmllm_\w+) (\w+)", response.text, re.MULTILINE)
    return facts | {f"{path} > {name}": kind for name, kind in metrics}


def _shape(path, value):
    """Each type is a fact of its own, since the items of a list may differ."""
    yield f"{path} > {JSON_TYPES[type(value)]}", True
    if isinstance(value, dict):
        for name, member in value.items():
            here = f"{path} > .{'*' if KEYED_BY_TOKEN.search(path) else name}"
            yield here, member if here.endswith(FIXED_FIELDS) else True
            yield from _shape(here, member)
    elif isinstance(value, list):
        for item in value:
            yield from _shape(f"{path} > []", item)
