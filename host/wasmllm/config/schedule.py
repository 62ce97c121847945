"""When a cron trigger is due."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from cronsim import CronSim, CronSimError

from wasmllm.errors import ConfigError

MAX_CHARACTERS = 1000

_SHORTHANDS = {
    "@hourly": "0 0 * * * *",
    "@daily": "0 0 0 * * *",
    "@weekly": "0 0 0 * * sun",
    "@monthly": "0 0 0 1 * *",
    "@yearly": "0 0 0 1 1 *",
}
_LONG_NAME = re.compile(
    r"\b(?=((?:sun|mon|tues|wednes|thurs|fri|satur)day|tues|thurs|january|february|march|april"
    r"|june|july|august|september|october|november|december)\b)(\w{3})\w+"
)
_YEARS = range(1970, 2101)
_YEAR_TERM = re.compile(r"(?:\*|([0-9]{4})(?:-([0-9]{4}))?)(?:/([1-9][0-9]*))?")


@dataclass(frozen=True)
class Schedule:
    """In UTC. Six or seven fields mean what they do in Spin, and five what they do in a crontab."""

    expression: str
    _fields: str
    """As cronsim reads them."""
    _years: frozenset[int]

    @classmethod
    def parse(cls, expression: str) -> Self:
        text = expression.strip().lower()
        fields = _LONG_NAME.sub(r"\2", _SHORTHANDS.get(text, text)).replace("?", "*").split()
        try:
            if len(expression) > MAX_CHARACTERS:
                raise CronSimError(f"it has over {MAX_CHARACTERS} characters")
            if len(fields) > 5:
                fields[5] = _from_zero(fields[5])
            years = _years(fields.pop() if len(fields) == 7 else "*")
            schedule = cls(expression, " ".join(fields), years)
            if schedule.after(datetime(_YEARS[0], 1, 1, tzinfo=UTC)) is None:
                raise CronSimError("no date fits it")
        except CronSimError as error:
            raise ConfigError(
                f"{expression[:100]!r} is not a schedule ({str(error).lower()}); write the second, "
                'minute, hour, day, month and weekday, as in "0 30 3 * * Mon-Fri"'
            ) from None
        return schedule

    def after(self, moment: datetime) -> datetime | None:
        """None if it is never due again."""
        while year := min((x for x in self._years if x >= moment.year), default=None):
            start = max(moment, datetime(year, 1, 1, tzinfo=UTC) - timedelta(seconds=1))
            times = CronSim(self._fields, start)
            if len(self._fields.split()) == 6:
                times.day_and = True  # In a crontab, either the day or the weekday will do.
            if (due := next(times, None)) is None or due.year in self._years:
                return due
            moment = due
        return None


def _from_zero(weekdays: str) -> str:
    """In Spin the week runs from 1, which is Sunday, to 7."""

    def shifted(number: re.Match[str]) -> str:
        if not 1 <= int(number[0]) <= 7:
            raise CronSimError("a weekday is a name, or from 1 for sunday to 7")
        return str(int(number[0]) - 1)

    closed = re.sub(r"(?<![^,])(\w+)/", r"\1-7/", weekdays)
    return re.sub(r"(?<![/#0-9])[0-9]+", shifted, closed)


def _years(field: str) -> frozenset[int]:
    years: set[int] = set()
    for term in field.split(","):
        if not (found := _YEAR_TERM.fullmatch(term)):
            raise CronSimError("bad year")
        first, last, step = found.groups()
        last = last or (first if first and not step else _YEARS[-1])
        years.update(range(int(first or _YEARS[0]), int(last) + 1, int(step or 1)))
    return frozenset(years.intersection(_YEARS))
