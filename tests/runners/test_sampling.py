from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.stand_ins import stand_in
from wasmllm.engine.answer import AnswerWriter
from wasmllm.engine.continuation import Continuation
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Options
from wasmllm.runners.sampling import best_tokens, log_normaliser, pick


class Sampler:
    """A generation's picks, answered as a runner on the CPU answers them."""

    def __init__(self, options):
        model = stand_in()
        answer = AnswerWriter(model, (), continues_text=False)
        self.asker = Continuation(model, options, answer, max_tokens=10**6)

    def sample(self, logits, history):
        [picked] = pick(logits[None], [self.asker.ask(0, history)])
        if isinstance(picked, Exception):
            raise picked
        return self.asker.take(picked).tokens[0]


def random_logits(seed, size, spread=3.0):
    return np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)


@given(st.integers(0, 999), st.integers(1, 5000), st.integers(0, 300), st.booleans())
def test_best_tokens_equal_a_stable_sort(seed, size, count, ties):
    logits = random_logits(seed, size)
    if ties:
        logits = np.where(logits < 4, -np.inf, logits.round()).astype(np.float32)
    expected = np.argsort(-logits, kind="stable")[:count]
    assert best_tokens(logits, count).tolist() == expected.tolist()


@given(st.integers(0, 999))
def test_log_probabilities_equal_torchs(seed):
    logits = random_logits(seed, 3000, 20)
    expected = torch.logsumexp(torch.tensor(logits, dtype=torch.float64), 0).item()
    assert log_normaliser(logits) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        Options(temperature=0.7),
        Options(top_k=5),
        Options(top_p=0.8),
        Options(temperature=5, top_p=0.5),
        Options(min_p=0.1),
        Options(temperature=1.5, top_k=40, top_p=0.9, min_p=0.05),
        Options(top_k=10, repeat_penalty=1.8, repeat_last_n=2**32 - 1),
    ],
)
def test_draws_follow_the_distribution_of_transformers_processors(options):
    logits = random_logits(1, 700)
    history = np.argsort(-logits)[[0, 2, 2, 699]].tolist()
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(float(options.repeat_penalty)),
        transformers.TemperatureLogitsWarper(float(options.temperature)),
        transformers.TopKLogitsWarper(options.top_k or len(logits)),
        transformers.TopPLogitsWarper(options.top_p),
        transformers.MinPLogitsWarper(options.min_p),
    ]
    scores = torch.tensor(logits)[None]
    for processor in processors:
        scores = processor(torch.tensor([history]), scores)
    expected = scores.softmax(-1)[0].numpy()

    draws = 4000
    sampler = Sampler(replace(options, seed=0))
    seen = np.bincount(
        [sampler.sample(logits.copy(), history) for _ in range(draws)], minlength=700
    )
    assert not seen[expected == 0].any()
    assert (abs(seen - draws * expected) <= 4.5 * np.sqrt(draws * expected) + 2).all()


@pytest.mark.parametrize(
    "options",
    [
        Options(temperature=0),
        Options(temperature=-1),
        Options(temperature=1e-45),
        Options(temperature=1e-320),
        Options(top_k=1),
        Options(top_p=0),
        Options(min_p=1),
        Options(temperature=0, repeat_penalty=0, repeat_last_n=0, top_k=2**32 - 1),
    ],
)
def test_edges_that_mean_greedy(options):
    logits = random_logits(2, 2000)
    assert Sampler(options).sample(logits.copy(), [1]) == logits.argmax()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (Options(temperature=0, presence_penalty=1.5), [0, 1, 0, 0, 0]),
        (Options(temperature=0, frequency_penalty=0.7), [0, 0, 1, 0, 1]),
        (Options(temperature=0, logit_bias=((2, 9.0),)), [2] * 5),
        (Options(temperature=0, logit_bias=((0, -np.inf),)), [1] * 5),
    ],
)
def test_penalties_count_generated_tokens_as_openai_defines(options, expected):
    sampler = Sampler(options)
    assert [sampler.sample(np.float32([5, 4, 0]), [0, 0]) for _ in range(5)] == expected


def test_the_repeat_penalty_looks_only_so_far_back():
    options = Options(temperature=0, repeat_penalty=2, repeat_last_n=2)
    assert Sampler(options).sample(np.float32([5, 4, 0]), [0, 2, 2]) == 0
    assert Sampler(options).sample(np.float32([5, 4, 0]), [2, 0, 2]) == 1


@pytest.mark.parametrize(
    ("row", "kind"),
    [([1, np.nan], ErrorKind.RUNTIME), ([-np.inf, -np.inf], ErrorKind.INVALID_INPUT)],
)
def test_logits_with_no_choice_are_an_error(row, kind):
    with pytest.raises(InferenceError) as failure:
        Sampler(Options()).sample(np.float32(row), [])
    assert failure.value.kind is kind


@given(st.lists(st.floats(width=32, allow_nan=False) | st.sampled_from([0.0, -0.0]), min_size=2))
def test_a_whole_vocabulary_is_in_the_order_of_a_stable_sort(values):
    logits = np.array(values, np.float32)
    assert best_tokens(logits, len(logits)).tolist() == np.argsort(-logits, kind="stable").tolist()
