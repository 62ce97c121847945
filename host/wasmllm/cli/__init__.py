"""The `wasmllm` command."""

import importlib
import os
import sys

import click

from wasmllm.errors import WasmllmError

INTERRUPTED = 130
COMMANDS = ("new", "build", "up", "run", "check", "models", "serve", "status")
"""Each is the function of that name in the module of that name."""


class _LazyGroup(click.Group):
    """Imports only the command that runs, so that `run` does not pay for the HTTP stack."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="wasmllm")
def wasmllm() -> None:
    """LLM inference and embeddings for sandboxed WebAssembly components."""


def main() -> None:
    # This process does no linear algebra; BLAS would start a spinning thread for each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        sys.exit(wasmllm.main(prog_name="wasmllm", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except WasmllmError as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(1)
    except click.Abort:
        sys.exit(INTERRUPTED)
