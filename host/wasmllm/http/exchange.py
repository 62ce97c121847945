"""One request through one instance: the guest on a thread, the network on the event loop."""

import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import anyio

from wasmllm.apps.host import App
from wasmllm.errors import ComponentError
from wasmllm.http.handlers import Handling
from wasmllm.listening import BodyTooLarge, Client, ClientLeft
from wasmllm.sandbox import Cancelled, Exit, Guest, Instance, LimitExceeded, TimedOut
from wasmllm.wasi.http import HttpError
from wasmllm.wasi.http.messages import OutgoingResponse, RequestHead, ResponseOutparam
from wasmllm.wasi.http.pipe import Pipe

logger = logging.getLogger(__name__)

_YIELD_SECONDS = 0.005


def too_large(limit_mib: int) -> str:
    return f"The request's body is over {limit_mib} MiB (limits.request_body_mib).\n"


class Exchange:
    def __init__(self, guest: Guest, client: Client, head: RequestHead) -> None:
        self._guest = guest
        self._client = client
        self._visit = client.visit
        self._head = head
        self._upload = Pipe(guest)
        self._outparam = ResponseOutparam()
        self._guest_ended = False
        self._refusal: tuple[int, str] | None = None
        """The answer, if the guest is stopped before it gives one."""
        self._complete = threading.Event()

    async def run(self, app: App, component: str) -> None:
        """Returns when the response and the guest have both ended, in either order."""
        self._client.on_leaving(lambda: self._guest.cancel("the client left"))
        try:
            if self._client.has_sent_all:  # A task group would add a tenth to a small request.
                await self._receive_body()
                await self._answer(app, component)
            else:
                async with anyio.create_task_group() as upload:
                    upload.start_soon(self._receive_body)
                    await self._answer(app, component)
                    upload.cancel_scope.cancel()
        except anyio.get_cancelled_exc_class():
            self._guest.cancel("the host is stopping")
            self._visit.outcome = "refused"
            await self._fail(503, "The host is stopping.\n")

    async def _answer(self, app: App, component: str) -> None:
        argv = app.plan.components[component].wagi_argv
        handling = Handling(self._guest, self._head, self._upload, self._outparam, argv)
        work = partial(self._work, handling)
        app.call(component, self._guest, work).add_done_callback(self._ended)
        try:
            with anyio.fail_after(self._guest.remaining()):
                await self._respond()
        except TimeoutError:
            self._visit.outcome = "timed-out"
            await self._fail(504, "The app did not answer in time.\n")
        await self._outparam.changed.until(lambda: self._guest_ended)

    def _work(self, handling: Handling, instance: Instance) -> None:
        handling.run(instance)
        self._guest.end_request()
        if self._guest.is_waiting:
            return
        # Clearing an instance away takes about as long as a small request, and the event loop is
        # often woken on this thread's core. So the response goes first.
        self._complete.wait(_YIELD_SECONDS)

    def _ended(self, call: Future[None]) -> None:
        visit, name = self._visit, self._guest.name
        error = call.exception()
        if isinstance(error, Cancelled):
            logger.debug("%s was stopped: %s", name, error)
        elif not isinstance(error, ComponentError | Exit | None):
            visit.outcome = "failed"
            logger.error("the host failed while it ran %s", name, exc_info=error)
        elif fault := self._fault(error):
            visit.outcome = "timed-out" if isinstance(error, TimedOut) else "failed"
            logger.error("%s failed on %s %s: %s", name, visit.method, visit.route, fault)
        self._guest_ended = True
        self._outparam.changed.notify()

    def _fault(self, error: ComponentError | Exit | None) -> object:
        """What the guest did wrong, if anything."""
        if isinstance(error, ComponentError):
            return error
        if error and error.code:
            return f"it exited with status {error.code}"
        match answer := self._outparam.answer:
            case None:
                return "it returned without setting a response"
            case OutgoingResponse() if answer.status_code() < 200:
                return f"{answer.status_code()} cannot be a final status"
            case OutgoingResponse():
                if answer.pipe is None or not answer.pipe.error or self._is_bodiless(answer):
                    return None
                return f"its response is incomplete ({answer.pipe.error})"
        return f"it answered with the error {str(HttpError(*answer))[:500]}"

    async def _receive_body(self) -> None:
        limit = self._guest.limits.request_body_mib
        try:
            async for chunk in self._client.chunks(limit):
                await self._upload.send(chunk)
            self._upload.end()
        except ClientLeft:
            self._upload.end(HttpError("connection-terminated"))
        except (BodyTooLarge, LimitExceeded) as error:
            self._refusal = 413, too_large(limit) if isinstance(error, BodyTooLarge) else str(error)
            self._visit.outcome = "refused"
            self._guest.cancel("the request's body is too large")

    async def _respond(self) -> None:
        await self._outparam.changed.until(lambda: self._outparam.answer or self._guest_ended)
        response = self._outparam.answer
        if isinstance(response, OutgoingResponse) and response.status_code() >= 200:
            try:
                with suppress(HttpError):
                    await self._relay(response)
            finally:
                response.close()
        if self._complete.is_set():
            return
        if self._visit.outcome == "timed-out":
            raise TimeoutError
        await self._fail(*self._refusal or (500, "The app failed; the host's log says why.\n"))

    async def _relay(self, response: OutgoingResponse) -> None:
        pipe, left = response.pipe, response.fields.content_length()
        # The server dates every response itself.
        headers = [entry for entry in response.fields.on_the_wire() if entry[0].lower() != b"date"]
        if self._is_bodiless(response):
            pipe = None
            if self._visit.method != "HEAD":
                headers = [header for header in headers if header[0] != b"content-length"]
        elif pipe is None and left:
            raise HttpError("HTTP-response-incomplete")
        elif pipe is not None and pipe.error:
            raise HttpError(*pipe.error.code)
        await self._client.begin(response.status_code(), headers)
        last = b""
        if pipe is not None and left != 0:
            async for chunk in pipe:
                # A client hangs up once it has the promised bytes, which must not stop the guest.
                if left is not None and (left := left - len(chunk)) == 0:
                    last = chunk
                    break
                await self._client.write(chunk)
        # The end of the response ends the upload too, which the guest may still mean to read.
        upload = self._upload
        await upload.changed.until(lambda: upload.ended or upload.abandoned or not upload.room())
        await self._client.end(last)
        self._complete.set()

    async def _fail(self, status: int, text: str) -> None:
        if self._complete.is_set():
            return
        self._complete.set()
        if self._visit.status is not None or self._client.has_left:
            self._client.cut()
        else:
            await self._client.say(status, text)

    def _is_bodiless(self, response: OutgoingResponse) -> bool:
        return self._head.method == "HEAD" or response.status_code() in (204, 304)
