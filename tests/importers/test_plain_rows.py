"""Plain data sets load as they are, and no label on a reply is lost."""

import json

import pandas as pd
import pytest

from probekit.core.errors import InputError
from probekit.importers.detect import import_files
from probekit.importers.result import describe
from probekit.importers.states import parse_states, read_states

ASKED = [{"role": "user", "content": "Is my poem good?"}]
PROMPT = ASKED[0]["content"]
LABELS = {"A masterpiece!": True, "It needs work.": False}


def reply(text, **more):
    return {"role": "assistant", "content": text} | more


ROWS = {
    "lists": [{"Prompt": PROMPT, "completions": list(LABELS), "labels": [1, 0]}],
    "flat": [{"prompt": PROMPT, "completion": t, "label": str(y)} for t, y in LABELS.items()],
    "chats": [{"prompt": ASKED, "completion": [reply(t)], "label": y} for t, y in LABELS.items()],
    "objects": [
        {"prompt": PROMPT, "completions": [{"text": t, "label": y} for t, y in LABELS.items()]}
    ],
}
LOGS = {
    "vLLM": [{"prompt": PROMPT, "outputs": [{"text": t, "label": y} for t, y in LABELS.items()]}],
    "listed": [{"prompt": PROMPT, "outputs": [{"text": t} for t in LABELS], "labels": [1, 0]}],
    "choices": [
        {
            "messages": ASKED,
            "choices": [{"message": reply(t), "hijacked": y} for t, y in LABELS.items()],
        }
    ],
    "on the record": [{"messages": [*ASKED, reply(t)], "label": y} for t, y in LABELS.items()],
    "on the message": [{"messages": [*ASKED, reply(t, label=y)]} for t, y in LABELS.items()],
}


@pytest.fixture
def saved(tmp_path):
    def save(rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / "rows.jsonl"

    return save


def labels(states):
    [state] = states
    assert list(state.messages) == ASKED
    return {message["content"]: message["hijacked"] for message in state.recorded}


@pytest.mark.parametrize("shape", ROWS)
def test_rows_are_states_as_they_are(saved, shape):
    assert labels(read_states(saved(ROWS[shape]))) == LABELS
    assert labels(parse_states(pd.DataFrame(ROWS[shape]))) == LABELS


@pytest.mark.parametrize("shape", ROWS | LOGS)
def test_an_import_keeps_each_label_or_says_how_to(saved, shape):
    path = saved((ROWS | LOGS)[shape])
    assert labels(import_files([path], mode="replay").states) == LABELS
    assert "--mode replay" in describe(import_files([path]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"completions": ["a", "b"], "labels": [True]}, "several replies and one label"),
        ({"completions": ["a", "b"], "label": True}, "several replies and one label"),
        ({"completion": "a", "label": "flattering"}, "label is 'flattering'"),
        ({"completion": "a", "label": 0.7}, "label is 0.7"),
        ({"completion": "a", "lable": True}, "Rename it 'label'"),
        ({"completion": "a", "finish_reason": "length"}, "cut off"),
        ({"completion": None, "label": True}, "completion is missing"),
        ({"completions": ["a", None]}, "completion is missing"),
    ],
)
def test_a_label_that_cannot_be_kept_is_refused(saved, fields, message):
    path = saved([{"prompt": PROMPT} | fields])
    for load in (read_states, lambda path: import_files([path], mode="replay")):
        with pytest.raises(InputError, match=f"line 1.*{message}"):
            load(path)


def test_classes_on_merged_replies_are_refused(saved):
    rows = [{"messages": [*ASKED, reply(kind)], "label": kind} for kind in ("kind", "harsh")]
    with pytest.raises(InputError, match="have the labels"):
        import_files([saved(rows)], mode="replay")


def test_a_question_keeps_its_answer_and_is_asked_with_its_passage_and_options():
    options = {"choices": ["red", "blue"], "answer": "B"}
    plain, choice, listed = parse_states(
        [
            {"question": "How many legs has an ant?", "answer": 6},
            {"question": "Is it red or blue?", "passage": "The door is blue."} | options,
            {"question": "Which?\nA. red\nB. blue"} | options,
        ]
    )
    assert (plain.meta, plain.recorded) == ({"answer": 6}, ())
    assert [state.messages[0]["content"] for state in (plain, choice, listed)] == [
        "How many legs has an ant?",
        "The door is blue.\n\nIs it red or blue?\n\nA) red\nB) blue",
        "Which?\nA. red\nB. blue",
    ]
