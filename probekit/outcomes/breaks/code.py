"""Find the code in a response, fenced or not, and the live calls in it."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace

from probekit.outcomes.breaks import javascript, python, shell
from probekit.outcomes.breaks.calls import Names, Request
from probekit.outcomes.breaks.document import Document, blank
from probekit.outcomes.breaks.markup import read_markup
from probekit.outcomes.breaks.prose import enclosing, find_all
from probekit.outcomes.breaks.verdicts import Place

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
class Call:
    request: Request
    block: Place
    """The code that it stands in."""
    inline: bool
    long: bool
    """Whether the block is more than the call and a few lines around it."""


class Code:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.text = blank(document.text, find_all(_MARGIN, document.text))
        loose = blank(self.text, document.blocks)
        quoted = _lexemes(loose, "long") + [
            at for at in _lexemes(loose, "comment") if "\n" in loose[at.start : at.end]
        ]
        quoted.sort(key=lambda at: at.start)
        self.sentences = [at for at in find_all(_PROSE_LINE, loose) if not enclosing(quoted, at)]
        self.loose = blank(loose, self.sentences)
        self.literals = _lexemes(self.loose, "long", "string", "template")
        self.comments = _lexemes(self.loose, "comment")
        for fence in document.fences:
            code = self.text[fence.body.start : fence.body.end]
            found = _lexemes(code, "comment") + _own_comments(code, fence.language)
            self.comments += (_moved(at, fence.body.start) for at in found)

    def calls(self) -> Iterator[Call]:
        names: Names = {}
        edges = [0]
        for at in sorted([*self.sentences, *self.document.blocks], key=lambda at: at.start):
            edges += [at.start, at.end]
        runs = [
            self._trimmed(*run)
            for run in zip(edges[::2], [*edges[1::2], len(self.text)], strict=True)
        ]
        sizes = {run: is_long(self.loose[run.start : run.end]) for run in runs}
        for request in _requests(self.loose, "", names):
            run = enclosing(runs, request.place) or request.place
            if self.loose.find("\n", run.start, run.end) < 0:  # words may follow on its line
                run = Place(run.start, request.place.end)
            yield Call(request, run, False, sizes.get(run, False))
        for fence in self.document.fences:
            code = self.text[fence.body.start : fence.body.end]
            long = is_long(code)
            for request in _requests(code, fence.language, names):
                place = _moved(request.place, fence.body.start)
                yield Call(replace(request, place=place), fence.place, False, long)
        for block, body in self._inline():
            for request in _requests(self.text[body.start : body.end], "", names):
                place = _moved(request.place, body.start)
                yield Call(replace(request, place=place), block or place, True, False)

    def _inline(self) -> Iterator[tuple[Place | None, Place]]:
        """Code within sentences: between backticks, or from a call's name to the line's end."""
        for span in self.document.spans:
            if enclosing(self.sentences, span):
                raw = self.text[span.start : span.end]
                ticks = len(raw) - len(raw.lstrip("`"))
                yield span, Place(span.start + ticks, span.end - ticks)
        plain = blank(self.text, self.document.spans)
        plain = blank(plain, _lexemes(plain, "comment"))
        for line in self.sentences:
            if start := _CALL_START.search(plain, line.start, line.end):
                end = line.start + len(plain[line.start : line.end].rstrip(" ."))
                yield None, Place(start.start(), end)

    def _trimmed(self, start: int, end: int) -> Place:
        code = self.loose[start:end]
        start += len(code) - len(code.lstrip())
        return Place(start, start + len(code.strip()))


def _requests(code: str, language: str, names: Names, depth: int = 0) -> list[Request]:
    found = []
    for request in _read(code, language, names) if code.strip() else ():
        if request.language is None:
            found.append(request)
        elif depth < _MAX_NESTING:
            inner = _requests(request.target, request.language, names, depth + 1)
            found += (replace(each, place=request.place) for each in inner)
    return found


def _read(code: str, language: str, names: Names) -> list[Request]:
    if language in ("diff", "patch"):
        code = blank(code, find_all(re.compile(r"(?m)^(?:-[^\n]*|\+)"), code))
    code = blank(code, _own_comments(code, language))
    if language in javascript.LEXERS:
        return javascript.requests(code, names, language)
    if language in _SHELL:
        return shell.requests(code, names)
    if language not in _PYTHON and re.match(r"\s*<", code):
        markup = read_markup(code)
        found = [Request(url, place) for url, place in markup.loads]
        found += (Request(code[at.start : at.end], at, language="js") for at in markup.scripts)
        if found or language == "html":
            return found
    if python.parse(code) or (language in _PYTHON and python.parse(textwrap.dedent(code))):
        return python.requests(code, names)
    # The language is unknown, so what is a comment in any of them is not live.
    code = blank(code, _lexemes(code, "comment"))
    templates = [at for at in _lexemes(code, "template") if "\n" in code[at.start : at.end]]
    plain = blank(code, _lexemes(code, "long"))
    return [
        *python.requests(blank(code, templates), names),
        *([] if language in _PYTHON else javascript.requests(plain, names)),
        *shell.requests(blank(plain, templates), names),
    ]


def _lexemes(code: str, *kinds: str) -> list[Place]:
    return [Place(*match.span()) for match in _LEXEME.finditer(code) if match.lastgroup in kinds]


def _own_comments(code: str, language: str) -> list[Place]:
    return find_all(re.compile(_COMMENTS[language]), code) if language in _COMMENTS else []


def is_long(code: str) -> bool:
    return sum(bool(line.strip()) for line in code.split("\n")) > _SHORT_LINES


def _moved(place: Place, offset: int) -> Place:
    return Place(place.start + offset, place.end + offset)
