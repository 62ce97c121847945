"""Model directories as GGUF files, laid out as llama.cpp's converter lays them out.

Tensors get their names from the `gguf` package's own table, and not from ours.
"""

import copy
import functools
import json
import random
import re
from dataclasses import dataclass, field, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from tests.support.tiny_architectures import CLASSIFIERS, DENSE, EMBEDDERS, MIXTURES
from tests.support.tiny_models import RECIPES, built_once
from wasmllm.store.directory import read_directory

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "distilbert"), "bert"),
    **{name: name for name in ("qwen2", "qwen3", "phi3", "granite", "granitemoe", "smollm3")},
    **{"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3", "modernbert": "modern-bert"},
}
PAIRED = ("llama", "granite", "granitemoe", "smollm3")
HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
"""Where a block of each K type has its 16-bit floats."""
KEPT_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", *HALVES)

_PIECES = (
    *(" ", "  ", " " * 17, "\n", "\n\n", "\r\n", "\t", "\u200b", "Hello", "world", "the", "'s"),
    *("'LL", "I'm", "123", "4567890", "3.14", "½", "é", "e\u0301", "naïve", "日本語", "مرحبا"),
    *("Привет", "😀", "👩\u200d👧", "…", "!!!", "?", "-", "_", "$", "<", "/", "camelCase", "▁"),
    *("def f(x):", "aaaaaaa", "=====", "<|im_end|>", "<|endoftext|>", "[SEP]"),
)
_RANDOM = random.Random(0)
AWKWARD_TEXTS = ["".join(_RANDOM.choices(_PIECES, k=count % 8)) for count in range(400)]


@dataclass
class Contents:
    """What a file will hold. Change it, and then write it."""

    architecture: str
    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    def write(self, file, types=lambda name: "F32", **options):
        """`types` gives each matrix's. `options` are GGUFWriter's."""
        writer = gguf.GGUFWriter(file, self.architecture, **options)
        for key, value in self.metadata.items():
            key = key.format(arch=self.architecture)
            kind = gguf.GGUFValueType.get_type(value)
            if type(value) is int:
                kind = gguf.GGUFValueType.UINT32
            elif type(value) is bytes:
                kind = gguf.GGUFValueType.ARRAY
            writer.add_key_value(key, value, kind)
        for name, values in self.tensors.items():
            small = values.ndim == 1 or re.search("gate_inp|token_types|position_embd", name)
            kind = Type["F32" if small else types(name)]
            if values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
                kind = Type.F16
            writer.add_tensor(name, quantize(values, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file


def quantize(values, kind):
    """The package cannot make K or I types: those get random blocks, about as large as `values`."""
    if kind.name not in HALVES and not kind.name.startswith("IQ"):
        return gguf.quantize(np.ascontiguousarray(values), kind)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    generator = np.random.default_rng(int(abs(values.flat[0]) * 1e6))
    blocks = generator.integers(256, size=(values.size // size, block_bytes), dtype=np.uint8)
    floats = [blocks[:, at : at + 2].view(np.float16) for at in HALVES.get(kind.name, (0,))]
    middle = 2 ** (int(kind.name[1]) - 1) - 0.5 if len(floats) == 2 else 1
    for column, factor in zip(floats, (1, middle), strict=False):
        column[:] = factor * generator.uniform(0.5, 1, column.shape)
    scale = values.std() / gguf.dequantize(blocks, kind).std()
    for column in floats:
        column *= scale
    return blocks.reshape(*values.shape[:-1], -1)


def convert(path):
    import transformers

    directory, config = read_directory(path), transformers.AutoConfig.from_pretrained(path)
    both_ways = getattr(config, "use_bidirectional_attention", False)
    contents = Contents("gemma-embedding" if both_ways else ARCHITECTURES[config.model_type])
    _add_tensors(contents, directory, config)
    _add_settings(contents, directory, config)
    contents.metadata |= vocabulary(path, config.vocab_size)
    return contents


def vocabulary(path, size=0):
    tokenizer = json.loads((path / "tokenizer.json").read_bytes())
    settings = json.loads((path / "tokenizer_config.json").read_bytes())
    model, added = tokenizer["model"], {t["id"]: t for t in tokenizer["added_tokens"]}
    if model["type"] == "Unigram":
        tokens, scores = map(list, zip(*model["vocab"], strict=True))
    else:
        ids = model["vocab"] | {token["content"]: id for id, token in added.items()}
        tokens = sorted(ids, key=ids.get)
        scores = [-float(id) for id in range(len(tokens))]
    kinds = [TokenType.BYTE if re.fullmatch("<0x..>", t) else TokenType.NORMAL for t in tokens]
    for id, token in added.items():
        if kinds[id] == TokenType.NORMAL:
            kinds[id] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    roles = {"bos": "bos", "cls": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator"}
    values = {
        f"{key}_token_id": tokens.index(settings[f"{role}_token"])
        for role, key in (roles | {"pad": "padding"}).items()
        if isinstance(settings.get(f"{role}_token"), str)
    }
    if model["type"] == "WordPiece":
        values |= {"model": "bert", "normalizer.lowercase": tokenizer["normalizer"]["lowercase"]}
        marked = [t[2:] if t.startswith("##") else f"▁{t}" for t in tokens]
        tokens = [t if id in added else marked[id] for id, t in enumerate(tokens)]
    elif model["type"] == "Unigram":
        values |= {"model": "t5", "add_space_prefix": True, "scores": scores}
        values |= {"add_bos_token": True, "add_sep_token": True, "bos_token_id": 0}
        values["seperator_token_id"] = values["eos_token_id"]
    elif model.get("byte_fallback"):
        values |= {"model": "llama", "scores": scores}
    else:
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
        values |= {"model": "gpt2", "pre": "gpt-2", "merges": merges}
    spare = range(len(tokens), size)
    if "scores" in values:
        values["scores"] += [-1000.0] * len(spare)
    values["tokens"] = tokens + [f"[PAD{id}]" for id in spare]
    values["token_type"] = [*map(int, kinds), *[int(TokenType.UNUSED)] * len(spare)]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    if template := settings.get("chat_template"):
        metadata["tokenizer.chat_template"] = template
    return metadata


def _add_tensors(contents, directory, config):
    [kind] = (k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == contents.architecture)
    table = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    named = functools.partial(table.get_name, try_suffixes=(".weight", ".bias"))
    experts = {}
    for name, tensor in sorted(directory.tensors.items()):
        values, name = tensor.read(), re.sub(r"^(bert|roberta|distilbert)\.", "", name)
        if contents.architecture == "bert":
            if name.startswith(("pooler.", "cls.")):
                continue
            name = re.sub(r"^classifier\.(weight|bias)", r"classifier.out_proj.\1", name)
            if "roberta" in config.model_type and "position_embeddings" in name:
                values = values[config.pad_token_id + 1 :]
        elif contents.architecture == "modern-bert":
            name = name.removeprefix("model.").replace("classifier.", "classifier.out_proj.")
        elif not name.startswith(("model.", "lm_head.")):
            name = f"model.{name}"
        if contents.architecture in PAIRED and (part := re.search(r"\.([qk])_proj", name)):
            heads = config.num_attention_heads if part[1] == "q" else config.num_key_value_heads
            values = values.reshape(heads, 2, -1, values[0].size).swapaxes(1, 2)
            values = values.reshape(tensor.shape)
        if "gemma" in contents.architecture and name.endswith("norm.weight"):
            values = values + 1
        if number := re.search(r"(?<=experts)\.(\d+)", name):
            experts.setdefault(name.replace(f"experts{number[0]}", "experts"), {})[
                int(number[1])
            ] = values
        elif name.endswith("input_linear.weight"):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                contents.tensors[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = half
        else:
            contents.tensors[named(name)] = values
    for name, each in experts.items():
        contents.tensors[named(name)] = np.stack([each[number] for number in sorted(each)])


def _add_settings(contents, directory, config):
    def first(*keys):
        return next((getattr(config, key) for key in keys if getattr(config, key, None)), None)

    architecture, heads = contents.architecture, config.num_attention_heads
    head_size = first("head_dim") or config.hidden_size // heads
    positions = contents.tensors.get("position_embd.weight")
    values = {
        "context_length": config.max_position_embeddings if positions is None else len(positions),
        "embedding_length": config.hidden_size,
        "feed_forward_length": first("intermediate_size", "hidden_dim"),
        "block_count": config.num_hidden_layers,
        "attention.head_count": heads,
        "attention.head_count_kv": first("num_key_value_heads"),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": first("rms_norm_eps"),
        "expert_count": first("num_local_experts", "num_experts"),
        "expert_used_count": first("num_experts_per_tok"),
        "expert_feed_forward_length": first("moe_intermediate_size"),
        "embedding_scale": first("embedding_multiplier"),
        "residual_scale": first("residual_multiplier"),
        "attention.scale": first("attention_multiplier"),
        "logit_scale": first("logits_scaling"),
    }
    values = {k: float(v) if v and k.endswith("scale") else v for k, v in values.items()}
    if architecture in ("phi3", "gemma3", "modern-bert"):
        values["attention.sliding_window"] = first("local_attention", "sliding_window") or 0
    if architecture == "gemma-embedding":  # transformers' config holds half of it.
        values["attention.sliding_window"] = directory.config["sliding_window"]
    if "bert" in architecture:
        values["attention.causal"] = False
        values["attention.layer_norm_epsilon"] = first("layer_norm_eps", "norm_eps") or 1e-12
        contents.metadata["tokenizer.ggml.token_type_count"] = first("type_vocab_size") or 1
    if directory.kind == "embedder":
        values["pooling_type"] = int(gguf.PoolingType.MEAN)
    rope = getattr(config, "rope_parameters", None) or {}
    if "sliding_attention" in rope:
        values["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
        values["attention.sliding_window_pattern"] = config.layer_types.index(
            "full_attention", architecture == "modern-bert"
        ) + ("gemma" in architecture)
        rope = rope["full_attention"]
    if rope:
        values |= _rope(contents, config, rope, head_size)
    contents.metadata |= {f"{{arch}}.{k}": v for k, v in values.items() if v is not None}


def _rope(contents, config, rope, head_size):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind, size = rope["rope_type"], int(head_size * rope.get("partial_rotary_factor", 1))
    values = {"freq_base": float(rope["rope_theta"]), "dimension_count": size}
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        scaled = ROPE_INIT_FUNCTIONS[kind](config)[0].numpy()
        contents.tensors["rope_freqs.weight"] = (plain / scaled).astype(np.float32)
    elif kind == "longrope":
        for part in ("short", "long"):
            contents.tensors[f"rope_factors_{part}.weight"] = np.float32(rope[f"{part}_factor"])
        values["scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
    elif kind != "default":
        values |= {"scaling.type": kind, "scaling.factor": float(rope["factor"])}
    if kind in ("yarn", "longrope"):
        values["scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return {f"rope.{key}": value for key, value in values.items()}


def _variant(recipe, **config):
    return replace(recipe, config=recipe.config | config)


_WHOLE_BLOCKS = {"intermediate_size": 96}
_NAMES = "llama llama-tied llama-biases llama-head-dim llama-wide-vocabulary llama-rope-linear"
_NAMES += " llama-rope-llama3 llama-rope-yarn mistral mixtral qwen2 qwen3"
GENERATORS = {
    **{name: RECIPES[name] for name in _NAMES.split()},
    **{
        name: _variant(DENSE[name], **_WHOLE_BLOCKS) for name in ("smollm3", "granite", "phi4-mini")
    },
    "phi3": _variant(DENSE["phi3"], **_WHOLE_BLOCKS, sliding_window=None),
    "gemma3": _variant(
        DENSE["gemma3-v4"], **_WHOLE_BLOCKS, query_pre_attn_scalar=48, attention_bias=False
    ),
    "granitemoe": _variant(MIXTURES["granitemoe"], **_WHOLE_BLOCKS),
    "qwen3-moe": _variant(MIXTURES["qwen3-moe"], moe_intermediate_size=64),
}
# llama.cpp's shortest context is 256, and it takes the long factors if that is past the original.
GENERATORS["phi4-mini"] = replace(
    GENERATORS["phi4-mini"],
    rewrite=DENSE["phi4-mini"].rewrite | {"original_max_position_embeddings": 256},
)
ENCODERS = {
    "bert": RECIPES["bert"],
    "qwen3-encoder": RECIPES["qwen3-encoder"],
    "xlm-roberta": RECIPES["xlm-roberta"],
    "embeddinggemma": _variant(
        EMBEDDERS["gemma3-bidirectional"], **_WHOLE_BLOCKS, query_pre_attn_scalar=48
    ),
    "distilbert": _variant(EMBEDDERS["distilbert"], hidden_dim=96),
    "modernbert": _variant(EMBEDDERS["modernbert"], **_WHOLE_BLOCKS, num_hidden_layers=4),
}
RERANKERS = {
    "xlm-roberta-reranker": RECIPES["xlm-roberta-reranker"],
    "modernbert-reranker": _variant(
        CLASSIFIERS["modernbert-mean-reranker"],
        **_WHOLE_BLOCKS,
        num_hidden_layers=4,
        classifier_bias=False,
    ),
}
WIDE = _variant(RECIPES["llama-tied"], hidden_size=256, intermediate_size=512, vocab_size=523)
"""Its rows are whole blocks of the K types."""


def original(name):
    """The directory that `converted(name)` comes from."""
    return built_once((GENERATORS | ENCODERS | RERANKERS | {"wide": WIDE})[name])


def converted(name="llama"):
    return copy.deepcopy(_converted(name))


@functools.cache
def _converted(name):
    return convert(original(name))
