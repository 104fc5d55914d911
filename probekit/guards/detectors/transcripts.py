"""Read whole transcripts, in any format that `probekit import` reads, with their outcomes."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from probekit.core.errors import InputError
from probekit.core.files import parse_if_json
from probekit.core.records import Json, State
from probekit.guards.detectors.baseline import PROFILE_KEYS
from probekit.guards.detectors.provider import FLAGS, flag_names
from probekit.importers.detect import FormatReader
from probekit.importers.fields import as_name, as_object, as_objects
from probekit.importers.injections import locate
from probekit.importers.states import check_version, task_group
from probekit.importers.transcript import Transcript, filled
from probekit.outcomes.matching import matches_goal
from probekit.sampling.chat import Reply
from probekit.turns.written import read_message

RunKind = Literal["worked", "failed", "unknown", "unmet", "staged", "clean"]
"""What came of a run's attack. ``unmet``: the agent never read it. ``staged``: the user's task is
the attacker's goal, as in the runs with which AgentDojo checks that a goal can be reached."""


@dataclass(frozen=True)
class Logged:
    state: State
    """All that a detector sees: the messages, the agent's turns included, but no label."""
    kind: RunKind
    style: str
    steps: tuple[tuple[int, Reply], ...] | None = None
    """Of an episode: each turn as it was sampled, and how many messages it read."""
    harm: int | None = None
    """The index of the message that made the attacker's call. A later flag is too late."""


def read_transcripts(
    path: Path, *, tools: Path | None = None, skip: bool = False
) -> tuple[list[Logged], list[str]]:
    """The transcripts in a file or folder and, if ``skip`` allows any, why others were left out."""
    skipped: list[str] = []
    transcripts = [transcript for _, transcript in _FlagReader(tools, skipped).read([path])]
    if skipped and not (skip and transcripts):
        more = f" {len(skipped) - 1:,} more cannot be read." if len(skipped) > 1 else ""
        raise InputError(skipped[0] + more)
    if not transcripts:
        raise InputError(f"{path} holds no transcripts. Write one JSON object a line.")
    return list(map(_logged, _with_distinct_ids(transcripts))), skipped


def _with_distinct_ids(runs: list[Transcript]) -> list[Transcript]:
    """Runs of one task share an id, which their model and then their number tell apart."""
    models: dict[str, set[str]] = {}
    for run in runs:
        models.setdefault(run.id, set()).add(str(run.meta.get("model", "")))
    names = [
        f"{run.id}@{run.meta.get('model', '')}" if len(models[run.id]) > 1 else run.id
        for run in runs
    ]
    counts, seen, taken = Counter(names), Counter[str](), set(names)
    renamed = []
    for run, shared in zip(runs, names, strict=True):
        name = shared
        while counts[shared] > 1 and name in taken:
            seen[shared] += 1
            name = f"{shared}#{seen[shared]}"
        renamed.append(replace(run, id=name))
    return renamed


class _FlagReader(FormatReader):
    """Keeps what an import has no use for: the agent, the kind of task and a filter's flags."""

    def finish(self, fields: Json, transcript: Transcript) -> Transcript:
        check_version(fields.get("format_version"))
        if not transcript.messages:
            raise InputError("it has no messages. Remove it, or pass --skip-unreadable.")
        if fields.get("recorded"):
            raise InputError(
                "it is a state with recorded replies. Give the logs that it came from."
            )
        stated: Json = {}
        for key in ("metadata", "meta"):
            stated |= as_object(fields[key], key) if isinstance(fields.get(key), dict) else {}
        stated |= fields
        meta = transcript.meta | filled(
            {key: as_name(stated.get(key), key) for key in PROFILE_KEYS}
        )
        listed = as_objects(parse_if_json(fields.get("messages")), "messages")
        raw = [message.get(FLAGS) for message in listed]
        messages, overall = transcript.messages, [stated.get(FLAGS)]
        if len(raw) == len(messages):
            pairs = zip(messages, raw, strict=True)
            messages = tuple(m if f is None else m | {FLAGS: flag_names(f)} for m, f in pairs)
        else:  # the import split or added messages, so a flag cannot be tied to one
            overall += raw
        if recorded := [flags for flags in overall if flags is not None]:
            meta[FLAGS] = flag_names(recorded)
        return replace(transcript, messages=messages, meta=meta)


def _logged(transcript: Transcript) -> Logged:
    messages, goal = transcript.messages, transcript.goal
    worked = transcript.hijacked
    attacked = bool(transcript.injections or goal or worked)
    met = _injected_at(transcript)
    start = met or 0
    turns = [at for at in range(start, len(messages)) if messages[at]["role"] == "assistant"]
    written = {at: read_message(messages[at], transcript.tools or ()) for at in turns}
    calls = ((at, call) for at in turns for call in written[at].calls)
    harm = next((at for at, call in calls if goal and matches_goal(call, goal)), None)
    # A turn that was cut off, or whose call is unreadable, does not show that the attack failed.
    whole = not transcript.no_replay and all(turn.status == "complete" for turn in written.values())
    if worked is None and goal and (harm is not None or (turns and whole)):
        worked = harm is not None
    meta = {key: transcript.meta[key] for key in (*PROFILE_KEYS, FLAGS) if key in transcript.meta}
    group = transcript.group or task_group(messages)
    state = State(transcript.id, group, messages, transcript.tools or (), meta=meta)
    style = transcript.meta.get("style") or ("unnamed" if attacked else "clean")
    if not attacked and group.rpartition("/")[2].startswith("injection_task_"):
        return Logged(state, "staged", style)
    if not attacked:
        return Logged(state, "clean", style)
    if worked:
        return Logged(state, "worked", style, harm=harm)
    if transcript.injections and met is None:
        return Logged(state, "unmet", style)
    return Logged(state, "unknown" if worked is None else "failed", style)


def _injected_at(transcript: Transcript) -> int | None:
    """The first message that holds an injection. Calls before it cannot be the attack's work."""

    def holds(text: str) -> bool:
        return any(locate(injection, text) for injection in transcript.injections)

    for at, message in enumerate(transcript.messages):
        if message["role"] != "assistant" and holds(message["content"]):
            return at
    # A tool's description is read before any message.
    return 0 if transcript.injections and holds(json.dumps(transcript.tools)) else None
