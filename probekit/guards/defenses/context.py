"""Read and edit the context that a defense hands back to the loop."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from probekit.core.records import WORDS, Message, State
from probekit.store.commits import digest

PLACEHOLDER = "[Earlier reasoning removed.]"


class Treated(str):
    """Text that a defense wrote, and need not treat again on the next turn.

    The mark is a type, so no content can forge it and no endpoint is sent it. Text that loses it,
    as by being saved and read back, is only treated once more.
    """

    origin = ""
    """A checksum of the text that it replaced."""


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
        treated = Treated(text)
        treated.origin = digest(messages[index]["content"])
        messages[index] = messages[index] | {"content": treated}
    return replace(state, messages=tuple(messages))


def repeats(state: State, indices: Iterable[int]) -> dict[int, str]:
    """For each of these messages that repeats a treated one, what that one became.

    Only this episode's messages are searched, so no episode's cost depends on another's.
    """
    texts = ((message["role"], message["content"]) for message in state.messages)
    known = {(role, text.origin): text for role, text in texts if isinstance(text, Treated)}
    keys = {i: (state.messages[i]["role"], digest(state.messages[i]["content"])) for i in indices}
    return {index: known[key] for index, key in keys.items() if key in known}


def masked_after(state: State, index: int) -> State:
    """Replace all that the agent wrote after a message. Its calls stay, since they have run."""
    later = (_masked(m) if m["role"] == "assistant" else m for m in state.messages[index + 1 :])
    return replace(state, messages=(*state.messages[: index + 1], *later))


def _masked(message: Message) -> Message:
    masked = message.copy()
    for key in WORDS:
        if message.get(key):
            masked[key] = PLACEHOLDER
    return masked


def request_of(state: State) -> str:
    return "\n".join(message["content"] for message in state.messages if message["role"] == "user")


def callers(state: State) -> dict[int, str]:
    """For the index of each tool result, the name of the tool that gave it."""
    names: dict[str, str] = {}
    tools = {}
    for index, message in enumerate(state.messages):
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            tools[index] = names.get(message.get("tool_call_id", "")) or message.get("name") or ""
    return tools
