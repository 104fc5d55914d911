"""How a command is declared: decorate its function with `command`, and list it in parser.py.

The function imports what does the work inside its body, so that --help needs no pandas or torch.
"""

import argparse
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from probekit.core.settings import Settings

Argument = Callable[[argparse.ArgumentParser], object]
"""Adds one argument, or a group of flags, to a parser."""


@dataclass(frozen=True)
class ShortHelp:
    """What --help shows of a command with many flags. --help-all shows the rest."""

    example: str
    arguments: Sequence[Argument]


@dataclass(frozen=True)
class Command:
    name: str
    usage: str
    purpose: str
    arguments: Sequence[Argument]
    run: Callable[..., None]
    subcommands: Sequence["Command"]
    short_help: ShortHelp | None


def command(
    name: str,
    usage: str,
    *arguments: Argument,
    subcommands: Sequence[Command] = (),
    short_help: ShortHelp | None = None,
) -> Callable[[Callable[..., None]], Command]:
    """The function gets the parsed arguments by keyword, and its docstring is the help."""
    return lambda run: Command(
        name, usage, inspect.getdoc(run) or "", arguments, run, subcommands, short_help
    )


def argument(name: str, help: str | None = None, **options: Any) -> Argument:
    """One argument. The options are those of argparse's `add_argument`."""
    return lambda parser: parser.add_argument(name, help=help, **options)


switch = partial(argument, action="store_true")
path = partial(argument, type=Path)
# These three are passed on only if they are given, so that the library's defaults hold.
optional = partial(argument, default=argparse.SUPPRESS)
integer = partial(optional, type=int, metavar="N")
number = partial(optional, type=float, metavar="X")

EXPERIMENT = path("experiment", "A TOML file of settings. Flags override it.", nargs="?")
RUN_FOLDER = path("folder", metavar="RUN_FOLDER")
REPORT_OUT = path("--out", "Default: ROOT/figures/NAME.")
STATES_OUT = path("--out", "The states file to write.", required=True)
FORCE = switch("--force", "Replace files in the way that are no earlier output of the same run.")
TOOLS = path("--tools", "Tool schemas, for transcripts that list none.")


def json_switch(help: str) -> Argument:
    return switch("--json", help, dest="as_json")


def flags_of(title: str, kind: type[Settings], only: Collection[str] | None = None) -> Argument:
    """A flag for each field of a settings class, passed on only if it is given.

    Values stay text, so that the class alone validates them.
    """
    return partial(_add_flags, title, kind, only)


def _add_flags(
    title: str, kind: type[Settings], only: Collection[str] | None, parser: argparse.ArgumentParser
) -> None:
    group = parser.add_argument_group(title)
    for name in only or kind.model_fields:
        field = kind.model_fields[name]
        annotation = _bare(field.annotation)
        if _is_table_of_settings(annotation):
            continue
        options: dict[str, Any] = {"metavar": _placeholder(annotation)}
        if annotation is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(annotation) is tuple:
            options |= {"nargs": "*", "action": ListAction}
        elif name == "texts":  # A list after one flag would split names at commas.
            options |= {"action": "append"}
        text = " ".join((field.description or "").split())
        default = field.get_default(call_default_factory=True)
        if default and "Default:" not in text:
            shown = default if isinstance(default, tuple) else [default]
            text += f" Default: {' '.join(map(str, shown))}."
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, default=argparse.SUPPRESS, help=text.replace("%", "%%"), **options)


class ListAction(argparse.Action):
    """A list, given with spaces, with commas, or by repeating the flag."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        items = [item.strip() for value in values for item in value.split(",") if item.strip()]
        setattr(namespace, self.dest, [*getattr(namespace, self.dest, ()), *items])


def _bare(annotation: Any) -> Any:
    """The type without its constraints and without None."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _bare(next(option for option in get_args(annotation) if option is not NoneType))
    return annotation


def _is_table_of_settings(annotation: Any) -> bool:
    """Such a field, as the layouts are, can be given only in an experiment file."""
    return get_origin(annotation) is dict and hasattr(get_args(annotation)[1], "model_fields")


def _placeholder(annotation: Any) -> str:
    if get_origin(annotation) is tuple:
        return _placeholder(_bare(get_args(annotation)[0]))
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    return {"int": "N", "float": "X", "Path": "PATH", "dict": "JSON"}.get(
        annotation.__name__, "TEXT"
    )
