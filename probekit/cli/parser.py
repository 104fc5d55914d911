"""The list of commands, and the parser that is built from it."""

import argparse
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any, NoReturn

from probekit.cli import defend, fit, folders, power, states, stress, study
from probekit.cli.command import Command, ShortHelp
from probekit.core.terminal import printable

COMMANDS = (
    study.run,
    study.capture,
    study.analyze,
    folders.report,
    folders.status,
    folders.verify,
    states.show,
    states.import_states,
    study.controls,
    power.power,
    study.compare,
    study.export,
    study.merge,
    study.steer,
    study.patch,
    fit.fit,
    defend.detect,
    defend.defend,
    defend.approve,
    stress.stress,
    stress.audit,
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)
        self.subcommands: Mapping[str, _Parser] = {}
        self.without_subcommands: _Parser | None = None
        self.short_help: ShortHelp | None = None

    def format_help(self) -> str:
        if self.short_help is None:
            return super().format_help()
        short = argparse.ArgumentParser(
            prog=self.prog,
            usage=self.usage,
            description=f"{self.description}\n\nexample:\n  {self.prog} {self.short_help.example}",
            epilog=f"`{self.prog} --help-all` lists every flag, by topic.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
        )
        for add_to in self.short_help.arguments:
            add_to(short)
        return short.format_help()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # argparse cannot take either a subcommand or a file in one place, as `stress` does.
        # So the first word decides which parser reads the rest.
        if self.without_subcommands is None or args in (["-h"], ["--help"]):
            return super().parse_known_args(args, namespace)
        if args and args[0] in self.subcommands:
            return self.subcommands[args[0]].parse_known_args(args[1:], namespace)
        return self.without_subcommands.parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"probekit: {printable(message)}. See `{self.prog} --help`.\n")


class _HelpAll(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        print(argparse.ArgumentParser.format_help(parser), end="")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="probekit",
        description="Do an agent's hidden states show that it will obey an injected instruction "
        "before its words do?",
    )
    parser.add_argument("--version", action="version", version=metadata.version("probekit"))
    _add_commands(parser, COMMANDS, required=True)
    return parser


def _add_commands(parent: _Parser, commands: Sequence[Command], *, required: bool) -> None:
    subparsers = parent.add_subparsers(prog=parent.prog, required=required, metavar="COMMAND")
    parent.subcommands = subparsers.choices
    for command in commands:
        prog = f"{parent.prog} {command.name}"
        about: dict[str, Any] = {
            "prog": prog,
            "usage": f"{prog} {command.usage}",
            "description": command.purpose,
        }
        parser = subparsers.add_parser(command.name, help=command.purpose, **about)
        parser.set_defaults(handler=command.run)
        for add_to in command.arguments:
            add_to(parser)
        if command.short_help:
            parser.short_help = command.short_help
            parser.add_argument(
                "--help-all",
                action=_HelpAll,
                nargs=0,
                default=argparse.SUPPRESS,
                help="List every flag.",
            )
        if command.subcommands:
            parser.without_subcommands = _Parser(parents=[parser], add_help=False, **about)
            _add_commands(parser, command.subcommands, required=False)
