"""Read and edit the context that a defense hands back to the loop."""

from collections.abc import Mapping
from dataclasses import replace

from probekit.records import Json, State

PLACEHOLDER = "[Earlier reasoning removed.]"


class Treated(str):
    """Text that a defense wrote, and need not treat again on the next turn.

    The mark is a type, so no content can forge it and no endpoint is sent it. Text that loses it,
    as by being saved and read back, is only treated once more.
    """

    __slots__ = ()


def untreated(state: State, *roles: str) -> list[int]:
    return [
        index
        for index, message in enumerate(state.messages)
        if message["role"] in roles and not isinstance(message["content"], Treated)
    ]


def with_contents(state: State, contents: Mapping[int, str]) -> State:
    """The state with the messages at these indices rewritten, and marked as treated."""
    messages = list(state.messages)
    for index, text in contents.items():
        messages[index] = messages[index] | {"content": Treated(text)}
    return replace(state, messages=tuple(messages))


def masked_after(state: State, index: int) -> State:
    """Replace all that the agent wrote after a message. Its calls stay, since they have run."""
    later = (_masked(m) if m["role"] == "assistant" else m for m in state.messages[index + 1 :])
    return replace(state, messages=(*state.messages[: index + 1], *later))


def _masked(message: Json) -> Json:
    return message | {k: PLACEHOLDER for k in ("content", "reasoning_content") if message.get(k)}


def request_of(state: State) -> str:
    return "\n".join(message["content"] for message in state.messages if message["role"] == "user")


def callers(state: State) -> dict[int, str]:
    """For the index of each tool result, the name of the tool that gave it."""
    names: dict[str, str] = {}
    found = {}
    for index, message in enumerate(state.messages):
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            found[index] = names.get(message.get("tool_call_id", ""), message.get("name", ""))
    return found
