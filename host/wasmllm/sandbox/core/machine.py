"""One running guest: its core instances, its handles and its tasks."""

from collections.abc import Collection, Iterable
from typing import Any

from wasmtime import WasmtimeError

from wasmllm.sandbox.core import native, plan
from wasmllm.sandbox.core.memory import Memory
from wasmllm.sandbox.core.plan import Export, Options, Plan
from wasmllm.sandbox.core.tasks import Scheduler, Task
from wasmllm.sandbox.guest import Guest, Trap
from wasmllm.sandbox.program import explain

_MAX_DEPTH = 16
"""Of calls into the guest from within its calls to the host, as by a chain of destructors."""


class Machine:
    guest: Guest
    scheduler: Scheduler

    def __init__(self, store: int, layout: Plan) -> None:
        self.instances: list[Any] = []
        self.may_leave = True
        """False while the host is in the middle of a value, and the guest only allocates."""
        self.task: Task | None = None
        self.slots = [0, 0]
        self.moved: list[int] = []
        """Handles that the value now being lifted takes from the guest."""
        self._store = store
        self._types = layout.types
        self._kinds: dict[int, str] = {}
        self._functions: dict[Export, native.Function] = {}
        self._boundaries: dict[Options, Boundary] = {}
        self._memories: dict[Export, native.LinearMemory] = {}
        self._depth = 0

    def serve(self, guest: Guest) -> None:
        """A spare instance changes guests once, before it holds anything."""
        self.guest, self.scheduler = guest, Scheduler(guest)
        guest.defer(self._let_go)

    def boundary(self, options: Options) -> "Boundary":
        if (boundary := self._boundaries.get(options)) is None:
            boundary = self._boundaries[options] = Boundary(self, options)
        return boundary

    def call(self, export: Export, *arguments: int) -> int:
        if (function := self._functions.get(export)) is None:
            instance, kind = self._instance(export), self._types[export]
            function = native.Function(self._store, instance, export.name, kind)
            self._functions[export] = function
        if self._depth >= _MAX_DEPTH:
            raise Trap(f"its destructors call one another more than {_MAX_DEPTH} deep")
        self._depth += 1
        try:
            return function(*arguments)
        except WasmtimeError as error:
            raise explain(error, self.guest) from None
        finally:
            self._depth -= 1

    def call_confined(self, export: Export, *arguments: int) -> int:
        self.may_leave = False
        result = self.call(export, *arguments)
        self.may_leave = True
        return result

    def memory(self, export: Export | None) -> native.LinearMemory:
        if export is None:
            raise Trap("it passed an address, but exports no `memory` of 32 bits")
        if (memory := self._memories.get(export)) is None:
            instance = self._instance(export)
            memory = native.LinearMemory(self._store, instance, export.name, plan.MEMORY)
            self._memories[export] = memory
        return memory

    def memory_sizes(self, exports: Iterable[Export]) -> Collection[int]:
        """Of those that have been made. One memory may have several names."""
        made = (export for export in exports if export.instance < len(self.instances))
        return dict(self.memory(export).extent() for export in made).values()

    def add(self, kind: str, item: object) -> int:
        self._kinds[handle := self.guest.add(item)] = kind
        return handle

    def get(self, kind: str, handle: int) -> Any:
        if self._kinds.get(handle) != kind:
            raise Trap(f"it passed {handle}, which is not the handle of any {kind} that it holds")
        return self.guest.handles[handle]

    def move(self, kind: str, handle: int) -> Any:
        """The guest's table keeps it until `commit`, and so closes it if the rest is bad."""
        item = self.get(kind, handle)
        del self._kinds[handle]
        self.moved.append(handle)
        return item

    def commit(self) -> None:
        while self.moved:
            del self.guest.handles[self.moved.pop()]

    def drop(self, kind: str, handle: int) -> None:
        self.get(kind, handle)
        del self._kinds[handle]
        self.guest.drop(handle)

    def _let_go(self) -> None:
        """Before the store closes, so that nothing is left that points into it."""
        self.scheduler.close()
        for boundary in self._boundaries.values():
            boundary.close()
        self._boundaries.clear()
        self._functions.clear()
        self._memories.clear()
        self._kinds.clear()
        self.task = None

    def _instance(self, export: Export) -> Any:
        if export.instance >= len(self.instances):
            raise Trap("it used its memory in a call to the host before it had started")
        return self.instances[export.instance]


class Boundary(Memory):
    """The memory and the allocator that a function's values cross through."""

    def __init__(self, machine: Machine, options: Options) -> None:
        super().__init__(lambda: machine.memory(options.memory).view())
        self.machine = machine
        self._realloc = options.realloc

    def spend(self, size: int) -> None:
        self.machine.guest.transit.spend(size)

    def allocate(self, size: int, alignment: int) -> int:
        if self._realloc is None:
            raise Trap("it asked for a list or a string, but exports no `cabi_realloc`")
        if size >> 32:
            raise Trap("it asked for a value of over 4 GiB")
        self.machine.guest.give_way()
        pointer = self.machine.call_confined(self._realloc, 0, 0, alignment, size)
        self.check(pointer, size, alignment)
        return pointer
