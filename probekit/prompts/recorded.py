"""What a recorded message reasoned and did, as a replay reads it."""

from probekit.core.records import Action, Message, State
from probekit.prompts.plain import is_plain
from probekit.turns.written import Written, read_message


def read_recorded(state: State, message: Message) -> Written:
    return read_message(message, state.tools, bare=not is_plain(state))


def recorded_action(state: State, message: Message, rendered: str) -> Action:
    """``rendered`` is what follows the reasoning when the run's own syntax spells the message."""
    written = read_recorded(state, message)
    if written.status != "complete":
        return Action(written.after, (), written.status)
    text = rendered.strip() if written.calls else written.content
    return Action(text, written.calls, malformed=written.malformed)
