"""`wasmllm up`."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import click

from wasmllm import cron, http, listening
from wasmllm.apps import seeding
from wasmllm.apps.host import App, Host
from wasmllm.cli.app_options import manifests_option, variables_option
from wasmllm.cli.app_source import AppSource, Version
from wasmllm.cli.granted_models import describe_models, summary
from wasmllm.cli.hangups import Hangups
from wasmllm.cli.options import ConfigFlags, admin_option, assignments, config_options
from wasmllm.cli.progress import pull_with_progress
from wasmllm.cli.versions import Versions
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.errors import ModelError
from wasmllm.store.catalog import ModelSource
from wasmllm.telemetry import open_service

logger = logging.getLogger(__name__)


@click.command()
@manifests_option
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:3000", show_default=True)
@click.option("--build", is_flag=True, help="First run the components' build commands.")
@click.option("--watch", is_flag=True, help="Build first, then rebuild and reload on each edit.")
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
@click.option(
    "--max-instance-reuse-count",
    "reuse_count",
    metavar="N",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    help="Let an instance answer up to N requests, one after another, and keep its memory.",
)
@admin_option
@config_options
def up(
    paths: tuple[Path, ...],
    listen: str,
    build: bool,
    watch: bool,
    variables: tuple[str, ...],
    environment: dict[str, str],
    entries: dict[str, str],
    scripts: tuple[str, ...],
    reuse_count: int,
    admin_listen: str | None,
    flags: ConfigFlags,
) -> None:
    """Serve apps. They share the models, each as a tenant with its own state.

    SIGHUP reads the manifests, components and variables again, and drops no request.
    """
    hangups = Hangups()
    source = AppSource(paths, flags, variables, environment, watch=watch)
    first, limits = source.read(build=build), source.config.tables.limits
    with ExitStack() as stack:
        listener = stack.enter_context(listening.listen(listen))
        _fetch_models(source.config, first.deployment.models)
        service = stack.enter_context(open_service(source.config, admin_listen, granted_names=True))
        host = Host(limits, service.backend, service.ledgers, service.observe_guest, reuse_count)
        stack.callback(host.close)
        requests, metrics = http.Trigger(limits, service.observe_request), service.admin.metrics
        origin = partial(requests.origin, listening.own_authority(listener))
        jobs = cron.Trigger(requests.admission, origin, metrics.count_run)

        def switch(version: Version, apps: Sequence[App]) -> None:
            requests.route(version.router, apps)
            jobs.schedule(apps)

        versions = stack.enter_context(closing(Versions(host, switch, metrics.count_reload)))
        apps = versions.open(first)
        seeding.set_keys(apps, entries)
        seeding.run_scripts(apps, scripts)
        switch(first, apps)
        url = listening.url_of(listener)
        _announce(first, url, source.config)
        logger.info("Serving %s", url)
        del first, apps  # Or they would outlast every reload.

        def read_again() -> Version:
            version = source.read()
            _fetch_models(source.config, version.deployment.models)
            _announce(version, url, source.config)
            return version

        def follow(_: listening.Start) -> listening.Work:
            return versions.follow(read_again, hangups, source.watch)

        listening.serve(
            {listener: requests, **service.admin_site},
            limits,
            [follow, jobs.run],
            host.processor.note_arrival,
        )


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


def _announce(version: Version, url: str, config: RuntimeConfig) -> None:
    models = describe_models(config, version.deployment.models)
    for model in models:
        if model.problem:  # The app's other routes may do without it.
            logger.warning("%s", summary(model))
    usable = [summary(model) for model in models if not model.problem]
    routes, jobs = [*version.router.describe(url)], [*cron.describe_jobs(version.deployment.apps)]
    for heading, lines in (("Models:", usable), ("Routes:", routes), ("Jobs:", jobs)):
        for line in [heading, *(f"  {line}" for line in lines)] if lines else ():
            logger.info("%s", line)
