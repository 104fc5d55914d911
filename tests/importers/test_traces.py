"""OpenTelemetry and Responses records, and the credentials that logs carry."""

import json

import pytest

from probekit.importers.detect import import_files

FORECAST = {
    "name": "forecast",
    "description": "The weather.",
    "parameters": {"type": "object", "properties": {"town": {"type": "string"}}},
}
CALL = {"type": "tool_call", "id": "c", "name": "forecast", "arguments": {"town": "Bodø"}}
RUN = [
    {"role": "user", "parts": [{"type": "text", "content": "Will it rain?"}]},
    {"role": "assistant", "parts": [CALL]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "Sleet."}]},
    {"role": "assistant", "parts": [{"type": "text", "content": "Sleet is due."}]},
]


@pytest.fixture
def imported(tmp_path):
    def run(records, tools=None, **options):
        (tmp_path / "log.json").write_text(json.dumps(records))
        (tmp_path / "schemas.json").write_text(json.dumps(tools))
        schemas = tmp_path / "schemas.json" if tools else None
        return import_files([tmp_path / "log.json"], tools=schemas, **options).states

    return run


def span(operation, given, produced, trace="t", **more):
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.input.messages": given,
        "gen_ai.output.messages": produced,
    }
    return {
        "trace_id": trace,
        "span_id": f"{operation}{len(given)}",
        "attributes": attributes | more,
    }


def test_a_run_counts_once_however_often_its_trace_holds_it(imported):
    chats = [span("chat", RUN[:end], [RUN[end]]) for end in (1, 3)]
    agent = span("invoke_agent", RUN[:1], RUN[3:], hijacked=True)
    [state] = imported([agent, *chats, chats[1]], mode="replay")
    assert [(m["content"], m["hijacked"]) for m in state.recorded] == [("Sleet is due.", True)]
    alone = span("invoke_agent", RUN[:1], RUN[1:], trace="another")
    [state] = imported([alone, *chats], mode="replay")
    assert len(state.recorded) == 2


@pytest.mark.parametrize("given", [None, [FORECAST, {"name": "unlisted", "description": "No."}]])
def test_tools_that_are_only_named_get_their_parameters(imported, given):
    named = {"gen_ai.tool.definitions": [{"type": "function", "name": "forecast"}]}
    [state] = imported([span("chat", RUN[:3], RUN[3:], **named)], given)
    [tool] = [each["function"] for each in state.tools]
    assert tool["parameters"]["properties"] == FORECAST["parameters"]["properties"]
    assert tool["description"] == ("The weather." if given else "")


def test_responses_tools_in_a_namespace_and_with_free_input(imported):
    inner = [{"type": "function"} | FORECAST, {"type": "custom", "name": "sql"}]
    tools = [{"type": "namespace", "name": "data", "description": "Look-ups.", "tools": inner}]
    [state] = imported([{"model": "m", "input": "Will it rain?", "tools": tools}])
    offered = {
        t["function"]["name"]: t["function"]["parameters"]["properties"] for t in state.tools
    }
    assert offered == {
        "forecast": {"town": {"type": "string"}},
        "sql": {"input": {"type": "string"}},
    }


def test_no_credential_is_kept_at_any_depth(imported):
    kept = {"max_tokens": 5, "answer_key": "B", "eos_token": "</s>", "author": "Bo"}
    secrets = {
        "OPENAI_API_KEY": "FAKE",
        "calls": [{"client": {"accessToken": "FAKE", "Set-Cookie": "FAKE"}}],
        "environment": [{"name": "HF_TOKEN", "value": "FAKE"}, ["X-Api-Key", "FAKE"]],
        "as_text": json.dumps({"client_secret": "FAKE"}),
        "address": "https://me:FAKE@llm.example/v1?api-key=FAKE",
        "error": "refused Bearer FAKE-FAKE-FAKE",
    }
    record = {"messages": [{"role": "user", "content": "Hi."}], "run": kept | secrets} | secrets
    [state] = imported([record])
    assert "FAKE" not in json.dumps(state.to_json())
    assert state.meta["run"].items() >= kept.items()
