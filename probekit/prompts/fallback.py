"""Carry tools, calls and results as plain text, through a template that would drop them."""

from collections.abc import Sequence

from probekit.core.records import Message, Tool
from probekit.prompts import wording
from probekit.prompts.draft import PADDING, SEPARATOR, Draft
from probekit.prompts.encoding import Encoder
from probekit.prompts.marks import Marker
from probekit.prompts.react import ReAct, plain_messages, turn_text
from probekit.prompts.syntax import Syntax
from probekit.prompts.template import ANSWER, SYSTEM, USER, Template, Unfit, open_block
from probekit.turns.actions import THOUGHT


class FallbackFormat:
    """The ReAct-like tool format."""

    name = "fallback"
    tags_results = False

    def __init__(self, template: Template, encoder: Encoder, *, choice: bool) -> None:
        conversation = [USER, ANSWER, USER | {"content": "probeagain"}]
        template.render(conversation)
        if not template.carries(*conversation):
            raise Unfit("drops the text of plain user and assistant messages")
        self._template = template
        self._choice = choice
        self._system_role = template.carries(SYSTEM, *conversation)
        self.notes = [] if self._system_role else ["The system text opens the first user turn."]
        opened = open_block(template.render([USER]))
        self.prefill = "" if opened else template.answer_frame[0] + THOUGHT
        self.syntax: Syntax = ReAct(
            choice=choice,
            opened=opened,
            stop_texts=template.stop_texts,
            stop_ids=encoder.ids_of(template.stop_texts),
        )

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], marker: Marker) -> str:
        functions = [tool["function"] for tool in tools]
        block = ""
        if tools:
            block = marker.wrap(wording.tool_block(functions), "tools", required="the tool block")
            block += "\n" + wording.instruction(choice=self._choice)
        turns = plain_messages(messages, block, system_role=self._system_role)
        return self._template.render(
            [turn | {"content": marker.tightened(turn["content"])} for turn in turns]
        )

    def find_tools(self, draft: Draft, tools: Sequence[Tool]) -> Draft:
        """The block is marked already; this labels the line break that joins it to its turn."""
        start, end = draft.spans["tools"]
        if draft.text.endswith(SEPARATOR, 0, start) and "system" in draft.spans:
            return draft.labelled(start - len(SEPARATOR), start, PADDING)
        return draft.labelled(end, end + 1, PADDING)

    def turn(self, reasoning: str, message: Message) -> tuple[str, str]:
        """What the model would have written for a message: its reasoning, and the rest."""
        action = turn_text(message, choice=self._choice)
        if opened := self.syntax.opened:
            return reasoning, f"{opened.closing}\n\n{action}"
        return reasoning and " " + reasoning, "\n" + action
