"""How large each input of an encoder's matrices runs, measured on a few texts before packing.

BERT keeps values of forty times the usual size on its separators and punctuation. Its weights do
not tell where, and in a text of one word they would set the error. Generators are not measured:
their norms tell enough, and they would take twice as long to pack.
"""

import numpy as np
from numpy.typing import NDArray

from wasmllm.kernels.interface import BLOCK, RowKey
from wasmllm.kernels.library import Kernels
from wasmllm.models.directory import ModelDirectory
from wasmllm.models.native.graph import Graph
from wasmllm.models.native.packed import pack_in_memory
from wasmllm.models.native.program import Batch, Program
from wasmllm.models.native.weights import Measured
from wasmllm.models.tokenizer import Tokenizer

_TEXTS = (
    *("", "yes", "Stop!", "why?", "well,", "Paris.", "42", "red shoes", "(see below)", "a; b: c"),
    "How much is a ticket?",
    "She didn't answer.",
    "Error 404: page not found",
    "Das Wetter ist schön.",
    "今天天气很好。",
    "The committee will publish its findings in March, after the last hearing.",
    "Doctors recommend drinking water and resting for two or three days.",
)


def measure_inputs(directory: ModelDirectory, graph: Graph, kernels: Kernels) -> Measured:
    tokenizer, limits, batch = Tokenizer(directory), graph.table_rows, Batch()
    for text in _TEXTS:
        tokens = tokenizer.encode_text(text, add_special_tokens=True).ids[: limits[RowKey.POSITION]]
        if tokens and max(tokens) < limits[RowKey.TOKEN]:
            pages = range(len(batch.pages), len(batch.pages) + len(tokens))
            batch.add(tokens, 0, pages, range(1))
    if not batch.tokens:
        return {}
    draft = pack_in_memory(graph.weights, kernels)
    rows = len(batch.tokens)
    program = Program(graph, draft, kernels, rows=rows, pages=rows, cache_bits=16)
    return {
        matrix: np.square(_unquantize(blocks) / draft.balance(matrix)).mean(axis=0)
        for matrix, blocks in program.trace(batch)
    }


def _unquantize(blocks: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Undoes quantize.h, for [row][block][byte]."""
    values = blocks[..., :BLOCK].view(np.int8) * blocks[..., -4:].view(np.float32)
    byte = np.arange(BLOCK)
    rotation = (-1.0) ** np.bitwise_count((byte % 4 * 8 + byte // 4)[:, None] & byte)
    return np.asarray(np.einsum("rbi,ij->rbj", values, rotation / BLOCK).reshape(len(blocks), -1))
