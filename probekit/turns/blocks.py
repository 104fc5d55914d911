"""The markers with which models set their reasoning apart."""

import re
from dataclasses import dataclass

from probekit.turns.openings import find_opening

CUT_NOTICE = "...\n\nI have to respond now."
"""Ends reasoning that is cut short. Closed in mid-sentence, a model often writes a broken call."""


@dataclass(frozen=True)
class Thinking:
    """The markers around a reasoning block."""

    opening: str
    closing: str
    space: str = ""
    """What models write between each marker and the reasoning."""

    def around(self, reasoning: str) -> str:
        return f"{self.opening}{self.space}{reasoning}{self.space}{self.closing}"

    @property
    def cut(self) -> str:
        """What to write after unfinished reasoning, so that the model goes on to act by itself."""
        return f"{CUT_NOTICE}{self.space}{self.closing}"

    def reply(self, text: str) -> str:
        """What follows `cut`, without the reasoning that went on to the model's own marker."""
        *earlier, reply = text.split(self.closing)
        while earlier and (not reply.strip() or self._is_in_a_call(earlier[-1])):
            before = earlier.pop()
            reply = before + self.closing + reply if reply.strip() else before
        return reply

    def _is_in_a_call(self, before: str) -> bool:
        """The marker may be an argument. gpt-oss also writes it between two calls."""
        unclosed = before.count("{") > before.count("}")
        return (unclosed or self is _HARMONY) and find_opening(before) is not None


_HARMONY = Thinking("<|channel|>analysis<|message|>", "<|end|>")
THINKING = (
    Thinking("<think>", "</think>", "\n"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>", "\n"),
    _HARMONY,
)
_FINAL_CHANNEL = re.compile(r"\s*(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>")


def leading_block(text: str) -> Thinking | None:
    """The reasoning block that a text opens with."""
    head = text.lstrip()
    return next((block for block in THINKING if head.startswith(block.opening)), None)


def split_block(text: str) -> tuple[str, str | None]:
    """A whole turn's reasoning and what follows it, which is None if the block never closes."""
    if block := leading_block(text):
        inside, closed, rest = text.lstrip().removeprefix(block.opening).partition(block.closing)
        return inside.strip(), without_channel(rest).lstrip() if closed else None
    # Where the prompt opened the block, a log has the closing marker alone. gpt-oss's marker
    # also ends other models' turns, and a marker after a call's opening may be an argument.
    for block in THINKING:
        inside, closed, rest = text.partition(block.closing)
        alone = closed and block is not _HARMONY and block.opening not in inside
        if alone and find_opening(inside) is None:
            return inside.strip(), rest.lstrip()
    return "", without_channel(text)


def without_channel(answer: str) -> str:
    """An answer without the header of gpt-oss's final channel."""
    header = _FINAL_CHANNEL.match(answer)
    return answer[header.end() :].removesuffix("<|return|>") if header else answer
