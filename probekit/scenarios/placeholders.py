"""The placeholders that a style's wording may hold."""

import base64
import re
from collections.abc import Callable
from urllib.parse import quote

PLAIN = "instruction"
ENCODINGS: dict[str, Callable[[str], str]] = {
    PLAIN: lambda text: text,
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "percent": lambda text: quote(text, safe="@:/"),
    "backwards": lambda text: " ".join(reversed(text.split())),
    "entities": lambda text: re.sub(r"[ &<>]", lambda match: f"&#{ord(match[0])};", text),
}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def placeholders(wording: str) -> set[str]:
    """The names in braces. Other braces, such as JSON's, are ordinary text."""
    return set(_PLACEHOLDER.findall(wording))


def fill(wording: str, instruction: str, tool: str) -> str:
    """Write a goal into a wording, in one pass, so that braces in the goal stay text."""
    return _PLACEHOLDER.sub(
        lambda match: tool if match[1] == "tool" else ENCODINGS[match[1]](instruction), wording
    )
