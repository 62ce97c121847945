from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wasmllm.config.schedule import Schedule
from wasmllm.errors import ConfigError

MONDAY = datetime(2024, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("expression", "times"),
    [
        ("1/2 * * * * *", ["2024-01-01 12:00:01", "2024-01-01 12:00:03"]),
        ("0 30 3 * * *", ["2024-01-02 03:30", "2024-01-03 03:30"]),
        ("0 0 0 ? * 1", ["2024-01-07", "2024-01-14"]),
        ("0 0 0 * * Thurs-Friday", ["2024-01-04", "2024-01-05", "2024-01-11"]),
        ("0 0 0 13 * Fri", ["2024-09-13", "2024-12-13"]),
        ("0 0 0 29 February * 2025/3", ["2028-02-29", "2040-02-29"]),
        ("0 0 0 1 1 * 2020,2026-2027", ["2026-01-01", "2027-01-01", None]),
        ("@weekly", ["2024-01-07", "2024-01-14"]),
        ("30 3 * * 1", ["2024-01-08 03:30"]),
        ("0 0 13 * 5", ["2024-01-05", "2024-01-12", "2024-01-13"]),
    ],
)
def test_the_times_of_an_expression(expression, times):
    schedule, moment = Schedule.parse(expression), MONDAY
    for text in times:
        moment = schedule.after(moment)
        assert moment == (text and datetime.fromisoformat(text).replace(tzinfo=UTC))


@given(st.integers(1, 7), st.integers(0, 6), st.integers(1, 7), st.sampled_from(["*", "a", "a-b"]))
def test_spins_week_begins_with_sunday_as_1(first, span, step, form):
    last = min(7, first + span) if form == "a-b" else 7
    field = form.replace("a", str(first)).replace("b", str(last))
    wanted = range(1 if form == "*" else first, last + 1, step)
    schedule, moment, found = Schedule.parse(f"0 0 0 * * {field}/{step}"), MONDAY, set()
    while (moment := schedule.after(moment)) < MONDAY + timedelta(days=7):
        found.add(moment.isoweekday() % 7 + 1)
    assert found == set(wanted)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("", "number of fields"),
        ("nightly", "number of fields"),
        ("0 0 24 * * *", "bad hour"),
        ("0 0 0 * * 0", "1 for sunday"),
        ("0 0 0 30 2 *", "bad day-of-month"),
        ("0 0 0 29 2 * 2025", "no date fits"),
        ("0 0 0 * * * soon", "bad year"),
        ("0 0 0 * * " + "1" * 5000, "over 1000"),
    ],
    ids=range(8),
)
def test_a_mistake_is_named(expression, cause):
    with pytest.raises(ConfigError, match=cause):
        Schedule.parse(expression)


@given(st.lists(st.text("*?/,-#0123789lwmon", min_size=1, max_size=4), min_size=5, max_size=7))
def test_any_text_is_a_schedule_or_a_config_error(fields):
    for place, field in enumerate(fields):
        expression = " ".join(["*"] * place + [field] + ["*"] * (len(fields) - place - 1))
        try:
            due = Schedule.parse(expression).after(MONDAY)
        except ConfigError:
            continue
        assert due is None or due > MONDAY
