import logging
import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.hub import SMOL, snapshot
from tests.support.tiny_models import copy_model
from wasmllm import seals
from wasmllm.errors import ModelError
from wasmllm.runners import native
from wasmllm.runners.native import packed, weights
from wasmllm.runners.protocol import Step
from wasmllm.store.directory import read_directory

MATRIX = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, packed.logger.name)
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return read_directory(copy_model("llama", tmp_path / "mon modèle"))


def logits(model, quantize="int8", threads=1):
    runner = native.load_generator(model, quantize, "float16", threads)
    runner.reserve(1)
    return runner.forward([Step(0, [5, 6, 7], 0, [0], 1)]).tobytes()


def load_in_a_process(model, before="", after=""):
    script = f"""
import os, pathlib, sys
from wasmllm.runners import native
from wasmllm.store import directory
{before}
native.load_generator(directory.read_directory(pathlib.Path(sys.argv[1])), "int8", "int8", 1)
{after}
"""
    return subprocess.run([sys.executable, "-c", script, model.path], check=False).returncode


def files(cache):
    return sorted(path.suffix for path in cache.rglob("int*"))


def overwrite(model, value):
    """Changes a row of weights, and leaves the file's size and modification time as they were."""
    tensor = model.tensors[MATRIX]
    before = tensor.file.stat()
    with tensor.file.open("r+b") as file:
        file.seek(tensor.offset)
        file.write(np.full(tensor.shape[1], value, np.float32).tobytes())
    os.utime(tensor.file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_many_loads_at_once_pack_once_and_leave_the_models_directory_alone(model, caplog):
    before = sorted(model.path.iterdir())
    with ThreadPoolExecutor(6) as pool:
        results = set(pool.map(logits, [model] * 6))
    assert results == {logits(model)}
    assert len(caplog.records) == 1
    assert sorted(model.path.iterdir()) == before


def test_changed_weights_replace_their_pack_and_no_other(model, cache):
    logits(model, "int4")
    before = logits(model)
    overwrite(model, 0.5)
    assert logits(model) != before
    assert files(cache) == [".bin", ".bin"]


def test_another_format_version_packs_again(model, cache, caplog, monkeypatch):
    logits(model)
    monkeypatch.setattr(packed, "FORMAT_VERSION", 0)
    logits(model)
    assert (len(caplog.records), files(cache)) == (2, [".bin"])


@pytest.mark.parametrize("size", [0, 1000])
def test_a_pack_that_was_cut_short_is_made_again(model, size):
    before = logits(model)
    os.truncate(native.packed_file(model, "int8"), size)
    assert logits(model) == before


def test_zeros_inside_a_pack_are_never_run(model, caplog):
    before, file = logits(model), native.packed_file(model, "int8")
    with file.open("r+b") as opened:
        opened.seek(-20_000, os.SEEK_END)
        opened.write(bytes(10_000))
    assert logits(model) == before
    assert caplog.text.count("is damaged") == 1


def test_the_bytes_do_not_depend_on_slabs_or_threads(model, monkeypatch):
    logits(model)
    monkeypatch.setattr(weights, "SLAB_VALUES", 100)
    assert native.damaged(model, "int8", threads=3) is None


def test_a_damaged_byte_is_traced_to_its_tensor(model):
    logits(model)
    file = native.packed_file(model, "int8")
    data = bytearray(file.read_bytes())
    data[-5000] ^= 1
    file.write_bytes(data)
    seals.seal(file)  # As if it had been packed so.
    assert native.damaged(model, "int8", threads=1) == "lm_head.weight"


def test_weights_that_are_not_numbers_are_refused_and_leave_nothing(model, cache):
    overwrite(model, np.nan)
    with pytest.raises(ModelError, match=r"model\.safetensors holds weights that are not finite"):
        logits(model)
    assert files(cache) == []


def test_a_process_killed_while_packing_leaves_nothing_that_looks_whole(model, cache):
    assert load_in_a_process(model, before="os.fsync = lambda _: os._exit(9)") == 9
    assert files(cache) == [".partial"]
    logits(model)
    assert files(cache) == [".bin"]


def test_a_cache_that_cannot_be_written_gives_the_remedy(model, cache):
    cache.write_text("a file in the way")
    with pytest.raises(ModelError, match="WASMLLM_CACHE_DIR"):
        logits(model)


def test_packs_of_deleted_models_go_with_the_next_packing(model, cache, tmp_path):
    logits(model)
    shutil.rmtree(model.path)
    logits(read_directory(copy_model("qwen2", tmp_path / "other")))
    assert files(cache) == [".bin"]


def test_packing_imports_no_torch(model):
    assert load_in_a_process(model, after="sys.exit('torch' in sys.modules)") == 0


def test_packing_holds_a_slab_at_a_time_and_never_a_whole_tensor():
    model = read_directory(snapshot(SMOL))
    embeddings = model.tensors["model.embed_tokens.weight"]
    tracemalloc.start()
    try:
        for weight in weights.Table(embeddings), weights.Matrix((embeddings,), gated=False, bits=8):
            total = sum(
                part.nbytes for slab in weight.slabs(native.Kernels(1), {}) for part in slab
            )
            assert total == sum(weight.section_bytes) > 2 * tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
