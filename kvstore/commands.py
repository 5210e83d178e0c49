"""What the two commands have in common."""

import os
import sys

import typer


def run_command(app: typer.Typer, name: str) -> None:
    """Runs a command, with one line instead of a usage page for a mistake in its flags."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it prints each failed TLS handshake
    try:
        sys.exit(app(prog_name=name, standalone_mode=False))
    except typer.TyperException as error:
        message = " ".join(error.format_message().split())
        print(f"{name}: {message} (see {name} --help)", file=sys.stderr)
        sys.exit(2)
