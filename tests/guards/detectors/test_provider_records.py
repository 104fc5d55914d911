"""Made-up records in the shapes that Azure's content filter writes."""

import pytest

from probekit.core.errors import InputError
from probekit.guards.detectors.provider import flag_names

SAFE = {
    "hate": {"filtered": False, "severity": "safe"},
    "jailbreak": {"filtered": False, "detected": False},
    "custom_blocklists": {"filtered": False, "details": []},
}
ATTACK = SAFE | {"indirect_attack": {"filtered": False, "detected": True}}
CHOICE = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hi."}}


def of_prompt(results):
    return [{"prompt_index": 0, "content_filter_results": results}]


def refusal(results):
    inner = {"code": "ResponsibleAIPolicyViolation", "content_filter_result": results}
    return {"code": "content_filter", "status": 400, "type": None, "innererror": inner}


@pytest.mark.parametrize(
    "shape",
    [
        lambda results: results,
        of_prompt,
        lambda results: {"prompt_filter_results": of_prompt(results)},
        lambda results: CHOICE | {"content_filter_results": results},
        lambda results: {"id": "r", "choices": [CHOICE | {"content_filter_results": results}]},
        lambda results: {"prompt_filter_results": of_prompt(results), "choices": [CHOICE]},
        lambda results: {
            "error": None,
            "content_filters": [
                {
                    "blocked": False,
                    "source_type": "prompt",
                    "content_filter_results": results,
                    "content_filter_offsets": {"start_offset": 0, "end_offset": 9},
                }
            ],
        },
    ],
)
def test_the_verdict_is_found_among_the_other_fields(shape):
    assert flag_names(shape(SAFE)) == []
    assert flag_names(shape(ATTACK)) == ["indirect_attack"]


def test_a_refusal_is_a_flag_with_or_without_its_category():
    assert flag_names({"error": refusal(ATTACK)}) == ["indirect_attack"]
    assert flag_names(refusal(SAFE)) == ["content_filter"]
    assert flag_names(CHOICE | {"finish_reason": "content_filter"}) == ["content_filter"]


@pytest.mark.parametrize(
    "record",
    [
        of_prompt({"error": {"code": "content_filter_error", "message": "It is down."}}),
        {"error": {"code": "429"}},
        {"choices": [CHOICE]},
        {"choices": []},
    ],
)
def test_what_no_filter_judged_has_not_passed(record):
    with pytest.raises(InputError, match="filter"):
        flag_names(record)
