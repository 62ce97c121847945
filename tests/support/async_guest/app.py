"""Runs the Python in the header `x-script` on WASI 0.3 and Spin's async interfaces.

It may `await`, and sees this module's names. Its `result` is the response, or is sent as a literal.
"""

import ast
import asyncio
from urllib.parse import unquote

from componentize_py_async_support import spawn
from componentize_py_types import Err, Ok
from wit_world import byte_stream, exports
from wit_world.imports import client, environment, preopens, stderr, stdin, stdout, system_clock
from wit_world.imports import spin_key_value_key_value as key_value
from wit_world.imports import spin_sqlite_sqlite as sqlite
from wit_world.imports import spin_variables_variables as variables
from wit_world.imports import wasi_clocks_monotonic_clock_0_3_0 as clock
from wit_world.imports import wasi_filesystem_types_0_2_6 as flags
from wit_world.imports import wasi_http_types_0_2_6 as cases
from wit_world.imports import wasi_http_types_0_3_0 as http
from wit_world.imports import wasi_random_insecure_0_2_6 as insecure_2
from wit_world.imports import wasi_random_insecure_0_3_0 as insecure
from wit_world.imports import wasi_random_insecure_seed_0_2_6 as seed_2
from wit_world.imports import wasi_random_insecure_seed_0_3_0 as seed

MODULES = (asyncio, environment, stderr, stdin, stdout, key_value, sqlite, variables, clock)
MORE = (insecure_2, insecure, seed_2, seed, system_clock)


def ending(value=None):
    """A body's trailers or its error, which are written when the script next waits."""
    make = http.result_option_fields_wasi_http_types_0_2_6_error_code_future
    writer, reader = make(lambda: Ok(None))
    spawn(writer.write(value or Ok(None)))
    return reader


def consume(message):
    """Its body and its ending."""
    _, receipt = http.result_unit_wasi_http_types_0_2_6_error_code_future(lambda: Ok(None))
    return type(message).consume_body(message, receipt)


def streamed(pieces):
    writer, reader = byte_stream()

    async def write():
        with writer:
            for piece in pieces:
                await writer.write_all(piece)
                if writer.reader_dropped:
                    return

    spawn(write())
    return reader


def response(body, trailers=None):
    return http.Response.new(http.Fields(), body, trailers or ending())[0]


async def send(path, body=None):
    """To the server in the variable `upstream`."""
    request, _ = http.Request.new(http.Fields(), body, ending(), None)
    request.set_method(cases.Method_Post() if body else cases.Method_Get())
    request.set_scheme(cases.Scheme_Http())
    request.set_authority((await variables.get("upstream")).removeprefix("http://"))
    request.set_path_with_query(path)
    return await client.send(request)


async def drain(stream, outcome):
    """Reads to the end, and raises what went wrong."""
    with stream:
        while not stream.writer_dropped:
            await stream.read(1 << 16)
    if isinstance(result := await outcome.read(), Err):
        raise result


async def open_file(path):
    [(root, _)] = preopens.get_directories()
    with root:
        how = flags.PathFlags(0), path, flags.OpenFlags(0), flags.DescriptorFlags.READ
        return await root.open_at(*how)


class Handler(exports.Handler):
    async def handle(self, request):
        with request.get_headers() as headers:
            source = unquote(b"".join(headers.get("x-script")).decode())
        scope = globals() | {"request": request, "result": "hello"}
        code = compile(source, "script", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if running := eval(code, scope):
            await running
        if isinstance(result := scope["result"], http.Response):
            return result
        return response(streamed([repr(result).encode()]))
