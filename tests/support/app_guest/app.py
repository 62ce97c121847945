"""An app on the SDK that runs the function in the header `x-script`, so one build serves all."""

import os
import sys
from types import SimpleNamespace
from urllib.parse import unquote

from wit_world.imports import (
    config,
    key_value_1,
    key_value_2,
    spin_http,
    spin_http_types,
    sqlite_1,
    sqlite_2,
    wasi_config,
)

from wasmllm_sdk import collection, http, key_value, llm, sqlite, variables
from wasmllm_sdk._bindings import Err
from wasmllm_sdk._bindings.imports import (
    keyvalue_atomics,
    keyvalue_batch,
    keyvalue_store,
    llm_polling,
)

RAW = (
    keyvalue_batch,
    config,
    key_value_1,
    key_value_2,
    spin_http,
    spin_http_types,
    sqlite_1,
    sqlite_2,
)
MODULES = (*RAW, wasi_config, keyvalue_atomics, keyvalue_store, http, key_value, llm, sqlite)
MORE = (collection, llm_polling, variables, os, sys)


def failure(function, *arguments, **keywords):
    """The case of a binding's error, or the type and text of an exception."""
    try:
        function(*arguments, **keywords)
    except Err as error:
        return getattr(error.value, "name", None) or type(error.value).__name__.split("_")[-1]
    except Exception as error:
        return f"{type(error).__name__}: {error}"


@http.handler
def handle(request):
    modules = {module.__name__.split(".")[-1]: module for module in (*MODULES, *MORE)}
    scope = {"call": SimpleNamespace(request=request, failure=failure, Err=Err, **modules)}
    exec(unquote(request.headers["x-script"]), scope)
    result = scope["result"]
    return result if isinstance(result, http.Response) else http.Response(repr(result))
