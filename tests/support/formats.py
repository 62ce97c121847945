"""The app of c_guests/ in every format, built by clang once for each content."""

import functools
import hashlib
import subprocess
from pathlib import Path

from filelock import FileLock
from wasmtime import wat2wasm

from tests.support import wat
from tests.support.guests import CACHE
from wasmllm.apps.host import _INTERFACES
from wasmllm.sandbox import binary, types, wit
from wasmllm.sandbox.core.outline import Outline
from wasmllm.sandbox.interface import Offer
from wasmllm.sandbox.versions import lineage

SOURCE = Path(__file__).parent / "c_guests"
_OCTOBER = ("streams.c", 'VERSION="0.2.0-rc-2023-10-18"', "OCTOBER")
_NOVEMBER = ("streams.c", 'VERSION="0.2.0-rc-2023-11-10"')
FORMATS = {
    "old-abi": ("whole.c", "OLD_ABI"),
    "inbound-module": ("whole.c",),
    "inbound-component": ("whole.c", "COMPONENT"),
    "october-module": _OCTOBER,
    "october-component": (*_OCTOBER, "COMPONENT"),
    "november-module": _NOVEMBER,
    "november-component": (*_NOVEMBER, "COMPONENT"),
    "wasi-2-module": ("streams.c", 'VERSION="0.2.3"'),
    "wasi-3": ("async.c", 'VERSION="0.3.0"', "COMPONENT"),
    "wasi-3-candidate": ("async.c", 'VERSION="0.3.0-rc-2026-03-15"', "COMPONENT"),
    "wagi": ("command.c",),
}
_ROOMY_MEMORY = wat.MEMORY.replace('"memory") 1', '"memory") 5').replace("1024", str(4 << 16))
"""The stack and the data of a C module lie below its heap."""


@functools.cache
def built(name):
    file, *definitions = FORMATS[name]
    inputs = [SOURCE / file, SOURCE / "app.h", Path(__file__), Path(wat.__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    path = CACHE / f"{name}-{digest}.wasm"
    command = ["clang", "--target=wasm32-wasi", "-O1", "-s", SOURCE / file]
    command += [f"-D{definition}" for definition in definitions]
    command += [] if name == "wagi" else ["-nostdlib", "-mbulk-memory", "-Wl,--no-entry"]
    command += ["-Wl,--import-memory"] * ("COMPONENT" in definitions)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            subprocess.run([*command, "-o", partial := path.with_suffix(".partial")], check=True)
            if "COMPONENT" in definitions:
                partial.write_bytes(_wrapped(partial.read_bytes()))
            partial.replace(path)
    return path


def _wrapped(module):
    """The text format cannot hold a binary module, so this one takes the place of an empty one."""
    component = bytes(wat2wasm(_component(module)))
    *_, empty = (part for kind, part in binary.sections(component) if kind == binary.MODULE_SECTION)
    return component.replace(binary.encode_block(bytes(empty)), binary.encode_block(module))


def _component(module):
    """Around a module whose imports are named by interface, or spell out a built-in."""
    outline, offer, spell = Outline(module), Offer(_INTERFACES), wat.Speller()
    [export] = (name for name in outline.exports if "#" in name)
    interface, function = export.split("#")
    declared = next(
        x for name, x in wit.declarations().items() if lineage(name) == lineage(interface)
    )
    signature, is_async = declared.functions[function](), "@0.3" in interface
    wanted = {"fermyon:spin/http-types": []} if "inbound" in interface else {}
    for each in sorted(outline.imports, key=lambda each: "wasi:io" not in each.module):
        wanted.setdefault(each.module, []).append(each.name)
    builtins, parts, arguments = wanted.pop("builtins", []), [], []
    del wanted["env"]
    for number, (name, functions) in enumerate(wanted.items()):
        declarations, definitions = {}, {}
        for each in functions:
            plain = each.removeprefix("[async-lower]")
            if each.startswith("[resource-drop]"):
                handle = offer.resource(name, each.removeprefix("[resource-drop]"))
                definitions[each] = f"resource.drop {spell.resource(handle)}"
            else:
                word = "async" * (plain != each)
                text = spell.function(offer.find(name, plain).signature(plain), plain)
                declarations[plain] = f"{word} {text}"
                definitions[each] = f'lower (func $i{number} "{plain}") {word} {wat.OPTIONS}'
        if "types" in name:
            spell.function(signature)
        parts.append(spell.instance(name, f"$i{number}", declarations))
        arguments.append(_instance(name, definitions, parts))
    if is_async:
        ending = offer.find("wasi:http/types@0.3.0", "[static]response.new")
        _, _, trailers = ending.signature("[static]response.new").parameters
        receipt = types.StreamType(types.ResultType(None, signature.result.err), is_future=True)
        parts.append(f"(type $bytes (stream u8)) (type $ending {spell(trailers)})")
        parts.append(f"(type $receipt {spell(receipt)}) (type $result {spell(signature.result)})")
        arguments.append(_instance("builtins", {x: _builtin(x) for x in builtins}, parts))
    options = 'async (callback (core func $main "callback"))' * is_async
    return f"""(component {_ROOMY_MEMORY}
      {" ".join(parts)}
      (core module $main)
      (core instance $main
        (instantiate $main (with "env" (instance $memory)) {" ".join(arguments)}))
      (func $export {"async" * is_async} {spell.function(signature)}
        (canon lift (core func $main "{export}") {wat.OPTIONS} {options}))
      (instance $export (export "{function}" (func $export)))
      (export "{interface}" (instance $export)))"""


def _builtin(name):
    if name.startswith("task.return"):
        return "task.return (result $result) (memory $bytes)"
    takes_memory = name.split()[0].endswith((".read", ".write", ".wait", ".poll"))
    return f"{name} {'(memory $bytes)' * takes_memory}"


def _instance(name, definitions, parts):
    exports = []
    for key, definition in definitions.items():
        exports.append(f'(export "{key}" (func $f{len(parts)}))')
        parts.append(f"(core func $f{len(parts)} (canon {definition}))")
    return f'(with "{name}" (instance {" ".join(exports)}))'


def write_app(path, sources, grants):
    """An app in which each of `sources` has the route of its name, and these lines in its table."""
    lines = ["spin_manifest_version = 2", 'application.name = "app"']
    for name, source in sources.items():
        lines += [f'[[trigger.http]]\nroute = "/{name}/..."\ncomponent = "{name}"']
        lines += ['executor.type = "wagi"'] * (name == "wagi")
        lines += [f"[component.{name}]\nsource = '{source}'\n{grants}"]
    path.write_text("\n".join(lines), "utf-8")
    return path
