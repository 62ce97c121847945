"""The fuzzer's targets on their seeds and on seeded mutations of them, without the fuzzer."""

import random
from contextlib import ExitStack

import pytest

from tests.fuzz.targets import TARGETS

MUTATIONS = {"boundary": 500, "binaries": 150, "values": 500, "interfaces": 300, "manifests": 300}
MUTATIONS["grammars"] = 300


def mutated(seeds, source):
    data = bytearray(source.choice(seeds))
    for _ in range(source.randint(1, 3)):
        place, kind = source.randrange(len(data) + 1), source.random()
        if kind < 0.7:
            data[place : place + 1] = source.choice([source.randbytes(1), b"\0", b"\1", b"\2"])
        elif kind < 0.8:
            del data[place : place + source.randint(1, 8)]
        else:
            data[place:] = source.choice(seeds)[source.choice([0, place]) :]
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_any_input_is_taken_or_refused(name, tmp_path):
    source = random.Random(name)
    with ExitStack() as stack:
        target = TARGETS[name](tmp_path, stack)
        for data in target.seeds + [mutated(target.seeds, source) for _ in range(MUTATIONS[name])]:
            target.run(data)
