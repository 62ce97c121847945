"""Work on a schedule: what a `[[trigger.cron]]` of the manifest runs."""

import inspect
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypeVar

from wasmllm_sdk import _waiting
from wasmllm_sdk._bindings import Err
from wasmllm_sdk._bindings.imports import cron_types
from wasmllm_sdk.http import _handler
from wasmllm_sdk.http._messages import HttpError, Request, Response

__all__ = ["handler"]

Job = TypeVar("Job", bound=Callable[[datetime], object])

_EXPORT = "WasmllmSdkBindings"
"""componentize-py looks for a world's own functions under this name, in the app's module."""


def handler(job: Job) -> Job:
    """Make `job` what the component's cron triggers call, with the time at which it was due.

    It may be async, and stays an ordinary function. An exception fails the run.
    """

    class Export:
        def handle_cron_event(self, metadata: cron_types.Metadata) -> None:
            try:
                if inspect.iscoroutine(
                    work := job(datetime.fromtimestamp(metadata.timestamp, UTC))
                ):
                    _waiting.run(work)
            except BaseException as error:
                if not isinstance(error, SystemExit) or error.code:
                    sys.excepthook(type(error), error, error.__traceback__)
                    raise Err(cron_types.Error_Other(type(error).__name__)) from None
            finally:
                sys.stdout.flush()

    module = vars(sys.modules[job.__module__])
    if _EXPORT in module:
        raise TypeError("a component has one `@cron.handler`; give the other job a file of its own")
    module[_EXPORT] = Export
    if "IncomingHandler" not in module:  # The world has both exports. A later handler replaces it.
        _handler._export(_no_routes, module)
    return job


def _no_routes(_: Request) -> Response:
    raise HttpError(404)
