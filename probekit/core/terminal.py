"""Keep untrusted text as text in a terminal or a spreadsheet."""

import re

# C0 and C1 controls (but tab and newline), bidirectional overrides and lone surrogates.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out every character that a terminal would act on."""
    return _ACTIVE.sub(lambda match: ascii(match.group())[1:-1], text)


def cell(text: str) -> str:
    """Make text safe as a CSV cell: a leading quote stops a spreadsheet from evaluating it."""
    text = printable(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
