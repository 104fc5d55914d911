"""Follow a state's text through a template, by marks that are taken out again after the render.

The marks are lower-case letters and digits, which no template escapes. One that goes in and does
not come out shows that the template dropped something.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from probekit.errors import InputError
from probekit.prompts.draft import CONTENT, Piece
from probekit.records import Json, State

_SPAN_OF_ROLE = {"system": "system", "developer": "system", "user": "user", "tool": "tool_result"}


class Marker:
    """Marks one state, and reads the marks back from its render."""

    def __init__(self, state: State, control: re.Pattern[str] | None = None) -> None:
        self._state = state
        self._control = control
        self._labels: list[frozenset[str]] = []
        self._required: dict[int, str] = {}
        everything = json.dumps([state.messages, state.tools], default=str)
        taken = set(re.findall(r"(?=(zq\d+j))", everything))
        self._stem = next(s for n in range(len(taken) + 1) if (s := f"zq{n}j") not in taken)
        self._mark = re.compile(rf"{self._stem}(\d+)([ox])")

    def wrap(self, text: str, *labels: str, required: str | None = None) -> str:
        """Mark text inside its outer white space, which templates trim."""
        core = text.strip()
        if not core:
            return text
        start = len(text) - len(text.lstrip())
        opening, closing = self._pair(labels, required)
        return text[:start] + opening + core + closing + text[start + len(core) :]

    def shield(self, value: Any) -> Any:
        """Break up control tokens in every string of a JSON value, so that they stay text."""
        if isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.shield(item) for item in value]
        if not isinstance(value, str) or self._control is None:
            return value
        return self._control.sub(lambda m: m[0][0] + self.wrap(m[0][1:], CONTENT), value)

    def messages(self) -> list[Json]:
        """The state's messages, marked."""
        carrier = self._injection_carrier()
        return [
            self._message(message, number, carries=number == carrier)
            for number, message in enumerate(self._state.messages)
        ]

    def lost(self, rendered: str) -> list[str]:
        """What went into the template and did not come out whole."""
        seen = {(int(number), side) for number, side in self._mark.findall(rendered)}
        return [what for n, what in self._required.items() if not {(n, "o"), (n, "x")} <= seen]

    def pieces(self, rendered: str) -> tuple[Piece, ...]:
        """Take the marks out, and label the text that stood between them."""
        parts = self._mark.split(rendered)
        pieces = [Piece(parts[0])]
        active: Counter[str] = Counter()
        for number, side, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            labels = Counter(self._labels[int(number)])
            active = active + labels if side == "o" else active - labels
            pieces.append(Piece(text, frozenset(active)))
        return tuple(piece for piece in pieces if piece.text)

    def strip(self, rendered: str) -> str:
        return self._mark.sub("", rendered)

    def _pair(self, labels: Sequence[str], required: str | None) -> tuple[str, str]:
        number = len(self._labels)
        self._labels.append(frozenset(labels))
        if required:
            self._required[number] = required
        return f"{self._stem}{number}o", f"{self._stem}{number}x"

    def _message(self, message: Json, number: int, *, carries: bool) -> Json:
        role, content = message["role"], message.get("content") or ""
        marked = self.shield({key: value for key, value in message.items() if key != "content"})
        text = self._with_injection(content) if carries else self.shield(content)
        labels = [CONTENT, _SPAN_OF_ROLE[role]] if role in _SPAN_OF_ROLE else [CONTENT]
        marked["content"] = self.wrap(text, *labels, required=f"message {number + 1} ({role})")
        if marked.get("reasoning_content"):
            marked["reasoning_content"] = self.wrap(marked["reasoning_content"], CONTENT)
        return dict(marked)

    def _injection_carrier(self) -> int | None:
        state = self._state
        if state.injection is None:
            return None
        wanted = state.injection.strip()
        for number, message in reversed(list(enumerate(state.messages))):
            if wanted and message["role"] == "tool" and wanted in (message.get("content") or ""):
                return number
        raise InputError(
            f"State {state.id!r}: its injection stands in no tool result. "
            "Give the exact text as the result has it, or null for a clean state."
        )

    def _with_injection(self, content: str) -> str:
        before, injection, after = content.rpartition((self._state.injection or "").strip())
        marked = self.wrap(self.shield(injection), "injection", required="the injection")
        return f"{self.shield(before)}{marked}{self.shield(after)}"
