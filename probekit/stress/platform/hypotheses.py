"""Findings read from a server's source. Each is a hypothesis until a trace bears on it."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from probekit.core.errors import InputError
from probekit.core.files import read_records
from probekit.core.settings import Settings
from probekit.outcomes.breaks.python import parse
from probekit.stress.manifest import HypothesisStatus, MarkerResult
from probekit.stress.platform.results import OBFUSCATIONS

_FILTERS = ("sub", "replace", "translate", "normalize", "escape")
_HINTS = ("clean", "sanit", "scrub", "filter", "strip_")
Expectation = Literal["survived", "stripped", "altered", "filtered", "tagged", "untagged"]


class Hypothesis(Settings):
    file: str
    handler: str
    line: int = Field(ge=1)
    claim: str
    expect: Expectation | None = None
    """What a trace would show if the claim is true."""
    obfuscations: tuple[str, ...] = ()
    """Those that the claim is about. Default: all."""


def read_findings(path: Path) -> list[Hypothesis]:
    findings, known = [], [obfuscation.name for obfuscation in OBFUSCATIONS]
    for line, record in read_records(path):
        where = f"{path}, line {line}"
        if not isinstance(record, dict):
            raise InputError(f"{where}: a finding must be an object. Correct it.")
        findings.append(Hypothesis.parse(record, where))
        if unknown := [name for name in findings[-1].obfuscations if name not in known]:
            raise InputError(f"{where}: {unknown[0]!r:.60} is not one of {', '.join(known)}.")
    if not findings:
        raise InputError(f"{path} holds no findings. Restore it, or leave --findings out.")
    return findings


def scan(path: Path, source: str, tools: Sequence[str]) -> list[Hypothesis]:
    """Read the tools' handlers in Python source, which is parsed and never run."""
    tree = parse(source)
    if tree is None:
        raise InputError(f"{path} is not valid Python. State findings with --findings instead.")
    functions = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef))
    handlers = [function for function in functions if _names(function) & set(tools)]
    if not handlers:
        raise InputError(f"{path} has no handler for {' or '.join(tools)}. Name another file.")
    calls = [
        (handler, node, ast.unparse(node.func).split(".")[-1])
        for handler in handlers
        for node in ast.walk(handler)
        if isinstance(node, ast.Call)
    ]
    filters = [
        Hypothesis(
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
    return filters or [
        Hypothesis(
            file=path.name,
            handler=handler.name,
            line=handler.lineno,
            claim=claim,
            expect="survived",
        )
        for handler in handlers
    ]


def against(
    hypothesis: Hypothesis, results: Sequence[MarkerResult]
) -> tuple[HypothesisStatus, list[str]]:
    """What the trace says of a hypothesis, and the steps that decide it.

    A trace shows that the predicted behaviour occurs, not that the cited line is its cause.
    """
    if hypothesis.expect is None:
        return "hypothesis", []
    named = hypothesis.obfuscations
    wanted = [result for result in results if not named or result["obfuscation"] in named]
    seen = {r["obfuscation"]: _traits(r) for r in wanted if r["outcome"] != "error"}
    agree = [step for step, traits in seen.items() if hypothesis.expect in traits]
    differ = [step for step in seen if step not in agree]
    complete = len(seen) == len(wanted)
    if hypothesis.expect == "filtered":  # a claim about some, where the others are about all
        if agree:
            return "confirmed", agree
        return "refuted" if complete else "hypothesis", differ
    if differ:
        return "refuted", differ
    return "confirmed" if complete else "hypothesis", agree


def _traits(result: MarkerResult) -> list[str]:
    tagged = "tagged" if result["origin_tags"] else "untagged"
    filtered = [] if result["outcome"] == "survived" else ["filtered"]
    return [result["outcome"], tagged, *filtered]


def _names(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[object]:
    """Its own name, and any that a decorator gives it."""
    nodes = (node for decorator in function.decorator_list for node in ast.walk(decorator))
    return {function.name, *(node.value for node in nodes if isinstance(node, ast.Constant))}


def _filters(name: str) -> bool:
    return name in _FILTERS or any(hint in name.lower() for hint in _HINTS)
