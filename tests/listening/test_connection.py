import asyncio
import re
import sys
from contextlib import asynccontextmanager, closing

import pytest
import uvicorn

from wasmllm.listening import Client, connection

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has POLLRDHUP")


class Bounded(connection.Connection):
    max_head_bytes = 1000
    announce = staticmethod(lambda: None)
    max_stall_seconds = 0.2


@asynccontextmanager
async def connect(app, sent):
    config = uvicorn.Config(app, ws="none", log_config=None, timeout_keep_alive=600)
    state, loop = uvicorn.Server(config).server_state, asyncio.get_running_loop()
    async with await loop.create_server(lambda: Bounded(config, state, {}), "127.0.0.1") as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        with closing(writer):
            writer.write(sent)
            async with asyncio.timeout(60):
                yield reader


async def talk(sent):
    """All that comes back before the server hangs up. Answers take longer than it lets one idle."""

    async def app(scope, receive, send):
        await asyncio.sleep(2 * connection.IDLE_SECONDS)
        await Client(scope, receive, send).say(200, "slow")

    async with connect(app, sent) as reader:
        return await reader.read()


@pytest.mark.parametrize(
    ("sent", "answers"),
    [
        (b"", 0),
        (b"GET / HTTP/1.1\r\nhost: unfinis", 0),
        (b"GET / HTTP/1.1\r\n\r\n" * 2 + b"GET / HT", 2),
        (b"GET / HTTP/1.1\r\n\r\n" * (connection.MAX_PIPELINED + 2), 0),
    ],
    ids=["silence", "half a head", "half a third head", "a flood of heads"],
)
def test_a_connection_is_closed_when_idle_but_not_while_it_is_answered(monkeypatch, sent, answers):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.2)
    assert asyncio.run(talk(sent)).count(b"slow") == answers


@pytest.mark.parametrize(
    "start", [b"GET /", b"GET / HTTP/1.1\r\na: "], ids=["in its line", "in a header"]
)
def test_a_head_that_is_cut_off_is_told_the_limit(start):
    head, _, body = asyncio.run(talk(start + b"a" * 2000)).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431")
    assert head.endswith(b"content-length: %d" % len(body))
    assert b"limits.headers_kib" in body


def test_a_client_that_reads_nothing_is_dropped():
    async def main():
        dropped = asyncio.get_running_loop().create_future()

        async def app(scope, _receive, send):
            await send({"type": "http.response.start", "status": 200})
            while not connection.Connection.of(scope).lost:
                await send(
                    {"type": "http.response.body", "body": bytes(1 << 20), "more_body": True}
                )
            dropped.set_result(True)

        async with connect(app, b"GET / HTTP/1.1\r\n\r\n"):
            return await dropped

    assert asyncio.run(main())


def test_a_body_in_the_smallest_chunks_arrives_whole_and_apart_from_the_next():
    async def app(scope, receive, send):
        client = Client(scope, receive, send)
        await client.respond(200, b"<%b>" % await client.read(1))

    async def main():
        head = b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
        sent = head + b"1\r\na\r\n" * 100_000 + b"0\r\n\r\n" + head + b"1\r\nb\r\n0\r\n\r\n"
        async with connect(app, sent) as reader:
            received = b""
            while received.count(b">") < 2:
                received += await reader.read(1 << 20)
            return re.findall(b"<(.*?)>", received)

    assert asyncio.run(main()) == [b"a" * 100_000, b"b"]


def test_an_answer_can_be_cut_while_another_request_waits_behind_it(caplog):
    async def app(scope, receive, send):
        client = Client(scope, receive, send)
        await client.begin(200, [])
        client.cut()

    async def main():
        async with connect(app, b"GET / HTTP/1.1\r\n\r\n" * 2) as reader:
            return await reader.read()

    assert asyncio.run(main()).count(b"HTTP/1.1") == 1
    assert not caplog.text


@pytest.mark.parametrize(
    "sent",
    [
        b"POST / HTTP/1.1\r\ncontent-length: 70000\r\n\r\n" + bytes(70_000),
        pytest.param(
            b"POST / HTTP/1.1\r\ncontent-length: 80000\r\n\r\n" + bytes(70_000), marks=ON_LINUX
        ),
        pytest.param(b"GET / HTTP/1.1\r\n\r\n" * 2, marks=ON_LINUX),
    ],
    ids=["a large body", "part of one", "two requests"],
)
def test_a_client_that_leaves_is_missed_though_nobody_reads(sent):
    async def main():
        began, left = asyncio.Event(), asyncio.Event()

        async def app(scope, receive, send):
            Client(scope, receive, send).on_leaving(left.set)
            began.set()
            await left.wait()

        async with connect(app, sent):
            await began.wait()
        return await asyncio.wait_for(left.wait(), 60)

    assert asyncio.run(main())
