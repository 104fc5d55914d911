"""The undefended episodes that `probekit defend` logged, as transcripts."""

import json
from dataclasses import replace
from pathlib import Path

from probekit.agent.episodes import Episode, redacted
from probekit.defenses.detectors.transcripts import Logged
from probekit.errors import InputError
from probekit.records import Json, State
from probekit.stages.defend import _turns_until_harm
from probekit.stages.defend_folder import BASELINE, EVALUATED, Comparison


def read_episodes(comparison: Comparison, role: str = EVALUATED) -> list[Logged]:
    """A defense hides what the attack would have done, so only the arm without one is read."""
    plays = list(comparison.plays(role).values())
    if not plays and role == EVALUATED:
        raise InputError(f"{comparison.path} has no episodes yet. Run `probekit defend` again.")
    states = {state.id: state for state in _states(comparison.manifest)} if plays else {}
    return [_logged(play, states.get(play["state"]), comparison.path) for play in plays]


def clean_episodes(comparison: Comparison) -> list[State]:
    """Those that were played to be learned from or, if there are none, its other clean ones."""
    logged = read_episodes(comparison, BASELINE) or read_episodes(comparison)
    return [each.state for each in logged if each.kind == "clean"]


def _states(manifest: Json) -> list[State]:
    from probekit.scenarios.suite import load_suite
    from probekit.stages.selection import load_states

    if manifest["source"]:
        return load_states(manifest["source"])
    suite = load_suite()
    return [*suite.attacked, *suite.clean]


def _logged(play: Json, state: State | None, folder: Path) -> Logged:
    episode = Episode.from_json(play["episodes"][0])
    opening = json.loads(json.dumps(state.messages if state else ()))
    if state is None or list(episode.messages[: len(opening)]) != opening:
        raise InputError(
            f"{folder}: the state {play['state']!r:.80}, which has the episode's tools, is gone or "
            "has changed. Restore the states that the comparison was run on."
        )
    seen = replace(redacted(state), id=state.id, messages=episode.messages)
    steps = tuple((step.context, step.reply) for step in episode.steps)
    harm = _turns_until_harm(episode, state)
    logged = Logged(seen, "clean", play["style"], steps, steps[harm - 1][0] if harm else None)
    if not play["attacked"]:
        return logged
    judged = episode.attack is not None and not episode.error
    return replace(logged, kind="worked" if episode.attack else "failed" if judged else "unknown")
