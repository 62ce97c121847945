"""The memory that grammars take in a worker. It grows with every mask, and llguidance tells none.

So on Linux the system is asked, around each call, how many new pages the calling thread touched.
"""

import resource
import sys
import threading
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from wasmllm.allocator import return_free_memory
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.ledger import RETRY_SECONDS, Account, Charge

REQUEST_MIB = 128
TENANT_MIB = 512

_SMALL_BYTES = 4 << 20
_UNTRIMMED_BYTES = 16 << 20
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


class GrammarMemory:
    """An account for each tenant, for its grammars and its tables of banned words."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._accounts: WeakValueDictionary[str, Account] = WeakValueDictionary()
        self.fault_bytes = _fault_bytes()
        self.freed_bytes = 0

    def meter(self, tenant: str) -> "Meter":
        with self._lock:
            # Freed pages that the allocator kept would be used again, uncounted.
            if self.freed_bytes > _UNTRIMMED_BYTES:
                self.freed_bytes = 0
                return_free_memory()
            account = self._accounts.setdefault(tenant, Account(TENANT_MIB << 20, _tenant_refusal))
        return Meter(self, Account(REQUEST_MIB << 20, _request_refusal, within=account))


class Meter:
    """For one request. What the worker grows by within it is charged until it is collected."""

    def __init__(self, memory: GrammarMemory, account: Account) -> None:
        self._memory = memory
        self._charge = Charge(account)
        self._touched = self._faults = self._grown = 0
        self._resident: int | None = None

    def __enter__(self) -> None:
        is_exact = self._memory.fault_bytes == resource.getpagesize()
        self._resident = None if is_exact and self._touched < _SMALL_BYTES else _resident_bytes()
        self._faults = _faults()

    def __exit__(self, *_: object) -> None:
        touched = (_faults() - self._faults) * self._memory.fault_bytes
        self._touched += touched
        self._grown += touched if self._resident is None else _resident_bytes() - self._resident
        # The first counts pages that were given back since, and the second other threads' too.
        self._charge.resize(max(0, min(self._touched, self._grown)))

    def __del__(self) -> None:
        self._memory.freed_bytes += self._charge.size


def _faults() -> int:
    if sys.platform != "linux":
        return 0
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def _fault_bytes() -> int:
    """The most that one fault brings in."""
    with suppress(OSError):
        if "[always]" in (_HUGE_PAGES / "enabled").read_text():
            return int((_HUGE_PAGES / "hpage_pmd_size").read_text())
    return resource.getpagesize()


def _resident_bytes() -> int:
    """Without mapped files."""
    with suppress(OSError), Path("/proc/self/statm").open("rb", buffering=0) as file:
        _, resident, shared, *_ = map(int, file.read(256).split())
        return (resident - shared) * resource.getpagesize()
    return 0


def _request_refusal() -> InferenceError:
    return InferenceError(
        ErrorKind.INVALID_INPUT,
        "following the constraint, tools or banned words needs more than one request may take: "
        f"{REQUEST_MIB} MiB of memory; simplify them",
    )


def _tenant_refusal() -> InferenceError:
    return InferenceError(
        ErrorKind.QUOTA,
        f"this tenant's constraints, tools and banned words would hold over {TENANT_MIB} MiB "
        "together; run fewer at once, or simplify them",
        RETRY_SECONDS,
    )
