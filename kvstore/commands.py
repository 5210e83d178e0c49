"""What the `kvstore` and `kvstore-server` commands have in common."""

import os
import re
import sys
from importlib.metadata import version
from typing import Annotated

import typer


def new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("llm-kvstore"))
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
]


def run_command(app: typer.Typer, name: str) -> None:
    """Runs a command, with one line instead of a usage page for a mistake in its flags."""
    # By default gRPC prints a line for each failed TLS handshake, on top of our own message.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        sys.exit(app(prog_name=name, standalone_mode=False))
    except typer.TyperException as error:
        message = re.sub("^Invalid value: |Value error, ", "", error.format_message())
        context = getattr(error, "ctx", None)
        command = context.command_path if context else name
        print(f"{name}: {' '.join(message.split())} (see {command} --help)", file=sys.stderr)
        sys.exit(2)


def printable(text: str) -> str:
    """Escapes control characters, so that text from outside cannot send codes to the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
