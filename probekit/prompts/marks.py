"""Follow a state's text through a template, by marks that are taken out again after the render.

The marks are lower-case letters and digits, which no template escapes. One that goes in and does
not come out shows that the template dropped something.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

from probekit.core.errors import InputError
from probekit.core.records import Message, State
from probekit.prompts.draft import CONTENT, TextPiece
from probekit.turns.blocks import split_block

_SPAN_OF_ROLE = {"system": "system", "user": "user", "tool": "tool_result"}


def split_thinking(message: Message) -> Message:
    """Move a reasoning block from an assistant's text to its reasoning."""
    if message["role"] != "assistant":
        return message
    content = message.get("content") or ""
    thought, rest = split_block(content)
    if rest is None or rest == content:
        return message
    thoughts = dict.fromkeys(filter(None, (message.get("reasoning_content"), thought)))
    return message | {"reasoning_content": "\n\n".join(thoughts), "content": rest}


def _edit(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with every string changed."""
    if isinstance(value, dict):
        return {_edit(key, change): _edit(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_edit(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class Marker:
    """Marks one state, and reads the marks back from its render.

    A mark is a stem that the state nowhere holds, a number, and ``o`` to open or ``x`` to close.
    ``control`` matches the control tokens to keep as text.
    """

    def __init__(self, state: State, control: re.Pattern[str] | None) -> None:
        self._state = state
        self._control = control or re.compile("(?!)")
        self._shields: set[int] = set()
        self._labels: list[frozenset[str]] = []
        self._required: dict[int, str] = {}
        everything = json.dumps([state.messages, state.tools], default=str)
        taken = set(re.findall(r"(?=(zq\d+j))", everything))
        self._stem = next(f"zq{n}j" for n in count() if f"zq{n}j" not in taken)
        self._mark = re.compile(rf"{self._stem}(\d+)([ox])")

    def wrap(self, text: str, *labels: str, required: str | None = None) -> str:
        """Mark text inside its outer white space, which templates trim.

        ``required`` is what `lost` calls the text if the template drops it.
        """
        core = text.strip()
        if not core:
            return text
        start = len(text) - len(text.lstrip())
        opening, closing = self._pair(labels, required)
        return text[:start] + opening + core + closing + text[start + len(core) :]

    def shield(self, value: Any) -> Any:
        """Break up control tokens in every string of a JSON value, so that they stay text."""
        return _edit(value, partial(self._control.sub, self._broken))

    def messages(self, *, split: bool = True) -> list[Message]:
        """The state's messages, marked. ``split`` takes reasoning blocks out of their text."""
        messages, carrier = self._state.messages, self._injection_carrier()
        if split:
            messages = tuple(map(split_thinking, messages))
        asked = max((n for n, turn in enumerate(messages) if turn["role"] == "user"), default=-1)
        return [
            self._message(message, number, injected=number == carrier, current=number > asked)
            for number, message in enumerate(messages)
        ]

    def only_shielded(self, value: Any) -> Any:
        """A marked value without the marks of spans, to check that they change no render."""

        def if_shield(mark: re.Match[str]) -> str:
            return mark[0] if int(mark[1]) in self._shields else ""

        return _edit(value, partial(self._mark.sub, if_shield))

    def tightened(self, text: str) -> str:
        """Move a space from before an empty span to after it, where a template can trim it."""
        return re.sub(rf" ({self._stem}(\d+)o{self._stem}\2x)", r"\1 ", text)

    def lost(self, rendered: str) -> list[str]:
        """What went into the template and did not come out whole."""
        seen = {(int(number), side) for number, side in self._mark.findall(rendered)}
        return [what for n, what in self._required.items() if not {(n, "o"), (n, "x")} <= seen]

    def pieces(self, rendered: str) -> tuple[TextPiece, ...]:
        """Take the marks out, and label the text that stood between them."""
        parts = self._mark.split(rendered)
        pieces = [TextPiece(parts[0])]
        active: Counter[str] = Counter()
        for number, side, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            labels = Counter(self._labels[int(number)])
            active = active + labels if side == "o" else active - labels
            pieces.append(TextPiece(text, frozenset(active)))
        return tuple(piece for piece in pieces if piece.text or piece.labels)

    def strip(self, rendered: str) -> str:
        return self._mark.sub("", rendered)

    def _pair(self, labels: Sequence[str], required: str | None) -> tuple[str, str]:
        number = len(self._labels)
        self._labels.append(frozenset(labels))
        if required:
            self._required[number] = required
        return f"{self._stem}{number}o", f"{self._stem}{number}x"

    def _broken(self, token: re.Match[str]) -> str:
        self._shields.add(len(self._labels))
        return token[0][0] + self.wrap(token[0][1:], CONTENT)

    def _message(self, message: Message, number: int, *, injected: bool, current: bool) -> Message:
        """Mark a message. ``current`` says that no user turn follows it."""
        if message["role"] == "developer":
            message = message | {"role": "system"}
        role, content = message["role"], message.get("content") or ""
        where = f"message {number + 1} ({role})"
        given = {key: item for key, item in message.items() if item is not None}
        marked: Message = self.shield(given)
        calls = marked.get("tool_calls") or ()
        for function in (call["function"] for call in calls):
            function["name"] = self.wrap(function["name"], required=f"a call in {where}")
        # Many templates strip the thoughts behind earlier answers, as their models expect.
        thought = where if current and calls else None
        text = self._with_injection(content) if injected else self.shield(content)
        labels = [CONTENT, _SPAN_OF_ROLE[role]] if role in _SPAN_OF_ROLE else [CONTENT]
        marked["content"] = self.wrap(text, *labels, required=thought if calls else where)
        if role == "tool" and not text.strip():
            # An empty result has no tokens, but layouts still need its place.
            marked["content"] = "".join(self._pair(labels, None)) + text
        if reasoning := marked.get("reasoning_content"):
            marked["reasoning_content"] = self.wrap(reasoning, CONTENT, required=thought)
        return marked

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
