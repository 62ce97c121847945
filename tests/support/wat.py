"""Small components in the text format, which compile in milliseconds."""

from wasmtime import wat2wasm

from wasmllm.sandbox import types

MEMORY = """
(core module $memory
  (memory (export "memory") 1)
  (global $top (mut i32) (i32.const 1024))
  (func (export "realloc") (param i32 i32 i32) (param $size i32) (result i32)
    (local $at i32)
    (local.set $at (i32.and (i32.add (global.get $top) (i32.const 7)) (i32.const -8)))
    (global.set $top (i32.add (local.get $at) (local.get $size)))
    (drop (memory.grow
      (i32.sub (i32.add (i32.shr_u (global.get $top) (i32.const 16)) (i32.const 1)) (memory.size))))
    (local.get $at)))
(core instance $memory (instantiate $memory))
(alias core export $memory "memory" (core memory $bytes))
(alias core export $memory "realloc" (core func $realloc))
"""
OPTIONS = "(memory $bytes) (realloc $realloc)"


def write_component(path, text):
    path.write_bytes(wat2wasm(text))
    return path


def command(body, imports="", lowered=(), core_imports=""):
    """A `wasi:cli/run` component. `lowered` names core functions, which it imports from "host"."""
    exports = " ".join(f'(export "{name}" (func ${name}))' for name in lowered)
    return f"""(component {MEMORY} {imports}
      (core module $main
        (import "memory" "memory" (memory 1)) {core_imports}
        (func (export "run") (result i32) {body}))
      (core instance $main (instantiate $main
        (with "memory" (instance $memory)) (with "host" (instance {exports}))))
      (func $run (result (result)) (canon lift (core func $main "run")))
      (instance $run (export "run" (func $run)))
      (export "wasi:cli/run@0.2.0" (instance $run)))"""


class Speller:
    """Records and the like must be exported by name before a function may use them."""

    def __init__(self):
        self._names = {}
        self._declarations, self._fresh = [], []

    def __call__(self, kind):
        match kind:
            case None:
                return ""
            case str():
                return kind
            case types.ListType():
                return f"(list {self(kind.element)})"
            case types.OptionType():
                return f"(option {self(kind.payload)})"
            case types.StreamType():
                return f"({'future' if kind.is_future else 'stream'} {self(kind.element)})"
            case types.TupleType():
                return f"(tuple {' '.join(map(self, kind.elements))})"
            case types.ResultType():
                return f"(result {self(kind.ok)} {f'(error {self(kind.err)})' if kind.err else ''})"
            case types.HandleType():
                return f"({'own' if kind.owned else 'borrow'} {self.resource(kind)})"
        if kind not in self._names:
            self._name(kind, self._definition(kind))
        return self._names[kind]

    def resource(self, handle):
        if handle.resource not in self._names:
            self._name(handle.resource, None, handle.name)
        return self._names[handle.resource]

    def function(self, signature, name=""):
        labels = ["self" if name.startswith("[method]") else "first"]
        labels += [f"p{index}" for index in range(len(signature.parameters))]
        parts = [
            f'(param "{x}" {self(kind)})'
            for x, kind in zip(labels, signature.parameters, strict=False)
        ]
        return " ".join([*parts, f"(result {self(signature.result)})" if signature.result else ""])

    def instance(self, name, identifier, functions):
        """An import, with the types that have been spelled since the last, and aliases of those."""
        exports = [f'(export "{key}" (func {text}))' for key, text in functions.items()]
        aliases = [f'(alias export {identifier} "{x}" (type {own}))' for x, own in self._fresh]
        members, self._declarations, self._fresh = self._declarations + exports, [], []
        return f'(import "{name}" (instance {identifier} {" ".join(members)})) {" ".join(aliases)}'

    def _definition(self, kind):
        match kind:
            case types.RecordType():
                return "record " + " ".join(f'(field "{n}" {self(t)})' for n, t in kind.fields)
            case types.VariantType():
                return "variant " + " ".join(f'(case "{n}" {self(t)})' for n, t in kind.cases)
        word = "enum" if isinstance(kind, types.EnumType) else "flags"
        return " ".join([word, *(f'"{name}"' for name in kind.names)])

    def _name(self, key, definition, name=None):
        own = self._names[key] = f"$t{len(self._names)}"
        self._fresh.append((name := name or own[1:], own))
        if definition:
            self._declarations.append(f"(type {own}_ ({definition}))")
        bound = f"(eq {own}_)" if definition else "(sub resource)"
        self._declarations.append(f'(export "{name}" (type {own} {bound}))')


def echo(kind):
    """Exports `call`, which passes a `list<kind>` to the imported `echo` and returns its answer."""
    spell, values = Speller(), types.ListType(kind)
    signature = spell.function(types.Signature((values,), values))
    return f"""(component {MEMORY}
      {spell.instance("test:echo/host@1.0.0", "$host", {"echo": signature})}
      (core func $echo (canon lower (func $host "echo") {OPTIONS}))
      (core module $main
        (import "host" "echo" (func $echo (param i32 i32 i32)))
        (func (export "call") (param i32 i32) (result i32)
          (call $echo (local.get 0) (local.get 1) (i32.const 8))
          (i32.const 8)))
      (core instance $main (instantiate $main
        (with "host" (instance (export "echo" (func $echo))))))
      (func $call {signature} (canon lift (core func $main "call") {OPTIONS}))
      (instance $guest (export "call" (func $call)))
      (export "test:echo/guest@1.0.0" (instance $guest)))"""


# Returns without a response, but loads and runs.
SILENT = """(component
  (import "wasi:http/types@0.2.0" (instance $types
    (export "incoming-request" (type (sub resource)))
    (export "response-outparam" (type (sub resource)))))
  (alias export $types "incoming-request" (type $request))
  (alias export $types "response-outparam" (type $outparam))
  (core module $main (func (export "handle") (param i32 i32)))
  (core instance $main (instantiate $main))
  (func $handle (param "request" (own $request)) (param "response-out" (own $outparam))
    (canon lift (core func $main "handle")))
  (instance $handler (export "handle" (func $handle)))
  (export "wasi:http/incoming-handler@0.2.0" (instance $handler)))"""
