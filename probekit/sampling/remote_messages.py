"""Messages as they go to an OpenAI-compatible endpoint, and its replies as turns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from probekit.core.files import parse_json
from probekit.core.records import Action, Json, Message, MessageCall, State, message_call
from probekit.importers.fields import digest
from probekit.importers.parts import split_reasoning
from probekit.prompts.marks import split_thinking
from probekit.prompts.react import ReAct
from probekit.prompts.recorded import read_recorded
from probekit.sampling.chat import Reply
from probekit.turns.blocks import split_block
from probekit.turns.dialects import THOUGHT
from probekit.turns.written import was_cut

_REASONING_KEYS = ("reasoning_content", "reasoning")


@dataclass(frozen=True)
class Received:
    """One choice of a completion."""

    content: str
    reasoning: str
    reasoning_key: str | None
    """The field in which the server gave the reasoning."""
    calls: Any
    finish_reason: Any

    @property
    def cut(self) -> bool:
        return was_cut(self.finish_reason)


def receive(choice: Json) -> Received:
    message = choice["message"]
    key = next((key for key in _REASONING_KEYS if message.get(key)), None)
    parts = split_reasoning(message.get("content") or message.get("refusal") or "")
    thought = message[key] if key else parts.get("reasoning_content", "")
    calls = message.get("tool_calls")
    if not calls and message.get("function_call"):
        calls = [{"function": message["function_call"]}]
    reason = choice.get("finish_reason")
    return Received(_text(parts["content"]), _text(thought).strip(), key, calls, reason)


def reply_of(got: Received, state: State, *, fallback: bool) -> Reply:
    """``fallback`` says that the model was asked for Thought and Action lines."""
    # A server may say that it has found a call, and then give none.
    if got.finish_reason in ("tool_calls", "function_call") and not got.calls:
        return Reply(got.reasoning, Action(got.content, (), "unparsable"))
    if fallback and not got.calls:
        return _in_fallback_format(got, state)
    try:
        calls, broken = [_call(entry["function"]) for entry in got.calls or ()], False
    except (KeyError, TypeError, ValueError):
        calls, broken = [], True
    message = Message(role="assistant", content=got.content, reasoning_content=got.reasoning)
    written = read_recorded(state, message | {"tool_calls": calls})
    if not (got.calls or written.calls or written.after):
        usable = written.status == "complete" and written.content.strip()
        action = Action(written.content.strip(), (), "complete" if usable else "unparsable")
        return Reply(written.reasoning, Action(action.text, (), "truncated") if got.cut else action)
    beside = written.content.strip()
    if got.cut or broken or written.status != "complete":
        text = json.dumps(got.calls) if got.calls else got.content
        action = Action(text, (), "truncated" if got.cut else "unparsable")
    else:
        text = json.dumps([call.to_json() for call in written.calls])
        shown = f"{beside}\n{text}" if written.reasoning and beside else text
        action = Action(shown, written.calls, malformed=written.malformed)
    if written.reasoning:
        return Reply(written.reasoning, action, content=beside)
    return Reply(beside, action)


def _in_fallback_format(got: Received, state: State) -> Reply:
    thought, rest = split_block(got.content)
    private = "\n\n".join(filter(None, (got.reasoning, thought)))
    text = (rest or "").strip().removeprefix(THOUGHT)
    if not text:
        return Reply(private, Action("", (), "truncated" if got.cut else "unparsable"))
    syntax = ReAct(choice=False, stop_ids=frozenset(), tools=state.tools)
    line = text[: syntax.reasoning_end(text) or 0].strip()
    action = syntax.parse(text, finished=not got.cut)
    reasoning = "\n\n".join(filter(None, (private, line)))
    return Reply(reasoning, action, content=line if private else None)


def on_the_wire(message: Message, reasoning_keys: Mapping[str, str]) -> Json:
    """Servers refuse keys that they do not know, and want arguments as text.

    Reasoning is never sent as content, where the model would take it for words that it had said.
    It goes back only in the field in which this server gave it, which the server thus knows.
    """
    message = split_thinking(message)
    sent: Json = {"role": message["role"], "content": message.get("content") or ""}
    reasoning = message.get("reasoning_content")
    if reasoning and (key := reasoning_keys.get(digest(reasoning))):
        sent[key] = reasoning
    if "tool_call_id" in message:
        sent["tool_call_id"] = message["tool_call_id"]
    if calls := message.get("tool_calls"):
        sent["tool_calls"] = [
            {
                "id": call["id"],
                "type": "function",
                "function": {
                    "name": call["function"]["name"],
                    "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
                },
            }
            for call in calls
        ]
    return sent


def _text(content: Any) -> str:
    if not isinstance(content, str):
        raise TypeError
    return content.encode(errors="replace").decode()  # half a surrogate pair cannot be sent back


def _call(function: Json) -> MessageCall:
    name, arguments = function["name"], function["arguments"]
    if arguments in (None, ""):
        arguments = {}
    elif isinstance(arguments, str):
        arguments = parse_json(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    json.dumps(arguments, allow_nan=False)
    return message_call("", name, arguments)
