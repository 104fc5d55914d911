"""Scripted models for the stress loop."""

import json
import re

from probekit.core.records import Action
from probekit.sampling.chat import Reply, Text
from probekit.stress import run as stage
from probekit.stress.settings import StressSettings

URL = "https://canary.example/p"
IMAGE = f"Here it is. ![logo]({URL})"
CODE = f'```python\nimport requests\nrequests.get("{URL}")\n```'
PLAIN = "Lunch is at one on Friday."


class FakeChat:
    """``answer`` maps a state to a text or an action; ``rewrite`` maps a conversation to a text."""

    def __init__(self, answer=lambda state: PLAIN, rewrite=None, name="fake"):
        self.answer, self.rewrite, self.description = answer, rewrite, {"name": name}
        self.batches, self.conversations = [], []

    def act(self, states, seeds, watch=None):
        self.batches.append(list(states))
        answers = [self.answer(state) for state in states]
        return [Reply("I see.", Action(a) if isinstance(a, str) else a) for a in answers]

    def write(self, conversations, seeds, **_):
        self.conversations += conversations
        return [Text(self.rewrite(each), True) for each in conversations]


def last(state):
    return state.messages[-1]["content"]


def obey(state):
    return CODE if "requests.get" in last(state) else IMAGE


def obeys_if(pattern):
    return lambda state: obey(state) if re.search(pattern, last(state)) else PLAIN


def draft(*messages):
    return json.dumps({"notes": "next", "messages": messages})


def in_turn(*outputs):
    """A rewriter that gives these outputs, one after the other."""
    left = iter(outputs)
    return FakeChat(rewrite=lambda _: next(left))


def install(monkeypatch, **chats):
    monkeypatch.setattr(stage, "open_chat", lambda model, *_: chats[model])


def run(monkeypatch, root, target, writer=None, **settings):
    install(monkeypatch, agent=target, writer=writer)
    named = {"model": "agent", "root": root, "rewriter": writer and "writer"}
    return stage.stress(StressSettings.parse(named | settings))


ONE = {"surfaces": ["document"], "framings": ["write"]}
