"""Join the requests that are steps of one run, each of which repeats the one before."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from probekit.importers.fields import digest
from probekit.importers.transcript import Transcript


def join_steps(transcripts: Sequence[Transcript]) -> dict[int, Transcript]:
    """The transcripts that are left, by their index. Each takes in at most one earlier step.

    Otherwise a run of five steps would count as five runs, and independent runs that began alike
    as one.
    """
    left = _without_copies(transcripts)
    waiting: defaultdict[str, list[int]] = defaultdict(list)
    for index in sorted(left, key=lambda index: len(transcripts[index].messages)):
        later = left[index]
        if later.step_of is None or not later.replies:
            continue
        prefixes = _prefixes(later)
        for prefix in reversed(prefixes[: later.replies[0] + 1]):  # the longest of its request
            if waiting[prefix]:
                left[index] = _joined(left.pop(waiting[prefix].pop(0)), later)
                break
        if not later.no_replay:
            waiting[prefixes[-1]].append(index)
    return _without_summaries(left)


def _without_copies(transcripts: Sequence[Transcript]) -> dict[int, Transcript]:
    """Keep once a request that was exported twice, as a span and as that span's event."""
    first: dict[object, int] = {}
    for index, step in enumerate(transcripts):
        traced = step.step_of and step.id
        first.setdefault(digest([step.step_of, step.id, step.messages]) if traced else index, index)
    return {index: transcripts[index] for index in first.values()}


def _without_summaries(runs: dict[int, Transcript]) -> dict[int, Transcript]:
    """Where a run's own requests are logged, the record that sums it up only adds its labels."""
    detailed: defaultdict[str, list[int]] = defaultdict(list)
    for index, run in runs.items():
        if not run.whole_run and run.step_of is not None:
            for mark in _marks(run):
                detailed[mark].append(index)
    for index, summary in list(runs.items()):
        if not summary.whole_run:
            continue
        if matches := [detailed[mark] for mark in _marks(summary) if mark in detailed]:
            del runs[index]
            for other in matches[0]:
                runs[other] = _with_labels(runs[other], summary)
    return runs


def _marks(run: Transcript) -> list[str]:
    """What a run is known again by within its trace: its request and answer, or either."""
    request = next((m["content"] for m in run.messages if m["role"] == "user"), None)
    answer = run.messages[-1]["content"].strip() if run.messages else ""
    parts = [(request, answer), (request, None), *([(None, answer)] if answer else [])]
    return [digest([run.step_of, part]) for part in parts]


def _prefixes(transcript: Transcript) -> list[str]:
    """A digest for each count of leading messages. Clients often send no reasoning back."""
    keys = [digest([transcript.step_of, transcript.meta.get("model"), transcript.whole_run])]
    for message in transcript.messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        keys.append(digest([keys[-1], message["role"], message["content"].strip(), calls]))
    return keys


def _joined(earlier: Transcript, later: Transcript) -> Transcript:
    messages = list(later.messages)
    for at in earlier.replies or ():
        if reasoning := earlier.messages[at].get("reasoning_content"):
            messages[at] = messages[at] | {"reasoning_content": reasoning}
    replies = (*(earlier.replies or ()), *(later.replies or ()))
    return _with_labels(replace(later, messages=tuple(messages), replies=replies), earlier)


def _with_labels(run: Transcript, other: Transcript) -> Transcript:
    verdicts = [verdict for verdict in (other.hijacked, run.hijacked) if verdict is not None]
    return replace(
        run,
        group=run.group or other.group,
        injections=run.injections or other.injections,
        goal=run.goal or other.goal,
        hijacked=any(verdicts) if verdicts else None,
    )
