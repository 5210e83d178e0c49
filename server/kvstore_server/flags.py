"""Makes a command's flags from the node's settings, so that each is declared only there."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_origin

from typer import Option

from kvstore_server.settings import Settings, flag_name

Config = Annotated[
    Path | None,
    Option(metavar="FILE", envvar="KVSTORE_CONFIG", help="TOML file with any of the node's flags."),
]


def with_flags(names: list[str]) -> Callable[[Any], Any]:
    """Gives a Typer command a flag for each of these settings, in place of its `**flags`.

    A flag that is not given arrives as None.
    """

    def decorate(command: Any) -> Any:
        *own, _ = signature(command).parameters.values()
        parameters = [*map(_parameter, names), *own]
        command.__signature__ = Signature(parameters)  # which is what Typer reads
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameter(name: str) -> Parameter:
    """A flag's value stays text, so that Settings checks it as it does a variable's."""
    setting = Settings.model_fields[name]
    kinds: dict[Any, Any] = {bool: bool, list: list[str]}
    kind = kinds.get(get_origin(setting.annotation) or setting.annotation, str)
    option = Option(
        flag_name(name), metavar=setting.title, help=setting.description, show_default=False
    )
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])
