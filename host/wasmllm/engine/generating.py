"""A generator's engine. Each step schedules, runs the model once, and picks tokens."""

import logging
import math
import time
from collections.abc import Callable, Generator, Mapping
from itertools import accumulate, chain, islice
from typing import Any

from wasmllm.engine.bookmarks import Bookmarks
from wasmllm.engine.drafting import Drafter
from wasmllm.engine.events import Event
from wasmllm.engine.fairness import FairShares, Overtime, StepSizes
from wasmllm.engine.intake import Intake
from wasmllm.engine.jobs import GenerateJob, Job, QueryJob, Reading
from wasmllm.engine.limits import GeneratorLimits
from wasmllm.engine.pages import PagePool
from wasmllm.engine.scheduler import Scheduler
from wasmllm.engine.speculation import MAX_DRAFT
from wasmllm.errors import ErrorKind, InferenceError, unexpected
from wasmllm.inference import (
    EvaluateRequest,
    Evaluation,
    FinishReason,
    GenerateRequest,
    ModelStatus,
    Outcome,
    Progress,
    Request,
    Usage,
)
from wasmllm.models.generator import GeneratorModel
from wasmllm.models.workplace import IN_PLACE, Workplace
from wasmllm.runners.protocol import Pick, Picked, Step

log = logging.getLogger(__name__)

_Turn = Generator[list[Pick], Any, None]


class GeneratorEngine:
    def __init__(
        self,
        model: GeneratorModel,
        limits: GeneratorLimits,
        weights: Mapping[str, float],
        *,
        speculate: bool,
        draft: GeneratorModel | None = None,
        clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self._clock = clock
        self._overtime = Overtime(shares := FairShares(weights))
        self._sizes = StepSizes(shares)
        self._runner = model.runner
        self._is_on_cpu = model.runner.free_memory is None
        self._runner.reserve(limits.kv_pages)
        self._intake = Intake(model, limits, speculate)
        self._pool = PagePool(limits.kv_pages, self._runner.copy_page)
        self._scheduler: Scheduler[Job] = Scheduler(
            self._pool,
            shares,
            max_batch_size=limits.max_batch_size,
            max_prefill_tokens=limits.max_batch_prefill_tokens,
            on_release=self._release,
        )
        self._bookmarks = Bookmarks(self._pool)
        self._drafter = draft and Drafter(draft, limits.kv_pages, model.vocabulary_size)
        self._small_step_seconds = math.inf
        self._requests: dict[int, list[Job]] = {}
        self._batch_size = 0

    def prepare(
        self,
        number: int,
        request: Request[Any],
        adapter: str | None = None,
        workplace: Workplace = IN_PLACE,
    ) -> list[Job]:
        jobs = self._jobs(number, request, workplace)
        for job in jobs:
            job.adapter = adapter
        return jobs

    def _jobs(self, number: int, request: Request[Any], workplace: Workplace) -> list[Job]:
        match request:
            case GenerateRequest():
                return [self._intake.generation(number, request, workplace)]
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
            if self._runner.pages_hold_all_state:
                # By tenant too, so that nobody learns another's prompt from how fast theirs runs.
                digest = job.attachment.digest if job.attachment else None
                job.table.scope = job.tenant, job.adapter, digest
            self._scheduler.add(job)
        if isinstance(first, GenerateJob):
            return [(first.number, Progress(None, first.usage))]
        for job in prepared:
            after = job.query.after if isinstance(job, QueryJob) else None
            if after and not self._bookmarks.resume(after, job):
                self.cancel(first.number)
                return [(first.number, Evaluation((), Usage(), ()))]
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
        wanted, step_began = self._scheduler.wanted, self._clock()
        rations = self._overtime.rations(wanted)
        rows = self._sizes.limits(wanted) if self._is_on_cpu else {}
        batch = self._scheduler.schedule(rations, rows)
        self._batch_size = len(batch)
        # Drafts ride free only while a step is so small that it waits for memory.
        spare = max(0, MAX_DRAFT + 1 - sum(batch.values())) // max(1, len(batch))
        # Each guess has its own mask and pick, so a tenant that is held back gets none.
        held_back = rations.keys() | rows.keys()
        guessing = {job: length for job, length in batch.items() if job.tenant not in held_back}
        drafts = self._drafts(guessing, spare) if spare else {}
        began = time.perf_counter()
        events = self._run({job: self._plan(job, batch[job], drafts.get(job, [])) for job in batch})
        if spare:
            self._small_step_seconds = time.perf_counter() - began
        self._overtime.end_step(seconds := self._clock() - step_began, wanted, batch)
        if batch:
            self._sizes.end_step(seconds)
        return events

    def work_ahead(self) -> bool:
        untouched = self._pool.untouched
        return untouched > 0 and self._runner.touch_ahead(untouched)

    @property
    def stats(self) -> ModelStatus:
        scheduler = self._scheduler
        return ModelStatus(
            running=scheduler.running,
            queued=scheduler.queued,
            batch_size=self._batch_size if scheduler.running else 0,
            kv_pages_used=self._pool.occupied,
            kv_pages_total=self._pool.total,
            cached_tokens=scheduler.cached_tokens,
            preemptions=scheduler.preemptions,
        )

    def _release(self, job: Job) -> None:
        self._runner.release(id(job))
        if self._drafter:
            self._drafter.release(job)

    def _drafts(self, batch: Mapping[Job, int], spare: int) -> dict[Job, list[int]]:
        """From a sequence's own earlier tokens, which costs nothing, or else a draft model."""
        drafts: dict[Job, list[int]] = {}
        unguessed = {}
        for job, length in batch.items():
            if isinstance(job, GenerateJob) and job.lookup and job.room and length == job.pending:
                drafts[job] = job.lookup.draft(job.tokens, min(spare, job.room))
                if not drafts[job] and job.attachment is None:
                    unguessed[job] = min(spare, job.room)
        if self._drafter and unguessed:
            drafts |= self._drafter.draft(unguessed, self._small_step_seconds)
        return drafts

    def _plan(self, job: Job, length: int, draft: list[int]) -> Step:
        start = job.table.computed
        if draft and not self._pool.grow(job.table, len(job.tokens) + len(draft)):
            draft = []
        tokens = job.tokens[start : start + length] + draft
        logits = max(0, start + len(tokens) - job.wanted_from)
        return Step(id(job), tokens, start, job.table.pages, logits, job.attachment, job.adapter)

    def _run(self, steps: dict[Job, Step]) -> list[Event]:
        steps = {job: step for job, step in steps.items() if job.number in self._requests}
        if not steps:
            return []
        try:
            logits = self._runner.forward(list(steps.values()))
        except Exception as error:
            if len(steps) > 1 and self._runner.pages_hold_all_state:
                # Find the request that caused it, so that the others do not suffer.
                return [event for job in steps for event in self._run({job: steps[job]})]
            return [self._fail(number, error) for number in {job.number for job in steps}]
        events: list[Event] = []
        ends = accumulate(step.logits for step in steps.values())
        turns = {self._turn(job, step, next(ends), events): job for job, step in steps.items()}
        asked = {turn: picks for turn in turns if (picks := next(turn))}
        # An accelerator picks for the whole batch in one call. A CPU picks row by row anyway, so
        # there each tenant has its own call, and is charged for it.
        groups: dict[str | None, dict[_Turn, list[Pick]]] = {}
        for turn, picks in asked.items():
            groups.setdefault(turns[turn].tenant if self._is_on_cpu else None, {})[turn] = picks
        for tenant, group in groups.items():
            self._answer(logits, group, tenant)
        return events

    def _answer(self, logits: Any, asked: dict[_Turn, list[Pick]], payer: str | None) -> None:
        """Only a draft that is right so far needs a second call."""
        while asked:
            began = self._clock()
            picked = iter(self._pick(logits, list(asked.values())))
            if payer is not None:
                self._overtime.charge(payer, self._clock() - began)
            answers = {turn: _resume(turn, [*islice(picked, len(asked[turn]))]) for turn in asked}
            asked = {turn: picks for turn, picks in answers.items() if picks}

    def _pick(self, logits: Any, asked: list[list[Pick]]) -> list[Picked | Exception]:
        try:
            return self._runner.pick(logits, list(chain(*asked)))
        except Exception as error:
            if len(asked) > 1:
                # As with the forward pass, only the job that caused it fails.
                return [answer for picks in asked for answer in self._pick(logits, [picks])]
            return [error] * len(asked[0])

    def _turn(self, job: Job, step: Step, end: int, events: list[Event]) -> _Turn:
        """Let a job read its rows, which stop at `end`. Its last yield is empty."""
        rows, draft = range(end - step.logits, end), step.tokens[job.pending :]
        try:
            news = (yield from self._charging(job.tenant, job.read(rows, draft))) if rows else []
        except Exception as error:
            if job.number in self._requests:
                events.append(self._fail(job.number, error))
        if job.number in self._requests:
            events += [(job.number, item) for item in news]
            # KV past the first wrong guess is stale, and is written again.
            self._scheduler.advance(job, min(len(step.tokens), job.wanted_from - step.start))
            if job.done:
                self._finish(job)
        yield []

    def _finish(self, job: Job) -> None:
        name = job.query.name if isinstance(job, QueryJob) else None
        self._scheduler.remove(job, park=name is not None)
        if name is not None:
            self._bookmarks.keep(name, job)
        self._requests[job.number].remove(job)
        if not self._requests[job.number]:
            del self._requests[job.number]

    def _charging(self, tenant: str, reading: Reading) -> Reading:
        """The same reading, with the time between its picks charged to its tenant."""
        answers: Any = None
        while True:
            began = self._clock()
            try:
                picks = reading.send(answers)
            except StopIteration as end:
                return list(end.value)
            finally:
                self._overtime.charge(tenant, self._clock() - began)
            answers = yield picks

    def _fail(self, number: int, error: Exception) -> Event:
        self.cancel(number)
        return number, unexpected(error, log)


def _resume(turn: _Turn, answers: list[Picked | Exception]) -> list[Pick]:
    for answer in answers:
        if isinstance(answer, Exception):
            return turn.throw(answer)
    return turn.send(answers)
