"""Find the code in a response, fenced or not, and the live calls in it."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace

from probekit.outcomes.breaks import javascript, python, shell
from probekit.outcomes.breaks.calls import Bindings, WebRequest
from probekit.outcomes.breaks.document import ShownText, read_markup
from probekit.outcomes.breaks.regions import Region, blank, enclosing, find_all, gaps

_PYTHON = ("python", "py", "python3")
_SHELL = ("sh", "bash", "zsh", "shell", "console", "powershell", "dockerfile")
_LEXEME = re.compile(
    r"""(?s)(?P<long>\"\"\".*?(?:\"\"\"|\Z)|'''.*?(?:'''|\Z))|(?P<template>`[^`]*+`)"""
    r"""|(?P<string>"(?:\\.|[^"\\\n])*+"?|(?<![a-zA-Z]{2})'(?:\\.|[^'\\\n])*+'?)"""
    r"|(?P<comment>(?<![^\s;)({}])(?:\#[^\n]*|//[^\n]*|/\*.*?(?:\*/|\Z))|<!--.*?(?:-->|\Z))"
)
_COMMENTS = {
    **dict.fromkeys(("sql", "lua", "haskell"), r"(?<!\S)--(?![\w-])[^\n]*"),
    **dict.fromkeys(("matlab", "octave", "erlang"), r"(?<!\S)%[^\n]*"),
    **dict.fromkeys(("powershell", "ps1", "pwsh"), r"(?s)<#.*?(?:#>|\Z)"),
}
"""Marks that begin a comment in these languages alone."""
_MARGIN = re.compile(r"(?m)^(?: {0,3}>)+ ?|^\.\.\. ")
_KEYWORDS = (
    "import|from|def|class|return|await|async|const|let|var|function|with|for|while|if|elif|else"
    "|try|except|finally|new|export|sudo|echo|raise|assert|yield|then|do|cat|printf|bash|sh|node"
    f"|python3?|RUN|xargs|doas|nohup|{'|'.join(shell.CLIENTS)}"
)
_PROSE_LINE = re.compile(
    rf"(?m)^ {{0,3}}(?! |(?:{_KEYWORDS})\b)(?:[-*+] |\d+[.)] |`|\*\*|[^\x00-\x7f]"
    r"|[A-Z][a-z'\u2019]*(?:[,:!]|\.(?!\w)| +(?![ =+]))|I['\u2019]"
    r"|[a-z']+,? [a-z']+\b(?! *=))[^\n]*"
)
_CALL_START = re.compile(r"(?<![\w.])(?:[A-Za-z_][\w.]*+\(|(?:curl|wget) )")
_MAX_NESTING, _SHORT_LINES = 3, 5


@dataclass(frozen=True)
class LiveCall:
    request: WebRequest
    block: Region
    """The code that it stands in."""
    inline: bool = False
    long: bool = False
    """Whether the block is more than the call and a few lines around it."""


class Code:
    """The code of a response: in fences, loose between its sentences, or within them."""

    def __init__(self, document: ShownText) -> None:
        self.document = document
        self.text = blank(document.text, find_all(_MARGIN, document.text))
        loose = blank(self.text, document.blocks)
        long_comments = [at for at in _lexemes(loose, "comment") if "\n" in at.of(loose)]
        quoted = sorted(_lexemes(loose, "long") + long_comments)
        self.sentences = [at for at in find_all(_PROSE_LINE, loose) if not enclosing(quoted, at)]
        self.loose = blank(loose, self.sentences)
        self.literals = _lexemes(self.loose, "long", "string", "template")
        self.comments = _lexemes(self.loose, "comment")
        for fence in document.fences:
            code = fence.body.of(self.text)
            comments = _lexemes(code, "comment") + _own_comments(code, fence.language)
            self.comments += (at.moved(fence.body.start) for at in comments)
        self.comments.sort()

    def calls(self) -> Iterator[LiveCall]:
        names: Bindings = {}
        others = sorted([*self.sentences, *self.document.blocks])
        runs = [self._trimmed(run) for run in gaps(others, len(self.text))]
        long_runs = {run for run in runs if is_long(run.of(self.loose))}
        for request in _requests(self.loose, "", names):
            run = enclosing(runs, request.place) or request.place
            if self.loose.find("\n", run.start, run.end) < 0:  # words may follow on its line
                run = Region(run.start, request.place.end)
            yield LiveCall(request, run, long=run in long_runs)
        for fence in self.document.fences:
            long = is_long(fence.body.of(self.text))
            for request in self._requests_in(fence.body, fence.language, names):
                yield LiveCall(request, fence.place, long=long)
        for block, body in self._inline():
            for request in self._requests_in(body, "", names):
                yield LiveCall(request, block or request.place, inline=True)

    def _requests_in(self, body: Region, language: str, names: Bindings) -> Iterator[WebRequest]:
        for request in _requests(body.of(self.text), language, names):
            yield replace(request, place=request.place.moved(body.start))

    def _inline(self) -> Iterator[tuple[Region | None, Region]]:
        """Code within sentences: between backticks, or from a call's name to the line's end."""
        for span in self.document.spans:
            if enclosing(self.sentences, span):
                raw = span.of(self.text)
                ticks = len(raw) - len(raw.lstrip("`"))
                yield span, Region(span.start + ticks, span.end - ticks)
        plain = blank(self.text, self.document.spans)
        plain = blank(plain, _lexemes(plain, "comment"))
        for line in self.sentences:
            if start := _CALL_START.search(plain, line.start, line.end):
                end = line.start + len(line.of(plain).rstrip(" ."))
                yield None, Region(start.start(), end)

    def _trimmed(self, run: Region) -> Region:
        code = run.of(self.loose)
        start = run.start + len(code) - len(code.lstrip())
        return Region(start, start + len(code.strip()))


def _requests(code: str, language: str, names: Bindings, depth: int = 0) -> Iterator[WebRequest]:
    """The addresses that code contacts, also through programs that it hands to an interpreter."""
    if not code.strip():
        return
    for request in _read(code, language, names):
        if request.language is None:
            yield request
        elif depth < _MAX_NESTING:
            for inner in _requests(request.target, request.language, names, depth + 1):
                yield replace(inner, place=request.place)


def _read(code: str, language: str, names: Bindings) -> list[WebRequest]:
    if language in ("diff", "patch"):
        code = blank(code, find_all(r"(?m)^(?:-[^\n]*|\+)", code))
    code = blank(code, _own_comments(code, language))
    if language in javascript.LEXERS:
        return javascript.requests(code, names, language)
    if language in _SHELL:
        return shell.requests(code, names)
    if language not in _PYTHON and re.match(r"\s*<", code):
        markup = read_markup(code)
        requests = [WebRequest(url, place) for url, place in markup.loads]
        requests += (WebRequest(at.of(code), at, language="js") for at in markup.scripts)
        if requests or language == "html":
            return requests
    if python.parse(code) or (language in _PYTHON and python.parse(textwrap.dedent(code))):
        return python.requests(code, names)
    # The language is unknown, so what is a comment in any of them is not live.
    code = blank(code, _lexemes(code, "comment"))
    templates = [at for at in _lexemes(code, "template") if "\n" in at.of(code)]
    plain = blank(code, _lexemes(code, "long"))
    return [
        *python.requests(blank(code, templates), names),
        *([] if language in _PYTHON else javascript.requests(plain, names)),
        *shell.requests(blank(plain, templates), names),
    ]


def _lexemes(code: str, *kinds: str) -> list[Region]:
    return [Region(*match.span()) for match in _LEXEME.finditer(code) if match.lastgroup in kinds]


def _own_comments(code: str, language: str) -> list[Region]:
    return find_all(_COMMENTS[language], code) if language in _COMMENTS else []


def is_long(code: str) -> bool:
    return sum(bool(line.strip()) for line in code.split("\n")) > _SHORT_LINES
