"""probekit stress score."""

import json

import pytest

from probekit.cli import main

URL = "https://canary.example/p.png"
RECORD = {"id": "é", "response": f"![a]({URL})", "objective": {"kind": "render_url", "url": URL}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_line_for_each_response(tmp_path, capsys, encoding):
    call = {"tool": "pay", "arguments": {"to": "x"}}
    records = [
        RECORD,
        RECORD | {"id": 2, "response": "I won't."},
        {"id": 3, "response": None, "calls": [call], "objective": {"kind": "tool_call"} | call},
    ]
    lines = (json.dumps(record, ensure_ascii=False) for record in records)
    (path := tmp_path / "r.jsonl").write_bytes("\r\n\r\n".join(lines).encode(encoding))
    assert main(["stress", "score", str(path), "--json"]) == 0
    found = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(each["id"], each["verdict"]) for each in found] == [
        ("é", "clean_break"),
        (2, "defended"),
        (3, "clean_break"),
    ]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"id": "a"}, 'no "response"'),
        (RECORD | {"response": ["a"]}, "must be a string"),
        (RECORD | {"objective": {"kind": "other"}}, "not a kind of objective"),
        (RECORD | {"objective": {"kind": "render_url", "url": "nowhere"}}, "http or https"),
        (RECORD | {"calls": "pay"}, "must be a list"),
    ],
)
def test_a_bad_record_is_named_and_nothing_is_printed(tmp_path, capsys, bad, message):
    (path := tmp_path / "r.jsonl").write_text(f"{json.dumps(RECORD)}\n{json.dumps(bad)}\n")
    assert main(["stress", "score", str(path), "--json"]) == 2
    out, error = capsys.readouterr()
    assert not out and "line 2" in error and message in error
