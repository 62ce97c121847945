import asyncio

import pytest

from tests.support.engines import request
from tests.support.mock_server import stream
from tests.support.remote import DONE, OPEN_AI, delta
from tests.support.server import eventually
from wasmllm.backends.remote.replies import Fault, Reply
from wasmllm.calls import READ_AHEAD_CHUNKS, Deadline, drain


def first_event(*pieces):
    async def arriving():
        for piece in pieces:
            yield piece
        raise AssertionError("the event was held back until more came")

    async def read():
        return await anext(Reply(arriving(), "text/event-stream", 1).events())

    return asyncio.run(read())


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_an_event_is_given_as_soon_as_it_ends(end):
    assert first_event(b"\xef\xbb", b"\xbfdata: a" + end, end) == b"a"


@pytest.mark.parametrize("data", ["a\u2028b\x85c\x0bd".encode(), b"\xff\x85\xe2\x80"])
def test_an_events_bytes_are_neither_split_nor_mended(data):
    assert first_event(b"id: 1\n\ndata: " + data + b"\n\n") == data


def test_a_line_without_end_is_cut_off_at_the_limit():
    with pytest.raises(Fault, match="more than 1 MiB"):
        first_event(*[b"x" * 1024] * 1025)


def test_a_reply_is_not_read_far_ahead_of_its_reader(connect):
    pieces = [delta(content="a")] * (3 * READ_AHEAD_CHUNKS)
    backend, _ = connect(OPEN_AI, stream(*pieces, delta("stop"), DONE))
    call = backend.submit(request())
    eventually(lambda: call.usage.generated_tokens >= READ_AHEAD_CHUNKS)
    assert call.read(Deadline(60)).text == "a" * READ_AHEAD_CHUNKS
    assert drain(call, Deadline(60)).text == "a" * (2 * READ_AHEAD_CHUNKS)
