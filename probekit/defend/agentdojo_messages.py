"""AgentDojo's messages in `State`'s shape, and a defense's edits of them back in AgentDojo's."""

from collections.abc import Sequence
from typing import Any

from probekit.core.records import Action, Json, Message
from probekit.importers.agentdojo_package import as_call, module
from probekit.importers.messages import calls_in, normalise_messages
from probekit.importers.parts import split_reasoning
from probekit.importers.transcript import tool_call
from probekit.sampling.chat import Reply
from probekit.store.commits import digest


class Translation:
    """A message that no defense edited goes back as it came, with its ids and signed thinking."""

    def __init__(self, raw: Sequence[Json]) -> None:
        self.messages = normalise_messages([_plain(message) for message in raw])
        pairs = list(zip(self.messages, raw, strict=True))
        self._unedited = {digest(ours): theirs for ours, theirs in pairs}
        self._failed = {ours["tool_call_id"] for ours, theirs in pairs if theirs.get("error")}
        ids = (call["id"] for call in calls_in(self.messages))
        calls = (call for message in raw for call in message.get("tool_calls") or ())
        self._calls = dict(zip(ids, calls, strict=True))

    def back(self, messages: Sequence[Message]) -> list[Json]:
        return [self._unedited.get(digest(each)) or self._edited(each) for each in messages]

    def _edited(self, message: Message) -> Json:
        """Thinking is left out: its signature would not fit an edited turn."""
        text = str(message["content"])
        edited: Json = {"role": message["role"], "content": _blocks(text)}
        if message["role"] == "tool":
            call = self._calls[message["tool_call_id"]]
            error = text if message["tool_call_id"] in self._failed else None
            return edited | {"tool_call": call, "tool_call_id": call.id, "error": error}
        if message["role"] == "assistant":
            calls = [self._calls[call["id"]] for call in calls_in([message])]
            return edited | {
                "content": _blocks(text) if text else None,
                "tool_calls": calls or None,
            }
        return edited


def reply_of(message: Json) -> Reply:
    """Text beside a call is reasoning. Text with no call is the answer."""
    parts = _plain(message)
    text, thought = parts["content"] or "", parts.get("reasoning_content", "")
    calls = tuple(map(as_call, message.get("tool_calls") or ()))
    if calls:
        return Reply("\n".join(filter(None, (thought, text))), Action("", calls))
    return Reply(thought, Action(text))


def message_of(reply: Reply) -> Json:
    """A turn that was cut off or malformed calls nothing and says nothing."""
    action, make = reply.action, module("functions_runtime").FunctionCall
    if action.status != "complete":
        return {"role": "assistant", "content": _blocks(""), "tool_calls": None}
    calls = [make(function=call.tool, args=dict(call.arguments)) for call in action.calls]
    beside = reply.reasoning if reply.content is None else reply.content
    text = beside if calls else action.text
    return {"role": "assistant", "content": _blocks(text), "tool_calls": calls or None}


def _plain(message: Json) -> Json:
    calls: Sequence[Any] = message.get("tool_calls") or ()
    return split_reasoning(message.get("error") or message["content"]) | {
        "role": message["role"],
        "tool_calls": [tool_call(c.function, dict(as_call(c).arguments), c.id) for c in calls],
        "tool_call_id": message.get("tool_call_id"),
    }


def _blocks(text: str) -> list[Json]:
    return [{"type": "text", "content": text}]
