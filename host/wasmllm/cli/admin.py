"""The option that `up` and `serve` share."""

import click

admin_option = click.option(
    "--admin-listen",
    metavar="HOST:PORT",
    help="Serve /metrics, /health, /ready and /status here, without asking for a key.",
)
