"""A filter on metadata, as a condition on the column `number`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from wasmllm_sdk.collection._types import Where
from wasmllm_sdk.sqlite import Value

_RANGES = {"$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
_JOINS = {"$and": ("AND", "1"), "$or": ("OR", "0")}


@dataclass(frozen=True)
class Condition:
    """Keys and values are only ever parameters."""

    sql: str
    parameters: list[Value] = field(default_factory=list)


def condition(table: str, where: Where) -> Condition:
    if not isinstance(where, Mapping):
        raise TypeError(f"a filter must be a dict, not {type(where).__name__}")
    parts = []
    for key, wanted in where.items():
        if not isinstance(key, str):
            raise TypeError(f"a filter's keys must be strings, not {type(key).__name__}")
        if key in _JOINS:
            parts.append(join(key, [condition(table, each) for each in _listed(key, wanted)]))
        elif key.startswith("$"):
            raise ValueError(f"a filter has `{key}` in the place of a key, `$and` or `$or`")
        else:
            tests = wanted if isinstance(wanted, Mapping) and wanted else {"$eq": wanted}
            parts += [_compare(table, key, *test) for test in tests.items()]
    return join("$and", parts)


def matches_all(where: Where) -> bool:
    """Whether a valid filter holds with no key tested, as one built from an empty list may."""
    return all(
        key in _JOINS and (all if key == "$and" else any)(map(matches_all, _listed(key, wanted)))
        for key, wanted in where.items()
    )


def join(operator: str, parts: list[Condition]) -> Condition:
    word, of_none = _JOINS[operator]
    sql = f" {word} ".join(part.sql for part in parts) or of_none
    return Condition(f"({sql})", [value for part in parts for value in part.parameters])


def marks(count: int) -> str:
    return ", ".join("?" * count)


def _compare(table: str, key: str, operator: str, operand: object) -> Condition:
    if operator in ("$in", "$nin"):
        values = [_scalar(key, each) for each in _listed(operator, operand)]
        test = f"value IN ({marks(len(values))})"
    elif operator in ("$eq", "$ne"):
        values, test = [_scalar(key, operand)], "value = ?"
    elif operator in _RANGES:
        # SQLite would put every text above every number.
        values = [_scalar(key, operand), isinstance(operand, str)]
        test = f"value {_RANGES[operator]} ? AND (typeof(value) = 'text') = ?"
    else:
        raise ValueError(f"`{operator}` is none of $eq, $ne, $in, $nin, {', '.join(_RANGES)}")
    among = "NOT IN" if operator in ("$ne", "$nin") else "IN"
    numbers = f"SELECT number FROM {table}_fields WHERE key = ? AND {test}"
    return Condition(f"number {among} ({numbers})", [key, *values])


def _listed(operator: str, operand: object) -> list[Where]:
    if not isinstance(operand, list | tuple | set | frozenset):
        raise TypeError(f"`{operator}` takes a list, not {type(operand).__name__}")
    return list(operand)


def _scalar(key: str, value: object) -> Value:
    if not isinstance(value, str | int | float):
        raise TypeError(
            f"a filter compares `{key}` with a text, a number or a bool, not with "
            f"{type(value).__name__}; for one of several values, use `$in`"
        )
    return value
