"""A component that shows how a value was lowered into it, and has the host lift any bytes."""

from contextlib import ExitStack, closing, contextmanager

from tests.support import wat
from wasmllm.errors import ComponentError
from wasmllm.sandbox import Guest, Interface, LimitExceeded, types, wit
from wasmllm.sandbox.core.calls import MAX_FLAT, Passed
from wasmllm.sandbox.core.codecs import codec
from wasmllm.sandbox.core.plan import NUMBERS

BYTES = types.ListType("u8")
HEAP = 1024
"""An image holds the value's core values from 16 on, and from here on what was allocated."""
_GUEST = "test:mirror/guest@1.0.0"


def _text(kind):
    """Wasmtime refuses this component unless it flattens `kind` as we do."""
    spell, flat = wat.Speller(), [NUMBERS[x] for x in Passed(codec(kind), MAX_FLAT).flat]
    take = spell.function(types.Signature((kind,), None))
    places = [(number, f"(i32.const {16 + 8 * index})") for index, number in enumerate(flat)]
    stores = [f"({x}.store {at} (local.get {index}))" for index, (x, at) in enumerate(places)]
    return f"""(component {wat.MEMORY}
      {spell.instance("test:mirror/host@1.0.0", "$host", {"take": take})}
      (core func $take (canon lower (func $host "take") {wat.OPTIONS}))
      (core module $main
        (import "memory" "memory" (memory 1))
        (import "memory" "realloc" (func $realloc (param i32 i32 i32 i32) (result i32)))
        (import "host" "take" (func $take (param {" ".join(flat)})))
        (func (export "lower") (param {" ".join(flat)}) (result i32)
          {" ".join(stores)}
          (i32.store (i32.const 12)
            (call $realloc (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 0)))
          (i32.const 8))
        (func (export "lift") (param i32 i32)
          (memory.copy (i32.const 0) (local.get 0) (local.get 1))
          (call $take {" ".join(f"({x}.load {at})" for x, at in places)})))
      (core instance $main (instantiate $main (with "memory" (instance $memory))
        (with "host" (instance (export "take" (func $take))))))
      (func $lower {take} (result (list u8)) (canon lift (core func $main "lower") {wat.OPTIONS}))
      (func $lift (param "image" (list u8)) (canon lift (core func $main "lift") {wat.OPTIONS}))
      (instance $guest (export "lower" (func $lower)) (export "lift" (func $lift)))
      (export "{_GUEST}" (instance $guest)))"""


class TooLarge(Exception):
    """For the budget of a call, which is not the same on the two sides."""


class _Host:
    def take(self, value):
        self.taken = value


class Mirror:
    def __init__(self, program):
        self._program = program

    def lower(self, value):
        with self._program.instantiate(Guest("mirror")) as instance:
            return instance.call(_GUEST, "lower", value)

    def lift(self, image):
        """The value, or the class of the error if the guest is stopped."""
        guest = Guest("mirror")
        host = guest.provide(_Host())
        try:
            with self._program.instantiate(guest) as instance:
                instance.call(_GUEST, "lift", bytes(image))
        except ComponentError as error:
            if isinstance(error, LimitExceeded) or "send it in parts" in str(error):
                raise TooLarge from error
            return ComponentError
        return host.taken


@contextmanager
def mirrors(sandbox, path, kind):
    """One on our canonical ABI, and one on wasmtime's."""
    takes = types.Signature((kind,), None)
    declaration = wit.Declaration(functions={"take": lambda: takes})
    interface = Interface("test:mirror/host@1.0.0", _Host, declaration=declaration)
    wat.write_component(path, _text(kind))
    with ExitStack() as stack:
        programs = [sandbox.load(path, [interface], whole=whole) for whole in (False, True)]
        assert type(programs[0]) is not type(programs[1])
        for program in programs:
            stack.enter_context(closing(program))
            program.require(_GUEST, "lower", types.Signature((kind,), BYTES))
            program.require(_GUEST, "lift", types.Signature((BYTES,), None))
        yield map(Mirror, programs)


def damaged(image, random):
    """With a few bytes changed, where the value's own are."""
    places = [*range(16, 16 + 8 * 4), *range(16, 16 + 8 * MAX_FLAT, 8), *range(HEAP, len(image))]
    changed = bytearray(image)
    for place in random.sample(places, random.randint(1, 3)):
        changed[place] = random.choice([0, 1, 2, 0x7F, 0x80, 0xD8, 0xFF, random.randrange(256)])
    return changed
