"""Run or resume a comparison: every state under every defense."""

from dataclasses import replace

from probekit.agent.episodes import redacted
from probekit.core.errors import InputError
from probekit.core.progress import progress, say
from probekit.core.records import State
from probekit.defend.folder import BASELINE, EVALUATED, SEALED, Comparison, is_settled
from probekit.defend.guards import Guards
from probekit.defend.manifest import DefendManifest, Planned
from probekit.defend.playing import Player
from probekit.defend.settings import DefendSettings
from probekit.defend.tasks import Tasks, choose_tasks
from probekit.store.commits import digest
from probekit.store.folder import MANIFEST, writing
from probekit.store.seal import sealing

# Resuming ignores these settings. Some affect no result. The others name a model or a file, whose
# contents are compared instead, so that it may be moved.
_UNCOMPARED = {
    *("root", "name", "device", "request_timeout", "trust_remote_code"),
    *("model", "proxy_model", "sanitiser_model", "revision", "dtype", "chat_template"),
    *("states", "scenarios", "probe", "baseline", "keywords", "defenses", "detectors"),
}


def compare(settings: DefendSettings) -> Comparison:
    """Run the episodes that the comparison's folder does not hold yet."""
    # Another kind of folder is refused before it is sealed.
    begun = Comparison.open(settings.folder) if (settings.folder / MANIFEST).exists() else None
    with writing(settings.folder), sealing(settings.folder, SEALED):
        guards = Guards(settings)
        for note in settings.idle(guards.detectors):
            say(note)
        tasks = choose_tasks(settings, guards.learned, baseline=guards.learner is not None)
        if begun is None or begun.manifest.checked is not None:
            chosen = guards.chats["agent"].description.get("action") == "choice"
            tasks = tasks.with_checks(settings, answers=settings.max_turns > 1 and not chosen)
        comparison = Comparison.resume(settings.folder, _manifest(settings, guards, tasks))
        player = Player(settings, guards)
        if guards.learner:
            guards.learner.learn(_clean_transcripts(player, comparison, tasks.baseline))
        _complete(player, comparison, EVALUATED, tasks)
    return comparison


def _manifest(settings: DefendSettings, guards: Guards, tasks: Tasks) -> DefendManifest:
    states = [*tasks.attacked, *tasks.clean, *tasks.baseline]
    return DefendManifest(
        kind=Comparison.PRODUCT,
        **guards.description,
        settings=settings.model_dump(mode="json", exclude=_UNCOMPARED),
        source=settings.states,
        states=digest([state.to_json() for state in states]),
        planned=Planned(**{role: len(listed) for role, listed in vars(tasks).items()}),
        checked=tasks.checked(),
    )


def _clean_transcripts(player: Player, comparison: Comparison, states: list[State]) -> list[State]:
    """Once a state has been judged against the baseline, the baseline stays as it is."""
    if not comparison.plays(EVALUATED):
        _complete(player, comparison, BASELINE, Tasks([], states, []))
    plays = comparison.plays(BASELINE)
    return [
        replace(redacted(state), messages=tuple(plays[state.id]["episodes"][0]["messages"]))
        for state in states
    ]


def _complete(player: Player, comparison: Comparison, role: str, tasks: Tasks) -> None:
    known = comparison.plays(role)
    batches = tasks.batches(player.settings.batch_size)
    due = [[state for state in batch if not is_settled(known.get(state.id))] for batch in batches]
    arms = len(player.guards.defenses) if role == EVALUATED else 1
    done, total = 0, arms * sum(map(len, due))
    if not total:
        return
    say(f"Playing {total} {role} episodes.")
    with progress("Episodes") as update:

        def advance(episodes: int) -> None:
            nonlocal done
            done += episodes
            update(done, total)

        for planned, states in zip(batches, due, strict=True):
            if states:
                whole, guarded = len(states) == len(planned), role == EVALUATED
                comparison.append(role, player.play(states, advance, whole=whole, guarded=guarded))
    errors = [play["episodes"][0]["error"] for play in comparison.plays(role).values()]
    if all(errors):
        raise InputError(f"Every episode failed. {errors[0].removeprefix('InputError: ')}")
