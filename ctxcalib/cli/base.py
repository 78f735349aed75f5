"""The click command classes: the accepted argument syntax, and what a command's function receives."""

import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from ctxcalib.cli.options import SettingOption

_OUTPUT_PARAMETERS = ("output", "json", "report", "save_detections")
_OVERRIDE = re.compile(r"[A-Za-z_][\w.]*=.*|[A-Z_]+(\.[A-Z_0-9]+)*")
_NEGATIVE_NUMBER = re.compile(r"-\.?\d.*")


class Command(click.Command):
    """Passes repeated values as lists, and only the settings that were given, as the dict `options`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click would read -o=FILE as the file "=FILE".
        remaining = super().parse_args(ctx, [re.sub(r"^-o=", "--output=", argument) for argument in args])
        ctx.params = {name: list(value) if isinstance(value, tuple) else value for name, value in ctx.params.items()}
        names = [str(parameter.name) for parameter in self.params if isinstance(parameter, SettingOption)]
        if names:
            ctx.params["options"] = {name: value for name in names if (value := ctx.params.pop(name)) is not None}
        return remaining

    def invoke(self, ctx: click.Context) -> Any:
        from ctxcalib.io.atomic_write import find_descriptor

        # Status lines must not follow data that is written to stdout.
        output_paths = filter(None, map(ctx.params.get, _OUTPUT_PARAMETERS))
        with redirect_stdout(sys.stderr if 1 in map(find_descriptor, output_paths) else sys.stdout):
            return super().invoke(ctx)


class FrameworkCommand(Command):
    """Also accepts config overrides in the syntax of Detectron2's and MMDetection's own scripts."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        normalized: list[str] = []
        for argument in args:
            previous = normalized[-1] if normalized else "--"
            if previous == "--with-context" and _OVERRIDE.fullmatch(argument) and not Path(argument).exists():
                # A bare --with-context must not consume the override as its model path.
                normalized += ["", argument]
            elif _NEGATIVE_NUMBER.fullmatch(argument) and not previous.startswith("-"):
                # click would read the value of `KEY -1` as an option.
                normalized[-1] += f"={argument}"
            elif argument != "--cfg-options":
                normalized.append(argument)
        return super().parse_args(ctx, normalized)
