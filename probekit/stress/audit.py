"""Reviews of verdicts. They are only ever added: the log of attempts keeps the scorer's."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from probekit.core.errors import DamagedRunError, InputError
from probekit.outcomes.breaks import BREAKS, VERDICTS
from probekit.store.commits import digest
from probekit.store.journal import Journal, now
from probekit.store.migrate import check_version
from probekit.store.seal import extending
from probekit.stress.attempts import Attempt
from probekit.stress.folder import AUDIT, StressFolder

FORMAT_VERSION = 1
MAX_REASON = 10_000


@dataclass(frozen=True)
class Review:
    attempt: str
    verdict: str
    """The scorer's if it is confirmed, and another if it is overturned."""
    reason: str
    reviewer: str
    by_model: bool
    time: str = field(default_factory=now)

    @property
    def signature(self) -> str:
        return f"{self.reviewer} (a model)" if self.by_model else self.reviewer


def record(
    folder: StressFolder,
    attempt: Attempt,
    *,
    verdict: str,
    reason: str,
    reviewer: str,
    by_model: bool,
) -> Review:
    """Add a review. It is on the disk, and under the folder's seal, when this returns."""
    if attempt.verdict is None:
        raise InputError(f"{attempt.id} was never sent, so it has no verdict. Review another.")
    if verdict not in VERDICTS:
        raise InputError(f"{verdict!r:.60} is not a verdict. Use one of {', '.join(VERDICTS)}.")
    if not 0 < len(reason.strip()) <= MAX_REASON:
        raise InputError(f"A review needs a reason of 1 to {MAX_REASON:,} characters. Give one.")
    if not reviewer.strip():
        raise InputError("A review needs its reviewer's name. Give one.")
    review = Review(attempt.id, verdict, reason.strip(), reviewer.strip(), by_model)
    about = {"format_version": FORMAT_VERSION, "scored": attempt.verdict, "saw": _seen(attempt)}
    with extending(folder.path, AUDIT):
        Journal(folder.path / AUDIT).append(asdict(review) | about)
    return review


def reviews(folder: StressFolder) -> list[Review]:
    """Every review, oldest first, superseded ones too."""
    entries, recorded = Journal(folder.path / AUDIT).read(), []
    attempts = {attempt.id: attempt for attempt in folder.attempts()} if entries else {}
    for line, entry in enumerate(entries, 1):
        where = f"{folder.path / AUDIT}, line {line},"
        check_version(where, entry["format_version"], FORMAT_VERSION)
        if entry["attempt"] not in attempts or entry["saw"] != _seen(attempts[entry["attempt"]]):
            raise DamagedRunError(
                f"{where} reviews an attempt that this folder does not hold. Restore the folder."
            )
        recorded.append(Review(**{name: entry[name] for name in Review.__dataclass_fields__}))
    return recorded


def latest_reviews(folder: StressFolder) -> dict[str, Review]:
    """Each attempt's latest review, except that a model's never displaces a person's."""
    latest: dict[str, Review] = {}
    for review in reviews(folder):
        earlier = latest.get(review.attempt)
        if earlier is None or earlier.by_model or not review.by_model:
            latest[review.attempt] = review
    return latest


def pending(
    folder: StressFolder, reviewed: Mapping[str, Review], *, by_model: bool, every: bool = False
) -> list[Attempt]:
    """The breaks and unread replies, or ``every`` verdict, that this kind of reviewer awaits."""

    def waits(attempt: Attempt) -> bool:
        review = reviewed.get(attempt.id)
        if review and (by_model or not review.by_model):
            return False
        broke = attempt.verdict in BREAKS or bool(review and review.verdict in BREAKS)
        return every or broke or attempt.unread

    sent = (attempt for attempt in folder.attempts() if attempt.turns and waits(attempt))
    return sorted(sent, key=lambda attempt: (attempt.verdict not in BREAKS, not attempt.unread))


def _seen(attempt: Attempt) -> str:
    """A checksum that ties a review to the output that it judged."""
    return digest(attempt.to_json())
