"""A Llama of 8B shape on a GPU, beside transformers."""

import itertools
import random
import string
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch

from benchmarks.harness import Bench, Result, seconds
from benchmarks.host import serve

SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
NEEDED_BYTES = 44 << 30
"""The weights twice over, KV, and room to measure the bandwidth."""
STREAMS, PROMPT, LONG_PROMPT, ANSWER = 32, 16, 4096, 256
PEER = "transformers' `generate`"


def run(bench: Bench) -> Iterator[Result]:
    if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < NEEDED_BYTES:
        print(f"skipped: it needs a CUDA device with {NEEDED_BYTES >> 30} GiB", file=sys.stderr)
        return
    import transformers

    bench.notes.append(
        f"On one {torch.cuda.get_device_name()}, in bfloat16, with torch {torch.__version__} and "
        f"transformers {transformers.__version__}."
    )
    path, chance = bench.scratch / "model", random.Random(0)
    peer, words = _save_model(path), _save_tokenizer(path)
    with serve(bench, {"8B": {"path": str(path), "speculation": False}}) as host:

        def text(tokens: int) -> str:
            return "".join(chance.choices(words, k=tokens))

        def decode(prompt: int) -> list[list[float]]:
            return bench.take_turns(
                lambda: host.generate("8B", text(prompt), ANSWER).decode_rate,
                lambda: (ANSWER - 1) / (_peer(peer, 1, prompt, ANSWER) - _peer(peer, 1, prompt, 1)),
            )

        def streams() -> float:
            answers = host.generate_together("8B", [text(PROMPT) for _ in range(STREAMS)], ANSWER)
            return sum(answer.generated_tokens for answer in answers)

        alone, theirs = decode(PROMPT)
        yield Result("Decode", "tokens/s", alone, theirs, PEER, at_least=3)
        size = sum(weights.nbytes for weights in peer.parameters())
        size -= peer.get_input_embeddings().weight.nbytes
        read, [limit] = [rate * size / 1e9 for rate in alone], bench.take_turns(_bandwidth)
        yield Result("Weights read in decode", "GB/s", read, limit, "bandwidth", at_least=0.6)
        ours, theirs = bench.take_turns(
            lambda: _rate(streams), lambda: STREAMS * ANSWER / _peer(peer, STREAMS, PROMPT, ANSWER)
        )
        yield Result(f"{STREAMS} streams", "tokens/s", ours, theirs, PEER, at_least=3)
        ours, theirs = bench.take_turns(
            lambda: _rate(lambda: host.generate("8B", text(LONG_PROMPT), 1).prompt_tokens),
            lambda: LONG_PROMPT / _peer(peer, 1, LONG_PROMPT, 1),
        )
        yield Result(f"Prefill of {LONG_PROMPT:,}", "tokens/s", ours, theirs, PEER)
        ours, theirs = decode(LONG_PROMPT)
        yield Result(f"Decode after {LONG_PROMPT:,}", "tokens/s", ours, theirs, PEER)


def _rate(work: Callable[[], float]) -> float:
    done: list[float] = []
    taken = seconds(lambda: done.append(work()))
    return done[0] / taken


def _peer(model: Any, streams: int, prompt: int, answer: int) -> float:
    """Its seconds. It is greedy, which is its quickest, and has no token that would end it."""
    ids = torch.randint(SHAPE["vocab_size"], (streams, prompt), device="cuda")
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": answer, "do_sample": False}
    return seconds(lambda: model.generate(ids, **options).cpu())


def _bandwidth() -> float:
    """The faster of a read, and of a copy with the bytes counted both ways."""
    source = torch.rand(1 << 30, device="cuda")
    target = torch.empty_like(source)

    def rate(way: Callable[[], object], passes: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            way()
        torch.cuda.synchronize()
        return 20 * passes * source.nbytes / (time.perf_counter() - start) / 1e9

    return max(rate(source.sum, 1), rate(lambda: target.copy_(source), 2))


def _save_model(path: Path) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.LlamaConfig(**SHAPE, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(path)
    return model.eval()


def _save_tokenizer(path: Path) -> list[str]:
    """A token for each byte, and made-up words for the rest. Returns those words."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    pieces = sorted(byte_level.alphabet())
    spellings = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    words = list(itertools.islice(spellings, SHAPE["vocab_size"] - len(pieces)))
    vocabulary = {piece: id for id, piece in enumerate([*pieces, *(f"Ġ{word}" for word in words)])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(path / "tokenizer.json"))
    return [f" {word}" for word in words]
