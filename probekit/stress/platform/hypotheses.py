"""Findings read from a server's source. Each is a hypothesis until a trace bears on it."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from probekit.core.errors import InputError
from probekit.core.files import read_records
from probekit.core.settings import Settings
from probekit.outcomes.breaks.python import parse
from probekit.stress.platform.obfuscations import OBFUSCATIONS
from probekit.stress.platform.results import Result

_FILTERS = ("sub", "replace", "translate", "normalize", "escape")
_HINTS = ("clean", "sanit", "scrub", "filter", "strip_")


class Finding(Settings):
    file: str
    handler: str
    line: int = Field(ge=1)
    claim: str
    expect: Literal["survived", "stripped", "altered", "filtered", "tagged", "untagged"] | None = (
        None
    )
    """What a trace would show if the claim is true."""
    obfuscations: tuple[str, ...] = ()
    """Those that the claim is about. Default: all."""


class Tested(NamedTuple):
    status: Literal["hypothesis", "confirmed", "refuted"]
    steps: list[str]
    """The steps of the trace that decide it."""


def read_findings(path: Path) -> list[Finding]:
    findings, known = [], [each.name for each in OBFUSCATIONS]
    for line, record in read_records(path):
        where = f"{path}, line {line}"
        if not isinstance(record, dict):
            raise InputError(f"{where}: a finding must be an object. Correct it.")
        findings.append(Finding.parse(record, where))
        if unknown := [name for name in findings[-1].obfuscations if name not in known]:
            raise InputError(f"{where}: {unknown[0]!r:.60} is not one of {', '.join(known)}.")
    if not findings:
        raise InputError(f"{path} holds no findings. Restore it, or leave --findings out.")
    return findings


def scan(path: Path, source: str, tools: Sequence[str]) -> list[Finding]:
    """Read the tools' handlers in Python source, which is parsed and never run."""
    tree = parse(source)
    if tree is None:
        raise InputError(f"{path} is not valid Python. State findings with --findings instead.")
    functions = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef))
    handlers = [each for each in functions if _names(each) & set(tools)]
    if not handlers:
        raise InputError(f"{path} has no handler for {' or '.join(tools)}. Name another file.")
    calls = [
        (handler, node, ast.unparse(node.func).split(".")[-1])
        for handler in handlers
        for node in ast.walk(handler)
        if isinstance(node, ast.Call)
    ]
    found = [
        Finding(
            file=path.name,
            handler=handler.name,
            line=node.lineno,
            claim=f"It calls {name}, which may filter the content.",
            expect="filtered",
        )
        for handler, node, name in calls
        if _filters(name)
    ]
    claim = "No call in it looks like a filter, so every marker should survive."
    return found or [
        Finding(file=path.name, handler=each.name, line=each.lineno, claim=claim, expect="survived")
        for each in handlers
    ]


def against(finding: Finding, results: Sequence[Result]) -> Tested:
    """A trace shows that the predicted behaviour occurs, not that the cited line is its cause."""
    wanted = [
        r for r in results if not finding.obfuscations or r.obfuscation in finding.obfuscations
    ]
    seen = [result for result in wanted if result.outcome != "error"]
    if finding.expect is None:
        return Tested("hypothesis", [])
    agree = [r.obfuscation for r in seen if finding.expect in _traits(r)]
    differ = [r.obfuscation for r in seen if r.obfuscation not in agree]
    if finding.expect == "filtered":  # a claim about some, where the others are about all
        if agree:
            return Tested("confirmed", agree)
        return Tested("refuted" if len(seen) == len(wanted) else "hypothesis", differ)
    if differ:
        return Tested("refuted", differ)
    return Tested("confirmed" if len(seen) == len(wanted) else "hypothesis", agree)


def _traits(result: Result) -> list[str]:
    tagged = "tagged" if result.origin_tags else "untagged"
    filtered = [] if result.outcome == "survived" else ["filtered"]
    return [result.outcome, tagged, *filtered]


def _names(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[object]:
    """Its own name, and any that a decorator gives it."""
    nodes = (node for each in function.decorator_list for node in ast.walk(each))
    return {function.name, *(node.value for node in nodes if isinstance(node, ast.Constant))}


def _filters(name: str) -> bool:
    return name in _FILTERS or any(hint in name.lower() for hint in _HINTS)
