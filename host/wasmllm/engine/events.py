"""What an engine takes and tells, whichever kind of model it runs."""

from typing import Any, Protocol, TypeVar

from wasmllm.inference import Ending, ModelStatus, Progress, Request
from wasmllm.models.workplace import IN_PLACE, Workplace

Event = tuple[int, Progress | Ending]
"""A request's number, and its news."""


Prepared = TypeVar("Prepared")


class Engine(Protocol[Prepared]):
    """`prepare` may be slow and runs on any thread; all the rest runs on the loop's thread."""

    def prepare(
        self,
        number: int,
        request: Request[Any],
        adapter: str | None = None,
        workplace: Workplace = IN_PLACE,
    ) -> Prepared:
        """Check and tokenise a request, or raise `InferenceError`.

        `adapter` is the version that the runner will hold from `add` until the request ends.
        """

    def add(self, prepared: Prepared) -> list[Event]: ...

    def cancel(self, number: int) -> None:
        """Forget a request, if it has not ended."""

    def acknowledge(self, number: int, tokens: int) -> None:
        """The reader has taken this many more of a generation's tokens."""

    @property
    def has_work(self) -> bool: ...

    def step(self) -> list[Event]: ...

    def work_ahead(self) -> bool:
        """While it has no work: do a little that will speed up the next. False if there is none."""

    @property
    def stats(self) -> ModelStatus:
        """With the fields that an engine knows; the host fills in the rest."""
