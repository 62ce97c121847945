"""Who holds which page of KV, and the prefix cache over the pages that nobody holds."""

import bisect
import heapq
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from wasmllm.runners.protocol import PAGE_SIZE

Key = tuple[int, ...]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(eq=False, slots=True)
class _Branch:
    """The cached pages that continue one prefix, in the order of their tokens."""

    keys: list[Key] = field(default_factory=list)
    pages: dict[Key, "_CachedPage"] = field(default_factory=dict)

    def closest(self, key: Key) -> tuple["_CachedPage | None", int]:
        """The page that starts most like `key`, and how many tokens they share."""
        best, shared = None, 0
        index = bisect.bisect_left(self.keys, key)
        for neighbour in self.keys[max(0, index - 1) : index + 1]:
            if (length := _shared_length(neighbour, key)) > shared:
                best, shared = self.pages[neighbour], length
        return best, shared


@dataclass(eq=False, slots=True)
class _CachedPage:
    """A page that is never written again. Whoever holds it holds the pages before it too."""

    id: int
    key: Key
    scope: Hashable
    branch: _Branch
    children: _Branch = field(default_factory=_Branch)
    holders: int = 0


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's pages: first the full ones that are in the cache, then its own."""

    scope: Hashable | None = None
    """Only tables of one scope share pages; None shares nothing."""
    pages: list[int] = field(default_factory=list)
    computed: int = 0
    """How many positions have their KV."""
    cached: list[_CachedPage] = field(default_factory=list)


class PagePool:
    """Each page is free, private to one table, or cached; a cached page may have many holders.

    A parked table holds only cached pages, and the pool empties it when it wants them.
    """

    def __init__(self, total: int, copy_page: Callable[[int, int], None]) -> None:
        self.total = total
        self.untouched = 0
        """The first page that has never been given out. Nor has any after it."""
        self._copy_page = copy_page
        self._free: list[int] = []
        # Oldest first. Tables let go from their end, so a page comes before its parent.
        self._idle: OrderedDict[_CachedPage | PageTable, None] = OrderedDict()
        self._parked: OrderedDict[PageTable, None] = OrderedDict()
        self._roots: dict[Hashable, _Branch] = {}

    @property
    def available(self) -> int:
        """Pages that no table holds, not even a parked one."""
        return self.total - self.occupied + len(self._idle) - len(self._parked)

    @property
    def occupied(self) -> int:
        """Pages that hold KV, for a sequence or for the cache."""
        return self.untouched - len(self._free)

    def grow(self, table: PageTable, length: int) -> bool:
        """Give the table pages for `length` positions: all of them, or none."""
        missing = pages_for(length) - len(table.pages)
        while missing > self.available:
            if not self._parked:
                return False
            self.release(next(iter(self._parked)), ())
        table.pages.extend(self._take() for _ in range(missing))
        return True

    def adopt_pages(self, table: PageTable, tokens: Sequence[int], limit: int) -> None:
        """Skip ahead over whole cached pages, to position `limit` at most."""
        while (start := len(table.cached) * PAGE_SIZE) + PAGE_SIZE <= limit:
            page = self._branch(table).pages.get(tuple(tokens[start : start + PAGE_SIZE]))
            if page is None:
                return
            self._share(table, page)
            table.computed = start + PAGE_SIZE

    def adopt_tail(
        self, table: PageTable, tokens: Sequence[int], limit: int, *, borrow: bool = False
    ) -> None:
        """Skip ahead within the table's first own page, by copying a cached one.

        To `borrow` saves the copy where the table only adds to a partial page, which is then out of
        the cache until the table is released.
        """
        index = len(table.cached)
        start = index * PAGE_SIZE
        page, shared = self._branch(table).closest(tuple(tokens[start:limit][:PAGE_SIZE]))
        if page is None or start + shared <= table.computed:
            return
        if borrow and shared == len(page.key) < PAGE_SIZE:
            page.id, table.pages[index] = table.pages[index], page.id
            self._evict(page)
        else:
            self._copy_page(page.id, table.pages[index])
        table.computed = start + shared

    def next_page(self, table: PageTable, tokens: Sequence[int], limit: int) -> Hashable | None:
        """Equal for two tables when either could adopt the page that the other computes next."""
        start = len(table.cached) * PAGE_SIZE
        if table.scope is None or start + PAGE_SIZE > limit:
            return None
        after = table.cached[-1] if table.cached else table.scope
        return after, tuple(tokens[start : start + PAGE_SIZE])

    def publish(self, table: PageTable, tokens: Sequence[int]) -> None:
        """Move the table's newly filled pages into the cache."""
        if table.scope is None:
            return
        while (start := len(table.cached) * PAGE_SIZE) + PAGE_SIZE <= table.computed:
            key = tuple(tokens[start : start + PAGE_SIZE])
            if twin := self._branch(table).pages.get(key):
                self._share(table, twin)
            else:
                page = self._insert(table, key)
                page.holders = 1
                table.cached.append(page)

    def release(self, table: PageTable, tokens: Sequence[int]) -> None:
        """Empty the table. What it had computed stays cached until the pages are needed."""
        self.claim(table)
        self._release_own(table, tokens)
        self.rewind(table, 0)

    def park(self, table: PageTable, tokens: Sequence[int]) -> None:
        """A release for a sequence that may go on, whose pages then need not be found again."""
        self._release_own(table, tokens)
        self._idle[table] = self._parked[table] = None

    def claim(self, table: PageTable) -> bool:
        """End the table's parking, so that it may grow. Says whether it was parked."""
        if table not in self._parked:
            return False
        del self._idle[table], self._parked[table]
        return True

    def fork(self, parked: PageTable) -> PageTable:
        """Another parked table with the same pages."""
        table = PageTable(parked.scope, parked.pages.copy(), parked.computed, parked.cached.copy())
        for page in table.cached:
            page.holders += 1
        self.park(table, ())
        return table

    def rewind(self, table: PageTable, length: int) -> None:
        """Let go of all but the whole pages within `length`. The table has none of its own."""
        kept = min(length // PAGE_SIZE, len(table.cached))
        for page in reversed(table.cached[kept:]):
            page.holders -= 1
            if not page.holders:
                self._idle[page] = None
        del table.pages[kept:], table.cached[kept:]
        table.computed = kept * PAGE_SIZE

    def _release_own(self, table: PageTable, tokens: Sequence[int]) -> None:
        own = table.pages[len(table.cached) :]
        tail = tuple(tokens[len(table.cached) * PAGE_SIZE : table.computed])
        if table.scope is not None and self._branch(table).closest(tail)[1] < len(tail):
            self._idle[self._insert(table, tail)] = None
            del own[0]
        for page_id in own:
            heapq.heappush(self._free, page_id)
        del table.pages[len(table.cached) :]
        table.computed = len(table.cached) * PAGE_SIZE

    def _branch(self, table: PageTable) -> _Branch:
        if table.cached:
            return table.cached[-1].children
        return self._roots.get(table.scope) or _Branch()

    def _take(self) -> int:
        while not self._free:
            if self.untouched < self.total:
                self.untouched += 1
                return self.untouched - 1
            if isinstance(oldest := next(iter(self._idle)), PageTable):
                self.release(oldest, ())
            else:
                self._evict(oldest)
        return heapq.heappop(self._free)

    def _share(self, table: PageTable, page: _CachedPage) -> None:
        """Put a cached page in the place of the table's first own page, if it has one."""
        index = len(table.cached)
        for own in table.pages[index : index + 1]:
            heapq.heappush(self._free, own)
        table.pages[index : index + 1] = [page.id]
        table.cached.append(page)
        page.holders += 1
        self._idle.pop(page, None)

    def _insert(self, table: PageTable, key: Key) -> _CachedPage:
        """Cache the table's first own page, in place of a shorter version of it."""
        shorter, shared = self._branch(table).closest(key)
        if shorter is not None and shared == len(shorter.key):
            self._evict(shorter)
        branch = self._branch(table)
        if not table.cached:
            self._roots[table.scope] = branch
        page = _CachedPage(table.pages[len(table.cached)], key, table.scope, branch)
        bisect.insort(branch.keys, key)
        branch.pages[key] = page
        return page

    def _evict(self, page: _CachedPage) -> None:
        branch = page.branch
        del self._idle[page], branch.pages[page.key]
        del branch.keys[bisect.bisect_left(branch.keys, page.key)]
        if not branch.keys and self._roots[page.scope] is branch:
            del self._roots[page.scope]
        heapq.heappush(self._free, page.id)


def _shared_length(first: Key, second: Key) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
