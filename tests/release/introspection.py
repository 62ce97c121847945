"""Prints facts about whichever wasmllm it imports: Python names, commands and config keys.

It names no private module or class, so that those can move. See surface.py for what a fact is.
"""

import dis
import enum
import importlib
import inspect
import json
import pkgutil
import runpy
import types
import typing
from unittest.mock import patch

import click
import msgspec
from msgspec import inspect as schema

PROTOCOLS = "aenter aexit aiter anext call contains enter exit getitem iter len next"
SPECIAL_METHODS = {f"__{name}__" for name in PROTOCOLS.split()}
CONFIG_ROOTS = {
    "config": {"llm_compute", "models"},
    "manifest": {"spin_manifest_version", "application"},
    "manifest's HTTP trigger": {"route", "static_response"},
    "manifest's HTTP settings": {"base"},
    "manifest of version 1": {"spin_version", "component"},
}
"""Each is the smallest table that has these keys."""

facts = {}


def note(*path, value=True):
    facts[" > ".join(map(str, path))] = value


def note_default(path, default):
    if isinstance(default, str | int | float | tuple | list | None):
        note(*path, "default", value=json.dumps(default, default=str))


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("wasmllm")


def describe_module(name, with_submodules):
    module = importlib.import_module(name)
    for export in module.__all__:
        path, thing = ("python", f"{name}.{export}"), getattr(module, export)
        note(*path)
        if inspect.isclass(thing) and is_ours(thing):
            describe_exported_class(path, thing)
        elif inspect.isfunction(thing):
            describe_function(path, thing)
    for child in pkgutil.iter_modules(getattr(module, "__path__", ()) if with_submodules else ()):
        if not child.name.startswith("_"):
            describe_module(f"{name}.{child.name}", with_submodules)


def is_exported(kind):
    """Such a class is described once, under its own name."""
    parts = kind.__module__.split(".")
    packages = (".".join(parts[:end]) for end in (1, 2) if end == 1 or parts[0] == "wasmllm_sdk")
    return any(
        kind.__name__ in getattr(module, "__all__", ()) and getattr(module, kind.__name__) is kind
        for module in map(importlib.import_module, packages)
    )


def describe_exported_class(path, kind):
    for base in kind.__mro__[1:]:
        if base.__module__ == "builtins" or (is_ours(base) and is_exported(base)):
            note(*path, f"is a {base.__name__}")
    if inspect.isfunction(kind.__init__) and not issubclass(kind, enum.Enum):
        describe_parameters(path, list(inspect.signature(kind.__init__).parameters.values())[1:])
    describe_members(path, kind, ())


def describe_members(path, kind, seen):
    if issubclass(kind, enum.Enum):
        for member in kind:
            note(*path, member.name, value=str(member.value))
        return
    hints = typing.get_type_hints(kind)
    ours = [base for base in kind.__mro__ if is_ours(base)]
    names = {*hints, *(name for base in ours for name in (*vars(base), *set_in_init(base)))}
    for name in names:
        if name.startswith("_") and name not in SPECIAL_METHODS:
            continue
        here, member = (*path, f".{name}"), getattr(kind, name, None)
        if inspect.isfunction(member) or inspect.ismethod(member):
            note(*here, value="method")
            unbound = inspect.isfunction(inspect.getattr_static(kind, name))
            describe_function(here, member, int(unbound), (*seen, kind))
            continue
        note(*here, value="attribute")
        if name in getattr(kind, "__required_keys__", ()):
            note(*here, "required")
        getter = getattr(member, "fget", None) or getattr(member, "func", None)
        describe_result(here, result_of(getter) if getter else hints.get(name), (*seen, kind))


def set_in_init(kind):
    constructor = vars(kind).get("__init__")
    steps = dis.get_instructions(constructor) if inspect.isfunction(constructor) else ()
    return [step.argval for step in steps if step.opname == "STORE_ATTR"]


def describe_function(path, function, skipped=0, seen=()):
    if not path[-1].startswith(".__"):  # Python fixes the parameters of those.
        describe_parameters(path, list(inspect.signature(function).parameters.values())[skipped:])
    describe_result((*path, "returns"), result_of(function), seen)


def result_of(function):
    return typing.get_type_hints(function).get("return")


def describe_parameters(path, parameters):
    for position, parameter in enumerate(parameters):
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind)
        here = (*path, f"({stars or parameter.name})")
        note(*here)
        if parameter.kind <= parameter.VAR_POSITIONAL:
            note(*here, "position", value=position)
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            note(*here, "by name")
        if parameter.default is parameter.empty and not stars:
            note(*here, "required")
        note_default(here, parameter.default)


def describe_result(path, hint, seen):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        for word in arguments:
            note(*path, repr(word))
    elif origin in (typing.Union, types.UnionType):
        for option in arguments:
            describe_result(path, option, seen)
    elif origin:
        for argument in arguments:
            describe_result((*path, "[]"), argument, seen)
    elif hint in (bool, int, float, str, bytes):
        note(*path, hint.__name__)
    elif inspect.isclass(hint) and is_ours(hint):
        if is_exported(hint):
            note(*path, hint.__name__)
        elif hint not in seen:
            describe_members(path, hint, seen)


def root_command():
    with patch.object(click.Command, "main", autospec=True, side_effect=SystemExit) as main:
        try:
            runpy.run_module("wasmllm", run_name="__main__")
        except SystemExit:
            return main.call_args.args[0]


def describe_command(path, command):
    note(*path)
    arguments = 0
    for parameter in command["params"]:
        is_option = parameter["param_type_name"] == "option"
        arguments += not is_option
        spellings = parameter["opts"] + parameter["secondary_opts"]
        for name in spellings if is_option else [f"argument {arguments}"]:
            here = (*path, name)
            note(*here, value="no value" if parameter.get("is_flag") else "a value")
            note_default(here, parameter["default"])
            if parameter["required"]:
                note(*here, "required")
            if parameter["multiple"] or parameter["nargs"] < 0:
                note(*here, "may be repeated")
            if parameter["envvar"]:
                note(*here, parameter["envvar"])
            for choice in parameter["type"].get("choices", ()):
                note(*here, repr(choice))
    for name, subcommand in command.get("commands", {}).items():
        describe_command((*path, name), subcommand)


def tables(base=msgspec.Struct):
    for kind in base.__subclasses__():
        yield from (kind, *tables(kind))


def describe_setting(path, kind):
    match kind:
        case schema.UnionType():
            for option in kind.types:
                describe_setting(path, option)
        case schema.StructType():
            table = (*path, f"{kind.tag_field} = {kind.tag}") if kind.tag else path
            note(*table, "{}")
            for field in kind.fields:
                here = (*table, "{}", field.encode_name)
                note(*here)
                if field.required:
                    note(*here, "required")
                if field.default is not None:  # None leaves the choice to the host.
                    note_default(here, field.default)
                describe_setting(here, field.type)
        case schema.DictType():
            describe_setting((*path, "*"), kind.value_type)
        case schema.CollectionType():
            describe_setting((*path, "[]"), kind.item_type)
        case schema.LiteralType():
            for word in kind.values:
                note(*path, repr(word))
        case schema.IntType() | schema.FloatType():
            here = (*path, type(kind).__name__)
            note(*here)
            for side, bounds in (("lowest", (kind.ge, kind.gt)), ("highest", (kind.le, kind.lt))):
                note(*here, side, value=next((b for b in bounds if b is not None), None))
        case schema.StrType() | schema.BoolType():
            note(*path, type(kind).__name__)


if __name__ == "__main__":
    describe_module("wasmllm", with_submodules=False)
    describe_module("wasmllm_sdk", with_submodules=True)
    root = root_command()
    with root.make_context("wasmllm", [], resilient_parsing=True) as context:
        describe_command(("wasmllm",), root.to_info_dict(context))  # Imports the tables too.
    for name, keys in CONFIG_ROOTS.items():
        found = [kind for kind in tables() if is_ours(kind) and keys <= {*kind.__struct_fields__}]
        if found:
            smallest = min(found, key=lambda kind: len(kind.__struct_fields__))
            describe_setting((name,), schema.type_info(smallest))
    print(json.dumps(facts))
