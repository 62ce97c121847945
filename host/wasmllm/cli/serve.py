"""`wasmllm serve`."""

import ipaddress
import logging

import click

from wasmllm.cli.options import ConfigFlags, admin_option, config_options
from wasmllm.errors import ConfigError

log = logging.getLogger(__name__)


@click.command()
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:8000", show_default=True)
@click.option(
    "--allow-anonymous",
    is_flag=True,
    help="Listen beyond loopback, or to any origin, although there are no API keys.",
)
@click.option(
    "--cors-origin",
    metavar="ORIGIN",
    multiple=True,
    help="Let web pages of this origin call the server; * is any. May be repeated.",
)
@admin_option
@config_options
def serve(
    listen: str,
    allow_anonymous: bool,
    cors_origin: tuple[str, ...],
    admin_listen: str | None,
    flags: ConfigFlags,
) -> None:
    """Serve the models themselves, by OpenAI's API and Spin's remote protocol."""
    from wasmllm import api, listening, telemetry

    config, origins = flags.load(), api.Origins(cors_origin)
    keys = api.Keys(config, origins)
    is_open = origins.allows_any or not _is_loopback(listen)
    if is_open and not (keys.are_required or allow_anonymous):
        who = "any web page" if origins.allows_any else f"anyone who can reach {listen}"
        raise ConfigError(
            f"{who} could use the models; give a tenant `api_keys` or `api_keys_env` in the "
            "runtime config, or pass --allow-anonymous"
        )
    with (
        listening.listen(listen) as listener,
        telemetry.open_service(config, admin_listen) as service,
    ):
        server = origins.around(api.ModelServer(service, keys, config.tables.limits))
        log.info("Models: %s", ", ".join(service.backend.models()) or "none listed")
        log.info("Serving %s", listening.url_of(listener))
        listening.serve({listener: server, **service.admin_site}, config.tables.limits)


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in ("", "localhost")
