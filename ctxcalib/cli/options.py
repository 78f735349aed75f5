"""The click options for the fields of `ctxcalib.settings`, which declares each of them once."""

from collections.abc import Callable
from typing import Any

import click
import msgspec.inspect

_SCALAR_TYPES = {msgspec.inspect.IntType: int, msgspec.inspect.FloatType: float, msgspec.inspect.StrType: str}


class SettingOption(click.Option):
    """Its value is None unless it is given, so that a default never overrides a config's value."""


class _LazyChoice(click.ParamType):
    """A `click.Choice` whose values are listed on use, because registrations may follow this module's import."""

    name = "choice"

    def __init__(self, list_choices: Callable[[], list[str]]) -> None:
        self._list_choices = list_choices

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str | None:
        return click.Choice(self._list_choices()).get_metavar(param, ctx)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return click.Choice(self._list_choices()).convert(value, param, ctx)


def add_setting_options(settings_type: type[msgspec.Struct]) -> Callable[[click.Command], click.Command]:
    """Return a decorator that adds an option to a command for each field of `settings_type` that has a description."""

    def decorate(command: click.Command) -> click.Command:
        struct_info: Any = msgspec.inspect.type_info(settings_type)
        for field in struct_info.fields:
            annotation = field.type.types[0] if isinstance(field.type, msgspec.inspect.UnionType) else field.type
            if isinstance(annotation, msgspec.inspect.Metadata):
                command.params.append(_build_option(field, annotation))
        return command

    return decorate


def _build_option(field: msgspec.inspect.Field, annotation: msgspec.inspect.Metadata) -> SettingOption:
    name = field.name.replace("_", "-")
    description = (annotation.extra_json_schema or {})["description"]
    arguments: dict[str, Any] = {
        "default": None,
        "help": description if field.default is None else f"{description} (default: {field.default})",
    }
    if isinstance(annotation.type, msgspec.inspect.BoolType):
        return SettingOption([f"--{name}/--no-{name}"], **arguments)
    if isinstance(annotation.type, msgspec.inspect.LiteralType):
        arguments["type"] = click.Choice(annotation.type.values)
    elif annotation.extra:
        arguments["type"] = _LazyChoice(annotation.extra["list_choices"])
    else:
        arguments["type"] = _SCALAR_TYPES[type(annotation.type)]
        arguments["metavar"] = name.split("-")[-1].upper()
    return SettingOption([f"--{name}"], **arguments)
