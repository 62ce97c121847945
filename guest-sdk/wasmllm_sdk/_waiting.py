"""Waiting in asyncio, which is imported late: most guests never need it."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeVar

T = TypeVar("T")


def run(work: Awaitable[T]) -> T:
    import asyncio

    async def main() -> T:
        return await work

    return asyncio.run(main())


async def turn() -> None:
    """Let the tasks that are ready run."""
    import asyncio

    await asyncio.sleep(0)


def can_wait() -> bool:
    """False on an ordinary Python's loop, where the fakes answer at once."""
    import asyncio

    return hasattr(asyncio.get_running_loop(), "until_ready")


async def until_ready(subscribe: Callable[[], Any]) -> None:
    """Let other tasks run until the pollable that `subscribe` makes is ready."""
    import asyncio

    loop: Any = asyncio.get_running_loop()
    await (loop.until_ready(subscribe) if can_wait() else turn())


async def other_tasks(but: Collection[object] = ()) -> None:
    """Wait for them, and for those that they start. asyncio logs their failures."""
    import asyncio

    while tasks := [x for x in asyncio.all_tasks() if x not in (*but, asyncio.current_task())]:
        await asyncio.wait(tasks)
