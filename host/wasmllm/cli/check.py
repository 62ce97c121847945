"""`wasmllm check`."""

from contextlib import ExitStack
from pathlib import Path

import click

from wasmllm import http
from wasmllm.apps.deployment import Deployment, Settings
from wasmllm.apps.host import load
from wasmllm.apps.variables import read_flags
from wasmllm.cli.app_options import load_config, load_manifests, manifests_option, variables_option
from wasmllm.cli.granted_models import describe_models, summary
from wasmllm.cli.options import ConfigFlags, config_options
from wasmllm.cron import describe_jobs
from wasmllm.errors import ModelError
from wasmllm.models import inventory
from wasmllm.sandbox import Sandbox


@click.command()
@manifests_option
@variables_option
@config_options
def check(paths: tuple[Path, ...], variables: tuple[str, ...], flags: ConfigFlags) -> None:
    """Check apps' manifests, config, imports and models, without serving them."""
    manifests = load_manifests(paths)
    config = load_config(flags, paths, manifests)
    deployment = Deployment(manifests, config, Settings(read_flags(variables)))
    router = http.Router(manifests)
    with Sandbox() as sandbox, ExitStack() as stack:
        unserved = {
            f"{app.name}/{name}": loaded.program.unserved
            for app in deployment.apps
            for name, loaded in load(sandbox, app, config.tables.limits, stack).items()
        }
    for line in router.describe("http://localhost:3000"):
        click.echo(f"route {line}")
    for line in describe_jobs(deployment.apps):
        click.echo(f"job {line}")
    for component, interfaces in unserved.items():
        _report_unserved(component, interfaces)
    models = inventory.confirm(config, describe_models(config, deployment.models))
    for model in models:
        if not model.problem:
            click.echo(f"model {summary(model)}")
    if problems := [summary(model) for model in models if model.problem]:
        raise ModelError("\n".join(problems))
    click.echo("ok")


def _report_unserved(component: str, interfaces: list[str]) -> None:
    """Toolchains import all that a world has, whether or not the app calls it."""
    names = {"wasi:sockets" if "wasi:sockets/" in x else x.partition("@")[0] for x in interfaces}
    if names:
        click.echo(f"imports of {component} that fail if called: {', '.join(sorted(names))}")
