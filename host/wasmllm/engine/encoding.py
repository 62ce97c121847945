"""An encoder's engine. Each step packs texts from all callers, in fair order, into one pass."""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wasmllm.config.models import ModelSettings
from wasmllm.engine.events import Event
from wasmllm.engine.fairness import FairShares, StepSizes
from wasmllm.engine.light import TEXT_BYTES, size_of
from wasmllm.errors import ErrorKind, InferenceError, unexpected
from wasmllm.inference import (
    Embeddings,
    EmbedRequest,
    ModelStatus,
    Relevance,
    Request,
    RerankRequest,
    Usage,
)
from wasmllm.models.encoder import EncoderModel
from wasmllm.models.workplace import IN_PLACE, Workplace
from wasmllm.runners.protocol import EncoderInput

log = logging.getLogger(__name__)

DEFAULT_BATCH_SIZE = 256
DEFAULT_BATCH_TOKENS = 1024


@dataclass(eq=False)
class _Job:
    number: int
    tenant: str
    inputs: list[EncoderInput]
    truncated: tuple[int, ...]
    rows: list[NDArray[np.float32]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Text:
    tenant: str
    job: _Job
    input: EncoderInput


class EncoderEngine:
    def __init__(
        self,
        model: EncoderModel,
        settings: ModelSettings,
        weights: Mapping[str, float],
        clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self._model = model
        self._clock = clock
        self._shares = FairShares(weights)
        self._sizes = StepSizes(self._shares)
        self._max_input_tokens = settings.max_input_tokens or model.context_length
        self._max_texts = settings.max_batch_size or DEFAULT_BATCH_SIZE
        self._max_tokens = settings.max_batch_prefill_tokens or DEFAULT_BATCH_TOKENS
        self._jobs: dict[int, _Job] = {}
        self._batch_size = 0

    def prepare(
        self,
        number: int,
        request: Request[Any],
        adapter: str | None = None,
        workplace: Workplace = IN_PLACE,
    ) -> _Job:
        task: Callable[[EncoderModel, Sequence[str]], list[tuple[EncoderInput, bool]]]
        match request:
            case EmbedRequest() if not self._model.reranks:
                task, groups = EncoderModel.prepare, _in_groups((), request.texts)
            case RerankRequest() if self._model.reranks:
                task, groups = _prepare_pairs, _in_groups((request.query,), request.documents)
            case _:
                does = "reranks" if self._model.reranks else "makes embeddings"
                raise InferenceError(
                    ErrorKind.UNSUPPORTED,
                    f"`{request.model}` only {does}; use another model for this call",
                )
        prepared = [each for group in groups for each in workplace.read(task, self._model, group)]
        inputs = [replace(input, adapter=adapter) if adapter else input for input, _ in prepared]
        for index, input in enumerate(inputs):
            if len(input.tokens) > self._max_input_tokens:
                raise InferenceError(
                    ErrorKind.TOO_LONG,
                    f"text {index} has {len(input.tokens)} tokens, and this model takes at most "
                    f"{self._max_input_tokens} (`max_input_tokens`); shorten it",
                )
        truncated = tuple(index for index, (_, cut) in enumerate(prepared) if cut)
        return _Job(number, request.tenant, inputs, truncated)

    def add(self, prepared: _Job) -> list[Event]:
        if not prepared.inputs:
            return [self._result(prepared)]
        self._jobs[prepared.number] = prepared
        return []

    def cancel(self, number: int) -> None:
        self._jobs.pop(number, None)

    def acknowledge(self, number: int, tokens: int) -> None:
        """Results are not streamed, so there is no reader to wait for."""

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def step(self) -> list[Event]:
        began, batch = self._clock(), self._schedule()
        self._batch_size = len(batch)
        events = self._run(batch)
        self._sizes.end_step(self._clock() - began)
        return events

    def work_ahead(self) -> bool:
        return False

    @property
    def stats(self) -> ModelStatus:
        running = sum(bool(job.rows) for job in self._jobs.values())
        return ModelStatus(
            running=running,
            queued=len(self._jobs) - running,
            batch_size=self._batch_size if running else 0,
        )

    def _schedule(self) -> list[_Text]:
        waiting, limited = self._candidates()
        batch: list[_Text] = []
        tokens = 0
        for text in self._shares.in_turn(waiting):
            tokens += len(text.input.tokens)
            if len(batch) == self._max_texts or (batch and tokens > self._max_tokens):
                break
            batch.append(text)
            self._shares.charge(text.tenant, len(text.input.tokens))
        taken = set(map(id, batch))
        self._shares.end_step(limited | {text.tenant for text in waiting if id(text) not in taken})
        return batch

    def _candidates(self) -> tuple[list[_Text], set[str]]:
        """Each tenant's next texts, and the tenants that have more than they may run."""
        queues: dict[str, list[_Text]] = {}
        for job in self._jobs.values():
            queue, done = queues.setdefault(job.tenant, []), len(job.rows)
            inputs = job.inputs[done : done + self._max_texts + 1 - len(queue)]
            queue += (_Text(job.tenant, job, input) for input in inputs)
        ends = {
            tenant: list(accumulate(len(text.input.tokens) for text in queue))
            for tenant, queue in queues.items()
        }
        limits = self._sizes.limits({tenant: ends[tenant][-1] for tenant in queues})
        for tenant, tokens in limits.items():
            del queues[tenant][max(1, bisect_right(ends[tenant], tokens)) :]
        return [text for queue in queues.values() for text in queue], set(limits)

    def _run(self, batch: list[_Text]) -> list[Event]:
        jobs = dict.fromkeys(text.job for text in batch)
        try:
            rows = self._model.forward([text.input for text in batch])
        except Exception as error:
            if len(jobs) > 1:
                # Find the request that caused it, so that the others do not suffer.
                parts = [[text for text in batch if text.job is job] for job in jobs]
                return [event for part in parts for event in self._run(part)]
            self.cancel(batch[0].job.number)
            return [(batch[0].job.number, unexpected(error, log))]
        for text, row in zip(batch, rows, strict=True):
            text.job.rows.append(row)
        finished = [job for job in jobs if len(job.rows) == len(job.inputs)]
        return [self._result(self._jobs.pop(job.number)) for job in finished]

    def _result(self, job: _Job) -> Event:
        usage = Usage(sum(len(input.tokens) for input in job.inputs))
        if self._model.reranks:
            scores = tuple(float(row[0]) for row in job.rows)
            return job.number, Relevance(scores, usage, job.truncated)
        vectors = np.stack(job.rows) if job.rows else np.empty((0, 0), np.float32)
        return job.number, Embeddings(vectors, usage, job.truncated)


def _in_groups(leading: tuple[str, ...], texts: Sequence[str]) -> Iterator[Sequence[str]]:
    """Groups that are light where the texts allow, so that a large batch needs no process."""
    group: list[str] = []
    size, each_adds = 0, sum(map(size_of, leading))
    for text in texts:
        cost = each_adds + size_of(text)
        if group and size + cost > TEXT_BYTES:
            yield (*leading, *group)
            group, size = [], 0
        group.append(text)
        size += cost
    if group:
        yield (*leading, *group)


def _prepare_pairs(model: EncoderModel, texts: Sequence[str]) -> list[tuple[EncoderInput, bool]]:
    return model.prepare_pairs(texts[0], texts[1:])
