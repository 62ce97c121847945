"""Runners whose logits a test can predict, under a real tokenizer."""

import functools
import zlib

import numpy as np

from tests.support.tiny_models import tiny_model
from wasmllm.models.generator import GeneratorModel
from wasmllm.runners import sampling
from wasmllm.runners.protocol import PAGE_SIZE
from wasmllm.store.directory import read_directory
from wasmllm.text.tokenizer import Tokenizer

VOCABULARY = 512


@functools.cache
def directory_of(name):
    return read_directory(tiny_model(name))


@functools.cache
def tokenizer_of(name):
    return Tokenizer(directory_of(name))


class LedgerRunner:
    """Its KV is the tokens themselves, so a wrong, stale or overwritten page changes its logits.

    `logits_after` maps the tokens so far, as read back from the pages, to a row of logits.
    """

    page_bytes = PAGE_SIZE * 8
    vocabulary_size = VOCABULARY
    pages_hold_all_state = True
    batch_invariant = True
    free_memory = None
    pick = staticmethod(sampling.pick)

    def __init__(self, logits_after):
        self.logits_after = logits_after
        self.live = set()
        self.batches = []

    def reserve(self, pages):
        self.slots = np.full((pages, PAGE_SIZE), -1)

    def forward(self, steps):
        self.batches.append([len(step.tokens) for step in steps])
        for step in steps:
            self.live.add(step.sequence)
            for position, token in enumerate(step.tokens, step.start):
                self.slots[step.pages[position // PAGE_SIZE], position % PAGE_SIZE] = token
        rows = []
        for step in steps:
            stored = self.slots[list(step.pages)].ravel().tolist()
            end = step.start + len(step.tokens)
            rows += [self.logits_after(stored[: n + 1]) for n in range(end - step.logits, end)]
        return np.array(rows, np.float32).reshape(-1, self.vocabulary_size)

    def copy_page(self, source, target):
        self.slots[target] = self.slots[source]

    def touch_ahead(self, untouched):
        self.slots[untouched:] = -1
        return False

    def release(self, sequence):
        self.live.discard(sequence)


def favouring(token):
    row = np.zeros(VOCABULARY, np.float32)
    row[token] = 30
    return row


def hashed_token(tokens):
    """One of three, so that sequences often repeat themselves and each other."""
    return 100 + zlib.crc32(np.array(tokens).tobytes()) % 3


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(hashed_token(tokens))
    return tuple(tokens[len(prompt) :])


class StandIn(GeneratorModel):
    """It always continues its prompt, and every chat is one token."""

    tool_syntax = None

    def __init__(self, runner, name):
        super().__init__(directory_of(name), tokenizer_of(name), runner, "stand-in")
        self.end_tokens = frozenset({self.tokenizer.named_id("eos_token")})
        self._decoder_start = ()

    def _from_chat(self, chat, workplace, limit):
        return self._from_tokens((1,))


def stand_in(logits_after=lambda tokens: favouring(hashed_token(tokens)), name="llama", **more):
    model = StandIn(LedgerRunner(logits_after), name)
    vars(model).update(more)
    return model


def reciting(script, name="llama", **more):
    """A model that wants to say the script after a one-token prompt, and then to stop."""
    tokenizer = tokenizer_of(name)
    tokens = tokenizer.encode_fragment(script) if isinstance(script, str) else script
    tokens = [*tokens, tokenizer.named_id("eos_token")]
    return stand_in(lambda seen: favouring(tokens[min(len(seen), len(tokens)) - 1]), name, **more)
