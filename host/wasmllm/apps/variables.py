"""Where an app's variables get their values."""

import io
import json
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from dotenv.parser import parse_stream
from dotenv.variables import parse_variables

from wasmllm.config.manifest import Manifest
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.config.schema import convert, is_stream, read_text, read_toml, suggest
from wasmllm.config.spin_tables import EnvironmentProvider, StaticProvider
from wasmllm.errors import ConfigError

DOTENV = ".env"
MAX_VALUE_LENGTH = 4 << 20
MAX_SUBSTITUTED_LENGTH = 64 << 10

_PREFIX = EnvironmentProvider().prefix


def read_flags(flags: Iterable[str]) -> dict[str, str]:
    """Spin's forms: NAME=VALUE, NAME=@FILE, @FILE.toml and @FILE.json. The last one given wins."""
    values: dict[str, str] = {}
    for flag in flags:
        name, equals, value = flag.partition("=")
        if flag.startswith("@"):
            values |= _read_table(Path(flag[1:]))
        elif name and equals:
            values[name] = read_text(Path(value[1:])) if value.startswith("@") else value
        else:
            raise ConfigError("write --variable as NAME=VALUE, NAME=@FILE or @FILE.toml")
    return values


def names_stream(flag: str) -> bool:
    """Whether a flag for `read_flags` can be read only once."""
    value = flag if flag.startswith("@") else flag.partition("=")[2]
    return value.startswith("@") and is_stream(Path(value[1:]))


def resolve(
    manifest: Manifest, config: RuntimeConfig, flags: Mapping[str, str], folders: Sequence[Path]
) -> dict[str, str]:
    """The value of each variable that the app declares. `folders` may each hold a `.env`."""
    values: dict[str, str] = {}
    sources = _sources(manifest, config, flags, folders)
    while len(values) < len(manifest.variables) and (source := next(sources, None)) is not None:
        values = {name: source[name] for name in manifest.variables if name in source} | values
    for name, variable in manifest.variables.items():
        if (value := values.get(name, variable.default)) is None:
            raise ConfigError(
                f"the variable `{name}` has no value; pass `--variable {name}=VALUE`, or set "
                f"{_PREFIX}_{name.upper()} in the environment or in {DOTENV}"
            )
        if re.search("[\ud800-\udfff]", value):
            raise ConfigError(f"the value of the variable `{name}` is not UTF-8; encode it as text")
        values[name] = value
    return values


def expand(template: str, values: Mapping[str, str]) -> str:
    """Fill in each `{{ name }}`. A value is never searched for further ones."""
    first, *rest = template.split("{{")
    parts, length = [first], 0
    for part in rest:
        name, closed, literal = part.partition("}}")
        if not closed:
            raise ConfigError("a `{{` is never closed; write `{{ name }}`")
        if (name := name.strip()) not in values:
            remedy = suggest(name, values) if values else "declare it there"
            raise ConfigError(f"`{name}` is not under `[variables]`; {remedy}")
        if (length := length + len(values[name])) > MAX_VALUE_LENGTH:
            raise ConfigError(f"a value grows to over {MAX_VALUE_LENGTH >> 20} MiB; mount a file")
        parts += [values[name], literal]
    return "".join(parts)


def _sources(
    manifest: Manifest, config: RuntimeConfig, flags: Mapping[str, str], folders: Sequence[Path]
) -> Iterator[Mapping[str, str]]:
    """Strongest first. One that is not needed is not read."""
    scoped = {name: f"{manifest.name}.{name}" for name in manifest.variables}
    yield {name: flags[key] for name, key in scoped.items() if key in flags}
    yield flags
    for provider in config.tables.variables_provider:
        if isinstance(provider, StaticProvider):
            yield provider.values
        elif isinstance(provider, EnvironmentProvider):
            yield _under(provider.prefix, os.environ)
            if provider.dotenv_path:
                yield _read_dotenv(config.resolve(provider.dotenv_path), provider.prefix)
        else:
            raise ConfigError(
                f"the variables provider `{provider.type}` is not served; remove it from "
                f"{config.file}, and give the values as {_PREFIX}_<NAME> or in a `static` provider"
            )
    yield _under(_PREFIX, os.environ)
    for folder in folders:
        if (folder / DOTENV).is_file():  # A virtual environment may have this name too.
            yield _read_dotenv(folder / DOTENV, _PREFIX)


def _under(prefix: str, environment: Mapping[str, str]) -> dict[str, str]:
    start = f"{prefix}_"
    named = {
        key.removeprefix(start): environment[key] for key in environment if key.startswith(start)
    }
    return {name.lower(): value for name, value in named.items() if name.isupper()}


def _read_dotenv(path: Path, prefix: str) -> dict[str, str]:
    """Other programs share the file, so only a fault in one of our own lines is an error."""
    values: dict[str, str] = {}
    for line in parse_stream(io.StringIO(read_text(path))):
        written = line.original.string
        if line.key is not None and line.value is not None:
            literal = written.partition("=")[2].lstrip().startswith("'") or "${" not in line.value
            values[line.key] = line.value if literal else _substitute(line.value, values, path)
        elif (line.error or line.key) and f"{prefix}_" in written:
            number = line.original.line + written[: -len(written.lstrip())].count("\n")
            raise ConfigError(f"{path}, line {number}: write NAME=VALUE, and close any quotes")
    return _under(prefix, values)


def _substitute(value: str, earlier: dict[str, str], path: Path) -> str:
    known, parts, length = ChainMap(os.environ, earlier), [], 0
    for atom in parse_variables(value):
        parts.append(atom.resolve(known))
        if (length := length + len(parts[-1])) > MAX_SUBSTITUTED_LENGTH:
            raise ConfigError(
                f"{path}: a value with `${{NAME}}` in it grows to over "
                f"{MAX_SUBSTITUTED_LENGTH >> 10} KiB; use `--variable NAME=@FILE`"
            )
    return "".join(parts)


def _read_table(path: Path) -> dict[str, str]:
    if path.suffix == ".toml":
        return convert(read_toml(path), dict[str, str], path)
    if path.suffix != ".json":
        raise ConfigError(f"a file of variables ends in .toml or .json, and {path} does not")
    try:
        return convert(json.loads(read_text(path)), dict[str, str], path)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
