"""The `aiocoll` command. Each subcommand has a file, and imports what is slow only when it runs."""

from typing import Annotated

import typer

import aiocoll
from aiocoll.cli import bench, info, inspect, run

__all__ = ["main"]

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # Boxes would wrap a message in the middle of the value that it quotes.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Everything after the script belongs to the script.
_app.command(context_settings={"allow_interspersed_args": False})(run.run)
_app.command()(info.info)
_app.command()(bench.bench)
_app.command()(inspect.inspect)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"aiocoll {aiocoll.__version__}")
        raise typer.Exit


@_app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Collectives that can be awaited, on NCCL and on shared memory."""


def main() -> None:
    _app(prog_name="aiocoll")
