"""The processes that work on a request's input. Each does one task, within the system's limits.

Whatever a library does here, the worst is that the process dies, which its request is told.
"""

import functools
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.forking import limit_data, serve_forks

SECONDS = 5
SECONDS_PER_MIB = 2
"""More, for a text. That is about twice what prose takes."""
MEMORY_MIB = 352
STACK_MIB = 2
"""A quarter of what a worker's threads have, so that what fits here is safe there."""
GRAMMAR_SECONDS = 1
GRAMMAR_MIB = 64

_NICENESS = 10
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def rehearse_grammar(write: Callable[[Any], str], input: object) -> str:
    """A compiled grammar cannot leave its process. So the worker repeats what went well here."""
    from llguidance import LLMatcher, LLTokenizer

    held = _peak_bytes()
    source = write(input)
    began = time.process_time()
    # Its errors are for the worker to find, with the model's own vocabulary.
    LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()
    if time.process_time() - began > GRAMMAR_SECONDS or _peak_bytes() - held > GRAMMAR_MIB << 20:
        raise InferenceError(
            ErrorKind.INVALID_INPUT,
            "the grammar of the constraint or the tools' schemas needs more than one request may "
            f"take: {GRAMMAR_SECONDS} s of a core or {GRAMMAR_MIB} MiB of memory; simplify them",
        )
    return source


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT


def _work(leading: tuple[Any, ...], channel: socket.socket) -> None:
    # A library's last words may quote its input, which has no place in the log.
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    os.nice(_NICENESS)  # The model's threads come first.
    threading.stack_size(STACK_MIB << 20)
    with suppress(OSError):
        pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit_data(pages * resource.getpagesize() + (MEMORY_MIB << 20))
    signal.setitimer(signal.ITIMER_PROF, SECONDS)  # Its signal kills.
    channel.sendall(b"\0")
    task, *arguments = pickle.load(channel.makefile("rb"))
    if isinstance(text := arguments[-1], str):
        more = SECONDS_PER_MIB * len(text.encode(errors="replace")) / (1 << 20)
        signal.setitimer(signal.ITIMER_PROF, SECONDS + more)
    thread = threading.Thread(target=_answer, args=(channel, task, *leading, *arguments))
    thread.start()
    thread.join()


def _answer(channel: socket.socket, task: Callable[..., object], *arguments: object) -> None:
    try:
        reply = task(*arguments)
    except BaseException as error:  # A panic in a Rust library is no Exception.
        if isinstance(error, MemoryError) or isinstance(error.__context__, MemoryError):
            return
        reply = error if isinstance(error, InferenceError) else RuntimeError(traceback.format_exc())
    channel.sendall(pickle.dumps(reply))


def _model_from(likeness: bytes) -> object:
    from wasmllm.models.generator import GeneratorModel
    from wasmllm.models.loading import without_runner
    from wasmllm.store.directory import read_directory

    directory, tokenizer, vocabulary_size = pickle.loads(likeness)
    if isinstance(directory, Path):
        directory = read_directory(directory)
    model = without_runner(directory, tokenizer, vocabulary_size)
    if isinstance(model, GeneratorModel):
        with suppress(InferenceError):
            _ = model.tool_syntax  # Compiles the template once, for all the processes.
    return model


def main() -> None:
    likeness = sys.stdin.buffer.read()
    leading = (_model_from(likeness),) if likeness else ()
    del likeness
    for module in ("models.translation",) if leading else ("engine.grammar", "engine.isolated"):
        import_module(f"wasmllm.{module}")
    serve_forks(functools.partial(_work, leading))


if __name__ == "__main__":
    main()
