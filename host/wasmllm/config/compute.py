"""The `[llm_compute]` table: where models run."""

from wasmllm.config.schema import Count, Table


class LocalCompute(Table, tag_field="type", tag="spin"):
    models_dir: str | None = None
    memory_budget_mib: Count | None = None


Compute = LocalCompute
