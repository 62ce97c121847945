"""The transformers runner: every architecture, dtype and device, and the native one's reference."""

import torch

from wasmllm.errors import ModelError
from wasmllm.runners.choice import TorchChoice
from wasmllm.runners.protocol import EncoderRunner, Runner
from wasmllm.runners.torch.checkpoint import class_config, load_module
from wasmllm.runners.torch.decoder import Decoder
from wasmllm.runners.torch.encoder import TorchEncoder
from wasmllm.runners.torch.fused import cuda_runner
from wasmllm.runners.torch.paged import PagedRunner
from wasmllm.runners.torch.recurrent import RecurrentRunner
from wasmllm.runners.torch.sequence_to_sequence import EncoderDecoder
from wasmllm.runners.torch.vision import VISION_TYPES, ImageReader, VisionDecoder
from wasmllm.store.directory import ModelDirectory
from wasmllm.store.files import one_line

__all__ = ["class_config", "load_encoder", "load_generator", "rehearse"]


def load_generator(
    directory: ModelDirectory, choice: TorchChoice, threads: int
) -> tuple[Runner, ImageReader | None]:
    torch.set_num_threads(threads)
    module = load_module(directory, choice)
    reader = ImageReader(directory, module.config) if directory.model_type in VISION_TYPES else None
    kind = EncoderDecoder if module.config.is_encoder_decoder else Decoder
    try:
        decoder = VisionDecoder(module, reader) if reader else kind(module)
        if not decoder.only_attention:
            return RecurrentRunner(decoder), reader
        paged = cuda_runner if decoder.device.type == "cuda" else PagedRunner
        return paged(decoder, torch.float16 if choice.kv_cache_dtype else None), reader
    except Exception as error:  # Whatever the architecture's own code raises.
        raise ModelError(
            f"{directory.path} does not run as {choice} ({one_line(error)}); check its "
            "config.json, or try another `dtype` or `device`"
        ) from None


def load_encoder(directory: ModelDirectory, choice: TorchChoice, threads: int) -> EncoderRunner:
    torch.set_num_threads(threads)
    return TorchEncoder(load_module(directory, choice), directory.head)


def rehearse(directory: ModelDirectory, choice: TorchChoice) -> None:
    module = load_module(directory, choice, hollow=True)
    if directory.kind == "generator" and directory.model_type in VISION_TYPES:
        ImageReader(directory, module.config)
