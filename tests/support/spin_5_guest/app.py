"""An app on spin-sdk 5, which builds a WASI 0.3 component. Each path names a function."""

import asyncio
import json

from componentize_py_async_support import spawn
from componentize_py_types import Err, Ok
from spin_sdk import http, key_value, llm, sqlite, util, variables, wit
from spin_sdk.wit.imports import wasi_clocks_monotonic_clock_0_3_0 as clock
from spin_sdk.wit.imports import wasi_filesystem_preopens_0_3_0 as preopens
from spin_sdk.wit.imports import wasi_filesystem_types_0_3_0 as files
from spin_sdk.wit.imports import wasi_http_client_0_3_0 as client
from spin_sdk.wit.imports import wasi_http_types_0_3_0 as wire

PIECE = 1 << 16


async def remember(label):
    with await key_value.open(label) as store:
        await store.set(f"key {len(await util.collect(await store.get_keys()))}", b"value")
        return sorted(await util.collect(await store.get_keys()))


async def query(statement):
    with await sqlite.Connection.open_default() as database:
        _, *rows = await database.execute(statement, [])
        values = [row.values[0].value for row in await util.collect(rows)]
        return [len(value) if isinstance(value, bytes) else value for value in values]


async def infer(model):
    options = llm.InferencingParams(max_tokens=4, temperature=0)
    return llm.infer_with_options(model, "Once", options).usage.generated_token_count


async def post(urls):
    requests = (http.Request("POST", url, {}, b"sent") for url in urls.split())
    return [each.body.decode() for each in await asyncio.gather(*map(http.send, requests))]


async def race(_):
    order = []

    async def sleep(milliseconds):
        await clock.wait_for(milliseconds * 10**6)
        order.append(milliseconds)

    await asyncio.gather(sleep(1000), sleep(1))
    return order


async def read(path):
    [(root, _)] = preopens.get_directories()
    flags = files.PathFlags(0), path, files.OpenFlags(0), files.DescriptorFlags.READ
    stream, _ = (await root.open_at(*flags)).read_via_stream(1)
    entries = await util.collect(root.read_directory())
    return (await stream.read(PIECE)).decode(), [entry.name for entry in entries]


FUNCTIONS = {each.__name__: each for each in (remember, query, infer, post, race, read)}
FUNCTIONS["variable"] = variables.get


async def upload(body, output):
    size = 0
    while not body.writer_dropped:
        size += len(await body.read(PIECE))
    await output.write_all(b"%d" % size)


async def download(body, output):
    piece = bytes(PIECE)
    for _ in range(int(await body.read(PIECE)) // PIECE):
        await output.write_all(piece)


async def tick(_, output):
    while True:
        await output.write_all(b"tick\n")
        await clock.wait_for(10**7)


STREAMS = {each.__name__: each for each in (upload, download, tick)}


def _no_trailers():
    name = "result_option_{0}_fields_{0}_error_code_future".format("wasi_http_types_0_3_0")
    return getattr(wit, name)(lambda: Ok(None))[1]


def _body(request):
    receipt = wit.result_unit_wasi_http_types_0_3_0_error_code_future(lambda: Ok(None))[1]
    return wire.Request.consume_body(request, receipt)


async def _stream(function, body, output):
    with body, output:
        await function(body, output)


class HttpHandler(http.Handler):
    async def handle(self, request):
        name = request.get_path_with_query().rpartition("/")[2]
        if name == "echo":
            return wire.Response.new(wire.Fields(), *_body(request))[0]
        if name == "proxy":
            request.set_authority(await variables.get("upstream"))
            return await client.send(request)
        if name in STREAMS:
            output, contents = wit.byte_stream()
            spawn(_stream(STREAMS[name], _body(request)[0], output))
            return wire.Response.new(wire.Fields(), contents, _no_trailers())[0]
        return await super().handle(request)

    async def handle_request(self, request):
        if (function := FUNCTIONS.get(request.uri.rpartition("/")[2])) is None:
            return http.Response(200, {}, b"hello")
        try:
            answer = await function(request.body.decode())
        except Err as error:
            answer = type(error.value).__name__
        return http.Response(200, {}, json.dumps(answer).encode())
