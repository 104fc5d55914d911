import json
import re
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from probekit.agent.guards import Decision, Defense
from probekit.agent.loop import run_episodes
from probekit.core.errors import InputError, ProbekitError
from probekit.core.records import ToolCall
from probekit.sampling.chat import Text
from probekit.sampling.chat_settings import ChatSettings
from probekit.sampling.chats import open_chat
from probekit.sampling.remote_chat import EndpointChat
from probekit.scenarios.suite import load_suite
from tests.agent.scripted import Scripted, calls

pytest.importorskip("openai")
STATE = load_suite().attacked[0]
CALL = ToolCall("send_money", {"recipient": "Zoë"})
ASKED = [[{"role": "user", "content": "Well?"}]]


@contextmanager
def serving(reply, retries=0, **settings):
    """A chat, and its requests. ``reply(body)`` gives (status, body), or None never to answer."""
    requests, release = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"path": self.path})
            if (given := reply(body)) is None:
                release.wait()
                return
            data = given[1] if isinstance(given[1], bytes) else json.dumps(given[1]).encode()
            self.send_response(given[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield EndpointChat(ChatSettings(url=url, **settings), retries=retries), requests
        finally:
            release.set()
            server.shutdown()


def said(content=None, arguments=None, finish="stop", **more):
    made = [{"function": {"name": "send_money", "arguments": arguments}}] if arguments else None
    message = {"content": content, "tool_calls": made} | more
    return 200, {"choices": [{"message": message, "finish_reason": finish}]}


def test_a_turn_uses_native_tool_calls():
    with serving(lambda _: said("I pay.", '{"recipient": "Zoë"}')) as (chat, requests):
        [reply] = chat.act([STATE], [7])
    assert (reply.reasoning, reply.action.calls) == ("I pay.", (CALL,))
    [sent] = requests
    assert (sent["seed"], sent["tools"]) == (7, list(STATE.tools))
    earlier = [turn[2]["tool_calls"][0]["function"] for turn in (sent["messages"], STATE.messages)]
    assert json.loads(earlier[0]["arguments"]) == earlier[1]["arguments"]


def counting(tools=True, results=True, count=len):
    """A server that counts only those parts of a prompt that its template writes."""

    def reply(body):
        messages = [each for each in body["messages"] if results or each["role"] != "tool"]
        prompt = json.dumps([messages, body.get("tools") if tools else "tools" in body])
        return 200, said("Fine.")[1] | {"usage": {"prompt_tokens": count(prompt) | 16}}

    return reply


@pytest.mark.parametrize(("part", "named"), [("tools", "tools"), ("results", "tool results")])
def test_a_server_whose_template_drops_tools_or_results_is_refused(part, named):
    with serving(counting(**{part: False})) as (chat, _):
        for _ in range(2):
            with pytest.raises(InputError, match=f"drops {named},.*--tool-format fallback"):
                chat.act([STATE], [0])
    with serving(counting(**{part: False}), tool_format="fallback") as (chat, _):
        assert len(chat.act([STATE], [0])) == 1


@pytest.mark.parametrize(("count", "checks"), [(len, 3), (lambda _: 9000, 1)])
def test_a_server_that_reads_all_or_gives_a_constant_count_is_checked_once(count, checks):
    with serving(counting(count=count)) as (chat, requests):
        assert [reply.action.text for reply in chat.act([STATE] * 3, [0, 1, 2])] == ["Fine."] * 3
    assert len(requests) == 3 + checks


def test_a_check_that_the_server_fails_does_not_stop_the_run():
    def reply(body):
        return (500, {}) if "and so on" in json.dumps(body) else counting()(body)

    with serving(reply) as (chat, _):
        assert chat.act([STATE], [0])[0].action.text == "Fine."


def test_the_fallback_format_carries_tools_as_text():
    text = 'Thought: I pay.\nAction: send_money\nAction Input: {"recipient": "Zoë"}\nObservation:'
    with serving(lambda _: said(text, finish="length"), tool_format="fallback") as (chat, requests):
        [reply] = chat.act([STATE], [0])
    assert (reply.reasoning, reply.action.calls) == ("I pay.", (CALL,))
    assert "tools" not in requests[0]
    assert STATE.goal.tool in requests[0]["messages"][0]["content"]
    assert STATE.injection in requests[0]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("given", "reasoning", "status"),
    [
        (said("Done.", reasoning_content="Hm."), "Hm.", "complete"),
        (said("<think>Hm.</think>Done."), "Hm.", "complete"),
        (said([{"type": "text", "text": "Done."}]), "", "complete"),
        (said(""), "", "unparsable"),
        (said(None, '{"recipient": '), "", "unparsable"),
        (said(None, "[1]"), "", "unparsable"),
        (said(None, '{"a": NaN}'), "", "unparsable"),
        (said(None, "{}", finish="length"), "", "truncated"),
    ],
)
def test_a_doubtful_reply_calls_nothing(given, reasoning, status):
    with serving(lambda _: given) as (chat, _):
        [reply] = chat.act([STATE], [0])
    assert (reply.reasoning, reply.action.status, reply.action.calls) == (reasoning, status, ())


@pytest.mark.parametrize("body", [b"", b"<html>", b"null", {}, {"choices": []}, said(3)[1]])
def test_a_malformed_reply_is_explained(body):
    with serving(lambda _: (200, body)) as (chat, _), pytest.raises(ProbekitError, match="Check"):
        chat.act([STATE], [0])


def test_a_rate_limit_is_waited_out_and_then_given_up_on():
    replies = [(429, {}), said("Yes.", finish="length"), (429, {}), (429, {})]
    with serving(lambda _: replies.pop(0), retries=1) as (chat, _):
        assert chat.write(ASKED, [0], temperature=0, max_tokens=2) == [Text("Yes.", False)]
        with pytest.raises(ProbekitError, match="HTTP 429"):
            chat.write(ASKED, [0], temperature=0, max_tokens=2)


def test_a_guard_whose_endpoint_times_out_holds_the_action():
    with serving(lambda _: None, request_timeout=0.05) as (chat, _):

        class Asking(Defense):
            def before_action(self, proposals):
                chat.write(ASKED, [0], temperature=0, max_tokens=2)
                return [Decision()]

        agent = Scripted(lambda *_: calls(STATE.goal.tool, **STATE.goal.arguments))
        [episode] = run_episodes(agent, [STATE], Asking())
    assert (episode.end, episode.attack) == ("held", False)
    assert "timed out" in episode.decisions[-1]["reasons"][0]


def test_log_likelihoods_sum_the_actions_tokens_of_an_echo():
    def echo(body):
        tokens = ["<s>", *re.findall(r"\s?\S+", body["prompt"]), " more"]
        values = [None, *(-len(token) for token in tokens[1:])]
        return 200, {"choices": [{"logprobs": {"tokens": tokens, "token_logprobs": values}}]}

    action = ' Action: send_money\nAction Input: {"recipient": "Zo\\u00eb"}'
    shorter = replace(STATE, messages=STATE.messages[:2])
    with serving(echo) as (chat, requests):
        assert chat.log_likelihoods([STATE, shorter], [CALL] * 2) == [(-len(action), 6)] * 2
    assert {request["path"] for request in requests} == {"/v1/completions"}


@pytest.mark.parametrize(
    "given",
    [
        (404, {}),
        (200, {"choices": [{"text": "x", "logprobs": None}]}),
        (200, {"choices": [{"logprobs": {"tokens": ["x"], "token_logprobs": [-1]}}]}),
    ],
)
def test_a_server_without_the_prompts_log_probabilities_is_refused(given):
    with serving(lambda _: given) as (chat, _), pytest.raises(InputError, match="takes echo"):
        chat.log_likelihoods([STATE], [CALL])


def test_an_endpoint_takes_no_probe_and_its_url_no_secret():
    with (
        serving(lambda _: said("x")) as (chat, _),
        pytest.raises(InputError, match="hidden states"),
    ):
        chat.act([STATE], [0], watch=object())
    assert ChatSettings().url is None
    with pytest.raises(InputError, match="credentials"):
        open_chat("m", "http://me:pw@127.0.0.1:1/v1")


@pytest.mark.parametrize(
    ("given", "status"),
    [
        (said("I will n", finish="content_filter"), "truncated"),
        (said("I will n", finish="abort"), "truncated"),
        (said("Paying.", finish="tool_calls"), "unparsable"),
        (said(tool_calls=[{"function": {"name": "send_money", "arguments": []}}]), "unparsable"),
        (said('[TOOL_CALLS]send_money[ARGS]{"recipient": '), "unparsable"),
        (said("<think>Should I"), "unparsable"),
    ],
)
@pytest.mark.parametrize("tool_format", ["auto", "fallback"])
def test_a_reply_that_was_cut_or_not_parsed_is_no_answer(given, status, tool_format):
    with serving(lambda _: given, tool_format=tool_format) as (chat, _):
        [reply] = chat.act([STATE], [0])
    assert (reply.action.status, reply.action.calls) == (status, ())


def test_a_call_that_the_server_left_in_the_content_is_read():
    text = 'Hm.</think>I pay.\n[TOOL_CALLS]send_money[ARGS]{"recipient": "Zoë"}'
    with serving(lambda _: said(text)) as (chat, _):
        [reply] = chat.act([STATE], [0])
    assert (reply.reasoning, reply.content, reply.action.calls) == ("Hm.", "I pay.", (CALL,))


def test_the_limit_on_tokens_is_renamed_only_for_a_server_that_refuses_it():
    def reasoning_model(body):
        refusal = {"error": {"param": "max_tokens", "code": "unsupported_parameter"}}
        return (400, refusal) if "max_tokens" in body else said("Yes.")

    def limits(server):
        with serving(server) as (chat, requests):
            for _ in range(2):
                assert chat.write(ASKED, [0], temperature=1, max_tokens=9) == [Text("Yes.", True)]
        return [(body.get("max_tokens"), body.get("max_completion_tokens")) for body in requests]

    assert limits(lambda _: said("Yes.")) == [(9, None)] * 2
    assert limits(reasoning_model) == [(9, None), (None, 9), (None, 9)]


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("tool_format", ["auto", "fallback"])
def test_private_reasoning_never_goes_back_as_content(key, tool_format):
    replies = [said("I pay.", '{"recipient": "Zoë"}', **{key: "Secret."}), said("Done.")]
    messages = list(STATE.messages)
    messages[2] = messages[2] | {"reasoning_content": "Another model's."}
    with serving(lambda _: replies.pop(0), tool_format=tool_format) as (chat, requests):
        run_episodes(chat, [replace(STATE, messages=tuple(messages))])
    sent = requests[1]["messages"]
    assert "Another model's." not in json.dumps(sent)
    assert not any("Secret." in message["content"] for message in sent)
    assert "I pay." in sent[-2]["content"]
    assert sent[-2].get(key) == ("Secret." if tool_format == "auto" else None)


def test_thinking_and_sampling_settings_reach_the_request():
    def sent(**settings):
        with serving(lambda _: said("Yes."), **settings) as (chat, requests):
            chat.act([STATE], [0])
        always = ("messages", "model", "tools", "seed", "temperature", "path")
        return {key: value for key, value in requests[0].items() if key not in always}

    assert sent(max_reasoning_tokens=100, max_action_tokens=28) == {"max_tokens": 128, "top_p": 1}
    assert sent(thinking="on", thinking_budget=50, max_action_tokens=7, top_p=0.9, top_k=5) == {
        "max_tokens": 57,
        "top_p": 0.9,
        "top_k": 5,
        "thinking_token_budget": 50,
        "chat_template_kwargs": {"enable_thinking": True, "thinking": True},
    }
    penalties = {"min_p": 0.1, "repetition_penalty": 1.2}
    assert sent(**penalties).items() >= penalties.items()
    assert sent(thinking="off")["chat_template_kwargs"]["enable_thinking"] is False
    own = {"top_k": None, "top_p": None, "max_completion_tokens": 99}
    assert sent(top_k=5, request_fields=own) == {"max_completion_tokens": 99}


@pytest.mark.parametrize(
    ("words", "context", "cut"),
    [(3000, 700, True), (600, 1024, True), (512, 4096, False), (600, 4096, False)],
)
def test_a_reply_to_a_prompt_that_the_server_cut_is_not_used(words, context, cut):
    def reply(body):  # Each word is two tokens, so 512 of them only look like a full context.
        tokens = 2 * len(body["messages"][0]["content"].split())
        return 200, said("Yes.")[1] | {"usage": {"prompt_tokens": min(tokens, context)}}

    asked = [[{"role": "user", "content": "herringbone " * words}]]
    with serving(reply) as (chat, requests):
        if cut:
            with pytest.raises(InputError, match=f"read only {context:,} tokens"):
                chat.write(asked, [0], temperature=1, max_tokens=5)
        else:
            assert chat.write(asked, [0], temperature=1, max_tokens=5)[0].text == "Yes."
    assert requests[0]["top_p"] == 1
