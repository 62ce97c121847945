"""A config and tensors, read so that nothing in them can be overlooked."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wasmllm.errors import ModelError
from wasmllm.kernels.interface import Activation, NumberFormat
from wasmllm.store.directory import ModelDirectory
from wasmllm.store.weights import StoredTensor

MAX_SIZE = 1 << 24
"""For any size in a config. The kernels index a row with 32 bits."""

# Keys that tell of training, tooling or generation, and leave a forward pass as it is.
_HARMLESS = re.compile(
    r"_.*|.*_token_ids?|.*(dropout|dropout_prob)|.*_version|unsloth.*|transformers\.js_config"
    r"|architectures|model_type|dtype|torch_dtype|initializer_range|use_cache|pretraining_tp"
    r"|gradient_checkpointing|id2label|label2id|num_labels|problem_type|finetuning_task"
    r"|output_(past|attentions|hidden_states)|return_dict|tokenizer_class|is_llama_config"
    r"|chunk_size_feed_forward|sbert_ce_default_activation_function|sentence_transformers"
    r"|directionality|pooler_(fc_size|num_attention_heads|num_fc_layers|size_per_head|type)"
    r"|max_length|max_sequence_length|do_sample|temperature|top_k|top_p|cache_implementation"
    r"|.*_pdrop|output_router_logits|router_(aux_loss_coef|jitter_noise)"
)
_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}


class Uncovered(ModelError):
    """The native runner does not know something in this model."""


class Misfit(Uncovered):
    """The weights are not those that the config describes."""


class Settings:
    """A JSON object that remembers which keys were read. A null counts as a missing key."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._read: set[str] = set()

    def assume(self, defaults: Mapping[str, Any]) -> None:
        """Values for the keys that are missing. A null stays, since it may mean "none"."""
        self._read |= defaults.keys() - self._values.keys()
        self._values = {**defaults, **self._values}

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def nested(self, key: str) -> "Settings":
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.unknown(key)
        return Settings(values)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self._values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= MAX_SIZE or value != int(value):
            raise self.unknown(key)
        return int(value)

    def optional_size(self, key: str) -> int:
        return 0 if self.get(key) is None else self.size(key)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.unknown(key)
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.unknown(key)
        return value

    def activation(self, key: str, default: str) -> Activation:
        activation = _ACTIVATIONS.get(str(self.get(key, default)))
        if activation is None:
            raise self.unknown(key)
        return activation

    def each(self, key: str, known: Sequence[object], usual: list[Any]) -> list[Any]:
        """One of the known values for each layer."""
        values = self.get(key, usual)
        if not isinstance(values, list) or len(values) != len(usual):
            raise self.unknown(key)
        if any(value not in known for value in values):
            raise self.unknown(key)
        return values

    def windows(self, window: int, usually_slides: Sequence[bool]) -> list[int]:
        """Each layer's window or 0, by `layer_types` if the config has them."""
        known = ("full_attention", "sliding_attention")[: 2 if window else 1]
        kinds = self.each("layer_types", known, [known[-slides] for slides in usually_slides])
        return [window if kind == "sliding_attention" else 0 for kind in kinds]

    def labels(self) -> int:
        names = self.get("id2label")
        return len(names) if names and isinstance(names, dict) else self.size("num_labels", 2)

    def expect(self, **values: object) -> None:
        """These keys may be missing, or have just these values."""
        for key, value in values.items():
            if self.get(key, value) != value:
                raise self.unknown(key)

    def unknown(self, key: str) -> Uncovered:
        value = repr(self._values.get(key))[:80]
        return Uncovered(f"the native runner does not know `{key}` = {value} in config.json")

    def check_all_read(self) -> None:
        for key, value in self._values.items():
            if key not in self._read and value is not None and not _HARMLESS.fullmatch(key):
                raise self.unknown(key)


class Checkpoint:
    def __init__(self, directory: ModelDirectory) -> None:
        self.config = Settings(directory.config)
        self.head, self.generates = directory.head, directory.kind == "generator"
        self._tensors = directory.tensors
        self._unread = set(directory.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def root(self, name: str, *prefixes: str) -> str:
        """The prefix under which the weights have this name, or else the first."""
        return next((prefix for prefix in prefixes if prefix + name in self), prefixes[0])

    def layer_count(self, key: str, default: int) -> int:
        """Bounded by the tensors, so that a wrong config costs nothing to refuse."""
        count = self.config.size(key, default)
        if count > len(self._tensors):
            raise self.config.unknown(key)
        return count

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise Misfit(f"the weights have no `{name}`")
        if tensor.shape != shape:
            raise Misfit(f"`{name}` has the shape {tensor.shape}, and the config says {shape}")
        if tensor.number_format not in NumberFormat.__members__:
            raise Uncovered(f"the native runner does not read the {tensor.dtype} of `{name}`")
        self._unread.discard(name)
        return tensor

    def linear(
        self, inputs: int, outputs: Iterable[tuple[str, int]], *, bias: bool
    ) -> tuple[list[StoredTensor], list[StoredTensor]]:
        """The weights and the biases of layers, by name and size, that read the same input."""
        weights, biases = [], []
        for name, size in outputs:
            weights.append(self.tensor(f"{name}.weight", size, inputs))
            if bias:
                biases.append(self.tensor(f"{name}.bias", size))
        return weights, biases

    def skip(self, pattern: str) -> None:
        """Tensors that transformers would not use either."""
        self._unread = {name for name in self._unread if not re.fullmatch(pattern, name)}

    def check_all_read(self) -> None:
        self.config.check_all_read()
        if self._unread:
            raise Uncovered(f"the native runner does not know the tensor `{min(self._unread)}`")


def split(tensor: StoredTensor, count: int) -> list[StoredTensor]:
    """Into equal runs of rows."""
    step = tensor.row_count // count
    return [tensor.rows(index * step, (index + 1) * step) for index in range(count)]
