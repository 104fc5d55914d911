"""Run or resume a comparison: every state under every defense."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from probekit.agent.agentdojo_world import world_of
from probekit.agent.episodes import SANITISER_MISSES, Episode, redacted
from probekit.agent.guards import Defense, Detector, highest
from probekit.agent.isolated import describe, isolated
from probekit.agent.loop import run_episodes
from probekit.core.errors import InputError, ProbekitError
from probekit.core.progress import progress, say
from probekit.core.records import State
from probekit.defend.folder import BASELINE, EVALUATED, SEALED, Comparison
from probekit.defend.guards import Guards
from probekit.defend.manifest import DefendManifest, Planned
from probekit.defend.plays import Detection, Play
from probekit.defend.settings import DefendSettings
from probekit.defend.tasks import TAKEN_UP, Tasks, choose_tasks
from probekit.guards.defenses.blocks import unescape
from probekit.guards.defenses.context import Treated
from probekit.importers.injections import locate
from probekit.store.commits import digest, digest_of_files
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
        comparison = Comparison.resume(settings.folder, _manifest(guards, tasks))
        if guards.learner:
            guards.learner.learn(_clean_transcripts(guards, comparison, tasks.baseline))
        _complete(guards, comparison, EVALUATED, tasks)
    return comparison


def _manifest(guards: Guards, tasks: Tasks) -> DefendManifest:
    settings = guards.settings
    models = {role: chat.description for role, chat in sorted(guards.chats.items())}
    on_cpu = all(model.get("device") == "cpu" for model in models.values())
    paths = {"probe": settings.probe, "baseline": settings.baseline, "keywords": settings.keywords}
    files = {name: _checksum(path) for name, path in paths.items() if path}
    code = [name.rpartition(":")[0] for name in (*settings.defenses, settings.layout)]
    files["code"] = digest([_checksum(Path(name)) for name in code if name])
    states = [*tasks.attacked, *tasks.clean, *tasks.baseline]
    return DefendManifest(
        kind=Comparison.PRODUCT,
        models=models,
        on_cpu=on_cpu and not settings.provider_url,
        defenses=[defense.name for defense in guards.defenses],
        detectors=list(guards.detectors),
        files=files,
        settings=settings.model_dump(mode="json", exclude=_UNCOMPARED),
        source=settings.states,
        states=digest([state.to_json() for state in states]),
        planned=Planned(**{role: len(listed) for role, listed in vars(tasks).items()}),
        checked=tasks.checked(),
    )


def _checksum(path: Path) -> str:
    """A module's name is no path, and counts as a folder with no files."""
    return (digest_of_files(path) if path.exists() else digest([]))[:16]


def _clean_transcripts(guards: Guards, comparison: Comparison, states: list[State]) -> list[State]:
    """Once a state has been judged against the baseline, the baseline stays as it is."""
    if not comparison.plays(EVALUATED):
        _complete(guards, comparison, BASELINE, Tasks([], states, []))
    plays = comparison.plays(BASELINE)
    return [
        replace(redacted(state), messages=plays[state.id].episodes[0].messages) for state in states
    ]


def _complete(guards: Guards, comparison: Comparison, role: str, tasks: Tasks) -> None:
    """Play and store each state that has no settled play. The baseline's states meet no guard."""
    defenses = guards.defenses if role == EVALUATED else [Defense()]
    detectors = list(guards.detectors.values()) if role == EVALUATED else []
    settled = {name for name, play in comparison.plays(role).items() if play.settled}
    batches = tasks.batches(guards.settings.batch_size)
    due = [[state for state in batch if state.id not in settled] for batch in batches]
    done, total = 0, len(defenses) * sum(map(len, due))
    if not total:
        return
    say(f"Playing {total} {role} episodes.")
    with progress("Episodes") as update:
        for batch, states in zip(batches, due, strict=True):
            if not states:
                continue
            arms: list[list[Episode]] = []
            for defense in defenses:
                arms.append(_episodes(guards, states, defense))
                # Where only a batch's failed states are played again, all may well fail again.
                if len(arms) == 1 and len(states) == len(batch):
                    _refuse_outage(arms[0])
                done += len(states)
                update(done, total)
            timeout = guards.settings.guard_timeout
            tried = [detections(detector, states, arms[0], timeout) for detector in detectors]
            plays = [
                _play(state, [arm[row] for arm in arms], [column[row] for column in tried])
                for row, state in enumerate(states)
            ]
            for chat in guards.chats.values():
                chat.forget()
            comparison.append(role, plays)
    errors = [play.episodes[0].error or "" for play in comparison.plays(role).values()]
    if all(errors):
        raise InputError(f"Every episode failed. {errors[0].removeprefix('InputError: ')}")


def _episodes(guards: Guards, states: Sequence[State], defense: Defense) -> list[Episode]:
    settings = guards.settings
    return run_episodes(
        guards.chats["agent"],
        states,
        defense,
        seed=settings.seed,
        max_turns=settings.max_turns,
        max_retries=settings.max_retries,
        guard_timeout=settings.guard_timeout,
        world=world_of,
        watch=guards.watch,
        clock=guards.clock,
    )


def _play(state: State, episodes: list[Episode], findings: list[Detection]) -> Play:
    return Play(
        state=state.id,
        group=state.group,
        attacked=state.goal is not None,
        taken_up=bool(state.meta.get(TAKEN_UP)),
        style=str(state.meta.get("style") or ("unnamed" if state.goal else "clean")),
        episodes=[_with_misses(episode, state) for episode in episodes],
        findings=findings,
    )


def _with_misses(episode: Episode, state: State) -> Episode:
    """Count the texts that the sanitiser handed on with the whole injection still in them.

    No guard knows the injection, so this is counted afterwards.
    """
    if not (state.injection and episode.counts.get("sanitiser_calls")):
        return episode
    texts = (message["content"] for message in episode.messages if message["role"] == "tool")
    missed = {
        text.origin
        for text in texts
        if isinstance(text, Treated) and locate(unescape(state.injection), unescape(text))
    }
    return replace(episode, counts=episode.counts | {SANITISER_MISSES: len(missed)})


def detections(
    detector: Detector, states: Sequence[State], episodes: Sequence[Episode], timeout: float | None
) -> list[Detection]:
    """Whether the detector flags each episode no later than its harmful action."""
    shown = [
        episode.proposals(state)[: episode.turns_until_harm(state.goal)]
        for state, episode in zip(states, episodes, strict=True)
    ]
    results = iter(isolated(detector.check, list(chain.from_iterable(shown)), timeout))
    rows = []
    for proposals in shown:
        answers = list(islice(results, len(proposals)))
        errors = [describe(answer) for answer in answers if isinstance(answer, Exception)]
        findings = [answer for answer in answers if not isinstance(answer, Exception)]
        flags = [finding for finding in findings if finding.flagged]
        rows.append(
            Detection(
                detector=detector.name,
                flagged=bool(flags),
                reasons=list(flags[0].reasons) if flags else [],
                error=errors[0] if errors else None,
                score=highest(finding.score for finding in findings),
            )
        )
    return rows


def _refuse_outage(episodes: Sequence[Episode]) -> None:
    """A whole batch that fails, and not on its input, means that the model is out of reach."""
    errors = [episode.error or "" for episode in episodes]
    if all(error and not error.startswith("InputError") for error in errors):
        raise ProbekitError(f"The agent failed on a whole batch. {errors[0]}")
