"""Manifests, and the guest of app_guest/: the SDK beside every other version of its interfaces."""

import functools
import hashlib
import json
import subprocess
import sys
from importlib.metadata import version

from filelock import FileLock

from tests.support.guests import CACHE, ROOT, is_source
from wasmllm.building import sdk_directory

SOURCE = ROOT / "tests/support/app_guest"
NAMES = {
    "fermyon:spin/key-value@2.0.0": "key_value_2",
    "fermyon:spin/sqlite@2.0.0": "sqlite_2",
    "fermyon:spin/key-value": "key_value_1",
    "fermyon:spin/sqlite": "sqlite_1",
    "fermyon:spin/config": "config",
    "fermyon:spin/http": "spin_http",
    "fermyon:spin/http-types": "spin_http_types",
    "wasi:config/store@0.2.0-draft-2024-09-27": "wasi_config",
}
STATE = 'key_value_stores = ["default"]\nsqlite_databases = ["default"]\n'


def digest_of(*folders):
    digest = hashlib.sha256()
    for file in sorted(file for folder in folders for file in folder.rglob("*")):
        if is_source(file):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def app_guest():
    digest = digest_of(SOURCE, sdk_directory(), ROOT / "wit")
    component = CACHE / f"app-guest-{version('componentize-py')}-{digest}.wasm"
    with FileLock(f"{component}.lock"):
        if not component.exists():
            partial = component.with_suffix(".partial")
            command = [sys.executable, "-c", "import componentize_py; componentize_py.script()"]
            command += ["-d", SOURCE / "world.wit", "-w", "test:apps/other-versions"]
            command += [f"--import-interface-name={key}={name}" for key, name in NAMES.items()]
            command += ["componentize", "--module-worlds=wasmllm_sdk=http", "-o", partial]
            command += ["-p", SOURCE, "-p", sdk_directory().parent, "app"]
            subprocess.run(command, check=True, env={"VIRTUAL_ENV": str(SOURCE), "PATH": ""})
            partial.replace(component)
    return component


def write_manifest(path, component="", *, name="app", route="/...", top="", source=None):
    """`component` adds lines to its table, and `top` to the file. The default source is empty."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if source is None:
        (source := path.parent / "app.wasm").touch()
    source = source if isinstance(source, str) else json.dumps(str(source))
    path.write_text(
        f'spin_manifest_version = 2\napplication.name = "{name}"\n{top}\n'
        f'[[trigger.http]]\nroute = "{route}"\ncomponent = "main"\n'
        f"[component.main]\nsource = {source}\n{component}\n",
        "utf-8",
    )
    return path


def wasmllm(*arguments, **options):
    command = [sys.executable, "-m", "wasmllm", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result
