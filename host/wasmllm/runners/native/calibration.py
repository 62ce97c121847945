"""How large each input of a model's matrices runs, measured on a few texts before packing.

Models keep values of many times the usual size on first tokens, separators and punctuation, and
their weights do not tell where. Left alone, those values would set the error of whole blocks.
"""

import numpy as np

from wasmllm.kernels.interface import BLOCK, RowKey
from wasmllm.kernels.library import Kernels
from wasmllm.runners.native.executable import Batch, Executable
from wasmllm.runners.native.packed import pack_draft
from wasmllm.runners.native.plan import Plan
from wasmllm.runners.native.weights import Measured, from_blocks
from wasmllm.store.directory import ModelDirectory
from wasmllm.text.tokenizer import Tokenizer

_TEXTS = (
    *("", "yes", "Stop!", "why?", "well,", "Paris.", "42", "red shoes", "(see below)", "a; b: c"),
    *("apple", "maybe", "thanks", "blue.", "seven,", "running", "Tokyo", "under?", "sorry!", "-"),
    "How much is a ticket?",
    "She didn't answer.",
    "Error 404: page not found",
    "Das Wetter ist schön.",
    "今天天气很好。",
    "The committee will publish its findings in March, after the last hearing.",
    "def area(radius):\n    return math.pi * radius ** 2\n",
    "Doctors recommend drinking water and resting for two or three days.",
)


def measure_inputs(directory: ModelDirectory, plan: Plan, kernels: Kernels) -> Measured:
    """`plan` is the model with 8 bits, whatever it is to be packed with."""
    tokenizer, limits, batch = Tokenizer(directory), plan.table_rows, Batch()
    reads_texts = directory.kind != "generator"
    for text in _TEXTS:
        ids = tokenizer.encode_text(text, add_special_tokens=True).ids
        tokens = ids[: limits.get(RowKey.POSITION)]
        if tokens and max(tokens) < limits[RowKey.TOKEN]:
            pages = range(len(batch.pages), len(batch.pages) + len(tokens))
            wanted = plan.wanted(len(tokens)) if reads_texts else range(len(tokens))
            batch.add(tokens, 0, pages, wanted)
    if not batch.tokens:
        return {}
    draft = pack_draft(plan.weights, kernels)
    rows = len(batch.tokens)
    executable = Executable(plan, draft, kernels, rows=rows, pages=rows, cache_bits=16)
    measured = {}
    for matrix, blocks in executable.trace(batch):
        values = blocks[..., :BLOCK].view(np.int8) * blocks[..., -4:].view(np.float32)
        inputs = values.reshape(len(blocks), -1).astype(np.float64)
        if not matrix.kept:
            inputs = from_blocks(inputs) / draft.balance(matrix)
        measured[matrix.parts] = np.square(inputs).mean(axis=0)
        draft.evict()
    return measured
