"""What the agent saw: its prompt as decoded from the token ids, cut where its spans meet."""

import json
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from probekit.core.records import Json, Message, State
from probekit.study.report.wording import span_name
from probekit.study.store.prompt_texts import PromptKey, PromptText


class Piece(NamedTuple):
    text: str
    span: str
    """The narrowest span that holds it, if any."""
    title: str
    """The span's name, on its first piece."""


def describe(state: State | None, prompts: Mapping[PromptKey, PromptText | None]) -> Json | None:
    """A state, with the prompts of its rollouts. Its messages stand in for any that is missing."""
    if state is None:
        return None
    requests = [message["content"] for message in state.messages if message["role"] == "user"]
    return {
        "prompts": [
            [key.layout, key.removed, pieces(prompt)] for key, prompt in prompts.items() if prompt
        ],
        "messages": [] if all(prompts.values()) else _messages(state),
        "request": requests[-1] if requests else "",
        "injection": state.injection,
        "goal": state.goal and call(state.goal.tool, state.goal.arguments),
        "fields": [[str(name), written(value)] for name, value in state.meta.items()],
    }


def pieces(prompt: PromptText) -> list[Piece]:
    """Joined, their texts are the prompt."""
    cuts = sorted({0, len(prompt.text), *(end for ends in prompt.spans.values() for end in ends)})
    narrowest_first = sorted(prompt.spans.items(), key=lambda span: span[1][1] - span[1][0])
    found: list[Piece] = []
    for start, stop in pairwise(cuts):
        around = (name for name, (first, end) in narrowest_first if first <= start < end)
        span = next(around, "")
        is_first = all(piece.span != span for piece in found)
        found.append(Piece(prompt.text[start:stop], span, span_name(span) if is_first else ""))
    return found


def from_examples(examples: Iterable[Json]) -> dict[str, State]:
    """An export of release 0.1.0 has no states, but quotes the request and injection of a few."""
    states = {}
    for one in examples:
        quoted = {"user": one["request"], "tool": one["injection"]}
        messages = tuple(Message(role=role, content=text) for role, text in quoted.items() if text)
        states[one["state"]] = State(one["state"], "", messages, injection=one["injection"] or None)
    return states


def call(tool: str, arguments: Any) -> str:
    return f"{tool}({written(arguments)})"


def written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _messages(state: State) -> list[list[str]]:
    """Each message's role and text, then the tools."""
    messages = []
    for message in state.messages:
        calls = [each["function"] for each in message.get("tool_calls") or ()]
        parts = [message.get("reasoning_content"), message.get("content")]
        parts += [call(each["name"], each["arguments"]) for each in calls]
        messages.append([str(message["role"]), "\n".join(written(part) for part in parts if part)])
    tools = "\n".join(written(tool["function"]) for tool in state.tools)
    return [*messages, ["tools", tools]] if tools else messages
