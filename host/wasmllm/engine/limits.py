"""A model's limits: those configured, and the rest derived from the model and the machine."""

from dataclasses import dataclass

from wasmllm.config.models import ModelSettings
from wasmllm.engine.pages import pages_for
from wasmllm.errors import ModelError
from wasmllm.machine import usable_memory
from wasmllm.models.generator import GeneratorModel
from wasmllm.runners.protocol import PAGE_SIZE

DEFAULT_BATCH_SIZE = 32
CPU_PREFILL_TOKENS = 256
ACCELERATOR_PREFILL_TOKENS = 4096
_MIB = 1 << 20
_USUAL_KV_BYTES = 1 << 30


@dataclass(frozen=True)
class GeneratorLimits:
    max_input_tokens: int
    max_total_tokens: int
    max_batch_size: int
    max_batch_prefill_tokens: int
    kv_pages: int


def resolve_limits(
    settings: ModelSettings, model: GeneratorModel, draft: GeneratorModel | None = None
) -> GeneratorLimits:
    """Raises `ModelError` for a setting that this model or its KV budget cannot honour."""
    total = settings.max_total_tokens or model.context_length
    if total > model.context_length:
        raise ModelError(
            f"`max_total_tokens` is {total}, but the model's context holds {model.context_length}; "
            "lower it"
        )
    page_bytes = max(1, model.runner.page_bytes) + (draft.runner.page_bytes if draft else 0)
    pages = _kv_budget(settings, model, pages_for(total) * page_bytes) // page_bytes
    needed = settings.max_total_tokens or (settings.max_input_tokens or 1) + 1
    if pages < pages_for(needed):
        raise ModelError(
            f"the KV cache holds {pages * PAGE_SIZE} tokens, and one request may need {needed}; "
            f"set `kv_cache_mib` to at least {-(-pages_for(needed) * page_bytes // _MIB)}"
        )
    total = min(total, pages * PAGE_SIZE)
    prompt = settings.max_input_tokens or total - 1
    if prompt >= total:
        raise ModelError(
            f"`max_input_tokens` is {prompt}, but the model's context holds {total} with the "
            "answer; lower it"
        )
    prefill = CPU_PREFILL_TOKENS if model.runner.free_memory is None else ACCELERATOR_PREFILL_TOKENS
    return GeneratorLimits(
        max_input_tokens=prompt,
        max_total_tokens=total,
        max_batch_size=settings.max_batch_size or DEFAULT_BATCH_SIZE,
        max_batch_prefill_tokens=settings.max_batch_prefill_tokens or prefill,
        kv_pages=min(pages, pages_for(total) * settings.request_places),
    )


def _kv_budget(settings: ModelSettings, model: GeneratorModel, full_context_bytes: int) -> int:
    if settings.kv_cache_mib is not None:
        return settings.kv_cache_mib * _MIB
    if model.runner.free_memory is not None:
        return model.runner.free_memory // 2
    return min(usable_memory() // 4, max(_USUAL_KV_BYTES, full_context_bytes))
