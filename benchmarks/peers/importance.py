"""An importance matrix for llama.cpp's quantiser: the mean square of each weight's input."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

CHUNK = 512


def measure_importance(source: Path, tokens: Sequence[int]) -> dict[str, NDArray[np.float32]]:
    """By the names of a GGUF file's tensors. As in `llama-imatrix`, the output layer has none."""
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(source, dtype=torch.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    means: dict[str, Any] = {}

    def add(name: str, module: object, inputs: tuple[torch.Tensor]) -> None:
        means[name] = means.get(name, 0) + inputs[0][0].square().sum(dim=0).numpy() / len(tokens)

    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(
                functools.partial(add, f"{names.get_name(name)}.weight")
            )
    with torch.inference_mode():
        for start in range(0, len(tokens), CHUNK):
            model(torch.tensor([tokens[start : start + CHUNK]]), use_cache=False)
    return means
