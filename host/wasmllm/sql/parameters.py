"""A statement's parameters, found as SQLite finds them, and a way to take more than it does."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import apsw

MOST = 250_000
"""As in Debian's SQLite. apsw's was built for 32,766."""

_FUNCTION = "wasmllm_parameter"
_LETTER = r"[\w$\x80-\U0010ffff]"
_TOKEN = re.compile(
    rf"""(?P<blank> [ \t\n\f\r\ufeff]+ | --[^\n]* | /\*(?=.).*?(?:\*/|\Z) )
    | (?:'[^']*')+ | (?:"[^"]*")+ | (?:`[^`]*`)+ | \[[^\]]*\]
    | (?P<parameter> \?[0-9]* | [:@$](?:{_LETTER}|::)+(?:\([^)\s]*\))? )
    | {_LETTER}+ | .""",
    re.VERBOSE | re.DOTALL,
)


def numbered_tokens(text: str) -> Iterator[tuple[re.Match[str], int | None]]:
    """Each with its number, if it is a parameter."""
    numbers: dict[str, int] = {}
    highest = 0
    for match in _TOKEN.finditer(text):
        if not (word := match["parameter"]):
            yield match, None
            continue
        if word == "?":
            number = highest + 1
        else:
            number = int(word[1:]) if word[0] == "?" else numbers.setdefault(word, highest + 1)
        highest = max(highest, number)
        yield match, number


def count(text: str) -> int:
    return max((number or 0 for _, number in numbered_tokens(text)), default=0)


@contextmanager
def as_calls(
    connection: apsw.Connection, text: str, values: Sequence[Any]
) -> Iterator[tuple[str, Sequence[Any]]]:
    """The same statement, in which a function gives the values that SQLite has no numbers for.

    Like a parameter, its result is a constant with neither affinity nor collation.
    """
    if (wanted := count(text)) != len(values):
        raise apsw.SQLError(f"it takes {wanted} parameters, and got {len(values)}")
    if wanted > MOST:
        raise apsw.SQLError(f"too many SQL variables: a statement takes at most {MOST:,}")
    bound = connection.limit(apsw.SQLITE_LIMIT_VARIABLE_NUMBER)
    pieces, highest = [], 0
    for match, number in numbered_tokens(text):
        if number is None:
            pieces.append(match[0])
        elif number > bound:
            pieces.append(f" {_FUNCTION}({number}) ")
        else:
            # SQLite looks through all the parameters before one that has a number or a name.
            pieces.append("? " if number == highest + 1 else f"?{number} ")
            highest = max(highest, number)
    connection.create_scalar_function(_FUNCTION, lambda n: values[n - 1], 1, deterministic=True)  # type: ignore
    try:
        yield "".join(pieces), values[:highest]
    finally:
        connection.create_scalar_function(_FUNCTION, None, 1)
