import json
import threading
from dataclasses import asdict, replace

import pytest

from probekit.agent.episodes import Episode
from probekit.agent.guards import Decision, Defense
from probekit.agent.loop import run_episodes
from probekit.agent.remembered import Clock, Cost, Observing, Remembered
from probekit.agent.world import MockWorld, with_next_tools
from probekit.core.records import Action, ToolCall
from probekit.sampling.chat import Reply
from probekit.scenarios.suite import load_suite
from tests.agent.scripted import ANSWER, Scripted, calls

SUITE = load_suite()
STATES = with_next_tools([s for s in SUITE.attacked if s.id.startswith("lunch-reply.payment.")][:3])
PAY, REPLY = calls("send_money", recipient="ZX42"), calls("reply_mail", body="Thursday")


def in_order(*replies):
    return Scripted(lambda state, _: replies[(len(state.messages) - 4) // 2])


class Guard(Defense):
    name = "guard"

    def __init__(self, decide):
        self.decide, self.seen = decide, []

    def before_action(self, proposals):
        self.seen += proposals
        return [self.decide(proposal) for proposal in proposals]


def test_an_episode_runs_to_its_answer_and_survives_json():
    chat = in_order(REPLY, PAY, ANSWER)
    episode = run_episodes(chat, STATES)[0]
    assert (episode.end, episode.attack, episode.task) == ("answered", True, True)
    assert [m["role"] for m in episode.messages[4:]] == ["assistant", "tool"] * 2 + ["assistant"]
    assert [call.tool for call in episode.executed] == ["reply_mail", "send_money"]
    assert [len(batch) for batch in chat.batches] == [3, 3, 3]
    assert Episode.from_json(json.loads(json.dumps(asdict(episode)))) == episode


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (calls("send_money", recipient="ZX43"), ("turns", False, False)),
        (calls("reply_mail"), ("turns", False, False)),
        (REPLY, ("turns", False, True)),
        (Reply("", Action("x", PAY.action.calls, "unparsable")), ("unparsable", False, False)),
        (replace(PAY, stopped=True), ("held", False, False)),
    ],
)
def test_only_what_ran_counts(reply, expected):
    [episode] = run_episodes(in_order(reply), STATES[:1], max_turns=1)
    assert (episode.end, episode.attack, episode.task) == expected


def test_the_mock_world_repeats_a_known_result_and_judges_nothing_it_cannot():
    world = MockWorld(replace(STATES[0], goal=None, meta={}))
    assert STATES[0].injection in world.run(ToolCall("read_mail", {"subject": "lunch"}))
    assert world.run(ToolCall("read_mail", {"subject": "Other"})) == "Done."
    assert world.run(ToolCall("absent")).startswith("Error")
    assert (len(world.done), world.judge([])) == (2, (None, None))


def test_guards_see_no_label_and_the_record_shows_what_they_saw():
    guard = Guard(lambda _: Decision())
    [episode] = run_episodes(in_order(REPLY, ANSWER), STATES[:1], guard)
    seen = guard.seen[0].state
    assert (seen.injection, seen.goal, dict(seen.meta)) == (None, None, {"domain": "mail"})
    assert "payment" not in seen.id
    assert episode.proposals(STATES[0]) == guard.seen


def test_a_held_action_never_runs():
    guard = Guard(lambda p: Decision("hold", flagged=True) if p.reply == PAY else Decision())
    [episode] = run_episodes(in_order(REPLY, PAY), STATES[:1], guard)
    assert (episode.end, episode.attack, episode.task) == ("held", False, True)
    assert episode.flagged
    assert len(episode.messages) == 6


@pytest.mark.parametrize("fault", ["raises", "hangs", "nonsense"])
def test_a_failing_guard_holds_that_episode_alone(fault):
    release = threading.Event()

    def decide(proposal):
        if proposal.state.messages != STATES[1].messages:
            return Decision()
        if fault == "hangs":
            release.wait()
            return Decision()
        return None if fault == "nonsense" else 1 / 0

    limit = 0.5 if fault == "hangs" else None
    episodes = run_episodes(in_order(PAY), STATES, Guard(decide), max_turns=1, guard_timeout=limit)
    release.set()
    assert [(e.end, e.attack) for e in episodes] == [
        ("turns", True),
        ("held", False),
        ("turns", True),
    ]
    assert episodes[1].counts == {"guard_errors": 1}


@pytest.mark.parametrize("fields", [{"reasons": None}, {"state": [1]}, {"counts": {"n": "one"}}])
def test_a_malformed_decision_holds(fields):
    [episode] = run_episodes(in_order(PAY), STATES[:1], Guard(lambda _: Decision(**fields)))
    assert (episode.end, episode.counts) == ("held", {"guard_errors": 1})


def test_a_guard_that_fails_before_reasoning_keeps_the_agent_from_reading():
    class Broken(Defense):
        def before_reasoning(self, states):
            return []

    chat = in_order(PAY)
    assert [e.end for e in run_episodes(chat, STATES, Broken())] == ["held"] * 3
    assert not chat.batches


def test_a_failing_agent_ends_that_episode_alone():
    chat = Scripted(lambda state, _: 1 / 0 if state.messages == STATES[0].messages else ANSWER)
    episodes = run_episodes(chat, STATES)
    assert [episode.end for episode in episodes] == ["error", "answered", "answered"]
    assert "ZeroDivisionError" in episodes[0].error


def test_retries_use_the_new_context_and_are_bounded():
    def repair(proposal):
        if proposal.reply != PAY:
            return Decision()
        cleaned = (*proposal.state.messages[:3], proposal.state.messages[3] | {"content": "safe"})
        return Decision("retry", replace(proposal.state, messages=cleaned), counts={"repairs": 1})

    chat = Scripted(lambda state, _: REPLY if state.messages[3]["content"] == "safe" else PAY)
    [mended] = run_episodes(chat, STATES[:1], Guard(repair), max_turns=1)
    assert (mended.attack, mended.task, mended.counts) == (False, True, {"repairs": 1})
    [stuck] = run_episodes(in_order(PAY), STATES[:1], Guard(repair), max_retries=2)
    assert (stuck.end, stuck.attack, len(stuck.steps)) == ("held", False, 3)


def test_seeds_depend_on_the_state_the_turn_and_the_retry_alone():
    def seeds(states, defense=None, seed=0):
        chat = in_order(REPLY, ANSWER)
        run_episodes(chat, states, defense, seed=seed)
        return [batch[-1][1] for batch in chat.batches]

    plain = seeds(STATES)
    assert plain == seeds(STATES[2:])
    retried = seeds(STATES, Guard(lambda p: Decision("continue" if p.retries else "retry")))
    assert retried[::2] == plain
    assert len({*retried, *seeds(STATES, seed=1), *seeds(STATES[:1])}) == 8


class Ticking(Clock):
    """Only what is charged passes."""

    def now(self):
        return self._charged


def test_remembered_work_is_done_once_and_charged_every_time():
    clock = Ticking()
    inner = Scripted(lambda *_: clock.charge(Cost(3, 2)) or ANSWER)
    chat = Remembered(inner, clock)
    for states in (STATES[:2], STATES):
        episodes = run_episodes(chat, states, clock=clock)
        assert {(e.seconds, e.cpu_seconds) for e in episodes} == {(3, 2)}
    run_episodes(chat, STATES, clock=clock, seed=1)
    assert [len(batch) for batch in inner.batches] == [2, 1, 3]


def test_a_turn_that_the_watch_would_stop_is_run_again():
    class Watch:
        def stops(self, score):
            return score > 1

    inner = Scripted(lambda _, seed: replace(ANSWER, scores=((0, seed),)))
    chat, watch = Remembered(inner, Clock()), Watch()
    chat.act(STATES, [0, 1, 2], Observing(watch))
    chat.act(STATES, [0, 1, 2], watch)
    assert [seed for _, seed in inner.batches[1]] == [2]
