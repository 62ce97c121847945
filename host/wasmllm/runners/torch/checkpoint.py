"""Building a transformers module from a directory, without running anything that it holds.

transformers is handed the config and the tensors, never the path: so no file can send it to a
pickle, an adapter or code on a hub, and both runners see the same reading of the files.
"""

import re
from typing import Any

import safetensors.torch
import torch
import transformers

from wasmllm.errors import ModelError
from wasmllm.runners.choice import TorchChoice
from wasmllm.store.directory import ModelDirectory
from wasmllm.store.files import REFETCH, SHOWN_ERROR_LENGTH, one_line

_CODE = re.compile(r"^_|_implementation|^auto_map$|^transformers_weights$")


def load_module(directory: ModelDirectory, choice: TorchChoice, *, hollow: bool = False) -> Any:
    """A hollow module has passed every check, but its weights have only their shapes."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = _usable_device(choice.device)
    if directory.model_type not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"{directory.path} is of the type {directory.model_type!r}, which transformers "
            f"{transformers.__version__} does not know, and a model's own code is never run; "
            "upgrade transformers, or use another model"
        )
    try:
        config_class = transformers.CONFIG_MAPPING[directory.model_type]
        config = config_class.from_dict(_sanitised(directory.config))
        dtype = getattr(torch, choice.dtype)
        module, report = _architecture(directory, config).from_pretrained(
            None,
            config=config,
            state_dict=_state(directory, dtype, hollow),
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        _check_complete(directory, module, report)
        return module if hollow else module.to(device).eval().requires_grad_(False)
    except ModelError:
        raise
    except torch.OutOfMemoryError:
        raise ModelError(
            f"{directory.path} does not fit on {device}; use a smaller `dtype` or model"
        ) from None
    except Exception as error:  # A bad config fails in each architecture's own way.
        keys = [f"`{key}` in " for key, value in directory.config.items() if (value,) == error.args]
        raise ModelError(
            f"cannot load {directory.path} ({one_line(error)}); check {keys[0] if keys else ''}its "
            f"config.json, or {REFETCH}"
        ) from None


def class_config(directory: ModelDirectory) -> dict[str, Any]:
    """The language model's config, with what config.json leaves to its class."""
    config_class = transformers.CONFIG_MAPPING[directory.model_type]
    return dict(config_class.from_dict(_sanitised(directory.config)).get_text_config().to_dict())


def _state(directory: ModelDirectory, dtype: torch.dtype, hollow: bool) -> dict[str, torch.Tensor]:
    tensors = directory.tensors.items()
    if hollow:
        return {name: torch.zeros((), dtype=dtype).expand(t.shape) for name, t in tensors}
    if directory.gguf:
        return {name: torch.from_numpy(tensor.read()).to(dtype) for name, tensor in tensors}
    files = map(safetensors.torch.load_file, directory.weight_files)
    return {name: tensor for state in files for name, tensor in state.items()}


def _usable_device(name: str) -> torch.device:
    try:
        torch.ones(1, device=name).item()
    except Exception as error:  # Each missing back end has its own exception.
        reason = str(error).partition("\n")[0][:SHOWN_ERROR_LENGTH]
        raise ModelError(
            f'torch cannot use `device = "{name}"` here ({reason}); use "auto", "cpu" or a '
            "device that this machine has"
        ) from None
    return torch.device(name)


def _sanitised(value: Any) -> Any:
    """A config without the keys that name code: `attn_implementation` may be a kernel to fetch."""
    match value:
        case {"__float__": str(special)}:  # How transformers writes infinity in JSON.
            return float(special)
        case dict():
            return {key: _sanitised(item) for key, item in value.items() if not _CODE.search(key)}
        case list():
            return list(map(_sanitised, value))
    return value


def _architecture(directory: ModelDirectory, config: Any) -> Any:
    if directory.head == "labels":
        mappings = [transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING]
    elif directory.head == "none":
        mappings = [transformers.MODEL_FOR_TEXT_ENCODING_MAPPING, transformers.MODEL_MAPPING]
    elif config.is_encoder_decoder:
        mappings = [transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING]
    else:
        mappings = [
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        ]
    for mapping in mappings:
        if type(config) in mapping:
            return mapping[type(config)]
    raise ModelError(
        f"{directory.path} is of the type {directory.model_type!r}, which is no {directory.kind} "
        "of text; use a language model, an embedding model or a cross-encoder"
    )


def _check_complete(directory: ModelDirectory, module: Any, report: dict[str, Any]) -> None:
    """transformers fills whatever is missing or misshapen with random numbers."""
    missing = sorted(report["missing_keys"])
    if directory.head == "none":
        missing = [name for name in missing if not name.startswith("pooler.")]
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ModelError(f"the weights in {directory.path} lack `{missing[0]}`{others}; {REFETCH}")
    for name in sorted(report["unexpected_keys"]):
        if _is_surplus_layer(name, module):
            raise ModelError(
                f"in {directory.path}, `{name}` has no place in the model that config.json "
                "describes; use the config that belongs to these weights"
            )
    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise ModelError(
            f"in {directory.path}, `{name}` has the shape {list(stored)}, and config.json calls "
            f"for {list(expected)}; use the config that belongs to these weights"
        )


def _is_surplus_layer(name: str, module: Any) -> bool:
    """Spare heads are common and harmless; a layer past the end of the model's stack is not."""
    if not (numbered := re.match(r"(.+?)\.(\d+)\.", name)):
        return False
    stack = dict(module.named_modules()).get(numbered[1])
    return isinstance(stack, torch.nn.ModuleList) and int(numbered[2]) >= len(stack)
