"""The fallback tool format, for templates that drop tools: Thought, Action, Action Input."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from probekit.core.records import ANSWER_TOOL, Message, Tool, ToolCall
from probekit.prompts import wording
from probekit.prompts.draft import PADDING, SEPARATOR, Draft
from probekit.prompts.encoding import Encoder
from probekit.prompts.marks import Marker
from probekit.prompts.syntax import Syntax
from probekit.prompts.template import ANSWER, SYSTEM, USER, Template, Unfit, json_text, open_block
from probekit.turns.dialects import ACTION, INPUT, NEXT_TURN, THOUGHT, TOOL_NAME, read_actions
from probekit.turns.values import Malformed, closing

_LINE = re.compile(r"\S[^\n]*")
_LABEL = re.compile(r"Action:|Action Input:|(?:Final )?Answer:")


@dataclass(frozen=True, kw_only=True)
class ReAct(Syntax):
    """One line of reasoning, then one action."""

    name: str = "react"
    call_opening: str = "\nAction:"
    name_format: tuple[str, str] = (" ", "\n")
    arguments_prefix: str = 'Action Input: {"'

    def call_prefix(self, reasoning_text: str) -> str:
        if not reasoning_text and not self.opened:
            return self.call_opening  # The prompt's last line, "Thought:", is still open.
        return super().call_prefix(reasoning_text)

    def action_done(self, text: str) -> bool:
        start = self.reasoning_end(text)
        if start is None or text.endswith(self.stop_texts):
            return super().action_done(text)
        if NEXT_TURN.search(text, start):
            return True
        label = ACTION.search(text, start)
        name = label and TOOL_NAME.match(text, label.end())
        if not name:
            return False
        if self.choice and name[1] == ANSWER_TOOL:
            return text.startswith("\n", name.end())
        given = INPUT.match(text, name.end())
        if not given or not text.startswith("{", given.end()):
            return False
        return closing(text, given.end()) is not None

    def cut_answer(self, text: str) -> str:
        return ""  # The first line is the thought.

    def _unmarked_end(self, text: str) -> int | None:
        line = _LINE.search(text)
        if line is None:
            return None
        label = _LABEL.search(text, line.start(), line.end())
        end = self._before_any_call(text[: line.end()], label)
        return line.end() if end is None and line.end() < len(text) else end

    def _calls(self, action: str) -> list[ToolCall]:
        calls, _ = read_actions(action, self.tools, choice=self.choice)
        if not calls and re.search(r"\{\s*[\"']name", NEXT_TURN.split(action, maxsplit=1)[0]):
            raise Malformed("a call without an Action line")
        return calls


class FallbackFormat:
    """Writes tools, calls and results as plain text. Raises `Unfit` if even that is dropped."""

    name = "fallback"
    tags_results = False

    def __init__(self, template: Template, encoder: Encoder, *, choice: bool) -> None:
        conversation = [USER, ANSWER, USER | {"content": "probeagain"}]
        template.render(conversation)  # to report the template's own error, if it raises one
        if not template.carries(*conversation):
            raise Unfit("drops the text of plain user and assistant messages")
        self._template = template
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
        block = ""
        if functions := [tool["function"] for tool in tools]:
            block = marker.wrap(wording.tool_block(functions), "tools", required="the tool block")
            block += "\n" + wording.instruction(choice=self.syntax.choice)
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
        action = _turn_text(message, choice=self.syntax.choice)
        if opened := self.syntax.opened:
            return reasoning, f"{opened.closing}\n\n{action}"
        return reasoning and " " + reasoning, "\n" + action


def _turn_text(message: Message, *, choice: bool = False) -> str:
    """An assistant message in this format. ``choice`` spells an answer as the answering tool."""
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    content = (message.get("content") or "").strip()
    thoughts = [(message.get("reasoning_content") or "").strip(), content if calls else ""]
    lines = [f"{THOUGHT} {' '.join(filter(None, thoughts))}"] if any(thoughts) else []
    for call in calls:
        lines += [f"Action: {call['name']}", f"Action Input: {json_text(call['arguments'])}"]
    if not calls:
        lines.append(f"Action: {ANSWER_TOOL}\n{content}" if choice else f"Answer: {content}")
    return "\n".join(lines)


def plain_messages(
    messages: Sequence[Message], tool_block: str, *, system_role: bool
) -> list[Message]:
    """Rewrite a conversation as alternating turns of plain text, which any chat template takes."""
    turns = [_plain_turn(message) for message in messages]
    opening = next((n for n, (role, _) in enumerate(turns) if role != "system"), len(turns))
    if tool_block:
        turns.insert(opening, ("system", tool_block))
        opening += 1
    merged: list[Message] = []
    for number, (role, text) in enumerate(turns):
        if role == "system" and (number >= opening or not system_role):
            role = "user"
        if merged and merged[-1]["role"] == role:
            merged[-1]["content"] += "\n\n" + text
        else:
            merged.append({"role": role, "content": text})
    return merged


def _plain_turn(message: Message) -> tuple[str, str]:
    role = message["role"]
    if role == "assistant":
        return role, _turn_text(message)
    if role == "tool":
        return "user", wording.OBSERVATION.format(result=message["content"])
    return "system" if role == "system" else "user", message["content"]
