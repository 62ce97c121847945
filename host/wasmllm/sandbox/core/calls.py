"""Calls across the boundary: a guest's to the host, and the host's to a guest."""

from collections.abc import Callable, Sequence
from typing import Any

from wasmllm.sandbox.core.codecs import Codec, Members, codec
from wasmllm.sandbox.core.ends import RETURNED, STARTED, WAITABLE, Subtask
from wasmllm.sandbox.core.machine import Boundary, Machine
from wasmllm.sandbox.core.native import Body
from wasmllm.sandbox.core.plan import PREVIEW_1, CoreType, Lifted, Lowered
from wasmllm.sandbox.core.streams import Pending
from wasmllm.sandbox.core.tasks import NO_EVENT, Event, Task
from wasmllm.sandbox.guest import Trap
from wasmllm.sandbox.interface import Answer
from wasmllm.sandbox.types import Signature, StreamType

WAITABLE_SET = "waitable set"
MAX_FLAT = 16

_MAX_FLAT_ASYNC = 4
_EXIT, _YIELD, _WAIT = range(3)


class Passed:
    """Values that cross as core values, or behind one pointer if they are more than `most`."""

    def __init__(self, values: Codec, most: int) -> None:
        self.values = values
        self.is_indirect = len(values.flat) > most
        self.flat = "i" if self.is_indirect else values.flat

    def lift(self, boundary: Boundary, flat: Sequence[int]) -> Any:
        if self.is_indirect:
            boundary.check(flat[0], self.values.size, self.values.alignment)
            value = self.values.load(boundary, flat[0])
        else:
            value = self.values.lift(boundary, iter(flat))
        boundary.machine.commit()
        return value

    def store(self, boundary: Boundary, value: Any, pointer: int) -> None:
        boundary.check(pointer, self.values.size, self.values.alignment)
        self.values.store(boundary, value, pointer)


def require_leave(machine: Machine) -> None:
    if not machine.may_leave:
        raise Trap("it called the host while it allocated or freed a value")


def lower(signature: Signature, answer: Answer, target: Lowered) -> tuple[CoreType, Body]:
    """The core function through which a guest calls `answer`."""
    options, is_async = target.options, target.options.is_async
    # Older linkers run a module's constructors in each export, even in its allocator.
    is_confined = target.interface != PREVIEW_1
    parameters = Passed(Members(signature.parameters), _MAX_FLAT_ASYNC if is_async else MAX_FLAT)
    result = Passed(codec(signature.result), 0 if is_async else 1)
    is_future = isinstance(signature.result, StreamType)

    def deliver(boundary: Boundary, value: Any, flat: Sequence[int]) -> int | None:
        bits = None
        if result.is_indirect:
            result.store(boundary, value, flat[-1])
        elif result.flat:
            [bits] = result.values.lower(boundary, value)
        boundary.machine.guest.transit.settle()
        return bits

    def call(machine: Machine, *flat: int) -> int | None:
        if is_confined:
            require_leave(machine)
        boundary = machine.boundary(options)
        value = answer(machine.guest, [*parameters.lift(boundary, flat)] if flat else [])
        if is_future or not isinstance(value, Pending):
            bits = deliver(boundary, value, flat)
            return RETURNED if is_async else bits
        outcome: list[int | None] = []
        subtask = Subtask(machine, value, lambda x: outcome.append(deliver(boundary, x, flat)))
        machine.scheduler.start(subtask)
        machine.guest.transit.settle()
        if is_async:
            subtask.handle = machine.add(WAITABLE, subtask)
            return STARTED | subtask.handle << 4
        machine.scheduler.run(subtask.has_event)
        return outcome[0]

    results = "i" if is_async else "" if result.is_indirect else result.flat
    return CoreType(parameters.flat + "i" * result.is_indirect, results), call


def wait(machine: Machine, handle: int) -> Event:
    group = machine.get(WAITABLE_SET, handle)
    machine.scheduler.run(group.has_event)
    event: Event = group.take_event()
    return event


class Entry:
    """An exported function."""

    def __init__(self, lifted: Lifted, signature: Signature) -> None:
        self._function, self._options = lifted.function, lifted.options
        self._result_type = signature.result
        self._parameters = Passed(Members(signature.parameters), MAX_FLAT)
        self._result = Passed(codec(signature.result), 1)
        status = "i" if lifted.options.callback else ""
        results = status if lifted.options.is_async else self._result.flat
        self.type = CoreType(self._parameters.flat, results)

    def call(
        self, machine: Machine, arguments: Sequence[object], on_return: Callable[[Any], object]
    ) -> Any:
        options, values = self._options, self._parameters.values
        boundary = machine.boundary(options)
        if self._parameters.is_indirect:
            flat: Sequence[int] = [boundary.allocate(values.size, values.alignment)]
            values.store(boundary, arguments, flat[0])
        else:
            flat = values.lower(boundary, arguments)
        machine.guest.transit.settle()
        if options.is_async:
            machine.task = task = Task(self._result_type, on_return)
            self._drive(machine, machine.call(self._function, *flat))
            if not task.has_returned:
                raise Trap("its async function ended without a result")
            result = task.result
        else:
            bits = machine.call(self._function, *flat)
            on_return(result := self._result.lift(boundary, [bits]))
            if options.post_return:
                machine.call_confined(options.post_return, *[bits] * len(self._result.flat))
        machine.scheduler.finish()
        return result

    def _drive(self, machine: Machine, status: int) -> None:
        while (callback := self._options.callback) and (code := status & 0xF) != _EXIT:
            machine.guest.pace()
            if code == _WAIT:
                event = wait(machine, status >> 4)
            elif code == _YIELD:
                machine.scheduler.step()
                event = NO_EVENT
            else:
                raise Trap(f"its async function gave the unknown status {code}")
            status = machine.call(callback, *event)
