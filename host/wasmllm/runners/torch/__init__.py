"""The transformers runner: every architecture, dtype and device, and the native one's reference."""

import torch

from wasmllm.errors import ModelError
from wasmllm.models.generator import GeneratorModel
from wasmllm.runners.choice import TorchChoice
from wasmllm.runners.protocol import EncoderRunner, Runner
from wasmllm.runners.torch.checkpoint import load_network, one_line
from wasmllm.runners.torch.encoder import TorchEncoder
from wasmllm.runners.torch.network import Network
from wasmllm.runners.torch.paged import PagedRunner
from wasmllm.runners.torch.recurrent import RecurrentRunner
from wasmllm.runners.torch.sequence_to_sequence import EncoderDecoderNetwork
from wasmllm.runners.torch.vision import VISION_TYPES, ImageReader, VisionNetwork
from wasmllm.store.directory import ModelDirectory
from wasmllm.text.tokenizer import Tokenizer


def load_generator(
    directory: ModelDirectory, tokenizer: Tokenizer, choice: TorchChoice, threads: int
) -> GeneratorModel:
    torch.set_num_threads(threads)
    module = load_network(directory, choice)
    reader = None
    if directory.model_type in VISION_TYPES:
        reader = ImageReader(directory, module.config)
        network: Network = VisionNetwork(module, reader)
    else:
        network = (EncoderDecoderNetwork if module.config.is_encoder_decoder else Network)(module)
    runner: Runner
    try:
        probe = network.probe()
        if probe.only_attention:
            runner = PagedRunner(network, probe, torch.float16 if choice.kv_cache_dtype else None)
        else:
            runner = RecurrentRunner(network, probe)
    except Exception as error:  # Whatever the architecture's own code raises.
        raise ModelError(
            f"{directory.path} does not run as {choice} ({one_line(error)}); check its "
            "config.json, or try another `dtype` or `device`"
        ) from None
    return GeneratorModel(
        directory,
        tokenizer,
        runner,
        str(choice),
        probe.vocabulary_size,
        kv_memory=_free_memory(module.device),
        image_reader=reader,
    )


def load_encoder(directory: ModelDirectory, choice: TorchChoice, threads: int) -> EncoderRunner:
    torch.set_num_threads(threads)
    return TorchEncoder(load_network(directory, choice), scores=directory.kind == "reranker")


def _free_memory(device: torch.device) -> int | None:
    """None where the device shares the machine's memory, or does not tell."""
    backend = torch.get_device_module(device)
    return int(backend.mem_get_info(device)[0]) if hasattr(backend, "mem_get_info") else None
