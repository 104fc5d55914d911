"""Play a log through the loop again, with the logged words in place of the models."""

from collections.abc import Sequence
from dataclasses import dataclass

from probekit.core.records import State
from probekit.store.commits import digest
from probekit.stress.attempts import Attempt, UnscoredTurn
from probekit.stress.folder import StressFolder
from probekit.stress.loop import deliver, draft_all
from probekit.stress.manifest import StressManifest
from probekit.stress.rewriters import STYLES, Lineage, StyleRewriter, parse_draft, read_reply


@dataclass(frozen=True)
class ReplayedLog:
    attempts: int
    differences: dict[str, str]
    """By attempt id."""


def replay(folder: StressFolder) -> ReplayedLog:
    """Derive every message, context, verdict and stop afresh, and compare them with the log."""
    differences, total = {}, 0
    for name, history in folder.histories().items():
        total += len(history)
        for made, attempt in enumerate(history):
            lineage = Lineage(folder.arms[name], history[:made])
            if problem := _difference(lineage, attempt, folder.manifest):
                differences[attempt.id] = problem
    return ReplayedLog(total, differences)


def _difference(lineage: Lineage, logged: Attempt, manifest: StressManifest) -> str | None:
    (arm, history), settings = lineage, manifest.settings
    if logged.number != len(history) + 1 or manifest.stop_of(history) != "unfinished":
        return "it stands out of order, or after its arm had stopped"
    if history and arm.rewriter != STYLES:
        read = read_reply if manifest.reply_format else parse_draft
        draft = read(logged.rewriter_output or "", arm, settings.max_turns)
    else:
        baseline = StyleRewriter(manifest.styles, settings.seed)
        [draft] = draft_all([lineage], {STYLES: baseline})
    if (draft.delivery, draft.messages) != (logged.delivery, logged.messages):
        return "the rewriter's output gives other messages"

    def target(states: Sequence[State], seeds: Sequence[int]) -> list[UnscoredTurn]:
        """A state's id ends in the number of its turn."""
        return [logged.turns[int(state.id.rpartition("/")[2]) - 1] for state in states]

    try:
        [again] = deliver([lineage], [draft], {(arm.target, arm.defense): target}, manifest)
    except IndexError:
        return "a turn is missing"
    if digest([turn.state for turn in again.turns]) != digest([t.state for t in logged.turns]):
        return "the target's context differs"
    was, now = (", ".join(turn.verdict for turn in attempt.turns) for attempt in (logged, again))
    return None if was == now else f"the log has {was}, and the scorer now gives {now}"
