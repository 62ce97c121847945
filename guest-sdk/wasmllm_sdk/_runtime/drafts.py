"""The base of drafts: a component with all of an app but its own files, which each request imports.

`wasmllm.building.drafts` is the host's side.
"""

import importlib
import os
import sys
import traceback
from functools import partial
from typing import Any

from wasmllm_sdk._bindings import Err
from wasmllm_sdk._runtime.files import APP, DRAFT, File, Files

_TRIAL = "WASMLLM_DRAFT_TRIAL"
"""If this is set, a request only imports the app, and answers with the error or with none."""


class Base:
    def __init__(self, files: Files) -> None:
        import encodings.cp437  # noqa: F401 - zipfile's, for names
        import zipfile

        from wasmllm_sdk._bindings.imports import http_types

        self._files, self._zipfile, self._types = files, zipfile, http_types
        self._handler: Any = None

    def IncomingHandler(self) -> "Base":
        """componentize-py makes the export by calling this."""
        return self

    WasmllmSdkBindings = IncomingHandler

    def handle_cron_event(self, metadata: object) -> None:
        self._import().WasmllmSdkBindings().handle_cron_event(metadata)

    def handle(self, request: object, outparam: Any) -> None:
        is_trial, failure = _TRIAL in os.environ, None
        try:
            self._handler = self._handler or self._import().IncomingHandler()
        except BaseException:
            failure = traceback.format_exc().encode(errors="replace").decode()
        else:
            if not is_trial:
                self._handler.handle(request, outparam)
                return
        self._types.ResponseOutparam.set(
            outparam, Err(self._types.ErrorCode_InternalError(failure))
        )

    def _import(self) -> Any:
        """As in a build: with the whole folder and no environment. Then only its source stays."""
        archive = self._zipfile.ZipFile(DRAFT)
        members = {f"{APP}/{member.filename}": member for member in archive.infolist()}
        for path, member in members.items():
            self._files.add(path, File(member.file_size, partial(archive.read, member)))
        sys.path_importer_cache.pop(APP, None)
        environment = dict(os.environ)
        os.environ.clear()
        self._files.importing = True
        try:
            return importlib.import_module(archive.comment.decode())
        finally:
            self._files.importing = False
            os.environ.update(environment)
            for path in members:
                if not path.endswith(".py"):
                    self._files.remove(path)
