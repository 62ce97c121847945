"""A tenant's tokens a minute and requests at once: reserved first, and settled once."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from wasmllm.config.tenants import TenantSettings
from wasmllm.errors import ErrorKind, InferenceError

_BUSY_RETRY_SECONDS = 1.0


@dataclass(eq=False, frozen=True)
class Reservation:
    tokens: int


class Quota:
    """The tokens are a bucket that holds a minute's worth and refills evenly."""

    def __init__(
        self, tenant: str, settings: TenantSettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._tenant = tenant
        self._places = settings.max_concurrent_requests
        self.tokens_per_minute = settings.tokens_per_minute
        self._clock = clock
        self._lock = threading.Lock()
        self._open: set[Reservation] = set()
        self._level = float(self.tokens_per_minute or 0)
        self._filled_at = clock()

    def reserve(self, tokens: int, at_least: int | None = None) -> Reservation:
        """Take a place and `tokens`, or as many as are left if that is `at_least` as many."""
        with self._lock:
            if self._places is not None and len(self._open) >= self._places:
                raise InferenceError(
                    ErrorKind.QUOTA,
                    f"`{self._tenant}` already has {self._places} requests running, which is its "
                    "`max_concurrent_requests`; wait for one to end",
                    _BUSY_RETRY_SECONDS,
                )
            if rate := self.tokens_per_minute:
                self._refill(rate, 0)
                self._require(tokens if at_least is None else at_least, rate)
                tokens = max(0, min(tokens, int(self._level)))
                self._level -= tokens
            reservation = Reservation(tokens)
            self._open.add(reservation)
            return reservation

    def settle(self, reservation: Reservation, used: int) -> None:
        """Free the place and correct the charge. Only the first call for a reservation counts."""
        with self._lock:
            if reservation in self._open:
                self._open.remove(reservation)
                if rate := self.tokens_per_minute:
                    self._refill(rate, reservation.tokens - used)

    def _refill(self, rate: int, refund: int) -> None:
        now = self._clock()
        level = min(rate, self._level + (now - self._filled_at) * rate / 60)
        self._level, self._filled_at = min(rate, level + refund), now

    def _require(self, tokens: int, rate: int) -> None:
        if tokens > rate:
            raise InferenceError(
                ErrorKind.QUOTA,
                f"this request may use {tokens} tokens, and `{self._tenant}` has "
                f"`tokens_per_minute = {rate}`; shorten it or lower max-tokens",
            )
        if tokens and tokens > self._level:
            wait = (tokens - self._level) * 60 / rate
            raise InferenceError(
                ErrorKind.QUOTA,
                f"`{self._tenant}` has used up its `tokens_per_minute = {rate}`; try again in "
                f"{wait:.1f} s",
                wait,
            )
