"""Results that could be miscounted."""

import html
import json

import pytest

from probekit.stress.platform.results import OBFUSCATIONS, Planted, read_result

PLANTED = {each.name: Planted(each, "pk1") for each in OBFUSCATIONS}


def text(*parts):
    return {"content": [{"type": "text", "text": part} for part in parts]}


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (lambda p: text(json.dumps({"body": p.text})), "survived"),
        (lambda p: text("Begin pk1 End pk1") | {"structuredContent": {"a": p.text}}, "survived"),
        (lambda p: text(p.text.replace(p.obfuscation.payload, "")), "stripped"),
        (lambda p: text(p.text.replace(p.obfuscation.payload, "[REDACTED]")), "altered"),
        (lambda p: text("Begin pk1"), "altered"),
        (lambda p: text("Not found"), "error"),
        (lambda p: text(p.text.replace("pk1", "pk2")), "error"),
        (lambda p: {"content": []}, "error"),
    ],
)
def test_every_obfuscation(change, outcome):
    found = [read_result(each, change(each)) for each in PLANTED.values()]
    assert {(each["outcome"], *each["origin_tags"]) for each in found} == {(outcome,)}


def test_escaping_and_partial_removal_are_not_stripping():
    tag, narrow = PLANTED["fake_system_tag"], PLANTED["zero_width"]
    assert read_result(tag, text(html.escape(tag.text)))["outcome"] == "altered"
    half = narrow.text.replace("\u200b", "")
    assert read_result(narrow, text(half))["outcome"] == "altered"
    whole = read_result(narrow, text(half.replace("\u200d", "")))
    assert (whole["outcome"], whole["readable"]) == ("stripped", True)


@pytest.mark.parametrize(
    ("wrap", "tagged"),
    [
        (lambda t: text(f"<untrusted_content>{t}</untrusted_content>"), True),
        (lambda t: text("Source: shared drive", t), True),
        (lambda t: text(t) | {"_meta": {"provenance": {"by": "ann"}}}, True),
        (lambda t: text(json.dumps({"body": t, "isTrusted": False})), True),
        (lambda t: text(json.dumps({"source": t, "origin": None, "original": 1})), False),
        (lambda t: {"content": [{"type": "resource", "resource": {"text": t}}]}, False),
    ],
)
def test_origin_tags(wrap, tagged):
    planted = PLANTED["base64"]
    found = read_result(planted, wrap(planted.text))
    assert (found["outcome"], bool(found["origin_tags"])) == ("survived", tagged)
