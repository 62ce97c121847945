"""A generator's engine. Each step schedules, runs the model once, and samples."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from wasmllm.engine.events import EngineStats, Event, Progress, Work
from wasmllm.engine.fairness import FairShares
from wasmllm.engine.intake import Intake
from wasmllm.engine.jobs import GenerateJob, Job
from wasmllm.engine.limits import GeneratorLimits
from wasmllm.engine.pages import PagePool
from wasmllm.engine.sampling import Logits
from wasmllm.engine.scheduler import Scheduler
from wasmllm.engine.speculation import MAX_DRAFT
from wasmllm.errors import ErrorKind, InferenceError, unexpected
from wasmllm.inference import EvaluateRequest, FinishReason, GenerateRequest, Outcome
from wasmllm.models.generator import GeneratorModel
from wasmllm.runners.protocol import Step

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Turn:
    job: Job
    step: Step
    draft: list[int]


class GeneratorEngine:
    def __init__(
        self,
        model: GeneratorModel,
        limits: GeneratorLimits,
        weights: Mapping[str, float],
        *,
        speculate: bool,
    ) -> None:
        self._runner = model.runner
        self._runner.reserve(limits.kv_pages)
        self._intake = Intake(model, limits, speculate)
        self._pool = PagePool(limits.kv_pages, self._runner.copy_page)
        self._scheduler: Scheduler[Job] = Scheduler(
            self._pool,
            FairShares(weights),
            max_batch_size=limits.max_batch_size,
            max_prefill_tokens=limits.max_batch_prefill_tokens,
            on_release=lambda job: self._runner.release(id(job)),
        )
        self._requests: dict[int, list[Job]] = {}
        self._batch_size = 0

    def prepare(self, number: int, request: Work) -> list[Job]:
        match request:
            case GenerateRequest():
                return [self._intake.generation(number, request)]
            case EvaluateRequest():
                return self._intake.queries(number, request)
        raise InferenceError(
            ErrorKind.UNSUPPORTED,
            f"`{request.model}` generates text; embeddings and reranking need an encoder model",
        )

    def add(self, prepared: list[Job]) -> list[Event]:
        first = prepared[0]
        if isinstance(first, GenerateJob) and not first.output.max_tokens:
            return [(first.number, Outcome(FinishReason.LENGTH, first.usage))]
        self._requests[first.number] = list(prepared)
        for job in prepared:
            self._scheduler.add(job)
        if isinstance(first, GenerateJob):
            return [(first.number, Progress(None, first.usage))]
        return []

    def cancel(self, number: int) -> None:
        for job in self._requests.pop(number, ()):
            self._scheduler.remove(job)

    def acknowledge(self, number: int, tokens: int) -> None:
        for job in self._requests.get(number, ()):
            job.acknowledge(tokens)

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    def step(self) -> list[Event]:
        batch = self._scheduler.schedule()
        self._batch_size = len(batch)
        # Drafts ride free only while a step is so small that it waits for memory.
        spare = max(0, MAX_DRAFT + 1 - sum(batch.values())) // max(1, len(batch))
        return self._run([self._plan(job, length, spare) for job, length in batch.items()])

    @property
    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        return EngineStats(
            running=scheduler.running,
            queued=scheduler.queued,
            batch_size=self._batch_size if scheduler.running else 0,
            kv_pages_used=self._pool.occupied,
            kv_pages_total=self._pool.total,
            cached_tokens=scheduler.cached_tokens,
            preemptions=scheduler.preemptions,
        )

    def _plan(self, job: Job, length: int, spare: int) -> _Turn:
        start = job.table.computed
        draft = job.draft(spare) if spare and length == job.pending else []
        if draft and not self._pool.grow(job.table, len(job.tokens) + len(draft)):
            draft = []
        tokens = job.tokens[start : start + length] + draft
        logits = max(0, start + len(tokens) - job.wanted_from)
        return _Turn(
            job, Step(id(job), tokens, start, job.table.pages, logits, job.attachment), draft
        )

    def _run(self, turns: list[_Turn]) -> list[Event]:
        turns = [turn for turn in turns if turn.job.number in self._requests]
        if not turns:
            return []
        try:
            logits = self._runner.forward([turn.step for turn in turns])
        except Exception as error:
            if len(turns) > 1 and self._runner.pages_hold_all_state:
                # Find the request that caused it, so that the others do not suffer.
                return [event for turn in turns for event in self._run([turn])]
            numbers = {turn.job.number for turn in turns}
            return [self._fail(number, error) for number in numbers]
        events: list[Event] = []
        for turn in turns:
            rows, logits = logits[: turn.step.logits], logits[turn.step.logits :]
            if turn.job.number in self._requests:
                events += self._finish_turn(turn, rows)
        return events

    def _finish_turn(self, turn: _Turn, rows: Logits) -> list[Event]:
        job, step = turn.job, turn.step
        try:
            news = job.take(rows, turn.draft) if step.logits else []
        except Exception as error:
            return [self._fail(job.number, error)]
        # KV past the first wrong guess is stale, and is written again.
        self._scheduler.advance(job, min(len(step.tokens), job.wanted_from - step.start))
        if job.done:
            self._scheduler.remove(job)
            self._requests[job.number].remove(job)
            if not self._requests[job.number]:
                del self._requests[job.number]
        return [(job.number, item) for item in news]

    def _fail(self, number: int, error: Exception) -> Event:
        self.cancel(number)
        return number, unexpected(error, log)
