"""One TypeScript guest for every test: a new app, with typescript_guest/ added to it."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from tests.support.apps import digest_of, wasmllm
from tests.support.guests import CACHE, ROOT
from wasmllm.apps.scaffold import create_app

SERVE = "http.serve(handle);"
SCRIPTED = 'import { withScripts } from "./scripts.js";\nhttp.serve(withScripts(handle));'


@functools.cache
def typescript_guest():
    """Built by its manifest's own commands, which also check its types and the SDK's."""
    with tempfile.TemporaryDirectory() as scratch:
        create_app(folder := Path(scratch, "my café"), "typescript")
        shutil.rmtree(folder / "static")
        shutil.copytree(ROOT / "tests/support/typescript_guest", folder, dirs_exist_ok=True)
        (folder / "app.ts").write_text((folder / "app.ts").read_text().replace(SERVE, SCRIPTED))
        package = json.loads((folder / "package.json").read_text())
        package["dependencies"] |= {"hono": "5.0.3", "zod": "4.6.7"}
        (folder / "package.json").write_text(json.dumps(package))
        component = CACHE / f"typescript-{digest_of(folder)}.wasm"
        with FileLock(f"{component}.lock"):
            if not component.exists():
                result = wasmllm("build", "-f", folder)
                assert result.returncode == 0, result.stderr
                Path(shutil.move(folder / "app.wasm", f"{component}.partial")).replace(component)
    return component
