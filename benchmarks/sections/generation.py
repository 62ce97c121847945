"""Generation beside the fastest peer."""

import functools
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.harness import Bench, Result, seconds
from benchmarks.host import Host, model, serve
from benchmarks.inputs import Prompts, model_path
from benchmarks.limits import Limits, generation_cost
from benchmarks.peers import Peer, Work, ik_llama, llama
from benchmarks.peers.openvino import OpenVino
from benchmarks.race import contenders, race

DECODE = Work("decode", 16, 64)
PREFILL = Work("prefill", 256)
BATCH = Work("streams", 2, 32, streams=16)
LONGEST = Work("prefill", 8000)
"""It takes minutes, so only the contenders of the row before it are timed."""

TABLE: dict[tuple[str, int], list[tuple[Work, float | None]]] = {
    ("360M", 8): [
        (DECODE, 1.05),
        (Work("decode", 2048, 32), None),
        (BATCH, 1.9),
        (PREFILL, 1.6),
        (Work("prefill", 2048), 1.4),
        (LONGEST, 1.4),
    ],
    ("1.7B", 8): [
        (replace(DECODE, steps=24), 1.05),
        (replace(BATCH, steps=8), 1.9),
        (PREFILL, 1.6),
    ],
    ("1.7B", 4): [(replace(DECODE, steps=24), None)],
    ("135M", 8): [(replace(DECODE, steps=128), None), (BATCH, None), (PREFILL, None)],
}


def run(bench: Bench) -> Iterator[Result]:
    openvino, limits, prompts = OpenVino(bench.threads), Limits(bench), Prompts()
    ik = "a build of ik_llama.cpp" if bench.ik_llama else "not ik_llama.cpp, for want of a build"
    bench.notes.append(
        f"The peers are OpenVINO {openvino.version}, {llama.system_info()} and {ik}."
    )
    for (name, bits), works in TABLE.items():
        peers, rates = _peers(bench, openvino, name, bits), dict[str, float]()
        with serve(bench, {name: model(name, quantize=f"int{bits}")}) as host:
            host.generate_together(name, [prompts.take(1) for _ in range(BATCH.streams)], 2)
            for work, target in works:
                with ExitStack() as stack:
                    entrants = contenders(rates) if work == LONGEST else peers
                    result = race(
                        bench,
                        f"{_title(work)}, {name} int{bits}",
                        "tokens/s",
                        _ours(host, name, work, prompts),
                        {peer: stack.enter_context(peers[peer](work)) for peer in entrants},
                        limits.bound(generation_cost(name, bits, work)),
                        target,
                    )
                rates = {result.peer_name: statistics.median(result.peer), **result.slower_peers}
                if result.share and target and work.kind == "decode":
                    result = replace(result, share=replace(result.share, at_least=0.85))
                yield result


def _title(work: Work) -> str:
    if work.kind == "decode":
        return "Decode" if work.prompt == DECODE.prompt else f"Decode after {work.prompt:,}"
    return f"Prefill of {work.prompt:,}" if work.kind == "prefill" else f"{work.streams} streams"


def _peers(bench: Bench, openvino: OpenVino, name: str, bits: int) -> dict[str, Peer]:
    kind, peers = f"Q{bits}_0", dict[str, Peer]()
    for precision in openvino.precisions:
        generator = functools.partial(openvino.generator, name, f"int{bits}", precision)
        peers[f"OpenVINO int{bits}, {precision}"] = generator
    peers[f"llama.cpp {kind}"] = functools.partial(llama.ready, name, kind, bench.threads)
    if bench.ik_llama:
        file = llama.quantized_file(model_path(name), kind)
        ready = functools.partial(ik_llama.ready, bench.ik_llama, file, bench.threads)
        peers[f"ik_llama.cpp {kind}"] = ready
    return peers


def _ours(host: Host, served: str, work: Work, prompts: Prompts) -> Callable[[], float]:
    def prefill() -> float:
        answer = host.generate(served, prompts.take(work.prompt), 1)
        return answer.prompt_tokens / answer.seconds

    def streams() -> float:
        texts = [prompts.take(work.prompt) for _ in range(work.streams)]
        return work.rate(0, seconds(lambda: host.generate_together(served, texts, work.steps + 1)))

    # Only what follows the first token is timed, so this prompt's KV may be kept.
    context = prompts.take(work.prompt)

    def decode() -> float:
        return host.generate(served, context, work.steps + 1).decode_rate

    return {"prefill": prefill, "streams": streams, "decode": decode}[work.kind]
