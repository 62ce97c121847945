"""Runs the function in the header `x-script`, so that one build serves every test.

The function gets a `Call`. Unless it takes over the response, its result is sent as a literal.
"""

import encodings.idna
import errno
import gc
import hashlib
import os
import socket
import sys
import time
from urllib.parse import unquote

from componentize_py_types import Err, Ok
from wit_world import exports
from wit_world.imports import (
    generation,
    monotonic_clock,
    outgoing_handler,
    poll,
    preopens,
    random,
    streams,
)
from wit_world.imports import wasi_filesystem_types as filesystem
from wit_world.imports import wasi_http_types as http
from wit_world.imports import wasmllm_llm_types as llm

MODULES = (encodings.idna, errno, gc, hashlib, os, socket, sys, time)
"""A guest can import only what was imported when it was built."""


class Call:
    Err, Ok = Err, Ok
    clock, filesystem, generation, http, llm = monotonic_clock, filesystem, generation, http, llm
    outgoing_handler, poll, preopens, random = outgoing_handler, poll, preopens, random

    def __init__(self, request, outparam):
        self.request, self._outparam = request, outparam

    def take_outparam(self):
        outparam, self._outparam = self._outparam, None
        return outparam

    def begin(self, status=200, headers=()):
        """Send the head; gives the body and its stream."""
        response = http.OutgoingResponse(http.Fields.from_list(list(headers)))
        response.set_status_code(status)
        body = response.body()
        http.ResponseOutparam.set(self.take_outparam(), Ok(response))
        return body, body.write()

    def write(self, stream, data):
        view = memoryview(data)
        while view:
            with stream.subscribe() as writable:
                writable.block()
            size = stream.check_write()
            stream.write(bytes(view[:size]))
            view = view[size:]

    def finish(self, body, stream):
        self.drop(stream)
        http.OutgoingBody.finish(body, None)

    def respond(self, data, status=200, headers=()):
        body, stream = self.begin(status, headers)
        self.write(stream, data)
        self.finish(body, stream)

    def drop(self, resource):
        resource.__exit__(None, None, None)

    def chunks(self, message):
        with message.consume() as body, body.stream() as stream:
            try:
                while True:
                    yield stream.blocking_read(1 << 20)
            except Err as error:
                if not isinstance(error.value, streams.StreamError_Closed):
                    raise Err(http.http_error_code(error.value.value)) from None

    def outgoing(self, authority, path="/", method=None, headers=(), scheme=None):
        request = http.OutgoingRequest(http.Fields.from_list(list(headers)))
        request.set_method(method or http.Method_Get())
        request.set_scheme(scheme or http.Scheme_Http())
        request.set_authority(authority)
        request.set_path_with_query(path)
        return request

    def wait(self, future):
        with future, future.subscribe() as ready:
            ready.block()
            result = future.get().value
        if isinstance(result, Err):
            raise result
        return result.value

    def fetch(self, *arguments, options=None, **keywords):
        request = self.outgoing(*arguments, **keywords)
        with self.wait(outgoing_handler.handle(request, options)) as response:
            return response.status(), b"".join(self.chunks(response))

    def failure(self, function, *arguments, **keywords):
        """The name of the error that a call gives, or None."""
        try:
            function(*arguments, **keywords)
        except Err as error:
            return getattr(error.value, "name", None) or type(error.value).__name__.split("_")[-1]
        except OSError as error:
            return errno.errorcode[error.errno]


class IncomingHandler(exports.IncomingHandler):
    def handle(self, request, response_out):
        call = Call(request, response_out)
        with request.headers() as headers:
            source = b"".join(headers.get("x-script"))
        scope = {"call": call, "result": "hello"}
        exec(unquote(source.decode()), scope)
        if call._outparam:
            call.respond(repr(scope["result"]).encode())
