"""Picks made with torch, on a GPU if there is one, against those of the CPU's sampler."""

import random

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from wasmllm.inference import Options
from wasmllm.runners import sampling
from wasmllm.runners.protocol import Pick, Sampling
from wasmllm.runners.torch.sampling import pick

NO_BIAS = np.empty(0, np.intp), np.empty(0, np.float32)


def plain(draw=0.5, bias=NO_BIAS, allowed=(), **options):
    return Sampling(Options(**options), bias, [], {}, draw, allowed, ())


def random_pick(chance, row, size):
    def some(most):
        return np.array(chance.sample(range(size), chance.randint(0, min(most, size))), np.intp)

    alternatives = chance.choice([None, None, 0, 1, 5, 64, 1024])
    if chance.random() < 0.15:
        return Pick(row, chance.choice([None, chance.randrange(size)]), alternatives)
    options = Options(
        temperature=chance.choice([1e-320, 0.3, 0.8, 1, 2]),
        top_k=chance.choice([0, 0, 1, 7, 40, 300, 2**32 - 1]),
        top_p=chance.choice([1, 1, 0, 0.5, 0.9]),
        min_p=chance.choice([0, 0, 0.05, 1]),
        repeat_penalty=chance.choice([1, 0.5, 1.3]),
        repeat_last_n=chance.choice([0, 64, 2**32 - 1]),
        presence_penalty=chance.choice([0, 0, 1.5]),
        frequency_penalty=chance.choice([0, 0, -0.7]),
    )
    biased = some(chance.choice([0, 30]))
    bias = np.float32([chance.choice([-np.inf, -2, 3.3, 9]) for _ in biased])
    lengths = [
        max(1, size // 8 + chance.randint(-2, 4)) for _ in range(chance.choice([0, 0, 1, 2]))
    ]
    token = Sampling(
        options,
        (biased, bias),
        chance.choices(range(size), k=chance.randint(0, 500)),
        {int(id): chance.randint(1, 5) for id in some(200)},
        chance.choice([None, 0.0, *(chance.random() for _ in range(6))]),
        list(map(chance.randbytes, lengths)),
        [some(50) for _ in range(chance.choice([0, 0, 2]))],
    )
    return Pick(row, token, alternatives)


def random_case(size, rows, ties=False):
    logits = np.random.default_rng(size).normal(0, 4, (rows, size)).astype(np.float32)
    chance = random.Random(size)
    picks = [random_pick(chance, row, size) for row in chance.sample(range(rows), rows)]
    return (logits.round() + 0 if ties else logits), picks


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, Exception):
            assert (ours.kind, str(ours)) == (theirs.kind, str(theirs))
        else:
            assert ours.tokens == theirs.tokens
            assert list(ours.logprobs) == pytest.approx(list(theirs.logprobs), abs=1e-5)


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(("size", "rows"), [(3, 100), (523, 400), (8191, 100), (128256, 16)])
def test_every_kind_of_pick_in_one_call_equals_the_cpus(best_device, size, rows, ties):
    logits, picks = random_case(size, rows, ties)
    on_device = torch.tensor(logits, device=best_device)
    actual = pick(on_device, picks)
    assert np.array_equal(on_device.cpu(), logits)
    assert_same(actual, sampling.pick(logits, picks))


def test_a_pick_has_the_same_bits_alone_as_in_a_batch(best_device):
    logits, picks = random_case(4096, 100)
    logits = torch.tensor(logits, device=best_device)
    assert pick(logits, picks) == [pick(logits, [one])[0] for one in picks]


@pytest.mark.parametrize("options", [{}, {"top_k": 40}, {"top_p": 0.9}, {"draw": None}])
def test_a_sampled_batch_brings_back_two_numbers_a_row_in_one_wait(best_device, options):
    logits, fetched = torch.tensor(random_case(8191, 32)[0], device=best_device), []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function.__name__ in ("tolist", "cpu", "numpy", "item", "__array__", "__bool__"):
                fetched.append(tuple(args[0].shape))
            return result

    with Watch():
        pick(logits, [Pick(row, plain(**options), None) for row in range(32)])
    assert fetched == [(32, 2)]


@pytest.mark.parametrize("options", [{}, {"top_k": 4}, {"top_p": 0.5}, {"draw": None}])
@pytest.mark.parametrize("wrong", [np.nan, np.inf, -np.inf])
def test_a_row_with_no_choice_fails_alone(best_device, options, wrong):
    logits, _ = random_case(1000, 4)
    logits[1, 990] = logits[2] = logits[3] = wrong
    picks = [*(Pick(row, plain(**options), 2) for row in range(3)), Pick(3, 5, 0)]
    actual = pick(torch.tensor(logits, device=best_device), picks)
    assert_same(actual, sampling.pick(logits, picks))
    assert [isinstance(actual[row], Exception) for row in (0, 2, 3)] == [False, True, True]


def test_the_highest_draw_stays_among_the_allowed_tokens(best_device):
    token = plain(draw=np.nextafter(1, 0), allowed=[b"\x07"])
    [picked] = pick(torch.zeros((1, 100), device=best_device), [Pick(0, token, None)])
    assert picked.tokens == [2]


@pytest.mark.parametrize(
    "wrong",
    [Pick(2, 1, 0), Pick(0, 10, 0), Pick(0, plain(bias=(np.array([10]), np.float32([9]))), None)],
)
def test_a_wrong_index_never_reaches_the_device(best_device, wrong):
    with pytest.raises(IndexError, match="an index is outside"):
        pick(torch.zeros((2, 10), device=best_device), [wrong, Pick(1, plain(), None)])
