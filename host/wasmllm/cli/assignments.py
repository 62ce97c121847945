"""Flags of the form NAME=VALUE."""

import click


def assignments(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    split = [pair.partition("=") for pair in pairs]
    if not all(name and equals for name, equals, _ in split):
        raise click.BadParameter("write it as NAME=VALUE")
    return {name: value for name, _, value in split}
