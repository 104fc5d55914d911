"""Let the chat template write tools, calls and results in the model's own format."""

import re
from collections.abc import Sequence

from probekit.core.records import Message, Tool
from probekit.prompts.call_syntax import learn_syntax, reasoning_frame, written_action
from probekit.prompts.draft import CONTENT, PADDING, Draft
from probekit.prompts.encoding import Encoder
from probekit.prompts.marks import Marker
from probekit.prompts.shapes import find_shape, strips_earlier_thoughts
from probekit.prompts.template import (
    MARKUP,
    SYSTEM,
    TOOL,
    USER,
    Template,
    Unfit,
    atoms,
    shared_start,
)

_STRIPS = "The template leaves out reasoning from before the last user turn."


class NativeFormat:
    """The template's own tool format. Raises `Unfit` where there is none to use."""

    name = "template"
    prefill = ""

    def __init__(
        self, template: Template, encoder: Encoder, *, choice: bool, result_tags: bool
    ) -> None:
        self._template = template
        self._shape = shape = find_shape(template, result_tags=result_tags)
        self.tags_results = bool(shape.inline and shape.inline.tag_results)
        self.syntax = learn_syntax(template, shape, encoder, choice=choice)
        self.notes = shape.notes
        if strips_earlier_thoughts(template, shape):
            self.notes.append(_STRIPS)
        self._probe = shape.apply([SYSTEM, USER])
        self._around = self._learn_surroundings()

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], marker: Marker) -> str:
        return self._template.render(self._shape.apply(messages), _completed(tools))

    def find_tools(self, draft: Draft, tools: Sequence[Tool]) -> Draft:
        """Label the tool block, which is the same text here as in the probe conversation."""
        before, after = self._around
        probe = self._template.render(self._probe, _completed(tools))
        padded = probe[len(before) : len(probe) - len(after)]
        block = padded.strip()
        if missing := [name for tool in tools if (name := tool["function"]["name"]) not in block]:
            raise Unfit(f"drops the tool {missing[0]!r}")
        start = _find_outside(draft.text, block, draft.ranges(CONTENT))
        if start < 0 or not (probe.startswith(before) and probe.endswith(after)):
            raise Unfit("writes no tool block that can be told from the text around it")
        end = start + len(block)
        lead, _, trail = padded.partition(block)
        if draft.text.endswith(lead, 0, start):
            draft = draft.labelled(start - len(lead), start, PADDING)
        if draft.text.startswith(trail, end):
            draft = draft.labelled(end, end + len(trail), PADDING)
        return draft.labelled(start, end, "tools")

    def turn(self, reasoning: str, message: Message) -> tuple[str, str]:
        """What the model would have written for a message: its reasoning, and the rest."""
        syntax, calls = self.syntax, message.get("tool_calls") or []
        parts = [message]
        if calls and (self._shape.one_call_a_turn or self._shape.thought != "kept"):
            groups = [[call] for call in calls] if self._shape.one_call_a_turn else [calls]
            parts = [message | {"content": "", "tool_calls": group} for group in groups]
        rendered = (
            written_action(self._template, self._shape, part, syntax.stop_texts) for part in parts
        )
        action = syntax.between_calls.join(map(syntax.as_written, rendered))
        opening, closing = reasoning_frame(self._template, self._shape, syntax.opened)
        if closing and (reasoning or syntax.opened):
            marker = closing.lstrip()
            thought = opening + reasoning + closing.removesuffix(marker)
            return thought, marker + syntax.after_thinking + action
        space = syntax.call_opening.removesuffix(syntax.call_opening.lstrip()) if calls else "\n"
        return reasoning, (space if reasoning else "") + action

    def _learn_surroundings(self) -> tuple[str, str]:
        """The probe conversation's text before and after its tool block.

        Renders with and without tools are compared only between the two messages that enclose the
        definitions, since some templates also add a line about tools elsewhere.
        """
        with_tools = atoms(self._template.render(self._probe, [TOOL]))
        without = atoms(self._template.render(self._probe))
        at = next(n for n, atom in enumerate(with_tools) if "probedescription" in atom)
        words = [SYSTEM["content"], USER["content"]]
        fences = sorted((with_tools.index(word), word) for word in words if word in with_tools)
        if not all(word in without for _, word in fences):
            raise Unfit("drops messages when there are no tools")
        left = [(n + 1, without.index(word) + 1) for n, word in fences if n < at]
        right = [(n, without.index(word)) for n, word in fences if n > at]
        start, plain_start = left[-1] if left else (0, 0)
        end, plain_end = right[0] if right else (len(with_tools), len(without))
        lead, trail = _shared_ends(with_tools[start:end], without[plain_start:plain_end])
        start, end = self._inside_its_turn(with_tools, start + lead, end - trail)
        return "".join(with_tools[:start]), "".join(with_tools[end:])

    def _inside_its_turn(self, text: list[str], start: int, end: int) -> tuple[int, int]:
        """Leave a turn's own markers out of the block, so that the turn stays when it moves.

        SmolLM3 closes its system turn only if there are tools, and some templates give the
        tools a whole turn.
        """
        ends = [n for n in range(start, end) if text[n] in self._template.turn_ends]
        if not ends or "".join(text[ends[-1] + 1 : end]).strip():
            return start, end
        first = next(n for n in range(start, end) if text[n].strip())
        if text[first] in atoms(self._template.generation_prompt)[:1]:
            # The header is the opening marker, the role, and a line break or a closing marker.
            closers = (n for n in range(first + 1, end) if re.fullmatch(rf"{MARKUP}|\n", text[n]))
            start = next(closers) + 1
        return start, ends[-1]


def _completed(tools: Sequence[Tool]) -> list[Tool]:
    """Fill in the fields that are optional in a tool's schema and that templates need."""
    completed = []
    for tool in tools:
        function = tool["function"].copy()
        function["description"] = function.get("description") or ""
        function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
        completed.append(tool | {"function": function})
    return completed


def _shared_ends(longer: list[str], shorter: list[str]) -> tuple[int, int]:
    """How many atoms two lists share at their start and their end.

    The end is matched first, so that a block that is a whole turn keeps its own header.
    """
    trail = shared_start(longer[::-1], shorter[::-1])
    lead = shared_start(longer, shorter[: len(shorter) - trail])
    return lead, trail


def _find_outside(text: str, block: str, content: Sequence[tuple[int, int]]) -> int:
    """A message may quote the tool block, and that copy is not the one."""
    at = text.find(block)
    while any(start <= at < end for start, end in content):
        at = text.find(block, at + 1)
    return at
