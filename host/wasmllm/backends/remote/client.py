"""Posting to a server: its token, time-outs and retries, and errors that are safe to show."""

import contextlib
import logging
import os
import random
import ssl
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import anyio
import httpx
import msgspec

from wasmllm.backends.relay import Report
from wasmllm.backends.remote.replies import Fault, Reply, refusal
from wasmllm.config import secrets
from wasmllm.config.compute import RemoteServer
from wasmllm.connecting import HandshakeGuard
from wasmllm.errors import ConfigError, ErrorKind, InferenceError
from wasmllm.inference import Ending, Progress

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10.0
FIRST_BACKOFF_SECONDS = 0.25
MAX_WAIT_SECONDS = 20.0
"""A longer Retry-After goes to the caller, who knows better whether it is worth the wait."""
_ERROR_PAGE_MIB = 1
_QUOTED_CHARACTERS = 400
_IDLE_CONNECTIONS = 64


@dataclass(frozen=True)
class Post:
    path: str
    body: object
    read: Callable[[Reply, Report], Awaitable[Ending]]
    amend: Callable[[Any, Fault], object | None] = lambda body, fault: None
    """A lesser body that the server may take in place of one that it refused, if there is any."""


class Client:
    def __init__(self, server: RemoteServer) -> None:
        self._server = server
        try:
            self._url = httpx.URL(server.url)
        except (httpx.InvalidURL, UnicodeError):
            raise ConfigError("a remote server's `url` is not a valid address; mend it") from None
        token, key = server.auth_token or "", "auth_token"
        if server.auth_token_env is not None:
            key = "auth_token_env"
            token = secrets.from_environment(server.auth_token_env, key)
        self._token = secrets.checked(token, key)
        # Uncompressed, so that the limit on a reply is also a limit on memory.
        self._headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if self._token:
            # Servers of either protocol are known to compare this word exactly.
            scheme = "Bearer" if server.api_type == "open_ai" else "bearer"
            self._headers["authorization"] = f"{scheme} {self._token}"

    async def send(
        self, post: Post, model: str, headers: Mapping[str, str], report: Report
    ) -> Ending:
        body, attempt, has_spoken = post.body, 0, False

        async def pass_on(progress: Progress) -> None:
            nonlocal has_spoken
            has_spoken |= progress.chunk is not None
            await report(progress)

        while True:
            try:
                return await self._attempt(post, msgspec.json.encode(body), headers, pass_on)
            except Fault as fault:
                if not has_spoken and (amended := post.amend(body, fault)):
                    body = amended
                    continue
                backoff = FIRST_BACKOFF_SECONDS * 2**attempt * random.uniform(1, 1.5)
                wait = fault.retry_after or min(backoff, MAX_WAIT_SECONDS)
                may_retry = fault.passing and not has_spoken and wait <= MAX_WAIT_SECONDS
                if not may_retry or attempt == self._server.max_retries:
                    return self._error(fault, model)
                log.debug("%s %s; trying again in %.1f s", self._server.address, fault.deed, wait)
            await anyio.sleep(wait)
            attempt += 1

    async def close(self) -> None:
        if "_http" in vars(self):
            await self._http.aclose()

    @cached_property
    def _http(self) -> httpx.AsyncClient:
        """Made on first use, since loading certificates is slow. It follows no redirect."""
        patience = self._server.timeout_seconds
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=_IDLE_CONNECTIONS)
        # A transport of our own passes by the environment's proxy, which cannot reach loopback.
        is_near = self._url.host in ("localhost", "127.0.0.1", "::1")
        return httpx.AsyncClient(
            timeout=httpx.Timeout(patience, connect=min(patience, CONNECT_SECONDS)),
            limits=limits,
            transport=httpx.AsyncHTTPTransport(limits=limits) if is_near else None,
        )

    async def _attempt(
        self, post: Post, content: bytes, headers: Mapping[str, str], report: Report
    ) -> Ending:
        url, headers = self._locate(post.path), {**headers, **self._headers}
        try:
            async with self._http.stream(
                "POST",
                url,
                content=content,
                headers=headers,
                extensions={"trace": HandshakeGuard()},
            ) as response:
                kind = response.headers.get("content-type", "")
                if response.is_success:
                    reply = Reply(response.aiter_raw(), kind, self._server.max_reply_mib)
                    return await post.read(reply, report)
                page = b""
                with contextlib.suppress(Fault, httpx.TransportError):
                    page = await Reply(response.aiter_raw(), kind, _ERROR_PAGE_MIB).body()
                raise refusal(response.status_code, response.headers, page)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            remedy = "check `url`, and that the server is running"
            raise Fault(f"cannot be reached ({_cause(error)})", remedy, passing=True) from None
        except httpx.TimeoutException:
            raise Fault(
                f"sent nothing for {self._server.timeout_seconds:g} s",
                "try again, or raise `timeout_seconds`",
                ErrorKind.TIMED_OUT,
            ) from None
        except httpx.TransportError:
            raise Fault("broke off its answer", "try again", passing=True) from None

    def _locate(self, path: str) -> httpx.URL:
        """A URL may end in the `/v1` that OpenAI's own clients want there."""
        prefix = self._url.path.rstrip("/")
        if path.startswith("/v1/"):
            prefix = prefix.removesuffix("/v1")
        return self._url.copy_with(path=prefix + path)

    def _error(self, fault: Fault, model: str) -> InferenceError:
        """The caller is not told the address, nor the log the quote, which may repeat a prompt."""
        level = logging.WARNING if fault.kind is ErrorKind.RUNTIME else logging.DEBUG
        log.log(level, "%s %s; %s", self._server.address, fault.deed, fault.remedy)
        quote = fault.quote
        for secret in filter(None, (self._token, self._url.query.decode())):
            quote = quote.replace(secret, "[hidden]")
        quote = f': "{quote[:_QUOTED_CHARACTERS]}"' if quote else ""
        message = f"the server of `{model[:100]}` {fault.deed}{quote}; {fault.remedy}"
        return InferenceError(fault.kind, message, fault.retry_after)


def _cause(error: BaseException) -> str:
    """In the system's words, which hold no address."""
    if isinstance(error, httpx.ConnectTimeout):
        return "timed out"
    while below := error.__cause__ or error.__context__:
        if isinstance(error, OSError) and error.errno:
            break
        error = below
    if isinstance(error, ssl.SSLError):
        return f"TLS: {error.reason}"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else "its name does not resolve"
    return "no connection"
