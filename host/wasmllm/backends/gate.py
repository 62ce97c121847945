"""What every request passes: its checks and its tenant's quota, then on to where its model runs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from wasmllm.backends.checks import check
from wasmllm.calls import Backend, Call
from wasmllm.errors import ErrorKind
from wasmllm.inference import GenerateRequest, ModelStatus, Outcome, Request, Result
from wasmllm.ledger import Charge, Ledger, Ledgers, Reservation

OPEN_ENDED_SHARE = 4
"""Under a token quota, a generation with no max-tokens gets at most this part of a minute's."""

Watcher = Callable[[Request[Any]], Callable[[Call[Any] | Exception], None]]
"""Sees a request first, on the caller's thread, and then its call or its refusal."""


class Gate:
    def __init__(
        self,
        default: Backend,
        by_name: Mapping[str, Backend],
        ledgers: Ledgers,
        *,
        is_local: bool = False,
    ) -> None:
        """`is_local` says that the `default` computes on this machine."""
        self.ledgers = ledgers
        self.watcher: Watcher = lambda request: lambda call: None
        self._default, self._is_local = default, is_local
        self._by_name = by_name
        self._all = [default, *by_name.values()]

    def submit(self, request: Request[Result]) -> Call[Result]:
        watch = self.watcher(request)
        try:
            call = self._start(request)
        except Exception as error:
            watch(error)
            raise
        watch(call)
        return call

    def models(self) -> list[str]:
        return sorted({name for backend in self._all for name in backend.models()})

    def status(self) -> list[ModelStatus]:
        return [status for backend in self._all for status in backend.status()]

    def close(self) -> None:
        for backend in self._all:
            backend.close()

    def _start(self, request: Request[Result]) -> Call[Result]:
        ledger, guess = self.ledgers[request.tenant], check(request)
        request, reservation = _reserve(ledger, request, guess)
        try:
            call = self._by_name.get(request.model, self._default).submit(request)
        except BaseException:
            ledger.settle(reservation, 0)
            raise

        def settle(outcome: Outcome) -> None:
            # Work that was given up on before its prompt was counted may have been done anyway.
            given_up = outcome.finish_reason == "cancelled" or call.error is ErrorKind.TIMED_OUT
            uncounted = guess if given_up and not outcome.usage.prompt_tokens else 0
            ledger.settle(reservation, outcome.usage.total + uncounted)

        call.listen(settle)
        if self._is_local and request.model not in self._by_name:
            computing = Charge(ledger.local_calls, 1)
            call.listen(lambda _: computing.close())
        return call


def _reserve(
    ledger: Ledger, request: Request[Any], prompt: int
) -> tuple[Request[Any], Reservation]:
    if not isinstance(request, GenerateRequest):
        return request, ledger.reserve(prompt)
    options = request.options
    if options.max_tokens is not None or not ledger.tokens_per_minute:
        return request, ledger.reserve(prompt + (options.max_tokens or 0))
    most = max(1, ledger.tokens_per_minute // OPEN_ENDED_SHARE)
    reservation = ledger.reserve(prompt + most, at_least=prompt + 1)
    options = replace(options, max_tokens=reservation.tokens - prompt)
    return replace(request, options=options), reservation
