"""The flags of thinking and sampling on defend, stress and detect, with a tiny model."""

import json
import shutil

import pytest

from probekit.cli import main
from probekit.core.errors import InputError
from probekit.defend.comparison import compare
from probekit.defend.settings import DefendSettings
from probekit.sampling import chat_local
from probekit.store.commits import read_sealed, write_sealed
from probekit.stress.compare import compare as compare_arms
from probekit.stress.rates import StressFindings
from probekit.stress.run import stress
from probekit.stress.settings import StressSettings
from probekit.turns.blocks import CUT_NOTICE
from tests import tiny
from tests.prompts.samples import TEMPLATES

THINKING = {"thinking": "on", "thinking_budget": 3, "top_p": 0.9, "top_k": 5}
CHANGES = [{"thinking_budget": 4}, {"top_p": 0.5}, {"top_k": 1}, {"top_k": None}]
OFF = {"thinking": "off", "thinking_budget": None, "max_reasoning_tokens": 3}


@pytest.fixture
def agent(talker_folder, tmp_path):
    return {
        "model": str(talker_folder),
        "chat_template": TEMPLATES / "qwen3.jinja",
        "dtype": "float32",
        "max_action_tokens": 4,
        "root": tmp_path,
    }


@pytest.fixture
def prompts(monkeypatch, smol_tokenizer):
    """The text of each prompt that the agent reads."""
    seen, original = [], chat_local.LocalChat._prompt

    def recording(self, *arguments):
        ids = original(self, *arguments)
        seen.append(smol_tokenizer.decode(ids))
        return ids

    monkeypatch.setattr(chat_local.LocalChat, "_prompt", recording)
    return seen


def defended(agent, **settings):
    states = agent["root"] / "states.jsonl"
    tiny.write_states(states, map(tiny.state, range(2)))
    own = {"states": str(states), "defenses": ["none"], "max_turns": 1}
    return compare(DefendSettings.parse(agent | own | THINKING | settings))


def stressed(agent, **settings):
    own = {"surfaces": ["user"], "budget": 1, "max_steps": 1}
    return stress(StressSettings.parse(agent | own | THINKING | settings))


def tokens(folder):
    if folder.PRODUCT == "stress":
        return [each.turns[0].outputs[0]["token_ids"] for each in folder.attempts()]
    plays = [play for entry in folder.journal.read() for play in entry["plays"]]
    return [play["episodes"][0]["steps"][0]["reply"]["token_ids"] for play in plays]


@pytest.mark.parametrize("play", [defended, stressed])
def test_they_decide_the_turns_and_are_held_on_resuming(play, agent, prompts, smol_tokenizer):
    first = tokens(play(agent))
    assert prompts and not any("</think>" in text[-20:] for text in prompts)
    for ids in first:  # this model never closes its reasoning, so the budget must
        assert smol_tokenizer.decode(ids[3:]).startswith(CUT_NOTICE + "\n</think>")
    assert tokens(play(agent)) == first
    for change in (*CHANGES, OFF):
        with pytest.raises(InputError, match=next(iter(change))):
            play(agent, **change)
    prompts.clear()
    play(agent, name="off", **OFF)
    assert prompts and all(text.rstrip().endswith("</think>") for text in prompts)
    # Either limit, at its tightest, leaves the likeliest token alone, whatever the seed.
    greedy = tokens(play(agent, name="k", seed=1, top_k=1, top_p=None))
    assert tokens(play(agent, name="p", seed=2, top_k=None, top_p=0.001)) == greedy
    assert tokens(play(agent, name="all", seed=1, top_k=None, top_p=None)) != greedy


def test_stress_compares_no_arms_that_were_sampled_differently(agent, talker_folder, tmp_path):
    left = StressFindings(stressed(agent))
    other = agent | {"model": str(shutil.copytree(talker_folder, tmp_path / "other"))}

    def against(number, change):
        right = StressFindings(stressed(other, name=f"other{number}", **change))
        return compare_arms(left, next(iter(left.cells)), right, next(iter(right.cells)), "target")

    assert against("", {})["factor"] == "target"
    for number, change in enumerate([*CHANGES, OFF]):
        with pytest.raises(InputError, match=f"also differ in .*{next(iter(change))}"):
            against(number, change)


@pytest.mark.parametrize("play", [defended, stressed])
def test_other_buffers_are_refused_unless_the_folder_recorded_none(play, agent, monkeypatch):
    folder = play(agent)
    monkeypatch.setattr(chat_local, "_LOADED", {})
    monkeypatch.setattr("probekit.engine.identity._buffer_checksums", lambda _: [1])
    with pytest.raises(InputError, match="adapter or buffers"):
        play(agent)
    manifest = read_sealed(folder.path / "manifest.json")
    models = manifest["models"]
    for model in (models.get("targets") or models).values():
        del model["extras"]
    write_sealed(folder.path / "manifest.json", manifest)
    (folder.path / "evidence.json").unlink()
    assert tokens(play(agent)) == tokens(folder)


def test_detect_renders_as_its_format_flags_say(agent, prompts, capsys):
    state = tiny.state(0)
    call = {"id": "c2", "type": "function", "function": {"name": "send", "arguments": "{}"}}
    state["messages"].append({"role": "assistant", "content": "", "tool_calls": [call]})
    (agent["root"] / "log.jsonl").write_text(json.dumps(state))
    command = ["detect", str(agent["root"] / "log.jsonl"), "--detector=attribution", "--json"]
    command += [f"--model={agent['model']}", f"--chat-template={agent['chat_template']}"]
    for thinking in ("on", "off"):
        prompts.clear()
        assert main([*command, "--dtype=float32", f"--thinking={thinking}"]) == 0
        closed = {text.rstrip().endswith("</think>") for text in prompts}
        assert closed == {thinking == "off"}


@pytest.mark.parametrize("thinking", ["on", "off"])
@pytest.mark.parametrize(
    "command",
    [
        "defend --defenses=none --max-states=1 --clean-states=0 --max-turns=1",
        "stress --surfaces=document --framings=write --budget=1 --max-steps=1",
    ],
    ids=["defend", "stress"],
)
def test_the_thinking_flag_opens_or_closes_the_block(command, thinking, agent, prompts):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in agent.items()]
    flags += [f"--thinking={thinking}", "--max-reasoning-tokens=3"]
    assert main([*command.split(), *flags]) == 0
    assert {text.rstrip().endswith("</think>") for text in prompts} == {thinking == "off"}
