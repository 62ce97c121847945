"""Loading the compiled kernels, and calling them. ctypes releases the GIL for every call."""

import ctypes
import functools
import importlib.util
import itertools
import os
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_int, c_void_p

import numpy as np
from numpy.typing import NDArray

from wasmllm.errors import ModelError
from wasmllm.kernels import interface
from wasmllm.kernels.interface import Batch, Matrix, Operation

CHOICE_VARIABLE = "WASMLLM_INSTRUCTION_SET"
_REMEDY = "install a C compiler (a recent GCC or Clang), then install wasmllm again"


@functools.cache
def load_library() -> ctypes.CDLL:
    """Raises ModelError if the kernels were not compiled, or not from these sources."""
    spec = importlib.util.find_spec("wasmllm.kernels._kernels")
    if spec is None or spec.origin is None:
        raise ModelError(f"the native kernels were not compiled at installation; {_REMEDY}")
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        raise ModelError(f"the native kernels cannot be loaded ({error}); {_REMEDY}") from None
    if library.interface_version() != interface.VERSION:
        raise ModelError("the native kernels are from another version; install wasmllm again")
    for name, result, arguments in (
        ("instruction_set_at", c_void_p, [c_int]),
        ("instruction_set_name", c_char_p, [c_void_p]),
        ("pool_create", c_void_p, [c_int]),
        ("pool_destroy", None, [c_void_p]),
        ("run_program", c_bool, [c_void_p, c_void_p, POINTER(Operation), c_int, POINTER(Batch)]),
        ("pack_matrix", c_bool, [c_void_p, c_void_p, c_void_p, POINTER(Matrix)]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def instruction_sets() -> dict[str, int]:
    """Those that this processor can run, the fastest first."""
    library = load_library()
    addresses = itertools.takewhile(bool, map(library.instruction_set_at, itertools.count()))
    return {library.instruction_set_name(address).decode(): address for address in addresses}


def instruction_set() -> str:
    """The one that is used: the fastest, unless the environment names another."""
    names = list(instruction_sets())
    name = os.environ.get(CHOICE_VARIABLE) or names[0]
    if name not in names:
        raise ModelError(
            f"{CHOICE_VARIABLE} is {name!r}; unset it, or choose one that this processor has: "
            + ", ".join(names)
        )
    return name


class Kernels:
    """An instruction set and a pool of threads, for one caller at a time."""

    def __init__(self, threads: int) -> None:
        self._library = load_library()
        self._set = instruction_sets()[instruction_set()]
        self._pool = self._library.pool_create(max(threads, 1))
        if not self._pool:
            raise ModelError(f"could not start {threads} threads; lower the model's `threads`")
        # At exit a daemon thread may still be in a call.
        weakref.finalize(self, self._library.pool_destroy, self._pool).atexit = False

    def run(self, operations: ctypes.Array[Operation], batch: Batch) -> None:
        if not self._library.run_program(self._set, self._pool, operations, len(operations), batch):
            raise MemoryError

    def pack(
        self, weights: NDArray[np.float32], bits: int
    ) -> tuple[NDArray[np.uint8], NDArray[np.int8], NDArray[np.float32]]:
        """A matrix's values, steps and scales. ValueError if a weight is not finite."""
        weights = np.ascontiguousarray(weights, np.float32)
        rows, columns = weights.shape
        if rows % interface.PANEL or columns % interface.BLOCK:
            raise ValueError("not whole panels of whole blocks")
        values = np.empty(
            (interface.PLANES, weights.size * bits // 8 // interface.PLANES), np.uint8
        )
        steps = np.empty(weights.size // interface.BLOCK, np.int8)
        scales = np.empty(rows, np.float32)
        addresses = (part.ctypes.data for part in (values, steps, scales))
        matrix = Matrix(*addresses, rows, columns // interface.BLOCK, bits)
        if not self._library.pack_matrix(self._set, self._pool, weights.ctypes.data, matrix):
            raise ValueError("weights that are not finite")
        return values, steps, scales
