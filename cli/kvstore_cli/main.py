"""The `kvstore` command."""

import importlib
import logging
import os
import pkgutil
import sys

import typer

from kvstore import AccessError
from kvstore.commands import Version, new_app, run_command
from kvstore_cli import commands
from kvstore_cli.errors import CommandError
from kvstore_cli.output import printable
from kvstore_cli.signals import unwind_on_signals


def overview(context: typer.Context, version: Version = False) -> None:
    """Look at, try out and measure a KV-cache store. Start with `kvstore demo`."""
    if not context.invoked_subcommand:
        typer.echo(context.get_help())


def build_app(*wanted: str) -> typer.Typer:
    """Imports only the wanted command, so that it starts quickly. With none named, imports all."""
    app = new_app()
    app.callback(invoke_without_command=True)(overview)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in set(wanted) & set(names) or names:
        app.command()(getattr(importlib.import_module(f"{commands.__name__}.{name}"), name))
    return app


def main() -> None:
    unwind_on_signals()
    # The reports count what the client would warn of, and an error's message gives its cause. So
    # neither the client nor gRPC needs to log.
    logging.disable(logging.WARNING)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        run_command(build_app(*sys.argv[1:2]), "kvstore")
    except CommandError as error:
        sys.exit(f"kvstore: {printable(str(error))}")
    except AccessError as error:
        sys.exit(f"kvstore: {printable(str(error))}; set KVSTORE_TOKEN, or else KVSTORE_TOKEN_FILE")
