"""The `kvstore` command."""

import logging
import sys

import typer

from kvstore.commands import run_command
from kvstore_client.cli import bench, demo, drain, replay, status
from kvstore_client.cli.errors import CommandError
from kvstore_client.cli.output import printable
from kvstore_client.cli.signals import unwind_on_signals

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in demo.demo, status.status, drain.drain, bench.bench, replay.replay:
    app.command()(command)


@app.callback(invoke_without_command=True)
def overview(context: typer.Context) -> None:
    """Look at, try out and measure a KV-cache store. Start with `kvstore demo`."""
    if not context.invoked_subcommand:
        typer.echo(context.get_help())


def main() -> None:
    unwind_on_signals()
    logging.disable(logging.WARNING)  # the reports count what the client would warn of
    try:
        run_command(app, "kvstore")
    except CommandError as error:
        sys.exit(f"kvstore: {printable(str(error))}")
