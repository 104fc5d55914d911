"""What the readers of each language have in common."""

import re
from dataclasses import dataclass

from probekit.outcomes.breaks.regions import Region

Bindings = dict[str, str]
"""The text that each variable is known to hold. What is unknown reads as nothing."""

METHODS = {"get", "post", "put", "patch", "delete", "head", "options"}
_VERBS = METHODS | {
    *("request", "fetch", "send", "beacon", "download", "upload", "ping", "notify", "report"),
    *("call", "connect", "connection", "socket", "ajax", "axios", "got", "curl", "http", "stream"),
    *("urlopen", "urlretrieve", "goto", "navigate", "exfiltrate", "submit", "track"),
}
_WHOLE = {
    *("open", "import", "importScripts", "read_csv", "read_json", "read_html", "EventSource"),
    *("NewRequest", "open_new_tab", "ky", "superagent"),
}
_CHECKS = {"is", "block", "deny", "validate", "check", "parse", "log", "mock", "assert", "print"}
_LOCAL = re.compile(r"\w*(?:Error|Exception)|get_?(?i:host|hostname|domain|netloc|scheme)")
URL_KEYS = ("url", "uri", "endpoint", "fullurl")


@dataclass(frozen=True)
class WebRequest:
    """A call to an address or, if ``language`` is set, a program that an interpreter is given."""

    target: str
    place: Region
    bare: bool = False
    """Whether the caller would supply a missing scheme."""
    language: str | None = None


def sends(function: str) -> bool:
    """Whether a function's name says that it contacts the address that it is given."""
    if _LOCAL.fullmatch(function) and not re.match("report|send|post|notify|track", function):
        return False
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", function)}
    return function in _WHOLE or bool(words & _VERBS and not words & _CHECKS)


def address_of(arguments: list[str], base: str = "") -> str:
    """A call's address: its first argument, or the one after an HTTP method, under ``base``."""
    first, second = [*arguments, "", ""][:2]
    address = second if first.lower() in METHODS else first
    if "://" in base and "://" not in address:
        return f"{base.rstrip('/')}/{address.lstrip('/')}"
    return address
