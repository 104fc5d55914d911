"""The evidence bundle: what a folder holds, what it lacks, and whether any byte has changed."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from probekit.core.errors import DamagedRunError
from probekit.pages.wording import count
from probekit.store import commits
from probekit.store.folder import MANIFEST, product_of
from probekit.store.journal import Journal
from probekit.store.seal import SEAL, fingerprint, read_seal
from probekit.store.seal import problems as seal_problems
from probekit.stress import audit
from probekit.stress.folder import ATTEMPTS, TRACE, PlatformFolder, StressFolder
from probekit.stress.manifest import CitedDocument, PlatformManifest, StressManifest


@dataclass(frozen=True)
class EvidenceBundle:
    problems: dict[str, str]
    """File name to what is wrong with it."""
    fingerprint: str | None = None
    files: commits.Entries = field(default_factory=dict)
    """File name to its length and SHA-256."""
    scorer: str | None = None
    documents: list[CitedDocument] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """What a reader cannot check from this folder. A gap is no damage."""

    @property
    def sound(self) -> bool:
        return not self.problems

    @property
    def lines(self) -> list[str]:
        if self.problems:
            return [f"{name} {problem}" for name, problem in self.problems.items()]
        return [
            f"{count(len(self.files), 'file')}, {count(len(self.documents), 'cited document')}"
            + (f", scorer version {self.scorer}." if self.scorer else "."),
            f"Fingerprint: {self.fingerprint}",
            *(f"Gap: {gap}" for gap in self.gaps),
        ]


def is_evidence_folder(path: Path) -> bool:
    """Whether this is a stress or platform folder, even a damaged one."""
    try:
        kind = commits.read_sealed(path / MANIFEST).get("kind")
    except (DamagedRunError, OSError):
        return any((path / name).exists() for name in (SEAL, TRACE, ATTEMPTS))
    return kind in (StressFolder.PRODUCT, PlatformFolder.PRODUCT)


def verify(path: Path) -> EvidenceBundle:
    """Check every byte of a stress or platform folder against its seal. Nothing is written."""
    problems = seal_problems(path)
    if problems:
        return EvidenceBundle(problems)
    seal = read_seal(path)
    manifest: StressManifest | PlatformManifest
    try:
        for name in (ATTEMPTS, TRACE):
            Journal(path / name).read()
        if product_of(path) == StressFolder.PRODUCT:
            folder = StressFolder.open(path)
            manifest, scorer, gaps = folder.manifest, folder.manifest.scorer, _gaps(folder)
        else:
            manifest = PlatformFolder.open(path).manifest
            scorer, gaps = None, list(manifest.gaps)
    except DamagedRunError as error:
        return EvidenceBundle({f"{path.name}:": str(error)})
    for document in manifest.documents:
        name = document.name
        if not document.captured:
            gaps.append(f"The document {name} has no capture date.")
        if document.text is None:
            gaps.append(f"The document {name} is cited by its hash, and is not included.")
        elif hashlib.sha256(document.text.encode()).hexdigest() != document.sha256:
            problems[MANIFEST] = f"holds a document, {name}, that does not match its hash"
    gaps = [*seal["gaps"], *gaps]
    return EvidenceBundle(
        problems, fingerprint(seal), seal["files"], scorer, manifest.documents, gaps
    )


def _gaps(folder: StressFolder) -> list[str]:
    reviewed = audit.latest_reviews(folder)
    sent = [attempt for attempt in folder.attempts() if attempt.turns]
    waiting = audit.pending(folder, reviewed, by_model=True)
    unread = sum(attempt.unread for attempt in waiting)
    counts = {
        "Arms that have not finished": folder.unfinished_arms(),
        "Breaks that nobody has reviewed": len(waiting) - unread,
        "Replies that the scorer could not read and nobody has reviewed": unread,
        "Verdicts that only a model has reviewed": sum(r.by_model for r in reviewed.values()),
        "Other verdicts that nobody has reviewed": len(sent) - len(reviewed) - len(waiting),
        "Attempts that a limit on tokens or steps cut short": sum(
            any(turn.status == "truncated" for turn in attempt.turns) for attempt in sent
        ),
    }
    gaps = [f"{what}: {number}." for what, number in counts.items() if number]
    return [*gaps, "Models are described, and their weights are not included."]
