"""Each way in which a guest can take a request. All of them answer through one outparam."""

from contextlib import closing, suppress
from dataclasses import dataclass

from wasmllm.http import wagi
from wasmllm.sandbox import RUN, Err, Exit, Guest, Instance, Ok, Record, Trap
from wasmllm.wasi.cli import Invocation
from wasmllm.wasi.http import HANDLE, HANDLE_ASYNC, HANDLE_WHOLE, HttpError, streaming
from wasmllm.wasi.http.bodies import HeldBody
from wasmllm.wasi.http.fields import Entry, Fields, is_among
from wasmllm.wasi.http.messages import (
    IncomingRequest,
    OutgoingResponse,
    RequestHead,
    ResponseOutparam,
)
from wasmllm.wasi.http.pipe import Pipe

_SPIN_METHODS = ("GET", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS")


@dataclass(frozen=True)
class Handling:
    guest: Guest
    head: RequestHead
    upload: Pipe
    outparam: ResponseOutparam
    argv: str | None
    """Set for the `wagi` executor."""

    def run(self, instance: Instance) -> None:
        if self.argv is not None:
            self._run_command(instance, self.argv)
        elif instance.offers(HANDLE[0]):
            request = IncomingRequest(self.guest, self.head, self.upload)
            instance.call(*HANDLE, request, self.outparam)
        elif instance.offers(HANDLE_ASYNC[0]):
            self._call_async(instance)
        else:
            self._call_whole(instance)

    def _call_async(self, instance: Instance) -> None:
        request = streaming.Request.arriving(self.guest, self.head, self.upload)
        answer = instance.call(
            *HANDLE_ASYNC, request, on_return=lambda x: self.outparam.set(x.value)
        )
        if isinstance(answer, Ok):  # It may be another host's, which closing the guest would cut.
            pipe = answer.value.pipe
            self.guest.wait(lambda: pipe.ended or pipe.abandoned)

    def _call_whole(self, instance: Instance) -> None:
        head = self.head
        if head.method not in _SPIN_METHODS:
            self.upload.abandon()
            return self._answer(405, [], b"")
        if (body := self._whole_body()) is None:
            return None
        headers = [(name, value.decode(errors="replace")) for name, value in head.headers]
        request = Record(
            method=head.method.lower(),
            uri=head.path_with_query,
            headers=[("host", head.authority), *headers],
            params=[],
            body=body.data,
        )
        response = instance.call(*HANDLE_WHOLE, request)
        del request, body
        entries = [(name, value.encode()) for name, value in response.headers or ()]
        self.guest.transit.settle()
        with closing(self.guest.charge(len(content := response.body or b""))):
            self._answer(response.status, entries, content)

    def _run_command(self, instance: Instance, argv: str) -> None:
        if (body := self._whole_body()) is None:
            return
        output = wagi.Output(self.guest)
        arguments = wagi.arguments(argv, self.head)
        environment = wagi.environment(self.head, len(body.data))
        self.guest.provide(Invocation(arguments, environment, body, output))
        try:
            if isinstance(instance.call(*RUN), Err):
                raise Exit(1)
        except Exit as stop:
            if stop.code:
                raise
        self._answer(*output.response())

    def _whole_body(self) -> HeldBody | None:
        """None if the client has left."""
        with suppress(HttpError):
            return HeldBody(self.guest, self.upload)
        self.guest.check()
        return None

    def _answer(self, status: int, entries: list[Entry], body: bytes | memoryview) -> None:
        if len(body) > self.guest.limits.response_body_mib << 20:
            raise Trap(f"its response has {len(body)} bytes; raise `limits.response_body_mib`")
        if body or self.head.method != "HEAD":
            entries = [entry for entry in entries if not is_among(entry[0], ["content-length"])]
            entries.append(("content-length", b"%d" % len(body)))
        response = OutgoingResponse.with_status(
            self.guest, Fields.lenient(self.guest, entries), status
        )
        response.pipe = pipe = Pipe(self.guest)
        sent = min(len(body), pipe.room())
        pipe.put(body[:sent])
        self.outparam.set(response)
        while sent < len(body) and not pipe.abandoned:
            self.guest.wait(pipe.room)
            pipe.put(piece := memoryview(body)[sent : sent + pipe.room()])
            sent += len(piece)
        pipe.end()
