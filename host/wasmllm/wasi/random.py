"""wasi:random. The insecure interfaces get the secure source too."""

import os

from wasmllm.sandbox import Interface, LimitExceeded

MAX_RANDOM_BYTES = 1 << 20


class Random:
    def get_random_bytes(self, size: int) -> bytes:
        if size > MAX_RANDOM_BYTES:
            raise LimitExceeded(
                f"it asked for {size} random bytes; ask for at most 1 MiB at a time"
            )
        return os.urandom(size)

    def get_random_u64(self) -> int:
        return int.from_bytes(os.urandom(8))

    def insecure_seed(self) -> tuple[int, int]:
        return self.get_random_u64(), self.get_random_u64()

    get_insecure_seed = insecure_seed
    get_insecure_random_bytes = get_random_bytes
    get_insecure_random_u64 = get_random_u64


class ShortReads(Random):
    """From WASI 0.3 on, a guest names the most that it wants."""

    def get_random_bytes(self, size: int) -> bytes:
        return os.urandom(min(size, MAX_RANDOM_BYTES))

    get_insecure_random_bytes = get_random_bytes


INTERFACES = tuple(
    Interface(f"wasi:random/{name}@{version}", host)
    for name in ("random", "insecure", "insecure-seed")
    for version, host in (("0.2.6", Random), ("0.3.0", ShortReads))
)
