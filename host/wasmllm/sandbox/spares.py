"""Instances that are made before they are needed, in memory that is used again.

Most of a small request's time goes to page faults, as a Python guest touches hundreds of pages of
a new mapping. Wasmtime's pooling allocator can keep a slot's pages and copy the initial image over
them instead. It never gives those pages back, so each program gets only a few slots, and a burst
overflows into ordinary instances.
"""

import resource
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from wasmllm.config.limits import Limits
from wasmllm.errors import ComponentError
from wasmllm.sandbox.compiler import new_engine
from wasmllm.sandbox.guest import Guest
from wasmllm.sandbox.program import (
    MAX_CORE_INSTANCES,
    MAX_TABLE_ELEMENTS,
    MAX_TABLES,
    Instance,
    Program,
    Spare,
)
from wasmllm.sandbox.runtime import Sandbox

SLOTS = 3
"""One that runs, one that is being cleared, and one for the next guest."""
RESIDENT_BYTES = 32 << 20
MAX_POOLS = 8
_MAX_MEMORIES = 4
_MAX_SLOT_MIB = 4096


class Spares:
    """Every instance is still fresh: none is ever given to a second guest."""

    def __init__(
        self, sandbox: Sandbox, program: Program, limits: Limits, pools: int = MAX_POOLS
    ) -> None:
        """Raises ComponentError for a program that cannot start within `limits`.

        It gets a pool if the sandbox has fewer than `pools`.
        """
        self.program = program
        self._limits = limits
        self._ready: list[Spare] = []
        self._slots = threading.Semaphore(SLOTS if program.start_ahead(limits) else 0)
        self._pool = ExitStack()
        has_room = len(sandbox.pooling_engines) < pools
        self._source = _pooled(sandbox, program, limits, self._pool) if has_room else program
        self.refill()

    @contextmanager
    def instantiate(self, guest: Guest) -> Iterator[Instance]:
        """As `Program.instantiate`, for a guest with the limits that were given. Then `refill`."""
        try:
            program, spare = self._source, self._ready.pop()
        except IndexError:
            program, spare = self.program, None
        try:
            with program.instantiate(guest, spare=spare) as instance:
                yield instance
        finally:
            if spare:
                self._slots.release()

    def close(self) -> None:
        """Give back the pool and its slots. No instance may be running."""
        while self._ready:
            self._ready.pop().store.close()
        self._pool.close()

    def refill(self) -> None:
        """A slot whose instance does not start is given up; guests then start their own."""
        while self._slots.acquire(blocking=False):
            with suppress(ComponentError):
                if spare := self._source.start_ahead(self._limits):
                    self._ready.append(spare)


def _pooled(sandbox: Sandbox, program: Program, limits: Limits, stack: ExitStack) -> Program:
    """The program on a pool of its own, if it can have one."""
    # Wasmtime aborts the process if it cannot reserve a pool's addresses.
    confined = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    memories = program.memories
    if confined or memories > _MAX_MEMORIES or limits.instance_memory_mib > _MAX_SLOT_MIB:
        return program
    engine = new_engine(
        total_memories=SLOTS * (memories + 1),  # A heap for garbage-collected values takes one too.
        total_gc_heaps=SLOTS,
        total_stacks=0,
        total_core_instances=SLOTS * MAX_CORE_INSTANCES,
        total_tables=SLOTS * MAX_TABLES,
        max_memories_per_module=memories,
        max_tables_per_module=MAX_TABLES,
        table_elements=MAX_TABLE_ELEMENTS,
        linear_memory_keep_resident=RESIDENT_BYTES // memories,
        table_keep_resident=1 << 20,
    )
    if not (pooled := program.on(engine)):
        return program
    sandbox.pooling_engines.append(engine)
    stack.callback(sandbox.close_pool, engine)
    return stack.enter_context(closing(pooled))
