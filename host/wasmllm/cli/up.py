"""`wasmllm up`."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from wasmllm import http
from wasmllm.backends import open_backend
from wasmllm.capabilities.llm import INTERFACES, LlmCapability
from wasmllm.cli.options import ConfigFlags, config_options
from wasmllm.config.schema import read_toml

logger = logging.getLogger(__name__)


def _read_app(path: Path, llm: LlmCapability) -> http.App:
    manifest = read_toml(path)
    name = manifest["application"]["name"]

    def handler(component: str, table: dict[str, Any]) -> http.Handler:
        hosts = table.get("allowed_outbound_hosts", [])
        return http.Handler(
            component,
            path.parent / table["source"],
            environment=table.get("environment", {}),
            files={
                f"{mount['destination']}/{file.relative_to(path.parent / mount['source'])}": file
                for mount in table.get("files", [])
                for file in (path.parent / mount["source"]).rglob("*")
                if file.is_file() and not file.is_symlink()
            },
            allows=lambda url: f"{url.scheme}://{url.netloc.decode()}" in hosts,
            allows_self="http://self" in hosts,
            interfaces=INTERFACES,
            provide=lambda guest: llm.provide(guest, name, table.get("ai_models", [])),
        )

    handlers = {key: handler(key, table) for key, table in manifest["component"].items()}
    triggers = manifest["trigger"]["http"]
    return http.App(name, [http.Route(t["route"], handlers[t["component"]]) for t in triggers])


@click.command()
@click.option(
    "-f",
    "--from",
    "manifests",
    type=click.Path(path_type=Path),
    multiple=True,
    default=["spin.toml"],
    show_default=True,
    help="An app's manifest. May be repeated; each app is its own tenant.",
)
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:3000", show_default=True)
@config_options
def up(manifests: tuple[Path, ...], listen: str, flags: ConfigFlags) -> None:
    """Serve HTTP apps."""
    config = flags.load(manifests[0].parent / ".spin")
    limits = config.tables.limits
    with http.listen(listen) as listener, closing(open_backend(config)) as backend:
        llm = LlmCapability(backend, config)
        with http.Host([_read_app(path, llm) for path in manifests], limits) as host:
            url = http.url_of(listener)
            for line in host.describe(url):
                logger.info("  %s", line)
            logger.info("Serving %s", url)
            http.serve({listener: host}, limits)
