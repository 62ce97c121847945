"""Where each tenant's latest queries ended, so that a context's next step need not say it again."""

from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass

from wasmllm.engine.pages import PagePool, PageTable
from wasmllm.engine.scheduler import Sequence
from wasmllm.inference import Bookmark

MAX_BOOKMARKS = 1024
MAX_BOOKMARKED_TOKENS = 1 << 20
"""Both are for each tenant. Past either, those that it used longest ago are forgotten."""


@dataclass(frozen=True, slots=True)
class _Kept:
    tokens: list[int]
    table: PageTable
    """Parked, so it is empty if the pool has needed its pages."""


class Bookmarks:
    """A name stands for one sequence for ever, so a bookmark may be missing but is never stale."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._kept: defaultdict[str, OrderedDict[bytes, _Kept]] = defaultdict(OrderedDict)
        self._tokens: Counter[str] = Counter()

    def keep(self, name: bytes, job: Sequence) -> None:
        """Take over the tokens and the parked table of a job that has ended."""
        tenant, kept = job.tenant, self._kept[job.tenant]
        if name in kept:
            self._forget(tenant, name)
        kept[name] = _Kept(job.tokens, job.table)
        self._tokens[tenant] += len(job.tokens)
        while len(kept) > MAX_BOOKMARKS or self._tokens[tenant] > MAX_BOOKMARKED_TOKENS:
            self._forget(tenant, next(iter(kept)))

    def resume(self, bookmark: Bookmark, job: Sequence) -> bool:
        """Put the bookmark's tokens and pages before the job's own, unless it is not known."""
        if (kept := self._kept[job.tenant].get(bookmark.name)) is None:
            return False
        if bookmark.is_last_use:
            self._take(job.tenant, bookmark.name)
            tokens, table = kept.tokens, kept.table
        else:
            self._kept[job.tenant].move_to_end(bookmark.name)
            tokens, table = kept.tokens.copy(), self._pool.fork(kept.table)
        tokens[bookmark.length :] = job.tokens
        job.tokens = tokens
        if table.scope == job.table.scope:
            self._pool.rewind(table, min(bookmark.length, job.wanted_from))
            job.table = table
        else:  # The model's adapter has been replaced since.
            self._pool.release(table, ())
        return True

    def _forget(self, tenant: str, name: bytes) -> None:
        self._pool.release(self._take(tenant, name).table, ())

    def _take(self, tenant: str, name: bytes) -> _Kept:
        kept = self._kept[tenant].pop(name)
        self._tokens[tenant] -= len(kept.tokens)
        return kept
