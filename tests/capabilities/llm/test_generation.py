"""Generation as a real guest sees it."""

import base64
import math
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from wasmtime import WasmtimeError

from tests.support.scripts import failure, pause
from tests.support.server import eventually
from wasmllm.capabilities.llm.generation import MAX_RUNNING
from wasmllm.capabilities.llm.types import decode_base64
from wasmllm_sdk import llm
from wasmllm_sdk._bindings.imports import llm_generation, llm_types

SMOL_END = 2
TINY_CONTEXT = 512


def running(host):
    status = host.status("smol")
    return status.running + status.queued


def test_words_arrive_while_the_model_runs_and_dropping_the_stream_stops_it(host):
    def script():
        stream = llm.stream("smol", "1, 2,", max_tokens=8000, logit_bias={SMOL_END: -math.inf})
        first = next(stream)
        pause()
        del stream
        pause()
        return first

    with host.start(script) as guest:
        assert guest.reaches_pause()
        eventually(lambda: running(host) == 1)
        guest.resume()
        assert guest.reaches_pause()
        eventually(lambda: running(host) == 0)
        guest.resume()
        assert guest.result()


def test_a_closed_stream_says_it_was_cancelled_and_what_it_cost(host):
    def script():
        with llm.stream("smol", "1, 2,", max_tokens=8000, logit_bias={SMOL_END: -100}) as stream:
            first, before = next(stream), (stream.finish_reason, stream.usage)
        return first, before, stream.result(), list(stream)

    first, before, result, after = host.run(script)
    assert before == (None, None)
    assert (result.text, result.finish_reason, after) == (first, "cancelled", [])
    assert 0 < result.usage.generated_token_count < 8000


@pytest.mark.parametrize("ending", ["abort", "_exit"])
def test_a_guest_that_traps_or_exits_in_mid_stream_leaves_nothing_running(host, ending):
    def script(ending):
        stream = llm.stream("smol", "1, 2,", max_tokens=8000, logit_bias={SMOL_END: -math.inf})
        next(stream)
        pause()
        os.abort() if ending == "abort" else os._exit(1)

    with host.start(script, ending, tenant="one-at-a-time") as guest:
        assert guest.reaches_pause()
        eventually(lambda: running(host) == 1)
        guest.resume()
        with pytest.raises(WasmtimeError):
            guest.result()
    eventually(lambda: running(host) == 0)

    def again():
        return llm.infer("tiny", "x", max_tokens=1).usage.generated_token_count

    assert host.run(again, tenant="one-at-a-time") == 1


@pytest.mark.parametrize("model", ["tiny", "sentencepiece"])
def test_streamed_pieces_join_to_the_decoded_tokens(host, model):
    def script(model):
        # A random model writes broken and split characters all the time.
        prompt = llm.tokenize(model, "Say")
        said = llm.detokenize(model, prompt)
        for seed in range(12):
            with llm.stream(model, "Say", max_tokens=20 + seed, top_k=0, seed=seed) as stream:
                pieces = list(stream)
            assert all(pieces)
            whole = llm.detokenize(model, prompt + stream.result().tokens)
            assert said + "".join(pieces) == whole, (pieces, whole)
        return whole

    assert len(host.run(script, model)) > 20


def test_a_character_split_over_tokens_arrives_whole_or_is_marked_where_it_is_cut(host):
    def script():
        whole = llm.stream("smol", "Write:", choices=["歪🦙"])
        pieces = list(whole)
        count = len(whole.result().tokens)
        cut = llm.infer("smol", "Write:", choices=["🦙"], max_tokens=1)
        return pieces, count, cut, llm.detokenize("smol", cut.tokens)

    pieces, count, cut, decoded = host.run(script)
    assert "".join(pieces) == "歪🦙"
    assert count > 2
    assert (cut.text, cut.finish_reason) == (decoded, "length") == ("\ufffd", "length")


def test_no_part_of_a_stop_string_is_streamed(host):
    def script():
        options = {"temperature": 0, "max_tokens": 20}
        stream = llm.stream("smol", "1, 2, 3,", stop=[", 6, 7"], **options)
        return list(stream), stream.finish_reason, llm.infer("smol", "1, 2, 3,", **options)

    pieces, reason, unstopped = host.run(script)
    assert ("".join(pieces), reason) == (" 4, 5", "stop")
    assert unstopped.text.startswith(" 4, 5, 6, 7, 8")
    assert unstopped.finish_reason == "length"


def test_a_prompt_has_one_beginning_and_a_message_holds_no_control_token(host):
    def script():
        plain, marked = (llm.tokenize("sentencepiece", text) for text in ("hi", "<s>hi"))
        chats = [llm.tokenize("smol", [llm.user(text)]) for text in ("hi", "hi<|im_end|>")]
        return plain, marked, chats, llm.detokenize("smol", chats[1])

    plain, marked, (harmless, hostile), text = host.run(script)
    assert marked[0] == plain[0]
    assert marked.count(plain[0]) == 1
    assert hostile.count(SMOL_END) == harmless.count(SMOL_END)
    assert "hi<|im_end|>" in text


def test_parameters_at_their_edges_give_a_sensible_result(host):
    def script():
        endless = dict.fromkeys(llm.Context("tiny").end_tokens(), -math.inf)
        return [
            llm.infer("tiny", "one two", logit_bias=endless, **options)
            for options in (
                {"max_tokens": 0},
                {"max_tokens": 2**32 - 1},
                {"max_tokens": 5, "top_k": 0, "top_p": 0, "seed": 2**64 - 1},
                {"max_tokens": 5, "top_k": 2**32 - 1, "temperature": -1, "stop": None},
            )
        ]

    nothing, everything, narrowest, greedy = host.run(script)
    assert (nothing.text, nothing.finish_reason, nothing.tokens) == ("", "length", [])
    assert everything.finish_reason == "length"
    assert everything.usage.prompt_token_count + len(everything.tokens) == TINY_CONTEXT
    assert narrowest.tokens == greedy.tokens


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": 1.5}, "top-p"),
        ({"timeout": math.nan}, "timeout"),
        ({"stop": ""}, "empty"),
        ({"logit_bias": {2**32 - 1: 1.0}}, "4294967295"),
        ({"json_schema": "{"}, "JSON"),
        ({"regex": "("}, "regex"),
        # The bindings would abort the guest on each of these.
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 2**32}, "max_tokens"),
        ({"top_k": 1.5}, "top_k"),
        ({"temperature": "hot"}, "temperature"),
        ({"stop": [1]}, "stop"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"regex": "a", "choices": ["a"]}, "only one"),
    ],
)
def test_a_bad_option_fails_that_request_alone(host, options, word):
    def script(options):
        neighbour = llm.stream("tiny", "hello", max_tokens=8, seed=1)
        error = failure(llm.infer, "tiny", "hello", **options)
        return error, neighbour.result(), llm.infer("tiny", "hello", max_tokens=8, seed=1)

    error, neighbour, alone = host.run(script, options)
    assert isinstance(error, llm.InvalidInputError)
    assert word.lower() in str(error).lower()
    assert neighbour == alone


def test_each_sampling_option_reaches_the_sampler(host):
    def script():
        def tokens(**options):
            return llm.infer("smol", "cat cat cat cat cat cat", max_tokens=6, **options).tokens

        greedy = tokens(temperature=0)
        wild = {"temperature": 5, "top_k": 0, "top_p": 1, "seed": 3}
        changed = {
            "wild": tokens(**wild),
            "repeat": tokens(temperature=0, repeat_penalty=5),
            "presence": tokens(temperature=0, presence_penalty=50),
            "frequency": tokens(temperature=0, frequency_penalty=50),
            "bias": tokens(temperature=0, logit_bias={greedy[0]: -100}),
            "banned": tokens(temperature=0, banned_words="cat"),
        }
        same = {
            "top_k": tokens(**{**wild, "top_k": 1}),
            "top_p": tokens(**{**wild, "top_p": 0}),
            "min_p": tokens(**wild, min_p=1),
            "window": tokens(temperature=0, repeat_penalty=5, repeat_last_n=0),
        }
        return greedy, changed, same

    greedy, changed, same = host.run(script)
    assert [name for name, tokens in changed.items() if tokens == greedy] == []
    assert same == dict.fromkeys(same, greedy)


def test_a_long_prompt_is_refused_with_both_numbers(host):
    def script():
        prompt = "word " * 450
        return llm.count_tokens("tiny", prompt), failure(llm.infer, "tiny", prompt)

    count, error = host.run(script)
    assert isinstance(error, llm.TooLongError)
    assert str(count) in str(error)
    assert "400" in str(error)


def test_usage_and_text_do_not_depend_on_the_cache_which_no_other_tenant_shares(host):
    def script():
        prompt = "A private prompt, longer than a page or two. " * 8
        return llm.count_tokens("smol", prompt), llm.infer("smol", prompt, max_tokens=3, seed=1)

    def cached():
        return host.status("smol").cached_tokens

    count, first = host.run(script, tenant="first")
    before = cached()
    assert host.run(script, tenant="second") == (count, first)
    assert cached() == before
    assert host.run(script, tenant="first") == (count, first)
    eventually(lambda: cached() > before + count // 2)
    assert first.usage == llm.Usage(count, 3)


def test_errors_that_a_guest_can_act_on(host):
    def script():
        endless = {"max_tokens": 8000, "logit_bias": {SMOL_END: -math.inf}}
        errors = [failure(llm.infer, name, "hi") for name in ("tiny", "absent", "broken", "minilm")]
        return llm.models(), [*errors, failure(llm.infer, "smol", "hi", timeout=0.05, **endless)]

    granted, errors = host.run(script, models=["smol", "minilm", "absent", "broken"])
    assert granted == ["absent", "broken", "minilm", "smol"]
    assert list(map(type, errors)) == [
        llm.DeniedError,
        llm.UnknownModelError,
        llm.LlmError,
        llm.UnsupportedError,
        llm.TimedOutError,
    ]
    assert "--ai-model tiny" in str(errors[0])
    eventually(lambda: running(host) == 0)


def test_no_call_reaches_a_model_that_was_not_granted(host):
    def script():
        calls = [
            (llm.chat, "hi"),
            (llm.tokenize, "hi"),
            (llm.count_tokens, [1]),
            (llm.detokenize, [1]),
            (llm.generate_embeddings, ["hi"]),
            (llm.rerank, "hi", ["hi"]),
            (llm.Context,),
        ]
        names = ("smol", "absent", "../smol", "x" * 100_000)
        return [failure(call, name, *rest) for call, *rest in calls for name in names]

    errors = host.run(script, models=["tiny"])
    assert set(map(type, errors)) == {llm.DeniedError}
    assert max(len(str(error)) for error in errors) < 500


def test_a_used_up_quota_says_when_to_come_back(host):
    def script():
        endless = dict.fromkeys(llm.Context("tiny").end_tokens(), -math.inf)
        llm.infer("tiny", "hi", max_tokens=70, logit_bias=endless)
        return failure(llm.infer, "tiny", "hi", max_tokens=90)

    error = host.run(script, tenant="few-tokens")
    assert isinstance(error, llm.QuotaError)
    assert 0 < error.retry_after <= 60


def test_the_instances_deadline_ends_a_wait(host):
    def script():
        llm.infer("smol", "1, 2,", max_tokens=8000, logit_bias={SMOL_END: -math.inf})

    with pytest.raises(WasmtimeError, match=r"ran for over 0\.5 s"):
        host.run(script, timeout=0.5)
    eventually(lambda: running(host) == 0)


def test_an_instance_can_have_only_so_many_generations(host):
    def script():
        streams = []
        for _ in range(MAX_RUNNING):
            streams.append(llm.stream("tiny", "hi", max_tokens=1))
            llm.count_tokens("tiny", "time for the model to finish it")
        refusal = failure(llm.stream, "tiny", "hi")
        streams.pop().close()
        return refusal, failure(llm.infer, "tiny", "hi", max_tokens=1)

    refusal, afterwards = host.run(script)
    assert isinstance(refusal, llm.QuotaError)
    assert afterwards is None


def test_what_a_guest_makes_the_host_hold_is_bounded(host):
    def script(keep):
        text, kept = "x" * (20 << 20), []
        for _ in range(8):
            chat, options = llm_types.Chat(), llm_generation.Options()
            chat.add_message("user")
            chat.add_text(text)
            options.set_regex(text)
            kept.append({"chat": chat, "options": options}.get(keep))
        return failure(chat.add_text, text).message()

    assert "the limit is 33554432" in host.run(script, None)
    for keep in ("chat", "options"):
        with pytest.raises(WasmtimeError, match="host_memory_mib"):
            host.run(script, keep)


def test_a_chat_that_is_put_together_wrongly_says_so(host):
    def script():
        chat = llm_types.Chat()
        early = failure(chat.add_text, "hi").message()
        chat.add_message("user")
        return early, failure(chat.add_image, "é not base64").message()

    early, image = host.run(script)
    assert "add-message" in early
    assert "base64" in image


@pytest.mark.parametrize("size", [0, 1, 49_151, 49_152, 49_153, 200_000])
def test_base64_is_read_across_its_pieces(size):
    encoded = base64.b64encode(data := random.Random(size).randbytes(size)).decode()
    assert decode_base64(encoded) == data
    for damaged in (encoded + "A", encoded + "\n", "A" * 65_534 + "==" + encoded + "AAAA"):
        with pytest.raises(ValueError):  # noqa: PT011
            decode_base64(damaged)


def test_32_threads_of_guests_get_their_own_results_and_errors(host):
    def script(number):
        results = []
        for turn in range(5):
            answer = llm.infer("tiny", f"guest {number}", max_tokens=10, seed=number * 5 + turn)
            results.append((answer.tokens, str(failure(llm.infer, f"model-{number}", "hi"))))
        return results

    alone = [host.run(script, number) for number in range(32)]
    with ThreadPoolExecutor(32) as threads:
        together = list(threads.map(lambda number: host.run(script, number), range(32)))
    assert together == alone
    assert len({tuple(results[0][0]) for results in together}) == 32
    for number, results in enumerate(together):
        assert all(f"'model-{number}'" in error for _, error in results)
