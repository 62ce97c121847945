"""A PEFT LoRA folder, read so that nothing which it asks for can be overlooked."""

import functools
import itertools
import math
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import numpy as np
import regex
from numpy.typing import NDArray

from wasmllm.errors import ModelError
from wasmllm.store.directory import ModelDirectory
from wasmllm.store.files import is_present, read_object
from wasmllm.store.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, StoredTensor, read_header

MAX_RANK = 4096
MAX_EXPERTS = 1024
MAX_CONFIG_BYTES = 1 << 20
PATTERN_SECONDS = 10.0
"""Of processor time, for all of a config's regular expressions. A match takes microseconds."""

MERGE = "merge it into its base with PEFT's `merge_and_unload`, and serve the result as a model"

# Keys that tell of training, or of which tensors were saved. The tensors speak for themselves.
_HARMLESS = re.compile(
    r"_.*|task_type|auto_mapping|peft_version|base_model_name_or_path|revision|inference_mode"
    r"|(target|exclude)_modules|layers_(to_transform|pattern)|lora_dropout|fan_in_fan_out|bias"
    r"|(target_)?modules_to_(save|tie)|ensure_weight_tying|megatron_core|qalora_group_size"
    r"|(loftq|eva|corda|astra|lora_ga|velora|runtime)_config|enable_lora|merge_weights"
)
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The other initialisations subtract from the base's weights, and the adapter counts on that."""

_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<layer>.+)\."
    r"(?:lora_(?P<half>[AB])\.weight|lora_embedding_(?P<table_half>[AB])|base_layer\.weight)"
)
_MIXTURE = r"\.(mlp|block_sparse_moe)\."
_RENAMES = (
    (re.compile(r"^((model|language_model|transformer|(distil)?bert|roberta|mpnet)\.)+"), ""),
    (re.compile(rf"{_MIXTURE}(gate|router|router\.layer)$"), ".router"),
    (re.compile(rf"{_MIXTURE}input_linear$"), ".experts.gate_up_proj"),
    (re.compile(rf"{_MIXTURE}output_linear$"), ".experts.down_proj"),
    (re.compile(rf"{_MIXTURE}experts\b"), ".experts"),
    (re.compile(r"(?<=\d\.)w1$"), "gate_proj"),
    (re.compile(r"(?<=\d\.)w3$"), "up_proj"),
    (re.compile(r"(?<=\d\.)w2$"), "down_proj"),
)
_STACKED = ("gate_up_proj", "down_proj")
"""The parameters that hold all of a layer's experts, in the order in which PEFT wraps them."""
_TOKEN_TABLE = re.compile(r"(.*\.)?(embed_tokens|(word|tok)_embeddings|wte|shared|embeddings)")
Shape = tuple[int, ...]
T = TypeVar("T")
_Rank = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANK)]


class _Config(msgspec.Struct):
    """With PEFT's defaults."""

    peft_type: str = "LORA"
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: tuple[str, ...] = ()
    init_lora_weights: bool | str = True


@dataclass(frozen=True, slots=True)
class LowRank:
    """What one layer adds to its output: scale * up @ down @ input."""

    down: StoredTensor
    """[rank, inputs]. The inputs of an embedding are its tokens."""
    up: StoredTensor
    """[outputs, rank]"""
    scale: float
    embeds: bool
    count: int
    """Of the experts whose ranks it holds together; 1 for any other layer."""

    @property
    def rank(self) -> int:
        return self.down.shape[0] // self.count

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        return self.up.shape[0], self.down.shape[1]

    def read(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """`down` and `up`, each with the expert as a first dimension. `up` has the scale."""
        with np.errstate(all="ignore"):
            down, up = self.down.read(), self.up.read() * np.float32(self.scale)
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise ModelError(f"{self.down.file} holds weights that are not finite; train it again")
        up = up.reshape(len(up), self.rank, self.count).transpose(2, 0, 1)
        return down.reshape(self.count, self.rank, -1), up


@dataclass(frozen=True)
class Adapter:
    path: Path
    version: str
    layers: Mapping[str, LowRank]
    """By the name of a transformers module, as `layer_name` gives it."""

    def of_expert(self, experts: str, number: int, projection: str) -> tuple[str, int, int]:
        """For `gate`, `up` or `down`: the layer that would adapt it, its index there, its row."""
        stacked = f"{experts}.{'down' if projection == 'down' else 'gate_up'}_proj"
        if layer := self.layers.get(stacked):
            return stacked, number, layer.shape[0] // 2 if projection == "up" else 0
        return f"{experts}.{number}.{projection}_proj", 0, 0

    def misfit(self, layer: str, problem: str) -> ModelError:
        return ModelError(
            f"{self.path} adapts `{layer}`, {problem}; set `base` to the model that it was "
            f"trained on, or {MERGE}"
        )


def layer_name(module: str) -> str:
    """One name for a layer, whichever checkpoint, class or version of transformers named it."""
    name = module.removesuffix(".weight")
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def adapter_version(path: Path) -> str:
    """Changes whenever the folder's files do. It is cheap enough for every request."""
    try:
        stats = [(path / name).stat() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    except OSError as error:
        raise ModelError(_why_unreadable(path, error)) from None
    # The time of the last change of status catches a copy that keeps its modification time.
    return repr([(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats])


def read_adapter(path: Path, base: ModelDirectory) -> Adapter:
    """From the config and the header of the weights. Raises `ModelError` if it does not fit."""
    version = adapter_version(path)
    config = _read_config(path / ADAPTER_CONFIG)
    halves: dict[str, dict[str, StoredTensor]] = {}
    tables = set()
    for name, tensor in read_header(path / ADAPTER_WEIGHTS).items():
        if not (found := _TENSOR.fullmatch(name)):
            raise ModelError(
                f"{path} holds `{name[:200]}`, which is no low-rank weight (`modules_to_save`, a "
                f"trained `bias` or new tokens?); {MERGE}"
            )
        # PEFT saves an adapted embedding's frozen weights beside it, as `base_layer`.
        if half := found["half"] or found["table_half"]:
            halves.setdefault(found["layer"], {})[half] = tensor
        if found["table_half"]:
            tables.add(found["layer"])
    if not halves:
        raise ModelError(f"{path / ADAPTER_WEIGHTS} holds no weights; save the adapter again")
    layers, patterns = {}, _Patterns(path / ADAPTER_CONFIG)
    for module, pair in halves.items():
        target = _target(config, module)
        rank = patterns.first(config.rank_pattern, target, config.r)
        alpha = patterns.first(config.alpha_pattern, target, config.lora_alpha)
        scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        layers[layer_name(target)] = _low_rank(path, target, pair, rank, scale, module in tables)
    if base.kind == "embedder":
        layers.pop("pooler.dense", None)  # `all-linear` takes it in, but no embedding reads it.
    adapter = Adapter(path, version, layers)
    _check_fit(adapter, base)
    return adapter


def unapplied_adapter(directory: ModelDirectory) -> str | None:
    """A notice, if an adapter lies beside a model's own weights."""
    if not any(
        is_present(directory.path / name) for name in (ADAPTER_WEIGHTS, "adapter_model.bin")
    ):
        return None
    return (
        f"{directory.path} also holds a LoRA adapter, which this name does not apply; to use it, "
        "add a model with this one as its `base` and that folder as its `adapter`"
    )


def _why_unreadable(path: Path, error: OSError) -> str:
    if not is_present(path / ADAPTER_WEIGHTS) and is_present(pickle := path / "adapter_model.bin"):
        return (
            f"{pickle} is a pickle, which can run code and is never loaded; save the adapter "
            "again with `safe_serialization=True`"
        )
    return (
        f"cannot read {error.filename}: {error.strerror}; set `adapter` to a folder that PEFT's "
        "`save_pretrained` wrote"
    )


def _read_config(file: Path) -> _Config:
    if file.stat().st_size > MAX_CONFIG_BYTES:
        raise ModelError(f"{file} is over {MAX_CONFIG_BYTES >> 20} MiB; is it the right file?")
    values = {key: value for key, value in read_object(file).items() if value is not None}
    try:
        config = msgspec.convert(values, _Config, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(f"{file} is not a LoRA config that can be used: {error}") from None
    if config.peft_type != "LORA":
        raise ModelError(f"{file}: `peft_type` is {config.peft_type[:80]!r}, not LORA; {MERGE}")
    if config.init_lora_weights not in _KEEPS_THE_BASE:
        raise ModelError(
            f"{file}: `init_lora_weights` = {str(config.init_lora_weights)[:80]!r} changes the "
            f"base's weights; save it with `path_initial_model_for_weight_conversion`, or {MERGE}"
        )
    for key, value in values.items():
        # Whatever else PEFT offers, now or later, is off while it is null, false or empty.
        if value and key not in _Config.__struct_fields__ and not _HARMLESS.fullmatch(key):
            raise ModelError(f"{file} asks for `{key[:80]}`, which is not supported; {MERGE}")
    return config


def _target(config: _Config, saved: str) -> str:
    """What the patterns are matched with. Each further parameter of a module wraps the last."""
    module, *wrapped = saved.split(".base_layer")
    endings = tuple(f".{name}" for name in config.target_parameters)
    parameters = (f"{module}.{name}" for name in ("weight", *_STACKED))
    targets = [name for name in parameters if f".{name}".endswith(endings)]
    if not module.endswith(".experts"):
        targets = [name for name in targets if name.endswith(".weight")]
    return targets[-1 - len(wrapped)] if len(wrapped) < len(targets) else saved


def _low_rank(
    path: Path,
    module: str,
    halves: Mapping[str, StoredTensor],
    rank: int,
    scale: float,
    embeds: bool,
) -> LowRank:
    down, up = halves.get("A"), halves.get("B")
    is_stacked = down and down.shape and layer_name(module).rpartition(".experts.")[2] in _STACKED
    count = max(1, down.shape[0] // rank) if down and is_stacked else 1
    if not (down and up and down.shape[:-1] == up.shape[1:] == (rank * count,)):
        raise ModelError(
            f"in {path}, `{module[:200]}` needs two matrices, lora_A and lora_B, of the rank "
            f"{rank} that {ADAPTER_CONFIG} gives it; use the config that belongs to these weights"
        )
    if not {down.dtype, up.dtype} <= {"F64", "F32", "F16", "BF16"}:
        raise ModelError(f"in {path}, `{module[:200]}` is not floating-point; save it as float32")
    return LowRank(down, up, scale, embeds, count)


class _Patterns:
    """As PEFT matches: a key is a regular expression for the end of a module's name."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._deadline = time.thread_time() + PATTERN_SECONDS
        # EVA writes a key for each module: more than the library's own cache holds.
        self._compiled = functools.cache(lambda key: regex.compile(rf"(.*\.)?({key})$"))

    def first(self, values: Mapping[str, T], module: str, default: T) -> T:
        for key, value in values.items():
            try:
                if (seconds := self._deadline - time.thread_time()) <= 0:
                    raise TimeoutError("the patterns together timed out")
                # Unlike `re`, it lets go of the GIL and can give up.
                if self._compiled(key).match(module, concurrent=True, timeout=seconds):
                    return value
            except (regex.error, TimeoutError, RecursionError) as error:
                raise ModelError(
                    f"{self._file}: the pattern {key[:80]!r} cannot be used ({error}); write the "
                    "module's name in its place, and keep only the patterns that are needed"
                ) from None
        return default


def _check_fit(adapter: Adapter, base: ModelDirectory) -> None:
    shapes = {layer_name(name): tensor.shape for name, tensor in base.tensors.items()}
    if tied := next(filter(_TOKEN_TABLE.fullmatch, shapes), None):
        shapes.setdefault("lm_head", shapes[tied])
    shapes |= dict(_other_layout_of_experts(shapes))
    for name, layer in adapter.layers.items():
        if name not in shapes:
            raise adapter.misfit(name[:200], "which its base does not have")
        if layer.embeds and not _TOKEN_TABLE.fullmatch(name):
            raise ModelError(f"{adapter.path} adapts `{name}`, a table but not of tokens; {MERGE}")
        if not layer.embeds and _TOKEN_TABLE.fullmatch(name):
            raise adapter.misfit(name, "as a matrix, and its base has a table of tokens there")
        # Embeddings, and the layers of GPT-2, are stored as [inputs, outputs].
        transposed = layer.embeds or (name.startswith("h.") and ".c_" in name)
        expected = (layer.count,) * (len(shapes[name]) > 2) + layer.shape[
            :: -1 if transposed else 1
        ]
        if shapes[name] != expected:
            problem = f"as a matrix of {list(expected)}, and its base has {list(shapes[name])}"
            raise adapter.misfit(name, problem)


def _other_layout_of_experts(shapes: Mapping[str, Shape]) -> Iterator[tuple[str, Shape]]:
    """transformers 4 had a module for each expert, and 5 stacks them. Either may adapt either."""
    for name, shape in shapes.items():
        if name.endswith(".experts.down_proj") and len(shape) == 3:
            for number in range(min(shape[0], MAX_EXPERTS)):
                at = f"{name.removesuffix('down_proj')}{number}"
                yield f"{at}.down_proj", shape[1:]
                yield from ((f"{at}.{half}_proj", shape[:0:-1]) for half in ("gate", "up"))
        elif name.endswith(".experts.0.down_proj") and len(shape) == 2:
            at = name.removesuffix(".0.down_proj")
            count = next(n for n in itertools.count() if f"{at}.{n}.down_proj" not in shapes)
            yield f"{at}.down_proj", (count, *shape)
            yield f"{at}.gate_up_proj", (count, 2 * shape[1], shape[0])
