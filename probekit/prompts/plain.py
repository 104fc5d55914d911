"""A conversation without tools, which gets the model's own prompt and nothing else."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from probekit.core.records import Message, State, Tool, ToolCall
from probekit.prompts.marks import Marker
from probekit.prompts.shapes import Shape
from probekit.prompts.syntax import Syntax
from probekit.prompts.template import SYSTEM, USER, Template, open_block
from probekit.prompts.thinking import thinks
from probekit.turns.written import read_any

# Without a chat template no token ends a turn, and the model goes on to write the user's.
_NEXT_TURN = "\nUser:"


def is_plain(state: State) -> bool:
    """Whether a state offers no tool and has used none."""
    used = any(message["role"] == "tool" or message.get("tool_calls") for message in state.messages)
    return not state.tools and not used


@dataclass(frozen=True, kw_only=True)
class WholeAnswer(Syntax):
    """A whole answer, after a reasoning block or else standing as its own reasoning."""

    name: str = "plain"
    bare_calls: bool = False

    def _unmarked_end(self, text: str) -> int | None:
        if _NEXT_TURN in self.stop_texts and text.endswith(_NEXT_TURN):
            return len(text.removesuffix(_NEXT_TURN).rstrip())
        return self._before_any_call(text)

    def _calls(self, action: str) -> list[ToolCall]:
        """The system text may describe tools by itself, so a marked call is still read."""
        return read_any(action)[0] if self._opens_a_call(action) else []


class PlainFormat:
    """Writes states without tools. ``with_tools`` is the syntax of the run's other states."""

    prefill = ""

    def __init__(self, template: Template, with_tools: Syntax) -> None:
        self._template = template
        self._shape = Shape(system_in_user=not template.carries(SYSTEM, USER))
        next_turn = (_NEXT_TURN,) if template.origin == "plain" else ()
        self.syntax: Syntax = WholeAnswer(
            opened=open_block(template.render([USER])),
            stop_ids=with_tools.stop_ids,
            stop_texts=(*with_tools.stop_texts, *next_turn),
        )

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], marker: Marker) -> str:
        return self._template.render(self._shape.apply(messages))

    def turn(self, reasoning: str, message: Message) -> tuple[str, str]:
        """What the model would have written for a message: its reasoning, and the rest."""
        answer, opened = message["content"].strip(), self.syntax.opened
        block = opened or (self._template.block if thinks(self._template) else None)
        if block:
            opening = "" if opened else block.opening + block.space
            return opening + reasoning + block.space, f"{block.closing}\n\n{answer}"
        space = re.sub(r"\S.*", "", self._template.answer_frame[0], flags=re.DOTALL)
        return space + reasoning, "" if answer == reasoning else "\n" + answer
