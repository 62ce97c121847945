from contextlib import closing

import pytest

from tests.support.apps import STATE, write_manifest
from tests.support.wat import SILENT, write_component
from wasmllm.apps.deployment import Deployment, Settings
from wasmllm.apps.host import Host
from wasmllm.config.manifest import load_manifest
from wasmllm.config.runtime import load_runtime_config
from wasmllm.errors import ConfigError
from wasmllm.ledger import Ledgers


def app(path, name, grants='sqlite_databases = ["default"]', **options):
    manifest = write_manifest(path, grants, name=name, **options)
    write_component(path.parent / "app.wasm", SILENT)
    return load_manifest(manifest)


def config(folder, text="", **options):
    (folder / "config.toml").write_text(text)
    return load_runtime_config(folder / "config.toml", **options)


def files(runtime, *apps):
    with (
        closing(Host(runtime.tables.limits, None, Ledgers(runtime))) as host,
        host.open(Deployment(apps, runtime, Settings())) as opened,
    ):
        return {app.name: path for app in opened for path in app.context.state_files.values()}


def test_each_app_has_spins_file_beside_its_manifest(tmp_path):
    apps = [app(tmp_path / name / "spin.toml", name) for name in "ab"]
    assert files(config(tmp_path), *apps) == {n: tmp_path / n / ".spin/sqlite_db.db" for n in "ab"}


def test_apps_in_one_folder_keep_their_own_files_however_they_are_started(tmp_path):
    main, other = app(tmp_path / "spin.toml", "main"), app(tmp_path / "other.toml", "../main")
    runtime = config(tmp_path)
    first = files(runtime, other, main)
    assert first["main"] == tmp_path / ".spin/sqlite_db.db"
    assert first["../main"].parent.parent == tmp_path / ".spin/apps"
    assert files(runtime, main, other) == files(runtime, other) | files(runtime, main) == first


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    "text", ['state_dir = "s"', 'sqlite_database.default={type="spin",path="x"}']
)
def test_a_shared_place_is_shared_out(tmp_path, text, together):
    a, b = (app(tmp_path / name / "spin.toml", name) for name in "ab")
    runtime = config(tmp_path, text)
    first = files(runtime, a, b) if together else files(runtime, a) | files(runtime, b)
    assert first["a"] != first["b"]
    assert files(runtime, b, a) == files(runtime, b) | files(runtime, a) == first


def test_an_app_keeps_its_file_when_it_is_renamed_or_moved(tmp_path):
    runtime = config(tmp_path, state_dir=tmp_path / "state")
    steps = [("a/spin.toml", "one"), ("a/spin.toml", "two"), ("b/spin.toml", "two")]
    used = {files(runtime, app(tmp_path / path, name))[name] for path, name in steps}
    assert used == {tmp_path / "state/sqlite_db.db"}


@pytest.mark.parametrize("text", ['state_dir = ""', 'sqlite_database.default.type = "spin"'])
def test_state_without_a_place_ends_with_the_host(tmp_path, text):
    assert not files(config(tmp_path, text), app(tmp_path / "spin.toml", "a"))["a"].exists()
    assert not (tmp_path / ".spin").exists()


def test_refusals(tmp_path):
    named = app(tmp_path / "spin.toml", "a", 'key_value_stores = ["cache"]')
    with pytest.raises(ConfigError, match=r"add `\[key_value_store.cache\]`"):
        files(config(tmp_path), named)
    with pytest.raises(ConfigError, match="`redis`, which is not served"):
        files(config(tmp_path, 'key_value_store.cache = { type = "redis", url = "x" }'), named)
    (tmp_path / ".spin").mkdir()
    (tmp_path / ".spin/sqlite_db.db").write_text("not a database " * 100)
    with pytest.raises(ConfigError, match=r"sqlite_db\.db: file is not a database"):
        files(config(tmp_path), app(tmp_path / "spin.toml", "a"))


def test_mounting_a_whole_folder_takes_no_state_or_secret_along(tmp_path):
    named = 'sqlite_database.default = { type = "spin", path = "data/own.db" }'
    runtime = config(tmp_path, named, state_dir=tmp_path / "state")
    owners = [app(tmp_path / f"{name}.toml", name, STATE) for name in "ab"]
    files(runtime, owners[0]), files(runtime, *owners), files(config(tmp_path), *owners)
    (tmp_path / ".env").touch()
    reader = app(tmp_path / "spin.toml", "reader", 'files = ["**/*"]')
    [plan] = Deployment([reader], runtime, Settings()).apps
    mounted = {file.path for file in plan.components["main"].grants.files.entries.values()}
    assert mounted == {"/a.toml", "/b.toml", "/spin.toml", "/app.wasm"}
