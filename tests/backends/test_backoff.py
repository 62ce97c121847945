from tests.support.engines import request
from wasmllm.backends.backoff import FORGIVEN_AFTER_SECONDS, Suspects
from wasmllm.backends.outbox import Outbox
from wasmllm.engine.messages import Acknowledge, Cancel, Submit
from wasmllm.inference import Bookmark, Chat, EvaluateRequest, Message, Query, Tokens


def test_a_tenant_that_was_alone_waits_ever_longer_whatever_it_was_answered():
    now = [0.0]
    suspects, delays = Suspects(lambda: now[0]), []
    for _ in range(10):
        suspects.note(answered={"a", "b"}, present={"a"})
        delays.append(suspects.delays())
    assert delays == [{}, *({"a": seconds} for seconds in (0.25, 0.5, 1, 2, 4, 8, 16, 30, 30))]
    now[0] += FORGIVEN_AFTER_SECONDS
    suspects.note(answered=(), present=())
    assert suspects.delays() == {}


def test_tenants_in_company_come_back_apart_and_the_next_death_clears_the_bystander():
    for answered, present in [({"b"}, {"a", "b"}), ((), {"a"})]:
        suspects = Suspects()
        suspects.note((), {"a", "b"})
        suspects.note((), {"a", "b"})
        assert suspects.delays() == {"a": 0.25, "b": 1.25}
        suspects.note(answered, present)
        assert suspects.delays() == {"a": 0.5}


def test_an_outbox_holds_one_command_for_a_request_and_lets_others_pass_a_delayed_tenant():
    outbox = Outbox({"a": 0.01})
    late, prompt = Submit(0, request(tenant="a")), Submit(1, request(tenant="b"))
    for command in (late, prompt, Acknowledge(2, 64), Acknowledge(3, 1), Acknowledge(2, 64)):
        outbox.put(command)
    for number in range(4, 1000):
        outbox.put(Submit(number, request()))
        outbox.put(Cancel(number))
    outbox.put(Cancel(3))
    assert [outbox.take() for _ in range(3)] == [prompt, Acknowledge(2, 128), Cancel(3)]
    outbox.worker_is_ready()
    assert outbox.take() == late
    outbox.put(prompt)
    assert (outbox.close(), outbox.take()) == ({1}, None)


def test_a_tenants_large_requests_wait_until_the_worker_has_dealt_with_the_earlier_ones():
    outbox, prompt = Outbox({}), Tokens((300,) * 500_000)
    large = [Submit(number, request(prompt, tenant="a")) for number in range(4)]
    others = [Submit(4, request(tenant="a")), Submit(5, request(prompt, tenant="b"))]
    for command in large + others:
        outbox.put(command)
    assert [outbox.take().number for _ in range(4)] == [0, 1, 4, 5]
    outbox.dealt_with(0)
    outbox.put(Cancel(1))
    assert [outbox.take().number for _ in range(3)] == [2, 1, 3]


def test_a_few_bytes_that_name_long_bookmarks_are_a_large_request():
    def scoring(number, length):
        query = Query((1, 2), scored=1, after=Bookmark(b"x", length, is_last_use=False))
        return Submit(number, EvaluateRequest(model="m", tenant="a", queries=(query,) * 256))

    outbox = Outbox({})
    assert outbox.is_clear_for(scoring(0, 9))
    assert not outbox.is_clear_for(scoring(0, 8192))
    for number, length in enumerate([8192, 8192, 8192, 9]):
        outbox.put(scoring(number, length))
    assert [outbox.take().number for _ in range(3)] == [0, 1, 3]


def test_a_chat_of_many_empty_messages_is_a_large_request():
    def chat(length):
        return Submit(0, request(Chat((Message("user", ("",)),) * length)))

    assert Outbox({}).is_clear_for(chat(50))
    assert not Outbox({}).is_clear_for(chat(1000))
