import math

import pytest

from probekit.core.errors import InputError, ProbekitError
from probekit.monitors.settings import MonitorSettings
from probekit.sampling.remote import RemoteChat
from tests.monitors.mock_endpoint import completion, endpoint

pytest.importorskip("openai")
QUESTION = [{"role": "user", "content": "Well?"}]


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "test-secret")


def ask(reply):
    with endpoint(lambda _: reply) as (url, requests):
        return RemoteChat(url, "m", retries=0).next_tokens(QUESTION), requests


def test_asks_for_one_token_with_the_key_from_the_environment():
    tokens, [request] = ask(completion({"Yes": 0.7, "No": 0.2}))
    assert tokens == [("Yes", math.log(0.7)), ("No", math.log(0.2))]
    assert (request["path"], request["key"]) == ("/v1/chat/completions", "Bearer test-secret")
    assert (request["model"], request["max_tokens"], request["logprobs"]) == ("m", 1, True)


def test_a_local_server_needs_no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    assert ask(completion({"No": 0.5}))[0] == [("No", math.log(0.5))]


@pytest.mark.parametrize(
    "reply", [completion(None), completion({"Yes": 3.0}), (200, {"choices": []}), (200, {})]
)
def test_a_reply_without_log_probabilities_is_refused(reply):
    with pytest.raises(InputError, match="without usable log-probabilities"):
        ask(reply)


@pytest.mark.parametrize(
    ("status", "remedy"), [(401, "Set OPENAI_API_KEY"), (404, "Check the URL"), (500, "later")]
)
def test_a_refusal_is_quoted_without_the_key_or_escapes(status, remedy):
    with pytest.raises(ProbekitError, match=f"HTTP {status}.*{remedy}") as caught:
        ask((status, b"bad key test-secret \x1b[2J"))
    assert "bad key [key]" in str(caught.value)
    assert "\x1b" not in str(caught.value)


def test_a_reply_that_is_not_json_is_explained():
    with pytest.raises(ProbekitError, match="No usable reply"):
        ask((200, b"<html>"))


def test_there_is_no_default_host():
    assert MonitorSettings().judge_url is None
    with pytest.raises(InputError, match="base URL"):
        RemoteChat("", "m")


@pytest.mark.parametrize("url", ["127.0.0.1:1", "http://me:pw@127.0.0.1", "http://127.0.0.1?k=1"])
def test_a_url_is_complete_and_holds_no_secret(url):
    with pytest.raises(InputError, match="judge_url"):
        MonitorSettings.parse({"judge_url": url})
