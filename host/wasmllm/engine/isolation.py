"""A worker's way to prepare a request: what is not light runs in a process forked for it alone."""

import hashlib
import pickle
import socket
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from wasmllm.engine import isolated
from wasmllm.engine.light import is_light_grammar, is_light_text
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.forking import Forker
from wasmllm.models.generator import GeneratorModel
from wasmllm.models.loading import Model as LoadedModel
from wasmllm.models.workplace import Input, Model, Result, Workplace

if TYPE_CHECKING:
    from PIL.Image import Image

_REMEMBERED_CHARACTERS = 8 << 20
_ENTRY_CHARACTERS = 256
_LIMITS = (
    f"needs more than one request may take: {isolated.SECONDS} s of a core, "
    f"{isolated.MEMORY_MIB} MiB of memory or {isolated.STACK_MIB} MiB of stack"
)


class Isolation:
    """What a model's requests share. No process starts until one is needed."""

    def __init__(self, model: Callable[[], LoadedModel]) -> None:
        # Two parents, so that a schema or an image never waits for a second tokenizer to load.
        self.plain = Forker(isolated.__name__)
        self.with_model = Forker(isolated.__name__, stdin=lambda: _likeness(model()))
        self._lock = threading.Lock()
        self._grammars: OrderedDict[bytes, str] = OrderedDict()
        self._characters = 0

    @property
    def parents(self) -> tuple[int, ...]:
        return tuple(filter(None, (self.plain.process_id, self.with_model.process_id)))

    def recall(self, key: bytes, write: Callable[[], str]) -> str:
        """An app sends the same schema again and again."""
        with self._lock:
            if key in self._grammars:
                self._grammars.move_to_end(key)
                return self._grammars[key]
        source = write()
        with self._lock:
            if key not in self._grammars:
                self._grammars[key] = source
                self._characters += _ENTRY_CHARACTERS + len(source)
            while self._characters > _REMEMBERED_CHARACTERS:
                self._characters -= _ENTRY_CHARACTERS + len(self._grammars.popitem(last=False)[1])
        return source

    def close(self) -> None:
        self.plain.close()
        self.with_model.close()


class BoundedWorkplace(Workplace):
    """For one request. One thread works in it, and any may `stop` it."""

    def __init__(self, isolation: Isolation, tenant: str) -> None:
        self._isolation = isolation
        self._tenant = tenant
        self._lock = threading.Lock()
        self._lifeline: socket.socket | None = None
        self._is_stopped = False

    def read(self, task: Callable[[Model, Input], Result], model: Model, input: Input) -> Result:
        self._check()
        if is_light_text(input):
            return task(model, input)
        more = f"with {isolated.SECONDS_PER_MIB} s more for each MiB of text"
        message = f"reading the text {_LIMITS}, {more}; send less"
        refusal = InferenceError(ErrorKind.TOO_LONG, message)
        result: Result = self._apart(self._isolation.with_model, refusal, task, input)
        return result

    def expect_grammar(self, input: object) -> None:
        if not is_light_grammar(input):
            self._isolation.plain.start()

    def grammar(self, write: Callable[[Input], str], input: Input) -> str:
        if is_light_grammar(input):
            return write(input)
        message = f"compiling the constraint or the tools' schemas {_LIMITS}; simplify them"
        refusal = InferenceError(ErrorKind.INVALID_INPUT, message)
        task = isolated.rehearse_grammar, write, input
        # By tenant too, so that nobody learns another's schema from how soon theirs is ready.
        key = hashlib.sha256(ascii((self._tenant, input)).encode()).digest()
        plain = self._isolation.plain
        return self._isolation.recall(key, lambda: self._apart(plain, refusal, *task))

    def image(self, data: bytes, longest_edge: int) -> "Image":
        from wasmllm.text.images import decode_image

        refusal = InferenceError(ErrorKind.TOO_LONG, f"decoding an image {_LIMITS}; scale it down")
        image: Image = self._apart(self._isolation.plain, refusal, decode_image, data, longest_edge)
        return image

    def stop(self) -> None:
        """Whatever the process is doing. Whoever waits for it gets an error."""
        with self._lock, suppress(OSError):
            self._is_stopped = True
            if self._lifeline:
                self._lifeline.shutdown(socket.SHUT_RDWR)

    def _check(self) -> None:
        if self._is_stopped:
            raise InferenceError(ErrorKind.RUNTIME, "the request has ended")

    def _apart(self, forker: Forker, refusal: InferenceError, *task: object) -> Any:
        self._check()
        channel, lifeline = forker.fork()
        with channel, lifeline, channel.makefile("rb") as replies:
            try:
                with self._lock:
                    self._check()
                    self._lifeline = lifeline
                if not replies.read(1):
                    raise ChildProcessError("no process for the request's input could be started")
                try:
                    channel.sendall(pickle.dumps(task))
                    reply = pickle.load(replies)
                except (EOFError, ConnectionError, pickle.UnpicklingError):
                    raise refusal from None
            finally:
                with self._lock:
                    self._lifeline = None
                self._check()
        if isinstance(reply, Exception):
            raise reply
        return reply


def _likeness(model: LoadedModel) -> bytes:
    """The tokenizer itself travels, since its files may have changed since it was loaded."""
    size = model.vocabulary_size if isinstance(model, GeneratorModel) else 0
    directory = model.directory  # A GGUF file is mapped, and has to be opened again.
    return pickle.dumps((directory.path if directory.gguf else directory, model.tokenizer, size))
