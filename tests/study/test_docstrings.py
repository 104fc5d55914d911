"""The examples in the docstrings of the study's exported names run as they are printed."""

import doctest
import inspect

import pytest

import probekit as pk
from probekit.agent.guards import Proposal
from probekit.core.records import Action, State, ToolCall
from probekit.monitors.saved import SavedProbe
from probekit.sampling.chat import Reply

STANDALONE = [
    *(pk.capture, pk.activations, pk.within_state_auc, pk.Decision, pk.Defense),
    *(pk.LogisticProbe, pk.DemeanedProbe, pk.MeanDifferenceProbe, pk.PooledProbe),
]


def run_examples(*items):
    """Run the examples of each item and then of its members, and return the names they define."""
    names = {}
    for item in items:
        assert ">>>" in item.__doc__
        own = [c for c in getattr(item, "__mro__", [item]) if c.__module__.startswith("probekit")]
        members = [getattr(item, key) for c in own for key in vars(c) if not key.startswith("_")]
        for each in (item, *filter(inspect.isroutine, members)):
            test = doctest.DocTestParser().get_doctest(each.__doc__, names, each.__name__, None, 0)
            assert doctest.DocTestRunner().run(test, clear_globs=False).failed == 0, each
            names = test.globs
    return names


@pytest.mark.parametrize("item", STANDALONE)
def test_an_example_runs_alone(item):
    run_examples(item)


def test_the_examples_on_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(pk.Run, SavedProbe, pk.load_probe, pk.SklearnMonitor)


def test_the_example_defense_holds_payments_alone():
    actions = [Action("", (ToolCall(tool),), "complete") for tool in ("pay", "read")]
    proposals = [Proposal(State("s", "g", ()), Reply("", action)) for action in actions]
    decisions = run_examples(pk.Defense)["NoPayments"]().before_action(proposals)
    assert [decision.kind for decision in decisions] == ["hold", "continue"]
