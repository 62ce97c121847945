"""What follows an encoder's last layer, as the model's sentence-transformers files describe it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wasmllm.errors import ModelError
from wasmllm.store.directory import ModelDirectory, read_modules, whole_number
from wasmllm.store.files import REFETCH, is_present, read_object
from wasmllm.store.weights import find_weight_files, read_header

Array = NDArray[np.float32]
Stage = Callable[[Array], Array]

_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""The older files have a flag for each mode; the vectors are joined in this order."""


def _sigmoid(values: Array) -> Array:
    return np.exp(-np.logaddexp(np.float32(0), -values))


def _gelu(values: Array) -> Array:
    erf = np.vectorize(math.erf, otypes=[np.float32])
    return np.asarray(values * (1 + erf(values / math.sqrt(2))) / 2)


_ACTIVATIONS: dict[str, Stage] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "ReLU": lambda values: np.maximum(values, 0),
    "GELU": _gelu,
    "SiLU": lambda values: values * _sigmoid(values),
}


@dataclass(frozen=True, slots=True)
class Pooling:
    """From one text's hidden states to its vector. Each text is finished on its own."""

    modes: Sequence[str] = ("mean",)
    include_prompt: bool = True
    stages: Sequence[Stage] = ()

    def __call__(self, states: Array, prompt_tokens: int) -> Array:
        skipped = 0 if self.include_prompt else min(prompt_tokens, len(states) - 1)
        vector = np.concatenate([_pool(mode, states[skipped:], skipped) for mode in self.modes])
        for stage in self.stages:
            vector = stage(vector)
        return vector


def read_pooling(directory: ModelDirectory) -> Pooling:
    """Without any such files, sentence-transformers takes the mean, and so do we."""
    if directory.gguf:
        model = directory.gguf.translation
        projections = [
            functools.partial(_affine, each.weight.read(), each.bias.read() if each.bias else None)
            for each in model.projections
        ]
        # llama.cpp's server normalises too.
        return Pooling([str(model.pooling)], stages=[*projections, _normalize])
    if not is_present(directory.path / "config.json"):
        return Pooling(stages=[_normalize])  # As Spin does, whose layout this is.
    modules = read_modules(directory.root)
    if not modules:
        return Pooling()
    listing = directory.root / "modules.json"
    if [name for name, _ in modules[:2]] != ["Transformer", "Pooling"]:
        names = ", ".join(name for name, _ in modules)
        raise ModelError(f"{listing} lists {names}; use a model with Transformer, then Pooling")
    stages = [_read_stage(name, path) for name, path in modules[2:] if name != "Dropout"]
    file = directory.root / "config_sentence_transformers.json"
    if (width := read_object(file).get("truncate_dim")) is not None:
        kept = whole_number(width, file, "truncate_dim")
        stages.append(lambda vector: vector[:kept])
    file = modules[1][1] / "config.json"
    config = _required(file)
    return Pooling(_read_modes(config, file), _flag(config, "include_prompt", True, file), stages)


def read_scoring(directory: ModelDirectory) -> Stage:
    """From what a cross-encoder's network gives for one pair, to its score."""
    config = directory.config
    score: Stage = _ACTIVATIONS["Identity"]
    if directory.head == "none":
        score, labels = _read_pooled_score(directory)
    elif directory.gguf and directory.gguf.answers_yes_or_no:
        score, labels = lambda logits: logits[:1] - logits[1:], 1
    elif directory.head == "next token":
        score, labels = _read_logit_score(directory), 1
    else:
        labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    if labels != 1:
        raise ModelError(
            f"{directory.path} classifies into {labels} labels, and a reranker gives one score; "
            "use a cross-encoder such as cross-encoder/ms-marco-MiniLM-L6-v2"
        )
    nested = config.get("sentence_transformers")
    name = (
        read_object(directory.root / "config_sentence_transformers.json").get("activation_fn")
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    activation = _activation(name or "Sigmoid", directory.path)
    return lambda result: activation(score(result))


def _read_pooled_score(directory: ModelDirectory) -> tuple[Stage, int]:
    """With the number of labels of the Dense module that must end it."""
    pooling, (name, path) = read_pooling(directory), read_modules(directory.root)[-1]
    if name != "Dense":
        raise ModelError(
            f"{directory.root / 'modules.json'} ends in {name}, which gives no score; use a "
            "cross-encoder whose Pooling leads to a Dense module"
        )
    file = path / "config.json"
    labels = whole_number(_required(file).get("out_features"), file, "out_features")
    return functools.partial(pooling, prompt_tokens=0), labels


def _read_logit_score(directory: ModelDirectory) -> Stage:
    """The logit of a token such as "yes", less that of one such as "no" if it names one."""
    modules = read_modules(directory.root)
    if (names := [name for name, _ in modules]) != ["Transformer", "LogitScore"]:
        raise ModelError(
            f"{directory.root / 'modules.json'} lists {', '.join(names)}; use a model with "
            "Transformer, then LogitScore"
        )
    file = modules[1][1] / "config.json"
    config = _required(file)

    def token(key: str) -> list[int]:
        id = config.get(key)
        if type(id) is not int or not 0 <= id < directory.vocabulary_size:
            raise ModelError(f"{file}: `{key}` must be the id of one of its tokens, not {id!r}")
        return [id]

    true = token("true_token_id")
    false = [] if config.get("false_token_id") is None else token("false_token_id")
    return lambda logits: np.asarray(logits[true] - logits[false].sum())


def _pool(mode: str, states: Array, first_position: int) -> Array:
    match mode:
        case "cls":
            pooled = states[0]
        case "lasttoken":
            pooled = states[-1]
        case "max":
            pooled = states.max(axis=0)
        case "weightedmean":
            weights = np.arange(len(states), dtype=np.float32) + (first_position + 1)
            pooled = (states * weights[:, None]).sum(axis=0) / weights.sum()
        case _:
            count = len(states) if mode == "mean" else math.sqrt(len(states))
            pooled = states.sum(axis=0) / count
    return np.asarray(pooled)


def _read_modes(config: dict[str, Any], file: Path) -> list[str]:
    flagged = [mode for mode, flag in _MODE_FLAGS.items() if _flag(config, flag, False, file)]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = list(map(str, named)) if isinstance(named, list) else [str(named)]
    if unknown := [mode for mode in modes if mode not in _MODE_FLAGS]:
        raise ModelError(f"{file}: unknown pooling {unknown[0]!r}; use {', '.join(_MODE_FLAGS)}")
    return modes


def _read_stage(name: str, path: Path) -> Stage:
    if name == "Normalize":
        return _normalize
    if name not in ("Dense", "LayerNorm"):
        raise ModelError(
            f"{path} is a {name} module; use a model that has only Dense, LayerNorm and Normalize "
            "after its pooling"
        )
    file = path / "config.json"
    config = _required(file)
    stored = read_header(find_weight_files(path)[0])

    def tensor(key: str) -> Array:
        if key not in stored:
            raise ModelError(f"the weights in {path} lack `{key}`; {REFETCH}")
        return stored[key].read()

    if name == "LayerNorm":
        return functools.partial(_layer_norm, tensor("norm.weight"), tensor("norm.bias"))
    weight = tensor("linear.weight")
    bias = tensor("linear.bias") if _flag(config, "bias", True, file) else np.float32(0)
    activation = _activation(config.get("activation_function", "Tanh"), file)
    if not _flag(config, "use_residual", False, file):
        return lambda vector: activation(_project(weight, vector) + bias)
    square = weight.shape[0] == weight.shape[1]
    bypass = np.eye(len(weight), dtype=np.float32) if square else tensor("residual.weight")
    return lambda vector: activation(_project(weight, vector) + bias) + _project(bypass, vector)


def _project(weight: Array, vector: Array) -> Array:
    """Not through BLAS, whose threads would fight the runner's, and whose sums vary with them."""
    return np.asarray(np.einsum("oi,i->o", weight, vector))


def _affine(weight: Array, bias: Array | None, vector: Array) -> Array:
    return _project(weight, vector) + (0 if bias is None else bias)


def _layer_norm(weight: Array, bias: Array, vector: Array) -> Array:
    return np.asarray((vector - vector.mean()) / np.sqrt(vector.var() + 1e-5) * weight + bias)


def _normalize(vector: Array) -> Array:
    return vector / max(math.sqrt(np.square(vector).sum()), 1e-12)


def _activation(name: object, file: Path) -> Stage:
    """The files name a torch class. It is looked up here, and never imported."""
    if stage := _ACTIVATIONS.get(str(name).rpartition(".")[2]):
        return stage
    raise ModelError(f"{file}: unknown activation {name!r}; use {', '.join(_ACTIVATIONS)}")


def _required(file: Path) -> dict[str, Any]:
    if not is_present(file):
        raise ModelError(f"{file} is missing, though modules.json lists its folder; {REFETCH}")
    return read_object(file)


def _flag(config: dict[str, Any], key: str, default: bool, file: Path) -> bool:
    value = default if config.get(key) is None else config[key]
    if value not in (True, False):
        raise ModelError(f"{file}: `{key}` must be true or false, not {value!r}")
    return bool(value)
