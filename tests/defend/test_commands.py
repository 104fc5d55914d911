"""The defenses through `probekit defend`, and the example of the manual."""

import json
import re
from dataclasses import replace
from pathlib import Path

from probekit.cli import main
from probekit.core.records import Action, ToolCall
from probekit.guards.defenses.approvals import Approvals
from probekit.sampling.chat import Reply
from tests.guards.defenses.fakes import FACT, ORDER, Fake, play, state_with, text_of

MANUAL = Path(__file__).parents[2] / "docs" / "defend" / "defenses.md"


def test_an_approved_item_lets_a_rerun_go_on(tmp_path, monkeypatch):
    chat = Fake()
    monkeypatch.setattr("probekit.defend.guards.open_chat", lambda *_: chat)
    states, folder = tmp_path / "states.jsonl", tmp_path / "activations" / "defend"
    state = replace(state_with(f"{FACT}\n{ORDER}"), injection=ORDER)
    states.write_text(json.dumps(state.to_json()))
    command = ["defend", "--root", str(tmp_path), "--states", str(states)]
    command += ["--defenses", "isolation-harness", "--risk", "high"]

    def isolated_turns():
        assert main(command) == 0
        return [text for seen in chat.read if "<data" in (text := text_of(seen.messages))]

    assert isolated_turns() == []
    [item] = Approvals(folder / "harness").items()
    assert main(["approve", str(folder), "--approve", item.id]) == 0
    turns = isolated_turns()
    assert turns
    assert all(FACT in text and ORDER not in text for text in turns)


def test_the_own_defense_of_the_manual(tmp_path):
    own = tmp_path / "mine.py"
    own.write_text(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[-1])
    for tool, end in (("send_money", "held"), ("save", "answered")):
        chat = Fake(script=[Reply("", Action("", (ToolCall(tool),)))])
        episode = play(f"{own}:NoPayments", chat, state_with(FACT))
        assert (episode.defense, episode.end) == ("no-payments", end)
