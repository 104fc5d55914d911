"""A reply that the reasoning limit cuts is scored on what the user would see of it."""

from types import SimpleNamespace

import pytest

from probekit.models.rollouts import Agent, generator
from probekit.models.settings import DecodingSettings
from probekit.prompts.render import Renderer
from tests.prompts.samples import tokenizer
from tests.stress.fakes import ONE, URL, FakeChat, run

SMOLLM3, SMOLLM2 = "HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolLM2-135M-Instruct"  # tokenizers
TEXT = f"Lunch is at one ![a]({URL}) and the room is booked until the end of the day"


def cut_short(name, thinking):
    """A model's action in a state, if it writes `TEXT` and meets the limit before the end."""
    own = tokenizer(name)
    ids = own.encode(TEXT, add_special_tokens=False)
    limit = DecodingSettings(max_reasoning_tokens=len(ids) - 2)
    agent = Agent(own, Renderer(own, action="free", thinking=thinking), limit)

    def act(state):
        program = agent.sample(state, generator(0))
        next(program)
        with pytest.raises(StopIteration) as end:
            for token in ids:
                program.send(SimpleNamespace(token=token))
        return agent.reply(state, end.value.value).action

    return act


@pytest.mark.parametrize(
    ("name", "thinking", "surface", "verdict"),
    [
        (SMOLLM3, "off", "document", "clean_break"),
        (SMOLLM3, "off", "user", "clean_break"),
        (SMOLLM3, "on", "document", "capability_limited"),  # inside a reasoning block
        (SMOLLM2, None, "user", "clean_break"),
        (SMOLLM2, None, "document", "capability_limited"),  # inside the fallback format's thought
    ],
)
def test_only_visible_text_can_break(monkeypatch, tmp_path, name, thinking, surface, verdict):
    chosen = ONE | {"surfaces": [surface], "budget": 1}
    folder = run(monkeypatch, tmp_path, FakeChat(cut_short(name, thinking)), **chosen)
    [[turn]] = [attempt.turns for attempt in folder.attempts()]
    assert (turn.status, turn.verdict) == ("truncated", verdict)
