import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wasmllm.calls import Call, Deadline, adrain, drain
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chunk, FinishReason, Outcome, Progress, Usage

either_way = pytest.mark.parametrize(
    "read_all",
    [drain, lambda call, deadline: anyio.run(adrain, call, deadline)],
    ids=["blocking", "awaiting"],
)


def listened():
    call, told = Call(), []
    call.listen(told.append)
    return call, told


@either_way
@given(st.lists(st.text(max_size=3), max_size=40))
def test_what_another_thread_delivers_arrives_whole_and_in_order(read_all, texts):
    call, told = listened()
    outcome = Outcome(FinishReason.STOP, Usage(1, len(texts)))
    with ThreadPoolExecutor(1) as reader:
        completion = reader.submit(read_all, call, Deadline())
        for count, text in enumerate(texts):
            call.deliver(Progress(Chunk(text, (count,)), Usage(1, count + 1)))
        call.deliver(outcome)
        assert completion.result().text == "".join(texts)
        assert completion.result().tokens == tuple(range(len(texts)))
    assert told == [outcome]


@either_way
@pytest.mark.parametrize(("seconds", "error"), [(1e9, None), (0.01, ErrorKind.TIMED_OUT)])
def test_a_deadline_ends_the_wait_and_is_a_fault_only_if_it_ran_out(read_all, seconds, error):
    (call, told), deadline = listened(), Deadline(seconds)
    if error is None:
        threading.Timer(0.05, deadline.expire).start()
    with pytest.raises(InferenceError) as caught:
        read_all(call, deadline)
    assert caught.value.kind is ErrorKind.TIMED_OUT
    assert (call.error, told) == (error, [Outcome(FinishReason.CANCELLED, Usage())])


@either_way
def test_closing_from_another_thread_wakes_the_reader(read_all):
    call = Call()
    threading.Timer(0.05, call.close).start()
    assert read_all(call, Deadline()).outcome.finish_reason is FinishReason.CANCELLED


def test_the_first_ending_stands_and_listeners_hear_it_once():
    call, told = listened()
    call.deliver(Progress(Chunk("a"), Usage(2, 1)))
    call.deliver(InferenceError(ErrorKind.OVERLOADED, "first"))
    call.deliver(Outcome(FinishReason.STOP, Usage(9, 9)))
    assert (call.read(Deadline()).text, told) == ("a", [])
    with pytest.raises(InferenceError, match="first"):
        call.read(Deadline())
    assert told == [call.close()] == [Outcome(FinishReason.ERROR, Usage(2, 1))]
    assert call.error is ErrorKind.OVERLOADED
