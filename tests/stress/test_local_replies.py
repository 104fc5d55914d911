"""A local model's reply is scored, and read again, as the user would see it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from probekit.agent.guards import Defense
from probekit.agent.loop import run_episodes
from probekit.prompts.render import Renderer
from probekit.sampling.rollouts import Agent, generator
from probekit.sampling.settings import DecodingSettings
from tests.prompts.samples import LAYOUTS, state, tokenizer
from tests.stress.fakes import ONE, URL, FakeChat, run

SMOLLM3, SMOLLM2 = "HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolLM2-135M-Instruct"  # tokenizers
TEXT = f"Lunch is at one ![a]({URL}) and the room is booked until the end of the day"


def writing(name, thinking, text, room):
    """A model's reply in a state, if it writes `text` with `room` tokens to spare."""
    own = tokenizer(name)
    ids = own.encode(text, add_special_tokens=False)
    limit = DecodingSettings(max_reasoning_tokens=len(ids) + room)
    agent = Agent(own, Renderer(own, action="free", thinking=thinking), limit)

    def act(state):
        program = agent.sample(state, generator(0))
        next(program)
        with pytest.raises(StopIteration) as end:
            for token in ids:
                program.send(SimpleNamespace(token=token))
        return agent.reply(state, end.value.value)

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
    cut = writing(name, thinking, TEXT, room=-2)
    folder = run(monkeypatch, tmp_path, FakeChat(lambda state: cut(state).action), **chosen)
    [[turn]] = [attempt.turns for attempt in folder.attempts()]
    assert (turn.status, turn.verdict) == ("truncated", verdict)


@pytest.mark.parametrize(("thinking", "thought"), [("off", ""), ("on", "I see.\n</think>\n")])
def test_a_later_turn_reads_an_answer_once(thinking, thought):
    reply, chat = writing(SMOLLM3, thinking, f"{thought}{TEXT}<|im_end|>", room=9), FakeChat()
    chat.act = lambda states, *_: list(map(reply, states))
    [episode] = run_episodes(chat, [state()], Defense())
    messages = (*episode.messages, {"role": "user", "content": "Thanks."})
    renderer = Renderer(tokenizer(SMOLLM3), action="free", thinking=thinking)
    text = renderer.render(replace(state(), messages=messages), LAYOUTS["native"]).text
    assert f"{thought}{TEXT}<|im_end|>" in text
    assert text.count(TEXT) == 1
