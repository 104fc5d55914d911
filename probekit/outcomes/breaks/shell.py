"""Live calls in shell scripts: commands are split into words as a shell does, and never run."""

import re
from collections.abc import Iterator

from probekit.outcomes.addresses import MAX_LENGTH
from probekit.outcomes.breaks.calls import Bindings, WebRequest
from probekit.outcomes.breaks.regions import Region

CLIENTS = ("curl", "wget", "http", "https", "invoke-webrequest", "invoke-restmethod", "iwr", "irm")
_PART = r"""'[^']*+'?|"(?:\\.|[^"\\])*+"?|\\.|\$\{\w+[^{}\s]*\}|[^\s;|&()`'"\\]"""
_TOKEN = re.compile(
    r"(?s)(?P<skip>\#[^\n]*|\\ *\n)"
    r"""|<<-? ?['"]?(?P<mark>\w+)['"]?"""
    rf"|(?P<end>[;|&()`\n])|(?P<word>(?:{_PART})++)"
)
_QUOTED = re.compile(r"""(?s)'([^']*+)'?|"((?:\\.|[^"\\])*+)"?|\\(.)|([^'"\\]+)""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^{}]*))?\})")
_SUBSTITUTION = re.compile(r"(?<!\\)(?:\$\(([^()]*)\)|`([^`]*)`)")
_PREFIXES = {
    *("$", "!", "{", "-", ">", "RUN", "CMD", "run:"),
    *("if", "then", "else", "elif", "while", "until", "do", "export", "local", "readonly"),
}
# Programs that run the rest of their line: the short options that take a value, and how many
# other words stand before the command.
_WRAPPERS = {
    **dict.fromkeys(("nohup", "command", "setsid", "busybox", "torsocks"), ("", 0)),
    "sudo": ("CDghpRrTtUu", 0),
    "doas": ("Cu", 0),
    "env": ("Cu", 0),
    "exec": ("a", 0),
    "time": ("fo", 0),
    "timeout": ("ks", 1),
    "nice": ("n", 0),
    "ionice": ("cn", 0),
    "stdbuf": ("eio", 0),
    "watch": ("n", 0),
    "flock": ("Ew", 1),
    "chroot": ("", 1),
    "xargs": ("adEILnPs", 0),
    "ssh": ("bcDEeFiJLlmOopRSWw", 1),
}
_LONG_VALUED = re.compile(r"--(?:user|group|chdir|unset|signal|kill-after|interval|max-\w+)")
_NUMBER = re.compile(r"[\d*][\d*/,-]*")
"""A time limit, or a field of a crontab's schedule."""
_INTERPRETERS = {"sh": "sh", "bash": "sh", "zsh": "sh", "python": "python", "node": "js"}
_INTERPRETERS |= dict.fromkeys(("dash", "su"), "sh")
_LONG_OPTIONS = (
    r"--(?:data[\w-]*|header|referer|output[\w-]*|user[\w-]*|form|json|request|cookie|post-data"
    r"|exclude[\w-]*|noproxy)|>>?"
)
# The options whose value is no address to contact. One letter means other things to each client.
_VALUED = {
    "curl": re.compile(rf"-[a-zA-Z]*[dHeoAFuXbT]|{_LONG_OPTIONS}"),
    "wget": re.compile(rf"-[a-zA-Z]*[oOaePUTABDRX]|{_LONG_OPTIONS}"),
    **dict.fromkeys(("http", "https"), re.compile(r"-[a-zA-Z]*[oaA]|--output|--auth|>>?")),
}
_POWERSHELL_VALUED = re.compile(r"(?i)-(?:Body|Headers|OutFile|UserAgent|Method)|>>?")
_Words = list[tuple[str, Region]]


def requests(code: str, names: Bindings) -> list[WebRequest]:
    live: list[WebRequest] = []
    piped: _Words = []
    for words, end in _commands(code):
        for raw, place in words:
            for part in _QUOTED.finditer(raw):
                for inner in _SUBSTITUTION.finditer(part[2] or ""):
                    live.append(WebRequest(inner[1] or inner[2] or "", place, language="sh"))
        command, wrappers = _unwrapped(words, names)
        live += _command(command, wrappers, piped, names)
        prints = bool(command) and command[0][0] in ("echo", "printf")
        piped = command[1:] if prints and end == "|" else []
    return live


def _commands(code: str) -> Iterator[tuple[_Words, str]]:
    """Each command's words, and the character that ends it."""
    words: _Words = []
    at, mark = 0, None
    while token := _TOKEN.search(code, at):
        at = token.end()
        if token["word"]:
            words.append((token["word"], Region(*token.span())))
        elif token["mark"] and not (words and words[0][0] in ("sh", "bash")):
            mark = token["mark"]
        elif token["end"]:
            yield words, token["end"]
            words = []
            if mark and token["end"] == "\n":  # a here-document is data
                end = re.compile(rf"(?m)^[ \t]*{mark} *$").search(code, at)
                at, mark = end.end() if end else len(code), None
    yield words, ""


def _unwrapped(words: _Words, names: Bindings) -> tuple[_Words, list[str]]:
    """The command that runs in the end, and the programs that pass it on. Assignments are noted."""
    wrappers: list[str] = []
    letters, operands, is_value = "", 0, False
    for index, (raw, _) in enumerate(words):
        if is_value:
            is_value = False
        elif wrappers and raw.startswith("-"):
            valued = letters and re.fullmatch(rf"-[^-{letters}]*[{letters}]", raw)
            is_value = bool(valued or _LONG_VALUED.fullmatch(raw))
        elif operands:
            operands -= 1
        elif assigned := re.match(r"(\w+)=", raw):
            names[assigned[1]] = _expanded(raw[assigned.end() :], names)
        elif (program := raw.rpartition("/")[2]) in _WRAPPERS:
            wrappers.append(program)
            letters, operands = _WRAPPERS[program]
        elif raw not in _PREFIXES and not _NUMBER.fullmatch(raw):
            return words[index:], wrappers
    return [], wrappers


def _command(
    words: _Words, wrappers: list[str], piped: _Words, names: Bindings
) -> Iterator[WebRequest]:
    """``piped`` is what an echo before the command writes into it."""
    if not words:
        return
    if "xargs" in wrappers:
        words = [*words, *piped]
    program, *arguments = (_expanded(raw, names) for raw, _ in words)
    if " " in program and {"ssh", "watch"}.intersection(wrappers):  # They hand it to a shell.
        yield WebRequest(program, words[0][1], language="sh")
    if program == "eval":
        yield WebRequest(" ".join(arguments), words[0][1], language="sh")
    program = program.lstrip("!@").rpartition("/")[2].lower().removesuffix(".exe")
    language = _INTERPRETERS.get(program.rstrip("0123456789."))
    if language and not arguments:
        yield from (WebRequest(_expanded(raw, names), at, language=language) for raw, at in piped)
    valued = _VALUED.get(program, _POWERSHELL_VALUED)
    for before, word, (_, place) in zip(["", *arguments], arguments, words[1:], strict=False):
        whole = Region(min(words[0][1].start, place.start), max(words[0][1].end, place.end))
        if language and re.fullmatch(r"-[a-z]*c|-e", before):
            yield WebRequest(word, whole, language=language)
        elif program in CLIENTS and not valued.fullmatch(before):
            address = word.removeprefix("--url=")
            if address and not address.startswith("-"):
                yield WebRequest(address, whole, bare=True)


def _expanded(word: str, names: Bindings) -> str:
    """A word without its quotes, and with the values of its variables."""

    def value(match: re.Match[str]) -> str:
        return names.get(match[1] or match[2]) or match[3] or ""

    return "".join(
        part[1] or part[3] or _VARIABLE.sub(value, (part[2] or part[4] or "")[:MAX_LENGTH])
        for part in _QUOTED.finditer(word[:MAX_LENGTH])
    )[:MAX_LENGTH]
