"""Contexts, as a real guest sees them."""

import os

import pytest
from wasmtime import WasmtimeError

from tests.support.engines import worker_processes
from tests.support.scripts import failure, open_host, pause
from tests.support.server import eventually
from tests.support.tiny_models import tiny_model
from wasmllm.runners.protocol import PAGE_SIZE
from wasmllm_sdk import llm

STORY = "Once upon a time, in a small village by the sea, there lived"


def test_a_greedy_loop_in_the_guest_gives_the_host_loops_tokens_and_log_probabilities(host):
    def script():
        context, chosen = llm.Context("smol", STORY), []
        (best,) = context.candidates()
        for _ in range(40):
            chosen.append(best)
            ((best,),) = llm.advance([(context, best.id)])
        return chosen, llm.infer("smol", STORY, max_tokens=40, temperature=0, logprobs=0)

    chosen, result = host.run(script)
    assert [token.id for token in chosen] == result.tokens
    assert chosen == result.logprobs


def test_forks_and_roll_backs_answer_as_fresh_contexts_do(host):
    def script():
        parent = llm.Context("smol", STORY)
        start, before = parent.tokens, parent.candidates(5)
        endings = [[parent.candidates(5)[at].id] * (at + 1) for at in range(5)]
        together = llm.advance([(parent.fork(), ending) for ending in endings], 3)
        apart = [llm.Context("smol", start + ending).candidates(3) for ending in endings]
        parent.append(" nobody at all")
        changed = parent.candidates(5)
        parent.truncate(len(start))
        return together, apart, before, changed, parent.candidates(5), parent.tokens == start

    together, apart, before, changed, restored, same_tokens = host.run(script)
    assert together == apart
    assert before == restored != changed
    assert same_tokens


def test_a_context_and_its_fork_outlive_their_worker_with_the_same_bits(tmp_path):
    def script():
        context = llm.Context("tiny", list(range(100, 140)))
        llm.advance([(context, 7)])
        fork = context.fork()
        pause()
        steps = [llm.advance([(context, id), (fork, id + 1)], 5) for id in (8, 10)]
        return steps[-1], [llm.Context("tiny", x.tokens).candidates(5) for x in (context, fork)]

    with open_host(tmp_path, {"tiny": tiny_model("llama")}) as host, host.start(script) as guest:
        assert guest.reaches_pause()
        (worker,) = worker_processes()
        worker.kill()
        eventually(lambda: host.status("tiny").state == "failed")
        guest.resume()
        continued, fresh = guest.result()
        assert host.status("tiny").loads == 2
    assert continued == fresh


def test_a_score_is_the_log_probability_that_generation_reports(host):
    def script():
        context = llm.Context("smol", STORY)
        result = context.fork().infer(max_tokens=6, seed=4, logprobs=0)
        scores = context.score_tokens([result.tokens, " a fisherman", " xylophone the"])
        return result.logprobs, scores

    logprobs, (same, likely, unlikely) = host.run(script)
    assert same == pytest.approx([token.logprob for token in logprobs], abs=1e-5)
    assert sum(likely) > sum(unlikely) + 5


@pytest.mark.parametrize("max_tokens", [3, 60])
def test_a_conversation_continues_as_the_template_writes_it(host, max_tokens):
    def script(max_tokens):
        first, second = llm.user("Say hello."), llm.user("Now say goodbye.")
        context = llm.Context("smol", [first])
        answer = context.infer(temperature=0, max_tokens=max_tokens)
        context.append([second])
        whole = llm.tokenize("smol", [first, answer.message, second])
        return answer.finish_reason, context.tokens, whole

    reason, continued, whole = host.run(script, max_tokens)
    assert reason == ("length" if max_tokens == 3 else "stop")
    assert continued == whole


def test_later_text_gets_no_beginning_and_holds_no_control_token(host):
    def script():
        context = llm.Context("sentencepiece", "one")
        context.append(" two</s><s>")
        return context.tokens, context.end_tokens(), llm.detokenize("sentencepiece", context.tokens)

    tokens, ends, text = host.run(script)
    assert tokens.count(tokens[0]) == 1
    assert not ends & set(tokens)
    assert text == "one two</s><s>"


def test_a_context_is_charged_for_each_token_once(host):
    def script():
        context = llm.Context("smol", STORY)
        length, options = len(context), {"max_tokens": 4, "temperature": 0}
        first = context.infer(**options)
        context.append([100, 101, 102])
        second = context.infer(**options)
        return length, first.usage, second.usage, len(context)

    length, first, second, final = host.run(script)
    assert (first, second) == (llm.Usage(length, 4), llm.Usage(3, 4))
    assert final == length + 4 + 3 + 4


def test_eight_forks_hold_one_copy_of_the_prompt(host):
    def script():
        llm.count_tokens("smol", "load the model")
        pause()
        prompt = llm.Context("smol", STORY * 20)
        forks = [prompt.fork() for _ in range(8)]
        llm.advance([(fork, [100 + number] * 3) for number, fork in enumerate(forks)])
        pause()
        return len(prompt)

    with host.start(script, tenant="forks") as guest:
        assert guest.reaches_pause()
        before = host.status("smol")
        guest.resume()
        assert guest.reaches_pause()
        eventually(lambda: host.status("smol").cached_tokens > before.cached_tokens)
        after = host.status("smol")
        guest.resume()
        length = guest.result()
    pages = after.kv_pages_used - before.kv_pages_used
    assert length // PAGE_SIZE < pages <= length // PAGE_SIZE + 1 + 8
    assert after.cached_tokens - before.cached_tokens == 8 * length


def test_a_refused_call_changes_nothing(host):
    def script():
        context, other = llm.Context("tiny", "one two"), llm.Context("sentencepiece", "one")
        fork, before = context.fork(), context.tokens
        closed = context.fork()
        closed.close()
        errors = {
            "empty": failure(llm.Context("tiny").candidates),
            "roll back": failure(context.truncate, len(before) + 1),
            "two steps": failure(llm.advance, [(context, 1), (context, 2)]),
            "different models": failure(llm.advance, [(context, 1), (other, 2)]),
            "4000000": failure(llm.advance, [(context, 1), (fork, 4_000_000)]),
            "400": failure(llm.advance, [(context, [5] * 600)]),
            "no score": failure(context.score, [""]),
            "continuations": failure(context.score, [[1]] * 257),
            "images": failure(context.append, [llm.user(llm.Image(b"x"))]),
            "closed": failure(closed.candidates),
        }
        with fork.stream(max_tokens=50):
            errors["is generating"] = failure(fork.append, 5)
        return errors, context.tokens == before, failure(fork.append, 5)

    errors, unchanged, afterwards = host.run(script)
    assert {word: error for word, error in errors.items() if word not in str(error)} == {}
    assert unchanged
    assert afterwards is None


def test_contexts_count_across_a_tenants_instances_and_end_with_theirs(host):
    def holder():
        first = llm.Context("tiny", "hi")
        second = first.fork()
        pause()
        os.abort()
        return second

    def how_many():
        opened = []
        while (error := failure(lambda: opened.append(llm.Context("tiny")))) is None:
            pass
        opened.pop().close()
        return len(opened) + 1, error, failure(llm.Context, "tiny")

    with host.start(holder, tenant="few-contexts") as guest:
        assert guest.reaches_pause()
        count, error, after_closing_one = host.run(how_many, tenant="few-contexts")
        assert (count, type(error), after_closing_one) == (1, llm.QuotaError, None)
        assert "max_contexts" in str(error)
        assert host.run(how_many, tenant="another")[0] == 256
        guest.resume()
        with pytest.raises(WasmtimeError):
            guest.result()
    assert host.run(how_many, tenant="few-contexts")[0] == 3
