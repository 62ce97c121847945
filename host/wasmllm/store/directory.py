"""What a model directory holds, read from its files and never from its name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from wasmllm.errors import ModelError
from wasmllm.store.files import REFETCH, is_inside, is_present, read_json, read_object
from wasmllm.store.gguf.files import find_parts
from wasmllm.store.weights import INDEX, SINGLE, StoredTensor, find_weight_files, read_header

if TYPE_CHECKING:
    from wasmllm.store.gguf.model import GgufModel

Kind = Literal["generator", "embedder", "reranker"]
Head = Literal["next token", "labels", "none"]

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "context_length",
)
_CLASS_CONTEXTS = {
    **dict.fromkeys(("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta"), 512),
    **dict.fromkeys(("granite", "granitemoe", "llama"), 2048),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "smollm3"), 32768),
    **dict.fromkeys(("gemma3", "gemma3_text", "mistral", "mixtral"), 131072),
    **{"phi3": 4096, "modernbert": 8192},
}
"""What transformers assumes, for the types that are run without it."""
_TOKEN_TABLES = ("embed_tokens.weight", "word_embeddings.weight")
_GENERATOR_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "WithLMHeadModel")
_ENCODER_TYPES = frozenset(
    {"albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra"}
    | {"modernbert", "mpnet", "roberta", "xlm", "xlm-roberta"}
)

# Spin keeps its one embedding model as a tokenizer and weights, with the config in its own code.
_SPIN_ENCODER: dict[str, Any] = {
    "model_type": "bert",
    "architectures": ["BertModel"],
    "vocab_size": 30522,
    "hidden_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "intermediate_size": 1536,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}


@dataclass(frozen=True)
class ModelDirectory:
    path: Path
    config: dict[str, Any]
    weight_files: tuple[Path, ...]
    tensors: Mapping[str, StoredTensor]
    root: Path
    """Where sentence-transformers' files are; its oldest models keep `path` in a folder."""
    gguf: "GgufModel | None" = None
    """If so, `path` and `root` are its first file, and nothing that lies beside it counts."""
    assumed: Mapping[str, Any] = field(default_factory=dict)
    """What the model's class supplies where the config is silent, once transformers has said."""

    def settings(self, name: str) -> dict[str, Any]:
        """One of the directory's optional JSON files; empty if it has none."""
        return self.gguf.settings(name) if self.gguf else read_object(self.path / name)

    @property
    def model_type(self) -> str:
        return str(self.config["model_type"])

    @property
    def text_config(self) -> dict[str, Any]:
        """The config of the language model, which a vision model nests."""
        nested = self.config.get("text_config")
        return {**self.config, **nested} if isinstance(nested, dict) else self.config

    @property
    def kind(self) -> Kind:
        heads = [str(name) for name in self.config.get("architectures") or ()]
        if any(name.endswith("ForSequenceClassification") for name in heads):
            return "reranker"
        declared = read_object(self.root / "config_sentence_transformers.json").get("model_type")
        modules = {name for name, _ in read_modules(self.root)}
        if "LogitScore" in modules or (declared == "CrossEncoder" and "Pooling" in modules):
            return "reranker"
        if is_present(self.root / "modules.json") and declared != "CrossEncoder":
            return "embedder"
        if self.model_type in _ENCODER_TYPES and not self.config.get("is_decoder"):
            return "embedder"
        if not heads or any(name.endswith(_GENERATOR_HEADS) for name in heads):
            return "generator"
        return "embedder"

    @property
    def head(self) -> Head:
        """What follows the network's last hidden states."""
        if self.kind != "reranker":
            return "next token" if self.kind == "generator" else "none"
        modules = {name for name, _ in read_modules(self.root)}
        if "LogitScore" in modules:
            return "next token"
        return "none" if "Pooling" in modules else "labels"

    @property
    def vocabulary_size(self) -> int:
        tables = (tensor for name, tensor in self.tensors.items() if name.endswith(_TOKEN_TABLES))
        size = self.text_config.get("vocab_size") or next((t.shape[0] for t in tables), None)
        return whole_number(size, self.path / "config.json", "vocab_size")

    @property
    def context_length(self) -> int | None:
        """The most positions that the config allows, if it says."""
        config = {**self.assumed, **{k: v for k, v in self.text_config.items() if v is not None}}
        keys: tuple[str, ...] = _CONTEXT_KEYS
        rope = config.get("rope_parameters") or config.get("rope_scaling")
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("longrope", "su"):
            # Past this length the frequencies change, and all the KV so far would be wrong.
            config, keys = rope | config, ("original_max_position_embeddings", *keys)
        for key in keys:
            if (value := config.get(key)) is not None and value != -1:
                return whole_number(value, self.path / "config.json", key)
        return _CLASS_CONTEXTS.get(self.model_type)


def whole_number(value: object, file: Path, key: str) -> int:
    """A positive count from a JSON file, where some tools write 512 as 512.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ModelError(f"{file}: `{key}` must be a whole number above 0, not {value!r}")
    return value


def read_directory(path: Path) -> ModelDirectory:
    """Check that the config and the weights are there and whole, without loading them."""
    root, path, weight_files = find_files(path)
    if root == weight_files[0]:
        from wasmllm.store.gguf.model import GgufModel  # Other models do without its imports.

        gguf = GgufModel(weight_files)
        model = gguf.translation
        return ModelDirectory(path, model.config, weight_files, model.tensors, root, gguf)
    tensors = {name: tensor for file in weight_files for name, tensor in read_header(file).items()}
    return ModelDirectory(path, _read_config(path, tensors), weight_files, tensors, root)


def find_files(path: Path) -> tuple[Path, Path, tuple[Path, ...]]:
    """A model's `root`, `path` and weight files. Safetensors are preferred to GGUF."""
    try:
        root = _model_root(path)
        path = next((folder for name, folder in read_modules(root) if name == "Transformer"), root)
        plain = any(is_present(path / name) for name in (SINGLE, INDEX))
        if not plain and (parts := find_parts(path)):
            return parts[0], parts[0], parts
        return root, path, find_weight_files(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check the path") from None


def read_modules(root: Path) -> list[tuple[str, Path]]:
    """The class name and folder of each step in sentence-transformers' list, if there is one."""
    file = root / "modules.json"
    entries = read_json(file) if is_present(file) else []
    modules = []
    for entry in entries if isinstance(entries, list) else [None]:
        match entry:
            case {"type": str(name), "path": str(folder)} if is_inside(folder):
                own = name.startswith("sentence_transformers.")
                modules.append((name.rpartition(".")[2] if own else name, root / folder))
            case _:
                raise ModelError(
                    f"{file} must list modules, each with a `type` and a `path` inside the "
                    f"model's directory; {REFETCH}"
                )
    return modules


def _model_root(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise ModelError(
            f"there is no model directory at {path}; correct `path` in the runtime config, or "
            "fetch the model with `wasmllm models pull`"
        )
    main = path / "refs" / "main"
    if main.is_file() and (snapshot := path / "snapshots" / main.read_text().strip()).is_dir():
        return snapshot
    return path


def _read_config(path: Path, tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    file = path / "config.json"
    if not is_present(file):
        if _is_spin_encoder(tensors):
            return dict(_SPIN_ENCODER)
        raise ModelError(f"{path} has no config.json; {REFETCH}")
    config = read_object(file)
    if not isinstance(config.get("model_type"), str):
        raise ModelError(f"{file} names no `model_type`; use a model in the transformers format")
    if not isinstance(config.get("architectures") or [], list):
        raise ModelError(f"{file}: `architectures` must be a list of class names")
    return config


def _is_spin_encoder(tensors: Mapping[str, StoredTensor]) -> bool:
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    return (
        shapes.get("embeddings.word_embeddings.weight") == (30522, 384)
        and shapes.get("encoder.layer.5.output.dense.weight") == (384, 1536)
        and "encoder.layer.6.output.dense.weight" not in shapes
    )
