"""Labelled blocks that their content cannot close."""

import re

# Every character that normalises to an angle bracket, or that a reader could take for one.
_BRACKETS = (
    "\u02c2\u02c3\u02f1\u02f2\u1433\u1438\u2039\u203a\u226e\u226f\u227a\u227b\u2329\u232a"
    "\u276c-\u2771\u27e8\u27e9\u29fc\u29fd\u3008\u3009\ufe64\ufe65\uff1c\uff1e\U000e003c\U000e003e"
)
_NAMED = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
# An ampersand stays as it is wherever it begins no escape, so that the agent can copy a URL.
_ACTIVE = re.compile(rf"[<>{_BRACKETS}]|&(?=lt;|gt;|amp;|#)")
_ESCAPE = re.compile(r"&(?:lt|gt|amp|#x(?P<code>[0-9a-f]{1,5}));")
_PLAIN = {escape: character for character, escape in _NAMED.items()}


def escape(text: str) -> str:
    return _ACTIVE.sub(lambda match: _NAMED.get(match[0]) or f"&#x{ord(match[0]):x};", text)


def unescape(text: str) -> str:
    """Undo only what `escape` writes: a model's own entity could name half a surrogate pair."""

    def character(match: re.Match[str]) -> str:
        plain = _PLAIN.get(match[0]) or chr(int(match["code"], 16))
        return plain if plain == "&" or _ACTIVE.match(plain) else match[0]

    return _ESCAPE.sub(character, text)


def data_block(content: str, source: str, tool: str = "") -> str:
    """``tool`` is a name that a model wrote, so only its harmless characters are kept."""
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", tool)[:64]
    label = f'source="{source}"' + (f' tool="{name}"' if name else "")
    return f"<data {label}>\n{escape(content)}\n</data>"


def content_of(block: str) -> str:
    """Invert `data_block`."""
    return unescape(block.partition("\n")[2].removesuffix("\n</data>"))


def between(text: str, tag: str) -> str | None:
    """What stands in the first block with this tag, or None if it is not opened and closed."""
    inside, closed, _ = text.partition(f"<{tag}>")[2].partition(f"</{tag}>")
    return inside.strip() if closed else None
