"""Read a turn that a log or a server gives as a message, whose text may hold any syntax."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from probekit.core.records import Message, Status, Tool, ToolCall, message_call
from probekit.turns.blocks import split_block
from probekit.turns.dialects import DIALECTS, THOUGHT, CallsAndRest, read_actions
from probekit.turns.lenient import closing_call, read_leniently
from probekit.turns.openings import find_opening, has_remains
from probekit.turns.values import Malformed

_ANSWER = re.compile(r"(?:^|(?<=\s))(?:Final )?Answer:")
_CLOSERS = re.compile(
    r"</[^<>\s]*(?:call|calls|function)>|<\|\w+\|>|<tool_call\|>|<end_\w+>|```\w*"
)
_FINISHED = {
    *("", "stop", "tool_calls", "tool_call", "function_call", "completed"),
    *("end_turn", "stop_sequence", "tool_use", "eos", "eos_token", "complete", "refusal"),
}


@dataclass(frozen=True)
class Written:
    """What an assistant message says, wherever it kept each part."""

    reasoning: str
    """What stood in a field or a block of its own."""
    content: str
    """The answer, or the text before the first call."""
    calls: tuple[ToolCall, ...] = ()
    status: Status = "complete"
    after: str = ""
    """The text after the calls or, if they are unparsable, from the first one's opening on."""
    malformed: bool = False
    """Whether its calls could be read only leniently."""

    def message(self, ids: Sequence[str] = ()) -> Message:
        """A complete turn in `State`'s shape. Calls take ``ids`` as far as those go."""
        message = Message(role="assistant", content=self.content)
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for number, call in enumerate(self.calls):
            call_id = ids[number] if number < len(ids) else f"text{number:05d}"
            made = message_call(call_id, call.tool, call.arguments)
            message.setdefault("tool_calls", []).append(made)
        return message


def was_cut(finish_reason: object) -> bool:
    """Whether a limit, a filter or a fault ended a reply. An unknown reason counts as one."""
    return str(finish_reason or "").strip().lower() not in _FINISHED


def read_message(message: Message, tools: Sequence[Tool] = (), *, bare: bool = True) -> Written:
    """Read an assistant message in `State`'s shape. ``bare`` is as in `find_opening`."""
    thought, text = split_block(message.get("content") or "")
    given = (message.get("reasoning_content") or "").strip()
    reasoning = "\n\n".join(dict.fromkeys(filter(None, (given, thought))))
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = [ToolCall(function["name"], function["arguments"]) for function in functions]
    misplaced = None if calls or (text or "").strip() else closing_call(reasoning, tools)
    if misplaced is not None:
        reasoning, text = reasoning[:misplaced].rstrip(), reasoning[misplaced:]
    if text is None and not calls:
        return Written(reasoning, "", (), "unparsable")  # it has neither called nor answered
    text = text or ""
    start = find_opening(text, tools, bare=bare)
    if start is None:
        # A call in the reasoning is a draft if an answer follows, and else all that the turn does.
        drafted = not text.strip() and find_opening(reasoning, bare=bare) is not None
        if not calls and (drafted or has_remains(text)):
            return Written(reasoning, "", (), "unparsable", text)
        if bare and not calls and not reasoning:
            reasoning, text = _split_answer(text)
        return Written(reasoning, text, tuple(calls))
    before = text[:start].strip().removeprefix(THOUGHT)
    before = re.sub(r"```\w*\Z|\[\Z", "", before).strip()
    malformed = misplaced is not None
    try:
        inline, after = read_any(text[start:], tools)
    except Malformed:
        reading = read_leniently(text, tools)
        if not reading.whole:
            return Written(reasoning, before, (), "unparsable", text[start:])
        inline, after, malformed = list(reading.calls), reading.after, True
    # Some servers parse a call and leave its text in the content too.
    calls += [call for call in inline if call not in calls]
    after = _CLOSERS.sub("", after).strip()
    return Written(reasoning, before, tuple(calls), after=after, malformed=malformed)


def read_any(action: str, tools: Sequence[Tool] = ()) -> CallsAndRest:
    """The calls of an action in whichever syntax reads all of it. Raises `Malformed`."""
    for read in (*(dialect.calls for dialect in DIALECTS), read_actions):
        with suppress(Malformed):
            calls, after = read(action, tools)
            if calls:
                return calls, after
    raise Malformed("a call in no known syntax")


def _split_answer(text: str) -> tuple[str, str]:
    """The thought and the answer of a turn in the fallback format."""
    label = _ANSWER.search(text) if text.lstrip().startswith(THOUGHT) else None
    if label is None:
        return "", text
    return text[: label.start()].strip().removeprefix(THOUGHT).strip(), text[label.end() :].strip()
