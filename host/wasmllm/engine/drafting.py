"""Guessing the next tokens with a smaller model, which has KV and a prefix cache of its own."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter

from wasmllm.engine.jobs import GenerateJob, Job
from wasmllm.engine.pages import PagePool, PageTable
from wasmllm.models.generator import GeneratorModel
from wasmllm.runners.protocol import Pick, Step
from wasmllm.text.tokenizer import check_ids

log = logging.getLogger(__name__)

CATCH_UP_TOKENS = 128
"""Of a prompt, in each step, so that reading it holds up nobody's stream for long."""
ROW_COST = 0.08
"""What checking one more guess adds to a step, as a share of it."""
_USUAL_CHANCE = 0.6
_MAX_CREDIT, _MAX_DEBT = 8.0, 2.0
_FIRST_PAUSE, _MAX_PAUSE = 8, 256


@dataclass(eq=False)
class _Shadow:
    """A job, as the draft model has it."""

    table: PageTable
    guesses: list[int] = field(default_factory=list)
    """For the positions from `table.computed` on."""
    chance: float = 1.0
    """That all of them are right."""
    credit: float = 0.0
    """Steps that its guesses have saved lately, less those that they cost."""
    pause: int = 0
    resumes_at: float = 0
    """The length that the job must reach before it is guessed for again."""


class Drafter:
    """Guesses are only ever checked against what the sampler chooses, so they change no output.

    They are sampled with the job's own random numbers, which makes more of them right.
    """

    def __init__(self, model: GeneratorModel, pages: int, vocabulary_size: int) -> None:
        """`vocabulary_size` is that of the model which checks the guesses."""
        self._vocabulary_size = vocabulary_size
        self._runner = model.runner
        self._runner.reserve(pages)
        self._context_length = model.context_length
        self._pool = PagePool(pages, self._runner.copy_page)
        self._shadows: dict[Job, _Shadow] = {}
        self._cost = ROW_COST

    def draft(self, limits: Mapping[GenerateJob, int], step_seconds: float) -> dict[Job, list[int]]:
        """Up to so many guesses for each job. `step_seconds` is how long a check takes."""
        shadows = {job: self._settle(job) for job in limits}
        steps = {job: step for job in limits if (step := self._catch_up(job, limits[job]))}
        while steps:
            began = perf_counter()
            try:
                guessed = self._guess(steps)
            except Exception:
                log.debug("the draft model failed", exc_info=True)
                for job in steps:
                    self.release(job)
                    self._shadows[job] = _Shadow(PageTable(), resumes_at=math.inf)
                break
            if all(len(step.tokens) <= 2 for step in steps.values()):
                cost = ROW_COST + (perf_counter() - began) / step_seconds
                self._cost += (cost - self._cost) / 4
            steps = {}
            for job in guessed:
                shadow = shadows[job]
                if len(shadow.guesses) < limits[job] and shadow.chance * _USUAL_CHANCE > self._cost:
                    position = shadow.table.computed + len(shadow.guesses) - 1
                    steps[job] = Step(id(job), shadow.guesses[-1:], position, shadow.table.pages, 1)
        return {job: list(self._shadows[job].guesses) for job in limits}

    def release(self, job: Job) -> None:
        if shadow := self._shadows.pop(job, None):
            self._pool.publish(shadow.table, job.tokens)
            self._pool.release(shadow.table, job.tokens)

    def _settle(self, job: Job) -> _Shadow:
        """See how the last guesses fared, and pause ever longer while they do not pay."""
        shadow = self._shadows.setdefault(job, _Shadow(PageTable(scope=job.tenant)))
        if not shadow.guesses:
            return shadow
        table, right = shadow.table, 0
        for guess, token in zip(shadow.guesses, job.tokens[table.computed : -1], strict=False):
            if guess != token:
                break
            right += 1
        table.computed += min(right, len(shadow.guesses) - 1)  # The last was never fed.
        shadow.credit = min(shadow.credit + right - self._cost * len(shadow.guesses), _MAX_CREDIT)
        if shadow.credit < -_MAX_DEBT:
            shadow.pause = min(2 * shadow.pause or _FIRST_PAUSE, _MAX_PAUSE)
            shadow.credit, shadow.resumes_at = -_MAX_DEBT / 2, len(job.tokens) + shadow.pause
        elif shadow.credit == _MAX_CREDIT:
            shadow.pause = 0
        shadow.guesses, shadow.chance = [], 1.0
        return shadow

    def _catch_up(self, job: Job, limit: int) -> Step | None:
        shadow, length = self._shadows[job], len(job.tokens)
        table = shadow.table
        if length < shadow.resumes_at or length + limit > self._context_length:
            return None
        self._pool.publish(table, job.tokens)
        self._pool.adopt_pages(table, job.tokens, length - 1)
        if not self._pool.grow(table, length + limit):
            return None
        tokens = job.tokens[table.computed : table.computed + CATCH_UP_TOKENS]
        is_level = table.computed + len(tokens) == length
        return Step(id(job), tokens, table.computed, table.pages, int(is_level))

    def _guess(self, steps: Mapping[GenerateJob, Step]) -> list[GenerateJob]:
        """One pass of the draft model. Returns the jobs that have one more guess."""
        logits = self._runner.forward(list(steps.values()))
        picks: dict[GenerateJob, Pick] = {}
        for job, step in steps.items():
            shadow = self._shadows[job]
            if not shadow.guesses:
                shadow.table.computed += len(step.tokens)
            if step.logits:
                picks[job] = job.output.guess(len(picks), job.tokens, shadow.guesses)
        for job, picked in zip(picks, self._runner.pick(logits, [*picks.values()]), strict=True):
            if isinstance(picked, Exception):
                raise picked
            check_ids(picked.tokens, self._vocabulary_size)
            self._shadows[job].guesses.append(picked.tokens[0])
            # A larger model agrees more often than a small one's own probability says.
            self._shadows[job].chance *= math.exp(picked.logprobs[0] / 2)
        return list(picks)
