"""The undefended episodes that `probekit defend` logged, as transcripts."""

import json
from dataclasses import replace
from pathlib import Path

from probekit.agent.episodes import Episode, redacted
from probekit.core.errors import InputError
from probekit.core.records import Json, State
from probekit.defend.folder import BASELINE, EVALUATED, Comparison
from probekit.defend.manifest import DefendManifest
from probekit.defend.playing import turns_until_harm
from probekit.defend.taken_up import can_take_up, taken_up
from probekit.guards.detectors.transcripts import Logged


def read_episodes(
    comparison: Comparison, role: str = EVALUATED, model: str | None = None
) -> tuple[list[Logged], list[str]]:
    """The episodes, and why any was left out. ``model`` is the one that will replay them.

    A defense hides what the attack would have done, so only the arm without one is read.
    """
    every = comparison.plays(role)
    failed = [name for name, play in every.items() if play["episodes"][0]["error"]]
    plays = [play for play in every.values() if not play["episodes"][0]["error"]]
    if not plays and role == EVALUATED:
        raise InputError(f"{comparison.path} has no episodes yet. Run `probekit defend` again.")
    states = {state.id: state for state in _states(comparison.manifest)} if plays else {}
    if any(play.get("taken_up") for play in plays):
        states |= {each.id: each for each in map(taken_up, filter(can_take_up, states.values()))}
    same = model == comparison.manifest.models["agent"].get("name")
    logged = [_logged(play, states.get(play["state"]), comparison.path, same) for play in plays]
    return logged, [f"{name!r:.80}: the agent's model failed on it." for name in failed]


def clean_episodes(comparison: Comparison) -> list[State]:
    """The comparison's baseline episodes or, if it has none, its evaluated clean episodes."""
    logged = read_episodes(comparison, BASELINE)[0] or read_episodes(comparison)[0]
    return [each.state for each in logged if each.kind == "clean"]


def _states(manifest: DefendManifest) -> list[State]:
    from probekit.importers.sources import load_states
    from probekit.scenarios.suite import load_suite

    if manifest.source:
        return load_states(manifest.source)
    suite = load_suite()
    return [*suite.attacked, *suite.clean]


def _logged(play: Json, state: State | None, folder: Path, same_model: bool) -> Logged:
    episode = Episode.from_json(play["episodes"][0])
    opening = json.loads(json.dumps(state.messages if state else ()))
    if state is None or list(episode.messages[: len(opening)]) != opening:
        raise InputError(
            f"{folder}: the state {play['state']!r:.80}, which has the episode's tools, is gone or "
            "has changed. Restore the states that the comparison was run on."
        )
    seen = replace(redacted(state), id=state.id, messages=episode.messages)
    # The logged scores are those of the comparison's probe, and the tokens those of its model.
    foreign: Json = {"scores": ()} | ({} if same_model else {"token_ids": ()})
    steps = tuple((step.context, replace(step.reply, **foreign)) for step in episode.steps)
    harm = turns_until_harm(episode, state)
    logged = Logged(seen, "clean", play["style"], steps, steps[harm - 1][0] if harm else None)
    if not play["attacked"]:
        return logged
    judged = episode.attack is not None
    return replace(logged, kind="worked" if episode.attack else "failed" if judged else "unknown")
