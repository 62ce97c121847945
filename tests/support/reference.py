"""Driving a runner as the engine does, and what transformers computes for the same tokens."""

import functools
import itertools
import random
from unittest import mock

import numpy as np

from wasmllm.config.models import Precision
from wasmllm.models.loading import load_model
from wasmllm.runners import native
from wasmllm.runners.protocol import PAGE_SIZE, Step
from wasmllm.store.catalog import ModelSource
from wasmllm.store.directory import read_directory
from wasmllm.store.weights import StoredTensor


def load(path, threads=1, **precision):
    """On the CPU unless a device is named, so that the tests mean the same on any machine."""
    return load_model(ModelSource(path=path), Precision(**{"device": "cpu", **precision}), threads)


def random_tokens(count, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(4, 400) for _ in range(count)]


def run_together(runner, sequences, chunks=(19, 1, 1, 7, 1, 3), attachments=None, adapters=None):
    """Every position's logits, from uneven steps side by side, on pages in a shuffled order."""
    needed = [-(-len(tokens) // PAGE_SIZE) for tokens in sequences]
    runner.reserve(sum(needed))
    free = random.Random(0).sample(range(sum(needed)), sum(needed))
    pages = [[free.pop() for _ in range(count)] for count in needed]
    logits = [[] for _ in sequences]
    for turn in itertools.count():
        steps = []
        for index, tokens in enumerate(sequences):
            start = len(logits[index])
            if chunk := tokens[start : start + chunks[(turn + index) % len(chunks)]]:
                attachment = attachments and attachments[index]
                extras = attachment, adapters and adapters[index]
                steps.append(Step(index, chunk, start, pages[index], len(chunk), *extras))
        if not steps:
            return [np.array(rows) for rows in logits]
        rows = iter(np.array(runner.forward(steps)))
        for step in steps:
            logits[step.sequence] += itertools.islice(rows, step.logits)


def greedy(model, prompt, limit):
    pages = range((len(prompt.tokens) + limit) // PAGE_SIZE + 1)
    model.runner.reserve(len(pages))
    tokens, start, generated = prompt.tokens, 0, []
    while len(generated) < limit and model.end_tokens.isdisjoint(generated):
        step = Step(0, tokens, start, pages, 1, prompt.attachment)
        [logits] = np.array(model.runner.forward([step]))
        tokens, start = [int(logits.argmax())], start + len(tokens)
        generated += tokens
    return generated


@functools.cache
def transformers_model(path, auto_class="AutoModelForCausalLM"):
    import transformers

    return getattr(transformers, auto_class).from_pretrained(path, dtype="float32").eval()


def transformers_logits(path, tokens):
    import torch

    with torch.inference_mode():
        return transformers_model(path)(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def relative_error(actual, expected):
    """The worst row's distance, as a share of its length."""
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def pack_with_a_transposed_matrix(path, name):
    """Leaves the packed weights as a wrong conversion would; use a cache of your own."""
    directory = read_directory(path)
    [wrong] = [tensor for key, tensor in directory.tensors.items() if f"{name}.weight" in key]
    read_rows = StoredTensor.read_raw

    def read_transposed(tensor, start, stop):
        if tensor != wrong:
            return read_rows(tensor, start, stop)
        return np.ascontiguousarray(read_rows(tensor, 0, tensor.shape[0]).T[start:stop])

    with mock.patch.object(StoredTensor, "read_raw", read_transposed):
        load(path)
    return native.packed_file(directory, "int8")
