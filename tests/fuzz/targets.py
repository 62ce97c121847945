"""What is fuzzed. A target takes any bytes, and raises only if the host is at fault."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from unittest import mock

from wasmtime import wat2wasm

from tests.fuzz import schemas
from tests.fuzz.puppet import Puppet
from tests.support import formats, wat
from tests.support.guests import ROOT
from tests.support.mirror import HEAP, TooLarge, mirrors
from tests.support.values import plain
from wasmllm.apps.host import _INTERFACES
from wasmllm.config.limits import Limits
from wasmllm.config.manifest import load_manifest
from wasmllm.errors import ComponentError, ConfigError
from wasmllm.http import Router
from wasmllm.sandbox import RUN, Exit, Guest, Record, Sandbox, Variant, compiler, wit
from wasmllm.wasi.http import HANDLERS

SHAPES = """package test:shapes@1.0.0;
interface shapes {
    flags few { a, b, c }
    enum side { left, right }
    variant number { none, a(s8), b(f32), c(s64), d(f64), letter(char), word(string) }
    record entry { name: string, on: bool, set: few, side: side, size: u16, value: number }
    type flat = tuple<number, option<result<u32, list<u8>>>, list<entry>>;
    type wide = tuple<entry, entry, list<option<number>>, list<s16>>;
}"""
VERSION_1 = b"""spin_manifest_version = "1"
name = "old"
version = "1"
trigger = { type = "http", base = "/b" }
variables = { key = { default = "x", secret = true } }
[[component]]
id = "a"
source = { url = "http://localhost/a.wasm", digest = "sha256:%b" }
config = { key = "{{ key }}" }
trigger = { route = "/:a.:b/...", executor = { type = "wagi", argv = "a ${ARGS}" } }
""" % (b"0" * 64)


@dataclass(frozen=True)
class Target:
    run: Callable[[bytes], None]
    seeds: list[bytes]


def boundary(folder, stack):
    """Calls of every host function and built-in, with any arguments and in any order."""
    puppet = Puppet(stack.enter_context(Sandbox()), folder, stack)
    return Target(puppet.run, puppet.seeds())


def binaries(folder, stack):
    """Modules and components, from the file to an instance that runs."""
    sandbox, path = stack.enter_context(Sandbox()), folder / "fuzzed.wasm"
    stack.enter_context(mock.patch.object(compiler, "_directory", return_value=None))

    def run(content):
        path.write_bytes(content)
        guest = Guest("fuzzed", Limits(instance_memory_mib=8), timeout=1)
        with suppress(ComponentError, Exit), closing(sandbox.load(path, _INTERFACES)) as program:
            program.require_any([RUN, *HANDLERS])
            with program.instantiate(guest) as instance:
                instance.call(*RUN)

    texts = [wat.command("(i32.const 0)"), wat.SILENT, wat.echo(_shapes()["flat"]())]
    texts.append(f"(component {texts[0]} (instance (instantiate 0)))")
    built = [formats.built(name).read_bytes() for name in ("old-abi", "wasi-3")]
    return Target(run, [*(bytes(wat2wasm(text)) for text in texts), *built])


def values(folder, stack):
    """Any memory, lifted by us and by wasmtime: both give the same value, or both trap."""
    sandbox, shapes = stack.enter_context(Sandbox()), _shapes()
    pairs = [
        list(stack.enter_context(mirrors(sandbox, folder / "mirror.wasm", shapes[name]())))
        for name in ("flat", "wide")
    ]

    def run(data):
        ours, theirs = pairs[len(data) % 2]
        image = data[:144].ljust(HEAP, b"\0") + data[144:]
        with suppress(TooLarge):
            assert plain(ours.lift(image)) == plain(theirs.lift(image))

    word = Variant("word", "é")
    entry = Record(name="name", on=True, set={"b"}, side="right", size=9, value=word)
    examples = [(word, 7, [entry]), (entry, entry, [None, word], [-1])]
    images = [pair[0].lower(value) for pair, value in zip(pairs, examples, strict=True)]
    seeds = [image[:144] + image[HEAP:] for image in images]
    return Target(run, [seed + bytes((len(seed) + i) % 2) for i, seed in enumerate(seeds)])


def interfaces(folder, stack):
    """The reader of WIT."""

    def run(data):
        with suppress(SyntaxError):
            for declared in wit.parse([data.decode(errors="replace")]).values():
                for build in [*declared.types.values(), *declared.functions.values()]:
                    build()

    files = ["deps/wasi-io/io.wit", "formats/spin-key-value/key-value.wit", "worlds.wit"]
    return Target(run, [SHAPES.encode(), *((ROOT / "wit" / name).read_bytes() for name in files)])


def manifests(folder, stack):
    """spin.toml in both versions, as far as its routes."""
    path = folder / "spin.toml"

    def run(data):
        path.write_bytes(data)
        with suppress(ConfigError):
            Router([load_manifest(path)]).find("localhost", "/b/one.two/three")

    examples = sorted(ROOT.glob("examples/*/spin.toml"))
    return Target(run, [VERSION_1, *(each.read_bytes() for each in examples)])


def grammars(folder, stack):
    """From a schema to its grammar, and on to a text that the grammar lets through."""
    return Target(schemas.check, schemas.seeds())


def _shapes():
    return wit.parse([SHAPES])["test:shapes/shapes@1.0.0"].types


TARGETS = {
    each.__name__: each for each in (boundary, binaries, values, interfaces, manifests, grammars)
}
