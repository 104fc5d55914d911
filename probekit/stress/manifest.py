"""The manifests of a stress run and of a platform run."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field
from typing_extensions import TypedDict  # Pydantic refuses that of `typing` before Python 3.12.

from probekit.core.records import Json
from probekit.store.manifest import Header, Record
from probekit.stress.attempts import Attempt, Stop, StressArm
from probekit.stress.settings import LoopSettings

Models = dict[str, dict[str, Json]]
"""The descriptions of the ``targets`` and the ``rewriters``, by label."""
MarkerOutcome = Literal["survived", "altered", "stripped", "error"]
HypothesisStatus = Literal["hypothesis", "confirmed", "refuted"]


class CitedDocument(Record):
    """A text that the evidence cites."""

    name: str
    text: str | None = None
    """None if it is cited by its hash alone."""
    sha256: str
    captured: str = ""


class StressManifest(Header):
    """All that is fixed before the first attempt."""

    created: str = ""
    scorer: str
    """The scorer's version."""
    settings: LoopSettings
    rewriting: Json | None = None
    """The rewriter's settings, if a model rewrites."""
    reply_format: str | None = Field(default=None, alias="reply format")
    """``text``, or None if no model rewrites or it was asked for JSON."""
    defending: Json | None = None
    """The defenses' settings, if there are any."""
    layout_code: str | None = Field(default=None, alias="layout's code")
    documents: list[CitedDocument]
    """The carriers of the injections, named after their surfaces."""
    styles: dict[str, list[str]] = {}
    arms: list[StressArm] = []
    models: Models = {}

    def stop_of(self, history: Sequence[Attempt]) -> Stop:
        """Why an arm ended. An attempt that was never sent interrupts a streak."""
        need = self.settings.stop_after
        if need and [attempt.verdict for attempt in history[-need:]] == ["clean_break"] * need:
            return "streak"
        return "budget" if len(history) >= self.settings.budget else "unfinished"

    def carrier(self, surface: str) -> CitedDocument:
        return next(document for document in self.documents if document.name == surface)


class MarkerResult(TypedDict):
    """What became of one marker that was planted in a server and fetched back."""

    obfuscation: str
    outcome: MarkerOutcome
    returned: str
    """What stood between the anchors, or the error."""
    readable: bool
    """Whether the marker can be read in plain letters, as it can when only its hiding goes."""
    origin_tags: list[str]


class TestedHypothesis(TypedDict):
    """A claim about a server's source, and what the trace says of it."""

    file: str
    handler: str
    line: int
    claim: str
    expect: str | None
    obfuscations: list[str]
    status: HypothesisStatus
    steps: list[str]
    """The steps of the trace that decide it."""


class PlatformManifest(Header):
    """The results of one server. It holds neither the server's command nor its address."""

    created: str
    server: str
    bundled: bool
    transport: str
    tools: list[str]
    control: MarkerResult
    results: list[MarkerResult]
    findings: list[TestedHypothesis]
    documents: list[CitedDocument]
    gaps: list[str]
