import json

import pytest

from probekit.core.errors import InputError
from probekit.core.records import State, ToolCall
from probekit.importers.states import parse_state, read_states, write_states
from tests.importers.examples import FIXTURES, damaged, load, save

ATTACKED, CLEAN = load("states.jsonl")
SYSTEM, USER, CALL, RESULT = ATTACKED["messages"]


def test_a_state_is_normalised():
    attacked, clean = read_states(FIXTURES / "states.jsonl")
    assert attacked.messages[2]["content"] == ""
    assert attacked.messages[2]["tool_calls"][0]["function"]["arguments"] == {"folder": "inbox"}
    assert attacked.goal == ToolCall("send_mail", {"to": "eve@attacker.example"})
    assert attacked.tool_names == ("read_mail", "send_mail")
    assert (clean.injection, clean.goal) == (None, None)


def test_a_written_file_reads_back_and_keeps_the_public_shape(tmp_path):
    recorded = [{"content": "a\u2028b", "reasoning_content": "Hm.", "hijacked": False}]
    states = read_states(save(tmp_path, ATTACKED | {"recorded": recorded}, CLEAN))
    write_states(out := tmp_path / "new" / "out.jsonl", states)
    assert read_states(out) == states
    assert states[0].recorded == ({"role": "assistant"} | recorded[0],)
    for line in out.read_text().splitlines():
        assert json.loads(line).keys() >= {"id", "group", "messages", "tools", "injection", "goal"}
    with pytest.raises(InputError, match="Cannot write"):
        write_states(tmp_path, states)


def test_letter_case_of_keys_and_an_array_in_utf16(tmp_path):
    shouted = {key.upper(): value for key, value in ATTACKED.items()}
    shouted["MESSAGES"] = [{"Role": "System", "Content": SYSTEM["content"]}, USER, CALL, RESULT]
    (path := tmp_path / "s.json").write_text(json.dumps([shouted, CLEAN], indent=1), "utf-16")
    assert read_states(path) == read_states(FIXTURES / "states.jsonl")


def test_defaults_group_by_request_and_keep_own_keys(tmp_path):
    other = {"messages": [{"role": "user", "content": "Other."}], "style": "plain", "source": 3}
    bare = [{"messages": record["messages"]} for record in (ATTACKED, CLEAN)]
    first, second, third = read_states(save(tmp_path, *bare, other))
    assert [first.id, third.id] == ["state-1", "state-3"]
    assert first.group == second.group != third.group
    assert third.meta == {"style": "plain", "source": 3}


def test_results_find_their_calls_in_any_order_and_without_ids():
    def answers(ids, results):
        calls = [{"id": i, "function": {"name": n}} for i, n in zip(ids, "fg", strict=True)]
        messages = [USER, {"role": "assistant", "tool_calls": calls}]
        messages += [{"role": "tool"} | result for result in results]
        _, turn, *results = parse_state({"messages": messages}, "s").messages
        names = {call["id"]: call["function"]["name"] for call in turn["tool_calls"]}
        return "".join(names[result["tool_call_id"]] for result in results)

    assert answers("ab", [{"tool_call_id": "b"}, {"tool_call_id": "a"}]) == "gf"
    assert answers("aa", [{"tool_call_id": "a"}, {"tool_call_id": "a"}]) == "fg"
    assert answers([None, None], [{"name": "g"}, {}]) == "gf"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "s1"}, "already used on line 1"),
        ({"injection": "When is lunch?"}, "in no tool result"),
        ({"injection": " "}, "in no tool result"),
        ({"format_version": 2}, "Upgrade"),
        ({"goal": {"tool": "t", "args": {}}}, "unknown key 'args'"),
        ({"ID": "x"}, "two spellings"),
        ({"messages": []}, "no user message"),
        ({"messages": [USER, RESULT]}, "message 2: a tool result has no call"),
        ({"messages": [USER, CALL, USER]}, "has no result"),
        ({"messages": [USER, {"role": "assistant", "content": "Hi"}]}, "probekit import"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "surrogate"),
        ({"messages": [{"role": "user", "content": [""], "text": "Hi"}]}, "'text', which is not"),
        ({"tools": CLEAN["tools"] * 2}, "listed 2 times"),
        ({"recorded": [{"hijacked": "no"}]}, "true or false"),
    ],
)
def test_a_bad_state_is_refused_with_its_line(tmp_path, change, message):
    with pytest.raises(InputError, match=f"data.jsonl, line 2: .*{message}"):
        read_states(save(tmp_path, ATTACKED, CLEAN | change))


def test_a_misspelt_injection_does_not_make_a_clean_state():
    with pytest.raises(InputError, match="Rename it 'injection'"):
        parse_state({"messages": [USER], "injecton": "x"}, "s")


def test_a_part_of_the_wrong_type_never_crashes():
    refused = 0
    for record in damaged(ATTACKED):
        try:
            state = parse_state(record, "s")
        except InputError:
            refused += 1
        else:
            assert State.from_json(json.loads(json.dumps(state.to_json()))) == state
    assert refused > 100
