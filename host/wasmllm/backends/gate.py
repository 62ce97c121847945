"""What every request passes before any back end: its checks, and its tenant's quota."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from wasmllm.backends import checks
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import (
    Backend,
    Chunk,
    Deadline,
    DetokenizeRequest,
    Embeddings,
    EmbedRequest,
    EvaluateRequest,
    Evaluation,
    FinishReason,
    GenerateRequest,
    Generation,
    ModelStatus,
    Outcome,
    Relevance,
    RerankRequest,
    TokenizeRequest,
    Tokens,
)
from wasmllm.ledger import Ledger, Ledgers, Reservation

BYTES_PER_TOKEN = 4
"""The guess by which a text is reserved for, before a model has counted it."""
OPEN_ENDED_SHARE = 4
"""Under a token quota, a generation with no max-tokens gets at most this part of a minute's."""

Result = TypeVar("Result", Embeddings, Relevance, Evaluation)


class Gate:
    def __init__(self, backend: Backend, ledgers: Ledgers) -> None:
        self._backend = backend
        self._ledgers = ledgers

    def generate(self, request: GenerateRequest) -> Generation:
        prompt = checks.check_generation(request) // BYTES_PER_TOKEN
        prompt = len(request.prompt.ids) if isinstance(request.prompt, Tokens) else prompt
        prompt = max(0, prompt - request.paid_tokens)
        quota, options = self._quota(request.tenant), request.options
        if options.max_tokens is None and quota.tokens_per_minute:
            most = max(1, quota.tokens_per_minute // OPEN_ENDED_SHARE)
            reservation = quota.reserve(prompt + most, at_least=prompt + 1)
            options = replace(options, max_tokens=reservation.tokens - prompt)
            request = replace(request, options=options)
        else:
            reservation = quota.reserve(prompt + (options.max_tokens or 0))
        try:
            return _Charged(self._backend.generate(request), quota, reservation, prompt)
        except BaseException:
            quota.settle(reservation, 0)
            raise

    def embed(self, request: EmbedRequest, deadline: Deadline) -> Embeddings:
        guess = checks.check_texts(request.texts) // BYTES_PER_TOKEN
        return self._charge(request.tenant, guess, lambda: self._backend.embed(request, deadline))

    def rerank(self, request: RerankRequest, deadline: Deadline) -> Relevance:
        guess = checks.check_texts(request.documents, request.query) // BYTES_PER_TOKEN
        return self._charge(request.tenant, guess, lambda: self._backend.rerank(request, deadline))

    def evaluate(self, request: EvaluateRequest, deadline: Deadline) -> Evaluation:
        checks.check_evaluation(request)
        return self._charge(
            request.tenant, request.unpaid_tokens, lambda: self._backend.evaluate(request, deadline)
        )

    def tokenize(self, request: TokenizeRequest, deadline: Deadline) -> tuple[int, ...]:
        checks.check_prompt(request.prompt)
        with self._place(request.tenant):
            return self._backend.tokenize(request, deadline)

    def detokenize(self, request: DetokenizeRequest, deadline: Deadline) -> str:
        checks.check_prompt(Tokens(request.tokens))
        with self._place(request.tenant):
            return self._backend.detokenize(request, deadline)

    def models(self) -> list[str]:
        return self._backend.models()

    def status(self) -> list[ModelStatus]:
        return self._backend.status()

    def close(self) -> None:
        self._backend.close()

    def _quota(self, tenant: str) -> Ledger:
        return self._ledgers[tenant]

    def _charge(self, tenant: str, guess: int, call: Callable[[], Result]) -> Result:
        quota, used = self._quota(tenant), 0
        reservation = quota.reserve(guess)
        try:
            result = call()
            used = result.usage.total
            return result
        except InferenceError as error:
            # Work that the caller gave up on may have been done all the same.
            used = guess if error.kind is ErrorKind.TIMED_OUT else 0
            raise
        finally:
            quota.settle(reservation, used)

    @contextmanager
    def _place(self, tenant: str) -> Iterator[None]:
        quota = self._quota(tenant)
        reservation = quota.reserve(0)
        try:
            yield
        finally:
            quota.settle(reservation, 0)


class _Charged:
    """Settles as soon as the generation is over, so an ended stream holds no place."""

    def __init__(
        self, generation: Generation, quota: Ledger, reservation: Reservation, prompt_guess: int
    ) -> None:
        self._generation = generation
        self._quota = quota
        self._reservation = reservation
        self._prompt_guess = prompt_guess

    def read(self, deadline: Deadline) -> Chunk | None:
        try:
            chunk = self._generation.read(deadline)
        except InferenceError as error:
            if error.kind is not ErrorKind.TIMED_OUT:
                self.close()
            raise
        if chunk is None:
            self.close()
        return chunk

    def close(self) -> Outcome:
        outcome = self._generation.close()
        used = outcome.usage.total
        if outcome.finish_reason is FinishReason.CANCELLED and not outcome.usage.prompt_tokens:
            used += self._prompt_guess
        self._quota.settle(self._reservation, used)
        return outcome
