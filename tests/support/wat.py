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


def echo(kind):
    """Exports `call`, which passes a `list<kind>` to the imported `echo` and returns its answer."""
    declarations, aliases = [], []

    def spell(kind):
        """Records and the like must be exported by name before a function may use them."""
        match kind:
            case None:
                return ""
            case str():
                return kind
            case types.ListType():
                return f"(list {spell(kind.element)})"
            case types.OptionType():
                return f"(option {spell(kind.payload)})"
            case types.TupleType():
                return f"(tuple {' '.join(map(spell, kind.elements))})"
            case types.ResultType():
                return (
                    f"(result {spell(kind.ok)} {(kind.err and f'(error {spell(kind.err)})') or ''})"
                )
            case types.RecordType():
                text = "record " + " ".join(f'(field "{n}" {spell(t)})' for n, t in kind.fields)
            case types.VariantType():
                text = "variant " + " ".join(f'(case "{n}" {spell(t)})' for n, t in kind.cases)
            case _:
                word = "enum" if isinstance(kind, types.EnumType) else "flags"
                text = " ".join([word, *(f'"{name}"' for name in kind.names)])
        name = f"t{len(aliases)}"
        declarations.append(
            f'(type $_{name} ({text})) (export "{name}" (type ${name} (eq $_{name})))'
        )
        aliases.append(f'(alias export $host "{name}" (type ${name}))')
        return f"${name}"

    values = f"(list {spell(kind)})"
    signature = f'(param "values" {values}) (result {values})'
    return f"""(component {MEMORY}
      (import "test:echo/host@1.0.0"
        (instance $host {" ".join(declarations)} (export "echo" (func {signature}))))
      {" ".join(aliases)}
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
