"""The architectures that the native runner knows. Each differs from Llama or BERT in a few ways."""

from wasmllm.runners.native.architectures.bert import Bert
from wasmllm.runners.native.architectures.distilbert import DistilBert
from wasmllm.runners.native.architectures.gemma3 import Gemma3, Gemma3WithVision
from wasmllm.runners.native.architectures.granite import Granite, GraniteMoe
from wasmllm.runners.native.architectures.llama import Llama
from wasmllm.runners.native.architectures.mistral import Mistral, Mixtral
from wasmllm.runners.native.architectures.modernbert import ModernBert
from wasmllm.runners.native.architectures.phi3 import Phi3
from wasmllm.runners.native.architectures.qwen import Qwen2, Qwen3, Qwen3Moe
from wasmllm.runners.native.architectures.roberta import MPNet, Roberta
from wasmllm.runners.native.architectures.smollm3 import SmolLM3
from wasmllm.runners.native.checkpoint import Checkpoint, Uncovered
from wasmllm.runners.native.graph import Value
from wasmllm.store.directory import ModelDirectory

_DECODERS: dict[str, type[Llama]] = {
    "gemma3": Gemma3WithVision,
    "gemma3_text": Gemma3,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLM3,
}
_ENCODERS: dict[str, type[Bert | ModernBert]] = {
    "bert": Bert,
    "camembert": Roberta,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "mpnet": MPNet,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}


def describe(directory: ModelDirectory, bits: int) -> Value:
    """The model's result. Raises `Uncovered` if it would leave out any setting or tensor."""
    checkpoint, name = Checkpoint(directory), directory.model_type
    if name in _DECODERS:
        result = _DECODERS[name](checkpoint, bits).describe()
    elif name in _ENCODERS and checkpoint.head != "next token":
        result = _ENCODERS[name](checkpoint, bits).describe()
    else:
        raise Uncovered(f"there is no native {directory.kind} of type `{name}`")
    checkpoint.check_all_read()
    return result
