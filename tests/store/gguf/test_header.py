"""Files under any name, in parts, cut short and lying."""

import os
import random
import struct

import gguf
import numpy as np
import pytest

from tests.support.gguf_files import converted
from wasmllm.config.models import Precision
from wasmllm.errors import ModelError
from wasmllm.models.loading import rehearse
from wasmllm.runners.choice import choose
from wasmllm.store.directory import read_directory
from wasmllm.store.gguf import header

TENSOR = b"blk.0.attn_q.weight"


@pytest.fixture
def file(tmp_path):
    return converted().write(tmp_path / "model.gguf", lambda name: "Q8_0")


def values(path):
    return {name: tensor.read().tobytes() for name, tensor in read_directory(path).tensors.items()}


def overwrite(file, after, skip, format, value):
    data = bytearray(file.read_bytes())
    struct.pack_into(format, data, data.index(after) + len(after) + skip, value)
    file.write_bytes(data)


def test_the_header_is_read_as_the_gguf_package_reads_it(file):
    (metadata, entries), reader = header.read_header(file), gguf.GGUFReader(file)
    assert {name: (e.type, e.shape[::-1], e.offset) for name, e in entries.items()} == {
        t.name: (t.tensor_type, tuple(t.shape), t.data_offset) for t in reader.tensors
    }
    key = "tokenizer.ggml.tokens"
    assert metadata.strings(key) == reader.fields[key].contents()


def test_a_header_longer_than_the_usual_is_read_on(file, monkeypatch):
    expected = values(file)
    monkeypatch.setattr(header, "_USUAL_HEADER_BYTES", 1000)
    assert values(file) == expected


@pytest.mark.parametrize("name", ["sha256-0123abcd", "Modèle à moi.GGUF", "model.safetensors"])
def test_a_file_may_have_any_name(file, name):
    expected = values(file)
    assert values(file.rename(file.with_name(name))) == expected


def test_a_folder_must_hold_just_one_model(file):
    for name in ("mmproj-model-f16.gguf", "._model.gguf", "model.imatrix.gguf"):
        file.with_name(name).write_bytes(b"other")
    assert read_directory(file.parent).path == file
    file.with_name("second.gguf").touch()
    with pytest.raises(ModelError, match=r"several GGUF models \(model.gguf, second.gguf\)"):
        read_directory(file.parent)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_model(file, tmp_path, small_first_shard):
    (folder := tmp_path / "split").mkdir()
    options = {"split_max_tensors": 8, "small_first_shard": small_first_shard}
    converted().write(folder / "m.gguf", lambda name: "Q8_0", **options)
    first, second, third, *_ = sorted(folder.iterdir())
    assert values(folder) == values(first) == values(third) == values(file)
    third.replace(second)
    with pytest.raises(ModelError, match=f"{second.name} is not part 2 of"):
        read_directory(folder)
    second.unlink()
    with pytest.raises(ModelError, match=f"cannot read .*{second.name}"):
        read_directory(folder)
    with pytest.raises(ModelError, match=r"is one of \d parts; keep them together"):
        read_directory(first.rename(folder / "renamed"))


def test_a_file_cut_at_any_length(file):
    size = file.stat().st_size
    for length in (size - 40, size // 2, *range(14_000, 3, -397), 23, 7):
        os.truncate(file, length)
        with pytest.raises(ModelError, match="is cut short"):
            read_directory(file)


@pytest.mark.parametrize(
    ("after", "skip", "format", "value", "message"),
    [
        (b"GGUF", -4, "4s", b"tjgg", "is in GGML"),
        (b"GGUF", -4, "4s", b"<htm", "not a GGUF file"),
        (b"GGUF", -4, "23s", b"version https://git-lfs", "git lfs pull"),
        (b"GGUF", 0, "<I", 1, "of version 1"),
        (b"GGUF", 0, ">I", 3, "is big-endian"),
        (b"GGUF", 4, "<Q", 1 << 60, "claims .* tensors"),
        (b"GGUF", 12, "<Q", 1 << 60, "claims .* keys"),
        (b"GGUF", 20, "<Q", 1 << 63, "header does not end"),
        (b"general.architecture", 0, "<I", 99, "unknown type 99"),
        (b"ggml.tokens", 4, "<I", 9, "unknown type 9"),
        (b"ggml.tokens", 8, "<Q", 1 << 40, "lists over 2,097,152 texts"),
        (b"ggml.tokens", 16, "<Q", (1 << 64) - 1, "header does not end"),
        (b"ggml.token_type", 8, "<Q", 1 << 62, "header does not end"),
        (TENSOR, -8, "c", b"k", "have one name"),
        (TENSOR, 0, "<I", 1 << 31, "dimensions"),
        (TENSOR, 4, "<Q", 1 << 62, "attn_q.weight` has the shape"),
        (TENSOR, 4, "<Q", 100, "attn_q.weight` has the shape"),
        (TENSOR, 12, "<Q", 0, "attn_q.weight` has the shape"),
        (TENSOR, 12, "<Q", 1 << 20, "does not start where"),
        (TENSOR, 12, "<Q", 64, "does not start where"),
        (TENSOR, 20, "<I", 200, "attn_q.weight` in the type number 200"),
        (TENSOR, 24, "<Q", 0, "does not start where"),
    ],
)
def test_a_file_that_lies(file, after, skip, format, value, message):
    overwrite(file, after, skip, format, value)
    with pytest.raises(ModelError, match=message):
        read_directory(file)


def test_a_type_that_cannot_be_read_is_named(tmp_path):
    file = converted().write(tmp_path / "model.gguf")
    overwrite(file, TENSOR, 20, "<I", gguf.GGMLQuantizationType.I32)
    with pytest.raises(ModelError, match=r"attn_q\.weight` in the type I32, .* Q4_K_M"):
        read_directory(file)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "model.gguf")
    with pytest.raises(ModelError, match=r"model\.gguf"):
        read_directory(tmp_path)


@pytest.mark.parametrize("name", ["llama", "mistral", "granitemoe", "gemma3", "xlm-roberta"])
def test_no_damage_to_a_header_gives_another_kind_of_error(tmp_path, name):
    file = converted(name).write(tmp_path / "model.gguf", lambda name: "Q8_0")
    data, generator, refused = file.read_bytes(), random.Random(0), 0
    end = min(entry.offset for entry in header.read_header(file)[1].values())
    lists = range(data.index(b"tokenizer.ggml.", 1200), data.index(b"blk.0") - 300)
    places = np.setdiff1d(np.arange(end), lists[::2] if name == "mistral" else lists).tolist()
    for at in generator.sample(places, 60):
        with file.open("r+b") as stream:
            stream.write(data[:at] + bytes([generator.choice([0, 1, 255, data[at] ^ 2])]))
            stream.write(data[at + 1 : end])
        try:
            directory = read_directory(file)
            rehearse(directory, choose(directory, Precision(quantize="int8")))
        except ModelError:
            refused += 1
    assert refused > 10
