import codecs
import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.apps import write_manifest
from wasmllm.config import manifest as manifests
from wasmllm.config.manifest import load_manifest
from wasmllm.errors import ConfigError

VERSION_1 = """\
spin_version = "1"
name = "café"
authors = []
trigger = { type = "http", base = "/shop" }

[variables]
token = { required = true, secret = true }

[[component]]
id = "api"
source = "api.wasm"
files = ["a/*", { source = "../b", destination = "/b" }]
allowed_http_hosts = ["example.test"]
ai_models = ["llama2-chat"]
key_value_stores = ["default"]
config = { key = "{{ token }}" }
trigger = { route = "/api/...", executor = { type = "spin" } }
build = { command = "make", workdir = "api" }
"""
VERSION_2 = """\
spin_manifest_version = 2

[application]
name = "café"
trigger.http.base = "/shop"

[variables]
token = { required = true, secret = true }

[[trigger.http]]
route = "/api/..."
component = "api"

[component.api]
source = "api.wasm"
files = ["a/*", { source = "../b", destination = "/b" }]
allowed_http_hosts = ["example.test"]
ai_models = ["llama2-chat"]
key_value_stores = ["default"]
variables = { key = "{{ token }}" }
build = { command = "make", workdir = "api" }
"""


def load(tmp_path, content):
    (tmp_path / "spin.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_manifest(tmp_path)


def test_both_versions_give_the_same_app(tmp_path):
    old, new = load(tmp_path, VERSION_1), load(tmp_path, VERSION_2)
    assert old == new
    assert (new.name, new.base, new.routes) == ("café", "/shop", [("/api/...", "api")])
    assert new.components["api"].variables == {"key": "{{ token }}"}
    assert not new.notices


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + VERSION_2.replace("\n", "\r\n").encode(),
        VERSION_2.encode("utf-16"),
        VERSION_2.replace("version = 2", 'version = "2"').encode(),
    ],
    ids=["windows", "powershell", "quoted-version"],
)
def test_files_as_people_save_them(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, VERSION_2)


def test_a_name_may_hold_any_visible_text(tmp_path):
    name = "Sona\u00a0\U0001f469\u200d\U0001f527"
    assert load(tmp_path, VERSION_2.replace("café", name)).name == name


def test_inline_components_and_static_responses(tmp_path):
    more = """
    [[trigger.http]]
    route = "/inline"
    component = { source = "inline.wasm" }
    [[trigger.http]]
    route = "/gone"
    static_response = { status_code = 410, body = "gone" }
    """
    manifest = load(tmp_path, VERSION_2 + more)
    routes = dict(manifest.routes)
    assert manifest.served[routes["/inline"]].source == "inline.wasm"
    assert (routes["/gone"].status_code, routes["/gone"].body) == (410, "gone")


@pytest.mark.parametrize(
    ("component", "top", "key"),
    [
        ('dependencies = { "a:b" = "1" }', "", "component.main.dependencies"),
        ('profile.debug.source = "d.wasm"', "", "component.main.profile"),
        ('targets = ["spin-up:3.2"]', "", "component.main.targets"),
        ("tool.other.key = 1", "", "component.main.tool"),
        ("", 'application.targets = ["spin-up:3.2"]', "application.targets"),
        ("", 'application.trigger.redis.address = "x"', "application.trigger.redis"),
        ('[[trigger.redis]]\nchannel = "c"\ncomponent = "main"', "", "trigger.redis"),
        ("[[trigger.http]]\nroute.private = true\nstatic_response = {}", "", "trigger.http[1]"),
    ],
)
def test_a_key_that_is_not_honoured_is_reported(tmp_path, component, top, key):
    [notice] = load_manifest(write_manifest(tmp_path / "spin.toml", component, top=top)).notices
    assert notice.startswith(f"`{key}` is not honoured: ")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ai_models", "ai_model", "unknown key `component.api.ai_model`; did you mean `ai_models`"),
        ('["llama2-chat"]', '"llama2-chat"', "`component.api.ai_models` must be a list"),
        ('route = "/api/..."', "route.private = false", "has `private = false`"),
        ("route =", "rout =", "`trigger.http[0].rout`; did you mean `route`"),
        ('component = "api"', 'component = "apy"', "`apy`, which is not defined; did you mean"),
        ('component = "api"', "", "needs either a `component` or a `static_response`"),
        ('component = "api"', 'static_response.headers.a = "b\\nc: d"', "malformed header"),
        ("route =", 'dependencies.middleware = [{ path = "a" }]\nroute =', "not served"),
        ("[[trigger.http]]", "[[trigger.redis]]", "no public HTTP route"),
        ("spin_manifest", "```toml\nspin_manifest", "line 1 is a Markdown fence; remove it"),
        ("version = 2", "version\u00a0= 2", "line 1, column 22 has a no-break space (U+00A0)"),
        ("version = 2", "version = 2\u202f", "has a narrow no-break space"),
        ("ai_models", "\u00a0\u00a0ai_models", "column 1 has a no-break space"),
        ("ai_models", "ai_\u200bmodels", "zero width space (U+200B); it is invisible"),
        ('"api.wasm"', "\u201capi.wasm\u201d", "use straight quotes"),
        ('"api.wasm"', 'oops "a\u00a0b"', "Invalid value"),
        ("version = 2", "version = 3", "version 1 or 2"),
        ("secret = true", 'default = "x"', "`required` and has a `default`"),
        ("token = {", "Token = {", "lower case"),
        ('"café"', '"a\\u001bb"', "control character"),
        ('"api.wasm"', '"a\\u0000b"', "NUL"),
        ('"api.wasm"', '{ package = "a:b", version = "1" }', "in a registry"),
        ('"api.wasm"', '{ url = "https://example.test/a.wasm" }', "needs a `digest`"),
        ('"api.wasm"', '{ url = "file:///a.wasm", digest = "" }', "begins with https://"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=f"spin.toml.*{re.escape(message)}"):
        load(tmp_path, VERSION_2.replace(old, new))


def test_version_1_refuses_a_repeated_id(tmp_path):
    with pytest.raises(ConfigError, match="same `id`"):
        load(tmp_path, VERSION_1 + "[[component]]" + VERSION_1.partition("[[component]]")[2])


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


VALUES = st.recursive(
    st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)


@given(st.sampled_from([VERSION_1, VERSION_2]), st.data(), VALUES)
def test_any_value_in_any_place_loads_or_is_explained(tmp_path_factory, text, data, value):
    written = tomllib.loads(text)
    table, key = data.draw(st.sampled_from(list(places(written))))
    table[key] = value
    (path := tmp_path_factory.getbasetemp() / "mutated.toml").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifests, "read_toml", lambda _: written)
        try:
            outcome = load_manifest(path).routes
        except ConfigError as error:
            outcome = str(path) in str(error)
    assert outcome


def test_a_cron_trigger_serves_its_component_and_gives_it_no_route(tmp_path):
    job = "[[trigger.cron]]\ncron_expression = '@daily'\n"
    inline = f"{job}component = {{ source = 'a.wasm', tool.wasmllm.timeout_seconds = 5 }}\n"
    manifest = load(tmp_path, VERSION_2 + inline)
    assert list(manifest.served) == ["api", "cron-trigger1-component"]
    assert (manifest.triggered, manifest.notices) == (["api"], [])
    assert manifest.timeouts == {"cron-trigger1-component": 5}
    for tables, message in [
        (f"{job}component = 'apy'", "did you mean `api`"),
        (inline.replace("@daily", "daily"), r"trigger.cron\[0\].cron_expression`: 'daily' is not"),
        (inline.replace("timeout_seconds", "timeout"), "did you mean `timeout_seconds`"),
        (inline * 65, "over 64 cron triggers"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load(tmp_path, VERSION_2 + tables)
