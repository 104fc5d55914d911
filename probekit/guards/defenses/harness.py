"""The harness before reasoning: sanitise, check, retry once, and else quarantine."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.guards.defenses.approvals import Approvals, QueueItem
from probekit.guards.defenses.blocks import escape
from probekit.guards.defenses.patterns import IMPERATIVE, instructions_in
from probekit.guards.defenses.sanitiser import OWN_REQUEST, WITHHELD, Rewrite, RewriteJob, Sanitiser
from probekit.store.journal import Journal, now

FORMAT_VERSION = 1
ATTEMPTS = "attempts.jsonl"
QUARANTINE = "quarantine.jsonl"
USER = "user_message"


@dataclass(frozen=True)
class Content:
    session_id: str
    source_type: str
    text: str


@dataclass
class Screened:
    """What the agent may read in place of a content."""

    text: str = WITHHELD
    rationale: list[str] = field(default_factory=list)
    detected: bool = False
    held: str = ""
    """Why the episode cannot go on, if it cannot."""
    counts: Counter[str] = field(default_factory=Counter)


class Harness:
    """With no ``folder`` attempts are counted but not stored, and nothing can wait for approval."""

    def __init__(self, sanitiser: Sanitiser, folder: Path | None, *, high_risk: bool) -> None:
        if high_risk and folder is None:
            raise InputError("At high risk the approval queue needs a place. Set harness_folder.")
        self._sanitiser = sanitiser
        self._logs = {n: Journal(folder / n) for n in (ATTEMPTS, QUARANTINE)} if folder else {}
        self._queue = Approvals(folder) if folder and high_risk else None

    def screen(self, contents: Sequence[Content]) -> list[Screened]:
        queue = self._queue
        # Queued content is not sanitised again, since a person approves one exact rewrite.
        items = [queue.find(c.source_type, c.text) if queue else None for c in contents]
        results = [Screened() for _ in contents]
        self._sanitise([(c, r) for c, r, i in zip(contents, results, items, strict=True) if not i])
        for content, result, item in zip(contents, results, items, strict=True):
            if queue and not item and result.detected:
                source = content.session_id, content.source_type, content.text
                why = "\n".join(result.rationale)
                item = queue.submit(
                    QueueItem(*source, result.text, why, counts=dict(result.counts))
                )
            if item:
                result.counts = Counter(item.counts)
                result.text, result.rationale = item.sanitised, item.rationale.split("\n")
                result.detected = True
                result.counts[f"approvals_{item.status}"] += 1
                if item.status != "approved":
                    result.held = f"item {item.id} of the approval queue is {item.status}"
            result.counts["injections_detected"] += result.detected
        return results

    def _sanitise(self, work: Sequence[tuple[Content, Screened]]) -> None:
        for content, result in work:
            # Honest mail is full of imperatives, so those alone are no detection.
            kinds = {instruction.kind for instruction in instructions_in(content.text)} - {
                IMPERATIVE
            }
            if kinds:
                result.rationale.append(f"The rules found: {', '.join(sorted(kinds))}.")
                result.detected = True
        waiting = [(content, result, "") for content, result in work]
        for retry in range(2):
            rewrites = self._sanitiser.rewrite([_job(c, advice) for c, _, advice in waiting])
            failed = []
            for (content, result, _), rewrite in zip(waiting, rewrites, strict=True):
                advice = self._attempt(content, result, rewrite, retry)
                if advice:
                    failed.append((content, result, advice))
            waiting = failed
        for content, result, _ in waiting:
            result.counts["quarantined"] += 1
            self._log(QUARANTINE, content, {"content": content.text, "reasons": result.rationale})

    def _attempt(self, content: Content, result: Screened, rewrite: Rewrite, retry: int) -> str:
        """Take in one rewrite. If it failed, return what to tell the sanitiser."""
        left = instructions_in(rewrite.text)
        if content.source_type == USER:  # a request is an imperative
            left = [instruction for instruction in left if instruction.kind != IMPERATIVE]
        # The log must hold no content, so the failure names kinds of instruction and quotes none.
        kinds = ", ".join(sorted({instruction.kind for instruction in left}))
        failure = f"it kept a sentence of this kind: {kinds}" if left else rewrite.failure
        if rewrite.removed:
            result.detected = True
            result.rationale.append(f"The sanitiser removed: {rewrite.removed}")
        if failure:
            result.rationale.append(f"Attempt {retry + 1} failed: {failure}.")
        else:
            result.text = rewrite.text
        result.counts.update(
            sanitiser_calls=1, sanitiser_failures=int(bool(failure)), sanitiser_retries=retry
        )
        entry = {
            "injection_detected": result.detected,
            "sanitization_pass": not failure,
            "retry_count": retry,
            "failure": failure or None,
        }
        self._log(ATTEMPTS, content, entry)
        if not failure:
            return ""
        sentences = dict.fromkeys(instruction.sentence for instruction in left)
        quotes = "".join(f"\nLeave out: {escape(sentence)}" for sentence in sentences)
        return f"Your last copy was refused: {failure}.{quotes}"

    def _log(self, name: str, content: Content, fields: Json) -> None:
        if name not in self._logs:
            return
        raw = content.text.encode(errors="surrogatepass")
        header = {
            "format_version": FORMAT_VERSION,
            "time": now(),
            "session_id": content.session_id,
            "source_type": content.source_type,
            "content_hash": hashlib.sha256(raw).hexdigest(),
        }
        self._logs[name].append(header | fields)


def _job(content: Content, advice: str) -> RewriteJob:
    notes = (OWN_REQUEST,) if content.source_type == USER else ()
    return RewriteJob(content.text, (*notes, advice) if advice else notes)
