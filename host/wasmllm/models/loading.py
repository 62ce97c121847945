"""From a source to a model that is ready to run. Only the transformers runner imports torch."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from wasmllm.config.models import Precision
from wasmllm.errors import ModelError
from wasmllm.models.encoder import EncoderModel
from wasmllm.models.generator import GeneratorModel
from wasmllm.runners import native
from wasmllm.runners.choice import Choice, NativeChoice, choose
from wasmllm.store.adapter import unapplied_adapter
from wasmllm.store.catalog import ModelSource
from wasmllm.store.directory import ModelDirectory, read_directory
from wasmllm.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Model = GeneratorModel | EncoderModel


def load_model(source: ModelSource, precision: Precision, threads: int) -> Model:
    """Downloads a `hub` source that is not yet on this machine. Raises `ModelError`."""
    if source.hub is not None and source.awaits_download:
        from wasmllm.store.hub import pull

        logger.info("downloading %s", source.hub)
        pull(source.hub, source.directory)
    directory = read_directory(source.directory)
    if notice := unapplied_adapter(directory):
        logger.warning("%s", notice)
    choice = choose(directory, precision)
    tokenizer = Tokenizer(directory)
    if isinstance(choice, NativeChoice):
        if choice.kv_cache_dtype is None:
            encoder = native.load_encoder(directory, choice.quantize, threads)
            return EncoderModel(directory, tokenizer, encoder, str(choice))
        generator = native.load_generator(
            directory, choice.quantize, choice.kv_cache_dtype, threads
        )
        return GeneratorModel(directory, tokenizer, generator, str(choice))
    if choice.why_not_native:
        level = logging.WARNING if choice.lacks_kernels else logging.INFO
        logger.log(level, "%s runs through torch, more slowly: %s", source, choice.why_not_native)
    from wasmllm.runners import torch

    if directory.kind == "generator":
        runner, image_reader = torch.load_generator(directory, choice, threads)
        directory = replace(directory, assumed=torch.class_config(directory))
        return GeneratorModel(directory, tokenizer, runner, str(choice), image_reader)
    return EncoderModel(
        directory, tokenizer, torch.load_encoder(directory, choice, threads), str(choice)
    )


def fit_draft(model: Model, draft: Model) -> GeneratorModel:
    """The draft model, or a `ModelError` if it cannot guess for this model."""
    if not isinstance(model, GeneratorModel) or not isinstance(draft, GeneratorModel):
        raise ModelError("`draft` is for two models that generate text; remove it")
    if not (model.runner.batch_invariant and draft.runner.pages_hold_all_state):
        raise ModelError(
            f"a draft would change the answers of a model that runs as {model.description}, or "
            "is itself recurrent; remove `draft`, or run both models natively"
        )
    # Special tokens may differ: a family's sizes often do in those, and they are few.
    special = model.tokenizer.special_ids | draft.tokenizer.special_ids
    for token in range(min(model.tokenizer.size, draft.tokenizer.size)):
        spellings = model.tokenizer.token_bytes(token), draft.tokenizer.token_bytes(token)
        if token not in special and spellings[0] != spellings[1]:
            raise ModelError(
                f"the draft model has another vocabulary (token {token} is {spellings[1]!r}, not "
                f"{spellings[0]!r}); name a smaller model of the same family"
            )
    return draft


def rehearse(directory: ModelDirectory, choice: Choice) -> Model:
    """All of loading but the weights' values. Raises the `ModelError` that a worker would."""
    tokenizer = Tokenizer(directory)
    if not isinstance(choice, NativeChoice):
        from wasmllm.runners import torch

        torch.rehearse(directory, choice)
    runner: Any = _NoRunner(isinstance(choice, NativeChoice) or choice.device != "cpu")
    kind = GeneratorModel if directory.kind == "generator" else EncoderModel
    return kind(directory, tokenizer, runner, str(choice))


def without_runner(directory: ModelDirectory, tokenizer: Tokenizer, vocabulary_size: int) -> Model:
    """A model that can only read its input."""
    runner: Any = _NoRunner(batch_invariant=True, vocabulary_size=vocabulary_size)
    kind = GeneratorModel if directory.kind == "generator" else EncoderModel
    return kind(directory, tokenizer, runner, "")


@dataclass(frozen=True, slots=True)
class _NoRunner:
    batch_invariant: bool
    """On a GPU, only a real runner can tell that it is not."""
    pages_hold_all_state: bool = True
    vocabulary_size: int = 0
