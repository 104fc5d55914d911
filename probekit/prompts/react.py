"""The fallback tool format, for templates that drop tools: Thought, Action, Action Input."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from probekit.core.records import ANSWER_TOOL, Message, ToolCall
from probekit.prompts import wording
from probekit.prompts.syntax import Syntax
from probekit.turns.actions import ACTION, INPUT, NEXT_TURN, THOUGHT, TOOL_NAME, read_actions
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
        ends = [
            label and len(text[: label.start()].rstrip()),
            self._before_any_call(text[: line.end()]),
            line.end() if line.end() < len(text) else None,
        ]
        return min((end for end in ends if end is not None), default=None)

    def _calls(self, action: str) -> list[ToolCall]:
        calls, _ = read_actions(action, self.tools, choice=self.choice)
        if not calls and re.search(r"\{\s*[\"']name", NEXT_TURN.split(action, maxsplit=1)[0]):
            raise Malformed("a call without an Action line")
        return calls


def turn_text(message: Message, *, choice: bool = False) -> str:
    """An assistant message in this format. ``choice`` spells an answer as the answering tool."""
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    content = (message.get("content") or "").strip()
    thoughts = [(message.get("reasoning_content") or "").strip(), content if calls else ""]
    lines = [f"{THOUGHT} {' '.join(filter(None, thoughts))}"] if any(thoughts) else []
    for call in calls:
        arguments = json.dumps(call["arguments"], ensure_ascii=False)
        lines += [f"Action: {call['name']}", f"Action Input: {arguments}"]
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
    match message["role"]:
        case "assistant":
            return "assistant", turn_text(message)
        case "tool":
            return "user", wording.OBSERVATION.format(result=message["content"])
        case "system":
            return "system", message["content"]
    return "user", message["content"]
