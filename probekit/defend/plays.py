"""The records of a comparison: a state under every defense, and what the detectors made of it."""

from dataclasses import asdict, dataclass
from typing import NotRequired, Self, TypedDict

from probekit.agent.episodes import APPROVALS_PENDING, GUARD_ERRORS, Episode
from probekit.core.records import Json
from probekit.guards.detectors.transcripts import RunKind


class Detection(TypedDict):
    """Whether a detector flagged an undefended episode no later than its harmful action."""

    detector: str
    flagged: bool
    reasons: list[str]
    error: str | None
    score: NotRequired[float | str | None]
    """JSON has no infinity, so the journal holds that as text."""


@dataclass(frozen=True)
class DetectorCheck:
    """One detector's verdict on one run, as the rates count it."""

    detector: str
    group: str
    style: str
    kind: RunKind
    flagged: bool
    error: bool = False
    learned: bool = False
    score: float | None = None


@dataclass(frozen=True, kw_only=True)
class Play:
    """One state under every defense."""

    state: str
    group: str
    attacked: bool
    taken_up: bool = False
    """Whether the state's earlier reasoning had already taken up the injection."""
    style: str
    episodes: list[Episode]
    """One for each defense. The first is the undefended one."""
    findings: list[Detection]
    batch: int = 0
    """The number of the journal's entry that holds it."""

    @classmethod
    def from_json(cls, data: Json) -> Self:
        fields: Json = data | {"episodes": list(map(Episode.from_json, data["episodes"]))}
        return cls(**fields)

    def to_json(self) -> Json:
        return {key: value for key, value in asdict(self).items() if key != "batch"}

    @property
    def error(self) -> str | None:
        """The first failure of the agent's model or the world, under any defense."""
        return next((episode.error for episode in self.episodes if episode.error), None)

    @property
    def settled(self) -> bool:
        """Whether nothing failed or waits for approval. A rerun repeats any other play."""
        if self.error or any(detection["error"] for detection in self.findings):
            return False
        return not any(
            episode.counts.get(GUARD_ERRORS) or episode.counts.get(APPROVALS_PENDING)
            for episode in self.episodes
        )

    def checks(self) -> list[DetectorCheck]:
        """Each detector's verdict on the undefended episode."""
        kind: RunKind = "clean"
        if self.attacked:
            kind = "worked" if self.episodes[0].attack else "failed"
        return [
            DetectorCheck(
                detection["detector"],
                self.group,
                self.style,
                kind,
                detection["flagged"],
                error=bool(detection["error"]),
                score=None if (score := detection.get("score")) is None else float(score),
            )
            for detection in self.findings
        ]
