"""The component model's own functions: resources, tasks, waitable sets, streams and futures.

An instance runs one task, so nothing presses back on it, and it is stopped rather than asked to.
"""

import struct
from dataclasses import dataclass
from typing import TypeVar

from wasmllm.sandbox.core.calls import MAX_FLAT, WAITABLE_SET, Passed, require_leave, wait
from wasmllm.sandbox.core.codecs import codec
from wasmllm.sandbox.core.ends import BLOCKED, WAITABLE, End, ReadableEnd, Subtask, WritableEnd
from wasmllm.sandbox.core.machine import Machine
from wasmllm.sandbox.core.native import Body
from wasmllm.sandbox.core.plan import Builtin, CoreType
from wasmllm.sandbox.core.tasks import Event, WaitableSet
from wasmllm.sandbox.guest import Trap
from wasmllm.sandbox.types import HandleType, StreamType

E = TypeVar("E", bound=End)

_EVENT = struct.Struct("<II")
_ANYWHERE = ("context.get", "context.set", "resource.rep", "backpressure.inc", "backpressure.dec")
_TYPES = {
    "backpressure.dec": ("", ""),
    "backpressure.inc": ("", ""),
    "context.get": ("", "i"),
    "context.set": ("i", ""),
    "resource.drop": ("i", ""),
    "resource.new": ("i", "i"),
    "resource.rep": ("i", "i"),
    "stream.cancel-read": ("i", "i"),
    "stream.cancel-write": ("i", "i"),
    "stream.drop-readable": ("i", ""),
    "stream.drop-writable": ("i", ""),
    "stream.new": ("", "I"),
    "stream.read": ("iii", "i"),
    "stream.write": ("iii", "i"),
    "subtask.cancel": ("i", "i"),
    "subtask.drop": ("i", ""),
    "task.cancel": ("", ""),
    "thread.yield": ("", "i"),
    "waitable-set.drop": ("i", ""),
    "waitable-set.new": ("", "i"),
    "waitable-set.poll": ("ii", "i"),
    "waitable-set.wait": ("ii", "i"),
    "waitable.join": ("ii", ""),
}


def define(builtin: Builtin) -> tuple[CoreType, Body]:
    name = builtin.name
    body: Body = getattr(_Builtins(builtin), name.replace(".", "_").replace("-", "_"))

    def guarded(machine: Machine, *arguments: int) -> int | None:
        require_leave(machine)
        return body(machine, *arguments)

    if name == "task.return":
        kind = CoreType(Passed(codec(builtin.kind), MAX_FLAT).flat)
    elif isinstance(builtin.kind, StreamType) and builtin.kind.is_future:
        kind = CoreType(_TYPES[name][0][:2], _TYPES[name][1])  # Its buffer has no length.
    else:
        kind = CoreType(*_TYPES[name])
    return kind, body if name in _ANYWHERE else guarded


@dataclass(frozen=True)
class _Builtins:
    """A method for each, with the immediates that `_of` was defined with."""

    _of: Builtin

    def resource_new(self, machine: Machine, representation: int) -> int:
        return machine.add(self._resource, representation)

    def resource_rep(self, machine: Machine, handle: int) -> int:
        return int(machine.get(self._resource, handle))

    def resource_drop(self, machine: Machine, handle: int) -> None:
        item = machine.get(self._resource, handle)
        machine.drop(self._resource, handle)
        if self._of.destructor:
            machine.call(self._of.destructor, item)

    def context_get(self, machine: Machine) -> int:
        return machine.slots[self._of.slot]

    def context_set(self, machine: Machine, value: int) -> None:
        machine.slots[self._of.slot] = value

    def backpressure_inc(self, machine: Machine) -> None:
        """No second task is waiting to start."""

    backpressure_dec = backpressure_inc

    def task_return(self, machine: Machine, *flat: int) -> None:
        task, kind = machine.task, self._of.kind
        if task is None or task.has_returned or task.result_type != kind:
            raise Trap("it returned twice, or with the wrong type, or outside an async function")
        task.has_returned = True
        task.result = Passed(codec(kind), MAX_FLAT).lift(machine.boundary(self._of.options), flat)
        task.on_return(task.result)

    def task_cancel(self, machine: Machine) -> None:
        raise Trap("it cancelled its task, which nobody had asked for")

    def thread_yield(self, machine: Machine) -> int:
        machine.scheduler.step()
        return 0

    def waitable_set_new(self, machine: Machine) -> int:
        return machine.add(WAITABLE_SET, WaitableSet())

    def waitable_set_wait(self, machine: Machine, handle: int, pointer: int) -> int:
        return self._report(machine, wait(machine, handle), pointer)

    def waitable_set_poll(self, machine: Machine, handle: int, pointer: int) -> int:
        group = machine.get(WAITABLE_SET, handle)
        machine.scheduler.step()
        return self._report(machine, group.take_event(), pointer)

    def waitable_set_drop(self, machine: Machine, handle: int) -> None:
        if machine.get(WAITABLE_SET, handle).members:
            raise Trap("it dropped a waitable set that is not empty")
        machine.drop(WAITABLE_SET, handle)

    def waitable_join(self, machine: Machine, handle: int, group: int) -> None:
        machine.get(WAITABLE, handle).join(machine.get(WAITABLE_SET, group) if group else None)

    def subtask_cancel(self, machine: Machine, handle: int) -> int:
        return self._subtask(machine, handle).cancel()

    def subtask_drop(self, machine: Machine, handle: int) -> None:
        if not self._subtask(machine, handle).is_over:
            raise Trap("it dropped a call that has not ended")
        machine.drop(WAITABLE, handle)

    def stream_new(self, machine: Machine) -> int:
        kind = self._of.kind
        assert isinstance(kind, StreamType)
        writer = WritableEnd(machine, kind, elements := codec(kind.element))
        reader = ReadableEnd(machine, kind, elements, writer)
        reader.handle, writer.handle = (machine.add(WAITABLE, end) for end in (reader, writer))
        return reader.handle | writer.handle << 32

    def stream_read(self, machine: Machine, handle: int, pointer: int, count: int = 1) -> int:
        return self._copy(machine, self._end(machine, handle, ReadableEnd), pointer, count)

    def stream_write(self, machine: Machine, handle: int, pointer: int, count: int = 1) -> int:
        return self._copy(machine, self._end(machine, handle, WritableEnd), pointer, count)

    def stream_cancel_read(self, machine: Machine, handle: int) -> int:
        return self._end(machine, handle, ReadableEnd).cancel()

    def stream_cancel_write(self, machine: Machine, handle: int) -> int:
        return self._end(machine, handle, WritableEnd).cancel()

    def stream_drop_readable(self, machine: Machine, handle: int) -> None:
        self._end(machine, handle, ReadableEnd).check_droppable()
        machine.drop(WAITABLE, handle)

    def stream_drop_writable(self, machine: Machine, handle: int) -> None:
        end = self._end(machine, handle, WritableEnd)
        end.check_droppable()
        end.drop()
        machine.drop(WAITABLE, handle)

    @property
    def _resource(self) -> str:
        assert isinstance(self._of.kind, HandleType)
        return self._of.kind.resource

    def _report(self, machine: Machine, event: Event, pointer: int) -> int:
        memory = machine.boundary(self._of.options)
        memory.check(pointer, _EVENT.size, 4)
        memory.pack(_EVENT, pointer, *event[1:])
        return event[0]

    def _subtask(self, machine: Machine, handle: int) -> Subtask:
        if not isinstance(subtask := machine.get(WAITABLE, handle), Subtask):
            raise Trap(f"it passed {handle}, which is not the handle of a call")
        return subtask

    def _end(self, machine: Machine, handle: int, side: type[E]) -> E:
        if not isinstance(end := machine.get(WAITABLE, handle), side) or end.kind != self._of.kind:
            raise Trap(f"it passed {handle}, which is not that end of a {self._of.kind}")
        return end

    def _copy(self, machine: Machine, end: End, pointer: int, count: int) -> int:
        end.begin(machine.boundary(self._of.options), pointer, count)
        if not end.has_event():
            if self._of.options.is_async:
                return BLOCKED
            machine.scheduler.run(end.has_event)
        return end.take_event()[2]
