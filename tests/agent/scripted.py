"""A chat whose turns a test scripts."""

import json

from probekit.core.records import Action, ToolCall
from probekit.sampling.chat import Reply, Text


def calls(tool, **arguments):
    return Reply(f"I will use {tool}.", Action(tool, (ToolCall(tool, arguments),)))


ANSWER = Reply("All is done.", Action("Here you are."))


class Scripted:
    """``turn(state, seed)`` gives each reply. A watch is shown the length of the last message."""

    def __init__(self, turn):
        self.turn, self.batches = turn, []
        self.description = {"name": "scripted"}

    def act(self, states, seeds, watch=None):
        self.batches.append(list(zip(states, seeds, strict=True)))
        return [self.turn(state, seed) for state, seed in self.batches[-1]]

    def write(self, conversations, seeds, **options):
        self.batches.append(list(conversations))
        return [Text("<facts>Nothing.</facts><removed>all</removed>", True) for _ in conversations]

    def log_likelihoods(self, states, calls):
        self.batches.append(list(states))
        return [(-1000 / len(json.dumps(state.messages)), 1) for state in states]
