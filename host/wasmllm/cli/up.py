"""`wasmllm up`."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import click

from wasmllm import http, listening
from wasmllm.apps import seeding
from wasmllm.apps.build_commands import build_app
from wasmllm.apps.deployment import Deployment, Settings
from wasmllm.apps.host import Host
from wasmllm.apps.variables import read_flags
from wasmllm.cli.app_options import load_config, load_manifests, manifests_option, variables_option
from wasmllm.cli.granted_models import describe_models, summary
from wasmllm.cli.options import ConfigFlags, admin_option, assignments, config_options
from wasmllm.cli.progress import pull_with_progress
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.errors import ModelError
from wasmllm.store.catalog import ModelSource
from wasmllm.telemetry import open_service

logger = logging.getLogger(__name__)


@click.command()
@manifests_option
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:3000", show_default=True)
@click.option("--build", is_flag=True, help="First run the components' build commands.")
@variables_option
@click.option(
    "-e",
    "--env",
    "environment",
    metavar="NAME=VALUE",
    multiple=True,
    callback=assignments,
    help="Give every component an environment variable. May be repeated.",
)
@click.option(
    "--key-value",
    "entries",
    metavar="KEY=VALUE",
    multiple=True,
    callback=assignments,
    help="First set a key of the default store. May be repeated.",
)
@click.option(
    "--sqlite",
    "scripts",
    metavar="SQL|@FILE[:LABEL]",
    multiple=True,
    help="First run SQL, by default on the default database. May be repeated.",
)
@admin_option
@config_options
def up(
    paths: tuple[Path, ...],
    listen: str,
    build: bool,
    variables: tuple[str, ...],
    environment: dict[str, str],
    entries: dict[str, str],
    scripts: tuple[str, ...],
    admin_listen: str | None,
    flags: ConfigFlags,
) -> None:
    """Serve HTTP apps. They share the models, each as a tenant with its own state."""
    manifests = load_manifests(paths)
    config = load_config(flags, manifests)
    settings, limits = Settings(read_flags(variables), environment), config.tables.limits
    for manifest in manifests if build else ():
        build_app(manifest)
    deployment = Deployment(manifests, config, settings)
    router = http.Router(manifests)
    with listening.listen(listen) as listener:
        _fetch_models(config, deployment.models)
        with (
            open_service(config, admin_listen, granted_names=True) as service,
            closing(Host(limits, service.backend, service.ledgers, service.observe_guest)) as host,
            host.open(deployment) as apps,
        ):
            seeding.set_keys(apps, entries)
            seeding.run_scripts(apps, scripts)
            trigger = http.Trigger(limits, service.observe_request)
            trigger.route(router, apps)
            _announce(router, listening.url_of(listener), config, deployment.models)
            listening.serve({listener: trigger, **service.admin_site}, limits)


def _fetch_models(config: RuntimeConfig, names: Sequence[str]) -> None:
    """Now and in sight, or the first request would spend its time on a download."""
    for name in dict.fromkeys(config.model(name).base or name for name in names):
        [model] = describe_models(config, [name])
        if model.state == "not-downloaded":
            logger.info("Downloading %s for %s (only once)", model.source, name)
            try:
                pull_with_progress(model.source, ModelSource(hub=model.source).directory)
            except ModelError as error:
                logger.warning("%s: %s", name, error)


def _announce(router: http.Router, url: str, config: RuntimeConfig, names: Sequence[str]) -> None:
    models = describe_models(config, names)
    for model in models:
        if model.problem:  # The app's other routes may do without it.
            logger.warning("%s", summary(model))
    usable = [summary(model) for model in models if not model.problem]
    for heading, lines in (("Models:", usable), ("Routes:", [*router.describe(url)])):
        for line in [heading, *(f"  {line}" for line in lines)] if lines else ():
            logger.info("%s", line)
    logger.info("Serving %s", url)
