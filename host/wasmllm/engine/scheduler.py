"""Which sequences run in the next step, and how far. It touches no tensor."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from wasmllm.engine.fairness import FairShares
from wasmllm.engine.pages import PagePool, PageTable, pages_for

SHARED_STEP_DIVISOR = 4
"""While some sequence is decoding, prefill chunks shrink by this much, to keep its stream even."""


@dataclass(eq=False, kw_only=True)
class Sequence:
    """What the scheduler knows of a job."""

    tenant: str
    tokens: list[int]
    table: PageTable = field(default_factory=PageTable)
    wanted_from: int
    """The first position whose logits are still needed. The cache can answer only up to it."""
    paused: bool = False
    brief: bool = False
    """It ends with its given tokens, so its pages are soon back in the cache."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.table.computed


Job = TypeVar("Job", bound=Sequence)


@dataclass
class _Batch(Generic[Job]):
    prefill_left: int
    tenants: set[str]
    rows_left: dict[str, int]
    """Of the tenants that have a limit."""
    lengths: dict[Job, int] = field(default_factory=dict)
    pages_underway: set[Hashable] = field(default_factory=set)
    short_of_pages: set[str] = field(default_factory=set)
    excess: dict[str, float] | None = None
    """Each tenant's pages beyond its share, until a job is admitted or released."""


class Scheduler(Generic[Job]):
    """Builds each batch afresh, in fair order, so that requests join and leave at every step.

    A sequence is admitted when there are pages for all of its tokens. To grow, it may pre-empt only
    those admitted after it, or paused ones; so the most senior always finishes and none fails.

    Between tenants, weight comes before seniority: one that stays within its share of the pages is
    never pre-empted by another, and may pre-empt any that is beyond its own.
    """

    def __init__(
        self,
        pool: PagePool,
        shares: FairShares,
        *,
        max_batch_size: int,
        max_prefill_tokens: int,
        on_release: Callable[[Job], None],
    ) -> None:
        self._pool = pool
        self._shares = shares
        self._max_batch_size = max_batch_size
        self._max_prefill_tokens = max_prefill_tokens
        self._on_release = on_release
        self._arrived: dict[Job, None] = {}
        self._admitted: dict[Job, None] = {}
        self.cached_tokens = 0
        self.preemptions = 0

    @property
    def running(self) -> int:
        return len(self._admitted)

    @property
    def queued(self) -> int:
        return len(self._arrived) - len(self._admitted)

    @property
    def has_work(self) -> bool:
        return any(not job.paused for job in self._arrived)

    @property
    def wanted(self) -> dict[str, int]:
        """The pending tokens of each tenant that has work."""
        wanted: dict[str, int] = {}
        for job in self._arrived:
            if not job.paused:
                wanted[job.tenant] = wanted.get(job.tenant, 0) + job.pending
        return wanted

    def add(self, job: Job) -> None:
        """Its table is empty, or parked."""
        self._arrived[job] = None

    def remove(self, job: Job, *, park: bool = False) -> None:
        del self._arrived[job]
        if job in self._admitted:
            self._release(job, park=park)
        else:
            self._pool.release(job.table, job.tokens)

    def schedule(self, rations: Mapping[str, int], rows: Mapping[str, int]) -> dict[Job, int]:
        """The jobs of the next step, each with the number of its pending tokens to compute.

        A tenant in `rations` runs no more jobs than that, and one in `rows` no more tokens.
        """
        ready = [job for job in self._arrived if not job.paused]
        tenants, left = {job.tenant for job in ready}, dict(rations)
        decoding = any(job.pending == 1 for job in ready)
        divisor = SHARED_STEP_DIVISOR if decoding else 1
        prefill = max(1, self._max_prefill_tokens // divisor)
        batch: _Batch[Job] = _Batch(prefill, tenants, dict(rows))
        for job in self._shares.in_turn(ready):
            if len(batch.lengths) == self._max_batch_size:
                break
            if 0 in (left.get(job.tenant), batch.rows_left.get(job.tenant)):
                continue
            if length := self._place(job, batch):
                if job.tenant in left:
                    left[job.tenant] -= 1
                if job.tenant in rows:
                    batch.rows_left[job.tenant] -= length
                batch.lengths[job] = length
                self._shares.charge(job.tenant, length)
            elif job not in self._admitted:
                self._pool.release(job.table, job.tokens)
        if rations and not batch.lengths:
            # The others wait for pages that only those who are held back can free.
            return self.schedule({}, rows)
        waiting = {job.tenant for job in ready if job not in batch.lengths}
        self._shares.end_step(waiting.difference(rations))
        return batch.lengths

    def advance(self, job: Job, computed: int) -> None:
        job.table.computed += computed
        self._pool.publish(job.table, job.tokens)

    def _place(self, job: Job, batch: _Batch[Job]) -> int:
        """Find the job its pages, and say how many tokens it may run now."""
        pool, table = self._pool, job.table
        if batch.short_of_pages and job not in self._admitted:
            # Later, smaller requests must not keep taking the pages that another waits for.
            may_pass = job.tenant not in batch.short_of_pages and self._is_within_share(job, batch)
            if not may_pass:
                return 0
        known = 0 if pool.claim(table) else table.computed
        if len(job.tokens) - known == 1:
            return int(self._find_pages(job, batch))
        pool.adopt_pages(table, job.tokens, job.wanted_from)
        next_page = pool.next_page(table, job.tokens, job.wanted_from)
        # Forks of one prompt wait for the first to compute it, and then share its pages.
        must_wait = next_page in batch.pages_underway or not batch.prefill_left
        if must_wait or not self._find_pages(job, batch):
            return 0
        pool.adopt_tail(table, job.tokens, job.wanted_from, borrow=job.brief and not self.queued)
        self.cached_tokens += table.computed - known
        if next_page is not None:
            batch.pages_underway.add(next_page)
        length = min(job.pending, batch.prefill_left, batch.rows_left.get(job.tenant, job.pending))
        batch.prefill_left -= length
        return length

    def _find_pages(self, job: Job, batch: _Batch[Job]) -> bool:
        while not self._pool.grow(job.table, len(job.tokens)):
            if (victim := self._victim(job, batch)) is None:
                batch.short_of_pages.add(job.tenant)
                return False
            self._release(victim)
            self.preemptions += 1
            batch.excess = None
        if job not in self._admitted:
            self._admitted[job], batch.excess = None, None
        return True

    def _victim(self, job: Job, batch: _Batch[Job]) -> Job | None:
        if paused := next((other for other in self._admitted if other.paused), None):
            return paused
        excess = self._excess(batch)
        newest_first = [other for other in reversed(self._admitted) if other not in batch.lengths]
        if self._is_within_share(job, batch):
            greediest = max(newest_first, key=lambda other: excess[other.tenant], default=None)
            return greediest if greediest and excess[greediest.tenant] > 0 else None
        if job in self._admitted:
            for other in newest_first[: newest_first.index(job)]:
                if other.tenant == job.tenant or excess[other.tenant] > 0:
                    return other
        return None

    def _is_within_share(self, job: Job, batch: _Batch[Job]) -> bool:
        """Whether its tenant would be, with this job admitted."""
        added = 0 if job in self._admitted else pages_for(len(job.tokens))
        return self._excess(batch)[job.tenant] + added <= 0

    def _excess(self, batch: _Batch[Job]) -> dict[str, float]:
        """A page that several jobs share counts for each."""
        if batch.excess is None:
            needed: Counter[str] = Counter()
            for job in self._admitted:
                if not job.paused:
                    needed[job.tenant] += max(len(job.table.pages), pages_for(len(job.tokens)))
            shares = self._shares.divide(self._pool.total, batch.tenants)
            batch.excess = {tenant: needed[tenant] - share for tenant, share in shares.items()}
        return batch.excess

    def _release(self, job: Job, *, park: bool = False) -> None:
        del self._admitted[job]
        (self._pool.park if park else self._pool.release)(job.table, job.tokens)
        self._on_release(job)
