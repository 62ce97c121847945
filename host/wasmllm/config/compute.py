"""The `[llm_compute]` table: where models run."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta

from wasmllm.config.schema import Count, Seconds, Table

ServerKind = Literal["standard", "vllm", "llama.cpp", "wasmllm", "ollama", "tgi"]
SamplingOption = Literal[
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "thinking",
    "thinking_budget",
]
_Share = Annotated[float, Meta(ge=0, le=1024)]


class LocalCompute(Table, tag_field="type", tag="spin"):
    models_dir: str | None = None
    memory_budget_mib: Count | None = None


class RemoteServer(Table):
    """Also the table `[models.<name>.remote]`."""

    url: str
    auth_token: str | None = None
    auth_token_env: str | None = None
    api_type: Literal["default", "open_ai"] = "default"
    server: ServerKind = "standard"
    """Whose additions to OpenAI's API may be used."""
    drop_options: tuple[SamplingOption, ...] = ()
    timeout_seconds: Seconds = 120.0
    max_retries: Annotated[int, Meta(ge=0, le=10)] = 2
    max_reply_mib: Count = 128

    def __post_init__(self) -> None:
        try:
            url = urlsplit(self.url)
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ValueError("`url` is not an address; write it as in http://127.0.0.1:8000")
        if "@" in url.netloc:
            raise ValueError("`url` holds a user name; give the secret as `auth_token`")
        if self.auth_token and self.auth_token_env:
            raise ValueError("`auth_token` and `auth_token_env` both give the token; keep one")
        if self.server != "standard" and self.api_type != "open_ai":
            raise ValueError('`server` applies to OpenAI\'s API; add `api_type = "open_ai"`')

    def __repr__(self) -> str:
        return f"<server at {self.address}>"

    @property
    def address(self) -> str:
        """The URL without its path and query, either of which may hold a secret."""
        url = urlsplit(self.url)
        return f"{url.scheme}://{url.netloc}"


class RemoteCompute(RemoteServer, tag_field="type", tag="remote_http"):
    pass


class Replicas(Table):
    """Also the table `[models.<name>.ray]`. The keys are Ray Serve's."""

    min_replicas: Annotated[int, Meta(ge=0, le=1 << 16)] = 1
    max_replicas: Annotated[int, Meta(ge=1, le=1 << 16)] | None = None
    target_ongoing_requests: Count = 16
    num_cpus: _Share = 1.0
    num_gpus: _Share = 0.0

    def __post_init__(self) -> None:
        if self.max_replicas is not None and self.max_replicas < self.min_replicas:
            raise ValueError("`max_replicas` is below `min_replicas`; raise it")


class RayCompute(Replicas, tag_field="type", tag="ray"):
    address: str | None = None
    models_dir: str | None = None


Compute = LocalCompute | RemoteCompute | RayCompute
